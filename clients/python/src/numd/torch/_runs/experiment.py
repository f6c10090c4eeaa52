"""What tells one experiment from another, so that a reused name inherits nothing by accident."""

import getpass
import hashlib
import json
import os
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ..._http import to_json
from .frozen import fingerprints
from .parts import OWN_PART, Parts, Reading, Start
from .record import Record, compact
from .settings import Difference, difference
from .tree import Node, from_node, names_in, specs_in, to_node

_LAUNCHER_OPTION = re.compile(r"--local[-_]rank(=\d+)?")
_LONGEST_VALUE = 80


@dataclass
class Experiment:
    """A script as it made its Run. Every checkpoint has this."""

    config: Any
    user: str
    salt: str
    arguments: list[str]
    """Short digests, since a command line can hold secrets, and checkpoints get exported."""
    ranks: int
    kinds: dict[str, str]
    layouts: dict[str, dict[str, str]]
    """For each part but the optimizers, what its state had besides parameters."""
    start: Start

    @classmethod
    def of(
        cls, parts: Parts, reading: Reading, start: Start, config: Any, ranks: int
    ) -> "Experiment":
        try:
            config = json.loads(to_json(config))
        except (TypeError, ValueError) as cause:
            raise TypeError(
                f"config must be a JSON value, made of dicts, lists, strings and numbers: {cause}"
            ) from None
        layouts = {
            name: _layout(name, reading.nodes[name], parts, reading)
            for name in parts.modules | parts.others
        }
        salt = secrets.token_hex(8)
        digests = [_digest(salt, word) for word in _arguments()]
        return cls(config, _user(), salt, digests, ranks, parts.kinds(), layouts, start)

    def to_json(self) -> str:
        return compact({**vars(self), "start": to_node(OWN_PART, self.start)})

    @classmethod
    def from_json(cls, text: str) -> "Experiment":
        fields = json.loads(text)
        return cls(**{**fields, "start": from_node(fields["start"])})


@dataclass
class Comparison:
    """This script beside a checkpoint. Each difference is a clause in which "it" is the run."""

    old: Experiment
    record: Record
    new: Experiment
    parts: Parts
    reading: Reading

    def obstacles(self) -> Iterator[str]:
        """The differences with which the checkpoint cannot be loaded. Only the first is sound."""
        if self.old.ranks != self.new.ranks:
            yield f"it has {self.old.ranks} ranks, not {self.new.ranks}"
        for name in self.old.kinds | self.new.kinds:
            before, now = self.old.kinds.get(name), self.new.kinds.get(name)
            if before is None or now is None:
                yield _one_sided(f"part {name!r}", in_run=now is None)
            elif before != now:
                yield f"its part {name!r} is {before}, not {now}"
        for name, node in self.reading.nodes.items():
            saved = dict(specs_in(self.record.nodes[name]))
            if name in self.parts.optimizers:
                yield from self._member_obstacles(name)
            for key, spec in specs_in(node):
                if key in self.reading.survey.params and saved.get(key) != spec:
                    yield _unlike(key, saved.get(key), spec)
            if name in self.parts.modules:
                yield from self._key_obstacles(name)
            if name in self.new.layouts:
                yield from self._layout_obstacles(name)
        for key in self.record.fingerprints.keys() - self.reading.encoder.tensors.keys():
            yield _one_sided(key, in_run=True)

    def _key_obstacles(self, part: str) -> Iterator[str]:
        saved, live = (set(names_in(n[part])) for n in (self.record.nodes, self.reading.nodes))
        for key in sorted(saved ^ live):
            if key in live or not self.reading.survey.buffer_home(f"{part}/{key}"):
                yield _one_sided(f"{part}/{key}", in_run=key in saved)

    def _layout_obstacles(self, part: str) -> Iterator[str]:
        """State can grow as it is trained, so the part may be as it started or as it was saved."""
        before, now = self.old.layouts[part], self.new.layouts[part]
        if now != _layout(part, self.record.nodes[part], self.parts, self.reading):
            for key in before | now:
                if before.get(key) != now.get(key):
                    yield _unlike(key, before.get(key), now.get(key))

    def _member_obstacles(self, part: str) -> Iterator[str]:
        saved, live = self.record.members[part], self.reading.members[part]
        started = len(self.old.start["groups"][part])
        if not started <= len(live) <= len(saved):
            yield f"its part {part!r} has {max(started, len(saved))} groups, not {len(live)}"
        for index, (before, now) in enumerate(zip(saved, live, strict=False)):
            where = f"group {index} of its part {part!r}"
            for old, new in zip(before, now, strict=False):
                if old != new:
                    yield f"{where} has {old} where this script has {new}"
            if len(before) != len(now):
                yield f"{where} has {len(before)} parameters, not {len(now)}"
        for name in chain(*saved[len(live) :]):
            if name not in self.reading.survey.params:
                yield (
                    f"its part {part!r} was given {name} later, which no module has; "
                    "call add_param_group before you make the Run"
                )
        if optimizer := self.parts.resident.get(part):
            names = list(chain(*live))
            for position in set(optimizer._checkpoint_source()[1]) - set(self.record.held[part]):
                yield (
                    f"its part {part!r} had never trained {names[position]}; "
                    "keep that frozen until the Run is made"
                )

    def changes(self, known: Mapping[str, str]) -> Iterator[str]:
        """The differences that resume=True accepts. `known` has fingerprints that are at hand."""
        if found := difference(self.old.config, self.new.config):
            yield _changed("config" + "".join(f"[{key!r}]" for key in found.path), found)
        if found := difference(*self._hyperparameters(), shared_keys=True):
            part, *path = found.path
            if part in self.parts.optimizers and isinstance(path[0], int):
                yield _changed(f"starting {path[1]} in group {path[0]} of {part!r}", found)
            else:
                yield _changed(f"starting {'.'.join(map(str, path))} in {part!r}", found)
        flags = [each.start["flags"]["requires_grad"] for each in (self.old, self.new)]
        if found := difference(*flags, shared_keys=True):
            yield f"it started with {found.path[0]} {'not frozen' if found.old else 'frozen'}"
        saved, tensors = self.record.fingerprints, self.reading.encoder.tensors
        ours = {**known, **fingerprints({key: tensors[key] for key in saved if key not in known})}
        if changed := [key for key in saved if saved[key] != ours[key]]:
            yield f"its frozen weights {changed[0]} have other values than this script's"
        if self.old.user != self.new.user:
            yield f"its user is {self.old.user!r}, not {self.new.user!r}"
        yield from self._argument_changes()

    def _hyperparameters(self) -> Iterator[dict[str, Any]]:
        """A group's initial_lr comes first, since that is the lr which the script names."""
        for start in (self.old.start, self.new.start):
            groups = {
                name: {i: {**g, "lr": g.get("initial_lr", g.get("lr"))} for i, g in each.items()}
                | start["options"].get(name, {})
                for name, each in start["groups"].items()
            }
            yield groups | start["schedulers"]

    def _argument_changes(self) -> Iterator[str]:
        words, saved = _arguments(), self.old.arguments
        for index, word in enumerate(words):
            if saved[index : index + 1] != [_digest(self.old.salt, word)]:
                option = words[index - 1] if index else ""
                follows = option.startswith("-") and not word.startswith("--")
                shown = f"{option} {word}" if follows else word
                yield f"its command-line arguments differ from these at {shown!r}"
                return
        if len(saved) > len(words):
            yield f"it had {len(saved)} command-line arguments, not {len(words)}"


def _layout(part: str, node: Node, parts: Parts, reading: Reading) -> dict[str, str]:
    names = [] if part in parts.modules or part in parts.schedulers else names_in(node)
    specs = {key: spec for key, spec in specs_in(node) if key not in reading.survey.params}
    return {f"{part}/{name}": "no tensor" for name in names} | specs


def _one_sided(subject: str, *, in_run: bool) -> str:
    if in_run:
        return f"it has {subject}, which this script lacks"
    return f"it lacks {subject}, which this script has"


def _unlike(key: str, before: str | None, now: str | None) -> str:
    if before is None or now is None:
        return _one_sided(key, in_run=now is None)
    return f"its {key} is {before}, not {now}"


def _changed(subject: str, found: Difference) -> str:
    old, new = (repr(value)[:_LONGEST_VALUE] for value in (found.old, found.new))
    return f"its {subject} is {old}, not {new}"


def _digest(salt: str, word: str) -> str:
    return hashlib.sha256(salt.encode() + os.fsencode(word)).hexdigest()[:8]


def _arguments() -> list[str]:
    """The script's own. A notebook's are its kernel's, and a launcher adds the local rank."""
    if _in_notebook():
        return []
    words, kept = iter(sys.argv[1:]), []
    for word in words:
        if not (match := _LAUNCHER_OPTION.fullmatch(word)):
            kept.append(word)
        elif not match[1]:
            next(words, None)
    return kept


def _in_notebook() -> bool:
    program = sys.argv[0] if sys.argv else ""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or bool(re.search(r"ipykernel|kernel_launcher", program))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())
