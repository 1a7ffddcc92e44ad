"""Tells a replacement which backward passes of its first iteration the job has already ended.

An iteration may have several passes, as with gradient accumulation. The other workers must neither
wait for a pass that the replacement repeats, nor take its gradients for those of a later pass.

So each `Ending` carries a *mark*, which says how far the worker has come. The servers keep the
leader's latest mark, and give it to a replacement when it joins.
"""

from typing import NamedTuple

from .._native import Series

# The protocol sends a mark as one number, which leaves room for this many passes in an iteration.
_MAX_PASSES = 1 << 23


class Mark(NamedTuple):
    """A point in a worker's training. A later point compares as greater."""

    iteration: int
    # How many backward passes of the iteration have been averaged.
    passes: int = 0
    # Whether the script has then cleared the gradients instead of stepping.
    is_discarded: bool = False

    def encode(self) -> int:
        return (self.iteration * _MAX_PASSES + self.passes) * 2 + self.is_discarded

    @staticmethod
    def decode(number: int) -> "Mark":
        rest, is_discarded = divmod(number, 2)
        iteration, passes = divmod(rest, _MAX_PASSES)
        return Mark(iteration, passes, bool(is_discarded))


# The mark before any pass. It is also the job's mark for a worker that replaces none.
_START = Mark(iteration=0)


class Passes:
    """Counts this worker's backward passes, and compares them with the job's when it joined.

    An `iteration` of None stands for a script with no loop of `steps`. Each of its steps is an
    iteration.
    """

    def __init__(self, series: Series) -> None:
        self._series = series
        self._latest_pass = _START
        # The mark of the latest pass that has been ended, by this worker or before it joined.
        self._ended = _START

    def count(self, iteration: int | None) -> None:
        """Counts a pass whose backward has finished."""
        this_pass = self._next_pass(iteration)
        if this_pass.iteration != self._latest_pass.iteration:
            self._ended = Mark(this_pass.iteration)
        self._latest_pass = this_pass

    def is_next_a_repeat(self, iteration: int | None) -> bool:
        """Returns whether the job had averaged the next pass before this worker joined."""
        return self._had_job_reached(self._next_pass(iteration))

    def mark_ending(self, wish: str) -> Mark:
        """Records an `Ending` with this wish, and returns the mark that it should carry."""
        if wish in ("interim", "discard"):
            self._ended = self._after(wish)
        return self._ended

    def skip_if_repeated(self, wish: str) -> bool:
        """Returns whether the job had ended the latest pass this way before this worker joined.

        If so, this records the pass as ended, and the caller must not end it again.
        """
        mark = self._after(wish)
        if not self._had_job_reached(mark):
            return False
        self._ended = mark
        return True

    def _after(self, wish: str) -> Mark:
        """Returns the mark after the latest pass has been ended with "interim" or "discard"."""
        return self._latest_pass._replace(is_discarded=wish == "discard")

    def _next_pass(self, iteration: int | None) -> Mark:
        if iteration is None:
            iteration = self._series.number()
        if iteration == self._latest_pass.iteration:
            return Mark(iteration, self._latest_pass.passes + 1)
        return Mark(iteration, 1)

    def _had_job_reached(self, mark: Mark) -> bool:
        """Returns whether this worker joined at or past `mark`, in the same iteration."""
        job = Mark.decode(self._series.found_mark())
        return mark != _START and job.iteration == mark.iteration and job >= mark
