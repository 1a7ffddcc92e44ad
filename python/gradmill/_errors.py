"""The exceptions."""


class Error(Exception):
    """Every failure of gradmill."""

    __module__ = "gradmill"


class InvalidError(Error, ValueError):
    """The call, or a setting, makes no sense. Nothing was changed."""

    __module__ = "gradmill"


class RoundError(Error):
    """A round was skipped. The turn is used, outputs hold valid weights, and the job goes on."""

    __module__ = "gradmill"


class NotFiniteError(RoundError):
    """A round was skipped because a gradient held a NaN or an infinity."""

    __module__ = "gradmill"


class TableFullError(RoundError):
    """A server had no room for new rows. All else of the round or step has taken effect.

    Attributes:
        rows: How many were left out.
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
    """The servers no longer have a snapshot's version. Training goes on, so take a new one."""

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
    """What the other nodes are told of an abort. It is valid UTF-8, whatever `reason` holds."""
    text = (
        f"{type(reason).__name__}: {reason}" if isinstance(reason, BaseException) else str(reason)
    )
    return text.removesuffix(": ").encode(errors="backslashreplace").decode()
