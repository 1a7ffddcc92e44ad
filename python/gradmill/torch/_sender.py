"""Waits for device-to-host copies on a separate thread, so that backward does not block on them."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._native import Calling, Series


class Sender:
    """Makes calls on a series in the order in which they were submitted."""

    def __init__(self, series: Series) -> None:
        self._series = series
        # The executor starts its thread only when the first call has to wait.
        self._thread = ThreadPoolExecutor(1, "gradmill-sender", Calling.mark_helper_thread)
        self._queued: deque[Future[None]] = deque()

    @property
    def series(self) -> Series:
        """The series, once all queued calls have finished. Reading this raises their errors."""
        self.flush()
        return self._series

    def flush(self) -> None:
        while self._queued:
            # Wait before removing the call, so that it stays queued if Ctrl-C interrupts the wait.
            self._queued[0].exception()
            self._queued.popleft().result()

    def after(self, events: list[Any], call: Callable[[Series], object]) -> None:
        """Makes the call once the devices have reached `events`, without waiting for them here."""
        series = self._series

        def run() -> None:
            for event in events:
                event.synchronize()
            call(series)

        if events or self._queued:
            self._queued.append(self._thread.submit(run))
        else:
            run()
