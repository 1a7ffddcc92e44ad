"""Extracts and loads the settings and state of an optimizer, to send them between workers."""

from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidError
from ._mirror import copy_all
from ._replica import Replica

Settings = list[dict[str, Any]]

# The types of the settings that a script or a scheduler may change in a parameter group.
_PLAIN = (bool, int, float, str, tuple, list, Tensor, type(None))


class Past:
    """What a donor remembers of its last step, for a replacement that has to repeat that step."""

    def __init__(self) -> None:
        # `weights` holds copies from the start of this iteration.
        self.iteration = -1
        self.weights: list[Tensor] = []
        # The latest step that has been committed, and the settings that it left.
        self.committed = -1
        self.settings: Settings = []

    def keep_weights(self, iteration: int, tensors: list[Tensor]) -> None:
        """Copies the weights, unless it has already done so in this iteration."""
        if iteration == self.iteration:
            return
        if list(map(_layout, tensors)) != list(map(_layout, self.weights)):
            self.weights = [torch.empty_like(each) for each in tensors]
        copy_all(self.weights, tensors)
        self.iteration = iteration

    def note_commit(self, number: int, optimizer: torch.optim.Optimizer) -> None:
        self.committed, self.settings = number, settings_of(optimizer)


def settings_of(optimizer: torch.optim.Optimizer) -> Settings:
    """Returns a copy of each parameter group's settings, such as its learning rate."""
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
    """Returns the optimizer's state of each parameter, by the parameter's name."""
    packed = replica.optimizer.state_dict()
    entries = packed["state"]
    return {name: entries[i] for i, name in _indexed_names(replica, packed) if i in entries}


def load_entries(replica: Replica, entries: dict[str, Any]) -> None:
    packed = replica.optimizer.state_dict()
    names = _indexed_names(replica, packed)
    packed["state"] = {index: entries[name] for index, name in names if name in entries}
    replica.optimizer.load_state_dict(packed)


def _indexed_names(replica: Replica, packed: dict[str, Any]) -> list[tuple[int, str]]:
    """Pairs each parameter's index in the `state_dict` `packed` with its name."""
    groups = zip(packed["param_groups"], replica.optimizer.param_groups, strict=True)
    return [
        (index, replica.names[tensor])
        for indices, group in groups
        for index, tensor in zip(indices["params"], group["params"], strict=True)
        if tensor in replica.names
    ]


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
