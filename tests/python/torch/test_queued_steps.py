"""Steps that the host does not wait for. Without a GPU, the host plays the stream's part."""

import ctypes
import gc
import math
import os
import signal
import subprocess
import sys
import time

import numd.torch
import pytest
import torch
from daemons import BACKEND, PATIENCE_SECONDS
from numd.torch import _gate
from snapshot_files import wait_until
from twins import Trainer, assert_same, make_model, step_by

on_a_gpu = pytest.mark.skipif(BACKEND != "cuda", reason="needs the CUDA back end")
SECOND_OF_CYCLES = 2 * 10**9


class HostWords:
    def __init__(self, address, device, undo):
        self.address = address

    def write(self, offset, value):
        ctypes.c_uint64.from_address(self.address + offset).value = value

    def await_at_least(self, offset, value):
        while ctypes.c_uint64.from_address(self.address + offset).value < value:
            time.sleep(1e-4)

    def finish_writes(self):
        pass


@pytest.fixture(autouse=True)
def host_as_stream(monkeypatch):
    monkeypatch.setitem(_gate.STREAM_WORDS, "cpu", HostWords)


def descent(client, device=BACKEND, **more):
    """Each step takes the gradient from the weights."""
    param = torch.nn.Parameter(torch.zeros(4, device=device))
    return param, numd.torch.SGD([param], lr=1.0, client=client, transport="map", **more)


@pytest.mark.parametrize("kind", ["AdamW", "LAMB", "MicroAdam"])
def test_queued_steps_have_the_bits_of_those_that_wait(client, device, kind):
    def train(wait):
        model, keywords = make_model(device), {"client": client, "clip_norm": 0.1, "wait": wait}
        trainer = Trainer(model, getattr(numd.torch, kind)(model.parameters(), 0.01, **keywords))
        trainer.train(range(5))
        trainer.model[0].bias.grad = None
        trainer.optimizer.step()
        return trainer.weights, trainer.optimizer.grad_norm, trainer.optimizer.steps

    assert_same(train(False), train(True))


def test_the_next_step_applies_and_raises_the_error_of_the_last(client):
    param, optimizer = descent(client, name="run")
    step_by(optimizer, 1, math.nan)
    with pytest.raises(numd.NonFiniteGradient, match=r"step 2 of 'run'.*torch/run/0") as raised:
        step_by(optimizer, 2)
    assert raised.value.details["step"] == 2
    optimizer.step()  # A repeat with the same gradients is not applied again.
    assert (optimizer.steps, param.tolist()) == (2, [-3] * 4)


@pytest.mark.parametrize("read", ["steps", "grad_norm", "state", "state_dict", "step"])
def test_a_late_error_is_raised_once(client, read):
    param, optimizer = descent(client)

    def look():
        found = getattr(optimizer, read)
        return found() if callable(found) else found

    step_by(optimizer, 1, math.inf)
    with pytest.raises(numd.NonFiniteGradient):
        look()
    look()
    assert (optimizer.steps, optimizer.grad_norm, param.tolist()) == (1, 2, [-1] * 4)


def test_each_of_several_bad_steps_is_reported(client):
    param, optimizer = descent(client)
    errors = 0
    for gradient in [math.nan, math.nan, 1, math.nan, 1, 1]:
        try:
            step_by(optimizer, gradient)
        except numd.NonFiniteGradient:
            errors += 1
    assert (errors, optimizer.steps, param.tolist()) == (3, 3, [-3] * 4)


def test_other_errors_come_at_once(client):
    param, optimizer = descent(client)
    step_by(optimizer, 1)
    optimizer.param_groups[0]["lr"] = -1
    with pytest.raises(numd.BadArgument, match="lr"):
        step_by(optimizer, 1)
    optimizer.param_groups[0]["lr"] = 2
    optimizer.step()
    assert (optimizer.steps, param.tolist()) == (2, [-3] * 4)


def test_an_interrupt_before_the_gradients_are_ready_takes_the_step_back(client, monkeypatch):
    def interrupt(*_):
        time.sleep(0.05)  # in which the daemon accepts the step
        raise KeyboardInterrupt

    param, optimizer = descent(client)
    step_by(optimizer, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "_foreach_copy_", interrupt)
        step_by(optimizer, 2)
    assert (optimizer.steps, param.tolist()) == (1, [-1] * 4)
    optimizer.step()
    assert (optimizer.steps, param.tolist()) == (2, [-3] * 4)


def test_a_step_that_waits_raises_its_own_error(client):
    _, optimizer = descent(client)
    step_by(optimizer, 1)
    optimizer.wait = True
    with pytest.raises(numd.NonFiniteGradient):
        step_by(optimizer, math.nan)
    assert optimizer.steps == 1


def test_a_checkpoint_has_the_last_step_and_keeps_its_error(client, caplog):
    param, optimizer = descent(client)
    model = torch.nn.ParameterList([param])
    run = numd.torch.Run("queued", {"model": model, "optimizer": optimizer}, every=1)
    for step in run.steps(2):
        step_by(optimizer, [1, math.nan][step])
    assert "NonFiniteGradient: step 2" in caplog.text
    with pytest.raises(numd.NonFiniteGradient):
        optimizer.state_dict()
    run.discard()


def test_an_error_is_logged_when_its_optimizer_is_collected(client, caplog):
    _, optimizer = descent(client)
    step_by(optimizer, math.nan)
    del optimizer
    gc.collect()
    assert "NonFiniteGradient: step 1" in caplog.text


LAST_STEPS = """
import sys, numd.torch, torch
param = torch.nn.Parameter(torch.zeros(4, device="cuda"))
client = numd.Client(sys.argv[1], client=sys.argv[2])
good, bad = (numd.torch.SGD([p], lr=1, client=client, name=name) for p, name in
             [(param, "good"), (torch.nn.Parameter(param.detach().clone()), "bad")])
for optimizer, gradient in [(good, 1.0), (bad, 1.0), (good, 1.0), (bad, torch.nan)]:
    optimizer.param_groups[0]["params"][0].grad = torch.full_like(param, gradient)
    torch.cuda._sleep(10**8)
    optimizer.step()
"""


@on_a_gpu
def test_an_exit_takes_the_last_step_and_tells_its_error(client):
    command = [sys.executable, "-c", LAST_STEPS, client.url, client.name]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert "NonFiniteGradient: step 2 of 'bad'" in ended.stderr
    assert client.get("torch/good/0").tolist() == [-2] * 4


def step_behind_long_work(optimizer):
    """Gives an event that follows the step, once it is sure that the step is still to come."""
    step_by(optimizer, 1)
    assert optimizer.steps == 1
    torch.cuda._sleep(SECOND_OF_CYCLES)
    before = torch.cuda.current_stream().record_event()
    step_by(optimizer, 1)
    assert not before.query()
    return torch.cuda.current_stream().record_event()


@on_a_gpu
def test_a_step_is_ordered_on_the_current_stream(client):
    param, optimizer = descent(client)
    with torch.cuda.stream(torch.cuda.Stream()):
        step_behind_long_work(optimizer)
        after = param.detach().clone()
        assert client.get(f"torch/{optimizer.name}/0").tolist() == after.tolist() == [-2] * 4


@on_a_gpu
def test_the_allocator_can_wait_behind_a_step(client):
    param, optimizer = descent(client)
    step_behind_long_work(optimizer)
    torch.empty(1 << 28, device="cuda")
    torch.cuda.empty_cache()
    assert param.erfinv().isnan().all()  # which also loads a kernel


@on_a_gpu
def test_a_killed_daemon_frees_the_stream_without_the_gil(start_daemon):
    daemon = start_daemon()
    with daemon.client() as client:
        param, optimizer = descent(client)
        step_behind_long_work(optimizer)
        os.kill(daemon.pid, signal.SIGKILL)
        assert ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize() == 0  # PyDLL keeps the GIL.
        with pytest.raises(numd.Restarted, match=r"step 2.*mid-step"):
            step_by(optimizer, 1)
        assert param.tolist() == [-1] * 4
        daemon.kill()


@on_a_gpu
def test_a_clean_restart_loses_no_step(keeping):
    daemon = keeping()
    with daemon.client() as client:
        param, optimizer = descent(client)
        step_behind_long_work(optimizer)
        daemon.stop()
        daemon.start()
        step_by(optimizer, 1, 1)
        assert (optimizer.steps, param.tolist()) == (4, [-4] * 4)


@on_a_gpu
def test_a_frozen_daemon_times_out_and_loses_nothing(start_daemon):
    daemon = start_daemon()
    with numd.Client(daemon.url, timeout=2) as client:
        param, optimizer = descent(client)
        after = step_behind_long_work(optimizer)
        os.kill(daemon.pid, signal.SIGSTOP)
        try:
            with pytest.raises(numd.ConnectionFailed, match="timeout"):
                optimizer.state_dict()
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
        wait_until(after.query)
        assert (optimizer.steps, param.tolist()) == (2, [-2] * 4)


@on_a_gpu
def test_a_step_cannot_be_captured(client):
    param, optimizer = descent(client)
    param.grad = torch.ones_like(param)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        param.grad.mul_(2)
        with pytest.raises(RuntimeError, match="cannot capture"):
            optimizer.step()
    gc.collect()
    assert optimizer.steps == 0


def test_optimizers_beyond_the_last_gate_wait_and_are_freed(client, caplog):
    params, optimizers = zip(*(descent(client) for _ in range(66)), strict=True)
    for index in range(66):
        step_by(optimizers[index], 1)
    assert caplog.text.count("will wait for the GPU") == 2
    assert all(param.tolist() == [-1] * 4 for param in params)
    del optimizers
    assert client.info()["memory_used"] == 0
