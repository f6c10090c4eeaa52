"""An optimizer in the daemon: starting it, taking it over, and adding parameters to it."""

import logging
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from .._client import Client
from .._errors import (
    Changed,
    Conflict,
    Error,
    InUse,
    NotFound,
    QuotaExceeded,
    Restarted,
    StepMismatch,
)
from .._optimizer import Optimizer, optimizer_target
from .._owner import Claim
from . import _resuming
from ._gradients import GradientHooks
from ._holdings import clear, delete_gradients, delete_leftovers, find, has_silent_owner, prefix_of
from ._links import Gradients, MappedLink
from ._members import Member, check_trainable, grouping
from ._options import CommonOptions
from ._outcomes import Outcomes
from ._ownership import has_trained
from ._replaced import ReplacedWeights
from ._state import StateArrays, read_state, whole_state, write_state
from ._transport import choose_link
from ._weights import Weights, current_step
from ._windows import spans_groups
from ._world import World

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

Hyperparameters = Sequence[Mapping[str, Any]]
"""For each of torch's groups. The daemon has only the groups in which it holds a parameter."""

_log = logging.getLogger("numd")


def _claimed(
    method: "Callable[Concatenate[Resident, _Arguments], _Result]",
) -> "Callable[Concatenate[Resident, _Arguments], _Result]":
    """The method runs only while the claim holds, and is repeated after a clean restart."""

    @wraps(method)
    def carry_on(
        self: "Resident", /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs
    ) -> _Result:
        self.outcomes.settle()
        self._check_ownership()
        try:
            work = partial(method, self, *arguments, **keywords)
            return self._claim.carry_on(work, self._reattach)
        except (Changed, InUse):
            self.weights.ownership.leave_memory()
            raise

    return carry_on


class Resident:
    """Frozen parameters stay out of the daemon, and cost it nothing, until they are needed."""

    def __init__(
        self,
        client: Client,
        name: str,
        settings: Mapping[str, Any],
        options: CommonOptions,
        world: World,
        members: Sequence[Member],
        groups: Hyperparameters,
    ) -> None:
        self.client, self.name = client, name
        self.settings = settings
        """The algorithm, and all else that decides which state there is."""
        self._world = world
        self._spans_groups = spans_groups(settings["algorithm"])
        self._paged = options.get("paged", False)
        self._is_named = options.get("name") is not None
        self.took_weights = False
        """Whether the constructor gave the model the weights of an existing optimizer."""
        self._replaced = ReplacedWeights()
        self._prefix = prefix_of(self.name)
        self.outcomes = Outcomes(self._prefix[:-1])
        self._hooks = GradientHooks(self._take_in)
        self._stored: list[list[str]] = []
        """The daemon's groups. Unless the script has yet to add some, they are `members`."""
        self._group_indices: list[int] = []
        self._given_state = False
        """Whether the daemon may have state although it has taken no step."""
        self._may_have_grown = False
        """Whether a request to add parameters has failed, perhaps after the daemon took it."""
        self._may_have_gone_back = False
        """Whether state is being loaded, so that the daemon's count may be lower than ours."""

        trainable = [member for member in members if member.param.requires_grad] or members
        check_trainable(trainable)
        path, resume = optimizer_target(name, "/owner"), options.get("resume")
        query = {"worker": world.worker, "temporary": None if self._is_named else True}
        transport = options.get("transport", "auto")
        connect = partial(choose_link, client, self._prefix, world.suffix, transport)
        with ExitStack() as turn, ExitStack() as on_failure:
            turn.enter_context(world.starting(client, name))
            # A claim evicts a silent owner, which a constructor that will be refused must not do.
            if evicts := self._is_named and has_silent_owner(client, name):
                self._vet(resume, members, groups, team=0)
            self._claim = Claim(client, path, query)
            on_failure.callback(self._claim.undo)
            existing = self._vet(resume, members, groups, team=self._claim.reply["team"])
            if existing:
                turn.close()
            self.weights = Weights(connect, trainable, world.worker, self.outcomes)
            if existing:
                if evicts:  # If it wakes in a backward pass, it must write to buffers of its own.
                    delete_gradients(client, members)
                self._resume(existing, members, groups)
                # A worker that joins takes the weights that its team began with or has loaded.
                if world.worker is not None and not (resume and existing.steps):
                    self._replaced.forget()
            else:
                self._start(trainable, groups)
            on_failure.pop_all()
        if self._is_named:
            self._farewell = weakref.finalize(self, self.weights.ownership.outlive_claim)
            self._farewell.atexit = False
        weakref.finalize(self, self.outcomes.end)

    @property
    def steps(self) -> int:
        self.outcomes.settle()
        if not self._claim.released:
            self._check_ownership()
            if self.weights.in_doubt:
                self.settle()
        return self._remote.steps

    @_claimed
    def step(
        self, /, gradients: Gradients, groups: Hyperparameters, *, wait: bool, **arguments: Any
    ) -> None:
        if self._claim.inherited:
            raise InUse(
                f"the optimizer {self.name!r} belongs to the process that made it, and a forked "
                "child cannot step it; make an optimizer in the child"
            )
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
        # Other workers, and M-FAC's factorization, can refuse a step that must then be repeated.
        wait = wait or self._spans_groups or self._world.worker is not None
        self.weights.step(self._remote, gradients, wait=wait, groups=own, **arguments)
        self._replaced.forget()

    def _take_in(self, member: Member, grad: Tensor) -> Tensor | None:
        """In a backward pass. The daemon's memory must be this trainer's, and not being read."""
        weights = self.weights
        is_free = self._claim.is_certain and not (weights.ownership.ended or weights.in_doubt)
        link = weights.link
        return link.take_in(member, grad) if is_free and isinstance(link, MappedLink) else None

    def relocate_gradients(self) -> None:
        """Zeroing gradients writes to mapped memory, so first the claim must be certain."""
        weights = self.weights
        if weights.link.transport == "send" or weights.ownership.ended or self._claim.released:
            return
        try:
            self._claim.confirm()
        except Changed:
            self.weights.ownership.leave_memory()
        except Error:
            pass  # The next step reports it, or waits for the daemon.
        else:
            self.weights.link.relocate_gradients()

    @_claimed
    def join(self, members: Sequence[Member], groups: Hyperparameters) -> None:
        """Takes on a new group: one that the daemon already has, or else its trainable members."""
        self._check_settings(groups)
        if self._group_indices:
            self.grow([member for member in members if member.param.requires_grad], groups)
        else:
            current_step(self._remote)
            self._attach(list(dict.fromkeys([*self.weights.members, *members])), groups)

    def hold(self, needed: Collection[Member], groups: Hyperparameters) -> None:
        """Brings in those that were frozen until now."""
        if thawed := set(needed).difference(self.weights.members):
            self.grow([member for member in needed if member in thawed], groups)

    @_claimed
    def grow(self, members: Sequence[Member], groups: Hyperparameters) -> None:
        """Adds members that the daemon lacks. It takes on all of them or none, in one request."""
        if not members:
            return
        if self._world.worker is not None:
            raise RuntimeError(
                f"{members[0].name} cannot join an optimizer that has several workers; give the "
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

    @_claimed
    def catch_up(self) -> None:
        """Makes sure that the state in the daemon is this one's, before it is read or replaced."""
        self._check_whole()
        current_step(self._remote)
        self.weights.settle(self._remote)

    @_claimed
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

    @_claimed
    def check_loadable(self, step: int) -> None:
        """Refuses the state of one step beside the weights that `resume=True` took from another."""
        if step != self.steps and self._replaced.remain():
            raise Conflict(
                f"resume=True gave the model the weights of step {self.steps} of {self.name!r}, "
                f"and this state is from step {step}. To go back to the checkpoint, make the "
                "optimizer without a name or with resume=False, or load the model's weights "
                "after making it and before loading this state"
            )

    @_claimed
    def publish(self) -> None:
        """Gives the daemon the weights as the model has them now."""
        self.catch_up()
        self.weights.follow()
        self.weights.link.publish()

    @_claimed
    def restore(
        self, state: Mapping[str, Mapping[str, Any]], step: int, groups: Hyperparameters
    ) -> None:
        """Replaces the state. Weights loaded just before it reach the daemon together with it."""
        self.expect_state()
        if state or step or self._remote.steps or self.export()[0]:
            self._load(self._state_file(state, step, groups), groups)
        else:  # An import would end a round in which other workers wait.
            self._define(groups)
        self.weights.forget_attempt()

    def expect_state(self) -> None:
        """Comes before any request that replaces the state and the count of steps."""
        self.publish()
        self._may_have_gone_back = True

    @_claimed
    def accept_state(self, *, weights: bool) -> None:
        """Catches up with state, and perhaps weights, that another's request gave the daemon."""
        self._remote.steps = current_step(self._remote)
        self._replaced.forget()
        self._given_state = True
        self.weights.forget_attempt()
        if weights:
            self.weights.link.fetch(self.weights.members)
            self.weights.adopt(self.weights.members)
        self._bind(self._remote)

    @_claimed
    def state_bytes(self) -> int:
        return int(self._remote.describe()["state_bytes"])

    @_claimed
    def rewrite(self, state: Mapping[str, Mapping[str, Any]], groups: Hyperparameters) -> None:
        """Replaces the state, and leaves the count of steps."""
        if self._world.size > 1:
            raise ValueError(
                "the optimizer has several workers, and none can change its state alone"
            )
        self.catch_up()
        if (step := current_step(self._remote)) != self._remote.steps:
            raise StepMismatch(
                f"another trainer has taken {self.name!r} to step {step}", details={"step": step}
            )
        self._load(self._state_file(state, step, groups), groups)

    def discard(self) -> None:
        self.outcomes.settle()
        if not self._claim.released:
            self._check_ownership()
            self._claim.carry_on(self._clear, reattach=None)
            self._claim.release()
            if self._is_named:
                self._farewell.detach()  # Nobody can take over what has been deleted.

    def _clear(self) -> None:
        if (existing := find(self.client, self.name)) and existing.id != self._remote.id:
            raise Changed(f"another trainer has replaced {self.name!r}, so it is left be")
        clear(self.client, self.name)

    @_claimed
    def settle(self) -> None:
        """Catches up with a restart, or a step in doubt. Otherwise it asks the daemon nothing."""
        self.weights.settle(self._remote)

    def _reattach(self) -> None:
        """The claim has outlasted a restart, which must then have kept the optimizer too."""
        found, ours = find(self.client, self.name), self._remote
        exact = self._world.size == 1 and not self._may_have_gone_back
        if not found or found.id != ours.id or (exact and found.steps < ours.steps):
            raise Restarted(
                f"numd has restarted without step {ours.steps} of the optimizer {self.name!r}; "
                "the model keeps its weights, so make a new optimizer"
            )
        self.weights.reattach()

    def _delete_leftovers(self) -> None:
        if self._world.worker is None:  # Only a lone trainer can add parameters.
            delete_leftovers(self.client, self._remote)

    def _check_not_grown(self) -> None:
        """A step would move a parameter that the daemon has and this trainer has given up on."""
        ours = {member.name for member in self.weights.members}
        for name in self._remote.describe()["params"]:
            if name not in ours:
                raise Conflict(
                    f"numd has added {name} to the optimizer {self.name!r}, although the call that "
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

    def _check_settings(self, groups: Hyperparameters) -> None:
        """Lets the daemon refuse bad settings before anything is discarded or a weight is moved.

        It reads a definition before it looks for the buffers, and these do not exist.
        """
        absent = [{**own, "params": [f"{self._prefix}.{i}"]} for i, own in enumerate(groups)]
        with suppress(NotFound, Conflict):
            self.client.define_optimizer(self.name, **self._definition(absent))

    def _vet(
        self, resume: bool | None, members: Sequence[Member], groups: Hyperparameters, team: int
    ) -> Optimizer | None:
        """Gives the optimizer to take over, if any, or raises. It changes nothing in the daemon."""
        self._check_settings(groups)
        wanted = self._is_named and resume in (None, True)
        if not (existing := find(self.client, self.name) if wanted else None):
            return None
        if not resume and not (team and self._world.worker is not None):
            if existing.steps:
                raise _resuming.exists(existing, self._world)
            return None
        found = {"workers": 1} | existing.describe()
        for key, value in {**self.settings, "workers": self._world.size}.items():
            if found[key] != value:
                raise self._conflict(f"it has {key}={found[key]!r}, not {value!r}")
        self._stored = [group["params"] for group in found.get("groups", [found])]
        later = self._later_members(existing, members)
        self._check_same_model([member for member in members if member not in later])
        return existing

    def _start(self, members: Sequence[Member], groups: Hyperparameters) -> None:
        self._stored = []
        if self._is_named:
            self._take_over(members)
            clear(self.client, self.name)
        try:
            self.weights.add(members, from_daemon=False)
            self._define(groups)
        except Error:
            with suppress(Error):
                clear(self.client, self.name)
            raise
        _log.info("%s: starts fresh at step 0, from the model's weights", self._prefix[:-1])

    def _resume(
        self, existing: Optimizer, members: Sequence[Member], groups: Hyperparameters
    ) -> None:
        self._given_state = self.took_weights = True
        self.weights.withdraw(existing)
        self._remote = self.client.optimizer(self.name)  # A team may have stepped until now.
        later = self._later_members(existing, members)
        self._delete_leftovers()
        self._attach([member for member in members if member not in later], groups)
        self._take_over(self.weights.members)
        _log.info("%s: resumes at step %d, with numd's weights", self._prefix[:-1], self.steps)
        if later:
            self.grow([member for member in members if member in later], groups)
            _log.warning(
                "%s: numd lacked %d of the parameters, such as %s; they keep the model's weights, "
                "and start with fresh state",
                self._prefix[:-1],
                len(later),
                min(member.name for member in later),
            )

    def _later_members(self, existing: Optimizer, members: Sequence[Member]) -> set[Member]:
        if self._world.worker is not None:
            return set()
        ours = has_trained(self.client, self.name, existing.id, (m.param for m in members))
        return _resuming.later_members(members, self._stored, same_model=ours)

    def _check_same_model(self, members: Sequence[Member]) -> None:
        found = (self._stored, self.client.buffers(self._prefix))
        if how := _resuming.mismatch(members, *found, self._world, spans_groups=self._spans_groups):
            raise self._conflict(how)

    def _attach(self, members: Sequence[Member], groups: Hyperparameters) -> None:
        """Gives the members the daemon's weights, unless they are another model's."""
        self._check_same_model(members)
        awaited = self._awaited()
        arriving = [member for member in members if member.name in awaited]
        self.weights.add(arriving, from_daemon=True)
        self._replaced.note(arriving)
        if not self._awaited():
            self._define(groups)

    def _awaited(self) -> set[str]:
        return _resuming.names_in(self._stored) - {member.name for member in self.weights.members}

    def _take_over(self, members: Sequence[Member]) -> None:
        params = (member.param for member in members)
        self.weights.ownership.begin(self.client, self.name + self._world.suffix, params)

    def _check_ownership(self) -> None:
        if self.weights.ownership.ended:
            raise Changed(
                f"a newer optimizer in this process has taken over the name {self.name!r}; "
                "use that one, or give each a name of its own"
            )
        if self._claim.released:
            raise NotFound(f"the optimizer {self.name!r} has been discarded")

    def _check_whole(self) -> None:
        if not self._group_indices:
            raise self._conflict(
                f"numd has more groups, with {min(self._awaited())}; add them with add_param_group"
            )

    def _conflict(self, cause: str) -> Conflict:
        return _resuming.conflict(self.name, self._world, cause)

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
        """An import needs room beside the old state. A lone optimizer with only the state that it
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
        self._may_have_gone_back = False
        self.weights.ownership.remote_id = remote.id
        self._group_indices = list(grouping(self.weights.members))
        if self.weights.link.transport == "map":
            self._hooks.watch(self.weights.members)


def _listed(groups: Hyperparameters, members: Iterable[Member]) -> list[dict[str, Any]]:
    return [{**groups[index], "params": names} for index, names in grouping(members).items()]
