"""Tells a replacement which backward passes of its first iteration the job has already ended.

An iteration may have several passes, as with gradient accumulation. The other workers must neither
wait for a pass that the replacement repeats, nor take its gradients for those of a later pass.
"""

from .._native import Series

# A *mark* is a number that says how far a worker has come. Its bits above this shift hold the
# iteration. The bits below count two for each pass: the even value says that the pass has been
# averaged, and the following odd value that it has also been discarded.
_ITERATION_SHIFT = 24


class Passes:
    """Counts this worker's backward passes as marks, and compares them with the job's.

    Every `Ending` carries a mark. The servers keep the leader's latest, and give it to a
    replacement.
    """

    def __init__(self, series: Series) -> None:
        self._series = series
        # The marks of this worker's latest pass and of its latest `Ending`.
        self._latest = self._ended = 0

    def count(self, iteration: int | None) -> None:
        """Counts a pass that has ended. Outside a loop of `steps`, each step is an iteration."""
        previous, self._latest = self._latest, self._next(iteration)
        # If this is the first pass of a new iteration, no pass of that iteration has ended yet.
        if self._latest != previous + 2:
            self._ended = self._latest - 2

    def is_next_over(self, iteration: int | None) -> bool:
        """Returns whether the job had averaged the next pass before this worker joined."""
        return self._was_found(self._next(iteration))

    def mark(self, wish: str) -> int:
        """Records an `Ending` with this wish, and returns the mark that it should carry."""
        if wish in ("interim", "discard"):
            self._ended = self._latest + (wish == "discard")
        return self._ended

    def skips(self, wish: str) -> bool:
        """Returns whether the job had ended the latest pass this way before this worker joined.

        If so, this records the pass as ended, and the caller must not end it again.
        """
        own = self._latest + (wish == "discard")
        if is_over := self._was_found(own):
            self._ended = own
        return is_over

    def _next(self, iteration: int | None) -> int:
        """Returns the mark of the next pass."""
        iteration = self._series.number() if iteration is None else iteration
        is_same = self._latest >> _ITERATION_SHIFT == iteration
        return (self._latest if is_same else iteration << _ITERATION_SHIFT) + 2

    def _was_found(self, mark: int) -> bool:
        """Returns whether this worker found the job at or past `mark`, in the same iteration."""
        found = self._series.found_mark()
        return found >> _ITERATION_SHIFT == mark >> _ITERATION_SHIFT and found >= mark > 0
