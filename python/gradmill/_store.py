"""`KVStore`, a worker's interface to the job.

Its methods normalize their arguments and call the native module. `gradmill.torch` takes part in
checkpoints and in `close` through a `Companion`.
"""

import atexit
import sys
import threading
import traceback
import warnings
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from datetime import timedelta
from functools import cached_property
from types import TracebackType
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from . import _hooks, _native, _rows
from ._arguments import Arrays, Key, Keys, Priority, array_list, is_one, key_list, optional_keys
from ._arrays import maker_like, makers_like
from ._encoding import encode
from ._errors import Error, InvalidError, reason_text
from ._handover import Handover, Models, Stateful, checked_objects
from ._loop_state import Entries, LoopState
from ._native import Calling
from ._optimizers import Default, Optimizer, Schedule, native_choice, native_of
from ._reading import Handle, Reads
from ._steps import Step, checked_parts, checked_total

Reduce = Literal["sum", "mean"]


class Attachment(NamedTuple):
    """The state that a checkpoint stores because it does not fit into keys."""

    encoded: bytes
    # Whether the state differs between workers, so that each has to save its own.
    is_own: bool


class Companion(Protocol):
    """A framework's hooks into `save`, `load` and `close`. Every worker makes the same calls."""

    def prepare_save(self, kv: "KVStore", loop: Entries) -> Attachment:
        """Runs before a save, and copies state that only workers hold into keys.

        Returns the attachment, which has the entries of `loop` and then the rest of that state.
        """

    def prepare_load(self, kv: "KVStore", name: str, is_whole: bool, is_strict: bool) -> list[str]:
        """Runs before a load, and creates the keys that it needs.

        Returns the keys that the checkpoint may lack, because the script never asked for them.
        """

    def decode(self, attachment: bytes) -> Any:
        """Decodes an attachment. If this raises, the load is refused and changes nothing."""

    def restore(self, kv: "KVStore", decoded: Any) -> None:
        """Runs after a load.

        `decoded` is None if the checkpoint had no attachment, or if only some keys were loaded.
        """

    def close(self, kv: "KVStore") -> None:
        """Runs before the store leaves the job."""


class Saving:
    """A checkpoint that is being written while training goes on. `save_async` returns one."""

    def __init__(self, native: _native.Saving) -> None:
        self._native = native

    def wait(self) -> None:
        """Waits until the checkpoint is complete and synced to storage, or raises the save's error.

        The save finishes whether or not any worker calls this.
        """
        with Calling("save"):
            self._native.wait()


class KVStore(Reads):
    """One worker's view of the job's keys. `gradmill.create` opens one.

    Wherever a method takes a key and an array, it also takes a list of keys and a list of arrays,
    and then returns a list. Without `out`, a result is a new tensor if the key was created from a
    tensor, and otherwise a new NumPy array.

    A call that is refused changes nothing, and does not use up the worker's turn in a round. Calls
    release the GIL, and may come from any thread. Ctrl-C interrupts the wait for a call, but does
    not cancel the call.
    """

    # Set by `gradmill.torch`.
    _companion: Companion | None = None
    # Whether `resume_round` or a loop of steps has run. `gradmill.torch` reads this.
    _has_resumed = False
    _handover: Handover | None = None

    @cached_property
    def _loop_state(self) -> LoopState:
        return LoopState()

    @property
    def rank(self) -> int:
        """This worker's index, from 0."""
        return self._native.rank

    @property
    def type(self) -> str:
        """The type that the store was created with, such as "dist_sync", in lower case."""
        return self._native.store_type

    @property
    def is_replacement(self) -> bool:
        """Whether this worker joined the running job, to replace a lost worker or to add one."""
        return self._native.is_replacement()

    def init(
        self,
        key: Keys,
        value: Arrays,
        *,
        mode: str | None = None,
        grace: float | None = None,
        reduce: Reduce = "sum",
        optimizer: Optimizer | Default | None = Default.OPTIMIZER,
    ) -> None:
        """Creates keys. Every worker calls this, and the keys get rank 0's values.

        `mode` is "sync", "async", "stale:N" or "quorum:K", and defaults to the store's mode. Once a
        round has its quorum, it waits `grace` seconds more for the other workers. With
        `optimizer=None`, each round's result replaces the value, even if the store has an
        optimizer.
        """
        keys, values = key_list(key), array_list(value)
        self._native.init(keys, values, (mode, grace, reduce, native_choice(optimizer)))
        self._remember_kinds(keys, values)

    def set_optimizer(self, optimizer: Optimizer | None, *, keys: Keys | None = None) -> None:
        """Sets the optimizer of `keys`, or the default for present and future keys.

        The optimizer applies from this worker's next push, and every worker must set the same rule.
        The optimizer state is kept unless the rule's family or convention changes. With None,
        `keys` use no optimizer, whatever the default is.
        """
        native = None if optimizer is None else native_of(optimizer)
        self._native.set_optimizer(native, optional_keys(keys))

    def set_optimizer_groups(self, groups: Iterable[tuple[Keys, Optimizer]]) -> None:
        """Gives each group of keys its own optimizer. `clip_norm` is one norm over all groups."""
        try:
            pairs = [(keys, optimizer) for keys, optimizer in groups]
        except (TypeError, ValueError) as error:
            raise InvalidError(f"expected pairs of keys and an optimizer: {error}") from error
        self._native.set_optimizer_groups(
            [(key_list(keys), native_of(each)) for keys, each in pairs]
        )

    def set_learning_rate(self, lr: Schedule, *, keys: Keys | None = None) -> None:
        """Changes the learning rate of `keys`, or of the default optimizer.

        The new rate applies from this worker's next push.
        """
        self._native.set_learning_rate(lr, optional_keys(keys))

    def set_compression(
        self,
        push: Literal["fp16", "bf16", "int8", "2bit", "1bit"] | None,
        *,
        pull: Literal["fp16", "bf16"] | None = None,
        threshold: float | None = None,
        keys: Keys | None = None,
    ) -> None:
        """Sets how the pushes and pulls of `keys` are compressed, or the default for all keys.

        With "int8", "2bit" and "1bit", the rounding error of each push is added to the next push.
        `threshold` is the quantization step of "2bit", by default 0.5. Rows, `broadcast` and
        `allreduce` are never compressed.
        """
        self._native.set_compression((push, pull, threshold), optional_keys(keys))

    def set_updater(self, updater: _hooks.Updater) -> None:
        """Sets the function that updates each key that has no optimizer and has not opted out.

        `updater(key, gradient, weights)` gets NumPy arrays, and changes `weights` in place or
        returns the new weights. A key of more than 1 MiB comes as flat slices. If the function has
        parameters named `offset` or `round`, they get the index of the slice's first element and
        the number of the round.

        This is for `local` and `device` stores. Servers get their updater from `run_server`.
        """
        update = _hooks.for_updates(updater)
        # The native module gets only a weak reference. `updater` may refer to this store, and the
        # garbage collector could not see a cycle that passes through native code.
        self._native.set_updater(weakref.ref(update))
        self._updater = update
        _WITH_UPDATER.add(self)

    def push(
        self, key: Keys, value: Arrays, *, priority: Priority = 0, weight: float = 1.0
    ) -> None:
        """Contributes to the keys' next round, and returns once `value` may be reused.

        Several values for one key are summed first. Keys with a larger `priority` are sent first;
        give one number, or one for each key. `weight` multiplies the values, and `reduce="mean"`
        divides a round's sum by its total weight. A weight of 0 abstains. If the round fails, its
        error is raised by the next pull or flush of the key, or else by `close`.
        """
        self._native.push(key_list(key), array_list(value), (priority, weight))

    def abstain(self, key: Keys) -> None:
        """Takes this worker's turn in the keys' next round, and adds nothing."""
        self._native.abstain(key_list(key))

    def pushpull(
        self,
        key: Keys,
        value: Arrays,
        out: Arrays = None,
        *,
        priority: Priority = 0,
        weight: float = 1.0,
    ) -> Arrays:
        """Pushes, and reads the result of that round, in one round trip. `out` may be `value`."""
        keys, outs, result = self._outputs(key, out)
        self._native.exchange(keys, array_list(value), outs, (priority, weight))
        return result

    def pushpull_async(
        self,
        key: Keys,
        value: Arrays,
        out: Arrays = None,
        *,
        priority: Priority = 0,
        weight: float = 1.0,
    ) -> Handle:
        """Starts a `pushpull`, and returns a handle to wait for."""
        keys, outs, result = self._outputs(key, out)
        native = self._native.exchange_async(keys, array_list(value), outs, (priority, weight))
        return Handle(native, result)

    def init_table(
        self,
        key: Keys,
        dim: int,
        *,
        init: Literal["zeros", "normal", "uniform"] = "zeros",
        scale: float = 1.0,
        seed: int = 0,
        dtype: Any = "float32",
        storage: Literal["bf16", "f16"] | None = None,
        admit_after: int | None = None,
        max_candidates: int | None = None,
        expire_after: int | timedelta | None = None,
        max_rows: int | None = None,
        mode: str | None = None,
        grace: float | None = None,
        reduce: Reduce = "sum",
        optimizer: Optimizer | Default | None = Default.OPTIMIZER,
    ) -> None:
        """Creates embedding tables, whose ids may be any 64-bit integers. Every worker calls this.

        A row that was never written has an initial value, which `init` selects: zeros, normal with
        the standard deviation `scale`, or uniform between minus and plus `scale`. That value
        depends only on the seed, the key and the id. `mode`, `grace`, `reduce` and `optimizer` are
        as for the method `init`.

        Args:
            storage: Makes the servers keep the weights in 16 bits, and round each update
                stochastically.
            admit_after: An id gets a row only once it has been pushed in this many rounds,
                including the current one.
            max_candidates: How many ids without a row are tracked for `admit_after`, at 4 bytes
                each.
            expire_after: A row is removed after this many rounds, or this much time, without a
                push.
            max_rows: Beyond this many rows, the least recently pushed rows are removed.
        """
        keys, rows = key_list(key), (dim, _rows.type_name(dtype), init, scale, seed)
        retention = admit_after, max_candidates, *_rows.expiry(expire_after), max_rows
        table = _rows.TableOptions(*rows, _rows.storage_name(storage), *retention)
        self._native.init_table(keys, table, (mode, grace, reduce, native_choice(optimizer)))
        self._describe(keys)

    def push_rows(
        self,
        key: Keys,
        ids: Arrays,
        gradients: Arrays,
        *,
        priority: Priority = 0,
        weight: float = 1.0,
    ) -> None:
        """Contributes to the keys' next round, as `push` does, with a row for each id.

        The rows of a repeated id are summed. A push with no ids still takes this worker's turn in
        the round.
        """
        self._native.push_rows(*self._with_rows(key, ids, gradients), (priority, weight))

    def set_rows(self, key: Keys, ids: Arrays, rows: Arrays) -> None:
        """Overwrites table rows outside any round, and waits until that is done.

        If an id is repeated, its last row wins.
        """
        self._native.set_rows(*self._with_rows(key, ids, rows))

    def delete_rows(self, key: Keys, ids: Arrays) -> None:
        """Removes table rows and their optimizer state outside any round, and waits until done."""
        lists = [each.flat for each in _rows.id_lists(key, ids)]
        _native.delete_rows(self._native, key_list(key), lists)

    def broadcast(self, key: Keys, value: Arrays, out: Arrays = None) -> Arrays:
        """Gives every worker rank 0's values. It creates missing keys, and may be repeated."""
        keys, values = key_list(key), array_list(value)
        makers = makers_like(keys, values)
        if out is None:
            outs = [make() for make in makers]
            out = outs[0] if is_one(key) and outs else outs
        self._note_call_site()
        self._native.broadcast(keys, values, array_list(out))
        for spec, maker in zip(self._describe(keys), makers, strict=True):
            self._makers.setdefault(spec.key, maker)
        return out

    def allreduce(self, value: Arrays, reduce: Reduce = "sum") -> Arrays:
        """Returns the sum or mean of one array or number from every worker. It needs no key.

        Either every worker calls this on the thread that created its store, or all call it on
        threads of the same name.
        """
        if isinstance(value, int) and reduce == "mean":
            value = float(value)
        out = maker_like(value)()
        # The call is named after its thread. Otherwise, calls from two threads could be matched up
        # in a different order on each worker.
        thread = threading.current_thread().name
        self._note_call_site()
        with Calling("allreduce" if thread == self._creator else f"allreduce on thread {thread!r}"):
            self._native.allreduce(value, out, reduce)
        if isinstance(value, np.generic):
            return out[()]
        return out.item() if isinstance(value, int | float) else out

    def flush(self, keys: Keys | None = None) -> None:
        """Waits until this worker's pushes of these keys, or of all, have taken effect."""
        self._native.flush(optional_keys(keys))

    def take_dropped(self) -> list[Key]:
        """Returns the keys whose push came too late for its quorum, and clears that list.

        A worker learns of a dropped push from its next pull or flush of the key.
        """
        return self._native.take_dropped()

    def barrier(self) -> None:
        """Waits for every worker that has not left."""
        self._native.barrier()

    def steps(
        self, total: int, *, parts: int | None = None, state: Iterable[Stateful] = ()
    ) -> Iterator[Step]:
        """Yields each step from the job's current one up to `total`. Every worker runs this loop.

        The pushes of an iteration take effect together, on all their keys and tables or on none,
        when the iteration ends or calls `step.commit()`. Until then, pulls give the values from
        before the step. After a `break` or an exception, the iteration's pushes are discarded.

        Args:
            parts: Divides each step into this many numbered parts, which the workers share through
                `step.parts()`. The result then does not depend on which workers there are.
            state: Objects with `state_dict` and `load_state_dict`. Checkpoints hold their state,
                and a worker that joins the running job receives it.
        """
        objects = checked_objects(state)
        return self._steps(checked_total(total), checked_parts(parts), objects)

    def _steps(self, total: int, parts: int | None, objects: list[Stateful]) -> Iterator[Step]:
        native, series = self._native, _native.Series.of_steps(self._native)
        handover = Handover(native, objects, Models())
        with (
            self._loop_state.running(series, total, objects),
            closing(handover.iterations(series, native.begin_step, total, parts)) as numbers,
        ):
            self._keep(handover)
            for number in numbers:
                try:
                    yield Step(number, native.end_step, series, parts)
                    if native.open_step() == number:
                        native.end_step(number, 1.0)
                finally:
                    if native.is_open():
                        native.discard_step()

    def _keep(self, handover: Handover) -> None:
        """Records that a loop of steps has begun, and keeps its `handover` alive if necessary.

        A replacement may ask for the loop's state even after the loop has ended.
        """
        self._has_resumed = True
        self._handover = handover if self._native.waits_for_replacements else None

    def _note_call_site(self) -> None:
        """Tells the native module where in the script the next collectives are called from.

        Under `resume_round`, a replacement uses this hash of the stack to find its first
        collective.
        """
        if self._native.survives_worker_loss():
            stack = [
                (frame.f_code.co_name, line)
                for frame, line in traceback.walk_stack(sys._getframe())
            ]
            self._native.set_call_site(zlib.crc32(repr(stack).encode()))

    def resume_round(self, keys: Keys) -> int:
        """Returns the round at which this worker's loop should start.

        That is 0 in a fresh job, the checkpoint's round after a `load`, and the job's current round
        for a worker that replaces a lost one. Every worker calls this once, after its setup, with
        the keys that it pushes at every step. Pull those keys next.
        """
        first = self._native.resume_round(key_list(keys))
        self._has_resumed = True
        return first

    def save(self, name: str, extra: bytes = b"", *, delta: bool = False) -> None:
        """Has the servers write all keys and their optimizer state to a checkpoint called `name`.

        Every worker calls this, after the same pushes. `extra` is data of this worker's own, such
        as its epoch, which `load` returns. The model and the optimizer of a `DistributedOptimizer`
        are saved too, and so are the objects in `state=` of the latest loop of `steps`.

        With `delta`, only what has changed since the job's last save is written. If there is no
        earlier save, or the chain of deltas has grown long, everything is written.
        """
        self._save(name, extra, is_delta=bool(delta), is_async=False)

    def save_async(self, name: str, extra: bytes = b"", *, delta: bool = False) -> Saving:
        """Like `save`, but returns as soon as the servers have set the current version aside.

        The next save, `load` or `close` waits for this save, and raises its error unless this
        worker has already called `wait`. If a server is lost while the checkpoint is being written,
        this save fails, but the next one is not affected.
        """
        return self._save(name, extra, is_delta=bool(delta), is_async=True)

    def _save(self, name: str, extra: bytes, *, is_delta: bool, is_async: bool) -> Saving:
        self._note_call_site()
        with Calling("save"):
            loop = self._loop_state.entries(self._native)
            if self._companion:
                attachment = self._companion.prepare_save(self, loop)
            else:
                attachment = Attachment(encode(loop.by_name) if loop.by_name else b"", loop.is_own)
            return Saving(_native.Saving(self._native, name, extra, attachment, is_delta, is_async))

    def load(self, name: str, *, keys: Keys | None = None, strict: bool = True) -> bytes:
        """Restores all keys, or only `keys`, from a checkpoint. Returns this worker's `extra`.

        Every worker calls this, after creating those keys. The name "latest" means the last
        checkpoint that this job has saved or, before its first `save`, the last one saved in the
        folder. The model and the optimizer of a `DistributedOptimizer` are restored too. A warning
        says if an optimizer has to start with fresh state. The objects in `state=` of `steps` are
        restored when the saved loop continues.

        With `strict=False`, only the keys that both the job and the checkpoint have are loaded, and
        the others keep their values.
        """
        companion = self._companion

        def decode(attachment: bytes) -> tuple[bytes, Any]:
            return attachment, companion.decode(attachment) if companion else None

        is_whole = keys is None
        with Calling("load"):
            optional = (
                companion.prepare_load(self, name, is_whole, bool(strict)) if companion else []
            )
            extra, found, warning = _native.load(
                self._native,
                name,
                optional_keys(keys),
                bool(strict),
                optional if is_whole else [],
                decode if is_whole else None,
            )
            attachment, decoded = found or (b"", None)
            if companion:
                companion.restore(self, decoded)
        if is_whole:
            self._loop_state.load(attachment)
        if warning:
            warnings.warn(warning, stacklevel=2)
        return extra

    def _init_for_save(self, keys: list[Any], values: list[Any]) -> None:
        """Creates keys with no optimizer, even on servers that are full."""
        self._native.init_for_save(keys, values)
        self._remember_kinds(keys, values)

    def _remember_kinds(self, keys: list[Any], values: list[Any]) -> None:
        """Records the kind of array that each key was created from, so that results match it."""
        for spec, each in zip(self._describe(keys), values, strict=True):
            self._makers[spec.key] = maker_like(each)

    def send_command(self, id: int, body: bytes = b"") -> list[bytes]:
        """Runs every server's controller once, and returns their replies by rank.

        If any of them fails, the first such error is raised.
        """
        return self._native.send_command(id, body)

    def num_dead_nodes(self, nodes: str = "all", timeout: float = 60) -> int:
        """Returns how many nodes are lost, or have been silent for more than `timeout` seconds.

        `nodes` is "all", "scheduler", "servers", "workers", "server:N" or "worker:N".
        """
        return self._native.num_dead_nodes(nodes, timeout)

    def set_barrier_before_exit(self, wait: bool) -> None:
        """Sets whether `close` waits for the other workers, as it does by default."""
        self._native.set_barrier_before_exit(bool(wait))

    def close(self) -> None:
        """Leaves the job, after this worker's last pushes. Later rounds go on without this worker.

        The end of a `with` block closes the store, and so does the end of the script. After an
        exception, or with an exit status other than 0, both abort instead. If other workers go on
        training the model of a `DistributedOptimizer`, this worker has their final weights when
        `close` returns.
        """
        self._loop_state.close()
        try:
            if self._companion and self._native.is_open():
                with Calling("close"):
                    self._companion.close(self)
        except Exception:
            self._native.close()
            raise
        self._native.close()

    def abort(self, reason: object) -> None:
        """Ends this worker as failed, with `reason` as the cause that other nodes report.

        The job fails too, unless `GRADMILL_ON_WORKER_LOSS` is "wait" or "continue".
        """
        self._native.abort(reason_text(reason))

    def __contains__(self, key: Key) -> bool:
        return key in self._specs

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.close()
        else:
            self.abort(error)

    def __repr__(self) -> str:
        return f"<KVStore {self.type}, worker {self.rank} of {self.num_workers}>"

    def _with_rows(
        self, key: Keys, ids: Arrays, rows: Arrays
    ) -> tuple[list[Any], list[Any], list[Any]]:
        """Returns the keys, their flat ids and their rows, as three lists for the native module."""
        keys, lists = key_list(key), _rows.id_lists(key, ids)
        # An empty list is one key's rows for no ids, rather than a list of no arrays.
        arrays = array_list(rows) or [[]]
        if len(arrays) == len(keys):
            arrays = list(map(_rows.Spec.checked_rows, self._describe(keys), lists, arrays))
        return keys, [each.flat for each in lists], arrays


_WITH_UPDATER: weakref.WeakSet[KVStore] = weakref.WeakSet()


@atexit.register
def _run_last_updates() -> None:
    """Flushes the stores that have an updater, while the interpreter can still run it.

    A store that is left open closes only after Python has shut down.
    """
    for store in list(_WITH_UPDATER):
        # Any error has already been logged.
        with suppress(Error):
            store.flush()
