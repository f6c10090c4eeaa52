"""spmm, against float64 NumPy and the recorded outputs of bitsandbytes."""

import numd
import numpy as np
import pytest
import torch
from plain_json import post
from recorded import load_case, relative_error


def random_triples(height, width, count):
    rng = np.random.default_rng(count)
    return dict(
        rows=rng.integers(0, height, count, np.int32),
        columns=rng.integers(0, width, count),
        values=rng.normal(size=count).astype(np.float16),
    )


def check_product(y, triples, b, start=0):
    a, size = np.zeros((2, len(y), len(b)))
    np.add.at(a, (triples["rows"], triples["columns"]), triples["values"].astype(np.float64))
    np.add.at(size, (triples["rows"], triples["columns"]), abs(triples["values"]))
    wanted = a @ b + start
    assert y.shape == wanted.shape
    allowed = np.finfo(y.dtype).eps / 2 * abs(wanted) + 1e-6 * (size @ abs(b) + 0.1)
    assert (abs(y - wanted) <= allowed).all()


def test_recorded_products(client, data):
    case, recorded = load_case(data, "spmm_coo")
    a = dict(rows=recorded["coo_row"], columns=recorded["coo_col"], values=recorded["coo_val"])
    height = case["shape"][0]
    for name, given in {
        "y": dict(b=recorded["b"], out_rows=height),
        "y_very_sparse": dict(b=recorded["b"], y=torch.zeros_like(recorded["y"])),
        "y_int8": dict(b=recorded["b_int8"], b_absmax=recorded["b_absmax"], out_rows=height),
    }.items():
        y = client.call("spmm", **a, **given)["y"]
        assert y.dtype == torch.float16
        assert relative_error(y, recorded[name]) <= 2e-3


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("b_dtype", [np.float16, np.float32, np.int8])
@pytest.mark.parametrize(
    ("height", "width", "columns", "count"),
    [
        (1, 1, 1, 1),
        (50, 9, 515, 20),  # most rows are empty
        (13, 7, 33, 777),  # every element is repeated
        (3, 300, 5, 4100),  # rows of over a thousand triples
        (4, 5, 6, 0),
        (4, 0, 6, 0),
        (0, 5, 6, 0),
        (4, 5, 0, 9),
        pytest.param(3000, 500, 300, 200_001, marks=pytest.mark.large),
    ],
)
def test_sizes(client, height, width, columns, count, b_dtype, transpose):
    triples, rng = random_triples(height, width, count), np.random.default_rng(1)
    b = rng.uniform(-128, 128, (width, columns)).astype(b_dtype)
    given = dict(b=b.T.copy() if transpose else b, transpose_b=transpose, **triples)
    y = client.call("spmm", out_rows=height, **given)["y"]
    assert y.dtype == np.float16
    check_product(y, triples, b.astype(np.float64))

    start = rng.normal(size=y.shape).astype(np.float32)
    if b_dtype == np.int8:
        given["b_absmax"] = rng.uniform(0, 4, columns).astype(np.float32)
        b = b * given["b_absmax"].astype(np.float64) / 127
    y = client.call("spmm", y=start, **given)["y"]
    assert y.dtype == np.float32
    check_product(y, triples, b.astype(np.float64), start)


def test_only_the_order_within_a_row_decides_the_bits(client):
    triples, b = random_triples(5, 40, 3000), np.random.default_rng(0).normal(size=(40, 8))
    order = np.argsort(triples["rows"], kind="stable")
    by_row = {name: each[order] for name, each in triples.items()}
    start = np.zeros((5, 8), np.float32)
    first, second = (client.call("spmm", b=b, y=start, **a)["y"] for a in (triples, by_row))
    check_product(first, triples, b)
    assert (first == second).all()


def test_bf16(client):
    values, b = torch.tensor([2, 3]).bfloat16(), torch.tensor([[1, 2**20]]).bfloat16()
    a = dict(rows=np.array([1, 1], np.uint8), columns=np.array([0, 0], np.int16), values=values)
    y = client.call("spmm", b=b, out_rows=2, **a)["y"]
    assert (y.dtype, y.tolist()) == (torch.bfloat16, [[0, 0], [5, 5 * 2**20]])


def test_adding_leaves_the_buffer_alone_unless_it_is_stored(client):
    client.put("y", np.ones((2, 1), np.float32))
    call = {"rows": [1], "columns": [0], "values": [2], "b": [[127]], "b_absmax": [3]}
    call["y"] = {"buffer": "y"}
    for _ in range(2):
        assert post(client, "spmm", call)["y"]["data"] == [[1], [7]]
    post(client, "spmm", call | {"store": {"y": "y"}})
    assert client.get("y").tolist() == [[1], [7]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(rows=np.array([0, 2, 2])), "rows: element 1 is 2, outside the 2 rows"),
        (dict(rows=np.array([0, 0, -1])), "rows: element 2 is -1"),
        (dict(columns=np.array([4, 0, 0])), "columns: element 0 is 4, outside the 4 columns"),
        (dict(columns=np.array([0, -1, 0], np.int8)), "columns: element 1 is -1"),
        (dict(columns=np.array([0, 2**32, 0])), "columns: element 1"),
        (dict(b=np.ones((0, 5))), "outside the 0 columns"),
        (dict(out_rows=0), "outside the 0 rows"),
        (dict(out_rows=None), "give out_rows"),
        (dict(rows=np.zeros(3)), "rows must be integers"),
        (dict(rows=np.array([0, 1])), r"rows has shape \[2\] and must have \[3\]"),
        (dict(columns=np.array([0])), r"columns has shape \[1\] and must have \[3\]"),
        (dict(values=np.ones((3, 1))), "values must be a list"),
        (dict(b=np.ones(4)), "b must be a matrix"),
        (dict(b_absmax=np.ones(5)), "b_absmax is for a b of i8"),
        (dict(b=np.ones((4, 5), np.int8), b_absmax=np.ones(4)), r"must have \[5\]"),
        (dict(y=np.ones((3, 5))), r"y has shape \[3, 5\] and must have \[2, 5\]"),
    ],
)
def test_refusals(client, change, words):
    given = random_triples(2, 4, 3) | dict(b=np.ones((4, 5)), out_rows=2) | change
    with pytest.raises(numd.BadArgument, match=words):
        client.call("spmm", **{name: each for name, each in given.items() if each is not None})


@pytest.mark.large
def test_work_out_of_all_proportion_to_memory_is_refused(client):
    indices, values = client.zeros("i", (2**25,), "u8"), client.zeros("v", (2**25,), "f16")
    b = client.zeros("b", (1, 2**26), "i8")
    with pytest.raises(numd.TooLarge, match="multiply-adds"):
        client.call("spmm", rows=indices, columns=indices, values=values, b=b, out_rows=1)


@pytest.mark.large
def test_past_2_to_the_31(client, daemon):
    if daemon.backend != "cuda":
        pytest.skip("it takes 4 GiB")
    height = 2**25 + 2
    b, one = np.arange(64, dtype=np.float16)[None], np.ones(1, np.float16)
    last, first = np.array([height - 1]), np.array([0])
    y = client.call("spmm", rows=last, columns=first, values=one, b=b, out_rows=height, store="y")
    picked = client.call("spmm", rows=first, columns=last, values=one, b=y["y"], out_rows=1)
    assert (picked["y"] == b).all()
