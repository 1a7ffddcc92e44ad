"""The embedding layers of one store: what they fetch together, and when they push."""

import threading
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._errors import InvalidError, RoundError
from .._reading import Handle, Reads
from .._store import KVStore
from ._backward import PassEnd
from ._companion import Companion

Ids = NDArray[np.uint64 | np.int64]

# For each table, so that fetches which no lookup follows do not pile up.
_MOST_PREFETCHED = 64


class Prefetched(NamedTuple):
    ids: Ids
    handle: Handle
    rows: Tensor
    step: int


class Rows(NamedTuple):
    """The arguments of one `push_rows`."""

    keys: list[str]
    ids: list[Ids]
    gradients: list[Tensor]
    weight: float


@dataclass(eq=False)
class Table:
    """What a layer has under way."""

    key: str
    dim: int
    dtype: torch.dtype
    mode: str
    # The weight of its pushes.
    weight: float
    # The layer's one parameter, which is empty. It shows which optimizer has the layer, whether
    # that is frozen, and whether its gradients have been cleared.
    anchor: Tensor
    is_training: bool = True
    # The steps so far in which any table got a gradient. Prefetched rows age by these.
    steps: int = 0
    gradients: list[tuple[Ids, Tensor]] = field(default_factory=list)
    prefetched: deque[Prefetched] = field(default_factory=lambda: deque(maxlen=_MOST_PREFETCHED))

    @property
    def is_trained(self) -> bool:
        return (self.is_training and self.anchor.requires_grad) or self.has_gradients()

    def has_gradients(self) -> bool:
        if self.anchor.grad is None:
            self.gradients.clear()
        return bool(self.gradients)

    def forget_prefetched(self) -> None:
        self.prefetched.clear()

    def empty(self, ids: Ids) -> Tensor:
        return torch.empty((len(ids), self.dim), dtype=self.dtype, device="cpu")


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
        self._is_due, self._pass = False, PassEnd()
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

    def prefetch(self, lookups: list[tuple[Table, Ids]]) -> None:
        keys, outs = [table.key for table, _ in lookups], [each.empty(ids) for each, ids in lookups]
        handle = self._kv.pull_rows_async(keys, [ids for _, ids in lookups], outs)
        for (table, ids), rows in zip(lookups, outs, strict=True):
            table.prefetched.append(Prefetched(ids, handle, rows, table.steps))

    def fetch(self, table: Table, ids: Ids) -> Tensor:
        try:
            for index, early in enumerate(table.prefetched):
                # Older rows would be staler than whoever fetched them can have meant.
                if early.step >= table.steps - 1 and np.array_equal(early.ids, ids):
                    del table.prefetched[index]
                    early.handle.wait()
                    return early.rows
            rows: Tensor = self._kv.pull_rows(table.key, ids, table.empty(ids))
            return rows
        except RoundError:
            # One bad step is one error, not one for each table that it reached.
            with suppress(RoundError):
                self._kv.flush(list(self.all))
            raise

    def collect(self, table: Table, ids: Ids, gradient: Tensor, is_last: bool) -> None:
        """Takes a gradient from inside backward."""
        with self._lock:
            if not table.has_gradients():
                table.anchor.grad = torch.zeros_like(table.anchor)
            # Autograd may make the same memory a parameter's gradient, which others then change.
            table.gradients.append((ids, gradient.detach().to("cpu", copy=True)))
            if is_last and not (self.is_holding or self.steppers):
                self._is_due = True
                self._pass.at_end(self._push_if_due)

    def trained_by(self, stepper: object) -> list[Table]:
        """A table belongs to the newest optimizer that has its anchor, or else to the oldest."""
        steppers = list(self.steppers.items())

        def owner(table: Table) -> object:
            having = (each for each, anchors in reversed(steppers) if table.anchor in anchors)
            return next(having, steppers[0][0] if steppers else None)

        return [each for each in self.all.values() if each.is_trained and owner(each) is stepper]

    def keys_inside(self, stepper: object, mode: str) -> list[str]:
        """The tables that can be a part of its steps, which are in this `mode`."""
        return [table.key for table in self.trained_by(stepper) if table.mode == mode]

    def keys_outside(self, stepper: object, mode: str) -> list[str]:
        return [table.key for table in self.trained_by(stepper) if table.mode != mode]

    def take(self, stepper: object, mode: str) -> list[Rows]:
        """The gradients of the tables that are a part of its step."""
        return _take_rows([table for table in self.trained_by(stepper) if table.mode == mode])

    def push(self, stepper: object, but: str | None = None) -> None:
        """Takes this step's turn on every table that is being trained, `but` those in one mode."""
        tables = [table for table in self.trained_by(stepper) if table.mode != but]
        if unused := [table.key for table in tables if not table.has_gradients()]:
            self._kv.abstain(unused)
        for keys, ids, gradients, weight in _take_rows(tables):
            self._kv.push_rows(keys, ids, gradients, weight=weight)

    def discard(self, stepper: object) -> None:
        for table in self.trained_by(stepper):
            table.gradients.clear()

    def _push_if_due(self) -> None:
        if self._is_due:
            self._is_due = False
            self.push(None)


def is_anchor(tensor: Tensor) -> bool:
    return hasattr(tensor, "is_table_anchor")


def new_anchor() -> torch.nn.Parameter:
    anchor = torch.nn.Parameter(torch.empty(0))
    vars(anchor)["is_table_anchor"] = True
    return anchor


def is_accumulating_under_ddp() -> bool:
    """Whether this is inside the forward pass of a DDP model, under its `no_sync`."""
    model = DistributedDataParallel._get_active_ddp_module()
    return model is not None and not model.require_backward_grad_sync


def _take_rows(tables: list[Table]) -> list[Rows]:
    used, taken = [table for table in tables if table.has_gradients()], []
    for weight in {table.weight for table in used}:
        alike = [table for table in used if table.weight == weight]
        ids, gradients = zip(*map(_take_gradient, alike), strict=True)
        taken.append(Rows([table.key for table in alike], list(ids), list(gradients), weight))
    for table in tables:
        table.steps += bool(used)
    return taken


def _take_gradient(table: Table) -> tuple[Ids, Tensor]:
    parts, table.gradients = table.gradients, []
    if len(parts) == 1:
        return parts[0]
    # The lookups have refused negative ids, and NumPy would join the two types as floats.
    unsigned = [ids.view(np.uint64) for ids, _ in parts]
    return np.concatenate(unsigned), torch.cat([rows for _, rows in parts])
