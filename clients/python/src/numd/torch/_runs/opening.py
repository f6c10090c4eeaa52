"""The steps of opening a run that need no Run: its arguments, and finding its checkpoint."""

import operator
import secrets
from typing import Any

from ..._client import Client
from .._defaults import default_client
from .checkpoint import Checkpoint
from .history import Holdings, choose_step, common_steps
from .parts import Parts
from .record import Record
from .stored import StoredRun
from .team import Team


def peek(
    name: str,
    part: str,
    *,
    client: Client | None = None,
    resume: bool | None = None,
    from_step: int | None = None,
) -> Any:
    """A small part's state in the checkpoint that such a Run would resume from, or else None.

    Every rank calls this. It claims nothing, and compares nothing with the script.
    """
    team = Team()
    with team.together():
        check_arguments(name, None, resume, from_step)
        if resume is False:
            return None
        stored = StoredRun(client or default_client(), name, team.rank)
        holdings = Holdings.of(stored)
    checkpoint = find_checkpoint(stored, team, holdings, from_step)
    with team.together():
        return checkpoint and checkpoint.read_part(part)


def find_checkpoint(
    stored: StoredRun, team: Team, holdings: Holdings, from_step: int | None
) -> Checkpoint | None:
    def is_durable() -> bool:
        if not holdings.checkpoints:
            return False
        info = stored.info(holdings.checkpoints[-1]["step"])
        return Record.of(stored.name, info["metadata"]).durable

    everyone = team.gather(holdings)
    step = choose_step(stored.name, everyone, from_step, lambda: any(team.agree(is_durable)))
    if step is None:
        return None
    with team.together():
        return Checkpoint(stored, step, common_steps(each.checkpoints for each in everyone))


def check_arguments(name: str, every: Any, resume: Any, from_step: Any) -> None:
    if not isinstance(name, str) or not name or "/" in name:  # The daemon has the whole rule.
        raise ValueError(f"{name!r} cannot name a run; use letters, digits, '-', '_' and '.'")
    if every is not None and not count("every", every):
        raise ValueError("every must be 1 or more, or None to let the clock decide")
    if resume is not None and not isinstance(resume, bool):
        raise TypeError(f"resume must be True, False or None, not {resume!r}; see from_step")
    if from_step is not None:
        count("from_step", from_step)
        if resume is False:
            raise ValueError("resume=False would discard the checkpoint that from_step asks for")


def count(label: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{label} must be a whole number, not {value!r}") from None
    if number < 0:
        raise ValueError(f"{label} cannot be negative, as {number} is")
    return number


def client_for(parts: Parts, given: Client | None) -> Client:
    if given is not None and not isinstance(given, Client):
        raise TypeError(f"client must be a numd.Client, not a {type(given).__name__}")
    theirs = {part: optimizer.client for part, optimizer in parts.resident.items()}
    client = given or next(iter(theirs.values()), None) or default_client()
    for part, other in theirs.items():
        same_daemon = other.url == client.url or other.instance() == client.instance()
        if not same_daemon or other.name != client.name:
            raise ValueError(
                f"the part {part!r} uses {other!r}, and the run {client!r}; its state cannot "
                "leave that daemon and client, so give them the same one"
            )
    return client


def agree_on_tag(team: Team, **arguments: Any) -> str:
    """A new name for this life. The ranks would wait for ever if these arguments differed."""
    proposals = team.gather((secrets.token_hex(8), arguments))
    tag, first = proposals[0]
    for rank, (_, theirs) in enumerate(proposals):
        for key, value in first.items():
            if theirs[key] != value:
                raise ValueError(
                    f"rank 0 has {key}={value!r} and rank {rank} has {theirs[key]!r}; "
                    "every rank must make the same Run"
                )
    return tag
