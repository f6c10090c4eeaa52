"""Memory is handed out uncleared, so whatever is sent, mapped or saved must have been written."""

from cases import CASES, SNAPSHOT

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
