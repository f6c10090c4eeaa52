"""As much of libnumd as a benchmark needs, through ctypes, which adds about 1 µs to a call."""

import ctypes
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

# They are in the order of numd_dtype.
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
DTYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


class Tensor(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", ctypes.c_int64 * 8),
        ("data", ctypes.c_void_p),
    )


class Library:
    """A numd_client. What its methods make is freed when `stack` closes."""

    def __init__(self, path: Path, url: str, stack: ExitStack) -> None:
        self.c = ctypes.CDLL(str(path))
        self.c.numd_error_message.restype = ctypes.c_char_p
        self.c.numd_call_output.restype = ctypes.POINTER(Tensor)
        self.c.numd_tensor_bytes.restype = ctypes.c_uint64
        self.client = self.make(stack, "open", "close", url.encode(), b"default", None)

    def check(self, status: int) -> None:
        if status:
            raise RuntimeError(self.c.numd_error_message().decode())

    def make(self, stack: ExitStack, new: str, free: str, *arguments: Any) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self.check(self.c[f"numd_{new}"](*arguments, ctypes.byref(handle)))
        stack.callback(self.c[f"numd_{free}"], handle)
        return handle

    def lend(self, function: Any, handle: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        """The tensors are on the host, and must outlive the handle."""
        for key, x in tensors.items():
            tensor = Tensor(DTYPES.index(x.dtype), x.ndim, tuple(x.shape), x.data_ptr())
            function(handle, key.encode(), ctypes.byref(tensor))

    def output(self, call: ctypes.c_void_p, name: str) -> torch.Tensor:
        """A flat view, which lasts until the call runs again."""
        pointer = self.c.numd_call_output(call, name.encode())
        data = (ctypes.c_byte * self.c.numd_tensor_bytes(pointer)).from_address(pointer[0].data)
        return torch.frombuffer(data, dtype=DTYPES[pointer[0].dtype])
