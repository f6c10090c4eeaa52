"""What the optimizers take besides torch's arguments, and how groups are put to the daemon."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from .._client import Client

Transport = Literal["map", "send"]


class _RequiredOptions(TypedDict):
    client: Client
    name: str
    """Of the run: an optimizer of this name in numd is carried on."""


class Options(_RequiredOptions, total=False):
    """numd's keyword arguments. The last three can differ from group to group."""

    resume: bool
    """True. False discards the run of this name, with its weights."""
    transport: Transport | Literal["auto"]
    """"auto" maps weights and gradients if it can, and otherwise sends them."""
    state: Literal["fp32", "blockwise8", "static8"]
    min_8bit_size: int
    master: bool
    paged: bool
    clip_norm: float | None
    check: bool
    max_unorm: float
    percentile_clipping: int
    skip_zeros: bool


GROUP_DEFAULTS = {"max_unorm": 0.0, "percentile_clipping": 100, "skip_zeros": False}
STATE_DEFAULTS = {"state": "fp32", "min_8bit_size": 4096, "master": True}
"""With the algorithm, these decide which state there is, so a run cannot change them."""

_KEYS = Options.__required_keys__ | Options.__optional_keys__
_NOT_FOR_GROUPS = _KEYS - GROUP_DEFAULTS.keys() - {"name"}  # trainers label groups with "name"


def check_options(options: Options) -> None:
    if unknown := options.keys() - _KEYS:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if missing := Options.__required_keys__ - options.keys():
        raise TypeError(f"missing the keyword argument {min(missing)!r}")
    if not isinstance(options["client"], Client):
        raise TypeError(f"client must be a numd.Client, not a {type(options['client']).__name__}")
    if (transport := options.get("transport", "auto")) not in ("auto", "map", "send"):
        raise ValueError(f"transport must be 'auto', 'map' or 'send', not {transport!r}")


def check_group(group: Mapping[str, Any]) -> None:
    if misplaced := group.keys() & _NOT_FOR_GROUPS:
        raise ValueError(f"{min(misplaced)} is an option of the whole optimizer, not of a group")


def hyperparameters(group: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """As plain numbers. Schedulers and trainers keep keys of their own in a group."""
    return {name: _plain(group[name]) for name in names}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return value.item() if hasattr(value, "item") else value
