"""Tensors as plain bytes: to copy any kind from rank 0, and to notice an edit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._store import KVStore

# The servers keep one chunk, however large the model.
_CHUNK_WORDS = 1 << 22


def fingerprint(tensor: Tensor) -> Tensor:
    """Changes with the tensor's contents, even by way of `.data`, which autograd does not see."""
    flat = _bytes(tensor)
    if flat.numel() % 8 or flat.storage_offset() % 8:
        flat = torch.nn.functional.pad(flat, (0, 8 - flat.numel() % 8))
    return flat.view(torch.int64).sum()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


class Mirror:
    """Gives some tensors rank 0's values, each time that every worker calls `refresh`."""

    def __init__(self, kv: KVStore, key: str, tensors: Sequence[Tensor]) -> None:
        self._kv, self._key, self._refreshes = kv, key, 0
        self._tensors = [tensor for tensor in tensors if tensor.numel()]
        # Each starts on a multiple of 16 bytes, which suits any type.
        self._words = [-(-tensor.nbytes // 16) * 4 for tensor in self._tensors]
        # The last word of a chunk says which refresh it belongs to.
        self._chunk = torch.zeros(
            min(sum(self._words), _CHUNK_WORDS) + 1, dtype=torch.int32, device="cpu"
        )
        kv.init(key, self._chunk, mode="sync", optimizer=None)

    @torch.no_grad()
    def refresh(self) -> None:
        """Once rank 0 has left the job, the others keep their own values."""
        if not self._tensors or self._kv.num_workers == 1:
            return
        is_source = self._kv.rank == 0
        packed = torch.zeros(sum(self._words), dtype=torch.int32, device="cpu")
        places = [
            words.view(torch.uint8)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for tensor, words in zip(self._tensors, packed.split(self._words), strict=True)
        ]
        if is_source:
            for place, tensor in zip(places, self._tensors, strict=True):
                place.copy_(tensor)
        is_fresh = [self._exchange(part, is_source) for part in packed.split(_CHUNK_WORDS)]
        if all(is_fresh) and not is_source:
            for place, tensor in zip(places, self._tensors, strict=True):
                # Through `.data`, since a graph that has saved the tensor may still be in use.
                tensor.data.copy_(place)

    def _exchange(self, part: Tensor, is_source: bool) -> bool:
        self._refreshes = self._refreshes % (1 << 30) + 1
        self._chunk[: len(part)] = part
        self._chunk[-1] = self._refreshes
        self._kv.pushpull(self._key, self._chunk, out=self._chunk, weight=float(is_source))
        part.copy_(self._chunk[: len(part)])
        return bool(self._chunk[-1] == self._refreshes)
