"""Layout conversion and column extraction, against NumPy reshapes and bitsandbytes' outputs."""

import numd
import numpy as np
import pytest
from int8_rules import assert_same, codes, recorded

# Tiled layouts split the padded rows and columns into digits, and reorder those.
DIGITS = {
    "col32": ((1,), (32,), (2, 0, 1, 3)),
    "col_turing": ((4, 2), (8, 4), (3, 0, 2, 4, 1, 5)),
    "col_ampere": ((4, 4, 2), (32,), (4, 0, 2, 1, 3, 5)),
}
LAYOUTS = ["row", "col", *DIGITS]


def stored_matrix(a, layout):
    if layout == "col":
        return a.T.flatten()
    *digits, order = DIGITS[layout]
    padding, shape = [], []
    for length, small in zip(a.shape, digits, strict=True):
        padding.append((0, -length % np.prod(small)))
        shape += [-(-length // np.prod(small)), *small]
    return np.pad(a, padding).reshape(shape).transpose(order).flatten()


def stored(a, layout):
    if layout == "row":
        return a.copy()
    return stored_matrix(a, layout) if a.ndim == 2 else np.stack([stored(m, layout) for m in a])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (64, 32), (67, 70), (2, 3, 9, 33)])
def test_from_every_layout_to_every_other(client, layout, shape):
    for dtype, transpose in [(np.int8, False), (np.int8, True), (np.int32, False)]:
        a = codes(*shape) * dtype(70001 if dtype is np.int32 else 1)
        given = dict(a=stored(a, layout), layout=layout, matrix_shape=shape[-2:])
        for wanted in LAYOUTS:
            ours = client.call("convert_layout", out_layout=wanted, transpose=transpose, **given)
            assert_same(ours["a"], stored(a.swapaxes(-1, -2) if transpose else a, wanted))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [0, 1, 150])
def test_columns(client, layout, count):
    a, indices = codes(2, 67, 45), np.random.default_rng(0).integers(45, size=count, dtype=np.int32)
    given = dict(a=stored(a, layout), layout=layout, matrix_shape=(67, 45))
    assert_same(client.call("int8_columns", indices=indices, **given)["values"], a[..., indices])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("index", [-1, 5, 2**32, -(2**63)])
def test_the_first_index_out_of_range_is_named(client, layout, index):
    given = dict(a=stored(codes(3, 5), layout), layout=layout, matrix_shape=(3, 5))
    with pytest.raises(numd.BadArgument, match=r"indices: element 70 is .*but a has 5 columns"):
        client.call("int8_columns", indices=np.array([4] * 70 + [index] * 70), **given)


@pytest.mark.parametrize("shape", [(0, 5), (0, 3, 5)])
def test_indices_are_checked_without_rows_too(client, shape):
    a = np.zeros(shape, np.int8)
    assert client.call("int8_columns", a=a, indices=np.array([4]))["values"].size == 0
    with pytest.raises(numd.BadArgument, match="indices: element 1 is 5"):
        client.call("int8_columns", a=a, indices=np.array([4, 5]))


def test_a_vast_batch_of_vast_empty_matrices(client):
    given = dict(a=client.zeros("a", (2**40, 0), "i8"), layout="col32", matrix_shape=(2**40, 0))
    assert client.call("convert_layout", out_layout="col", **given)["a"].shape == (2**40, 0)


@pytest.mark.parametrize("layout", DIGITS)
def test_recorded(client, data, layout):
    case = recorded(data, "layouts")
    for name, transpose in [(layout, False), (f"{layout}_t", True)]:
        ours = client.call("convert_layout", a=case["a"], out_layout=layout, transpose=transpose)
        assert_same(ours["a"], case[name])
    if layout != "col32":
        given = dict(a=case[layout], layout=layout, matrix_shape=tuple(case["a"].shape))
        ours = client.call("int8_columns", indices=case["idx"], **given)
        assert_same(ours["values"], case[f"extracted_{layout}"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(a=codes(64)), "a must be a matrix"),
        (dict(a=np.ones((2, 2))), "a must be integers"),
        (dict(matrix_shape=(32, 2)), r"a holds matrices of \[2, 32\]"),
        (dict(layout="col32"), "needs matrix_shape"),
        (dict(layout="col32", matrix_shape=(32,)), "needs matrix_shape"),
        (dict(layout="col_turing", matrix_shape=(1, 32)), r"are \[\.\.\., 256\]"),
        (dict(indices=np.ones(1)), "indices must be integers"),
        (dict(indices=codes(1, 1)), "indices must be a vector"),
    ],
)
def test_refusals(client, change, words):
    with pytest.raises(numd.BadArgument, match=words):
        client.call("int8_columns", **dict(a=codes(2, 32), indices=np.arange(2)) | change)


def test_padding_cannot_overflow_a_size(client):
    with pytest.raises(numd.TooLarge):
        client.call("convert_layout", a=codes(1), layout="col32", matrix_shape=(2**56, 1))
