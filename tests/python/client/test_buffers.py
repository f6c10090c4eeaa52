"""Storing and fetching, from every kind of array."""

import mmap
import socket
import time

import numd
import numpy as np
import pytest
import safetensors.torch
import torch
from numd import _safetensors
from numpy.testing import assert_array_equal

NUMPY_DTYPES = ["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u1", "?"]
GRID = np.arange(24.0).reshape(2, 3, 4)
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
@pytest.mark.parametrize("order", "<>")
def test_every_dtype_in_either_byte_order(client, dtype, order):
    x = GRID.astype(np.dtype(dtype).newbyteorder(order))
    assert client.put("x", x).nbytes == x.nbytes
    assert_array_equal(client.get("x"), GRID.astype(dtype), strict=True)
    assert_array_equal(client.get("x", out=np.empty_like(x)), x, strict=True)


@pytest.mark.parametrize(
    "x",
    [
        GRID.T,
        GRID[::-1, ::2],
        np.broadcast_to(GRID[0, 0], (5, 4)),
        np.float32(2.5),
        np.array(2.5, ">f4"),
        np.zeros((0, 3)),
        [[1, 2], [3, 4]],
        1.5,
    ],
)
def test_every_layout(client, x):
    assert client.put("x", x).shape == np.shape(x)
    got = client.get("x")
    assert got.shape == np.shape(x) and got.flags.writeable
    assert_array_equal(got, x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool])
def test_torch_tensors_both_ways(client, dtype, device):
    grid = torch.tensor(GRID, device=device).to(dtype).requires_grad_(dtype.is_floating_point)
    for x in (grid, grid[1], grid.mT, grid[1, 2, 3], grid[:1, 1, 1], grid[:0]):
        client.put("x", x)
        assert torch.equal(client.get("x", out=torch.empty_like(x)), x)


def test_odd_torch_tensors(client):
    negated = torch.tensor([1 + 2j]).conj().imag
    assert_array_equal(client.get(client.put("x", negated)), [-2])
    assert client.get(client.put("x", torch.tensor([7.0])), out=negated).item() == 7
    assert_array_equal(client.get(client.put("x", torch.eye(2).to_sparse())), np.eye(2))
    with torch.inference_mode():
        assert torch.equal(client.get("x", out=torch.empty(2, 2)), torch.eye(2))


def test_out_fills_only_its_own_elements(client):
    client.put("x", [1.0, 2.0])
    for whole in (np.zeros((3, 2)), torch.zeros(3, 2, dtype=torch.float64)):
        client.get("x", out=whole[1])
        client.get("x", out=whole[::2, 1])
        assert whole.tolist() == [[0, 1], [1, 2], [0, 2]]


def test_autograd_notices_a_write(client):
    weight = torch.nn.Parameter(torch.ones(2))
    loss = (weight * weight).sum()
    assert client.get(client.put("w", torch.zeros(2)), out=weight) is weight
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_bf16_reaches_numpy_only_when_asked(client):
    values = np.float32([1.5, -np.inf, 2.0**100])
    client.put("x", values, dtype=torch.bfloat16)
    for fetch in (lambda: client.get("x"), client.get_many):
        with pytest.raises(TypeError, match=r"'x' is bf16.*widen=True"):
            fetch()
    assert_array_equal(client.get("x", widen=True), values, strict=True)
    assert_array_equal(client.get("x", out=np.empty(3, "f4")), values)
    assert_array_equal(client.get("x", out=torch.empty(3)), values)
    assert_array_equal(client.get_many(widen=True)["x"], values)


@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        (np.zeros(3), ValueError, r"f64 \[2\], but its destination is f64 \[3\]"),
        (np.zeros(2, "i8"), ValueError, "i64"),
        (np.broadcast_to(0.0, 2), ValueError, "read-only"),
        ([0.0, 0.0], TypeError, "array"),
    ],
)
def test_a_destination_that_does_not_fit(client, out, error, words):
    client.put("x", [1.0, 2.0])
    with pytest.raises(error, match=words):
        client.get("x", out=out)
    assert not np.any(out)
    assert client.get("x").tolist() == [1, 2]


@pytest.mark.parametrize("x", [[1j], ["a"], None, np.datetime64("2020"), torch.tensor([1j])])
def test_a_dtype_that_numd_lacks(client, x):
    with pytest.raises(TypeError, match="numd has no dtype"):
        client.put("x", x)


@pytest.mark.parametrize("dtype", ["f32", "float32", np.float32, np.dtype(">f4"), torch.float32])
def test_dtypes_have_many_spellings(client, dtype):
    assert client.put("x", [1, 2], dtype=dtype) == numd.Buffer("x", "f32", (2,))
    assert_array_equal(client.get(client.zeros("z", 3, dtype)), np.zeros(3, "f4"), strict=True)


def test_a_lossy_conversion_keeps_the_old_buffer(client):
    client.put("x", [1])
    with pytest.raises(numd.BadArgument, match="300"):
        client.put("x", [300], dtype="u8")
    assert client.get("x").tolist() == [1]


def test_names_listing_and_deleting(client):
    names = ["a/b c+d", "a/é?#&=%2F", "b"]
    handles = [client.put(name, [i]) for i, name in enumerate(names)]
    assert client.buffers() == handles
    assert client.buffers("a/b c+") == [client.buffer(names[0])]
    assert client.get(client.put("copy", handles[1], dtype="f16")).tolist() == [1]
    client.delete(handles[1])
    with pytest.raises(numd.NotFound) as caught:
        client.get(names[1])
    assert (caught.value.code, caught.value.status) == ("not_found", 404)
    for bad in ("", "a//b", "a\nb"):
        with pytest.raises(ValueError, match="name"):
            client.put(bad, [1])


def test_ttl(client):
    client.put("x", [1], ttl=0.01)
    deadline = time.monotonic() + 30
    while client.buffers():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_checkpoints(client):
    def model():
        return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()

    saved, loaded = model().state_dict(), model().state_dict()
    handles = client.put_many(saved, prefix="model/")
    assert sorted(handles.values(), key=lambda handle: handle.name) == client.buffers()
    with pytest.raises(ValueError, match="absent"):
        client.get_many("model/", out={**loaded, "absent": torch.zeros(1)})
    assert not torch.equal(loaded["0.weight"], saved["0.weight"])
    client.get_many("model/", out=loaded)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)

    with pytest.raises(ValueError, match="name"):
        client.put_many({"good": [1], "..": [2]}, prefix="other/")
    assert client.get_many("other/") == client.put_many({}) == {}


def test_mapping(client, daemon):
    client.put_many({"x": GRID}, mappable=True)
    where = client.mapping("x")
    assert (where.name, where.dtype, where.shape) == ("x", "f64", GRID.shape)
    assert client.mapping(client.zeros("z", 1, mappable=True)).slab == where.slab
    with pytest.raises(numd.Conflict):
        client.mapping(client.put("plain", [1]))
    with socket.socket(socket.AF_UNIX) as side:
        side.connect(where.socket.replace("@", "\0", 1))
        side.sendall(f"{where.ticket}\n".encode())
        answer, (descriptor,), *_ = socket.recv_fds(side, 64, 1)
    with open(descriptor, "rb", buffering=0):
        assert (answer, where.kind) == (b"ok\n", "memfd" if daemon.backend == "cpu" else "cuda_vmm")
        if where.kind == "memfd":
            slab = mmap.mmap(descriptor, where.slab_bytes)
            mapped = np.frombuffer(slab, count=GRID.size, offset=where.offset)
            assert_array_equal(mapped, GRID.ravel())


def test_safetensors_agrees_with_the_stock_library():
    tensors = {
        "flag": torch.tensor([True]),
        "none": torch.zeros(0, 2),
        "é": torch.tensor(GRID).bfloat16(),
        "count": torch.tensor(3),
    }
    ours, metadata = _safetensors.loads(safetensors.torch.save(tensors, {"k": "v"}), device="cpu")
    theirs = safetensors.torch.load(_safetensors.dumps(tensors, metadata))
    torch.testing.assert_close([ours, theirs], [tensors, tensors], rtol=0, atol=0)
    assert metadata == {"k": "v"}


def test_safetensors_refuses_what_is_cut_short():
    whole = _safetensors.dumps({"x": GRID[0, 0]})
    for length in range(len(whole)):
        with pytest.raises(ValueError, match="safetensors"):
            _safetensors.loads(whole[:length])
