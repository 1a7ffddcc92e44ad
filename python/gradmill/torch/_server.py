"""`update="server"`: the servers step, and the workers fetch the weights.

A gradient that has been sent cannot be called back. So this notices whatever else has happened to
gradients, weights or settings, where plain PyTorch would have given another result.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import InvalidError
from .._optimizers import Optimizer
from .._store import Handle, KVStore
from . import _rules
from ._tensors import fingerprint
from ._update import Trained, Update, wait_for_all


class _Sent(NamedTuple):
    handle: Handle
    gradient: Tensor
    version: int
    fingerprint: Tensor


class ServerUpdate(Update):
    def __init__(
        self, kv: KVStore, optimizer: torch.optim.Optimizer, clip_norm: float | None
    ) -> None:
        _rules.check(optimizer)
        super().__init__(kv, optimizer, clip_norm)
        self._rules = self._translate()
        self._round: list[Trained] = []
        self._sent: dict[Trained, _Sent] = {}
        # The new weights wait here for `step`, since backward still reads the old ones.
        self._arrivals: dict[Trained, Tensor] = {}
        self._fingerprints: dict[Trained, Tensor] = {}

    def adopt(self, parameters: list[Trained]) -> None:
        # With its optimizer, a key that leaves no room for the state fails here.
        for group, rule in self._by_group(parameters, self._translate()):
            self.kv.init(
                [each.key for each in group], [each.tensor for each in group], optimizer=rule
            )
        for each in parameters:
            tensor = each.tensor
            self._arrivals[each] = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
            self._fingerprints[each] = fingerprint(tensor)

    def take_weights(self, parameters: list[Trained]) -> None:
        changed = [each for each in parameters if self._has_changed(each)]
        if self.kv.allreduce(len(changed)):
            outs = [self._arrivals[each] for each in parameters]
            self.kv.broadcast(
                [each.key for each in parameters], [each.tensor for each in parameters], out=outs
            )
        self._fingerprints.update((each, fingerprint(each.tensor)) for each in changed)

    def begin(self, parameters: list[Trained]) -> None:
        for each in filter(self._has_changed, parameters):
            raise InvalidError(
                f"{each.name} was changed outside this optimizer, and the servers would undo that. "
                "Load weights before wrapping, or call broadcast_parameters() on every worker. "
                f"If another optimizer trains it too, {_rules.USE_LOCAL}"
            )
        self._rules = self._translate()
        groups = self._by_group(parameters, self._rules)
        self.kv.set_optimizer_groups(([each.key for each in group], rule) for group, rule in groups)
        self._round, self._sent = parameters, {}

    def send(self, parameter: Trained) -> None:
        if parameter in self._sent:
            raise InvalidError(
                f"{parameter.name} got a gradient after the servers had taken one for this step. "
                "Accumulate under no_sync(). Where a step may be skipped, or another loss passes "
                "through these parameters, pass overlap=False"
            )
        if (gradient := parameter.gradient()) is not None:
            handle = self._start(parameter)
            self._sent[parameter] = _Sent(
                handle, gradient, gradient._version, fingerprint(gradient)
            )

    def finish(self, touched: list[Trained]) -> None:
        mistake = self._find_mistake()
        handles = [
            self._sent[each].handle if each in self._sent else self._start(each)
            for each in self._round
        ]
        skipped = wait_for_all(handles)
        self._sent = {}
        with torch.no_grad():
            for each in self._round:
                each.tensor.copy_(self._arrivals[each])
                self._fingerprints[each] = fingerprint(each.tensor)
        if error := mistake or skipped:
            raise error

    def step(self, closure: Callable[[], float] | None) -> None:
        # A scheduler that was made for the wrapped optimizer looks for this.
        vars(self.optimizer)["_opt_called"] = True

    def _start(self, parameter: Trained) -> Handle:
        gradient, out = parameter.gradient(), self._arrivals[parameter]
        value, weight = (out, 0.0) if gradient is None else (gradient, self.weight)
        return self.kv.pushpull_async(
            parameter.key, value, out=out, priority=parameter.priority, weight=weight
        )

    def _find_mistake(self) -> InvalidError | None:
        """Looks at what has happened between backward and `step`."""
        advice = f"pass overlap=False, or {_rules.USE_LOCAL}"
        for each, sent in self._sent.items():
            is_same = each.tensor.grad is sent.gradient and sent.gradient._version == sent.version
            if not (is_same and torch.equal(fingerprint(sent.gradient), sent.fingerprint)):
                return InvalidError(
                    f"the gradient of {each.name} was changed after backward had sent it. "
                    f"To clip, pass clip_norm=. Otherwise {advice}"
                )
        for each in filter(self._has_changed, self._sent):
            return InvalidError(
                f"{each.name} was changed between backward and step; {_rules.USE_LOCAL}"
            )
        if self._sent and repr(self._translate()) != repr(self._rules):
            return InvalidError(
                "the optimizer's settings changed after backward had sent them; "
                f"change them before it, {advice}"
            )
        return None

    def _has_changed(self, parameter: Trained) -> bool:
        known = self._fingerprints[parameter]
        return not torch.equal(fingerprint(parameter.tensor).to(known.device), known)

    def _translate(self) -> list[Optimizer]:
        return [
            _rules.translate(self.optimizer, group, self.clip_norm)
            for group in self.optimizer.param_groups
        ]

    def _by_group(
        self, parameters: list[Trained], rules: list[Optimizer]
    ) -> list[tuple[list[Trained], Optimizer]]:
        wanted = {each.tensor: each for each in parameters}
        return [
            ([wanted[tensor] for tensor in group["params"] if tensor in wanted], rule)
            for group, rule in zip(self.optimizer.param_groups, rules, strict=True)
        ]
