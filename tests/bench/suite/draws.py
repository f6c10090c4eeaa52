"""Sizes and tensors that are drawn from a seed."""

import math
import random
from collections.abc import Mapping

import torch

# The range of elements in a problem's largest tensor, as powers of two.
SIZES = {
    "cuda": {"small": (5, 10), "medium": (14, 17), "large": (22, 25), "huge": (26, 28)},
    "cpu": {"small": (5, 10), "medium": (14, 17), "large": (19, 21), "huge": (22, 24)},
}


class Draw:
    """The source of one problem. The same key gives the same problem, whatever else is drawn.

    `fixed` gives values to use in place of the drawn ones, by the names that a report prints.
    """

    def __init__(
        self, key: str, powers: tuple[float, float], device: str, fixed: Mapping[str, int]
    ) -> None:
        self.device = device
        self._fixed = fixed
        self._random = random.Random(key)
        self._generator = torch.Generator(device).manual_seed(self._random.getrandbits(63))
        self._extents: dict[str, int] = {}
        self.elements = round(2 ** self._random.uniform(*powers))

    def __str__(self) -> str:
        return " ".join(f"{name}={extent}" for name, extent in self._extents.items())

    def extent(self, name: str, low: float, high: float | None = None, multiple: int = 1) -> int:
        """A positive multiple near `low`, or else one whose logarithm is uniform up to `high`."""
        drawn = math.exp(self._random.uniform(math.log(low), math.log(high or low)))
        self._extents[name] = self._fixed.get(name, max(round(drawn / multiple), 1) * multiple)
        return self._extents[name]

    def count(self) -> int:
        return self.extent("count", self.elements)

    def sides(self, first: str, second: str, multiple: int = 1) -> tuple[int, int]:
        """The extents of a matrix whose longer side is up to four times its shorter one."""
        side = math.sqrt(self.elements)
        extent = self.extent(first, side / 2, side * 2, multiple)
        return extent, self.extent(second, self.elements / extent, multiple=multiple)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def integers(
        self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32
    ) -> torch.Tensor:
        """They are from `low` and below `high`."""
        settings = {"dtype": dtype, "device": self.device, "generator": self._generator}
        return torch.randint(low, high, shape, **settings)
