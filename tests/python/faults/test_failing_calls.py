"""Each allocation and file operation of a request fails in turn."""

import itertools
import re

import pytest
from cases import CASES, DISK_CASES, LITTLE_HOST_MEMORY, OPS, TAKEN, of_run, take
from snapshot_files import wait_until


def test_every_route_and_op_has_a_case(start_rig):
    watcher = start_rig().watcher
    assert sorted(op["name"] for op in watcher.expect("GET /v1/ops").json()["ops"]) == sorted(OPS)
    lines = [case.request.line.partition("?")[0] for case in CASES.values()]
    routes = watcher.expect("GET /test/routes").json()
    assert "POST /v1/ops/*" in routes
    for route in routes:
        pattern = route.replace("*", ".+").replace("{name}", "[^/]+")
        assert any(re.fullmatch(pattern, line) for line in lines), f"no case calls {route}"


class Trial:
    """What a case does when nothing fails, and how it compares when something does."""

    def __init__(self, rig, case):
        self.rig, self.case = rig, case
        self.idle = rig.ledger()
        rig.begin(case)
        self.before = rig.holdings(case)
        self.reply, _ = self.call()
        assert 200 <= self.reply.status < 300, self.reply
        self.after = rig.holdings(case)
        rig.end()
        rig.await_ledger(self.idle)

    def call(self, number=0, lasting=False):
        for request in self.case.others:
            self.rig.prepare(request)
        self.rig.arm(number, lasting)
        return self.rig.call(self.case), self.rig.arm(0)

    def check_done(self, reply):
        assert reply.comparable() == self.reply.comparable()
        assert self.rig.holdings(self.case) == self.after

    def check_refused(self, reply, failed, ledger):
        assert reply.status in (429, 503, 507), reply
        error = reply.json()["error"]
        assert error if " /v2" in self.case.request.line else error["message"]
        if self.case.mending:
            return self.check_mended()
        seen, files = self.rig.holdings(self.case)
        assert seen == self.before[0]
        # The directory is flushed last, when the file has already been replaced or removed.
        assert files == self.before[1] or (failed == "fsync" and files == self.after[1])
        if ledger and not self.case.others and not self.case.keeps_spares:
            self.rig.await_ledger(ledger)
        self.check_done(self.call()[0])

    def check_mended(self):
        for request in self.case.mending:
            self.rig.prepare(request)
        reply, _ = self.call()
        # A run's folder is removed last. If that fails, the empty run is soon forgotten.
        is_gone = reply.status == 404 and self.case.request.line.startswith("DELETE /v1/runs/")
        self.check_done(self.reply if is_gone else reply)

    def run(self, number, lasting):
        """Gives the function that failed, or "" if the request makes fewer calls."""
        rig, case = self.rig, self.case
        rig.begin(case)
        ledger = rig.ledger() if case.setup else self.idle
        reply, failed = self.call(number, lasting)
        if lasting:
            rig.remove_partial_files()
        try:
            if reply.status == 0 and case.mending and rig.holdings(case) != self.after:
                self.check_mended()
            elif reply.status == 0:  # there was no memory to say which of the two it was
                assert failed
                seen, files = rig.holdings(case)
                assert seen in (self.before[0], self.after[0])
                assert files in (self.before[1], self.after[1])
            elif reply.status < 300:
                self.check_done(reply)
            else:
                self.check_refused(reply, failed, ledger)
            rig.end()
            rig.await_ledger(self.idle)
        except AssertionError as error:
            raise AssertionError(f"call {number}, {failed}, {lasting=}: {reply}") from error
        return failed

    def run_all(self):
        for lasting in (False, True):
            failures = (self.run(n, lasting) for n in itertools.count(1, self.case.stride))
            assert len(list(itertools.takewhile(bool, failures))) >= 3


@pytest.mark.parametrize("name", CASES)
def test_a_request_takes_effect_whole_or_not_at_all(start_rig, name):
    """The daemon's exit status shows what LeakSanitizer finds, in a build that has it."""
    Trial(start_rig(), CASES[name]).run_all()


@pytest.mark.parametrize("name", DISK_CASES)
def test_so_does_one_for_a_checkpoint_that_is_only_on_the_disk(start_rig, name):
    rig, case = start_rig("state", *LITTLE_HOST_MEMORY), DISK_CASES[name]
    rig.begin(case)
    [kept] = rig.watcher.expect("GET /v1/runs/r").json()["checkpoints"]
    assert (kept["memory"], kept["disk"]) == (False, True)
    rig.end()
    Trial(rig, case).run_all()


def test_a_checkpoint_that_fails_after_the_reply_is_reported_and_costs_no_other(start_rig):
    rig, case = start_rig(), of_run(take(2, "&disk=true"), *TAKEN)
    idle, outcomes = rig.ledger(), set()

    def outcome():
        run = rig.watcher.expect("GET /v1/runs/r").json()
        newest = run["checkpoints"][-1]
        if "error" in run:
            return "not written" if newest["step"] == 2 else "not copied"
        return "written" if newest["step"] == 2 and newest["disk"] else None

    for number in itertools.count(1):
        rig.begin(case)
        first = rig.watcher.expect("GET /v1/runs/r/checkpoint")
        rig.arm(number)
        if rig.call(case).status == 200:
            wait_until(outcome)
            outcomes.add(outcome())
        failed = rig.arm(0)
        assert rig.watcher.expect("GET /v1/runs/r/checkpoint?step=1") == first, number
        rig.end()
        rig.await_ledger(idle)
        if not failed:
            break
    assert {"written", "not written"} <= outcomes
