"""What this process remembers of its earlier Runs, since a notebook makes the same one again."""

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._client import Client
from .parts import Parts, Start
from .settings import merge


@dataclass
class Life:
    """One Run, from its constructor on. This holds no reference to it or to its parts."""

    run: Callable[[], Any]
    parts: dict[str, Callable[[], Any]]
    start: Start
    end: Start | None = None
    """The same settings as the last loop left them."""
    finished: bool = False

    def start_of(self, parts: Parts, now: Start) -> Start:
        """A part that this life has trained is as it started, but for what was set since."""
        same = {name for name, part in self.parts.items() if part() is parts.all.get(name, self)}
        recalled = merge(self.end or now, self.start, now)
        start = {}
        for section, entries in now.items():
            if section == "flags":
                start[section] = {
                    attribute: _recall(flags, recalled[section][attribute], same)
                    for attribute, flags in entries.items()
                }
            else:
                start[section] = _recall(entries, recalled[section], same)
        return start


def _recall(now: dict[str, Any], recalled: dict[str, Any], parts: set[str]) -> dict[str, Any]:
    """Each key is a part's name, or starts with one and a slash."""
    return now | {k: v for k, v in recalled.items() if k in now and k.partition("/")[0] in parts}


_lives: dict[tuple[int, str, str, str], Life] = {}


def _key(client: Client, name: str) -> tuple[int, str, str, str]:
    return os.getpid(), client.url, client.name, name


def last_life(client: Client, name: str) -> Life | None:
    return _lives.get(_key(client, name))


def begin_life(client: Client, name: str, run: object, parts: Parts, start: Start) -> Life:
    trained = parts.modules | parts.optimizers | parts.schedulers
    life = Life(weakref.ref(run), {key: weakref.ref(part) for key, part in trained.items()}, start)
    _lives[_key(client, name)] = life
    return life


def forget_life(client: Client, name: str) -> None:
    _lives.pop(_key(client, name), None)
