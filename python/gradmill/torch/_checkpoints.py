"""Gives keys to the tensors that only workers hold, so that checkpoints have whole models.

These are buffers, frozen parameters, and parameters that are updated on the workers. One worker
*publishes* their values to the keys before a save, and all workers fetch them after a load.
Aliases, which `_keys.py` explains, are published in the same way, but are never fetched.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._native import Series, checksums
from .._store import KVStore
from ._keys import Registry, has_shape, key_type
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
            if tensor in optimized or tensor not in owners:
                owners[tensor] = replica, key
    places = {}
    for key, tensor in registry.keys_of(owners).items():
        replica, own_key = owners[tensor]
        if key in trained_keys:
            continue
        if key == own_key:
            places[key] = Place(replica, tensor, is_alias=False)
        elif _needs_alias(kv, key, tensor):
            places[key] = Place(replica, tensor, is_alias=True)
    return places


def _needs_alias(kv: KVStore, key: str, tensor: Tensor) -> bool:
    """Returns whether a save must write `tensor` to `key`, which is not the key in use.

    Missing keys of a replaced key set are created too, so that the set has the whole model.
    """
    registry = Registry.of(kv)
    if key in kv:
        return key in registry.checksums and has_shape(kv, key, tensor)
    return registry.is_replaced(key)


def create_keys(kv: KVStore, places: Places) -> None:
    """Creates the keys that do not exist yet, with rank 0's values. Every worker calls this."""
    new = {key: places[key].tensor for key in sorted(places) if key not in kv}
    for replica in dict.fromkeys(places[key].replica for key in new):
        own = (key for key in new if places[key].replica is replica)
        replica.create_saved_keys({key: _storable(new[key]) for key in own})
    knows_values = kv.rank == 0 and not kv.is_replacement
    known = Registry.of(kv).checksums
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


class RollCall:
    """A block that every worker runs before a save or a load. If it raises on one, all raise."""

    def __init__(self, kv: KVStore) -> None:
        self._kv = kv
        # Whether this worker is the one that writes the keys. It is known after the block.
        self.is_publisher = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        native = self._kv._native
        if error is not None:
            # The others wait to hear whether this worker can take part.
            if isinstance(error, Exception):
                native.share(False)
            return
        answers = native.share(True)
        if unable := [rank for rank, is_able in answers if not is_able]:
            raise CheckpointError(f"worker {unable[0]} cannot save or load now, and says why")
        # The lowest rank writes the keys, unless it is a newcomer that is repeating a save or load
        # that the job has already made.
        self.is_publisher = answers[0][0] == native.rank and not native.is_behind_job()


def _array(kv: KVStore, key: str, tensor: Tensor) -> Array:
    return Host([tensor], [key_type(kv, key)]).download()[0]


def _storable(tensor: Tensor) -> Tensor:
    """Returns the tensor's values in a type that a key may have."""
    tensor = real(tensor.detach())
    wider = torch.float32 if tensor.is_floating_point() else torch.int64
    return tensor if tensor.dtype in _KEY_TYPES else tensor.to(wider)
