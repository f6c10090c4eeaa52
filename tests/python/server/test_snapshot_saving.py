"""When snapshots are saved, and what becomes of the directory that they are in."""

import os
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import safetensors.numpy
from snapshot_files import crash, path_of, status_of, wait_until
from window_rules import bits_of


def stamp(path):
    """Differs once the file has been replaced."""
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def fill(client):
    client.put_many({"w": np.float32([1, 2]), "spare": np.float32([3])})
    client.define_optimizer("run", "adam", ["w"]).step({"w": [1, 1]})
    return client


def holdings(client):
    buffers = {name: x.tolist() for name, x in client.get_many().items()}
    return buffers, [(each.describe(), bits_of(each)) for each in client.optimizers()]


def import_other_moments(client):
    file = bytearray(client.optimizer("run").export_state())
    file[-4] ^= 1
    client.import_optimizer("run", bytes(file))


def delete_everything(client):
    client.optimizer("run").delete()
    for buffer in client.buffers():
        client.delete(buffer)


CHANGES = {
    "put": lambda client: client.put("spare", [4]),
    "store": lambda client: client.cholesky([[4]], store="factor"),
    "delete": lambda client: client.delete("spare"),
    "step": lambda client: client.optimizer("run").step({"w": [1, 2]}),
    "redefine": lambda client: client.define_optimizer("run", "adam", ["w"], lr=0.5),
    "define": lambda client: client.define_optimizer("other", "sgd", ["spare"]),
    "import": import_other_moments,
    "unbind": lambda client: client.optimizer("run").delete(),
    "empty": delete_everything,
}


@pytest.mark.parametrize("by", ["timer", "sigterm"])
def test_every_kind_of_change_is_saved_and_nothing_else(keeping, tmp_path, by):
    daemon = keeping(*["--snapshot-interval", "1"] * (by == "timer"))
    clients = {name: fill(daemon.client(name)) for name in [*CHANGES, "idle", "idle-mappable"]}
    clients["idle-mappable"].put("mapped", [1], mappable=True)
    for client in clients.values():
        client.snapshot()
    before = {name: stamp(path_of(tmp_path, name)) for name in clients}
    for name, change in CHANGES.items():
        change(clients[name])
    expected = {name: holdings(client) for name, client in clients.items()}
    fill(daemon.client("new"))

    def rewritten():
        return {name for name in clients if stamp(path_of(tmp_path, name)) != before[name]}

    if by == "timer":
        wait_until(lambda: rewritten() >= set(CHANGES) and path_of(tmp_path, "new").exists())
        time.sleep(1.5)  # a tick may have come in the middle of a change
        crash(daemon)
    else:
        daemon.restart()
    assert {name: holdings(daemon.client(name)) for name in clients} == expected
    assert daemon.client("new").optimizer("run").steps == 1
    daemon.stop()
    assert rewritten() == set(CHANGES)
    assert not path_of(tmp_path, "empty").exists()


def test_a_write_to_mapped_memory_is_a_change(keeping):
    torch = pytest.importorskip("torch")
    from numd.torch._mapper import Mapper

    daemon = keeping()
    client = daemon.client()
    device = torch.empty(0, device=daemon.backend).device
    mapped = Mapper(client, device).map("x", torch.float32, torch.Size([3]))
    client.snapshot()
    assert mapped.fill_(7).sum().item() == 21
    daemon.restart()
    client.accept_restart()
    assert client.get("x").tolist() == [7, 7, 7]


def test_a_file_that_has_gone_missing_is_saved_again(keeping, tmp_path):
    daemon = keeping()
    fill(daemon.client("lost")).snapshot()
    path_of(tmp_path, "lost").unlink()
    daemon.restart()
    assert daemon.client("lost").optimizer("run").steps == 1


def test_a_deletion_is_saved_after_its_client_has_lost_its_place(keeping, tmp_path):
    daemon = keeping("--max-clients", "1")
    first = fill(daemon.client("first"))
    first.snapshot()
    delete_everything(first)
    fill(daemon.client("second"))
    daemon.stop()
    assert list(tmp_path.iterdir()) == [path_of(tmp_path, "second")]


def test_a_client_that_holds_nothing_has_no_file(keeping, tmp_path):
    client = fill(keeping().client())
    client.snapshot()
    delete_everything(client)
    assert client.snapshot() == {"buffers": 0, "optimizers": 0, "pruners": 0, "bytes": 0}
    assert os.listdir(tmp_path) == []


def test_deleting_a_client_deletes_its_snapshot(keeping, tmp_path):
    daemon = keeping()
    fill(daemon.client("gone")).snapshot()
    assert status_of(daemon, "DELETE", "/v1/clients/gone") == 204
    assert os.listdir(tmp_path) == []
    daemon.stop()
    assert os.listdir(tmp_path) == []


def test_a_deletion_keeps_its_place_while_a_save_waits(keeping):
    daemon = keeping()
    client = daemon.client("default")
    client.put("a", np.eye(1500))
    factor = (daemon, "POST", "/v1/ops/cholesky?a=@a&store.factor=factor")
    give_up, count = time.monotonic() + 0.5, 0
    while time.monotonic() < give_up:
        assert status_of(*factor) == 200
        count += 1
    for _ in range(min(4 * count, 1000)):  # two seconds of work
        assert status_of(*factor, {"Prefer": "respond-async"}) == 202

    with ThreadPoolExecutor() as pool:
        requests = []
        for request in (("POST", "/v1/snapshots"), ("DELETE", "/v1/clients/default")):
            requests.append(pool.submit(status_of, daemon, *request))
            wait(requests, 0.4)  # nothing shows that it has taken its place
        client.put("later", [1])
        client.snapshot()
    assert [each.result() for each in requests] == [200, 204]
    assert [each.name for each in client.buffers()] == ["later"]
    crash(daemon, client)
    assert [each.name for each in client.buffers()] == ["later"]


def test_snapshots_of_one_client_never_overtake_each_other(keeping, tmp_path):
    client = keeping().client("one")
    optimizer = client.define_optimizer("run", "sgd", [client.zeros("w", 50_000, "f32")], lr=1)
    client.put("w.grad", np.full(50_000, -1, np.float32))

    def save_and_look():
        for _ in range(8):
            taken = optimizer.steps
            client.snapshot()
            weights = safetensors.numpy.load(path_of(tmp_path, "one").read_bytes())["w"]
            assert weights.min() == weights.max() >= taken

    with ThreadPoolExecutor() as pool:
        savers = [pool.submit(save_and_look) for _ in range(4)]
        while not all(saver.done() for saver in savers):
            optimizer.step()
    for saver in savers:
        saver.result()


def test_names_that_differ_in_case_have_files_that_differ_otherwise(keeping, tmp_path):
    daemon, names = keeping(), ["ab", "Ab", "aB", "AB", "Z" * 64]
    for value, name in enumerate(names):
        daemon.client(name).put("x", [value])
    daemon.restart()
    assert [daemon.client(name).get("x") for name in names] == list(range(len(names)))
    assert len({name.lower() for name in os.listdir(tmp_path)}) == len(names)


def test_leftovers_go_and_strays_stay(keeping, tmp_path):
    strays = {"model.safetensors", "model.snapshot.safetensors.bad", ".snapshot.safetensors"}
    strays |= {"Model.snapshot.safetensors", "a b.snapshot.partial", "x" * 200, "+"}
    for name in strays | {"model.snapshot.partial"}:
        (tmp_path / name).write_text("junk")
    (tmp_path / "lost+found").mkdir()
    daemon = keeping()
    assert daemon.client("model").buffers() == daemon.client("Model").buffers() == []
    daemon.stop()
    assert set(os.listdir(tmp_path)) == strays | {"lost+found"}


def test_the_directory_is_private_and_locked(start_daemon, tmp_path):
    folder = tmp_path / "state"
    daemon = start_daemon("--state-dir", folder)
    fill(daemon.client("mine")).snapshot()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert stat.S_IMODE(path_of(folder, "mine").stat().st_mode) == 0o600

    for flags, status, words in [
        (["--state-dir", folder], 1, "locked by another numd"),
        (["--state-dir", path_of(folder, "mine")], 1, "Not a directory"),
        (["--state-dir", tmp_path / "no/parent"], 1, "No such file"),
        (["--snapshot-interval", "5"], 2, "needs --state-dir"),
    ]:
        command = [daemon.program, "--listen", "127.0.0.1:0", *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert (done.returncode, words in done.stderr) == (status, True), done.stderr
