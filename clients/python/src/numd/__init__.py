"""Client for numd, a daemon that keeps tensors on a GPU and computes on them.

The names listed here, and those of `numd.torch`, are the whole public interface.
"""

from ._buffers import Buffer, MapInfo
from ._client import Client
from ._cluster import Cluster
from ._errors import (
    BadArgument,
    BadReply,
    BadRequest,
    Busy,
    Changed,
    Conflict,
    ConnectionFailed,
    DeviceError,
    Error,
    Exists,
    Forbidden,
    InUse,
    NonFiniteGradient,
    NotFound,
    NotPositiveDefinite,
    OutOfMemory,
    QuotaExceeded,
    Restarted,
    Singular,
    StepMismatch,
    StorageError,
    TooLarge,
    Unauthorized,
    Unavailable,
    WorkersMissing,
)
from ._job import Job
from ._linalg import Factorization
from ._optimizer import Optimizer, StepResult
from ._program import Program, Value
from ._pruner import Pruned, Pruner
from ._shards import ShardedBuffer

__version__ = "0.1.0"

__all__ = [
    "BadArgument",
    "BadReply",
    "BadRequest",
    "Buffer",
    "Busy",
    "Changed",
    "Client",
    "Cluster",
    "Conflict",
    "ConnectionFailed",
    "DeviceError",
    "Error",
    "Exists",
    "Factorization",
    "Forbidden",
    "InUse",
    "Job",
    "MapInfo",
    "NonFiniteGradient",
    "NotFound",
    "NotPositiveDefinite",
    "Optimizer",
    "OutOfMemory",
    "Program",
    "Pruned",
    "Pruner",
    "QuotaExceeded",
    "Restarted",
    "ShardedBuffer",
    "Singular",
    "StepMismatch",
    "StepResult",
    "StorageError",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "Value",
    "WorkersMissing",
]

# Pickles and tracebacks then name these by their public home, which does not move.
for _name in __all__:
    globals()[_name].__module__ = __name__
