"""Turns any library's array into the contiguous NumPy array that the native module reads."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidError

# The types that a key may have, under the names that messages use. NumPy has no bf16 of its own.
NUMPY_TYPES = {"f32": "float32", "f64": "float64", "f16": "float16", "i32": "int32", "i64": "int64"}
_SUPPORTED = {*NUMPY_TYPES.values(), "bfloat16"}

# Allocates an uninitialized array to hold the result of a call.
Maker = Callable[[], Any]


class Adapted(NamedTuple):
    """An array in the form that the native module reads and writes."""

    # The elements. NumPy has no bf16, so a bf16 array is viewed as f16, with its bits unchanged.
    flat: NDArray[Any]
    shape: tuple[int, ...]
    is_bf16: bool
    # If `flat` is a temporary copy of an output, this copies it to the caller's array.
    write_back: Callable[[], object] | None


def adapt(array: Any, is_output: bool) -> Adapted:
    """Converts an input or output array for the native module, which calls this function.

    The result shares the array's memory if that is contiguous, aligned host memory. Otherwise it is
    a copy.
    """
    if is_tensor(array):
        return _adapt_tensor(array, is_output)
    view = _as_numpy(array, is_output)
    _check_type(view.dtype.name)
    if is_output and not view.flags.writeable:
        raise InvalidError("out is read-only")
    native, write_back = view, None
    if not (view.flags.c_contiguous and view.flags.aligned and view.dtype.isnative):
        native = view.astype(view.dtype.newbyteorder("="), order="C")
        write_back = partial(np.copyto, view, native) if is_output else None
    is_bf16 = view.dtype.name == "bfloat16"
    flat = native.reshape(-1).view(np.float16 if is_bf16 else view.dtype.name)
    return Adapted(flat, view.shape, is_bf16, write_back)


def maker_like(array: Any) -> Maker:
    """Returns a function that allocates a result with the shape and type of `array`.

    The result is a tensor on the same device if `array` is a tensor, and otherwise a NumPy array.
    """
    if is_tensor(array):
        empty = sys.modules["torch"].empty
        return partial(empty, array.shape, dtype=array.dtype, device=array.device)
    view = _as_numpy(array, is_output=False)
    return partial(np.empty, view.shape, view.dtype.newbyteorder("="))


def makers_like(keys: list[Any], arrays: list[Any]) -> list[Maker]:
    """Applies `maker_like` to each array, and adds the array's key to any error message."""
    makers = []
    for key, array in zip(cycle(keys or [None]), arrays):
        try:
            makers.append(maker_like(array))
        except InvalidError as error:
            raise InvalidError(f"key {key!r}: {error}") from error.__cause__
    return makers


def empty(key: object, shape: list[int], type_name: str, device: Any) -> Any:
    """Allocates a result for `key`: a tensor on `device`, or a NumPy array if `device` is None."""
    if device is not None:
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, type_name), device=device)
    if type_name == "bfloat16":
        raise InvalidError(
            f"key {key!r}: NumPy has no bfloat16; pass a tensor as out=, or as the ids"
        )
    return np.empty(shape, type_name)


def is_tensor(array: object) -> bool:
    # A script that has a tensor has already imported PyTorch, so this need not import it.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _check_type(name: str) -> None:
    if name not in _SUPPORTED:
        raise InvalidError(
            f"an array of {name} cannot be stored; use {', '.join(sorted(_SUPPORTED))}"
        )


def _adapt_tensor(tensor: Any, is_output: bool) -> Adapted:
    torch = sys.modules["torch"]
    _check_type(str(tensor.dtype).removeprefix("torch."))
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise InvalidError("a tensor must be dense, and hold data")
    tensor = native = tensor.detach()
    write_back = None
    # A tensor that is mapped from a safetensors file may start at any offset in that file.
    is_aligned = tensor.data_ptr() % tensor.element_size() == 0
    if not (tensor.is_cpu and tensor.is_contiguous() and is_aligned and not tensor.is_neg()):
        native = torch.empty(
            tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
        )
        if not is_output:
            native.copy_(tensor)
        elif any(
            step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise InvalidError("out is an expanded tensor, whose elements share their memory")
        else:
            write_back = partial(tensor.copy_, native)
    is_bf16 = tensor.dtype == torch.bfloat16
    flat = (native.view(torch.float16) if is_bf16 else native).numpy().reshape(-1)
    return Adapted(flat, tuple(tensor.shape), is_bf16, write_back)


def _as_numpy(array: Any, is_output: bool) -> NDArray[Any]:
    """Converts a number, a NumPy array, or a DLPack or buffer object to a NumPy array."""
    kind = type(array).__name__
    if isinstance(array, int | float | np.generic):
        if is_output:
            raise InvalidError(f"out must be an array, as a {kind} cannot be changed")
        return np.asarray(array)
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    try:
        if not hasattr(array, "__dlpack__"):
            return np.asarray(memoryview(array))
        is_on_host = array.__dlpack_device__()[0] == 1
        if is_on_host or is_output:
            return np.from_dlpack(array)
        return np.from_dlpack(array, device="cpu")
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidError(
            f"a {kind} cannot be used as {'out' if is_output else 'an array'}: {error}; "
            "give a NumPy array, a tensor, or a DLPack or buffer object"
        ) from error
