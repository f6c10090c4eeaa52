"""Steps that a gate holds, with the test in the part of the trainer's stream."""

import json
import mmap
import os
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numd._mapping import redeem
from owners import Owner
from snapshot_files import wait_until

CLOSED = 0x40000000
MOMENT_SECONDS = 0.1


class Trainer(Owner):
    """Each of its steps takes the gradient from every weight."""

    def __init__(self, daemon, client):
        super().__init__(daemon, client.name)
        self.reader = client
        self.hold()
        self.expect("PUT", "optimizers/sgd/owner")
        client.put("w", np.zeros(4, np.float32))
        self.expect("PUT", "optimizers/sgd", {"algorithm": "sgd", "lr": 1, "params": ["w"]})
        self.open_gate()

    def open_gate(self):
        opened = self.expect("PUT", "optimizers/sgd/gate").json
        descriptor, lease = redeem(opened["socket"], opened["ticket"])
        self.page = mmap.mmap(descriptor, 4096)
        (self.thread,) = struct.unpack_from("I", self.page, 12)
        os.close(descriptor)
        lease.close()

    def queue(self, number, gradient=1.0, **more):
        body = {"grads": {"w": [gradient] * 4}, **more}
        return self.ask("POST", "optimizers/sgd/step", json.dumps(body), gate=number)

    def signal(self, number):
        self.page[:8] = struct.pack("Q", number)

    def has_passed(self, number):
        """What a stream waits for."""
        return struct.unpack_from("Q", self.page, 8)[0] >= self.thread << 32 | number

    def outcome(self, number):
        wait_until(lambda: self.has_passed(number))
        done, _, status = struct.unpack_from("III", self.page, 8)
        return (status, json.loads(self.page[20:].partition(b"\0")[0])) if done == number else None

    @property
    def is_closed(self):
        return struct.unpack_from("I", self.page, 12)[0] == CLOSED

    @property
    def weight(self):
        """As another process sees it."""
        return float(self.reader.get("w")[0])


@pytest.fixture
def trainer(daemon, client):
    made = Trainer(daemon, client)
    yield made
    made.signal(2**32)
    made.leave()
    made.die()


def test_a_step_waits_for_its_signal_and_holds_nobody_up(trainer):
    assert trainer.queue(1, 2.0).status == 202
    time.sleep(MOMENT_SECONDS)
    assert trainer.weight == 0 and not trainer.has_passed(1)
    trainer.signal(1)
    assert trainer.outcome(1) == (200, {"step": 1, "applied": True, "grad_norm": 4})
    assert trainer.weight == -2


def test_the_owners_next_request_follows_the_step(trainer):
    trainer.queue(1)
    with ThreadPoolExecutor() as threads:
        described = threads.submit(trainer.expect, "GET", "optimizers/sgd")
        time.sleep(MOMENT_SECONDS)
        trainer.signal(1)
        assert described.result().json["step"] == 1


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ({"lr": -1}, "bad_argument"),
        ({"step": 3}, "step_mismatch"),
        ({"grads": {"w": [1, 2]}}, "bad_argument"),
        ({"grads": {"w": {"buffer": "none"}}}, "not_found"),
        ({"return": "params"}, "bad_request"),
        ({"worker": 0}, "bad_request"),
    ],
    ids=str,
)
def test_what_can_be_foreseen_is_refused_at_once(trainer, more, code):
    assert trainer.queue(1, **more).code == code
    trainer.signal(1)
    assert trainer.expect("GET", "optimizers/sgd").json["step"] == 0


def test_a_lack_of_memory_is_refused_at_once(start_daemon):
    daemon = start_daemon("--memory", "16MiB")
    with daemon.client() as client:
        trainer = Trainer(daemon, client)
        trainer.signal(1)
        for name in ("big", "big.grad"):
            client.zeros(name, [1_500_000], "f32")
        groups = [{"params": ["w", "big"], "momentum": 0}]
        trainer.expect("PUT", "optimizers/sgd/groups", {"groups": groups})
        refusal = trainer.queue(1, grads={"big": {"buffer": "big.grad"}}, momentum=0.9)
        trainer.die()
        assert refusal.code == "quota_exceeded"


def test_only_the_owner_has_a_gate(trainer, daemon):
    other = Owner(daemon, trainer.client)
    assert other.ask("PUT", "optimizers/sgd/gate").code == "conflict"
    assert other.ask("POST", "optimizers/sgd/step", {"grads": {}}, gate=1).code == "in_use"
    other.leave()


@pytest.mark.parametrize("seed", range(3))
def test_any_course_of_steps_applies_each_finite_one_once(trainer, seed):
    draw, number, taken = random.Random(seed), 0, 0
    for _ in range(12):
        if draw.random() < 0.2:
            trainer.open_gate()
            number = 0
        number += draw.randint(1, 3)
        is_finite, is_early = draw.random() < 0.7, draw.random() < 0.5
        if is_early:
            trainer.signal(number)
        for _ in range(draw.randint(1, 2)):
            assert trainer.queue(number, 1.0 if is_finite else "NaN", step=taken + 1).status == 202
        if not is_early:
            assert trainer.queue(number + 1).code == "conflict"
            trainer.signal(number)
        status, reply = trainer.outcome(number)
        taken += is_finite
        assert status == 200 if is_finite else reply["error"]["code"] == "non_finite_gradient"
        assert trainer.weight == -taken
        assert number == 1 or trainer.queue(number - 1).code == "conflict"


def test_a_dead_trainers_step_is_dropped(daemon, client):
    trainer = Trainer(daemon, client)
    trainer.queue(1)
    trainer.die()
    wait_until(lambda: trainer.is_closed)
    trainer.signal(1)
    assert trainer.outcome(1) is None and trainer.weight == 0


def test_a_killed_daemon_lets_the_stream_go_on(start_daemon):
    daemon = start_daemon()
    with daemon.client() as client:
        trainer = Trainer(daemon, client)
        trainer.queue(1)
        daemon.kill()
        assert trainer.outcome(1) is None and trainer.has_passed(2**32 - 1)
        trainer.die()


def test_a_stop_waits_for_a_step_that_it_has_accepted(keeping):
    daemon = keeping()
    with daemon.client() as client:
        trainer = Trainer(daemon, client)
        trainer.queue(1)
        daemon.terminate()
        wait_until(lambda: trainer.queue(1).status == 503)
        time.sleep(MOMENT_SECONDS)
        trainer.signal(1)
        assert daemon.wait(60) == 0
        assert trainer.outcome(1)[0] == 200 and trainer.is_closed
        daemon.start()
        client.accept_restart()
        assert trainer.weight == -1
        trainer.die()
