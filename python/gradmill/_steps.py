"""The `Step` that `kv.steps` yields, and the checks that it shares with `optimizer.steps`."""

import operator
from collections.abc import Callable, Iterator
from typing import SupportsFloat

from ._errors import InvalidError
from ._native import Series


class Step:
    """One iteration of `steps`.

    Attributes:
        number: The step's number. It counts from 0, and continues from the checkpoint's after a
            `load`. Schedules get it as their round.
    """

    def __init__(
        self,
        number: int,
        end: Callable[[int, float | None], object],
        series: Series,
        num_parts: int | None,
    ) -> None:
        """`end(number, scale)` commits the step, or skips it if `scale` is None."""
        self.number, self._end, self._series, self._num_parts = number, end, series, num_parts
        self._has_begun_parts = False
        self._totals: dict[str, float] | None = None

    def parts(self) -> Iterator[int]:
        """Yields the numbers of the parts that this worker is to run.

        These may include the parts of a lost worker, and there may be none. The iterator ends once
        the servers have every part of the step. Make all of the step's pushes inside this loop.
        """
        if self._num_parts is None:
            raise InvalidError("this step has no parts; give steps their number, as in parts=8")
        if self._has_begun_parts or self._series.number() != self.number:
            raise InvalidError(f"the parts of step {self.number} can be run only once")
        self._has_begun_parts = True
        return self._run_parts()

    def _run_parts(self) -> Iterator[int]:
        yield from iter(self._series.next_part, None)
        self._totals = self._series.totals()[0]

    def add(self, **figures: SupportsFloat) -> None:
        """Adds to named figures of the running part, as in `step.add(loss=loss, tokens=512)`."""
        for name, value in figures.items():
            self._series.add_figure(name, as_number(name, value))

    @property
    def totals(self) -> dict[str, float]:
        """Each figure, summed over all parts of the step. The sums are the same on every worker."""
        if self._totals is None:
            raise InvalidError("totals are known once the loop over step.parts() has ended")
        return self._totals

    def commit(self, *, scale: float = 1.0) -> None:
        """Waits for the other workers, and applies the step. Later pulls give the new values.

        `scale` multiplies the gradients of all optimizers. If the step cannot be applied to one
        key, it is applied to none, and a `RoundError` names that key.
        """
        if scale is None:
            raise InvalidError("scale is a number; to change nothing, call step.skip()")
        self._end(self.number, scale)

    def skip(self) -> None:
        """Ends the step without changing anything."""
        self._end(self.number, None)

    def __repr__(self) -> str:
        return f"<Step {self.number}>"


def checked_total(total: int) -> int:
    try:
        if 0 <= operator.index(total) < 2**63:
            return operator.index(total)
    except TypeError:
        pass
    raise InvalidError(f"the total of steps is a whole number from 0, not {total!r}")


def checked_parts(parts: int | None) -> int | None:
    try:
        if parts is None or 1 <= operator.index(parts) < 2**32:
            return None if parts is None else operator.index(parts)
    except TypeError:
        pass
    raise InvalidError(f"parts is a whole number from 1, not {parts!r}")


def as_number(name: str, value: SupportsFloat) -> float:
    try:
        # PyTorch warns when `float` gets a tensor that has a gradient.
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidError(f"{name} must be one number: {error}") from error
