"""`update="local"`: the servers average the gradients, and each worker steps, as under DDP."""

from collections.abc import Callable

import torch

from .._errors import InvalidError
from .._store import Handle, KVStore
from ._update import Trained, Update, wait_for_all


class LocalUpdate(Update):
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
        # For each named parameter, the number of workers that have a new gradient for it.
        self._usage_key, self._usage = (
            usage_key,
            torch.zeros(count, dtype=torch.int32, device="cpu"),
        )
        kv.init(usage_key, self._usage, optimizer=None)

    def adopt(self, parameters: list[Trained]) -> None:
        self.kv.init(
            [each.key for each in parameters], [each.tensor for each in parameters], optimizer=None
        )

    def take_weights(self, parameters: list[Trained]) -> None:
        """The servers hold only gradients."""

    def begin(self, parameters: list[Trained]) -> None:
        self._round, self._sent = parameters, {}

    def send(self, parameter: Trained) -> None:
        if parameter in self._sent:
            raise InvalidError(
                f"{parameter.name} got a second gradient in one backward pass; "
                "checkpoint with use_reentrant=False, or pass overlap=False"
            )
        gradient = parameter.gradient()
        self._sent[parameter] = self.kv.pushpull_async(
            parameter.key, gradient, out=gradient, priority=parameter.priority, weight=self.weight
        )

    def finish(self, touched: list[Trained]) -> None:
        self._usage.zero_()
        self._usage[[-each.priority for each in touched]] = 1
        usage = self.kv.pushpull_async(self._usage_key, self._usage, out=self._usage, priority=1)
        # Whether the gradient of one of these changes depends on the other workers.
        unsent = {
            each: self._send_into_copy(each) for each in self._round if each not in self._sent
        }
        if skipped := wait_for_all([usage, *self._sent.values(), *unsent.values()]):
            raise skipped
        with torch.no_grad():
            for each, handle in unsent.items():
                if not self._usage[-each.priority]:
                    continue
                if each.tensor.grad is None:
                    each.tensor.grad = torch.empty_like(each.tensor)
                each.tensor.grad.copy_(handle.wait())
        self._sent = {}

    def step(self, closure: Callable[[], float] | None) -> float | None:
        if self.clip_norm is None:
            return self.optimizer.step() if closure is None else self.optimizer.step(closure)
        if closure is not None:
            raise InvalidError("clip_norm cannot reach into a closure; call clip_grad_norm_ there")
        torch.nn.utils.clip_grad_norm_([each.tensor for each in self._round], self.clip_norm)
        return self.optimizer.step()

    def _send_into_copy(self, parameter: Trained) -> Handle:
        tensor, gradient = parameter.tensor, parameter.gradient()
        out = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        value, weight = (out, 0.0) if gradient is None else (gradient, self.weight)
        return self.kv.pushpull_async(
            parameter.key, value, out=out, priority=parameter.priority, weight=weight
        )
