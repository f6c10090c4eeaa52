"""Puts a run on another schedule than the one that it was started with.

Most of torch's schedulers work out each rate from the one before. A checkpoint's rate is therefore
of no use to a schedule that has changed: a cosine that has reached 0 would stay there. So the
script's own schedulers, which are still at their start, are stepped as often as the run's were.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from .settings import difference, plain


def without(state: Any, key: str) -> Any:
    """A scheduler's state, and that of any inside it, without that key."""
    if type(state) is list:
        return [without(item, key) for item in state]
    if type(state) is dict:
        return {name: without(item, key) for name, item in state.items() if name != key}
    return state


def set_last_lr(state: dict[str, Any], rates: list[Any]) -> None:
    if "_last_lr" in state:
        state["_last_lr"] = copy.deepcopy(rates)
    for inner in state.get("_schedulers", ()):
        set_last_lr(inner, rates)


def may_have_changed(scheduler: LRScheduler, old: Any, new: Any) -> bool:
    """`old` and `new` are its starting states. Another rate is no other schedule, and a LambdaLR's
    function is not in its state."""
    changed = difference(without(old, "base_lrs"), without(new, "base_lrs"), shared_keys=True)
    return bool(changed) or isinstance(scheduler, LambdaLR)


def replay(
    optimizer: Optimizer,
    schedulers: Mapping[str, LRScheduler],
    states: dict[str, Any],
    groups: list[dict[str, Any]],
) -> bool:
    """Overwrites the schedulers' saved `states`, and what they set in the saved `groups`.

    It changes nothing and returns False if the schedule depends on more than its count.
    """
    counts = {n: (_count(s.state_dict()), _count(states[n])) for n, s in schedulers.items()}
    if len(groups) != len(optimizer.param_groups) or any(
        isinstance(schedulers[name], ReduceLROnPlateau) or not 0 <= now <= saved
        for name, (now, saved) in counts.items()
    ):
        return False
    before = [plain({**group, "params": None}) for group in optimizer.param_groups]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped.
        for count in range(max(saved for _, saved in counts.values())):
            for name, (now, saved) in counts.items():
                if now <= count < saved:
                    schedulers[name].step()
    states |= {name: copy.deepcopy(each.state_dict()) for name, each in schedulers.items()}
    for group, live, start in zip(groups, optimizer.param_groups, before, strict=True):
        for key in start.keys() - {"params"}:
            if key == "lr" or difference(start[key], plain(live[key])):
                group[key] = copy.deepcopy(live[key])
    return True


def _count(state: Mapping[str, Any]) -> int:
    """How often a scheduler has been stepped, or -1 if it does not say. A chain's members do."""
    if "last_epoch" in state:
        return int(state["last_epoch"])
    return _count(state["_schedulers"][0]) if state.get("_schedulers") else -1
