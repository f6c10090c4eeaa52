"""An f32 factor beside an f64 b, which is solved in f64 without a widened copy of the factor."""

import numpy as np
import pytest


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("columns", [1, 11])
@pytest.mark.parametrize("n", [5, 70, 300])
def test_the_solution_has_the_accuracy_of_f64(client, n, columns, upper):
    rng = np.random.default_rng(n)
    lower = (np.eye(n) + np.tril(rng.standard_normal((2, n, n))) / n).astype(np.float32)
    factor = client.put("factor", lower.swapaxes(1, 2).copy() if upper else lower)
    b, wide = rng.standard_normal((2, n, columns)), lower.astype(np.float64)
    for op, a in [
        ("cholesky_solve", wide @ wide.swapaxes(1, 2)),
        ("triangular_solve", wide.swapaxes(1, 2) if upper else wide),
    ]:
        first, later = (client.call(op, factor=factor, b=b, upper=upper)["x"] for _ in range(2))
        np.testing.assert_allclose(first, np.linalg.solve(a, b), rtol=0, atol=1e-12, strict=True)
        np.testing.assert_array_equal(later, first)
