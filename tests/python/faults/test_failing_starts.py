"""Each allocation and file operation fails in turn where no request is to blame: in starting, in
stopping and in rereading the config."""

import itertools
import json
import signal

import pytest
from cases import OPEN, OWNER, SNAPSHOT, STATE, TAKEN, TRAINED, Case, W, take
from faulty import PATIENCE_SECONDS, Line, Request
from snapshot_files import await_log

EXPORT = "GET /v1/runs/r/checkpoint?part=model"
HOLDING = Case(SNAPSHOT, (OWNER, *TAKEN, Request("DELETE /v1/owners/me")), (*STATE, EXPORT))
INFO = "GET /v1/info"


def test_a_start_restores_all_or_keeps_the_snapshot(start_rig, start_faulty):
    rig = start_rig()
    rig.begin(HOLDING)
    rig.watcher.expect(SNAPSHOT)
    held, files = rig.holdings(HOLDING), rig.files()
    rig.daemon.stop()

    outcomes = set()
    # On a card a start takes seconds, and makes twice the calls.
    for number in itertools.count(1, 1 if rig.daemon.backend == "cpu" else 11):
        try:
            daemon = start_faulty("--state-dir", rig.folder, fail_at=number)
        except pytest.fail.Exception as failure:
            assert "(exit status 1)" in failure.msg, number
            outcomes.add("no start")
        else:
            rig.close()
            rig.watcher.url = daemon.url
            reply = rig.watcher.send(Request("POST /test/arm"))
            if reply.status != 200 or not reply.json():
                break  # the start made fewer calls
            if rig.watcher.send(Request(INFO)).status == 503:
                outcomes.add("refused")
            else:
                assert rig.holdings(HOLDING) == held, number
            daemon.stop()
        assert rig.files() == files, number
    assert outcomes == {"no start", "refused"}


def stop_failing(rig, number):
    """The exit status, when that call and all later ones fail."""
    rig.arm(number, lasting=True)
    rig.daemon.process.send_signal(signal.SIGTERM)
    rig.daemon.process.send_signal(signal.SIGINT)  # or it would try for ever
    status = rig.daemon.wait(PATIENCE_SECONDS)
    assert status in (0, 1), number
    return status


def test_a_stop_saves_all_or_says_that_it_did_not(start_rig):
    for number in itertools.count(1):
        rig = start_rig(f"state{number}")
        rig.begin(Case(SNAPSHOT, (W, SNAPSHOT)))
        files = rig.files()
        rig.watcher.expect("PUT /v1/buffers/w", [7])
        held = rig.holdings(HOLDING)[0]
        status = stop_failing(rig, number)
        rig.remove_partial_files()
        replaced = rig.files() != files
        if replaced:
            again = start_rig(f"state{number}")
            again.watcher.client = rig.watcher.client
            assert again.holdings(HOLDING)[0] == held, number
        if status == 0:
            break
    assert number > 5 and replaced


def test_a_stop_writes_a_checkpoint_or_says_that_it_did_not(start_rig):
    for number in itertools.count(1):
        rig = start_rig(f"state{number}")
        rig.begin(Case(SNAPSHOT, (OWNER, *TRAINED, OPEN, take(1, "&wait=true&disk=false"))))
        held = rig.watcher.expect(EXPORT)
        status = stop_failing(rig, number)
        if status == 0 or list(rig.folder.glob("runs/*/r/*.safetensors")):
            again = start_rig(f"state{number}")
            again.watcher.client = rig.watcher.client
            assert again.watcher.expect(EXPORT) == held, number
        if status == 0:
            break
    assert number > 5


def test_a_reload_takes_the_new_tokens_or_keeps_the_old(start_faulty, tmp_path, capfd):
    config = tmp_path / "config.json"

    def issue(number):
        token = f"token-{number:020}"
        config.write_text(json.dumps({"clients": {"default": {"token": token, "memory": "1MiB"}}}))
        return Request(INFO, None, {"Authorization": f"Bearer {token}"})

    old = issue(0)
    daemon = start_faulty("--config", config)
    line = Line(daemon.url)
    for number in itertools.count(1):
        new = issue(number)
        capfd.readouterr()
        line.expect(f"POST /test/arm?at={number}")
        daemon.process.send_signal(signal.SIGHUP)
        await_log(capfd, str(config))  # Either outcome is logged.
        failed = line.expect("POST /test/arm").json()
        statuses = line.send(old).status, line.send(new).status
        assert statuses == ((200, 401) if failed else (401, 200)), (number, failed)
        if not failed:
            break
    assert number > 5
