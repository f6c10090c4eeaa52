"""What numctl quantize and dequantize do with the files around a model's weights."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from daemons import PATIENCE_SECONDS
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"
NAMES = ["model.embed_tokens.weight", "lm_head.weight"]
NAMES += [f"model.layers.{i}.mlp.{side}_proj.weight" for i in (0, 1) for side in ("up", "down")]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for path, text in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)


def make_model(shards=None, **config):
    """The folder `m`. shards gives the number of each tensor's."""
    write({"m/config.json": json.dumps({"model_type": "llama", "hidden_size": 8} | config)})
    torch.manual_seed(0)
    tensors = {name: torch.randn(8, 8) for name in NAMES}
    files = [f"model-0000{i}-of-00003.safetensors" for i in shards or []]
    places = dict(zip(NAMES, files or ["model.safetensors"] * len(NAMES), strict=True))
    for file in set(places.values()):
        save_file({k: v for k, v in tensors.items() if places[k] == file}, f"m/{file}")
    if shards:
        write({f"m/{INDEX}": json.dumps({"metadata": {"note": 1}, "weight_map": places})})
    return tensors


def contents(folder="."):
    paths = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def refusal(numctl):
    """refusal(*words) gives the message, once nothing has changed."""

    def run(*words, status=1):
        before = contents()
        said = numctl(*words, status=status).stderr
        assert contents() == before
        return said

    return run


# ---- Folders ----


@pytest.mark.parametrize("seed", range(4))
def test_the_index_describes_the_shards(numctl, seed):
    plain = make_model(random.Random(seed).choices([1, 2, 3], k=len(NAMES)))
    numctl("quantize", "m", "-o", "nf4", "--nested")
    numctl("dequantize", "nf4/", "-o", "back/")
    for folder in ("nf4", "back"):
        assert contents(folder).keys() == contents("m").keys()
        shards = {path.name: load_file(path) for path in Path(folder).glob("*.safetensors")}
        tensors = {k: v for shard in shards.values() for k, v in shard.items()}
        assert read_json(f"{folder}/{INDEX}") == {
            "metadata": {"note": 1, "total_size": sum(t.nbytes for t in tensors.values())},
            "weight_map": {name: file for file, shard in shards.items() for name in shard},
        }
    torch.testing.assert_close(tensors, plain, rtol=0.2, atol=0.3)


def test_a_cache_snapshot_becomes_files_of_its_own(numctl):
    make_model()
    copied = ["tokenizer.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "a/b/é.txt"]
    others = ["onnx/a.json", "onnx/b/model.onnx", "onnx/c.json", "pytorch_model.bin", ".git/HEAD"]
    write({f"m/{name}": name for name in copied + others})
    Path("blobs").mkdir()
    for i, path in enumerate([p for p in Path("m").rglob("*") if p.is_file()]):
        path.symlink_to(path.rename(f"blobs/{i}").absolute())
    before = contents("blobs")

    printed = numctl("quantize", "m", "-o", "nf4").stdout.splitlines()
    assert printed[-2:] == [f"left out {n} (other weights)" for n in ("onnx", "pytorch_model.bin")]
    files = {name: data for name, data in contents("nf4").items() if data}
    assert files.keys() == {*copied, "config.json", "model.safetensors"}
    assert all(files[name] == name.encode() for name in copied)
    assert not any(path.is_symlink() for path in Path("nf4").rglob("*"))
    assert Path("nf4").stat().st_mode == Path("m").stat().st_mode
    assert contents("blobs") == before


def test_the_config_keeps_its_values(numctl):
    values = {"big": 2**63 + 1, "one": 1.0, "limit": [0.0, float("inf")], "none": None, "no": []}
    values |= {"mixed": [[["a"], 1e-5], [True]], "text": 'é "\n\u2028', "empty": {}}
    make_model(**values)
    numctl("quantize", "m", "-o", "fp4", "--format", "fp4", "--nested", "--keep", "*1.mlp.up*")
    config = read_json("fp4/config.json")
    settings = config.pop("quantization_config")
    assert repr(config) == repr(read_json("m/config.json"))
    assert settings["bnb_4bit_quant_type"] == "fp4" and settings["bnb_4bit_use_double_quant"]
    assert {"lm_head", "model.layers.1.mlp.up_proj"} < set(settings["llm_int8_skip_modules"])


def test_where_a_folder_may_go(numctl, refusal):
    make_model()
    write({"mine/notes.txt": "mine", "file": "mine"})
    Path("link").symlink_to("m")
    for taken in ("m", "link", "mine", ".", "m/../mine/"):
        assert "not empty" in refusal("quantize", "m", "-o", taken)
    assert "Not a directory" in refusal("quantize", "m", "-o", "file")
    assert "No such file" in refusal("quantize", "m", "-o", "no/where")
    assert "No such file" in refusal("quantize", "none", "-o", "out")
    assert "-o FOLDER" in refusal("quantize", "m", "-o", "x.safetensors", status=2)
    assert "-o FILE" in refusal("quantize", "m/model.safetensors", "-o", "out", status=2)

    Path("empty").mkdir()
    for free in ("empty", "m/inside", "m/again"):
        numctl("quantize", "m", "-o", free)
        assert contents(free).keys() == {"config.json", "model.safetensors"}


def test_a_failure_in_the_last_shard_leaves_nothing(refusal):
    make_model([1, 1, 2, 2, 2, 3])
    save_file({NAMES[-1]: torch.full((8, 8), torch.nan)}, "m/model-00003-of-00003.safetensors")
    write({"m/extra/notes.txt": "notes"})
    assert NAMES[-1] in refusal("quantize", "m", "-o", "nf4")


def test_an_interruption_leaves_nothing(numctl, start_daemon):
    make_model()
    stalled = start_daemon()
    stalled.process.send_signal(signal.SIGSTOP)
    try:
        words = ["--url", stalled.url, "quantize", "m", "-o", "nf4"]
        process = subprocess.Popen([*numctl.command, *words])
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not list(Path().glob("nf4.*/model.safetensors*")):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == -signal.SIGTERM
    finally:
        stalled.process.send_signal(signal.SIGCONT)
    assert os.listdir() == ["m"]


FIRST = "model-00001-of-00003.safetensors"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{}", "model_type"),
        ("config.json", "", "config.json: this is empty"),
        ("config.json", '{"model_type": "llama",', "config.json: "),
        ("config.json", '{"model_type": "bert"}', "no linear layer of a bert model"),
        ("config.json", '{"model_type": "bloom", "slow_but_exact": true}', "slow_but_exact"),
        (INDEX, None, "neither model.safetensors"),
        (INDEX, "[]", "expected a JSON object"),
        (INDEX, '{"weight_map": 1}', "no weight_map"),
        (INDEX, json.dumps({"weight_map": {"x": f"../m/{FIRST}"}}), "file of this folder"),
        (INDEX, json.dumps({"weight_map": {"x": FIRST}}), "no shard has"),
        (FIRST, None, f"{FIRST}: No such file"),
        (FIRST, "version https://git-lfs.github.com/spec/v1", "not a safetensors file"),
    ],
)
def test_damaged_folders(refusal, name, text, message):
    make_model([1, 1, 2, 2, 3, 3])
    Path("m", name).unlink() if text is None else write({f"m/{name}": text})
    assert message in refusal("quantize", "m", "-o", "nf4")


def test_an_unfinished_download_is_refused(refusal):
    make_model()
    Path("m/tokenizer.json").symlink_to("../blobs/none")
    assert "tokenizer.json is a link to nothing" in refusal("quantize", "m", "-o", "nf4")


# ---- Kinds ----


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "falcon", "siglip", "electra", "vit"])
def test_an_unknown_kind_is_refused(refusal, kind):
    make_model(model_type=kind)
    for source, target in (("m", "nf4"), ("m/model.safetensors", "nf4.safetensors")):
        said = refusal("quantize", source, "-o", target)
        assert f'"{kind}"' in said and "BitsAndBytesConfig" in said and "beside it" in said


def test_what_contradicts_the_config(numctl, refusal):
    make_model()
    assert "--conv1d is wrong" in refusal("quantize", "m", "-o", "nf4", "--conv1d", "yes")
    assert "nothing in it is quantized" in refusal("dequantize", "m", "-o", "back")
    numctl("quantize", "m", "-o", "nf4")
    assert "already quantized" in refusal("quantize", "nf4", "-o", "again")
    make_model(quantization_config={"quant_method": "fp8"})
    assert "already quantized" in refusal("quantize", "m", "-o", "again")


# ---- A single file ----

ONE_FILE = ["quantize", "m/model.safetensors", "-o", "out/model.safetensors"]


def test_a_config_beside_the_output_is_brought_up_to_date(numctl):
    make_model()
    mine = read_json("m/config.json") | {"mine": 1}
    compute = {"bnb_4bit_compute_dtype": "float16"}
    write({"out/config.json": json.dumps(mine | {"quantization_config": compute})})
    for format in ("nf4", "fp4"):
        assert "wrote out/config.json" in numctl(*ONE_FILE, "--format", format).stdout
        config = read_json("out/config.json")
        settings = config.pop("quantization_config")
        assert config == mine
        assert settings.items() > (compute | {"bnb_4bit_quant_type": format}).items()

    Path("back").mkdir()
    numctl("dequantize", "out/model.safetensors", "-o", "back/model.safetensors")
    assert read_json("back/config.json") == mine


def test_any_other_config_there_is_left_alone(refusal):
    make_model()
    for text in ('{"port": 80}', '{"model_type": "llama", "hidden_size": 16}'):
        write({"out/config.json": text})
        assert "folder of its own" in refusal(*ONE_FILE)
    Path("out/config.json").unlink()
    Path("out/config.json").symlink_to("../m/config.json")
    assert "folder of its own" in refusal(*ONE_FILE)
    shutil.move("m/model.safetensors", "m/floats.safetensors")
    assert "input's own" in refusal("quantize", "m/floats.safetensors", "-o", "m/model.safetensors")


def test_under_another_name_the_settings_are_printed(numctl):
    make_model()
    numctl("quantize", "m", "-o", "nf4")
    before = contents("m")
    printed = numctl("quantize", "m/model.safetensors", "-o", "m/small.safetensors").stdout
    addition = json.loads("{" + printed.splitlines()[-1] + "}")
    assert read_json("m/config.json") | addition == read_json("nf4/config.json")
    assert contents("m") == before | {"small.safetensors": contents("nf4")["model.safetensors"]}


def test_one_shard_is_not_a_model(refusal):
    make_model([1, 1, 1, 2, 2, 3])
    assert "give its folder" in refusal("quantize", f"m/{FIRST}", "-o", "x.safetensors")


def test_another_program_s_config_counts_as_none(numctl):
    make_model()
    write({"m/config.json": '{"port": 80}'})
    Path("out").mkdir()
    assert "chosen by their names" in numctl(*ONE_FILE).stderr
    assert contents("out").keys() == {"model.safetensors"}
