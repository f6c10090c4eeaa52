"""A user's script for Lightning. `attach` holds the added line's keywords."""

import importlib
import os
from pathlib import Path

import lightning.pytorch  # noqa: F401
import numd.torch
import pytorch_lightning  # noqa: F401
import torch
import torchmetrics
from small_task import Rows, Stream, make_network, make_optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, default_collate


class Counted:
    """A loader that keeps its own place, and so is never replayed."""

    def __init__(self, rows):
        self.rows, self.place = rows, 0

    def __iter__(self):
        while True:
            self.place += 4
            yield default_collate([self.rows[(self.place - i) % len(self.rows)] for i in range(4)])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def make_data(kind, rows):
    shuffled = dict(batch_size=4, shuffle=True)
    match kind:
        case "shuffled":
            return DataLoader(rows, **shuffled)
        case "workers":
            generator = torch.Generator().manual_seed(5)
            return DataLoader(rows, **shuffled, generator=generator, num_workers=1)
        case "persistent":
            return DataLoader(rows, **shuffled, num_workers=1, persistent_workers=True)
        case "stream":
            return DataLoader(Stream(rows), batch_size=4)
        case "stateful":
            return Counted(rows)
        case "two":
            return [DataLoader(rows, **shuffled), DataLoader(Rows(8, 0.1, seed=2), **shuffled)]


def module_class(pl, fate):
    class Regression(pl.LightningModule):
        def __init__(self, optimizer, options, schedule, frozen, manual, log_dir, width):
            super().__init__()
            self.save_hyperparameters("width", "log_dir")
            self.kind, self.options, self.schedule = optimizer, options, schedule
            self.automatic_optimization = not manual
            self.network = make_network(frozen)
            self.error = torchmetrics.MeanAbsoluteError()
            self.history = []

        def loss_of(self, batch):
            if isinstance(batch, list):
                return sum(map(self.loss_of, batch))
            guess = self.network(batch["x"]).float()
            if self.training:
                self.error.update(guess, batch["labels"])
            return (guess - batch["labels"]).square().mean()

        def training_step(self, batch, index):
            fate.begin_step(self.global_step)
            loss = self.loss_of(batch)
            self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=4)
            self.log("error", self.error, on_step=False, on_epoch=True)
            if index == 0:
                self.log("first", loss, on_step=False, on_epoch=True, reduce_fx="max")
            if not self.automatic_optimization:  # The second optimizer accumulates.
                self.manual_backward(loss)
                for optimizer in self.optimizers()[: 1 + index % 2]:
                    optimizer.step()
                    optimizer.zero_grad()
            return loss

        def validation_step(self, batch, _):
            fate()
            self.log("validation", self.loss_of(batch), sync_dist=True, batch_size=4)

        def on_train_batch_end(self, *_):
            fate()

        def on_train_epoch_start(self):
            self.network[3].p = 0.3 / (1 + self.current_epoch)  # No checkpoint holds this,
            self.network[-1].bias.data.mul_(0.9)  # and a rerun must not do this twice.

        def on_train_epoch_end(self):
            metrics = {key: float(value) for key, value in self.trainer.callback_metrics.items()}
            self.history.append([self.current_epoch, self.global_step, metrics])
            fate()

        def on_train_end(self):
            fate.strike()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["history"] = self.history

        def on_load_checkpoint(self, checkpoint):
            self.history = checkpoint["history"]

        def configure_optimizers(self):
            if not self.automatic_optimization:
                second = torch.optim.SGD(self.network[2:].parameters(), lr=0.01, momentum=0.9)
                return [make_optimizer(self.kind, self.network[:2]), second]
            if self.schedule is None:
                trained = [param for param in self.parameters() if param.requires_grad]
                return numd.torch.AdamW(trained, lr=0.02)
            optimizer = make_optimizer(self.kind, self, **self.options)
            if self.schedule == "step":
                steps = self.trainer.estimated_stepping_batches
                scheduler = OneCycleLR(optimizer, 0.05, total_steps=steps)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
            plateau = ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
            plateau = {"scheduler": plateau, "monitor": "loss_epoch"}
            return [optimizer], [StepLR(optimizer, 1, 0.8), plateau]

    return Regression


def thawing(pl):
    class Thawing(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.network[:2], train_bn=False)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.network[:2], optimizer)

    return Thawing()


def main(
    fate,
    device,
    attach=None,
    package="lightning.pytorch",
    optimizer="torch",
    optimizer_options=None,
    schedule="epoch",
    data="shuffled",
    rows=18,
    noise=0.1,
    data_seed=0,
    frozen=False,
    manual=False,
    width=1,
    extras=(),
    checkpoint=None,
    **arguments,
):
    pl = importlib.import_module(package)
    pl.seed_everything(0)
    module = module_class(pl, fate)(
        optimizer, optimizer_options or {}, schedule, frozen, manual, f"{os.getpid()}", width
    )
    makers = {
        "best": lambda: pl.callbacks.ModelCheckpoint(monitor="validation", mode="max"),
        "epochs": lambda: pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1),
        "stopping": lambda: pl.callbacks.EarlyStopping("validation", min_delta=100, patience=3),
        "average": lambda: pl.callbacks.EMAWeightAveraging(decay=0.7, device=device),
        "thawing": lambda: thawing(pl),
        "swa": lambda: pl.callbacks.StochasticWeightAveraging(0.01),
    }
    callbacks = [makers[name]() for name in extras if name in makers]
    defaults = dict(max_epochs=2, accelerator=device, devices=1, enable_model_summary=False)
    defaults |= dict(enable_checkpointing=bool({"best", "epochs"} & {*extras}))
    defaults["logger"] = "best" in extras and pl.loggers.CSVLogger(".")
    if "scaler" in extras:
        scaler = torch.amp.GradScaler(device, init_scale=256, growth_interval=3)
        defaults["plugins"] = [pl.plugins.MixedPrecision("16-mixed", device, scaler)]
    if "RANK" in os.environ:
        defaults |= dict(devices=int(os.environ["WORLD_SIZE"]), strategy="ddp")
    trainer = pl.Trainer(callbacks=callbacks, **defaults | arguments)
    if attach is not None:
        numd.torch.attach(trainer, "fit", **{"every": 1, **attach})
    persistent = dict(num_workers=1, persistent_workers=True) if data == "persistent" else {}
    validation = DataLoader(Rows(8, seed=1), batch_size=4, **persistent)
    training = make_data(data, Rows(rows, noise, data_seed))
    trainer.fit(module, training, validation, ckpt_path=checkpoint)

    facts = dict(step=trainer.global_step, epoch=trainer.current_epoch, history=module.history)
    facts |= dict(rates=[group["lr"] for each in trainer.optimizers for group in each.param_groups])
    facts |= dict(precision=trainer.precision_plugin.state_dict())
    tensors = module.state_dict() | {"next draw": torch.rand(4)}
    if "best" in extras:
        best = trainer.checkpoint_callback
        tensors["best score"] = best.best_model_score
        facts["best step"] = torch.load(Path(best.best_model_path))["global_step"]
    return tensors, facts
