"""Reads one checkpoint, checks it against the script, and loads it into the parts."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch

from ..._errors import Conflict, StorageError
from .experiment import Comparison, Experiment
from .generators import set_global_states
from .history import START_ANEW
from .parts import OWN_PART, Parts, Reading, Start
from .record import Record
from .stored import StoredRun
from .transfer import Transfer
from .tree import Decoder, Encoder, specs_in


class Checkpoint:
    """`steps` are those that could be resumed from, for the sake of an error's remedy."""

    def __init__(self, stored: StoredRun, step: int, steps: list[int]) -> None:
        self.step = step
        self._stored = stored
        try:
            self._info = stored.info(step)
        except StorageError as cause:
            earlier = [each for each in steps if each < step]
            remedy = (
                f"To go on from the one before, pass from_step={earlier[-1]}" if earlier else ""
            )
            raise StorageError(
                f"cannot resume the run {stored.name!r} from step {step}: {cause}. "
                f"{remedy or START_ANEW}",
                cause.status,
            ) from cause
        self.record = Record.of(stored.name, self._info["metadata"])
        self.experiment = Experiment.from_json(self._info["metadata"]["experiment"])

    def check(
        self,
        new: Experiment,
        parts: Parts,
        reading: Reading,
        known: Mapping[str, str],
        lenient: bool,
    ) -> list[str]:
        """Raises unless this is the script's own run. Returns the differences that it let pass."""
        comparison = Comparison(self.experiment, self.record, new, parts, reading)
        refusal = f"cannot resume the run {self._stored.name!r}"
        if obstacle := next(comparison.obstacles(), None):
            raise Conflict(f"{refusal}: {obstacle}. {START_ANEW}")
        changes = list(comparison.changes(known))
        if changes and not lenient:
            raise Conflict(
                f"{refusal}: {'; '.join(changes)}. To go on from step {self.step} all the same, "
                f"pass resume=True. {START_ANEW}"
            )
        return changes

    @torch.no_grad()
    def load(self, parts: Parts, start: Start, transfer: Transfer, lenient: bool) -> dict[str, Any]:
        """Changes no part until all is fetched. Returns the `generators` and the `position`."""
        reading = parts.read()
        record, live = self.record, reading.encoder
        keys = [key for key, _ in specs_in(list(record.nodes.values()))]
        stored_keys = [key for key in keys if key not in record.fingerprints]
        # Weights and gradients are copied into place. A part may keep any other tensor.
        gradients = (key for key in keys if key.startswith(f"{OWN_PART}/gradients."))
        borrowed = chain(reading.survey.params, gradients)
        with transfer.fetched(self._info, stored_keys, live.tensors.values()) as tensors:
            tensors |= {key: live.tensors[key] for key in record.fingerprints}
            decoder = Decoder(tensors, live, borrowed)
            states = {name: decoder.decode(node) for name, node in record.nodes.items()}
            # An optimizer cannot move a parameter onto the daemon's memory while it has an alias.
            live.tensors.clear()
            parts.load(states, record.members, self.experiment.start, start, lenient)
            own = {key: states[OWN_PART][key] for key in ("generators", "position")}
        transfer.restore_optimizers(self.step, record.held)
        set_global_states(own["generators"])
        return own

    def read_part(self, part: str) -> Any:
        """The state of a small part that is neither sharded nor frozen, or None without it."""
        if (node := self.record.nodes.get(part)) is None:
            return None
        exported = self._stored.export(self.step, part) if any(specs_in(node)) else {}
        tensors = {f"{part}/{key}": tensor for key, tensor in exported.items()}
        return Decoder(tensors, Encoder()).decode(node)
