"""A parameter server: workers push gradients and pull weights, and servers run the optimizer.

    with gradmill.create("dist_sync") as kv:
        kv.init("w", weights)
        kv.set_optimizer(gradmill.Adam(lr=1e-3))
        kv.pushpull("w", gradient, out=weights)

`gradmill.torch` makes a PyTorch optimizer distributed.
"""

from ._errors import (
    CheckpointError,
    Error,
    FinishedError,
    InvalidError,
    JobError,
    NoCheckpointError,
    NoNewVersionError,
    NotFiniteError,
    RoundError,
    SnapshotError,
    TableFullError,
)
from ._native import VERSION as _VERSION
from ._optimizers import (
    SGD,
    AdaGrad,
    Adam,
    AdamW,
    Ftrl,
    Nesterov,
    Optimizer,
    RMSProp,
    RowWiseAdaGrad,
)
from ._readers import Reader, Snapshot
from ._reading import Handle
from ._roles import connect, create, open_checkpoint, run_server
from ._steps import Step
from ._store import KVStore, Saving

__version__: str = _VERSION

__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "AdamW",
    "CheckpointError",
    "Error",
    "FinishedError",
    "Ftrl",
    "Handle",
    "InvalidError",
    "JobError",
    "KVStore",
    "Nesterov",
    "NoCheckpointError",
    "NoNewVersionError",
    "NotFiniteError",
    "Optimizer",
    "RMSProp",
    "Reader",
    "RoundError",
    "RowWiseAdaGrad",
    "Saving",
    "Snapshot",
    "SnapshotError",
    "Step",
    "TableFullError",
    "connect",
    "create",
    "open_checkpoint",
    "run_server",
]
