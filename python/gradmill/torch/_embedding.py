"""Embedding layers whose rows live on the servers."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from .. import _rows
from .._errors import InvalidError
from .._optimizers import Default, Optimizer
from .._reading import Reader
from .._store import KVStore
from ._tables import Ids, Table, Tables, is_accumulating_under_ddp, new_anchor


class _Wanted(NamedTuple):
    # Those that are no padding.
    ids: Ids
    # Which of all ids those are, if any are padding.
    is_kept: NDArray[np.bool_] | None
    shape: tuple[int, ...]
    device: torch.device


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: Tensor, layer: "_Layer", wanted: _Wanted) -> Tensor:
        context.lookup = (layer, wanted.ids, layer.training, not is_accumulating_under_ddp())
        return layer._fetch(wanted)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        layer, ids, is_training, is_last = context.lookup
        if is_training:
            layer._tables.collect(layer._table, ids, gradient, is_last)
        # DDP waits for a gradient of every parameter.
        return torch.zeros_like(layer._anchor), None, None


class _Layer(nn.Module):
    """A table on the servers, whose rows autograd can look up."""

    def __init__(
        self,
        kv: KVStore | Reader,
        name: str,
        dim: int,
        *,
        optimizer: Optimizer | Default = Default.OPTIMIZER,
        padding_idx: int | None = None,
        init: Literal["zeros", "normal", "uniform"] = "normal",
        scale: float = 1.0,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        consistency: str | None = None,
    ) -> None:
        super().__init__()
        self._kv, self._tables = kv, Tables.of(kv)
        if not isinstance(padding_idx, int | None):
            raise InvalidError(f"padding_idx is an id or None, not {padding_idx!r}")
        if optimizer is None:
            raise InvalidError("a layer needs an optimizer; leave the argument out for the store's")
        self.name, self.embedding_dim, self.padding_idx = name, dim, padding_idx
        weight, mode = 1.0, ""
        if isinstance(kv, KVStore):
            rows: dict[str, Any] = {"init": init, "scale": scale, "seed": seed, "dtype": dtype}
            kv.init_table(name, dim, mode=consistency, optimizer=optimizer, **rows)
            # As for dense layers: without rounds, each worker's gradient is a step.
            mode = consistency or kv._native.default_mode
            if mode.partition(":")[0] not in ("async", "stale"):
                weight /= kv.num_workers
        (spec,) = kv._describe([name])
        if not spec.is_table or spec.shape != [dim]:
            raise InvalidError(f"key {name!r} is no table of {dim} values in a row")
        self._anchor = new_anchor().requires_grad_(isinstance(kv, KVStore))
        self._table = Table(name, dim, getattr(torch, spec.type_name), mode, weight, self._anchor)
        self._tables.all[name] = self._table

    def train(self, mode: bool = True) -> Self:
        """As for any module. With False, the layer pushes nothing."""
        self._table.is_training = mode
        return super().train(mode)

    def extra_repr(self) -> str:
        """What `repr` shows of the layer."""
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.name!r}, {self.embedding_dim}{padding}"

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        """The anchor holds nothing."""

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        """Nor is it looked for."""

    def _want(self, ids: Tensor) -> _Wanted:
        if not isinstance(ids, Tensor):
            raise InvalidError(f"ids must be a tensor of integers, not a {type(ids).__name__}")
        flat, is_kept = ids.detach().cpu().numpy().reshape(-1), None
        if self.padding_idx is not None and (is_padding := flat == self.padding_idx).any():
            is_kept = ~is_padding
        # A copy, as the caller may fill the tensor again before these have been pushed.
        kept = flat.copy() if is_kept is None else flat[is_kept]
        return _Wanted(_rows.Ids.of(self.name, kept).flat, is_kept, tuple(ids.shape), ids.device)

    def _fetch(self, wanted: _Wanted) -> Tensor:
        return self._tables.fetch(self._table, wanted.ids).to(wanted.device)

    def _rows(self, wanted: _Wanted) -> Tensor:
        """A row for each id, with zeros for padding."""
        if self._anchor.requires_grad and torch.is_grad_enabled() and not self._tables.is_read_only:
            if self.training and not self._kv._native.has_optimizer(self.name):
                raise InvalidError(
                    f"table {self.name!r} has no optimizer, so its gradients would replace its "
                    "rows; pass optimizer=, or freeze the layer with requires_grad_(False)"
                )
            rows: Tensor = _Lookup.apply(self._anchor, self, wanted)
        else:
            rows = self._fetch(wanted)
        if wanted.is_kept is None:
            return rows
        positions = torch.from_numpy(np.flatnonzero(wanted.is_kept)).to(rows.device)
        padded = rows.new_zeros((len(wanted.is_kept), self.embedding_dim))
        return padded.index_copy(0, positions, rows)


class Embedding(_Layer):
    """As `torch.nn.Embedding`, on a table with a row for every id from 0 to 2^64 - 1.

    The layer's one parameter is empty: the servers step its rows, on gradients that are averaged
    over the workers. Those are pushed as backward ends or, if the store has a
    `DistributedOptimizer`, in its `step`. After `eval()`, nothing is pushed.

    Args:
        kv: The store, on which every worker creates the layer. With a `Reader`, the layer looks
            up a table that a job is training.
        name: The table's key.
        dim: The values in a row.
        optimizer: One of gradmill's. By default, that of the store.
        padding_idx: An id, which may be negative, whose row is zeros and is never trained.
        init, scale, seed, dtype: As for `KVStore.init_table`. The default is PyTorch's.
        consistency: The table's mode, such as "async". By default, that of the store.

    Attributes:
        name, embedding_dim, padding_idx: As given. The second is `dim`.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        """The rows, in the shape and on the device of `input`."""
        wanted = self._want(input)
        return self._rows(wanted).view(*wanted.shape, self.embedding_dim)


class EmbeddingBag(_Layer):
    """As `torch.nn.EmbeddingBag`. Padding is in no bag.

    It has the arguments and attributes of `Embedding`, and PyTorch's `mode` and
    `include_last_offset` as both.
    """

    def __init__(
        self,
        kv: KVStore | Reader,
        name: str,
        dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise InvalidError(
                f'mode is "sum", "mean" or "max", not {mode!r}; a table\'s own is consistency='
            )
        super().__init__(kv, name, dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """A row for each bag: each line of `input` or, of flat ids, each stretch from an offset."""
        wanted = self._want(input)
        positions, padding = torch.arange(input.numel(), device=input.device), None
        if wanted.is_kept is not None:
            padding = int(wanted.is_kept.argmin())
            positions[torch.from_numpy(~wanted.is_kept).to(input.device)] = padding
        return functional.embedding_bag(
            positions.view(input.shape),
            self._rows(wanted),
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )

    def extra_repr(self) -> str:
        """What `repr` shows of the layer."""
        return f"{super().extra_repr()}, mode={self.mode!r}"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def prefetch(lookups: Mapping[Any, Tensor] | Iterable[tuple[Any, Tensor]]) -> None:
    """Starts to fetch the rows of several layers, each with its ids, in one round trip.

    A layer's next lookup of the same ids takes those rows. They lack any step that was pushed in
    between. After two steps they are fetched anew.
    """
    by_store: dict[Tables, list[tuple[Table, Ids]]] = {}
    for layer, ids in lookups.items() if isinstance(lookups, Mapping) else lookups:
        if not isinstance(layer, _Layer):
            raise InvalidError(f"expected an embedding layer of gradmill, not {layer!r}")
        by_store.setdefault(layer._tables, []).append((layer._table, layer._want(ids).ids))
    for tables, wanted in by_store.items():
        tables.prefetch(wanted)


@contextmanager
def accumulate(kv: KVStore) -> Iterator[None]:
    """Backward passes inside it push none of the store's layers. The next one pushes their sum."""
    tables = Tables.of(kv)
    before, tables.is_holding = tables.is_holding, True
    try:
        yield
    finally:
        tables.is_holding = before
