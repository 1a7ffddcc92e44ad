"""What a worker has under way for one table: rows that it has fetched early, and gradients."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._lookup import Ids, Lookup, merged

# So that fetches which no lookup follows do not pile up.
_MOST_PREFETCHED = 64


class Prefetched(NamedTuple):
    given: Ids
    padding: int | None
    lookup: Lookup
    step: int


@dataclass(eq=False)
class Table:
    """The layers of one name share it."""

    key: str
    dim: int
    dtype: torch.dtype
    mode: str
    # The weight of its pushes.
    weight: float
    # What its first layer was created with.
    options: dict[str, Any]
    # Its layers' one parameter, which is empty. It shows which optimizer has them, whether they are
    # frozen, what type they give, and whether their gradients have been cleared.
    anchor: torch.nn.Parameter
    layers: weakref.WeakSet[torch.nn.Module] = field(default_factory=weakref.WeakSet)
    # If it follows a scheduler: the rate of the anchor's group at which the table has its own.
    base_rate: float | None = None
    # Whether the anchor has been given a `.grad` that stands for the table's.
    is_exposed: bool = False
    # The steps so far in which any table got a gradient. Prefetched rows age by these.
    steps: int = 0
    prefetched: deque[Prefetched] = field(default_factory=lambda: deque(maxlen=_MOST_PREFETCHED))
    # The gradient is the sum of these, times the scale.
    gradients: list[tuple[Ids, Tensor]] = field(default_factory=list)
    scale: float = 1.0
    # While the servers have every worker's gradient: what gives the norm of their average.
    norm_on_servers: Callable[["Table"], float] | None = None
    # By autograd's task: the gradients that count only if that goes on to accumulate the anchor's.
    pending: dict[int, dict[Lookup, Tensor]] = field(default_factory=dict)

    def has_gradients(self) -> bool:
        return bool(self.gradients) and self.anchor.grad is not None

    def follow_anchor(self) -> None:
        """Drops the gradients if the script has cleared the anchor's."""
        if self.anchor.grad is None:
            self.clear()

    def clear(self) -> None:
        self.gradients, self.scale, self.is_exposed = [], 1.0, False

    def gradient_of(self, lookup: Lookup) -> Tensor:
        """Inside backward: the tensor to which the gradients of its rows are added."""
        task = torch._C._current_graph_task_id()
        if task not in self.pending:
            self.follow_anchor()
            self.pending[task] = {}
            # `autograd.grad` accumulates nothing.
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: self._forget(task))
        if lookup not in (pending := self.pending[task]):
            pending[lookup] = torch.zeros_like(lookup.rows)
        return pending[lookup]

    def accumulate(self) -> bool:
        """Keeps the gradients of autograd's present task, and returns whether there were any."""
        pending = self.pending.pop(torch._C._current_graph_task_id(), {})
        if pending:
            self.apply_scale()
            self.gradients += [(lookup.ids, rows) for lookup, rows in pending.items()]
        return bool(pending)

    def _forget(self, task: int) -> None:
        self.pending.pop(task, None)

    def apply_scale(self) -> None:
        if self.scale != 1:
            self.gradients = [(ids, rows * self.scale) for ids, rows in self.gradients]
            self.scale = 1.0

    def joined(self) -> tuple[Ids, Tensor]:
        """Its gradients as one push, in which an id may come several times."""
        self.apply_scale()
        if len(self.gradients) == 1:
            return self.gradients[0]
        ids, rows = zip(*self.gradients, strict=True)
        return np.concatenate(ids), torch.cat(rows)

    def norm(self) -> float:
        """That of the average if it is to be had, and otherwise that of this worker's gradient."""
        if self.norm_on_servers is not None:
            return self.norm_on_servers(self) * abs(self.scale)
        if not self.gradients:
            return 0.0
        return float(merged(self.gradients).double().norm()) * abs(self.scale)

    def forget_prefetched(self) -> None:
        self.prefetched.clear()


def is_anchor(tensor: Tensor) -> bool:
    return hasattr(tensor, "is_table_anchor")


def new_anchor(dtype: torch.dtype) -> torch.nn.Parameter:
    anchor = torch.nn.Parameter(torch.empty(0, dtype=dtype))
    vars(anchor)["is_table_anchor"] = True
    return anchor
