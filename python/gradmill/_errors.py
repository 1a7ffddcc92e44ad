"""The exceptions that gradmill raises, from Python and from the native module.

Each public class sets `__module__`, so that tracebacks show its public name.
"""


class Error(Exception):
    """The base class of all of gradmill's exceptions."""

    __module__ = "gradmill"


class InvalidError(Error, ValueError):
    """An argument, a setting or the call itself is invalid. Nothing was changed."""

    __module__ = "gradmill"


class NoGradientError(InvalidError):
    """The servers have no sum of a key's gradients for the step that was asked about."""


class RoundError(Error):
    """A round was skipped, but the job goes on.

    The push has used up this worker's turn in the round, and the outputs hold valid weights.
    """

    __module__ = "gradmill"


class NotFiniteError(RoundError):
    """A round was skipped because a gradient held a NaN or an infinity."""

    __module__ = "gradmill"


class TableFullError(RoundError):
    """A server had no room for new rows. The rest of the round or step has taken effect.

    Attributes:
        rows: The number of rows that were left out.
    """

    __module__ = "gradmill"

    def __init__(self, message: str, rows: int = 0) -> None:
        super().__init__(message)
        self.rows = rows


class CheckpointError(Error):
    """A `save` or `load` failed on all workers. No key and no earlier checkpoint has changed."""

    __module__ = "gradmill"


class NoCheckpointError(CheckpointError):
    """There is no checkpoint of that name, or none at all."""

    __module__ = "gradmill"


class SnapshotError(Error):
    """The servers no longer have a snapshot's version. Training goes on, so take a new snapshot."""

    __module__ = "gradmill"


class NoNewVersionError(Error, TimeoutError):
    """A wait for the next version has timed out."""

    __module__ = "gradmill"


class JobError(Error):
    """The job has failed. Every later call fails the same way."""

    __module__ = "gradmill"


class FinishedError(Error):
    """The job has finished cleanly, and a reader has nothing left to read."""

    __module__ = "gradmill"


def reason_text(reason: object) -> str:
    """Formats the reason for an abort, for the other nodes. The text is always valid UTF-8."""
    text = (
        f"{type(reason).__name__}: {reason}" if isinstance(reason, BaseException) else str(reason)
    )
    return text.removesuffix(": ").encode(errors="backslashreplace").decode()
