"""What a checkpoint holds besides tensors. It lies in the checkpoint's metadata, as JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._errors import Conflict
from .tree import Node

FORMAT = 1  # Every earlier one must keep loading.


@dataclass
class Record:
    nodes: dict[str, Node]
    """Each part's state."""
    members: dict[str, list[list[str]]]
    """For each optimizer and group, the names of its parameters."""
    held: dict[str, list[int]]
    """For each of numd's optimizers, the positions of the parameters that the daemon held."""
    fingerprints: dict[str, str]
    """Those of the frozen weights, which are left out."""
    in_loop: bool
    """Whether a loop of the Run's took it, so that the next random draw is an iteration's."""
    durable: bool
    """Whether some checkpoint was known by then to be on the disks of all ranks."""
    finished: bool
    """Whether a loop ended with it."""
    unreduced: bool = False
    """Whether FSDP2 then held gradients that it had not reduced, which are not saved."""
    wrappers: dict[str, Any] = field(default_factory=dict)
    """What each DDP wrapper remembers between passes."""

    def to_json(self) -> str:
        return compact({"format": FORMAT, **vars(self)})

    @classmethod
    def of(cls, name: str, metadata: Mapping[str, str]) -> "Record":
        if "torch" not in metadata:
            raise Conflict(
                f"the run {name!r} was not saved by numd.torch.Run; give this one another name"
            )
        fields = json.loads(metadata["torch"])
        if (found := fields.pop("format")) > FORMAT:
            raise Conflict(f"the run {name!r} has format {found}, which needs a later numd")
        return cls(**fields)


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False)
