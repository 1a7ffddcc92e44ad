"""Finds the model behind `named_parameters`, for a wrapper that is not given `buffers=`.

Without the model, a wrapper could neither share nor save buffers such as a batch norm's statistics.
A parameter does not refer to its module, so this searches the modules that exist.
"""

import gc
import threading
from collections.abc import Iterator
from itertools import chain, starmap
from typing import Any

from torch import Tensor, nn

# Keeps one thread's search from freezing or unfreezing objects during that of another.
_SEARCH_LOCK = threading.Lock()


class FoundModels(nn.Module):
    """Presents several models as one, each under the prefix that its parameters' names have."""

    def __init__(self, roots: list[tuple[str, nn.Module]]) -> None:
        super().__init__()
        self._roots = roots

    def named_modules(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Module]]:
        for prefix, root in self._roots:
            yield from root.named_modules(prefix=prefix.removesuffix("."))

    def has_buffers(self) -> bool:
        """Returns whether the models have any buffer now, persistent or not."""
        return any(True for _, root in self._roots for _ in root.buffers())


def outermost_modules(model: object) -> list[nn.Module]:
    """Returns the modules that a `buffers=` argument or a result of `find_models` stands for."""
    if isinstance(model, FoundModels):
        return [root for _, root in model._roots]
    return [model] if isinstance(model, nn.Module) else []


def find_models(names: dict[Tensor, str]) -> FoundModels:
    """Returns the modules whose `named_parameters()` gave `names`.

    A module matches if its own name for a parameter is the end of that parameter's name in `names`.
    Every module around a parameter may match, and the outermost one counts.
    """
    modules = _live_modules(names)
    matches = [
        (prefix, each) for each in modules if (prefix := _prefix_of(each, names)) is not None
    ]
    roots: list[tuple[str, nn.Module]] = []
    covered: set[Tensor] = set()
    # The order must be the same on every worker, so it depends only on names.
    for prefix, module in sorted(
        matches, key=lambda match: _outermost_first(match[0], match[1], names)
    ):
        parameters = {each for each in module.parameters() if each in names}
        if covered.isdisjoint(parameters):
            roots.append((prefix, module))
            covered |= parameters
    return FoundModels(roots)


def uncompiled(name: str) -> str:
    """Returns the name that a parameter or buffer had before `torch.compile`."""
    return name.replace("_orig_mod.", "")


def _live_modules(names: dict[Tensor, str]) -> list[nn.Module]:
    with _SEARCH_LOCK:
        modules = _tracked_modules()
        # The collector lists nothing that `gc.freeze` has set aside, which may include the model.
        if _may_be_frozen() and not _has_whole_model(modules, names):
            gc.unfreeze()
            modules = _tracked_modules()
            gc.freeze()
    return modules


def _may_be_frozen() -> bool:
    """Returns whether the script has called `gc.freeze` since it could first make a module.

    The count of frozen objects cannot tell, because Python 3.12 freezes some of its own. But the
    class `nn.Module` is older than every module, so it is frozen whenever any module is.
    """
    if not gc.get_freeze_count():
        return False
    # A class refers to its `__mro__`, and the collector reports no referrer that is frozen.
    return all(each is not nn.Module for each in gc.get_referrers(nn.Module.__mro__))


def _has_whole_model(modules: list[nn.Module], names: dict[Tensor, str]) -> bool:
    """Returns whether `modules` have all named parameters under exactly those names."""
    roots = [each for each in modules if _prefix_of(each, names) == ""]
    return names.keys() <= {parameter for each in roots for parameter in each.parameters()}


def _tracked_modules() -> list[nn.Module]:
    """Returns the modules that the garbage collector tracks.

    The list of all objects may hold a tuple that another thread is still building, and that thread
    fails if it goes on while the list exists. So the list is made, read and dropped within the one
    call of `set`, which runs no Python code and therefore lets no other thread run.
    """
    types = set(map(type, chain.from_iterable(starmap(gc.get_objects, [()]))))
    classes = {each for each in types if issubclass(each, nn.Module)} - {FoundModels}
    # Every object refers to its class.
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def _prefix_of(module: nn.Module, names: dict[Tensor, str]) -> str | None:
    """Returns what `names` puts before the module's own names, or None if it does not match."""
    # A module whose constructor has failed, or is still running, may have no parameters yet.
    if "_parameters" not in vars(module):
        return None
    prefixes = set()
    for own_name, parameter in nn.Module.named_parameters(module):
        if (name := names.get(parameter)) is not None:
            if not name.endswith(own_name := uncompiled(own_name)):
                return None
            prefixes.add(name.removesuffix(own_name))
    return prefixes.pop() if len(prefixes) == 1 else None


def _outermost_first(
    prefix: str, module: nn.Module, names: dict[Tensor, str]
) -> tuple[int, int, list[str]]:
    """Returns a sort key that puts outer modules before inner ones."""
    own = sorted(names[each] for each in module.parameters() if each in names)
    return len(prefix), -len(own), own
