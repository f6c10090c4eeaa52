"""Whether a model may take over what the daemon holds under a name, and what to say if not.

`stored` has the names of the daemon's parameters, by group.
"""

from collections.abc import Iterable, Sequence

from .._buffers import Buffer
from .._errors import Conflict, Exists
from .._optimizer import Optimizer
from ._members import Member, difference, grouping
from ._world import World

Stored = Sequence[Sequence[str]]

_HOW_TO_JOIN = (
    ". To add it, make the optimizer without it and then call add_param_group, or keep it frozen "
    "until the optimizer is made"
)


def exists(existing: Optimizer, world: World) -> Exists:
    discard = "resume=False" if world.size == 1 else "`numctl run rm`"
    return Exists(
        f"the optimizer {existing.name!r} exists, at step {existing.steps}. To carry on from where "
        "a script stopped, use numd.torch.Run with an optimizer that has no name. resume=True "
        f"takes over just this optimizer's weights and state, and {discard} discards them"
    )


def conflict(name: str, world: World, cause: str) -> Conflict:
    other_way = ", or resume=False, which discards it" if world.size == 1 else ""
    return Conflict(
        f"cannot take over the optimizer {name!r}: {cause}. "
        f"To start anew, give another name{other_way}"
    )


def mismatch(
    members: Sequence[Member],
    stored: Stored,
    buffers: Iterable[Buffer],
    world: World,
    *,
    spans_groups: bool,
) -> str | None:
    """Why the daemon's weights are another model's, or None if they are not."""
    if how := difference(members, stored, buffers):
        return how
    names = names_in(stored)
    for member in members:
        if member.param.requires_grad and member.name not in names:
            cause = f"this model trains {member.name}, which numd lacks"
            return cause + (_HOW_TO_JOIN if world.size == 1 else "")
    ours = list(grouping(member for member in members if member.name in names).values())
    if spans_groups and ours != stored[: len(ours)]:
        return "its windows are over other groups, or in another order"
    return None


def later_members(members: Sequence[Member], stored: Stored, *, same_model: bool) -> set[Member]:
    """Those that joined after the state that numd has.

    They are in groups that follow numd's, or else this process has trained the optimizer with the
    same model. Any other parameter that numd lacks is more likely a sign of another model.
    """
    names = names_in(stored)
    known = [member for member in members if member.name in names]
    if len(known) < len(names):
        return set()
    first = 0 if same_model else known[-1].group + 1
    return {
        member
        for member in members
        if member.param.requires_grad and member.name not in names and member.group >= first
    }


def names_in(stored: Stored) -> set[str]:
    return {name for names in stored for name in names}
