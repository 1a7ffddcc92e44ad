"""The optimizer that users hold: it names the parameters, and says when a round starts and ends."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn, cast

import torch
from torch import Tensor

from .._errors import InvalidError, RoundError
from .._native import Calling
from .._store import KVStore
from . import _checkpoints, _model
from ._backward import Listener, PassEnd
from ._local import LocalUpdate
from ._rules import USE_LOCAL
from ._server import ServerUpdate
from ._tables import Tables, is_anchor
from ._tensors import Mirror
from ._update import Closure, Trained, Update

_UNUSED = (
    "a DistributedOptimizer was dropped before its first step; use it in place of the wrapped one"
)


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
        buffers: The model. Its `buffers()` or `named_buffers()` will do if it never replaces one.
        clip_norm: Clips the averaged gradients, as `clip_grad_norm_` does.
        overlap: With False, nothing is sent before `step` ("server") or the end of backward
            ("local"). A worker may then edit its own gradients, or skip a step with all others.
        prefix: Goes before each key. By default it is empty, unless the names are taken.

    Attributes:
        optimizer: The wrapped optimizer.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]],
        kv: KVStore,
        update: Literal["server", "local"] = "server",
        *,
        buffers: _model.Buffers | None = None,
        clip_norm: float | None = None,
        overlap: bool = True,
        prefix: str | None = None,
    ) -> None:
        _check_arguments(optimizer, kv, update, clip_norm)
        super().__init__([dict(group) for group in optimizer.param_groups], optimizer.defaults)
        self.optimizer, self._kv, self._overlap = optimizer, kv, overlap
        self._share_state()
        # Loading replaces the wrapped optimizer's groups and state.
        optimizer.register_load_state_dict_post_hook(_weak_hook(self._share_state))

        self._names = _model.names_of(named_parameters)
        self._named_buffers = _model.buffer_source(buffers)
        self._transient = _model.transient(buffers)
        anchors = set(filter(is_anchor, self._names))
        self._names = {each: name for each, name in self._names.items() if each not in anchors}
        self._prefix = _model.free_prefix(kv, self._names.values()) if prefix is None else prefix
        self._trained: dict[Tensor, Trained] = {}
        self._published: set[str] = set()
        self._kind = f"{type(optimizer).__name__}, update={update}"
        self._listener, self._pass = Listener(self._on_gradient), PassEnd()
        # Refuses a parameter with no name before any key is created.
        self._parameters()

        # Backward has a thread for each device.
        self._lock = threading.Lock()
        self._is_syncing, self._is_open, self._is_averaged = True, False, False
        # Since the last round: those that got a gradient, and those that could have.
        self._touched: set[Tensor] = set()
        self._thawed: set[Tensor] = set()

        everything = [*self._names, *self._buffers()]
        self._update: Update
        with Calling("DistributedOptimizer"):
            if update == "server":
                self._update = ServerUpdate(kv, optimizer, clip_norm)
            else:
                self._update = LocalUpdate(
                    kv, optimizer, clip_norm, self._prefix + _model.USAGE, len(self._names)
                )
            self._start_mirror = Mirror(kv, self._prefix + _model.START, everything)
            self._step_mirror = Mirror(kv, self._prefix + _model.BUFFERS, self._buffers())
            self._start_mirror.refresh(everything)
            self._adopt()
        self._warning = weakref.finalize(self, warnings.warn, _UNUSED)
        self._warning.atexit = False
        self._tables = Tables.of(kv)
        self._tables.steppers[self] = anchors

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """With this, GradScaler calls `step` even after an overflow, and `step` can refuse it."""
        return isinstance(self._update, ServerUpdate) or bool(self._tables.trained_by(self))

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
        self._refuse_open_round()
        with Calling("broadcast_parameters"):
            self._start_mirror.refresh([*self._names, *self._buffers()])
            self._update.take_weights(list(self._trained.values()))

    def resume_round(self) -> int:
        """The step at which the loop starts, as from `kv.resume_round`. Every worker calls it once.

        It speaks for all of the store's optimizers, each of which must step once in every step. A
        worker that has taken a lost one's place gets the models that this step starts from.
        """
        steppers = cast(Iterable[DistributedOptimizer], self._tables.steppers)
        wrappers = [each for each in steppers if not each._listener.is_superseded]
        if not all(isinstance(each._update, ServerUpdate) for each in wrappers):
            raise InvalidError('a lost worker takes its local state with it; use update="server"')
        keys = [each.key for wrapper in wrappers for each in wrapper._adopt()]
        keys += [table.key for wrapper in wrappers for table in self._tables.trained_by(wrapper)]
        with Calling("resume_round"):
            first = self._tables.companion.resume(self._kv, keys)
        for wrapper in wrappers:
            wrapper._step_mirror.resume(wrapper._buffers())
        return first

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Closure | None = None) -> float | None:
        """Takes one step, together with the other workers."""
        if getattr(self, "found_inf", None) is not None:
            raise InvalidError(
                "the servers cannot follow a GradScaler; train in bf16"
                + ("" if self._tables.trained_by(self) else f", or {USE_LOCAL}")
            )
        try:
            with Calling("optimizer.step"):
                return self._update.step(closure, self._run_round_in_step)
        except RoundError:
            # Every worker has this error, and what caused it has reached the tables' gradients too.
            self._tables.discard(self)
            raise
        finally:
            self._is_averaged = False
            self._tables.push(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, also those of its embedding layers."""
        self._refuse_open_round()
        self._touched.clear()
        self._thawed.clear()
        self._tables.discard(self)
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

    def _buffers(self) -> list[Tensor]:
        return list(self._named_buffers().values())

    def _holdings(self) -> _checkpoints.Holdings:
        """Every tensor of the model that a checkpoint must have, with its key."""
        self._refuse_open_round()
        buffers = self._named_buffers().items()
        names = {each: name for name, each in buffers if name not in self._transient} | self._names
        keys = {each: self._prefix + name for each, name in names.items()}
        known = self._published | {each.key for each in self._trained.values()}
        if taken := [key for key in keys.values() if key in self._kv and key not in known]:
            raise InvalidError(f"key {taken[0]!r} is needed for the model; give that a prefix=")
        served = self._trained if isinstance(self._update, ServerUpdate) else ()
        return _checkpoints.Holdings(keys, set(self._parameters()), set(served))

    def _note_load(self) -> None:
        self._update.note_weights(list(self._trained.values()))
        self._warning.detach()

    def _share_state(self) -> None:
        self.param_groups, self.state = self.optimizer.param_groups, self.optimizer.state

    def _refuse_server_state(self) -> None:
        if isinstance(self._update, ServerUpdate):
            raise InvalidError(
                f"the optimizer's state is on the servers; use kv.save and kv.load, or {USE_LOCAL}"
            )

    def _refuse_open_round(self) -> None:
        if self._is_open:
            raise InvalidError(self._update.cut_short)

    def _parameters(self) -> list[Tensor]:
        everything = (tensor for group in self.param_groups for tensor in group["params"])
        tensors = [tensor for tensor in everything if not is_anchor(tensor)]
        for tensor in tensors:
            if tensor not in self._names:
                raise InvalidError(
                    f"named_parameters lacks a parameter of shape {list(tensor.shape)}"
                )
        return tensors

    def _adopt(self) -> list[Trained]:
        """Returns the parameters of the next round, and gives new ones their hook and key."""
        if self._listener.is_superseded:
            raise InvalidError("a newer DistributedOptimizer has taken over parameters of this one")
        tensors = self._parameters()
        for tensor in tensors:
            self._listener.watch(tensor)
        # As in PyTorch, one that was frozen after backward still takes its step.
        tensors = [
            each
            for each in tensors
            if each.requires_grad or each in self._thawed or each.grad is not None
        ]
        if new := {tensor for tensor in tensors if tensor not in self._trained}:
            adopted = [
                Trained(tensor, name, self._prefix + name, position)
                for position, (tensor, name) in enumerate(self._names.items())
                if tensor in new
            ]
            # A checkpoint gives a key to a frozen parameter too.
            kept = {each.key: each.tensor for each in adopted if each.key in self._published}
            if kept:
                _checkpoints.publish(self._kv, kept)
            self._update.adopt([each for each in adopted if each.key not in kept])
            self._update.note_weights(adopted)
            self._trained.update((parameter.tensor, parameter) for parameter in adopted)
        return [self._trained[tensor] for tensor in tensors]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_gradient(self, tensor: Tensor) -> None:
        # On a GPU this is a thread of autograd's own, which lives on and idles between passes.
        if not tensor.is_cpu:
            Calling.mark_helper_thread()
        with self._lock:
            if not self._touched:
                self._thawed.update(each for each in self._names if each.requires_grad)
            self._touched.add(tensor)
            self._is_averaged = False
            if self._is_syncing and self._update.ends_with_backward:
                self._pass.at_end(self._run_round_in_backward)
            if self._is_syncing and self._overlap:
                self._begin_round()
                self._update.send(self._trained[tensor])

    def _run_round_in_backward(self) -> None:
        with Calling("backward"):
            self._run_round()

    def _run_round_in_step(self) -> None:
        if not (self._is_averaged or self._touched):
            # No backward pass has come by, so any gradient was put there by hand.
            self._touched.update(each for each in self._parameters() if each.grad is not None)
        self._run_round()

    def _begin_round(self) -> None:
        if not self._is_open:
            self._update.begin(self._adopt())
            self._is_open = True

    def _run_round(self) -> None:
        """Finishes the round, unless that has happened since the last gradient or step."""
        if self._is_averaged:
            return
        self._begin_round()
        self._warning.detach()
        touched = [self._trained[tensor] for tensor in self._touched if tensor in self._trained]
        self._touched, self._thawed = set(), set()
        self._is_open, self._is_averaged = False, True
        try:
            self._update.finish(touched)
        except RoundError:
            # The other workers have the same error, and may all go on.
            self._refresh_buffers()
            raise
        self._refresh_buffers()

    def _refresh_buffers(self) -> None:
        # Waiting for rank 0 at each step would undo what an asynchronous store is for.
        if "async" not in self._kv.type:
            self._step_mirror.refresh(self._buffers())


def _weak_hook(method: Callable[[], None]) -> Callable[[object], None]:
    """A hook that calls `method`, and does not keep its object alive."""
    reference = weakref.WeakMethod(method)

    def hook(_: object) -> None:
        if (alive := reference()) is not None:
            alive()

    return hook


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
