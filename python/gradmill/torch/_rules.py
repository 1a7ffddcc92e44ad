"""From a parameter group of `torch.optim` to the servers' optimizer."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _optimizers as ours
from .._errors import InvalidError

_RULES: dict[type, tuple[Callable[..., ours.Optimizer], list[str]]] = {
    torch.optim.SGD: (ours.SGD, ["momentum", "dampening", "nesterov"]),
    torch.optim.Adagrad: (ours.AdaGrad, ["lr_decay", "initial_accumulator_value", "eps"]),
    torch.optim.RMSprop: (ours.RMSProp, ["alpha", "eps", "momentum", "centered"]),
    torch.optim.Adam: (ours.Adam, ["betas", "eps", "amsgrad"]),
    torch.optim.AdamW: (ours.AdamW, ["betas", "eps", "amsgrad"]),
}

USE_LOCAL = 'use update="local"'


def check(optimizer: torch.optim.Optimizer) -> None:
    """Refuses an optimizer whose steps the servers would not reproduce."""
    # A subclass may step in any way at all.
    if type(optimizer) not in _RULES:
        known = ", ".join(rule.__name__ for rule in _RULES)
        raise InvalidError(
            f"the servers run {known}, but not {type(optimizer).__name__}; {USE_LOCAL}"
        )
    # Adagrad has state from the start.
    if any(state and state.get("step", 1) > 0 for state in optimizer.state.values()):
        raise InvalidError(
            f"the optimizer has state from earlier steps, which the servers lack; {USE_LOCAL}"
        )


def translate(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], clip_norm: float | None
) -> ours.Optimizer:
    rule, names = _RULES[type(optimizer)]
    settings = {
        name: group[name] for name in [*names, "weight_decay", "maximize", "differentiable"]
    }
    if group.get("decoupled_weight_decay"):
        rule = ours.AdamW
    try:
        return rule(float(group["lr"]), clip_norm=clip_norm, **settings)
    except InvalidError as error:
        raise InvalidError(f"{error}; if you mean it, {USE_LOCAL}") from error
