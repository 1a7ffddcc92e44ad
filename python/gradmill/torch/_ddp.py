"""Lets a `DistributedOptimizer` stand in for the DDP that a framework puts around its model.

Trainer, Accelerate and Lightning all create a `DistributedDataParallel`, and tell it when to
accumulate. If our optimizers train all of its parameters, forward hooks turn off DDP's own
averaging, and the optimizers obey its `no_sync` instead.
"""

import warnings
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import InvalidError
from .._store import KVStore


class Averager(Protocol):
    """The part of `Averaging` that this module needs."""

    kv: KVStore
    names: dict[Tensor, str]
    # Whether the DDP around its model was under `no_sync` in the latest forward pass.
    is_held_by_ddp: bool

    @property
    def is_superseded(self) -> bool: ...
    @property
    def is_joining(self) -> bool: ...
    def optimized(self) -> list[list[Tensor]]: ...
    def keep_own_buffers(self) -> None: ...


_AVERAGERS: weakref.WeakSet[Averager] = weakref.WeakSet()
_SYNC_NORMS: weakref.WeakSet[nn.SyncBatchNorm] = weakref.WeakSet()

# For each DDP, the averagers that stand in for it. It is cleared when any of them changes.
_STAND_INS: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Averager]]
_STAND_INS = weakref.WeakKeyDictionary()


def enrol(averager: Averager) -> None:
    """Registers an averager. Call this again whenever its parameters have changed."""
    _AVERAGERS.add(averager)
    _STAND_INS.clear()


def check_batch_norms(averager: Averager, model: object) -> None:
    """Raises if the model trains a SyncBatchNorm although there is no process group.

    The layer would silently normalize by each worker's own batch.
    """
    if torch.distributed.is_initialized():
        return
    is_its_own = (norm.training for norm in _SYNC_NORMS if norm.weight in averager.names)
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if any(is_its_own) or any(
        isinstance(each, nn.SyncBatchNorm) and each.training for each in modules
    ):
        raise InvalidError(
            "SyncBatchNorm synchronises only within a process group; call "
            'torch.distributed.init_process_group("gradmill") first'
        )


def _stand_ins(ddp: Any) -> list[Averager]:
    """Returns the averagers that take over from `ddp`, or none if it must average by itself."""
    if not _AVERAGERS:
        return []
    if ddp not in _STAND_INS:
        # Leave out the empty parameters of our embedding layers.
        wanted = {each for each in ddp.parameters() if each.requires_grad and each.numel()}
        having = {
            averager: wanted.intersection(each for group in averager.optimized() for each in group)
            for averager in _AVERAGERS
            if not averager.is_superseded
        }
        found = [averager for averager, tensors in having.items() if tensors]
        if any(each.kv.num_workers != ddp.process_group.size() for each in found):
            raise InvalidError(
                "this DDP is for a subgroup, but a DistributedOptimizer averages over all workers; "
                "use a plain optimizer"
            )
        if not ddp.broadcast_buffers:
            for averager in found:
                averager.keep_own_buffers()
        if found and wanted.difference(*having.values()):
            warnings.warn(
                "DDP has parameters that no DistributedOptimizer trains, so both average the "
                "others' gradients, which travel twice; freeze those that are not trained",
                stacklevel=1,
            )
            found = []
        _STAND_INS[ddp] = weakref.WeakSet(found)
    return list(_STAND_INS[ddp])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(ddp: Any, _: object) -> None:
    """Turns off DDP's averaging for this pass, and tells its stand-ins whether to accumulate."""
    stand_ins = _stand_ins(ddp)
    # A worker that is idle in `join` would miss DDP's broadcast of the buffers.
    if any(averager.is_joining for averager in stand_ins):
        ddp.require_forward_param_sync = False
    if stand_ins and torch.is_grad_enabled():
        # With a static graph, DDP would average its first pass even under `no_sync`.
        ddp._static_graph_delay_allreduce_enqueued = True
        for averager in stand_ins:
            averager.is_held_by_ddp = not ddp.require_backward_grad_sync
        ddp._gradmill_would_sync = ddp.require_backward_grad_sync
        ddp.require_backward_grad_sync = False


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_forward(ddp: Any, *_: object) -> None:
    """Restores the setting that `_before_forward` has overridden."""
    if (would_sync := vars(ddp).pop("_gradmill_would_sync", None)) is not None:
        # Setting `require_forward_param_sync` too makes DDP keep broadcasting the buffers.
        ddp.require_backward_grad_sync = ddp.require_forward_param_sync = would_sync


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Sees each module that is added to another, to find every SyncBatchNorm and hook every DDP."""
    if isinstance(child, nn.SyncBatchNorm):
        _SYNC_NORMS.add(child)
    if (
        isinstance(parent, DistributedDataParallel)
        and _before_forward not in parent._forward_pre_hooks.values()
    ):
        parent.register_forward_pre_hook(_before_forward)
        parent.register_forward_hook(_after_forward, always_call=True)


nn.modules.module.register_module_module_registration_hook(_on_submodule)
