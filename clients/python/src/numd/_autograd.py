"""Puts a call into torch's autograd graph.

This module imports torch, so it is itself imported only once an input needs a gradient.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _derivatives, _download
from ._buffers import Buffer, version_of
from ._errors import Changed
from ._http import Transport
from ._inputs import refuse_masked, to_numpy
from ._shards import ShardedBuffer
from ._tensors import Sink, needs_gradient

Outputs = dict[str, Any]
Entry = TypeVar("Entry")

# torch.compile cannot trace a request, so it has to break its graph around a whole call.
_outside_compile: Callable[[Entry], Entry] = torch.compiler.disable


@_outside_compile
def call_without_backward(
    op: str, run: Callable[[Mapping[str, Any]], Outputs], given: Mapping[str, Any]
) -> Outputs:
    """The outputs of `run`, whose floats raise if a backward pass reaches them."""
    return _Node(op, run, given).apply()


@_outside_compile
def call_with_backward(
    op: str,
    matrices_key: str,
    given: Mapping[str, Any],
    call: Callable[..., Outputs],
    transport: Transport | None,
) -> Outputs:
    """`call` is that of a Client or a Cluster. `transport` leads to the daemon of any Buffer."""
    return _LinearAlgebraNode(op, matrices_key, given, call, transport).apply()


class _Node:
    """One call in the graph. Its tensors are left to autograd, which notices a write to one."""

    def __init__(
        self, op: str, run: Callable[[Mapping[str, Any]], Outputs], given: Mapping[str, Any]
    ) -> None:
        self._op = op
        self._run = run
        self._given = dict(given)
        self._inputs = [key for key, value in given.items() if isinstance(value, Tensor)]
        self._outputs: list[str] = []
        for key in self._inputs:
            refuse_masked(given[key])

    def apply(self) -> Outputs:
        tensors = [self._given[key] for key in self._inputs]
        self._given |= dict.fromkeys(self._inputs)
        results = _Function.apply(self, *tensors)  # type: ignore[no-untyped-call]
        return dict(zip(self._outputs, results, strict=True))

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
        outputs = self._run(self._given_with(tensors))
        self._outputs = list(outputs)
        # torch forbids writing into an output that is a view, as a Cluster's are.
        return tuple(x.detach() if isinstance(x, Tensor) else x for x in outputs.values())

    def save(self, ctx: Any, tensors: tuple[Tensor, ...], outputs: tuple[Any, ...]) -> None:
        """Keeps what `backward` needs."""

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        raise NotImplementedError(
            f"numd's {self._op} has no backward pass, and one of its inputs requires a gradient; "
            "detach() its result if no gradient is meant to pass through it"
        )

    def _given_with(self, tensors: tuple[Tensor, ...]) -> dict[str, Any]:
        return self._given | dict(zip(self._inputs, tensors, strict=True))


class _LinearAlgebraNode(_Node):
    def __init__(
        self,
        op: str,
        matrices_key: str,
        given: Mapping[str, Any],
        call: Callable[..., Outputs],
        transport: Transport | None,
    ) -> None:
        self._call = call
        self._transport = transport
        self._name = matrices_key
        self._version: str | None = None
        given = dict(given)
        for key, value in given.items():
            if key not in (self._name, "b") and isinstance(value, Tensor):
                if needs_gradient(value):
                    raise TypeError(f"{op} gives no gradient for {key}; detach() it")
                given[key] = value.tolist()  # the backward pass repeats the arguments
        super().__init__(op, lambda inputs: call(op, **inputs), given)
        upper, check = self._flag("upper"), self._flag("check") is not False
        self._upper, self._transpose = bool(upper), bool(self._flag("transpose"))

        matrices = given.get(self._name)
        if matrices is None:
            return
        if not isinstance(matrices, Tensor):
            self._given[self._name] = self._hold(matrices)
        elif needs_gradient(matrices):
            read = _derivatives.as_read(self._name, matrices, upper, check)
            if op == "cholesky_logdet" and read.ndim >= 2:  # which takes an upper factor too
                read = _derivatives.as_read(self._name, read.mT, upper, check).mT
            self._given[self._name] = read

    def _flag(self, key: str) -> bool | None:
        value = self._given.get(key)
        if value not in (None, True, False):
            raise TypeError(f"{key} must be True or False, not {value!r}")
        return None if value is None else bool(value)

    def _hold(self, matrices: Any) -> Any:
        """Matrices that autograd cannot watch, in a form in which a change cannot go unnoticed."""
        if not isinstance(matrices, Buffer | ShardedBuffer):
            return to_numpy(matrices).copy()
        if isinstance(matrices, Buffer) and self._transport is not None:
            self._version = version_of(self._transport, matrices)
            if self._version is None:
                sink = Sink(f"buffer {matrices.name!r}", widen=True)
                return _download.get(self._transport, matrices.name, sink)
        return matrices  # a shard has its version in its name

    def save(self, ctx: Any, tensors: tuple[Tensor, ...], outputs: tuple[Any, ...]) -> None:
        matrices = self._given_with(tensors)[self._name]
        is_needed = isinstance(matrices, Tensor) and self._op != "cholesky"
        result, *verdicts = outputs
        ctx.mark_non_differentiable(*verdicts)
        ctx.devices = [tensor.device for tensor in tensors]
        ctx.save_for_backward(matrices if is_needed else None, result, *verdicts[:1])

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrices, result, *info = ctx.saved_tensors
        wanted = {key for key, x in zip(self._inputs, ctx.needs_input_grad[1:], strict=True) if x}
        with torch.autocast(grad.device.type, enabled=False):
            grads = self._gradients(matrices, result, grad, self._name in wanted)
        if info:
            grads = {key: _without_unused_failures(x, grad, *info) for key, x in grads.items()}
        places = zip(self._inputs, ctx.devices, strict=True)
        return tuple(grads[key].to(device) if key in wanted else None for key, device in places)

    def _gradients(
        self, matrices: Tensor | None, result: Tensor, grad: Tensor, of_matrices: bool
    ) -> dict[str, Tensor]:
        if self._op == "cholesky":
            return {"a": _derivatives.cholesky(self._call, result, grad, self._upper)}
        grads = {"b": self._solve_transposed(matrices, grad)} if "b" in self._given else {}
        if matrices is not None and of_matrices:
            matrices = matrices.to(result).to_dense()
            if self._op == "cholesky_logdet":
                own = _derivatives.logdet(matrices, grad)
            elif self._op == "cholesky_inverse":
                own = _derivatives.inverse(matrices, result, grad, self._upper)
            else:
                layout = self._upper, self._transpose
                own = _derivatives.solve(self._op, matrices, result, grads["b"], *layout)
            grads[self._name] = own
        return grads

    def _solve_transposed(self, matrices: Tensor | None, grad: Tensor) -> Tensor:
        """The same arguments give each matrix the jitter that it got in the forward pass."""
        given = self._given | {"b": grad}
        if matrices is not None:
            given[self._name] = matrices
        if self._op == "triangular_solve":
            given["transpose"] = not self._transpose
        try:
            solved: Tensor = self._run(given)["x"]
        finally:
            self._check_version()
        return solved.to(grad)

    def _check_version(self) -> None:
        """No version recurs, so one seen before the first solve and after the last served both."""
        if self._version is None or self._transport is None:
            return
        buffer = self._given[self._name]
        if version_of(self._transport, buffer) != self._version:
            raise Changed(
                f"the buffer {buffer.name!r} has changed since {self._op} used it, and the "
                "backward pass needs it as it was; store the next one under another name"
            )


def _without_unused_failures(gradient: Tensor, grad: Tensor, info: Tensor) -> Tensor:
    """A failed matrix that the loss leaves out has a gradient of zero, although 0 * NaN is NaN."""
    if not info.any():
        return gradient
    unused = (info != 0) & (grad == 0).reshape(*info.shape, -1).all(-1)
    return gradient.masked_fill(unused.reshape(info.shape + (1,) * (gradient.ndim - info.ndim)), 0)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(node: _Node, *tensors: Tensor) -> tuple[Any, ...]:
        return node.forward(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.node = inputs[0]
        ctx.node.save(ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.node.backward(ctx, grads[0])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        raise NotImplementedError("numd has no forward-mode derivatives; use reverse mode")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> Any:
        raise NotImplementedError("numd does not run under vmap; give it the whole batch")
