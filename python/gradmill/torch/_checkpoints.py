"""Gives keys to the tensors that only workers hold, so that checkpoints have whole models.

These are buffers, frozen parameters, and parameters that are updated on the workers. One worker
*publishes* their values to the keys before a save, and all workers fetch them after a load.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._native import Series, checksums
from .._store import KVStore
from ._memory import FLOAT_TYPES, Array, Host, real
from ._replica import Replica

_KEY_TYPES = (*FLOAT_TYPES, torch.int32, torch.int64)


class Place(NamedTuple):
    """The key that holds a tensor in checkpoints, and the replica that is responsible for it."""

    replica: Replica
    key: str


Places = dict[Tensor, Place]


def places_of(replicas: Iterable[Replica]) -> Places:
    """Returns the place of each tensor that the servers do not train.

    A tensor belongs to the newest replica that optimizes it, or else to the oldest that knows it.
    """
    places: dict[Tensor, Place | None] = {}
    for replica in list(replicas):
        keys, optimized, served = replica.holdings()
        for tensor, key in keys.items():
            if tensor in optimized or tensor not in places:
                places[tensor] = None if tensor in served else Place(replica, key)
    return {tensor: place for tensor, place in places.items() if place is not None}


def create_keys(kv: KVStore, places: Places) -> None:
    """Creates the keys that do not exist yet, with rank 0's values. Every worker calls this."""
    new = {tensor: place for tensor, place in places.items() if place.key not in kv}
    kv._init_for_save([place.key for place in new.values()], list(map(_storable, new)))
    knows_values = kv.rank == 0 and not kv.is_replacement
    for tensor, (replica, key) in new.items():
        replica.published[key] = checksums([_array(kv, key, tensor)])[0] if knows_values else None


def publish(replica: Replica, places: Places) -> None:
    """Writes the tensors that differ from the servers' copy, so a frozen model is sent once."""
    _publish(replica, places, replica.write_edits)


def publish_buffers(replica: Replica, places: Places) -> None:
    """Call before a load, so that readers get the buffers from the keys that the load replaces."""
    buffers = {each: places[each] for each in replica.named_buffers().values() if each in places}
    _publish(replica, buffers, replica.withdraw_buffers)


def _publish(replica: Replica, places: Places, write_more: Callable[[Series], bool]) -> None:
    """Writes the replica's changed tensors, together with whatever `write_more` writes."""
    written = {}

    def write(series: Series) -> bool:
        for tensor, (owner, key) in places.items():
            if owner is replica:
                array = _array(replica.kv, key, tensor)
                if (checksum := checksums([array])[0]) != replica.published.get(key):
                    series.write_weights([key], [array])
                    written[key] = checksum
        return write_more(series) or bool(written)

    replica.write_alone(write)
    replica.published |= written


@torch.no_grad()
def fetch(kv: KVStore, places: Places) -> None:
    """Overwrites each tensor with the value of its key."""
    for tensor, (replica, key) in places.items():
        value = torch.empty(real(tensor).shape, dtype=_key_type(kv, key), device="cpu")
        kv._native.exchange_collective([key], [], [value], 1.0)
        real(tensor.detach()).copy_(value)
        replica.published[key] = checksums([_array(kv, key, value)])[0]


def roll_call(kv: KVStore, *, is_able: bool) -> tuple[list[int], list[int]]:
    """Returns the ranks that can take part, and those that cannot. Every worker calls this."""
    answers = kv._native.share(is_able)
    return [rank for rank, yes in answers if yes], [rank for rank, yes in answers if not yes]


def _array(kv: KVStore, key: str, tensor: Tensor) -> Array:
    return Host([tensor], [_key_type(kv, key)]).download()[0]


def _key_type(kv: KVStore, key: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, kv._describe([key])[0].type_name)
    return dtype


def _storable(tensor: Tensor) -> Tensor:
    """Returns the tensor's values in a type that a key may have."""
    tensor = real(tensor.detach())
    wider = torch.float32 if tensor.is_floating_point() else torch.int64
    return tensor if tensor.dtype in _KEY_TYPES else tensor.to(wider)
