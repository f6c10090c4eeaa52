"""The parts of a run: reading their state, and giving it back to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from .._optimizer import Optimizer
from . import schedules
from .generators import GENERATOR_KINDS, set_state, state_of
from .modules import Survey, fully_sharded_in, holds_unreduced_gradients
from .settings import merge, merge_group, plain
from .tree import Encoder, Node, local, place_of

OWN_PART = "numd"
"""It holds what a checkpoint has besides the script's parts."""

Start = dict[str, Any]
"""How a script set its parts up: the `flags`, and by part the hyperparameters of `groups` and of
`schedulers`."""

_MEMBERSHIP = ("params", "param_names")
_SHAPING_STATE = ("amsgrad", "centered")
_OWN_SETTINGS = ("clip_norm", "check")


@dataclass
class Reading:
    """The parts at one moment. Its tensors are theirs, and not copies."""

    survey: Survey
    encoder: Encoder
    nodes: dict[str, Node]
    members: dict[str, list[list[str]]]
    """For each optimizer and group, the names of its parameters."""

    def frozen(self) -> dict[str, Tensor]:
        """The tensors that are parameters which need no gradient."""
        params = self.survey.params.values()
        places = {place_of(local(param)) for param in params if not param.requires_grad}
        tensors = self.encoder.tensors.items() if places else ()
        return {key: tensor for key, tensor in tensors if place_of(tensor) in places}


class Parts:
    def __init__(self, parts: Mapping[str, Any]) -> None:
        self.all = _checked(parts)
        self.modules = self._of_class(nn.Module)
        self.optimizers = self._of_class(torch.optim.Optimizer)
        self.resident: dict[str, Optimizer] = self._of_class(Optimizer)
        """The optimizers whose state is in the daemon, which it never leaves."""
        self.schedulers = self._of_class(LRScheduler)
        taken = self.modules | self.optimizers
        self.others = {name: part for name, part in self.all.items() if name not in taken}
        self._fully_sharded = list(chain(*map(fully_sharded_in, self.modules.values())))
        for name, optimizer in self.resident.items():
            if optimizer._world.size > 1:
                raise ValueError(
                    f"the part {name!r} is shared by workers, so no one of them can take it back "
                    "to a checkpoint; use DDP and an optimizer without workers="
                )

    def _of_class(self, kind: type) -> dict[str, Any]:
        return {name: part for name, part in self.all.items() if isinstance(part, kind)}

    def kinds(self) -> dict[str, str]:
        """What each part is, as far as another kind could not use its state."""
        kinds = dict.fromkeys(self.all, "an object") | dict.fromkeys(self.modules, "a module")
        kinds |= {name: type(part).__name__ for name, part in self.schedulers.items()}
        for name, optimizer in self.optimizers.items():
            groups = optimizer.param_groups
            traits = [key for key in _SHAPING_STATE if any(group.get(key) for group in groups)]
            if name in self.resident:
                traits += [f"{key}={value!r}" for key, value in optimizer._settings.items()]
            title = "numd's optimizer" if name in self.resident else type(optimizer).__name__
            kinds[name] = f"{title} ({', '.join(sorted(traits))})" if traits else title
        return kinds

    def start(self) -> Start:
        return {
            "flags": self.survey().flags(),
            "groups": {
                name: {i: plain(_settings_of(g)) for i, g in enumerate(optimizer.param_groups)}
                for name, optimizer in self.optimizers.items()
            },
            "options": {name: _options_of(part) for name, part in self.resident.items()},
            "schedulers": {
                # This key is no hyperparameter: it follows the optimizer's groups.
                name: schedules.without(plain(part.state_dict()), "_last_lr")
                for name, part in self.schedulers.items()
            },
        }

    def hide_gradients(self) -> bool:
        return any(map(holds_unreduced_gradients, self._fully_sharded))

    def read(self) -> Reading:
        # This comes before the survey, since FSDP2 goes back to its shards for it.
        states = {name: module.state_dict() for name, module in self.modules.items()}
        survey, members = self._survey()
        encoder, nodes = Encoder(), {}
        for name, state in states.items():
            unwrapped = {survey.unwrapped(name, key): value for key, value in state.items()}
            nodes[name] = encoder.encode(name, unwrapped)
        for name in self.optimizers:
            nodes[name] = encoder.encode(name, self._optimizer_state(name, survey, members[name]))
        for name, part in self.others.items():
            nodes[name] = encoder.encode(name, part.state_dict())
        return Reading(survey, encoder, nodes, members)

    def survey(self) -> Survey:
        return self._survey()[0]

    def _survey(self) -> tuple[Survey, dict[str, list[list[str]]]]:
        """A parameter that no module has counts as its optimizer's, and goes by its position."""
        survey = Survey(self.modules)
        names = {id(param): name for name, param in reversed(survey.params.items())}
        members = {}
        for part, optimizer in self.optimizers.items():
            groups = [group["params"] for group in optimizer.param_groups]
            for position, param in enumerate(chain(*groups)):
                if id(param) not in names:
                    names[id(param)] = f"{part}/params.{position}"
                    survey.params[names[id(param)]] = param
            members[part] = [[names[id(param)] for param in group] for group in groups]
        return survey, members

    def _optimizer_state(self, part: str, survey: Survey, members: list[list[str]]) -> Any:
        optimizer = self.optimizers[part]
        if part in self.resident:
            groups = [{**group, "params": None} for group in optimizer.param_groups]
            state = {"param_groups": groups, "options": _options_of(optimizer)}
        else:
            state = dict(optimizer.state_dict())
        prefix = f"{part}/params."
        state["params"] = {
            name.removeprefix(prefix): survey.params[name].detach()
            for name in chain(*members)
            if name.startswith(prefix)
        }
        return state

    def load(
        self,
        states: dict[str, Any],
        members: Mapping[str, list[list[str]]],
        old: Start,
        new: Start,
        lenient: bool,
    ) -> None:
        """Loads all but the daemon's state. Where the starts differ, the new one's values apply."""
        survey, own = self.survey(), states[OWN_PART]
        replayed: set[str] = set()
        trained = {key: flags | own["flags"][key] for key, flags in old["flags"].items()}
        survey.set_flags(merge(old["flags"], trained, new["flags"]))
        for name, module in self.modules.items():
            survey.load(name, module, states[name])
        for name in self.optimizers:
            state = dict(states[name])
            for position, weights in state.pop("params").items():
                local(survey.params[f"{name}/params.{position}"].detach()).copy_(local(weights))
            before, now = old["groups"][name], new["groups"][name]
            state["param_groups"] = [
                merge_group(before[i], group, now[i]) if i in before and i in now else group
                for i, group in enumerate(state["param_groups"])
            ]
            if lenient:
                replayed |= self._replay_schedule(name, states, state["param_groups"], old, new)
            self._add_groups(name, state["param_groups"], members[name], survey)
            if name in self.resident:
                state["options"] = merge(
                    old["options"][name], state["options"], new["options"][name]
                )
                _load_resident(self.resident[name], state)
            else:
                _load_optimizer(self.optimizers[name], state)
        for name, part in self.others.items():
            state = states[name]
            if name in self.schedulers and name not in replayed:
                state = merge(old["schedulers"][name], state, new["schedulers"][name])
                if old["groups"] != new["groups"]:
                    schedules.set_last_lr(state, [g["lr"] for g in part.optimizer.param_groups])
            part.load_state_dict(state)
        survey.set_gradients(own["gradients"])

    def _replay_schedule(
        self,
        part: str,
        states: dict[str, Any],
        groups: list[dict[str, Any]],
        old: Start,
        new: Start,
    ) -> set[str]:
        """Gives the names of the schedulers whose states it has replaced."""
        optimizer = self.optimizers[part]
        own = {name: each for name, each in self.schedulers.items() if each.optimizer is optimizer}
        changed = any(
            schedules.may_have_changed(each, old["schedulers"][name], new["schedulers"][name])
            for name, each in own.items()
        )
        return set(own) if changed and schedules.replay(optimizer, own, states, groups) else set()

    def _add_groups(
        self, part: str, groups: list[dict[str, Any]], members: list[list[str]], survey: Survey
    ) -> None:
        optimizer = self.optimizers[part]
        have = len(optimizer.param_groups)
        for group, names in zip(groups[have:], members[have:], strict=True):
            params: list[Any] = [survey.params[name] for name in names]
            if "param_names" in optimizer.param_groups[0]:
                params = list(zip(group.get("param_names", names), params, strict=True))
            optimizer.add_param_group({**_settings_of(group), "params": params})


class _Values:
    """Makes a part of a dict, which is restored in place."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values

    def state_dict(self) -> dict[Any, Any]:
        return self._values

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self._values.clear()
        self._values.update(state)


class _Generator:
    """Makes a part of a random generator."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        return {"state": state_of(self._generator)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state(self._generator, state["state"])


def _as_part(name: str, value: Any) -> Any:
    if all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict")):
        return value
    if type(value) is dict:
        return _Values(value)
    if isinstance(value, GENERATOR_KINDS):
        return _Generator(value)
    # An OrderedDict is most likely a state_dict, into which nothing could be restored.
    raise TypeError(
        f"the part {name!r} is a {type(value).__name__}, which lacks state_dict() or "
        "load_state_dict(); give an object that has both, a plain dict or a random generator"
    )


def _checked(parts: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(parts, Mapping):
        raise TypeError(
            f'parts must be a dict such as {{"model": model}}, not a {type(parts).__name__}'
        )
    for name in parts:
        usable = isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= 64
        if not usable or "/" in name or name == OWN_PART:
            raise ValueError(
                f"{name!r} cannot name a part; use up to 64 bytes of text without a slash, "
                f"other than {OWN_PART!r}"
            )
    return {name: _as_part(name, value) for name, value in parts.items()}


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERSHIP}


def _options_of(optimizer: Optimizer) -> dict[str, Any]:
    return {key: plain(getattr(optimizer, key)) for key in _OWN_SETTINGS}


def _load_resident(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group.update(_settings_of(saved))
    for key in _OWN_SETTINGS:
        setattr(optimizer, key, state["options"][key])


def _load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    for saved in state["param_groups"]:
        saved.pop("param_names", None)  # This script's may have other prefixes.
    optimizer.load_state_dict(state)
    # torch converts the state to each parameter's dtype, which would lose a wider one's bits.
    params = chain(*(group["params"] for group in optimizer.param_groups))
    for position, param in enumerate(params):
        for key, saved in state.get("state", {}).get(position, {}).items():
            loaded = optimizer.state[param].get(key)
            both = isinstance(saved, Tensor) and isinstance(loaded, Tensor)
            if both and loaded.dtype != saved.dtype:
                optimizer.state[param][key] = saved
