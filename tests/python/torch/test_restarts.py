"""A live trainer loses nothing when the daemon stops and starts cleanly."""

import gc
import logging
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numd.torch
import pytest
import torch
from daemons import PATIENCE_SECONDS
from numd._connections import Pool
from numd._http import Transport
from twins import (
    Trainer,
    Twins,
    adamw,
    assert_same,
    checkpoint,
    fail_once,
    load,
    make_model,
    step_with_mean,
)

UNAVAILABLE = b'{"error": {"code": "unavailable", "message": "no daemon is up"}}'


@pytest.fixture
def restarting(keeping):
    return keeping()


@pytest.fixture(params=["map", "send"])
def options(request, restarting):
    return {"client": restarting.client(), "transport": request.param}


@contextmanager
def stopped(daemon):
    """The daemon stays away until the block has begun to wait for it."""
    waiting = threading.Event()
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: "waiting" in record.getMessage() and waiting.set()
    daemon.stop()
    logging.getLogger("numd").addHandler(handler)
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(lambda: waiting.wait(PATIENCE_SECONDS) and daemon.start())
        try:
            yield
            assert waiting.is_set()
        finally:
            waiting.set()
            logging.getLogger("numd").removeHandler(handler)
    started.result()


@pytest.mark.parametrize("name", [None, "run"])
def test_a_step_waits_and_keeps_gradients_and_writes(restarting, options, device, name, caplog):
    pair = Twins(device, options | {"name": name}).train(range(2))
    for trainer in pair:
        trainer.optimizer.zero_grad(set_to_none=False)
        trainer.backward(2)
    with stopped(restarting):
        for trainer in pair:
            trainer.backward(3)
            trainer.model[0].bias.data.fill_(0.5)
            trainer.model[2].bias.data = trainer.model[2].bias.data * 2
            trainer.optimizer.step()
    assert caplog.text.count("waiting") == 1
    pair.check()
    ours = pair.train([4]).ours
    assert ours.optimizer.transport == options["transport"]
    if options["transport"] == "map":
        options["client"].put(f"torch/{ours.optimizer.name}/1", torch.full([16], 7.0))
        assert ours.model[0].bias.tolist() == [7] * 16


def test_every_use_waits(restarting, options, device):
    pair = Twins(device, options, params=lambda model: model[0].parameters()).train(range(2))
    with stopped(restarting):
        saved = [checkpoint(trainer) for trainer in pair]
    pair.train([2])
    with stopped(restarting):
        for trainer, each in zip(pair, saved, strict=True):
            load(trainer, each)
    with stopped(restarting):
        for trainer in pair:
            trainer.optimizer.state[trainer.model[0].bias]["exp_avg"].zero_()
    with stopped(restarting):
        for trainer in pair:
            trainer.optimizer.add_param_group({"params": trainer.model[2].parameters()})
    assert pair.train([3, 4]).ours.optimizer.steps == 4
    with stopped(restarting):
        pair.ours.optimizer.discard()
    assert options["client"].info()["memory_used"] == 0


def test_discarding_is_finished_after_a_restart(restarting, options, device, monkeypatch):
    def cut_off():
        restarting.restart()
        raise numd.ConnectionFailed("no reply")

    trainer = adamw(make_model(device), options, name="run").train([0])
    fail_once(monkeypatch, numd.Optimizer, "delete", after=True, then=cut_off)
    trainer.optimizer.discard()
    assert options["client"].info()["memory_used"] == 0


def test_several_optimizers_sleep_through_two_restarts(restarting, options, device):
    pairs = [Twins(device, options | {"name": name}).train([0]) for name in (None, None, "run")]
    restarting.restart()
    pairs[0].train([1])
    restarting.restart()
    for pair in pairs:
        pair.train([2, 3])


@pytest.mark.parametrize("applied", [False, True])
def test_a_step_in_doubt_is_taken_once(restarting, options, device, monkeypatch, applied):
    def cut_off():
        restarting.restart()
        raise numd.ConnectionFailed("no reply")

    pair = Twins(device, options).train([0])
    copied = pair.ours.model[0].weight
    copied.data = copied.data.t().contiguous().t()
    fail_once(monkeypatch, numd.Optimizer, "step", after=applied, then=cut_off)
    assert pair.train([1]).ours.optimizer.steps == 2
    pair.train([2])


@pytest.mark.parametrize("seed", range(2))
def test_restarts_at_random_requests(restarting, options, device, monkeypatch, seed):
    def script():
        model = make_model(device)
        trainer = adamw(model[0], options)
        trainer.model = model
        yield
        saved = checkpoint(trainer.train(range(2)))
        load(trainer.train([2]), saved)
        trainer.optimizer.add_param_group({"params": model[2].parameters()})
        model.zero_grad()
        trainer.optimizer.state[model[0].bias]["exp_avg"].mul_(3)
        yield trainer.train(range(3, 5)).weights, trainer.optimizer.state_dict()["state"]

    def restarting_now_and_then(transport, request):
        if threading.current_thread() is threading.main_thread():
            seen.append(request.target)
            if len(seen) in chosen:
                if rng.random() < 0.5:
                    with deliver(transport, request) as reply:
                        reply.read()
                restarting.restart()
                raise numd.ConnectionFailed("no reply")
        return deliver(transport, request)

    def outcome():
        running = script()
        next(running)
        with monkeypatch.context() as patch:
            patch.setattr(Transport, "_deliver", restarting_now_and_then)
            return next(running)

    rng, deliver = random.Random(seed), Transport._deliver
    seen, chosen = [], ()
    expected = outcome()
    seen, chosen = [], rng.sample(range(1, len(seen)), 3)
    assert_same(outcome(), expected)


def test_what_holds_a_parameters_address_goes_on_seeing_it(restarting, options, device):
    pair = Twins(device, options).train([0])
    row, data = pair.ours.model[0].weight.detach()[1], pair.ours.model[2].bias.data
    restarting.restart()
    pair.train([1])
    data.zero_()
    pair.theirs.model[2].bias.data.zero_()
    pair.train([2])
    assert_same([row, data], [pair.ours.model[0].weight.data[1], pair.ours.model[2].bias.data])
    del data
    ours = pair.train([3, 4]).ours
    if options["transport"] == "map":
        options["client"].put(f"torch/{ours.optimizer.name}/3", torch.full([8], 7.0))
        assert ours.model[2].bias.tolist() == [7] * 8


def test_a_cuda_graph_goes_on_seeing_the_weights(restarting, options, device):
    if device != "cuda":
        pytest.skip("needs NUMD_TEST_BACKEND=cuda")
    trainer = adamw(make_model(device), options).train([0])
    gc.collect()  # Unmapping another test's memory would end the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        doubled = trainer.model[0].bias * 2
    restarting.restart()
    trainer.train([1, 2])
    graph.replay()
    assert_same(doubled, trainer.model[0].bias.detach() * 2)


def test_workers_wait_together(restarting, device):
    client = restarting.client()

    def join(worker, transport):
        team = {"client": client, "name": "run", "workers": 3, "timeout": PATIENCE_SECONDS}
        return adamw(make_model(device), team, worker=worker, transport=transport)

    team = [join(*each) for each in enumerate(["map", "send", "map"])]
    alone = adamw(make_model(device), {"client": client})
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(Trainer.train, team, [[0], [1], [2]]))
        early = [pool.submit(team[worker].train, [3 + worker]) for worker in (0, 1)]
        while client.optimizer("run").describe()["waiting"] != [0, 1]:
            assert not any(future.done() for future in early)
        restarting.restart()
        team[2].train([5])
    for step in range(2):
        step_with_mean(alone, range(3 * step, 3 * step + 3))
    for trainer in [*(future.result() for future in early), team[2]]:
        assert_same(trainer.weights, alone.weights)


@pytest.mark.parametrize("body", [b"<html>Bad Gateway</html>", UNAVAILABLE])
def test_a_proxy_may_answer_for_the_absent_daemon(restarting, device, monkeypatch, body):
    def connect_as_through_a_proxy(pool):
        try:
            return connect(pool)
        except ConnectionError:
            near, far = socket.socketpair()
            ends.enter_context(far).sendall(head + body)
            return near

    head = b"HTTP/1.1 503 x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
    connect = Pool.connect
    pair = Twins(device, {"client": restarting.client()}).train([0])
    with ExitStack() as ends, monkeypatch.context() as patch:
        patch.setattr(Pool, "connect", connect_as_through_a_proxy)
        with stopped(restarting):
            pair.train([1])
        restarting.kill()
        with pytest.raises(numd.Restarted):
            pair.ours.train([2])


def test_a_snapshot_that_cannot_be_restored_is_not_waited_for(restarting, device, tmp_path):
    trainer = adamw(make_model(device), {"client": restarting.client("a")}).train([0])
    restarting.stop()
    (tmp_path / "a.snapshot.safetensors").write_bytes(b"damaged")
    restarting.start()
    with pytest.raises(numd.Unavailable, match="cannot be restored"):
        trainer.train([1])


def test_the_wait_ends_at_the_clients_timeout(restarting, device):
    pair = Twins(device, {"client": restarting.client(timeout=2)}).train([0])
    restarting.stop()
    with pytest.raises(numd.ConnectionFailed, match="timeout of 2 s"):
        pair.ours.train([1])
    restarting.start()
    pair.train([1])


def test_a_killed_daemon_is_not_waited_for(restarting, options, device):
    trainer = adamw(make_model(device), options, name="run").train([0])
    restarting.restart()
    options["client"].accept_restart()
    before = trainer.train([1]).weights
    options["client"].snapshot()
    restarting.kill()
    with pytest.raises(numd.Restarted, match="without stopping cleanly") as raised:
        trainer.train([2])
    assert isinstance(raised.value, numd.ConnectionFailed)
    restarting.start()
    with pytest.raises(numd.Restarted):
        trainer.train([2])
    assert_same(trainer.weights, before)


def test_a_daemon_without_a_state_folder_has_lost_the_optimizer(start_daemon, device):
    daemon = start_daemon()
    trainer = adamw(make_model(device), {"client": daemon.client()}).train([0])
    before = trainer.weights
    daemon.restart()
    with pytest.raises(numd.Restarted):
        trainer.train([1])
    assert_same(trainer.weights, before)


def test_a_stop_just_after_a_slow_start_loses_nothing(restarting, options, device):
    """A daemon that has to open a GPU lets connections wait, and then answers them all at once."""
    pair = Twins(device, options).train([0])
    for step in range(1, 7):
        with ThreadPoolExecutor(1) as pool:
            restarting.restart()
            os.kill(restarting.pid, signal.SIGSTOP)
            pool.submit(lambda: time.sleep(0.1) or os.kill(restarting.pid, signal.SIGCONT))
            pair.train([step])
    pair.check()
