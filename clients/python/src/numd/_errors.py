"""One exception class for each error code that a caller can act on."""

import json
from collections.abc import Mapping
from typing import Any

from numpy.linalg import LinAlgError


class Error(Exception):
    """A request failed. A code without a class of its own is raised as this one.

    `status` is the HTTP status, or None if there was no reply. `details` holds the error's other
    fields; those that a subclass declares are also attributes. `call` is the index of a program's
    call that is at fault, or None.
    """

    code: str = "error"
    _is_daemons = True  # False for a reply that a proxy made

    def __init__(
        self, message: str, status: int | None = None, details: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.details = dict(details or {})
        self.call: int | None = self.details.get("call")
        vars(self).update({k: v for k, v in self.details.items() if not hasattr(self, k)})


class ConnectionFailed(Error, ConnectionError):
    """No complete reply arrived. The request took effect whole or not at all."""

    code = "connection_failed"


class BadReply(Error):
    """The reply is not one that numd gives."""

    code = "bad_reply"


class BadRequest(Error, ValueError):
    """The request cannot be parsed, or has an unknown key."""

    code = "bad_request"


class BadArgument(Error, ValueError):
    """A value, dtype or shape is wrong. Where one matrix is at fault, `details` has its `index`."""

    code = "bad_argument"


class Unauthorized(Error):
    """The daemon needs a token, and got none that it knows."""

    code = "unauthorized"


class Forbidden(Error):
    """The caller may not do this."""

    code = "forbidden"


class QuotaExceeded(Error):
    """The client's memory quota has no room. The details are in bytes."""

    code = "quota_exceeded"
    needed: int
    used: int
    limit: int


class NotFound(Error, LookupError):
    """There is no such buffer, optimizer, job or op."""

    code = "not_found"


class Restarted(Error):
    """The daemon is not the process that this client first reached."""

    code = "restarted"


class Vanished(Restarted, ConnectionFailed):
    """The daemon that held a claim is gone. Callers catch this as either of its bases."""


class Conflict(Error):
    """The request contradicts what exists under that name."""

    code = "conflict"


class InUse(Error):
    """The name has a live owner, or an optimizer or a mapping depends on the buffer."""

    code = "in_use"


class StepMismatch(Error):
    """The step's number is not the next one. `step` is the count that the daemon has."""

    code = "step_mismatch"
    step: int


class WorkersMissing(Error):
    """The workers in `missing` sent no gradients in time. The round can be redone."""

    code = "workers_missing"
    missing: list[int]


class Exists(Error):
    """A buffer, optimizer or run that was only to be created is there already."""

    code = "exists"


class Changed(Error):
    """The buffer is no longer the version that was asked for, or the name has gone to another."""

    code = "changed"


class TooLarge(Error):
    """The request is past one of the daemon's limits."""

    code = "too_large"


class NotPositiveDefinite(Error, LinAlgError):
    """`failed` matrices have no factor. The first is at flat `index`, and fails at `minor`."""

    code = "not_positive_definite"
    index: int
    minor: int
    failed: int


class Singular(NotPositiveDefinite):
    """The matrix at `index` is singular to working precision. It need have no failed `minor`."""

    code = "singular"


class NonFiniteGradient(Error):
    """A gradient is NaN or infinite, so the step was not taken."""

    code = "non_finite_gradient"


class Busy(Error):
    """The daemon has too much under way. The same request may succeed later."""

    code = "busy"


class Unavailable(Error):
    """The daemon is stopping, or cannot compute."""

    code = "unavailable"


class DeviceError(Error):
    """The GPU reported a fault."""

    code = "device_error"


class OutOfMemory(Error):
    """The device is full, or all clients together have reached the daemon's cap."""

    code = "out_of_memory"


class StorageError(Error):
    """The daemon could not write or remove a snapshot."""

    code = "storage_error"


_CLASSES = {kind.code: kind for kind in Error.__subclasses__()} | {Singular.code: Singular}


def is_absence(error: Error) -> bool:
    """Whether no daemon answered, either directly or behind a proxy."""
    from_proxy = error.status in (502, 503, 504) and not error._is_daemons
    return from_proxy or isinstance(error, ConnectionFailed)


def from_reply(status: int, body: bytes) -> Error:
    """The exception for a reply that is not a success."""
    try:
        details = dict(json.loads(body)["error"])
        code, message = str(details.pop("code")), str(details.pop("message"))
    except (ValueError, LookupError, TypeError):
        excerpt = " ".join(body[:200].decode(errors="replace").split())
        return BadReply(f"HTTP status {status} without an error of numd's: {excerpt!r}", status)
    if code == Restarted.code:
        message = (
            "numd has restarted since this client first reached it, and has lost whatever was not "
            "in a snapshot; call Client.accept_restart(), then see what it holds"
        )
    error = _CLASSES.get(code, Error)(message, status, details)
    error.code = code
    return error
