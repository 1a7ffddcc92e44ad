"""Normalizes arguments that may be either one key or array, or a list of them."""

from collections.abc import Iterable, Iterator, Sequence, ValuesView
from typing import Any

import numpy as np

Key = str | int
# One key, or a list of them.
Keys = Key | Iterable[Key]
# A NumPy array, a tensor, a DLPack or buffer object, a number, or a list of them.
Arrays = Any
# One number for all keys of a call, or one for each.
Priority = int | Sequence[int]

_LISTS = (list, tuple, ValuesView, Iterator)


def is_one(key: object) -> bool:
    """Returns whether `key` is a single key rather than a list of keys.

    An array or tensor with no dimensions counts as a single key, although its type is iterable.
    """
    if type(key) in (str, int):
        return True
    is_list = isinstance(key, Iterable) and not isinstance(key, str | bytes)
    return not is_list or getattr(key, "ndim", 1) == 0


def key_list(key: Any) -> list[Any]:
    return key if type(key) is list else [key] if is_one(key) else list(key)


def optional_keys(keys: Keys | None) -> list[Any] | None:
    return None if keys is None else key_list(keys)


def array_list(value: Arrays) -> list[Any]:
    if type(value) is list:
        return value
    is_list = type(value) is not np.ndarray and isinstance(value, _LISTS)
    return list(value) if is_list else [value]
