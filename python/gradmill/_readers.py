"""Read-only access to a running job, to one version of it, or to a checkpoint."""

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

    A reader has no rank. The job never waits for it, and is not affected when it closes. Within one
    call, all keys that are trained in steps come from the same step, and each other key that has
    rounds comes from a single round. Once the job is over, calls raise `FinishedError` or
    `JobError`.
    """

    def __init__(self, native: _native.Store, *, reconnects: bool = False) -> None:
        super().__init__(native)
        self._reconnects = reconnects

    def snapshot(self, *, after: int | None = None, timeout: float | None = None) -> "Snapshot":
        """Takes a snapshot of the current version, so that several calls can read the same one.

        Close the snapshot afterwards, or use it in a `with` block. If `after` is given, this first
        waits until the job is past that step, and raises `NoNewVersionError` if that takes more
        than `timeout` seconds.
        """
        timeout = None if timeout == math.inf else timeout
        return Snapshot(self._read(lambda: _native.snapshot(self._native, after, timeout)), self)

    def close(self) -> None:
        """Closes the reader."""
        self._native.close()

    def _read(self, call: Callable[[], T]) -> T:
        while True:
            native = self._native
            try:
                return call()
            except Error:
                if not self._reconnects or not _native.has_lost_job(native):
                    raise
            next_store = _native.connect_to_next_job(native)
            # Another thread may already have switched to the next job.
            if self._native is native:
                self._native, self._specs = next_store, {}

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

    Until the snapshot is closed, the servers keep the old values that training replaces. If a
    server has no room for them, or if a shard moves or loses its server, calls raise
    `SnapshotError`.

    Attributes:
        step: The number of steps that the job had taken. For a job that does not train in steps,
            the largest number of rounds of any key.
    """

    def __init__(self, native: _native.Store, source: Reader | None) -> None:
        super().__init__(native)
        # The reader whose connections this snapshot uses, or None for a checkpoint. A snapshot of a
        # snapshot uses the same reader.
        self._source: Reader | None = source._source if isinstance(source, Snapshot) else source
        self.step: int = _native.step_of(native)

    def close(self) -> None:
        """Closes the snapshot, so that the servers can free its version."""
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
