"""Carries state between the daemon and torch's two forms of it: `state` and a state_dict."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from .._errors import Changed, NotFound
from . import _dcp
from ._members import Member
from ._resident import Hyperparameters, Resident
from ._sharded import as_dtensors, as_shards
from ._state import StateArrays, blank_arrays
from ._state_copy import Entries, StateCopy
from ._state_dict import has_codes, header_of, packed, saved_state, without_numpy


class StateExchange:
    """`members` is the optimizer's own list, which grows. The callables give its groups as torch
    has them, and as the daemon takes them."""

    def __init__(
        self,
        resident: Resident,
        members: Sequence[Member],
        param_groups: Callable[[], Sequence[Mapping[str, Any]]],
        hyperparameters: Callable[[], Hyperparameters],
    ) -> None:
        self._resident = resident
        self._settings = resident.settings
        self._members = members
        self._param_groups = param_groups
        self._hyperparameters = hyperparameters
        self._first_header: dict[str, Any] = {"step": 0}
        """That of the latest state_dict from before the first step, which the caller has too."""

    def fetch(self) -> StateCopy:
        try:
            state, step = self._resident.export()
        except (Changed, NotFound):  # Lightning walks `state` as it ends, even if that is gone.
            return StateCopy({}, 0)
        stored = {m.param: state[m.name] for m in self._members if m.name in state}
        if self._settings["algorithm"] != "adagrad":
            return StateCopy(stored, step)
        # torch's Adagrad has its sums before the first step, and trainers fill them in.
        fresh = [m for m in self._members if m.param.requires_grad and m.name not in state]
        whole = self._resident.completed(state, step, fresh, self._hyperparameters())
        for member in fresh:
            whole[member.name].pop("master", None)  # The weights may yet be loaded.
        return StateCopy(stored, step, {m.param: whole[m.name] for m in fresh})

    def store(self, entries: Entries) -> None:
        self._resident.rewrite(self._admit(entries), self._hyperparameters())

    def for_dcp(self, copy: StateCopy) -> dict[Tensor, StateArrays]:
        groups, settings = self._hyperparameters(), self._settings
        header = header_of(settings, copy.step)
        members = [m for m in self._members if m.param.requires_grad or m.param in copy.fetched]
        known = {m.name: copy.fetched[m.param] for m in members if m.param in copy.fetched}
        whole = self._resident.completed(known, copy.step, members, groups)
        # DCP wants state for every trainable parameter, even one without elements.
        params = chain(*(group["params"] for group in self._param_groups()))
        state = {param: _dcp.stamped(header, {}, {}) for param in params if param.requires_grad}
        for member in members:
            arrays = as_dtensors(member, whole[member.name], settings)
            blanks = blank_arrays(member, settings, groups[member.group])
            state[member.param] = _dcp.stamped(
                header, arrays, as_dtensors(member, blanks, settings)
            )
        return state

    def fill(self, saved: Mapping[str, Any], copy: StateCopy) -> dict[str, Any]:
        """torch's state_dict, which has only the groups, with that state and a header."""
        self._resident.catch_up()  # An optimizer that is gone must not pass for one without state.
        if for_dcp := _dcp.is_running():
            state = self.for_dcp(copy)
        else:
            state = {
                member.param: packed(as_dtensors(member, copy.stored[member.param], self._settings))
                for member in self._members
                if member.param in copy.stored
            }
        keys = self._keys(saved)
        groups = [{k: without_numpy(v) for k, v in g.items()} for g in saved["param_groups"]]
        is_packed = not for_dcp and has_codes(copy.stored)
        header = header_of(self._settings, copy.step, packed=is_packed)
        if not copy.step:
            self._first_header = header
        return {
            "state": {keys[param]: arrays for param, arrays in state.items()},
            "param_groups": groups,
            "numd": header,
        }

    def read(self, saved: Mapping[str, Any]) -> tuple[Entries, int]:
        """A state_dict's arrays by parameter, and its count of steps."""
        self._check_filled(saved)
        keys = self._keys(saved)
        members = {keys[member.param]: member for member in self._members}
        state, step = saved_state(saved, members, self._settings)
        return {param: state.get(key, {}) for param, key in keys.items()}, step

    def load(self, entries: Entries, step: int, groups: Hyperparameters) -> None:
        self._resident.check_loadable(step)
        self._resident.restore(self._admit(entries), step, groups)

    def _check_filled(self, saved: Mapping[str, Any]) -> None:
        """DCP loads in place, and only what is there: of a new optimizer, just the header."""
        header = saved.get("numd")
        if header is not self._first_header or not header["step"] or saved["state"]:
            return
        is_sgd = self._settings["algorithm"] in ("sgd", "lars")
        if not is_sgd or any(group["momentum"] for group in self._hyperparameters()):
            raise ValueError(
                f"this state_dict says step {header['step']}, but has no state, since it had none "
                "for torch.distributed.checkpoint to fill; load through its get_state_dict and "
                "set_state_dict"
            )

    def _keys(self, saved: Mapping[str, Any]) -> dict[Tensor, Any]:
        """What each parameter is called in a state_dict."""
        ours, theirs = (
            [g["params"] for g in gs] for gs in (self._param_groups(), saved["param_groups"])
        )
        if (sizes := list(map(len, theirs))) != (wanted := list(map(len, ours))):
            raise ValueError(f"the state has groups of {sizes} parameters, not of {wanted}")
        return dict(zip(chain(*ours), chain(*theirs), strict=True))

    def _admit(self, entries: Entries) -> dict[str, dict[str, Any]]:
        """The entries that are not empty, by name. The daemon takes on their parameters."""
        state = {
            member: as_shards(member, arrays, whole=False)
            for member in self._members
            if (arrays := entries.get(member.param))
        }
        self._resident.hold(state, self._hyperparameters())
        return {member.name: arrays for member, arrays in state.items()}
