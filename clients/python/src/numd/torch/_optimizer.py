"""The torch.optim.Optimizer that all the algorithms are."""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, NoReturn, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._errors import NonFiniteGradient
from ._links import Gradients
from ._members import Member, members_of
from ._options import (
    GROUP_DEFAULTS,
    CommonOptions,
    Transport,
    check_group,
    check_options,
    hyperparameters,
    state_settings,
)
from ._run import Hyperparameters, Run, prefix_of
from ._scaling import overflowed, report_overflow
from ._team import team_of

_FORMAT = 1  # of state_dict. Every earlier one must keep loading.


class Optimizer(torch.optim.Optimizer):
    """Trains through a numd daemon, which holds the weights and the state under `name`.

    If that run exists, constructing this overwrites the parameters with its weights, and `steps`
    says where to carry on. `state` stays empty; `state_dict` fetches it.

    With `workers`, so many processes share the run, and a step waits for them all and takes the
    mean of their gradients.

    `clip_norm` and `check` can be changed between steps. `grad_norm` is the last step's, before
    clipping, if either was on.
    """

    # GradScaler then leaves the gradients alone, and sets grad_scale and found_inf for a step.
    _step_supports_amp_scaling = True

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
        self._window = window or {}
        check_options(options, self._window)
        self._team = team_of(options)
        given: Mapping[str, Any] = options
        defaults = {"lr": lr, **own, "weight_decay": weight_decay}
        if not window:
            defaults["maximize"] = maximize
            defaults |= {key: given.get(key, value) for key, value in GROUP_DEFAULTS.items()}
        self._hyperparameter_names = tuple(defaults)
        super().__init__(params, defaults)

        self.name = options["name"]
        self.clip_norm = options.get("clip_norm")
        self.check = options.get("check", True)
        self.grad_norm: float | None = None
        self._members = self._find_members()
        if not self._members:
            raise ValueError("the optimizer got no parameter that has elements")
        self._layout = self._find_layout()
        settings = {"algorithm": algorithm, **state_settings(options, self._window)}
        self._run = Run(settings, options, self._team, self._members, self._hyperparameters())

    @property
    def steps(self) -> int:
        """How many steps the run has taken, in this process and in earlier ones."""
        return self._run.steps

    @property
    def transport(self) -> Transport:
        """Whether weights and gradients are mapped or sent."""
        return self._run.weights.link.transport

    @property
    def transport_reason(self) -> str:
        return self._run.weights.link.reason

    def __repr__(self) -> str:
        title, _, groups = super().__repr__().partition("\n")
        place = f"{self.name!r} in {self._run.client!r}"
        return f"{title}\n{place}; {self.transport}: {self.transport_reason}\n{groups}"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a numd optimizer cannot be pickled or copied; save its state_dict()")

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
            raise RuntimeError("param_groups has other parameters now; use add_param_group")
        gradients = {m: grad for m in self._members if (grad := m.param.grad) is not None}
        if self._team.size > 1:
            self._step_together(gradients)
        elif gradients and not getattr(self, "found_inf", False):
            self._apply(gradients, self.check)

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
        result = self._run.step(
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
        if not self._run.weights.tenancy.ended:
            self._run.weights.link.house_gradients()
        grads = [grad for member in self._members if (grad := member.param.grad) is not None]
        if grads:
            torch._foreach_zero_(
                [grad.detach_() if grad.grad_fn else grad.detach() for grad in grads]
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's. The state of the whole run travels here and back."""
        check_group(param_group, self._window)
        super().add_param_group(param_group)
        if not hasattr(self, "_run"):  # torch's constructor adds the first groups
            return
        added = self._find_members()[len(self._members) :]
        try:
            self._run.join(added, self._hyperparameters())
        except BaseException:
            self.param_groups.pop()
            raise
        self._members += added
        self._layout = self._find_layout()

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, with tensors on the CPU, and the run's step and settings under "numd"."""
        with self.register_state_dict_post_hook(lambda _, saved: self._fill(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave, or the same class of torch.optim. Load the model first."""
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._restore(saved)):
            super().load_state_dict(state_dict)

    def discard(self) -> None:
        """Frees all that numd holds for this run. The model keeps its weights."""
        self._run.discard()

    def _fill(self, saved: dict[str, Any]) -> dict[str, Any]:
        state, step = self._run.export()
        for member, key in self._keys(saved).items():
            if member.name in state:
                saved["state"][key] = state[member.name]
        return saved | {"numd": {"format": _FORMAT, "step": step, **self._run.settings}}

    def _restore(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Hands the state to the daemon, and returns the rest, which is torch's to load."""
        keys = self._keys(saved)
        state = {member: saved["state"][k] for member, k in keys.items() if saved["state"].get(k)}
        step = self._saved_step(saved)
        pairs = zip(self.param_groups, saved["param_groups"], strict=True)
        groups = [{**ours, **theirs} for ours, theirs in pairs]
        self._hold(state, self._hyperparameters())
        self._run.restore(
            {member.name: slots for member, slots in state.items()},
            step,
            [hyperparameters(group, self._hyperparameter_names) for group in groups],
        )
        return {"state": {}, "param_groups": groups}

    def _saved_step(self, saved: Mapping[str, Any]) -> int:
        """Checks that the state is of this optimizer's kind."""
        header = saved.get("numd")
        if header is None:
            counts = [int(slots.get("step", 1)) for slots in saved["state"].values() if slots]
            header = {"format": _FORMAT, "step": max(counts, default=0), "state": "fp32"}
        if header["format"] > _FORMAT:
            raise ValueError(f"the state has format {header['format']}, which needs a later numd")
        for key, value in self._run.settings.items():
            if header.get(key, value) != value:
                raise ValueError(f"the state was saved with {key}={header[key]!r}, not {value!r}")
        return int(header["step"])

    def _keys(self, saved: Mapping[str, Any]) -> dict[Member, Any]:
        """What each member is called in a state_dict."""
        ours, theirs = (
            [g["params"] for g in gs] for gs in (self.param_groups, saved["param_groups"])
        )
        if (sizes := list(map(len, theirs))) != (wanted := list(map(len, ours))):
            raise ValueError(f"the state has groups of {sizes} parameters, not of {wanted}")
        keys = dict(zip(map(id, chain(*ours)), chain(*theirs), strict=True))
        return {member: keys[id(member.param)] for member in self._members}

    def _hold(self, needed: Mapping[Member, object], groups: Hyperparameters) -> None:
        """Brings in those that were frozen until now."""
        held = self._run.weights.members
        if len(held) < len(self._members) and (thawed := needed.keys() - held):
            self._run.grow([member for member in needed if member in thawed], groups)

    def _hyperparameters(self) -> Hyperparameters:
        return [hyperparameters(group, self._hyperparameter_names) for group in self.param_groups]

    def _find_members(self) -> list[Member]:
        return members_of(self.param_groups, prefix_of(self.name), self._team.suffix)

    def _find_layout(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.param_groups]
