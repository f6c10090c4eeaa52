"""A client of several daemons, which share the work on a batch of matrices."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from . import _shards, _stripes, _upload
from ._buffers import Buffer, name_of
from ._client import Client
from ._errors import BadArgument, BadRequest, Error, NotFound
from ._linalg import OPS, LinearAlgebra
from ._shards import Shape, ShardedBuffer
from ._tensors import Array, host_array, is_torch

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
        if settings and all(isinstance(each, Client) for each in given):
            raise TypeError(f"{', '.join(settings)} would apply to URLs, and these are all Clients")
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
        with _reading_shards():
            fetched = self._each(lambda rank: self.clients[rank].get(shards[rank]), buffer.batch)
        return _shards.join(fetched, buffer.batch)

    def delete(self, name: str | ShardedBuffer) -> None:
        """Frees a stored result on every daemon that answers, and then raises for any other.

        A handle frees only its own result, and a name whatever has been stored under it.
        """
        label, version = (
            (name.name, name.version) if isinstance(name, ShardedBuffer) else (name_of(name), None)
        )

        def free(rank: int) -> int | Error:
            try:
                shards = self._held(label, rank, version)
                for shard in shards:
                    with suppress(NotFound):  # it has just expired
                        self.clients[rank].delete(shard)
            except Error as error:
                return self._located(error, rank)
            return len(shards)

        outcomes = self._each(free)
        for outcome in outcomes:
            if isinstance(outcome, Error):
                raise outcome
        if not any(outcomes):
            raise NotFound(f"none of these daemons has a shard of {label!r}", 404)

    def _call(
        self, op: str, given: Mapping[str, Any], store: str | Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        if op not in OPS:
            raise ValueError(
                f"a Cluster splits {', '.join(OPS)}; call {op!r} on one of its clients"
            )
        matrices, first_output = OPS[op]
        given = dict(given)
        if given.get(matrices) is None:
            raise TypeError(f"{op} needs the input {matrices!r}")
        names = _store_names(store if isinstance(store, Mapping) else {first_output: store})
        version = _shards.new_version()

        tensors = {key: given.pop(key) for key in (matrices, "b") if given.get(key) is not None}
        device = next((value.device for value in tensors.values() if is_torch(value)), None)
        inputs = {key: _on_host(value) for key, value in tensors.items()}
        shapes = {key: tuple(value.shape) for key, value in inputs.items()}
        own_batch, batch = _shards.batches(matrices, shapes[matrices], shapes.get("b"))
        shards = {
            key: self._split(value, batch if key == "b" else own_batch)
            for key, value in inputs.items()
        }

        def run(rank: int, **storing: Any) -> dict[str, Any] | Error:
            mine = {key: each[rank] for key, each in shards.items()}
            try:
                return self.clients[rank].call(op, **mine, **given, **storing)
            except Error as failure:
                if "index" not in failure.details:
                    raise
                return failure  # it is about one matrix, and the other shards' failures count too

        with _reading_shards():
            if names:
                ttl = given.pop("ttl", None)
                replies = self._run_and_store(run, names, version, own_batch, ttl)
            else:
                replies = self._successes(self._each(run, batch), own_batch)

        def whole(output: str) -> Any:
            parts = [reply[output] for reply in replies]
            leading = own_batch if output in _VERDICTS else batch
            if output in names:
                shape = _shards.whole_shape(parts[0], leading)
                return ShardedBuffer(names[output], parts[0].dtype, shape, leading, version)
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
        return _shards.stored_shards(whole, len(self.clients))

    def _run_and_store(
        self,
        run: Callable[..., Any],
        names: Mapping[str, str],
        version: str,
        batch: Shape,
        ttl: float | None,
    ) -> list[dict[str, Any]]:
        """Outputs wait as temporaries until all daemons have theirs, so a failure stores none.

        Older results go only once the new one is whole. Every daemon takes part, if only with an
        empty shard, so that none keeps an older one.
        """
        transports = [client._transport for client in self.clients]
        with ExitStack() as cleanup:
            held = [cleanup.enter_context(_upload.Temporaries(each)) for each in transports]
            drafts = [{output: each.new_name() for output in names} for each in held]
            older: dict[int, dict[str, list[Buffer]]] = {}

            def draft(rank: int) -> Any:
                older[rank] = {output: self._held(name, rank) for output, name in names.items()}
                return run(rank, store=drafts[rank], ttl=_upload.TEMPORARY_SECONDS)

            replies = self._successes(self._each(draft), batch)
            stored = [output for output in names if output in replies[0]]  # jitter may be absent

            def newer(output: str, rank: int) -> str:
                return _shards.shard_name(names[output], version, rank, len(self.clients))

            def commit(rank: int) -> None:
                for output in stored:
                    temporary, options = drafts[rank][output], {"move": True, "ttl": ttl}
                    _upload.copy(transports[rank], newer(output, rank), temporary, options)
                    held[rank].forget(temporary)

            try:
                self._each(commit)
            except BaseException:
                self._discard(lambda rank: [newer(output, rank) for output in stored])
                raise
        self._discard(lambda rank: [shard for output in stored for shard in older[rank][output]])
        return replies

    def _held(self, name: str, rank: int, version: str | None = None) -> list[Buffer]:
        """That daemon's shards of a result: of one version, or of all."""
        listed = self.clients[rank].buffers(f"{name}/")
        return [each for each in listed if _shards.is_shard(each, name, version)]

    def _discard(self, shards_of: Callable[[int], Iterable[str | Buffer]]) -> None:
        """A shard that cannot be deleted now goes with the next store or delete of its name."""

        def discard(rank: int) -> None:
            for shard in shards_of(rank):
                with suppress(Error):
                    self.clients[rank].delete(shard)

        self._each(discard)

    def _successes(self, replies: Sequence[Any], batch: Shape) -> list[dict[str, Any]]:
        failures = {rank: r for rank, r in enumerate(replies) if isinstance(r, Error)}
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


def _store_names(wanted: Mapping[str, str | None]) -> dict[str, str]:
    """A daemon sees only the temporaries' names, so its rule is kept here, in its words."""
    names: dict[str, str] = {}
    for output, name in wanted.items():
        if name is None:
            continue
        if name_of(name) in names.values():
            raise BadArgument(f'two outputs are to be stored as "{name_of(name)}"', 400)
        names[output] = name_of(name)
    return names


@contextmanager
def _reading_shards() -> Iterator[None]:
    """A shard's name means little to the caller, so this adds why one can be missing."""
    try:
        yield
    except NotFound as error:
        error.args = (
            f"{error}; since this handle was made, the result has been replaced, deleted or lost "
            "with a restart, or else these are other daemons or in another order",
        )
        raise


def _on_host(value: Array) -> Array:
    """Leaves the GPU on the caller's thread, whose stream may still be writing the tensor."""
    if isinstance(value, Buffer):
        raise TypeError(f"the Buffer {value.name!r} is in one daemon; use that daemon's Client")
    return value if isinstance(value, ShardedBuffer) else host_array(value)
