"""Lets gradients wait for their device on a thread, so that backward does not."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._native import Calling, Series


class Sender:
    """Makes calls on a series in the order in which it gets them."""

    def __init__(self, series: Series) -> None:
        self._series = series
        # Its thread starts with the first call that has to wait.
        self._thread = ThreadPoolExecutor(1, "gradmill-sender", Calling.mark_helper_thread)
        self._queued: deque[Future[None]] = deque()

    @property
    def series(self) -> Series:
        """For a call that comes after all earlier ones. It raises their errors."""
        self.flush()
        return self._series

    def flush(self) -> None:
        while self._queued:
            self._queued[0].exception()
            self._queued.popleft().result()

    def after(self, events: list[Any], call: Callable[[Series], object]) -> None:
        """Makes the call once the devices have reached these events, and does not wait for them."""
        series = self._series

        def run() -> None:
            for event in events:
                event.synchronize()
            call(series)

        if events or self._queued:
            self._queued.append(self._thread.submit(run))
        else:
            run()
