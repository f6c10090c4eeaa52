"""fill, arange and mul, and calls that have no inputs."""

import json
import urllib.request

import numd
import numpy as np
import pytest
import torch

COUNTS = [0, 1, 7, 8, 17, 40001]
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def assert_same(ours, expected):
    np.testing.assert_array_equal(ours, expected, strict=True)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float32", 0.1), ("float64", -0.1), ("float16", 0.1), ("uint8", 201), ("int32", -70000)],
)
def test_fill(client, count, dtype, value):
    x = client.call("fill", out_shape=[count], out_dtype=dtype, value=value)["x"]
    assert_same(x, np.full(count, value, dtype))


def test_fill_never_rounds_an_integer(client):
    given = dict(out_shape=[], out_dtype="i64")
    assert client.call("fill", value=1 - 2**53, **given)["x"] == 1 - 2**53
    for value in (2**53 + 1, -(2**53) - 1):
        with pytest.raises(numd.BadArgument, match="rounds integers"):
            client.call("fill", value=value, **given)


@pytest.mark.parametrize("shape", [(), (0, 4), (3, 5), (40001,)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_arange(client, shape, dtype):
    x = client.call("arange", out_shape=shape, out_dtype=dtype)["x"]
    assert_same(x, np.arange(np.prod(shape), dtype=np.float64).astype(dtype).reshape(shape))


@pytest.mark.large
def test_arange_rounds_to_f32(client):
    count = 2**24 + 9
    assert_same(client.call("arange", out_shape=[count])["x"], np.arange(count).astype(np.float32))


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize(
    ("left", "right"),
    [(t, t) for t in (torch.float32, torch.float16, torch.bfloat16)]
    + [(torch.half, torch.bfloat16)],
)
def test_mul(client, count, left, right):
    a, b = torch.randn(2, count, generator=torch.Generator().manual_seed(count))
    a, b = a.to(left), b.to(right)
    expected = (a.double() * b.double()).to(torch.promote_types(left, right))
    torch.testing.assert_close(client.call("mul", a=a, b=b)["y"], expected, rtol=0, atol=0)


def test_mul_stores_over_its_input(client):
    a = client.call("arange", out_shape=[5], store={"x": "a"})["x"]
    client.call("mul", a=a, b=a, store={"y": "a"})
    assert client.get("a").tolist() == [0, 1, 4, 9, 16]


@pytest.mark.large
def test_past_32_bit_indices(daemon, client):
    if daemon.backend != "cuda":
        pytest.skip("takes 20 GiB")
    count = 2**31 + 65
    x = client.call("arange", out_shape=[count], store={"x": "x"})["x"]
    middle = client.call("estimate_quantiles", x=x, offset=0.5)["quantiles"]
    np.testing.assert_allclose(middle, 2**30, rtol=1e-6)
    x = client.call("fill", out_shape=[count], out_dtype="bf16", value=3, store={"x": "x"})["x"]
    x = client.call("mul", a=x, b=x, store={"y": "x"})["y"]
    ones = client.call("fill", out_shape=[count], out_dtype="u8", value=1, store={"x": "i"})["x"]
    start = np.float32([[0, 0], [0, -9 * 2**31]])
    total = client.call("histogram_scatter_add", histogram=start, rows=ones, columns=ones, values=x)
    assert total["histogram"].tolist() == [[0, 0], [0, 9 * 65]]


@pytest.mark.parametrize("body", [None, b"", b"{}"])
@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/json"}])
def test_no_inputs_need_no_body(client, body, headers):
    url = f"{client.url}/v1/ops/fill?out_shape=1,2&value=7"
    with OPENER.open(urllib.request.Request(url, body, headers, method="POST")) as reply:
        assert json.load(reply) == {"x": {"dtype": "f32", "shape": [1, 2], "data": [[7, 7]]}}


def test_no_inputs_from_numctl(numctl):
    assert numctl("call", "arange", "out_shape=2,2", "out_dtype=i32").stdout == "0 1\n2 3\n"


def test_numctl_takes_any_table_as_a_factor(numctl, tmp_path):
    (tmp_path / "a.csv").write_text("1,2,3\n4,5,6\n7,8,9\n")
    done = numctl("call", "mul", f"a={tmp_path}/a.csv", f"b={tmp_path}/a.csv")
    assert (done.stdout, done.stderr) == ("1 4 9\n16 25 36\n49 64 81\n", "")


@pytest.mark.parametrize(
    ("op", "given", "message"),
    [
        ("fill", {}, "out_shape is missing"),
        ("fill", {"out_shape": [2], "out_dtype": "u8", "value": 256}, "u8 cannot hold"),
        ("fill", {"out_shape": [2], "out_dtype": "i32", "value": 0.5}, "i32 cannot hold"),
        ("fill", {"out_shape": [2], "value": 1e39}, "f32 cannot hold"),
        ("arange", {"out_shape": [257], "out_dtype": "u8"}, "is 256, which u8 cannot hold"),
        ("mul", {"a": [1.0, 2.0], "b": [1.0]}, r"a has shape \[2\], but b has \[1\]"),
    ],
)
def test_refusals(client, op, given, message):
    with pytest.raises(numd.BadArgument, match=message):
        client.call(op, **given)


@pytest.mark.parametrize("op", ["fill", "arange"])
def test_a_tensor_past_the_quota(client, op):
    with pytest.raises(numd.QuotaExceeded):
        client.call(op, out_shape=[2**50])
