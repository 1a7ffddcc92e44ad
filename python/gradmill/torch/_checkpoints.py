"""What `kv.save` and `kv.load` do for the models and optimizers that use the store."""

import io
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .._store import KVStore

_KEY_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64)


class Resumable(Protocol):
    """An optimizer's wrapper."""

    optimizer: torch.optim.Optimizer
    _prefix: str

    def _publish(self) -> None: ...
    def _restore(self) -> None: ...


class Prefetching(Protocol):
    def forget_prefetched(self) -> None: ...


class Companion:
    """Both mappings are weak, and are shared with their owner."""

    def __init__(self, wrappers: Mapping[Any, object], tables: Mapping[str, Prefetching]) -> None:
        self._wrappers: Iterable[Resumable] = wrappers
        self._tables = tables

    def publish(self) -> None:
        for wrapper in self._wrappers:
            wrapper._publish()

    def attachment(self) -> bytes:
        states = {each._prefix: _plain_state(each.optimizer) for each in self._wrappers}
        torch.save(states, file := io.BytesIO())
        return file.getvalue()

    def restore(self, attachment: bytes) -> None:
        file = io.BytesIO(attachment)
        states = torch.load(file, map_location="cpu", weights_only=True) if attachment else {}
        for wrapper in self._wrappers:
            wrapper._restore()
            if wrapper._prefix in states:
                wrapper.optimizer.load_state_dict(states[wrapper._prefix])
        for table in self._tables.values():
            table.forget_prefetched()


@torch.no_grad()
def publish(kv: KVStore, tensors: dict[str, Tensor]) -> None:
    """Gives keys with no optimizer the values of the lowest rank, and creates those that lack."""
    values = {key: _storable(tensor) for key, tensor in tensors.items()}
    new = [key for key in values if key not in kv]
    kv.init(new, [values[key] for key in new], optimizer=None)
    present = kv.allreduce((np.arange(kv.num_workers) == kv.rank).astype(np.int32))
    weight, outs = float(present.argmax() == kv.rank), list(map(_room_for, values.values()))
    kv._native.exchange_exactly(list(values), list(values.values()), outs, weight)


@torch.no_grad()
def fetch(kv: KVStore, tensors: dict[str, Tensor], is_exact: bool) -> None:
    for key, tensor in tensors.items():
        value = _room_for(_storable(tensor))
        if is_exact:
            kv._native.exchange_exactly([key], [], [value], 1.0)
        else:
            kv.pull(key, out=value)
        tensor.copy_(torch.view_as_complex(value) if tensor.is_complex() else value)


def _room_for(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _storable(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    wider = torch.float32 if tensor.is_floating_point() else torch.int64
    return tensor if tensor.dtype in _KEY_TYPES else tensor.to(wider)


def _plain_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A schedule may leave NumPy's numbers in the groups, which a safe load would refuse."""
    state = optimizer.state_dict()
    for group in state["param_groups"]:
        group.update({name: x.item() for name, x in group.items() if isinstance(x, np.generic)})
    return state
