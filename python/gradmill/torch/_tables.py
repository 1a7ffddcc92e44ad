"""The embedding layers of one store: what they fetch together, and when they push."""

import gc
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._errors import InvalidError, RoundError
from .._reading import Handle, Reads
from .._store import KVStore
from ._backward import PassEnd
from ._companion import Companion
from ._lookup import Ids, Lookup
from ._table import Prefetched, Table


class Wanted(NamedTuple):
    table: Table
    # As they were given, flat.
    ids: Ids
    padding: int | None


class Rows(NamedTuple):
    """The arguments of one `push_rows`."""

    keys: list[str]
    ids: list[Ids]
    gradients: list[Tensor]
    weight: float


class Tables:
    """All the layers of a store take their turn together, so that workers which have looked up
    different tables in a step still agree on its round."""

    _OF_STORE: ClassVar[weakref.WeakKeyDictionary[Reads, "Tables"]] = weakref.WeakKeyDictionary()

    def __init__(self, kv: Reads) -> None:
        self._kv = weakref.proxy(kv)
        self.is_read_only = not isinstance(kv, KVStore)
        self.all: weakref.WeakValueDictionary[str, Table] = weakref.WeakValueDictionary()
        # Each DistributedOptimizer's replica with the anchors among its parameters, oldest first.
        self.steppers: weakref.WeakKeyDictionary[object, set[Tensor]] = weakref.WeakKeyDictionary()
        self.is_holding = False
        # Whether the backward pass in progress has met a lookup that was under no `no_sync` of DDP.
        self.is_last_pass = False
        self._is_due, self._has_pushed, self._pass = False, False, PassEnd()
        # Backward has a thread for each device.
        self.lock = threading.Lock()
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
            this, held = weakref.proxy(self), weakref.proxy(table)
            table.anchor.register_post_accumulate_grad_hook(lambda _: this._accumulate(held))

    # Lookups.

    def prefetch(self, wanted: list[Wanted]) -> None:
        for (table, ids, padding), lookup in zip(wanted, self._start(wanted), strict=True):
            # A copy, as the caller may fill its tensor again.
            table.prefetched.append(Prefetched(ids.copy(), padding, lookup, table.steps))

    def fetch(self, wanted: list[Wanted]) -> list[Lookup]:
        """Those that have not been prefetched cost one round trip together."""
        early = list(map(_take_prefetched, wanted))
        late = iter(
            self._start([each for each, found in zip(wanted, early, strict=True) if not found])
        )
        lookups = [found or next(late) for found in early]
        try:
            for lookup in lookups:
                if (handle := lookup.handle) is not None:
                    lookup.handle = None
                    handle.wait()
        except RoundError:
            self._drop_other_errors(self.all)
            raise
        return lookups

    def _start(self, wanted: list[Wanted]) -> list[Lookup]:
        if not wanted:
            return []
        lookups = [
            Lookup.of(ids, padding, table.dim, table.dtype) for table, ids, padding in wanted
        ]
        keys, ids = [each.table.key for each in wanted], [each.ids for each in lookups]
        outs = [each.rows for each in lookups]
        handle = Handle(self._kv._native.pull_rows(keys, ids, outs, (0, 1.0), "init"), None)
        for lookup in lookups:
            lookup.handle = handle
        return lookups

    def _drop_other_errors(self, keys: Iterable[str]) -> None:
        """One bad step is one error, not one for each table that it reached."""
        with suppress(RoundError):
            self._kv.flush(list(keys))

    # Gradients.

    def is_trained(self, table: Table) -> bool:
        """Under a wrapper, a layer trains in eval mode too, as PyTorch's do."""
        is_on = bool(self.steppers) or any(layer.training for layer in table.layers)
        return (is_on and table.anchor.requires_grad) or table.has_gradients()

    def trained_by(self, stepper: object) -> list[Table]:
        """A table belongs to the newest optimizer that has its anchor, or else to the oldest."""
        steppers = list(self.steppers.items())

        def owner(table: Table) -> object:
            having = (each for each, anchors in reversed(steppers) if table.anchor in anchors)
            return next(having, steppers[0][0] if steppers else None)

        return [
            each for each in self.all.values() if self.is_trained(each) and owner(each) is stepper
        ]

    def push(self, tables: list[Table]) -> None:
        """Takes their turn in a plain round."""
        if unused := [table.key for table in tables if not table.has_gradients()]:
            self._kv.abstain(unused)
        for keys, ids, gradients, weight in rows_of(tables):
            self._kv.push_rows(keys, ids, gradients, weight=weight)
        end_step(tables)

    def _accumulate(self, table: Table) -> None:
        with self.lock:
            if table.accumulate() and self.is_last_pass and not (self.is_holding or self.steppers):
                self._is_due = True
                self._pass.at_end(self._push_if_due)

    def _push_if_due(self) -> None:
        if self._is_due:
            self._is_due = False
            self._check_needs_no_wrapper(tables := self.trained_by(None))
            self.push(tables)

    def _check_needs_no_wrapper(self, tables: list[Table]) -> None:
        """Gradients that are pushed as backward ends cannot be unscaled, and have no group."""
        needs = (
            "follow_scheduler" if any(each.options["follow_scheduler"] for each in tables) else ""
        )
        if not self._has_pushed and _is_any_scaler_in_use():
            needs = "a GradScaler"
        if needs:
            end_step(tables)
            raise InvalidError(f"with embedding layers, {needs} needs a DistributedOptimizer")
        self._has_pushed = True


def rows_of(tables: list[Table]) -> list[Rows]:
    """The pushes of those that have gradients."""
    used, pushes = [table for table in tables if table.has_gradients()], []
    for weight in {table.weight for table in used}:
        alike = [table for table in used if table.weight == weight]
        ids, gradients = zip(*(table.joined() for table in alike), strict=True)
        pushes.append(Rows([table.key for table in alike], list(ids), list(gradients), weight))
    return pushes


def end_step(tables: list[Table]) -> None:
    """Their gradients have been used."""
    is_used = any(table.has_gradients() for table in tables)
    for table in tables:
        table.steps += is_used
        table.clear()


def is_accumulating_under_ddp() -> bool:
    """Whether this is inside the forward pass of a DDP model, under its `no_sync`."""
    model = DistributedDataParallel._get_active_ddp_module()
    return model is not None and not model.require_backward_grad_sync


def _is_any_scaler_in_use() -> bool:
    """Nothing in a backward pass tells that its loss was scaled, so this looks for a scaler."""
    base = torch.amp.grad_scaler.GradScaler
    found = gc.get_referrers(base, *base.__subclasses__())
    return any(
        type(each) in (base, *base.__subclasses__()) and vars(each).get("_scale") is not None
        for each in found
    )


def _take_prefetched(wanted: Wanted) -> Lookup | None:
    table = wanted.table
    for index, early in enumerate(table.prefetched):
        # Older rows would be staler than whoever fetched them can have meant.
        is_fresh = early.step >= table.steps - 1
        if is_fresh and early.padding == wanted.padding and np.array_equal(early.given, wanted.ids):
            del table.prefetched[index]
            return early.lookup
    return None
