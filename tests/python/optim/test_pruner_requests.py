"""The life of a pruner, what it refuses, and its routes in every format."""

import io
import json
import time
from contextlib import closing
from http.client import HTTPConnection

import numd
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

GRADS = np.array([[1, 0, 2, -1, 3], [0, 1, -2, 4, 1], [2, 2, 1, 0, -1]], np.float32)
WEIGHTS = np.array([4, -1, 3, 0.5, -2], np.float32)
SETTINGS = {"block": 3, "damp": 1.0}


@pytest.fixture
def pruner(client):
    return client.define_pruner("p", 5, 3, **SETTINGS)


@pytest.fixture
def expected(client):
    full = client.define_pruner("expected", 5, 3, **SETTINGS)
    full.add(GRADS)
    return full.prune(WEIGHTS, 0.4)


@pytest.fixture
def http(client):
    """http(method, path, body, **headers) gives the reply's status and bytes."""

    def exchange(method, path, body=None, **headers):
        if not isinstance(body, bytes | None):
            body = json.dumps(body)
        with closing(HTTPConnection(client.url.removeprefix("http://"))) as connection:
            connection.request(method, path, body, {"X-Numd-Client": client.name, **headers})
            reply = connection.getresponse()
            return reply.status, reply.read()

    return exchange


def used(client):
    return client.info()["memory_used"]


def test_life_cycle(client, daemon):
    client.define_pruner("b", 1000, 4).add(np.ones(1000))
    client.define_pruner("a", 10, 2, mask=[1] * 10, paged=True)
    assert [(each.name, each.gradients) for each in client.pruners()] == [("a", 0), ("b", 1)]
    assert used(client) == 16_010
    assert daemon.client().pruners() == []

    assert client.define_pruner("b", 100, 4).gradients == 0
    assert used(client) == 1610
    for each in client.pruners():
        each.delete()
    assert used(client) == 0
    with pytest.raises(numd.NotFound, match='no pruner named "a"'):
        client.pruner("a")


def test_one_that_goes_unused_for_its_ttl_is_freed(client):
    client.define_pruner("lasting", 5, 3, ttl=0.5)
    client.define_pruner("lasting", 5, 3)
    busy = client.define_pruner("busy", 5, 1000, ttl=2)
    client.define_pruner("idle", 1000, 4, ttl=2)
    deadline = time.monotonic() + 60

    def names():
        assert time.monotonic() < deadline
        time.sleep(0.1)
        return [each.name for each in client.pruners()]

    while "idle" in names():
        busy.add(GRADS[0])
    assert busy.describe()["ttl"] == 2
    client.define_pruner("busy", 5, 3, ttl=0.001)
    while names() != ["lasting"]:
        pass
    assert used(client) == 60


@pytest.mark.parametrize("paged", [None, False, True])
def test_starting_anew_takes_no_room_for_a_second_window(start_daemon, paged):
    client = start_daemon("--memory", "64MiB", "--host-memory", "64MiB").client()
    for _ in range(2):
        pruner = client.define_pruner("p", 1024, 10 << 10, paged=paged)
        assert pruner.describe()["paged"] == bool(paged)
        assert pruner.gradients == 0
        pruner.add(np.ones(1024))
    assert used(client) == (0 if paged else 40 << 20)


def test_terms_of_many_short_blocks_are_too_much_work(client):
    pruner = client.define_pruner("p", 16, 1 << 16, block=1)
    pruner.add(np.ones((1 << 16, 16), np.float16))
    with pytest.raises(numd.TooLarge, match="multiply-adds"):
        pruner.terms()


def test_a_client_with_only_a_pruner_is_not_evicted(start_daemon):
    daemon = start_daemon("--max-clients", "1")
    owner = daemon.client()
    owner.define_pruner("p", 5, 3, paged=True).add(GRADS[0])
    with pytest.raises(numd.Error, match="clients"):
        daemon.client().put("x", [1.0])
    assert owner.pruner("p").gradients == 1


@pytest.mark.parametrize(
    ("settings", "raised", "words"),
    [
        ({"size": 0}, numd.BadArgument, "size"),
        ({"m": None}, numd.BadArgument, "m is missing"),
        ({"block": 0}, numd.BadArgument, "block"),
        ({"damp": 0}, numd.BadArgument, "damp"),
        ({"grad_topk": -1}, numd.BadArgument, "grad_topk"),
        ({"size": 70_000, "block": 70_000, "grad_topk": 1}, numd.BadArgument, "65536"),
        ({"size": 2**40, "m": 2**24}, numd.TooLarge, "the limit is"),
        ({"size": 2**45}, numd.OutOfMemory, "window"),
        ({"mask": [1, 0]}, numd.BadArgument, "size is 5"),
        ({"mask": [1, 0, 2, 1, 1]}, numd.BadArgument, "mask: element 2"),
        ({"blok": 4}, numd.BadRequest, "block"),
    ],
)
def test_a_refused_definition_leaves_the_old_one(client, pruner, settings, raised, words):
    pruner.add(GRADS[0])
    before = pruner.describe()
    with pytest.raises(raised, match=words):
        client.define_pruner("p", **{"size": 5, "m": 3, **settings})
    assert pruner.describe() == before


def test_the_mask_is_copied(client):
    pruner = client.define_pruner("p", 5, 3, mask=client.put("mask", WEIGHTS > 0))
    client.put("mask", WEIGHTS < 0)
    pruner.add(GRADS)
    assert_array_equal(pruner.prune(WEIGHTS, 0).weights, WEIGHTS.clip(0))


@pytest.mark.parametrize("grad_topk", [0, 3])
@pytest.mark.parametrize(
    ("gradients", "raised", "words"),
    [
        ([[9.0] * 5, [1, 1, 1, np.nan, 1]], numd.NonFiniteGradient, "element 3 of gradient 1"),
        ([-np.inf, 1, 1, 1, 1], numd.NonFiniteGradient, "element 0 of gradient 0"),
        ([1e39] * 5, numd.NonFiniteGradient, "as an f32"),
        (np.ones(10), numd.BadArgument, r"\[n, 5\]"),
        (np.ones((5, 2)), numd.BadArgument, r"\[n, 5\]"),
        (np.ones((0, 5)), numd.BadArgument, r"\[n, 5\]"),
        (np.ones(5, np.int32), numd.BadArgument, "float dtype"),
        (np.ones((3, 5)), numd.Conflict, "3 more do not fit"),
    ],
)
def test_refused_gradients_change_nothing(client, expected, grad_topk, gradients, raised, words):
    pruner = client.define_pruner("p", 5, 3, grad_topk=grad_topk, **SETTINGS)
    pruner.add(GRADS[0])
    with pytest.raises(raised, match=words):
        pruner.add(gradients)
    pruner.add(GRADS[1:])
    assert_array_equal(pruner.prune(WEIGHTS, 0.4).weights, expected.weights)


@pytest.mark.parametrize(
    ("indices", "values", "words"),
    [
        ([0, 3, 0, 1], [1.0] * 4, "element 1 is 3, outside its block of 3"),
        ([0, 1, 0, 2], [1.0] * 4, "element 3 is 2, outside its block of 2"),
        ([0, -1, 0, 1], [1.0] * 4, "element 1 is -1"),
        ([0, 65537, 0, 1], [1.0] * 4, "element 1 is 65537"),
        ([[0, 1, 0, 1], [2, 2, 0, 1]], [[1.0] * 4] * 2, "element 5 is 2, which repeats"),
        ([0, 1, 0], [1.0] * 3, r"\[n, 4\]"),
        ([0, 1, 0, 1], [1.0] * 3, "but values has"),
        ([0.0, 1, 0, 1], [1.0] * 4, "must be integers"),
        ([0, 1, 0, 1], None, "both indices and values"),
        ([0, 1, 0, 1], [1, np.inf, 1, 1], "not finite"),
    ],
)
def test_refused_top_k_gradients(client, indices, values, words):
    pruner = client.define_pruner("p", 5, 3, grad_topk=2, **SETTINGS)
    with pytest.raises((numd.BadArgument, numd.NonFiniteGradient), match=words):
        pruner.add_topk(indices, values)
    assert pruner.describe()["gradients"] == 0


def test_top_k_gradients_need_a_top_k_pruner(pruner):
    with pytest.raises(numd.BadArgument, match="grad_topk"):
        pruner.add_topk([0], [1.0])


def test_an_index_makes_a_resend_harmless(pruner, relay, relayed, expected):
    relay.cut_reply("/gradients")
    through = relayed.pruner("p")
    assert through.add(GRADS[:2])
    assert relay.count("/gradients") == 2
    assert not through.add(7 * GRADS[1], index=1)
    for index, gradients in ((1, GRADS[1:]), (3, GRADS[2])):
        with pytest.raises(numd.StepMismatch) as refusal:
            through.add(gradients, index=index)
        assert refusal.value.step == 2
    with pytest.raises(numd.StepMismatch):  # a stale handle must not take others' for its own
        pruner.add(GRADS[0])
    through.add(GRADS[2])
    assert_array_equal(pruner.prune(WEIGHTS, 0.4).weights, expected.weights)


@pytest.mark.parametrize(
    ("weights", "sparsity", "words"),
    [
        (WEIGHTS, 1.5, "sparsity"),
        (WEIGHTS, None, "sparsity is missing"),
        (WEIGHTS[:4], 0.5, "size is 5"),
        (WEIGHTS.astype(np.int64), 0.5, "float dtype"),
        ([1, 2, np.nan, 4, 5], 0.5, "element 2 of weights"),
        (np.array([1, 1, 1, 6e4, 6e4], np.float16), 0.8, "overflows"),
    ],
)
def test_refused_weights_store_nothing(client, pruner, weights, sparsity, words):
    pruner.add(np.full((3, 5), 10.0))  # so a dropped weight moves to its neighbours
    with pytest.raises(numd.BadArgument, match=words):
        pruner.prune(weights, sparsity, store="out")
    assert client.buffers() == []


def test_outputs_follow_the_weights_and_can_be_stored(client, pruner, expected):
    pruner.add(torch.tensor(GRADS).bfloat16())
    pruned = pruner.prune(torch.tensor(WEIGHTS).bfloat16().view(5, 1), 0.4)
    torch.testing.assert_close(pruned.weights, torch.tensor(expected.weights[:, None]).bfloat16())
    assert pruned.mask.dtype == torch.bool

    stored = pruner.prune(client.put("w", WEIGHTS), 0.4, store={"weights": "w", "mask": "alive"})
    assert_array_equal(client.get(stored.weights), expected.weights)
    assert_array_equal(client.get("alive"), expected.mask)
    assert_array_equal(stored.saliency, expected.saliency)


def test_routes_in_every_format(http, expected):
    definition = {"size": 5, "m": 3, "grad_topk": 3, "mask": [1] * 5, **SETTINGS}
    assert http("PUT", "/v1/pruners/p", definition)[0] == 201
    status, body = http("PUT", "/v1/pruners/p", definition)
    assert (status, json.loads(body)["masked"]) == (200, True)

    npy, route = io.BytesIO(), "/v1/pruners/p/gradients"
    np.save(npy, GRADS[0])
    assert json.loads(http("POST", route, npy.getvalue())[1]) == {"gradients": 1, "applied": True}
    assert http("POST", route, b"[1, NaN, 1, 1, 1]")[0] == 422
    assert http("POST", route, {"gradients": [1] * 5, "store": {"x": "y"}})[0] == 400
    raw = {"Content-Type": "application/octet-stream", "Prefer": "respond-async"}
    assert http("POST", f"{route}?dtype=f32&shape=5", GRADS[1].tobytes(), **raw)[0] == 202
    assert http("POST", route, {"indices": [0, 1, 2, 0, 1], "values": GRADS[2].tolist()})[0] == 200

    call = {"weights": WEIGHTS.tolist(), "sparsity": 0.4}
    job = json.loads(http("POST", "/v1/pruners/p/prune", call, Prefer="respond-async")[1])["job"]
    outputs = json.loads(http("GET", f"/v1/jobs/{job}?wait=60")[1])
    assert outputs["mask"]["data"] == expected.mask.tolist()
    assert outputs["weights"]["data"] == pytest.approx(expected.weights)
    assert json.loads(http("POST", "/v1/pruners/p/terms")[1])["q"]["shape"] == [3, 2]
    assert http("DELETE", "/v1/pruners/p")[0] == 204
    assert http("POST", route, [1] * 5)[0] == 404
