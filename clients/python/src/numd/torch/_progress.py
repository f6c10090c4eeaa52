"""A progress bar on one line of the standard error stream."""

import shutil
import sys
import time

_CELLS = 24
_REDRAW_SECONDS = 0.1


class Progress:
    """Counts to `total` within a `with` block. With `shown` None, it shows only at a terminal."""

    def __init__(self, total: int, shown: bool | None) -> None:
        self._shown = bool(sys.stderr and sys.stderr.isatty()) if shown is None else shown
        self._total = total
        self._done = 0
        self._label = ""
        self._started = self._drawn = time.monotonic()
        self._width = 0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            self._draw()
            print(file=sys.stderr)

    def describe(self, label: str) -> None:
        self._label = label
        self._draw()

    def advance(self) -> None:
        self._done += 1
        if time.monotonic() - self._drawn >= _REDRAW_SECONDS:
            self._draw()

    def _draw(self) -> None:
        if not self._shown:
            return
        self._drawn = time.monotonic()
        bar = "#" * (_CELLS * self._done // self._total)
        line = f"[{bar:-<{_CELLS}}] {100 * self._done // self._total:3}%"
        line += f" {self._drawn - self._started:.0f} s, {self._label}"
        room = shutil.get_terminal_size().columns - 1  # a line that wraps cannot be redrawn
        print(f"\r{line.ljust(self._width)[:room]}", end="", file=sys.stderr, flush=True)
        self._width = len(line)
