"""Copies one worker's tensors to all workers, bit for bit and whatever their types."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from .._errors import InvalidError
from .._store import KVStore
from . import _model

# The bounds on a chunk's size, in int32 words. The servers keep only one chunk, however large the
# model is.
_MIN_CHUNK_WORDS = 1 << 10
_MAX_CHUNK_WORDS = 1 << 22

# `check_alike` hashes names into this many bins, to find the tensors that differ between workers.
_BINS = 1024


class Mirror:
    """Broadcasts data in chunks through one hidden key, to which only the source contributes.

    Every worker makes the same calls. If the source has left the job, the calls change nothing.
    """

    def __init__(self, kv: KVStore, key: str, typical: Mapping[str, Tensor]) -> None:
        """Creates the key, with room for the `typical` tensors up to the largest chunk."""
        self._kv, self._key, self._exchanges = kv, key, 0
        words = sum(map(words_of, typical.values()))
        # The key has one extra word, which numbers the exchanges. If that number does not change,
        # the source has sent nothing.
        self._chunk_words = min(max(words, _MIN_CHUNK_WORDS), _MAX_CHUNK_WORDS)
        kv.init(key, np.zeros(self._chunk_words + 1, np.int32), mode="sync", optimizer=None)

    def share(self, tensors: Mapping[str, Tensor], source: int) -> None:
        """Overwrites `tensors` with the source's. Names, types and shapes must match."""
        for batch in self._batches([tensors[name] for name in sorted(tensors)]):
            packed, places = room_for(batch, torch.device("cpu"))
            if self._kv.rank == source:
                copy_all(places, batch)
            if self.share_words(packed, source) and self._kv.rank != source:
                copy_all(batch, places)

    def share_bytes(self, data: bytes, source: int) -> bytes | None:
        """Returns the source's `data`, whatever its length, or None if some did not arrive."""
        length = torch.tensor([len(data)], device="cpu")
        if not self.share_words(length.view(torch.int32), source):
            return None
        words = np.zeros(-(-int(length) // 4), np.int32)
        if self._kv.rank == source:
            words.view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
        is_whole = self.share_words(torch.from_numpy(words), source)
        return words.tobytes()[: int(length)] if is_whole else None

    def share_words(self, words: Tensor, source: int) -> bool:
        """Overwrites a flat int32 CPU tensor with the source's. Returns whether it all came."""
        kv, is_whole = self._kv, True
        if kv._native.max_workers == 1:
            return True
        message = torch.zeros(self._chunk_words + 1, dtype=torch.int32, device="cpu")
        weight = 1.0 if kv.rank == source else 0.0
        for chunk in words.split(self._chunk_words):
            message[: len(chunk)] = chunk
            message[-1] = self._exchanges % (1 << 30) + 1
            kv._native.exchange_collective([self._key], [message], [message], weight)
            chunk.copy_(message[: len(chunk)])
            is_whole &= int(message[-1]) != self._exchanges
            self._exchanges = int(message[-1])
        # A replacement that repeats the setup only reads whatever was shared last, which is
        # useless.
        return is_whole and not kv._native.is_behind_job()

    def _batches(self, tensors: list[Tensor]) -> Iterator[list[Tensor]]:
        if self._kv._native.max_workers == 1:
            return
        batch: list[Tensor] = []
        words = 0
        for tensor in tensors:
            if batch and words + words_of(tensor) > self._chunk_words:
                yield batch
                batch, words = [], 0
            batch.append(tensor)
            words += words_of(tensor)
        if batch:
            yield batch


def check_alike(kv: KVStore, tensors: Mapping[str, Tensor]) -> None:
    """Raises on every worker, unless all have tensors of the same names, types and shapes."""
    bins = {name: zlib.crc32(name.encode()) % _BINS for name in tensors}
    own = np.zeros(_BINS + 1, np.int64)
    for name, tensor in tensors.items():
        own[bins[name]] += zlib.crc32(_model.describe(name, tensor).encode())
    # The last element counts the workers.
    own[-1] = 1
    total = kv.allreduce(own)
    # Use that count rather than `num_workers`, because a newcomer gets the total of the workers
    # that were there at the start.
    differs = total != own * total[-1]
    if differs.any():
        suspects = [_model.describe(name, tensors[name]) for name in bins if differs[bins[name]]]
        raise InvalidError(
            "the workers' models differ: "
            + (
                f"not all have {' or '.join(suspects[:3])}"
                if suspects
                else "another has a parameter or a buffer that this one lacks"
            )
        )


def room_for(tensors: list[Tensor], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """Allocates one int32 tensor that can hold all `tensors`. Returns it, and a view for each."""
    sizes = list(map(words_of, tensors))
    packed = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
    return packed, [
        words.view(torch.uint8)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, words in zip(tensors, packed.split(sizes), strict=True)
    ]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source to its target without autograd noticing.

    A graph that has saved a target may still be in use, and would refuse a changed version.
    """
    if targets:
        with torch.no_grad():
            torch._foreach_copy_([target.data for target in targets], sources)


def words_of(tensor: Tensor) -> int:
    """Returns a tensor's size in int32 words, rounded up to 16 bytes to keep any type aligned."""
    return -(-tensor.nbytes // 16) * 4
