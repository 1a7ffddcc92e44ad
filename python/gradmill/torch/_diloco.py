"""Training that communicates rarely: local steps, and an outer optimizer on the servers."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from .._errors import InvalidError
from .._optimizers import Nesterov, Optimizer
from .._store import KVStore
from . import _model
from ._update import Closure


class DiLoCo:
    """Each worker takes `local_steps` steps alone. Then the servers average how far the workers
    have moved, step on that as on a gradient, and all go on from the result.

    Args:
        optimizer: Any optimizer. Its state stays on this worker, and schedulers go on it.
        named_parameters: `model.named_parameters()`. Those that it trains become the keys.
        kv: The store. Its other keys, and its default optimizer, are left alone.
        local_steps: The steps between two rounds.
        outer: What the servers run. By default, `Nesterov(lr=0.7, momentum=0.9)`.
        quorum: With so many workers' changes, a round waits only `grace` seconds for the rest.
        grace: By default 0.1.
        compression: What the changes travel as.
        threshold: The step of "2bit".
        prefix: Goes before each key. By default it is empty, unless the names are taken.

    Attributes:
        optimizer, local_steps: As given.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]],
        kv: KVStore,
        local_steps: int,
        *,
        outer: Optimizer | None = None,
        quorum: int | None = None,
        grace: float | None = None,
        compression: Literal["fp16", "bf16", "int8", "2bit", "1bit"] | None = None,
        threshold: float | None = None,
        prefix: str | None = None,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer) or not isinstance(kv, KVStore):
            raise InvalidError("DiLoCo takes a torch.optim optimizer, named parameters and a store")
        if not isinstance(local_steps, int) or local_steps < 1:
            raise InvalidError(f"local_steps must be a whole number from 1, not {local_steps!r}")
        names = _model.names_of(named_parameters)
        trained = {each for group in optimizer.param_groups for each in group["params"]}
        if trained - names.keys():
            raise InvalidError("named_parameters lacks a parameter that the optimizer trains")
        prefix = _model.free_prefix(kv, names.values()) if prefix is None else prefix

        self.optimizer, self.local_steps, self._kv = optimizer, local_steps, kv
        self._parameters = [each for each in names if each in trained]
        self._keys = [prefix + names[each] for each in self._parameters]
        # The weights that this round has started from.
        self._origins = [each.detach().to("cpu", copy=True) for each in self._parameters]
        self._steps, self._weight, self._has_resumed = 0, 0.0, False
        kv.init(
            self._keys,
            self._origins,
            mode="sync" if quorum is None else f"quorum:{quorum}",
            grace=grace,
            reduce="mean",
            optimizer=outer or Nesterov(lr=0.7, momentum=0.9),
        )
        kv.set_compression(compression, threshold=threshold, keys=self._keys)
        self._fetch()

    def resume_round(self) -> int:
        """The local step at which the loop starts, and fetches the weights for it.

        That is 0 in a fresh job, and otherwise the first of the round that a `kv.load` has restored
        or that this worker joins. Call it once, before the loop.
        """
        rounds = self._kv.resume_round(self._keys)
        self._has_resumed = True
        self._fetch()
        return rounds * self.local_steps

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients."""
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure: Closure | None = None, *, weight: float = 1.0) -> float | None:
        """Takes a local step and, after every `local_steps`, a round.

        A worker's change counts by the sum of its steps' `weight`, such as their batch sizes.
        """
        if not 0 <= weight < float("inf"):
            raise InvalidError(f"the weight of a step must be 0 or more, not {weight}")
        if not self._has_resumed:
            self.resume_round()
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        self._steps, self._weight = self._steps + 1, self._weight + weight
        if self._steps == self.local_steps:
            self.synchronize()
        return loss

    @torch.no_grad()
    def synchronize(self) -> None:
        """Ends the round now, as after the last step. It does nothing if a round has just ended."""
        if not self._steps:
            return
        weight, self._steps, self._weight = self._weight, 0, 0.0
        pairs = zip(self._origins, self._parameters, strict=True)
        changes = [origin - parameter.cpu() for origin, parameter in pairs]
        try:
            self._kv.pushpull(self._keys, changes, out=self._origins, weight=weight)
        finally:
            # After a round that was skipped too, so that all workers go on from the same weights.
            self._return_to_origins()

    def _fetch(self) -> None:
        self._kv.pull(self._keys, out=self._origins)
        self._return_to_origins()

    @torch.no_grad()
    def _return_to_origins(self) -> None:
        for parameter, origin in zip(self._parameters, self._origins, strict=True):
            parameter.copy_(origin)
