"""Records which keys a store's wrappers have given to which tensors.

A wrapper that takes over parameters from an earlier one goes on using that wrapper's keys if it
can. Otherwise a tensor comes to have several keys: the one in use, and its *aliases*. Each save
brings the aliases up to date. For the readers of a running job, a log of *moves* leads from each
alias to the key in use.

All workers must choose the same keys, but their garbage collectors may free a dropped wrapper at
different times. So these records outlive the wrappers.
"""

import json
import weakref
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._store import KVStore
from ._memory import Array, real
from ._model import HIDDEN


class KeySet:
    """The keys of one model under one prefix. A key may have a name here before it exists."""

    def __init__(self, prefix: str, *, is_reusable: bool) -> None:
        # Whether a later `DistributedOptimizer` may train these keys.
        self.prefix, self.is_reusable = prefix, is_reusable
        self.tensors: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        # Whether the model has moved on to other keys, so that all of these are aliases.
        self.is_replaced = False

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Makes the prefix and each name the key of that tensor."""
        self.tensors.update({self.prefix + name: each for name, each in tensors.items()})

    def assign_missing(self, tensors: Mapping[str, Tensor]) -> None:
        """Like `assign`, but only for the tensors that have no key here."""
        known = set(self.tensors.values())
        self.assign({name: each for name, each in tensors.items() if each not in known})


class Trainer(NamedTuple):
    """What is remembered of the wrapper that trains a tensor."""

    # The wrapper's prefix, and those of the wrappers that it has taken over from.
    prefixes: list[str]
    key_set: KeySet


class Registry:
    """The keys of all wrappers of one store."""

    def __init__(self) -> None:
        # The oldest set comes first.
        self.key_sets: list[KeySet] = []
        # Every key that has been created for a tensor, with the checksum of what it holds. That is
        # None if it is unknown, as for a key that the servers train.
        self.checksums: dict[str, int | None] = {}
        # For each key that holds optimizer state, the prefix of the wrapper whose state it is.
        self.state_owners: dict[str, str] = {}
        # Maps each tensor that has been in an optimizer to its latest `Trainer`.
        self.trainers: Any = WeakIdKeyDictionary()

    @staticmethod
    def of(kv: KVStore) -> "Registry":
        return _REGISTRIES.setdefault(kv, Registry())

    def add(self, prefix: str, *, is_reusable: bool) -> KeySet:
        self.key_sets.append(KeySet(prefix, is_reusable=is_reusable))
        return self.key_sets[-1]

    def can_reuse(self, kv: KVStore, key_set: KeySet, tensors: Mapping[str, Tensor]) -> bool:
        """Returns whether each tensor's key in `key_set` is either free or able to hold it."""
        keys = {key_set.prefix + name: each for name, each in tensors.items()}
        return key_set.is_reusable and all(
            key in self.checksums
            and has_shape(kv, key, tensor)
            and not is_wider(tensor, key_type(kv, key))
            for key, tensor in keys.items()
            if key in kv
        )

    def keys_of(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        """Returns every key that any wrapper has named for these tensors."""
        wanted = set(tensors)
        pairs = (pair for key_set in self.key_sets for pair in key_set.tensors.items())
        return {key: tensor for key, tensor in pairs if tensor in wanted}

    def is_replaced(self, key: str) -> bool:
        return any(each.is_replaced and key in each.tensors for each in self.key_sets)


_REGISTRIES: weakref.WeakKeyDictionary[KVStore, Registry] = weakref.WeakKeyDictionary()


def moves_key(index: int) -> str:
    """Returns the hidden key that holds one entry of the log of moves."""
    return f"{HIDDEN}-moves-{index}"


def log_moves(kv: KVStore, moves: dict[str, str]) -> None:
    """Tells readers to use each of the values in place of its key. Every worker calls this."""
    text = json.dumps(moves, sort_keys=True).encode()
    # A key cannot hold bytes, so the text is padded to whole words.
    words = np.frombuffer(bytearray(text + b" " * (-len(text) % 4)), np.int32)
    kv.init(next(key for key in map(moves_key, count()) if key not in kv), words, optimizer=None)


def decode_moves(words: Array) -> dict[str, str]:
    moves: dict[str, str] = json.loads(words.tobytes())
    return moves


def key_type(kv: KVStore, key: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, kv._describe([key])[0].type_name)
    return dtype


def has_shape(kv: KVStore, key: str, tensor: Tensor) -> bool:
    return kv._describe([key])[0].shape == list(real(tensor.detach()).shape)


def is_wider(tensor: Tensor, key_dtype: torch.dtype) -> bool:
    """Returns whether the tensor's type can hold values that its key's type cannot."""
    return torch.promote_types(real(tensor).dtype, key_dtype) != key_dtype
