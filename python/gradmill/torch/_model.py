"""Names a model's parameters and buffers, from the arguments that a wrapper is given."""

import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import torch
from torch import Tensor, nn

from .._errors import InvalidError
from .._store import KVStore
from ._discovery import uncompiled

Buffers = nn.Module | Iterable[Tensor | tuple[str, Tensor]]

# Checkpoints and `keys()` leave out a key with this in its name.
HIDDEN = "#transient"

# Every wrapper has this key, after its prefix.
MIRROR = f"{HIDDEN}-mirror"


@dataclass(eq=False, slots=True)
class Parameter:
    """A parameter of the model that has a key."""

    tensor: Tensor
    name: str
    key: str
    # The type of the key, which may differ from the tensor's.
    dtype: torch.dtype
    # The index in `named_parameters`. Backward tends to reach the last parameters first.
    position: int
    # If the key holds the weights, their checksum when the tensor last matched the key.
    checksum: int | None = None


def names_of(named_parameters: Iterable[tuple[str, Tensor]]) -> dict[Tensor, str]:
    """Maps each parameter to its name. A tied parameter gets the first of its names."""
    names: dict[Tensor, str] = {}
    for entry in named_parameters:
        if not isinstance(entry, tuple):
            raise InvalidError("expected pairs of name and parameter: pass named_parameters()")
        if nn.parameter.is_lazy(entry[1]):
            raise InvalidError(f"{entry[0]} has no shape yet; run the model once before wrapping")
        names.setdefault(entry[1], uncompiled(entry[0]))
    for shared, uses in Counter(names.values()).items():
        if uses > 1:
            raise InvalidError(f"{uses} parameters are named {shared}; give each model a prefix")
    return names


def tensors_by_name(
    names: dict[Tensor, str], buffers: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    return buffers() | {name: each for each, name in names.items()}


def free_prefix(kv: KVStore, names: Iterable[str]) -> str:
    """Returns the first of "", "2/", "3/" and so on under which none of the model's keys exists."""
    keys = [MIRROR, *names]
    prefixes = (f"{number}/" if number > 1 else "" for number in count(1))
    return next(prefix for prefix in prefixes if not any(prefix + key in kv for key in keys))


def buffer_source(buffers: Buffers | None) -> Callable[[], dict[str, Tensor]]:
    """Returns a function that gives the current buffers by name.

    If `buffers` is a model, only its persistent buffers are included.
    """
    if isinstance(buffers, nn.Module):
        return _buffers_of_model(buffers)
    pairs = (
        (f"#buffer{number}", each) if isinstance(each, Tensor) else each
        for number, each in enumerate(buffers or ())
    )
    # The references are weak, so that one dies when a module replaces its buffer with a new tensor.
    known = [(uncompiled(name), weakref.ref(tensor)) for name, tensor in pairs]
    names = Counter(name for name, _ in known)
    known = [
        (name if names[name] == 1 else f"{name}#{number}", reference)
        for number, (name, reference) in enumerate(known)
    ]

    def present() -> dict[str, Tensor]:
        tensors = {name: tensor for name, held in known if (tensor := held()) is not None}
        if len(tensors) < len(known):
            raise InvalidError("the model has replaced one of its buffers; pass buffers=model")
        return tensors

    return present


def norm_statistics(model: Buffers | None, buffers: dict[str, Tensor]) -> set[str]:
    """Returns the names of the buffers that belong to batch norms.

    A pass that updates these statistics does not use them for its output.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    norms = (each for each in modules if type(each).__module__ == nn.BatchNorm1d.__module__)
    theirs = {buffer for norm in norms for buffer in norm.buffers()}
    return {name for name, buffer in buffers.items() if buffer in theirs}


def describe(name: str, tensor: Tensor) -> str:
    return f"{name} ({str(tensor.dtype).removeprefix('torch.')}, {list(tensor.shape)})"


def layout_digest(tensors: Mapping[str, Tensor]) -> int:
    """Hashes the tensors' names, types and shapes, in any order, to a positive int32."""
    text = "\n".join(describe(name, tensors[name]) for name in sorted(tensors))
    return zlib.crc32(text.encode()) >> 1 | 1


def _buffers_of_model(model: nn.Module) -> Callable[[], dict[str, Tensor]]:
    # Walking a large model at every step would take milliseconds, so the list of its modules is
    # made again only after a module has been added somewhere.
    @lru_cache(maxsize=1)
    def modules(_added: int) -> list[tuple[str, dict[str, Tensor | None], set[str]]]:
        return [
            (
                uncompiled(f"{path}.") if path else "",
                each._buffers,
                each._non_persistent_buffers_set,
            )
            for path, each in model.named_modules()
        ]

    def present() -> dict[str, Tensor]:
        first_names: dict[int, tuple[str, Tensor]] = {}
        for path, buffers, left_out in modules(_modules_added):
            for name, tensor in buffers.items() if buffers else ():
                if tensor is not None and name not in left_out:
                    first_names.setdefault(id(tensor), (path + name, tensor))
        return dict(first_names.values())

    return present


# How often any module has been given a submodule.
_modules_added = 0


def _count_module(*_: object) -> None:
    global _modules_added
    _modules_added += 1


nn.modules.module.register_module_module_registration_hook(_count_module)
