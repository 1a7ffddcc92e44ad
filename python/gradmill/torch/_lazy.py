"""A `.grad` that stands for the average on the servers, and fetches it only if the script reads it.

Norms and scaling need no fetch, because the servers know the norms and the commit carries a scale.
That covers `clip_grad_norm_` and `GradScaler`.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._native import Calling, checksums
from ._memory import Host, wide
from ._sender import Sender

# `other.data = gradient` and `to_dlpack` use a tensor's memory without going through the
# dispatcher, which would crash the process for a lazy tensor. This function makes them raise an
# error instead. The oldest supported releases of PyTorch lack it.
_forbid_access = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_NO_MEMORY = "this .grad stands for an average on gradmill's servers; pass .grad.detach() instead"


@dataclass(eq=False, slots=True)
class Average:
    """The average gradient of one parameter, which is either on the servers or has been fetched."""

    source: "Source"
    key: str
    key_dtype: torch.dtype
    # The gradient's shape, strides, type and device.
    layout: tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]
    # The averages that are fetched together with this one, including itself.
    neighbours: list["Average"]
    # Whether the average is in use but has no `value` yet. It then equals the servers' sum times
    # `scale`.
    is_remote: bool = False
    scale: float = 1.0
    value: Tensor | None = None
    # The checksum of `value` when it was fetched. If this is None, the value counts as edited.
    checksum: int | None = None

    def set(self, value: Tensor, checksum: int | None = None) -> None:
        self.is_remote, self.value, self.checksum = False, value, checksum

    def make_empty(self) -> Tensor:
        shape, strides, dtype, device = self.layout
        # A tensor that is created in inference mode could not be changed outside that mode.
        with torch.inference_mode(False):
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)


class Source:
    """Fetches averages and their norms from the servers.

    It must not refer to any parameter, because each parameter refers to it through `.grad`.
    """

    def __init__(self, sender: Sender, is_own: bool, before_pass: Callable[[], None]) -> None:
        """`is_own` is set in async mode, where a worker's own gradient serves as the average."""
        self._sender, self.is_own = sender, is_own
        self._before_pass = weakref.WeakMethod(before_pass)
        # Whether the sums are those of the open step, rather than the last.
        self.is_current = False
        # Whether the pass is still in progress, so that there are only this worker's own gradients.
        self.is_early = False
        self._averages: list[Average] = []
        self._squared_norms: dict[Average, float] = {}

    def begin(self, averages: list[Average]) -> None:
        """Records that `averages` stand for the sums of the open step."""
        self.is_early = False
        self.is_current, self._averages, self._squared_norms = True, averages, {}

    def give_back(self) -> None:
        """Has the optimizer put this worker's own gradients in the place of the lazy ones."""
        if (before_pass := self._before_pass()) is not None:
            before_pass()

    def fetch(self, wanted: Sequence[Average]) -> None:
        """Fetches the values of the `wanted` averages that are remote, and of their neighbours."""
        if self.is_early and wanted:
            self.give_back()
        groups = {id(each.neighbours): each.neighbours for each in wanted if each.is_remote}
        if averages := [each for group in groups.values() for each in group if each.is_remote]:
            values = [each.make_empty() for each in averages]
            self.read(averages, values, own=self.is_own)
            dtypes = [each.key_dtype for each in averages]
            sums = checksums(Host(values, dtypes).download())
            for average, value, checksum in zip(averages, values, sums, strict=True):
                average.set(value, checksum)

    def read(self, averages: list[Average], values: list[Tensor], *, own: bool) -> None:
        """Fills `values` with the sums or this worker's `own` gradients, each times its scale."""
        if not averages:
            return
        host = Host(values, [each.key_dtype if own else wide(each.key_dtype) for each in averages])
        keys, series = [each.key for each in averages], self._sender.series
        with Calling("a read of .grad"):
            if own:
                series.read_own(keys, host.make_room())
            else:
                series.read_sums(keys, host.make_room(), self.is_current)
        host.upload()
        for average, value in zip(averages, values, strict=True):
            if average.scale != 1:
                value.detach().mul_(average.scale)

    def norm(self, average: Average) -> float:
        """Returns the 2-norm of a remote average. The first call fetches the norms of them all."""
        if average not in self._squared_norms:
            remote = [each for each in self._averages if each.is_remote]
            with Calling("a read of .grad"):
                keys = [each.key for each in remote]
                squares = self._sender.series.read_squared_norms(keys, self.is_current)
            self._squared_norms = dict(zip(remote, squares, strict=True))
        return math.sqrt(self._squared_norms[average]) * abs(average.scale)


class LazyGradient(Tensor):
    """A tensor with no memory of its own. Every operation on it comes to `__torch_dispatch__`."""

    average: Average

    @staticmethod
    def __new__(cls: type["LazyGradient"], average: Average) -> "LazyGradient":
        shape, strides, dtype, device = average.layout
        lazy: LazyGradient = Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=dtype, device=device
        )
        lazy.average = average
        if _forbid_access is not None:
            _forbid_access(Tensor.untyped_storage(lazy)._cdata, _NO_MEMORY)
        return lazy

    def fetched(self) -> Tensor:
        """Returns the plain tensor that this one stands for, and fetches it if necessary."""
        self.average.source.fetch([self.average])
        assert self.average.value is not None
        return self.average.value

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad):
            # Backward is about to accumulate into this `.grad`, so it must be this worker's own.
            for lazy in _lazy_among(arguments):
                lazy.average.source.give_back()
        elif (shortcut := _SHORTCUTS.get(operation)) is not None:
            result = shortcut(operation, *arguments, **options)
            if result is not NotImplemented:
                return result
        return _on_values(operation, *arguments, **options)

    @property
    def data(self) -> Tensor:
        return self.fetched().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            value = value.fetched() if isinstance(value, LazyGradient) else value
            self.average.set(value.detach())
            # This is how `model.to` gives a gradient another type or device.
            torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]


def _forward(name: str) -> Callable[..., Any]:
    """Returns a method that calls the method `name` on the fetched tensor."""

    def method(self: LazyGradient, *arguments: Any, **options: Any) -> Any:
        return getattr(self.fetched(), name)(*arguments, **options)

    return method


# These methods bypass the dispatcher, so `__torch_dispatch__` would not see them.
for _name in (
    *("numpy", "tolist", "data_ptr", "storage", "untyped_storage", "__dlpack__"),
    *("const_data_ptr", "apply_", "map_", "map2_"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
):
    setattr(LazyGradient, _name, _forward(_name))

# Allow `_foreach` operations. Otherwise `clip_grad_norm_` would make two calls for each parameter.
getattr(torch.utils._foreach_utils, "_foreach_supported_types", []).append(LazyGradient)


def _on_values(operation: Any, *arguments: Any, **options: Any) -> Any:
    """Fetches all lazy tensors among the arguments, and runs the operation on their values."""
    by_source: dict[Source, list[Average]] = {}
    for lazy in _lazy_among((arguments, options)):
        by_source.setdefault(lazy.average.source, []).append(lazy.average)
    for source, averages in by_source.items():
        source.fetch(averages)
    arguments, options = tree_map_only(LazyGradient, LazyGradient.fetched, (arguments, options))
    return operation(*arguments, **options)


def _lazy_among(arguments: Any) -> list[LazyGradient]:
    return [each for each in tree_leaves(arguments) if isinstance(each, LazyGradient)]


def _is_remote(tensor: Tensor) -> bool:
    """Returns whether the tensor stands for a sum that is still on the servers."""
    is_lazy = isinstance(tensor, LazyGradient)
    return is_lazy and tensor.average.is_remote and not tensor.average.source.is_early  # type: ignore[attr-defined]


def _split(tensors: Tensor | Sequence[Tensor]) -> tuple[list[Any], list[Tensor]]:
    """Separates the remote tensors from the others."""
    remote: list[Tensor] = []
    others: list[Tensor] = []
    for each in [tensors] if isinstance(tensors, Tensor) else tensors:
        (remote if _is_remote(each) else others).append(each)
    return remote, others


def _number(factor: object) -> float:
    """Converts a real number, or a tensor that holds one, to a float. Anything else gives NaN."""
    if isinstance(factor, Tensor):
        is_one_number = factor.numel() == 1 and factor.dim() <= 1 and not factor.is_complex()
        return float(factor) if is_one_number and not factor.requires_grad else math.nan
    return float(factor) if isinstance(factor, int | float) else math.nan


# The shortcuts avoid a fetch. Each handles an operation on one tensor as well as its `_foreach`
# form. It gets the operation and its arguments, and returns NotImplemented to fall back to running
# the operation on the values.


def _scale(operation: Any, tensors: Any, factor: Any, *, divides: bool = False) -> Any:
    """Multiplies or divides by a number, by changing only the scale of remote averages."""
    (remote, others), number = _split(tensors), _number(factor)
    number = (1 / number if number else math.nan) if divides else number
    if not remote or not all(math.isfinite(each.average.scale * number) for each in remote):
        return NotImplemented
    for each in remote:
        each.average.scale *= number
    if others:
        _on_values(operation, others, factor)
    return tensors if isinstance(tensors, Tensor) else None


def _zero(operation: Any, tensors: Any) -> Any:
    """Gives remote averages zeros as their value, so that the fallback has nothing to fetch."""
    for each in _split(tensors)[0]:
        each.average.set(each.average.make_empty().zero_())
    return NotImplemented


def _norms(operation: Any, tensors: Any, order: Any = 2, *rest: Any, **options: Any) -> Any:
    """Takes the 2-norms of remote averages from the servers."""
    remote, others = _split(tensors)
    is_plain = order == 2 and all(each is None for each in (*rest, *options.values()))
    if not is_plain or not remote or any(each.average.source.is_own for each in remote):
        return NotImplemented
    dtype, device = remote[0].dtype, remote[0].device
    if any(each.dtype != dtype or each.device != device for each in remote):
        return NotImplemented
    norms = [each.average.source.norm(each.average) for each in remote]
    known = iter(torch.tensor(norms, dtype=dtype.to_real(), device="cpu").to(device).unbind())
    if isinstance(tensors, Tensor):
        return next(known)
    are_remote = list(map(_is_remote, tensors))
    computed = iter(_on_values(operation, others, order) if others else ())
    return [next(known if is_remote else computed) for is_remote in are_remote]


def _unscale(operation: Any, tensors: Any, found_inf: Tensor, inverse_scale: Tensor) -> Any:
    """Runs GradScaler's unscaling, and uses the servers' norms to rule out an overflow."""
    (remote, others), number = _split(tensors), _number(inverse_scale)
    averages = [each.average for each in remote]
    if any(each.source.is_own for each in averages):
        return NotImplemented
    # An overflow is rare, so such a step fetches the values and lets PyTorch check them exactly.
    if not all(math.isfinite(each.source.norm(each) * number) for each in averages):
        return NotImplemented
    for each in averages:
        each.scale *= number
    return _on_values(operation, others, found_inf, inverse_scale) if others else None


_aten = torch.ops.aten
_SHORTCUTS: dict[object, Callable[..., Any]] = {
    **{
        getattr(operation, overload): partial(_scale, divides=divides)
        for operation, divides in [
            (_aten.mul_, False),
            (_aten._foreach_mul_, False),
            (_aten.div_, True),
            (_aten._foreach_div_, True),
        ]
        for overload in ("Tensor", "Scalar")
    },
    _aten.zero_.default: _zero,
    _aten._foreach_zero_.default: _zero,
    _aten.linalg_vector_norm.default: _norms,
    _aten._foreach_norm.Scalar: _norms,
    _aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
}
