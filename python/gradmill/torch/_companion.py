"""Coordinates all the models of one store for checkpoints, resuming, `join` and `close`."""

import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from .._encoding import encode
from .._errors import CheckpointError
from .._native import Calling
from .._store import KVStore
from . import _attachment, _checkpoints
from ._replica import Replica


class Prefetching(Protocol):
    """The part of `Table` that this module needs."""

    def forget_prefetched(self) -> None: ...


class Companion:
    """Implements the store's `Companion` protocol, and holds what all its wrappers share.

    It refers to the replicas and tables weakly, so it keeps none of them alive.
    """

    def __init__(self) -> None:
        # Used as an ordered set, with the oldest replica first.
        self._replicas: weakref.WeakKeyDictionary[Replica, None] = weakref.WeakKeyDictionary()
        self.tables: Mapping[str, Prefetching] = {}
        # The number of nested `join` blocks that this worker is in.
        self.joins = 0
        # The current step's number inside a loop over `optimizer.steps`, and None outside.
        self.iteration: int | None = None
        # The replica that is running the parts of a step, if any is. Its passes only accumulate.
        self.in_parts: Replica | None = None
        # The seed that all workers share, from which the seed of each part is derived.
        self.seed: int | None = None

    @classmethod
    def of(cls, kv: KVStore) -> "Companion":
        """Returns the store's companion, and creates it on first use."""
        if not isinstance(kv._companion, cls):
            kv._companion = cls()
        return kv._companion

    def add(self, replica: Replica) -> None:
        self._replicas[replica] = None

    @property
    def in_use(self) -> list[Replica]:
        """The replicas that no newer one has superseded, oldest first."""
        return [each for each in self._replicas if not each.is_superseded]

    def prepare(self, kv: KVStore, is_saving: bool) -> tuple[bytes, bool]:
        replicas = list(self._replicas)
        try:
            for replica in [] if is_saving else self.in_use:
                replica.settle()
            places = _checkpoints.places_of(replicas)
            states = {each.first_prefix: each.local_state() for each in replicas if is_saving}
            attachment = encode(states) if is_saving else b""
        except Exception:
            # The others wait to hear whether this worker can take part.
            _checkpoints.roll_call(kv, is_able=False)
            raise
        able, unable = _checkpoints.roll_call(kv, is_able=True)
        if unable:
            raise CheckpointError(f"worker {unable[0]} cannot save or load now, and says why")
        _checkpoints.create_keys(kv, places)
        # The lowest rank writes the keys, unless it is a newcomer that is repeating a save or load
        # that the job has already made.
        if able[0] == kv.rank and not kv._native.is_behind_job():
            publish = _checkpoints.publish if is_saving else _checkpoints.publish_buffers
            for replica in replicas:
                publish(replica, places)
        return attachment, any(replica.has_own_state for replica in replicas)

    def optional_keys(self) -> list[str]:
        found = (each for each in self._replicas if each.finds_buffers)
        buffers = {tensor for each in found for tensor in each.named_buffers().values()}
        places = _checkpoints.places_of(self._replicas)
        return sorted(place.key for tensor, place in places.items() if tensor in buffers)

    def decode(self, attachment: bytes) -> Any:
        return _attachment.decode(attachment)

    def restore(self, kv: KVStore, decoded: Any) -> None:
        self._fetch_all(kv)
        for replica in self._replicas:
            replica.is_used = True
            if saved := decoded and decoded.get(replica.first_prefix):
                replica.load_local_state(saved)
            replica.note_load()

    def resume(self, kv: KVStore, first: Replica) -> int:
        """Finds the job's current step for all replicas, and returns the next step of `first`."""
        keys = [key for each in dict.fromkeys([first, *self.in_use]) for key in each.round_keys()]
        self.create_keys(kv)
        is_first_call = not kv._has_resumed
        kv.resume_round(keys)
        if kv.is_replacement and is_first_call:
            self.fetch_models(kv)
        return first.next_step()

    def create_keys(self, kv: KVStore) -> None:
        """Creates the keys that a `save` needs, while rank 0 is there to give their values."""
        _checkpoints.create_keys(kv, _checkpoints.places_of(self._replicas))

    def fetch_models(self, kv: KVStore) -> None:
        """In a newcomer, fetches all that the servers hold of the models' current state."""
        self._fetch_all(kv)
        for replica in self.in_use:
            replica.fetch_buffers()

    def idle(self) -> None:
        """Lets the other workers' steps go on, on every replica, until they are idle too."""

        def idle(replica: Replica) -> None:
            with Calling("optimizer.join"):
                replica.idle()

        replicas = [each for each in self.in_use if each.has_rounds]
        if len(replicas) <= 1:
            return next(map(idle, replicas), None)
        # The other workers may step the replicas in any order, so all must idle concurrently.
        with ThreadPoolExecutor(len(replicas), threading.current_thread().name) as threads:
            list(threads.map(idle, replicas))

    def close(self, kv: KVStore) -> None:
        replicas = self.in_use
        for replica in replicas:
            replica.leave()
        if replicas and kv._native.max_workers > 1 and kv._native.linger():
            for replica in replicas:
                replica.fetch_final()

    def _fetch_all(self, kv: KVStore) -> None:
        _checkpoints.fetch(kv, _checkpoints.places_of(self._replicas))
        for replica in self.in_use:
            replica.fetch_served()
        for table in self.tables.values():
            table.forget_prefetched()
