"""The FSDP2 example: two gloo ranks on two daemons, with a rank or a daemon killed."""

import multiprocessing
import os
import runpy
import shlex
import signal
import subprocess
import sys

import pytest
from daemons import PATIENCE_SECONDS, ROOT, numd
from programs import free_port
from scaling_page import example

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.large

SCRIPT = str(ROOT / "clients/python/examples/train_sharded.py")
STEPS = 12

# Importing torch is most of what a rank costs, so ranks are forked from a process that has it.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest"])


@pytest.fixture
def daemons(start_daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # its threads would spin against the daemons'
    return [start_daemon("--state-dir", tmp_path / f"state{rank}") for rank in (0, 1)]


def rank_main(rank, words, port, folder, fate):
    """A rank as torchrun starts it. `fate` is a rank, a step, and whom to kill (0: that rank)."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    taken = []

    def after_step(optimizer, *_):
        taken.append(optimizer.steps)
        if fate and [rank, optimizer.steps] == fate[:2]:
            os.kill(fate[2] or os.getpid(), signal.SIGKILL)

    def train_and_save(*arguments):
        weights = {k: v.full_tensor() for k, v in train(*arguments).state_dict().items()}
        torch.save((weights, taken), folder / f"{rank}.pt")

    register_optimizer_step_post_hook(after_step)
    os.environ.update(
        RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    sys.argv = [SCRIPT, *words]
    main = runpy.run_path(SCRIPT)["main"]
    train, main.__globals__["train"] = main.__globals__["train"], train_and_save
    try:
        main()
    except numd.Conflict:
        (folder / f"{rank}.conflict").touch()
        raise


@pytest.fixture
def job(daemons, tmp_path):
    """job(name) gives the final weights and the steps that were taken, or None if it failed."""

    def run(name, fate=None):
        words = [*(daemon.url for daemon in daemons), "--name", name, "--steps", str(STEPS)]
        arguments = ([*words, "--every", "2", "--device", "cpu"], free_port(), tmp_path, fate)
        ranks = [processes.Process(target=rank_main, args=(rank, *arguments)) for rank in (0, 1)]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(PATIENCE_SECONDS)
            return torch.load(tmp_path / "0.pt") if all(r.exitcode == 0 for r in ranks) else None
        finally:
            for rank in ranks:
                rank.kill()

    return run


def weights_from_one_process():
    script = runpy.run_path(SCRIPT)
    model = script["make_model"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=script["LR"])
    for _ in range(STEPS):
        script["loss_of"](model, "cpu").backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), script["CLIP_NORM"])
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict())


def test_a_job_outlasts_the_kills_of_ranks_and_of_a_daemon(job, daemons):
    expected, _ = job("unbroken")
    torch.testing.assert_close(expected, weights_from_one_process(), rtol=0, atol=1e-5)

    assert job("killed", fate=[1, 4, 0]) is None
    assert job("killed", fate=[0, 7, 0]) is None
    for daemon in daemons:
        daemon.restart()  # Step 6 is now on both disks.
    assert job("killed", fate=[0, 9, daemons[1].pid]) is None
    daemons[1].wait(PATIENCE_SECONDS)
    daemons[1].start()
    weights, taken = job("killed")
    assert taken[0] in (7, 9)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_swapped_daemons_stop_the_job(job, daemons, tmp_path):
    assert job("swapped", fate=[0, 5, 0]) is None
    daemons.reverse()
    assert job("swapped") is None
    assert len(list(tmp_path.glob("*.conflict"))) == 2
    daemons.reverse()
    assert job("swapped")[1][0] == 5


def test_torchrun_trains_as_the_manual_says(daemons):
    text = example("torchrun", *(daemon.url for daemon in daemons))
    _, *words = shlex.split(text.replace("\\\n", ""))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-port", str(free_port())]
    output = subprocess.check_output(
        [*torchrun, *words, "--device", "cpu"], cwd=ROOT, text=True, timeout=PATIENCE_SECONDS
    )
    assert output.splitlines()[-1].startswith("step 20 loss ")
