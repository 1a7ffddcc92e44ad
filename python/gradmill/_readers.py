"""Stores that only read: a running job, one version of it, or a checkpoint."""

import math
from collections.abc import Callable
from types import TracebackType
from typing import Self, TypeVar

from . import _native
from ._arguments import Key
from ._errors import Error, JobError, SnapshotError
from ._reading import Reads

T = TypeVar("T")


class Reader(Reads):
    """Reads a running job from outside, or a checkpoint. `connect` and `open_checkpoint` open one.

    It has no rank and holds up nothing, and the job does not notice its end. Each call reads one
    step of all that trains in steps, and one round of any other key that has rounds. Once the job
    is over, calls raise `FinishedError` or `JobError`.
    """

    def __init__(self, native: _native.Store, *, reconnects: bool = False) -> None:
        super().__init__(native)
        self._reconnects = reconnects

    def snapshot(self, *, after: int | None = None, timeout: float | None = None) -> "Snapshot":
        """The present version, for as many calls as are made on it. Close it, or use `with`.

        With `after`, it first waits until the job is past that step. It raises `NoNewVersionError`
        if that takes more than `timeout` seconds.
        """
        timeout = None if timeout == math.inf else timeout
        return Snapshot(self._read(lambda: _native.snapshot(self._native, after, timeout)), self)

    def close(self) -> None:
        """Hangs up."""
        self._native.close()

    def _read(self, call: Callable[[], T]) -> T:
        while True:
            native = self._native
            try:
                return call()
            except Error:
                if not self._reconnects or not _native.has_lost_job(native):
                    raise
            successor = _native.successor(native)
            # Another thread may have been first.
            if self._native is native:
                self._native, self._specs = successor, {}

    def __contains__(self, key: Key) -> bool:
        return key in self._specs or key in self.keys()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Reader of a job of {self.num_workers} workers>"


class Snapshot(Reader):
    """One version of a job's keys and tables. `Reader.snapshot` takes one.

    The servers keep what training replaces until it is closed. If one has no room for that, or a
    shard moves or loses its server, calls raise `SnapshotError`.

    Attributes:
        step: How many steps the job had taken. If it takes none, the most rounds of any key.
    """

    def __init__(self, native: _native.Store, source: Reader | None) -> None:
        super().__init__(native)
        # It uses the connections of the reader that all snapshots before it have come from.
        self._source: Reader | None = source._source if isinstance(source, Snapshot) else source
        self.step: int = _native.step_of(native)

    def close(self) -> None:
        """Lets the servers forget the version."""
        super().close()

    def _read(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except JobError as error:
            if self._source is not None and self._source._reconnects:
                raise SnapshotError(f"the snapshot is gone, as {error}; take a new one") from error
            raise

    def __repr__(self) -> str:
        return f"<Snapshot of step {self.step}>"
