"""numctl quantize and dequantize, against bitsandbytes itself and its recorded checkpoint."""

import json
import os
import pty
import random
import signal
import subprocess

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

STATE = ".quant_state.bitsandbytes__"


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


@pytest.fixture
def convert(numctl, client, tmp_path):
    """convert(command, tensors, *options) gives the output's tensors, and sets convert.printed."""
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"

    def run(command, tensors, *options, metadata=None):
        save_file(tensors, source, metadata)
        run.printed = numctl(command, source, "-o", target, *options).stdout
        with safe_open(target, "pt") as file:
            assert file.metadata() == metadata
        assert client.info()["memory_used"] == 0
        return {name: tensor.clone() for name, tensor in load_file(target).items()}

    return run


@pytest.fixture
def refusal(numctl, client, tmp_path):
    """refusal(command, tensors or bytes, *options) gives the message, once nothing has changed."""
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"

    def run(command, content, *options, status=1):
        source.write_bytes(content) if isinstance(content, bytes) else save_file(content, source)
        target.write_bytes(b"older")
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        done = numctl(command, source, "-o", target, *options, status=status)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        assert not client.buffers()
        return done.stderr

    return run


def random_tensors(shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return {k: torch.randn(shape, generator=generator).to(dtype) for k, shape in shapes.items()}


def layer():
    return random_tensors({"fc.weight": (33, 65), "fc.bias": (33,)})


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def assert_near(ours, expected):
    """As near as four bits come, and far nearer than a transposition leaves it."""
    assert ours.shape == expected.shape
    assert (ours.float() - expected.float()).norm() <= 0.15 * expected.float().norm()


def quantized_names(tensors):
    return {name.split(STATE)[0] for name in tensors if STATE in name}


def state_of(tensors, name):
    return json.loads(bytes(tensors[f"{name}{STATE}nf4"].tolist()))


def with_state(tensors, name, text):
    return tensors | {f"{name}{STATE}nf4": torch.tensor(list(text.encode()), dtype=torch.uint8)}


# ---- With bitsandbytes ----

SETTINGS = [
    ("nf4", 64, False, torch.float32),
    ("nf4", 64, True, torch.bfloat16),
    ("fp4", 256, True, torch.float16),
    ("fp4", 32, False, torch.bfloat16),
]


def assert_decoded_alike(ours, theirs):
    """Its CPU code has shorter constants than its kernels, so the last place may differ."""
    torch.testing.assert_close(ours, theirs, rtol=4 * torch.finfo(ours.dtype).eps, atol=0)


@pytest.mark.parametrize(("format", "block", "nested", "dtype"), SETTINGS)
def test_bitsandbytes_loads_ours(convert, bnb, format, block, nested, dtype):
    plain = random_tensors({"fc.weight": (131, 512)}, dtype)
    options = ["--format", format, "--block-size", str(block)] + ["--nested"] * nested
    packed = convert("quantize", plain, *options)
    stats = {name: tensor for name, tensor in packed.items() if name != "fc.weight"}
    weight = bnb.nn.Params4bit.from_prequantized(packed["fc.weight"], stats, device="cpu")
    theirs = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    assert (weight.quant_type, weight.blocksize, weight.compress_statistics) == (
        format,
        block,
        nested,
    )
    assert_near(theirs, plain["fc.weight"])
    assert_decoded_alike(convert("dequantize", packed)["fc.weight"], theirs)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize(("format", "block", "nested", "dtype"), SETTINGS)
def test_we_load_what_bitsandbytes_saves(convert, bnb, format, block, nested, dtype, storage):
    settings = {"quant_type": format, "compress_statistics": nested, "quant_storage": storage}
    plain = random_tensors({"weight": (70, 512)}, dtype)["weight"]
    model = torch.nn.Sequential(bnb.nn.Linear4bit(512, 70, **settings))
    model[0].weight = bnb.nn.Params4bit(plain, False, blocksize=block, module=model[0], **settings)
    saved = model.to("cpu").state_dict()
    assert quantized_names(saved) == {"0.weight"}
    ours = convert("dequantize", saved)
    assert ours.keys() == {"0.weight", "0.bias"}
    weight = model[0].weight
    assert_decoded_alike(
        ours["0.weight"], bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    )


def test_we_load_its_int8_layers(convert, bnb):
    model = torch.nn.Sequential(bnb.nn.Linear8bitLt(65, 33, has_fp16_weights=False))
    saved = model.to("cpu").state_dict()
    expected = saved["0.weight"].double() * saved["0.SCB"].double()[:, None] / 127
    assert convert("dequantize", saved)["0.weight"].dtype == torch.float16
    ours = convert("dequantize", saved, "--dtype", "f32")
    assert ours.keys() == {"0.weight", "0.bias"}
    torch.testing.assert_close(ours["0.weight"], expected.float(), rtol=3e-7, atol=0)


def test_recorded_checkpoint(convert, data):
    theirs = load_file(data / "vectors/bitsandbytes/checkpoint_nf4_nested.safetensors")
    x, y, name = theirs.pop("x"), theirs.pop("y"), "layer.weight"
    assert_same(convert("dequantize", theirs), {name: y})

    ours = convert("quantize", {name: x}, "--nested")
    assert ours.keys() == theirs.keys()
    state = state_of(theirs, name)
    state["nested_offset"] = pytest.approx(state["nested_offset"], rel=1e-6)
    assert state_of(ours, name) == state
    for key in (name, f"{name}.absmax"):
        assert ours[key].shape == theirs[key].shape
        assert (ours[key] != theirs[key]).sum() <= max(1, 0.003 * ours[key].numel())
    for key in ("quant_map", "nested_quant_map", "nested_absmax"):
        key = f"{name}.{key}"
        torch.testing.assert_close(ours[key], theirs[key], rtol=1e-6, atol=0)


# ---- Which tensors ----

LINEAR = ["m.layers.0.q_proj.weight", "m.layers.0.mlp.0.weight", "m.embedding_projection.weight"]
KEPT = {
    "m.embed_tokens.weight": "an embedding",
    "m.word_embeddings.3.weight": "an embedding",
    "m.layers.0.relative_attention_bias.weight": "an embedding",
    "m.layers.0.q_norm.weight": "a norm",
    "lm_head.weight": "the output head",
    "m.layers.0.in_proj_weight": "not a layer's weight",
}


def model():
    matrices = random_tensors(dict.fromkeys([*LINEAR, *KEPT], (5, 13)), torch.float16)
    others = {"conv.weight": (2, 3, 3), "ln.weight": (7,), "none.weight": (0, 4), "scale": ()}
    return matrices | random_tensors(others) | {"ids.weight": torch.arange(6).reshape(2, 3)}


def test_only_linear_layers_change(convert):
    plain, metadata = model(), {"format": "pt", "note": 'é "\n'}
    packed = convert("quantize", plain, metadata=metadata)
    assert quantized_names(packed) == set(LINEAR)
    *kept, summary = convert.printed.splitlines()
    assert kept == [f"kept {name} ({why})" for name, why in sorted(KEPT.items())]
    assert summary.startswith("quantized 3 and copied 11: from ")

    back = convert("dequantize", packed, metadata=metadata)
    for name in LINEAR:
        assert back[name].dtype == torch.float16
        assert_near(back.pop(name), plain.pop(name))
    assert_same(back, plain)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--keep", "*.mlp.*", "--keep", "*projection*"], LINEAR[:1]),
        (["--only", "lm_head.weight", "--only", "*.q_p*"], ["lm_head.weight", LINEAR[0]]),
        (["--only", "*_proj*", "--keep", "*.layers.*"], LINEAR[2:]),
    ],
)
def test_patterns(convert, options, expected):
    assert quantized_names(convert("quantize", model(), *options)) == set(expected)


@pytest.mark.parametrize(
    ("attention", "options", "transposed"),
    [
        ((8, 24), [], True),
        ((12, 8), [], False),
        ((8, 24), ["--conv1d", "no"], False),
        ((12, 8), ["--conv1d", "yes"], True),
    ],
)
def test_conv1d_weights_are_transposed(convert, attention, options, transposed):
    shapes = {"attn.c_attn": attention, "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32), "fc": (8, 9)}
    plain = random_tensors({f"h.0.{name}.weight": shape for name, shape in shapes.items()})
    packed = convert("quantize", plain, *options)
    assert ("transposed 3" in convert.printed) == transposed
    assert state_of(packed, "h.0.mlp.c_fc.weight")["shape"] == ([32, 8] if transposed else [8, 32])
    assert state_of(packed, "h.0.fc.weight")["shape"] == [8, 9]
    back = convert("dequantize", packed, *options)
    for name, weight in plain.items():
        assert_near(back[name], weight)


def test_part_of_a_block_does_not_show_which_way_its_weights_lie(convert, refusal):
    plain = random_tensors({"h.0.attn.c_proj.weight": (8, 8), "h.0.mlp.c_fc.weight": (8, 32)})
    assert "say --conv1d" in refusal("quantize", plain)
    packed = convert("quantize", plain, "--conv1d", "yes")
    assert "say --conv1d" in refusal("dequantize", packed)
    convert("quantize", plain | random_tensors({"h.0.attn.q_proj.weight": (8, 8)}))
    assert "transposed" not in convert.printed


FOREIGN_BITS = {"F8_E4M3": 8, "F8_E5M2": 8, "F8_E8M0": 8, "C64": 64, "F4": 4, "F6_E2M3": 6}
FOREIGN_BITS |= {"U16": 16, "U32": 32, "U64": 64}


def raw_file(entries):
    """Of {name: (dtype, shape, bytes)}."""
    header, data = {}, b""
    for name, (dtype, shape, content) in entries.items():
        span = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        data += content
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_dtypes_that_numd_lacks_are_copied(numctl, refusal, tmp_path):
    source, packed, back = (tmp_path / f"{name}.safetensors" for name in "abc")
    draw = random.Random(0).randbytes
    foreign = {f"{k}.weight": (k, [3, 4], draw(12 * n // 8)) for k, n in FOREIGN_BITS.items()}
    source.write_bytes(raw_file(foreign | {"fc.weight": ("F32", [1, 2], bytes(8))}))
    numctl("quantize", source, "-o", packed)
    numctl("dequantize", packed, "-o", back)
    for path in (packed, back):
        whole = path.read_bytes()
        start = 8 + int.from_bytes(whole[:8], "little")
        header = json.loads(whole[8:start])
        for name, (dtype, shape, content) in foreign.items():
            begin, end = (start + offset for offset in header[name]["data_offsets"])
            assert (header[name]["dtype"], header[name]["shape"]) == (dtype, shape)
            assert whole[begin:end] == content
            assert begin % max(1, FOREIGN_BITS[dtype] // 8) == 0
    assert "they span 3 bytes" in refusal("quantize", raw_file({"x": ("U16", [2], b"abc")}))
    assert "F12 is not supported" in refusal("quantize", raw_file({"x": ("F12", [2], b"abc")}))


@pytest.mark.large
def test_tensors_that_travel_in_stripes(convert, refusal):
    plain = random_tensors({"fc.weight": (2051, 2049), "wte.weight": (1100, 1000)})
    back = convert("dequantize", convert("quantize", plain, "--nested"))
    assert_near(back["fc.weight"], plain["fc.weight"])
    assert_same(back["wte.weight"], plain["wte.weight"])
    plain["fc.weight"][-1, -1] = torch.inf
    assert '"fc.weight"' in refusal("quantize", plain)


# ---- Refusals ----


def test_nan_names_its_tensor(refusal):
    plain = layer() | {"last.weight": torch.tensor([[1, 2], [torch.nan, 4]])}
    assert 'tensor "last.weight": x: element 2 is NaN' in refusal("quantize", plain)


@pytest.mark.parametrize("command", ["quantize", "dequantize"])
def test_damaged_files(refusal, tmp_path, command):
    save_file(layer(), tmp_path / "whole.safetensors")
    whole = (tmp_path / "whole.safetensors").read_bytes()
    for length in (0, 5, 12, 40, len(whole) - 1):
        assert "in.safetensors: the file is truncated" in refusal(command, whole[:length])
    assert "trailing bytes" in refusal(command, whole + b"\0")
    assert "not a safetensors file" in refusal(command, b"version https://git-lfs" * 3)


def test_files_with_nothing_to_do(convert, refusal):
    assert "already quantized" in refusal("quantize", convert("quantize", layer()))
    assert "no linear layer" in refusal("quantize", {"wte.weight": torch.ones(2, 2)})
    assert "nothing in it is quantized" in refusal("dequantize", layer())
    assert "matches no matrix" in refusal("quantize", layer(), "--keep", "fc")
    assert "two tensors" in refusal("quantize", layer() | {"fc.weight.absmax": torch.ones(1)})


def test_inconsistent_layers(convert, refusal):
    packed = convert("quantize", layer(), "--nested")
    state = state_of(packed, "fc.weight")
    for text, message in [
        ("", "quant_state"),
        ("[1]", "expected quant_type"),
        (json.dumps(state | {"shape": [2**40, 2]}), "not the codes of shape"),
        (json.dumps(state | {"shape": "wide"}), "quant_state"),
        (json.dumps(state | {"blocksize": "big"}), "quant_state"),
        (json.dumps(state | {"blocksize": 128}), "absmax has 34 values"),
        (json.dumps(state | {"nested_offset": None}), "finite nested_offset"),
    ]:
        said = refusal("dequantize", with_state(packed, "fc.weight", text))
        assert 'tensor "fc.weight"' in said and message in said
    for key, message in [("fc.weight.absmax", "absmax is not in"), ("fc.weight", "belongs to")]:
        assert message in refusal("dequantize", {k: v for k, v in packed.items() if k != key})
    tiled = {"a.weight": torch.ones(8, 32, dtype=torch.int8), "a.SCB": torch.ones(8)}
    tiled["a.weight_format"] = torch.tensor(2, dtype=torch.uint8)
    assert "weight_format is 2" in refusal("dequantize", tiled)


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_input_is_never_the_output(refusal, tmp_path, link):
    source = target = tmp_path / "in.safetensors"
    save_file(layer(), source)
    if link:
        link(source, target := tmp_path / "link.safetensors")
    assert "same file" in refusal("quantize", source.read_bytes(), "-o", target)


@pytest.mark.parametrize(
    "options", [["--format", "int4"], ["--block-size", "48"], ["-o", "-"], ["--dtype", "f16"]]
)
def test_bad_usage(refusal, options):
    assert options[0] in refusal("quantize", layer(), *options, status=2)


def test_a_bar_and_an_interruption(numctl, start_daemon, tmp_path):
    source, stalled = tmp_path / "in.safetensors", start_daemon()
    save_file(layer(), source)
    words = ["--url", stalled.url, "quantize", source, "-o", tmp_path / "out.safetensors"]
    screen, terminal = pty.openpty()
    stalled.process.send_signal(signal.SIGSTOP)
    try:
        process = subprocess.Popen([*numctl.command, *words], stderr=terminal)
        os.close(terminal)
        assert b"% of 8.508 KiB" in os.read(screen, 200)
        assert len(list(tmp_path.iterdir())) == 2
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    finally:
        stalled.process.send_signal(signal.SIGCONT)
        os.close(screen)
    assert list(tmp_path.iterdir()) == [source]
