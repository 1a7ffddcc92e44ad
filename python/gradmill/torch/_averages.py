"""Replaces each `.grad` with a lazy average, and later finds out how the script has edited it.

`_lazy.py` defines the lazy tensors, and `ServerReplica` uses this module to manage them. Reference
counts tell whether the script still holds a gradient, so take care not to add a reference to a
tensor before `_holders` counts it.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import checksums
from ._lazy import Average, LazyGradient, Source
from ._memory import Host
from ._model import Parameter
from ._outbox import Chunk


class Edits(NamedTuple):
    """The gradients that an update is to use."""

    # The keys whose sums the script has at most scaled, grouped by the scale.
    scaled: dict[float, list[str]]
    # The parameters whose `.grad` the script has changed in any other way, with the new values.
    replaced: dict[Parameter, Tensor]


class Averages:
    """The lazy averages of the last backward pass, which last from `install` until `release`.

    Creating an instance of a tensor subclass takes microseconds, so each parameter's lazy tensor is
    reused for the next pass, unless the script has kept a reference to it.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        # The chunks that the lazy tensors were created for, or None if new ones are needed.
        self._chunks: list[Chunk] | None = None
        # These three have one entry for each parameter, in the same order.
        self._parameters: list[Parameter] = []
        self._averages: list[Average] = []
        self._lazy_of: dict[Parameter, LazyGradient] = {}
        # The parameters for which this worker had no gradient.
        self._unused: set[Parameter] = set()
        # The parameters that could not get a lazy tensor, each with its plain `.grad`, into which
        # the average was copied.
        self._shared: list[tuple[Parameter, Any]] = []
        # The chunks whose gradients `replace_early` has all replaced.
        self._replaced: set[Chunk] = set()
        self._is_installed = False

    def replace_early(self, chunks: list[Chunk], chunk: Chunk) -> None:
        """Replaces the gradients of a chunk that has been sent, while backward is still running.

        This frees their memory, so that backward can reuse it while it is still in the cache.
        """
        if chunks is not self._chunks:
            self._lay_out(chunks)
        self._unused, self._is_installed, self.source.is_early = set(), True, True
        if not self._replace(chunk, set()):
            self._replaced.add(chunk)

    def install(
        self, chunks: list[Chunk], unused: list[Parameter], untouched: set[Parameter]
    ) -> None:
        """Replaces every gradient with its average, at the end of a pass.

        This worker had no gradient for the `unused` parameters. No worker had one for the
        `untouched` parameters, so their `.grad` stays None.
        """
        if chunks is not self._chunks:
            self._lay_out(chunks)
        self._unused, self._is_installed = set(unused), True
        self.source.begin(self._averages)
        rest, self._replaced = [each for each in chunks if each not in self._replaced], set()
        shared = [each for chunk in rest for each in self._replace(chunk, untouched)]
        self._shared = [(each, each.tensor.grad) for each in shared]
        if averages := [self._lazy_of[each].average for each in shared]:
            self.source.read(averages, [each for _, each in self._shared], own=self.source.is_own)

    def _replace(self, chunk: Chunk, untouched: set[Parameter]) -> list[Parameter]:
        """Replaces the gradients of one chunk, and returns the parameters that it had to skip.

        A parameter keeps its `.grad` if the script can reach that memory in another way, for
        example through a flat buffer of all gradients.
        """
        shared = []
        for parameter in chunk.parameters:
            average = (lazy := self._lazy_of[parameter]).average
            average.is_remote, average.scale, average.value = True, 1.0, None
            if (gradient := parameter.tensor.grad) is None:
                average.is_remote = parameter not in untouched
            elif gradient is lazy:
                continue
            elif _holders(gradient) > _HOLDERS_OF_GRADIENT or gradient._base is not None:
                average.is_remote = False
                shared.append(parameter)
            if average.is_remote:
                parameter.tensor.grad = lazy
        return shared

    def edits(self, parameters: list[Parameter]) -> Edits:
        """Finds how the script has changed the gradients. Any `.grad` that is None is left out."""
        scaled, replaced, fetched = defaultdict(list), {}, {}
        for parameter in parameters:
            gradient, lazy = parameter.tensor.grad, self._lazy_of.get(parameter)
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

    def release(self, *, to_own: bool, present_share: Callable[[], float] = lambda: 1.0) -> bool:
        """Makes every lazy `.grad` a plain tensor. Returns whether any average was left uncleared.

        Without `to_own`, each `.grad` becomes the average. With `to_own`, it becomes this worker's
        own gradient, unless the script has edited it. That needs no fetch, and the next pass gives
        the same average as if it had added to the last average.

        Under DDP, an idle worker does not carry the last average into the next pass. To match that,
        the own gradients are scaled by `present_share()`, the fraction of workers that were not
        idle.
        """
        if not self._is_installed:
            return False
        lazies = self._lazy_of
        # The averages that are still some parameter's `.grad`.
        attached = {
            each: lazies[each].average for each in lazies if each.tensor.grad is lazies[each]
        }
        # `held` lists the lazy tensors that are not a `.grad`, but that the script has kept.
        counts = map(_holders, lazies.values())
        held = [
            index
            for index, count in enumerate(counts)
            if count > _HOLDERS_OF_LAZY and self._parameters[index] not in attached
        ]
        wanted = [self._averages[index] for index in held]
        if self.source.is_early:
            self.source.is_early, self._replaced = False, set()
            self._take_own(
                attached
                | {
                    self._parameters[i]: self._averages[i]
                    for i in held
                    if self._averages[i].is_remote
                }
            )
        elif to_own:
            self.source.fetch(wanted)
            if attached and (share := present_share()) != 1:
                for average in attached.values():
                    average.scale *= share
            self._take_own(attached)
        else:
            self.source.fetch([*wanted, *attached.values()])
        for parameter, average in attached.items():
            parameter.tensor.grad = average.value
        kept, self._shared, self._is_installed = self._shared, [], False
        # A lazy tensor that the script has kept must keep its value, so the next pass gets new
        # ones.
        if held or not to_own:
            self._chunks = None
        return bool(attached) or any(each.tensor.grad is old for each, old in kept)

    def set_scale(self, scale: float) -> None:
        """Sets the scale of every average, replacing any scale that the script has applied."""
        for average in self._averages:
            average.scale = scale

    def _take_own(self, attached: dict[Parameter, Average]) -> None:
        """Gives each average that the script has not edited this worker's own gradient as value."""
        if not attached:
            return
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
        """Creates an average and a lazy tensor for each parameter of `chunks`."""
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
        self._lazy_of = dict(zip(self._parameters, map(LazyGradient, self._averages), strict=True))


def _unchanged(averages: list[Average]) -> set[Average]:
    """Returns those of the fetched `averages` that the script has not edited since the fetch."""
    known = {each: each.value for each in averages if each.checksum is not None}
    values = [value for value in known.values() if value is not None]
    sums = checksums(Host(values, [each.key_dtype for each in known]).download())
    return {each for each, checksum in zip(known, sums, strict=True) if each.checksum == checksum}


# PyTorch 2.3 does not tell how many references C++ has.
_use_count = getattr(Tensor, "_use_count", lambda _: 0)


def _holders(tensor: Tensor) -> int:
    """Counts the references to a tensor, from Python and from C++."""
    return sys.getrefcount(tensor) + _use_count(tensor)


def _usual_holders() -> tuple[int, int]:
    """Measures what `_holders` returns for a tensor to which the script has no reference.

    The count depends on how `_holders` is called, so the two calls here mirror those in
    `Averages._replace` and `Averages.release`.
    """
    parameter = torch.empty(0, device="cpu")
    parameter.grad = torch.empty(0, device="cpu")
    gradient = parameter.grad
    return _holders(gradient), next(map(_holders, [torch.empty(0, device="cpu")]))


_HOLDERS_OF_GRADIENT, _HOLDERS_OF_LAZY = _usual_holders()
