"""The `.grad` of an embedding layer's empty parameter, which stands for the table's gradient.

It reports the norm of the table's gradient, and passes any scaling on to the table. That is all
that `clip_grad_norm_` and `GradScaler` need.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import InvalidError
from ._table import Table

_aten = torch.ops.aten
# Maps each scaling operation to the power of its operand that multiplies the gradient.
_SCALING = {_aten.mul_: 1, _aten._foreach_mul_: 1, _aten.div_: -1, _aten._foreach_div_: -1}
_NORMS = (_aten.linalg_vector_norm, _aten._foreach_norm)
_ZEROING = (_aten.zero_, _aten._foreach_zero_)
_UNSCALING = _aten._amp_foreach_non_finite_check_and_unscale_


class TableGradient(Tensor):
    """Forwards 2-norms, scaling and zeroing to a table.

    It refuses any other edit, and behaves like an empty tensor for any other read.
    """

    table: weakref.ref[Table]

    @staticmethod
    def __new__(cls: type["TableGradient"], table: Table) -> "TableGradient":
        anchor = table.anchor
        gradient: TableGradient = Tensor._make_wrapper_subclass(
            cls, anchor.shape, dtype=anchor.dtype, device=anchor.device
        )
        gradient.table = weakref.ref(table)
        return gradient

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        kind, options = operation.overloadpacket, options or {}
        first, *rest = arguments
        tables = [each.table() if isinstance(each, cls) else None for each in tree_leaves(first)]
        ours = list(filter(None, tables))
        order = rest[0] if rest else options.get("ord", 2)
        # A write during backward is autograd accumulating into this tensor, not an edit.
        is_edit = operation._schema.is_mutable and torch._C._current_graph_task_id() == -1
        is_followed = kind in _SCALING or kind in _ZEROING or kind is _UNSCALING
        if ours and ((is_edit and not is_followed) or (kind in _NORMS and order != 2)):
            refuse_edit(ours[0])
        if kind is _aten.detach and ours:
            return cls(ours[0])
        plain = tree_map_only(cls, lambda each: each.plain(), arguments)
        result = operation(*plain, **options)
        if kind in _NORMS:
            for table, norm in zip(tables, tree_leaves(result), strict=True):
                if table is not None:
                    norm.fill_(torch.tensor(table.norm(), dtype=torch.float64, device="cpu"))
        elif kind in _SCALING:
            factors = rest[0] if isinstance(rest[0], Sequence) else len(tables) * rest[:1]
            for table, factor in zip(tables, factors, strict=True):
                if table is not None:
                    table.scale *= float(
                        torch.as_tensor(factor, dtype=torch.float64) ** _SCALING[kind]
                    )
        elif kind is _UNSCALING:
            found_inf, inverse_scale = rest
            for table in ours:
                table.scale *= float(inverse_scale)
                if not math.isfinite(table.norm()):
                    found_inf.fill_(1)
        elif kind in _ZEROING:
            for table in ours:
                table.gradients, table.scale = [], 0.0
        return first if result is plain[0] else result

    def plain(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        """This is how `model.to` gives a gradient another type or device."""
        is_cast = (value.dtype, value.device) != (self.dtype, self.device)
        if not is_cast and not isinstance(value, TableGradient) and (table := self.table()):
            refuse_edit(table)
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, _: object) -> Tensor:
        return self.plain()


def refuse_edit(table: Table) -> NoReturn:
    raise InvalidError(
        f"the gradient of table {table.key!r} can only be cleared, scaled in place, or clipped by "
        "its 2-norm; leave its layer's empty parameter out, and give its optimizer clip_value="
    )


# Allow `_foreach` operations. Otherwise `clip_grad_norm_` would make two calls for each parameter
# of the model.
getattr(torch.utils._foreach_utils, "_foreach_supported_types", []).append(TableGradient)
