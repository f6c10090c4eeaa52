"""Where checkpoints lie, what makes way for them, and what a failing disk costs."""

import random
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from daemons import BUILD, PATIENCE_SECONDS
from owners import Owner, weights_at
from plain_json import ask
from snapshot_files import await_log, checksum_of, crash, seal, split, status_of, wait_until
from tenants import CLIENTS, bearer, start_box_fixture  # noqa: F401

MIB = 1 << 18  # in f32 elements


def files_of(folder, name="run", client="alice"):
    found = (folder / "runs" / client / name).glob("*.safetensors")
    return {int(path.name.split("-")[0]): path for path in found}


def take_to_disk(owner, step, name="run", **keywords):
    owner.take(step, name, disk=True, **keywords)
    owner.flush()


def test_the_two_newest_stay_in_memory_and_reach_the_disk_when_the_owner_dies(keeping, tmp_path):
    owner = Owner(daemon := keeping()).open()
    owner.hold()
    for step in range(1, 6):
        owner.take(step)
    assert (owner.steps(where="memory"), owner.steps(where="disk")) == ([4, 5], [])
    assert owner.describe()["steps_per_second"] > 0
    owner.die()
    wait_until(lambda: owner.steps(where="disk") == [4, 5])
    crash(daemon)
    assert owner.steps() == [4, 5]
    assert owner.has_weights(4) and owner.has_weights(5)
    file = files_of(tmp_path)[5].read_bytes()
    metadata = split(file)[0]["__metadata__"]
    assert metadata == {"checksum": checksum_of(file), "format": "1", "step": "5"}


def test_the_interval_sends_a_live_run_to_the_disk(keeping):
    owner = Owner(keeping("--snapshot-interval", "1")).open()
    owner.take(1, disk=False)
    wait_until(lambda: owner.steps(where="disk") == [1])
    wait_until(lambda: owner.describe()["disk_due"])
    owner.take(2)
    owner.take(3, disk=False)
    wait_until(lambda: 2 in owner.steps(where="disk"))


def test_older_ones_are_spaced_ever_wider(keeping, tmp_path):
    owner = Owner(keeping()).open()
    for step in range(1, 101):
        take_to_disk(owner, step)
    steps = owner.steps()
    assert sorted(files_of(tmp_path)) == steps
    assert (len(steps), steps[-2:]) == (6, [99, 100])
    ages = [100 - step for step in steps[:-1]]
    assert ages[0] >= 25 and all(older >= 1.3 * newer for older, newer in pairwise(ages))
    for step in range(101, 130):
        take_to_disk(owner, step, keep=100)
    assert owner.has_weights(100)


def test_a_crash_does_not_bring_back_what_was_gone_back_behind(keeping, tmp_path):
    owner = Owner(daemon := keeping()).open()
    for step in (10, 20, 30):
        take_to_disk(owner, step)
    left = {path: path.read_bytes() for path in files_of(tmp_path).values()}
    owner.take(15, after=10)
    wait_until(lambda: sorted(files_of(tmp_path)) == [10, 15])
    daemon.kill()
    for path, data in left.items():
        path.write_bytes(data)
    daemon.start()
    assert owner.steps() == [10, 15]
    wait_until(lambda: sorted(files_of(tmp_path)) == [10, 15])


def test_ranks_and_odd_names_are_found_again(keeping, tmp_path):
    owner = Owner(daemon := keeping(), "Alice")
    for rank in (3, 10):
        owner.open("Lr0.1", rank=rank)
    take_to_disk(owner, 7, "Lr0.1", rank=10)
    folder = tmp_path / "runs/+alice"
    for stray in ("notes.txt", "+lr0.1@10/partial", "+lr0.1@10/007-1-0.safetensors"):
        (folder / stray).write_text("x")
    (folder / "+lr0.1@03").mkdir()
    crash(daemon)
    listed = owner.expect("GET", "runs").json["runs"]
    assert sorted((each["rank"], each["step"]) for each in listed) == [(3, 0), (10, 7)]
    assert owner.describe("Lr0.1")["rank"] == 3
    assert not (folder / "+lr0.1@10/partial").exists()
    owner.expect("DELETE", "runs/Lr0.1")
    assert sorted(path.name for path in folder.rglob("*.*")) == [
        "+lr0.1@03",
        "+lr0.1@10",
        "007-1-0.safetensors",
        "notes.txt",
    ]


def test_idle_runs_give_up_host_memory_when_it_is_needed(keeping):
    daemon = keeping("--host-memory", "64MiB")
    owner, names = Owner(daemon), [f"run{i}" for i in range(12)]
    for name in names:
        owner.open(name)
        for step in (1, 2):
            owner.take(step, name, size=5 * MIB)
        assert owner.steps(name, "memory") == [1, 2]
        owner.expect("DELETE", f"runs/{name}/owner")
        wait_until(lambda name=name: owner.steps(name, "disk") == [1, 2])
    assert 30 << 20 < sum(each["host_bytes"] for each in owner.listing().values()) <= 48 << 20
    assert owner.steps(names[0], "memory") == []

    with daemon.client("bob") as bob:
        bob.define_optimizer("paged", "adam", [bob.zeros("w", 5 * MIB * 4, "f32")], paged=True)
    assert sum(each["host_bytes"] for each in owner.listing().values()) <= 8 << 20
    assert all(owner.has_weights(2, name, 5 * MIB) for name in names)


def test_without_host_memory_they_go_straight_to_the_disk(capfd, keeping):
    daemon = keeping("--host-memory", "8MiB")
    owner = Owner(daemon).open(body={"bytes": 10 << 20})
    for step in (1, 2):
        owner.take(step, size=10 * MIB)
        assert owner.steps(where="disk")[-1] == step
    assert await_log(capfd, "straight to the disk").count("straight to the disk") == 1
    assert owner.has_weights(2, size=10 * MIB)


def test_without_a_disk_either_the_run_is_refused_and_no_other_is_lost(start_daemon):
    owner = Owner(start_daemon("--host-memory", "32MiB"))
    refusal = owner.ask("PUT", "runs/big", {"bytes": 13 << 20})
    assert refusal.code == "out_of_memory" and "--state-dir" in refusal.json["error"]["message"]
    wait_until(lambda: not owner.listing())

    for name in ("a", "b"):
        owner.open(name, {"bytes": 7 << 20})
        for step in (1, 2, 3):
            owner.take(step, name, size=6 * MIB)
        owner.expect("DELETE", f"runs/{name}/owner")
        wait_until(lambda name=name: owner.describe(name)["idle"] > 0)
    assert owner.ask("PUT", "runs/c", {"bytes": 7 << 20}).code == "out_of_memory"
    assert owner.has_weights(3, "a", 6 * MIB) and owner.has_weights(3, "b", 6 * MIB)


def test_a_short_quota_takes_older_ones_of_finished_runs_first_and_never_the_last(keeping):
    daemon = keeping("--disk-quota", "5.5MiB")
    owner = Owner(daemon)
    for name, steps in (("done", (1, 2, 3)), ("live", (1, 2))):
        owner.open(name)
        for step in steps:
            take_to_disk(owner, step, name, size=MIB)
    owner.expect("DELETE", "runs/done/owner")
    wait_until(lambda: owner.describe("done")["idle"] > 0)
    for step in (3, 4):
        take_to_disk(owner, step, "live", size=MIB)
    owner.flush()  # One that has made way is still in memory, and must not come back.
    assert (owner.steps("done", "disk"), owner.steps("live", "disk")) == ([3], [1, 2, 3, 4])

    owner.open("large").take(1, "large", size=4 * MIB, disk=True)
    wait_until(lambda: "--disk-quota" in owner.describe("large").get("error", ""))
    assert len(owner.steps("live", "disk")) == 4
    # Whatever was accepted is saved at a stop.
    daemon.restart()
    assert owner.has_weights(1, "large", 4 * MIB)


def test_a_client_has_its_own_quota_and_an_admin_can_delete_its_runs(start_box, tmp_path):
    clients = CLIENTS | {"a": CLIENTS["a"] | {"disk": "1MiB"}}
    box = start_box("--state-dir", tmp_path / "state", clients=clients)
    a, b = (Owner(box.daemon, name, bearer(name)).open() for name in "ab")
    a.take(1, size=2 * MIB)
    assert a.ask("POST", "snapshots").code == "storage_error"
    take_to_disk(b, 2, size=2 * MIB)
    assert (a.steps(), b.steps()) == ([1], [2])
    assert (tmp_path / "state/written-under-tokens").exists()
    assert box.ask("ops", "DELETE", "/v1/clients/b").status == 204
    assert not b.listing() and not files_of(tmp_path / "state", client="b")


def test_a_full_disk_is_reported_and_costs_nothing(capfd, keeping, tmp_path):
    owner = Owner(daemon := keeping()).open()
    for step in (1, 2):
        take_to_disk(owner, step, size=MIB)
    before = {step: path.read_bytes() for step, path in files_of(tmp_path).items()}
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (1 << 19, resource.RLIM_INFINITY))
    owner.take(3, size=MIB, disk=True)
    await_log(capfd, 'the run "run" was not written to the disk: cannot write')
    assert "cannot write" in owner.describe()["error"]
    assert owner.ask("POST", "snapshots").code == "storage_error"
    assert {step: path.read_bytes() for step, path in files_of(tmp_path).items()} == before
    assert not (tmp_path / "runs/alice/run/partial").exists()
    assert owner.has_weights(3, size=MIB)

    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    owner.flush()
    assert "error" not in owner.describe()
    assert owner.steps(where="disk") == [1, 2, 3]


def test_a_removed_state_folder_is_filled_again_at_the_stop(keeping, tmp_path):
    owner = Owner(daemon := keeping()).open()
    take_to_disk(owner, 1)
    shutil.rmtree(tmp_path)
    daemon.restart()
    assert owner.has_weights(1)


def later_format(file):
    header, data = split(file)
    header["__metadata__"]["format"] = "2"
    return seal(header, data)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda file: file[:-9] + b"\xff" + file[-8:], "checksum"),
        (lambda file: file.replace(b"model/w", b"model/x"), "checksum"),
        (lambda file: file[:-1], "damaged"),
        (lambda file: file[:20], "damaged"),
        (lambda file: b"", "damaged"),
        (lambda file: b"\xff" * 8 + file[8:], "damaged"),
        (later_format, "format 2"),
    ],
)
def test_a_damaged_file_is_refused_and_costs_no_other(keeping, tmp_path, spoil, words):
    owner = Owner(daemon := keeping()).open()
    for step in (1, 2):
        take_to_disk(owner, step)
    crash(daemon)
    assert owner.has_weights(2)
    path = files_of(tmp_path)[2]
    spoilt = spoil(path.read_bytes())
    wait_until(lambda: time.time() > path.stat().st_ctime + 0.02)  # File times are coarse.
    path.write_bytes(spoilt)

    with daemon.client("alice") as client:
        client.zeros("w", 1000, "f32")
        for refusal in (
            owner.ask("GET", "runs/run/checkpoint"),
            owner.ask("POST", "runs/run/restore", {"tensors": {"model/w": {"buffer": "w"}}}),
        ):
            message = refusal.json["error"]["message"]
            assert refusal.code == "storage_error" and words in message and path.name in message
        assert not np.any(client.get("w"))
    assert owner.has_weights(1) and path.read_bytes() == spoilt


def test_a_gpu_fault_writes_what_is_in_host_memory(start_daemon, tmp_path):
    if not (BUILD / "tests/numd-faulty").exists():
        pytest.skip("numd-faulty has not been built")
    daemon = start_daemon("--state-dir", tmp_path, program="tests/numd-faulty")
    owner = Owner(daemon).open()
    with daemon.client("alice") as client:
        for step in (1, 2):
            client.put("w", weights_at(step, 5 * MIB))
            sources = {"tensors": {"model/w": {"buffer": "w"}}}
            owner.take(step, tensors={}, metadata={"sources": sources})
    assert (owner.steps(), files_of(tmp_path)) == ([1, 2], {})
    status_of(daemon, "POST", "/test/break")
    assert daemon.wait(PATIENCE_SECONDS) == 1
    daemon.start()
    assert owner.has_weights(1, size=5 * MIB) and owner.has_weights(2, size=5 * MIB)


def churn(daemon, seed):
    """Each step's weights follow from its number, so any checkpoint can be told from a torn one."""
    chance, client = random.Random(seed), daemon.client(f"c{seed % 2}")
    owner, name, step = Owner(daemon, client.name), f"r{seed}", 0
    sources = {"tensors": {"model/w": {"buffer": name}}}
    for _ in range(60):
        kept = owner.open(name).steps(name)
        assert kept[-1:] == [step][: step > 0]
        action = chance.random()
        if action < 0.6:
            step += 1
            client.put(name, weights_at(step, chance.choice([1, 2, 5]) * MIB))
            keywords = {"metadata": {"sources": sources}, "disk": chance.random() < 0.3}
            owner.take(step, name, tensors={}, **keywords)
            owner.expect("PATCH", f"buffers/{name}", bytes(4), offset=0)
        elif action < 0.75 and kept:
            found = owner.export(name)["model/w"]
            assert np.array_equal(found, weights_at(step, found.size))
        elif action < 0.85:
            owner.flush()
        elif action < 0.95:
            owner.leave()
            time.sleep(0.1)
            owner.renew()
        else:
            owner.expect("DELETE", f"runs/{name}")
            step = 0
    owner.open(name).expect("DELETE", f"runs/{name}")
    client.delete(name)
    owner.leave()
    client.close()


def test_runs_that_compete_for_memory_and_the_disk_stay_whole_and_leave_nothing(keeping, tmp_path):
    daemon = keeping("--host-memory", "48MiB", "--disk-quota", "32MiB", "--snapshot-interval", "1")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(churn, daemon), range(4)))
    assert not list((tmp_path / "runs").rglob("*.safetensors"))
    metrics = partial(ask, daemon.client(), "GET", "/metrics")
    wait_until(lambda: b"numd_daemon_host_memory_used_bytes 0\n" in metrics())
