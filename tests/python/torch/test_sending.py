"""A sent step of a model that is large enough for buckets, whose sizes are made small here."""

import json
import random
from contextlib import contextmanager

import numd.torch
import pytest
import torch
from numd import _download, _stripes
from numd._http import Transport
from numd.torch import _buckets, _replicas
from numd.torch._members import members_of
from twins import Twins, adamw, assert_same, fail_once, make_model

BUCKET_BYTES = 1024


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(_stripes, "STRIPE_BYTES", 4 * BUCKET_BYTES)
    monkeypatch.setattr(_buckets, "_BUCKET_BYTES", BUCKET_BYTES)
    monkeypatch.setattr(_download, "_PIECE_BYTES", BUCKET_BYTES)
    monkeypatch.setattr(_replicas, "_COMPARED_BYTES", BUCKET_BYTES)


@pytest.fixture
def options(relayed):
    return {"client": relayed, "name": "run", "transport": "send"}


def wide_model(device):
    return make_model(device, width=101)


def random_tensor(rng, device):
    """Of any rank, dtype and order of strides, with whole numbers that every dtype holds."""
    shape = [rng.choice([1, 2, 3, 7, 300][: 5 if axis == 1 else 4]) for axis in range(4)]
    shape = shape[: rng.randrange(5)]
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    return like(torch.empty(shape, dtype=dtype, device=device), rng)


def like(tensor, rng):
    order = rng.sample(range(tensor.dim()), tensor.dim())
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    values = torch.randint(-20, 20, [tensor.shape[axis] for axis in order], generator=generator)
    return values.to(tensor).permute([order.index(axis) for axis in range(tensor.dim())])


@pytest.mark.parametrize("seed", range(4))
def test_any_shapes_dtypes_and_layouts(options, relay, client, device, seed):
    rng = random.Random(seed)
    params = [random_tensor(rng, device) for _ in range(12)] + [torch.ones(2000, device=device)]
    expected = [param.double() for param in params]
    optimizer = numd.torch.SGD(params, lr=1.0, **options)
    for _ in range(3):
        for param, exact in zip(params, expected, strict=True):
            param.grad = like(param, rng) if rng.random() < 0.7 or param is params[-1] else None
            if param.grad is not None:
                exact -= param.grad
        relay.requests.clear()
        optimizer.step()
        assert_same([param.double() for param in params], expected)
        assert relay.count("PATCH") >= 8000 // BUCKET_BYTES
        assert relay.count("PUT /v1/buffers") == relay.count("DELETE") == 1  # the temporary
    assert len(client.buffers()) == len(params)


@pytest.mark.parametrize("seed", range(3))
def test_one_changed_bit_is_found_wherever_it_is(device, seed):
    rng = random.Random(seed)
    params = [random_tensor(rng, device) for _ in range(20)]
    params.append(torch.tensor([0.0, torch.nan], device=device))
    members = members_of([{"params": params}], "")
    replicas = _replicas.blank_replicas(members)
    for member in members:
        replicas[member].copy_(member.param)
    assert _replicas.Comparison(replicas).written() == []

    changed = [member for member in members if rng.random() < 0.5]
    for member in changed:
        bits = member.param.data.view(torch.int32 if member.dtype.itemsize == 4 else torch.int16)
        bits[tuple(map(rng.randrange, bits.shape))] ^= 1 << rng.randrange(15)
    params[-1][0] = -0.0
    assert set(_replicas.Comparison(replicas).written()) == {*changed, members[-1]}


def test_packed_replicas_are_apart_and_waste_little():
    rng = random.Random(0)
    params = [torch.empty(rng.randrange(1, 10 ** rng.randrange(1, 6))) for _ in range(200)]
    members = members_of([{"params": params}], "")
    replicas = _replicas._packed({m: m.param.nbytes for m in members}, pinned=False)
    for member, replica in replicas.items():
        replica.fill_(member.position)
    assert all(replicas[m].eq(m.position).all() and replicas[m].shape == m.shape for m in members)
    blocks = {
        r.untyped_storage().data_ptr(): r.untyped_storage().nbytes() for r in replicas.values()
    }
    assert all(size.bit_count() == 1 for size in blocks.values())
    assert sum(blocks.values()) < 1.1 * sum(param.nbytes for param in params)


def test_only_written_weights_are_uploaded(options, relay, device):
    pair = Twins(device, options, build=wide_model).train([0])
    for trainer in pair:
        trainer.model[2].weight.data[7, 100] = 3
    relay.requests.clear()
    pair.train([1, 2])
    assert (
        relay.count("PUT /v1/buffers/torch") == relay.count("PUT /v1/buffers/torch%2Frun%2F2") == 1
    )


@pytest.mark.parametrize("arrives", [False, True])
@pytest.mark.parametrize("undone", [False, True])
def test_a_written_weight_whose_upload_fails(options, device, monkeypatch, arrives, undone):
    pair = Twins(device, options, build=wide_model).train([0])
    bias = pair.ours.model[0].bias.data
    before = bias.clone()
    bias.fill_(1)
    fail_once(monkeypatch, numd.Client, "put", after=arrives)
    with pytest.raises(KeyboardInterrupt):
        pair.ours.train([1])
    if undone:
        bias.copy_(before)
    else:
        pair.theirs.model[0].bias.data.fill_(1)
    pair.train([1, 2])


@pytest.mark.parametrize("request_line", ["PATCH", "GET /v1/buffers/torch%2Frun%2F2"])
def test_a_step_that_is_cut_off_leaves_the_model_whole(options, device, monkeypatch, request_line):
    @contextmanager
    def losing(transport, request):
        with real(transport, request) as reply:
            if request_line in f"{request.method} {request.target}":
                raise numd.ConnectionFailed("no reply")
            yield reply

    pair = Twins(device, options, build=wide_model).train([0])
    before, real = pair.ours.weights, Transport.open
    with monkeypatch.context() as patch:
        patch.setattr(Transport, "open", losing)
        with pytest.raises(numd.ConnectionFailed):
            pair.ours.train([1])
    assert_same(pair.ours.weights, before)
    pair.ours.optimizer.step()
    pair.theirs.train([1])
    assert pair.train([2]).ours.optimizer.steps == 3
    assert len(options["client"].buffers()) == 4


@pytest.mark.parametrize("request_line", ["PATCH", "/step", "GET /v1/buffers/torch"])
def test_a_lost_reply_costs_no_step(options, relay, device, request_line):
    pair = Twins(device, options, build=wide_model).train([0])
    relay.cut_reply(request_line, after=20)
    assert pair.train([1, 2]).ours.optimizer.steps == 3


def test_a_refused_step_changes_nothing(options, client, device):
    pair = Twins(device, options, build=wide_model).train([0])
    pair.ours.model[2].weight.grad[7, 100] = torch.nan
    with pytest.raises(numd.NonFiniteGradient, match="torch/run/2"):
        pair.ours.optimizer.step()
    pair.train([1])
    assert len(client.buffers()) == 4


def test_a_quota_with_room_for_the_gradients_alone(start_daemon, tmp_path, device, monkeypatch):
    monkeypatch.setattr(_buckets, "_BUCKET_BYTES", 1 << 20)
    monkeypatch.setattr(_download, "_PIECE_BYTES", 1 << 20)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"clients": {"small": {"memory": "2500KiB"}}}))
    client = start_daemon("--config", config).client("small")
    param = torch.ones(1 << 18, device=device)
    optimizer = numd.torch.SGD([param], lr=1.0, client=client, transport="send")
    param.grad = torch.full_like(param, 3)
    optimizer.step()
    assert param.unique().tolist() == [-2]


def test_a_weight_that_is_replaced_during_its_download_comes_whole(relayed, client, relay):
    def replace(head):
        if f"bytes={BUCKET_BYTES}-" in head and not replaced:
            replaced.append(client.put("w", torch.full([2000], 7.0)))

    client.put("w", torch.zeros(2000))
    client.put("b", torch.zeros(1))
    optimizer, replaced = relayed.define_optimizer("run", "sgd", ["w", "b"]), []
    relayed._transport.connections, relay.before_request = 1, replace
    optimizer.step({"b": [1]}, into={"w": (weights := torch.empty(2000))})
    assert weights.unique().tolist() == [7]


def test_an_optimizer_that_was_made_in_inference_mode(options, device):
    model = wide_model(device)
    with torch.inference_mode():
        trainer = adamw(model, options)
    model[0].bias.data.zero_()
    assert trainer.train([0]).optimizer.steps == 1


def test_it_follows_the_callers_stream(options, device):
    if device != "cuda":
        pytest.skip("needs NUMD_TEST_BACKEND=cuda")
    param = torch.zeros(5000, device="cuda")
    optimizer = numd.torch.SGD([param], lr=1.0, **options)
    param.grad = torch.zeros_like(param)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        param.grad.fill_(2)
        param[-1:].fill_(9)
        optimizer.step()
    assert param.tolist() == [-2] * 4999 + [7]
