"""Maps the daemon's memory: a ticket becomes a descriptor, and the descriptor an address.

What cannot be mapped is an OSError.
"""

import ctypes
import functools
import mmap
import os
import re
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

_CU_HANDLE_IS_DESCRIPTOR = 1
_CU_LOCATION_IS_DEVICE = 1
_CU_READ_WRITE = 3
_CU_REGISTER_FOR_DEVICE = 2
_MAP_FAILED = c_void_p(-1).value
_PATIENCE_SECONDS = 30.0
_LONGEST_ANSWER = 1024


class _CudaAccess(ctypes.Structure):
    """CUmemAccessDesc."""

    _fields_ = (("location", c_int), ("device", c_int), ("flags", c_int))


_CUDA_SIGNATURES: dict[str, tuple[type, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuMemImportFromShareableHandle": (POINTER(c_uint64), c_void_p, c_int),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostGetDevicePointer_v2": (POINTER(c_uint64), c_void_p, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuStreamWriteValue64_v2": (c_void_p, c_uint64, c_uint64, c_uint),
    "cuStreamWaitValue64_v2": (c_void_p, c_uint64, c_uint64, c_uint),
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


def call_cuda(function: str, *arguments: object) -> None:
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


def map_host(descriptor: int, size: int, undo: ExitStack) -> int:
    """Gives the address, and leaves the unmapping to `undo`."""
    # Python's own mmap would keep a duplicate of the descriptor for each slab.
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address: int = _libc().mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(f"mmap failed: {os.strerror(ctypes.get_errno())}")
    undo.callback(_libc().munmap, address, size)
    return address


def map_cuda(descriptor: int, size: int, ordinal: int, undo: ExitStack) -> int:
    """The same on a GPU. Unlike cudaFree, unmapping does not wait for kernels that still use it."""
    handle, address = c_uint64(), c_uint64()
    with _context(ordinal):
        call_cuda(
            "cuMemImportFromShareableHandle", byref(handle), descriptor, _CU_HANDLE_IS_DESCRIPTOR
        )
        try:
            call_cuda("cuMemAddressReserve", byref(address), size, 0, 0, 0)
            undo.callback(call_cuda, "cuMemAddressFree", address, size)
            call_cuda("cuMemMap", address, size, 0, handle, 0)
            undo.callback(call_cuda, "cuMemUnmap", address, size)
        finally:
            call_cuda("cuMemRelease", handle)  # the mapping holds a reference of its own
        access = _CudaAccess(_CU_LOCATION_IS_DEVICE, ordinal, _CU_READ_WRITE)
        call_cuda("cuMemSetAccess", address, size, byref(access), 1)
    return address.value


def register_with_cuda(address: int, size: int, ordinal: int, undo: ExitStack) -> int:
    """Lets a GPU reach host memory, and gives the address that it has there."""
    on_gpu = c_uint64()
    with _context(ordinal):
        call_cuda("cuMemHostRegister_v2", address, size, _CU_REGISTER_FOR_DEVICE)
        undo.callback(_unregister, address, ordinal)
        call_cuda("cuMemHostGetDevicePointer_v2", byref(on_gpu), address, 0)
    return on_gpu.value


def _unregister(address: int, ordinal: int) -> None:
    with _context(ordinal):
        call_cuda("cuMemHostUnregister", address)


@contextmanager
def _context(ordinal: int) -> Iterator[None]:
    """Makes the GPU's primary context current. Like torch, this keeps the context for good."""
    device, context = c_int(), c_void_p()
    call_cuda("cuDeviceGet", byref(device), ordinal)
    call_cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    call_cuda("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        call_cuda("cuCtxPopCurrent_v2", byref(context))


def undo_when_collected(mapping: object, undo: ExitStack) -> None:
    """Takes over what is in `undo`."""
    finalizer = weakref.finalize(mapping, _unmap, os.getpid(), undo.pop_all().close)
    finalizer.atexit = False  # other exit handlers may still use the memory


def _unmap(owner: int, undo: Callable[[], None]) -> None:
    if os.getpid() == owner:  # a forked data loader must not touch CUDA
        undo()


class Window:
    """Mapped bytes that NumPy or torch can view. A view keeps it alive, and it keeps `owner`."""

    def __init__(self, owner: object, address: int, size: int, *, on_gpu: bool) -> None:
        self.owner = owner
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False)}
        if on_gpu:
            self.__cuda_array_interface__ = {**interface, "version": 2}
        else:
            self.__array_interface__ = {**interface, "version": 3}


def redeem(path: str, ticket: str) -> tuple[int, socket.socket | None]:
    """Gives a descriptor, and the lease if the daemon granted one. The caller closes both."""
    if not hasattr(socket, "recv_fds"):
        raise OSError("this system cannot receive descriptors")
    with ExitStack() as unless_leased:
        connection = unless_leased.enter_context(socket.socket(socket.AF_UNIX))
        try:
            connection.settimeout(_PATIENCE_SECONDS)
            connection.connect(re.sub("^@", "\0", path))
            ask_for_lease(connection, ticket)
            answer, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_ANSWER, 1)
        except OSError as cause:
            raise OSError(
                f"numd's socket {path} is out of reach, "
                f"as it is from another host or container ({cause})"
            ) from cause
        if not descriptors and answer in (b"ok\n", b"leased\n"):
            raise OSError("this process cannot receive a descriptor; it may have too many open")
        if not descriptors:
            said = answer.decode(errors="replace").strip()
            raise OSError(f"the socket {path} gave no descriptor, and answered {said!r}")
        if answer != b"leased\n":
            return descriptors[0], None
        unless_leased.pop_all()
        return descriptors[0], connection


def ask_for_lease(connection: socket.socket, ticket: str) -> None:
    connection.sendall(f"lease {ticket}\n".encode())
