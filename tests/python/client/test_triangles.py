"""A call gives the same answer whether or not it travels as triangles and in slices."""

import io
import re
from dataclasses import replace

import numd
import numpy as np
import pytest
import torch
from numd import _slices, _stripes, _triangles
from numd._tensors import to_host

# Each shape takes another way, given the thresholds below.
INLINE, SLICED, STRIPED = (150, 150), (5, 23, 33, 33), (301, 301)
ALL_WAYS = pytest.mark.parametrize("shape", [INLINE, SLICED, STRIPED], ids=str)


@pytest.fixture(autouse=True)
def low_thresholds(monkeypatch):
    monkeypatch.setattr(_triangles, "PACKED_BYTES", 64 << 10)
    monkeypatch.setattr(_triangles, "_BLOCK_BYTES", 48 << 10)
    monkeypatch.setattr(_slices, "_SMALLEST_SLICE", 128 << 10)
    monkeypatch.setattr(_stripes, "STRIPE_BYTES", 256 << 10)


@pytest.fixture
def heads(relay, relayed):
    """The heads of the requests that `relayed` makes from now on."""
    relayed.cholesky([[1.0]])
    seen = []
    relay.before_request = seen.append
    return seen


def sent_bytes(heads):
    return sum(map(int, re.findall(r"Content-Length: (\d+)", "".join(heads))))


def spd(shape, dtype=np.float32):
    x = np.random.default_rng(shape).standard_normal(shape)
    a = x @ x.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])
    return (a + a.swapaxes(-1, -2)).astype(dtype)


def outcome(call):
    """The bits of a call's outputs, or all that its error says."""
    try:
        return {key: (x.dtype, x.shape, x.tobytes()) for key, x in call().items()}
    except numd.Error as error:
        return type(error), str(error), error.details


def plain_outcome(client, op, arguments, **inputs):
    """The call on buffers that were sent whole, with its first output stored and fetched whole."""

    def call():
        buffers = {key: client.put(key, value) for key, value in inputs.items()}
        outputs = client.call(op, store="result", **buffers, **arguments)
        return {k: client.get(x) if isinstance(x, numd.Buffer) else x for k, x in outputs.items()}

    return outcome(call)


def assert_plain(relayed, client, op, arguments, **inputs):
    got = outcome(lambda: relayed.call(op, **inputs, **arguments))
    assert [buffer for buffer in client.buffers() if buffer.name.startswith(".")] == []
    is_same = got == plain_outcome(client, op, arguments, **inputs)  # too long for pytest to show
    assert is_same, str(got)[:300]
    return got


@pytest.mark.parametrize("triangle", ["lower", "upper", "symmetric"])
def test_packing_in_blocks_of_any_size(triangle):
    rng = np.random.default_rng(0)
    for _ in range(100):
        n, size = int(rng.integers(1, 20)), int(rng.integers(1, 4000))
        a = rng.standard_normal((*rng.integers(0, 4, rng.integers(3)), n, n))
        a = a.astype(rng.choice(["f4", "f8"]))
        rows, columns = np.triu_indices(n) if triangle == "upper" else np.tril_indices(n)
        expected = a[..., rows, columns].tobytes()
        source = _triangles.Triangles(to_host(a), triangle)
        assert source.nbytes == len(expected)
        for block in source.blocks(size):
            assert source.pack(block).tobytes() == expected[block.span]

        out, stream = np.full_like(a, np.nan), io.BytesIO(expected)
        landing = _triangles.Triangles(to_host(out), triangle)
        assert sum(landing.unpack(b, stream.readinto) for b in landing.blocks(size)) == len(
            expected
        )
        kept = np.triu(a) if triangle == "upper" else np.tril(a)
        mirrored = np.tril(a, -1).swapaxes(-1, -2) if triangle == "symmetric" else 0
        assert np.array_equal(out, kept + mirrored)


@pytest.mark.parametrize("n", [9, 128])
@pytest.mark.parametrize("make", [np.copy, np.tril])
def test_any_one_element_above_the_diagonal_is_noticed(n, make):
    rng = np.random.default_rng(n)
    sound = make(spd((256 * 128 // n**2, n, n)))

    def pack(a):
        triangles = _triangles.needed(to_host(a), "symmetric", {})
        return [triangles.pack(block) for block in triangles.blocks(int(rng.integers(2e4, 2e5)))]

    assert pack(sound)
    for _ in range(40):
        a = sound.copy()
        row, column = sorted(rng.choice(n, 2, replace=False))
        a[rng.integers(len(a)), row, column] += rng.choice([0.1, -0.1, np.nan, np.inf])
        with pytest.raises(_triangles.Ambiguous):
            pack(a)


@ALL_WAYS
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (np.copy, {}),
        (np.tril, {}),
        (lambda a: a + np.triu(a, 1) * np.float32(1e-4), {}),
        (lambda a: a + np.triu(a * np.nan, 1), {"upper": False}),
        (lambda a: a + np.tril(a * np.nan, -1), {"upper": True}),
        (lambda a: a + np.triu(a, 1), {"check": False}),
    ],
    ids=["symmetric", "lower", "nearly", "named lower", "named upper", "unchecked"],
)
def test_half_travels_and_the_factor_is_the_same(client, relayed, heads, shape, make, arguments):
    a = make(spd(shape))
    got = assert_plain(relayed, client, "cholesky", arguments, a=a)
    assert sent_bytes(heads) < 0.53 * a.nbytes
    ways = [sum(head.startswith(verb) for head in heads) > 1 for verb in ("POST", "PATCH")]
    assert ways == [shape == SLICED, shape == STRIPED]
    assert all("triangle=" in head for head in heads if head.startswith("GET"))

    factor = np.frombuffer(got["factor"][2], a.dtype).reshape(shape)
    reference = np.linalg.cholesky(spd(shape, np.float64))
    assert np.allclose(
        factor.swapaxes(-1, -2) if arguments.get("upper") else factor, reference, atol=1e-4
    )


@ALL_WAYS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_op(client, relayed, shape, dtype):
    a = spd(shape, dtype)
    factor, b = np.linalg.cholesky(a), a[..., :3].copy()
    for op, inputs in [
        ("spd_solve", {"a": a, "b": b}),
        ("spd_solve", {"a": a, "b": b[..., 0]}),
        ("cholesky_solve", {"factor": factor, "b": b}),
        ("triangular_solve", {"factor": factor, "b": b}),
        ("cholesky_inverse", {"factor": factor}),
        ("cholesky_logdet", {"factor": factor}),
        ("cholesky_logdet", {"factor": factor.swapaxes(-1, -2)}),
    ]:
        assert isinstance(assert_plain(relayed, client, op, {}, **inputs), dict)


@ALL_WAYS
@pytest.mark.parametrize("arguments", [{}, {"check": False}, {"jitter": 0.1}], ids=str)
@pytest.mark.parametrize(
    ("place", "value"),
    [((1, -2), 9), ((-2, 1), np.nan), ((1, -2), np.nan), ((-1, -1), -1), ((4, 4), np.inf)],
)
def test_faults_are_reported_as_of_the_whole(client, relayed, shape, arguments, place, value):
    a = spd(shape)
    flat = a.reshape(-1, *shape[-2:])
    flat[(len(flat) // 2, *place)] = flat[(-1, *place)] = value
    got = assert_plain(relayed, client, "cholesky", arguments, a=a)
    assert arguments or isinstance(got, tuple)


@ALL_WAYS
def test_other_refusals_are_of_the_whole_too(client, relayed, shape):
    a = spd(shape)
    singular = np.linalg.cholesky(a)
    singular.reshape(-1)[-1] = 0
    for op, arguments, inputs in [
        ("cholesky_inverse", {}, {"factor": a}),
        ("cholesky_inverse", {}, {"factor": singular}),
        ("spd_solve", {}, {"a": a, "b": a[..., 1:, :]}),
        ("cholesky", {}, {"a": a[..., 1:]}),
        ("cholesky", {"upper": "maybe"}, {"a": a}),
    ]:
        assert isinstance(assert_plain(relayed, client, op, arguments, **inputs), tuple)


@ALL_WAYS
def test_tensors_come_back_as_tensors(relayed, shape):
    a = spd(shape)
    assert torch.equal(relayed.cholesky(torch.from_numpy(a)), torch.from_numpy(relayed.cholesky(a)))


def test_a_batch_is_sliced_only_where_that_keeps_its_bits(relayed, heads):
    a = spd(SLICED)
    relayed.cholesky(a, store="factor")
    relayed.cholesky_solve(relayed.buffer("factor"), a)
    relayed._ops["cholesky"] = replace(relayed._ops["cholesky"], max_sliced_order=SLICED[-1] - 1)
    relayed.cholesky(a)
    assert sum(head.startswith("POST") for head in heads) == 3


def test_a_slice_that_breaks_off_fails_the_call(relay, relayed, heads):
    relay.cut_reply("POST", after=1000)
    with pytest.raises(numd.ConnectionFailed, match="broke off"):
        relayed.cholesky(spd(SLICED))
