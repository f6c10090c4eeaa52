"""The linear-algebra ops as methods, for one daemon and for several alike."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from ._buffers import Buffer
from ._tensors import Array


class Factorization(NamedTuple):
    """For each matrix, `info` is 0 or its first failed minor, and `jitter` is what was added."""

    factor: Array
    info: Array
    jitter: Array | None


class LinearAlgebra(ABC):
    @abstractmethod
    def call(
        self, op: str, /, *, store: str | Mapping[str, str] | None = None, **given: Any
    ) -> dict[str, Any]:
        """The op's outputs by name."""

    def cholesky(
        self,
        a: Array | Buffer,
        *,
        upper: bool = False,
        check: bool = True,
        jitter: float = 0.0,
        tries: int | None = None,
        precision: str | None = None,
        store: str | None = None,
    ) -> Array | Buffer:
        """The factor of each matrix of `a`, which is [..., n, n].

        A matrix that fails is retried `tries` times, with `jitter` on its diagonal and then ten
        times more each time. After that it raises NotPositiveDefinite, or without `check` is NaN.
        """
        options = {"upper": upper, "jitter": jitter, "tries": tries, "precision": precision}
        return self.call("cholesky", a=a, check=check, store=store, **options)["factor"]

    def cholesky_ex(
        self, a: Array | Buffer, *, check: bool = False, **options: Any
    ) -> Factorization:
        """As `cholesky`, but says how each matrix fared instead of raising."""
        outputs = self.call("cholesky", a=a, check=check, **options)
        return Factorization(outputs["factor"], outputs["info"], outputs.get("jitter"))

    def spd_solve(
        self, a: Array | Buffer, b: Array | Buffer, *, store: str | None = None, **options: Any
    ) -> Array | Buffer:
        """The x of A x = b, where `b` is [..., n, k] or [..., n]. Takes `cholesky`'s options."""
        return self.call("spd_solve", a=a, b=b, store=store, **options)["x"]

    def cholesky_solve(
        self,
        factor: Array | Buffer,
        b: Array | Buffer,
        *,
        upper: bool = False,
        store: str | None = None,
    ) -> Array | Buffer:
        """The x of A x = b, given the factor of A."""
        return self.call("cholesky_solve", factor=factor, b=b, upper=upper, store=store)["x"]

    def triangular_solve(
        self,
        factor: Array | Buffer,
        b: Array | Buffer,
        *,
        upper: bool = False,
        transpose: bool = False,
        store: str | None = None,
    ) -> Array | Buffer:
        """The x of T x = b for a triangular T, or with `transpose` of Tᵀ x = b."""
        options = {"upper": upper, "transpose": transpose}
        return self.call("triangular_solve", factor=factor, b=b, store=store, **options)["x"]

    def cholesky_inverse(
        self, factor: Array | Buffer, *, upper: bool = False, store: str | None = None
    ) -> Array | Buffer:
        """The inverse of A, given its factor."""
        return self.call("cholesky_inverse", factor=factor, upper=upper, store=store)["inverse"]

    def cholesky_logdet(
        self, factor: Array | Buffer, *, store: str | None = None
    ) -> Array | Buffer:
        """The natural logarithm of the determinant of A, given its factor."""
        return self.call("cholesky_logdet", factor=factor, store=store)["logdet"]
