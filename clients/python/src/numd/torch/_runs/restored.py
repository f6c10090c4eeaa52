"""Guards what a rerun has restored against the code that comes before its first iteration.

That code also ran in the first life, before step 0, so a checkpoint already holds its effects.
"""

from typing import Any

from ..._errors import Conflict
from .frozen import fingerprints
from .generators import set_global_states
from .parts import Parts
from .settings import difference
from .tree import local


class Restored:
    """Unless the script is `strict`ly the same, it may mean to change weights and settings."""

    def __init__(self, name: str, parts: Parts, generators: dict[str, Any], strict: bool) -> None:
        self._name, self._parts, self._generators = name, parts, generators
        self._settings = parts.start()
        self._weights = self._fingerprints() if strict else None

    def reinstate(self) -> None:
        """Undoes random draws and calls of train() or eval(), and refuses any other change."""
        if self._weights is not None and (change := self._find_change(self._weights)):
            raise Conflict(
                f"the run {self._name!r} has resumed, and the script has since changed {change}, "
                "which the first launch did only before its first step. Do that before making "
                "the Run, or only at the right run.step; or pass resume=True to keep the change"
            )
        if self._weights is not None:
            self._parts.survey().set_flags(self._settings["flags"])
        set_global_states(self._generators)

    def _find_change(self, weights: dict[str, str]) -> str | None:
        now = self._parts.start()
        for section in ("groups", "options", "schedulers"):
            if found := difference(self._settings[section], now[section], shared_keys=True):
                return f"{found.path[-1]} in {found.path[0]!r}"
        found_weights = self._fingerprints()
        changed = (key for key, value in weights.items() if found_weights.get(key) != value)
        return next((f"the weights {key}" for key in changed), None)

    def _fingerprints(self) -> dict[str, str]:
        params = self._parts.survey().params
        return fingerprints({key: local(param.detach()) for key, param in params.items()})
