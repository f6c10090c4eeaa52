"""Records calls of ops, and sends them to the daemon as one program."""

import json
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any, NoReturn

import numpy as np

from . import _safetensors
from ._buffers import Buffer, describe, name_of
from ._calls import Op
from ._errors import BadRequest, Error, NotFound, NotPositiveDefinite
from ._http import Request, Transport, to_json
from ._inputs import check_labels
from ._job import DroppedJobs, Job, Reader
from ._linalg import OpMethods
from ._replies import Reply
from ._staging import cuda_device_of
from ._stripes import worth_striping
from ._tensors import Array, CudaTensor, HostTensor, Sink, cuda_device, is_torch, needs_gradient
from ._upload import CROWDED, Temporaries, tensors_request

_PATH = "/v1/programs"


@dataclass(frozen=True, eq=False)
class _RecordedCall:
    program: "Program"
    index: int
    op: Op
    members: dict[str, Any]
    """Its inputs and arguments, as the program's JSON has them."""
    store: Mapping[str, str]
    device: Any
    """Where its outputs go as torch tensors, or None for NumPy arrays."""
    axes: list[Any]
    """The pandas labels of all that its outputs are computed from."""

    @property
    def name(self) -> str:
        return f"call{self.index}"


class Value:
    """An output of a program's call. It has no elements until `Program.run` returns it.

    Later calls of that program take it as a tensor. The call's other outputs are its attributes,
    such as the `info` of a factor.
    """

    def __init__(self, call: _RecordedCall, output: str) -> None:
        self._call = call
        self._output = output
        is_first = output == call.op.outputs[0]
        self._name = call.name if is_first else f"{call.name}.{output}"
        self._buffer = call.store.get(output)

    def __repr__(self) -> str:
        return f"<numd.Value {self._output!r} of {_label(self._call.index, self._call.op.name)}>"

    def __getattr__(self, output: str) -> "Value":
        if output.startswith("_"):  # copy and pickle ask before there is a _call
            raise AttributeError(output)
        if output not in self._call.op.outputs:
            raise AttributeError(
                f"{self!r} has no {output!r}: it is not an array until run() returns it, and its "
                f"attributes are the call's outputs, which are {', '.join(self._call.op.outputs)}"
            )
        return Value(self._call, output)

    def __eq__(self, other: object) -> bool:
        # `factor.info == 0` would otherwise be quietly false.
        if not isinstance(other, Value):
            self._refuse()
        return (self._call, self._output) == (other._call, other._output)

    def __hash__(self) -> int:
        return hash((self._call, self._output))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"{self!r} is not an array; pass it by itself to a later call of its program, or to "
            "the program's run() to get its elements"
        )

    __array__ = __bool__ = __float__ = __index__ = __iter__ = __len__ = __getitem__ = _refuse


class Program(OpMethods):
    """Several calls that the daemon runs in one request, all or nothing. `Client` makes these.

    The op methods are those of a Client, but only record their call, and give Values in place of
    arrays. An array that they get is copied then, and is sent once however many calls take it. A
    Buffer is read when the program runs. One thread at a time may use a program.
    """

    def __init__(
        self, transport: Transport, ops: Callable[[], Mapping[str, Op]], dropped: DroppedJobs
    ) -> None:
        self._transport = transport
        self._dropped = dropped
        self._ops = ops
        self._calls: list[_RecordedCall] = []
        self._inputs: dict[str, HostTensor] = {}
        self._input_names: dict[int, str] = {}  # by the id of the array that was last copied there
        self._stored: dict[str, Value] = {}  # what the calls so far would leave in each buffer
        self._lenient: set[int] = set()  # the calls that are to be repeated unchecked if they fail

    def __repr__(self) -> str:
        return f"<numd.Program [{', '.join(call.op.name for call in self._calls)}]>"

    def call(
        self, op: str, /, *, store: str | Mapping[str, str] | None = None, **given: Any
    ) -> dict[str, Any]:
        """Records a call of any op, and gives a Value for each output that the op can have.

        `store` maps outputs to the buffers that keep them; a plain name is for the first output.
        """
        index = len(self._calls)
        known = self._find(op)
        names = {key: name_of(name) for key, name in known.stores(store).items()}
        try:
            given = {key: value for key, value in given.items() if value is not None}
            self._check(known, given, names)
            axes = check_labels(given.values(), self._inherited_axes(given.values()))
            tensors = {
                key: known.host_input(key, value)
                for key, value in given.items()
                if not isinstance(value, Value | Buffer) and known.takes_as_tensor(key, value)
            }
            members = {k: self._member(known, k, v) for k, v in given.items() if k not in tensors}
        except (TypeError, ValueError, RuntimeError) as error:
            error.args = (f"{_label(index, op)}: {error}",)
            raise
        keys = (*known.inputs, *known.arguments)
        for key in given:
            if key not in keys:
                raise _unknown(BadRequest, index, op, "key", key, keys)
        members |= {key: self._add_input(given[key], tensor) for key, tensor in tensors.items()}
        device = _first_device(v for k, v in given.items() if k in tensors or isinstance(v, Value))
        self._calls.append(_RecordedCall(self, index, known, members, names, device, axes))
        outputs = {output: Value(self._calls[index], output) for output in known.outputs}
        self._stored |= {name: outputs[output] for output, name in names.items()}
        return outputs

    def run(
        self,
        *values: Value | None,
        store: Mapping[str | Buffer, Value] | None = None,
        ttl: float | None = None,
    ) -> Any:
        """Runs all the calls, and gives the result for one value, or else a tuple of results.

        Each is what the Client's method gives: an array, a torch tensor, or the Buffer of a call
        that had `store`. `store` here maps buffer names to further values to keep, and `ttl` is
        for all that the program stores. A failure stores nothing, and its `call` is the index of
        the call at fault. A program can be run again, also after more calls have been added.
        """
        document = self._document(values, store, ttl)
        transport = self._transport
        inputs = self._inputs
        if transport.staging.fits_gpu(cuda_device_of(inputs.values()), inputs.values(), 0):
            inputs = {}
        large = {k: t for k, t in inputs.items() if worth_striping(transport, t.nbytes)}
        lenient = set(self._lenient)
        with Temporaries(transport) as temporaries:
            ahead = temporaries.try_upload(large)
            while True:
                try:
                    request, read = self._request(values, document, ahead)
                    with transport.open(request) as reply:
                        results = read(reply)
                    return results()
                except NotPositiveDefinite as error:
                    if error.call not in lenient:
                        raise
                    lenient.remove(error.call)
                    document["calls"][error.call]["check"] = False
                except CROWDED:
                    if not ahead:
                        raise
                    # An op may overwrite an input that comes with the request, and so need less.
                    temporaries.discard()
                    ahead = {}

    def submit(
        self,
        *values: Value | None,
        store: Mapping[str | Buffer, Value] | None = None,
        ttl: float | None = None,
    ) -> Job:
        """As `run`, but returns once the program is queued. The Job gives what `run` would."""
        if self._lenient:
            raise ValueError(
                f"{_label(min(self._lenient), 'cholesky')}: cholesky_ex may have to factor its "
                "matrices twice, which a job cannot; give it upper or check"
            )
        # Nothing goes ahead as a temporary, since deleting one would wait for the job's end.
        request, read = self._request(values, self._document(values, store, ttl), {})
        return Job(self._transport, self._dropped, request, read)

    def _cholesky_checking_triangles(self, a: Array | Buffer, **options: Any) -> dict[str, Any]:
        outputs = self.call("cholesky", a=a, check=True, **options)
        self._lenient.add(len(self._calls) - 1)
        return outputs

    def _find(self, op: str) -> Op:
        ops = self._ops()
        if op not in ops:
            raise _unknown(NotFound, len(self._calls), op, "op", op, ops)
        return ops[op]

    def _check(self, op: Op, given: Mapping[str, Any], store: Mapping[str, str]) -> None:
        if len(set(store.values())) < len(store):
            raise ValueError("two of its outputs are to be stored under one name")
        for output in store:
            if output not in op.outputs:
                raise ValueError(f"{output!r} is not one of its outputs, {', '.join(op.outputs)}")
        for key, value in given.items():
            if key == "ttl":
                raise TypeError("a program has one ttl for all that it stores; give it to run()")
            if key in ("op", "as"):
                raise TypeError(f"it takes no {key!r}")
            if needs_gradient(value):
                raise RuntimeError(
                    f"{key} requires a gradient, and none passes through a program; use the "
                    "Client's own methods or, if no gradient is needed, detach() or torch.no_grad()"
                )
            if isinstance(value, Value):
                self._check_own(value)
                if key in op.arguments:
                    raise TypeError(f"{key} is an argument, not a tensor, so it takes no Value")

    def _check_own(self, value: object) -> None:
        if not isinstance(value, Value):
            raise TypeError(
                f"a program returns and stores the Values that its calls gave, one by one, and "
                f"not a {type(value).__name__}"
            )
        if value._call.program is not self:
            raise ValueError(
                f"{value!r} belongs to another program; have that one store it, and pass the Buffer"
            )

    def _latest(self, value: Any) -> Any:
        """The daemon stores only at the end, but a call must see what earlier ones stored."""
        return self._stored.get(value.name, value) if isinstance(value, Buffer) else value

    def _inherited_axes(self, given: Iterable[Any]) -> list[Any]:
        values = (value for value in map(self._latest, given) if isinstance(value, Value))
        return [axis for value in values for axis in value._call.axes]

    def _member(self, op: Op, key: str, value: Any) -> Any:
        """The JSON for a Value, a Buffer or an argument."""
        value = self._latest(value)
        if isinstance(value, Buffer):
            return {"buffer": value.name}
        return value._name if isinstance(value, Value) else _argument(value, op.arguments.get(key))

    def _add_input(self, array: object, tensor: HostTensor) -> str:
        """Gives its name. An array that was written to since an earlier call is a new input."""
        name = self._input_names.get(id(array), "")
        held = self._inputs.get(name)
        if not (held and _are_equal(held, tensor)):
            name = self._input_names[id(array)] = f"input{len(self._inputs)}"
            self._inputs[name] = self._copy(tensor)
        return name

    def _copy(self, tensor: HostTensor) -> HostTensor:
        """A CUDA tensor's copy stays on its GPU if it can be staged there, and there is room."""
        staging = self._transport.staging
        if isinstance(tensor, CudaTensor) and staging.fits_gpu(tensor.source.device, [tensor], 0):
            torch = sys.modules["torch"]
            with suppress(torch.OutOfMemoryError):
                copy = tensor.source.clone(memory_format=torch.contiguous_format)
                torch.cuda.current_stream(copy.device).synchronize()  # run() may use another one
                return CudaTensor(tensor.spec, copy)
        return HostTensor(tensor.spec, tensor.data.copy())

    def _document(
        self,
        values: Iterable[Value | None],
        store: Mapping[str | Buffer, Value] | None,
        ttl: float | None,
    ) -> dict[str, Any]:
        """The program's JSON, without its inputs."""
        wanted = [value for value in values if value is not None]
        for value in wanted:
            self._check_own(value)
        returned = list(dict.fromkeys(value._name for value in wanted if not value._buffer))
        stored = self._stores({} if store is None else store)
        if not returned and not stored:
            raise ValueError("the program would have no effect; give a value to return or to store")
        calls = [{"op": call.op.name, **call.members, "as": call.name} for call in self._calls]
        parts = {"calls": calls, "return": returned or None, "store": stored or None, "ttl": ttl}
        return {key: part for key, part in parts.items() if part is not None}

    def _stores(self, store: Mapping[str | Buffer, Value]) -> dict[str, str]:
        """The buffer for each value's name: those that its call asked for, and those in `store`."""
        if not isinstance(store, Mapping) or any(isinstance(key, Value) for key in store):
            raise TypeError('store maps buffer names to values, as in store={"L": factor}')
        pairs = [*self._stored.items(), *((name_of(key), value) for key, value in store.items())]
        names: dict[str, str] = {}
        for name, value in pairs:
            self._check_own(value)
            if names.setdefault(value._name, name) != name:
                raise ValueError(
                    f"{value!r} is to be stored as both {names[value._name]!r} and {name!r}; "
                    "store it once, and copy the buffer with put()"
                )
        return names

    def _request(
        self,
        values: tuple[Value | None, ...],
        document: Mapping[str, Any],
        ahead: Mapping[str, str],
    ) -> tuple[Request, Reader]:
        """`ahead` has the temporaries of the inputs that have gone ahead."""
        sizes = tuple(tensor.nbytes for tensor in self._inputs.values())
        kind = tuple(call.op.name for call in self._calls), sizes, *document.get("return", ())
        if ahead:
            document = {"inputs": {k: {"buffer": name} for k, name in ahead.items()}, **document}
        tensors = {key: tensor for key, tensor in self._inputs.items() if key not in ahead}
        if tensors:
            request = tensors_request("POST", _PATH, tensors, {"numd": to_json(document)})
        else:
            request = Request.of_json("POST", _PATH, document)
        request.accept = _safetensors.MEDIA_TYPE
        request.once = "store" in document  # a repeat could compute from what the first one stored
        if returned := [value for value in values if value is not None and not value._buffer]:
            request.reply_bytes = self._transport.staging.expected_reply(
                kind, max(sizes, default=0)
            )
            request.reply_device = cuda_device(returned[0]._call.device)
        return request, partial(self._read, values, kind, request.reply_bytes)

    def _read(
        self, values: tuple[Value | None, ...], kind: Hashable, expected: int, reply: Reply
    ) -> Callable[[], Any]:
        """Gives a function that makes the results, for which it asks about stored buffers."""
        sinks = {
            value._name: Sink(repr(value), device=value._call.device, widen=True)
            for value in values
            if value is not None
        }
        arrays, _ = _safetensors.read(reply, sinks.__getitem__)
        self._transport.staging.note_reply(kind, expected, arrays.values())

        def result(value: Value | None) -> Any:
            if value is None:
                return None
            return (
                describe(self._transport, value._buffer) if value._buffer else arrays[value._name]
            )

        return lambda: result(values[0]) if len(values) == 1 else tuple(map(result, values))


def _are_equal(held: HostTensor, tensor: HostTensor) -> bool:
    """Whether they have the same bits, which their values do not tell."""
    if held.spec != tensor.spec:
        return False
    if not (isinstance(held, CudaTensor) and isinstance(tensor, CudaTensor)):
        return np.array_equal(held.data, tensor.data)
    torch = sys.modules["torch"]
    ours, theirs = (
        t.source.resolve_neg().contiguous().view(-1).view(torch.uint8) for t in (held, tensor)
    )
    return bool(ours.device == theirs.device and torch.equal(ours, theirs))


def _label(index: int, op: str) -> str:
    """Names a call as the daemon's messages do."""
    return f"call {index} ({op})"


def _unknown(
    error: type[Error], index: int, op: str, kind: str, name: str, valid: Iterable[str]
) -> Error:
    """What the daemon would answer, raised before the call is recorded and spoils the program."""
    (nearest,) = get_close_matches(name, valid, n=1, cutoff=0)
    message = f'unknown {kind} "{name}"; the nearest valid one is "{nearest}"'
    return error(f"{_label(index, op)}: {message}", details={"call": index})


def _argument(value: Any, json_type: str | None) -> Any:
    """As JSON that shares no list with the caller.

    A plain call has its arguments in the query, which also takes 0 or 1 for a boolean and a lone
    extent for a shape.
    """
    plain = json.loads(to_json(value))
    if json_type == "boolean" and plain in (0, 1):
        return bool(plain)
    return [plain] if json_type == "array" and isinstance(plain, int) else plain


def _first_device(inputs: Iterable[Any]) -> Any:
    """That of the first input that a Client would have had as a torch tensor, or None."""
    for value in inputs:
        if is_torch(value):
            return value.device
        if isinstance(value, Value) and not value._buffer and value._call.device is not None:
            return value._call.device
    return None
