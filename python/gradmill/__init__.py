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
    NotFiniteError,
    RoundError,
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
from ._reading import Handle, Reader
from ._roles import connect, create, run_server
from ._steps import Step
from ._store import KVStore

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
    "NotFiniteError",
    "Optimizer",
    "RMSProp",
    "Reader",
    "RoundError",
    "RowWiseAdaGrad",
    "Step",
    "TableFullError",
    "connect",
    "create",
    "run_server",
]
