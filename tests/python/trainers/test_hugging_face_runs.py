"""Hugging Face's Trainer with numd.torch.attach, and its own resuming without."""

import pytest
from launcher import ScriptFailed, assert_same

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.large

SCRIPT = "hugging_face_script"
SAVING = dict(save_strategy="steps", save_steps=5)  # at the end of each epoch


def test_accumulation_and_mixed_precision(check_kills, daemon):
    facts = check_kills(
        optimizer="map",
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        eval_on_start=True,
        logging_steps=4,
        **{"fp16" if daemon.backend == "cuda" else "bf16": True},
    )
    assert facts["step"] == 6
    assert facts["scale"] != 256


def test_early_stopping_and_the_best_model(check_kills):
    facts = check_kills(
        rows=12,
        num_train_epochs=9,
        frozen=True,
        patience=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        greater_is_better=True,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"patience": 0, "threshold": 0.9},
        restore_callback_states_from_checkpoint=True,
    )
    assert facts["step"] == 9
    assert facts["best_folder"] != "out/checkpoint-9"


def test_a_stream_that_ends_within_a_step(check_kills):
    check_kills(optimizer="send", stream=True, max_steps=6, gradient_accumulation_steps=2)


def test_workers(check_kills):
    check_kills(optimizer="torch", rows=12, dataloader_num_workers=1)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_on_daemons_of_their_own(check_kills, ranks):
    settings = dict(optimizer="auto", eval_strategy="epoch", ddp_find_unused_parameters=ranks == 2)
    check_kills(ranks=ranks, rows=12 * ranks, **settings)


def test_another_experiment_is_refused_and_a_longer_one_carries_on(live):
    constant = dict(lr_scheduler_type="constant")
    assert live(attach={}, num_train_epochs=1, **constant)[0]["steps"] == [0, 1, 2, 3, 4]
    with pytest.raises(ScriptFailed, match=r"Conflict: .*num_train_epochs.*resume=True"):
        live(attach={}, **constant)
    [longer], [expected] = live(attach={"resume": True}, **constant), live(**constant)
    assert longer["steps"] == [5, 6, 7, 8, 9]
    assert_same([longer | {"facts": None}], [expected | {"facts": None}])
    assert live(attach={"resume": False}, **constant)[0]["steps"] == expected["steps"]


def test_other_data_are_refused(live):
    assert live(attach={}, seed=0) is None
    with pytest.raises(ScriptFailed, match=r"Conflict: .*batches.*resume=True"):
        live(attach={}, data_seed=1)
    assert live(attach={"resume": True}, data_seed=1)[0]["facts"]["step"] == 10


def test_going_back_to_an_earlier_step(live):
    expected = live(attach={})
    again = live(attach={"from_step": 9})
    assert again[0]["steps"] == [9]
    assert_same(again, expected)


def test_a_run_can_start_from_a_file_but_not_go_back_to_one(live):
    live(**SAVING | {"save_steps": 3})
    start = dict(checkpoint="out/checkpoint-3")
    expected = live(attach={"resume": False}, **start)
    assert expected[0]["steps"][0] == 3
    assert live(attach={"resume": False}, seed=0, **start) is None
    with pytest.raises(ScriptFailed, match=r"Conflict: .*leave resume_from_checkpoint out"):
        live(attach={}, **start)
    assert_same(live(attach={}), expected)


def test_what_cannot_resume_is_refused(live):
    with pytest.raises(ScriptFailed, match=r"ValueError: .*persistent_workers.*turn it off"):
        live(attach={}, dataloader_num_workers=1, dataloader_persistent_workers=True)
    with pytest.raises(ScriptFailed, match=r"ValueError: .*auto_find_batch_size"):
        live(attach={}, auto_find_batch_size=True)


def test_resume_from_checkpoint_by_itself(live):
    """The daemon has seen step 10 by the time that the script goes back to step 5."""
    back = dict(optimizer="auto", checkpoint="out/checkpoint-5")
    [expected] = live(optimizer="auto", optimizer_options={"name": "named"}, **SAVING)
    for options in ({"name": "named", "resume": True}, {"name": "named", "resume": False}, {}):
        [resumed] = live(**back, optimizer_options=options)
        assert resumed["steps"] == [5, 6, 7, 8, 9]
        assert_same([resumed | {"facts": None}], [expected | {"facts": None}])
    with pytest.raises(ScriptFailed, match=r"Exists: .*resume=True"):
        live(**back, optimizer_options={"name": "named"})
