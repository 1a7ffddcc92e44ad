"""Converts between tensors and the native module's table lookups.

Each distinct id is sent once in each direction. Bags are pooled directly from the buffer in which
the distinct rows arrived, and their gradients are summed directly in the memory that the push
sends.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._native import Gradient, Rows
from ._memory import Array

# A contiguous array of any shape. A signed id is treated as the unsigned id with the same bits.
Ids = NDArray[np.int64]


class Bags(NamedTuple):
    """Tells the native module how to pool a lookup's f32 rows into bags, on the CPU."""

    # The index of the first bag's first id, among all ids of the lookup.
    first: int
    # The number of bags.
    number: int
    # The number of ids in each bag, if `offsets` is None.
    size: int
    # Where each bag starts, followed by where the last one ends.
    offsets: Array | None
    is_mean: bool


def pool(rows: Rows, bags: Bags, dim: int) -> Tensor:
    pooled = torch.empty(bags.number, dim, dtype=torch.float32, device="cpu")
    rows.pool(bags, pooled.numpy())
    return pooled


def to_tensor(rows: Rows | Gradient, count: int, dim: int, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(count, dim, dtype=dtype, device="cpu")
    rows.copy_to(bytes_of(tensor))
    return tensor


def bytes_of(tensor: Tensor) -> Array:
    return tensor.reshape(-1).view(torch.uint8).numpy()
