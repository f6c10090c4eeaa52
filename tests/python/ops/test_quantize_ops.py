"""quantize and dequantize, against NumPy, and what they refuse."""

import blockwise_rules as rules
import numd
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from plain_json import ask, post

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
BLOCKS = [(f, 2**s) for f in rules.VALUES for s in range(6 if f == "dynamic8" else 5, 13)]
BOOK = np.float32(np.sinh(np.linspace(-2, 2, 256)) / 4)
RAW = "application/octet-stream"
THREE = bytes([0x40, 0x40])  # in bf16

each_dtype = pytest.mark.parametrize("name", DTYPES)
each_format = pytest.mark.parametrize("format", rules.VALUES)


def assert_same(ours, expected):
    torch.testing.assert_close(torch.as_tensor(ours), torch.as_tensor(expected), rtol=0, atol=0)


def dequantize(client, **given):
    return client.call("dequantize", **given)["x"]


def sample(count, name="f32"):
    """Neighbouring runs differ in scale, so that a block with another's absmax shows."""
    rng = np.random.default_rng(count)
    scales = np.repeat(10 ** rng.uniform(-4, 1, count // 32 + 1), 32)[:count]
    return torch.from_numpy(rng.standard_normal(count) * scales).to(DTYPES[name])


def without_code(parts, format):
    if format == "fp4":
        assert_same(parts.pop("code"), rules.VALUES[format])
    return parts


def check_both_ways(client, x, format, block, **given):
    flat, book = x.float().flatten().numpy(), given.get("code")
    q, absmax = rules.quantize(flat, format, block, rules.DYNAMIC if book is None else book)
    parts = without_code(client.call("quantize", x=x, format=format, **given), format)
    shape = x.shape if format == "dynamic8" else -1
    assert_same(parts.pop("q"), torch.from_numpy(q).view(shape))
    assert_same(parts.pop("absmax"), absmax)
    assert not parts

    name = str(x.dtype).removeprefix("torch.")
    given |= dict(q=torch.from_numpy(q), absmax=absmax, out_shape=x.shape, out_dtype=name)
    y = dequantize(client, format=format, **given)
    expected = rules.dequantize(q, absmax, format, block, len(flat), book)
    assert_same(y, torch.from_numpy(expected).to(x.dtype).view(x.shape))
    return y


@each_dtype
@pytest.mark.parametrize(("format", "block"), BLOCKS)
def test_every_block_size(client, format, block, name):
    x = sample(2 * 8192 + 77, name)
    x[block : 2 * block] = 0
    y = check_both_ways(client, x, format, block, block_size=block)
    assert not y[block : 2 * block].any()


@each_format
@pytest.mark.parametrize("name", ["f32", "bf16"])
@pytest.mark.parametrize("shape", [(), (2,), (7,), (8,), (3, 3), (5, 13), (4096,), (2, 4096)])
def test_shapes_with_the_default_block(client, format, shape, name):
    x = sample(int(np.prod(shape)), name).view(shape)
    check_both_ways(client, x, format, 4096 if format == "dynamic8" else 64)


@each_format
@each_dtype
def test_one_scale_for_the_tensor(client, format, name):
    x = sample(20001, name)
    x[-1] = -77
    check_both_ways(client, x, format, len(x), scaling="tensor")
    check_both_ways(client, torch.zeros(3, dtype=x.dtype), format, 3, scaling="tensor")


@each_format
def test_many_tiles_for_each_processor(client, format):
    check_both_ways(client, sample(300_001, "bf16"), format, 1024, block_size=1024)


@each_dtype
def test_a_callers_book(client, name):
    check_both_ways(client, sample(9001, name), "dynamic8", 256, block_size=256, code=BOOK)


def test_a_book_may_repeat_values(client):
    book = np.sort(np.float32([*np.linspace(-1, 1, 15), *[0] * 241]))
    x = np.float32([-1, -0.07, -1e-9, 0, 1e-9, 0.07, 0.08, 1])
    y = dequantize(client, **client.call("quantize", x=x, code=book), code=book)
    assert_array_equal(y, np.float32([-1, 0, 0, 0, 0, 0, 1 / 7, 1]))


@pytest.mark.parametrize(
    ("format", "book", "borders"),
    [
        ("dynamic8", None, rules.borders(rules.DYNAMIC)),
        ("dynamic8", BOOK, rules.borders(BOOK)),
        ("nf4", None, rules.borders(rules.NF4)),
        ("fp4", None, np.concatenate([rules.FP4_BORDERS, -rules.FP4_BORDERS])),
    ],
)
def test_every_border_without_scaling(client, format, book, borders):
    beside = [np.nextafter(borders, np.float32(way)) for way in (-9, 9)]
    x = np.concatenate([borders, *beside, np.float32([0, -0.0, 1e-44, -1e-44, 2, -2, 3e38, -3e38])])
    given = dict(format=format, scaling="none", code=book)
    parts = client.call("quantize", x=x, **given)
    q = rules.encode(x, format, rules.DYNAMIC if book is None else book)
    assert list(without_code(parts, format)) == ["q"]
    assert_same(parts["q"], q)
    y = dequantize(client, q=q, out_shape=x.shape, **given)
    assert_same(y, rules.dequantize(q, np.float32([1]), format, len(x), len(x), book))


@each_format
@pytest.mark.parametrize("top", [np.finfo(np.float32).max, 2.0**127, 2.0**-126, 2.0**-127])
def test_the_ends_of_f32(client, format, top):
    x = torch.linspace(-1, 1, 129) * top
    y = check_both_ways(client, x, format, 64, block_size=64)
    assert y[-1] == (top if top >= 2.0**-126 else 0)


@pytest.mark.parametrize(
    ("format", "block", "count"),
    [
        *(
            (format, *size)
            for format in rules.VALUES
            for size in [(64, 40001), (256, 999), (64, 1)]
        ),
        pytest.param("nf4", 32, 8_500_001, marks=pytest.mark.large),
    ],
)
def test_nested(client, format, block, count):
    x, inner = sample(count).numpy(), block if format == "dynamic8" else 256
    given = dict(format=format, block_size=block)
    parts = client.call("quantize", x=x, nested=True, **given)
    q, absmax = rules.quantize(x, format, block)
    offset = np.float32(absmax.mean(dtype=np.float64))
    codes, scales = rules.quantize(absmax - offset, "dynamic8", inner)
    assert list(without_code(parts, format)) == ["q", "absmax", "nested_absmax", "nested_offset"]
    for ours, expected in zip(parts.values(), (q, codes, scales, offset), strict=True):
        assert_same(ours, expected)
    for book in (None, BOOK):
        absmax = rules.dequantize(codes, scales, "dynamic8", inner, len(codes), book) + offset
        y = dequantize(client, **parts, **given, nested_code=book, out_shape=x.shape)
        assert_same(y, rules.dequantize(q, absmax, format, block, count))


@each_format
@each_dtype
@pytest.mark.parametrize("full", [60, 70, 81])
def test_a_nested_absmax_never_overflows(client, format, name, full):
    """The largest absmax lies between two codes, and the nearer may be too much for the dtype."""
    top = torch.finfo(DTYPES[name]).max
    x = torch.zeros(100, 64, dtype=DTYPES[name])
    x[:full, 0] = top
    given = dict(format=format, block_size=64)
    parts = client.call("quantize", x=x, nested=True, **given)
    y = dequantize(client, **parts, **given, out_shape=x.shape, out_dtype=name)
    torch.testing.assert_close(y, x, rtol=0.02, atol=0)


@each_format
@pytest.mark.parametrize("given", [{}, {"scaling": "tensor"}, {"scaling": "none"}])
def test_empty(client, format, given):
    for nested in {False, not given}:
        parts = client.call("quantize", x=np.zeros((3, 0)), format=format, nested=nested, **given)
        assert dequantize(client, **parts, format=format, out_shape=(3, 0), **given).shape == (3, 0)
        assert parts.pop("nested_offset", 0) == 0
        assert not any(part.size for part in without_code(parts, format).values())


@pytest.mark.parametrize("format", ["dynamic8", "fp4"])
@pytest.mark.parametrize("count", [8, 1000])
def test_the_parts_decode_without_their_format(client, format, count):
    x, block = sample(count).numpy(), 4096 if format == "dynamic8" else 64
    expected = rules.dequantize(*rules.quantize(x, format, block), format, block, count)
    assert_same(dequantize(client, **client.call("quantize", x=x, format=format)), expected)


def test_nf4_is_not_decoded_as_dynamic8(client):
    with pytest.raises(numd.BadArgument, match="must be those that were quantized"):
        dequantize(client, **client.call("quantize", x=sample(1000), format="nf4"))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_four_bit_codes_are_read_as_bytes(client, dtype):
    q, table = np.arange(255, -1, -1, dtype=np.uint8), np.float32(np.cos(np.arange(16)))
    absmax = np.arange(8, dtype=np.float32)
    declared = torch.from_numpy(q).view(dtype).view(-1, 1)
    y = dequantize(client, q=declared, absmax=absmax, format="nf4", code=table)
    assert_same(y, rules.dequantize(q, absmax, "nf4", 64, 512, table))


def test_plain_json(client):
    for nested in (False, True):
        parts = post(client, "quantize", {"x": [[-4, 0, 4]], "format": "nf4", "nested": nested})
        assert parts["q"] == {"dtype": "u8", "shape": [2], "data": [0x07, 0xF7]}
        for given in (parts, {key: part["data"] for key, part in parts.items()}):
            x = post(client, "dequantize", given | {"format": "nf4"})["x"]
            assert x == {"dtype": "f32", "shape": [4], "data": [-4, 0, 4, 0]}


@pytest.mark.large
@pytest.mark.parametrize(("format", "nested"), [("dynamic8", False), ("nf4", True)])
def test_past_2_to_the_31(client, daemon, format, nested):
    if daemon.backend != "cuda":
        pytest.skip("it takes 6 GiB")
    count = 2**31 + 65
    x = client.zeros("x", count, "bf16")
    ask(client, "PATCH", f"/v1/buffers/x?offset={2 * count - 2}", THREE, **{"Content-Type": RAW})
    names = ["q", "absmax", "nested_absmax", "nested_offset"][: 4 if nested else 2]
    parts = client.call("quantize", x=x, format=format, nested=nested, store={n: n for n in names})
    client.delete(x)
    dequantize(client, **parts, format=format, out_shape=(count,), out_dtype="bf16", store="x")
    for first, last in [(0, bytes(2)), (count - 100, THREE)]:
        span = f"bytes={2 * first}-{2 * first + 199}"
        assert ask(client, "GET", "/v1/buffers/x", Accept=RAW, Range=span) == bytes(198) + last


@each_format
@each_dtype
@pytest.mark.parametrize("scaling", ["block", "tensor", "none"])
def test_the_first_element_that_is_not_finite_is_named(client, format, name, scaling):
    x = sample(9003, name)
    for at, value, words in [(9002, np.inf, "inf"), (4101, np.nan, "NaN"), (4099, -np.inf, "-inf")]:
        x[at] = value
        with pytest.raises(numd.BadArgument, match=f"x: element {at} is {words}"):
            client.call("quantize", x=x, format=format, scaling=scaling, store="q")
    assert not client.buffers()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (dict(block_size=0), "block_size: 0 is below"),
        (dict(block_size=100), "block_size is 100.*power of two from 64 to 4096"),
        (dict(block_size=32), "block_size is 32, and for 8-bit"),
        (dict(block_size=8192), "block_size: 8192 is above"),
        (dict(block_size=2**64), "block_size"),
        (dict(block_size=64, scaling="tensor"), "block_size is only for"),
        (dict(nested=True, scaling="none"), "nested is only for"),
        (dict(format="nf8"), "format.*nf4"),
        (dict(x=[1e39]), "x: element 0 is 1e.39, which f32 cannot hold"),
        (dict(code=BOOK[:255]), "code has 255 values"),
        (dict(code=BOOK[::-1]), "code must be ascending, but element 1"),
        (dict(code=np.append(BOOK[1:], np.inf)), "code must be finite, but element 255"),
        (dict(code=np.append(np.nan, BOOK[1:])), "element 0 is NaN"),
        (dict(code=rules.NF4, format="nf4"), "code is only for"),
        (dict(store={"nested_offset": "o"}), "no output nested_offset"),
    ],
)
def test_quantize_refusals(client, given, words):
    with pytest.raises(numd.BadArgument, match=words):
        client.call("quantize", **{"x": [1.0], **given})


NESTED = dict(absmax=np.uint8([1, 2]), nested_absmax=[1.0], nested_offset=np.float32(1))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(out_shape=(129,)), "q holds 64 bytes.*129 elements of 4 bits take 65"),
        (dict(out_shape=(2**40,)), "q holds 64 bytes"),
        (dict(block_size=32), "absmax has 2 values, but 128 elements in blocks of 32 need 4"),
        (dict(block_size=100), "block_size is 100"),
        (dict(scaling="tensor"), "absmax has 2 values.*need 1"),
        (dict(scaling="none"), "absmax is not for"),
        (dict(absmax=None), "absmax is missing"),
        (dict(out_dtype="u8"), "out_dtype must be"),
        (dict(code=BOOK), "code has 256 values, and 4-bit codes need 16"),
        (dict(code=np.full(16, np.nan)), "code must be finite"),
        (dict(format="dynamic8", q=[256], absmax=[1.0]), "q: element 0 is 256"),
        (dict(format="dynamic8", q=[1.0]), "q must be integers"),
        (dict(absmax=np.uint8([1, 2])), "needs both nested_absmax and nested_offset"),
        (NESTED | dict(nested_offset=None), "needs both"),
        (NESTED | dict(absmax=[1.0, 2.0]), "a nested absmax must be integers"),
        (NESTED | dict(absmax=np.uint8([1])), "absmax has 1 values"),
        (NESTED | dict(nested_absmax=[1.0, 2.0]), "nested_absmax has 2 values"),
        (NESTED | dict(nested_offset=[1.0, 2.0]), "nested_offset must be one number"),
        (NESTED | dict(nested_code=BOOK[::-1]), "nested_code must be ascending"),
        (NESTED | dict(scaling="tensor"), "a nested absmax is only for"),
    ],
)
def test_dequantize_refusals(client, change, words):
    given = dict(q=np.zeros(64, np.uint8), absmax=[1.0, 2.0], format="nf4")
    with pytest.raises(numd.BadArgument, match=words):
        dequantize(client, **given | change)
