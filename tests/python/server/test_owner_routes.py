"""Who may use a name, and what goes when its owner does."""

import random
from contextlib import closing

import numpy as np
import pytest
from owners import HOST, PROCESS, Owner
from snapshot_files import crash, path_of, wait_until
from tenants import answer_of

CLAIM = "optimizers/adam/owner"


def define(owner, name="adam"):
    owner.expect("PUT", f"buffers/torch/{name}/w", b"[1, 2]", dtype="f32")
    owner.expect("PUT", f"buffers/torch/{name}/w.grad", b"[1, 1]", dtype="f32")
    definition = {"algorithm": "adam", "params": [f"torch/{name}/w"]}
    owner.expect("PUT", f"optimizers/{name}", definition)


def holdings(owner):
    return [each["name"] for each in owner.expect("GET", "buffers").json["buffers"]]


def test_others_cannot_claim_or_change_what_is_owned(daemon, client):
    owner, other = Owner(daemon, client.name), Owner(daemon, client.name)
    owner.expect("PUT", CLAIM)
    define(owner)
    state = owner.expect("GET", "optimizers/adam/state").body
    for request in [
        ("PUT", CLAIM),
        ("POST", "optimizers/adam/step"),
        ("PUT", "optimizers/adam", {"algorithm": "adam", "params": ["torch/adam/w"], "lr": 9}),
        ("PUT", "optimizers/adam/groups", {"groups": [{"params": ["torch/adam/w"]}]}),
        ("PUT", "optimizers/adam/state", state),
        ("DELETE", "optimizers/adam"),
        ("DELETE", "runs/adam"),
    ]:
        error = other.ask(*request).json["error"]
        assert (error["code"], error["host"], error["process"]) == ("in_use", HOST, PROCESS)
        assert f"process {PROCESS} on {HOST}" in error["message"]
    other.expect("DELETE", CLAIM)
    assert other.expect("GET", "optimizers/adam/state").body == state
    assert other.listing()["adam"]["owner"] == {"host": HOST, "process": PROCESS, "silent": False}

    owner.expect("POST", "optimizers/adam/step")
    owner.leave()
    assert other.expect("POST", "optimizers/adam/step").json["step"] == 2
    other.leave()


def test_a_death_frees_what_is_temporary_and_leaves_what_is_named(start_daemon):
    daemon = start_daemon()
    owner, other = Owner(daemon), Owner(daemon)
    owner.hold()
    owner.expect("PUT", CLAIM)
    owner.expect("PUT", "optimizers/brief/owner", temporary=True)
    owner.open().expect("PUT", "buffers/runs/run/scratch", b"[0]")
    for name in ("adam", "brief"):
        define(owner, name)
    owner.die()
    other.expect("PUT", CLAIM)
    wait_until(lambda: holdings(other) == ["torch/adam/w", "torch/adam/w.grad"])
    wait_until(lambda: list(other.listing()) == ["adam"])


def test_an_owner_whose_connection_is_cut_and_comes_back_loses_nothing(start_daemon):
    owner, witness = Owner(daemon := start_daemon()), Owner(daemon)
    for each, name in ((owner, "adam"), (witness, "witness")):
        each.hold()
        each.expect("PUT", f"optimizers/{name}/owner", temporary=True)
        define(each, name)
    owner.die()
    owner.hold()
    witness.die()
    wait_until(lambda: "witness" not in owner.listing())
    assert not owner.listing()["adam"]["owner"]["silent"]
    owner.die()


def relayed_owner(daemon, name):
    """An owner of a temporary optimizer, whose held request seems to come through a relay."""
    owner = Owner(daemon)
    owner.expect("PUT", f"optimizers/{name}/owner", temporary=True)
    define(owner, name)
    owner.hold(port=1)
    return owner


def test_a_hang_up_through_a_relay_frees_nothing_at_first(start_daemon):
    daemon = start_daemon()
    owner, other, witness = (relayed_owner(daemon, name) for name in ("adam", "other", "w"))
    witness.hold(port=1, exiting=True)
    for each in owner, other, witness:
        each.die()
    wait_until(lambda: "w" not in owner.listing())
    assert owner.listing()["adam"]["owner"]["silent"] and "other" in owner.listing()
    owner.hold(port=1)
    Owner(daemon).expect("PUT", "optimizers/direct/owner")
    assert "other" in owner.listing()
    (rerun := Owner(daemon)).hold(port=1)
    rerun.expect("PUT", "optimizers/rerun/owner")
    assert holdings(owner) == ["torch/adam/w", "torch/adam/w.grad"]
    rerun.die()
    owner.die()


def test_an_owner_that_stays_cut_off_ends_after_the_timeout(start_daemon):
    owner = relayed_owner(start_daemon("--owner-timeout", "2"), "adam")
    owner.die()
    wait_until(lambda: not holdings(owner))


def test_a_stop_hands_over_the_claims_of_an_owner_that_is_cut_off(keeping):
    owner = relayed_owner(daemon := keeping(), "adam")
    owner.die()
    wait_until(lambda: owner.listing()["adam"]["owner"]["silent"])
    daemon.restart()
    owner.expect("PUT", CLAIM, since=owner.instance)
    assert len(holdings(owner)) == 2


def test_silence_frees_nothing_until_somebody_takes_over(start_daemon):
    daemon = start_daemon("--owner-timeout", "1")
    owner = Owner(daemon)
    owner.expect("PUT", CLAIM, temporary=True)
    define(owner)
    owner.open(body={"optimizers": ["adam"]}).take(1)

    def fall_silent():
        wait_until(lambda: owner.describe()["owner"]["silent"])

    fall_silent()
    owner.open(since=owner.instance).take(2)
    assert len(holdings(owner)) == 2
    fall_silent()
    Owner(daemon).open()
    assert holdings(owner) == []
    assert owner.ask("PUT", "runs/run", since=owner.instance).code == "changed"
    assert owner.try_take(3).code in ("in_use", "changed")
    assert owner.steps() == [1, 2]


def test_a_long_silence_ends_the_owner(start_daemon):
    owner = Owner(start_daemon("--owner-timeout", "1", "--owner-ttl", "1"))
    owner.expect("PUT", CLAIM, temporary=True)
    define(owner)
    wait_until(lambda: not holdings(owner))
    assert owner.ask("PUT", CLAIM).code == "not_found"


def test_a_stop_is_announced_and_hands_the_claims_over(keeping, tmp_path):
    daemon = keeping()
    owner = Owner(daemon)
    owner.hold()
    owner.expect("PUT", CLAIM, temporary=True)
    define(owner)
    owner.open().expect("PUT", "buffers/runs/run/scratch", b"[0]")
    owner.expect("POST", "optimizers/adam/step")
    owner.flush()
    assert not path_of(tmp_path, "alice").exists()

    first = owner.instance
    daemon.restart()
    with closing(owner.held):
        assert "stopping" in answer_of(owner.held.getresponse()).json["error"]["message"]
    daemon.restart()
    owner.renew()
    owner.expect("PUT", CLAIM, since=first)
    owner.open(since=first)
    assert owner.expect("POST", "optimizers/adam/step").json["step"] == 2
    assert holdings(owner) == ["torch/adam/w", "torch/adam/w.grad"]

    # The snapshot still has the claim, but not the second step.
    crash(daemon)
    assert owner.ask("PUT", CLAIM, since=owner.instance).code == "restarted"
    owner.leave()
    assert holdings(owner) == []


def test_an_owner_that_died_while_the_daemon_was_down_keeps_nobody_out(keeping):
    owner = Owner(daemon := keeping())
    owner.expect("PUT", CLAIM, temporary=True)
    define(owner)
    owner.open(body={"optimizers": ["adam"]})
    daemon.restart()
    assert holdings(Owner(daemon).open()) == []


def test_a_run_whose_owner_ended_with_the_daemon_soon_leaves_the_device(keeping):
    daemon = keeping("--owner-timeout", "2")
    asleep = Owner(daemon)
    asleep.expect("PUT", "optimizers/asleep/owner", temporary=True)
    define(asleep, "asleep")
    asleep.open("other", {"optimizers": ["asleep"]})
    wait_until(lambda: "asleep" in asleep.listing())
    owner = Owner(daemon)
    owner.expect("PUT", CLAIM, temporary=True)
    define(owner)
    owner.open(body={"optimizers": ["adam"]}).take(1)
    daemon.restart()
    wait_until(lambda: holdings(owner) == ["torch/asleep/w", "torch/asleep/w.grad"])
    owner.expect("DELETE", "runs/asleep")
    assert (holdings(owner), owner.steps()) == ([], [1])


def test_removing_a_named_optimizer_frees_its_buffers(daemon, client):
    client.put("w", np.ones(3, np.float32))
    client.put("w.grad", np.ones(3, np.float32))
    client.put("other", np.ones(3, np.float32))
    client.define_optimizer("raw", "sgd", ["w"])
    define(owner := Owner(daemon, client.name))
    assert owner.listing()["adam"]["device_bytes"] == 4 * 2 * 4
    for name in ("adam", "raw"):
        owner.expect("DELETE", f"runs/{name}")
        assert owner.ask("DELETE", f"runs/{name}").code == "not_found"
    assert holdings(owner) == ["other"]
    owner.leave()


@pytest.mark.parametrize(
    ("path", "query", "words"),
    [
        ("owners/a.b", {}, "owner name"),
        ("owners/a", {"host": "x\ny"}, "printable"),
        ("owners/a", {"host": "x" * 200}, "printable"),
        ("runs/..", {}, "run name"),
        ("runs/a@1", {}, "run name"),
        ("runs/a", {"rank": -1}, "rank"),
        (CLAIM, {"temporary": True, "worker": 0}, "workers"),
    ],
)
def test_bad_names_are_refused(daemon, client, path, query, words):
    owner = Owner(daemon, client.name)
    assert words in owner.ask("PUT", path, **query).json["error"]["message"]
    owner.leave()


def test_claims_follow_a_model(daemon, client):
    """Each refused claim waits for a second, so the fence on steps is what is asked instead."""
    chance = random.Random(16)
    owners = [Owner(daemon, client.name) for _ in range(3)]
    claims = set()
    for _ in range(300):
        who, worker = chance.choice(owners), chance.choice([None, 0, 1, 2])
        query = {} if worker is None else {"worker": worker}
        overlapping = {(o, w) for o, w in claims if None in (w, worker) or w == worker}
        if chance.random() < 0.4:
            who.expect("DELETE", CLAIM, **query)
            claims -= {(o, w) for o, w in overlapping if o is who}
        elif all(o is who for o, _ in overlapping):
            assert who.expect("PUT", CLAIM, **query).json["team"] == len(claims - overlapping)
            claims.add((who, worker))
        is_kept_out = claims and all(o is not who for o, _ in claims)
        assert who.ask("POST", "optimizers/adam/step").code == (
            "in_use" if is_kept_out else "not_found"
        )
    for each in owners:
        each.leave()
