"""Reads and sets the state of DDP's reducer, for which torch has no public calls.

A gradient's place in its bucket decides in which order the ranks' values are added up. DDP starts
with one bucket, and after its first synchronized pass regroups the parameters in the order in which
their gradients came. A rerun's first pass would thus round otherwise than the unbroken run's did.
"""

from typing import Any, TypedDict
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._addresses import is_bucket_view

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


def layout_of(ddp: Any) -> Layout:
    """DDP regroups only once, and would do so at its next pass if this did not."""
    if ddp not in _orders and _regroup(ddp):
        _orders[ddp] = _order_of(ddp)
    params = ddp._build_params_for_reducer()[0] if ddp.gradient_as_bucket_view else []
    views = [i for i, param in enumerate(params) if is_bucket_view(param.grad)]
    return {"order": _orders.get(ddp, []), "views": views}


def is_about_to_regroup(ddp: Any) -> bool:
    """With a static graph, DDP learns the order only in its second pass. Between the two, a rerun
    would need two more."""
    has_passed = ddp.static_graph and ddp._static_graph_delay_allreduce_enqueued
    return has_passed and not _regroup(ddp)


def _regroup(ddp: Any) -> bool:
    """Whether it has regrouped, now or earlier."""
    ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()
    return bool(ddp._has_rebuilt_buckets)


def _order_of(ddp: Any) -> list[int]:
    """DDP notes the layout in its statistics, which it would update only at its next pass."""
    ddp.logger.set_runtime_stats_and_log()
    buckets = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    return [int(index) for index in buckets.replace(",", " ").split()]


def impose(ddp: Any, layout: Layout) -> None:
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


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, param: Tensor) -> Tensor:
        return torch.zeros((), device=param.device)

    @staticmethod
    def backward(context: Any, *_: Any) -> None:
        return None


def mark_used(params: list[Tensor]) -> None:
    """Has DDP reduce their gradients at its next synchronized pass, even if that does not use them.

    DDP notes each parameter that a backward pass reaches, and this one changes no gradient.
    """
    for param in params:
        if not param.requires_grad:
            continue
        hooks = param._backward_hooks or {}
        hidden = dict(hooks)
        hooks.clear()  # The script's own would be called with None.
        try:
            with torch.enable_grad():
                _NoGradient.apply(param).backward()  # type: ignore[no-untyped-call]
        finally:
            hooks.update(hidden)
