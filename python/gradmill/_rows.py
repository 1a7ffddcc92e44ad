"""The ids and the result arrays of calls on rows."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ._arrays import empty, is_tensor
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
        may_overflow = array.size and array.dtype.kind != "u"
        if not is_integer or (may_overflow and (array.min() < 0 or int(array.max()) >= 2**64)):
            raise InvalidError("ids must be integers from 0 to 2^64 - 1, in a regular shape")
        return cls(np.ascontiguousarray(array, np.uint64).reshape(-1), array.shape, device)


class Spec(NamedTuple):
    key: str | int
    # That of a row, if it is a table.
    shape: list[int]
    type_name: str
    is_table: bool

    def empty_rows(self, ids: Ids) -> Any:
        row = self.shape if self.is_table else self.shape[1:]
        return empty([*ids.shape, *row], self.type_name, ids.device)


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
