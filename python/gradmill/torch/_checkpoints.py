"""Gives keys to the tensors that only workers hold, so that checkpoints have whole models.

These are buffers, frozen parameters, and parameters that are updated on the workers. One worker
*publishes* their values to the keys before a save, and all workers fetch them after a load.
Aliases, which `_keys.py` explains, are published in the same way, but are never fetched.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._native import Series, checksums
from .._store import KVStore
from ._keys import CAST, Registry, has_shape, key_type
from ._memory import FLOAT_TYPES, Array, Host, real
from ._replica import Replica

_KEY_TYPES = (*FLOAT_TYPES, torch.int32, torch.int64)


class Place(NamedTuple):
    """The tensor that a key holds in checkpoints, and the replica that is responsible for it."""

    replica: Replica
    tensor: Tensor
    is_alias: bool


Places = dict[str, Place]


def places_of(kv: KVStore, replicas: Iterable[Replica]) -> Places:
    """Returns the place of each key that the servers do not train.

    A tensor belongs to the newest replica that optimizes it, or else to the oldest that knows it.
    """
    registry = Registry.of(kv)
    owners: dict[Tensor, tuple[Replica, str]] = {}
    trained_keys: set[str] = set()
    for replica in list(replicas):
        keys, optimized, served = replica.holdings()
        trained_keys.update(keys[each] for each in served)
        for tensor, key in keys.items():
            # A key that has been made for a cast is more exact than the key that it was made from.
            is_better = tensor not in owners or key.endswith(CAST + owners[tensor][1])
            if tensor in optimized or is_better:
                owners[tensor] = replica, key
    places = {}
    for key, tensor in registry.keys_of(owners).items():
        replica, own_key = owners[tensor]
        if key in trained_keys and key not in registry.key_set_of(key).swapped:
            continue
        if key == own_key:
            places[key] = Place(replica, tensor, is_alias=False)
        elif _needs_alias(kv, key, own_key, tensor):
            places[key] = Place(replica, tensor, is_alias=True)
    return places


def _needs_alias(kv: KVStore, key: str, own_key: str, tensor: Tensor) -> bool:
    """Returns whether a save must write `tensor` to `key`, besides the `own_key` that it uses."""
    registry = Registry.of(kv)
    if key in kv:
        return key in registry.checksums and has_shape(kv, key, tensor)
    # A resumed job must have each key that an earlier save may have created.
    key_set = registry.key_set_of(key)
    return key_set.is_complete or key in key_set.swapped or own_key.endswith(CAST + key)


def create_keys(kv: KVStore, places: Places) -> None:
    """Creates the keys that do not exist yet, with rank 0's values. Every worker calls this."""
    registry = Registry.of(kv)
    new = {key: places[key].tensor for key in sorted(places) if key not in kv}
    for key, tensor in new.items():
        first_type = registry.key_set_of(key).first_types[key]
        if tensor.is_floating_point() and first_type.is_floating_point:
            new[key] = tensor.detach().to(first_type)
    for replica in dict.fromkeys(places[key].replica for key in new):
        own = (key for key in new if places[key].replica is replica)
        replica.create_saved_keys({key: _storable(new[key]) for key in own})
    knows_values = kv.rank == 0 and not kv.is_replacement
    known = registry.checksums
    for key, tensor in new.items():
        known[key] = checksums([_array(kv, key, tensor)])[0] if knows_values else None


def publish(replica: Replica, places: Places) -> None:
    """Writes the tensors that differ from the servers' copy, so a frozen model is sent once."""
    _publish(replica, places, replica.write_edits)


def publish_before_load(replica: Replica, places: Places) -> None:
    """Writes the buffers, and the tensors that the checkpoint may lack.

    Readers then get the buffers from the keys that the load replaces, and a tensor that the load
    does not replace keeps its value.
    """
    tensors = {*replica.named_buffers().values(), *replica.optional_tensors()}
    wanted = {key: place for key, place in places.items() if place.tensor in tensors}
    _publish(replica, wanted, replica.withdraw_buffers)


def _publish(replica: Replica, places: Places, write_more: Callable[[Series], bool]) -> None:
    """Writes the replica's changed tensors, together with whatever `write_more` writes."""
    written = {}

    def write(series: Series) -> bool:
        for key, (owner, tensor, _) in places.items():
            if owner is replica:
                array = _array(replica.kv, key, tensor)
                if (checksum := checksums([array])[0]) != replica.registry.checksums.get(key):
                    series.write_weights([key], [array])
                    written[key] = checksum
        return write_more(series) or bool(written)

    replica.write_alone(write)
    replica.registry.checksums |= written


@torch.no_grad()
def fetch(kv: KVStore, places: Places) -> None:
    """Overwrites each tensor with the value of its key."""
    known = Registry.of(kv).checksums
    for key, (_, tensor, is_alias) in sorted(places.items()):
        if is_alias:
            known[key] = None
            continue
        value = torch.empty(real(tensor).shape, dtype=key_type(kv, key), device="cpu")
        kv._native.exchange_collective([key], [], [value], 1.0)
        real(tensor.detach()).copy_(value)
        known[key] = checksums([_array(kv, key, value)])[0]


def _array(kv: KVStore, key: str, tensor: Tensor) -> Array:
    return Host([tensor], [key_type(kv, key)]).download()[0]


def _storable(tensor: Tensor) -> Tensor:
    """Returns the tensor's values in a type that a key may have."""
    tensor = real(tensor.detach())
    wider = torch.float32 if tensor.is_floating_point() else torch.int64
    return tensor if tensor.dtype in _KEY_TYPES else tensor.to(wider)
