"""Files that may be larger than memory, and that must never be left half written."""

import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def view(path: PathLike) -> memoryview:
    """The file's bytes, read only as they are used."""
    with open(path, "rb") as file:
        try:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # empty, or a pipe
            return memoryview(file.read())


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, durably, if the block ends without an exception."""
    final = Path(path).resolve()
    if final.exists() and not final.is_file():
        raise ValueError(f"{path} is not a regular file")
    partial = final.with_name(f".numd-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            with suppress(FileNotFoundError):
                partial.chmod(final.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a directory
        directory = os.open(final.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
