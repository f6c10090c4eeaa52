"""The client: everything that one can ask of a daemon."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

from . import _download, _files, _safetensors, _upload
from ._buffers import (
    Buffer,
    MapInfo,
    buffer_from,
    buffer_target,
    describe,
    list_buffers,
    map_info_from,
    name_of,
)
from ._calls import Call, Op, list_ops
from ._http import Request, Transport, target
from ._job import DroppedJobs
from ._linalg import LinearAlgebra
from ._optimizer import Optimizer, named_groups, names_of, optimizer_target
from ._program import Program
from ._pruner import Pruner, pruner_path, send
from ._tensors import Array, Sink, dtype_name, refuse_computed, to_outgoing

_DEFAULT_URL = "http://127.0.0.1:7878"
_MOST_CONNECTIONS = 64
_NO, _YES = ("0", "false", "no", "off"), ("1", "true", "yes", "on")


def _staging_by_default() -> bool:
    """It takes the words that libnumd takes."""
    word = os.environ.get("NUMD_STAGING") or "1"
    if word.lower() not in _NO + _YES:
        raise ValueError(f"NUMD_STAGING is 1 or 0, not {word!r}")
    return word.lower() in _YES


class Client(LinearAlgebra):
    """One client of a numd daemon. Threads can share it, and it survives a fork.

    `url`, `client` and `token` default to NUMD_URL, NUMD_CLIENT and NUMD_TOKEN; a token needs no
    `client` beside it. For https, `ca_file` (NUMD_CA_FILE) holds the certificates to trust instead
    of the system's. `timeout` is the longest silence in seconds, or None. A large tensor travels
    over `connections` at once. On the daemon's host it goes through shared memory instead, unless
    `staging` is false or NUMD_STAGING is 0.

    An input is a NumPy array, a list, a torch tensor or a Buffer. Outputs are NumPy arrays, or
    torch tensors on the device of the first such input. `store` names a buffer in which to keep
    the result, and its Buffer is then returned. The linear-algebra ops have a backward pass.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        client: str | None = None,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float | None = 600.0,
        connections: int = 8,
        staging: bool | None = None,
    ) -> None:
        if timeout is not None and not 0 < timeout < float("inf"):
            raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout}")
        if not isinstance(connections, int) or not 1 <= connections <= _MOST_CONNECTIONS:
            raise ValueError(f"connections must be 1 to {_MOST_CONNECTIONS}, not {connections!r}")
        url = url or os.environ.get("NUMD_URL") or _DEFAULT_URL
        # A token from the environment stays out of pickles, which end up in checkpoints.
        self._settings: dict[str, Any] = {
            "token": token,
            "ca_file": ca_file,
            "timeout": timeout,
            "connections": connections,
            "staging": staging,
        }
        token = os.environ.get("NUMD_TOKEN") if token is None else token
        self._name = client or os.environ.get("NUMD_CLIENT") or (None if token else "default")
        trusted = os.fspath(ca_file) if ca_file else os.environ.get("NUMD_CA_FILE") or None
        staging = _staging_by_default() if staging is None else staging
        self._transport = Transport(url, self._name, token, timeout, connections, trusted, staging)
        self._ops: dict[str, Op] = {}
        self._dropped_jobs = DroppedJobs(self._transport)

    @property
    def url(self) -> str:
        return self._transport.url

    @property
    def name(self) -> str:
        """The client name, under which the daemon keeps its buffers and optimizers.

        Where only a token was given, the daemon is asked, once.
        """
        self._name = self._name or str(self.info()["client"])
        return self._name

    def __repr__(self) -> str:
        return f"numd.Client({self.url!r}, client={self._name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), self.url, client=self._name, **self._settings), ()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the kept connections and staging areas, and frees the jobs whose handles are gone.

        Buffers and other jobs stay, and a later request connects again.
        """
        self._dropped_jobs.free()
        self._transport.pool.close()
        self._transport.staging.close()

    def accept_restart(self) -> None:
        """Carries on with whichever daemon answers next, after `Restarted` was raised."""
        self._transport.instance = None
        self._transport.staging.close()
        self._ops = {}

    def instance(self) -> str:
        """Names the instance of the daemon that this client holds on to."""
        if self._transport.instance is None:
            self.info()
        return str(self._transport.instance)

    def info(self) -> dict[str, Any]:
        """The daemon's version, backend, device and limits, and this client's use of memory."""
        return dict(self._transport.json(Request("GET", "/v1/info")))

    def snapshot(self) -> dict[str, int]:
        """Has the daemon save this client's buffers, optimizers and pruners to its disk.

        Returns, once they are there, how many of each that was, and how many `bytes`.
        """
        return dict(self._transport.json(Request("POST", "/v1/snapshots")))

    # Buffers

    def put(
        self,
        name: str | Buffer,
        x: Array | Buffer,
        *,
        dtype: Any = None,
        ttl: float | None = None,
        mappable: bool = False,
    ) -> Buffer:
        """Stores `x`, converted to `dtype`, until it has gone unused for `ttl` seconds.

        A put that fails leaves the old buffer.
        """
        options = {
            "dtype": None if dtype is None else dtype_name(dtype),
            "ttl": ttl,
            "mappable": mappable or None,
        }
        if isinstance(x, Buffer):
            return _upload.copy(self._transport, name_of(name), x.name, options)
        refuse_computed(x, "the tensor")
        return _upload.put(self._transport, name_of(name), to_outgoing(x), options)

    def zeros(
        self,
        name: str | Buffer,
        shape: int | Iterable[int],
        dtype: Any = "f64",
        *,
        ttl: float | None = None,
        mappable: bool = False,
        replace: bool = True,
    ) -> Buffer:
        """Stores zeros without sending them. Without `replace`, an older buffer raises Exists."""
        extents = list(shape) if isinstance(shape, Iterable) else [shape]
        if not all(isinstance(extent, Integral) for extent in extents):
            raise TypeError(f"a shape is made of integers, which {shape!r} is not")
        where = buffer_target(
            name,
            zeros=True,
            dtype=dtype_name(dtype),
            shape=extents,
            ttl=ttl,
            mappable=mappable or None,
        )
        headers = {} if replace else {"If-None-Match": "*"}
        request = Request("PUT", where, headers=headers, once=not replace)
        return buffer_from(self._transport.json(request))

    def get(self, name: str | Buffer, *, out: Array = None, widen: bool = False) -> Array:
        """One version of a buffer: as a new NumPy array, or in `out`, which is returned.

        `out` is an array or tensor of the same dtype and shape. NumPy has no bf16, so that needs
        a torch tensor or a float32 array as `out`, or `widen`, which gives float32.
        """
        name, nbytes = name_of(name), name.nbytes if isinstance(name, Buffer) else 0
        sink = Sink(f"buffer {name!r}", out, widen=widen)
        return _download.get(self._transport, name, sink, nbytes)

    def put_many(
        self, tensors: Mapping[str, Array], *, prefix: str = "", mappable: bool = False
    ) -> dict[str, Buffer]:
        """Stores each tensor as `prefix` + its key, all or none."""
        for key, value in tensors.items():
            refuse_computed(value, repr(key))
        hosted = {key: to_outgoing(value) for key, value in tensors.items()}
        if hosted:
            where = target("/v1/buffers", {"prefix": prefix, "mappable": mappable or None})
            self._transport.json(_upload.tensors_request("POST", where, hosted))
        return {key: Buffer(prefix + key, t.spec.dtype, t.spec.shape) for key, t in hosted.items()}

    def get_many(
        self, prefix: str = "", *, out: Mapping[str, Array] | None = None, widen: bool = False
    ) -> dict[str, Array]:
        """The buffers under `prefix` as of one moment, keyed by the rest of their names.

        Those that have a key in `out` land there, as with `get`.
        """

        def sink_for(key: str) -> Sink:
            return Sink(f"buffer {prefix + key!r}", out.get(key) if out else None, widen=widen)

        where = target("/v1/buffers", {"prefix": prefix})
        request = Request("GET", where, accept=_safetensors.MEDIA_TYPE)
        sinks, staging = [sink_for(key) for key in out or ()], self._transport.staging
        request.reply_bytes = staging.expected_reply(where, sum(sink.nbytes for sink in sinks))
        request.reply_device = sinks[0].cuda_device if sinks else None
        with self._transport.open(request) as reply:
            tensors, _ = _safetensors.read(reply, sink_for, required=out or ())
        staging.note_reply(where, request.reply_bytes, tensors.values())
        return {k: v for k, v in tensors.items() if not _upload.is_temporary(prefix + k)}

    def buffer(self, name: str | Buffer) -> Buffer:
        """A handle on an existing buffer."""
        return describe(self._transport, name)

    def buffers(self, prefix: str = "") -> list[Buffer]:
        """The buffers whose names start with `prefix`, in order of name."""
        return list_buffers(self._transport, prefix)

    def delete(self, name: str | Buffer) -> None:
        """Frees a buffer."""
        self._transport.json(Request("DELETE", buffer_target(name), once=True))

    def mapping(self, name: str | Buffer) -> MapInfo:
        """What a process on the daemon's host needs to map a buffer that was stored mappable."""
        return map_info_from(self._transport.json(Request("GET", buffer_target(name, view="map"))))

    # Ops

    def program(self) -> Program:
        """An empty program, which has these op methods too, and runs its calls in one request."""
        return Program(self._transport, self._op_table, self._dropped_jobs)

    def _op_table(self) -> dict[str, Op]:
        if not self._ops:
            self._ops = list_ops(self._transport)
        return self._ops

    def _home(self) -> Transport:
        return self._transport

    def _call(
        self, op: str, given: Mapping[str, Any], store: str | Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        known = self._op_table().get(op) or Op(op)  # the daemon words the refusal of an unknown one
        return Call(known, given, known.stores(store)).run(self._transport)

    # Optimizers

    def define_optimizer(
        self,
        name: str,
        algorithm: str,
        params: Iterable[str | Buffer] | None = None,
        *,
        groups: Iterable[Mapping[str, Any]] | None = None,
        **settings: Any,
    ) -> Optimizer:
        """Creates an optimizer over buffers, or reattaches to the same one, keeping its state.

        `groups` stands in for `params`: each has `params` and its own hyperparameters.
        """
        definition = {key: value for key, value in settings.items() if value is not None}
        definition["algorithm"] = algorithm
        if params is not None:
            definition["params"] = names_of(params)
        if groups is not None:
            definition["groups"] = named_groups(groups)
        return self._optimizer(Request.of_json("PUT", optimizer_target(name), definition))

    def optimizer(self, name: str) -> Optimizer:
        """A handle on an existing optimizer, at the step that the daemon has."""
        return self._optimizer(Request("GET", optimizer_target(name)))

    def optimizers(self) -> list[Optimizer]:
        """A handle on each of this client's optimizers."""
        listed = self._transport.json(Request("GET", "/v1/optimizers"))["optimizers"]
        return [Optimizer(self._transport, entry) for entry in listed]

    def import_optimizer(
        self,
        name: str,
        state: bytes | bytearray | memoryview | _files.PathLike,
        *,
        paged: bool | None = None,
    ) -> Optimizer:
        """Restores or creates an optimizer from what `export_state` gave, all or nothing."""
        data = _files.view(state) if isinstance(state, str | os.PathLike) else memoryview(state)
        where = optimizer_target(name, "/state", {"paged": paged})
        return self._optimizer(Request("PUT", where, [data], _safetensors.MEDIA_TYPE))

    def _optimizer(self, request: Request) -> Optimizer:
        return Optimizer(self._transport, self._transport.json(request))

    # Pruners

    def define_pruner(
        self, name: str, size: int, m: int, *, mask: Array | Buffer = None, **settings: Any
    ) -> Pruner:
        """Creates an empty pruner for `m` gradients of `size` weights, replacing any of that name.

        `settings` are `block`, `damp`, `grad_topk`, `compensated`, `paged`, `workspace` and `ttl`.
        """
        settings |= {"size": size, "m": m}
        with send(self._transport, "PUT", pruner_path(name), {"mask": mask}, settings) as reply:
            return Pruner(self._transport, reply.json())

    def pruner(self, name: str) -> Pruner:
        """A handle on an existing pruner, with the gradients that the daemon has."""
        return Pruner(self._transport, self._transport.json(Request("GET", pruner_path(name))))

    def pruners(self) -> list[Pruner]:
        """A handle on each of this client's pruners."""
        listed = self._transport.json(Request("GET", "/v1/pruners"))["pruners"]
        return [Pruner(self._transport, entry) for entry in listed]
