"""Without `upper`, the data must leave no doubt about which triangle holds it."""

import numpy as np
import pytest
from daemons import numd

A, B, X = np.array([[4.0, 2.0], [2.0, 3.0]]), np.array([1.0, 2.0]), [-0.125, 0.75]
U = np.linalg.cholesky(A).T
DTYPES = [np.float32, np.float64]
# On both sides of every tile, and large enough to be factored in place.
ORDERS = [2, 7, 8, 9, 16, 17, 32, 33, 65, 128, 150, 193]


def random_spd(batch, n, dtype, seed=0):
    x = np.random.default_rng(seed).standard_normal((batch, n, n))
    return (x @ x.mT / n + np.eye(n)).astype(dtype)


def refusal(client, op, error=numd.BadArgument, **given):
    with pytest.raises(error) as caught:
        client.call(op, **given)
    return caught.value


def place_of(error):
    return tuple(error.details[key] for key in ("index", "row", "column"))


@pytest.mark.parametrize("op", ["cholesky_solve", "triangular_solve", "cholesky_inverse"])
def test_an_upper_factor_is_not_read_as_a_lower_one(client, op):
    b = {} if op == "cholesky_inverse" else {"b": B}
    error = refusal(client, op, factor=U, **b)
    assert "element [0, 1] is 1;" in str(error)
    assert "upper=true" in str(error)

    wanted = {"cholesky_solve": X, "triangular_solve": np.linalg.solve(U, B)}
    [result] = client.call(op, factor=U, upper=True, **b).values()
    np.testing.assert_allclose(result, wanted.get(op, np.linalg.inv(A)))


def test_a_stored_upper_factor_is_refused_too(client):
    factor = client.call("cholesky", a=A, upper=True, store={"factor": "U"})["factor"]
    np.testing.assert_allclose(
        client.call("cholesky_solve", factor=factor, b=B, upper=True)["x"], X
    )
    refusal(client, "cholesky_solve", factor=factor, b=B)


def test_an_asymmetric_matrix_is_refused_unless_a_triangle_is_named(client):
    a = [[4, 100], [2, 3]]
    message = str(refusal(client, "spd_solve", a=a, b=B))
    assert "element [0, 1] is 100, but element [1, 0] is 2" in message
    assert "upper=false" in message
    for named in ({"upper": False}, {"check": False}):
        np.testing.assert_allclose(client.call("spd_solve", a=a, b=B, **named)["x"], X)
    np.testing.assert_allclose(client.call("spd_solve", a=np.tril(A), b=B)["x"], X)
    refusal(client, "spd_solve", a=np.triu(A), b=B)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_tolerance_is_a_hundredth_of_the_diagonals_scale(client, dtype, scale):
    near, far = (np.array([[400, 1 + gap], [1, 1]], dtype) * dtype(scale) for gap in (0.19, 0.21))
    factor = client.call("cholesky", a=near)["factor"]
    np.testing.assert_allclose(factor, np.linalg.cholesky(near.astype(float)), rtol=1e-6)
    refusal(client, "cholesky", a=far)


@pytest.mark.parametrize("n", ORDERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_stray_element_is_found_wherever_it_lies(client, dtype, n):
    rng = np.random.default_rng(n)
    clean = random_spd(5, n, dtype)
    clean[1] = np.tril(clean[1])  # A batch can mix the two forms.
    factors = client.call("cholesky", a=clean)["factor"]
    np.testing.assert_allclose(factors, np.linalg.cholesky(clean.astype(float)), atol=1e-5)

    corners = [(0, 1), (0, n - 1), (n - 2, n - 1)]
    for row, column in corners + [np.sort(rng.choice(n, 2, replace=False)) for _ in range(5)]:
        place = (rng.choice([0, 2, 3, 4]), row, column)
        a, factor = clean.copy(), factors.copy()
        a[place] += 1
        factor[place] = rng.choice([1e-30, np.nan])
        assert place_of(refusal(client, "cholesky", a=a)) == place
        assert place_of(refusal(client, "cholesky_inverse", factor=factor)) == place
        for b in (clean[:, 0], clean[:, :, :9]):
            assert place_of(refusal(client, "cholesky_solve", factor=factor, b=b)) == place


def test_the_first_of_many_is_named(client):
    a = random_spd(300, 40, np.float32)
    a[200:, 3:, :] *= 2
    a[200, 0, 39] += 1
    a[200, 0, 1:39] = a[200, 1:39, 0]
    assert place_of(refusal(client, "cholesky", a=client.put("a", a))) == (200, 0, 39)


def test_a_matrix_is_not_taken_for_its_factor(client):
    for op, b in [("cholesky_logdet", {}), ("cholesky_solve", {"b": B})]:
        for matrix in (A, A + np.tri(2, k=-1) * 1e-10):
            assert "to cholesky first" in str(refusal(client, op, factor=matrix, **b))
    for factor in (U, U.T):
        assert client.cholesky_logdet(factor) == pytest.approx(np.log(8))
    assert client.cholesky_logdet(U + np.tril(A, -1), upper=True) == pytest.approx(np.log(8))


@pytest.mark.parametrize("n", [3, 150])
@pytest.mark.parametrize("upper", [None, False, True])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinite")])
def test_an_element_that_is_not_finite_is_named(client, value, word, upper, n):
    a = random_spd(3, n, np.float64)
    a[1, 0, 2] = a[1, 2, 0] = value
    element = "[0, 2]" if upper else "[2, 0]"
    for given in (a, client.put("a", a)):
        error = refusal(client, "cholesky", numd.NotPositiveDefinite, a=given, upper=upper)
        assert f"matrix 1 of 3 cannot be factored: element {element} is {word}" in str(error)
        assert "jitter" not in str(error)


def test_lower_is_not_mended_into_its_opposite(client):
    error = refusal(client, "cholesky", numd.BadRequest, a=A, lower=True)
    assert "for lower=true, say upper=false" in str(error)


def test_a_new_version_of_a_buffer_is_checked_anew(client):
    a = client.put("a", A.astype(np.float32))
    client.call("cholesky", a=a)
    client.put("a", np.float32([[4, 100], [2, 3]]))
    refusal(client, "cholesky", a=a)

    client.put("a", A.astype(np.float32))
    client.call("cholesky", a=a)
    client.define_optimizer("run", "sgd", [a], lr=1).step({a: [[0, -98], [0, 0]]})
    refusal(client, "cholesky", a=a)


@pytest.mark.large
def test_a_mappable_buffer_is_checked_every_time(client):
    torch = pytest.importorskip("torch")
    numd_torch = pytest.importorskip("numd.torch")
    device = "cuda" if client.info()["backend"] == "cuda" else "cpu"
    mapped = torch.nn.Parameter(torch.tensor(A, dtype=torch.float32, device=device))
    optimizer = numd_torch.SGD([("a", mapped)], client=client, name="run", transport="map")
    a = client.buffer("torch/run/a")
    client.call("cholesky", a=a)
    mapped.data[0, 1] = 100
    assert mapped[0, 1].item() == 100  # This waits for the device.
    refusal(client, "cholesky", a=a)
    optimizer.discard()
