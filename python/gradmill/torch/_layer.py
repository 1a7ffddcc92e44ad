"""The base class of the embedding layers, which connects a table on the servers to autograd."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from .. import _native, _rows
from .._errors import InvalidError
from .._native import Rows
from .._optimizers import Default, Optimizer
from .._readers import Reader
from .._store import KVStore
from ._lookup import Bags, Ids, pool, to_tensor
from ._table import Table, new_anchor
from ._tables import Tables, Wanted, is_accumulating_under_ddp

# The `state_dict` entry that holds the number of rounds that the table had applied, and its value
# if the store was closed and could not be asked.
_ROUNDS, _UNKNOWN = "rounds", -1


class _Use(torch.autograd.Function):
    """Connects a lookup to autograd, through the table's anchor.

    The output is the pooled bags or, if `bags` is None, the lookup's distinct rows. Backward hands
    the output's gradient to `Tables`.
    """

    @staticmethod
    def forward(
        context: Any, _: Tensor, layer: "Layer", rows: Rows, bags: Bags | None, is_trained: bool
    ) -> Tensor:
        # Backward does not need the rows, so they are not saved, and are freed after forward.
        context.use = layer, rows.lookup, bags, is_trained, not is_accumulating_under_ddp()
        return layer._read(rows, bags)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        layer, lookup, bags, is_trained, is_last = context.use
        if is_trained:
            layer._tables.add_gradient(layer._table, lookup, bags, gradient, is_last)
        # DDP waits for a gradient of every parameter.
        return torch.empty_like(layer._table.anchor), None, None, None, None


class Layer(nn.Module):
    """The base class of `Embedding`, which documents the arguments, and of `EmbeddingBag`."""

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
        storage: Literal["bf16", "f16"] | None = None,
        admit_after: int | None = None,
        max_candidates: int | None = None,
        expire_after: int | timedelta | None = None,
        max_rows: int | None = None,
        consistency: str | None = None,
        follow_scheduler: bool = False,
    ) -> None:
        super().__init__()
        self._kv: KVStore | Reader = kv
        self._tables = Tables.of(kv)
        if not isinstance(padding_idx, int | None) or not -(2**63) <= (padding_idx or 0) < 2**64:
            raise InvalidError(f"padding_idx is an id or None, not {padding_idx!r}")
        if optimizer is None:
            raise InvalidError("a layer needs an optimizer; leave the argument out for the store's")
        self.name, self.embedding_dim, self.padding_idx = name, dim, padding_idx
        options: dict[str, Any] = {
            **{"init": init, "scale": scale, "seed": seed, "dtype": dtype, "storage": storage},
            **{"admit_after": admit_after, "max_candidates": max_candidates, "max_rows": max_rows},
            **{"expire_after": expire_after, "mode": consistency, "optimizer": optimizer},
            "follow_scheduler": follow_scheduler,
        }
        self._table = self._tables.all.get(name) or _create(kv, self._tables, name, dim, options)
        self._check_shares(options)
        self._table.layers.add(self)
        self._anchor = self._table.anchor

    @classmethod
    def from_pretrained(
        cls, kv: KVStore, name: str, embeddings: Tensor, freeze: bool = True, **options: Any
    ) -> Self:
        """Creates a layer in which id `i` has row `i` of rank 0's `embeddings`.

        Every worker calls this.
        """
        if not isinstance(embeddings, Tensor) or embeddings.dim() != 2:
            raise InvalidError("embeddings must be a tensor with two dimensions")
        options.setdefault("dtype", embeddings.dtype)
        layer = cls(kv, name, embeddings.shape[1], **options)
        if kv.rank == 0:
            layer._set_first_rows(embeddings)
        kv.barrier()
        return layer.requires_grad_(not freeze)

    def extra_repr(self) -> str:
        """Returns the layer's settings, for `repr`."""
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.name!r}, {self.embedding_dim}{padding}"

    def __getstate__(self) -> NoReturn:
        raise InvalidError(
            f"the layer of table {self.name!r} cannot be copied or pickled, as its rows are on the "
            "servers; kv.save keeps those, and another layer of that name shares them"
        )

    def _read_from(self, reader: Reader) -> None:
        """Makes a read-only layer take its rows from `reader`."""
        self._kv, self._tables = reader, Tables.of(reader)
        self._table.forget_prefetched()

    def _check_shares(self, options: dict[str, Any]) -> None:
        """Checks that the layer matches its table: each option must be the table's or left out."""
        table, defaults = self._table, Layer.__init__.__kwdefaults__ or {}
        if table.dim != self.embedding_dim:
            raise InvalidError(
                f"key {self.name!r} is no table of {self.embedding_dim} values in a row"
            )
        for option, value in () if self._tables.is_read_only else options.items():
            if value not in (table.options[option], defaults.get(option)):
                raise InvalidError(
                    f"table {self.name!r} has a layer already, with another {option}; to share "
                    "the table, leave that out"
                )

    # A `state_dict` holds no rows, only the table's count of rounds. Loading compares that count,
    # to detect dense weights and a table that come from different points of training.

    def _save_to_state_dict(self, destination: Any, prefix: str, *_: Any, **__: Any) -> None:
        if not self._tables.is_read_only:
            destination[prefix + _ROUNDS] = torch.tensor(self._rounds(), device="cpu")

    def _load_from_state_dict(
        self,
        state: Any,
        prefix: str,
        _: Any,
        __: bool,
        missing: list[str],
        ___: Any,
        errors: list[str],
    ) -> None:
        rows, rounds = state.get(prefix + "weight"), int(state.get(prefix + _ROUNDS, _UNKNOWN))
        if rows is not None and (
            self._tables.is_read_only or rows.shape[1:] != (self.embedding_dim,)
        ):
            errors.append(f"{prefix}weight cannot be written to table {self.name!r} by this layer")
        elif rows is not None:
            self._set_first_rows(rows)
        elif self._tables.is_read_only:
            return
        elif rounds == _UNKNOWN:
            missing.append(prefix + _ROUNDS)
        elif rounds != (present := self._rounds()):
            errors.append(
                f"it has no rows of table {self.name!r}, and goes with those after {rounds} steps, "
                f"not {present}; keep a model that has tables with kv.save, and call kv.load first"
            )

    def _rounds(self) -> int:
        store = self._kv._native
        return _native.count_rounds(store, self.name) if store.is_open() else _UNKNOWN

    def _set_first_rows(self, rows: Tensor) -> None:
        """Writes `rows` to the ids 0, 1, 2 and so on."""
        assert isinstance(self._kv, KVStore)
        self._kv.set_rows(self.name, np.arange(len(rows)), rows.detach().to(self._table.dtype))
        self._table.forget_prefetched()
        if self._table.options["max_rows"] and (kept := self._kv.count_rows(self.name)) < len(rows):
            raise InvalidError(
                f"table {self.name!r} has kept only {kept} of {len(rows)} rows, as each partition "
                "has a 64th of max_rows; raise that"
            )

    # Lookups.

    def _ids(self, ids: Tensor) -> Ids:
        if not isinstance(ids, Tensor):
            raise InvalidError(f"ids must be a tensor of integers, not a {type(ids).__name__}")
        try:
            array = ids.numpy(force=True)
        except RuntimeError as error:
            raise InvalidError(
                f"the ids for table {self.name!r} cannot be read; look rows up outside a transform "
                "of torch.func, and pass them in"
            ) from error
        if ids.dtype is not torch.int64:
            return _rows.Ids.of(self.name, array).flat.view(np.int64)
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()

    def _wanted(self, inputs: Sequence[Tensor]) -> Wanted:
        ids = list(map(self._ids, inputs))
        padding = None if self.padding_idx is None else self.padding_idx % 2**64
        return Wanted(self._table, ids[0] if len(ids) == 1 else np.concatenate(ids, None), padding)

    @abstractmethod
    def _finish(self, rows: Rows, first: int, input: Tensor, *rest: Any) -> Tensor:
        """Computes the result of `forward` from the fetched `rows`.

        Several inputs may share a lookup. The ids of `input` start at index `first` among its ids.
        """

    def _forward(self, input: Tensor, *rest: Any) -> Tensor:
        (rows,) = self._tables.fetch([self._wanted([input])])
        return self._finish(rows, 0, input, *rest)

    def _is_native(self, input: Tensor) -> bool:
        """Returns whether the native module can pool the rows, which needs f32 and the CPU."""
        return input.is_cpu and self._table.dtype is self._table.anchor.dtype is torch.float32

    def _read(self, rows: Rows, bags: Bags | None) -> Tensor:
        """Returns the pooled bags or, if `bags` is None, the lookup's distinct rows."""
        if bags is None:
            return to_tensor(rows, rows.lookup.count, self.embedding_dim, self._table.dtype)
        return pool(rows, bags, self.embedding_dim)

    def _use(self, rows: Rows, bags: Bags | None) -> Tensor:
        """Like `_read`, but records the operation for autograd if the layer needs gradients."""
        anchor = self._table.anchor
        if not (anchor.requires_grad and torch.is_grad_enabled()) or self._tables.is_read_only:
            return self._read(rows, bags)
        is_trained = self.training or bool(self._tables.steppers)
        if is_trained and not self._kv._native.has_optimizer(self.name):
            raise InvalidError(
                f"table {self.name!r} has no optimizer, so its gradients would replace its "
                "rows; pass optimizer=, or freeze the layer with requires_grad_(False)"
            )
        used: Tensor = _Use.apply(anchor, self, rows, bags, is_trained)
        return used

    def _for_pytorch(self, rows: Rows, first: int, input: Tensor) -> tuple[Tensor, Tensor]:
        """Returns indices and a weight matrix for `nn.functional`, whose last row is padding."""
        weight = self._use(rows, None).to(input.device, self._table.anchor.dtype)
        indices = torch.empty(input.shape, dtype=torch.int64, device="cpu")
        rows.lookup.write_indices(first, indices.numpy())
        return indices.to(input.device), nn.functional.pad(weight, (0, 0, 0, 1))


def _create(
    kv: KVStore | Reader, tables: Tables, name: str, dim: int, options: dict[str, Any]
) -> Table:
    """Creates a table or, on a reader, opens an existing one, and registers it in `tables`."""
    mode = ""
    if isinstance(kv, KVStore):
        kv.init_table(
            name, dim, **{key: value for key, value in options.items() if key != "follow_scheduler"}
        )
        mode = options["mode"] or kv._native.default_mode
    is_averaged = mode.partition(":")[0] not in ("async", "stale")
    (spec,) = kv._describe([name])
    if not spec.is_table:
        raise InvalidError(f"key {name!r} is no table of {dim} values in a row")
    dtype = getattr(torch, spec.type_name)
    table = Table(name, spec.shape[0], dtype, mode, is_averaged, options, new_anchor(dtype))
    tables.add(table)
    table.anchor.requires_grad_(isinstance(kv, KVStore))
    return table
