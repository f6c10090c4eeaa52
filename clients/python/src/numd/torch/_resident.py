"""A named run in the daemon: starting it, carrying it on, and adding parameters to it.

The daemon's optimizer is made last and deleted first. So if it exists, the weights beside it are
the ones that its state belongs to, and if it does not, they are leftovers. In the same way, a
parameter that joins gets its buffers first, and they are leftovers until the optimizer lists it.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .._errors import Changed, Conflict, Error, NotFound, QuotaExceeded, StepMismatch
from .._optimizer import Optimizer, StepResult
from ._links import Gradients, choose_link
from ._members import Member, check_trainable, difference, grouping
from ._options import CommonOptions
from ._ownership import Progress, progress_of
from ._state import StateArrays, read_state, whole_state, write_state
from ._weights import Weights, current_step
from ._windows import spans_groups
from ._world import World

Hyperparameters = Sequence[Mapping[str, Any]]
"""For each of torch's groups. The daemon has only the groups in which it holds a parameter."""

_log = logging.getLogger("numd")
_HOW_TO_JOIN = (
    ". To add it to the run, make the optimizer without it and then call add_param_group, or "
    "keep it frozen until the optimizer is made"
)


class Resident:
    """Frozen parameters stay out of the daemon, and cost it nothing, until they are needed."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        options: CommonOptions,
        world: World,
        members: Sequence[Member],
        groups: Hyperparameters,
    ) -> None:
        self.client, self.name = options["client"], options["name"]
        self.settings = settings
        """The algorithm, and all else that decides which state there is."""
        self._world = world
        self._spans_groups = spans_groups(settings["algorithm"])
        self._paged = options.get("paged", False)
        self._told_to_resume = "resume" in options
        self._prefix = prefix_of(self.name)
        self._stored: list[list[str]] = []
        """The daemon's groups. Unless the script has yet to add some, they are `members`."""
        self._group_indices: list[int] = []
        self._given_state = False
        """Whether the run may have state although it has taken no step."""
        self._may_have_grown = False
        """Whether a request to add parameters has failed, perhaps after the daemon took it."""

        trainable = [member for member in members if member.param.requires_grad] or members
        check_trainable(trainable)
        self._check_settings(groups)
        self._instance = self.client.instance()
        transport = options.get("transport", "auto")
        connect = partial(choose_link, self.client, self._prefix, world.suffix, transport)
        with world.starting(self.client, self.name, self._find):
            self.weights = Weights(connect, trainable, world.worker)
            if options.get("resume", True):
                self._resume_or_start(members, trainable, groups)
            else:
                self._start(trainable, groups)

    @property
    def steps(self) -> int:
        self._check_current()
        self.weights.settle(self._remote)
        self._note_progress()
        return self._remote.steps

    def step(
        self, gradients: Gradients, groups: Hyperparameters, **arguments: Any
    ) -> StepResult | None:
        self._check_whole()
        if self._may_have_grown:
            self._check_not_grown()
        alone = self._world.size == 1
        if alone and self._spans_groups and len(gradients) < len(self.weights.members):
            lacking = next(member for member in self.weights.members if member not in gradients)
            raise RuntimeError(
                f"{lacking.name} has no gradient, and M-FAC needs every one at each step; "
                "set its .grad to zeros, or freeze it before making the optimizer"
            )
        own = [groups[index] for index in self._group_indices]
        result = self.weights.step(self._remote, gradients, groups=own, **arguments)
        self._note_progress()
        return result

    def join(self, members: Sequence[Member], groups: Hyperparameters) -> None:
        """Takes on a new group: one that the run already has, or else its trainable members."""
        self._check_current()
        self._check_settings(groups)
        if self._awaited():
            current_step(self._remote)
            self._attach([*self.weights.members, *members], groups)
        else:
            self.grow([member for member in members if member.param.requires_grad], groups)

    def grow(self, members: Sequence[Member], groups: Hyperparameters) -> None:
        """Adds members that the daemon lacks. It takes on all of them or none, in one request."""
        if not members:
            return
        if self._world.worker is not None:
            raise RuntimeError(
                f"{members[0].name} cannot join a run that has several workers; give the "
                "optimizer every parameter that will be trained, unfrozen, from the start"
            )
        self.catch_up()
        self._check_windows_admit(members)
        self._delete_leftovers()
        listed = _listed(groups, [*self.weights.members, *members])
        try:
            self.weights.offer(members, partial(self._remote.set_groups, listed))
        except BaseException:
            self._may_have_grown = True
            with suppress(Error):  # the next step, addition or rerun tries again
                self._delete_leftovers()
            raise
        self._bind(self._remote)

    def catch_up(self) -> None:
        """Makes sure that the state in the daemon is this run's, before it is read or replaced."""
        self._check_whole()
        current_step(self._remote)
        self.weights.settle(self._remote)

    def export(self) -> tuple[dict[str, StateArrays], int]:
        self.catch_up()
        if not self.steps and not self._given_state:
            return {}, 0
        return read_state(self._remote.export_state())

    def completed(
        self,
        state: Mapping[str, StateArrays],
        step: int,
        members: Iterable[Member],
        groups: Hyperparameters,
    ) -> dict[str, StateArrays]:
        """What `export` gave, with starting state for the other parameters, `members` included."""
        named = {member.name: member for member in [*self.weights.members, *members]}
        listed = _listed(groups, named.values())
        return whole_state(self._definition(listed), named, state, step)

    def restore(
        self, state: Mapping[str, Mapping[str, Any]], step: int, groups: Hyperparameters
    ) -> None:
        """Replaces the state. Weights loaded just before it reach the daemon together with it."""
        self.catch_up()
        self.weights.follow()
        self.weights.link.publish()
        if state or step or self._remote.steps or self.export()[0]:
            self._load(self._state_file(state, step, groups), groups)
        else:  # An import would end a round in which other workers wait.
            self._define(groups)
        self.weights.forget_attempt()

    def rewrite(self, state: Mapping[str, Mapping[str, Any]], groups: Hyperparameters) -> None:
        """Replaces the state, and leaves the count of steps."""
        if self._world.size > 1:
            raise ValueError("the run has several workers, and none can change its state alone")
        self.catch_up()
        if (step := current_step(self._remote)) != self._remote.steps:
            raise StepMismatch(
                f"another trainer has taken {self.name!r} to step {step}", details={"step": step}
            )
        self._load(self._state_file(state, step, groups), groups)

    def discard(self) -> None:
        self._check_ownership()
        if (existing := self._find()) and existing.id != self._remote.id:
            raise Changed(f"another trainer has replaced the run {self.name!r}, so it is left be")
        self._clear()

    def _clear(self) -> None:
        with suppress(NotFound):  # other workers may be discarding it too
            self.client.optimizer(self.name).delete()
        for buffer in self.client.buffers(self._prefix):
            with suppress(NotFound):
                self.client.delete(buffer)

    def _delete_leftovers(self) -> None:
        """Deletes the buffers of parameters that never joined. Only a lone trainer can add any."""
        if self._world.worker is not None:
            return
        params = self._remote.describe()["params"]
        needed = {*params, *(f"{name}.grad" for name in params)}
        for buffer in self.client.buffers(self._prefix):
            if buffer.name not in needed:
                with suppress(NotFound):
                    self.client.delete(buffer)

    def _check_not_grown(self) -> None:
        """A step would move a parameter that the daemon has and this trainer has given up on."""
        ours = {member.name for member in self.weights.members}
        for name in self._remote.describe()["params"]:
            if name not in ours:
                raise Conflict(
                    f"numd has added {name} to the run {self.name!r}, although the call that "
                    "asked for it failed; repeat that call"
                )
        self._delete_leftovers()
        self._may_have_grown = False

    def _check_windows_admit(self, members: Sequence[Member]) -> None:
        if not self._spans_groups or not self._remote.steps:
            return
        for member in members:
            if member.group in self._group_indices:
                raise RuntimeError(
                    f"{member.name} was frozen when its group's window was begun, and cannot join "
                    "it now; put parameters that thaw later in groups of their own"
                )

    def _find(self) -> Optimizer | None:
        try:
            return self.client.optimizer(self.name)
        except NotFound:
            return None

    def _check_settings(self, groups: Hyperparameters) -> None:
        """Lets the daemon refuse bad settings before a run is discarded or a weight is moved.

        It reads a definition before it looks for the buffers, and these do not exist.
        """
        absent = [{**own, "params": [f"{self._prefix}.{i}"]} for i, own in enumerate(groups)]
        with suppress(NotFound, Conflict):
            self.client.define_optimizer(self.name, **self._definition(absent))

    def _resume_or_start(
        self, members: Sequence[Member], trainable: Sequence[Member], groups: Hyperparameters
    ) -> None:
        if existing := self._find():
            self._remote, self._given_state = existing, True
            self._resume(members, groups)
        else:
            self._start(trainable, groups)

    def _start(self, members: Sequence[Member], groups: Hyperparameters) -> None:
        self._take_over(members)
        self._clear()
        try:
            self.weights.add(members, from_daemon=False)
            self._define(groups)
        except Error:
            with suppress(Error):
                self._clear()
            raise
        _log.info("%s: starts fresh at step 0, from the model's weights", self._prefix[:-1])

    def _resume(self, members: Sequence[Member], groups: Hyperparameters) -> None:
        found = {"workers": 1} | self._remote.describe()
        for key, value in {**self.settings, "workers": self._world.size}.items():
            if found[key] != value:
                raise self._conflict(f"it has {key}={found[key]!r}, not {value!r}")
        if not self._told_to_resume:
            self._check_not_behind(members)
        self.weights.withdraw(self._remote)
        self._stored = [group["params"] for group in found.get("groups", [found])]
        later = self._later_members(members) if self._told_to_resume else set()
        self._delete_leftovers()
        self._attach([member for member in members if member not in later], groups)
        self._take_over(self.weights.members)
        _log.info("%s: resumes at step %d, with numd's weights", self._prefix[:-1], found["step"])
        if later:
            self.grow([member for member in members if member in later], groups)
            _log.warning(
                "%s: numd lacked %d of the parameters, such as %s; they keep the model's weights, "
                "and start with fresh state",
                self._prefix[:-1],
                len(later),
                min(member.name for member in later),
            )

    def _later_members(self, members: Sequence[Member]) -> set[Member]:
        """Those that joined after the state that numd has, if the model is the run's.

        They are in groups that follow numd's, or else this process has trained the run with this
        model. Any other parameter that numd lacks is more likely a sign of another model.
        """
        stored = {name for names in self._stored for name in names}
        known = [member for member in members if member.name in stored]
        if self._world.worker is not None or len(known) < len(stored):
            return set()
        ours = self._progress(members)
        first = 0 if ours and ours.id == self._remote.id else known[-1].group + 1
        return {
            member
            for member in members
            if member.param.requires_grad and member.name not in stored and member.group >= first
        }

    def _progress(self, members: Sequence[Member]) -> Progress | None:
        params = (member.param for member in members)
        return progress_of(self.client, self.name + self._world.suffix, params)

    def _check_not_behind(self, members: Sequence[Member]) -> None:
        """After a crash of the daemon, the model may hold the only copy of the latest weights."""
        ours, found = self._progress(members), self._remote
        if not ours or ours.instance == self._instance:
            return
        if ours.id == found.id and ours.steps <= found.steps:
            return
        snapshot = f"step {found.steps}" if ours.id == found.id else "an earlier run of that name"
        raise self._conflict(
            f"this model is at step {ours.steps}, but numd has restarted from a snapshot of "
            f"{snapshot}. To go back to that and lose the model's weights, pass resume=True"
        )

    def _note_progress(self) -> None:
        self.weights.ownership.progress = Progress(
            self._instance, self._remote.id, self._remote.steps
        )

    def _attach(self, members: Sequence[Member], groups: Hyperparameters) -> None:
        """Gives the members the daemon's weights, unless they are another model's."""
        if how := difference(members, self._stored, self.client.buffers(self._prefix)):
            raise self._conflict(how)
        stored = {name for names in self._stored for name in names}
        for member in members:
            if member.param.requires_grad and member.name not in stored:
                cause = f"this model trains {member.name}, which numd lacks"
                raise self._conflict(cause + (_HOW_TO_JOIN if self._world.size == 1 else ""))
        ours = list(grouping(member for member in members if member.name in stored).values())
        if self._spans_groups and ours != self._stored[: len(ours)]:
            raise self._conflict("its windows are over other groups, or in another order")
        # A script that never adds them would go on, unaware, with a part of the trained weights.
        if not self._told_to_resume and (absent := stored - {member.name for member in members}):
            raise self._conflict(
                f"numd has more groups, with {min(absent)}. To restore their weights too, pass "
                "resume=True and add them again with add_param_group before you use the model"
            )
        awaited = self._awaited()
        self.weights.add([member for member in members if member.name in awaited], from_daemon=True)
        if not self._awaited():
            self._define(groups)

    def _awaited(self) -> set[str]:
        stored = {name for names in self._stored for name in names}
        return stored - {member.name for member in self.weights.members}

    def _take_over(self, members: Sequence[Member]) -> None:
        params = (member.param for member in members)
        self.weights.ownership.begin(self.client, self.name + self._world.suffix, params)

    def _check_ownership(self) -> None:
        if self.weights.ownership.ended:
            raise Changed(
                f"a newer optimizer in this process has taken over the run {self.name!r}; "
                "use that one, or give each a name of its own"
            )

    def _check_current(self) -> None:
        """A restored run has its old id, but not the memory that this process has mapped."""
        self._check_ownership()
        if self.client.instance() != self._instance:
            raise Changed(
                "numd has restarted since this optimizer was made; "
                f"make a new one, which carries on from any snapshot of the run {self.name!r}"
            )

    def _check_whole(self) -> None:
        self._check_current()
        if not self._group_indices:
            raise self._conflict(
                f"numd has more groups, with {min(self._awaited())}; add them with add_param_group"
            )

    def _conflict(self, cause: str) -> Conflict:
        other_way = ", or resume=False, which discards that run" if self._world.size == 1 else ""
        return Conflict(
            f"cannot carry on the run {self.name!r}: {cause}. "
            f"To start anew, give another name{other_way}"
        )

    def _definition(self, listed: list[dict[str, Any]]) -> dict[str, Any]:
        return {**self.settings, **self._world.settings, "paged": self._paged, "groups": listed}

    def _state_file(
        self, state: Mapping[str, Mapping[str, Any]], step: int, groups: Hyperparameters
    ) -> bytes:
        members = {member.name: member for member in self.weights.members}
        return write_state(
            self._definition(_listed(groups, members.values())), members, state, step
        )

    def _define(self, groups: Hyperparameters) -> None:
        listed = _listed(groups, self.weights.members)
        self._bind(self.client.define_optimizer(self.name, **self._definition(listed)))

    def _import(self, file: bytes) -> None:
        self._given_state = True
        self._bind(self.client.import_optimizer(self.name, file, paged=self._paged))

    def _load(self, file: bytes, groups: Hyperparameters) -> None:
        """An import needs room beside the old state. A lone run that has only the state that it
        began with can give that up: if its trainer dies meanwhile, a rerun begins the same way."""
        try:
            self._import(file)
        except QuotaExceeded:
            if self._world.size > 1 or current_step(self._remote) or self.export()[0]:
                raise
            try:
                self._remote.delete()
                self._import(file)
            except BaseException:
                with suppress(Error):
                    self._define(groups)
                raise

    def _bind(self, remote: Optimizer) -> None:
        self._remote = remote
        self._note_progress()
        self._group_indices = list(grouping(self.weights.members))


def _listed(groups: Hyperparameters, members: Iterable[Member]) -> list[dict[str, Any]]:
    return [{**groups[index], "params": names} for index, names in grouping(members).items()]


def prefix_of(name: str) -> str:
    """Every buffer under it belongs to the run."""
    return f"torch/{name}/"
