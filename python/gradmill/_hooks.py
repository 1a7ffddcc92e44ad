"""Calls users' updaters and controllers with the arguments that they ask for."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import NUMPY_TYPES
from ._errors import InvalidError

Updater = Callable[..., object]
Controller = Callable[..., bytes | None]


def for_updates(updater: Updater) -> Callable[..., NDArray[Any]]:
    """Wraps a user's updater for the native module, which passes buffers rather than arrays."""
    call = _with_extras(updater, ["key", "gradient", "weights"], ["round", "offset"])

    def update(
        key: str | int,
        gradient: bytearray,
        weights: bytearray,
        dtype: str,
        shape: list[int],
        *extras: int,
    ) -> NDArray[Any]:
        arrays = [
            np.frombuffer(each, NUMPY_TYPES[dtype]).reshape(shape) for each in (gradient, weights)
        ]
        returned = call([key, *arrays], extras)
        if returned is not None:
            if np.shape(returned) != arrays[1].shape:
                raise ValueError(f"it returned shape {np.shape(returned)}, not {arrays[1].shape}")
            np.copyto(arrays[1], returned)
        return arrays[1]

    return update


def for_commands(controller: Controller) -> Callable[..., bytes]:
    """Wraps a user's controller for the native module, which expects bytes as the reply."""
    call = _with_extras(controller, ["id", "body"], ["worker", "server"])

    def control(id: int, body: bytes, *extras: int) -> bytes:
        reply = call([id, body], extras)
        return b"" if reply is None else bytes(memoryview(reply))

    return control


def _with_extras(
    function: Callable[..., Any], positional: list[str], optional: list[str]
) -> Callable[[list[Any], tuple[int, ...]], Any]:
    """Checks the signature of `function`, and returns a wrapper that calls it.

    The wrapper takes the positional arguments, and a value for each name in `optional`. It passes
    on only the optional values that `function` has a parameter for.
    """
    try:
        signature = inspect.signature(function)
        wanted = [name for name in optional if name in signature.parameters]
        signature.bind(*positional, **dict.fromkeys(wanted))
    except (TypeError, ValueError) as error:
        raise InvalidError(
            f"the function must take ({', '.join(positional)}), "
            f"and may take {' and '.join(optional)}: {error}"
        ) from error

    def call(arguments: list[Any], extras: tuple[int, ...]) -> Any:
        return function(*arguments, **{name: extras[optional.index(name)] for name in wanted})

    return call
