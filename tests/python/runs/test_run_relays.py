"""A trainer goes on when a proxy or a tunnel between it and its daemon is restarted."""

import random
import threading
from contextlib import closing

import numd
import pytest
from relay import Relay
from run_scripts import Script

TRANSPORTS = ["auto", "send"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_connections_that_are_cut_at_any_point_change_no_bit(relayed, relay, device, transport):
    unbroken = Script(relayed, device, transport=transport).train(60).bits
    script, rng = Script(relayed, device, transport=transport).open(every=1), random.Random(0)
    for step in script.run.steps(60):
        cut = rng.choice([relay.cut_request, relay.cut_reply])
        cut(rng.choice(["/step", "/checkpoints", "/v1/runs", "/v1/"]), after=rng.randrange(500))
        script.iterate(step)
    relay.cut_reply("no request")
    assert script.bits == unbroken
    assert Script(relayed, device, transport=transport).open(resume=True).bits == unbroken


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_trainer_waits_for_a_relay_that_is_down(relayed, relay, device, transport, caplog):
    unbroken = Script(relayed, device, transport=transport).train(6).bits
    script = Script(relayed, device, transport=transport).open().train(3)
    relay.is_down = True
    relay.hang_up()
    threading.Timer(1, setattr, [relay, "is_down", False]).start()
    assert script.train(6).bits == unbroken
    assert caplog.text.count("cannot be reached; waiting") == 1


def test_a_relay_that_stays_down_is_named_as_a_cause(start_daemon, device):
    with closing(Relay(start_daemon("--owner-timeout", "1"))) as relay:
        script = Script(numd.Client(relay.url), device).open().train(3)
    with pytest.raises(numd.ConnectionFailed, match=r"out of reach for 1 s.*proxy or tunnel"):
        script.train(6)


def test_a_request_that_is_cut_every_time_is_given_up(relayed, relay, device):
    script = Script(relayed, device)
    relay.before_request = lambda head: relay.cut_request("/step", after=0)
    with pytest.raises(numd.ConnectionFailed, match="no reply"):
        script.train(1)
