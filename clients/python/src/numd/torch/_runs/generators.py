"""The states of random generators: the global ones, and those that a loader keeps to itself."""

import random
from collections import deque
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

GENERATOR_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DEEPEST = 6
_LONGEST_COLLECTION = 64  # A longer one is data, and could take long to search.
_MOST_OBJECTS = 10_000


def global_generators() -> dict[str, Any]:
    """Those of the CPU. A module stands for the generator behind its functions."""
    return {"torch": torch.default_generator, "numpy": np.random, "random": random}


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return version, np.array(words, np.int64), gauss


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))
    else:
        generator.set_state(state)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def bytes_in(state: Any) -> bytes:
    """These are equal just if two states of a generator are."""
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    if isinstance(state, np.ndarray):
        return state.tobytes()
    if isinstance(state, dict | tuple):
        return b",".join(map(bytes_in, state.values() if isinstance(state, dict) else state))
    return repr(state).encode()


def global_states() -> dict[str, Any]:
    """A script that has not started CUDA has drawn nothing there, and this does not start it."""
    states = {name: state_of(generator) for name, generator in global_generators().items()}
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    states["cuda"] = torch.cuda.get_rng_state_all() if started else []
    return states


def set_global_states(states: Mapping[str, Any]) -> None:
    for name, generator in global_generators().items():
        set_state(generator, states[name])
    if states["cuda"] and torch.cuda.is_available():
        # If this were put off until CUDA starts, an earlier manual_seed would be applied after it.
        torch.cuda.init()  # type: ignore[no-untyped-call]
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


def generators_in(root: object) -> dict[str, Any]:
    """The generators among an object's attributes and theirs, each by the shortest way to it."""
    found = {}
    seen = {id(root), id(torch.default_generator)}
    waiting = deque([("", root, 0)])
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value, depth = waiting.popleft()
        if isinstance(value, GENERATOR_KINDS):
            if not isinstance(value, random.SystemRandom):
                found[path] = value
        elif depth < _DEEPEST:
            for name, child in _children(value):
                if id(child) not in seen and name != "_iterator":  # of persistent workers
                    seen.add(id(child))
                    waiting.append((f"{path}.{name}", child, depth + 1))
    return found


def _children(value: Any) -> list[tuple[Any, Any]]:
    if type(value) in (list, tuple, dict):
        if len(value) > _LONGEST_COLLECTION:
            return []
        return list(value.items() if isinstance(value, dict) else enumerate(value))
    if isinstance(value, type | ModuleType | FunctionType):
        return []
    return list(getattr(value, "__dict__", {}).items())
