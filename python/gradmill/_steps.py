"""The iterations of `kv.steps` and `optimizer.steps`."""

import operator
from collections.abc import Callable

from ._errors import InvalidError


class Step:
    """One iteration of `steps`.

    Attributes:
        number: It counts from 0, and goes on from a checkpoint's after a `load`. Schedules see it
            as their round.
    """

    def __init__(self, number: int, end: Callable[[int, float | None], object]) -> None:
        self.number, self._end = number, end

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
