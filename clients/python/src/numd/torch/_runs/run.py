"""A whole run: everything that a training script needs to carry on after it is killed."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..._client import Client
from ..._errors import Changed, Conflict, Error, Exists
from .cadence import Cadence
from .checkpoint import Checkpoint
from .experiment import Experiment
from .frozen import Frozen
from .history import START_ANEW, Holdings
from .lives import begin_life, forget_life, last_life
from .opening import agree_on_tag, check_arguments, client_for, count, find_checkpoint
from .parts import Parts, Reading
from .passes import Passes
from .restored import Restored
from .saver import Saver
from .scratch import synchronize
from .stored import StoredRun
from .team import Team
from .transfer import Transfer
from .unlisted import find_unlisted

_Batch = TypeVar("_Batch")

_CREATED = 201

_log = logging.getLogger("numd")


@dataclass
class _Loop:
    """A call of `steps` or `batches` that is under way."""

    passes: Passes | None
    step: int | None = None
    """The iteration that the script is in."""


class Run:
    """Keeps checkpoints of `parts` in the daemon, and restores them when the script is run again.

        run = numd.torch.Run("run1", {"model": model, "optimizer": optimizer})
        for step in run.steps(1000):
            ...

    A part is anything with `state_dict` and `load_state_dict`, a dict, or a random generator.
    Gradients and the global generators are always included. `every` is the number of steps between
    checkpoints; by default one is taken about every 5 seconds, or as seldom as costs under 1%.

    A run is resumed only by the same experiment: `config`, starting hyperparameters, frozen
    weights, user and command-line arguments. `resume=True` accepts one that differs, and `False`
    discards the run. `from_step` goes back to the newest checkpoint at or before that step.

    Under torch.distributed every rank makes the Run, and all must take the same steps.
    """

    def __init__(
        self,
        name: str,
        parts: Mapping[str, Any],
        *,
        client: Client | None = None,
        config: Any = None,
        every: int | None = None,
        resume: bool | None = None,
        from_step: int | None = None,
    ) -> None:
        self.name = name
        self._step = 0
        self._team = team = Team()
        self._lenient = bool(resume) or from_step is not None
        self._checkpoint: Checkpoint | None = None
        self._restored: Restored | None = None
        """The parts as a loop's checkpoint had them, until the first iteration."""
        self._saved_step = 0
        self._last_total: int | None = None
        """Of the last call of `steps` that took any."""
        self._has_looped = False
        self._position: dict[str, Any] | None = None
        """The checkpoint's place in its loader, until a loop goes on from there. It is `current`
        if the checkpoint was taken in a loop over that loader."""
        self._passes: Passes | None = None
        self._epochs_done = 0
        self._loop: _Loop | None = None
        self._left_at: int | None = None
        """The iteration in which the last loop was left, until something is saved."""
        self._discarded = False

        with team.together():
            check_arguments(name, every, resume, from_step)
            self._parts = Parts(parts)
            self.client = client_for(self._parts, client)
            with torch.no_grad():
                reading = self._parts.read()
                frozen = Frozen(reading.frozen())
            experiment = Experiment.of(self._parts, reading, self._parts.start(), config, team.size)
            self._stored = StoredRun(self.client, name, team.rank)
            self._transfer = Transfer(self._stored, self._parts.resident)
            self._devices = {tensor.device for tensor in reading.encoder.tensors.values()}
        tag = agree_on_tag(team, name=name, every=every, resume=resume, from_step=from_step)
        if resume is False:
            self._clear()
        else:
            self._check_before_takeover(experiment, reading, frozen, from_step)
        claim = None
        try:
            with team.together():
                names = [optimizer.name for optimizer in self._parts.resident.values()]
                claim = self._stored.claim(self._expected_bytes(reading, frozen), names)
                holdings = Holdings.of(self._stored, known=claim.status != _CREATED)
                if holdings.checkpoints:
                    self._follow_last_life(experiment)
            self._start = experiment.start
            place = self._stored, claim, self._transfer, team
            self._saver = Saver(*place, self._parts, experiment, frozen, tag)
            self._checkpoint = find_checkpoint(self._stored, team, holdings, from_step)
            self._resume(experiment, reading, frozen)
        except BaseException:
            if claim:
                # The rank's mere existence would later pass this daemon off as the right one.
                if claim.status == _CREATED and team.size > 1:
                    with suppress(Error):
                        self._stored.delete()
                claim.undo()
            raise
        self._claim = claim
        self._life = begin_life(self.client, name, self, self._parts, self._start)
        self._cadence = Cadence(every, team, self._step)

    @property
    def step(self) -> int:
        """How many iterations are finished, in this process and in earlier ones."""
        return self._step

    @property
    def checkpoints(self) -> list[int]:
        """The steps that are kept, ascending. In a team they are this rank's."""
        if self._discarded:
            return []
        found = self._saver.carry_on(self._stored.describe)
        return [checkpoint["step"] for checkpoint in found["checkpoints"]]

    def __repr__(self) -> str:
        return f"<numd.torch.Run {self.name!r} at step {self._step} in {self.client!r}>"

    def steps(self, total: int) -> Iterator[int]:
        """Yields `step` to `total` - 1, and takes checkpoints between iterations and at the end.

        An iteration that is left by `break` or by an exception is not saved.
        """
        return self._steps(count("total", total))

    def _steps(self, total: int) -> Iterator[int]:
        with self._looping(None) as loop:
            if self._step <= total:  # Otherwise the checkpoint is a later loop's.
                self._reinstate()
            if self._step < total:
                self._check_can_go_on()
                self._last_total = total
                self._report_unlisted()
            elif total == self._last_total:
                _log.warning(
                    "run %r: steps(%d) takes no step, since it counts all of the run's; "
                    "call it once, with the steps of all epochs",
                    self.name,
                    total,
                )
            while self._step < total:
                step = loop.step = self._step
                yield step
                self._end_iteration(loop, step + 1, is_last=step + 1 == total)
            self._finish(self._step)

    def batches(self, loader: Iterable[_Batch], epochs: int = 1) -> Iterator[tuple[int, _Batch]]:
        """As `steps`, for passes over a loader until the run has made `epochs` of them in all.

        It yields the step and its batch, and calls `set_epoch` on samplers that have it.
        """
        epochs = count("epochs", epochs)
        if epochs <= self._epochs_done > 0:
            raise ValueError(
                f"epochs counts all of a run's passes, and this one has made {self._epochs_done}; "
                "call batches once, and do an epoch's work where (step + 1) % len(loader) == 0"
            )
        dataset = getattr(loader, "dataset", None)
        streams = [dataset] if isinstance(dataset, torch.utils.data.IterableDataset) else []
        for name, part in self._parts.others.items():
            if any(part is each for each in (loader, *streams)):
                raise ValueError(
                    f"the part {name!r} keeps its own place in the data, so it must not be "
                    "replayed; take its batches inside run.steps"
                )
        if self._passes is not None and self._passes.loader is loader:
            return self._batches(self._passes, epochs)
        return self._batches(Passes(loader), epochs)

    def _batches(self, passes: Passes, epochs: int) -> Iterator[tuple[int, Any]]:
        with self._looping(passes) as loop:
            is_ours = self._position is not None and self._position["current"]
            if self._take_up_position(passes, epochs):
                if self._passes is not None and self._passes is not passes:
                    passes.epoch = self._passes.epoch
                self._passes = passes
                if is_ours or passes.epoch < epochs:
                    self._reinstate()
                self._report_unlisted()
                while passes.epoch < epochs:
                    self._check_can_go_on()
                    yield from self._epoch(loop, passes, is_last=passes.epoch + 1 == epochs)
            self._epochs_done = epochs
            self._finish(self._step)

    def _take_up_position(self, passes: Passes, epochs: int) -> bool:
        """False means that the checkpoint is past this loop, and belongs to a later one."""
        if (position := self._position) is None:
            return True
        if position["epoch"] + bool(position["taken"]) > epochs:
            return False
        if position["taken"] and position["length"] != passes.length and not self._lenient:
            raise Conflict(
                f"cannot resume the run {self.name!r}: its loader has {position['length']} "
                f"batches, not {passes.length}. To go on all the same, pass resume=True. "
                f"{START_ANEW}"
            )
        if position["subset"] != passes.subset and not self._lenient:
            raise Conflict(
                f"cannot resume the run {self.name!r}: its loader has another subset of the data. "
                f"Seed the split, or to go on all the same, pass resume=True. {START_ANEW}"
            )
        passes.load_state_dict(position)
        self._position = None
        return True

    def _epoch(self, loop: _Loop, passes: Passes, *, is_last: bool) -> Iterator[tuple[int, Any]]:
        length, empty = passes.length, not passes.taken
        for batch in passes:
            step = loop.step = self._step
            empty = False
            yield step, batch
            self._end_iteration(loop, step + 1, is_last=is_last and passes.taken == length)
        if empty:
            passes.epoch -= 1
            raise ValueError(
                f"the loader gave no batch in epoch {passes.epoch}; pass a DataLoader or a list "
                "that has some, and that can start over"
            )

    def checkpoint(self, step: int) -> None:
        """Takes one now, with `step` iterations finished. It returns once the daemon can finish
        alone. In a team, every rank must call it."""
        step = count("step", step)
        if sys.exc_info()[0] and self._left_at is not None:
            raise RuntimeError(
                f"an exception has interrupted iteration {self._left_at}, which may be half done, "
                f"so it cannot be saved; a rerun goes on from step {self._saved_step}"
            )
        if step < self._saver.base and not self._saver.has_saved:
            raise ValueError(
                f"the run has resumed at step {self._saver.base}, so this cannot be step {step}; "
                "start the loop at run.step, or go back with from_step"
            )
        if self._loop and self._loop.step is not None and step != self._loop.step + 1:
            raise ValueError(
                f"step counts finished iterations; at the end of iteration {self._loop.step} of "
                f"this loop, call checkpoint({self._loop.step + 1})"
            )
        self._check_can_go_on()
        if self._saver.hides_gradients():
            raise RuntimeError(
                "FSDP2 holds gradients that it has not reduced, which a checkpoint cannot see; "
                "take it after a backward pass that synchronizes"
            )
        self._save(step)

    def discard(self) -> None:
        """Frees the run's checkpoints and its name. The parts stay as they are."""
        if self._discarded:
            return
        self._saver.carry_on(self._stored.delete)
        self._transfer.forget()
        self._claim.release()
        self._discarded = True
        forget_life(self.client, self.name)

    # A trainer with a loop of its own calls the next six.

    @property
    def _resumed(self) -> bool:
        return self._checkpoint is not None

    def _due(self, step: int) -> bool:
        """Every rank calls this once after each iteration, and all get the same answer."""
        self._step = step
        if not self._cadence.is_due(step):
            return False
        return not (self._saver.hides_gradients() or self._saver.wrappers.asks_to_wait())

    def _autosave(self, step: int) -> None:
        self._save(step, must=False)

    def _finish(self, step: int) -> None:
        """Takes the last checkpoint, unless nothing has happened since the run was resumed."""
        if self._saver.has_saved or step != self._saver.base:
            self._save(step, last=True)
        self._life.finished = True
        self._leave()

    def _leave(self) -> None:
        if not self._claim.inherited:
            self._transfer.free()
            self._life.end = self._parts.start()

    def _reload(self) -> None:
        """Loads the checkpoint that the run resumed from once more, if there is one."""
        if self._checkpoint:
            self._load(self._checkpoint)

    @contextmanager
    def _looping(self, passes: Passes | None) -> Iterator[_Loop]:
        """A loop that was left may be collected only later, while the next one is under way."""
        self._check_usable()
        self._abandon_loop()
        loop = self._loop = _Loop(passes)
        self._life.finished = False
        try:
            yield loop
        except BaseException:
            if self._loop is loop:
                self._abandon_loop()
                self._leave()
                self._report_unsaved()
            raise
        self._loop = None

    def _report_unsaved(self) -> None:
        if self._step > self._saved_step and not (self._discarded or self._claim.inherited):
            _log.warning(
                "run %r: the loop was left in iteration %d, and the last checkpoint is of step %d; "
                "to keep where it stops, call run.checkpoint(step + 1) before a break",
                self.name,
                self._step,
                self._saved_step,
            )

    def _reinstate(self) -> None:
        if self._restored:
            with self._team.together():
                self._restored.reinstate()
            self._saver.wrappers.reinstate()
        self._restored = None

    def _report_unlisted(self) -> None:
        if not self._has_looped and (unlisted := find_unlisted(self._parts)):
            _log.warning(
                "run %r: its parts lack the script's %s, so a rerun would not get the same result",
                self.name,
                " and ".join(unlisted),
            )
        self._has_looped = True

    def _abandon_loop(self) -> None:
        loop, self._loop = self._loop, None
        self._left_at = loop.step if loop and loop.step == self._step else None
        if loop and loop.passes is not None and loop.step == self._step:
            loop.passes.taken -= 1  # The next loop gives that batch again.

    def _end_iteration(self, loop: _Loop, step: int, *, is_last: bool) -> None:
        if self._loop is not loop:
            raise RuntimeError("a newer loop over this run has begun, so this one cannot go on")
        self._step = step
        self._check_usable()
        if not is_last and self._due(step):
            self._autosave(step)

    def _check_usable(self) -> None:
        if self._discarded:
            raise Changed(f"the run {self.name!r} has been discarded; make a new Run")
        if self._claim.superseded:
            raise Changed(f"a newer Run in this process has taken over {self.name!r}; use that one")

    def _check_can_go_on(self) -> None:
        if self._checkpoint and self._checkpoint.record.unreduced and not self._lenient:
            raise Conflict(
                f"the run {self.name!r} ended while FSDP2 held gradients that it had not reduced, "
                "and those were not saved. Pass resume=True to go on without them, or an earlier "
                "from_step"
            )

    def _save(self, step: int, *, last: bool = False, must: bool = True) -> None:
        self._check_usable()
        for device in self._devices:  # The iteration's own work is no cost of the checkpoint's.
            synchronize(device)
        began = self._cadence.clock()
        self._step, self._restored, self._left_at, self._life.end = step, None, None, None
        position = self._position if self._passes is None else self._passes.state_dict()
        if position:
            position = {**position, "current": bool(self._loop and self._loop.passes is not None)}
        self._saver.save(step, position, in_loop=bool(self._loop), last=last, must=must)
        self._saved_step = step
        self._cadence.note_checkpoint(step, began)

    def _expected_bytes(self, reading: Reading, frozen: Frozen) -> int:
        tensors = reading.encoder.tensors.items()
        sizes = {t.data_ptr(): t.nbytes for key, t in tensors if key not in frozen.known}
        return sum(sizes.values()) + sum(o._state_bytes() for o in self._parts.resident.values())

    def _clear(self) -> None:
        """Ranks may share a daemon, so none deletes until all have let go, or claims until then."""
        with self._team.together():
            self._check_own_weights()
            life = last_life(self.client, self.name)
            if life and (older := life.run()) and self._team.size > 1:
                older._claim.release()
        with self._team.together():
            reached = max((each["step"] for each in self._stored.namesakes()), default=0)
            self._stored.delete(all_ranks=True)
            forget_life(self.client, self.name)
        if reached:
            self._say(f"had reached step {reached}, and resume=False has discarded it")

    def _say(self, news: str) -> None:
        rank = "" if self._team.rank is None else f"rank {self._team.rank} of "
        # The line is one write, so that those of several ranks cannot run together.
        print(f"numd: {rank}run {self.name!r} {news}\n", end="", file=sys.stderr, flush=True)

    def _check_before_takeover(
        self, experiment: Experiment, reading: Reading, frozen: Frozen, from_step: int | None
    ) -> None:
        """A claim evicts an owner that has fallen silent, as one in a debugger has. So a script
        that would be refused anyway is refused before it claims."""
        with self._team.together():
            holdings = Holdings.of(self._stored)
        if any(self._team.gather(holdings.has_silent_owner)):
            checkpoint = find_checkpoint(self._stored, self._team, holdings, from_step)
            with self._team.together():
                if checkpoint:
                    checkpoint.check(experiment, self._parts, reading, frozen.known, self._lenient)

    def _follow_last_life(self, experiment: Experiment) -> None:
        if not (life := last_life(self.client, self.name)):
            return
        if life.finished and not self._lenient:
            raise Exists(
                f"this process has already finished the run {self.name!r}. Give each experiment a "
                "name of its own, or pass resume=True to go on, or resume=False to start anew"
            )
        if older := life.run():
            older._transfer.free()
        experiment.start = life.start_of(self._parts, experiment.start)

    def _check_own_weights(self) -> None:
        for part, optimizer in self._parts.resident.items():
            if optimizer._took_weights:
                raise Conflict(
                    f"the part {part!r} has taken over the weights of the named optimizer "
                    f"{optimizer.name!r}, but the run {self.name!r} would start at step 0 with the "
                    "other parts. Make the optimizer without a name, or with resume=False"
                )

    def _resume(self, experiment: Experiment, reading: Reading, frozen: Frozen) -> None:
        if not (checkpoint := self._checkpoint):
            with self._team.together():
                self._check_own_weights()
            return
        with self._team.together():
            changes = checkpoint.check(
                experiment, self._parts, reading, frozen.known, self._lenient
            )
        reading.encoder.tensors.clear()  # See Checkpoint.load.
        with self._team.together():
            generators = self._load(checkpoint)
            if checkpoint.record.in_loop:
                self._restored = Restored(self.name, self._parts, generators, not self._lenient)
        self._saver.wrappers.restore(checkpoint.record.wrappers)
        # A weight that the checkpoint holds has changed at some time, however it looks now.
        omitted = checkpoint.record.fingerprints
        frozen.known = {key: value for key, value in frozen.known.items() if key in omitted}
        self._step = self._saved_step = self._saver.base = checkpoint.step
        self._saver.durable = checkpoint.record.durable
        finished = ", where it had finished" if checkpoint.record.finished else ""
        although = f", although {'; '.join(changes)}" if changes else ""
        self._say(f"resumes at step {checkpoint.step}{finished}{although}")

    def _load(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Gives the states of the generators."""
        own = self._saver.carry_on(
            lambda: checkpoint.load(self._parts, self._start, self._transfer, self._lenient)
        )
        self._position = own["position"]
        return dict(own["generators"])
