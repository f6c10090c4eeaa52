"""A handle on a pruner in the daemon."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ._buffers import Buffer
from ._calls import Call, Op, vet
from ._errors import Error, StepMismatch
from ._http import Request, Transport, escape, target
from ._inputs import check_labels
from ._replies import Reply
from ._stripes import worth_striping
from ._tensors import Array, to_host
from ._upload import Temporaries, tensors_request


class Pruned(NamedTuple):
    """All have the shape of the weights. `mask` is true where a weight is still alive."""

    weights: Array | Buffer
    mask: Array | Buffer
    saliency: Array | Buffer
    diagonal: Array | Buffer


def pruner_path(name: str, part: str = "") -> str:
    if not name or "/" in name:
        raise ValueError(f"a pruner's name is 1 to 64 letters, digits, - and _, not {name!r}")
    return f"/v1/pruners/{escape(name)}{part}"


@contextmanager
def send(
    transport: Transport,
    method: str,
    path: str,
    inputs: Mapping[str, Array | Buffer],
    arguments: Mapping[str, Any],
) -> Iterator[Reply]:
    """A request with tensors, to which the reply is JSON. An input of None is left out."""
    check_labels(inputs.values())
    names = {key: x.name for key, x in inputs.items() if isinstance(x, Buffer)}
    tensors = {key: to_host(x) for key, x in inputs.items() if x is not None and key not in names}
    with Temporaries(transport) as temporaries:
        if worth_striping(transport, sum(tensor.data.size for tensor in tensors.values())):
            names |= temporaries.try_upload(tensors)
        where = target(path, {**arguments, **{key: f"@{name}" for key, name in names.items()}})
        inline = {key: tensor for key, tensor in tensors.items() if key not in names}
        request = tensors_request(method, where, inline) if inline else Request(method, where)
        with transport.open(request) as reply:
            yield reply


class Pruner:
    """A window of `m` gradients of `size` weights. `Client` makes these; one thread fills each.

    `gradients` is the count that this handle believes, and numbers the next one.
    """

    def __init__(self, transport: Transport, described: Mapping[str, Any]) -> None:
        self._transport = transport
        self.name: str = described["name"]
        self.size: int = described["size"]
        self.m: int = described["m"]
        self.gradients: int = described["gradients"]
        self._in_doubt = False  # the daemon may have taken gradients whose reply never came

    def __repr__(self) -> str:
        return f"<numd.Pruner {self.name!r} with {self.gradients} of {self.m} gradients>"

    def describe(self) -> dict[str, Any]:
        """The settings, `gradients` and `window_bytes`, as the daemon has them now."""
        return dict(self._transport.json(Request("GET", pruner_path(self.name))))

    def delete(self) -> None:
        """Frees the window."""
        self._transport.json(Request("DELETE", pruner_path(self.name), once=True))

    def add(self, gradients: Array | Buffer, *, index: int | None = None) -> bool:
        """Adds one gradient, or several as rows, all or none. After a failure it can be repeated.

        `index` counts from 0 and is by default the next. False if the daemon had those already.
        """
        return self._add({"gradients": gradients}, index)

    def add_topk(
        self, indices: Array | Buffer, values: Array | Buffer, *, index: int | None = None
    ) -> bool:
        """As `add`, with `grad_topk` entries for each block. Indices count from a block's start."""
        return self._add({"indices": indices, "values": values}, index)

    def _add(self, inputs: Mapping[str, Array | Buffer], index: int | None) -> bool:
        index = self.gradients if index is None else index
        path = pruner_path(self.name, "/gradients")
        was_in_doubt, self._in_doubt = self._in_doubt, True
        try:
            with send(self._transport, "POST", path, inputs, {"index": index}) as reply:
                outcome = reply.json()
        except Error as cause:
            self._in_doubt = was_in_doubt or cause.status is None
            raise
        self._in_doubt = False
        is_new = index >= self.gradients
        # If the request went out twice, the second copy finds the work of the first.
        if is_new and not (outcome["applied"] or reply.resent or was_in_doubt):
            raise StepMismatch(
                f"{self.name!r} already has gradient {index}; is another handle filling it?",
                details={"step": outcome["gradients"]},
            )
        self.gradients = outcome["gradients"]
        return bool(outcome["applied"] or is_new)

    def prune(
        self,
        weights: Array | Buffer,
        sparsity: float,
        *,
        damp: float | None = None,
        store: str | Mapping[str, str] | None = None,
    ) -> Pruned:
        """Drops weights until that share of all is gone, and corrects the rest.

        The pruner is unchanged. `store` maps outputs to the buffers that keep them; a plain name
        is for the weights.
        """
        given = {"weights": weights, "sparsity": sparsity, "damp": damp}
        return Pruned(**self._call("prune", ("weights",), Pruned._fields, given, store))

    def solve(
        self, b: Array | Buffer, *, damp: float | None = None, store: str | None = None
    ) -> Array | Buffer:
        """The x of F x = b, for the block-diagonal Fisher matrix F."""
        return self._call("solve", ("b",), ("x",), {"b": b, "damp": damp}, store)["x"]

    def terms(
        self, *, damp: float | None = None, store: Mapping[str, str] | None = None
    ) -> tuple[Array | Buffer, Array | Buffer]:
        """`v` [m, size] and `q` [m, blocks]. In each block, F⁻¹ = I / damp - Σ vᵢ vᵢᵀ / qᵢ."""
        outputs = self._call("terms", (), ("v", "q"), {"damp": damp}, store)
        return outputs["v"], outputs["q"]

    def _call(
        self,
        name: str,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        given: Mapping[str, Any],
        store: str | Mapping[str, str] | None,
    ) -> dict[str, Any]:
        path = pruner_path(self.name, f"/{name}")
        op = Op(name, inputs, {"sparsity": "number", "damp": "number"}, outputs, path=path)
        stored = op.stores(store)

        def run(given: Mapping[str, Any]) -> dict[str, Any]:
            return Call(op, given, stored).run(self._transport)

        if not vet(name, given, stored):
            return run(given)
        from . import _autograd

        return _autograd.call_without_backward(name, run, given)
