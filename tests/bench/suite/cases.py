"""The table of all cases."""

from . import linear_algebra, optimizers, other_ops, quantization
from .problems import Cases

CASES: Cases = {**linear_algebra.CASES, **quantization.CASES, **other_ops.CASES, **optimizers.CASES}


def subject(case: str) -> str:
    """The op or the algorithm that a case times."""
    return case.partition("/")[0]
