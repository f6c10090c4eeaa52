"""Turns the caller's arrays and tensors into the bytes that travel, and back.

torch is only ever looked up among the loaded modules: whoever holds a tensor has imported it.
"""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _copies
from ._inputs import refuse_masked, to_numpy
from ._pages import prefer_huge_pages

Array: TypeAlias = Any
"""A NumPy array or a torch tensor; as an input, also whatever `numpy.asarray` takes."""

Bytes: TypeAlias = NDArray[np.uint8]

# The daemon's name: the name in NumPy and torch, and the bytes of an element.
DTYPES = {
    "f64": ("float64", 8),
    "f32": ("float32", 4),
    "f16": ("float16", 2),
    "bf16": ("bfloat16", 2),
    "i64": ("int64", 8),
    "i32": ("int32", 4),
    "i16": ("int16", 2),
    "i8": ("int8", 1),
    "u8": ("uint8", 1),
    "bool": ("bool", 1),
}
_SHORT_NAMES = {name: short for short, (long, _) in DTYPES.items() for name in (short, long)}
_NUMPY_DTYPES = {
    short: np.dtype(long).newbyteorder("<")
    for short, (long, _) in DTYPES.items()
    if short != "bf16"
}
_NUMPY_NAMES = {dtype: short for short, dtype in _NUMPY_DTYPES.items()}  # dtype.name is slow
_SIGNED = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def needs_gradient(value: Any) -> bool:
    """Whether autograd is following this value, in reverse mode or in forward mode."""
    if not is_torch(value):
        return False
    torch = sys.modules["torch"]
    if value.requires_grad and torch.is_grad_enabled():
        return True
    return torch.autograd.forward_ad.unpack_dual(value).tangent is not None


def refuse_computed(value: Array, label: str) -> None:
    """A transfer cuts autograd's graph. That loses nothing at a parameter, or at a view of one."""
    if needs_gradient(value) and not (value if value._base is None else value._base).is_leaf:
        raise RuntimeError(
            f"{label} was computed from a tensor that requires a gradient, and no gradient passes "
            "through a buffer; if none is needed, detach() it or use torch.no_grad()"
        )


def is_dtype(value: object) -> bool:
    """Whether it is a dtype of NumPy's or torch's, or a scalar type that stands for one."""
    if isinstance(value, type):
        return issubclass(value, np.generic | int | float)
    torch = sys.modules.get("torch")
    return isinstance(value, np.dtype) or (torch is not None and isinstance(value, torch.dtype))


def dtype_name(dtype: Any) -> str:
    """The daemon's name for a dtype of NumPy's or torch's, or for a name of either kind."""
    if isinstance(dtype, np.dtype) and dtype in _NUMPY_NAMES:
        return _NUMPY_NAMES[dtype]
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    else:
        name = np.dtype(dtype).name
    if name not in _SHORT_NAMES:
        raise TypeError(f"numd has no dtype {name}; it has {', '.join(DTYPES)}")
    return _SHORT_NAMES[name]


def torch_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], DTYPES[name][0])


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def spec_of(array: Array) -> Spec:
    return Spec(dtype_name(array.dtype), tuple(array.shape))


@dataclass(frozen=True, eq=False)
class HostTensor:
    """Row-major, little-endian bytes: the caller's own memory if that already has this form."""

    spec: Spec
    data: Bytes
    triangle: str | None = None
    """If there is one, `data` has only that triangle of each matrix, packed."""

    @property
    def nbytes(self) -> int:
        return self.data.size


class CudaTensor(HostTensor):
    """A tensor on a GPU, which comes to the host only if its `data` is asked for.

    The caller's thread has to be the first to ask, since torch's current stream belongs to it.
    """

    source: Array

    def __init__(self, spec: Spec, source: Array) -> None:
        vars(self).update(spec=spec, source=source)

    @cached_property
    def data(self) -> Bytes:
        return to_host(self.source).data

    @property
    def nbytes(self) -> int:
        return int(self.source.nbytes)


def host_array(value: Array) -> Array:
    """A plain NumPy array, or a dense torch tensor on the CPU and outside autograd."""
    if not is_torch(value):
        return to_numpy(value)
    refuse_masked(value)
    dense = value.detach().to_dense().resolve_neg().contiguous().cpu()
    if not dense.data_ptr() and dense.numel():  # torch would hand over uninitialized memory
        raise RuntimeError("numd needs a tensor's values, and this one is only being traced")
    return dense


def to_host(value: Array, *, widen: bool = True) -> HostTensor:
    """With `widen`, unsigned integers that numd lacks become signed ones of the same values."""
    if type(value) is np.ndarray and (dtype := _NUMPY_NAMES.get(value.dtype)):
        return HostTensor(Spec(dtype, value.shape), _numpy_bytes(value.ravel()))
    array = host_array(value)
    try:
        spec = spec_of(array)
    except TypeError:
        name = str(array.dtype).removeprefix("torch.") if is_torch(array) else array.dtype.name
        if not (widen and name in _SIGNED):
            raise
        return to_host(_signed(np.asarray(array), _SIGNED[name]))
    if is_torch(array):
        return HostTensor(spec, _torch_bytes(array))
    if not _is_little_endian(array):
        array = array.astype(array.dtype.newbyteorder("<"), order="C")
    return HostTensor(spec, _numpy_bytes(np.ascontiguousarray(array)))


def to_outgoing(value: Array, *, widen: bool = True) -> HostTensor:
    """As `to_host`, but a plain CUDA tensor stays where it is for now."""
    torch = sys.modules.get("torch")
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cuda:
        dtype = _SHORT_NAMES.get(str(value.dtype).removeprefix("torch."))
        if dtype and value.layout == torch.strided and not value.is_nested and value.data_ptr():
            return CudaTensor(Spec(dtype, tuple(value.shape)), value.detach())
    return to_host(value, widen=widen)


def cuda_device(device: Any) -> Any:
    """The device if it is a GPU, and otherwise None."""
    return device if getattr(device, "type", None) == "cuda" else None


def _signed(unsigned: NDArray[Any], dtype: str) -> NDArray[Any]:
    if (largest := int(unsigned.max(initial=0))) > np.iinfo(dtype).max:
        raise ValueError(f"{largest} does not fit i64, which is numd's widest integer")
    return unsigned.astype(dtype)


def _is_little_endian(array: NDArray[Any]) -> bool:
    return not array.dtype.str.startswith(">")


def _numpy_bytes(contiguous: NDArray[Any]) -> Bytes:
    return np.asarray(contiguous).ravel().view(np.uint8)


def _torch_bytes(contiguous: Array) -> Bytes:
    # With one element or none, a tensor counts as contiguous whatever its strides are.
    flat = contiguous.as_strided((contiguous.numel(),), (1,))
    data: Bytes = flat.view(sys.modules["torch"].uint8).numpy()
    return data


class Sink:
    """Where one tensor that arrives ends up: in `out`, or else in a new array.

    With `device` that is a torch tensor. Any thread may `open` a sink and fill it, but only the
    caller's may `finish` it, since torch's current stream and modes belong to a thread.
    """

    def __init__(
        self, label: str, out: Array = None, *, device: Any = None, widen: bool = False
    ) -> None:
        if out is not None:
            refuse_masked(out)
            refuse_computed(out, f"the destination of {label}")
        if out is not None and not is_torch(out):
            if not isinstance(out, np.ndarray):
                raise TypeError(f"the destination of {label} must be a NumPy array or a tensor")
            if not out.flags.writeable:
                raise ValueError(f"the destination of {label} is read-only")
        self._label = label
        self._out: Array = out
        self._device = device
        self._widen = widen
        self._landing: Array = None
        self._widening = False

    @property
    def cuda_device(self) -> Any:
        """The GPU on which the tensor ends up, or None."""
        return cuda_device(
            self._device if self._out is None else getattr(self._out, "device", None)
        )

    @property
    def nbytes(self) -> int:
        """Of `out`, or 0 without one."""
        return 0 if self._out is None else int(self._out.nbytes)

    def copy_of(self, lent: Array) -> Array:
        """In place of `open` and `finish`, for a CUDA tensor that is to end up on a GPU."""
        if self._out is None:
            return lent.to(self._device, copy=True)
        self.check(spec_of(lent))
        self._out.detach().copy_(lent)
        return self._out

    def check(self, spec: Spec) -> None:
        """Raises unless a tensor like that can end up here."""
        if self._out is not None:
            wanted = spec_of(self._out)
            fits = wanted.dtype == spec.dtype or (spec.dtype, wanted.dtype) == ("bf16", "f32")
            if not fits or wanted.shape != spec.shape:
                raise ValueError(f"{self._label} is {spec}, but its destination is {wanted}")
        elif spec.dtype == "bf16" and self._device is None and not self._widen:
            raise TypeError(
                f"{self._label} is bf16, which NumPy lacks; "
                "fetch it as float32 with widen=True, or into a torch tensor with out="
            )

    def open(self, spec: Spec) -> Bytes:
        """The memory for the tensor's bytes: the destination's own where that is possible."""
        out = self._out
        if out is None and self._device is None and spec.dtype in _NUMPY_DTYPES:
            self._landing, self._widening = np.empty(spec.shape, _NUMPY_DTYPES[spec.dtype]), False
            return _numpy_bytes(self._landing)
        self.check(spec)
        if out is None:
            self._widening = spec.dtype == "bf16" and self._device is None
        else:
            self._widening = spec_of(out).dtype != spec.dtype
        if self._widening:
            self._landing = np.empty(spec.shape, "<u2")
        elif out is not None and _is_plain_memory(out):
            self._landing = out
        elif is_torch(out) or self._device is not None:
            torch = sys.modules["torch"]
            self._landing = torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device="cpu")
            prefer_huge_pages(_torch_bytes(self._landing))
        else:
            self._landing = np.empty(spec.shape, out.dtype.newbyteorder("<"))
        if is_torch(self._landing):
            return _torch_bytes(self._landing.detach())
        return _numpy_bytes(self._landing)

    def finish(self) -> Array:
        out, value, self._landing = self._out, self._landing, None
        if self._widening:
            value = _widened(value)
        if out is None:
            return value if self._device is None else value.to(self._device)
        if is_torch(out):
            torch = sys.modules["torch"]
            if value is not out:
                out.detach().copy_(torch.as_tensor(value, device="cpu"))
            elif not out.is_inference():
                torch.autograd.graph.increment_version(out)  # autograd did not see the write
        elif value is not out:
            out[...] = value
        return out


def _widened(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    """A bf16 is the upper half of the f32 that has its value."""
    wide = np.zeros(bits.shape, "<f4")
    _copies.copy([(wide.ravel().view("<u2")[1::2], bits.ravel())])
    return wide


def _is_plain_memory(array: Array) -> bool:
    if is_torch(array):
        return bool(array.device.type == "cpu" and array.is_contiguous() and not array.is_neg())
    return bool(array.flags.c_contiguous and _is_little_endian(array))
