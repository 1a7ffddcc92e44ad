"""Checks and converts the arguments of calls on rows and tables, and allocates their results."""

import reprlib
from datetime import timedelta
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ._arguments import Arrays, Keys, array_list, is_one, key_list
from ._arrays import empty, is_tensor
from ._errors import InvalidError

_ID_TYPES = (np.dtype(np.int64), np.dtype(np.uint64))


class Ids(NamedTuple):
    """One key's validated ids, with the shape and device in which the caller gave them."""

    # A signed id is treated as the unsigned id with the same 64 bits.
    flat: NDArray[np.uint64 | np.int64]
    shape: tuple[int, ...]
    # The device if the ids were a tensor, and otherwise None.
    device: Any

    @classmethod
    def of(cls, key: object, ids: Any) -> Self:
        """Validates and flattens `ids`. `key` is only for error messages."""
        if type(ids) is np.ndarray and ids.dtype in _ID_TYPES:
            return cls(ids.ravel(), ids.shape, None)
        device = ids.device if is_tensor(ids) else None
        try:
            if isinstance(ids, list | tuple | range | int):
                # NumPy would make floats of a list that has ids on both sides of 2^63.
                array = np.array(ids, dtype=object)
                kinds = {np.dtype(kind).kind for kind in set(map(type, array.flat))}
            else:
                array = np.asarray(ids if device is None else ids.detach().cpu())
                kinds = {array.dtype.kind} if array.size else set()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidError(f"key {key!r}: ids must be an array of integers: {error}") from error
        if not kinds <= {"i", "u"}:
            got = reprlib.repr(ids) if array.dtype == object else array.dtype
            raise InvalidError(f"key {key!r}: ids must be integers in a regular shape, not {got}")
        if array.dtype == object and array.size:
            for bound in (array.min(), array.max()):
                if not -(2**63) <= int(bound) < 2**64:
                    raise InvalidError(f"key {key!r}: an id has 64 bits, and cannot be {bound}")
            array = np.array([int(each) % 2**64 for each in array.flat], np.uint64).reshape(
                array.shape
            )
        return cls(np.ascontiguousarray(array, np.uint64).reshape(-1), array.shape, device)


def id_lists(key: Keys, ids: Arrays) -> list[Ids]:
    """Returns the validated ids of each key."""
    keys, lists = key_list(key), [ids] if is_one(key) else array_list(ids)
    if len(lists) != len(keys):
        raise InvalidError(f"got {len(keys)} keys and {len(lists)} lists of ids; give one of each")
    return list(map(Ids.of, keys, lists))


class TableOptions(NamedTuple):
    """The arguments of `init_table`, as the native module takes them."""

    dim: int
    dtype: str
    init: str
    scale: float
    seed: int
    storage: str | None
    admit_after: int | None
    max_candidates: int | None
    expire_rounds: int | None
    expire_seconds: float | None
    max_rows: int | None


def storage_name(storage: Any) -> str | None:
    names = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16"}
    name = None if storage is None else names.get(storage, str(storage).removeprefix("torch."))
    if name not in (None, *names.values()):
        raise InvalidError(f'storage is "bf16", "f16" or None, not {storage!r}')
    return name


def expiry(age: int | timedelta | None) -> tuple[int | None, float | None]:
    """Splits `expire_after` into a number of rounds and of seconds, at most one of which is set."""
    return (None, age.total_seconds()) if isinstance(age, timedelta) else (age, None)


class Spec(NamedTuple):
    """The shape and type of a key, on which all workers have agreed."""

    key: str | int
    # The shape of the tensor or, for a table, of one row.
    shape: list[int]
    type_name: str
    is_table: bool

    @property
    def row(self) -> list[int]:
        """The shape of one row."""
        return self.shape if self.is_table else self.shape[1:]

    def empty_rows(self, ids: Ids) -> Any:
        return empty(self.key, [*ids.shape, *self.row], self.type_name, ids.device)

    def rows_from(self, data: bytearray) -> Any:
        """Decodes rows from their bytes. NumPy has no bf16, so bf16 rows are widened to f32."""
        if self.type_name == "bfloat16":
            rows = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            rows = np.frombuffer(data, self.type_name)
        return rows.reshape(-1, *self.row)

    def checked_rows(self, ids: Ids, rows: Any) -> Any:
        """Returns `rows`, after checking that their shape matches that of multidimensional `ids`.

        The native module sees only flat ids, so it could not detect a transposed batch.
        """
        if isinstance(rows, list) and not rows and not len(ids.flat):
            return self.empty_rows(ids)
        if len(ids.shape) <= 1:
            return rows
        shape, expected = tuple(getattr(rows, "shape", ())), (*ids.shape, *self.row)
        if len(shape) == len(expected) and shape != expected:
            raise InvalidError(f"key {self.key!r}: expected rows of shape {expected}, got {shape}")
        return rows


def type_name(dtype: Any) -> str:
    """Returns the canonical name of a NumPy or PyTorch type, given the type or a name for it."""
    name = str(dtype).removeprefix("torch.")
    try:
        return (
            name
            if name == "bfloat16"
            else np.dtype(dtype if isinstance(dtype, type) else name).name
        )
    except TypeError as error:
        raise InvalidError(f"dtype: {error}") from error
