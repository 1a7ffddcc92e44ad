"""Times the steps of a node in a benchmark job."""

import statistics
import time
from collections.abc import Callable


def measure(step: Callable[[int], object], rank: int, timed: int, untimed: int = 3) -> None:
    """Calls `step` with each step's number. Rank 0 prints the median step in milliseconds."""
    seconds = []
    for number in range(untimed + timed):
        start = time.perf_counter()
        step(number)
        seconds.append(time.perf_counter() - start)
    if rank == 0:
        print(1000 * statistics.median(seconds[untimed:]), flush=True)
