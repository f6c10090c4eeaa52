"""The daemon's memory as torch tensors: a descriptor becomes a slab, a part of it a tensor."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
import torch

_CU_HANDLE_IS_DESCRIPTOR = 1
_CU_LOCATION_IS_DEVICE = 1
_CU_READ_WRITE = 3
_MAP_FAILED = c_void_p(-1).value


class _CudaAccess(ctypes.Structure):
    """CUmemAccessDesc."""

    _fields_ = (("location", c_int), ("device", c_int), ("flags", c_int))


_CUDA_SIGNATURES: dict[str, tuple[type, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuMemImportFromShareableHandle": (POINTER(c_uint64), c_void_p, c_int),
    "cuMemRelease": (c_uint64,),
    "cuMemAddressReserve": (POINTER(c_uint64), c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemAddressFree": (c_uint64, c_size_t),
    "cuMemMap": (c_uint64, c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemUnmap": (c_uint64, c_size_t),
    "cuMemSetAccess": (c_uint64, c_size_t, POINTER(_CudaAccess), c_size_t),
}


@functools.cache
def _libcuda() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    for name, arguments in _CUDA_SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    return library


def _cuda(function: str, *arguments: object) -> None:
    if status := getattr(_libcuda(), function)(*arguments):
        name = c_char_p()
        _libcuda().cuGetErrorName(status, byref(name))
        raise OSError(f"{function} failed with {name.value.decode() if name.value else status}")


@functools.cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = c_void_p
    library.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, ctypes.c_long)
    library.munmap.argtypes = (c_void_p, c_size_t)
    return library


def _map_host(descriptor: int, size: int, undo: ExitStack) -> int:
    # Python's own mmap would keep a duplicate of the descriptor for each slab.
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address: int = _libc().mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(f"mmap failed: {os.strerror(ctypes.get_errno())}")
    undo.callback(_libc().munmap, address, size)
    return address


def _map_cuda(descriptor: int, size: int, device: torch.device, undo: ExitStack) -> int:
    handle, address = c_uint64(), c_uint64()
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # which makes the device's context current in this thread
        _cuda("cuMemImportFromShareableHandle", byref(handle), descriptor, _CU_HANDLE_IS_DESCRIPTOR)
        try:
            _cuda("cuMemAddressReserve", byref(address), size, 0, 0, 0)
            undo.callback(_cuda, "cuMemAddressFree", address, size)
            _cuda("cuMemMap", address, size, 0, handle, 0)
            undo.callback(_cuda, "cuMemUnmap", address, size)
        finally:
            _cuda("cuMemRelease", handle)  # the mapping holds a reference of its own
        access = _CudaAccess(_CU_LOCATION_IS_DEVICE, device.index, _CU_READ_WRITE)
        _cuda("cuMemSetAccess", address, size, byref(access), 1)
    # Unlike cudaFree, cuMemUnmap does not wait for the kernels that still use the memory.
    undo.callback(torch.cuda.synchronize, device)
    return address.value


def _unmap(owner: int, undo: Callable[[], None]) -> None:
    if os.getpid() == owner:  # a forked data loader must not touch CUDA
        undo()


class Slab:
    """A mapping that lasts as long as any tensor on it. The caller keeps the descriptor.

    It takes over what is in `lasting`, and closes that after the memory is unmapped.
    """

    def __init__(
        self, descriptor: int, size: int, device: torch.device, lasting: ExitStack
    ) -> None:
        self.device = device
        self.size = size
        with lasting.pop_all() as undo:
            if device.type == "cuda":
                self.address = _map_cuda(descriptor, size, device, undo)
            else:
                self.address = _map_host(descriptor, size, undo)
            finalizer = weakref.finalize(self, _unmap, os.getpid(), undo.pop_all().close)
        finalizer.atexit = False  # other exit handlers may still read the weights

    def tensor(self, offset: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        """Part of the slab, with a storage of its own, which is what safetensors can save."""
        size = shape.numel() * dtype.itemsize
        if not 0 <= offset <= self.size - size:
            raise OSError(f"{size} bytes at {offset} lie outside a slab of {self.size}")
        window = _Window(self, offset, size)
        if self.device.type == "cuda":
            raw = torch.as_tensor(window, device=self.device)
        else:
            raw = torch.from_numpy(np.asarray(window))
        return raw.view(dtype).view(shape)


class _Window:
    """Bytes of a slab. A storage keeps its window alive, and the window its slab."""

    def __init__(self, slab: Slab, offset: int, size: int) -> None:
        self.slab = slab
        interface = {"shape": (size,), "typestr": "|u1", "data": (slab.address + offset, False)}
        if slab.device.type == "cuda":
            self.__cuda_array_interface__ = {**interface, "version": 2}
        else:
            self.__array_interface__ = {**interface, "version": 3}
