"""kill -9 at random moments, run again, and end with the bits of a script that has no Run."""

import itertools
import random
import time

import numd
import pytest
from daemons import BACKEND
from run_scripts import team_script, whole_script

pytestmark = pytest.mark.large

KILLS = 100 if BACKEND == "cpu" else 12  # Each process takes seconds to start CUDA.
TEAM_KILLS = 6 if BACKEND == "cpu" else 2


def pace_of(process, steps):
    """Its seconds until the first iteration, and for each one. They only spread the kills out."""
    began = time.monotonic()
    process.reach(0)
    first = time.monotonic()
    process.reach(steps - 1)
    return first - began, (time.monotonic() - first) / steps


@pytest.mark.parametrize("transport", ["map", "send"])
def test_a_lone_trainer(processes, start_daemon, device, transport):
    settings = {"url": start_daemon().url, "client": "kills", "device": device, "epochs": 8}

    def start(name):
        return processes.start(whole_script, transport=transport, name=name, **settings)

    expected = start(None).result()
    unbroken = start("unbroken")
    startup, iteration = pace_of(unbroken, 40)
    assert unbroken.result() == expected
    rng, kills, resumed_from = random.Random(transport), 0, set()
    for name in (f"run{number}" for number in itertools.count()):
        while True:
            trainer = start(name)
            if kills < KILLS:
                if rng.random() < 0.25:
                    time.sleep(rng.uniform(0.3, 1.2) * startup)
                elif trainer.reach(0) and trainer.reach(trainer.steps[0] + rng.randrange(5)):
                    time.sleep(rng.uniform(0, 2) * iteration)
                if trainer.kill():
                    kills += 1
                    resumed_from.update(trainer.steps[:1])
                    continue
            assert trainer.result() == expected
            break
        if kills == KILLS:
            break
    assert len(resumed_from) > 2


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_two_ranks_on_two_daemons(processes, start_daemon, device, tmp_path, style):
    folders = [tmp_path / f"state{rank}" for rank in (0, 1)]
    daemons = [start_daemon("--state-dir", each, "--snapshot-interval", "1") for each in folders]
    lives = itertools.count()

    def start(name):
        settings = {"client": "kills", "device": device, "style": style, "name": name, "epochs": 12}
        settings["rendezvous"] = tmp_path / f"rendezvous{next(lives)}"
        return [
            processes.start(team_script, rank=r, url=daemons[r].url, **settings) for r in (0, 1)
        ]

    unbroken = start(None)
    _, iteration = pace_of(unbroken[0], 72)
    expected = [rank.result()[1] for rank in unbroken]
    rng, reached = random.Random(style), 0
    for kill in range(TEAM_KILLS):
        ranks, victim = start("run"), rng.randrange(2)
        reached += 60 // TEAM_KILLS
        ranks[victim].reach(reached - 3)
        time.sleep(rng.uniform(0, 3) * iteration)
        if kill % 2 == 0:
            daemons[victim].kill()
            daemons[victim].start()
        else:
            ranks[victim].kill()
        outcomes = [rank.finish() for rank in ranks]
        if kill % 2 == 0 and outcomes[victim][0] == "raised":
            assert issubclass(outcomes[victim][1][0], numd.Restarted), outcomes
        assert len({step for rank in ranks for step in rank.steps[:1]}) <= 1, outcomes
    results = [rank.result() for rank in start("run")]
    assert results[0][0] == results[1][0] > 0
    assert [state for _, state in results] == expected
