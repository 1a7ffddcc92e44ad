"""Tensors as plain bytes: to copy any kind from rank 0, and to notice an edit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import InvalidError
from .._store import KVStore

# A prime, so that rows which change places almost surely change their sums too.
_SUMS = 127

# The servers keep one chunk, however large the model.
_CHUNK_WORDS = range(1 << 10, 1 << 22)


def fingerprint(tensor: Tensor) -> Tensor:
    """Changes with the tensor's contents, even by way of `.data`, which autograd does not see."""
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    whole = len(flat) - len(flat) % (8 * _SUMS)
    if not whole:
        return flat.clone()
    rows = (
        flat[:whole].clone() if flat.storage_offset() % 8 or flat.data_ptr() % 8 else flat[:whole]
    )
    sums = rows.view(torch.int64).view(-1, _SUMS).sum(0)
    return torch.cat([sums.view(torch.uint8), flat[whole:]])


class Mirror:
    """Gives tensors rank 0's values, each time that every worker calls `refresh`."""

    def __init__(self, kv: KVStore, key: str, typical: Sequence[Tensor]) -> None:
        self._kv, self._key, self._exchanges = kv, key, 0
        self._is_kept = False
        words = min(max(sum(map(_words, typical)), _CHUNK_WORDS.start), _CHUNK_WORDS.stop)
        # Two more words say which exchange a chunk belongs to, and how much there is in all.
        self._chunk = torch.zeros(words + 2, dtype=torch.int32, device="cpu")
        kv.init(key, self._chunk, mode="sync", optimizer=None)

    @torch.no_grad()
    def refresh(self, tensors: Sequence[Tensor]) -> None:
        """Once rank 0 has left the job, the others keep their own values."""
        tensors = [tensor for tensor in tensors if tensor.numel()]
        if not tensors or (self._kv.num_workers == 1 and not self._is_kept):
            return
        packed, places = _room_for(tensors)
        is_source = self._kv.rank == 0
        if is_source:
            for place, tensor in zip(places, tensors, strict=True):
                place.copy_(tensor)
        parts = packed.split(len(self._chunk) - 2)
        is_fresh = [self._exchange(part, len(packed) % (1 << 31)) for part in parts]
        if all(is_fresh) and not is_source:
            _overwrite(tensors, places)

    @torch.no_grad()
    def resume(self, tensors: Sequence[Tensor]) -> None:
        """From now on the servers keep the last values for a replacement, if they fit a chunk."""
        self._is_kept = True
        if not self._kv.is_replacement:
            return
        tensors = [tensor for tensor in tensors if tensor.numel()]
        packed, places = _room_for(tensors)
        self._kv.pull(self._key, out=self._chunk)
        self._exchanges, total = self._chunk[-2:].tolist()
        if total == len(packed) <= len(self._chunk) - 2:
            packed.copy_(self._chunk[:total])
            _overwrite(tensors, places)

    def _exchange(self, part: Tensor, total: int) -> bool:
        self._chunk[: len(part)] = part
        self._chunk[-2], self._chunk[-1] = self._exchanges % (1 << 30) + 1, total
        chunks, weight = [self._chunk], float(self._kv.rank == 0)
        self._kv._native.exchange_exactly([self._key], chunks, chunks, weight)
        part.copy_(self._chunk[: len(part)])
        last_seen = self._exchanges
        self._exchanges, their_total = self._chunk[-2:].tolist()
        if self._exchanges != last_seen and their_total != total:
            raise InvalidError("this worker's parameters or buffers have other sizes than rank 0's")
        return bool(self._exchanges != last_seen)


def _room_for(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One tensor of words, and each one's place in it."""
    sizes = list(map(_words, tensors))
    packed = torch.zeros(sum(sizes), dtype=torch.int32, device="cpu")
    return packed, [
        words.view(torch.uint8)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, words in zip(tensors, packed.split(sizes), strict=True)
    ]


def _overwrite(tensors: Sequence[Tensor], places: Sequence[Tensor]) -> None:
    for tensor, place in zip(tensors, places, strict=True):
        # Through `.data`, since a graph that has saved the tensor may still be in use.
        tensor.data.copy_(place)


def _words(tensor: Tensor) -> int:
    """Each tensor starts on a multiple of 16 bytes, which suits any type."""
    return -(-tensor.nbytes // 16) * 4
