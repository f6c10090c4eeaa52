"""A user's script for Hugging Face's Trainer. `attach` holds the added line's keywords."""

import os

import numd.torch
import torch
from small_task import Rows, Stream, make_network, make_optimizer
from torch import nn
from transformers import (
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

TIMINGS = ("runtime", "per_second")


class Regression(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.network = make_network(frozen)

    def forward(self, x, labels):
        return {"loss": (self.network(x) - labels).square().mean()}


class Moments(TrainerCallback):
    def __init__(self, fate):
        self.fate = fate

    def on_step_begin(self, args, state, control, **_):
        self.fate.begin_step(state.global_step)

    def on_step_end(self, *_, **__):
        self.fate()

    on_optimizer_step = on_prediction_step = on_save = on_epoch_end = on_step_end

    def on_epoch_begin(self, *_, model, **__):
        model.network[-1].bias.data.mul_(0.9)  # A rerun must not do this twice.

    def on_train_end(self, *_, **__):
        self.fate.strike()


def main(
    fate,
    device,
    attach=None,
    optimizer=None,
    optimizer_options=None,
    frozen=False,
    stream=False,
    rows=18,
    data_seed=0,
    patience=None,
    checkpoint=None,
    **arguments,
):
    set_seed(0)
    model = Regression(frozen).to(device)
    data = Rows(rows, noise=0.1, seed=data_seed)
    defaults = dict(num_train_epochs=2, per_device_train_batch_size=4, learning_rate=0.02)
    defaults |= dict(logging_steps=2, save_strategy="no", warmup_steps=2, report_to=[])
    defaults |= dict(use_cpu=device == "cpu", dataloader_pin_memory=False)
    defaults |= dict(run_name=f"launch {os.getpid()}")
    if "RANK" in os.environ:
        defaults["ddp_backend"] = "gloo"
    stopping = [EarlyStoppingCallback(patience, 100.0)] if patience else []
    trainer = Trainer(
        model,
        TrainingArguments("out", **defaults | arguments),
        train_dataset=Stream(data) if stream else data,
        eval_dataset=Rows(8, seed=1),
        optimizers=(
            optimizer and make_optimizer(optimizer, model, **optimizer_options or {}),
            None,
        ),
        callbacks=[Moments(fate), *stopping],
    )
    if trainer.args.fp16 or trainer.args.bf16:  # accelerate makes none for the CPU.
        trainer.accelerator.scaler = torch.amp.GradScaler(device, 256, growth_interval=2)
    if attach is not None:
        numd.torch.attach(trainer, "tune", **{"every": 1, **attach})
        if optimizer not in (None, "torch") and trainer.args.save_strategy == "no":
            forbid_state_dicts(trainer)
    output = trainer.train(checkpoint)

    state = trainer.state
    log = [{k: v for k, v in e.items() if not k.endswith(TIMINGS)} for e in state.log_history]
    facts = dict(step=output.global_step, loss=output.training_loss, epoch=state.epoch, log=log)
    facts |= dict(best=state.best_metric, best_folder=state.best_model_checkpoint)
    facts["scale"] = trainer.accelerator.scaler and trainer.accelerator.scaler.get_scale()
    return model.state_dict() | {"next draw": torch.rand(4)}, facts


def forbid_state_dicts(trainer):
    """From the start of training on. accelerate asks for one before, while the state is empty."""

    def fail(_):
        raise AssertionError("the optimizer's state was fetched from the daemon")

    class Forbid(TrainerCallback):
        def on_train_begin(self, *_, optimizer, **__):
            optimizer.optimizer.register_state_dict_pre_hook(fail)

    trainer.add_callback(Forbid)
