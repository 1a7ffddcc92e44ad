"""Hands the wrapped models over to a worker that joins a loop of `optimizer.steps`.

`gradmill._handover` runs the loop, explains the protocol and documents the methods of `Models`.
"""

import weakref
from functools import partial
from typing import Any

import torch

from .. import _handover, _native
from .._encoding import decode
from .._errors import InvalidError, JobError
from .._store import KVStore
from . import _local_state
from ._companion import Companion
from ._local import LocalReplica
from ._mirror import copy_all

# The number of a "committed" letter holds the step in this many low bits, and the index of the
# replica above them.
_STEP_BITS = 48


class Models(_handover.Models):
    """All the models of a store, in the order in which they were wrapped."""

    def __init__(self, kv: KVStore) -> None:
        self._kv, self._companion = weakref.ref(kv), Companion.of(kv)
        self._native = kv._native
        self.are_local = bool(self._local())

    def settings(self) -> Any:
        return [
            (_local_state.settings_of(each.optimizer), bytes(p.requires_grad for p in each.names))
            for each in self._companion.in_use
        ]

    def arrive(self, settings: Any) -> None:
        replicas = self._companion.in_use
        if settings is not None and len(settings) != len(replicas):
            raise InvalidError(
                f"the job has {len(settings)} optimizers, but this worker has {len(replicas)}"
            )
        for replica, (groups, are_trained) in zip(replicas, settings or (), strict=False):
            _local_state.load_settings(replica.optimizer, groups)
            for tensor, is_trained in zip(replica.names, are_trained, strict=True):
                tensor.requires_grad_(bool(is_trained))
            replica.is_arriving = True
            replica.plan()
            replica.is_arriving = False
        if kv := self._kv():
            self._companion.fetch_models(kv)

    def local_state(self, before: int | None = None) -> Any:
        return [_state_of(each, before) for each in self._local()]

    def load_local_state(self, state: Any) -> None:
        for replica, own in zip(self._local(), state, strict=True):
            _load(replica, own)

    def answer_on_commit(self, number: int) -> Any:
        index, step = divmod(number, 1 << _STEP_BITS)
        replica = self._local()[index]
        return (
            (_state_of(replica), replica.past.settings) if replica.past.committed >= step else None
        )

    def set_behind(self, is_behind: bool) -> None:
        for index, replica in enumerate(self._local()):
            replica.catch_up = partial(self._catch_up, index) if is_behind else None

    def _catch_up(self, index: int, step: int) -> None:
        """Gives the local replica at `index` the state that a donor has after committing `step`."""
        letter = _native.ask_donors(self._native, "committed", index << _STEP_BITS | step)
        if letter is None:
            raise JobError("the last worker that had the optimizer's state was lost")
        (state, settings), replica = decode(letter), self._local()[index]
        _load(replica, state)
        _local_state.load_settings(replica.optimizer, settings)

    def _local(self) -> list[LocalReplica]:
        """Returns the replicas whose optimizer runs on the workers."""
        return [each for each in self._companion.in_use if isinstance(each, LocalReplica)]


def _state_of(replica: LocalReplica, before: int | None = None) -> Any:
    """Returns a replica's weights and optimizer state, each by the names of the parameters.

    If the replica has already stepped in the iteration `before`, the weights are those that it kept
    from the start of that iteration.
    """
    has_stepped = before == replica.past.iteration
    weights = replica.past.weights if has_stepped else list(replica.names)
    return dict(zip(replica.names.values(), weights, strict=True)), _local_state.entries_of(replica)


@torch.no_grad()
def _load(replica: LocalReplica, state: Any) -> None:
    weights, entries = state
    copy_all(list(replica.names), [weights[name] for name in replica.names.values()])
    _local_state.load_entries(replica, entries)
