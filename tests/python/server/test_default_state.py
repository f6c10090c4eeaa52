"""Where a daemon that is given no --state-dir keeps its state, and whom it gives that back to."""

import re
import shutil
import socket
import stat
import subprocess

import numd
import numpy as np
import pytest
from daemons import BUILD
from snapshot_files import await_log, crash, wait_until
from tenants import CLIENTS, TOKENS, start_box_fixture  # noqa: F401


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def refusal_to_start(*flags):
    command = [BUILD / "numd", "--backend", "cpu", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def furnish(client):
    client.put("w", [1, 2], dtype="f32")
    client.define_optimizer("run", "sgd", ["w"], lr=1, momentum=0.5).step({"w": [1, 1]})
    client.define_pruner("p", 2, 2).add(np.float32([[1, 2], [3, 5]]))


def everything(client):
    solved = client.pruner("p").solve(np.float32([1, 1])).tolist()
    return client.get("w").tolist(), client.optimizer("run").export_state(), solved


def test_a_bare_daemon_has_everything_after_a_stop(start_daemon, address, home, capfd):
    daemon = start_daemon("--listen", address, bare=True)
    (folder,) = (home / ".local/state/numd").iterdir()
    assert folder.name.startswith(re.sub(r"[^\w.]|_", "-", socket.gethostname()))
    assert folder.name.endswith(address.replace(":", "-"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.parents[:3])} == {0o700}
    assert f"keeping state in {folder}, saved every 300 s" in capfd.readouterr().err

    client = daemon.client()
    furnish(client)
    held = everything(client)
    daemon.restart()
    client.accept_restart()
    assert everything(client) == held


def test_after_a_kill_it_has_what_the_timer_saved(start_daemon, address, home):
    daemon = start_daemon("--listen", address, "--snapshot-interval", "1", bare=True)
    client = daemon.client()
    furnish(client)
    held = everything(client)
    saved = b'\\"gradients\\": 2'
    wait_until(lambda: any(saved in file.read_bytes() for file in home.rglob("*.safetensors")))
    crash(daemon, client)
    assert everything(client) == held


def test_each_address_has_its_own_state_however_it_is_spelt(
    start_daemon, address, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    for folder in "ab":
        (tmp_path / folder).mkdir()
    spellings = [
        (address, address.replace("127.0.0.1", "localhost")),
        ("unix:a/s", "unix:b/../a/s"),
        ("unix:b/s", "unix:./b/s"),
    ]
    for number, (first, _) in enumerate(spellings):
        daemon = start_daemon("--listen", first, bare=True)
        assert daemon.client("c").buffers() == []
        daemon.client("c").put("x", [number])
        daemon.stop()
    for number, (_, second) in enumerate(spellings):
        assert start_daemon("--listen", second, bare=True).client("c").get("x") == [number]
    assert len(list((tmp_path / "state/numd").iterdir())) == 3


@pytest.mark.parametrize("why", ["--state-dir none", "port 0"])
def test_a_daemon_that_keeps_nothing_says_so(start_daemon, address, home, capfd, why):
    flags = ("--listen", address, "--state-dir", "none") if "none" in why else ()
    daemon = start_daemon(*flags, bare=True)
    assert f"keeping no state ({why}" in capfd.readouterr().err
    furnish(daemon.client("lab"))
    daemon.stop()
    log = await_log(capfd, "discarding the client lab")
    assert "buffers 1, optimizers 1, pruners 1" in log
    assert not (home / ".local").exists()


def test_a_directory_that_was_removed_is_made_again(start_box, address, home):
    box = start_box("--listen", address, bare=True)
    box.client("a").put("x", [7])
    box.client("a").snapshot()
    shutil.rmtree(home / ".local")
    box.daemon.stop()
    assert "written under tokens" in refusal_to_start("--listen", address)
    box.daemon.start()
    assert box.client("a").get("x") == [7]


def test_a_home_that_cannot_be_written_stops_the_start(address, home):
    (home / ".local").write_text("")
    told = refusal_to_start("--listen", address)
    assert f"{home}/.local/state" in told and "Give --state-dir" in told


@pytest.mark.parametrize("tokens_come", ["at the start", "with a reload"])
def test_state_written_under_tokens_is_not_served_without_them(
    start_box, start_daemon, address, home, tokens_come
):
    box = start_box(
        "--listen", address, clients=CLIENTS if "start" in tokens_come else {}, bare=True
    )
    box.reload(CLIENTS)
    box.client("a").put("secret", [7])
    box.daemon.stop()

    assert "written under tokens" in refusal_to_start("--listen", address)
    box.daemon.start()
    with numd.Client(box.daemon.url, token=TOKENS["a"]) as client:
        assert client.get("secret") == [7]
    box.daemon.stop()

    (marker,) = home.rglob("written-under-tokens")
    marker.unlink()
    assert start_daemon("--listen", address, bare=True).client("a").get("secret") == [7]
