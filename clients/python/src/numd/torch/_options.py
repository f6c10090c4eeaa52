"""What the optimizers take besides torch's arguments, and how groups are put to the daemon."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from .._client import Client

Transport = Literal["map", "send"]


class _RequiredOptions(TypedDict):
    client: Client
    name: str
    """Of the run: an optimizer of this name in numd is carried on."""


class CommonOptions(_RequiredOptions, total=False):
    """The keyword arguments of numd's that every optimizer takes."""

    resume: bool
    """True. False discards the run of this name, with its weights."""
    transport: Transport | Literal["auto"]
    """"auto" maps weights and gradients if it can, and otherwise sends them."""
    master: bool
    paged: bool
    clip_norm: float | None
    check: bool
    workers: int | Literal["env"]
    """1. So many processes take each step together. "env" reads WORLD_SIZE and RANK."""
    worker: int
    """Which of them this is, from 0."""
    timeout: float
    """Seconds that a step waits for the other workers."""


class Options(CommonOptions, total=False):
    """Those of the optimizers without a window. The last three can differ from group to group."""

    state: Literal["fp32", "blockwise8", "static8"]
    min_8bit_size: int
    max_unorm: float
    percentile_clipping: int
    skip_zeros: bool


GROUP_DEFAULTS = {"max_unorm": 0.0, "percentile_clipping": 100, "skip_zeros": False}
STATE_DEFAULTS = {"state": "fp32", "min_8bit_size": 4096, "master": True}
"""With the algorithm, these decide which state there is, so a run cannot change them."""

_COMMON_KEYS = CommonOptions.__required_keys__ | CommonOptions.__optional_keys__
_KEYS = _COMMON_KEYS | Options.__optional_keys__
_NOT_FOR_GROUPS = _KEYS - GROUP_DEFAULTS.keys() - {"name"}  # trainers label groups with "name"


def check_options(options: CommonOptions, window: Mapping[str, Any]) -> None:
    if unknown := options.keys() - (_COMMON_KEYS if window else _KEYS):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if missing := Options.__required_keys__ - options.keys():
        raise TypeError(f"missing the keyword argument {min(missing)!r}")
    if not isinstance(options["client"], Client):
        raise TypeError(f"client must be a numd.Client, not a {type(options['client']).__name__}")
    if (transport := options.get("transport", "auto")) not in ("auto", "map", "send"):
        raise ValueError(f"transport must be 'auto', 'map' or 'send', not {transport!r}")


def check_group(group: Mapping[str, Any], window: Mapping[str, Any]) -> None:
    if misplaced := group.keys() & (_NOT_FOR_GROUPS | window.keys()):
        raise ValueError(f"{min(misplaced)} is an option of the whole optimizer, not of a group")
    if window and (unknown := group.keys() & {"maximize", *GROUP_DEFAULTS}):
        raise ValueError(f"an optimizer with a window has no {min(unknown)}")


def state_settings(options: Mapping[str, Any], window: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"master": False, **window} if window else STATE_DEFAULTS
    return {key: _plain(options.get(key, value)) for key, value in defaults.items()}


def hyperparameters(group: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """As plain numbers. Schedulers and trainers keep keys of their own in a group."""
    return {name: _plain(group[name]) for name in names}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return value.item() if hasattr(value, "item") else value
