"""With `check`, a matrix that is singular to working precision is refused, and no other."""

import numpy as np
import pytest
from daemons import numd

DTYPES = [np.float32, np.float64]
TWOS, B = np.full((2, 2), 2.0), np.array([1.0, 2.0])
BARELY = np.array([[1, 1], [1, 1 + 2**-51]])  # whose last pivot is positive however it is rounded


def assert_singular(client, op, index=0, **given):
    with pytest.raises(numd.Singular, match="singular to working precision") as caught:
        client.call(op, **given)
    assert (caught.value.status, caught.value.index) == (422, index)
    return caught.value


def least_eigenvalue(a):
    """Of a scaled to a unit diagonal, in eps of its dtype."""
    roots = np.sqrt(np.diagonal(a).astype(float))
    return np.linalg.eigvalsh(a / np.outer(roots, roots))[0] / np.finfo(a.dtype).eps


def hilbert(n):
    return 1 / (np.arange(n)[:, None] + np.arange(n) + 1)


def rbf(n, noise, dimensions=2, length=0.3, dtype=np.float32):
    points = np.random.default_rng(0).random((n, dimensions))
    distances = ((points[:, None] - points) ** 2).sum(-1)
    return (np.exp(-distances / (2 * length**2)) + noise * np.eye(n)).astype(dtype)


def factor_with_spectrum(values, dtype, seed):
    """The lower factor of a matrix with those eigenvalues, which QR finds without forming it."""
    n = len(values)
    q, _ = np.linalg.qr(np.random.default_rng(seed).standard_normal((n, n)))
    r = np.linalg.qr(np.sqrt(values)[:, None] * q, mode="r")
    return (r.T * np.sign(np.diagonal(r))).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_singular_is_told_from_indefinite_whatever_the_last_pivot(client, dtype):
    x = np.random.default_rng(0).standard_normal((300, 10))
    kernel = rbf(300, 0, dtype=dtype)
    for a in (TWOS, TWOS / 2, np.diag([1, 0]), np.zeros((2, 2)), x @ x.T, kernel):
        batch = np.array([np.eye(len(a)), a], dtype)
        assert_singular(client, "spd_solve", 1, a=batch, b=batch[:, 0])
    for a in ([[1, 2], [2, 1]], [[0, 1], [1, 0]], np.diag([1e20, -1e-20]), [[1, 1], [1, 0.999]]):
        with pytest.raises(numd.NotPositiveDefinite, match="not positive definite"):
            client.spd_solve(np.array(a, dtype), B)


def test_two_equal_rows_are_refused_by_every_solve_but_still_factored(client):
    assert_singular(client, "spd_solve", a=BARELY, b=B)
    factored = client.call("cholesky", a=BARELY)
    assert factored["info"] == 0
    assert_singular(client, "cholesky_solve", factor=factored["factor"], b=B)
    assert_singular(client, "cholesky_solve", factor=factored["factor"].T, b=B, upper=True)
    assert_singular(client, "cholesky_inverse", factor=factored["factor"])
    assert abs(client.call("spd_solve", a=BARELY, b=B, check=False)["x"][0]) > 1e15


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_covariance_of_assets_and_their_mean_is_solved(client, dtype, place):
    returns = np.random.default_rng(place).standard_normal((200, 250, 4)) * [0.01, 0.02, 0.3, 1e-3]
    returns = np.insert(returns, place, returns.mean(-1), -1)
    a = np.array([np.cov(each.T) for each in returns], dtype)
    assert assert_singular(client, "spd_solve", a=a, b=np.ones((200, 5), dtype)).failed == 200


@pytest.mark.parametrize("n", [30, 100, 200, pytest.param(1000, marks=pytest.mark.large)])
@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_gram_matrix_that_lacks_one_rank_is_solved(client, dtype, precision, n):
    x = np.random.default_rng(n).standard_normal((12, n, 2 * n))
    x[:6] -= x[:6].mean(1, keepdims=True)
    x[6:, n // 2] = x[6:, 0] - x[6:, 1]
    given = {"a": (x @ x.mT).astype(dtype), "b": np.ones((12, n), dtype), "precision": precision}
    assert assert_singular(client, "spd_solve", **given).failed == 12


@pytest.mark.parametrize("n", [5, 40, 129, 300])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_verdict_follows_the_least_eigenvalue(client, dtype, upper, n):
    """The rows' scales differ widely, and the other eigenvalues crowd the least one or do not."""
    eps = np.finfo(dtype).eps
    scales = np.logspace(-8, 8, n, dtype=dtype)[:, None]
    for seed, others in enumerate([1, 1e4 * eps, 400 * eps]):
        spectrum = np.where(np.arange(n) < n / 2, 1.0, others)
        sound, singular = (
            scales * factor_with_spectrum([*spectrum[:-1], least * eps], dtype, seed)
            for least in (40, 1)
        )
        batch = np.array([sound, sound, singular, sound, singular])
        batch = batch.mT if upper else batch
        client.call("cholesky_solve", factor=batch[:2], b=np.ones((2, n), dtype), upper=upper)
        for columns in (1, 3, 8):
            given = {"factor": batch, "b": np.ones((5, n, columns), dtype), "upper": upper}
            assert assert_singular(client, "cholesky_solve", 2, **given).details["failed"] == 2


@pytest.mark.parametrize("n", [20, 100, 330])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_element_of_a_row_counts_once_towards_its_length(client, dtype, upper, n):
    """With t in the last row, the least eigenvalue is 1 / (2 t^2). If t were passed over it would
    seem twice that, and if it were counted twice, two thirds."""
    columns = [*range(0, n - 2, 19), n - 2]

    def given(least):
        factor = np.tile(np.eye(n, dtype=dtype), (len(columns), 1, 1))
        factor[range(len(columns)), -1, columns] = (2 * least * np.finfo(dtype).eps) ** -0.5
        return {"factor": factor.mT if upper else factor, "b": factor[:, 0], "upper": upper}

    client.call("cholesky_solve", **given(10))
    assert assert_singular(client, "cholesky_solve", **given(6)).failed == len(columns)


@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: hilbert(11),
        lambda: rbf(100, 1e-5),
        lambda: rbf(500, 1e-5),
        lambda: rbf(300, 1e-5, dimensions=1, length=1),
        pytest.param(lambda: rbf(1500, 1e-5, dimensions=4), marks=pytest.mark.large),
        lambda: np.diag(np.float32([1e-36, 1, 3e38])),
    ],
)
def test_a_matrix_that_is_merely_hard_is_solved(client, make, precision):
    a = make()
    assert least_eigenvalue(a) > 50
    b = (a.astype(float) @ np.linspace(0.5, 1, len(a))).astype(a.dtype)
    x = client.call("spd_solve", a=a, b=b, precision=precision)["x"]
    np.testing.assert_allclose(a.astype(float) @ x, b, rtol=200 * np.finfo(a.dtype).eps)


def test_hilberts_matrix_of_order_13_is_singular(client):
    assert least_eigenvalue(hilbert(13)) < 2
    assert_singular(client, "spd_solve", a=hilbert(13), b=np.ones(13))


def test_an_f32_matrix_is_judged_as_one_beside_an_f64_b(client):
    a = np.float32([[1, 1], [1, 1 + 2**-22]])
    assert_singular(client, "spd_solve", a=a, b=B)
    assert_singular(client, "cholesky_solve", factor=np.linalg.cholesky(a), b=B)
    x = client.call("spd_solve", a=a.astype(float), b=B)["x"]
    np.testing.assert_allclose(x, [1 - 2**22, 2**22])


@pytest.mark.parametrize("op", ["cholesky_solve", "triangular_solve", "cholesky_inverse"])
@pytest.mark.parametrize("n", [1, 3, 200])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_zero_pivot_is_singular(client, dtype, n, op):
    b = {} if op == "cholesky_inverse" else {"b": np.ones((3, n), dtype)}
    for pivot in (0, np.finfo(dtype).smallest_subnormal):
        factor = np.tile(np.eye(n, dtype=dtype), (3, 1, 1))
        factor[1, n // 2, n // 2] = pivot
        assert_singular(client, op, 1, factor=factor, **b)
        [result] = client.call(op, factor=factor, check=False, **b).values()
        assert not np.isfinite(result[1]).all()


def test_a_triangle_is_judged_by_its_own_condition(client):
    t = np.array([[1, 0], [1, 1e-10]])
    np.testing.assert_allclose(client.call("triangular_solve", factor=t, b=B)["x"], [1, 1e10])
    assert_singular(client, "cholesky_solve", factor=t, b=B)
    # Every pivot is 1, and yet the inverse has elements of 2 ** 68.
    t = np.eye(70) - np.tri(70, k=-1)
    assert_singular(client, "triangular_solve", factor=t, b=np.ones(70))


@pytest.mark.parametrize("n", [2, 200])
def test_nan_in_b_or_in_a_factor_gives_nan(client, n):
    eyes, ones = np.tile(np.eye(n), (3, 1, 1)), np.ones((3, n))
    eyes[1, 1, 1] = -1
    factor = client.call("cholesky", a=eyes, check=False)["factor"]
    factor[2, 1, 0] = np.nan
    x = client.call("cholesky_solve", factor=factor, b=ones)["x"]
    assert np.isnan(x[:, :2]).tolist() == [[False] * 2, [True] * 2, [True] * 2]
    assert np.isnan(client.call("spd_solve", a=eyes[0], b=ones[0] * np.nan)["x"]).all()


@pytest.mark.parametrize("op", ["cholesky_solve", "triangular_solve", "cholesky_inverse"])
@pytest.mark.parametrize("n", [2, 200])
def test_an_infinity_in_a_factor_is_named(client, n, op):
    b = {} if op == "cholesky_inverse" else {"b": np.ones((2, n))}
    for row, column in [(0, 0), (n - 1, 0), (n - 1, n - 1)]:
        factor = np.tile(np.eye(n), (2, 1, 1))
        factor[1, row, column] = -np.inf
        with pytest.raises(numd.BadArgument, match=rf"\[{row}, {column}\] of matrix 1 of 2 is inf"):
            client.call(op, factor=factor, **b)


def test_jitter_retries_a_singular_matrix(client):
    a, b = np.array([np.eye(2), TWOS]), np.array([B, B])
    solved = client.call("spd_solve", a=a, b=b, jitter=1e-6)
    assert solved["jitter"].tolist() == [0, 1e-6]
    assert solved["info"].tolist() == [0, 0]
    np.testing.assert_allclose(solved["x"][1], np.linalg.solve(TWOS + 1e-6 * np.eye(2), B))
    assert "did not help" in str(assert_singular(client, "spd_solve", 1, a=a, b=b, jitter=1e-20))


def test_a_buffer_proves_only_what_was_checked(client):
    a = client.put("a", BARELY)
    factor = client.call("cholesky", a=a, store={"factor": "L"})["factor"]
    client.call("spd_solve", a=a, b=B, jitter=1e-6)
    client.call("cholesky_solve", factor=factor, b=B, check=False)
    client.call("cholesky_solve", factor=factor, b=B, upper=True)
    client.call("triangular_solve", factor=factor, b=B)
    for _ in range(2):
        assert_singular(client, "spd_solve", a=a, b=B)
        assert_singular(client, "cholesky_solve", factor=factor, b=B)

    client.put("L", np.eye(2))
    client.call("cholesky_solve", factor=factor, b=B)
    client.call("cholesky", a=a, store={"factor": "L"})
    assert_singular(client, "cholesky_solve", factor=factor, b=B)


@pytest.mark.parametrize("n", [1, 6, 16, 31, 64, 65, 128, 129, 200])
@pytest.mark.parametrize("upper", [None, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_checking_changes_no_bit(client, dtype, upper, n):
    """The probe shares the launches of a solve, with its column in a group of theirs or its own."""
    a = client.put("a", np.array([rbf(n, noise, dtype=dtype) for noise in (0.1, 1, 1e-3)]))
    factor = client.call("cholesky", a=a, upper=upper)["factor"]
    for columns in (0, 1, 2, 7, 8):
        b = np.random.default_rng(columns).standard_normal((3, n, columns)).astype(dtype)
        wanted = client.call("spd_solve", a=a, b=b, upper=upper, check=False)["x"]
        for op, given in [
            ("spd_solve", {"a": client.put("fresh", client.get("a"))}),
            ("spd_solve", {"a": a}),
            ("cholesky_solve", {"factor": factor}),
        ]:
            assert client.call(op, b=b, upper=upper, **given)["x"].tobytes() == wanted.tobytes()
