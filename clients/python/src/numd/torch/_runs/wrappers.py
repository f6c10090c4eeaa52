"""Carries over to a rerun what DDP's wrappers remember from one pass to the next."""

import gc
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypedDict
from weakref import WeakKeyDictionary, WeakMethod, finalize

import torch
from torch import Tensor, distributed
from torch.nn.modules.module import Module, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from .buckets import Layout, impose, is_about_to_regroup, layout_of, mark_used
from .frozen import fingerprints
from .instances import instances_of
from .parts import Parts
from .team import Team
from .tree import local

_RANKS_FOR_LAYOUTS = 3  # Two values have the same mean, however it is computed.


class WrapperState(TypedDict):
    layout: Layout | None
    syncs_buffers: bool
    """DDP does not broadcast them in the pass after one that reduced no gradients."""


class Wrappers:
    """The ranks exchange messages in most methods, so all must call them at the same point."""

    def __init__(self, parts: Parts, team: Team) -> None:
        self._parts, self._team = parts, team
        self._names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._count: int | None = None
        """Of the wrappers at the last search. If one has gone since, another may have come."""
        self._restored: dict[str, WrapperState] = {}
        self._pending: set[str] = set()
        """The names in `_restored` whose wrappers the script has yet to make."""
        self._gradients: list[dict[str, str]] = []
        """Each rank's fingerprints of its restored gradients."""
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}
        """The restored buffers by id, and copies: a wrapper's constructor writes rank 0's there."""
        self._stop_watching: Callable[[], object] = lambda: None
        self._may_ask_to_wait = team.size >= _RANKS_FOR_LAYOUTS

    def asks_to_wait(self) -> bool:
        """Whether a checkpoint had better come an iteration later. It says so at most once."""
        may_ask, self._may_ask_to_wait = self._may_ask_to_wait, False
        if not may_ask:
            return False
        self._follow_training()
        return any(self._team.gather(any(map(is_about_to_regroup, self._names))))

    def states(self, *, has_trained: bool) -> dict[str, WrapperState]:
        """Until this life `has_trained`, a wrapper may still be to come."""
        if self._team.size == 1:
            return {}
        if has_trained:
            self._follow_training()
        found = {name: self._restored[name] for name in self._pending}
        for ddp, name in self._names.items():
            layout = layout_of(ddp) if self._team.size >= _RANKS_FOR_LAYOUTS else None
            found[name] = {"layout": layout, "syncs_buffers": ddp.require_forward_param_sync}
        return found

    def restore(self, states: dict[str, WrapperState]) -> None:
        """The gradients have been restored by now. A later wrapper is seen to at its first pass."""
        self._restored, self._pending = states, set(states)
        self._gradients = self._team.gather(self._fingerprints() if states else {})
        self._take_up_those_made()
        if self._pending:
            modules = self._parts.survey().modules.values()
            buffers = (buffer for module in modules for buffer in module.buffers(recurse=False))
            self._buffers = {id(buffer): (buffer, buffer.detach().clone()) for buffer in buffers}
            take_up = WeakMethod(self._take_up)

            def watch(module: Module, _: Any) -> None:
                trains = isinstance(module, DistributedDataParallel) and torch.is_grad_enabled()
                if trains and (method := take_up()):
                    method(module)

            uncompiled = torch.compiler.disable(watch)  # type: ignore[no-untyped-call]
            hook = register_module_forward_pre_hook(uncompiled)
            self._stop_watching = finalize(self, hook.remove)

    def reinstate(self) -> None:
        """Sees to wrappers that were made before the loop, or have run an evaluation there."""
        self._take_up_those_made()
        for ddp, name in self._names.items():
            if name in self._restored:
                ddp.require_forward_param_sync = self._restored[name]["syncs_buffers"]

    def _take_up_those_made(self) -> None:
        if self._pending:
            self._find_wrappers()
            for ddp in list(self._names):
                self._take_up(ddp)

    def _take_up(self, ddp: Any) -> None:
        if (name := self._name_of(ddp)) in self._pending:
            self._pending.remove(name)
            self._names[ddp], state = name, self._restored[name]
            ddp.require_forward_param_sync = state["syncs_buffers"]
            for key in self._buffers.keys() & set(map(id, ddp.buffers())):
                buffer, restored = self._buffers[key]
                buffer.detach().copy_(restored)
            if state["layout"]:
                impose(ddp, state["layout"])
            if ddp.find_unused_parameters and not ddp.static_graph:
                mark_used(self._unreduced(ddp))
        if not self._pending:
            self._stop_expecting()

    def _stop_expecting(self) -> None:
        self._stop_watching()
        self._pending.clear()
        self._buffers.clear()

    def _unreduced(self, ddp: Any) -> list[Tensor]:
        """The parameters that have been used under no_sync(). DDP does not show its record of
        them, but they are those whose gradients differ between its ranks."""
        ranks = distributed.get_process_group_ranks(ddp.process_group)
        own = set(map(id, ddp.parameters()))
        return [
            param
            for name, param in self._parts.survey().params.items()
            if id(param) in own and len({self._gradients[rank].get(name) for rank in ranks}) > 1
        ]

    def _fingerprints(self) -> dict[str, str]:
        """DDP reduces a sparse gradient whether or not it was used."""
        gradients = self._parts.survey().gradients().items()
        return fingerprints({name: local(grad) for name, grad in gradients if not grad.is_sparse})

    def _follow_training(self) -> None:
        """Once an iteration is over, the script has made its wrappers."""
        self._stop_expecting()
        if any(self._team.gather(len(self._names) != self._count)):
            self._find_wrappers()
            self._count = len(self._names)

    def _find_wrappers(self) -> None:
        gc.collect()  # A wrapper that one rank has collected must be gone on all.
        found = ((ddp, self._name_of(ddp)) for ddp in instances_of(DistributedDataParallel))
        self._names = WeakKeyDictionary(sorted(filter(itemgetter(1), found), key=itemgetter(1)))

    def _name_of(self, ddp: Any) -> str:
        """A wrapper need not be a part, so it goes by the name of its first parameter in one."""
        names = {id(param): name for name, param in self._parts.survey().params.items()}
        params = ddp.parameters() if hasattr(ddp, "reducer") else ()
        return next((names[id(param)] for param in params if id(param) in names), "")
