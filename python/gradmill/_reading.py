"""The methods that read keys and tables, which `KVStore` and `Reader` share."""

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
    """A call in progress, as returned by the `_async` methods.

    Do not read or change the call's arrays until `wait` has returned.
    """

    def __init__(self, native: _native.Handle, result: Arrays) -> None:
        self._native = native
        self._result = result
        self._waiting = threading.Lock()

    def wait(self) -> Arrays:
        """Waits for the call, and returns its outputs. If it failed, the first wait raises."""
        with self._waiting:
            self._native.wait()
        return self._result


class Reads:
    """The base class of `KVStore` and `Reader`."""

    def __init__(self, native: _native.Store) -> None:
        if not isinstance(native, _native.Store):
            raise InvalidError("gradmill.create opens a store, and gradmill.connect a reader")
        self._native = native
        # The name of the thread that opened the store.
        self._creator = threading.current_thread().name
        # Caches the shape and type of each key that has been created or used here.
        self._specs: dict[Key, _rows.Spec] = {}
        # For each key that was created from an array, a function that allocates a result like it.
        self._makers: dict[Key, Maker] = {}

    @property
    def num_workers(self) -> int:
        """The number of workers that the job started with.

        If the job may gain workers, or its steps have parts, this is the number in the current
        step.
        """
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
        """Returns the sorted keys of the tensors and tables that can be read at this moment."""
        return self._read(lambda: self._native.keys())

    def pull(self, key: Keys, out: Arrays = None, *, priority: Priority = 0) -> Arrays:
        """Reads the keys, after all of this worker's earlier pushes have taken effect."""
        keys, outs, result = self._outputs(key, out)
        self._read(lambda: self._native.exchange(keys, None, outs, (priority, 1.0)))
        return result

    def pull_async(self, key: Keys, out: Arrays = None, *, priority: Priority = 0) -> Handle:
        """Starts a `pull`, and returns a handle to wait for."""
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

        For an ordinary key, the ids index its first dimension. `ids` holds integers in any shape,
        and the result has a row in the place of each: as a tensor if `ids` is one, and otherwise as
        a NumPy array. A list of keys takes a list with the ids of each, and costs one round trip.

        An id that has no row in its table gives the row's initial value, or zeros with
        `missing="zeros"`.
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
        """Starts a `pull_rows`, and returns a handle. The result does not include later pushes."""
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
        """Returns the number of rows in a table.

        An id that has only been read, or has not been admitted yet, has no row.
        """
        return self._read(lambda: _native.count_rows(self._native, key))

    def scan_rows(self, key: Key) -> Iterator[tuple[NDArray[np.uint64], NDArray[Any]]]:
        """Yields all ids of a table with their rows, in batches of about 1 MiB and in any order.

        Training may go on meanwhile. A row that exists throughout the scan is yielded exactly once,
        with the value that it has when its batch is read. A snapshot yields the rows of its
        version.
        """
        # A cursor is valid only within one job. This call lets a reader reconnect if its job is
        # over, and the whole scan then stays on that job.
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
        """Runs a read. `Reader` overrides this to repeat the read after it has reconnected."""
        return call()

    def _describe(self, keys: list[Any]) -> list[_rows.Spec]:
        """Returns the spec of each key, from the cache if possible. Raises if a key is unknown."""
        if all(type(key) in (str, int) and key in self._specs for key in keys):
            return [self._specs[key] for key in keys]
        specs = [_rows.Spec(*each) for each in self._read(lambda: self._native.describe(keys))]
        self._specs.update((spec.key, spec) for spec in specs)
        return specs

    def _outputs(self, key: Keys, out: Arrays) -> tuple[list[Any], list[Any], Arrays]:
        """Returns the list of keys, the list of their outputs, and the call's return value."""
        keys = key_list(key)
        if out is not None:
            return keys, array_list(out), out
        outs = [self._make(spec) for spec in self._describe(keys)]
        return keys, outs, outs[0] if is_one(key) else outs

    def _make(self, spec: _rows.Spec) -> Any:
        """Allocates an output for a key, like the array that it was created from, if known."""
        if spec.is_table:
            raise InvalidError(
                f"key {spec.key!r} is a table; use pull_rows, push_rows and set_rows"
            )
        maker = self._makers.get(spec.key)
        return maker() if maker else empty(spec.key, spec.shape, spec.type_name, device=None)
