"""Gives every worker the leader's buffers, as a part of each step."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._errors import InvalidError
from .._native import Series, checksums
from .._store import KVStore
from . import _model
from ._memory import Array, host_room
from ._mirror import Mirror, copy_all, room_for, words_of
from ._tally import Tally

# A wrapper has this key, after its prefix.
KEY = f"{_model.HIDDEN}-buffers"

# The key starts with the digest of the buffers' layout, and their size in words.
_HEADER_WORDS = 2


class SharedBuffers:
    """The key has room for the buffers as they were at first. Larger ones go by the mirror.

    A forward pass may read a buffer that the pass before has changed, with no commit in between.
    So while such buffers change, they are also shared *early*, as each backward pass ends.
    """

    def __init__(
        self,
        kv: KVStore,
        key: str,
        source: Callable[[], dict[str, Tensor]],
        unread: set[str] | None,
    ) -> None:
        """Training does not read the `unread` buffers. With None, none is ever shared early."""
        self.key, self._source, self._unread = key, source, unread or set()
        self._layout: object = None
        # The buffers side by side on their device, and each one's place there.
        self._packed, self._places = room_for([], torch.device("cpu"))
        self._present()
        self._capacity = len(self._packed)
        kv.init(key, np.zeros(_HEADER_WORDS + self._capacity, np.int32), optimizer=None)
        self.are_shared_early = unread is not None and bool(self._are_read.any())
        # Until a commit has shown a change: the checksum of those that training may read.
        self._constant = self._checksum(self._record()) if self.are_shared_early else None
        if self.are_shared_early:
            self._early = Tally(kv, f"{key}-early", 1 + _HEADER_WORDS + self._capacity)

    def write(self, series: Series) -> None:
        """Offers this worker's, which count if it leads the step."""
        series.write_weights([self.key], [self._record()])

    def withdraw(self, series: Series) -> None:
        """Empties the key. Until the next step, readers take each buffer from a key of its own."""
        series.write_weights([self.key], [np.zeros(_HEADER_WORDS + self._capacity, np.int32)])

    def share_early(self, series: Series, *, is_source: bool) -> None:
        """Seals the pass. It waits for the other workers' seals, unless this one is the source."""
        if is_source:
            self._early.add(series, np.append(1, self._record()))
        series.seal()
        if not is_source:
            sources, record = np.split(self._early.read(series, is_current=True), [1])
            # A replacement does not know the last leader, so for one step there may be two.
            if sources == 1:
                self.take(torch.from_numpy(record.astype(np.int32)), must_match=False)

    def note_commit(self, record: Tensor) -> None:
        if self._constant is not None:
            self.are_shared_early = self._checksum(record.numpy()) != self._constant
            self._constant = None if self.are_shared_early else self._constant

    def make_room(self) -> Tensor:
        """For the key's value."""
        return host_room(_HEADER_WORDS + self._capacity, torch.int32, self._packed.device)

    def take(self, record: Tensor, *, must_match: bool) -> None:
        """Overwrites the buffers with those in the key's value, if that has them."""
        digest, words = record.numpy()[:_HEADER_WORDS].tolist()
        if words <= self._capacity:
            self._unpack(digest, record[_HEADER_WORDS : _HEADER_WORDS + words], must_match)

    def take_oversized(
        self, record: Tensor, mirror: Mirror, leader: int, *, is_leader: bool, must_match: bool
    ) -> None:
        """The same for buffers that have outgrown the key. Every worker of the step calls it."""
        digest, words = record.numpy()[:_HEADER_WORDS].tolist()
        if words > self._capacity:
            room = self._pack().cpu() if is_leader else torch.empty(words, dtype=torch.int32)
            if mirror.share_words(room, leader):
                self._unpack(digest, room, must_match)

    def _record(self) -> Array:
        words = np.zeros(_HEADER_WORDS + self._capacity, np.int32)
        packed = self._pack().cpu().numpy()
        words[:_HEADER_WORDS] = self._digest, len(packed)
        if len(packed) <= self._capacity:
            words[_HEADER_WORDS : _HEADER_WORDS + len(packed)] = packed
        return words

    def _checksum(self, record: Array) -> int:
        words = record[_HEADER_WORDS:][: len(self._are_read)]
        return hash(tuple(checksums([record[:_HEADER_WORDS], words[self._are_read[: len(words)]]])))

    def _pack(self) -> Tensor:
        tensors = self._present()
        if tensors:
            with torch.no_grad():
                torch._foreach_copy_(self._places, tensors)
        return self._packed

    def _unpack(self, digest: int, words: Tensor, must_match: bool) -> None:
        tensors = self._present()
        if digest == self._digest:
            self._packed.copy_(words, non_blocking=True)
            copy_all(tensors, self._places)
        elif digest and must_match:
            raise InvalidError(
                "the workers' buffers differ in their names, types or shapes; register one that is "
                "each worker's own with persistent=False, and pass buffers=model"
            )

    def _present(self) -> list[Tensor]:
        """The buffers by name. It lays them out anew if they have changed."""
        buffers = self._source()
        layout = [(name, each.shape, each.dtype, each.device) for name, each in buffers.items()]
        if layout != self._layout:
            self._layout, self._names = layout, sorted(buffers)
            # For each word, whether training may read it.
            self._are_read = np.repeat(
                np.array([name not in self._unread for name in self._names], bool),
                np.array([words_of(buffers[name]) for name in self._names], int),
            )
            self._digest = _model.layout_digest(buffers)
            device = layout[0][3] if layout else torch.device("cpu")
            tensors = [buffers[name] for name in self._names]
            self._packed, self._places = room_for(tensors, device)
        return [buffers[name] for name in self._names]


def unpack(record: Array, buffers: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """For a reader: each of a model's buffers with its value in the key, unless that is empty."""
    digest, words = record[:_HEADER_WORDS].tolist()
    if not digest:
        return []
    # `buffers=model.buffers()` gives them no names.
    numbered = _model.buffer_source(buffers.values())()
    named = next(
        (each for each in (buffers, numbered) if _model.layout_digest(each) == digest), None
    )
    if named is None or words > len(record) - _HEADER_WORDS:
        raise InvalidError(
            "the job's buffers differ from this model's in their names, types or shapes, or have "
            "grown since its start; load the whole model, or read the job's checkpoints with "
            "gradmill.open_checkpoint"
        )
    tensors = [named[name] for name in sorted(named)]
    packed, places = room_for(tensors, torch.device("cpu"))
    packed.copy_(torch.from_numpy(record[_HEADER_WORDS:][:words]))
    return list(zip(tensors, places, strict=True))
