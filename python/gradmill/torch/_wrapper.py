"""The public methods that `DistributedOptimizer` and `DiLoCo` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from .._errors import InvalidError
from .._native import Calling
from .._store import KVStore
from ._companion import Companion
from ._replica import Replica


class Wrapper(torch.optim.Optimizer):
    """An optimizer whose groups, defaults and state are those of the one that it wraps."""

    def __init__(self, replica: Replica) -> None:
        self.optimizer, self._replica = replica.optimizer, replica
        self._companion = Companion.of(replica.kv)
        self._companion.add(replica)
        # This sets up the hooks, and unlike the constructor makes no groups of its own.
        super().__setstate__({})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The wrapped optimizer's parameter groups."""
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        """The wrapped optimizer's state."""
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        """The wrapped optimizer's default settings."""
        return self.optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self.optimizer.defaults = defaults

    def state_dict(self) -> dict[str, Any]:
        """Returns the wrapped optimizer's `state_dict`, including any state on the servers.

        One worker may call this without the others.
        """
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a `state_dict` from this optimizer, or from a plain one of `torch.optim`."""
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, whose parameters were among `named_parameters`. Every worker calls it."""
        self.optimizer.add_param_group(param_group)
        try:
            self._replica.plan()
        except InvalidError:
            self.optimizer.param_groups.pop()
            raise

    def broadcast_parameters(self) -> None:
        """Gives the workers and servers rank 0's parameters and buffers. Every worker calls it."""
        with Calling("broadcast_parameters"):
            self._replica.broadcast()

    def resume_round(self) -> int:
        """Returns the step at which the loop should start.

        That is 0 in a fresh job, the checkpoint's step after a `load`, and the job's current step
        for a worker that replaces a lost one. Such a worker also gets the models that this step
        starts from. Every worker calls this once, after its setup. One call covers all of the
        store's optimizers, which must take the same steps.
        """
        with Calling("resume_round"):
            return self._companion.resume(self._replica.kv, self._replica)

    @contextmanager
    def join(self) -> Iterator[None]:
        """Inside this block, workers may take different numbers of steps. Every worker enters it.

        A worker that reaches the end of the block waits for all the others, and meanwhile counts as
        a worker with no gradient. Afterwards all workers have the same model. The block covers
        every optimizer of the store.
        """
        self._companion.joins += 1
        try:
            yield
        finally:
            self._companion.joins -= 1
        self._companion.idle()

    def __getstate__(self) -> NoReturn:
        raise InvalidError(
            f"a {type(self).__name__} cannot be copied or pickled; use its state_dict()"
        )


def check_arguments(optimizer: object, kv: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, Wrapper):
        raise InvalidError(
            f"expected a plain torch.optim optimizer, not a {type(optimizer).__name__}"
        )
    if not isinstance(kv, KVStore):
        raise InvalidError(f"kv must come from gradmill.create, but is a {type(kv).__name__}")
