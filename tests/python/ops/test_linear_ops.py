"""linear and linear_4bit, against float64 NumPy and the recorded outputs of bitsandbytes."""

import blockwise_rules as rules
import numd
import numpy as np
import pytest
import torch
from plain_json import post
from recorded import load_case, relative_error

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
large = pytest.mark.large

# Rows, outputs and depth, on both sides of each tile's edge and of each change of route.
SIZES = [
    (1, 1, 1),
    (1, 5, 3),
    (3, 37, 1001),
    (5, 9, 520),
    (1, 7, 32),
    (1, 130, 288),
    (8, 33, 1376),
    (9, 17, 96),
    (17, 129, 544),
    (33, 3, 256),
    (2, 3, 9024),
    (21, 11, 77),
    (131, 19, 64),
    (136, 5, 40),
    (41, 261, 608),
    (64, 70, 1056),
    (259, 35, 531),
    pytest.param(1, 4099, 4128, marks=large),
    pytest.param(128, 1000, 2080, marks=large),
    pytest.param(300, 1027, 1031, marks=large),
    pytest.param(9, 3, 2**20 + 33, marks=large),
]


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def random_weight(outputs, depth, block_size=64):
    """Any codes, and scales that differ widely, so that taking a neighbour's shows."""
    rng, count = np.random.default_rng(outputs), outputs * depth
    return dict(
        q=rng.integers(0, 256, -(-count // 2), np.uint8),
        absmax=np.exp2(rng.uniform(-6, 0, -(-count // block_size))).astype(np.float32),
        out_features=outputs,
        block_size=block_size,
    )


def decoded(weight, values, depth):
    count = weight["out_features"] * depth
    codes = np.stack([weight["q"] >> 4, weight["q"] & 15], 1).ravel()[:count]
    scales = np.repeat(weight["absmax"].astype(np.float64), weight["block_size"])[:count]
    return (values[codes] * scales).reshape(weight["out_features"], depth)


def check_product(y, x, w, bias=None, rounded=False):
    """Allows each element its own rounding, f32's in the sum, and with rounded that of w."""
    assert y.dtype == x.dtype
    assert y.shape == (*x.shape[:-1], len(w))
    summing = 2e-5 if x.dtype == torch.float32 else 2e-4  # tensor cores truncate as they add
    half_unit, x = torch.finfo(x.dtype).eps / 2, x.double().numpy()
    wanted = x @ w.T + (0 if bias is None else bias.double().numpy())
    spread = np.sqrt(x**2 @ (w**2).T)
    allowed = half_unit * abs(wanted) + (summing + 4 * half_unit * rounded) * spread + 1e-6
    assert (abs(y.double().numpy() - wanted) <= allowed).all()


@pytest.mark.parametrize(
    "name", ["gemv_nf4_f32", "gemv_nf4_f16", "gemv_nf4_bf16", "gemv_fp4_bf16", "gemm_nf4_bf16"]
)
def test_recorded_products(client, data, name):
    case, recorded = load_case(data, name)
    wanted, q = recorded.pop("y"), recorded.pop("codes")
    settings = dict(format=case["quant_type"], block_size=case["blocksize"])
    y = client.call("linear_4bit", q=q, out_features=case["shape"][0], **settings, **recorded)["y"]
    assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape)
    assert relative_error(y, wanted) <= {"f32": 1e-5, "f16": 2e-3, "bf16": 1e-2}[case["dtype"]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "depth"), SIZES)
def test_four_bit_sizes(client, rows, outputs, depth, dtype):
    x, bias = normal(rows, depth, dtype=dtype), normal(outputs, dtype=dtype, seed=1)
    weight = random_weight(outputs, depth)
    y = client.call("linear_4bit", x=x, bias=bias, format="fp4", **weight)["y"]
    check_product(y, x, decoded(weight, np.r_[FP4, -FP4], depth), bias, rounded=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "depth"), SIZES)
def test_dense_sizes(client, rows, outputs, depth, dtype):
    x, weight = normal(rows, depth, dtype=dtype), normal(outputs, depth, dtype=dtype, seed=1)
    bias = normal(outputs, dtype=dtype, seed=2) if rows % 2 else None
    y = client.call("linear", x=x, weight=weight, **({"bias": bias} if rows % 2 else {}))["y"]
    check_product(y, x, weight.double().numpy(), bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("edge", [8, 16, 32, 48, 64, 96, 128])
def test_four_bit_rows_around_each_height_of_tile(client, daemon, edge, dtype):
    """A card takes tall tiles only if there are outputs enough to fill it. The depths are less than
    one step of the fused kernel, and more than its stages hold."""
    filling = [(16383, 224), (16385, 1312)] if daemon.backend == "cuda" else []
    for outputs, depth in [(127, 224), (129, 1312), *filling]:
        weight = random_weight(outputs, depth)
        w = decoded(weight, np.r_[FP4, -FP4], depth)
        for rows in (edge - 1, edge, edge + 1):
            x = normal(rows, depth, dtype=dtype, seed=rows)
            y = client.call("linear_4bit", x=x, format="fp4", **weight)["y"]
            check_product(y, x, w, rounded=True)


@pytest.mark.parametrize("block_size", [32, 128, 4096])
@pytest.mark.parametrize("shape", [(352,), (2, 1, 3, 352), (2, 351), (3, 4, 351)])
def test_a_callers_values_at_any_block_size(client, shape, block_size):
    x, code = normal(*shape, dtype=torch.float16), normal(16, seed=1).numpy()
    weight = random_weight(27, shape[-1], block_size)
    y = client.call("linear_4bit", x=x, code=code, **weight)["y"]
    check_product(y, x, decoded(weight, code, shape[-1]), rounded=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_identity_picks_out_each_weight(client, dtype):
    weight = random_weight(40, 96) | {"absmax": np.exp2(np.arange(60, dtype=np.float32) % 7)}
    code = np.arange(16, dtype=np.float32) - 5
    y = client.call("linear_4bit", x=torch.eye(96, dtype=dtype), code=code, **weight)["y"]
    assert (y.double().numpy() == decoded(weight, code, 96).T).all()


@pytest.mark.parametrize("rows", [1, 130])
def test_nested_scales_from_quantize(client, rows):
    x, w = normal(rows, 448, dtype=torch.bfloat16), normal(41, 448, seed=1)
    packed = client.call("quantize", x=w, format="nf4", nested=True)
    assert packed["absmax"].dtype == torch.uint8
    w = client.call("dequantize", format="nf4", out_shape=[41, 448], out_dtype="f32", **packed)["x"]
    y = client.call("linear_4bit", x=x, out_features=41, **packed)["y"]
    check_product(y, x, w.double().numpy(), rounded=True)


@pytest.mark.parametrize("format", ["fp4", "nf4"])
def test_the_parts_of_one_format_are_not_read_as_the_other(client, format):
    x, parts = normal(3, 64), client.call("quantize", x=normal(5, 64, seed=1), format=format)
    w = rules.dequantize(parts["q"].numpy(), parts["absmax"].numpy(), format, 64, 5 * 64)
    y = client.call("linear_4bit", x=x, out_features=5, **parts)["y"]
    check_product(y, x, np.float64(w).reshape(5, 64))


@pytest.mark.parametrize("rows", [1, 130])
def test_sums_are_wider_than_f16(client, rows):
    """They pass f16's largest on the way to a result that it holds."""
    x = torch.tensor([1000.0] * 512 + [-1000.0] * 511 + [0.5]).half().repeat(rows, 1)
    ones = dict(q=np.full(1024, 0xFF, np.uint8), absmax=np.ones(32, np.float32), out_features=2)
    assert (client.call("linear_4bit", x=x, **ones)["y"] == 1000.5).all()
    assert (client.call("linear", x=x, weight=torch.ones(2, 1024))["y"] == 1000.5).all()


@pytest.mark.parametrize("depth", [32, 33])
def test_nan_stays_in_its_row_and_output(client, depth):
    x, weight = normal(3, depth, dtype=torch.bfloat16), random_weight(4, depth, 32)
    x[1, 0] = weight["absmax"][-1] = float("nan")
    wanted = torch.zeros(3, 4, dtype=torch.bool)
    wanted[1] = wanted[:, 3] = True
    assert torch.equal(client.call("linear_4bit", x=x, **weight)["y"].isnan(), wanted)


@pytest.mark.parametrize(("rows", "outputs", "depth"), [(0, 3, 64), (2, 0, 64), (2, 3, 0)])
def test_empty_sizes(client, rows, outputs, depth):
    given = dict(x=normal(rows, depth, dtype=torch.float16), bias=normal(outputs).half())
    wanted = given["bias"].expand(rows, outputs)
    assert torch.equal(client.call("linear", weight=normal(outputs, depth), **given)["y"], wanted)
    y = client.call("linear_4bit", **given, **random_weight(outputs, depth))["y"]
    assert torch.equal(y, wanted)


def test_bare_lists(client):
    y = post(client, "linear", {"x": [1, 2], "weight": [[3, 4], [5, 6]], "bias": [0.5, 0]})["y"]
    assert (y["dtype"], y["data"]) == ("f32", [11.5, 17])
    call = {"x": [1, 2], "q": [0xF0, 0x7F], "absmax": [3], "out_features": 2}
    assert post(client, "linear_4bit", call)["y"]["data"] == [-3, 6]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(x=np.array(1.0)), "not a scalar"),
        (dict(x=np.ones(63)), r"weight of \[3, 63\]: q holds 96 bytes"),
        (dict(out_features=4), r"weight of \[4, 64\]: q holds 96 bytes"),
        (dict(out_features=-1), "out_features"),
        (dict(absmax=np.ones(2)), "absmax has 2 values"),
        (dict(absmax=np.ones(3, np.uint8)), "needs both nested_absmax"),
        (dict(block_size=96), "power of two"),
        (dict(format="dynamic8"), "format"),
        (dict(code=np.ones(15)), "code has 15 values"),
        (dict(bias=np.ones(4)), r"bias has shape \[4\] and must have \[3\]"),
    ],
)
def test_four_bit_refusals(client, change, words):
    with pytest.raises(numd.BadArgument, match=words):
        client.call("linear_4bit", **{"x": np.ones(64), **random_weight(3, 64), **change})


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        (np.ones(2), r"shape \[2\] and must have \[n, 2\]"),
        (np.ones((2, 3)), r"shape \[2, 3\] and must have \[n, 2\]"),
        (np.ones((2, 2), np.int8), "weight is i8"),
        (np.full((2, 2), 1e6), "weight: element 0"),
    ],
)
def test_dense_refusals(client, weight, words):
    with pytest.raises(numd.BadArgument, match=words):
        client.call("linear", x=np.ones(2, np.float16), weight=weight)


def test_sizes_past_counting(client):
    with pytest.raises(numd.TooLarge, match="too large to count"):
        client.call("linear_4bit", x=np.ones(64), **random_weight(3, 64) | {"out_features": 2**53})
    empty = client.zeros("empty", (2**40, 0))
    with pytest.raises(numd.TooLarge, match="too large to count"):
        client.call("linear", x=empty, weight=empty)


@large
def test_panels_that_start_within_a_block(client, daemon):
    if daemon.backend != "cuda":
        pytest.skip("only CUDA has panels")
    x, bias, weight = normal(9, 32771), normal(1100), random_weight(1100, 32771, 4096)
    y = client.call("linear_4bit", x=x, bias=bias, format="fp4", **weight)["y"]
    check_product(y, x, decoded(weight, np.r_[FP4, -FP4], 32771), bias)


@large
@pytest.mark.parametrize(("rows", "depth"), [(1, 2**16), (1, 2**16 + 1), (129, 2**16 + 1)])
def test_past_2_to_the_32_weights(client, daemon, rows, depth):
    if daemon.backend != "cuda":
        pytest.skip("it takes over 2 GiB")
    outputs = 2**16 + 2
    absmax = np.zeros(-(-outputs * depth // 4096), np.float32)
    absmax[-1] = 1
    q = client.zeros("q", (outputs * depth // 2,), "u8")  # NF4's code 0 is -1
    given = dict(q=q, absmax=absmax, out_features=outputs, block_size=4096)
    y = client.call("linear_4bit", x=torch.ones(rows, depth).half(), **given)["y"]
    assert not y[:, :-1].any()
    assert (y[:, -1] == -(outputs * depth % 4096 or 4096)).all()
