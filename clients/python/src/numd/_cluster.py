"""A client of several daemons, which share the work on a batch of matrices."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import numpy as np

from . import _shards, _stripes, _upload
from ._buffers import Buffer, name_of
from ._client import Client
from ._errors import BadArgument, BadRequest, Changed, Error, NotFound, NotPositiveDefinite
from ._linalg import LinearAlgebra
from ._shards import Shape, ShardedBuffer
from ._tensors import Array, is_torch

# The ops that treat each matrix of a batch by itself: their input of matrices, and first output.
_OPS = {
    "cholesky": ("a", "factor"),
    "spd_solve": ("a", "x"),
    "cholesky_solve": ("factor", "x"),
    "triangular_solve": ("factor", "x"),
    "cholesky_inverse": ("factor", "inverse"),
    "cholesky_logdet": ("factor", "logdet"),
}
_VERDICTS = ("info", "jitter")  # one for each matrix, even where one matrix serves a batch of b

Result = TypeVar("Result")


class Cluster(LinearAlgebra):
    """Splits each batch evenly among daemons, which work at once, and answers as one would.

    Each of `daemons` is a Client, or a URL from which one is made with `settings`. Inputs and
    outputs are a Client's, except that `store` leaves each daemon its shard of the result, and
    gives a ShardedBuffer. A daemon that is needed and does not answer fails the call.
    """

    def __init__(self, daemons: Iterable[str | Client], **settings: Any) -> None:
        if isinstance(daemons, str):
            raise TypeError(f"daemons is a list of URLs, such as [{daemons!r}]")
        given = list(daemons)
        if not given or not all(given):  # for an empty URL, Client would take the default
            raise ValueError(f"a Cluster needs a URL for each of one or more daemons, not {given}")
        self.clients = tuple(d if isinstance(d, Client) else Client(d, **settings) for d in given)

    def __repr__(self) -> str:
        return f"numd.Cluster({[client.url for client in self.clients]})"

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the kept connections. Buffers stay, and a later request connects again."""
        for client in self.clients:
            client.close()

    def accept_restart(self) -> None:
        """Carries on with whichever daemons answer next, after `Restarted` was raised."""
        for client in self.clients:
            client.accept_restart()

    def get(self, buffer: ShardedBuffer) -> Array:
        """The whole of a stored result, as a NumPy array."""
        if not isinstance(buffer, ShardedBuffer):
            raise TypeError("get takes the ShardedBuffer that a call with store gave")
        shards = self._split(buffer, buffer.batch)
        fetched = self._each(lambda rank: self.clients[rank].get(shards[rank]), buffer.batch)
        return _shards.join(fetched, buffer.batch)

    def delete(self, name: str | ShardedBuffer) -> None:
        """Frees a stored result on every daemon that answers, and then raises for any other."""
        label = name.name if isinstance(name, ShardedBuffer) else name_of(name)

        def free(rank: int) -> Error | None:
            try:
                self.clients[rank].delete(self._shard_name(label, rank))
            except Error as error:
                return self._located(error, rank)
            return None

        errors = [error for error in self._each(free) if error]
        for error in errors:
            if not isinstance(error, NotFound) or len(errors) == len(self.clients):
                raise error

    def call(
        self, op: str, /, *, store: str | Mapping[str, str] | None = None, **given: Any
    ) -> dict[str, Any]:
        """As `Client.call`, for Cholesky and the ops that use its factor."""
        if op not in _OPS:
            raise ValueError(
                f"a Cluster splits {', '.join(_OPS)}; call {op!r} on one of its clients"
            )
        matrices, first_output = _OPS[op]
        if given.get(matrices) is None:
            raise TypeError(f"{op} needs the input {matrices!r}")
        wanted = store if isinstance(store, Mapping) else {first_output: store}
        names = {output: name_of(name) for output, name in wanted.items() if name is not None}

        tensors = {key: given.pop(key) for key in (matrices, "b") if given.get(key) is not None}
        device = next((value.device for value in tensors.values() if is_torch(value)), None)
        inputs = {key: _on_host(value) for key, value in tensors.items()}
        shapes = {key: tuple(value.shape) for key, value in inputs.items()}
        own_batch, batch = _shards.batches(matrices, shapes[matrices], shapes.get("b"))
        shards = {
            key: self._split(value, batch if key == "b" else own_batch)
            for key, value in inputs.items()
        }

        def run(rank: int, **storing: Any) -> dict[str, Any] | NotPositiveDefinite:
            mine = {key: each[rank] for key, each in shards.items()}
            try:
                return self.clients[rank].call(op, **mine, **given, **storing)
            except NotPositiveDefinite as failure:  # the other shards' failures count too
                return failure

        if names:
            replies = self._run_and_store(run, names, own_batch)
        else:
            replies = self._successes(self._each(run, batch), own_batch)

        def whole(output: str) -> Any:
            parts = [reply[output] for reply in replies]
            leading = own_batch if output in _VERDICTS else batch
            if output in names:
                shape = _shards.whole_shape(parts[0], leading)
                return ShardedBuffer(names[output], parts[0].dtype, shape, leading)
            joined = _shards.join(parts, leading)
            return joined if device is None else joined.to(device)

        return {output: whole(output) for output in replies[0]}

    def _split(self, whole: Array | ShardedBuffer, batch: Shape) -> list[Any]:
        """An input for each daemon."""
        if not isinstance(whole, ShardedBuffer):
            return _shards.split(whole, batch, len(self.clients))
        if whole.batch != batch:
            raise BadArgument(
                f"{whole.name!r} is stored as a batch of {list(whole.batch)}, "
                f"and this call needs one of {list(batch)}; fetch it with get() first",
                400,
            )
        shards = _shards.stored_shards(whole, len(self.clients))
        # A batch of another size is cut elsewhere, and its shards would meet the wrong ones of b.
        if self._each(lambda rank: self.clients[rank].buffer(shards[rank])) != shards:
            raise Changed(f"{whole.name!r} has another dtype or shape now; use the newer handle")
        return shards

    def _run_and_store(
        self, run: Callable[..., Any], names: Mapping[str, str], batch: Shape
    ) -> list[dict[str, Any]]:
        """Outputs wait as temporaries until all daemons have theirs, so a failure stores none.

        Every daemon takes part, if only with an empty shard, so that none keeps an older one.
        """
        transports = [client._transport for client in self.clients]
        with ExitStack() as cleanup:
            held = [cleanup.enter_context(_upload.Temporaries(each)) for each in transports]
            drafts = [{output: each.new_name() for output in names} for each in held]

            def draft(rank: int) -> Any:
                return run(rank, store=drafts[rank], ttl=_upload.TEMPORARY_SECONDS)

            def commit(rank: int) -> None:
                for output, temporary in drafts[rank].items():
                    if output in replies[rank]:  # jitter is there only when asked for
                        name = self._shard_name(names[output], rank)
                        _upload.copy(transports[rank], name, temporary, {"move": True})
                    held[rank].forget(temporary)

            replies = self._successes(self._each(draft), batch)
            try:
                self._each(commit)
            except BaseException:
                for name in names.values():  # old and new shards must not pass for one result
                    with suppress(Error):
                        self.delete(name)
                raise
        return replies

    def _successes(self, replies: Sequence[Any], batch: Shape) -> list[dict[str, Any]]:
        failures = {rank: r for rank, r in enumerate(replies) if isinstance(r, NotPositiveDefinite)}
        if failures:
            raise _shards.join_failures(failures, batch, len(self.clients))
        return list(replies)

    def _each(self, work: Callable[[int], Result], batch: Shape | None = None) -> list[Result]:
        """Does the work for each rank at once, or only for those that have some of `batch`."""
        count = len(self.clients)
        if batch is not None:
            count = min(count, max(math.prod(batch), 1))
        results: dict[int, Result] = {}

        def attempt(rank: int) -> None:
            try:
                results[rank] = work(rank)
            except Error as error:
                self._located(error, rank)
                raise

        _stripes.run(attempt, range(count), count)
        return [results[rank] for rank in range(count)]

    def _located(self, error: Error, rank: int) -> Error:
        """Has the message say which daemon it is about, unless any would have said the same."""
        url = self.clients[rank].url
        if not isinstance(error, BadArgument | BadRequest) and url not in str(error):
            error.args = (f"{url}: {error}",)
        return error

    def _shard_name(self, name: str, rank: int) -> str:
        return _shards.shard_name(name, rank, len(self.clients))


def _on_host(value: Array) -> Array:
    """Leaves the GPU on the caller's thread, whose stream may still be writing the tensor."""
    if isinstance(value, Buffer):
        raise TypeError(f"the Buffer {value.name!r} is in one daemon; use that daemon's Client")
    if is_torch(value):
        return value.detach().to_dense().cpu()
    return value if isinstance(value, ShardedBuffer) else np.asarray(value)
