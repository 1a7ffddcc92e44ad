"""One key or array, or a list of them."""

from collections.abc import Iterable, Iterator, ValuesView
from typing import Any

Key = str | int
# One key, or a list of them.
Keys = Key | Iterable[Key]
# A NumPy array, a tensor, a DLPack or buffer object, a number, or a list of them.
Arrays = Any


def is_one(key: object) -> bool:
    """An array or tensor with no dimension passes for iterable, but is one key."""
    is_list = isinstance(key, Iterable) and not isinstance(key, str | bytes)
    return not is_list or getattr(key, "ndim", 1) == 0


def key_list(key: Any) -> list[Any]:
    return key if type(key) is list else [key] if is_one(key) else list(key)


def optional_keys(keys: Keys | None) -> list[Any] | None:
    return None if keys is None else key_list(keys)


def array_list(value: Arrays) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | ValuesView | Iterator) else [value]
