"""Kills, full disks and damaged files: each is survived, or refused with nothing destroyed."""

import json
import os
import random
import resource
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import urlopen

import numd
import numpy as np
import pytest
from daemons import PATIENCE_SECONDS
from snapshot_files import await_log, crash, path_of, refusal_of, seal, split, status_of, wait_until
from window_rules import SMALL, normal

KILLS = int(os.getenv("NUMD_TEST_KILLS") or 16)
COUNT = 200_000


def define_counter(client):
    """After n steps, each weight is n above its start and each momentum is -n, exactly."""
    client.put("plain", np.arange(COUNT, dtype=np.float32))
    client.put("mapped", np.arange(COUNT, dtype=np.float32), mappable=True)
    client.zeros("sum", COUNT, "f32")
    for name in ("plain", "mapped", "sum"):
        client.put(f"{name}.grad", np.full(COUNT, -1, np.float32))
    groups = [{"params": ["plain", "mapped"], "lr": 1}, {"params": ["sum"], "momentum": 1, "lr": 0}]
    client.define_optimizer("run", "sgd", groups=groups)


def count_of(client):
    """The step that the client is at, once all that it holds is seen to be of that step."""
    optimizer = client.optimizer("run")
    header, data = split(optimizer.export_state(params=True))

    def tensor(name):
        return np.frombuffer(data[slice(*header[name]["data_offsets"])], np.float32)

    for name in ("plain", "mapped"):
        assert np.array_equal(tensor(name), np.arange(COUNT) + optimizer.steps)
    assert not optimizer.steps or (tensor("sum:momentum_buffer") == -optimizer.steps).all()
    return optimizer.steps


class Trainer:
    """Steps on one thread and takes snapshots on another, until the daemon is gone."""

    def __init__(self, client, pool):
        self.client, self.optimizer = client, client.optimizer("run")
        self.acknowledged = self.optimizer.steps
        self.threads = [pool.submit(self.repeat, each) for each in (self.optimizer.step, self.save)]

    def save(self):
        taken = self.optimizer.steps
        self.client.snapshot()
        self.acknowledged = taken

    def repeat(self, action):
        with suppress(numd.ConnectionFailed):
            while True:
                action()

    def bounds(self):
        for thread in self.threads:
            thread.result()
        return self.acknowledged, self.optimizer.steps + 1


def test_a_kill_at_any_moment_leaves_a_whole_state_no_older_than_the_last_reply(keeping, tmp_path):
    daemon = keeping("--snapshot-interval", "1")
    clients = [daemon.client(name) for name in ("first", "second")]
    for client in clients:
        define_counter(client)
        client.snapshot()
    moments, cut_short = random.Random(0), 0
    with ThreadPoolExecutor(2 * len(clients)) as pool:
        for _ in range(KILLS):
            trainers = [Trainer(client, pool) for client in clients]
            time.sleep(moments.uniform(0, 0.15))
            daemon.kill()
            bounds = [trainer.bounds() for trainer in trainers]
            cut_short += any(tmp_path.glob("*.partial"))
            daemon.start()
            for client, (oldest, newest) in zip(clients, bounds, strict=True):
                client.accept_restart()
                assert oldest <= count_of(client) <= newest
    print(f"{KILLS} kills, {cut_short} while a file was being written; step {count_of(clients[0])}")
    assert cut_short > 0


# ---- Files that cannot be written ----


def limit_file_size(daemon, size):
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (size or hard, hard))


def outgrow(client, folder):
    """Saves a little, and then holds a megabyte more. Gives what is in the folder."""
    client.put("x", [1])
    client.snapshot()
    client.zeros("big", 1 << 20, "u8")
    return contents_of(folder)


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", tmp_path]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip("this user may not mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_destroys_nothing(small_disk, keeping):
    client = keeping().client("full")
    before = outgrow(client, small_disk)
    with pytest.raises(numd.StorageError, match=r"full\.snapshot.*No space left"):
        client.snapshot()
    assert contents_of(small_disk) == before
    client.delete("big")
    assert client.snapshot()["buffers"] == 1


def test_a_limit_on_file_size_destroys_nothing(keeping, tmp_path):
    daemon = keeping()
    client = daemon.client("full")
    before = outgrow(client, tmp_path)
    limit_file_size(daemon, 1 << 19)
    with pytest.raises(numd.StorageError, match=r"full\.snapshot.*File too large"):
        client.snapshot()
    assert contents_of(tmp_path) == before
    limit_file_size(daemon, None)
    assert client.snapshot()["buffers"] == 2


@pytest.fixture
def stuck(keeping, tmp_path, capfd):
    """A daemon that has been told to stop, and cannot save the second of three clients."""
    daemon = keeping()
    outgrow(daemon.client("b"), tmp_path)
    for name in "ac":
        daemon.client(name).put("x", [1])
    limit_file_size(daemon, 1 << 19)
    daemon.terminate()
    assert "b.snapshot.safetensors was not saved" in await_log(capfd, "trying again")
    wait_until(lambda: status_of(daemon, "GET", "/v1/buffers") == 200)
    return daemon


def test_a_stop_that_cannot_save_serves_reads_until_it_can(stuck):
    assert stuck.client("b").get("big").nbytes == 1 << 20
    assert status_of(stuck, "GET", "/readyz") == 503
    assert status_of(stuck, "DELETE", "/v1/buffers/big", {"X-Numd-Client": "b"}) == 503
    limit_file_size(stuck, None)
    assert stuck.wait(PATIENCE_SECONDS) == 0
    stuck.start()
    assert [len(stuck.client(name).buffers()) for name in "abc"] == [1, 2, 1]


def test_a_second_signal_ends_a_stop_that_cannot_save_and_spares_the_rest(stuck):
    stuck.stop(expected=1)
    stuck.start()
    assert [len(stuck.client(name).buffers()) for name in "abc"] == [1, 1, 1]


def test_the_timer_logs_a_failure_and_tries_again(keeping, tmp_path, capfd):
    daemon = keeping("--snapshot-interval", "1")
    limit_file_size(daemon, 1 << 19)
    daemon.client("big").zeros("x", 1 << 20, "u8")
    daemon.client("small").put("x", [1])
    await_log(capfd, "big.snapshot.safetensors was not saved")
    wait_until(path_of(tmp_path, "small").exists)
    assert not path_of(tmp_path, "big").exists()
    limit_file_size(daemon, None)
    wait_until(path_of(tmp_path, "big").exists)


# ---- Files that cannot be restored ----


@pytest.fixture
def sound(keeping, tmp_path):
    """The bytes of a small snapshot, which stays in tmp_path as the client "sound"'s."""
    daemon = keeping()
    client = daemon.client("sound")
    client.put("spare", [1], ttl=1000)
    weights = client.put("w", normal(0, 20), mappable=True)
    optimizer = client.define_optimizer("run", "microadam", [weights], **SMALL["microadam"])
    optimizer.step({"w": normal(1, 20)})
    daemon.stop()
    return path_of(tmp_path, "sound").read_bytes()


def refusals(keeping, folder, files):
    """Gives each file to a client of its own, and returns what each of those is told."""
    for name, file in files.items():
        path_of(folder, name).write_bytes(file)
    daemon = keeping("--max-clients", "2")
    told = {name: refusal_of(daemon, name) for name in files}
    assert daemon.client("sound").optimizer("run").steps == 1
    daemon.stop()
    for name, file in files.items():
        assert f"{path_of(folder, name).name} cannot be restored" in told[name]
        assert path_of(folder, name).read_bytes() == file
    return told


def test_a_flipped_bit_anywhere_is_found(keeping, tmp_path, sound):
    """Every bit of the length, the checksum and the format, and one of each other byte."""
    files = {}
    for at in range(len(sound)):
        for bit in range(8) if at < sound.index(b"ttl/") else [at % 8]:
            files[f"{at}-{bit}"] = sound[:at] + bytes([sound[at] ^ 1 << bit]) + sound[at + 1 :]
    told = refusals(keeping, tmp_path, files)
    assert all("damaged" in words or "has format" in words for words in told.values())
    last = len(sound) - 1
    assert "checksum does not match" in told[f"{last}-{last % 8}"]


def test_a_file_of_another_length_is_found(keeping, tmp_path, sound):
    lengths = [*range(10), *range(10, len(sound), 37), len(sound) - 1]
    files = {f"cut{length}": sound[:length] for length in lengths}
    told = refusals(keeping, tmp_path, files | {"longer": sound + b"\0"})
    assert all("truncated" in told[name] for name in files)
    assert "trailing bytes" in told["longer"]


def test_a_checksum_that_matches_excuses_nothing(keeping, tmp_path, sound):
    def with_metadata(key, value):
        header, data = split(sound)
        header["__metadata__"][key] = value
        return seal(header, data)

    def renamed(old, new):
        header, data = split(sound)
        header[new] = header.pop(old)
        return seal(header, data)

    header, data = split(sound)
    data[header["/optimizers/run/w:window.indices"]["data_offsets"][0]] = 99
    cases = {
        "newer": (with_metadata("format", "3"), "has format 3, and this numd reads up to 2"),
        "index": (seal(header, data), "has the index 99"),
        "ttl": (with_metadata("ttl/spare", "-1"), 'the ttl "-1"'),
        "id": (with_metadata("/optimizers/run/id", '"' * 16), "no id"),
        "label": (with_metadata("/optimizers/a b/id", ""), '"a b"'),
        "name": (renamed("spare", "/spare"), 'the buffer name "/spare"'),
        "weights": (renamed("w", "v"), 'no buffer named "w"'),
    }
    told = refusals(keeping, tmp_path, {name: file for name, (file, _) in cases.items()})
    for name, (_, words) in cases.items():
        assert words in told[name]


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("nowhere")])
def test_what_cannot_be_read_is_left_alone(keeping, tmp_path, make):
    make(path_of(tmp_path, "odd"))
    daemon = keeping()
    assert "odd.snapshot.safetensors cannot be restored" in refusal_of(daemon, "odd")
    daemon.stop()
    assert list(tmp_path.iterdir()) == [path_of(tmp_path, "odd")]


def test_what_has_no_room_today_waits_for_a_start_that_has(keeping, tmp_path):
    daemon = keeping("--snapshot-interval", "1")
    daemon.client("a").put("x", [1])
    outgrow(daemon.client("b"), tmp_path)
    daemon.stop()
    before = contents_of(tmp_path)

    cramped = keeping("--snapshot-interval", "1", "--memory", "512KiB")
    cause = refusal_of(cramped, "b")
    assert "(--memory) is 512 KiB" in cause and "try again" not in cause
    cramped.client("c").put("x", [1])
    with urlopen(f"{cramped.url}/v1/clients") as reply:
        listed = [(each["name"], each.get("unrestored")) for each in json.load(reply)["clients"]]
    assert listed == [("a", None), ("b", cause), ("c", None)]
    cramped.client("c").delete("x")
    with pytest.raises(numd.Unavailable):
        cramped.client("b").snapshot()
    assert cramped.client("a").get("x") == [1]
    time.sleep(1.2)
    cramped.stop()
    assert contents_of(tmp_path) == before

    daemon.start()
    assert len(daemon.client("b").buffers()) == 2


@pytest.mark.parametrize(
    ("terms", "flags", "words"),
    [
        ({"memory": "512KiB"}, (), "quota is 512 KiB"),
        ({"host_memory": "4KiB"}, (), "room for records"),
        ({}, ("--max-buffers", "1"), "--max-buffers"),
    ],
)
def test_a_lowered_limit_refuses_only_what_is_new(keeping, tmp_path_factory, terms, flags, words):
    daemon = keeping()
    client = daemon.client("a")
    client.put("w", np.arange(1 << 18, dtype=np.float32), mappable=True)
    client.define_optimizer("run", "adam", ["w"], paged=True)
    client.put("small", [1])
    daemon.stop()
    config = tmp_path_factory.mktemp("config") / "numd.json"
    config.write_text(json.dumps({"clients": {"a": terms}}))

    client = keeping("--config", config, *flags).client("a")
    assert np.array_equal(client.get("w"), np.arange(1 << 18))
    assert len(client.optimizer("run").export_state()) > 2 << 20
    with pytest.raises(numd.Error, match=words):
        client.zeros("n" * 255, 1)
    client.delete("small")
    assert client.snapshot()["buffers"] == 1


def test_more_clients_than_may_hold_anything_are_restored(keeping):
    daemon = keeping()
    for name in "abc":
        daemon.client(name).put("x", [ord(name)])
    daemon.stop()
    daemon = keeping("--max-clients", "1")
    assert [daemon.client(name).get("x") for name in "abc"] == [97, 98, 99]
    assert status_of(daemon, "PUT", "/v1/buffers/x?zeros=true&shape=1") == 429


def test_a_restore_that_fails_late_leaves_its_room_to_the_others(keeping, tmp_path):
    daemon = keeping()
    client = daemon.client("a")
    client.define_optimizer("run", "adam", [client.zeros("w", 1 << 19, "f32", mappable=True)])
    daemon.stop()
    header, data = split(path_of(tmp_path, "a").read_bytes())
    del header["__metadata__"]["/optimizers/run/id"]
    path_of(tmp_path, "a").write_bytes(seal(header, data))
    keeping("--memory", "8MiB").client("b").zeros("all", 8 << 20, "u8")


def test_deleting_the_client_ends_the_refusal(keeping, tmp_path):
    path_of(tmp_path, "default").write_text("junk")
    daemon = keeping()
    assert "an admin deletes the client" in refusal_of(daemon, "default")
    assert status_of(daemon, "GET", "/readyz") == 200
    assert status_of(daemon, "DELETE", "/v1/clients/default") == 204
    client = daemon.client("default")
    client.put("x", [1])
    client.snapshot()
    crash(daemon, client)
    assert client.get("x") == [1]
