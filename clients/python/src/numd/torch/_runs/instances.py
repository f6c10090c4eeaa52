"""Finds the objects of some classes, wherever the script keeps them."""

import gc
from collections.abc import Iterator
from typing import Any


def instances_of(*bases: type) -> list[Any]:
    """It walks every object, which is slow. Unlike isinstance, it runs no code of a proxy's."""
    kinds = {kind for base in bases for kind in _classes(base)}
    return [each for each in gc.get_objects() if type(each) in kinds]


def _classes(base: type) -> Iterator[type]:
    yield base
    derived: type
    for derived in type.__subclasses__(base):
        yield from _classes(derived)
