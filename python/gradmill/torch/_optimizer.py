"""The optimizer that users hold: it names the parameters, and says when a round starts and ends."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import InvalidError, RoundError
from .._store import KVStore
from ._local import LocalUpdate
from ._rules import USE_LOCAL
from ._server import ServerUpdate
from ._tensors import Mirror
from ._update import Trained, Update

# For each parameter, the hook of the optimizer that was the last to wrap it.
_HOOKS: Any = WeakIdKeyDictionary()


class DistributedOptimizer(torch.optim.Optimizer):
    """Wraps an optimizer so that it steps on the gradients of all workers, averaged as by DDP.

    Every worker starts from rank 0's `named_parameters` and `buffers`, and gets rank 0's buffers
    again at each step. Each gradient is sent as soon as backward has produced it.

    Args:
        optimizer: The optimizer to wrap. The two share their parameter groups.
        named_parameters: `model.named_parameters()`. The names become the keys.
        kv: The store. Its other keys, and its default optimizer, are left alone.
        update: With "server", the servers run SGD, Adagrad, RMSprop, Adam or AdamW and keep the
            state, and `step` writes the weights. With "local", `backward` returns with the
            averaged gradients, and any optimizer steps on each worker.
        buffers: `model.buffers()` or `model.named_buffers()`.
        clip_norm: Clips the averaged gradients, as `clip_grad_norm_` does.
        overlap: With False, nothing is sent before `step` ("server") or the end of backward
            ("local"). A worker may then edit its own gradients, or skip a step with all others.
        prefix: Goes before each key. By default it is empty, unless the names are taken.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]],
        kv: KVStore,
        update: Literal["server", "local"] = "server",
        *,
        buffers: Iterable[Tensor | tuple[str, Tensor]] | None = None,
        clip_norm: float | None = None,
        overlap: bool = True,
        prefix: str | None = None,
    ) -> None:
        _check_arguments(optimizer, kv, update, clip_norm)
        super().__init__([dict(group) for group in optimizer.param_groups], optimizer.defaults)
        self.optimizer, self._kv, self._overlap = optimizer, kv, overlap
        self._share_state()
        this = weakref.proxy(self)
        optimizer.register_load_state_dict_post_hook(
            lambda _: _if_alive(lambda: this._share_state())
        )

        self._names = _name(named_parameters)
        self._prefix = _free_prefix(kv, self._names.values()) if prefix is None else prefix
        self._trained: dict[Tensor, Trained] = {}
        self._hooks: dict[Tensor, object] = {}
        self._parameters()

        self._update: Update
        if update == "server":
            self._update = ServerUpdate(kv, optimizer, clip_norm)
        else:
            self._update = LocalUpdate(
                kv, optimizer, clip_norm, f"{self._prefix}#usage", len(self._names)
            )
        self._is_local = update == "local"
        # With this, GradScaler calls `step` even after an overflow, and `step` can refuse it.
        self._step_supports_amp_scaling = not self._is_local

        # Backward has a thread for each device.
        self._lock = threading.Lock()
        self._is_syncing, self._is_open, self._is_averaged = True, False, False
        self._touched: set[Tensor] = set()

        tensors = [each if isinstance(each, Tensor) else each[1] for each in buffers or ()]
        self._everything = Mirror(kv, f"{self._prefix}#start", [*self._names, *tensors])
        # Waiting for rank 0 at each step would undo what an asynchronous store is for.
        self._buffers = Mirror(kv, f"{self._prefix}#buffers", [] if "async" in kv.type else tensors)
        self._everything.refresh()
        self._adopt()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside it only accumulate. The first one after it sends their sum."""
        before, self._is_syncing = self._is_syncing, False
        try:
            yield
        finally:
            self._is_syncing = before

    def broadcast_parameters(self) -> None:
        """Gives the workers and servers rank 0's parameters and buffers. Every worker calls it."""
        self._refuse_open_round("broadcast_parameters")
        self._everything.refresh()
        self._update.take_weights(list(self._trained.values()))

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Takes one step, together with the other workers."""
        if getattr(self, "found_inf", None) is not None:
            raise InvalidError(
                f"the servers cannot follow a GradScaler; train in bf16, or {USE_LOCAL}"
            )
        if self._is_local:
            # Backward has done this, unless it never reached these parameters on this worker.
            if closure is None and not self._is_averaged:
                self._finish_round()
            loss = self._update.step(closure)
            self._is_averaged = False
            return loss
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._finish_round()
        self._update.step(None)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients."""
        self._refuse_open_round("zero_grad")
        self._touched.clear()
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, whose parameters were among `named_parameters`. Every worker calls it."""
        # The base class calls this before there is an optimizer to share the groups with.
        if "optimizer" in vars(self):
            self.optimizer.add_param_group(param_group)
            self._adopt()

    def state_dict(self) -> dict[str, Any]:
        """That of the wrapped optimizer, with `update="local"`."""
        self._refuse_server_state()
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state of the wrapped optimizer, with `update="local"`."""
        self._refuse_server_state()
        self.optimizer.load_state_dict(state_dict)

    def __getstate__(self) -> NoReturn:
        raise InvalidError(
            "a DistributedOptimizer cannot be copied or pickled; use its state_dict()"
        )

    def _share_state(self) -> None:
        self.param_groups, self.state = self.optimizer.param_groups, self.optimizer.state

    def _refuse_server_state(self) -> None:
        if not self._is_local:
            raise InvalidError(
                f"the optimizer's state is on the servers; to save or load it, {USE_LOCAL}"
            )

    def _refuse_open_round(self, call: str) -> None:
        if self._is_open:
            raise InvalidError(
                f"backward has sent its gradients, so step() must come before {call}(). "
                "Where a step may be skipped, pass overlap=False"
            )

    def _parameters(self) -> list[Tensor]:
        tensors = [tensor for group in self.param_groups for tensor in group["params"]]
        for tensor in tensors:
            if tensor not in self._names:
                raise InvalidError(
                    f"named_parameters lacks a parameter of shape {list(tensor.shape)}"
                )
        return tensors

    def _adopt(self) -> list[Trained]:
        """Returns the parameters that are not frozen now, and gives new ones their hook and key."""
        if any(_HOOKS[tensor] is not hook for tensor, hook in self._hooks.items()):
            raise InvalidError("a newer DistributedOptimizer has taken over parameters of this one")
        tensors = self._parameters()
        for tensor in tensors:
            if tensor not in self._hooks and tensor.is_floating_point():
                self._hook(tensor)
        tensors = [tensor for tensor in tensors if tensor.requires_grad]
        if new := {tensor for tensor in tensors if tensor not in self._trained}:
            adopted = [
                Trained(tensor, name, self._prefix + name, -position)
                for position, (tensor, name) in enumerate(self._names.items())
                if tensor in new
            ]
            self._update.adopt(adopted)
            self._trained.update((parameter.tensor, parameter) for parameter in adopted)
        return [self._trained[tensor] for tensor in tensors]

    def _hook(self, tensor: Tensor) -> None:
        # Weak, so that an optimizer that is dropped stops sending.
        method = weakref.WeakMethod(self._on_gradient)

        def hook(tensor: Tensor) -> None:
            if (on_gradient := method()) is not None:
                on_gradient(tensor)

        if tensor in _HOOKS:
            _HOOKS[tensor].remove()
        # A frozen parameter takes no hook, but must have one if it is thawed.
        was_trained = tensor.requires_grad
        handle = tensor.requires_grad_().register_post_accumulate_grad_hook(hook)
        tensor.requires_grad_(was_trained)
        self._hooks[tensor] = _HOOKS[tensor] = handle

    def _on_gradient(self, tensor: Tensor) -> None:
        with self._lock:
            self._touched.add(tensor)
            self._is_averaged = False
            if not self._is_syncing or not (self._overlap or self._is_local):
                return
            if not self._is_open:
                self._begin_round()
                if self._is_local:
                    torch.autograd.Variable._execution_engine.queue_callback(self._finish_round)
            if self._overlap:
                self._update.send(self._trained[tensor])

    def _begin_round(self) -> None:
        self._update.begin(self._adopt())
        self._is_open = True

    def _finish_round(self) -> None:
        if not self._is_open:
            self._begin_round()
        touched = [self._trained[tensor] for tensor in self._touched if tensor in self._trained]
        self._touched.clear()
        self._is_open, self._is_averaged = False, True
        try:
            self._update.finish(touched)
        except RoundError:
            # The other workers have the same error, and may all go on.
            self._buffers.refresh()
            raise
        self._buffers.refresh()


def _if_alive(call: Callable[[], None]) -> None:
    with suppress(ReferenceError):
        call()


def _check_arguments(optimizer: object, kv: object, update: str, clip_norm: float | None) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(
        optimizer, DistributedOptimizer
    ):
        raise InvalidError(
            f"expected a plain torch.optim optimizer, not a {type(optimizer).__name__}"
        )
    if not isinstance(kv, KVStore):
        raise InvalidError(f"kv must come from gradmill.create, but is a {type(kv).__name__}")
    if update not in ("server", "local"):
        raise InvalidError(f'update is "server" or "local", not {update!r}')
    if clip_norm is not None and not clip_norm > 0:
        raise InvalidError(f"clip_norm must be positive, not {clip_norm}")


def _name(named_parameters: Iterable[tuple[str, Tensor]]) -> dict[Tensor, str]:
    """A tied parameter goes by its first name."""
    names: dict[Tensor, str] = {}
    for entry in named_parameters:
        if not isinstance(entry, tuple):
            raise InvalidError(
                "expected pairs of name and parameter: pass model.named_parameters()"
            )
        names.setdefault(entry[1], entry[0])
    for name, uses in Counter(names.values()).items():
        if uses > 1:
            raise InvalidError(f"{uses} parameters are named {name}; give each model a prefix")
    return names


def _free_prefix(kv: KVStore, names: Iterable[str]) -> str:
    keys = ["#start", *names]
    prefixes = (f"{number}/" if number > 1 else "" for number in count(1))
    return next(prefix for prefix in prefixes if not any(prefix + key in kv for key in keys))
