"""Takes a run's checkpoints, together with the other ranks."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._errors import OutOfMemory, QuotaExceeded, StorageError
from ..._owner import Claim
from .experiment import Experiment
from .frozen import Frozen
from .generators import global_states
from .history import Checkpoints, common_steps
from .parts import OWN_PART, Parts
from .record import Record, compact
from .stored import StoredRun
from .team import Team
from .transfer import Transfer
from .wrappers import Wrappers

_log = logging.getLogger("numd")


class Saver:
    """`tag` marks this life's checkpoints, and `base` is the step that it resumed from."""

    def __init__(
        self,
        stored: StoredRun,
        claim: Claim,
        transfer: Transfer,
        team: Team,
        parts: Parts,
        experiment: Experiment,
        frozen: Frozen,
        tag: str,
    ) -> None:
        self.base = 0
        self.durable = False
        self.has_saved = False
        self.wrappers = Wrappers(parts, team)
        self._stored, self._claim, self._transfer = stored, claim, transfer
        self._team, self._parts, self._frozen, self._tag = team, parts, frozen, tag
        self._experiment = experiment.to_json()
        self._flags = experiment.start["flags"]
        self._reported: str | None = None
        self._told_of_disk = False

    def carry_on(self, work: Callable[[], Any]) -> Any:
        return self._claim.carry_on(work, self._transfer.forget)

    def hides_gradients(self) -> bool:
        """Whether any rank has gradients that a checkpoint cannot see. Every rank must call it."""
        return any(self._team.gather(self._parts.hide_gradients()))

    def save(
        self, step: int, position: Any, *, in_loop: bool, last: bool = False, must: bool = True
    ) -> None:
        """Unless it `must` succeed, a lack of room is logged, and training can go on."""
        query = self._agree_on_query(step, self._team.agree(self._look), last)
        agreed = {
            "in_loop": in_loop,
            "finished": last,
            "unreduced": last and self.hides_gradients(),
            "wrappers": self.wrappers.states(has_trained=step != self.base),
        }
        self.has_saved = True
        try:
            found = self.carry_on(lambda: self._send(position, agreed, query))
        except (StorageError, OutOfMemory, QuotaExceeded) as error:
            if must:
                raise
            self._report(str(error))
            return
        if "error" in found:
            self._report(found["error"])
        unheld = [
            (each["step"], each["tag"]) for each in found["checkpoints"] if not each["memory"]
        ]
        if (step, self._tag) in unheld and not self._told_of_disk:
            self._told_of_disk = True
            _log.warning(
                "run %r: numd has too little host memory, so checkpoints go straight to its disk, "
                "and are taken less often",
                self._stored.name,
            )

    def _look(self) -> tuple[Checkpoints, bool]:
        """Waits for the last copy, after which the scratch buffer may be written again."""
        found = self.carry_on(self._stored.describe)
        if "error" in found:
            self._report(found["error"])
        return found["checkpoints"], found["disk_due"]

    def _report(self, error: str) -> None:
        """A failure that goes on is logged once, though its steps and sizes change."""
        cause = re.sub(r"[\d.]+", "", error)
        if cause != self._reported:
            self._reported = cause
            _log.error("run %r: a checkpoint was not stored: %s", self._stored.name, error)

    def _agree_on_query(
        self, step: int, ranks: list[tuple[Checkpoints, bool]], last: bool
    ) -> dict[str, Any]:
        # Any other checkpoint is one of a future that this life has gone back from.
        past = [
            [
                c
                for c in held
                if c["step"] < step and (c["tag"] == self._tag or c["step"] <= self.base)
            ]
            for held, _ in ranks
        ]
        after = max([self.base, *(c["step"] for c in past[self._team.rank or 0])])
        query = {"step": step, "tag": self._tag, "after": after if after < step else None}
        if last:  # No later call would hear of a copy that fails.
            query["wait"] = True
        if self._team.size == 1:
            return query | {"disk": last or None}
        # Each daemon would pick other steps for its disk, and a crash could leave none in common.
        safe = common_steps(past, on_disk=True)
        self.durable |= bool(safe)
        disk = last or not self.has_saved or any(due for _, due in ranks)
        return query | {"disk": disk, "keep": safe[-1] if safe else None}

    @torch.no_grad()
    def _send(
        self, position: Any, agreed: Mapping[str, Any], query: Mapping[str, Any]
    ) -> dict[str, Any]:
        """It may be repeated on one rank alone, so the record's `agreed` fields are given."""
        held = {part: each._checkpoint_source()[1] for part, each in self._parts.resident.items()}
        reading = self._parts.read()
        if self._frozen.known:
            self._frozen.update(reading.frozen())
        omitted, encoder = self._frozen.known, reading.encoder
        own = {
            "flags": {
                attribute: dict(flags.items() - self._flags[attribute].items())
                for attribute, flags in reading.survey.flags().items()
            },
            "gradients": reading.survey.gradients(),
            "generators": global_states(),
            "position": position,
        }
        nodes = reading.nodes | {OWN_PART: encoder.encode(OWN_PART, own)}
        record = Record(nodes, reading.members, held, omitted, durable=self.durable, **agreed)
        sharded = encoder.sharded | {
            p for p, each in self._parts.resident.items() if each._dtensors
        }

        def metadata() -> dict[str, str]:
            return {
                "torch": record.to_json(),
                "experiment": self._experiment,
                "sharded": compact(sorted(sharded)),
                "omitted": compact(list(omitted)),
            }

        tensors = {key: tensor for key, tensor in encoder.tensors.items() if key not in omitted}
        return self._transfer.save(tensors, held, metadata, query)
