"""The benchmark has a case for all that the daemon computes, and its checks can fail."""

import dataclasses
import json
import math
import sys
import urllib.request

import pytest
import torch
from daemons import BUILD, ROOT, Daemon

pytest.importorskip("bitsandbytes")
sys.path.append(str(ROOT / "tests/bench"))

from suite import gaps
from suite.cases import CASES, subject
from suite.contests import Disagreement, contest
from suite.draws import SIZES, Draw
from suite.interfaces import INTERFACES, connect


@pytest.fixture(scope="module")
def connected():
    """The benchmark empties the default client, so it gets a daemon of its own."""
    daemon = Daemon()
    with connect(daemon.url, BUILD) as connections:
        yield connections
    daemon.stop()


def small(connected, key):
    return Draw(key, SIZES[connected.device]["small"], connected.device, {})


def test_every_op_and_algorithm_has_a_case(connected):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    names = set()
    for route, key in [("ops", "ops"), ("optimizers", "algorithms")]:
        with direct.open(f"{connected.client.url}/v1/{route}") as reply:
            names |= {row["name"] for row in json.load(reply)[key]}
    assert set(map(subject, CASES)) == names


def test_every_case_agrees_with_its_peer(connected):
    for case, make in CASES.items():
        problem = make(small(connected, case))
        with contest(connected, INTERFACES["resident"], subject(case), problem) as sides:
            assert problem.library in sides.peers


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("case", ["cholesky_solve", "adamw"])
def test_every_interface_gives_a_row(connected, case, interface):
    row = gaps.measure(connected, gaps.Trial(case, "small", interface), small(connected, case), 0)
    assert row.ours > 0 and row.theirs > 0 and not connected.client.buffers()


@pytest.mark.parametrize("factor", [1.001, math.nan])
def test_a_wrong_result_is_a_failure(connected, factor):
    call = CASES["mul"](small(connected, "mul"))
    wrong = dataclasses.replace(call, peer=lambda a, b: {"y": a * b * factor})
    with pytest.raises(Disagreement), contest(connected, INTERFACES["numpy"], "mul", wrong):
        pass


def test_a_key_decides_the_problem(connected):
    first, again, other = (CASES["cholesky"](small(connected, key)).inputs["a"] for key in "aab")
    assert torch.equal(first, again) and not torch.equal(first, other)
