"""What a wrapper is told of the model: its parameters and buffers, by name."""

import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor, nn

from .._errors import InvalidError
from .._store import KVStore

Buffers = nn.Module | Iterable[Tensor | tuple[str, Tensor]]

# Checkpoints and `keys()` leave out a key with this in its name.
HIDDEN = "#transient"

# Every wrapper has this key, after its prefix.
MIRROR = f"{HIDDEN}-mirror"


@dataclass(eq=False, slots=True)
class Parameter:
    """One that has a key."""

    tensor: Tensor
    name: str
    key: str
    # That of the key.
    dtype: torch.dtype
    # Among the named parameters. Backward tends to reach the last first.
    position: int
    # Where the key holds its weights: the checksum that they had when they were last the same.
    checksum: int | None = None


def names_of(named_parameters: Iterable[tuple[str, Tensor]]) -> dict[Tensor, str]:
    """A tied parameter goes by the name that it has first."""
    names: dict[Tensor, str] = {}
    for entry in named_parameters:
        if not isinstance(entry, tuple):
            raise InvalidError("expected pairs of name and parameter: pass named_parameters()")
        if nn.parameter.is_lazy(entry[1]):
            raise InvalidError(f"{entry[0]} has no shape yet; run the model once before wrapping")
        names.setdefault(entry[1], _uncompiled(entry[0]))
    for shared, uses in Counter(names.values()).items():
        if uses > 1:
            raise InvalidError(f"{uses} parameters are named {shared}; give each model a prefix")
    return names


def free_prefix(kv: KVStore, names: Iterable[str]) -> str:
    """The first of "", "2/", "3/" and so on under which no key of a model is taken."""
    keys = [MIRROR, *names]
    prefixes = (f"{number}/" if number > 1 else "" for number in count(1))
    return next(prefix for prefix in prefixes if not any(prefix + key in kv for key in keys))


def buffer_source(buffers: Buffers | None) -> Callable[[], dict[str, Tensor]]:
    """What gives the buffers as they are at the time. Of a model, only the persistent ones."""
    if isinstance(buffers, nn.Module):
        return _buffers_of_model(buffers)
    pairs = (
        (f"#buffer{number}", each) if isinstance(each, Tensor) else each
        for number, each in enumerate(buffers or ())
    )
    # Weak, so that it shows when a module has put another tensor in the place of one.
    known = [(_uncompiled(name), weakref.ref(tensor)) for name, tensor in pairs]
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
    """The names of those that belong to batch norms. A pass that changes them does not use them."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    norms = (each for each in modules if type(each).__module__ == nn.BatchNorm1d.__module__)
    theirs = {buffer for norm in norms for buffer in norm.buffers()}
    return {name for name, buffer in buffers.items() if buffer in theirs}


def describe(name: str, tensor: Tensor) -> str:
    return f"{name} ({str(tensor.dtype).removeprefix('torch.')}, {list(tensor.shape)})"


def layout_digest(tensors: Mapping[str, Tensor]) -> int:
    """A positive int32 that stands for their names, types and shapes, in any order."""
    text = "\n".join(describe(name, tensors[name]) for name in sorted(tensors))
    return zlib.crc32(text.encode()) >> 1 | 1


def _buffers_of_model(model: nn.Module) -> Callable[[], dict[str, Tensor]]:
    # Walking a large model at every step would take milliseconds.
    modules = [
        (_uncompiled(f"{path}.") if path else "", each._buffers, each._non_persistent_buffers_set)
        for path, each in model.named_modules()
    ]

    def present() -> dict[str, Tensor]:
        first_names: dict[int, tuple[str, Tensor]] = {}
        for path, buffers, left_out in modules:
            for name, tensor in buffers.items() if buffers else ():
                if tensor is not None and name not in left_out:
                    first_names.setdefault(id(tensor), (path + name, tensor))
        return dict(first_names.values())

    return present


def _uncompiled(name: str) -> str:
    """The name that it had before `torch.compile`."""
    return name.replace("_orig_mod.", "")
