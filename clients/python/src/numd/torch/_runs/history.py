"""Which checkpoint a team resumes from, and which one it must not lose."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..._errors import Conflict
from .stored import StoredRun

Checkpoints = Sequence[Mapping[str, Any]]
"""Those of one rank, as the daemon lists them."""

START_ANEW = "To start anew, give another name, or pass resume=False, which discards that run"


@dataclass(frozen=True)
class Holdings:
    """What one rank has found on its daemon."""

    rank: int | None
    home: tuple[str, str]
    """The daemon's instance, and the client's name."""
    known: bool
    """Whether the daemon had this rank already."""
    checkpoints: Checkpoints
    occupied: list[int | None]
    """The ranks of that name which have checkpoints or an owner there. None is a lone run."""
    has_silent_owner: bool

    @classmethod
    def of(cls, stored: StoredRun, *, known: bool | None = None) -> "Holdings":
        entries = {entry.get("rank"): entry for entry in stored.namesakes()}
        exists = stored.rank in entries
        owner = entries[stored.rank]["owner"] if exists else None
        return cls(
            stored.rank,
            (stored.client.instance(), stored.client.name),
            exists if known is None else known,
            stored.describe()["checkpoints"] if exists else [],
            [rank for rank, entry in entries.items() if entry["checkpoints"] or entry["owner"]],
            bool(owner and owner["silent"]),
        )


def common_steps(ranks: Iterable[Checkpoints], *, on_disk: bool = False) -> list[int]:
    """The steps for which every rank has the same life's checkpoint, ascending."""
    held = [{(c["step"], c["tag"]) for c in each if c["disk"] or not on_disk} for each in ranks]
    return sorted(step for step, _ in set.intersection(*held))


def choose_step(
    name: str, team: Sequence[Holdings], from_step: int | None, was_durable: Callable[[], bool]
) -> int | None:
    """None means that the run starts from the beginning, which must lose nothing that was safe."""
    steps = common_steps(each.checkpoints for each in team)
    if usable := [step for step in steps if from_step is None or step <= from_step]:
        return usable[-1]
    if not steps:
        _check_homes(name, team)
    if from_step is not None:
        kept = f"its checkpoints are at steps {steps}" if steps else "it has none"
        raise Conflict(
            f"the run {name!r} has no checkpoint at or before step {from_step}: {kept}. "
            "Give another from_step, or none"
        )
    if not any(each.checkpoints for each in team):
        return None
    if strangers := [each.rank for each in team if not each.known]:
        raise Conflict(
            f"cannot resume the run {name!r}: the daemon of rank {strangers[0]} has never had that "
            f"rank. Give each rank the daemon and state folder that it had. {START_ANEW}"
        )
    if was_durable():
        held = "; ".join(f"rank {e.rank} has {[c['step'] for c in e.checkpoints]}" for e in team)
        raise Conflict(
            f"cannot resume the run {name!r}: its ranks have no checkpoint in common ({held}). "
            f"Bring back the state folder that was lost. {START_ANEW}"
        )
    return None


def _check_homes(name: str, team: Sequence[Holdings]) -> None:
    homes = {each.rank: each.home for each in team}
    for each in team:
        for rank in each.occupied:
            if rank is None and rank not in homes:
                cause = f"it was made by one process, not by {len(team)} ranks"
            elif rank not in homes:
                cause = f"it has a rank {rank}, which this script lacks. Start as many as before"
            elif homes[rank] != each.home:
                cause = (
                    f"its rank {rank} is on the daemon that rank {each.rank} uses now. "
                    "Give each rank the daemon that it had"
                )
            else:
                continue
            raise Conflict(f"cannot resume the run {name!r}: {cause}. {START_ANEW}")
