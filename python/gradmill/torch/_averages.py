"""Puts lazy averages in the place of gradients, and finds what the script has done with them."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._native import checksums
from ._lazy import Average, LazyGradient, Source
from ._memory import Host
from ._model import Parameter
from ._outbox import Chunk


class Edits(NamedTuple):
    """The gradients that an update is to use."""

    # The keys whose sums are only scaled, by their scale.
    scaled: dict[float, list[str]]
    # Those whose `.grad` has been changed in any other way, with its values.
    replaced: dict[Parameter, Tensor]


class Averages:
    """Those of the last backward pass, from `install` until `release`.

    Making a tensor subclass takes microseconds, so a parameter's is used again for the next pass,
    unless the script has kept it.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._chunks: list[Chunk] | None = None
        # These three go together.
        self._parameters: list[Parameter] = []
        self._averages: list[Average] = []
        self._lazies: list[LazyGradient] = []
        # Those for which this worker has had no gradient.
        self._unused: set[Parameter] = set()
        self._is_installed = False

    def install(
        self, chunks: list[Chunk], unused: list[Parameter], untouched: set[Parameter]
    ) -> None:
        """Replaces every gradient. No worker has had one for the `untouched`."""
        if chunks is not self._chunks:
            self._lay_out(chunks)
        self._unused, self._is_installed = set(unused), True
        self.source.begin(self._averages)
        for average in self._averages:
            average.is_remote, average.scale, average.value = True, 1.0, None
        shared, holders = [], _holders([each.tensor.grad for each in self._parameters])
        for parameter, lazy, count in zip(self._parameters, self._lazies, holders, strict=True):
            if count > _HOLDERS_OF_GRADIENT or (count and parameter.tensor.grad._base is not None):  # type: ignore[union-attr]
                shared.append((lazy.average, parameter.tensor.grad))
            elif count or parameter not in untouched:
                parameter.tensor.grad = lazy
            else:
                lazy.average.is_remote = False
        # The script has other ways to this memory, as with a flat buffer of all gradients.
        if shared:
            averages, gradients = map(list, zip(*shared, strict=True))
            self.source.read(averages, gradients, own=self.source.is_own)
            for average in averages:
                average.is_remote = False

    def edits(self, parameters: list[Parameter]) -> Edits:
        """It leaves out those of `parameters` whose `.grad` is None."""
        scaled, replaced, fetched = defaultdict(list), {}, {}
        installed = dict(zip(self._parameters, self._lazies, strict=True))
        for parameter in parameters:
            gradient, lazy = parameter.tensor.grad, installed.get(parameter)
            if gradient is None:
                continue
            if lazy is None or gradient is not lazy:
                is_lazy = isinstance(gradient, LazyGradient)
                replaced[parameter] = gradient.fetched() if is_lazy else gradient  # type: ignore[attr-defined]
            elif lazy.average.is_remote:
                scaled[lazy.average.scale].append(parameter.key)
            else:
                fetched[parameter] = lazy.average
        unchanged = _unchanged(list(fetched.values()))
        for parameter, average in fetched.items():
            if average in unchanged:
                scaled[average.scale].append(parameter.key)
            elif average.value is not None:
                replaced[parameter] = average.value
        return Edits(scaled, replaced)

    def release(self, *, to_own: bool) -> bool:
        """Makes every `.grad` a plain tensor. Returns whether any had not been cleared.

        With `to_own` that is this worker's own gradient, unless it has been edited. That needs no
        fetch, and the next pass gives the same average as if it had added to the last one.
        """
        if not self._is_installed:
            return False
        pairs = zip(self._parameters, self._lazies, strict=True)
        attached = {each: lazy.average for each, lazy in pairs if each.tensor.grad is lazy}
        del pairs
        counts = _holders(self._lazies)
        held = [
            index
            for index, count in enumerate(counts)
            if count > _HOLDERS_OF_LAZY and self._parameters[index] not in attached
        ]
        wanted = [self._averages[index] for index in held]
        self.source.fetch(wanted if to_own else [*wanted, *attached.values()])
        if to_own and attached:
            self._take_own(attached)
        for parameter, average in attached.items():
            parameter.tensor.grad = average.value
        self._is_installed = False
        # One that the script has kept must keep its value, so the next pass gets new ones.
        if held or not to_own:
            self._chunks = None
        return any(each.tensor.grad is not None for each in self._parameters)

    def as_sent(self) -> None:
        """Forgets how the script has scaled the averages."""
        for average in self._averages:
            average.scale = 1.0

    def _take_own(self, attached: dict[Parameter, Average]) -> None:
        unchanged = _unchanged([each for each in attached.values() if not each.is_remote])
        pushed, values = [], []
        for parameter, average in attached.items():
            if average.is_remote or average in unchanged:
                value = average.make_empty()
                average.set(value.zero_() if parameter in self._unused else value)
                if parameter not in self._unused:
                    pushed.append(average)
                    values.append(value)
        self.source.read(pushed, values, own=True)

    def _lay_out(self, chunks: list[Chunk]) -> None:
        self._chunks, self._parameters, self._averages = chunks, [], []
        for chunk in chunks:
            neighbours: list[Average] = []
            for parameter in chunk.parameters:
                tensor = parameter.tensor
                dtype = getattr(tensor, "grad_dtype", None) or tensor.dtype
                strides = torch.empty_like(tensor, device="meta").stride()
                layout = tensor.shape, strides, dtype, tensor.device
                neighbours.append(
                    Average(self.source, parameter.key, parameter.dtype, layout, neighbours)
                )
            self._parameters += chunk.parameters
            self._averages += neighbours
        self._lazies = list(map(LazyGradient, self._averages))


def _unchanged(averages: list[Average]) -> set[Average]:
    """Of some that have been fetched, those that still hold what they did then."""
    known = {each: each.value for each in averages if each.checksum is not None}
    values = [value for value in known.values() if value is not None]
    sums = checksums(Host(values, [each.key_dtype for each in known]).download())
    return {each for each, checksum in zip(known, sums, strict=True) if each.checksum == checksum}


def _holders(tensors: Sequence[Tensor | None]) -> list[int]:
    """For each, a count of its references from Python and from C++, or 0 for None."""
    return [0 if each is None else sys.getrefcount(each) + each._use_count() for each in tensors]


def _usual_holders() -> tuple[int, int]:
    """What `_holders` gives for a `.grad`, and for a tensor, that nothing else refers to."""
    parameter = torch.empty(0, device="cpu")
    parameter.grad = torch.empty(0, device="cpu")
    return _holders([parameter.grad])[0], _holders([torch.empty(0, device="cpu")])[0]


_HOLDERS_OF_GRADIENT, _HOLDERS_OF_LAZY = _usual_holders()
