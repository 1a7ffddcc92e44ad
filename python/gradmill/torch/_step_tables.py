"""The part of a `DistributedOptimizer`'s step that deals with embedding tables.

Tables in the store's default mode are *inside* the step, and commit with it. The other tables are
*outside*: they have plain rounds of their own, just after the step.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from .. import _native
from .._errors import InvalidError, RoundError
from .._store import KVStore
from ._replica import Ending
from ._sender import Sender
from ._table import Table
from ._table_gradient import TableGradient, refuse_edit
from ._tables import Tables, end_step, gradients_by_weight


class StepTables:
    """Sends and commits the gradients of the tables that one optimizer trains."""

    def __init__(self, kv: KVStore, sender: Sender, optimizer: torch.optim.Optimizer) -> None:
        self._kv, self._sender, self._optimizer = kv, sender, optimizer
        self._tables, self._mode = Tables.of(kv), kv._native.default_mode
        # The tables whose gradients have been sent in the open attempt.
        self._sent: list[Table] = []
        # The squared norms of those tables' averages, once they have been fetched.
        self._squared_norms: dict[Table, float] = {}

    def enrol(self, anchors: set[Tensor]) -> None:
        """Registers this optimizer with the store's tables. `anchors` are its own model's."""
        self._tables.steppers[self] = anchors
        self._follow_rates(self.all())

    def all(self) -> list[Table]:
        return self._tables.trained_by(self) if self._tables.all else []

    def inside(self) -> list[Table]:
        return [table for table in self.all() if table.mode == self._mode]

    def outside(self) -> list[Table]:
        return [table for table in self.all() if table.mode != self._mode]

    def why_no_scaler(self) -> str | None:
        """Returns the reason why the tables rule out a GradScaler, or None if they do not."""
        groups = self._groups()
        for table in self.all():
            if table.anchor not in groups:
                return f"the optimizer lacks the parameter of table {table.key!r}"
            if table.mode != self._mode:
                return f"each worker would see only its own overflows of table {table.key!r}"
        return None

    # Backward.

    @property
    def are_sent(self) -> bool:
        return bool(self._sent)

    def send(self) -> None:
        """Sends the gradients at the end of a pass, so that the servers can report their norms."""
        self.push(1 / self._kv.num_workers)
        self.note_sent()

    def push(self, share: float) -> None:
        self._sender.after([], partial(self._push, gradients_by_weight(self.inside(), share)))

    def note_sent(self) -> None:
        """Records that the gradients are sent, and lets the tables ask the servers for norms."""
        self._sent, self._squared_norms = self.inside(), {}
        norm = weakref.WeakMethod(self._norm_of_average)
        for table in self._sent if self._mode != "async" else ():
            table.norm_on_servers = lambda table: method(table) if (method := norm()) else 0.0

    def _push(self, pushes: dict[float, list[_native.Gradient]], series: _native.Series) -> None:
        for weight, gradients in pushes.items():
            _native.push_gradients(self._kv._native, series, gradients, weight)

    def forget_sent(self) -> None:
        """Records that the attempt is over or was retracted. The tables keep their gradients."""
        for table in self._sent:
            table.norm_on_servers = None
        self._sent = []

    def expose(self) -> None:
        """Lets the script clip and scale the gradients, through the layers' parameters."""
        for table in self.all():
            if not isinstance(table.anchor.grad, TableGradient):
                table.follow_anchor()
                table.anchor.grad = TableGradient(table)
            table.is_exposed = True

    def conceal(self) -> None:
        """Undoes `expose` before a step. Raises if the script has replaced a table's gradient."""
        for table in self.all():
            was_exposed, table.is_exposed = table.is_exposed, False
            if isinstance(gradient := table.anchor.grad, TableGradient):
                table.anchor.grad = gradient.plain()
            elif was_exposed and gradient is not None:
                refuse_edit(table)

    def discard(self) -> None:
        for table in self.all():
            table.clear()

    def _norm_of_average(self, table: Table) -> float:
        if not self._squared_norms:
            with _native.Calling("a read of .grad"):
                norms = self._sender.series.read_table_norms([each.key for each in self._sent])
            self._squared_norms = dict(zip(self._sent, norms, strict=True))
        return math.sqrt(self._squared_norms[table])

    # The commit.

    def add_to(self, ending: Ending) -> None:
        """Adds the tables inside the step to `ending`, and pushes their unsent gradients."""
        self._follow_rates(tables := self.inside())
        ending.drained = [table.key for table in tables]
        if self._sent:
            tables = [table for table in self._sent if table.anchor.grad is not None]
        else:
            self._push(gradients_by_weight(tables, 1 / self._kv.num_workers), self._sender.series)
        by_scale = defaultdict(list)
        for table in tables:
            by_scale[table.scale if self._sent else 1.0].append(table.key)
        ending.keys += [(keys, scale) for scale, keys in by_scale.items()]

    def finish(self, clip_norm: float | None) -> None:
        """Clears the gradients of the tables inside the step, and pushes those of the others.

        Call this after the commit, and after each step that others take while this worker is idle.
        """
        end_step(self.inside())
        self._follow_rates(outside := self.outside())
        for table in outside if clip_norm is not None else ():
            table.scale *= min(1.0, clip_norm / (table.norm() + 1e-6))  # type: ignore[operator]
        self._tables.push(outside)

    def raise_errors(self) -> None:
        """Waits for the rounds of the tables outside the step."""
        if keys := [table.key for table in self.outside()]:
            self._kv.flush(keys)

    def give_up(self) -> None:
        """Ends a step that failed with a `RoundError`, whose cause affects all of its tables.

        The tables outside the step drop their gradients, but still take their turn.
        """
        self.discard()
        self.finish(None)
        with suppress(RoundError):
            self.raise_errors()

    def _follow_rates(self, tables: Iterable[Table]) -> None:
        """Scales the rate of each table that follows a scheduler, like its group's rate."""
        following = [table for table in tables if table.options["follow_scheduler"]]
        groups = self._groups() if following else {}
        for table in following:
            if (group := groups.get(table.anchor)) is None:
                raise InvalidError(
                    f"table {table.key!r} is to follow a scheduler, but the optimizer lacks its "
                    "layer's parameter"
                )
            rate = float(group["lr"])
            if table.base_rate is None:
                # A scheduler that was made before the wrapper has changed the rate already.
                table.base_rate = float(group.get("max_lr", group.get("initial_lr", rate)))
            factor = rate / table.base_rate if table.base_rate else 0.0
            _native.set_rate_factor(self._kv._native, table.key, factor)

    def _groups(self) -> dict[Tensor, dict[str, float]]:
        return {each: group for group in self._optimizer.param_groups for each in group["params"]}
