"""Runs a large batch as several calls, so that upload, compute and download overlap.

Each slice of the batch is an ordinary call on a connection of its own, and its reply is read
straight into its part of the outputs.
"""

import math
import threading
from collections.abc import Callable, Mapping

from . import _stripes
from ._tensors import Array, Bytes, HostTensor, Sink, Spec

_SMALLEST_SLICE = 2 << 20  # The daemon may compute a much smaller call on its host instead.
_LARGEST_SLICE = 64 << 20


class Batch:
    """Inputs that share their leading dimensions, and the outputs that their slices fill."""

    def __init__(self, tensors: Mapping[str, HostTensor], shape: tuple[int, ...]) -> None:
        self._tensors = tensors
        self._shape = shape
        self._count = math.prod(shape)
        self._outputs: dict[str, tuple[Sink, Bytes]] = {}
        self._lock = threading.Lock()

    def slices(self, connections: int) -> list[range]:
        """Nearly equal runs of the flat batch, or none if one call is better."""
        total = sum(tensor.data.size for tensor in self._tensors.values())
        size = _stripes.overlapped_bytes(total, connections, _SMALLEST_SLICE)
        count = min(total // size, self._count)
        # A few large matrices would leave connections idle, which striping does not.
        if count < max(min(connections, total // (2 * size)), 2) or total > count * _LARGEST_SLICE:
            return []
        return [
            range(k * self._count // count, (k + 1) * self._count // count) for k in range(count)
        ]

    def inputs(self, part: range) -> dict[str, HostTensor]:
        return {
            key: HostTensor(
                Spec(tensor.spec.dtype, (len(part), *tensor.spec.shape[len(self._shape) :])),
                self._cut(tensor.data, part),
            )
            for key, tensor in self._tensors.items()
        }

    def sinks(self, part: range, whole: Callable[[str], Sink]) -> Callable[[str], Sink]:
        """The sinks for a slice's reply. The first reply opens those that `whole` gives."""

        def place(key: str, spec: Spec) -> Bytes:
            with self._lock:
                if key not in self._outputs:
                    sink = whole(key)
                    data = sink.open(Spec(spec.dtype, (*self._shape, *spec.shape[1:])))
                    self._outputs[key] = sink, data
            return self._cut(self._outputs[key][1], part)

        return lambda key: _Part(key, place)

    def finish(self) -> dict[str, Array]:
        return {key: sink.finish() for key, (sink, _) in self._outputs.items()}

    def _cut(self, data: Bytes, part: range) -> Bytes:
        each = data.size // self._count
        return data[part.start * each : part.stop * each]


class _Part(Sink):
    """A slice's part of an output, which is finished as a whole."""

    def __init__(self, key: str, place: Callable[[str, Spec], Bytes]) -> None:
        super().__init__(key, widen=True)
        self._place = place

    def open(self, spec: Spec) -> Bytes:
        return self._place(self._label, spec)


def batch_of(tensors: Mapping[str, HostTensor], matrices: str, max_order: int) -> Batch | None:
    """None unless the input `matrices` is a batch of that order at most, which the others share."""
    shape = tensors[matrices].spec.shape if matrices in tensors else ()
    leading = shape[:-2]
    if not leading or shape[-1] > max_order:
        return None
    is_shared = all(tensor.spec.shape[: len(leading)] == leading for tensor in tensors.values())
    return Batch(tensors, leading) if is_shared else None
