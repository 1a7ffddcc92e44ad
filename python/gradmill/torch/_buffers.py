"""Gives every worker the buffers of one worker, called the source, as a part of each step.

The source is the step's leader, unless a replacement stands in for a worker of a lower rank.
"""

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
from ._shared_sum import SharedSum

# The name of the key for the buffers, which follows the wrapper's prefix.
KEY = f"{_model.HIDDEN}-buffers"

# The key's value, a *record*, consists of int32 words. It starts with three header words: the
# digest of the buffers' layout, their size in words, and the source's rank. The packed buffers
# follow.
_HEADER_WORDS, _SOURCE_WORD = 3, 2


class SharedBuffers:
    """Packs a model's buffers into one key, which the source writes and the others read.

    The key has room for the buffers at their initial size. If they outgrow it, they are sent
    through the `Mirror`.

    A forward pass may read a buffer that the previous pass has changed, with no commit in between.
    So unless such buffers turn out to be constant, they are also shared *early*, at the end of each
    backward pass.
    """

    def __init__(
        self,
        kv: KVStore,
        key: str,
        source: Callable[[], dict[str, Tensor]],
        unread: set[str] | None,
    ) -> None:
        """Creates the key. `source` returns the current buffers by name.

        `unread` names the buffers that training never reads, which need no early sharing. If it is
        None, buffers are never shared early.
        """
        self.key, self._source, self._unread = key, source, unread or set()
        self._rank = kv.rank
        # The rank whose buffers the last commit has shared.
        self._last_source = 0
        # If set, the source's buffers are still written for readers, but no worker takes them.
        self.are_own = False
        self._layout: object = None
        # One tensor for all buffers on their device, and a view of it for each buffer.
        self._packed, self._places = room_for([], torch.device("cpu"))
        self._present()
        self._capacity = len(self._packed)
        kv.init(key, np.zeros(_HEADER_WORDS + self._capacity, np.int32), optimizer=None)
        self.are_shared_early = unread is not None and bool(self._are_read.any())
        # The initial checksum of the buffers that training may read. It is None once a commit has
        # shown that they change, or if they are never shared early.
        self._constant = self._checksum(self._record()) if self.are_shared_early else None
        if self.are_shared_early:
            self._early = SharedSum(kv, f"{key}-early", 1 + _HEADER_WORDS + self._capacity)

    def write(self, series: Series, *, stands_in: bool) -> None:
        """Offers this worker's buffers to the open step. They are used if it is the leader.

        A replacement that `stands_in` for its predecessor is too junior to lead. Its buffers are
        used if it has the lowest rank, so that the job goes on as an undisturbed one would. It
        cannot have got its predecessor's buffers if they have outgrown the key.
        """
        record = self._record()
        series.write_weights([self.key], [record])
        if stands_in and len(self._packed) <= self._capacity:
            series.write_as_lowest_rank([self.key], [record])

    def withdraw(self, series: Series) -> None:
        """Empties the key. Until the next step, readers take each buffer from a key of its own."""
        series.write_weights([self.key], [np.zeros(_HEADER_WORDS + self._capacity, np.int32)])

    def share_early(self, series: Series) -> None:
        """Seals the pass, and gives every worker the buffers of the last commit's source.

        The other workers wait here until all have sealed the pass.
        """
        if is_source := self._last_source == self._rank:
            # The leading 1 counts the sources in the sum.
            self._early.add(series, np.insert(self._record(), 0, 1))
        series.seal()
        if not is_source:
            sources, record = np.split(self._early.read(series, is_current=True), [1])
            # The source may be idle or gone. After a load, a newcomer may also disagree with the
            # others about who the source is.
            if sources == 1:
                self.take(torch.from_numpy(record.astype(np.int32)), must_match=False)

    def note_commit(self, record: Tensor) -> None:
        """Pauses early sharing, until a commit changes a buffer that training reads."""
        self.note_source(record)
        if self._constant is not None:
            self.are_shared_early = self._checksum(record.numpy()) != self._constant
            self._constant = None if self.are_shared_early else self._constant

    def note_source(self, record: Tensor) -> None:
        """Takes the source of early sharing from the record of the latest commit."""
        self._last_source = source_of(record)

    def make_room(self) -> Tensor:
        """Allocates host memory for a record."""
        return host_room(_HEADER_WORDS + self._capacity, torch.int32, self._packed.device)

    def take(self, record: Tensor, *, must_match: bool) -> None:
        """Overwrites the buffers with those in `record`, unless they were too large for the key.

        If their layout differs from this worker's, `must_match` makes that an error. Otherwise they
        are ignored.
        """
        digest, words, _ = record.numpy()[:_HEADER_WORDS].tolist()
        if words <= self._capacity:
            self._unpack(digest, record[_HEADER_WORDS : _HEADER_WORDS + words], must_match)

    def take_oversized(
        self, record: Tensor, mirror: Mirror, leader: int, *, is_leader: bool, must_match: bool
    ) -> None:
        """Like `take`, for buffers too large for the key. Every worker of the step calls it."""
        digest, words, _ = record.numpy()[:_HEADER_WORDS].tolist()
        if words > self._capacity:
            room = self._pack().cpu() if is_leader else torch.empty(words, dtype=torch.int32)
            if mirror.share_words(room, leader):
                self._unpack(digest, room, must_match)

    def _record(self) -> Array:
        """Returns this worker's record. Only the header is filled if the buffers do not fit."""
        words = np.zeros(_HEADER_WORDS + self._capacity, np.int32)
        packed = self._pack().cpu().numpy()
        words[:_HEADER_WORDS] = self._digest, len(packed), self._rank
        if len(packed) <= self._capacity:
            words[_HEADER_WORDS : _HEADER_WORDS + len(packed)] = packed
        return words

    def _checksum(self, record: Array) -> int:
        """Returns a checksum of a record's layout and of the buffers that training may read."""
        words = record[_HEADER_WORDS:][: len(self._are_read)]
        return hash(tuple(checksums([record[:_SOURCE_WORD], words[self._are_read[: len(words)]]])))

    def _pack(self) -> Tensor:
        tensors = self._present()
        if tensors:
            with torch.no_grad():
                torch._foreach_copy_(self._places, tensors)
        return self._packed

    def _unpack(self, digest: int, words: Tensor, must_match: bool) -> None:
        if self.are_own:
            return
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
        """Returns the current buffers, sorted by name, and updates the layout if it has changed."""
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


def source_of(record: Tensor) -> int:
    """Returns the rank of the worker that has written a record."""
    return int(record.numpy()[_SOURCE_WORD])


def unpack(record: Array, buffers: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pairs each of a reader's buffers with its value in `record`. An empty key gives no pairs."""
    digest, words, _ = record[:_HEADER_WORDS].tolist()
    if not digest:
        return []
    # If the job passed `buffers=model.buffers()`, its buffers have numbers instead of names.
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
