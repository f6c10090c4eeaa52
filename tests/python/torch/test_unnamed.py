"""Without a name, an optimizer is a stand-in for torch's."""

import gc

import numd.torch
import pytest
import torch
from numd.torch import _addresses
from snapshot_files import crash
from twins import Trainer, Twins, adamw, assert_same, make_model, step_by


@pytest.fixture
def options(options):
    return {key: value for key, value in options.items() if key != "name"}


def test_needs_no_keyword_and_outlasts_a_killed_daemon(start_daemon, device, monkeypatch):
    daemon = start_daemon()
    monkeypatch.setenv("NUMD_URL", daemon.url)
    first, second = (Twins(device, {}).train(range(2)).ours for _ in range(2))
    assert first.optimizer.client is second.optimizer.client
    assert len(daemon.client("default").optimizers()) == 2

    crash(daemon)
    Twins(device, {}).train(range(2))
    with pytest.raises(numd.Restarted):
        first.train([2])
    monkeypatch.setenv("NUMD_CLIENT", "other")
    assert adamw(make_model(device), {}).optimizer.client.name == "other"


def test_is_freed_when_it_is_collected(twins, options, client, device):
    pair = twins().train(range(2))
    pair.ours.optimizer = None
    assert (client.optimizers(), client.info()["memory_used"]) == ([], 0)
    adamw(make_model(device, seed=1), options).train([0])
    pair.check()


def test_has_nothing_to_resume(options, device):
    with pytest.raises(ValueError, match="needs the name"):
        adamw(make_model(device), options, resume=True)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_two_over_the_same_parameters_take_turns(twins, options, set_to_none):
    pair = twins().train([0])
    seconds = [
        torch.optim.SGD(pair.theirs.model.parameters(), lr=0.1, momentum=0.5),
        numd.torch.SGD(pair.ours.model.parameters(), lr=0.1, momentum=0.5, **options),
    ]
    for batch in range(1, 5):
        for trainer, second in zip(pair, seconds, strict=True):
            both = [trainer.optimizer, second][:: (-1) ** batch]
            both[0].zero_grad(set_to_none)
            trainer.backward(batch)
            for optimizer in both:
                optimizer.step()
        pair.check()
    pair.theirs.optimizer, pair.ours.optimizer = seconds
    pair.train([5, 6])


def test_hundreds_in_one_process(client, device):
    params = [torch.zeros(3, device=device) for _ in range(300)]
    optimizers = [numd.torch.SGD([param], lr=1, client=client) for param in params]
    for grad, optimizer in enumerate(optimizers):
        step_by(optimizer, grad)
    assert [param[0].item() for param in params] == [-grad for grad in range(300)]
    del optimizers, optimizer
    assert client.info()["memory_used"] == 0


def test_garbage_is_collected_to_make_room(start_daemon, device):
    client = start_daemon("--memory", "40MiB").client()
    gc.disable()
    try:
        for _ in range(3):
            param = torch.zeros(2 << 20, device=device)
            optimizer = numd.torch.AdamW([param], client=client)
            assert optimizer.transport == "map"
            optimizer.cycle = optimizer
            del optimizer
    finally:
        gc.enable()


def test_a_refusal_for_lack_of_room_names_the_idle_optimizers(start_daemon, device):
    client = start_daemon("--memory", "40MiB").client()
    live = numd.torch.AdamW([torch.zeros(3, device=device)], client=client, name="live")
    numd.torch.AdamW([torch.zeros(2 << 20, device=device)], client=client, name="old")
    with pytest.raises(numd.QuotaExceeded, match=r"numctl run rm.* old \(\d+ MiB\)$"):
        numd.torch.AdamW([torch.zeros(2 << 20, device=device)], client=client)
    assert live.steps == 0


def test_a_failed_constructor_leaves_nothing(options, client, device):
    with pytest.raises(ValueError, match="lr"):
        adamw(make_model(device), options, lr=-1)
    assert (client.optimizers(), client.buffers()) == ([], [])


def test_aliases_from_before_the_optimizer_follow_the_weights(options, device):
    model = make_model(device)
    kept = model.state_dict()
    Trainer(model, numd.torch.SGD(model.parameters(), lr=1, **options)).train(range(2))
    assert_same(kept, model.state_dict())
    assert not torch.equal(kept["0.bias"], make_model(device)[0].bias)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch has no CUDA graphs")
def test_a_live_cuda_graph_is_found():
    gc.collect()
    if _addresses.has_cuda_graph():
        pytest.skip("another test has left a graph alive")
    graph = torch.cuda.CUDAGraph.__new__(torch.cuda.CUDAGraph)
    assert _addresses.has_cuda_graph()
    del graph
    assert not _addresses.has_cuda_graph()
