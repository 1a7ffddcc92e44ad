"""Embedding layers whose rows live on the servers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .._errors import InvalidError
from .._native import Rows
from .._readers import Reader
from .._store import KVStore
from ._layer import Layer
from ._lookup import Bags
from ._tables import Tables, Wanted

# The ids of one feature, or all the arguments of its layer's `forward`.
Input = Tensor | tuple[Tensor | None, ...]


class Embedding(Layer):
    """Like `torch.nn.Embedding`, but on a table that takes any signed or unsigned 64-bit id.

    The rows live on the servers, which update them with gradients that are averaged over the
    workers. The layer's only parameter is empty. Gradients are pushed when backward ends, unless
    the layer is in eval mode. If the store has a `DistributedOptimizer`, they are part of its
    `step` instead.

    Args:
        kv: The store, on which every worker creates the layer. Given a `Reader`, the layer only
            looks up rows in a table that a job is training.
        name: The table's key. Layers with the same name share the table, which the first creates.
        dim: The number of values in a row.
        optimizer: One of gradmill's optimizers. By default, the store's.
        padding_idx: An id whose row is zeros and is never trained.
        init, scale, seed, dtype: As for `KVStore.init_table`, but by default rows are normally
            distributed, as in PyTorch.
        storage, admit_after, max_candidates, expire_after, max_rows: As for `KVStore.init_table`.
        consistency: The table's mode, such as "async". By default, the store's mode.
        follow_scheduler: Whether the table's learning rate changes by the same factor as the rate
            of the `DistributedOptimizer`'s parameter group that contains this layer.

    Attributes:
        name, embedding_dim, padding_idx: The arguments `name`, `dim` and `padding_idx`.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        """Returns the row of each id in `input`, in the shape and on the device of `input`."""
        return self._forward(input)

    def _finish(self, rows: Rows, first: int, input: Tensor) -> Tensor:
        if not self._is_native(input):
            return functional.embedding(*self._for_pytorch(rows, first, input))
        bags = Bags(first, input.numel(), 1, None, is_mean=False)
        return self._use(rows, bags).view(*input.shape, self.embedding_dim)


class EmbeddingBag(Layer):
    """Like `torch.nn.EmbeddingBag`, but on a table. Padding ids are left out of every bag.

    It has the arguments and attributes of `Embedding`. It also takes PyTorch's `mode` and
    `include_last_offset`, and keeps them as attributes.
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
        """Returns one pooled row for each bag.

        If `input` has two dimensions, each of its rows is a bag. If it is flat, a bag starts at
        each of the `offsets`.
        """
        return self._forward(input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        """Returns the layer's settings, for `repr`."""
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _finish(
        self,
        rows: Rows,
        first: int,
        input: Tensor,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        is_plain = self._is_native(input) and self.mode != "max" and weights is None
        if is_plain and (bags := self._bags(first, input, offsets)):
            return self._use(rows, bags)
        return functional.embedding_bag(
            *self._for_pytorch(rows, first, input),
            offsets,
            mode=self.mode,
            per_sample_weights=weights,
            include_last_offset=self.include_last_offset,
            padding_idx=None if self.padding_idx is None else rows.lookup.count,
        )

    def _bags(self, first: int, input: Tensor, offsets: Tensor | None) -> Bags | None:
        """Describes the bags for the native module.

        Returns None for any unusual arguments, so that PyTorch handles them and reports errors.
        """
        is_mean = self.mode == "mean"
        if input.dim() == 2 and offsets is None:
            number, size = input.shape
            return Bags(first, number, size, None, is_mean)
        if input.dim() != 1 or not isinstance(offsets, Tensor) or offsets.dim() != 1:
            return None
        bounds = offsets.cpu().numpy()
        bounds = bounds if self.include_last_offset else np.concatenate([bounds, [len(input)]])
        is_sound = bounds.dtype.kind == "i" and len(bounds) and (np.diff(bounds) >= 0).all()
        if not is_sound or (bounds[0], bounds[-1]) != (0, len(input)):
            return None
        return Bags(first, len(bounds) - 1, 0, bounds.astype(np.int64), is_mean)


class EmbeddingBagCollection(nn.ModuleDict):
    """Maps the names of features to their layers, and looks them all up in one round trip.

    Several features may share a layer, or use layers of the same table. An id that occurs in
    several of them is then fetched only once. A layer may be an `EmbeddingBag` or an `Embedding`.
    """

    def __init__(self, layers: Mapping[str, Layer]) -> None:
        for feature, layer in layers.items():
            if not isinstance(layer, Layer):
                raise InvalidError(f"feature {feature!r} needs an embedding layer of gradmill")
        super().__init__(layers)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, inputs: Mapping[str, Input]) -> dict[str, Tensor]:
        """Returns each feature's output. `inputs` maps features to ids, or tuples of arguments."""
        groups, results = self._groups(inputs), {}
        for tables, wanted in _by_store(groups).items():
            ours = [group for group in groups if group.layer._tables is tables]
            for group, rows in zip(ours, tables.fetch(wanted), strict=True):
                first = 0
                for feature, (layer, (ids, *rest)) in group.features.items():
                    results[feature] = layer._finish(rows, first, ids, *rest)
                    first += ids.numel()
        return {feature: results[feature] for feature in inputs}

    def _groups(self, inputs: Mapping[str, Input]) -> list["_Group"]:
        """Groups the features that have the same table and padding id, and so share a lookup."""
        groups: dict[object, _Group] = {}
        for feature, input in inputs.items():
            if not isinstance(layer := self._modules.get(feature), Layer):
                raise InvalidError(f"there is no feature {feature!r}, only {list(self)}")
            group = groups.setdefault((layer._table, layer.padding_idx), _Group(layer))
            group.features[feature] = layer, input if isinstance(input, tuple | list) else (input,)
        return list(groups.values())


class _Group:
    """Features that share one lookup, each with its layer and the arguments of its `forward`."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.features: dict[str, tuple[Layer, Any]] = {}


def _by_store(groups: list[_Group]) -> dict[Tables, list[Wanted]]:
    """Returns the lookup of each group, collected by store so that each takes one round trip."""
    wanted = defaultdict(list)
    for group in groups:
        ids = [arguments[0] for _, arguments in group.features.values()]
        wanted[group.layer._tables].append(group.layer._wanted(ids))
    return wanted


@torch.compiler.disable  # type: ignore[untyped-decorator]
def prefetch(lookups: Mapping[Any, Any] | Iterable[tuple[Any, Any]]) -> None:
    """Starts to fetch the rows for several layers in one round trip, without waiting.

    `lookups` pairs each layer with its ids, or an `EmbeddingBagCollection` with its `inputs`. A
    layer's next lookup of the same ids uses the prefetched rows, which do not include any step that
    was pushed in between. Rows that are two steps old are dropped, and fetched again.
    """
    groups = []
    for layer, input in lookups.items() if isinstance(lookups, Mapping) else lookups:
        if isinstance(layer, EmbeddingBagCollection):
            groups += layer._groups(input)
        elif isinstance(layer, Layer):
            groups.append(_Group(layer))
            groups[-1].features[""] = layer, (input,)
        else:
            raise InvalidError(f"expected an embedding layer of gradmill, not {layer!r}")
    for tables, wanted in _by_store(groups).items():
        tables.prefetch(wanted)


@contextmanager
def accumulate(kv: KVStore) -> Iterator[None]:
    """Inside this block, the store's embedding layers accumulate gradients without pushing them.

    The first backward pass after the block pushes the sum.
    """
    tables = Tables.of(kv)
    before, tables.is_holding = tables.is_holding, True
    try:
        yield
    finally:
        tables.is_holding = before
