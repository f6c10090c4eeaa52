"""State survives being split into tensors and JSON, and fingerprints see every change."""

import json
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from numd.torch._runs.frozen import fingerprints
from numd.torch._runs.tree import DTYPE_NAMES, Decoder, Encoder, bytes_of, specs_in

TORCH_DTYPES = [*DTYPE_NAMES, torch.complex64, torch.uint16, torch.float8_e4m3fn]
NUMPY_DTYPES = ["f4", "f8", ">i4", "u2", "u8", "c16", "?", "S3", "M8[s]", "f2"]
KEYS = ["a", "b", "a.b", "0", 0, 1, -(2**70), (1, "x"), None, 1.5, "", "\n\ud800", "é" * 300, "#2"]
SCALARS = [
    *(None, True, False, 0, -1, 2**53 + 1, -(10**5000), 0.1, -0.0, 5e-324, 1 + 2j),
    *(float("nan"), float("inf"), float("-inf"), "", "text\0\udfff", b"\xff\0", bytearray(b"x")),
    *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), range(1, 9, 2), Path("a/b")),
    *(np.float32(0.1), np.uint64(2**64 - 1), np.bool_(True), np.str_("é"), np.dtype(">f4")),
]


def draw_tensor(rng):
    shape = [rng.choice([0, 1, 2, 2, 3]) for _ in range(rng.choice([0, 1, 2, 4, 9]))]
    dtype = rng.choice(TORCH_DTYPES)
    size = torch.Size(shape).numel() * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    raw = [rng.randrange(2 if dtype == torch.bool else 256) for _ in range(size)]
    tensor = torch.tensor(raw, dtype=torch.uint8).view(dtype).view(shape)
    return tensor.permute(rng.sample(range(len(shape)), len(shape)))


def draw_array(rng):
    dtype, shape = np.dtype(rng.choice(NUMPY_DTYPES)), rng.choice([(), (0,), (3,), (2, 3)])
    raw = bytes(rng.randrange(2) for _ in range(int(np.prod(shape)) * dtype.itemsize))
    return np.frombuffer(raw, dtype).reshape(shape).T


def draw(rng, depth=0):
    choice = rng.randrange(11 if depth < 3 else 4)
    if choice < 4:
        return [draw_tensor, draw_array, *[lambda rng: rng.choice(SCALARS)] * 2][choice](rng)
    keys = rng.sample(KEYS, rng.randrange(5))
    if choice == 4:
        return rng.choice([set, frozenset, Counter])(keys)
    items = [draw(rng, depth + 1) for _ in keys]
    if choice < 7:
        return rng.choice([list, tuple, lambda items: deque(items, 7)])(items)
    kind = rng.choice([dict, OrderedDict, lambda pairs: defaultdict(list, pairs)])
    mapping = kind(zip(keys, items, strict=True))
    if type(mapping) is OrderedDict and choice == 10:
        mapping._metadata = OrderedDict({"": {"version": 2}})
    return mapping


def described(value):
    """Its type and all its bits."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, bytes_of(value).numpy().tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, dict):
        extra = getattr(value, "_metadata", None), getattr(value, "default_factory", None)
        return type(value), [described(pair) for pair in value.items()], extra
    if isinstance(value, list | tuple | deque):
        return type(value), [described(item) for item in value], getattr(value, "maxlen", None)
    return type(value), repr(value) if isinstance(value, float) else value


def round_trip(value):
    encoder = Encoder()
    node = json.loads(json.dumps(encoder.encode("part", value), allow_nan=False))
    assert sorted(key for key, _ in specs_in(node)) == sorted(encoder.tensors)
    for key, tensor in encoder.tensors.items():
        assert key.startswith("part/") and key.isprintable() and len(key.encode()) <= 255
        assert tensor.dtype in DTYPE_NAMES and tensor.ndim <= 8
    tensors = {key: tensor.contiguous().clone() for key, tensor in encoder.tensors.items()}
    decoded = Decoder(tensors, Encoder()).decode(node)
    for tensor in tensors.values():  # The value must own its memory.
        tensor.zero_()
    return decoded


def test_random_state_comes_back_the_same():
    for seed in range(400):
        value = draw(random.Random(seed))
        assert described(round_trip(value)) == described(value), seed


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_tensor_keeps_its_layout():
    dense = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    sparse = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], [4], check_invariants=True)
    back = round_trip([dense, sparse])
    assert back[0].stride() == dense.stride() and torch.equal(back[0], dense)
    assert not back[1].is_coalesced() and back[1]._values().tolist() == [1, 2, 3]


def test_keys_are_those_of_the_state_dict():
    encoder, one = Encoder(), torch.ones(1)
    encoder.encode("optimizer", {"state": {3: {"exp_avg": one}}, "list": [one], "list.0": one})
    keys = ["state.3.exp_avg", "list.0", "list.0#2"]
    assert list(encoder.tensors) == [f"optimizer/{key}" for key in keys]


@pytest.mark.parametrize(
    "value",
    [
        print,
        object(),
        namedtuple("Pair", "a b")(1, 2),
        np.array([None]),
        torch.empty(1, device="meta"),
        torch.nn.UninitializedParameter(),
        {torch.ones(1): 1},
        defaultdict(lambda: 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_by_its_part_and_key(value):
    with pytest.raises(TypeError, match=r"the part 'ema': 'outer\.1'"):
        Encoder().encode("ema", {"outer": [0, value]})


def test_a_state_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(TypeError, match="contains itself"):
        Encoder().encode("part", loop)


def test_a_node_cannot_name_code():
    with pytest.raises(ValueError, match="needs a later numd"):
        Decoder({}, Encoder()).decode({"os.system": ["true"]})


@pytest.mark.parametrize("size", [1, 7, 4096, 10_000, 70_001])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_fingerprint_sees_any_change(device, dtype, size):
    rng = random.Random(size)
    original = torch.randn(size + 1, generator=torch.Generator().manual_seed(0)).to(dtype)[1:]
    changed = {"negated": -original}
    if size > 1:
        changed |= {"rolled": original.roll(4), "reversed": original.flip(0)}
    for trial in range(20):
        changed[f"bit {trial}"] = flipped = original.clone()
        flipped.view(torch.uint8)[rng.randrange(flipped.nbytes)] ^= 1 << rng.randrange(8)
    found = fingerprints({k: t.to(device) for k, t in (changed | {"same": original}).items()})
    expected = fingerprints({"alone": original})["alone"]
    assert [key for key in found if found[key] == expected] == ["same"]
