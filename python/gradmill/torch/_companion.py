"""Coordinates all the models of one store for checkpoints, resuming, `join` and `close`."""

import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from .. import _native
from .._encoding import encode
from .._loop_state import Entries
from .._native import Calling
from .._roll_call import RollCall
from .._store import Attachment, KVStore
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

    @property
    def superseded(self) -> list[Replica]:
        """The replicas whose parameters a newer one has taken over."""
        return [each for each in self._replicas if each.is_superseded]

    def prepare_save(self, kv: KVStore, loop: Entries) -> Attachment:
        replicas = list(self._replicas)
        with RollCall(kv._native) as roll_call:
            for replica in self.in_use:
                replica.keep_digits()
            places = _checkpoints.places_of(kv, replicas)
            encoded = encode(loop.by_name | {each.prefix: each.local_state() for each in replicas})
        _checkpoints.create_keys(kv, places)
        if roll_call.is_first:
            for replica in replicas:
                _checkpoints.publish(replica, places)
        return Attachment(encoded, loop.is_own or any(each.has_own_state for each in replicas))

    def prepare_load(self, kv: KVStore, name: str, is_whole: bool, is_strict: bool) -> list[str]:
        replicas = list(self._replicas)
        with RollCall(kv._native) as roll_call:
            for replica in self.in_use:
                replica.settle()
            places = _checkpoints.places_of(kv, replicas)
        # If the saved model had been cast, its current weights are under keys that this job may
        # lack. A strict load would fail on those, but any other would skip them in silence.
        is_lenient = is_whole and not is_strict and bool(replicas)
        if is_lenient or any(each.keys.may_differ_from_saved() for each in self.in_use):
            self._follow_saved_keys(kv, name)
            places = _checkpoints.places_of(kv, replicas)
        _checkpoints.create_keys(kv, places)
        if roll_call.is_first:
            for replica in replicas:
                # All tensors are fetched after the load, also those that it has not replaced.
                if not (is_whole and is_strict):
                    _checkpoints.publish(replica, places)
                _checkpoints.publish_before_load(replica, places)
        optional = {tensor for each in replicas for tensor in each.optional_tensors()}
        return sorted(
            key for key, each in places.items() if each.is_alias or each.tensor in optional
        )

    def _follow_saved_keys(self, kv: KVStore, name: str) -> None:
        """Moves each replica to the keys that it has in the checkpoint.

        A replica has other keys there if its model was cast between two saves, or if the checkpoint
        is of the first release, in which each wrapper has keys of its own.
        """
        # A load of no keys only reads the attachment.
        _, decoded, _ = _native.load(kv._native, name, [], True, [], self.decode)
        states = decoded or {}
        for replica in self.in_use:
            if saved := self._saved_successor(replica, states) or states.get(replica.prefix):
                replica.keys.follow_casts(saved.get("casts", {}))
                prefix = saved.get("key_prefix", replica.prefix)
                if prefix != replica.keys.prefix:
                    replica.move_to_new_keys(prefix)

    def decode(self, attachment: bytes) -> Any:
        return _attachment.decode(attachment)

    def restore(self, kv: KVStore, decoded: Any) -> None:
        states = decoded or {}
        self._fetch_all(kv)
        for replica in list(self._replicas):
            replica.is_used = True
            if (successor := self._saved_successor(replica, states)) is not None:
                if replica.load_local_state(successor):
                    replica.jump_to_step(successor["step"])
            elif replica.prefix in states:
                replica.load_local_state(states[replica.prefix])
            replica.note_load()

    def _saved_successor(self, replica: Replica, states: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the saved state of the newest wrapper that had taken over `replica`'s keys.

        This lets a script resume with only the last of its wrappers, which then has the prefix of
        the first.
        """
        if replica.is_superseded:
            return None
        ours = {each.prefix for each in self._replicas}
        successors = [
            saved
            for prefix, saved in states.items()
            if prefix not in ours
            and saved.get("reuses_keys")
            and replica.prefix in saved["replaces"]
        ]
        return successors[-1] if successors else None

    def resume(self, kv: KVStore, first: Replica) -> int:
        """Finds the job's current step for all replicas, and returns the next step of `first`."""
        others = [each for each in self.in_use if each is not first]
        keys = [key for each in [first, *others] for key in each.round_keys()]
        self.create_keys(kv)
        is_first_call = not kv._has_resumed
        kv.resume_round(keys)
        if kv.is_replacement and is_first_call:
            self.fetch_models(kv)
        return first.next_step()

    def create_keys(self, kv: KVStore) -> None:
        """Creates the keys that a `save` needs, while rank 0 is there to give their values."""
        _checkpoints.create_keys(kv, _checkpoints.places_of(kv, self._replicas))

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
            for replica in replicas:
                idle(replica)
            return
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
        _checkpoints.fetch(kv, _checkpoints.places_of(kv, self._replicas))
        for replica in self.in_use:
            replica.fetch_served()
        for table in self.tables.values():
            table.forget_prefetched()
