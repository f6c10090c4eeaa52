"""numd.Cluster over three daemons, held against one daemon."""

import pickle
import threading
from functools import partial

import numpy as np
import pytest
import torch
from daemons import PATIENCE_SECONDS, Daemon, numd
from gradient_cases import REFERENCES, gradients, inputs_for, leaves
from scaling_page import example
from tenants import eventually
from torch.testing import assert_close

N = 5
BATCHES = [(), (0,), (1,), (2,), (7,), (2, 4), (1, 1), (3, 0)]


@pytest.fixture(scope="module")
def urls(daemon):
    others = [Daemon(), Daemon()]
    yield [each.url for each in (daemon, *others)]
    for each in others:
        each.stop()


@pytest.fixture
def cluster(urls, client):
    with numd.Cluster(urls, client=f"{client.name}-cluster") as fresh:
        yield fresh
        for each in fresh.clients:
            for buffer in each.buffers():
                each.delete(buffer)


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape)


def matrices(*batch, n=N):
    g = normal(*batch, n, n)
    return g @ g.swapaxes(-1, -2) + n * np.eye(n)


def spoiled(batch, *indices):
    """Each of these fails at a minor of its own, and needs a jitter of 1."""
    a = matrices(*batch)
    for index in indices:
        a.reshape(-1, N, N)[index] = np.diag(np.where(np.arange(N) == index % N, -0.5, 1))
    return a


def holdings(cluster):
    return [[buffer.name for buffer in each.buffers()] for each in cluster.clients]


def shards(stored):
    return [[f"{stored.name}/{stored.version}/{rank}of3"] for rank in range(3)]


def assert_same(ours, theirs):
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    tolerance = 1e-12 if ours.dtype == np.float64 else 1e-5
    np.testing.assert_allclose(ours, theirs, tolerance, tolerance, equal_nan=False)


def assert_same_outputs(cluster, client, op, **given):
    ours, theirs = cluster.call(op, **given), client.call(op, **given)
    assert list(ours) == list(theirs)
    for key in theirs:
        assert_same(ours[key], theirs[key])


def assert_same_error(cluster, client, op, **given):
    def refusal(caller):
        with pytest.raises(numd.Error) as raised:
            caller.call(op, **given)
        return raised.value

    ours, theirs = refusal(cluster), refusal(client)
    assert (type(ours), str(ours)) == (type(theirs), str(theirs))
    assert (ours.status, ours.details) == (theirs.status, theirs.details)
    return ours


@pytest.mark.parametrize("batch", BATCHES, ids=str)
def test_every_op_gives_what_one_daemon_does(cluster, client, batch):
    a = matrices(*batch)
    factor = client.cholesky(a, upper=True)
    assert_same_outputs(cluster, client, "cholesky", a=a, upper=True, jitter=1e-3)
    assert_same_outputs(cluster, client, "cholesky_inverse", factor=factor, upper=True)
    assert_same_outputs(cluster, client, "cholesky_logdet", factor=factor)
    for b in (normal(*batch, N), normal(*batch, N, 3)):
        given = {"factor": factor, "b": b, "upper": True}
        assert_same_outputs(cluster, client, "spd_solve", a=a, b=b)
        assert_same_outputs(cluster, client, "cholesky_solve", **given)
        assert_same_outputs(cluster, client, "triangular_solve", **given, transpose=True)


@pytest.mark.parametrize("batch", BATCHES, ids=str)
def test_one_matrix_serves_a_batch_of_b(cluster, client, batch):
    b = normal(*batch, N, 2)
    assert_same_outputs(cluster, client, "spd_solve", a=spoiled((), 0), b=b, jitter=1)
    assert_same_error(cluster, client, "spd_solve", a=spoiled((), 0), b=b)


def test_takes_lists_layouts_and_mixed_dtypes(cluster, client):
    a = matrices(4, 3)
    for each in (a.round().astype(int).tolist(), a.swapaxes(0, 1), a.astype(">f4")):
        assert_same_outputs(cluster, client, "cholesky", a=each)
    assert_same_outputs(cluster, client, "spd_solve", a=a.astype("f2"), b=normal(4, 3, N))


def test_torch_tensors_come_back_on_their_device(cluster, client, daemon):
    a = torch.tensor(matrices(2, 4), device=daemon.backend).bfloat16().requires_grad_()
    torch.testing.assert_close(cluster.cholesky_ex(a, jitter=1), client.cholesky_ex(a, jitter=1))
    b = torch.ones(2, 4, N, device=daemon.backend)
    torch.testing.assert_close(
        cluster.spd_solve(matrices(2, 4), b), client.spd_solve(matrices(2, 4), b)
    )


@pytest.mark.parametrize(
    ("batch", "bad"),
    [((7,), [0]), ((7,), [4, 5, 6]), ((2, 4), [1, 2, 7]), ((2,), [1]), ((1,), [0]), ((), [0])],
)
def test_failures_are_placed_and_counted_in_the_whole_batch(cluster, client, batch, bad):
    a = spoiled(batch, *bad)
    error = assert_same_error(cluster, client, "cholesky", a=a)
    assert (error.index, error.minor, error.failed) == (bad[0], bad[0] % N + 1, len(bad))
    assert_same_error(cluster, client, "spd_solve", a=a, b=normal(*batch, N), jitter=1e-6)
    assert_same_outputs(cluster, client, "cholesky", a=a, jitter=0.01)

    ours, theirs = cluster.cholesky_ex(a), client.cholesky_ex(a)
    assert ours.jitter is None
    assert_same(ours.info, theirs.info)
    assert np.isnan(ours.factor[ours.info != 0]).all()
    assert_same(ours.factor[ours.info == 0], theirs.factor[theirs.info == 0])


@pytest.mark.parametrize(
    ("batch", "bad"), [((7,), [4, 5, 6]), ((2, 4), [7]), ((2,), [1]), ((1,), [0]), ((), [0])]
)
@pytest.mark.parametrize(
    ("op", "element", "value", "kind"),
    [
        ("spd_solve", (0, 1), 100, numd.BadArgument),
        ("spd_solve", (1, 0), np.nan, numd.NotPositiveDefinite),
        ("spd_solve", (slice(2), slice(2)), 2, numd.Singular),
        ("cholesky_solve", (0, 1), 1, numd.BadArgument),
        ("triangular_solve", (2, 2), 0, numd.Singular),
    ],
)
def test_a_refused_matrix_is_placed_in_the_whole_batch(
    cluster, client, batch, bad, op, element, value, kind
):
    a = np.tile(np.eye(N), (*batch, 1, 1))
    a.reshape(-1, N, N)[(bad, *element)] = value
    given = {"a" if op == "spd_solve" else "factor": a, "b": normal(*batch, N)}
    error = assert_same_error(cluster, client, op, **given)
    assert (type(error), error.index) == (kind, bad[0])


def test_of_several_kinds_of_failure_the_one_that_a_daemon_checks_first_is_raised(cluster, client):
    a, b = np.tile(np.eye(N), (4, 1, 1)), normal(4, N)
    for index, element, value in [
        (2, (0, 0), -1),
        (0, (slice(2), slice(2)), 2),
        (3, (0, 1), 100),
    ]:
        a[index][element] = value
        assert assert_same_error(cluster, client, "spd_solve", a=a, b=b).index == index
    with pytest.raises(numd.BadArgument, match="upper"):
        cluster.cholesky_ex(a)


@pytest.mark.parametrize("op", REFERENCES)
def test_gradients_are_those_of_torch(cluster, op):
    inputs = inputs_for(op, 2, 2)
    assert_close(gradients(getattr(cluster, op), *inputs), gradients(REFERENCES[op], *inputs))
    assert_close(getattr(cluster, op)(*leaves(*inputs)).mul_(2), 2 * REFERENCES[op](*inputs))


def test_a_stored_factor_gives_gradients_until_it_is_replaced(cluster):
    a, b = inputs_for("spd_solve", 4)
    with pytest.raises(RuntimeError, match="requires a gradient"):
        cluster.cholesky(*leaves(a), store="L")
    solve = partial(cluster.cholesky_solve, cluster.cholesky(a, store="L"))
    assert_close(gradients(solve, b)[0], gradients(REFERENCES["spd_solve"], a, b)[1])
    x = solve(*leaves(b))
    cluster.cholesky(2 * a, store="L")
    with pytest.raises(numd.NotFound, match="replaced"):
        x.sum().backward()


@pytest.mark.parametrize(
    "given",
    [
        {"a": normal(7, 4, N)},
        {"a": normal(N)},
        {"b": normal(8, N)},
        {"b": normal(4, 2, N, 1)},
        {"b": normal(2, 4, N + 1)},
        {"b": 1.0},
        {"b": None},
        {"tries": 11},
        {"jiter": 1},
    ],
)
def test_bad_input_is_refused_in_the_daemons_words(cluster, client, given):
    sound = {"a": matrices(2, 4), "b": normal(2, 4, N)}
    assert_same_error(cluster, client, "spd_solve", **sound | given)


def test_misuse_is_named(cluster, client):
    with pytest.raises(TypeError, match="list of URLs"):
        numd.Cluster(client.url)
    with pytest.raises(TypeError, match="token would apply to URLs"):
        numd.Cluster([client], token="unused")
    for none in ([], [client.url, ""]):
        with pytest.raises(ValueError, match="needs a URL"):
            numd.Cluster(none)
    with pytest.raises(ValueError, match="'quantize' on one of its clients"):
        cluster.call("quantize", x=normal(4))
    with pytest.raises(TypeError, match="in one daemon"):
        cluster.cholesky(client.put("a", matrices(3)))


def test_daemons_work_at_once_on_even_shards(urls):
    all_in, sizes = threading.Barrier(len(urls)), {}

    class Watched(numd.Client):
        def call(self, op, **given):
            sizes[self.url] = len(given["a"])
            all_in.wait(PATIENCE_SECONDS)
            return super().call(op, **given)

    with numd.Cluster(map(Watched, urls)) as cluster:
        cluster.cholesky(matrices(2, 4))
    assert [sizes[url] for url in urls] == [3, 3, 2]


@pytest.mark.parametrize("batch", BATCHES, ids=str)
def test_stored_results_are_inputs(cluster, client, batch):
    a, b = matrices(*batch), normal(*batch, N)
    factor = pickle.loads(pickle.dumps(cluster.cholesky(a, store="L")))
    assert factor == numd.ShardedBuffer("L", "f64", a.shape, batch, factor.version)
    assert holdings(cluster) == shards(factor)
    assert_same(cluster.get(factor), client.cholesky(a))
    half = cluster.triangular_solve(factor, b, store="y")
    assert_same(cluster.triangular_solve(factor, half, transpose=True), client.spd_solve(a, b))
    cluster.delete(factor)
    cluster.delete("y")
    assert holdings(cluster) == [[], [], []]
    with pytest.raises(numd.NotFound):
        cluster.delete(factor)


def test_a_stored_matrix_serves_a_batch_of_b(cluster, client):
    a, b = matrices(), normal(7, N, 2)
    assert_same(cluster.cholesky_solve(cluster.cholesky(a, store="L"), b), client.spd_solve(a, b))


def test_a_call_that_fails_on_one_daemon_stores_on_none(cluster, client):
    factor = cluster.cholesky(matrices(7), store="L")
    assert_same_error(cluster, client, "cholesky", a=2 * spoiled((7,), 6), store="L")
    assert holdings(cluster) == shards(factor)
    assert_same(cluster.get(factor), client.cholesky(matrices(7)))


def test_a_store_that_fails_at_its_last_step_leaves_the_older_result(cluster, client, monkeypatch):
    factor, move = cluster.cholesky(matrices(7), store="L"), numd._upload.copy

    def move_but_for_one(transport, name, *rest):
        if name.endswith("/2of3"):
            raise numd.ConnectionFailed("lost")
        return move(transport, name, *rest)

    monkeypatch.setattr(numd._upload, "copy", move_but_for_one)
    with pytest.raises(numd.ConnectionFailed):
        cluster.cholesky(2 * matrices(7), store="L")
    assert holdings(cluster) == shards(factor)
    assert_same(cluster.get(factor), client.cholesky(matrices(7)))


def test_shards_from_an_older_snapshot_are_not_mixed_with_newer(client, keeping):
    other = keeping()
    with numd.Cluster([client, other.client()]) as cluster:
        old = cluster.cholesky(matrices(4), store="L")
        cluster.clients[1].snapshot()
        new = cluster.cholesky(2 * matrices(4), store="L")
        other.kill()
        other.start()
        cluster.accept_restart()
        for handle in (old, new):
            with pytest.raises(numd.NotFound, match="lost with a restart"):
                cluster.get(handle)
            with pytest.raises(numd.NotFound, match="lost with a restart"):
                cluster.cholesky_logdet(handle)
        cluster.delete("L")
        assert holdings(cluster) == [[], []]


def test_other_buffers_under_a_results_name_are_left_alone(cluster):
    cluster.clients[0].put("L/notes", [1])
    inner = cluster.cholesky(matrices(3), store="L/inner")
    cluster.cholesky(matrices(3), store="L")
    cluster.delete("L")
    assert holdings(cluster) == [[*shards(inner)[0], "L/notes"], *shards(inner)[1:]]


def test_stored_results_expire_when_asked_to(cluster):
    cluster.call("cholesky", a=matrices(3), store="brief", ttl=0.05)
    kept = cluster.cholesky(matrices(3), store="L")
    eventually(lambda: holdings(cluster) == shards(kept))


def test_two_outputs_cannot_have_one_name(cluster, client):
    store = {"factor": "L", "info": "L"}
    assert_same_error(cluster, client, "cholesky", a=matrices(3), check=False, store=store)


def test_a_handle_fits_only_what_it_was_made_for(cluster):
    old = cluster.cholesky(matrices(2), store="L")
    new = cluster.cholesky(matrices(2), store="L")
    assert holdings(cluster) == shards(new)
    with pytest.raises(numd.NotFound, match="replaced"):
        cluster.cholesky_logdet(old)
    with pytest.raises(numd.NotFound):
        cluster.delete(old)
    assert holdings(cluster) == shards(new)
    with pytest.raises(numd.NotFound):
        numd.Cluster(reversed(cluster.clients)).get(new)
    vectors = cluster.spd_solve(matrices(N), normal(N, N), store="x")
    with pytest.raises(numd.BadArgument, match="stored as a batch of"):
        cluster.spd_solve(matrices(), vectors)


def test_a_name_is_freed_however_its_result_was_cut(cluster):
    cluster.cholesky(matrices(6), store="L")
    numd.Cluster(reversed(cluster.clients)).delete("L")
    assert holdings(cluster) == [[], [], []]

    cluster.cholesky(matrices(6), store="L")
    fewer = numd.Cluster(cluster.clients[:2])
    factor = fewer.cholesky(matrices(6), store="L")
    assert holdings(fewer) == [[f"L/{factor.version}/{rank}of2"] for rank in range(2)]


def test_a_daemon_that_is_down_fails_the_calls_that_need_it(client, start_daemon):
    other = start_daemon()
    with numd.Cluster([client, other.client()]) as cluster:
        a = matrices(4)
        factor = cluster.cholesky(a, store="L")
        other.stop()
        with pytest.raises(numd.ConnectionFailed, match=other.url):
            cluster.cholesky(spoiled((4,), 0))
        assert_same(cluster.cholesky(a[:1]), client.cholesky(a[:1]))
        with pytest.raises(numd.ConnectionFailed, match=other.url):
            cluster.delete(factor)
        assert client.buffers() == []

        other.start()
        with pytest.raises(numd.Restarted, match=other.url):
            cluster.cholesky(a)
        cluster.accept_restart()
        assert_same(cluster.cholesky(a), client.cholesky(a))


def test_the_example_in_the_manual(urls, client, monkeypatch):
    monkeypatch.setenv("NUMD_CLIENT", client.name)
    names = {}
    exec(example("numd.Cluster", *urls), names)
    with names["cluster"] as cluster:
        assert_same(np.einsum("bij,bj->bi", names["a"], names["x"]), names["b"])
        assert holdings(cluster) == [[], []]
