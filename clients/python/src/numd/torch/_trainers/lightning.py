"""A whole run for Lightning's Trainer.

Lightning's own restarting is not used: it repeats or leaves out validations and schedulers' steps,
depending on where the checkpoint fell. Its counters are set instead, so that it takes the rest of
the epoch for an ordinary one.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from inspect import signature
from typing import Any

from .._runs.generators import global_states, set_global_states
from .attachment import Attachment, Training, require, unsupported, wrapped
from .feed import own_states, set_own_states
from .lightning_data import NotedLoader
from .lightning_state import load_logged_sums, load_progress, progress_of

_VERSIONS = "Lightning 2.2 or a later 2.x"
# These arguments of the Trainer bear on the trained weights.
_ARGUMENTS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "accumulate_grad_batches", "precision"),
    *("gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches", "overfit_batches"),
)
# These callbacks replace schedulers or parameters as they go, so a rerun has other parts.
_REFUSED_CALLBACKS = {
    "StochasticWeightAveraging": "use WeightAveraging",
    "ModelPruning": "prune before or after training",
}


class Lightning(Attachment):
    """It pickles until training starts, as ddp_spawn needs."""

    def __init__(self, trainer: Any, *arguments: Any) -> None:
        super().__init__(trainer, *arguments)
        require(
            trainer,
            _VERSIONS,
            *("fit_loop._data_source.dataloader", "fit_loop.on_run_start", "fit_loop.on_run_end"),
            *("fit_loop.epoch_loop.advance", "fit_loop.epoch_loop._results"),
            *("fit_loop._combined_loader_states_to_load", "_logger_connector._first_loop_iter"),
        )
        kinds = (kind.__module__ for kind in type(trainer).__mro__)
        self._package = next(
            name.removesuffix(".trainer.trainer")
            for name in kinds
            if name.startswith(("lightning.pytorch.trainer.", "pytorch_lightning.trainer."))
        )
        self._refuse_strategy()
        self._stack: ExitStack | None = None
        self._callback = sys.modules[self._package].Callback()
        self._callback.setup = self._set_up
        self._callback.teardown = self._callback.on_exception = self._tear_down
        trainer.callbacks.insert(0, self._callback)

    def _refuse_strategy(self) -> None:
        strategy = self._trainer.strategy
        names = {kind.__name__ for kind in type(strategy).__mro__}
        if "DeepSpeedStrategy" in names or not names & {"SingleDeviceStrategy", "DDPStrategy"}:
            raise unsupported(type(strategy).__name__, "use DDP, or FSDP2 with numd.torch.Run")
        if strategy.root_device.type not in ("cpu", "cuda"):
            raise unsupported(f"training on {strategy.root_device.type}", "use CUDA or the CPU")

    def _set_up(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run or self._stack:
            return
        for callback in trainer.callbacks:
            for kind in type(callback).__mro__:
                if remedy := _REFUSED_CALLBACKS.get(kind.__name__):
                    raise unsupported(type(callback).__name__, remedy)
        if "dataloader_iter" in signature(module.training_step).parameters:
            raise unsupported("a training_step that takes dataloader_iter", "have it take a batch")
        if trainer.reload_dataloaders_every_n_epochs > 1:
            raise unsupported("reload_dataloaders_every_n_epochs above 1", "set it to 0 or 1")
        self._stack = ExitStack()
        _Fit(self, self._stack)

    def _tear_down(self, *_: Any, **__: Any) -> None:
        stack, self._stack = self._stack, None
        if stack:
            stack.close()


class _Fit(Training):
    def __init__(self, attachment: Lightning, stack: ExitStack) -> None:
        super().__init__(attachment, stack)
        trainer = self._trainer
        self._callback, self._package = attachment._callback, attachment._package
        self._loop = trainer.fit_loop
        self._found: Mapping[str, Any] | None = None  # the progress that a rerun starts from
        self._loader: Any = None
        self._fetcher: Any = None
        self._fetched_at = 0
        self._has_ended = False
        self._combine = import_module(f"{attachment._package}.utilities").CombinedLoader
        # configure_optimizers may ask for the data already, through estimated_stepping_batches.
        stack.enter_context(wrapped(self._loop._data_source, "dataloader", self._request_data))
        stack.enter_context(wrapped(trainer.strategy, "setup", self._set_up_strategy))
        stack.enter_context(wrapped(self._loop, "run", self._train))

    def _set_up_strategy(self, set_up: Callable[[Any], None], trainer: Any) -> None:
        """Opens the run before ckpt_path's optimizers and schedulers are loaded. Otherwise a rerun
        without that file would seem to ask for another schedule."""
        set_up(trainer)
        if trainer.ckpt_path:
            if found := self._attachment._peek(trainer.optimizers):
                raise self._attachment._resumed_twice("ckpt_path", found["step"])
            self._open()

    def _request_data(self, request: Callable[[], Any]) -> Any:
        """Gives Lightning the CombinedLoader that it would make, with a Feed inside."""
        if self._found and not self._found["ended"]:
            set_global_states(self._found["data"]["requested"])
        requested = global_states()
        given = request()
        loader = (
            given if isinstance(given, self._combine) else self._combine(given, "max_size_cycle")
        )
        self._loader = NotedLoader.adopt(loader, requested)
        return loader

    def _train(self, train: Callable[[], None]) -> None:
        trainer, loop = self._trainer, self._loop
        if self._callback not in trainer.callbacks:  # The Tuner is trying something.
            return train()
        if not self._is_open:
            self._open()
        self._fetched_at = trainer.global_step
        with (
            wrapped(loop, "on_run_start", self._begin_training),
            wrapped(loop.epoch_loop, "advance", self._advance),
            wrapped(loop, "on_run_end", self._end_training),
        ):
            train()
            if not self._has_ended and self._found:
                # The last checkpoint is from before on_train_end, which may change the weights.
                loop.on_run_start()
                loop.on_run_end()

    def _open(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        parts = {"model": module}
        parts |= _numbered("optimizer", trainer.optimizers)
        parts |= _numbered("scheduler", [each.scheduler for each in trainer.lr_scheduler_configs])
        arguments = {name: getattr(trainer, name) for name in _ARGUMENTS}
        arguments["seed"] = os.environ.get("PL_GLOBAL_SEED")
        for prefix, owner in (("hparams", module), ("data", trainer.datamodule)):
            hparams = getattr(owner, "hparams", {})
            arguments |= {f"{prefix}.{key}": value for key, value in hparams.items()}
        self._open_run(parts, arguments)

    def _begin_training(self, begin: Callable[[], None]) -> None:
        begin()
        found = self._found
        if found and found["validated"]:
            self._start_validation_workers()
        if found and found["ended"]:  # If there is more to do, it starts with a new epoch.
            self._reload()
            set_own_states(self._loader.flattened, found["own"])
            self._found = None

    def _start_validation_workers(self) -> None:
        """Persistent workers draw their seed only once, which was before the checkpoint."""
        trainer, validation = self._trainer, self._loop.epoch_loop.val_loop
        trainer.validating = True
        validation.setup_data()
        trainer.training = True
        for loader in self._combine(trainer.val_dataloaders).flattened:
            if getattr(loader, "persistent_workers", False):
                iter(loader)

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer, loop = self._trainer, self._loop.epoch_loop
        self._fetcher = fetcher
        if self._found:
            self._loader.go_to(self._found["data"], fetcher)
            self._end_replay(self._loader.feed)
            fetcher.fetched = self._found["fetched"]
            self._reload()
            load_logged_sums(trainer, self._found["progress"])
            self._found = None
        step = trainer.global_step
        if step > self._fetched_at and not loop.restarting and self._run._due(step):
            with self._without_spent_gradients():
                self._save(step)
        self._fetched_at = step
        advance(fetcher)

    def _end_training(self, end: Callable[[], None]) -> None:
        self._has_ended = True
        with self._without_spent_gradients():
            self._save(self._trainer.global_step, last=True)
        end()

    @contextmanager
    def _without_spent_gradients(self) -> Iterator[None]:
        """A run keeps any gradients, and Lightning clears a step's only during the next step."""
        module = self._trainer.lightning_module
        usual = sys.modules[self._package].LightningModule.optimizer_zero_grad
        clears = module.automatic_optimization and type(module).optimizer_zero_grad is usual
        spent = [(param, param.grad) for param in module.parameters()] if clears else []
        for param, _ in spent:
            param.grad = None
        try:
            yield
        finally:
            for param, grad in spent:
                param.grad = grad

    def _progress(self) -> dict[str, Any]:
        state = {
            "step": self._trainer.global_step,
            "ended": self._has_ended,
            "validated": self._loop.epoch_loop.val_loop.batch_progress.current.ready > 0,
            "progress": progress_of(self._trainer),
        }
        if self._has_ended:
            return state | {"own": own_states(self._loader.flattened)}
        return state | {"data": self._loader.place(), "fetched": self._fetcher.fetched}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._found = saved
        load_progress(self._trainer, saved["progress"])


def _numbered(name: str, things: list[Any]) -> dict[str, Any]:
    return {f"{name}{i + 1 if i else ''}": thing for i, thing in enumerate(things)}
