"""What a trainer sees as the daemon stops, dies or runs short, and when it falls silent itself."""

import logging
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numd
import numd.torch
import pytest
import torch
from daemons import BUILD, PATIENCE_SECONDS
from numd._owner import Claim
from run_scripts import Holder, Script, bits, listed_runs, small_script, state_bits, stored
from snapshot_files import status_of
from torch import nn

FIXTURE = Path(__file__).parents[2] / "fixtures/format1/runs"


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def on_disk(client):
    runs = [run for run in listed_runs(client) if run["kind"] == "run"]
    return [each["step"] for run in runs for each in run["checkpoints"] if each["disk"]]


def test_a_dead_trainers_run_goes_to_the_disk_and_leaves_the_device(keeping, processes, device):
    daemon = keeping()
    client = daemon.client()
    place = {"url": daemon.url, "client": client.name, "device": device, "total": 9}
    assert processes.start(small_script, **place, die_at=5).finish()[0] == "died"
    eventually(lambda: 4 in on_disk(client) and not client.buffers() and not client.optimizers())
    daemon.kill()
    daemon.start()
    expected = Script(daemon.client(), device).train(9).bits
    assert processes.start(small_script, **place).result() == (4, expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"transport": "send"}, {"kind": torch.optim.AdamW}],
    ids=["map", "send", "torch"],
)
def test_a_live_trainer_waits_out_a_clean_restart(keeping, device, options):
    daemon = keeping()
    client = daemon.client()
    expected = Script(client, device, **options).train(9).bits
    each = Script(client, device, **options).open()
    for step in each.run.steps(9):
        each.iterate(step)
        if step == 3:  # The next request is a checkpoint's.
            daemon.stop()
            starter = threading.Timer(0.2, daemon.start)
            starter.start()
        if step == 6:
            starter.join()
            break
    assert Script(client, device, **options).open().train(9).bits == expected


@pytest.mark.parametrize("kind", [numd.torch.AdamW, torch.optim.AdamW])
def test_after_a_killed_daemon_a_rerun_resumes_from_the_disk(keeping, device, kind):
    daemon = keeping()
    client = daemon.client()
    each = Script(client, device, kind).open()
    with pytest.raises(numd.Restarted):
        for step in each.run.steps(9):
            if step == 2:
                client.snapshot()
            if step == 5:
                daemon.kill()
                daemon.start()
            each.iterate(step)
    again = daemon.client(client.name)
    resumed = Script(again, device, kind).open()
    assert resumed.run.step == 2
    assert resumed.train(9).bits == Script(again, device, kind).train(9).bits


@pytest.mark.skipif(not (BUILD / "tests/numd-faulty").exists(), reason="needs numd-faulty")
def test_after_a_gpu_fault_a_rerun_resumes_from_what_was_in_host_memory(
    start_daemon, tmp_path, device
):
    daemon = start_daemon("--state-dir", tmp_path, program="tests/numd-faulty")
    client = daemon.client()
    each = Script(client, device).open().train(9, stop=6)
    assert each.run.checkpoints == [4, 6] and not on_disk(client)
    status_of(daemon, "POST", "/test/break")
    assert daemon.wait(PATIENCE_SECONDS) == 1
    daemon.start()
    again = daemon.client(client.name)
    resumed = Script(again, device).open()
    assert resumed.run.step == 6
    assert resumed.train(9).bits == Script(again, device).train(9).bits


def stalling_script(report, **settings):
    """In iteration 3 it stops itself, between checking its claim and sending a request."""
    confirm = Claim.confirm

    def confirm_and_stop(claim):
        Claim.confirm = confirm
        confirm(claim)
        os.kill(os.getpid(), signal.SIGSTOP)

    def begin(step):
        report(step)
        if step == 3:
            Claim.confirm = confirm_and_stop

    return small_script(begin, **settings)


@pytest.mark.parametrize("script", [small_script, stalling_script])
def test_a_silent_owner_is_evicted_only_by_a_script_that_resumes(
    start_daemon, processes, device, script
):
    daemon = start_daemon("--owner-timeout", "1")
    client = daemon.client()
    place = {"url": daemon.url, "client": client.name, "device": device}
    owner = processes.start(script, **place, total=10**9)
    owner.reach(3)

    def run():
        return next(run for run in listed_runs(client) if run["kind"] == "run")

    pid = run()["owner"]["process"]
    if script is small_script:
        os.kill(pid, signal.SIGSTOP)
    eventually(lambda: run()["owner"]["silent"])
    with pytest.raises(numd.Conflict):
        Script(client, device, lr=0.5).open()
    assert run()["owner"]["process"] == pid
    heir = Script(client, device).open(resume=True)
    os.kill(pid, signal.SIGCONT)
    assert owner.error()[0] in (numd.Changed, numd.InUse)
    assert heir.run.checkpoints[-1] == heir.run.step > 0


def wide(megabytes):
    """With its gradients and AdamW's state, a model takes four times its own size."""
    width = int(megabytes * 2**20) // 4 // 9
    return lambda: nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4))


def test_without_room_for_a_scratch_buffer_the_trainer_waits(start_daemon, device):
    client = start_daemon().client()
    ours = Script(client, device, build=wide(8))
    used, expected = client.info()["memory_used"], ours.train(4).bits
    client = start_daemon("--memory", str(used + 2**20)).client()
    first = Script(client, device, build=wide(8)).open()
    assert first.optimizer.transport == "map"
    for step in first.run.steps(4):
        if step == 2:
            assert not client.buffers("runs/")
            first.model[1].weight.data.zero_()
            break
        first.iterate(step)
    assert first.open().train(4).bits == expected


def test_without_host_memory_checkpoints_go_to_the_disk(keeping, start_daemon, device, caplog):
    flags = "--host-memory", "16MiB"
    with pytest.raises(numd.OutOfMemory):
        Script(start_daemon(*flags).client(), device, build=wide(8)).open()
    client = keeping(*flags).client()
    first = Script(client, device, build=wide(8)).open().train(4)
    assert on_disk(client) == [2, 4] and "straight to its disk" in caplog.text
    second = Script(client, device, build=wide(8), seed=1).open(resume=True)
    assert state_bits({"model": second.model}) == state_bits({"model": first.model})


def test_a_failed_write_is_logged_once_and_training_goes_on(keeping, device, caplog):
    client = keeping("--disk-quota", "1KiB").client()
    each = Script(client, device).open().train(2)
    eventually(lambda: any("error" in run for run in listed_runs(client)))
    assert each.train(9, stop=8).run.checkpoints[-2:] == [6, 8]
    errors = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert len(errors) == 1 and "quota" in errors[0]


def test_a_damaged_checkpoint_offers_the_one_before(keeping, device, tmp_path):
    daemon = keeping()
    name = daemon.client().name
    Script(daemon.client(name), device).open().train(9, stop=4)
    daemon.stop()
    [newest] = tmp_path.glob(f"runs/{name}/run/4-*")
    data = bytearray(newest.read_bytes())
    data[-5] ^= 1
    newest.write_bytes(data)
    daemon.start()
    each = Script(daemon.client(name), device)
    with pytest.raises(numd.StorageError, match=r"from step 4.*from_step=2"):
        each.open()
    assert each.open(from_step=2).train(9).bits == Script(each.client, device).train(9).bits


@pytest.mark.large
def test_twenty_finished_runs_fill_nothing(keeping, device):
    client = keeping("--memory", "64MiB", "--host-memory", "64MiB").client()
    results = []
    for number in range(20):
        each = Script(client, device, build=wide(4), seed=number).open(f"run{number}").train(1)
        results.append(bits(each.model.state_dict()))
        del each
        assert sum(run.get("host_bytes", 0) for run in listed_runs(client)) <= 64 << 20
    eventually(lambda: client.info()["memory_used"] == 0)
    for number, expected in enumerate(results):
        each = Script(client, device, build=wide(4)).open(f"run{number}", resume=True)
        assert bits(each.model.state_dict()) == expected and each.optimizer.steps == 1
        assert stored(client, f"run{number}")["step"] == 1
        del each


def fixture_script(client):
    """The script that made the fixture. It has a checkpoint of its first three iterations."""
    each = Script(client, "cpu", state="blockwise8", min_8bit_size=32, prepare=set_frozen_weights)
    each.parts["log"] = Holder({"seen": []})
    each.parts["sgd"] = torch.optim.SGD([nn.Parameter(torch.ones(2))], momentum=0.9)
    loader = torch.utils.data.DataLoader(range(12), 2, shuffle=True)
    return each, each.open("fixture", config={"seed": 0}, every=3).run.batches(loader, 2)


def set_frozen_weights(model):
    model[0].requires_grad_(False)
    model[0].weight.copy_(torch.arange(32).view(8, 4) / 32)
    model[0].bias.fill_(0.5)


def test_a_stored_run_of_format_1_resumes(keeping, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "numd")
    monkeypatch.setattr("sys.argv", ["train.py", "--fixture"])
    shutil.copytree(FIXTURE, tmp_path / "runs")
    each, batches = fixture_script(keeping().client("fixture"))
    step, batch = next(batches)
    assert (step, batch.tolist(), torch.randint(1000, (2,)).tolist()) == (3, [8, 11], [778, 417])
    assert each.parts["log"].state == {
        "seen": [(step, {1: b"x"}, float("inf"), 2**70) for step in range(3)]
    }
    assert bits(each.model[3].weight) == "torch.float32 [4, 8] 0a6ff2c042ab6779"
    assert (
        bits(each.optimizer.state[each.model[3].weight]["exp_avg"])
        == "torch.uint8 [4, 8] f9b1f83bd6a5b754"
    )
    assert bits(each.model[1].running_var) == "torch.float32 [8] c70e773857146276"
    assert bits(each.model[3].bias.grad) == "torch.float32 [4] b3dc6f691e9ae977"
    assert (each.optimizer.steps, each.scheduler.last_epoch) == (3, 3)
