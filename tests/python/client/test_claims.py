"""A process's claims on names, and the heartbeat that keeps them."""

import random
import subprocess
import sys
import threading
import time
from contextlib import closing

import numd
import pytest
from daemons import PATIENCE_SECONDS
from numd._owner import Claim
from owners import Owner
from relay import Relay
from snapshot_files import wait_until


def claim_on(client, name):
    """The claim is temporary, so its buffer shows whether the daemon has it."""
    claim = Claim(client, f"/v1/optimizers/{name}/owner", {"temporary": True})
    client.zeros(f"torch/{name}/w", 1)
    return claim


def claimed(client):
    return {buffer.name.split("/")[1] for buffer in client.buffers()}


def heartbeats():
    return {thread for thread in threading.enumerate() if thread.name == "numd-heartbeat"}


@pytest.mark.parametrize("seed", range(3))
def test_a_name_is_held_while_its_newest_claim_lasts(client, seed):
    rng, claims, newest = random.Random(seed), [], {}
    for _ in range(60):
        name, act = rng.choice("abc"), rng.choice(["claim", "fail", "release", "drop"])
        if act == "claim":
            claims.append((name, claim_on(client, name)))
            newest[name] = id(claims[-1][1])
        elif act == "fail":
            claim_on(client, name).undo()
        elif claims:
            name, claim = claims.pop(rng.randrange(len(claims)))
            if newest.get(name) == id(claim):
                del newest[name]
            if act == "release":
                claim.release()
            del claim
        assert claimed(client) == newest.keys()
        assert all(each.superseded == (newest.get(name) != id(each)) for name, each in claims)


def test_one_heartbeat_serves_every_client_of_a_daemon_until_the_last_claim(client, relayed):
    others = heartbeats()
    claims = [claim_on(client, "a"), claim_on(relayed, "b")]
    (thread,) = heartbeats() - others
    client.close()
    del claims[0]
    assert thread.is_alive()
    del claims[0]
    thread.join(PATIENCE_SECONDS)
    assert not thread.is_alive()


def test_a_claim_outlasts_timeouts_and_cut_connections(start_daemon):
    daemon = start_daemon("--owner-timeout", "1", "--owner-ttl", "1")
    client = daemon.client()
    with closing(Relay(daemon)) as relay:
        claim = claim_on(numd.Client(relay.url, client=client.name), "a")
        for renewals in (3, 6, 9):
            wait_until(lambda count=renewals: relay.count("wait=true") >= count)
            relay.hang_up()
        assert claim.carry_on(lambda: claimed(client), pytest.fail) == {"a"}
        assert relay.count("since=") == 1


def test_a_claim_that_was_dropped_while_the_daemon_was_away_is_released(keeping):
    daemon = keeping()
    client = daemon.client()
    kept, dropped = claim_on(client, "kept"), claim_on(client, "dropped")
    daemon.stop()
    del dropped
    daemon.start()
    reattached = []
    for _ in range(2):
        kept.carry_on(client.info, lambda: reattached.append(True))
    assert reattached == [True]
    wait_until(lambda: claimed(client) == {"kept"})


def test_a_clean_stop_is_remembered_once_the_heartbeat_has_found_the_next_daemon(
    keeping, monkeypatch
):
    def refused_just_before_the_start():
        monkeypatch.undo()
        daemon.start()
        instance = daemon.client().instance()
        wait_until(lambda: heartbeat.instance == instance)
        raise numd.ConnectionFailed("no daemon is up")

    daemon = keeping()
    client = daemon.client()
    claim = claim_on(client, "a")
    heartbeat = claim._owner.heartbeat
    daemon.stop()
    monkeypatch.setattr(heartbeat, "revive", refused_just_before_the_start)
    monkeypatch.setattr(claim, "confirm", lambda: None)
    assert claim.carry_on(lambda: claimed(client), None) == {"a"}


def test_a_claim_outlasts_a_relay_that_is_down_for_a_while(start_daemon):
    client = (daemon := start_daemon()).client()
    with closing(Relay(daemon)) as relay:
        claim = claim_on(numd.Client(relay.url, client=client.name), "a")
        witness = Owner(daemon, client.name)
        witness.expect("PUT", "optimizers/witness/owner", temporary=True)
        client.zeros("torch/witness/w", 1)
        witness.hold()
        relay.is_down = True
        relay.hang_up()
        time.sleep(0.1)
        witness.die()
        wait_until(lambda: "witness" not in claimed(client))
        relay.is_down = False
        assert claim.carry_on(lambda: claimed(client), pytest.fail) == {"a"}


def test_a_process_that_exits_behind_a_relay_is_not_waited_for(start_daemon):
    client = (daemon := start_daemon("--owner-timeout", "600")).client()
    script = (
        "import numd, numd._owner, sys; client = numd.Client(sys.argv[1], client=sys.argv[2]); "
        "claim = numd._owner.Claim(client, '/v1/optimizers/a/owner', {'temporary': True}); "
        "client.zeros('torch/a/w', 1)"
    )
    with closing(Relay(daemon)) as relay:
        subprocess.run([sys.executable, "-c", script, relay.url, client.name], check=True)
        wait_until(lambda: not claimed(client))
