"""When memory is mapped, what that costs and holds, and what happens when it cannot be."""

import gc
import logging
import os
import weakref

import numd.torch
import pytest
import torch
from numd.torch import _mapper
from twins import Twins, adamw, assert_same, make_model


@pytest.fixture
def auto(client):
    return {"client": client, "name": "run"}


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("needs NUMD_TEST_BACKEND=cuda")


def test_maps_and_says_so(auto, device, client, caplog):
    with caplog.at_level(logging.INFO, "numd"):
        trainer = adamw(make_model(device), auto).train([0])
    assert trainer.optimizer.transport == "map"
    assert trainer.optimizer.transport_reason in repr(trainer.optimizer)
    assert [record.levelname for record in caplog.records] == ["INFO", "INFO"]

    client.put("torch/run/1", torch.full([16], 7.0))
    assert trainer.model[0].bias.tolist() == [7] * 16
    trainer.optimizer.zero_grad(set_to_none=False)
    trainer.backward(1)
    gradient = trainer.model[0].bias.grad.tolist()  # This waits for the backward pass.
    assert client.get("torch/run/1.grad").tolist() == gradient


def test_step_is_one_small_request(auto, device, client, monkeypatch):
    params = [torch.ones(100, device=device) for _ in range(300)]
    other = adamw(make_model(device), auto, name="other")  # Its heartbeat serves both.
    descriptors = len(os.listdir("/proc/self/fd"))
    optimizer = numd.torch.AdamW(params, **auto)
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2  # the connection, at both its ends
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()  # The first also opens a gate.
    requests, real = [], client._transport.open
    monkeypatch.setattr(client._transport, "open", lambda r: requests.append(r) or real(r))
    optimizer.step()
    assert other.optimizer.steps == 0
    assert [sum(map(len, request.body)) < 400 for request in requests] == [True]


def test_slab_is_mapped_once_and_lasts_as_long_as_its_tensors(auto, device, monkeypatch):
    slabs = []

    class Watched(_mapper.Slab):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            slabs.append(weakref.ref(self))

    monkeypatch.setattr(_mapper, "Slab", Watched)
    trainer = adamw(make_model(device), auto).train([0])
    assert len(slabs) == 2  # the probe's, and the model's
    storages = {param.untyped_storage().data_ptr() for param in trainer.model.parameters()}
    assert len(storages) == 4
    kept, expected = trainer.model[0].bias.detach()[2:], trainer.weights[1][2:]
    del trainer
    gc.collect()
    assert_same(kept.cpu(), expected)
    del kept
    assert [slab() for slab in slabs] == [None, None]


def test_unreachable_socket(start_daemon, tmp_path, device, caplog):
    client = start_daemon("--map-socket", tmp_path / "map").client()
    (tmp_path / "map").unlink()
    with pytest.raises(RuntimeError, match=r"transport='map' is not possible.*out of reach"):
        adamw(make_model(device), {"client": client, "name": "run", "transport": "map"})
    optimizer = Twins(device, {"client": client, "name": "run"}).train(range(2)).ours.optimizer
    assert optimizer.transport == "send"
    assert "out of reach" in optimizer.transport_reason
    assert [optimizer.transport_reason in message for message in caplog.messages] == [True]


def test_follows_the_model_onto_the_gpu_and_off_it(gpu, auto):
    pair = Twins("cpu", auto, "SGD").train([0])
    assert "on the CPU" in pair.ours.optimizer.transport_reason
    for device, transport in [("cuda", "map"), ("cpu", "send"), ("cuda", "map")]:
        for trainer in pair:
            trainer.model.to(device)
        assert pair.train([1, 2]).ours.optimizer.transport == transport


def test_a_step_that_waits_does_so_for_every_stream(gpu, auto):
    param = torch.zeros(4, device="cuda")
    optimizer = numd.torch.SGD([param], lr=1.0, wait=True, **auto)
    with torch.cuda.stream(torch.cuda.Stream()):
        param.grad = torch.zeros_like(param)
        optimizer.zero_grad(set_to_none=False)
        torch.cuda._sleep(100_000_000)
        param.grad.fill_(2)
    optimizer.step()
    assert param.tolist() == [-2] * 4


@pytest.mark.large
def test_parameter_with_more_than_2_to_the_31_elements(gpu, auto):
    if torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs 48 GiB of free GPU memory")
    param = torch.ones(2**31 + 65, dtype=torch.bfloat16, device="cuda")
    optimizer = numd.torch.AdamW([param], lr=0.25, weight_decay=0, **auto)
    param.grad = torch.ones_like(param)
    param.grad[-1] = -1
    optimizer.step()
    assert param[-1].item() == 1.25
    assert [extreme.item() for extreme in param[:-1].aminmax()] == [0.75, 0.75]
    assert optimizer.grad_norm == pytest.approx(param.numel() ** 0.5, rel=1e-5)
    del param, optimizer
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("moved", ["weights", "gradients", "both"])
def test_training_goes_on_after_torch_moves_a_storage(auto, device, client, moved):
    pair = Twins(device, auto).train([0])
    for batch in range(1, 4):
        for trainer in pair:
            trainer.optimizer.zero_grad(set_to_none=False)
            for param in trainer.model.parameters():
                if moved != "gradients":
                    param.detach().share_memory_()
                if moved != "weights":
                    param.grad.share_memory_()
            trainer.backward(batch)
            trainer.optimizer.step()
        pair.check()
    assert client.get("torch/run/0").tolist() == pair.ours.model[0].weight.tolist()
