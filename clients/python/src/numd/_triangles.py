"""Packs and unpacks square matrices of which only one triangle travels.

The packed bytes are each row's part of the triangle, diagonal included, row after row. The work is
done in blocks, by NumPy loops that release the GIL, so each connection's thread can do its own.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._stripes import overlapped_bytes
from ._tensors import DTYPES, Bytes, HostTensor, Spec

PACKED_BYTES = 256 << 10  # A smaller tensor is gone in about the time that packing it takes.
_SMALLEST_ORDER = 8
_BLOCK_BYTES = 4 << 20
_FLOATS = {"f32": "<f4", "f64": "<f8"}
# This is half of the daemon's tolerance, so that rounding cannot make the two disagree.
_SYMMETRY_TOLERANCE = 5e-3
_CACHE_LINE = 64

Matrices: TypeAlias = NDArray[np.floating[Any]]


class Ambiguous(Exception):
    """The other triangle may matter, so the daemon has to see it."""


class Block(NamedTuple):
    """Some whole matrices or some rows of one, and their place among the packed bytes."""

    matrices: slice
    rows: slice
    span: slice


Check: TypeAlias = Callable[[Matrices, slice], bool]


def packed_bytes(spec: Spec, triangle: str) -> int:
    """Raises ValueError unless a tensor like that can travel as that triangle."""
    is_square = len(spec.shape) > 1 and spec.shape[-1] == spec.shape[-2]
    if not (is_square and spec.dtype in _FLOATS and triangle in ("lower", "upper", "symmetric")):
        raise ValueError(f"{spec} has no triangle {triangle!r}")
    return spec.nbytes * (spec.shape[-1] + 1) // (2 * spec.shape[-1] or 1)


class Triangles:
    """One triangle of each matrix of a tensor, whose memory this borrows.

    A "symmetric" triangle is a lower one whose mirror image fills the rest. `check` says of some
    rows whether they may be packed.
    """

    def __init__(self, tensor: HostTensor, triangle: str, check: Check | None = None) -> None:
        self.nbytes = packed_bytes(tensor.spec, triangle)
        self.spec = tensor.spec
        self.triangle = triangle
        self._check = check
        self._is_ambiguous = False
        self._matrices = _matrices_of(tensor)
        self._n = tensor.spec.shape[-1]

    def blocks(self, size: int = _BLOCK_BYTES) -> Iterator[Block]:
        """In order. Each covers about `size` bytes of the tensor."""
        if not self.nbytes:
            return
        count, n = len(self._matrices), self._n
        height = max(size // (n * self._matrices.itemsize), 1)
        depth = max(height // n, 1)
        for first in range(0, count, depth):
            last = min(first + depth, count) - 1
            for top in range(0, n, height):
                bottom = min(top + height, n)
                span = slice(self._offset(first, top), self._offset(last, bottom))
                yield Block(slice(first, last + 1), slice(top, bottom), span)

    def stripes(self, connections: int) -> list[Block]:
        """Blocks to spread over connections. The largest come first, so that all end together."""
        blocks = self.blocks(overlapped_bytes(self.spec.nbytes, connections, _BLOCK_BYTES))
        return sorted(blocks, key=lambda block: block.span.start - block.span.stop)

    def pack(self, block: Block) -> Bytes:
        """Raises Ambiguous if the block fails the check."""
        matrices = self._matrices[block.matrices]
        if self._check and not self._check(matrices, block.rows):
            self._is_ambiguous = True
            raise Ambiguous
        rows = matrices[:, block.rows]
        packed: Bytes = rows[_mask(rows, block.rows, self.triangle)].view(np.uint8)
        return packed

    def packed(self) -> HostTensor:
        """A packed copy of all the matrices. Raises Ambiguous as `pack` does."""
        parts = [self.pack(block) for block in self.blocks()]
        data = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return HostTensor(self.spec, data, self.triangle)

    def arguments(self) -> dict[str, object]:
        """What to tell the op once every block has been packed, or one has proved ambiguous.

        Naming the triangle spares the daemon a check that the client has made, and which is slow
        for matrices that are not symmetric, as packed ones no longer are.
        """
        return {} if self._is_ambiguous else {"upper": self.triangle == "upper"}

    def unpack(self, block: Block, readinto: Callable[[memoryview], int]) -> int:
        """Fills the block from a stream, and gives the count of bytes that the stream had."""
        packed = np.empty(block.span.stop - block.span.start, np.uint8)
        count = readinto(packed.data)
        matrices = self._matrices[block.matrices]
        rows, values = matrices[:, block.rows], packed.view(matrices.dtype)
        mask = _mask(rows, block.rows, self.triangle)
        if self.triangle == "symmetric":
            matrices.swapaxes(1, 2)[:, block.rows][mask] = values
        else:
            rows.view(np.uint8).fill(0)
        rows[mask] = values
        return count

    def _offset(self, matrix: int, row: int) -> int:
        n = self._n
        whole = _triangular_number(n)
        is_upper = self.triangle == "upper"
        before = whole - _triangular_number(n - row) if is_upper else _triangular_number(row)
        return (matrix * whole + before) * DTYPES[self.spec.dtype][1]


def needed(tensor: HostTensor, structure: str, arguments: Mapping[str, object]) -> Triangles | None:
    """The triangle that an op reads of an input, or None if the input is better sent whole.

    `structure` is the input's in the table of ops: "symmetric" or "triangular".
    """
    dtype, shape = tensor.spec
    if tensor.data.size < PACKED_BYTES or dtype not in _FLOATS or len(shape) < 2:
        return None
    if shape[-1] != shape[-2] or shape[-1] < _SMALLEST_ORDER:
        return None
    upper, check = arguments.get("upper"), arguments.get("check", True)
    if isinstance(upper, bool):
        return Triangles(tensor, "upper" if upper else "lower")
    if upper is not None:
        return None  # Only the daemon knows what it makes of such a value.
    if check is False:
        return Triangles(tensor, "lower")
    # The daemon would look at both triangles, so the client has to. All blocks of a matrix must
    # pass the same check, and a wrong guess at which only sends the tensor whole.
    first = _matrices_of(tensor)[0]
    is_mirrored = structure == "symmetric" and np.array_equal(first[0] != 0, first[:, 0] != 0)
    return Triangles(tensor, "lower", _is_symmetric if is_mirrored else _is_zero_above)


def _triangular_number(n: int) -> int:
    return n * (n + 1) // 2


def _matrices_of(tensor: HostTensor) -> Matrices:
    dtype, shape = tensor.spec
    return tensor.data.view(_FLOATS[dtype]).reshape(math.prod(shape[:-2]), *shape[-2:])


def _mask(like: Matrices, rows: slice, triangle: str) -> NDArray[np.bool_]:
    """Marks the triangle in those rows. NumPy copies runs of elements only under a dense mask."""
    count, height, n = like.shape
    diagonals = np.arange(1 - n, n)
    inside = diagonals >= 0 if triangle == "upper" else diagonals <= 0
    one = np.ndarray((height, n), bool, inside, n - 1 - rows.start, (-1, 1)).reshape(1, -1)
    return (one if count == 1 else one.repeat(count, axis=0)).reshape(like.shape)


def _is_zero_above(matrices: Matrices, rows: slice) -> bool:
    band = matrices[:, rows]
    with np.errstate(all="ignore"):
        return not ((band != 0) > _mask(band, rows, "lower")).any()


def _is_symmetric(matrices: Matrices, rows: slice) -> bool:
    """Compares those rows, up to the diagonal, with their mirror image. NaN fails."""
    below = matrices[:, rows, : rows.stop]
    above = _transposed(matrices[:, : rows.stop, rows])
    with np.errstate(all="ignore"):
        if (below == above).all():
            return True
        roots = np.sqrt(np.abs(matrices.diagonal(axis1=1, axis2=2)))
        limits = _SYMMETRY_TOLERANCE * roots[:, rows, None] * roots[:, None, : rows.stop]
        return bool((np.abs(below - above) <= limits).all())


def _transposed(matrices: Matrices) -> Matrices:
    """Reading down a column is several times as slow if its elements share a few cache sets."""
    count, height, width = matrices.shape
    if matrices.strides[1] % (8 * _CACHE_LINE) == 0:
        lines = -(-width * matrices.itemsize // _CACHE_LINE) | 1
        padded = np.empty((count, height, lines * _CACHE_LINE // matrices.itemsize), matrices.dtype)
        padded[..., :width] = matrices
        matrices = padded[..., :width]
    return matrices.swapaxes(1, 2)
