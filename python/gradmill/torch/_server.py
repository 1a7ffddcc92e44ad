"""`update="server"`: the servers step, and the workers fetch the weights.

A gradient that has been sent cannot be called back. So this notices whatever else has happened to
gradients, weights or settings, where plain PyTorch would have given another result.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import Error, InvalidError
from .._optimizers import Optimizer
from .._reading import Handle
from .._store import KVStore
from . import _rules
from ._tensors import fingerprint
from ._update import Closure, Trained, Update, wait_for_all


class _Sent(NamedTuple):
    handle: Handle
    gradient: Tensor
    version: int
    fingerprint: Tensor


class ServerUpdate(Update):
    ends_with_backward = False
    cut_short = (
        "backward has sent its gradients to the servers, so step() must come next. "
        "Accumulate under no_sync(). Where a step may be skipped, or another loss passes "
        "through these parameters, pass overlap=False"
    )

    def __init__(
        self, kv: KVStore, optimizer: torch.optim.Optimizer, clip_norm: float | None
    ) -> None:
        _rules.check(optimizer)
        super().__init__(kv, optimizer, clip_norm)
        self._rules = self._translate()
        self._round: list[Trained] = []
        self._sent: dict[Trained, _Sent] = {}
        self._fingerprints: dict[Trained, Tensor] = {}

    def adopt(self, parameters: list[Trained]) -> None:
        # With its optimizer, a key that leaves no room for the state fails here.
        for group, rule in self._by_group(parameters, self._translate()):
            self.kv.init(
                [each.key for each in group], [each.tensor for each in group], optimizer=rule
            )

    def note_weights(self, parameters: list[Trained]) -> None:
        self._fingerprints.update((each, fingerprint(each.tensor)) for each in parameters)

    def take_weights(self, parameters: list[Trained]) -> None:
        changed = [each for each in parameters if self._has_changed(each)]
        if self.kv.allreduce(len(changed)):
            outs = [self.arrival(each) for each in parameters]
            self.kv.broadcast(
                [each.key for each in parameters], [each.tensor for each in parameters], out=outs
            )
        self.note_weights(changed)

    def begin(self, parameters: list[Trained]) -> None:
        if changed := next(filter(self._has_changed, parameters), None):
            raise InvalidError(
                f"{changed.name} was changed outside this optimizer, which would undo that. "
                "Load weights before wrapping, or call broadcast_parameters() on every worker. "
                f"If another optimizer trains it too, {_rules.USE_LOCAL}"
            )
        self._rules = self._translate()
        groups = self._by_group(parameters, self._rules)
        self.kv.set_optimizer_groups(([each.key for each in group], rule) for group, rule in groups)
        self._round, self._sent = parameters, {}

    def send(self, parameter: Trained) -> None:
        if parameter in self._sent:
            raise InvalidError(f"{parameter.name}: {self.cut_short}")
        if (gradient := parameter.gradient()) is not None:
            handle = self.exchange(parameter)
            self._sent[parameter] = _Sent(
                handle, gradient, gradient._version, fingerprint(gradient)
            )

    def finish(self, touched: list[Trained]) -> None:
        mistake = self._find_mistake()
        handles = [
            self._sent[each].handle if each in self._sent else self.exchange(each)
            for each in self._round
        ]
        skipped = wait_for_all(handles)
        self._sent = {}
        with torch.no_grad():
            for each in self._round:
                each.tensor.copy_(self.arrival(each))
                self._fingerprints[each] = fingerprint(each.tensor)
        if mistake:
            raise Error(f"{mistake}. This step was taken with what backward had sent")
        if skipped:
            raise skipped

    def step(self, closure: Closure | None, run_round: Callable[[], None]) -> float | None:
        # The wrapped optimizer's own `step` never runs, but its hooks and schedulers expect it to.
        inner = self.optimizer
        for hook in inner._optimizer_step_pre_hooks.values():
            hook(inner, (inner,), {})
        with torch.enable_grad():
            loss = None if closure is None else closure()
        run_round()
        vars(inner)["_opt_called"] = True
        for hook in inner._optimizer_step_post_hooks.values():
            hook(inner, (inner,), {})
        return loss

    def _find_mistake(self) -> str | None:
        """Looks at what has happened between backward and `step`."""
        advice = f"pass overlap=False, or {_rules.USE_LOCAL}"
        for each, sent in self._sent.items():
            is_same = each.tensor.grad is sent.gradient and sent.gradient._version == sent.version
            if not (is_same and torch.equal(fingerprint(sent.gradient), sent.fingerprint)):
                return (
                    f"the gradient of {each.name} was changed after backward had sent it. "
                    f"To clip, pass clip_norm=. Otherwise {advice}"
                )
        if changed := next(filter(self._has_changed, self._sent), None):
            return f"{changed.name} was changed between backward and step; {_rules.USE_LOCAL}"
        if self._sent and self._translate() != self._rules:
            return f"the optimizer's settings changed after backward; change them first, {advice}"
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
