"""Ordinary slips in a script are made right, refused or reported, and never pass in silence."""

import numd
import numd.torch
import numpy as np
import pytest
import torch
from run_scripts import Holder
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, random_split

SCHEDULES = {
    "cosine": lambda optimizer, n: lr_scheduler.CosineAnnealingLR(optimizer, n),
    "linear": lambda optimizer, n: lr_scheduler.LinearLR(optimizer, 1, 0, n),
    "one cycle": lambda optimizer, n: lr_scheduler.OneCycleLR(optimizer, 0.1, n + 1),
    "lambda": lambda optimizer, n: lr_scheduler.LambdaLR(optimizer, lambda i: 1 - i / n),
    "sequence": lambda optimizer, n: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1, 1, 2), lr_scheduler.CosineAnnealingLR(optimizer, n)],
        [2],
    ),
    "chain": lambda optimizer, n: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.LinearLR(optimizer, 1, 0, n)]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULES)
def test_an_extended_run_follows_the_longer_schedule(script, kind):
    def make(total):
        return script(schedule=lambda optimizer: SCHEDULES[kind](optimizer, total))

    def settings(each):
        return {key: each.optimizer.param_groups[0][key] for key in ("lr", "betas")}

    make(8).open().train(8)
    longer, plain = make(16).open(resume=True), make(16).train(8)
    for step in longer.run.steps(16):
        assert settings(longer) == settings(plain)
        assert settings(longer)["lr"] > 0
        longer.iterate(step)
        plain.iterate(step)
    assert longer.run.step == 16


def load_pretrained(each):
    each.model[0].weight.data.fill_(0.5)


def lower_rate(each):
    each.optimizer.param_groups[0]["lr"] *= 0.1


@pytest.mark.parametrize(
    ("change", "words"), [(load_pretrained, "the weights model/0.weight"), (lower_rate, "lr in")]
)
def test_a_change_between_the_constructor_and_the_loop(script, change, words):
    first = script().open()
    change(first)
    first.train(9, stop=4)
    second = script().open()
    change(second)
    with pytest.raises(numd.Conflict, match=f"since changed {words}"):
        second.train(9)
    assert second.run.checkpoints == [2, 4]
    meant = script().open(resume=True)
    change(meant)
    assert meant.train(9).run.step == 9


def test_train_before_the_loop_does_not_undo_a_later_eval(script):
    def life(stop=None, name="run"):
        each = script().open(name)
        each.model.train()
        for step in each.run.steps(8):
            if step == 1:
                each.model[1].eval()
            each.iterate(step)
            if step == stop:
                break
        return each.bits

    life(stop=4)
    assert life() == life(name="unbroken")


def test_dicts_and_generators_are_parts(script):
    def life(stop=None, name="run"):
        each, best = script(), {"draws": []}
        ours, numpys = torch.Generator().manual_seed(1), np.random.default_rng(1)
        each.parts |= {"best": best, "ours": ours, "numpys": numpys}
        for step in each.open(name).run.steps(8):
            best["draws"].append(torch.rand(1, generator=ours).item() + numpys.random())
            if step == stop:
                break
        return best

    life(stop=4)
    assert life() == life(name="unbroken")


def test_a_state_dict_is_no_part(script):
    each = script()
    each.parts["model"] = each.model.state_dict()
    with pytest.raises(TypeError, match="lacks state_dict"):
        each.open()


def test_an_unseeded_split_is_refused(script):
    def loader(seed):
        return DataLoader(random_split(range(40), [30, 10], torch.Generator().manual_seed(seed))[0])

    for step, _ in script().open().run.batches(loader(1)):
        if step == 4:
            break
    with pytest.raises(numd.Conflict, match="another subset"):
        next(script().open().run.batches(loader(2)))
    assert next(script().open().run.batches(loader(1)))[0] == 4


def test_a_half_done_iteration_is_not_saved(script):
    each = script().open()
    try:
        for step in each.run.steps(9):
            each.iterate(step)
            if step == 5:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(RuntimeError, match=r"interrupted iteration 5.*from step 4"):
            each.run.checkpoint(each.run.step)
    assert each.run.checkpoints == [2, 4]


def test_a_loop_of_ones_own_must_go_on_from_the_runs_step(script):
    script().open().run.checkpoint(8)
    rerun = script().open().run
    with pytest.raises(ValueError, match="resumed at step 8"):
        rerun.checkpoint(1)
    assert rerun.checkpoints == [8]


@pytest.mark.parametrize(
    ("forgotten", "words"),
    [("optimizer", "AdamW"), ("scheduler", "CosineAnnealingLR"), ("model", "BatchNorm1d")],
)
def test_a_forgotten_part_is_reported(script, caplog, forgotten, words):
    each = script()
    del each.parts[forgotten]
    each.open().train(1)
    assert f"lack the script's {words}" in caplog.text


def test_nothing_is_reported_of_what_a_part_holds(script, caplog):
    each = script(schedule=lambda optimizer: SCHEDULES["sequence"](optimizer, 5))
    each.parts["wrapper"] = Holder({})
    each.parts["wrapper"].inner = torch.optim.Adam(each.model.parameters())
    stateless = torch.optim.SGD(each.model.parameters())
    each.open().train(2)
    assert stateless and not caplog.text


def test_what_is_lost_or_skipped_is_said(script, caplog, capsys):
    each = script().open().train(9, stop=5)
    assert "left in iteration 5, and the last checkpoint is of step 4" in caplog.text
    each.train(6).train(6)
    assert "steps(6) takes no step" in caplog.text
    script().open(resume=True)
    script().open(resume=False)
    assert capsys.readouterr().err.splitlines() == [
        "numd: run 'run' resumes at step 6, where it had finished",
        "numd: run 'run' had reached step 6, and resume=False has discarded it",
    ]


def test_a_trainer_hears_of_a_short_disk_quota_before_it_ends(keeping, script, caplog):
    with keeping("--disk-quota", "1KiB").client() as client:
        script(client=client).open(every=100).train(3)
    assert "--disk-quota" in caplog.text
