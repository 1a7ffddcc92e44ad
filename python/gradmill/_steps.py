"""The iterations of `kv.steps` and `optimizer.steps`."""

import operator
from collections.abc import Callable, Iterator
from typing import SupportsFloat

from ._errors import InvalidError
from ._native import Series


class Step:
    """One iteration of `steps`.

    Attributes:
        number: It counts from 0, and goes on from a checkpoint's after a `load`. Schedules see it
            as their round.
    """

    def __init__(
        self,
        number: int,
        end: Callable[[int, float | None], object],
        series: Series,
        num_parts: int | None,
    ) -> None:
        self.number, self._end, self._series, self._num_parts = number, end, series, num_parts
        self._has_begun_parts = False
        self._totals: dict[str, float] | None = None

    def parts(self) -> Iterator[int]:
        """The numbers of the parts that fall to this worker, those of a lost worker too.

        There may be none. It ends once every part of the step is in, and all pushes belong inside.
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
        """Adds to figures of the part that is running, as in `step.add(loss=loss, tokens=512)`."""
        for name, value in figures.items():
            self._series.add_figure(name, as_number(name, value))

    @property
    def totals(self) -> dict[str, float]:
        """Each figure, added up over all parts of the step. It is the same on every worker."""
        if self._totals is None:
            raise InvalidError("totals are known once the loop over step.parts() has ended")
        return self._totals

    def commit(self, *, scale: float = 1.0) -> None:
        """Waits for the other workers, and applies the step. Later pulls give the new values.

        `scale` multiplies the gradients of all optimizers. If any key cannot take the step, none
        does, and a `RoundError` names that key.
        """
        if scale is None:
            raise InvalidError("scale is a number; to change nothing, call step.skip()")
        self._end(self.number, scale)

    def skip(self) -> None:
        """Ends the step, and changes nothing."""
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
