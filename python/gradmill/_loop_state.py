"""Carries the objects in the `state=` argument of `steps` through checkpoints."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from . import _native
from ._encoding import checksum, decode, encode
from ._handover import Stateful
from ._roll_call import RollCall

# The name of the loop's entry, which is the first in a checkpoint's attachment.
_ENTRY = "#loop"

# How an attachment with that entry begins. Others are not decoded, as they may need PyTorch.
_START = encode({_ENTRY: None}).partition(b"null")[0]


class Entries(NamedTuple):
    """Entries for a checkpoint's attachment."""

    by_name: dict[str, Any]
    # Whether they differ between workers.
    is_own: bool


class _Loop(NamedTuple):
    series: _native.Series
    total: int
    # The objects, by names such as "StepLR 0" that number the objects of each class.
    objects: dict[str, Stateful]


class LoopState:
    """Remembers a store's latest loop for `save`, and what `load` has found for the next loop."""

    def __init__(self) -> None:
        self._loop: _Loop | None = None
        self._is_running = False
        # The entry of a loaded checkpoint, until a loop takes it.
        self._loaded: dict[str, Any] | None = None

    @contextmanager
    def running(
        self, series: _native.Series, total: int, objects: list[Stateful]
    ) -> Iterator[None]:
        """Wraps a loop, and first restores its objects if it continues the saved loop."""
        self._loop = _Loop(series, total, _by_name(objects))
        if (saved := self._loaded) is not None:
            number = series.number()
            if number == 0 < saved["step"]:
                # This loop has a new optimizer, as when a script loads its best checkpoint and then
                # trains another part of the model.
                self._loaded = None
            # A resumed script also passes through the loops that had ended before the saved one.
            elif number < total or (number, total) == (saved["step"], saved["total"]):
                self._restore()
        self._is_running = True
        try:
            yield
        finally:
            self._is_running = False

    def close(self) -> None:
        """Lets go of the objects, which may refer to the store."""
        self._loop = self._loaded = None

    def entries(self, native: _native.Store) -> Entries:
        """Returns what to put first in an attachment. Every worker calls this."""
        if self._loaded is not None:
            return Entries({_ENTRY: self._loaded}, self._loaded["is_own"])
        if self._loop is None or not self._loop.objects:
            return Entries({}, is_own=False)
        series, total, objects = self._loop
        with RollCall(native) as roll_call:
            states = {name: each.state_dict() for name, each in objects.items()}
            roll_call.checksum = checksum(states)
        is_own = not roll_call.is_unanimous
        entry = {"step": series.number(), "total": total, "is_own": is_own, "states": states}
        return Entries({_ENTRY: entry}, is_own)

    def load(self, attachment: bytes) -> None:
        """Takes the entry of a loaded checkpoint. A loop that is running gets it at once."""
        self._loaded = decode(attachment)[_ENTRY] if attachment.startswith(_START) else None
        if self._loaded is not None and self._is_running:
            self._restore()

    def _restore(self) -> None:
        assert self._loop is not None and self._loaded is not None
        states, self._loaded = self._loaded["states"], None
        for name, each in self._loop.objects.items():
            if name in states:
                each.load_state_dict(states[name])
            else:
                message = f"the checkpoint has no state for the {type(each).__name__} in state="
                warnings.warn(message, stacklevel=4)


def _by_name(objects: list[Stateful]) -> dict[str, Stateful]:
    named: dict[str, Stateful] = {}
    seen: Counter[str] = Counter()
    for each in objects:
        kind = type(each).__name__
        named[f"{kind} {seen[kind]}"] = each
        seen[kind] += 1
    return named
