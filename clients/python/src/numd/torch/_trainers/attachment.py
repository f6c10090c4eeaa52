"""What the runs of Hugging Face's Trainer and of Lightning have in common.

A checkpoint is taken just before the trainer fetches the first batch of an optimizer step. By then
it has logged, evaluated and saved for the step before, and no gradient is half accumulated. No
callback is called at that moment, so the trainer's methods are wrapped while it trains.

A rerun restores the run before training starts, as the frameworks' own resuming does. It then lets
the trainer start the epoch, replays the epoch's batches, and restores the run once more. So a hook
that runs at an epoch's start sets up again what no checkpoint holds, and changes nothing twice.
"""

import dataclasses
import enum
import os
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from ..._errors import Conflict
from .._optimizer import Optimizer
from .._runs.history import START_ANEW
from .._runs.opening import peek
from .._runs.run import Run
from .feed import Feed

# This part holds the trainer's own progress.
PROGRESS = "trainer"
# Arguments whose names end so may differ at each launch, as time-stamped folders do.
_OF_ONE_LAUNCH = ("_dir", "_directory", "_folder", "dirpath", "output_path", "run_name")


class Attachment:
    """Ties a trainer to its `run`, which is None until training starts."""

    def __init__(
        self, trainer: Any, name: str, parts: dict[str, Any], config: Any, options: dict[str, Any]
    ) -> None:
        self.run: Run | None = None
        self._trainer, self._name, self._parts = trainer, name, parts
        self._config, self._options = config, options

    def _peek(self, optimizers: Iterable[Any]) -> Any:
        """The progress in the checkpoint that the run will resume from, if there is one."""
        clients = (each.client for each in optimizers if isinstance(each, Optimizer))
        options = {key: self._options[key] for key in ("resume", "from_step")}
        client = self._options["client"] or next(clients, None)
        return peek(self._name, PROGRESS, client=client, **options)

    def _resumed_twice(self, keyword: str, step: int) -> Conflict:
        return Conflict(
            f"run {self._name!r} has a checkpoint of its own, at step {step}, and {keyword} names "
            f"another; to carry on with the run, leave {keyword} out, "
            "or to start from that file, give attach resume=False"
        )


class Training(ABC):
    """One call of `train` or `fit`, and the part of its run that holds the trainer's progress."""

    def __init__(self, attachment: Attachment, stack: ExitStack) -> None:
        """The `stack` is closed when the call ends."""
        self._attachment, self._stack = attachment, stack
        self._trainer = attachment._trainer
        self._is_open = False
        self._purpose: Literal["save", "load"] | None = None

    @abstractmethod
    def _progress(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, saved: Mapping[str, Any]) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        if self._purpose is None:
            raise RuntimeError(
                "a trainer can be saved only between its steps, which attach does by itself; "
                "to choose how often, give it every="
            )
        # A run that loads only looks at a part's layout, and this part has none to compare.
        return self._progress() if self._purpose == "save" else {}

    def _open_run(self, parts: dict[str, Any], arguments: Mapping[str, Any]) -> None:
        """The trainer's `arguments` join the run's identity."""
        attachment, parts = self._attachment, parts | {PROGRESS: self}
        if taken := sorted(parts.keys() & attachment._parts.keys()):
            raise ValueError(f"the trainer gives the part {taken[0]!r}; name yours otherwise")
        parts |= attachment._parts
        config = {**as_json(arguments), "config": attachment._config}
        with self._in_order_to("load"):
            self._run = Run(attachment._name, parts, config=config, **attachment._options)
        attachment.run, self._is_open = self._run, True
        self._stack.callback(self._run._leave)

    def _reload(self) -> None:
        with self._in_order_to("load"):
            self._run._reload()

    def _save(self, step: int, *, last: bool = False) -> None:
        with self._in_order_to("save"):
            (self._run._finish if last else self._run._autosave)(step)

    def _end_replay(self, feed: Feed) -> None:
        if not feed.end_replay() and not self._attachment._options["resume"]:
            raise Conflict(
                f"cannot resume the run {self._run.name!r}: the loader now gives other batches. "
                "The data have changed, or are drawn by a generator that is not seeded, or by "
                f"persistent workers. To go on all the same, pass resume=True. {START_ANEW}"
            )

    @contextmanager
    def _in_order_to(self, purpose: Literal["save", "load"]) -> Iterator[None]:
        self._purpose = purpose
        try:
            yield
        finally:
            self._purpose = None


def require(trainer: Any, versions: str, *paths: str) -> None:
    """Fails before training starts if this version of the framework lacks something."""
    for path in paths:
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            raise RuntimeError(
                f"numd.torch.attach needs trainer.{path}, which this version lacks; use {versions}"
            ) from None


def unsupported(what: str, remedy: str) -> ValueError:
    return ValueError(f"numd.torch.attach cannot resume {what}; {remedy}")


@contextmanager
def wrapped(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends the calls of one object's method to `wrapper`, whose first argument is the method."""
    earlier = vars(owner).get(method)
    setattr(owner, method, partial(wrapper, getattr(owner, method)))
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, method)
        else:
            setattr(owner, method, earlier)


def as_json(value: Any) -> Any:
    """What is the same at each launch. Any other object is known only by its class."""
    if isinstance(value, enum.Enum):
        return as_json(value.value)
    if isinstance(value, np.generic):
        return as_json(value.item())
    if isinstance(value, float) and not np.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Namespace):
        return as_json(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return as_json({f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        return {str(k): as_json(v) for k, v in value.items() if not str(k).endswith(_OF_ONE_LAUNCH)}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=repr)
    return getattr(value, "__qualname__", type(value).__qualname__)
