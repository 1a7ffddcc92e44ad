"""A few numbers that workers add up in a backward pass, beside their gradients."""

import numpy as np

from .._errors import NoGradientError
from .._native import Series
from .._store import KVStore
from ._memory import Array


class SharedSum:
    """A hidden key that is never updated, and is used only for the sum of its pushes.

    As with `.grad`, a worker can read the sum without the others making the same call.
    """

    def __init__(self, kv: KVStore, key: str, size: int) -> None:
        self._key, self._size = key, size
        kv.init(key, np.zeros(size, np.float64), optimizer=None)
        kv.set_compression(None, keys=key)

    def add(self, series: Series, numbers: Array) -> None:
        series.push([self._key], [numbers.astype(np.float64)], 1.0)

    def read(self, series: Series, *, is_current: bool) -> Array:
        """Returns the sum of the open step or of the last one, or zeros if nobody has added."""
        total = np.zeros(self._size, np.float64)
        try:
            series.read_sums([self._key], [total], is_current)
        except NoGradientError:
            # Some slices may have been written before the error.
            total[:] = 0
        return total
