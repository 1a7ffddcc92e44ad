"""Tells a replacement which backward passes of its first iteration the job has already ended.

An iteration may have several passes, as with gradient accumulation. The other workers must neither
wait for a pass that the replacement repeats, nor take its gradients for those of a later pass.
"""

from .._native import Series

# A mark has the iteration above so many bits. Below them it has two numbers for each pass: the even
# one says that the pass has been averaged, and the odd one that it has been discarded too.
_ITERATION_SHIFT = 24


class Passes:
    """Every ending of a step carries a mark of how far its leader is. The servers keep the last."""

    def __init__(self, series: Series) -> None:
        self._series = series
        # The mark of this worker's latest pass, and that of its latest ending.
        self._latest = self._ended = 0

    def count(self, iteration: int | None) -> None:
        """Call at the end of each pass. Outside a loop of `steps`, each step is an iteration."""
        previous, self._latest = self._latest, self._next(iteration)
        if self._latest != previous + 2:
            self._ended = self._latest - 2

    def is_next_over(self, iteration: int | None) -> bool:
        """Whether the job had averaged the pass that now begins before this worker came."""
        return self._was_found(self._next(iteration))

    def mark(self, wish: str) -> int:
        """Notes an ending with this wish, and returns its mark."""
        if wish in ("interim", "discard"):
            self._ended = self._latest + (wish == "discard")
        return self._ended

    def skips(self, wish: str) -> bool:
        """Whether the job had ended the latest pass with this wish before this worker came."""
        own = self._latest + (wish == "discard")
        if is_over := self._was_found(own):
            self._ended = own
        return is_over

    def _next(self, iteration: int | None) -> int:
        iteration = self._series.number() if iteration is None else iteration
        is_same = self._latest >> _ITERATION_SHIFT == iteration
        return (self._latest if is_same else iteration << _ITERATION_SHIFT) + 2

    def _was_found(self, mark: int) -> bool:
        found = self._series.found_mark()
        return found >> _ITERATION_SHIFT == mark >> _ITERATION_SHIFT and found >= mark > 0
