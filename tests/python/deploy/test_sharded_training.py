"""The torch.distributed example: two gloo ranks, killed between their steps and run again."""

import multiprocessing
import os
import runpy
import shlex
import subprocess
import sys

import pytest
from daemons import PATIENCE_SECONDS, ROOT, numd
from programs import free_port
from scaling_page import example
from tenants import eventually

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.large

SCRIPT = str(ROOT / "clients/python/examples/train_sharded.py")
KILLED = 9

# Importing torch is most of what a rank costs, so ranks are forked from a process that has it.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["torch._dynamo", "pytest"])


@pytest.fixture
def clients(start_daemon, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # its threads would spin against the daemons'
    with start_daemon().client("default") as first, start_daemon().client("default") as second:
        yield first, second


def rank_main(rank, urls, flags, port, steps, victim, transport):
    """A rank as torchrun starts it. The victim dies just when only the other has taken `steps`."""
    import numd.torch

    class Doomed(numd.torch.AdamW):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords, transport=transport)

        def step(self):
            if rank == victim and self.steps + 1 == steps:
                other = numd.Client(urls[1 - rank])
                eventually(lambda: other.optimizers()[0].steps == steps)
                os._exit(KILLED)
            super().step()

    numd.torch.AdamW = Doomed
    os.environ.update(
        RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    runpy.run_path(SCRIPT)["main"]([*urls, *flags, "--steps", str(steps), "--device", "cpu"])


def run_job(clients, steps, *flags, victim=None, transport="auto"):
    """Gives the ranks' exit statuses."""
    arguments = ([client.url for client in clients], flags, free_port(), steps, victim, transport)
    ranks = [processes.Process(target=rank_main, args=(rank, *arguments)) for rank in (0, 1)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(PATIENCE_SECONDS)
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def steps_of(clients):
    return [client.optimizers()[0].steps for client in clients]


def assert_matches_one_process(clients, steps):
    script = runpy.run_path(SCRIPT)
    model = script["make_model"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=script["LR"])
    for step in range(steps):
        script["loss_of"](model, step).backward()
        optimizer.step()
        optimizer.zero_grad()

    expected = model.state_dict()
    held = [client.get_many(f"torch/sharded-{rank}/") for rank, client in enumerate(clients)]
    first, second = ({k: torch.tensor(v) for k, v in h.items() if k in expected} for h in held)
    assert first and second and not first.keys() & second.keys()
    assert steps_of(clients) == [steps, steps]
    torch.testing.assert_close(first | second, dict(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("transport", ["auto", "send"])
def test_reruns_finish_the_step_that_a_kill_cut_in_two(clients, transport):
    assert run_job(clients, 1, victim=1, transport=transport)[1] == KILLED
    assert steps_of(clients) == [1, 0]
    assert run_job(clients, 5, victim=0, transport=transport)[0] == KILLED
    assert steps_of(clients) == [4, 5]
    assert run_job(clients, 8, transport=transport) == [0, 0]
    assert_matches_one_process(clients, 8)


def test_a_shard_that_was_lost_stops_the_job(clients):
    assert run_job(clients, 3) == [0, 0]
    clients[1].optimizers()[0].delete()
    assert run_job(clients, 6) == [1, 1]
    assert steps_of(clients[:1]) == [3]
    with pytest.raises(numd.NotFound):
        clients[1].optimizer("sharded-1")


@pytest.mark.parametrize("transport", ["auto", "send"])
def test_checkpoints_outlast_the_loss_of_shards(clients, tmp_path, transport):
    flags = ("--checkpoints", str(tmp_path), "--every", "3")
    assert run_job(clients, 8, *flags, transport=transport) == [0, 0]
    assert sorted(os.listdir(tmp_path)) == ["sharded-0.6.pt", "sharded-1.6.pt"]
    (tmp_path / "sharded-0.9.pt").touch()  # as if only one rank had got that far

    for lost in (clients[1:], clients):
        for client in lost:
            client.optimizers()[0].delete()
        assert run_job(clients, 0, *flags, transport=transport) == [0, 0]
        assert_matches_one_process(clients, 6)
    assert run_job(clients, 10, *flags, transport=transport) == [0, 0]
    assert_matches_one_process(clients, 10)
    assert sorted(os.listdir(tmp_path)) == ["sharded-0.9.pt", "sharded-1.9.pt"]


def test_a_daemon_that_comes_back_from_an_older_snapshot(clients, keeping, tmp_path):
    flags = ("--checkpoints", str(tmp_path / "checkpoints"), "--every", "3")
    crashing = keeping()
    with crashing.client("default") as second:
        pair = (clients[0], second)
        assert run_job(pair, 2, *flags) == [0, 0]
        second.snapshot()
        assert run_job(pair, 5, *flags) == [0, 0]
        crashing.kill()
        crashing.start()
        second.accept_restart()
        assert steps_of(pair) == [5, 2]
        assert run_job(pair, 7, *flags) == [0, 0]
        assert_matches_one_process(pair, 7)


def test_swapped_daemons_stop_the_job(clients):
    assert run_job(clients, 3) == [0, 0]
    assert run_job(clients[::-1], 6) == [1, 1]
    assert [len(client.optimizers()) for client in clients] == [1, 1]


def test_torchrun_carries_on_as_the_manual_says(clients):
    assert run_job(clients, 3) == [0, 0]
    text = example("torchrun", *(client.url for client in clients))
    _, *words = shlex.split(text.replace("\\\n", ""))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-port", str(free_port())]
    output = subprocess.check_output(
        [*torchrun, *words, "--device", "cpu"], cwd=ROOT, text=True, timeout=PATIENCE_SECONDS
    )
    assert "rank 0 from step 3;" in output and "rank 1 from step 3;" in output
    assert_matches_one_process(clients, 20)
