"""What one worker sends another of an optimizer that runs on the workers."""

from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidError
from ._mirror import copy_all
from ._replica import Replica

Settings = list[dict[str, Any]]

# What a script or a scheduler may change in a group.
_PLAIN = (bool, int, float, str, tuple, list, Tensor, type(None))


class Past:
    """What a replacement that repeats this worker's last step needs, and the step has changed."""

    def __init__(self) -> None:
        # The iteration that the `weights` are from the start of.
        self.iteration = -1
        self.weights: list[Tensor] = []
        # The latest step that has been committed, and the settings that it left.
        self.committed = -1
        self.settings: Settings = []

    def keep_weights(self, iteration: int, tensors: list[Tensor]) -> None:
        if iteration == self.iteration:
            return
        if list(map(_layout, tensors)) != list(map(_layout, self.weights)):
            self.weights = [torch.empty_like(each) for each in tensors]
        copy_all(self.weights, tensors)
        self.iteration = iteration

    def note_commit(self, number: int, optimizer: torch.optim.Optimizer) -> None:
        self.committed, self.settings = number, settings_of(optimizer)


def settings_of(optimizer: torch.optim.Optimizer) -> Settings:
    return [
        {
            name: value.clone() if isinstance(value, Tensor) else value
            for name, value in group.items()
            if name not in ("params", "param_names") and isinstance(value, _PLAIN)
        }
        for group in optimizer.param_groups
    ]


def load_settings(optimizer: torch.optim.Optimizer, settings: Settings) -> None:
    if len(settings) != len(optimizer.param_groups):
        raise InvalidError(
            f"the job's optimizer has {len(settings)} groups, but this worker's has "
            f"{len(optimizer.param_groups)}; add them all before the loop, with frozen parameters"
        )
    for group, theirs in zip(optimizer.param_groups, settings, strict=True):
        for name, value in theirs.items():
            own = group.get(name)
            are_tensors = isinstance(own, Tensor) and isinstance(value, Tensor)
            group[name] = value.to(own.device) if are_tensors else value  # type: ignore[union-attr]


def entries_of(replica: Replica) -> dict[str, Any]:
    """Each parameter's state, by its name."""
    packed = replica.optimizer.state_dict()
    entries = packed["state"]
    return {name: entries[i] for i, name in _indexed_names(replica, packed) if i in entries}


def load_entries(replica: Replica, entries: dict[str, Any]) -> None:
    packed = replica.optimizer.state_dict()
    names = _indexed_names(replica, packed)
    packed["state"] = {index: entries[name] for index, name in names if name in entries}
    replica.optimizer.load_state_dict(packed)


def _indexed_names(replica: Replica, packed: dict[str, Any]) -> list[tuple[int, str]]:
    """Each parameter's index in a `state_dict`, with its name."""
    groups = zip(packed["param_groups"], replica.optimizer.param_groups, strict=True)
    return [
        (index, replica.names[tensor])
        for indices, group in groups
        for index, tensor in zip(indices["params"], group["params"], strict=True)
        if tensor in replica.names
    ]


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
