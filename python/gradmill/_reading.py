"""The verbs that read, which are all that a `Reader` has."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _native, _rows
from ._arguments import Arrays, Key, Keys, Priority, array_list, is_one, key_list
from ._arrays import Maker, empty
from ._errors import InvalidError

Missing = Literal["init", "zeros"]

T = TypeVar("T")


class Handle:
    """What the `_async` methods return. Leave the call's arrays alone until `wait` has returned."""

    def __init__(self, native: _native.Handle, result: Arrays) -> None:
        self._native = native
        self._result = result
        self._waiting = threading.Lock()

    def wait(self) -> Arrays:
        """Waits for the call, and returns its outputs. An error of the call is raised once."""
        with self._waiting:
            self._native.wait()
        return self._result


class Reads:
    """What a store and a reader have in common."""

    def __init__(self, native: _native.Store) -> None:
        if not isinstance(native, _native.Store):
            raise InvalidError("gradmill.create opens a store, and gradmill.connect a reader")
        self._native = native
        self._creator = threading.current_thread().name
        self._specs: dict[Key, _rows.Spec] = {}
        self._makers: dict[Key, Maker] = {}

    @property
    def num_workers(self) -> int:
        """The workers that the job started with or, if it may grow or has parts, of this step."""
        return self._native.num_workers

    @property
    def num_servers(self) -> int:
        """The number of servers."""
        return self._native.num_servers

    @property
    def transport(self) -> str:
        """How tensors travel to the servers that have answered: "shm", "grpc" or "mixed"."""
        return self._native.transport()

    def keys(self) -> list[Key]:
        """The keys and tables that can be read by now, sorted."""
        return self._read(lambda: self._native.keys())

    def pull(self, key: Keys, out: Arrays = None, *, priority: Priority = 0) -> Arrays:
        """Reads the keys, after all of this worker's earlier pushes have taken effect."""
        keys, outs, result = self._outputs(key, out)
        self._read(lambda: self._native.exchange(keys, None, outs, (priority, 1.0)))
        return result

    def pull_async(self, key: Keys, out: Arrays = None, *, priority: Priority = 0) -> Handle:
        """As `pull`, without waiting."""
        keys, outs, result = self._outputs(key, out)
        started = self._read(lambda: self._native.exchange_async(keys, None, outs, (priority, 1.0)))
        return Handle(started, result)

    def pull_rows(
        self,
        key: Keys,
        ids: Arrays,
        out: Arrays = None,
        *,
        priority: Priority = 0,
        missing: Missing = "init",
    ) -> Arrays:
        """Reads rows, after all of this worker's earlier pushes have taken effect.

        The rows of an ordinary key are the indices of its first dimension. `ids` are integers in
        any shape, and the rows come in that shape: as a tensor if `ids` is one, and otherwise as a
        NumPy array. A list of keys takes a list of ids, and costs one round trip.

        An id that has no row in its table gives its initial one, or with `missing="zeros"` those.
        """
        return self._read(
            lambda: self.pull_rows_async(key, ids, out, priority=priority, missing=missing).wait()
        )

    def pull_rows_async(
        self,
        key: Keys,
        ids: Arrays,
        out: Arrays = None,
        *,
        priority: Priority = 0,
        missing: Missing = "init",
    ) -> Handle:
        """As `pull_rows`, without waiting. It does not see the pushes that come after it."""
        keys, lists = key_list(key), _rows.id_lists(key, ids)
        if out is None:
            pairs = zip(self._describe(keys), lists, strict=True)
            outs = [spec.empty_rows(its_ids) for spec, its_ids in pairs]
            out = outs[0] if is_one(key) else outs
        flat = [each.flat for each in lists]
        return Handle(
            self._native.pull_rows(keys, flat, array_list(out), (priority, 1.0), missing), out
        )

    def count_rows(self, key: Key) -> int:
        """How many rows a table has. An id that has only been read, or not admitted, has none."""
        return self._read(lambda: _native.count_rows(self._native, key))

    def scan_rows(self, key: Key) -> Iterator[tuple[NDArray[np.uint64], NDArray[Any]]]:
        """All ids of a table with their rows, in batches of about 1 MiB and in no particular order.

        Training may go on. A row that stays throughout comes once, as it is when its batch is read.
        A snapshot gives the rows of its version.
        """
        # A cursor holds for one job.
        self.count_rows(key)
        native = self._native
        cursor: int | None = 0
        while cursor is not None:
            ids, rows, cursor = _native.scan_rows(native, key, cursor)
            if ids:
                yield np.frombuffer(ids, np.uint64), self._describe([key])[0].rows_from(rows)

    def __reduce__(self) -> NoReturn:
        raise InvalidError("a store cannot be copied or pickled; each process opens its own")

    def _read(self, call: Callable[[], T]) -> T:
        """Makes a call that a reader may make again, on the job that has followed its own."""
        return call()

    def _describe(self, keys: list[Any]) -> list[_rows.Spec]:
        """Raises unless all the keys exist."""
        if all(type(key) in (str, int) and key in self._specs for key in keys):
            return [self._specs[key] for key in keys]
        specs = [_rows.Spec(*each) for each in self._read(lambda: self._native.describe(keys))]
        self._specs.update((spec.key, spec) for spec in specs)
        return specs

    def _outputs(self, key: Keys, out: Arrays) -> tuple[list[Any], list[Any], Arrays]:
        """The keys, their outputs, and what the call returns."""
        keys = key_list(key)
        if out is not None:
            return keys, array_list(out), out
        outs = [self._make(spec) for spec in self._describe(keys)]
        return keys, outs, outs[0] if is_one(key) else outs

    def _make(self, spec: _rows.Spec) -> Any:
        if spec.is_table:
            raise InvalidError(
                f"key {spec.key!r} is a table; use pull_rows, push_rows and set_rows"
            )
        maker = self._makers.get(spec.key)
        return maker() if maker else empty(spec.key, spec.shape, spec.type_name, device=None)
