"""`update="local"`: the servers average the gradients, and each worker steps, as under DDP."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from .._errors import InvalidError
from .._reading import Handle
from .._store import KVStore
from ._update import Closure, Trained, Update, wait_for_all


class LocalUpdate(Update):
    ends_with_backward = True
    cut_short = (
        "backward has sent some gradients, and then failed or produced one again. To recover from "
        "an error in backward, or to share parameters between reentrant checkpoints, "
        "pass overlap=False"
    )

    def __init__(
        self,
        kv: KVStore,
        optimizer: torch.optim.Optimizer,
        clip_norm: float | None,
        usage_key: str,
        count: int,
    ) -> None:
        if "async" in kv.type:
            raise InvalidError(f'update="local" averages every step; use dist_sync, not {kv.type}')
        super().__init__(kv, optimizer, clip_norm)
        self._round: list[Trained] = []
        self._sent: dict[Trained, Handle] = {}
        # After a round in which another worker had no backward pass: each average, and its version.
        self._averages: list[tuple[Trained, Tensor, int]] = []
        # For each named parameter, the number of workers that have a new gradient for it. The last
        # is the number that have none at all.
        self._usage_key, self._usage = (
            usage_key,
            torch.zeros(count + 1, dtype=torch.int32, device="cpu"),
        )
        kv.init(usage_key, self._usage, optimizer=None)

    def adopt(self, parameters: list[Trained]) -> None:
        self.kv.init(
            [each.key for each in parameters], [each.tensor for each in parameters], optimizer=None
        )

    def note_weights(self, parameters: list[Trained]) -> None:
        """Nothing depends on that."""

    def take_weights(self, parameters: list[Trained]) -> None:
        """The servers hold only gradients."""

    def begin(self, parameters: list[Trained]) -> None:
        self._round, self._sent = parameters, {}

    def send(self, parameter: Trained) -> None:
        if parameter in self._sent:
            raise InvalidError(f"{parameter.name}: {self.cut_short}")
        self._sent[parameter] = self.exchange(parameter)

    def finish(self, touched: list[Trained]) -> None:
        self._usage.zero_()
        self._usage[[each.position for each in touched] or [-1]] = 1
        usage = self.kv.pushpull_async(self._usage_key, self._usage, out=self._usage, priority=1)
        handles = [self._sent.get(each) or self.exchange(each) for each in self._round]
        self._sent = {}
        if skipped := wait_for_all([usage, *handles]):
            raise skipped
        users = self._usage.tolist()
        with torch.no_grad():
            for each in self._round:
                if users[each.position]:
                    if each.tensor.grad is None:
                        each.tensor.grad = torch.empty_like(each.tensor)
                    each.tensor.grad.copy_(self.arrival(each))
        averaged = self._round if touched and users[-1] else []
        gradients = [(each, each.tensor.grad) for each in averaged]
        self._averages = [
            (each, grad, grad._version) for each, grad in gradients if grad is not None
        ]

    def _refuse_lone_edits(self) -> None:
        """A worker with no backward pass gets the average only in `step`, too late to edit it."""
        averages, self._averages = self._averages, []
        for parameter, gradient, version in averages:
            if parameter.tensor.grad is not gradient or gradient._version != version:
                raise InvalidError(
                    f"the gradient of {parameter.name} was changed after backward, but a worker "
                    "that skipped backward cannot do the same. Pass clip_norm=, or let that worker "
                    "run backward on any batch with its loss times 0"
                )

    def step(self, closure: Closure | None, run_round: Callable[[], None]) -> float | None:
        def evaluate() -> float | None:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            run_round()
            self._refuse_lone_edits()
            if self.clip_norm is not None:
                torch.nn.utils.clip_grad_norm_(
                    [each.tensor for each in self._round], self.clip_norm
                )
            return loss

        if closure is not None:
            return self.optimizer.step(cast(Closure, evaluate))
        evaluate()
        return self.optimizer.step()
