"""Finds what takes part in the training, and has been left out of a run's parts."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .instances import instances_of
from .parts import Parts

_DEEPEST_WRAPPING = 3


def find_unlisted(parts: Parts) -> list[str]:
    """Their classes' names. The search walks every object, so it is made once."""
    survey = parts.survey()
    params = set(map(id, survey.params.values()))
    listed = set(map(id, survey.modules.values())) | set(_wrapped(list(parts.all.values())))
    return sorted(
        {
            type(each).__name__
            for each in instances_of(Optimizer, LRScheduler, nn.Module)
            if id(each) not in listed and _has_a_say(each, params)
        }
    )


def _wrapped(holders: list[Any]) -> Iterator[int]:
    """A part may save what it holds, as a chain of schedulers or an optimizer's wrapper does."""
    for _ in range(_DEEPEST_WRAPPING):
        yield from map(id, holders)
        holders = [inner for holder in holders for inner in _held_by(holder)]


def _held_by(holder: Any) -> list[Any]:
    if isinstance(holder, list | tuple):
        return list(holder)
    held = vars(holder).values() if hasattr(holder, "__dict__") else ()
    # A scheduler does not save its optimizer.
    return [v for v in held if not (isinstance(holder, LRScheduler) and isinstance(v, Optimizer))]


def _has_a_say(candidate: Any, params: set[int]) -> bool:
    """Whether it has state of its own that bears on those parameters."""
    found = vars(candidate)
    if isinstance(candidate, nn.Module):
        saved = found.get("_buffers", {}).keys() - found.get("_non_persistent_buffers_set", ())
        return bool(saved) and not params.isdisjoint(map(id, found["_parameters"].values()))
    optimizer = found.get("optimizer") if isinstance(candidate, LRScheduler) else candidate
    groups = getattr(optimizer, "param_groups", ())
    if type(candidate) is SGD and not any(group["momentum"] for group in groups):
        return False
    return any(id(param) in params for group in groups for param in group["params"])
