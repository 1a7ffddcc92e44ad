"""Chooses the keys of a model's tensors, and records the choices of all of a store's wrappers.

A wrapper that takes over parameters from an earlier one goes on using that wrapper's keys if it
can. Otherwise a tensor comes to have several keys: the one in use, and its *aliases*. Each save
brings the aliases up to date. For the readers of a running job, a log of *moves* leads from each
alias to the key in use.

All workers must choose the same keys, but their garbage collectors may free a dropped wrapper at
different times. So these records outlive the wrappers.
"""

import json
import weakref
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._store import KVStore
from ._memory import Array, real
from ._model import HIDDEN, MIRROR

# The type of a key cannot change, so a model that is cast to a wider type moves to keys with this
# in front. `load_into` and `gradmill checkpoint export` prefer such a key to the one without it.
CAST = "#cast/"


class KeySet:
    """The keys of one model under one prefix. A key may have a name here before it exists."""

    def __init__(self, prefix: str, *, is_reusable: bool) -> None:
        # Whether a later `DistributedOptimizer` may train these keys.
        self.prefix, self.is_reusable = prefix, is_reusable
        self.tensors: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        # The type and shape that each key's tensor had when the key was named. A save creates the
        # key with that type, so that the type does not depend on when the job first saves.
        self.first_types: dict[str, torch.dtype] = {}
        self.first_shapes: dict[str, torch.Size] = {}
        # The keys whose type a checkpoint has decided, whatever the type of their tensor.
        self.fixed: set[str] = set()
        # The outermost modules of the models that have had these keys.
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # The keys whose parameter the script has swapped for one that another wrapper trains.
        self.swapped: set[str] = set()
        # Whether a save creates all of these keys, even those of tensors that use other keys.
        self.is_complete = False

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Makes the prefix and each name the key of that tensor."""
        for name, tensor in tensors.items():
            if (key := self.prefix + name) not in self.swapped:
                self.tensors[key] = tensor
                self.first_types.setdefault(key, tensor.dtype)
                self.first_shapes.setdefault(key, tensor.shape)

    def assign_missing(self, tensors: Mapping[str, Tensor]) -> None:
        """Like `assign`, but only for the tensors that have no key here."""
        known = set(self.tensors.values())
        self.assign({name: each for name, each in tensors.items() if each not in known})

    def follow_swaps(self, parameters: Mapping[str, Tensor]) -> bool:
        """Gives each key to the parameter that has its name now, if that has the same shape.

        Returns whether any name has another parameter than before.
        """
        known = set(self.tensors.values())
        new = {
            key: each
            for name, each in parameters.items()
            if each not in known and (key := self.prefix + name) in self.first_shapes
        }
        for key, parameter in new.items():
            if parameter.shape == self.first_shapes[key]:
                self.tensors[key] = parameter
                self.swapped.add(key)
        return bool(new)


class Trainer(NamedTuple):
    """What is remembered of the wrapper that trains a tensor."""

    # The wrapper's prefix, and those of the wrappers that it has taken over from.
    prefixes: list[str]
    key_set: KeySet
    former_key_sets: list[KeySet]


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

    def find(self, prefix: str) -> KeySet | None:
        return next((each for each in self.key_sets if each.prefix == prefix), None)

    def add(self, prefix: str, *, is_reusable: bool) -> KeySet:
        self.key_sets.append(KeySet(prefix, is_reusable=is_reusable))
        return self.key_sets[-1]

    def keys_of(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        """Returns every key that any wrapper has named for these tensors."""
        wanted = set(tensors)
        pairs = (pair for key_set in self.key_sets for pair in key_set.tensors.items())
        return {key: tensor for key, tensor in pairs if tensor in wanted}

    def key_set_of(self, key: str) -> KeySet:
        return next(each for each in reversed(self.key_sets) if key in each.tensors)


_REGISTRIES: weakref.WeakKeyDictionary[KVStore, Registry] = weakref.WeakKeyDictionary()


class ModelKeys:
    """The keys that one wrapper uses for its model's parameters and buffers."""

    def __init__(
        self,
        kv: KVStore,
        owner: str,
        tensors: Callable[[], dict[str, Tensor]],
        optimized: list[Tensor],
        models: list[nn.Module],
        *,
        is_reusable: bool,
        may_reuse: bool,
    ) -> None:
        """Takes the keys of a wrapper that has trained any of the `optimized` tensors, or new ones.

        `owner` is the wrapper's own prefix, `tensors` returns the parameters and buffers by name,
        and `models` are the outermost modules that hold them.
        """
        self._kv, self._owner, self._tensors = kv, owner, tensors
        self._registry = registry = Registry.of(kv)
        trainers = [registry.trainers[each] for each in optimized if each in registry.trainers]
        # The prefixes of the wrappers that this one takes over from.
        self.replaces = sorted({prefix for each in trainers for prefix in each.prefixes})
        in_use = {each.key_set for each in trainers}
        inherited = in_use.union(*(each.former_key_sets for each in trainers))
        # The key sets that the model has had before its present one.
        self._former = [each for each in registry.key_sets if each in inherited]
        reusable = [
            each for each in self._former if may_reuse and each in in_use and self._can_reuse(each)
        ]
        self.are_reused = bool(reusable)
        if reusable:
            self._present = reusable[0]
            self._former.remove(self._present)
        else:
            self._present = registry.add(owner, is_reusable=is_reusable)
            self._keep_as_aliases(in_use)
        # The prefixes under which another wrapper of this model has a parameter that is gone.
        self._swapped_in = self._follow_swaps(optimized, models)
        self._present.is_complete |= bool(self._swapped_in)
        self._present.models |= models
        # The moves that this wrapper has told readers of.
        self._moves: dict[str, str] = {}
        self.assign()

    @property
    def prefix(self) -> str:
        return self._present.prefix

    def assign(self) -> dict[Tensor, str]:
        """Returns the key of each parameter and buffer, and records it in the registry."""
        tensors = self._tensors()
        self._present.assign(tensors)
        for each in self._former:
            each.assign_missing(tensors)
        return {each: self.prefix + name for name, each in tensors.items()}

    def type_for(self, name: str, tensor: Tensor) -> torch.dtype:
        """Returns the type of a new key for training: the tensor's, but no wider than at first."""
        first_type = self._present.first_types[key := self.prefix + name]
        is_fixed = key in self._present.fixed or is_wider(tensor, first_type)
        return (first_type if is_fixed else tensor.dtype).to_real()

    def casts(self) -> dict[str, dict[str, torch.dtype]]:
        """Returns the type of each key that casts have led to, by the prefix of its key set."""
        made = (each for each in [*self._former, self._present] if each.prefix.startswith(CAST))
        return {
            each.prefix: {
                key: key_type(self._kv, key) if key in self._kv else dtype
                for key, dtype in each.first_types.items()
                if dtype.is_floating_point
            }
            for each in made
        }

    def follow_casts(self, casts: Mapping[str, Mapping[str, torch.dtype]]) -> None:
        """Adds the key sets that this job lacks, given what `casts` returned in an earlier job."""
        for prefix, types in casts.items():
            if self._registry.find(prefix) is None:
                key_set = self._registry.add(prefix, is_reusable=self._present.is_reusable)
                key_set.first_types, key_set.fixed = dict(types), set(types)
                self._former.append(key_set)
        self.assign()

    def may_differ_from_saved(self) -> bool:
        """Returns whether a checkpoint of the same script may have the model under other keys."""
        first_types, keys = self._present.first_types, self.assign().items()
        return bool(self.are_reused or self._former) or any(
            each.dtype != first_types[key] for each, key in keys
        )

    def would_round(self) -> bool:
        """Returns whether a save would lose digits, because of a cast to a wider type."""
        for tensor, key in self.assign().items():
            exists = key in self._registry.checksums
            dtype = key_type(self._kv, key) if exists else self._present.first_types[key]
            if is_wider(tensor, dtype):
                values = real(tensor.detach())
                rounded = values.to(dtype.to_real()).to(values.dtype)
                if not torch.allclose(rounded, values, rtol=0, atol=0, equal_nan=True):
                    return True
        return False

    def move(self, prefix: str) -> None:
        """Gives the model keys under `prefix`, and keeps its present keys as aliases."""
        left, registry = self._present, self._registry
        left.is_complete |= not prefix.startswith(CAST)
        # The keys exist already if the model goes back to them, or if another wrapper that has
        # shared the present keys has moved first.
        self._present = registry.find(prefix) or registry.add(prefix, is_reusable=left.is_reusable)
        self._present.models |= left.models
        self._former = [each for each in [*self._former, left] if each is not self._present]
        if prefix == self._owner:
            self.are_reused = False
        self.assign()

    def claim(self, optimized: list[Tensor], key_for_readers: Callable[[Tensor], str]) -> None:
        """Records that the wrapper trains these tensors. Every worker calls it.

        If they have other keys too, this tells readers where their weights are from now on.
        """
        self.assign()
        trainer = Trainer([*self.replaces, self._owner], self._present, self._former)
        self._registry.trainers.update((each, trainer) for each in optimized)
        keys = self._registry.keys_of(optimized)
        if len(keys) == len(optimized) and not self.replaces:
            return
        moves = {key: key_for_readers(tensor) for key, tensor in keys.items()}
        # Readers find a wrapper's hidden keys through its mirror key.
        moves |= {each + MIRROR: self._owner + MIRROR for each in self.replaces + self._swapped_in}
        if moves != self._moves:
            _log_moves(self._kv, moves)
            self._moves = moves

    def _keep_as_aliases(self, key_sets: set[KeySet]) -> None:
        """Has saves write the whole model to these key sets, which it has left."""
        for left in [each for each in self._former if each in key_sets]:
            left.is_complete = True
            if any(is_wider(each, left.first_types[key]) for key, each in left.tensors.items()):
                self._former.append(self._registry.add(CAST + left.prefix, is_reusable=False))
                self._former[-1].is_complete = True

    def _follow_swaps(self, optimized: list[Tensor], models: list[nn.Module]) -> list[str]:
        """Updates the keys of the model's other wrappers, if it has got new parameters since.

        That is so if the script has replaced the model's head, and now trains only the new head.
        Returns the prefixes of those keys.
        """
        wanted = set(optimized)
        parameters = {name: each for name, each in self._tensors().items() if each in wanted}
        own = {self._present, *self._former}
        others = (each for each in self._registry.key_sets if each not in own)
        of_model = [each for each in others if not each.models.isdisjoint(models)]
        return [each.prefix for each in of_model if each.follow_swaps(parameters)]

    def _can_reuse(self, key_set: KeySet) -> bool:
        """Returns whether each tensor's key in `key_set` is either free or of the right shape."""
        keys = {key_set.prefix + name: each for name, each in self._tensors().items()}
        return key_set.is_reusable and all(
            key in self._registry.checksums and has_shape(self._kv, key, tensor)
            for key, tensor in keys.items()
            if key in self._kv
        )


def moves_key(index: int) -> str:
    """Returns the hidden key that holds one entry of the log of moves."""
    return f"{HIDDEN}-moves-{index}"


def _log_moves(kv: KVStore, moves: dict[str, str]) -> None:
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
    """Returns whether a tensor of floats can have values that a key of floats cannot hold."""
    own, kept = tensor.dtype.to_real(), key_dtype.to_real()
    are_floats = own.is_floating_point and kept.is_floating_point
    # Neither of the two 16-bit types can hold all values of the other.
    return are_floats and own != kept and own.itemsize >= kept.itemsize
