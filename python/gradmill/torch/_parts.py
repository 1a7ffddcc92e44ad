"""An iteration of `optimizer.steps`, and its parts."""

import math
from collections.abc import Callable, Iterator
from typing import SupportsFloat

import torch
from torch import Tensor

from .. import _generators, _steps
from .._encoding import decode, encode
from .._errors import InvalidError
from .._native import Calling
from ._averaging import Averaging

# The name of the hidden figure that sums the parts' weights.
_WEIGHT = "#weight"


class Step(_steps.Step):
    """One iteration of `optimizer.steps`.

    Each of its parts starts with no gradients, with the buffers that the step started from, and
    with random generators that are seeded by step and part. After the last, `.grad` is the mean
    over all parts, and the buffers are those that part 0 has left.
    """

    def __init__(
        self,
        number: int,
        end: Callable[[int, float | None], object],
        replica: Averaging,
        num_parts: int | None,
        seed: int,
    ) -> None:
        super().__init__(number, end, replica.sender.series, num_parts)
        self._replica, self._seed = replica, seed
        # The weight of the running part, or None if no part is running.
        self._weight: float | None = None
        if num_parts is not None:
            _generators.seed(seed, number, "before")

    def weigh(self, weight: SupportsFloat) -> None:
        """Gives the running part this weight in the mean, such as its number of tokens."""
        number = _steps.as_number("a part's weight", weight)
        if not 0 <= number < math.inf:
            raise InvalidError(f"the weight of a part must be 0 or more, not {number}")
        if self._weight is None:
            raise InvalidError("a weight belongs to a part; give it inside step.parts()")
        self._weight = number

    def _run_parts(self) -> Iterator[int]:
        replica, series, count = self._replica, self._series, self._num_parts or 1
        with replica.running_parts():
            at_start = {name: each.clone() for name, each in replica.named_buffers().items()}
            for part in iter(series.next_part, None):
                _assign(replica.named_buffers(), at_start)
                _generators.seed(self._seed, self.number, part)
                self._weight = 1.0
                yield part
                weight, self._weight = self._weight, None
                series.add_figure(_WEIGHT, weight)
                if part == 0:
                    series.attach(encode(replica.named_buffers()))
                replica.send_part(weight / count)
        totals, buffers = series.totals()
        _assign(replica.named_buffers(), decode(buffers))
        _generators.seed(self._seed, self.number, "after")
        total_weight = totals.pop(_WEIGHT)
        with Calling("step.parts"):
            replica.finish_parts(count / total_weight if total_weight else 1.0)
        self._totals = totals


@torch.no_grad()
def _assign(buffers: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    """Copies `values` to the buffers of the same names, and resizes those whose shape differs."""
    for name in buffers.keys() & values.keys():
        if buffers[name].shape == values[name].shape:
            buffers[name].data.copy_(values[name])
        else:
            buffers[name].data = values[name].to(buffers[name].device, copy=True)
