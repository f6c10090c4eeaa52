"""Memory is handed out uncleared, so whatever is sent, mapped or saved must have been written."""

from cases import CASES, OPS, SNAPSHOT
from faulty import Request

CANARIES = (0xA5, 0x3C)


def all_that_leaves(rig, case):
    rig.begin(case)
    for request in case.others:
        rig.prepare(request)
    reply = rig.call(case)
    assert 200 <= reply.status < 300, reply
    rig.watcher.expect(SNAPSHOT)
    holdings = rig.holdings(case)
    rig.end()
    return reply.comparable(), holdings


def test_no_earlier_owners_bytes_leave_the_daemon(start_rig):
    """Comparing two daemons finds a single byte, and one that has been through arithmetic."""
    rigs = [start_rig(f"state{byte}", canary=byte) for byte in CANARIES]
    for name, case in CASES.items():
        first, second = (all_that_leaves(rig, case) for rig in rigs)
        assert first == second, name
        assert r"\xa5" * 4 not in repr(first), name


def test_nor_do_they_leave_by_a_host_call(start_rig):
    rigs = [start_rig(f"state{byte}", "--max-host-call", "64KiB", canary=byte) for byte in CANARIES]
    for op, (_, call) in OPS.items():
        first, second = (rig.victim.expect(Request(f"POST /v1/ops/{op}", call)) for rig in rigs)
        assert first == second, op
