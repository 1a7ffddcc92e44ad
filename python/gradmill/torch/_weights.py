"""Tracks parameters whose keys hold their weights, and detects when a script has edited them.

Autograd's version counters miss an edit through `.data`, so this module uses checksums. The native
module computes them while it writes new weights, and they are compared once before each commit.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._native import Series, checksums, sample
from ._memory import FLOAT_TYPES, Array, Host, HostCache, read_numbers
from ._model import Parameter


class Weights:
    """A fixed list of parameters, with methods to move their weights to and from the keys."""

    def __init__(self, parameters: list[Parameter]) -> None:
        self.parameters, self.keys = parameters, [each.key for each in parameters]
        self._tensors = [each.tensor for each in parameters]
        self._cache = HostCache(self._tensors, [each.dtype for each in parameters])
        # The fingerprint of each staged batch at the last `note`. `edited` downloads a batch only
        # if its fingerprint has changed.
        self._fingerprints: tuple[Host, list[Tensor]] | None = None
        self._room: tuple[Host, list[Array]] | None = None

    def edited(self) -> list[Parameter]:
        """Returns the parameters that have changed since they last got their keys' values."""
        host = self._cache.get()
        found = list(zip(host.sharing, checksums(host.shared), strict=True))
        if suspects := [index for batch in self._changed_batches(host) for index in batch]:
            arrays = download([self.parameters[index] for index in suspects])
            found += zip(suspects, checksums(arrays), strict=True)
        parameters = self.parameters
        return [parameters[index] for index, now in found if now != parameters[index].checksum]

    def write_edits(self, series: Series) -> bool:
        """Sends the edited weights for the open step to start from. Returns True if any exist."""
        if edited := self.edited():
            series.write_weights([each.key for each in edited], download(edited))
        return bool(edited)

    def make_room(self) -> list[Array]:
        """Returns the arrays to write new weights to. Call `take` once they are written."""
        host = self._cache.get()
        self._room = host, host.make_room()
        return self._room[1]

    def take(self, sums: Sequence[int] | None = None) -> None:
        """Makes the values in the arrays from `make_room` the parameters' weights.

        `sums` are the checksums of those arrays, if the caller has them.
        """
        assert self._room is not None
        (host, arrays), self._room = self._room, None
        host.upload()
        self.note(checksums(arrays) if sums is None else sums, host)

    def fetch(self, series: Series) -> None:
        """Overwrites the parameters with their keys' values."""
        series.pull(self.keys, self.make_room())
        self.take()

    def note(self, sums: Sequence[int] | None = None, host: Host | None = None) -> None:
        """Records that the parameters match their keys, by storing their checksums."""
        host = host or self._cache.get()
        sums = checksums(host.download()) if sums is None else sums
        for parameter, checksum in zip(self.parameters, sums, strict=True):
            parameter.checksum = checksum
        self._fingerprints = host, host.fingerprints(host.batches)

    def outdate_graphs(self) -> None:
        """Makes autograd refuse any graph that has saved the old weights, as an optimizer does."""
        # Before 2.6, PyTorch takes only one tensor at a time.
        for tensors in [self._tensors] if torch.__version__ >= "2.6" else self._tensors:
            torch.autograd.graph.increment_version(tensors)

    def _changed_batches(self, host: Host) -> list[list[int]]:
        if self._fingerprints is None or self._fingerprints[0] is not host:
            return host.batches
        numbers = read_numbers([*self._fingerprints[1], *host.fingerprints(host.batches)])
        pairs = zip(host.batches, numbers, numbers[len(host.batches) :], strict=False)
        return [batch for batch, then, now in pairs if then != now]


class Sampler:
    """Computes a cheap digest that shows whether workers have the same tensors."""

    def __init__(self, tensors: list[Tensor], *, all_change: bool) -> None:
        """With `all_change`, each digest covers all staged batches. Otherwise they take turns."""
        dtypes = [each.dtype if each.dtype in FLOAT_TYPES else None for each in tensors]
        self._cache, self._all_change = HostCache(tensors, dtypes), all_change

    def digest(self, turn: int) -> int:
        """Hashes a sample of the tensors. Over successive `turn`s, the samples cover every byte."""
        host = self._cache.get()
        batches = host.batches
        if batches and not self._all_change:
            batches = [batches[turn % len(batches)]]
        return hash((sample(host.shared, turn), *read_numbers(host.fingerprints(batches))))


def download(parameters: list[Parameter]) -> list[Array]:
    return Host(
        [each.tensor for each in parameters], [each.dtype for each in parameters]
    ).download()
