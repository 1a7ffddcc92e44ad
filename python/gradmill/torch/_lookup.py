"""One fetch of a table's rows, and the bags that are made of them.

Each distinct id travels once each way. Bags are pooled from the distinct rows, and their gradients
are added straight to those rows' gradients, so no tensor has a row for each id.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _native
from .._reading import Handle
from ._memory import Array

Ids = NDArray[np.uint64]


@dataclass(eq=False, slots=True)
class Lookup:
    """The distinct ones among some ids, and their rows once those have been asked for."""

    ids: Ids
    # For each id that was given, its place among those. That of padding is one past the last.
    places: NDArray[np.int64]
    rows: Tensor
    handle: Handle | None = None

    @classmethod
    def of(cls, given: Ids, padding: int | None, dim: int, dtype: torch.dtype) -> "Lookup":
        ids, places = np.empty(len(given), np.uint64), np.empty(len(given), np.int64)
        count = _native.distinct(_bytes(given), padding, _bytes(ids), _bytes(places))
        return cls(ids[:count], places, torch.empty((count, dim), dtype=dtype, device="cpu"))


class Bags(NamedTuple):
    """Bags of a lookup's rows of f32, on the CPU. `lookups.rs` explains the fields."""

    places: Array
    offsets: Array
    dim: int
    is_mean: bool

    @classmethod
    def of(cls, places: Array, offsets: Array, dim: int, *, is_mean: bool) -> "Bags":
        return cls(_bytes(places), _bytes(offsets), dim, is_mean)

    def pool(self, rows: Tensor) -> Tensor:
        count = len(self.offsets) // 8 - 1
        pooled = torch.empty((count, self.dim), dtype=torch.float32, device="cpu")
        _native.pool(self, _bytes(rows.numpy()), _bytes(pooled.numpy()))
        return pooled

    def unpool(self, pooled: Tensor, rows: Tensor) -> None:
        """Adds the gradients of the bags to those of the `rows`."""
        if not len(pooled):
            return
        # Some columns of a wider matrix, as `torch.cat` leaves them, are read where they are.
        if pooled.stride(1) != 1 or pooled.is_neg():
            pooled = torch.empty(pooled.shape, dtype=pooled.dtype, device="cpu").copy_(pooled)
        stride = pooled.stride(0)
        flat = pooled.detach().as_strided(((len(pooled) - 1) * stride + self.dim,), (1,))
        _native.unpool(self, _bytes(flat.numpy()), stride, _bytes(rows.numpy()))


def merged(parts: list[tuple[Ids, Tensor]]) -> Tensor:
    """The gradient of each distinct id among several lookups."""
    if len(parts) == 1:
        return parts[0][1]
    rows = torch.cat([rows for _, rows in parts])
    lookup = Lookup.of(np.concatenate([ids for ids, _ in parts]), None, rows.shape[1], rows.dtype)
    return lookup.rows.zero_().index_add_(0, torch.from_numpy(lookup.places), rows)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
