"""Coordinates the embedding layers of one store: it batches their lookups, and times their pushes.

Without a `DistributedOptimizer`, this module pushes the gradients when backward ends. With one,
`_step_tables.py` pushes them.
"""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import _native
from .._errors import InvalidError, RoundError
from .._reading import Handle, Reads
from .._store import KVStore
from ._backward import PassEnd
from ._companion import Companion
from ._lookup import Bags, Ids
from ._table import Fetch, PassGradients, Table


class Wanted(NamedTuple):
    """A request for rows: the table, the ids, and the padding id if there is one."""

    table: Table
    ids: Ids
    padding: int | None


class _Pending(dict[Table, PassGradients]):
    """The gradients of one autograd task that have not been added to their tables yet.

    They count only if the task goes on to accumulate the gradient of the table's anchor, which
    `autograd.grad` does not do.
    """


class Tables:
    """The tables of one store.

    They all take their turn together, so that workers that have looked up different tables in a
    step still agree on each table's round.
    """

    _OF_STORE: ClassVar[weakref.WeakKeyDictionary[Reads, "Tables"]] = weakref.WeakKeyDictionary()

    def __init__(self, kv: Reads) -> None:
        self._kv = weakref.proxy(kv)
        self.is_read_only = not isinstance(kv, KVStore)
        self.all: weakref.WeakValueDictionary[str, Table] = weakref.WeakValueDictionary()
        # The `StepTables` of each DistributedOptimizer, oldest first, with the anchors among the
        # optimizer's named parameters.
        self.steppers: weakref.WeakKeyDictionary[object, set[Tensor]] = weakref.WeakKeyDictionary()
        # Whether the script is inside `accumulate`.
        self.is_holding = False
        # Whether the latest lookup that backward has reached was made outside DDP's `no_sync`.
        self._is_last_pass = False
        self._is_due, self._has_pushed, self._pass = False, False, PassEnd()
        # Keyed by the id of the autograd task. A callback that is queued on the task keeps the
        # entry alive until the task ends or fails.
        self._pending: weakref.WeakValueDictionary[int, _Pending] = weakref.WeakValueDictionary()
        # Backward has a thread for each device.
        self._lock = threading.Lock()
        if isinstance(kv, KVStore):
            Companion.of(kv).tables = self.all

    @classmethod
    def of(cls, kv: Reads) -> "Tables":
        if not isinstance(kv, Reads):
            raise InvalidError(f"kv must come from gradmill.create, but is a {type(kv).__name__}")
        if kv not in cls._OF_STORE:
            cls._OF_STORE[kv] = cls(kv)
        return cls._OF_STORE[kv]

    def add(self, table: Table) -> None:
        self.all[table.key] = table
        if not self.is_read_only:
            this, held = weakref.proxy(self), weakref.ref(table)
            table.anchor.register_post_accumulate_grad_hook(lambda _: this._accumulate(held()))

    # Lookups.

    def prefetch(self, wanted: list[Wanted]) -> None:
        for each, fetch in zip(wanted, self._start(wanted), strict=True):
            each.table.prefetched.append(fetch)

    def fetch(self, wanted: list[Wanted]) -> list[_native.Rows]:
        """Returns the `wanted` rows. All that were not prefetched are fetched in one round trip."""
        rows: list[_native.Rows] = self._kv._read(lambda: self._fetch(wanted))
        return rows

    def _fetch(self, wanted: list[Wanted]) -> list[_native.Rows]:
        fetches = list(map(_take_prefetched, wanted))
        if None in fetches:
            late = [each for each, early in zip(wanted, fetches, strict=True) if not early]
            started = iter(self._start(late))
            fetches = [early or next(started) for early in fetches]
        rows = []
        try:
            for fetch in filter(None, fetches):
                fetch.handle.wait()
                rows.append(fetch.rows)
        except RoundError:
            self._drop_other_errors(self.all)
            raise
        return rows

    def _start(self, wanted: list[Wanted]) -> list[Fetch]:
        arguments = [(table.key, ids, padding) for table, ids, padding in wanted]
        started, all_rows = _native.look_up(self._kv._native, arguments)
        handle = Handle(started, None)
        pairs = zip(wanted, all_rows, strict=True)
        return [Fetch(rows, handle, each.table.steps) for each, rows in pairs]

    def _drop_other_errors(self, keys: Iterable[str]) -> None:
        """Discards the other tables' errors, so that a failed step raises only once."""
        with suppress(RoundError):
            self._kv.flush(list(keys))

    # Gradients.

    def add_gradient(
        self,
        table: Table,
        lookup: _native.Lookup,
        bags: Bags | None,
        gradient: Tensor,
        is_last_pass: bool,
    ) -> None:
        """Records the gradient of `bags`, or of the lookup's rows if None, during backward."""
        task = torch._C._current_graph_task_id()
        with self._lock:
            self._is_last_pass = is_last_pass
            if (pending := self._pending.get(task)) is None:
                pending = self._pending[task] = _Pending()
                torch.autograd.Variable._execution_engine.queue_callback(pending.clear)
            if table not in pending:
                table.follow_anchor()
                pending[table] = PassGradients()
            pending[table].add(lookup, bags, gradient)

    def trained_by(self, stepper: object) -> list[Table]:
        """Returns the tables that `stepper` trains. Pass None if the store has no optimizers.

        A table belongs to the newest optimizer that has its anchor, or else to the oldest
        optimizer. Under a wrapper, a layer trains in eval mode too, as PyTorch's layers do.
        """
        steppers = list(self.steppers.items())
        oldest = steppers[0][0] if steppers else None

        def owner(table: Table) -> object:
            having = (each for each, anchors in reversed(steppers) if table.anchor in anchors)
            return next(having, oldest)

        def is_trained(table: Table) -> bool:
            is_on = bool(steppers) or any(layer.training for layer in table.layers)
            return (is_on and table.anchor.requires_grad) or table.has_gradients()

        if len(steppers) < 2:
            return list(filter(is_trained, self.all.values())) if stepper is oldest else []
        return [each for each in self.all.values() if is_trained(each) and owner(each) is stepper]

    def push(self, tables: list[Table]) -> None:
        """Pushes the tables' gradients in a plain round, and abstains for those that have none."""
        if unused := [table.key for table in tables if not table.has_gradients()]:
            self._kv.abstain(unused)
        for weight, gradients in gradients_by_weight(tables, 1 / self._kv.num_workers).items():
            _native.push_gradients(self._kv._native, None, gradients, weight)
        end_step(tables)

    def _accumulate(self, table: Table) -> None:
        """The anchor's hook: adds the task's gradients to the table, and may schedule a push."""
        with self._lock:
            pending = self._pending.get(torch._C._current_graph_task_id())
            if pending is None or table not in pending:
                return
            table.add(pending.pop(table))
            if self._is_last_pass and not (self.is_holding or self.steppers):
                self._is_due = True
                self._pass.at_end(self._push_if_due)

    def _push_if_due(self) -> None:
        if self._is_due:
            self._is_due = False
            self._check_needs_no_wrapper(tables := self.trained_by(None))
            self.push(tables)

    def _check_needs_no_wrapper(self, tables: list[Table]) -> None:
        """Raises if the script uses a feature that needs a `DistributedOptimizer`.

        Without one, gradients are pushed when backward ends. So a GradScaler could not unscale
        them, and there is no parameter group whose scheduler a table could follow.
        """
        needs = (
            "follow_scheduler" if any(each.options["follow_scheduler"] for each in tables) else ""
        )
        if not self._has_pushed and _is_any_scaler_in_use():
            needs = "a GradScaler"
        if needs:
            end_step(tables)
            raise InvalidError(f"with embedding layers, {needs} needs a DistributedOptimizer")
        self._has_pushed = True


def gradients_by_weight(tables: list[Table], share: float) -> dict[float, list[_native.Gradient]]:
    """Returns the tables' gradients, grouped by the weight to push them with.

    That weight is `share` for a table whose gradients are averaged, and 1 otherwise.
    """
    pushes = defaultdict(list)
    for table in filter(Table.has_gradients, tables):
        table.apply_scale()
        pushes[share if table.is_averaged else 1.0].append(table.joined())
    return pushes


def end_step(tables: list[Table]) -> None:
    """Clears the tables' gradients after their use, and counts the step if any had one."""
    is_used = any(table.has_gradients() for table in tables)
    for table in tables:
        if is_used:
            table.count_step()
        table.clear()


def is_accumulating_under_ddp() -> bool:
    """Returns whether the caller is in the forward pass of a DDP model, under its `no_sync`."""
    model = DistributedDataParallel._get_active_ddp_module()
    return model is not None and not model.require_backward_grad_sync


def _is_any_scaler_in_use() -> bool:
    """Searches the process for a GradScaler that has scaled a loss.

    Nothing in a backward pass shows that its loss was scaled, so there is no more direct way.
    """
    base = torch.amp.grad_scaler.GradScaler
    found = gc.get_referrers(base, *base.__subclasses__())
    return any(
        type(each) in (base, *base.__subclasses__()) and vars(each).get("_scale") is not None
        for each in found
    )


def _take_prefetched(wanted: Wanted) -> Fetch | None:
    """Removes and returns the oldest prefetch of the same ids, if there is one."""
    table, ids, padding = wanted
    for index, fetch in enumerate(table.prefetched):
        if fetch.rows.lookup.is_of(ids, padding):
            del table.prefetched[index]
            return fetch
    return None
