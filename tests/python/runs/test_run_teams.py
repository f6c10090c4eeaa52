"""Ranks agree on their checkpoints, and refuse to start over where that would lose one."""

import itertools
import random
import shutil

import numd
import numd.torch
import pytest
import torch
from numd.torch._runs.cadence import Cadence
from numd.torch._runs.history import Holdings, choose_step
from numd.torch._runs.team import Team
from run_scripts import Holder, Script, join_team, listed_runs, sharded, small_model, team_script


def attempts(report, rendezvous, rank, device, plans):
    """Opens a Run for each plan, and gives its step or its error. `to` is where it stops."""
    join_team(rendezvous, rank)
    outcomes = []
    for plan in plans:
        options = {key: v[rank] if isinstance(v, list) else v for key, v in plan.items()}
        client, to = numd.Client(options.pop("url"), client="team"), options.pop("to", 0)
        log = Holder({"sum": torch.zeros(2, device=device)})
        try:
            run = numd.torch.Run("run", {"log": log}, client=client, **{"every": 2, **options})
        except (numd.Error, TypeError, ValueError) as error:
            outcomes.append(f"{type(error).__name__}: {error}")
            continue
        assert log.state["sum"].tolist() == [run.step * (rank + 1)] * 2
        outcomes.append(run.step)
        for step in run.steps(100):
            log.state["sum"] += rank + 1
            if step >= to:
                break
        run.checkpoints  # noqa: B018 (It waits for the copy.)
    return outcomes


@pytest.fixture
def team(processes, tmp_path, device):
    lives = itertools.count()

    def run(function=attempts, **settings):
        settings |= {"rendezvous": tmp_path / f"rendezvous{next(lives)}", "device": device}
        return [processes.start(function, rank=rank, **settings) for rank in (0, 1)]

    return run


def results(ranks):
    return [rank.result() for rank in ranks]


def test_an_error_on_one_rank_is_raised_on_all(team, start_daemon):
    url = start_daemon().url
    plans = [{"to": 4}, {"config": [None, 1]}, {"every": [2, 3]}, {"every": [2, -1]}, {}]
    plans += [{"from_step": 3}, {"resume": False, "every": None, "to": 20}]
    first, second = results(team(plans=[{"url": url, **plan} for plan in plans]))
    assert first[1].startswith("Conflict: on rank 1: ") and "config is None, not 1" in second[1]
    assert first[2] == second[2] and "rank 0 has every=2 and rank 1 has 3" in first[2]
    assert first[3] == second[3].replace(": ", ": on rank 1: ", 1)
    assert first[4:] == second[4:] == [4, 2, 0]


def test_ranks_must_find_the_daemons_that_they_had(team, start_daemon, device):
    a, b, new = daemons = [start_daemon() for _ in range(3)]
    urls = [[a, b], [b, a], [a, new], [a, new], [a, b]]
    plans = [{"url": [daemon.url for daemon in pair], "to": 4} for pair in urls]
    first, second = results(team(plans=plans))
    assert first == second and first[0::4] == [0, 4]
    assert "its rank 1 is on the daemon that rank 0 uses now" in first[1]
    assert first[2] == first[3] and "the daemon of rank 1 has never had" in first[2]
    assert [len(listed_runs(daemon.client("team"))) for daemon in daemons] == [1, 1, 0]
    with pytest.raises(numd.Conflict, match="has a rank 0, which this script lacks"):
        Script(a.client("team"), device).open()
    Script(new.client("team"), device).open().train(2)
    assert "made by one process" in results(team(plans=[{"url": new.url}]))[0][0]


def test_lost_checkpoints_are_a_conflict_and_young_ones_are_not(team, start_daemon, tmp_path):
    a, b = (start_daemon("--state-dir", tmp_path / folder) for folder in "ab")

    def life(**plan):
        first, second = results(team(plans=[{"url": [a.url, b.url], **plan}]))
        assert first == second
        return first[0]

    def lose_those_of_rank_1():
        b.stop()
        for file in tmp_path.glob("b/runs/team/run@1/*.safetensors"):
            file.unlink()
        b.start()

    assert life(to=2) == 0
    lose_those_of_rank_1()
    assert life(to=2) == 0
    a.restart()
    b.restart()
    assert life(to=4) == 2
    lose_those_of_rank_1()
    assert "no checkpoint in common (rank 0 has [2, 4]; rank 1 has [])" in life()
    b.stop()
    shutil.rmtree(tmp_path / "b")
    b.start()
    assert life(resume=False) == 0


def unreduced(report, rendezvous, rank, device, url):
    join_team(rendezvous, rank)
    model = sharded(small_model().to(device), device)
    run = numd.torch.Run("run", {"model": model}, client=numd.Client(url), every=2)
    for step in run.steps(8):
        model.set_requires_gradient_sync(step % 3 == 2)
        model(torch.randn(2, 4, device=device)).sum().backward()
        if step == 6:
            break
    with pytest.raises(RuntimeError, match="FSDP2 holds gradients"):
        run.checkpoint(7)
    return run.checkpoints


def test_fsdp_checkpoints_wait_for_reduced_gradients(team, start_daemon):
    assert results(team(unreduced, url=start_daemon().url)) == [[3, 6], [3, 6]]


def accumulate(report, rendezvous, rank, device, url, total, resume=None):
    """Gives the steps that it took. Every second one synchronizes."""
    join_team(rendezvous, rank)
    model, taken = sharded(small_model().to(device), device), []
    run = numd.torch.Run("run", {"model": model}, client=numd.Client(url), resume=resume)
    for step in run.steps(total):
        model.set_requires_gradient_sync(step % 2 == 1)
        model(torch.randn(2, 4, device=device)).sum().backward()
        taken.append(step)
    return taken


def test_a_run_that_ended_with_unreduced_gradients_does_not_go_on_unasked(team, start_daemon):
    url = start_daemon().url
    for total, taken in (2, [0, 1]), (3, [2]), (3, []):
        assert results(team(accumulate, url=url, total=total)) == [taken, taken]
    for kind, message in [rank.error() for rank in team(accumulate, url=url, total=4)]:
        assert kind is numd.Conflict and "not reduced" in message
    assert results(team(accumulate, url=url, total=4, resume=True)) == [[3], [3]]


def test_ddp_ranks_can_share_a_daemon(team, client):
    settings = {"url": client.url, "client": client.name, "style": "ddp", "epochs": 2}
    expected = results(team(team_script, **settings, name=None))
    for rank in team(team_script, **settings, name="run", die_at=4):
        assert rank.finish()[0] == "died"
    resumed = results(team(team_script, **settings, name="run"))
    assert resumed == [(3, state) for _, state in expected]


def test_the_chosen_step_is_the_newest_that_all_ranks_hold_from_one_life():
    for seed in range(300):
        rng = random.Random(seed)
        held = [{s: rng.choice("aab") for s in range(6) if rng.random() < 0.7} for _ in range(3)]
        lists = [[{"step": s, "tag": t, "disk": False} for s, t in h.items()] for h in held]
        team = [Holdings(r, (str(r), "c"), True, each, [r], False) for r, each in enumerate(lists)]
        limit = rng.choice([None, 3])
        shared = [s for s in held[0] if held[0][s] == held[1].get(s) == held[2].get(s)]
        usable = [step for step in shared if limit is None or step <= limit]
        if usable or limit is None:
            assert choose_step("run", team, limit, lambda: False) == max(usable, default=None)
        if not usable:
            with pytest.raises(numd.Conflict):
                choose_step("run", team, limit, lambda: True)


class Echo(Team):
    """Two ranks that think alike."""

    def __init__(self):
        self.rank, self.size, self.votes = 0, 2, 0

    def gather(self, value):
        self.votes += 1
        return [value, value]


def simulate(team, seconds, costs, delay=0.0, pace=0.05):
    """The times of the checkpoints, on a clock that only iterations and checkpoints move."""
    now, times = 0.0, []
    cadence = Cadence(None, team, 0, lambda: now)
    for step in itertools.count(1):
        now += pace + (delay if times and times[-1] == now else 0)
        if now > seconds:
            return times
        if cadence.is_due(step):
            began, now = now, now + next(costs)
            cadence.note_checkpoint(step, began)
            times.append(now)


@pytest.mark.parametrize("make_team", [Team, Echo])
def test_the_default_cadence_is_5_seconds_or_under_1_percent(make_team):
    times = simulate(team := make_team(), 100, itertools.chain([3.0], itertools.repeat(0.01)))
    assert len(times) >= 18 and all(5 <= b - a < 5.5 for a, b in itertools.pairwise(times))
    assert getattr(team, "votes", 0) < 200
    for cost, delay in (0.5, 0.0), (0.01, 0.49):
        times = simulate(make_team(), 1000, itertools.repeat(cost), delay)
        assert len(times) > 10 and all(50 < b - a < 75 for a, b in itertools.pairwise(times[1:]))
