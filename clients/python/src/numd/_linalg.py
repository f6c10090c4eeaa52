"""The linear-algebra ops as methods, for one daemon, for several and for a program alike."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ._buffers import Buffer
from ._calls import vet
from ._errors import NotPositiveDefinite
from ._http import Transport
from ._tensors import Array


class Ports(NamedTuple):
    matrices: str
    first_output: str


# These ops treat each matrix of a batch by itself, and have a backward pass.
OPS = {
    "cholesky": Ports("a", "factor"),
    "spd_solve": Ports("a", "x"),
    "cholesky_solve": Ports("factor", "x"),
    "triangular_solve": Ports("factor", "x"),
    "cholesky_inverse": Ports("factor", "inverse"),
    "cholesky_logdet": Ports("factor", "logdet"),
}


class Factorization(NamedTuple):
    """For each matrix, `info` is 0 or its first failed minor, and `jitter` is what was added."""

    factor: Array
    info: Array
    jitter: Array | None


class OpMethods(ABC):
    """The methods that a Client, a Cluster and a Program share. Each is a use of `call`."""

    @abstractmethod
    def call(
        self, op: str, /, *, store: str | Mapping[str, str] | None = None, **given: Any
    ) -> dict[str, Any]:
        """Calls an op with its inputs and arguments, and gives its outputs by name."""

    @abstractmethod
    def _cholesky_checking_triangles(self, a: Array | Buffer, **options: Any) -> dict[str, Any]:
        """Refuses an ambiguous triangle, but not a matrix that fails.

        The daemon's check covers both, so a batch with a failure is factored again without it.
        """

    def cholesky(
        self,
        a: Array | Buffer,
        *,
        upper: bool | None = None,
        check: bool = True,
        jitter: float = 0.0,
        tries: int | None = None,
        precision: str | None = None,
        store: str | None = None,
    ) -> Array | Buffer:
        """The factor of each matrix of `a`, which is [..., n, n].

        With `upper`, true or false, only that triangle is read. Without it the factor is lower,
        and `check` refuses a matrix that is neither symmetric nor zero above the diagonal.

        A matrix that fails is retried `tries` times, with `jitter` on its diagonal and then ten
        times more each time. After that it raises NotPositiveDefinite, or without `check` is NaN.
        """
        options = {"upper": upper, "jitter": jitter, "tries": tries, "precision": precision}
        return self.call("cholesky", a=a, check=check, store=store, **options)["factor"]

    def cholesky_ex(
        self, a: Array | Buffer, *, check: bool | None = None, **options: Any
    ) -> Factorization:
        """As `cholesky`, but says how each matrix fared instead of raising.

        Unless `check` is given, an ambiguous triangle is all that it refuses.
        """
        if check is None and options.get("upper") is None:
            outputs = self._cholesky_checking_triangles(a, **options)
        else:
            outputs = self.call("cholesky", a=a, check=check or False, **options)
        jitter = outputs.get("jitter") if options.get("jitter") else None
        return Factorization(outputs["factor"], outputs["info"], jitter)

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
        upper: bool | None = None,
        check: bool = True,
        store: str | None = None,
    ) -> Array | Buffer:
        """The x of A x = b, given the factor of A.

        `check` raises Singular for a singular A and, without `upper`, refuses a factor that is
        not zero above the diagonal.
        """
        options = {"upper": upper, "check": check}
        return self.call("cholesky_solve", factor=factor, b=b, store=store, **options)["x"]

    def triangular_solve(
        self,
        factor: Array | Buffer,
        b: Array | Buffer,
        *,
        upper: bool | None = None,
        transpose: bool = False,
        check: bool = True,
        store: str | None = None,
    ) -> Array | Buffer:
        """The x of T x = b for a triangular T, or with `transpose` of Tᵀ x = b."""
        options = {"upper": upper, "transpose": transpose, "check": check}
        return self.call("triangular_solve", factor=factor, b=b, store=store, **options)["x"]

    def cholesky_inverse(
        self,
        factor: Array | Buffer,
        *,
        upper: bool | None = None,
        check: bool = True,
        store: str | None = None,
    ) -> Array | Buffer:
        """The inverse of A, given its factor."""
        options = {"upper": upper, "check": check}
        return self.call("cholesky_inverse", factor=factor, store=store, **options)["inverse"]

    def cholesky_logdet(
        self,
        factor: Array | Buffer,
        *,
        upper: bool | None = None,
        check: bool = True,
        store: str | None = None,
    ) -> Array | Buffer:
        """The natural logarithm of the determinant of A, given its lower or upper factor.

        Without `upper`, `check` refuses a symmetric matrix that was given in place of its factor.
        """
        options = {"upper": upper, "check": check}
        return self.call("cholesky_logdet", factor=factor, store=store, **options)["logdet"]


class LinearAlgebra(OpMethods):
    """Op methods that compute at once, and that autograd can follow."""

    @abstractmethod
    def _call(
        self, op: str, given: Mapping[str, Any], store: str | Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """As `call`, outside autograd."""

    def _home(self) -> Transport | None:
        """The way to the daemon that holds a Buffer, if there is only one daemon."""
        return None

    def call(
        self, op: str, /, *, store: str | Mapping[str, str] | None = None, **given: Any
    ) -> dict[str, Any]:
        """Calls an op with its inputs and arguments, and gives its outputs by name.

        `store` maps outputs to the buffers that keep them; a plain name is for the first output.
        """
        if not vet(op, given, store):
            return self._call(op, given, store)
        from . import _autograd

        if op in OPS:
            return _autograd.call_with_backward(
                op, OPS[op].matrices, given, self.call, self._home()
            )
        return _autograd.call_without_backward(op, partial(self._call, op), given)

    def _cholesky_checking_triangles(self, a: Array | Buffer, **options: Any) -> dict[str, Any]:
        with suppress(NotPositiveDefinite):
            return self.call("cholesky", a=a, check=True, **options)
        return self.call("cholesky", a=a, check=False, **options)
