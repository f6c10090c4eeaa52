"""A handle on an optimizer in the daemon."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from . import _download, _files, _safetensors
from ._areas import aligned
from ._buffers import Buffer, list_buffers, name_of, reference_to
from ._errors import StepMismatch
from ._http import Request, Transport, escape, target, to_json
from ._inputs import to_numpy
from ._staging import cuda_device_of
from ._stripes import worth_striping
from ._tensors import Array, HostTensor, Sink, Spec, to_outgoing
from ._upload import Temporaries, tensors_request

_FILE_CHUNK_BYTES = 1 << 20
_LONGEST_QUERY = 2000  # of JSON: escaped, it still fits the request line that proxies allow


@dataclass(frozen=True)
class StepResult:
    """`applied` is false if the daemon had already taken the step with this number."""

    step: int
    applied: bool
    grad_norm: float | None


def optimizer_target(name: str, part: str = "", query: Mapping[str, object] | None = None) -> str:
    if not name or "/" in name:
        raise ValueError(f"an optimizer's name is 1 to 64 letters, digits, - and _, not {name!r}")
    return target(f"/v1/optimizers/{escape(name)}{part}", query)


def names_of(params: Iterable[str | Buffer]) -> list[str]:
    if isinstance(params, str | Buffer | Mapping):
        raise TypeError("params is a list of buffers, or of their names")
    return [name_of(param) for param in params]


def named_groups(groups: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [
        {key: names_of(value) if key == "params" else value for key, value in group.items()}
        for group in groups
    ]


class Optimizer:
    """An optimizer in the daemon. `Client` makes these; one thread at a time steps each.

    `steps` is the count that this handle believes, and numbers its next step. If the optimizer is
    deleted and another is created under its name, this handle's steps raise Changed.
    """

    def __init__(self, transport: Transport, described: Mapping[str, Any]) -> None:
        self._transport = transport
        self.id: str = described["id"]
        self._in_doubt = False  # the last step failed, perhaps after the daemon had taken it
        self._specs: dict[str, Spec] = {}
        self.name: str = described["name"]
        self.steps: int = described["step"]

    def __repr__(self) -> str:
        return f"<numd.Optimizer {self.name!r} at step {self.steps}>"

    def describe(self) -> dict[str, Any]:
        """The definition, `params`, `step` and `state_bytes`, as the daemon has them now."""
        return dict(self._transport.json(Request("GET", optimizer_target(self.name))))

    def delete(self) -> None:
        """Frees the state. The parameters stay."""
        self._transport.json(Request("DELETE", optimizer_target(self.name), once=True))

    def add_group(self, params: Iterable[str | Buffer], **hyperparameters: Any) -> None:
        """Adds these buffers as a last group, with fresh state. The others keep theirs.

        It can be repeated: a group of just these buffers keeps its place and its state, and gets
        these hyperparameters.
        """
        group = {**hyperparameters, "params": names_of(params)}
        found = self.describe()
        groups = found.get("groups", [{"params": found["params"]}])
        listed = [each["params"] for each in groups]
        place = listed.index(group["params"]) if group["params"] in listed else len(groups)
        self.set_groups([*groups[:place], group, *groups[place + 1 :]])

    def set_groups(self, groups: Iterable[Mapping[str, Any]]) -> None:
        """Replaces the groups, whole or not at all. After any failure it can be repeated.

        They must list every parameter that the optimizer has, and each of those keeps its state.
        Any other buffer that they list becomes a parameter.
        """
        where = optimizer_target(self.name, "/groups")
        request = Request.of_json("PUT", where, {"groups": named_groups(groups)})
        request.headers = {**request.headers, "If-Match": f'"{self.id}"'}
        self._specs = {}
        self._transport.json(request)

    def step(
        self,
        grads: Mapping[Any, Array | Buffer] | None = None,
        *,
        step: int | None = None,
        into: Mapping[Any, Array] | None = None,
        **arguments: Any,
    ) -> StepResult:
        """Takes step number `step`, by default `steps + 1`. After any failure it can be repeated.

        `grads` and `into` are keyed by parameter: a name or a Buffer. A parameter whose gradient
        is missing or None is skipped; without `grads`, each parameter P uses the buffer P.grad.
        The arrays and tensors of `into` receive the new values. `arguments` are hyperparameters
        for this step, `groups`, `grad_scale`, `clip_norm` and `check`.

        If the optimizer has several workers, `worker` says which this is, and the call waits for
        the others. Its buffers are then P.grad.W.
        """
        number = self.steps + 1 if step is None else step
        arguments = {k: v for k, v in arguments.items() if v is not None} | {"step": number}
        sinks = self._sinks(into) if into else {}
        in_reply = bool(sinks) and self._fits_reply(sinks)
        with Temporaries(self._transport) as temporaries:
            query = {"return": "params"} if in_reply else {}
            request = self._step_request(grads, arguments, query, temporaries)
            request.headers = {**request.headers, "If-Match": f'"{self.id}"'}
            if in_reply:
                request.accept = _safetensors.MEDIA_TYPE
                request.reply_bytes, request.reply_device = self._reply_room(sinks)
            is_repeat, self._in_doubt = self._in_doubt or step is not None, True
            with self._transport.open(request) as reply:
                if in_reply:
                    # Another handle may have added parameters, which the reply then holds too.
                    _, metadata = _safetensors.read(reply, lambda n: sinks.get(n) or Sink(repr(n)))
                    outcome = json.loads(metadata["numd"])
                else:
                    outcome = reply.json()
        if not (outcome["applied"] or reply.resent or is_repeat):
            self._in_doubt = False
            raise StepMismatch(
                f"{self.name!r} had already taken step {number}, so these gradients were not "
                "applied; is another handle stepping it?",
                details={"step": outcome["step"]},
            )
        if sinks and not in_reply:
            _download.get_each(self._transport, sinks, self._specs)
        # If the request went out twice, the second copy finds the work of the first.
        applied = outcome["applied"] or (reply.resent and number > self.steps)
        self.steps = outcome["step"]  # last, so that a repeat after a failure has the same number
        self._in_doubt = False
        norm = outcome.get("grad_norm")
        return StepResult(self.steps, bool(applied), None if norm is None else float(norm))

    def withdraw(self, worker: int) -> None:
        """Takes back that worker's step, if it is waiting for the others."""
        where = optimizer_target(self.name, "/waiting", {"worker": worker})
        self._transport.json(Request("DELETE", where))

    def _step_request(
        self,
        grads: Mapping[Any, Array | Buffer] | None,
        arguments: dict[str, Any],
        query: Mapping[str, object],
        temporaries: Temporaries,
    ) -> Request:
        """A body holds either tensors, or the names of buffers and arguments of any length."""
        where = optimizer_target(self.name, "/step", query)
        if grads is None:
            return Request.of_json("POST", where, arguments)
        given = {name_of(key): grad for key, grad in grads.items() if grad is not None}
        references = {
            k: reference_to(grad) for k, grad in given.items() if isinstance(grad, Buffer)
        }
        tensors = {key: _gradient(grad) for key, grad in given.items() if key not in references}
        sent = tensors.values()
        is_large = not self._transport.staging.fits_gpu(
            cuda_device_of(sent), sent, 0
        ) and worth_striping(self._transport, sum(tensor.nbytes for tensor in sent))
        uploaded = {}
        if references:
            uploaded = temporaries.upload(tensors)
        elif is_large or len(to_json(arguments)) > _LONGEST_QUERY:
            uploaded = temporaries.try_upload(tensors)
        if tensors and not uploaded:
            where = optimizer_target(self.name, "/step", {**arguments, **query})
            return tensors_request("POST", where, tensors)
        references |= {key: {"buffer": name} for key, name in uploaded.items()}
        return Request.of_json("POST", where, {**arguments, "grads": references})

    def _sinks(self, into: Mapping[Any, Array]) -> dict[str, Sink]:
        """Checked beforehand, so that a destination that does not fit costs no step."""
        # A bound buffer keeps its dtype and shape.
        if not self._specs.keys() >= set(map(name_of, into)):
            names = set(self.describe()["params"])
            self._specs = {
                buffer.name: Spec(buffer.dtype, buffer.shape)
                for buffer in list_buffers(self._transport, "")
                if buffer.name in names
            }
        sinks = {}
        for key, out in into.items():
            name = name_of(key)
            if name not in self._specs:
                raise ValueError(f"into names {name!r}, which is not a parameter of {self.name!r}")
            if out is None:
                raise TypeError(f"into has no destination for {name!r}")
            sinks[name] = Sink(f"parameter {name!r}", out)
            sinks[name].check(self._specs[name])
        return sinks

    def _fits_reply(self, sinks: Mapping[str, Sink]) -> bool:
        """The step's own reply holds every parameter, and travels on one connection."""
        if len(sinks) != len(self._specs):
            return False
        nbytes, device = self._reply_room(sinks)
        on_gpu = self._transport.staging.fits_gpu(device, (), nbytes)
        return on_gpu or not worth_striping(self._transport, nbytes)

    def _reply_room(self, sinks: Mapping[str, Sink]) -> tuple[int, Any]:
        """The bytes that the parameters take in a staging area, and the GPU of the first sink."""
        nbytes = sum(aligned(spec.nbytes) for spec in self._specs.values())
        return nbytes, next(iter(sinks.values())).cuda_device

    @overload
    def export_state(self, file: None = None, *, params: bool = False) -> bytes: ...

    @overload
    def export_state(self, file: _files.PathLike, *, params: bool = False) -> None: ...

    def export_state(
        self, file: _files.PathLike | None = None, *, params: bool = False
    ) -> bytes | None:
        """The state as safetensors, with `params` also the parameters of the same step.

        With `file` it is streamed there, and replaces an older file only once it is whole.
        """
        where = optimizer_target(self.name, "/state", {"return": "params" if params else None})
        with self._transport.open(Request("GET", where, accept=_safetensors.MEDIA_TYPE)) as reply:
            if file is None:
                return reply.read()
            with _files.replacing(file) as output:
                while chunk := reply.read(_FILE_CHUNK_BYTES):
                    output.write(chunk)
        return None


def _gradient(value: Array) -> HostTensor:
    """Plain numbers are floats here, even if they are written without a point."""
    if not hasattr(value, "dtype"):
        value = to_numpy(value).astype(np.float64, casting="same_kind", copy=False)
    return to_outgoing(value)
