"""The torch.optim.Optimizer that all the algorithms are."""

import logging
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any, NoReturn, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._client import Client
from .._errors import NonFiniteGradient
from . import _sharded
from ._defaults import default_client, random_name
from ._exchange import StateExchange
from ._holdings import naming_idle_optimizers, prefix_of, with_room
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
from ._resident import Hyperparameters, Resident
from ._scaling import overflowed, report_overflow
from ._state_dict import saved_groups
from ._state_view import Source, StateCache
from ._world import world_of

_log = logging.getLogger("numd")
# This key stands in for state that `_restore` has taken from torch's hands.
_LOADED = "numd has it"


class Optimizer(torch.optim.Optimizer):
    """Trains through a numd daemon, which holds the weights and the state.

    Without a `name` the daemon frees them when this is collected or its process dies, and the model
    keeps its weights. With one they stay, and `resume=True` overwrites the parameters with them.
    `state` is fetched when it is used, and writes to it are sent back.

    With `workers`, so many processes share the optimizer, and a step waits for them all and takes
    the mean of their gradients.

    On a GPU that it shares with the daemon, a step is queued on the current stream, as torch's is.
    Its NonFiniteGradient then comes from the next step, or from reading `steps`, `grad_norm` or the
    state, unless `wait` is set.

    `clip_norm`, `check` and `wait` can be changed between steps.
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

        name = options.get("name")
        self.name = random_name(algorithm) if name is None else name
        self.clip_norm = options.get("clip_norm")
        self.check = options.get("check", True)
        self.wait = options.get("wait", False)
        self._norm_of_shards: float | None = None
        self._members = self._find_members()
        if not self._members:
            raise ValueError("the optimizer got no parameter that has elements")
        self._layout = self._find_layout()
        self._settings = {"algorithm": algorithm, **state_settings(options, window)}
        self._dtensors = [member for member in self._members if member.is_dtensor]
        groups = self._hyperparameters()
        client = options.get("client") or default_client()
        place = (client, self.name, self._settings, options, self._world)
        with naming_idle_optimizers(client):
            self._resident = with_room(partial(Resident, *place, self._members, groups))
        this = weakref.proxy(self)  # A cycle would keep mapped memory until garbage is collected.
        self._exchange = StateExchange(
            self._resident,
            self._members,
            param_groups=lambda: this.param_groups,
            hyperparameters=lambda: this._hyperparameters(),
        )
        self._cache = StateCache(
            Source(
                has=lambda param: any(id(param) in group for group in this._layout),
                fetch=lambda: this._exchange.fetch(),
                store=lambda entries: this._exchange.store(entries),
                for_dcp=lambda copy: this._exchange.for_dcp(copy),
            )
        )

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Any]:
        """As torch's. Writes reach the daemon before the next step, or raise."""
        self._resident.outcomes.report()
        return self._cache.view

    @state.setter
    def state(self, entries: Mapping[Tensor, Any]) -> None:
        if hasattr(self, "_cache"):  # torch's constructor sets an empty one
            self._cache.replace(entries)

    @property
    def client(self) -> Client:
        return self._resident.client

    @property
    def steps(self) -> int:
        """How many steps the optimizer has taken, in this process and in earlier ones."""
        self._resident.outcomes.report()
        return self._resident.steps

    @property
    def grad_norm(self) -> float | None:
        """The last step's, before clipping, if `clip_norm` or `check` was on."""
        outcomes = self._resident.outcomes
        outcomes.report()
        return self._norm_of_shards if self._is_sharded else outcomes.grad_norm

    @property
    def _is_sharded(self) -> bool:
        return any(member.spread for member in self._dtensors)

    @property
    def transport(self) -> Transport:
        """Whether weights and gradients are mapped or sent."""
        return self._resident.weights.link.transport

    @property
    def transport_reason(self) -> str:
        return self._resident.weights.link.reason

    def __repr__(self) -> str:
        title, _, groups = super().__repr__().partition("\n")
        place = f"{self.name!r} in {self.client!r}"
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
        if self._members[0].param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph cannot capture a step, which numd takes in another process; "
                "capture the forward and backward passes, and call step() after each replay"
            )
        gradients = {m: grad for m in self._members if (grad := m.param.grad) is not None}
        _check_dense(gradients)
        outcomes = self._resident.outcomes
        outcomes.report_failure()
        is_owed = outcomes.has_error
        self._step_with(gradients)
        if is_owed:
            self._resident.weights.note_applied(gradients)
            outcomes.raise_oldest()
        # The daemon only reads gradients, whereas a script finds them unscaled after torch's step.
        if gradients and (scale := self._grad_scale()):
            torch._foreach_div_(_sharded.own_parts(gradients), scale)

    def _step_with(self, gradients: Gradients) -> None:
        self._cache.flush()
        try:
            if self._dtensors:
                gradients = _sharded.local_gradients(gradients)
            if self._is_sharded:
                self._step_shards(gradients)
            elif self._world.size > 1:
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

    def _step_shards(self, gradients: Gradients) -> None:
        """Each rank's daemon sees only shards, so the ranks check and clip the gradients here."""
        groups = self._hyperparameters()
        found_inf, scale = getattr(self, "found_inf", None), self._grad_scale() or 1.0
        norm = None
        if self.check or self._clip_norm() or found_inf is not None:
            verdict = _sharded.agree(self._members, gradients, bool(found_inf))
            norm = verdict.norm / scale
            if found_inf is not None and (verdict.overflowed or not math.isfinite(norm)):
                report_overflow(self)
                return
            if self.check and not math.isfinite(norm):
                raise NonFiniteGradient("a gradient is NaN or infinite, so no rank took the step")
            factor = _sharded.clipping_factor(norm, self._clip_norm())
            if factor > 0:
                scale /= factor
            else:  # The norm is not finite, and spreads to every weight as it does in torch.
                gradients = {member: grad * factor for member, grad in gradients.items()}
        if gradients:
            self._resident.hold(gradients, groups)
            self._resident.step(
                gradients, groups, wait=self._waits(), grad_scale=scale, check=False
            )
        self._norm_of_shards = norm

    def _apply(self, gradients: Gradients, check: bool) -> None:
        groups = self._hyperparameters()
        self._resident.hold(gradients, groups)
        self._resident.step(
            gradients,
            groups,
            wait=self._waits(),
            grad_scale=self._grad_scale(),
            clip_norm=self._clip_norm(),
            check=check,
        )

    def _waits(self) -> bool:
        return self.wait or hasattr(self, "found_inf")  # which a GradScaler has set

    def _grad_scale(self) -> float | None:
        scale = getattr(self, "grad_scale", None)
        return None if scale is None else float(scale)

    def _clip_norm(self) -> float | None:
        return None if self.clip_norm == math.inf else self.clip_norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's. Zeroed gradients move into the daemon's memory, where that is mapped."""
        if set_to_none:
            super().zero_grad()
            return
        self._resident.relocate_gradients()
        grads = [grad for member in self._members if (grad := member.param.grad) is not None]
        grads = [grad.detach_() if grad.grad_fn else grad.detach() for grad in grads]
        for kind in {type(grad) for grad in grads}:  # One call cannot mix DTensors with others.
            torch._foreach_zero_([grad for grad in grads if type(grad) is kind])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's, whole or not at all. After an exception it is safe to call again."""
        self._reader.check(param_group)
        super().add_param_group(param_group)
        if not hasattr(self, "_resident"):  # torch's constructor adds the first groups
            return
        try:
            added = self._find_members()[len(self._members) :]
            groups = self._hyperparameters()
            _sharded.check_shardable(added, self._settings, groups, self._world.size)
            self._resident.join(added, groups)
        except BaseException:
            self.param_groups.pop()
            raise
        self._members += added
        self._dtensors += [member for member in added if member.is_dtensor]
        self._layout = self._find_layout()

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, with plain tensors on the CPU, and the step and settings under "numd"."""
        self._resident.outcomes.report()
        self._cache.flush()
        self._cache.refresh()
        with self.register_state_dict_post_hook(lambda _, saved: self._fill(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave, or the same class of torch.optim. Load the model first."""
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._restore(saved)):
            super().load_state_dict(state_dict)

    def discard(self) -> None:
        """Frees all that numd holds for this optimizer. The model keeps its weights."""
        self._resident.discard()
        self._cache.forget()

    # The next six members are what a Run needs. A position is a parameter's key in a state_dict.

    @property
    def _took_weights(self) -> bool:
        return self._resident.took_weights

    def _state_bytes(self) -> int:
        return self._resident.state_bytes()

    def _checkpoint_source(self) -> tuple[str, list[int]]:
        """Brings the daemon's state up to date. Gives its name there, and what it has state for."""
        self._resident.outcomes.report_failure()
        self._resident.outcomes.log()  # A rerun from this checkpoint would never raise it.
        self._cache.commit()
        self._resident.settle()
        return self.name, sorted(member.position for member in self._resident.weights.members)

    @torch.no_grad()
    def _weight_buffers(self) -> dict[Tensor, str]:
        """Updates the daemon's weights, and names their buffers. A DTensor's is a shard."""
        self._resident.publish()
        held = self._resident.weights.members
        return {member.param: member.name for member in held if member.stand_in is None}

    @torch.no_grad()
    def _expect_restore(self, positions: Iterable[int]) -> None:
        """Comes before the daemon is told to restore state for the parameters at `positions`."""
        wanted = set(positions)
        needed = [member for member in self._members if member.position in wanted]
        self._cache.forget()
        self._resident.hold(needed, self._hyperparameters())
        self._resident.expect_state()

    @torch.no_grad()
    def _restored(self, *, weights: bool = False) -> None:
        """Comes after that. `weights` says that it has restored those of `_weight_buffers` too."""
        self._resident.accept_state(weights=weights)
        self._cache.forget()

    def _fill(self, saved: dict[str, Any]) -> dict[str, Any]:
        return self._exchange.fill(saved, self._cache.take())

    def _restore(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Hands the state to the daemon, and returns the rest, which is torch's to load."""
        entries, step = self._exchange.read(saved)
        groups = saved_groups(saved, self.param_groups, self._keeps_decoupled)
        self._exchange.load(entries, step, self._hyperparameters(groups))
        self._cache.forget()
        return {"state": {_LOADED: {}}, "param_groups": groups}

    def _hyperparameters(self, groups: Hyperparameters | None = None) -> Hyperparameters:
        read = [self._reader.read(group) for group in groups or self.param_groups]
        _sharded.check_shardable(self._dtensors, self._settings, read, self._world.size)
        return read

    def _find_members(self) -> list[Member]:
        return members_of(self.param_groups, prefix_of(self.name), self._world.suffix)

    def _find_layout(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.param_groups]


def _check_dense(gradients: Gradients) -> None:
    for member, grad in gradients.items():
        if grad.layout is not torch.strided:
            raise RuntimeError(
                f"{member.name} has a sparse gradient, and numd takes dense ones; "
                "use sparse=False, with skip_zeros=True to leave unused rows alone"
            )
