"""Between tensors and the native module's lookups.

Each distinct id travels once each way. Bags are pooled from the distinct rows where those have
arrived, and their gradients are added up in the memory that the push sends.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._native import Gradient, Rows
from ._memory import Array

# Contiguous, and of any shape. A signed id stands for its 64 bits.
Ids = NDArray[np.int64]


class Bags(NamedTuple):
    """Bags of a lookup's rows of f32, on the CPU."""

    # Where their ids start among those that the lookup was given.
    first: int
    number: int
    # The ids in each, unless `offsets` says where each one starts and the last one ends.
    size: int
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
