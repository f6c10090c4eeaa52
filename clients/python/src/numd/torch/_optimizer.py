"""The torch.optim.Optimizer that all the algorithms are."""

import logging
import math
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from itertools import chain
from typing import Any, NoReturn, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._errors import Changed, NonFiniteGradient, NotFound
from . import _dcp
from ._links import Gradients
from ._members import Member, members_of
from ._options import (
    GROUP_DEFAULTS,
    CommonOptions,
    GroupReader,
    Transport,
    check_options,
    state_settings,
)
from ._resident import Hyperparameters, Resident, prefix_of
from ._scaling import overflowed, report_overflow
from ._state import StateArrays, blank_arrays
from ._state_copy import Entries, StateCopy
from ._state_dict import header_of, saved_groups, saved_state, without_numpy
from ._state_view import Source, StateCache
from ._world import world_of

_log = logging.getLogger("numd")
# This key stands in for state that `_restore` has taken from torch's hands.
_LOADED = "numd has it"


class Optimizer(torch.optim.Optimizer):
    """Trains through a numd daemon, which holds the weights and the state under `name`.

    If that run exists, constructing this overwrites the parameters with its weights, and `steps`
    says where to carry on. `state` is fetched when it is used, and writes to it are sent back.

    With `workers`, so many processes share the run, and a step waits for them all and takes the
    mean of their gradients.

    `clip_norm` and `check` can be changed between steps. `grad_norm` is the last step's, before
    clipping, if either was on.
    """

    # GradScaler then leaves the gradients alone, and sets grad_scale and found_inf for a step.
    _step_supports_amp_scaling = True
    _keeps_decoupled = False  # See saved_groups.
    _warned_of_held_state = False

    def __init__(
        self,
        algorithm: str,
        params: ParamsT,
        lr: float | Tensor,
        weight_decay: float | Tensor,
        maximize: bool,
        own: Mapping[str, Any],
        options: CommonOptions,
        window: Mapping[str, Any] | None = None,
    ) -> None:
        """`own` has the algorithm's hyperparameters; `window`, its window's settings if any."""
        window = window or {}
        check_options(options, window)
        self._world = world_of(options)
        given: Mapping[str, Any] = options
        defaults = {"lr": lr, **own, "weight_decay": weight_decay}
        if not window:
            defaults["maximize"] = maximize
            defaults |= {key: given.get(key, value) for key, value in GROUP_DEFAULTS.items()}
        self._reader = GroupReader(algorithm, defaults, window)
        super().__init__(params, defaults)

        self.name = options["name"]
        self.clip_norm = options.get("clip_norm")
        self.check = options.get("check", True)
        self.grad_norm: float | None = None
        self._members = self._find_members()
        if not self._members:
            raise ValueError("the optimizer got no parameter that has elements")
        self._layout = self._find_layout()
        settings = {"algorithm": algorithm, **state_settings(options, window)}
        self._resident = Resident(
            settings, options, self._world, self._members, self._hyperparameters()
        )
        this = weakref.proxy(self)  # A cycle would keep mapped memory until garbage is collected.
        self._cache = StateCache(
            Source(
                has=lambda param: any(id(param) in group for group in this._layout),
                fetch=lambda: this._fetch_state(),
                store=lambda entries: this._store_state(entries),
                for_dcp=lambda copy: this._state_for_dcp(copy),
            )
        )

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Any]:
        """As torch's. Writes reach the daemon before the next step, or raise."""
        return self._cache.view

    @state.setter
    def state(self, entries: Mapping[Tensor, Any]) -> None:
        if hasattr(self, "_cache"):  # torch's constructor sets an empty one
            self._cache.replace(entries)

    @property
    def steps(self) -> int:
        """How many steps the run has taken, in this process and in earlier ones."""
        return self._resident.steps

    @property
    def transport(self) -> Transport:
        """Whether weights and gradients are mapped or sent."""
        return self._resident.weights.link.transport

    @property
    def transport_reason(self) -> str:
        return self._resident.weights.link.reason

    def __repr__(self) -> str:
        title, _, groups = super().__repr__().partition("\n")
        place = f"{self.name!r} in {self._resident.client!r}"
        return f"{title}\n{place}; {self.transport}: {self.transport_reason}\n{groups}"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a numd optimizer cannot be pickled or copied; save its state_dict()")

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Some trainers reset the state this way, and torch's loading ends with it."""
        if "state" in attributes and _LOADED not in attributes["state"]:
            self.state = attributes["state"]
        super().__setstate__({key: value for key, value in attributes.items() if key != "state"})

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Takes one step, whole or not at all. After an exception it is safe to call again."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._step()
        except BaseException:
            # GradScaler removes these only after a success, and would multiply the next scale in.
            if vars(self).pop("found_inf", None) is not None:
                vars(self).pop("grad_scale", None)
            raise
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _step(self) -> None:
        if self._find_layout() != self._layout:
            raise RuntimeError(
                "param_groups has other parameters now; add them with add_param_group, and to "
                "stop training one, leave it in its group and set its grad to None"
            )
        gradients = {m: grad for m in self._members if (grad := m.param.grad) is not None}
        self._cache.flush()
        try:
            if self._world.size > 1:
                self._step_together(gradients)
            elif gradients and not getattr(self, "found_inf", False):
                self._apply(gradients, self.check)
        finally:
            if self._cache.refresh() and not self._warned_of_held_state:
                self._warned_of_held_state = True
                _log.warning(
                    "%s: each step fetches the whole state while you hold a tensor of "
                    "optimizer.state; keep a clone() of it instead",
                    prefix_of(self.name)[:-1],
                )

    def _step_together(self, gradients: Gradients) -> None:
        """A worker cannot skip a step by itself. The daemon refuses it, and then all skip it."""
        if not gradients:
            raise RuntimeError(
                "no parameter has a gradient, and the other workers need this one's step; "
                "set a .grad to zeros"
            )
        found_inf = getattr(self, "found_inf", None)
        try:
            self._apply(
                overflowed(gradients) if found_inf else gradients,
                self.check or found_inf is not None,
            )
        except NonFiniteGradient:
            if found_inf is None:
                raise
            report_overflow(self)

    def _apply(self, gradients: Gradients, check: bool) -> None:
        for member, grad in gradients.items():
            if grad.layout is not torch.strided:
                raise RuntimeError(
                    f"{member.name} has a sparse gradient, and numd takes dense ones; "
                    "use sparse=False, with skip_zeros=True to leave unused rows alone"
                )
        groups = self._hyperparameters()
        self._hold(gradients, groups)
        scale = getattr(self, "grad_scale", None)
        result = self._resident.step(
            gradients,
            groups,
            grad_scale=None if scale is None else float(scale),
            clip_norm=None if self.clip_norm == math.inf else self.clip_norm,
            check=check,
        )
        self.grad_norm = result.grad_norm if result else None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's. Zeroed gradients move into the daemon's memory, where that is mapped."""
        if set_to_none:
            super().zero_grad()
            return
        if not self._resident.weights.ownership.ended:
            self._resident.weights.link.relocate_gradients()
        grads = [grad for member in self._members if (grad := member.param.grad) is not None]
        if grads:
            torch._foreach_zero_(
                [grad.detach_() if grad.grad_fn else grad.detach() for grad in grads]
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's, whole or not at all. After an exception it is safe to call again."""
        self._reader.check(param_group)
        super().add_param_group(param_group)
        if not hasattr(self, "_resident"):  # torch's constructor adds the first groups
            return
        added = self._find_members()[len(self._members) :]
        try:
            self._resident.join(added, self._hyperparameters())
        except BaseException:
            self.param_groups.pop()
            raise
        self._members += added
        self._layout = self._find_layout()

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, with tensors on the CPU, and the run's step and settings under "numd"."""
        self._cache.flush()
        self._cache.refresh()
        with self.register_state_dict_post_hook(lambda _, saved: self._fill(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave, or the same class of torch.optim. Load the model first."""
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._restore(saved)):
            super().load_state_dict(state_dict)

    def discard(self) -> None:
        """Frees all that numd holds for this run. The model keeps its weights."""
        self._resident.discard()
        self._cache.forget()

    def _fill(self, saved: dict[str, Any]) -> dict[str, Any]:
        copy = self._cache.take()
        self._resident.catch_up()  # A run that is gone must not pass for one without state.
        state = self._state_for_dcp(copy) if _dcp.is_running() else copy.stored
        keys = self._keys(saved)
        groups = [{k: without_numpy(v) for k, v in g.items()} for g in saved["param_groups"]]
        return {
            "state": {keys[param]: arrays for param, arrays in state.items()},
            "param_groups": groups,
            "numd": header_of(self._resident.settings, copy.step),
        }

    def _restore(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Hands the state to the daemon, and returns the rest, which is torch's to load."""
        keys = self._keys(saved)
        state, step = saved_state(saved, self._resident.settings)
        groups = saved_groups(saved, self.param_groups, self._keeps_decoupled)
        hyperparameters = [self._reader.read(group) for group in groups]
        named = self._admit({param: state.get(key, {}) for param, key in keys.items()})
        self._resident.restore(named, step, hyperparameters)
        self._cache.forget()
        return {"state": {_LOADED: {}}, "param_groups": groups}

    def _fetch_state(self) -> StateCopy:
        try:
            state, step = self._resident.export()
        except (Changed, NotFound):  # Lightning walks `state` as it ends, even if the run is gone.
            return StateCopy({}, 0)
        stored = {m.param: state[m.name] for m in self._members if m.name in state}
        if self._resident.settings["algorithm"] != "adagrad":
            return StateCopy(stored, step)
        # torch's Adagrad has its sums before the first step, and trainers fill them in.
        fresh = [m for m in self._members if m.param.requires_grad and m.name not in state]
        whole = self._resident.completed(state, step, fresh, self._hyperparameters())
        for member in fresh:
            whole[member.name].pop("master", None)  # The weights may yet be loaded.
        return StateCopy(stored, step, {m.param: whole[m.name] for m in fresh})

    def _store_state(self, entries: Entries) -> None:
        self._resident.rewrite(self._admit(entries), self._hyperparameters())

    def _admit(self, entries: Entries) -> dict[str, dict[str, Any]]:
        """The entries that are not empty, by name. Their parameters are brought into the run."""
        state = {
            member: arrays for member in self._members if (arrays := entries.get(member.param))
        }
        self._hold(state, self._hyperparameters())
        return {member.name: arrays for member, arrays in state.items()}

    def _state_for_dcp(self, copy: StateCopy) -> dict[Tensor, StateArrays]:
        groups, settings = self._hyperparameters(), self._resident.settings
        header = header_of(settings, copy.step)
        members = [m for m in self._members if m.param.requires_grad or m.param in copy.fetched]
        known = {m.name: copy.fetched[m.param] for m in members if m.param in copy.fetched}
        whole = self._resident.completed(known, copy.step, members, groups)
        # DCP wants state for every trainable parameter, even one without elements.
        params = chain(*(group["params"] for group in self.param_groups))
        state = {param: _dcp.stamped(header, {}, {}) for param in params if param.requires_grad}
        for member in members:
            blanks = blank_arrays(member, settings, groups[member.group])
            state[member.param] = _dcp.stamped(header, whole[member.name], blanks)
        return state

    def _keys(self, saved: Mapping[str, Any]) -> dict[Tensor, Any]:
        """What each parameter is called in a state_dict."""
        ours, theirs = (
            [g["params"] for g in gs] for gs in (self.param_groups, saved["param_groups"])
        )
        if (sizes := list(map(len, theirs))) != (wanted := list(map(len, ours))):
            raise ValueError(f"the state has groups of {sizes} parameters, not of {wanted}")
        return dict(zip(chain(*ours), chain(*theirs), strict=True))

    def _hold(self, needed: Mapping[Member, object], groups: Hyperparameters) -> None:
        """Brings in those that were frozen until now."""
        held = self._resident.weights.members
        if len(held) < len(self._members) and (thawed := needed.keys() - held):
            self._resident.grow([member for member in needed if member in thawed], groups)

    def _hyperparameters(self) -> Hyperparameters:
        return [self._reader.read(group) for group in self.param_groups]

    def _find_members(self) -> list[Member]:
        return members_of(self.param_groups, prefix_of(self.name), self._world.suffix)

    def _find_layout(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.param_groups]
