"""Runs a loop of steps, and hands its state over to the workers that join it.

In a job that continues without lost workers, a newcomer starts with the next iteration. A live
worker, its *donor*, sends it the whole state at that point.

In a job that waits, a replacement repeats the iteration that its predecessor had begun. It finds
the small state in the *bookmark* that every worker leaves on the servers in each iteration. Large
state would cost too much to bookmark, so the replacement asks a donor for *letters*: one with the
state before the iteration, one after each commit of a local update, and one at the iteration's end.
Donors answer these requests while they are blocked in a call of the store.
"""

import math
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any, Protocol, runtime_checkable

from . import _generators, _native
from ._encoding import decode, encode
from ._errors import InvalidError, JobError

# An object whose encoded state has ever exceeded this size is left out of bookmarks from then on.
_MOST_BOOKMARKED_BYTES = 64 << 10

# The native function that begins an iteration. It takes a tuple of the loop's total, its number of
# parts and whether this is its first call, and a function that encodes the loop's state. It returns
# the step's number (None at the end of the loop), whether this worker has just joined the job, and
# the state that this worker was given.
Begin = Callable[
    [tuple[int, int | None, bool], Callable[[bool], bytes]], tuple[int | None, bool, bytes | None]
]


@runtime_checkable
class Stateful(Protocol):
    """An object that may be listed in the `state=` argument of `steps`."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Models:
    """The state that a framework adds to a loop. This base class, for `kv.steps`, adds none."""

    # Whether the workers hold weights and optimizer state that the servers do not.
    are_local = False

    def settings(self) -> Any:
        """Returns the state that is small enough for a bookmark, such as learning rates."""

    def arrive(self, settings: Any) -> None:
        """In a newcomer, applies `settings` if it is given, and fetches what the servers hold."""

    def local_state(self, before: int | None = None) -> Any:
        """Returns the state that only workers hold.

        If `before` is given, this is the state as it was before that iteration.
        """

    def load_local_state(self, state: Any) -> None:
        """Loads what a donor's `local_state` returned."""

    def answer_on_commit(self, number: int) -> Any:
        """Returns the letter of the stage "committed", or None if that commit has yet to happen."""

    def set_behind(self, is_behind: bool) -> None:
        """Sets whether this worker is a replacement that is repeating an iteration.

        Such a worker takes its local state from a donor's letters.
        """


class Handover:
    """Runs one loop of steps, both as a donor and as a newcomer.

    The store keeps the latest instance alive, so that it can answer replacements after the loop has
    ended.
    """

    def __init__(self, native: _native.Store, objects: list[Stateful], models: Models) -> None:
        self._native, self._objects, self._models = native, objects, models
        self._thread = threading.get_ident()
        # The iteration that this worker is in or is about to begin, or infinity after the loop.
        self._number: float = -1
        # The indices of the objects that are too large for a bookmark.
        self._large: set[int] = set()
        # In a newcomer, the indices of the objects whose state has to come from letters.
        self._lacking: set[int] = set()
        self._is_behind = self._is_answering = False

    def iterations(
        self, series: _native.Series, begin: Begin, total: int, parts: int | None
    ) -> Generator[int, None, None]:
        """Yields the number of each step. The caller must end a step before asking for the next."""
        is_new, native = True, self._native
        if native.survives_worker_loss():
            # Encode the state once, so that an object that cannot be sent raises an error at once
            # rather than when the first newcomer arrives.
            self._bookmarked_objects()
            _LIVE.add(self)
        try:
            while True:
                self._number = known = series.number()
                if native.waits_for_replacements:
                    self.answer()
                number, has_arrived, state = begin((total, parts, is_new), self._save)
                is_new, self._number = False, series.number()
                if has_arrived:
                    self._arrive(decode(state) if state else {}, known)
                if number is None:
                    return
                yield number
                if self._is_behind and not self._take_letter("ended", number):
                    raise self._no_donor()
                self._set_behind(False)
        finally:
            self._number = math.inf
            self._set_behind(False)
            if not is_new and native.is_open():
                native.end_loop()

    # The donor's side.

    def _save(self, is_whole: bool) -> bytes:
        """Encodes the whole state for a newcomer if `is_whole` is set, and otherwise a bookmark."""
        state = {"settings": self._models.settings()}
        if is_whole:
            return encode(state | self._letter())
        return encode(state | {"objects": self._bookmarked_objects(), "rng": _generators.capture()})

    def _bookmarked_objects(self) -> dict[int, Any]:
        """Returns the states of the small objects by index, and records which are too large."""
        states = {
            index: each.state_dict()
            for index, each in enumerate(self._objects)
            if index not in self._large
        }
        self._large |= {
            i for i, each in states.items() if len(encode(each)) > _MOST_BOOKMARKED_BYTES
        }
        return {index: each for index, each in states.items() if index not in self._large}

    def _letter(self, before: int | None = None) -> dict[str, Any]:
        """Returns the state of all objects, and the models' local state."""
        objects = {index: each.state_dict() for index, each in enumerate(self._objects)}
        return {"objects": objects, "local": self._models.local_state(before)}

    def answer(self) -> None:
        """Sends each letter that a replacement has asked for, once this worker has its contents."""
        if self._is_answering or not self._is_script_waiting() or not self._native.is_open():
            return
        self._is_answering = True
        try:
            for stage, number in _native.wanted_letters(self._native):
                if self._is_behind:
                    # This worker is catching up itself. An empty letter declines the request.
                    _native.post_letter(self._native, stage, number, b"")
                elif (letter := self._letter_for(stage, number)) is not None:
                    _native.post_letter(self._native, stage, number, encode(letter))
        finally:
            self._is_answering = False

    def _letter_for(self, stage: str, number: int) -> Any:
        """Returns the letter for a stage of a step, or None if this worker is not that far yet."""
        if stage == "committed":
            return self._models.answer_on_commit(number)
        # In async mode each worker counts its own steps, so their numbers cannot be compared.
        is_due = self._number >= number + (stage == "ended") or self._native.default_mode == "async"
        return self._letter(number if stage == "before" else None) if is_due else None

    def _is_script_waiting(self) -> bool:
        """Returns whether this thread is running the script, so that the state cannot change.

        That is the loop's own thread, or a thread on which autograd runs backward.
        """
        torch = sys.modules.get("torch")
        is_in_backward = torch is not None and torch._C._current_graph_task_id() != -1
        return is_in_backward or threading.get_ident() == self._thread

    # The newcomer's side.

    def _arrive(self, state: dict[str, Any], known: int) -> None:
        """Loads the state that this newcomer was given, and asks a donor for the rest.

        `known` is the step that the script's own setup has reached, for example by loading a
        checkpoint. If the job is at that step, this worker can do without a donor.
        """
        self._lacking = set(range(len(self._objects)))
        self._set_behind(self._native.waits_for_replacements)
        self._models.arrive(state.get("settings"))
        self._load(state)
        self._lacking -= state.get("objects", {}).keys()
        if "rng" in state:
            _generators.restore(state["rng"])
        lacks = bool(self._lacking) or (self._models.are_local and "local" not in state)
        if lacks and self._is_behind and self._take_letter("before", int(self._number)):
            return
        self._set_behind(False)
        if lacks and self._number != known:
            raise self._no_donor()

    def _take_letter(self, stage: str, number: int) -> bool:
        """Asks the donors for a letter and loads it. Returns whether any donor sent one."""
        letter = _native.ask_donors(self._native, stage, number)
        if letter is not None:
            self._load(decode(letter))
        return letter is not None

    def _load(self, state: dict[str, Any]) -> None:
        objects = state.get("objects", {})
        if any(index >= len(self._objects) for index in objects):
            raise InvalidError("the job's loop has more objects in state= than this worker's")
        if state.get("local") is not None:
            self._models.load_local_state(state["local"])
        for index in sorted(self._lacking & objects.keys()):
            self._objects[index].load_state_dict(objects[index])

    def _set_behind(self, is_behind: bool) -> None:
        if is_behind != self._is_behind:
            self._is_behind = is_behind
            self._models.set_behind(is_behind)

    def _no_donor(self) -> JobError:
        """Returns the error for state that no remaining worker has."""
        names = [f"the {type(self._objects[index]).__name__}" for index in sorted(self._lacking)]
        lost = " and ".join(names) or "the model and the optimizer"
        return JobError(
            f"no worker is left that has the state of {lost}; start the job again from a checkpoint"
        )


def checked_objects(state: Iterable[Stateful]) -> list[Stateful]:
    """Validates the `state=` argument of `steps`, and returns it as a list."""
    if isinstance(state, Stateful) or not isinstance(state, Iterable):
        raise InvalidError(f"state is a list of objects, not a {type(state).__name__}")
    objects = list(state)
    for each in objects:
        if not isinstance(each, Stateful):
            raise InvalidError(
                f"a {type(each).__name__} cannot be in state=, as it lacks state_dict() or "
                "load_state_dict()"
            )
    return objects


# The loops that may be asked for letters. Threads that wait for a store answer for them regularly.
_LIVE: weakref.WeakSet[Handover] = weakref.WeakSet()


def _answer_all() -> None:
    for handover in list(_LIVE):
        handover.answer()


_native.while_waiting(_answer_all)
