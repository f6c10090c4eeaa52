"""Cuts a batch into one shard for each daemon, and puts the daemons' answers together again.

A batch is flattened, and each daemon takes the next run of it. A tensor without batch dimensions
is the same on every daemon.
"""

import math
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from ._buffers import Buffer
from ._errors import BadArgument, Error
from ._tensors import Array, Spec, is_torch

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class ShardedBuffer:
    """Names a tensor that a Cluster has stored, cut along `batch`, its leading dimensions.

    It stands for that tensor wherever one is an input of a Cluster over the same daemons, in the
    same order. `version` tells it from whatever else has been stored under its name. Dropping
    the handle deletes nothing.
    """

    name: str
    dtype: str
    shape: Shape
    batch: Shape
    version: str

    @property
    def nbytes(self) -> int:
        return Spec(self.dtype, self.shape).nbytes


def spans(batch: Shape, daemons: int) -> list[slice]:
    """Each daemon's run of the flat batch. The longer ones come first."""
    size, extra = divmod(math.prod(batch), daemons)
    starts = [rank * size + min(rank, extra) for rank in range(daemons + 1)]
    return [slice(*ends) for ends in pairwise(starts)]


def new_version() -> str:
    return secrets.token_hex(8)


def shard_name(name: str, version: str, rank: int, daemons: int) -> str:
    """Says which shard of which result it is, so that no other can be taken for it.

    Daemons take their snapshots apart, so one can come back with an older result than the rest.
    """
    return f"{name}/{version}/{rank}of{daemons}"


def is_shard(buffer: Buffer, name: str, version: str | None) -> bool:
    """Whether it belongs to that version or, with None, to any; however that was cut."""
    versions = re.escape(version) if version else "[0-9a-f]{16}"
    return re.fullmatch(rf"{re.escape(name)}/{versions}/\d+of\d+", buffer.name) is not None


def batches(name: str, matrices: Shape, b: Shape | None) -> tuple[Shape, Shape]:
    """The batch dimensions of the matrices, and those of the whole call.

    This is the daemon's rule in the daemon's words. It would see only the shapes of the shards.
    """
    if len(matrices) < 2 or matrices[-1] != matrices[-2]:
        raise BadArgument(
            f"{name} must be square matrices, [..., n, n], but its shape is {list(matrices)}", 400
        )
    own, n = matrices[:-2], matrices[-1]
    if b is None:
        return own, own
    rows = len(b) - (1 if len(b) == len(own) + 1 else 2)
    if rows < 0 or b[rows] != n or (own and b[:rows] != own):
        raise BadArgument(
            f"b has shape {list(b)}, which does not fit {name} of shape {list(matrices)}: "
            f"it must be [..., {n}] or [..., {n}, k], with the same batch dimensions",
            400,
        )
    return own, b[:rows]


def split(whole: Array, batch: Shape, daemons: int) -> list[Array]:
    if not batch:
        return [whole] * daemons
    flat = whole.reshape((math.prod(batch), *whole.shape[len(batch) :]))
    return [flat[span] for span in spans(batch, daemons)]


def stored_shards(whole: ShardedBuffer, daemons: int) -> list[Buffer]:
    """What each daemon holds of it."""
    item = whole.shape[len(whole.batch) :]
    return [
        Buffer(
            shard_name(whole.name, whole.version, rank, daemons),
            whole.dtype,
            (span.stop - span.start, *item) if whole.batch else item,
        )
        for rank, span in enumerate(spans(whole.batch, daemons))
    ]


def whole_shape(shard: Array | Buffer, batch: Shape) -> Shape:
    return (*batch, *shard.shape[1:]) if batch else tuple(shard.shape)


def join(shards: Sequence[Array], batch: Shape) -> Array:
    if not batch:
        return shards[0]
    concatenate = sys.modules["torch"].cat if is_torch(shards[0]) else np.concatenate
    return concatenate(shards).reshape(whole_shape(shards[0], batch))


def join_failures(failures: Mapping[int, Error], batch: Shape, daemons: int) -> Error:
    """What one daemon would have said of the whole batch, from what each rank said of its shard."""
    # A daemon looks at every triangle before it factors any matrix.
    rank = min([k for k, error in failures.items() if isinstance(error, BadArgument)] or failures)
    first = failures[rank]
    if math.prod(batch) == 1:
        return first
    details = dict(first.details)
    details["index"] += spans(batch, daemons)[rank].start
    which = f"matrix {details['index']} of {math.prod(batch)}"
    message = re.sub(r"the matrix|matrix \d+ of \d+", which, str(first), count=1)
    if "failed" in details:
        details["failed"] = sum(each.details["failed"] for each in failures.values())
        message = re.sub(r"\d+(?= failed in all)", str(details["failed"]), message)
    return type(first)(message, first.status, details)
