"""What the two kinds of update have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._errors import InvalidError, RoundError
from .._store import Handle, KVStore


@dataclass(eq=False)
class Trained:
    """A parameter that the optimizer trains."""

    tensor: Tensor
    name: str
    key: str
    # The first layers are needed first.
    priority: int

    def gradient(self) -> Tensor | None:
        gradient = self.tensor.grad
        if gradient is not None and gradient.layout != torch.strided:
            raise InvalidError(
                f"the gradient of {self.name} is sparse; create its layer with sparse=False"
            )
        return gradient


class Update(ABC):
    """The rounds of one optimizer. Each has `begin`, any number of `send`, and `finish`."""

    def __init__(
        self, kv: KVStore, optimizer: torch.optim.Optimizer, clip_norm: float | None
    ) -> None:
        self.kv, self.optimizer, self.clip_norm = kv, optimizer, clip_norm
        # As in DDP, a worker with no gradient counts as one with zeros.
        self.weight = 1.0 if "async" in kv.type else 1 / kv.num_workers

    @abstractmethod
    def adopt(self, parameters: list[Trained]) -> None:
        """Creates the keys of parameters that are trained for the first time."""

    @abstractmethod
    def take_weights(self, parameters: list[Trained]) -> None:
        """Goes on from the parameters' present values, which are the same on every worker."""

    @abstractmethod
    def begin(self, parameters: list[Trained]) -> None:
        """Opens a round. If this raises, nothing has been sent."""

    @abstractmethod
    def send(self, parameter: Trained) -> None:
        """Starts on a gradient that backward has just completed."""

    @abstractmethod
    def finish(self, touched: list[Trained]) -> None:
        """Sends the rest, and waits. `touched` have a new gradient on this worker."""

    @abstractmethod
    def step(self, closure: Callable[[], float] | None) -> float | None:
        """Does what is left of the optimizer's step after the round."""


def wait_for_all(handles: Iterable[Handle]) -> RoundError | None:
    """Returns the error of a skipped round, after which the others must still be waited for."""
    skipped = []
    for handle in handles:
        try:
            handle.wait()
        except RoundError as error:
            skipped.append(error)
    # In a clip_norm group every key skips, but only one error names the worker at fault.
    return min(skipped, key=lambda error: "of worker" not in str(error), default=None)
