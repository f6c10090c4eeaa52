"""A whole run for Hugging Face's Trainer."""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from .attachment import Attachment, Training, require, unsupported, wrapped
from .feed import Feed, length_of, own_states, set_own_states

_VERSIONS = "transformers 5.17"
# These TrainingArguments, and those that start so, have no bearing on the trained weights.
_INCIDENTAL = (
    *("log_", "logging_", "save_", "hub_", "push_to_hub", "trackio_", "do_", "report_to"),
    *("project", "disable_tqdm", "debug", "skip_memory_metrics", "ddp_timeout", "local_rank"),
    *("resume_from_checkpoint", "restore_callback_states", "enable_jit_checkpoint"),
)
# These fields of TrainerState are progress. Trainer works the others out at each launch.
_STATE = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
# Trainer sums the losses for its log in these. Where `_tr_loss` is a local variable instead, a
# rerun's first entry is the mean since the checkpoint, as with resume_from_checkpoint.
_LOSS_SUMS = ("_total_loss_scalar", "_globalstep_last_logged")


class HuggingFace(Attachment):
    def __init__(self, trainer: Any, *arguments: Any) -> None:
        super().__init__(trainer, *arguments)
        require(
            trainer,
            _VERSIONS,
            *("_inner_training_loop", "set_initial_training_values", "get_batch_samples"),
            *(
                "_load_optimizer_and_scheduler",
                "callback_handler",
                "state.compute_steps",
                "accelerator.scaler",
            ),
        )
        _refuse_what_cannot_resume(trainer)
        self._loop = trainer._inner_training_loop
        trainer._inner_training_loop = self._train

    def _train(
        self, batch_size: int, *, resume_from_checkpoint: Any, trial: Any, **others: Any
    ) -> Any:
        if trial is not None:
            raise unsupported("hyperparameter_search", "attach a trainer and a name to each trial")
        found = self._peek([_optimizer_of(self._trainer)])
        if found and resume_from_checkpoint:
            raise self._resumed_twice("resume_from_checkpoint", found["step"])
        with ExitStack() as stack:
            training = _Train(self, stack)
            if found:
                resume_from_checkpoint = training.aim_at(found)
            elif resume_from_checkpoint:
                training.follow_file()
            return self._loop(
                batch_size, resume_from_checkpoint=resume_from_checkpoint, trial=None, **others
            )


class _Train(Training):
    def __init__(self, attachment: HuggingFace, stack: ExitStack) -> None:
        super().__init__(attachment, stack)
        trainer = self._trainer
        self._found: Mapping[str, Any] | None = None  # the progress that a rerun starts from
        self._folder: str | None = None
        self._feed = Feed()
        self._loader: Any = None
        self._batches: Iterator[Any] | None = None  # this epoch's, once it has fetched any
        self._epoch = -1
        self._to_skip = 0  # batches of the first epoch
        self._steps_per_epoch = self._fetched_at = 0
        self._is_over = self._has_ended = False

        handler = trainer.callback_handler
        stack.enter_context(wrapped(trainer, "set_initial_training_values", self._plan))
        stack.enter_context(wrapped(handler, "on_train_begin", self._begin_training))
        stack.enter_context(wrapped(handler, "on_epoch_begin", self._begin_epoch))
        stack.enter_context(wrapped(trainer, "get_batch_samples", self._fetch_step))
        stack.enter_context(wrapped(trainer, "log", self._log))

    def aim_at(self, found: Mapping[str, Any]) -> str:
        """Gives a folder for resume_from_checkpoint, the only way to start the loop elsewhere."""
        self._found = found
        self._folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="numd-"))
        return self._folder

    def follow_file(self) -> None:
        """Opens the run before the script's own checkpoint is loaded. Otherwise a rerun without
        that checkpoint would seem to ask for another schedule."""

        def open_first(load: Callable[[Any], None], folder: Any) -> None:
            self._open()
            load(folder)

        self._stack.enter_context(
            wrapped(self._trainer, "_load_optimizer_and_scheduler", open_first)
        )

    def _plan(self, work_out: Callable[..., Any], args: Any, loader: Any, *others: Any) -> Any:
        """Trainer derives its first epoch and batch from the step in that folder's one file."""
        values = work_out(args, loader, *others)
        self._loader, self._steps_per_epoch, max_steps = loader, values[1], values[-1]
        if self._found and self._folder:
            found = self._found
            self._is_over = found["stopped"] or found["step"] >= max_steps
            epoch = sys.maxsize if self._is_over else found["epoch"]
            steps = -(-found["feed"]["count"] // args.gradient_accumulation_steps)
            place = epoch * self._steps_per_epoch + min(steps, self._steps_per_epoch)
            self._start_at(place)
            state = type(self._trainer.state)(
                global_step=place, train_batch_size=args.train_batch_size
            )
            state.compute_steps(args, max_steps)
            state.save_to_json(str(Path(self._folder, "trainer_state.json")))
        return values

    def _start_at(self, place: int) -> None:
        args = self._trainer.args
        first, steps = divmod(place, self._steps_per_epoch)
        self._epoch = first - 1
        self._to_skip = 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps

    def _open(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        parts = {"model": trainer.model, "optimizer": _optimizer_of(trainer)}
        parts["scheduler"] = trainer.lr_scheduler
        if trainer.accelerator.scaler is not None:
            parts["scaler"] = trainer.accelerator.scaler
        names = [field.name for field in dataclasses.fields(args) if field.init]
        arguments = {
            name: getattr(args, name)
            for name in names
            if not name.startswith(_INCIDENTAL) and not name.endswith("_token")
        }
        self._open_run(parts, arguments)
        if self._run.step != (self._found["step"] if self._found else 0):
            raise RuntimeError(f"run {self._attachment._name!r} changed as it was opened; rerun")

    def _begin_training(self, call_back: Callable[..., Any], args: Any, *others: Any) -> Any:
        if self._is_open:  # See follow_file.
            self._start_at(self._trainer.state.global_step)
        else:
            self._open()
        self._fetched_at = self._trainer.state.global_step
        control = call_back(args, *others)
        if self._found:
            if args.eval_on_start:  # The log has that evaluation already.
                self._stack.callback(setattr, args, "eval_on_start", True)
                args.eval_on_start = False
            if self._is_over or self._epoch == self._found["epoch"]:  # No epoch is to be replayed.
                self._reload()
                set_own_states([self._loader], self._found["own"])
                self._found = None
        return control

    def _begin_epoch(self, call_back: Callable[..., Any], *arguments: Any) -> Any:
        control = call_back(*arguments)
        self._epoch += 1
        self._batches = None
        self._feed.begin([self._loader])
        return control

    def _fetch_step(self, fetch: Callable[..., Any], batches: Iterator[Any], *others: Any) -> Any:
        step = self._trainer.state.global_step
        if self._batches is None:
            self._batches = self._replay() if self._found or self._to_skip else self._noted(batches)
        # transformers 4 fetches past the end of a resumed epoch, before it evaluates and saves.
        # A stream that ends within a step takes no step.
        if step > self._fetched_at and self._feed.count != length_of(self._loader):
            self._fetched_at = step
            if self._run._due(step):
                self._save(step)
        return fetch(self._batches, *others)

    def _noted(self, batches: Iterator[Any]) -> Iterator[Any]:
        with suppress(StopIteration):
            while True:
                yield self._feed.fetch(batches.__next__)

    def _replay(self) -> Iterator[Any]:
        """Stands in for Trainer's own skipping, which would leave the loader's draws out."""
        found, self._found = self._found, None
        if found and found["feed"]["count"] == self._to_skip:
            self._feed.start_replay(found["feed"])
        sharded = getattr(self._loader, "batch_sampler", None)
        for each in (self._loader, getattr(sharded, "batch_sampler", None)):
            if hasattr(each, "set_epoch"):
                each.set_epoch(self._epoch)  # type: ignore[union-attr]
        self._feed.begin([self._loader])
        batches = self._noted(iter(self._loader))
        for _ in range(self._to_skip):
            next(batches, None)
        self._to_skip = 0
        self._end_replay(self._feed)
        if found:
            self._reload()
        return batches

    def _log(self, log: Callable[..., Any], logs: Any, *others: Any, **keywords: Any) -> Any:
        """Trainer logs its summary as the loop ends, and only then loads the best model."""
        if "train_runtime" in logs and not self._has_ended:
            self._has_ended = True
            self._save(self._trainer.state.global_step, last=True)
        return log(logs, *others, **keywords)

    def _progress(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        progress = {
            "state": {name: getattr(state, name) for name in _STATE if hasattr(state, name)},
            "callbacks": {key: callback.state() for key, callback in _stateful_callbacks(trainer)},
            "flos": trainer.current_flos,
        }
        if hasattr(trainer, "_tr_loss"):
            progress["sums"] = {name: getattr(trainer, name) for name in _LOSS_SUMS}
            # By the end, Trainer has added this loss to the total.
            progress["loss"] = 0.0 if self._has_ended else trainer._tr_loss.item()
        return {
            "step": state.global_step,
            "epoch": self._epoch,
            "stopped": self._has_ended and state.global_step < state.max_steps,
            "feed": self._feed.state_dict(),
            "own": own_states([self._loader]) if self._has_ended else {},
            # One string is far cheaper to store than a long log's many values.
            "progress": json.dumps(progress, default=_plain),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        trainer, progress = self._trainer, json.loads(saved["progress"])
        vars(trainer.state).update(progress["state"])
        trainer.current_flos = progress["flos"]
        if "loss" in progress and hasattr(trainer, "_tr_loss"):
            trainer._tr_loss.fill_(progress["loss"])
            vars(trainer).update(progress["sums"])
        elif hasattr(trainer, "_globalstep_last_logged"):
            trainer._globalstep_last_logged = trainer.state.global_step
        for key, callback in _stateful_callbacks(trainer):
            state = progress["callbacks"].get(key, {})
            arguments = {k: v for k, v in state.get("args", {}).items() if hasattr(callback, k)}
            for name, value in (arguments | state.get("attributes", {})).items():
                setattr(callback, name, value)
        # Trainer's own checkpoints expect an entry for each of these.
        exportable = [*(callback for _, callback in _stateful_callbacks(trainer)), trainer.control]
        fresh = type(trainer.state)(stateful_callbacks=exportable)
        trainer.state.stateful_callbacks = fresh.stateful_callbacks


def _refuse_what_cannot_resume(trainer: Any) -> None:
    args = trainer.args
    if trainer.is_deepspeed_enabled:
        raise unsupported("DeepSpeed, which keeps the state itself", "use DDP")
    if trainer.is_fsdp_enabled or getattr(args, "parallelism_config", None):
        raise unsupported("Trainer's sharded models", "use DDP, or FSDP2 with numd.torch.Run")
    if args.device.type not in ("cpu", "cuda"):
        raise unsupported(f"training on {args.device.type}", "use CUDA or the CPU")
    if args.auto_find_batch_size:
        raise unsupported("auto_find_batch_size", "set per_device_train_batch_size instead")
    if args.dataloader_persistent_workers:
        raise unsupported(
            "dataloader_persistent_workers, whose generators no checkpoint can hold", "turn it off"
        )


def _optimizer_of(trainer: Any) -> Any:
    """The optimizer inside accelerate's wrappers."""
    optimizer = trainer.optimizer
    while type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    return optimizer


def _stateful_callbacks(trainer: Any) -> Iterator[tuple[str, Any]]:
    """Each ExportableState, under its class's name and its number among that class."""
    exportable = sys.modules["transformers.trainer_callback"].ExportableState
    names: list[str] = []
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, exportable):
            names.append(type(callback).__name__)
            yield f"{names[-1]} {names.count(names[-1])}", callback


def _plain(value: Any) -> Any:
    """A logged value that JSON does not know, such as a tensor or a NumPy scalar."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
