"""The ids and the result arrays of embedding tables."""

import sys
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ._arrays import is_tensor
from ._errors import InvalidError


class Ids(NamedTuple):
    flat: NDArray[np.uint64]
    shape: tuple[int, ...]
    # That of a tensor, and otherwise None.
    device: Any

    @classmethod
    def of(cls, ids: Any) -> Self:
        device = ids.device if is_tensor(ids) else None
        try:
            if isinstance(ids, list | tuple | range | int):
                # NumPy would make floats of a list that has ids on both sides of 2^63.
                array = np.array(ids, dtype=object)
                kinds = {np.dtype(kind).kind for kind in set(map(type, array.flat))}
            else:
                array = np.asarray(ids if device is None else ids.detach().cpu())
                kinds = {array.dtype.kind} if array.size else set()
        except (TypeError, ValueError) as error:
            raise InvalidError(f"ids must be an array of integers: {error}") from error
        is_integer = kinds <= {"i", "u"}
        if not is_integer or (array.size and not 0 <= int(array.min()) <= int(array.max()) < 2**64):
            raise InvalidError("ids must be integers from 0 to 2^64 - 1, in a regular shape")
        return cls(np.ascontiguousarray(array, np.uint64).reshape(-1), array.shape, device)


class Table(NamedTuple):
    dim: int
    type_name: str

    def empty(self, ids: Ids) -> Any:
        shape = (*ids.shape, self.dim)
        if ids.device is not None:
            torch = sys.modules["torch"]
            return torch.empty(shape, dtype=getattr(torch, self.type_name), device=ids.device)
        if self.type_name == "bfloat16":
            raise InvalidError("NumPy has no bfloat16; give the ids as a tensor, or pass out=")
        return np.empty(shape, self.type_name)


def type_name(dtype: Any) -> str:
    """From NumPy's or PyTorch's type, or its name."""
    name = str(dtype).removeprefix("torch.")
    try:
        return (
            name
            if name == "bfloat16"
            else np.dtype(dtype if isinstance(dtype, type) else name).name
        )
    except TypeError as error:
        raise InvalidError(f"dtype: {error}") from error
