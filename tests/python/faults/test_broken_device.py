"""After a fault the device's memory cannot be trusted, so the last snapshot must stay as it is."""

import pytest
from cases import CASES, SNAPSHOT, step
from faulty import PATIENCE_SECONDS, Request


@pytest.mark.parametrize("then", ["nothing", "snapshot", "sigterm"])
def test_a_fault_ends_the_daemon_and_a_restart_restores(start_rig, then):
    case = CASES["step"]
    rig = start_rig()
    rig.begin(case)
    rig.watcher.expect(SNAPSHOT)
    saved, files = rig.holdings(case), rig.files()
    rig.watcher.expect(step())
    assert rig.holdings(case) != saved

    rig.watcher.expect("POST /test/break")
    if then == "sigterm":
        rig.daemon.process.terminate()
    if then == "snapshot":
        assert rig.victim.send(SNAPSHOT).status in (0, 503)
    assert rig.watcher.send(Request("GET /readyz")).status in (0, 503)
    assert rig.daemon.wait(PATIENCE_SECONDS) == 1
    assert rig.files() == files

    again = start_rig()
    again.watcher.client = rig.watcher.client
    assert again.holdings(case) == saved
