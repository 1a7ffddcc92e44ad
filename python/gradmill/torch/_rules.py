"""Translates the optimizers of `torch.optim` to the equivalent rules of the servers."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _optimizers as ours
from .._errors import InvalidError

Group = dict[str, Any]

# For each supported optimizer, the servers' rule and the names of the settings specific to it.
_RULES: dict[type, tuple[Callable[..., ours.Optimizer], list[str]]] = {
    torch.optim.SGD: (ours.SGD, ["momentum", "dampening", "nesterov"]),
    torch.optim.Adagrad: (ours.AdaGrad, ["lr_decay", "initial_accumulator_value", "eps"]),
    torch.optim.RMSprop: (ours.RMSProp, ["alpha", "eps", "momentum", "centered"]),
    torch.optim.Adam: (ours.Adam, ["betas", "eps", "amsgrad"]),
    torch.optim.AdamW: (ours.AdamW, ["betas", "eps", "amsgrad"]),
}

USE_LOCAL = 'use update="local"'


def why_not_on_servers(optimizer: torch.optim.Optimizer) -> str | None:
    """Returns why the servers cannot reproduce the optimizer's steps, or None if they can."""
    # Compare the exact type, because a subclass may step in any way at all.
    if type(optimizer) not in _RULES:
        known = ", ".join(rule.__name__ for rule in _RULES)
        return f"the servers run {known}, but not {type(optimizer).__name__}"
    try:
        for group in optimizer.param_groups:
            translate(optimizer, group, None)
    except InvalidError as error:
        return str(error.__cause__)
    return None


def settings_of(optimizer: torch.optim.Optimizer, group: Group) -> dict[str, Any]:
    """Returns the settings that `translate` uses, as copies that later edits do not affect."""
    names = [*_RULES[type(optimizer)][1], "lr", "weight_decay", "maximize", "differentiable"]
    settings = {name: _plain(group[name]) for name in names}
    return settings | {"is_decoupled": bool(group.get("decoupled_weight_decay"))}


def translate(
    optimizer: torch.optim.Optimizer, group: Group, clip_norm: float | None
) -> ours.Optimizer:
    settings = settings_of(optimizer, group)
    rule = ours.AdamW if settings.pop("is_decoupled") else _RULES[type(optimizer)][0]
    try:
        return rule(clip_norm=clip_norm, **settings)
    except InvalidError as error:
        raise InvalidError(f"{error}; if you mean it, {USE_LOCAL}") from error


def state_names(optimizer: torch.optim.Optimizer, group: Group) -> list[str | None]:
    """Returns PyTorch's name for each of the servers' state tensors, in the servers' order.

    None marks a tensor that PyTorch does not have.
    """
    if isinstance(optimizer, torch.optim.Adagrad):
        return ["sum"]
    if not isinstance(optimizer, torch.optim.SGD | torch.optim.RMSprop):
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])]
    velocity: list[str | None] = ["momentum_buffer"] if group["momentum"] else []
    if isinstance(optimizer, torch.optim.SGD):
        return velocity
    return ["square_avg", *([*(velocity or [None]), "grad_avg"] if group["centered"] else velocity)]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value
