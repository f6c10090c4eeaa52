"""The pruner's results, against recorded ones and against each block's inverse in float64."""

import json

import numd
import numpy as np
import pytest
import safetensors
from numpy.testing import assert_array_equal


def error(ours, theirs):
    theirs = np.asarray(theirs, np.float64)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def spans(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def largest(grads, block, kept):
    """For each block, the indices within it of every row's largest magnitudes."""
    return [
        np.argsort(-np.abs(grads[:, span]), axis=1, kind="stable")[:, :kept]
        for span in spans(grads.shape[1], block)
    ]


class Reference:
    """Inverts every block of the Fisher matrix."""

    def __init__(self, grads, block=128, damp=1e-5, grad_topk=0, mask=None, **_):
        m, size = grads.shape
        self.mask = np.ones(size, bool) if mask is None else mask
        self.spans = spans(size, block)
        self.grads = grads.astype(np.float64) * self.mask
        if grad_topk:
            kept = np.zeros(grads.shape, bool)
            for span, at in zip(self.spans, largest(self.grads, block, grad_topk), strict=True):
                np.put_along_axis(kept[:, span], at, True, axis=1)
            self.grads *= kept
        parts = [self.grads[:, span] for span in self.spans]
        self.inverses = [np.linalg.inv(damp * np.eye(g.shape[1]) + g.T @ g / m) for g in parts]
        self.diagonal = np.concatenate([inverse.diagonal() for inverse in self.inverses])

    def solve(self, b):
        pairs = zip(self.inverses, self.spans, strict=True)
        return np.concatenate([inverse @ b[span] for inverse, span in pairs])

    def check(self, pruned, weights, sparsity, tolerance):
        """The mask must follow from the saliency as it was rounded."""
        weights = weights.astype(np.float64)
        assert np.abs(pruned.diagonal / self.diagonal - 1).max() <= tolerance
        assert error(pruned.saliency, weights**2 / (2 * self.diagonal)) <= tolerance
        mask = expected_mask(pruned.saliency, self.mask, sparsity)
        assert_array_equal(pruned.mask, mask)
        shift = self.solve(np.where(self.mask & ~mask, -weights / self.diagonal, 0))
        assert error(pruned.weights - weights, (weights + shift) * mask - weights) <= tolerance
        assert not pruned.weights[~mask].any()


def expected_mask(saliency, alive, sparsity):
    count = max(0, int(sparsity * len(alive)) - np.count_nonzero(~alive))
    ranked = np.argsort(saliency, kind="stable")
    mask = alive.copy()
    mask[ranked[alive[ranked]][:count]] = False
    return mask


def problem(size, m, scale=0.01):
    random = np.random.default_rng([size, m])
    grads = scale * random.standard_normal((m, size), np.float32)
    return random.standard_normal(size, np.float32), grads


def filled(client, grads, name="p", **settings):
    pruner = client.define_pruner(name, grads.shape[1], len(grads), **settings)
    pruner.add(grads)
    return pruner


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert np.isfinite(one).all()
        assert_array_equal(one, other)


@pytest.mark.parametrize("name", ["prune_dense", "prune_masked", "prune_topk"])
def test_recorded_results(client, data, name):
    with safetensors.safe_open(data / f"vectors/ista/{name}.safetensors", "np") as file:
        case, keys = json.loads(file.metadata()["case"]), file.keys()
        theirs = {key: file.get_tensor(key) for key in keys}
    settings = {key: case[key] for key in ("block", "damp", "grad_topk", "compensated")}
    pruner = filled(client, theirs["grads"], mask=theirs["mask0"], **settings)
    pruned, (v, q) = pruner.prune(theirs["p0"], case["sparsity"]), pruner.terms()

    assert_array_equal(pruned.mask, theirs["mask"])
    assert error(pruned.weights - theirs["p0"], theirs["p"] - theirs["p0"]) <= 1e-5
    for key, ours in {"V": v, "q": q, "diag": pruned.diagonal, "saliency": pruned.saliency}.items():
        assert ours.shape == theirs[key].shape
        assert error(ours, theirs[key]) <= 1e-5, key


SHAPES = {
    "blocks longer than m": (640, 7, 128),
    "blocks shorter than m": (200, 45, 20),
    "blocks as long as m": (99, 33, 33),
    "a short last block": (350, 12, 100),
    "a last block shorter than m": (203, 12, 100),
    "one block": (300, 9, 10**12),
    "blocks of one": (37, 5, 1),
    "one gradient": (100, 1, 16),
    "one weight": (1, 3, 128),
    "large matrices of gradients": (700, 270, 400),
    "large matrices of weights": (570, 300, 280),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("compensated", [False, True])
@pytest.mark.parametrize("workspace", [None, 65536])
def test_shapes(client, shape, compensated, workspace):
    size, m, block = shape
    weights, grads = problem(size, m)
    pruner = filled(client, grads, block=block, compensated=compensated, workspace=workspace)
    reference, tolerance = Reference(grads, block), 3e-7 if compensated else 1e-4
    sparsity = 0.6 if size > 1 else 1
    reference.check(pruner.prune(weights, sparsity), weights, sparsity, tolerance)
    assert error(pruner.solve(weights), reference.solve(weights)) <= tolerance


@pytest.mark.parametrize(("size", "m", "block"), [(250, 6, 100), (50, 20, 8), (1500, 30, 1400)])
def test_terms_follow_the_recurrence(client, size, m, block):
    _, grads = problem(size, m)
    v, q = filled(client, grads, block=block, compensated=True, workspace=65536).terms()
    for index, span in enumerate(spans(size, block)):
        rows, scales = np.zeros((m, span.stop - span.start)), np.ones(m)
        for i, g in enumerate(grads[:, span].astype(np.float64)):
            rows[i] = g / 1e-5 - (rows @ g / scales) @ rows
            scales[i] = m + rows[i] @ g
        assert error(v[:, span], rows) <= 1e-7
        assert error(q[:, index], scales) <= 1e-7


@pytest.mark.parametrize(
    ("size", "m", "block", "kept"),
    [(530, 10, 128, 9), (260, 10, 128, 9), (90, 40, 16, 3), (64, 4, 16, 99), (900, 30, 900, 50)],
)
def test_top_k_gradients_in_either_form(client, size, m, block, kept):
    weights, grads = problem(size, m)
    grads = np.round(grads * 256) / 256  # so that magnitudes tie
    mask = np.arange(size) % 5 > 0
    settings = {"block": block, "grad_topk": kept, "mask": mask}
    settings |= {"compensated": True, "workspace": 65536}
    dense = filled(client, grads, **settings)
    pruned = dense.prune(weights, 0.5)
    Reference(grads, **settings).check(pruned, weights, 0.5, 3e-7)

    chosen = largest(grads * mask, block, kept)
    pairs = zip(spans(size, block), chosen, strict=True)
    values = np.hstack([np.take_along_axis(grads[:, span], at, 1) for span, at in pairs])
    sparse = client.define_pruner("sparse", size, m, **settings)
    sparse.add_topk(np.hstack(chosen)[0].astype(np.int16), values[0])
    sparse.add_topk(np.hstack(chosen)[1:], values[1:])
    assert_same(sparse.prune(weights, 0.5), pruned)
    assert dense.describe()["window_bytes"] == 6 * values.size


def test_the_highest_indices_fit_sixteen_bits(client):
    pruner = client.define_pruner("p", 65536, 1, block=65536, grad_topk=1, damp=1.0)
    pruner.add_topk(np.array([65535], np.uint16).view(np.int16), [1.0])
    x = pruner.solve(np.ones(65536))
    assert_array_equal(x[:-1], 1)
    assert x[-1] == pytest.approx(0.5)


@pytest.mark.parametrize("sparsity", [0, 0.1, 0.25, 0.5, 0.777, 0.9999, 1])
def test_ties_go_to_the_lower_index(client, sparsity):
    size = 9001
    random = np.random.default_rng(1)
    weights, alive = random.integers(-2, 3, size).astype(np.float32), random.random(size) > 0.2
    pruner = filled(client, np.zeros((1, size)), mask=alive, damp=1.0)
    pruned = pruner.prune(weights, sparsity)
    assert_array_equal(pruned.saliency, weights**2 / 2)
    assert_array_equal(pruned.mask, expected_mask(pruned.saliency, alive, sparsity))
    assert_array_equal(pruned.weights, weights * pruned.mask)


def test_another_damp_needs_no_new_gradients(client):
    weights, grads = problem(300, 8)
    pruner = filled(client, grads, compensated=True)
    first = pruner.prune(weights, 0.5)
    Reference(grads, damp=1e-3).check(pruner.prune(weights, 0.8, damp=1e-3), weights, 0.8, 3e-7)
    assert_same(pruner.prune(weights, 0.5), first)


@pytest.mark.parametrize("m", [32, 256])
def test_by_default_gradients_of_ordinary_size_lose_nothing(client, m):
    """They lie in a few directions, as real ones do. In f32, results are wrong by a tenth."""
    random = np.random.default_rng(m)
    grads = np.float32(random.standard_normal((m, 8)) @ random.standard_normal((8, 128)) / 3)
    weights, pruner = problem(128, m)[0], filled(client, grads)
    reference = Reference(grads)
    reference.check(pruner.prune(weights, 0.5), weights, 0.5, 1e-6)
    matrix = 1e-5 * np.eye(128) + reference.grads.T @ reference.grads / m
    assert error(pruner.solve(grads[0]), np.linalg.solve(matrix, reference.grads[0])) <= 1e-6


def test_a_sparsity_in_percent_drops_that_many_of_a_hundred(client):
    weights, grads = problem(100, 2)
    pruner = filled(client, grads)
    for percent in range(101):
        assert np.count_nonzero(~pruner.prune(weights, percent / 100).mask) == percent
    assert np.count_nonzero(~pruner.prune(weights, 0.2999).mask) == 29


def test_what_f32_loses_is_an_error_and_compensation_recovers_it(client):
    weights, grads = problem(256, 4, scale=1e-4)
    grads[2, 200] = 100
    plain = filled(client, grads, compensated=False)
    with pytest.raises(numd.NotPositiveDefinite, match=r"block 1,.*raise damp.*compensated"):
        plain.prune(weights, 0.5)
    assert (plain.prune(weights, 0.5, damp=10.0).diagonal > 0).all()
    pruned = filled(client, grads, compensated=True).prune(weights, 0.5)
    Reference(grads).check(pruned, weights, 0.5, 1e-6)


@pytest.mark.parametrize(
    ("compensated", "kept", "lost"), [(False, 1e-3, 1e-8), (True, 1e-8, 1e-20)]
)
def test_a_solve_that_rounding_would_cancel_is_an_error(client, compensated, kept, lost):
    grads = np.array([[1, 1, 0], [1, -1, 1]], np.float32)
    pruner = filled(client, grads, compensated=compensated)
    assert error(pruner.solve(grads[0], damp=kept), grads[0] / (1 + kept)) <= 1e-3
    with pytest.raises(numd.NotPositiveDefinite, match="raise damp"):
        pruner.solve(grads[0], damp=lost)


@pytest.mark.parametrize(("size", "m"), [(2, 4), (5, 32), (128, 256)])
def test_a_block_that_is_singular_to_working_precision_is_an_error(client, size, m):
    """Two weights have equal gradients, beside which damp is lost. A factorization often passes."""
    random = np.random.default_rng(size)
    for _ in range(10):
        grads = np.float32(1e6 * random.standard_normal((m, size)))
        grads[:, -1] = grads[:, 0]
        pruner = filled(client, grads)
        with pytest.raises(numd.NotPositiveDefinite, match="raise damp"):
            pruner.solve(np.ones(size))
        with pytest.raises(numd.NotPositiveDefinite, match="raise damp"):
            pruner.prune(np.ones(size), 0.5)
        found = pruner.prune(np.ones(size), 0.5, damp=1e6).diagonal
        assert error(found, Reference(grads, damp=1e6).diagonal) <= 1e-6


@pytest.mark.parametrize("block", [2, 64])
def test_squares_that_overflow_are_an_error(client, block):
    pruner = filled(client, np.full((4, 64), 1e30, np.float32), block=block, compensated=False)
    ones = np.ones(64)
    for ask in (lambda: pruner.prune(ones, 0.5), lambda: pruner.solve(ones), pruner.terms):
        with pytest.raises(numd.NotPositiveDefinite, match="overflow"):
            ask()


def test_no_value_of_a_gradient_stands_for_a_masked_weight(client):
    weights, _ = problem(96, 6)
    grads = np.random.default_rng(2).uniform(502, 523, (6, 96)).astype(np.float32)
    grads[:, ::7] = 512
    settings = {"block": 32, "damp": 1.0, "mask": np.arange(96) % 4 > 0, "compensated": True}
    pruned = filled(client, grads, **settings).prune(weights, 0.5)
    Reference(grads, **settings).check(pruned, weights, 0.5, 1e-6)


def test_the_last_gradient_counts(client):
    grads = np.zeros((5, 8), np.float32)
    grads[-1, 3] = 5
    pruner = client.define_pruner("p", 8, 5, damp=1.0)
    pruner.add(grads[:-1])
    with pytest.raises(numd.Conflict, match="4 of its 5 gradients"):
        pruner.prune(np.ones(8), 0.5)
    pruner.add(grads[-1])
    assert pruner.prune(np.ones(8), 0.5).diagonal == pytest.approx([1, 1, 1, 1 / 6, 1, 1, 1, 1])


@pytest.mark.parametrize("workspace", [None, 1 << 20])
def test_a_block_far_beyond_shared_memory(client, workspace):
    size, m, damp = 150_001, 4, 1e-3
    weights, grads = problem(size, m)
    pruner = filled(client, grads, block=size, damp=damp, compensated=True, workspace=workspace)
    _, singular, basis = np.linalg.svd(grads.astype(np.float64), full_matrices=False)
    lost = 1 / damp - 1 / (damp + singular**2 / m)
    assert error(pruner.prune(weights, 0.5).diagonal, 1 / damp - lost @ basis**2) <= 1e-7
    assert error(pruner.solve(weights), weights / damp - (basis @ weights * lost) @ basis) <= 2e-7


def test_the_same_gradients_give_the_same_bits_however_they_come(client):
    weights, grads = problem(20_000, 12)
    grads = grads.astype(np.float16)
    expected = filled(client, grads.astype(np.float32), block=500).prune(weights, 0.5)
    pruner = client.define_pruner("p", 20_000, 12, block=500, paged=True)
    pruner.add(grads[0].reshape(100, 200))
    pruner.add(grads[1:5].astype(np.float64))
    pruner.add(client.put("rest", grads[5:]))
    for _ in range(3):
        assert_same(pruner.prune(weights, 0.5), expected)


@pytest.mark.large
@pytest.mark.parametrize("block", [512, 1 << 18], ids=["in ranges", "in one block"])
def test_a_window_beyond_the_quota_streams_from_host_memory(client, start_daemon, block):
    weights, grads = problem(1 << 18, 32)
    small = start_daemon("--memory", "24MiB", "--host-memory", "256MiB").client()
    with pytest.raises(numd.QuotaExceeded, match="window"):
        filled(small, grads, paged=False)
    streamed = filled(small, grads, block=block)
    described = streamed.describe()
    assert described["paged"]
    assert described["window_bytes"] == 32 << 20

    resident = filled(client, grads, block=block, workspace=described["workspace"])
    assert not resident.describe()["paged"]
    assert_same(streamed.prune(weights, 0.7), resident.prune(weights, 0.7))
    whole = filled(client, grads, block=block)
    assert error(streamed.solve(weights), whole.solve(weights)) <= 1e-5
