"""What `kv.save` and `kv.load` do for the models and optimizers that use the store."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._errors import CheckpointError
from .._store import KVStore
from . import _attachment

_KEY_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64)


class Holdings(NamedTuple):
    """The tensors of one wrapper's model."""

    keys: dict[Tensor, str]
    # Those in the optimizer's groups, and those of them that the servers train.
    optimized: set[Tensor]
    served: set[Tensor]


class Wrapper(Protocol):
    """What this module needs of a `DistributedOptimizer`, which imports it."""

    optimizer: torch.optim.Optimizer
    _kind: str
    _prefix: str
    _published: set[str]

    def _holdings(self) -> Holdings: ...
    def _note_load(self) -> None: ...


class Prefetching(Protocol):
    def forget_prefetched(self) -> None: ...


class _Place(NamedTuple):
    wrapper: Wrapper
    key: str
    is_served: bool


class Companion:
    """Saves and loads the models and optimizers of one store.

    It sees them through the weak mappings of its `Tables`, and so keeps none of them alive.
    """

    def __init__(self, wrappers: Mapping[Any, object], tables: Mapping[str, Prefetching]) -> None:
        self._wrappers: Iterable[Wrapper] = wrappers
        self._tables = tables

    def prepare(self, kv: KVStore, is_saving: bool) -> bytes:
        try:
            places, attachment = self._places(), self._encode() if is_saving else b""
        except Exception:
            # The others wait to hear whether this worker can take part.
            _ranks_with(kv, True)
            raise
        if refusing := _ranks_with(kv, False):
            raise CheckpointError(f"worker {refusing[0]} cannot save or load now, and says why")
        _give_keys(kv, places, publish)
        return attachment

    def decode(self, attachment: bytes) -> Any:
        return _attachment.decode(attachment)

    def restore(self, kv: KVStore, decoded: Any) -> None:
        self._fetch_all(kv)
        for wrapper in self._wrappers:
            if entry := decoded and decoded.get(wrapper._prefix):
                _load_state(wrapper, entry["kind"], entry["state"])

    def resume(self, kv: KVStore, keys: list[str]) -> int:
        """Creates the keys that a `save` needs now, as their owner may be lost by then."""
        _give_keys(kv, self._places(), _create)
        first = kv.resume_round(keys)
        if kv.is_replacement:
            self._fetch_all(kv)
        return first

    def _fetch_all(self, kv: KVStore) -> None:
        for tensor, place in self._places().items():
            _fetch(kv, tensor, place)
        for wrapper in self._wrappers:
            wrapper._note_load()
        for table in self._tables.values():
            table.forget_prefetched()

    def _places(self) -> dict[Tensor, _Place]:
        """A tensor goes with the newest wrapper that optimizes it, or the oldest that knows it."""
        places: dict[Tensor, _Place] = {}
        for wrapper in self._wrappers:
            keys, optimized, served = wrapper._holdings()
            for tensor, key in keys.items():
                if tensor in optimized or tensor not in places:
                    places[tensor] = _Place(wrapper, key, tensor in served)
        return places

    def _encode(self) -> bytes:
        entries = {
            each._prefix: {"kind": each._kind, "state": each.optimizer.state_dict()}
            for each in self._wrappers
        }
        return _attachment.encode(entries)


@torch.no_grad()
def publish(kv: KVStore, tensors: dict[str, Tensor]) -> None:
    """Gives keys with no optimizer the values of the lowest rank, and creates missing ones."""
    values = _create(kv, tensors)
    # In its setup a replacement hears only itself, and would take itself for the lowest.
    is_in_setup = kv.is_replacement and not kv._has_resumed
    weight = float(_ranks_with(kv, True)[0] == kv.rank and not is_in_setup)
    outs = list(map(_room_for, values.values()))
    kv._native.exchange_exactly(list(values), list(values.values()), outs, weight)


def _give_keys(
    kv: KVStore, places: dict[Tensor, _Place], put: Callable[[KVStore, dict[str, Tensor]], object]
) -> None:
    """Has `put` store the tensors that the servers do not train."""
    ours = {tensor: place for tensor, place in places.items() if not place.is_served}
    put(kv, {place.key: tensor for tensor, place in ours.items()})
    for place in ours.values():
        place.wrapper._published.add(place.key)


def _create(kv: KVStore, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Creates the missing keys, and returns all tensors in the types of their keys."""
    values = {key: _storable(tensor.detach()) for key, tensor in tensors.items()}
    new = [key for key in values if key not in kv]
    kv._init_for_save(new, [values[key] for key in new])
    return values


@torch.no_grad()
def _fetch(kv: KVStore, tensor: Tensor, place: _Place) -> None:
    value = _room_for(_storable(tensor))
    if place.is_served:
        # As after a step, so that a compressed pull resumes with the same bits.
        kv.pull(place.key, out=value)
    else:
        kv._native.exchange_exactly([place.key], [], [value], 1.0)
    tensor.copy_(torch.view_as_complex(value) if tensor.is_complex() else value)


def _load_state(wrapper: Wrapper, kind: str, state: dict[str, Any]) -> None:
    def describe(kind: str, groups: list[dict[str, Any]]) -> str:
        return f"{kind}, with groups of {[len(group['params']) for group in groups]}"

    theirs = describe(kind, state["param_groups"])
    if theirs == (ours := describe(wrapper._kind, wrapper.optimizer.param_groups)):
        wrapper.optimizer.load_state_dict(state)
    else:
        message = f"the checkpoint has {theirs}, so {ours} keeps its own groups and local state"
        warnings.warn(message, stacklevel=4)


def _ranks_with(kv: KVStore, flag: bool) -> list[int]:
    """The ranks that pass True. Every worker calls it."""
    flags = np.zeros(kv.num_workers, np.int32)
    flags[kv.rank] = flag
    return np.flatnonzero(kv.allreduce(flags)).tolist()


def _room_for(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _storable(tensor: Tensor) -> Tensor:
    """The same values, in a type that a key may have."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    wider = torch.float32 if tensor.is_floating_point() else torch.int64
    return tensor if tensor.dtype in _KEY_TYPES else tensor.to(wider)
