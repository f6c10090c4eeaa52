"""Gives Linux advice about pages, which it may ignore. Other systems get none."""

import ctypes
import functools
import mmap
import sys
from typing import Any

from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def prefer_huge_pages(fresh: NDArray[Any]) -> None:
    """Faulting small pages in takes far longer than filling them. NumPy asks for this itself."""
    if sys.platform == "linux" and fresh.nbytes >= 2 * _HUGE_PAGE:
        before = -fresh.ctypes.data % mmap.PAGESIZE
        _madvise()(fresh.ctypes.data + before, fresh.nbytes - before, mmap.MADV_HUGEPAGE)


def keep_from_children(mapping: NDArray[Any]) -> None:
    """A forked child would otherwise keep the memory for as long as it lives."""
    if sys.platform == "linux":
        _madvise()(mapping.ctypes.data, mapping.nbytes, mmap.MADV_DONTFORK)
