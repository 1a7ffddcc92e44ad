"""Makes all workers fail together if one cannot prepare a save or a load."""

from typing import Self

from . import _native
from ._errors import CheckpointError

_FAILED = 0


class RollCall:
    """A block that every worker runs before a save or a load. If it raises on one, all raise."""

    def __init__(self, native: _native.Store) -> None:
        self._native = native
        # The block may set this to a 32-bit checksum, which the workers then compare.
        self.checksum = 0
        # After the block, whether all workers have had the same checksum.
        self.is_unanimous = True
        # After the block, whether this worker is the one that acts for all.
        self.is_first = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        native = self._native
        if error is not None:
            # The others wait to hear whether this worker can take part.
            if isinstance(error, Exception):
                native.share(_FAILED)
            return
        # Adding 1 keeps every checksum apart from a failure.
        answers = dict(native.share(self.checksum + 1))
        if unable := [rank for rank, answer in answers.items() if answer == _FAILED]:
            raise CheckpointError(f"worker {unable[0]} cannot save or load now; see its own error")
        self.is_unanimous = len(set(answers.values())) == 1
        # The lowest rank acts, unless it is a newcomer that is repeating a save or load that the
        # job has already made.
        self.is_first = min(answers) == native.rank and not native.is_behind_job()
