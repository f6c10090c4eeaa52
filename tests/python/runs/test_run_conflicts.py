"""A reused name inherits nothing by accident, and going back applies the script's settings."""

import itertools
import json
import os
import random
import sys

import numd
import numd.torch
import pytest
import torch
from numd.torch._runs.settings import difference, merge
from run_scripts import Holder, small_model, small_script, stored
from torch import nn
from torch.optim import lr_scheduler


def assert_refused(each, words, **options):
    before = each.bits, torch.get_rng_state().tolist()
    with pytest.raises(numd.Conflict, match=words) as refusal:
        each.open(**options)
    assert (each.bits, torch.get_rng_state().tolist()) == before
    return str(refusal.value)


def freeze(model):
    model[0].requires_grad_(False)


CONFIG = {"data": {"name": "digits", "split": (1, 2)}, "noise": float("nan")}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": 1e-6}, "starting lr in group 0 of 'optimizer' is 0.01, not 1e-06"),
        ({"betas": (0.9, 0.95)}, "starting betas in group 0 of 'optimizer' is 0.999, not 0.95"),
        ({"clip_norm": 1.0}, "starting clip_norm in 'optimizer' is None, not 1.0"),
        (
            {"schedule": lambda each: lr_scheduler.CosineAnnealingLR(each, 30)},
            "starting T_max in 'scheduler' is 20, not 30",
        ),
        ({"seed": 1}, "frozen weights model/0.weight have other values"),
        ({"prepare": lambda model: model[:2].requires_grad_(False)}, "model/1.weight not frozen"),
        (
            {"config": {**CONFIG, "data": {"name": "cifar"}}},
            r"config\['data'\]\['name'\] is 'digits', not 'cifar'",
        ),
        ({"config": None}, "config is .*, not None"),
    ],
)
def test_another_experiment_needs_resume_true(script, capsys, change, words):
    script(prepare=freeze).open(config=CONFIG).train(9, stop=4)
    settings = {"prepare": freeze, "config": CONFIG, **change}
    config = settings.pop("config")
    assert_refused(script(**settings), f"{words}.*resume=True.*resume=False", config=config)
    assert script(prepare=freeze).open(config=CONFIG).run.step == 4
    assert script(**settings).open(config=config, resume=True).train(9, stop=6).run.step == 6
    assert "resumes at step 4, although" in capsys.readouterr().err
    assert script(**settings).open(config=config).run.step == 6


def test_another_user(script, monkeypatch):
    monkeypatch.setenv("LOGNAME", "first")
    script().open().train(9, stop=2)
    monkeypatch.setenv("LOGNAME", "second")
    assert_refused(script(), "its user is 'first', not 'second'")


def test_command_lines_are_compared_and_never_shown(script, client, monkeypatch):
    def launched(*words):
        monkeypatch.setattr(sys, "argv", list(words))
        return script()

    launched("a.py", "--local-rank=0", "--key", "hunter2", "-v").open().train(9, stop=2)
    assert "hunter2" not in json.dumps(stored(client))
    message = assert_refused(launched("a.py", "--key", "other", "-v"), "at '--key other'")
    assert "hunter2" not in message
    assert_refused(launched("a.py", "--key", "hunter2"), "had 3 command-line arguments, not 2")
    assert launched("./a.py", "--key", "hunter2", "--local_rank", "1", "-v").open().run.step == 2
    launched("ipykernel_launcher.py", "-f", "1.json").open("notebook").train(9, stop=2)
    assert launched("ipykernel_launcher.py", "-f", "2.json").open("notebook").run.step == 2


def with_parts(**parts):
    def change(each):
        each.parts = {k: part for k, part in (each.parts | parts).items() if part is not None}

    return change


@pytest.mark.parametrize(
    ("settings", "change", "words"),
    [
        ({}, with_parts(scheduler=None), "has part 'scheduler', which this script lacks"),
        ({}, with_parts(more=Holder(1)), "lacks part 'more', which this script has"),
        ({}, with_parts(log=Holder({"sum": torch.ones(3)})), r"log/sum is float32 \[2\], not .*3"),
        ({}, with_parts(log=Holder({})), "has log/sum"),
        ({"build": lambda: small_model(9)}, None, r"model/0.weight is float32 \[8, 4\], not .*9"),
        ({"prepare": nn.Module.bfloat16}, None, r"float32 \[8, 4\], not bfloat16"),
        ({"build": lambda: small_model().append(nn.Linear(4, 4))}, None, "lacks model/4.weight"),
        ({"build": lambda: small_model()[:3]}, None, "has model/3.bias"),
        ({"kind": numd.torch.Lion}, None, "'adamw'.*, not .*'lion'"),
        ({"kind": torch.optim.AdamW}, None, "numd's optimizer.*, not AdamW"),
        ({"state": "blockwise8"}, None, "'fp32'.*, not .*'blockwise8'"),
        ({"amsgrad": True}, None, "not .*amsgrad"),
        ({"schedule": lambda each: lr_scheduler.StepLR(each, 2)}, None, "AnnealingLR, not StepLR"),
        (
            {"params": lambda model: reversed([*model.parameters()])},
            None,
            "has model/0.weight where this script has model/3.bias",
        ),
        ({"params": lambda model: model[:2].parameters()}, None, "has 6 parameters, not 4"),
    ],
)
def test_other_parts_names_or_shapes_never_resume(script, settings, change, words):
    def make(**settings):
        each = script(**settings)
        each.parts["log"] = Holder({"sum": torch.ones(2)})
        return each

    first = make().open().train(9, stop=2)
    other = make(**settings)
    if change:
        change(other)
    assert "resume=True" not in assert_refused(other, f"{words}.*resume=False", resume=True)
    first.run.checkpoint(3)  # A Run that was refused has not displaced it.
    assert other.open(resume=False).run.checkpoints == []


def test_an_optimizer_with_fewer_groups_or_more_members(script):
    def groups(model):
        return [{"params": model[3].parameters()}, {"params": model[:2].parameters()}]

    script(params=groups, prepare=freeze).open().train(9, stop=2)
    fewer = script(params=lambda model: groups(model)[:1], prepare=freeze)
    assert_refused(fewer, "has 2 groups, not 1", resume=True)
    assert_refused(script(params=groups), "had never trained model/0", resume=True)


def test_a_sweep_that_reuses_a_name_is_stopped(script):
    script(lr=0.1).open().train(2)
    for lr in 0.1, 1e-6:
        with pytest.raises(numd.Exists, match=r"already finished the run 'run'.*resume=False"):
            script(lr=lr).open()
    assert script(lr=1e-6).open(resume=False).train(2).bits == script(lr=1e-6).train(2).bits


def test_a_second_person_cannot_touch_a_live_run(script, processes, client, device):
    first = script().open().train(9, stop=2)
    place = {"url": client.url, "client": client.name, "device": device, "total": 9}
    others = [processes.start(small_script, **place, resume=resume) for resume in (None, False)]
    for other in others:
        kind, message = other.error()
        assert kind is numd.InUse and str(os.getpid()) in message
    assert first.run.checkpoints == [2]


def test_a_named_optimizer_may_share_the_runs_name(script):
    first = script(name="run").open(resume=False).train(9, stop=4)
    del first
    resumed = script(name="run", resume=True)
    assert_refused(resumed, "has taken over the weights", name="other")
    assert_refused(resumed, "has taken over the weights", resume=False)
    assert resumed.open().train(9).bits == script().train(9).bits


def test_an_optimizer_of_several_workers_is_refused(script):
    each = script(name="shared", workers=2, worker=0)
    with pytest.raises(ValueError, match="use DDP"):
        each.open()


def test_going_back_keeps_later_checkpoints_until_a_new_one(script):
    expected = script().train(9).bits
    script().open(every=3).train(9, stop=6)
    assert_refused(script(), r"at or before step 2: .* steps \[3, 6\]", from_step=2)
    assert_refused(script(), "at or before step 2: it has none", name="other", from_step=2)
    back = script().open(from_step=5)
    assert back.run.step == 3 and back.run.checkpoints == [3, 6]
    assert back.train(9, stop=4).run.checkpoints == [3, 4]
    assert script().open().train(9).bits == expected


def warm_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 4, 1))


def chained(optimizer):
    phases = lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 20)
    return lr_scheduler.SequentialLR(optimizer, phases, [3])


@pytest.mark.parametrize("kind", [numd.torch.AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("schedule", [None, warm_up, chained])
def test_a_new_lr_scales_the_schedule(script, kind, schedule):
    def rates(each):
        for step in each.run.steps(8) if each.run else range(8):
            yield each.optimizer.param_groups[0]["lr"]
            if each.scheduler:
                yield each.scheduler.get_last_lr()[0]
            each.iterate(step)

    script(kind=kind, schedule=schedule).open().train(8, stop=4)
    changed = {"kind": kind, "schedule": schedule, "lr": 0.003, "weight_decay": 0.5}
    back = script(**changed).open(from_step=2)
    assert back.optimizer.param_groups[0]["weight_decay"] == 0.5
    ours, fresh = list(rates(back)), list(rates(script(**changed)))
    assert ours == pytest.approx(fresh[len(fresh) // 4 :], rel=1e-12)


def test_a_rate_that_was_set_in_a_notebook_counts_as_the_scripts(script):
    each = script(schedule=None).open().train(9, stop=4)
    each.optimizer.param_groups[0]["lr"] = 0.002
    assert_refused(each, "is 0.01, not 0.002")
    assert each.open(from_step=2).optimizer.param_groups[0]["lr"] == 0.002


def test_a_merge_takes_just_what_the_script_has_changed():
    def nest(leaves):
        return {"a": leaves[0], "b": (leaves[1], leaves[2]), "c": {"d": [leaves[3]]}}

    rng = random.Random(0)
    for _ in range(300):
        versions = [[rng.choice([0, 1.5, None, "x"]) for _ in range(4)] for _ in range(3)]
        expected = [t if o == n else n for o, t, n in zip(*versions, strict=True)]
        assert merge(*map(nest, versions)) == nest(expected)
        for one, other in itertools.combinations(versions, 2):
            assert bool(difference(nest(one), nest(other))) == (one != other)
