"""Gives each step and part its batch of a data set."""

import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate

from .. import _generators
from .._errors import InvalidError
from ._parts import Step

# How many batches are requested ahead for each process, in addition to the batch in use.
_AHEAD = 2

# Identifies a batch by the numbers of its step and its part.
_Place = tuple[int, int]


class Loader:
    """A `DataLoader` for steps with parts. Each example is used once in each epoch.

        loader = Loader(dataset, batch_size=32, parts=8, num_workers=2)
        for step in optimizer.steps(10 * loader.steps_per_epoch, parts=8):
            for inputs, labels in loader.batches(step):
                criterion(model(inputs), labels).backward()
            optimizer.step()

    A batch, and what random transforms do to it, depends only on the seed, the step and the part.

    Args:
        dataset: Any object that supports `len` and indexing.
        batch_size: The number of examples in one part.
        parts: As in `optimizer.steps`.
        shuffle: Whether each epoch uses a new random order.
        seed: Seeds the order and the random transforms. It must be the same on all workers.
        drop_last: Whether an epoch leaves out a last batch that would be short.
        num_workers: The number of processes that fetch batches ahead. With 0, this process fetches
            each batch when it is needed.
        collate_fn: Turns a list of examples into a batch.

    Attributes:
        parts: As given.
        steps_per_epoch: The number of steps in an epoch, whose last step may have empty parts.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        parts: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        least = {"batch_size": 1, "parts": 1, "seed": 0, "num_workers": 0}
        for name, value in zip(least, [batch_size, parts, seed, num_workers], strict=True):
            if not isinstance(value, int) or value < least[name]:
                raise InvalidError(f"{name} is a whole number from {least[name]}, not {value!r}")
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise InvalidError(
                "any worker may need any batch, so the data set needs a length and an index"
            )
        self._length = len(dataset)
        self._used = self._length - (self._length % batch_size if drop_last else 0)
        if not self._used:
            raise InvalidError(f"a data set of {self._length} examples gives no batch")
        self.parts, self.steps_per_epoch = parts, -(-self._used // (parts * batch_size))
        self._batch_size, self._shuffle, self._num_workers = batch_size, shuffle, num_workers
        self._fetcher = _Fetcher(dataset, collate_fn or default_collate, seed)
        self._orders: dict[int, npt.NDArray[np.int64]] = {}
        self._pool: ProcessPoolExecutor | None = None
        self._fetches: dict[_Place, Future[Any]] = {}

    def batches(self, step: Step) -> Iterator[Any]:
        """Runs `step.parts()`, and yields the batch of each part.

        A short batch gets a proportionally smaller weight in the mean.
        """
        if not isinstance(step, Step) or step._num_parts != self.parts:
            raise InvalidError(f"this loader is for optimizer.steps(total, parts={self.parts})")
        # The next step will most likely deal this worker the same parts.
        dealt = step._series.dealt_parts()
        expected = [(number, part) for number in (step.number, step.number + 1) for part in dealt]
        for part in step.parts():
            place = step.number, part
            indices = self.indices(*place)
            step.weigh(len(indices) / self._batch_size)
            if indices and self._num_workers:
                expected = [each for each in expected if each != place]
                yield self._fetch_ahead([place, *expected[: _AHEAD * self._num_workers]])
            elif indices:
                yield self._fetcher(place, indices)

    def indices(self, step: int, part: int) -> list[int]:
        """Returns the indices in the data set of the examples of one part of a step."""
        epoch, within = divmod(step, self.steps_per_epoch)
        start = (within * self.parts + part) * self._batch_size
        end = min(start + self._batch_size, self._used)
        if not self._shuffle:
            return list(range(start, end))
        if epoch not in self._orders:
            self._orders = {
                each: order for each, order in self._orders.items() if each == epoch - 1
            }
            generator = np.random.default_rng([self._fetcher.seed, epoch])
            self._orders[epoch] = generator.permutation(self._length)
        return [int(index) for index in self._orders[epoch][start:end]]

    def _fetch_ahead(self, places: list[_Place]) -> Any:
        """Has the processes fetch these batches, cancels all others, and waits for the first."""
        if self._pool is None:
            self._pool = ProcessPoolExecutor(self._num_workers, None, _start, (self._fetcher,))
            weakref.finalize(self, self._pool.shutdown, wait=False, cancel_futures=True)
        for place in self._fetches.keys() - set(places):
            self._fetches.pop(place).cancel()
        for place in places:
            if place not in self._fetches and (indices := self.indices(*place)):
                self._fetches[place] = self._pool.submit(_fetch, place, indices)
        return self._fetches.pop(places[0]).result()


@dataclass
class _Fetcher:
    """Builds a batch, with random generators that are seeded by its step and part."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int

    def __call__(self, place: _Place, indices: list[int]) -> Any:
        with _generators.seeded(self.seed, *place, "batch"):
            if fetch_all := getattr(self.dataset, "__getitems__", None):
                return self.collate(fetch_all(indices))
            return self.collate([self.dataset[index] for index in indices])


# The rest runs in the loader's processes.
_fetcher: _Fetcher


def _start(fetcher: _Fetcher) -> None:
    global _fetcher
    _fetcher = fetcher
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Ends this process when the worker ends.

    A forked process shares the worker's sockets, so it would make a killed worker seem alive.
    """
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _fetch(place: _Place, indices: list[int]) -> Any:
    return _fetcher(place, indices)
