"""A worker's local state for one table: its prefetched rows and its unsent gradients."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import Gradient, Lookup, Rows, Sums
from .._reading import Handle
from ._lookup import Bags, bytes_of, to_tensor

# Limits the prefetches of a table, so that those that are never used do not pile up.
_MOST_PREFETCHED = 64


class Fetch(NamedTuple):
    """Rows that have been requested. They may be read once `handle` has been waited for."""

    rows: Rows
    handle: Handle
    # The value of `Table.steps` when the rows were requested.
    step: int


class PassGradients:
    """The gradients that one backward pass has computed for the lookups of one table."""

    __slots__ = ("_of_bags", "_of_rows")

    def __init__(self) -> None:
        self._of_bags: dict[Lookup, Sums] = {}
        self._of_rows: dict[Lookup, Tensor] = {}

    def add(self, lookup: Lookup, bags: Bags | None, gradient: Tensor) -> None:
        """Adds the gradient of `bags` or, if `bags` is None, of the lookup's distinct rows."""
        if bags is None:
            earlier, gradient = self._of_rows.get(lookup), gradient.detach().resolve_neg()
            self._of_rows[lookup] = gradient if earlier is None else earlier + gradient
            return
        if lookup not in self._of_bags:
            self._of_bags[lookup] = Sums(lookup)
        gradient = gradient if gradient.stride(1) == 1 else gradient.contiguous()
        self._of_bags[lookup].add(bags, gradient.numpy(force=True))

    def finish(self) -> list[tuple[Lookup, Gradient]]:
        finished = [(lookup, sums.finish()) for lookup, sums in self._of_bags.items()]
        for lookup, rows in self._of_rows.items():
            finished.append((lookup, Gradient([lookup], bytes_of(rows))))
        return finished


@dataclass(eq=False)
class Table:
    """A worker's state for one table, which all layers with the table's name share."""

    key: str
    dim: int
    dtype: torch.dtype
    mode: str
    # Whether the workers' gradients are averaged. Otherwise each is a step of its own.
    is_averaged: bool
    # The options that the table's first layer was created with.
    options: dict[str, Any]
    # The *anchor* is the only parameter of the table's layers, and is empty. It stands in for the
    # table in PyTorch: it shows which optimizer has the layers, whether they are frozen, what type
    # they return, and whether their gradients have been cleared.
    anchor: torch.nn.Parameter
    layers: weakref.WeakSet[torch.nn.Module] = field(default_factory=weakref.WeakSet)
    # If the table follows a scheduler, the learning rate of the anchor's group at which the table's
    # own rate applies unscaled.
    base_rate: float | None = None
    # Whether the anchor has been given a `.grad` that stands for the table's.
    is_exposed: bool = False
    # Counts the steps in which any table got a gradient. It measures the age of prefetched rows.
    steps: int = 0
    prefetched: deque[Fetch] = field(default_factory=lambda: deque(maxlen=_MOST_PREFETCHED))
    # The table's gradient is the sum of these, times `scale`.
    gradients: list[tuple[Lookup, Gradient]] = field(default_factory=list)
    scale: float = 1.0
    # Set while the servers have every worker's gradient. It returns the norm of their average.
    norm_on_servers: Callable[["Table"], float] | None = None

    def has_gradients(self) -> bool:
        return bool(self.gradients) and self.anchor.grad is not None

    def follow_anchor(self) -> None:
        """Drops the gradients if the script has cleared the anchor's."""
        if self.anchor.grad is None:
            self.clear()

    def clear(self) -> None:
        self.gradients, self.scale, self.is_exposed = [], 1.0, False

    def add(self, gradients: PassGradients) -> None:
        self.apply_scale()
        self.gradients += gradients.finish()

    def apply_scale(self) -> None:
        if self.scale != 1:
            self.gradients = [
                (lookup, Gradient([lookup], bytes_of(self._tensor(gradient) * self.scale)))
                for lookup, gradient in self.gradients
            ]
            self.scale = 1.0

    def joined(self) -> Gradient:
        """Returns the sum of the table's gradients, without the scale."""
        if len(self.gradients) == 1:
            return self.gradients[0][1]
        rows = torch.cat([self._tensor(gradient) for _, gradient in self.gradients])
        return Gradient([lookup for lookup, _ in self.gradients], bytes_of(rows))

    def norm(self) -> float:
        """Returns the norm of the average if the servers have it, or else of the local gradient."""
        if self.norm_on_servers is not None:
            return self.norm_on_servers(self) * abs(self.scale)
        if not self.gradients:
            return 0.0
        return float(self._tensor(self.joined()).double().norm()) * abs(self.scale)

    def _tensor(self, gradient: Gradient) -> Tensor:
        count = gradient.nbytes // (self.dim * self.dtype.itemsize)
        return to_tensor(gradient, count, self.dim, self.dtype)

    def count_step(self) -> None:
        """Counts a step, and drops prefetched rows that have missed more than one.

        Such rows would be staler than the script intended when it prefetched them.
        """
        self.steps += 1
        while self.prefetched and self.prefetched[0].step < self.steps - 1:
            self.prefetched.popleft()

    def forget_prefetched(self) -> None:
        self.prefetched.clear()


def is_anchor(tensor: Tensor) -> bool:
    return hasattr(tensor, "is_table_anchor")


def new_anchor(dtype: torch.dtype) -> torch.nn.Parameter:
    anchor = torch.nn.Parameter(torch.empty(0, dtype=dtype))
    vars(anchor)["is_table_anchor"] = True
    return anchor
