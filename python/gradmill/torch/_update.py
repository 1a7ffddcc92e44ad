"""What the two kinds of update have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .._errors import InvalidError, RoundError
from .._reading import Handle
from .._store import KVStore

Closure = Callable[[], float]


@dataclass(eq=False)
class Trained:
    """A parameter that the optimizer trains."""

    tensor: Tensor
    name: str
    key: str
    # Among the named parameters. The first layers are needed first.
    position: int

    def gradient(self) -> Tensor | None:
        gradient = self.tensor.grad
        if gradient is not None and gradient.layout != torch.strided:
            raise InvalidError(
                f"the gradient of {self.name} is sparse; create its layer with sparse=False"
            )
        return gradient


class Update(ABC):
    """The rounds of one optimizer. Each has `begin`, any number of `send`, and `finish`."""

    # Whether a round ends with backward, rather than in `step`.
    ends_with_backward: ClassVar[bool]
    # What to say when gradients have been sent, and the round cannot end as it should.
    cut_short: ClassVar[str]

    def __init__(
        self, kv: KVStore, optimizer: torch.optim.Optimizer, clip_norm: float | None
    ) -> None:
        self.kv, self.optimizer, self.clip_norm = kv, optimizer, clip_norm
        # As in DDP, a worker with no gradient counts as one with zeros.
        self._weight = 1.0 if "async" in kv.type else 1 / kv.num_workers
        # Results wait here until backward is over: it still reads the weights, and the memory of
        # a gradient may be on its way to earlier layers too.
        self._arrivals: dict[Trained, Tensor] = {}

    def arrival(self, parameter: Trained) -> Tensor:
        if parameter not in self._arrivals:
            tensor = parameter.tensor
            self._arrivals[parameter] = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
        return self._arrivals[parameter]

    def exchange(self, parameter: Trained) -> Handle:
        """Pushes the gradient, or abstains if there is none, and pulls into the arrival."""
        gradient, out = parameter.gradient(), self.arrival(parameter)
        value, weight = (out, 0.0) if gradient is None else (gradient, self._weight)
        return self.kv.pushpull_async(
            parameter.key, value, out=out, priority=-parameter.position, weight=weight
        )

    @abstractmethod
    def adopt(self, parameters: list[Trained]) -> None:
        """Creates the keys of parameters that are trained for the first time."""

    @abstractmethod
    def note_weights(self, parameters: list[Trained]) -> None:
        """Notes that the parameters and their keys hold the same values now."""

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
    def step(self, closure: Closure | None, run_round: Callable[[], None]) -> float | None:
        """Takes the optimizer's step. `run_round` finishes the round, unless backward has."""


def wait_for_all(handles: Iterable[Handle]) -> RoundError | None:
    """Returns the error of a skipped round, after which the others must still be waited for."""
    skipped = []
    for handle in handles:
        try:
            handle.wait()
        except RoundError as error:
            skipped.append(error)
    # In a clip_norm group every key skips, but only one error names the cause.
    return min(skipped, key=lambda error: "clip_norm group" in str(error), default=None)
