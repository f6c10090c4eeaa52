"""Carries the layout of DDP's gradient buckets over to a rerun.

A gradient's place in its bucket decides in which order the ranks' values are added up. DDP starts
with one bucket, and after its first synchronized pass regroups the parameters in the order in which
their gradients came. A rerun's first pass would thus round otherwise than the unbroken run's did.
"""

import gc
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypedDict
from weakref import WeakKeyDictionary, WeakMethod, finalize

import torch
from torch import Tensor
from torch.nn.modules.module import Module, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from .._addresses import is_bucket_view
from .instances import instances_of
from .parts import Parts
from .team import Team

_FEWEST_RANKS = 3  # Two values have the same mean, however it is computed.

_orders: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()
"""Of the wrappers that have regrouped, for all of the process's runs. A reducer that was made anew
numbers its parameters otherwise, so it cannot be asked."""


class Layout(TypedDict):
    """Both lists hold indices into the parameters that the wrapper reduces."""

    order: list[int]
    """Bucket by bucket, or empty if DDP has not regrouped."""
    views: list[int]
    """Gradients that are views of their bucket. DDP divides those by the number of ranks, and
    multiplies any other by its reciprocal."""


class Buckets:
    """The ranks exchange messages in both methods, so all must call them at the same point."""

    def __init__(self, parts: Parts, team: Team) -> None:
        self._parts, self._team = parts, team
        self._names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._count: int | None = None
        """Of the wrappers at the last search. If one has gone since, another may have come."""
        self._pending: dict[str, Layout] = {}
        """The restored layouts whose wrappers the script has yet to make."""
        self._stop_watching: Callable[[], object] = lambda: None

    def layouts(self, *, has_trained: bool) -> dict[str, Layout]:
        """Until this life `has_trained`, a wrapper may still be to come."""
        if self._team.size < _FEWEST_RANKS:
            return {}
        if has_trained:
            self._stop_watching()
            self._pending = {}
            if any(self._team.gather(len(self._names) != self._count)):
                self._find_wrappers()
                self._count = len(self._names)
        return self._pending | {name: _layout_of(ddp) for ddp, name in self._names.items()}

    def restore(self, layouts: dict[str, Layout]) -> None:
        """The gradients have been restored by now. A later wrapper is seen to at its first pass."""
        self._pending = dict(layouts)
        if layouts:
            self._find_wrappers()
        for ddp in list(self._names):
            self._take_up(ddp)
        if self._pending:
            take_up = WeakMethod(self._take_up)

            def watch(module: Module, _: Any) -> None:
                trains = isinstance(module, DistributedDataParallel) and torch.is_grad_enabled()
                if trains and (method := take_up()):
                    method(module)

            uncompiled = torch.compiler.disable(watch)  # type: ignore[no-untyped-call]
            hook = register_module_forward_pre_hook(uncompiled)
            self._stop_watching = finalize(self, hook.remove)

    def _take_up(self, ddp: Any) -> None:
        if (name := self._name_of(ddp)) and name in self._pending:
            self._names[ddp] = name
            _impose(ddp, self._pending.pop(name))
        if not self._pending:
            self._stop_watching()

    def _find_wrappers(self) -> None:
        gc.collect()  # A wrapper that one rank has collected must be gone on all.
        found = ((ddp, self._name_of(ddp)) for ddp in instances_of(DistributedDataParallel))
        self._names = WeakKeyDictionary(sorted(filter(itemgetter(1), found), key=itemgetter(1)))

    def _name_of(self, ddp: Any) -> str:
        """A wrapper need not be a part, so it goes by the name of its first parameter in one."""
        names = {id(param): name for name, param in self._parts.survey().params.items()}
        params = ddp.parameters() if hasattr(ddp, "reducer") else ()
        return next((names[id(param)] for param in params if id(param) in names), "")


def _layout_of(ddp: Any) -> Layout:
    """DDP regroups only once, and would do so at its next pass if this did not."""
    if ddp not in _orders and _regroup(ddp):
        _orders[ddp] = _order_of(ddp)
    params = ddp._build_params_for_reducer()[0] if ddp.gradient_as_bucket_view else []
    views = [i for i, param in enumerate(params) if is_bucket_view(param.grad)]
    return {"order": _orders.get(ddp, []), "views": views}


def _regroup(ddp: Any) -> bool:
    """Whether it has regrouped, now or earlier."""
    ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()
    return bool(ddp._has_rebuilt_buckets)


def _order_of(ddp: Any) -> list[int]:
    """DDP notes the layout in its statistics, which it would update only at its next pass."""
    ddp.logger.set_runtime_stats_and_log()
    buckets = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    return [int(index) for index in buckets.replace(",", " ").split()]


def _impose(ddp: Any, layout: Layout) -> None:
    """A reducer can be told to regroup only in the order of its parameters, so it is made anew."""
    if not (layout["order"] or layout["views"]):
        return
    params, sparse = ddp._build_params_for_reducer()
    order = layout["order"] or range(len(params))
    if not len(order) == len(params) == ddp._get_ddp_logging_data()["num_parameter_tensors"]:
        return  # Parameters have been frozen or thawed, so the indices mean others.
    # New buckets would turn every gradient that they find into a view.
    apart = [(params[i], params[i].grad) for i in set(order).difference(layout["views"])]
    for param, _ in apart:
        param.grad = None
    _replace_reducer(ddp, [params[i] for i in order], [sparse[i] for i in order])
    if layout["order"]:
        ddp.reducer._push_all_rebuilt_params()
        _regroup(ddp)
        _orders[ddp] = layout["order"]
    for param, grad in apart:
        param.grad = grad


def _replace_reducer(ddp: Any, params: list[Tensor], sparse: list[bool]) -> None:
    ddp.reducer._remove_autograd_hooks()
    ddp.reducer = ddp.logger = None  # This frees the old buckets before there are new ones.
    ddp._has_rebuilt_buckets = False
    names = ddp._build_debug_param_to_name_mapping(params)
    ddp._ddp_init_helper(params, sparse, names, ddp.static_graph)
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
