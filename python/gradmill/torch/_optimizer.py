"""`DistributedOptimizer`, which delegates its work to a `ServerReplica` or a `LocalReplica`."""

import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Literal

import torch
from torch import Tensor

from .._errors import InvalidError
from .._handover import Handover, Stateful, checked_objects
from .._native import Calling
from .._steps import checked_parts, checked_total
from .._store import KVStore
from . import _model, _rules
from ._averaging import Averaging, Closure, Options
from ._handover import Models
from ._local import LocalReplica
from ._parts import Step
from ._server import ServerReplica
from ._wrapper import Wrapper, check_arguments

_UNUSED = (
    "a DistributedOptimizer was dropped before its first step; use it in place of the wrapped one"
)


class DistributedOptimizer(Wrapper):
    """Wraps an optimizer so that it steps on the gradients of all workers, averaged as by DDP.

    Every worker starts from rank 0's `named_parameters` and `buffers`. Gradients are sent while
    backward runs, and after it `.grad` is their average. Nothing changes before `step`.

    Args:
        optimizer: The optimizer to wrap. The two share their parameter groups and state.
        named_parameters: `model.named_parameters()`. The names become the keys.
        kv: The store. Its other keys, and its default optimizer, are left alone.
        update: With "server", the servers run SGD, Adagrad, RMSprop, Adam or AdamW and keep the
            state. With "local", any optimizer steps on each worker. "auto" chooses "server" if the
            servers can run the optimizer, and otherwise "local".
        buffers: The model whose buffers are saved, and kept the same on all workers. By default it
            is the model that `named_parameters` came from. With `()`, buffers are left alone.
        clip_norm: Clips the averaged gradients, including those of embedding tables, as
            `clip_grad_norm_` does.
        overlap: With False, nothing is sent before `step` ("server") or the end of backward
            ("local"). Until then `.grad` is this worker's own, and any edits to it are averaged.
        prefix: A prefix for each key. By default it is empty, unless another model has taken the
            names. A wrapper that takes over an earlier one's parameters keeps their keys.

    Attributes:
        optimizer: The wrapped optimizer.
        update: Where the update runs: "server" or "local".
    """

    _replica: Averaging

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]],
        kv: KVStore,
        update: Literal["auto", "server", "local"] = "auto",
        *,
        buffers: _model.Buffers | None = None,
        clip_norm: float | None = None,
        overlap: bool = True,
        prefix: str | None = None,
    ) -> None:
        check_arguments(optimizer, kv)
        if clip_norm is not None and not clip_norm > 0:
            raise InvalidError(f"clip_norm must be positive, not {clip_norm}")
        self.update = _choose(update, optimizer, kv)
        kind = ServerReplica if self.update == "server" else LocalReplica
        options = Options(buffers, clip_norm, overlap, prefix)
        with Calling("DistributedOptimizer"):
            super().__init__(kind(kv, optimizer, named_parameters, options))
        # The number of the current step inside a loop over `steps`, and None outside.
        self._iteration: int | None = None
        weakref.finalize(self, _warn_if_unused, weakref.ref(self._replica)).atexit = False

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """True if a GradScaler cannot be used, so that `step` gets to raise an error about it.

        When this is true, GradScaler sets `found_inf` and calls `step` even after an overflow.
        """
        return self._why_no_scaler() is not None

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside this block, backward passes only accumulate. The next pass sends their sum."""
        before, self._replica.is_syncing = self._replica.is_syncing, False
        try:
            yield
        finally:
            self._replica.is_syncing = before

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Closure | None = None) -> float | None:
        """Takes one step, together with the other workers."""
        if getattr(self, "found_inf", None) is not None:
            raise InvalidError(f"a GradScaler cannot be followed, as {self._why_no_scaler()}")
        self._check_is_open(self._iteration)
        with Calling("optimizer.step"):
            return self._replica.step(closure)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, including those of the optimizer's embedding layers."""
        with Calling("optimizer.zero_grad"):
            self._replica.zero_grad(set_to_none)

    def steps(
        self, total: int, *, parts: int | None = None, state: Iterable[Stateful] = ()
    ) -> Iterator[Step]:
        """Yields each step from the job's current one up to `total`. Every worker runs this loop.

        Each iteration is one step, which is skipped unless the iteration calls `step()`. After a
        `break`, what this worker has sent is discarded. A worker that joins the running job gets
        the models and the state of all the store's optimizers.

        Args:
            parts: Divides each step into this many numbered parts, which the workers share through
                `step.parts()`. The result then does not depend on which workers there are.
            state: Further objects, such as a scheduler, whose state checkpoints hold and a joining
                worker receives. Each needs `state_dict` and `load_state_dict`.
        """
        wrapped = [each.optimizer for each in self._companion.in_use]
        objects = [
            each
            for each in checked_objects(state)
            if not isinstance(each, Wrapper) and all(each is not other for other in wrapped)
        ]
        return self._steps(checked_total(total), checked_parts(parts), objects)

    def _steps(self, total: int, parts: int | None, objects: list[Stateful]) -> Iterator[Step]:
        replica, kv, companion = self._replica, self._replica.kv, self._companion
        if self._iteration is not None:
            raise InvalidError(f"step {self._iteration} is still open; loops cannot be nested")
        if parts is not None and companion.seed is None:
            with Calling("optimizer.steps"):
                companion.seed = kv._native.share(torch.initial_seed())[0][1]
        if kv._native.survives_worker_loss():
            for each in companion.in_use:
                each.plan()
            companion.create_keys(kv)
        series, handover = replica.sender.series, Handover(kv._native, objects, Models(kv))
        kv._keep(handover)
        # A newcomer takes no step in a loop that the job has finished.
        replica.is_used = True
        iterations = handover.iterations(series, series.begin_iteration, total, parts)
        with kv._loop_state.running(series, total, objects), closing(iterations) as numbers:
            try:
                for number in numbers:
                    self._iteration = companion.iteration = number
                    yield Step(number, self._end_step, replica, parts, companion.seed or 0)
                    if replica.sender.series.number() == number:
                        self._end_step(number, None)
            except GeneratorExit:
                if kv._native.is_open():
                    replica.abandon_open_step()
                    if parts is not None and series.number() == self._iteration:
                        replica.abandon()
                raise
            finally:
                self._iteration = companion.iteration = None

    def _end_step(self, number: int, scale: float | None) -> None:
        self._check_is_open(number)
        if scale is None:
            with Calling("optimizer.steps"):
                self._replica.skip()
        elif scale == 1:
            self.step()
        else:
            raise InvalidError("a step of an optimizer takes no scale; scale the gradients")

    def _check_is_open(self, number: int | None) -> None:
        if number is not None and number != self._replica.sender.series.number():
            raise InvalidError(f"step {number} is over; a step is committed once")

    def _why_no_scaler(self) -> str | None:
        """Returns the reason why a GradScaler cannot be used, or None if it can."""
        replica = self._replica
        if self.update == "server" and replica.has_rounds and not replica.overlap:
            return "with overlap=False each worker would see only its own overflows; leave that out"
        return replica.tables.why_no_scaler()


def _warn_if_unused(replica: weakref.ref[Averaging]) -> None:
    if (alive := replica()) is not None and not alive.is_used:
        warnings.warn(_UNUSED, stacklevel=1)


def _choose(
    update: str, optimizer: torch.optim.Optimizer, kv: KVStore
) -> Literal["server", "local"]:
    """Decides where the update runs, and raises if the requested place is not possible."""
    if update not in ("auto", "server", "local"):
        raise InvalidError(f'update is "auto", "server" or "local", not {update!r}')
    obstacle = None if update == "local" else _rules.why_not_on_servers(optimizer)
    is_local = update == "local" or obstacle is not None
    if obstacle and update == "server":
        raise InvalidError(f"{obstacle}; {_rules.USE_LOCAL}")
    if is_local and kv._native.default_mode == "async":
        cause = f"{obstacle}, and " if obstacle else ""
        raise InvalidError(
            f'{cause}update="local" averages every step; use dist_sync, not {kv.type}'
        )
    if update == "auto" and kv.rank == 0:
        place = f"on each worker, as {obstacle}" if is_local else "on the servers"
        kv._native.log(f"{type(optimizer).__name__} runs {place}")
    return "local" if is_local else "server"
