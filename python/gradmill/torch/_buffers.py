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
        self.are_shared_early = unread is not None and self._words_read > 0
        # Until a commit has shown a change: the checksum of those that training may read.
        self._constant = self._checksum(self._record()) if self.are_shared_early else None
        if self.are_shared_early:
            self._early = Tally(kv, f"{key}-early", 1 + _HEADER_WORDS + self._capacity)

    def write(self, series: Series) -> None:
        """Offers this worker's, which count if it leads the step."""
        series.write_weights([self.key], [self._record()])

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
        return checksums([record[: _HEADER_WORDS + self._words_read]])[0]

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
        """The buffers by name, and the unread last. It lays them out anew if they have changed."""
        buffers = self._source()
        layout = [(name, each.shape, each.dtype, each.device) for name, each in buffers.items()]
        if layout != self._layout:
            read = sorted(buffers.keys() - self._unread)
            self._layout, self._names = layout, read + sorted(buffers.keys() & self._unread)
            self._words_read = sum(words_of(buffers[name]) for name in read)
            self._digest = _model.layout_digest(buffers)
            device = layout[0][3] if layout else torch.device("cpu")
            tensors = [buffers[name] for name in self._names]
            self._packed, self._places = room_for(tensors, device)
        return [buffers[name] for name in self._names]
