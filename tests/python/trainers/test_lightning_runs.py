"""Lightning with numd.torch.attach, and its own resuming without."""

import subprocess
import sys

import numd.torch
import pytest
import torch
from launcher import ScriptFailed, assert_same

pytest.importorskip("lightning")
pytestmark = pytest.mark.large

SCRIPT = "lightning_script"


def test_accumulation_a_scaler_and_an_average(check_kills):
    facts = check_kills(
        optimizer="map",
        schedule="step",
        accumulate_grad_batches=2,
        val_check_interval=3,
        extras=["scaler", "average"],
    )
    assert facts["step"] == 6
    assert facts["precision"]["scale"] != 256


def test_early_stopping_and_the_best_model(check_kills):
    facts = check_kills(
        package="pytorch_lightning", rows=8, max_epochs=9, frozen=True, extras=["stopping", "best"]
    )
    assert facts["epoch"] == 4
    assert facts["best step"] < facts["step"]


def test_manual_optimization_from_two_loaders(check_kills):
    check_kills(optimizer="send", manual=True, data="two", max_epochs=-1, max_steps=11)


def test_layers_that_are_thawed_later(check_kills):
    facts = check_kills(rows=8, max_epochs=3, schedule=None, extras=["thawing"])
    assert facts["rates"] == [0.02, 0.002]


@pytest.mark.parametrize(
    "settings",
    [
        dict(data="workers"),
        dict(data="persistent", noise=0, num_sanity_val_steps=0),
        dict(data="stream", reload_dataloaders_every_n_epochs=1),
        dict(data="stateful", max_steps=5),
    ],
    ids=lambda settings: settings["data"],
)
def test_loaders(check_kills, settings):
    check_kills(rows=12, **settings)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_on_daemons_of_their_own(check_kills, ranks):
    check_kills(ranks=ranks, optimizer="auto", rows=12 * ranks)


def test_another_experiment_is_refused_and_a_longer_one_carries_on(live):
    assert live(attach={}, max_epochs=1)[0]["steps"] == [0, 1, 2, 3, 4]
    with pytest.raises(ScriptFailed, match=r"Conflict: .*width.*resume=True"):
        live(attach={}, max_epochs=1, width=2)
    longer = live(attach={"resume": True})
    assert longer[0]["steps"] == [5, 6, 7, 8, 9]
    assert_same(longer, live())


def test_other_data_are_refused(live):
    assert live(attach={}, seed=0) is None
    with pytest.raises(ScriptFailed, match=r"Conflict: .*batches.*resume=True"):
        live(attach={}, data_seed=1)
    assert live(attach={"resume": True}, data_seed=1)[0]["facts"]["step"] == 10


def test_a_run_can_start_from_a_file_but_not_go_back_to_one(live):
    live(extras=["epochs"])
    start = dict(checkpoint="epoch=0.ckpt")
    expected = live(**start)
    assert live(attach={}, seed=0, **start) is None
    with pytest.raises(ScriptFailed, match=r"Conflict: .*leave ckpt_path out"):
        live(attach={}, **start)
    assert_same(live(attach={}), expected)


def test_what_cannot_resume_is_refused(live):
    with pytest.raises(ScriptFailed, match=r"ValueError: .*StochasticWeightAveraging; use"):
        live(attach={}, extras=["swa"])
    with pytest.raises(TypeError, match=r"numd\.torch\.Run"):
        numd.torch.attach(object(), "fit")


def test_ckpt_path_by_itself(live):
    """The daemon has seen step 10 by the time that the script goes back to step 5."""
    back = dict(optimizer="auto", checkpoint="epoch=0.ckpt")
    live(optimizer="auto", optimizer_options={"name": "named"}, extras=["epochs"])
    with pytest.raises(ScriptFailed, match=r"Exists: .*resume=True"):
        live(**back, optimizer_options={"name": "named"})
    with pytest.raises(ScriptFailed, match="Conflict: "):
        live(**back, optimizer_options={"name": "named", "resume": True})
    resumed = live(**back)
    assert_same(live(**back, optimizer_options={"name": "named", "resume": False}), resumed)
    [theirs] = live(**back | {"optimizer": "torch"})
    assert resumed[0]["steps"] == theirs["steps"] == [5, 6, 7, 8, 9]
    for key, tensor in theirs["tensors"].items():
        if not key.endswith(("0.bias", "running_mean")):  # BatchNorm leaves these only rounding.
            torch.testing.assert_close(resumed[0]["tensors"][key], tensor, rtol=0, atol=1e-4)


def test_importing_numd_imports_no_framework():
    frameworks = "{'transformers', 'lightning', 'pytorch_lightning'}"
    check = f"import numd.torch, sys; sys.exit(bool({frameworks} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", check], check=True)
