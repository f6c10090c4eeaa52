"""What the optimizers take besides torch's arguments, and how groups are put to the daemon."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict

from .._client import Client

Transport = Literal["map", "send"]


class CommonOptions(TypedDict, total=False):
    """The keyword arguments of numd's that every optimizer takes."""

    client: Client | None
    """By default `numd.Client()`."""
    name: str | None
    """With a name the optimizer outlives this process. Without one it is freed like torch's."""
    resume: bool | None
    """For a name that has taken a step: True takes over its weights and state, False discards
    them, and the default raises Exists."""
    transport: Transport | Literal["auto"]
    """"auto" maps weights and gradients if it can, and otherwise sends them."""
    master: bool
    paged: bool
    clip_norm: float | None
    check: bool
    wait: bool
    """False. True has each step wait for the GPU, and so raise its own NonFiniteGradient."""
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
"""With the algorithm, these decide which state there is, so an optimizer cannot change them."""

_COMMON_KEYS = CommonOptions.__optional_keys__
_KEYS = _COMMON_KEYS | Options.__optional_keys__
DECOUPLED = "decoupled_weight_decay"
_ALWAYS_DECOUPLED = {"lion", "lamb", "ademamix"}  # and those with a window
_SWITCHES = {"amsgrad", "centered", "maximize", "nesterov", "skip_zeros", DECOUPLED}
_WARM_UPS = {"t_alpha", "t_beta3"}
_IMPOSSIBLE = {"capturable", "differentiable"}
_NOT_FOR_GROUPS = _KEYS - GROUP_DEFAULTS.keys() - {"name"}  # trainers label groups with "name"


def check_options(options: CommonOptions, window: Mapping[str, Any]) -> None:
    if unknown := options.keys() - (_COMMON_KEYS if window else _KEYS):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if not isinstance(client := options.get("client"), Client | None):
        raise TypeError(f"client must be a numd.Client, not a {type(client).__name__}")
    if not isinstance(name := options.get("name"), str | None):
        raise TypeError(f"name must be a string, not a {type(name).__name__}")
    if options.get("resume") and name is None:
        raise ValueError("resume=True needs the name of the optimizer to take over")
    if (transport := options.get("transport", "auto")) not in ("auto", "map", "send"):
        raise ValueError(f"transport must be 'auto', 'map' or 'send', not {transport!r}")


def check_possible(**options: object) -> None:
    for option, wanted in options.items():
        if wanted:
            raise ValueError(f"{option}=True is not possible: numd steps in another process")


class GroupReader:
    """Reads the hyperparameters `names` from a group, and refuses what would go unheeded.

    Any other key passes: schedulers and trainers keep their own in a group.
    """

    def __init__(self, algorithm: str, names: Iterable[str], window: Mapping[str, Any]) -> None:
        self._algorithm = algorithm
        self._converters = {name: _converter(name) for name in names}
        self._misplaced = _NOT_FOR_GROUPS | window.keys()
        fixed = dict.fromkeys(_SWITCHES, False) | GROUP_DEFAULTS
        fixed[DECOUPLED] = bool(window) or algorithm in _ALWAYS_DECOUPLED
        self._fixed = {key: value for key, value in fixed.items() if key not in self._converters}
        """Hyperparameters that the algorithm lacks, with the values that describe what it does."""
        self._watched = self._misplaced | self._fixed.keys() | _IMPOSSIBLE

    def check(self, group: Mapping[str, Any]) -> None:
        for key in sorted(self._watched.intersection(group)):
            if key in self._misplaced:
                raise ValueError(f"{key} is an option of the whole optimizer, not of a group")
            if key in _IMPOSSIBLE:
                check_possible(**{key: group[key]})
            elif _converter(key)(group[key]) != self._fixed[key]:
                raise ValueError(f"{self._algorithm} has no {key}, so it cannot be {group[key]}")

    def read(self, group: Mapping[str, Any]) -> dict[str, Any]:
        self.check(group)
        values = {name: convert(group[name]) for name, convert in self._converters.items()}
        if None in values.values():  # The daemon would take it for the value that it had before.
            raise ValueError(f"{min(k for k in values if values[k] is None)} cannot be None")
        return values


def state_settings(options: Mapping[str, Any], window: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"master": False, **window} if window else STATE_DEFAULTS
    return {key: _plain(options.get(key, value)) for key, value in defaults.items()}


def _converter(name: str) -> Callable[[Any], Any]:
    if name in _SWITCHES:
        return bool
    if name in _WARM_UPS:
        return lambda steps: _plain(steps) or 0
    return (lambda betas: [_plain(each) for each in betas]) if name == "betas" else _plain


def _plain(value: Any) -> Any:
    """NumPy's scalars and torch's as Python's."""
    return value.item() if hasattr(value, "item") else value
