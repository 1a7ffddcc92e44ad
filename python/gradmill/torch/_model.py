"""What the optimizer is told of the model: the names of its parameters, and its buffers."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count

from torch import Tensor, nn

from .._errors import InvalidError
from .._store import KVStore

Buffers = nn.Module | Iterable[Tensor | tuple[str, Tensor]]

# The keys that are no parameters. Checkpoints leave out such names.
START, BUFFERS, USAGE = "#transient-start", "#transient-buffers", "#transient-usage"


def names_of(named_parameters: Iterable[tuple[str, Tensor]]) -> dict[Tensor, str]:
    """A tied parameter goes by its first name."""
    names: dict[Tensor, str] = {}
    for entry in named_parameters:
        if not isinstance(entry, tuple):
            raise InvalidError("expected pairs of name and parameter: pass named_parameters()")
        if nn.parameter.is_lazy(entry[1]):
            raise InvalidError(f"{entry[0]} has no shape yet; run the model once before wrapping")
        names.setdefault(entry[1], entry[0])
    for shared, uses in Counter(names.values()).items():
        if uses > 1:
            raise InvalidError(f"{uses} parameters are named {shared}; give each model a prefix")
    return names


def free_prefix(kv: KVStore, names: Iterable[str]) -> str:
    """The first of "", "2/", "3/" and so on under which no key of a model is taken."""
    keys = [START, BUFFERS, USAGE, *names]
    prefixes = (f"{number}/" if number > 1 else "" for number in count(1))
    return next(prefix for prefix in prefixes if not any(prefix + key in kv for key in keys))


def buffer_source(buffers: Buffers | None) -> Callable[[], dict[str, Tensor]]:
    """What gives the buffers as they are at the time, by name."""
    if isinstance(buffers, nn.Module):
        return lambda: dict(buffers.named_buffers())
    pairs = (
        (f"#buffer{number}", each) if isinstance(each, Tensor) else each
        for number, each in enumerate(buffers or ())
    )
    # Weak, so that it shows when a module has put another tensor in the place of one.
    known = [(name, weakref.ref(tensor)) for name, tensor in pairs]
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


def transient(buffers: Buffers | None) -> set[str]:
    """The buffers that a model leaves out of its state_dict."""
    if not isinstance(buffers, nn.Module):
        return set()
    return {
        f"{path}.{name}" if path else name
        for path, module in buffers.named_modules()
        for name in module._non_persistent_buffers_set
    }
