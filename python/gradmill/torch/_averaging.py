"""What the two kinds of update have in common: they follow backward, and send its gradients."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import InvalidError, RoundError
from .._native import Calling
from .._store import KVStore
from . import _ddp, _model
from ._backward import Listener, PassEnd
from ._companion import Companion
from ._memory import Array
from ._model import Parameter
from ._outbox import Chunk, Outbox, Preview
from ._passes import Passes
from ._replica import Ended, Ending, Holdings, Replica
from ._step_tables import StepTables
from ._table import is_anchor

Closure = Callable[[], float]

# After previews have been of no use, it does without them for so many passes.
_PASSES_WITHOUT_PREVIEWS = 16

_layout = attrgetter("dtype", "device", "shape")


class Options(NamedTuple):
    """Arguments of `DistributedOptimizer`."""

    buffers: _model.Buffers | None
    clip_norm: float | None
    overlap: bool
    prefix: str | None


class Averaging(Replica):
    """A replica whose steps are on the average of the workers' gradients.

    A backward pass outside `no_sync` is *in progress* from its first gradient to its end. From
    then until the script steps or clears the gradients, the step is *open*.
    """

    follows_backward = True

    def __init__(
        self,
        kv: KVStore,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]],
        options: Options,
    ) -> None:
        names = _model.names_of(named_parameters)
        anchors = set(filter(is_anchor, names))
        names = {each: name for each, name in names.items() if each not in anchors}
        self._mode = kv._native.default_mode
        super().__init__(kv, optimizer, names, options.buffers, options.prefix, (self._mode, None))
        self.clip_norm, self.overlap, self.is_syncing = options.clip_norm, options.overlap, True
        self.is_held_by_ddp = False
        # The model, if it is known, until the first pass has checked it.
        self._unchecked = [options.buffers] if kv._native.max_workers > 1 else []
        self._outbox = Outbox(self.sender)
        self._passes = Passes(self.sender.series)
        self._unused_in_parts: set[Parameter] = set()
        self._listener = Listener(self._enter_task, self._send_early)
        self._listener.missing, self._pass_end = self._outbox.missing, PassEnd()
        self._is_in_pass = self._is_open = False
        # Whether the pass in progress has been one task so far, which completes each gradient once.
        self._is_simple_pass = False
        # Whether there has been any pass since the last step or `zero_grad`.
        self._has_batch = False
        self._passes_until_previews = 0
        # The parameters that take part in this step, and what that was worked out from.
        self._active: list[Parameter] = []
        self._signature: list[object] = []
        # Those with which the parameters have got their keys.
        self._shapes: dict[Tensor, torch.Size] = {}
        self.tables = StepTables(kv, self.sender, optimizer)
        self._anchors = anchors

    @abstractmethod
    def step(self, closure: Closure | None) -> float | None: ...

    @abstractmethod
    def _adopt(self, active: list[Tensor]) -> None:
        """Gives keys to those that have none. The groups, or which are active, have changed."""

    @abstractmethod
    def _on_plan(self) -> None:
        """The active parameters have changed."""

    @abstractmethod
    def _before_pass(self) -> None:
        """Another backward pass has begun. It may be called more than once."""

    @abstractmethod
    def _after_pass(self, *, is_simple: bool) -> None:
        """The pass in progress has ended. If it `is_simple`, what it has sent still holds."""

    @abstractmethod
    def _take_sums(self, untouched: set[Parameter], scale: float) -> None:
        """Makes each `.grad` the sum of the step's parts, times `scale`."""

    def start(self) -> None:
        """The last part of the setup."""
        self.plan()
        self.tables.enrol(self._anchors)

    @property
    def is_superseded(self) -> bool:
        return self._listener.is_superseded

    @property
    def is_joining(self) -> bool:
        return Companion.of(self.kv).joins > 0

    @property
    def _share(self) -> float:
        """This worker's in an average. As in DDP, one with no gradient counts as one with zeros."""
        return 1 / self.kv.num_workers if self.has_rounds else 1.0

    def round_keys(self) -> list[str]:
        self.plan()
        return [*super().round_keys(), *(table.key for table in self.tables.outside())]

    def holdings(self) -> Holdings:
        if not self.is_superseded and not self._is_in_pass:
            self.plan()
        names = {each: name for name, each in self.named_buffers().items()} | self.names
        keys = {each: self.prefix + name for each, name in names.items()}
        known = {*self.published, *(each.key for each in self.parameters.values())}
        if taken := [key for key in keys.values() if key in self.kv and key not in known]:
            raise InvalidError(f"key {taken[0]!r} is needed for the model; give that a prefix=")
        return Holdings(keys, {each for group in self.optimized() for each in group}, set())

    def zero_grad(self, set_to_none: bool) -> None:
        self._recover()
        self.tables.discard()
        self.optimizer.zero_grad(set_to_none)
        self._has_batch = False
        if self._is_in_pass:
            self.abandon()

    def idle(self) -> None:
        self._end_open_step()
        self.plan()
        super().idle()

    def _after_idle_step(self) -> None:
        self.tables.finish(None)

    def abandon_open_step(self) -> None:
        self._recover()
        if self._is_open or self._is_in_pass:
            self.abandon()

    def abandon(self) -> None:
        """Takes back what this worker has contributed, and waits for nobody."""
        self._outbox.retract()
        self.tables.forget_sent()
        self._is_in_pass = self._is_open = False
        self._listener.group_of = {}

    def settle(self) -> None:
        self._end_open_step()

    def _end_open_step(self) -> None:
        self._recover()
        if self._is_in_pass:
            self.abandon()
        if self._is_open:
            self.conclude("discard")

    def skip(self) -> None:
        """Ends the step without an update."""
        self._recover()
        if self._is_in_pass:
            self.abandon()
        self.conclude("skip", defers=not self._has_batch)

    def plan(self) -> None:
        """Finds the parameters of this step. Freezing one after its first pass changes nothing."""
        groups = [group["params"] for group in self.optimizer.param_groups]
        tensors = [each for group in groups for each in group]
        are_active = [each.requires_grad or each.grad is not None for each in tensors]
        if self._has_batch and not all(are_active):
            kept = {id(each.tensor) for each in self._active}
            are_active = [
                flag or id(each) in kept for each, flag in zip(tensors, are_active, strict=True)
            ]
        signature: list[object] = [list(map(len, groups)), list(map(id, tensors)), are_active]
        # A cast or a move between two passes of a step is followed by the next step.
        if self._has_batch and self._signature:
            signature.append(self._signature[-1])
        else:
            signature.append(list(map(_layout, tensors)))
        if self.is_superseded:
            raise InvalidError("a newer DistributedOptimizer has taken over parameters of this one")
        if signature == self._signature:
            return
        self.optimized()
        for tensor in tensors:
            self._listener.watch(tensor)
        active = list(filter(self._is_ours, compress(tensors, are_active)))
        for tensor in active:
            if (shape := self._shapes.setdefault(tensor, tensor.shape)) != tensor.shape:
                raise InvalidError(
                    f"{self.names[tensor]} had the shape {list(shape)}, and now has "
                    f"{list(tensor.shape)}; wrap a new optimizer"
                )
        self._adopt(active)
        self._active = [self.parameters[each] for each in active]
        if self._is_in_pass:
            self._outbox.retract()
        self._outbox.plan(self._active)
        self._on_plan()
        _ddp.enrol(self)
        self._signature = signature

    def _is_ours(self, tensor: Tensor) -> bool:
        return not is_anchor(tensor)

    def _recover(self) -> None:
        """Call before anything that the script starts."""
        if self.finish_interrupted():
            self.abandon()

    # Backward.

    def _enter_task(self, tensor: Tensor) -> None:
        """A pass has several tasks under reentrant checkpoints, or if it follows a failed one."""
        # On a GPU this is a thread of autograd's own, which lives on and idles between passes.
        if not tensor.is_cpu:
            Calling.mark_helper_thread()
        if (in_parts := Companion.of(self.kv).in_parts) not in (None, self):
            raise InvalidError(
                "a part's backward pass has reached another optimizer than that of the loop; give "
                "one optimizer all parameters, in groups"
            )
        is_held = not self.is_syncing or self.is_held_by_ddp or in_parts is self
        is_sending = not is_held and self._sends_in_backward()
        self._is_simple_pass = not self._is_in_pass
        if not self._is_in_pass:
            with Calling("backward"):
                if self._unchecked:
                    _ddp.check_batch_norms(self, self._unchecked[0])
                    self._unchecked = []
                self._before_pass()
                self.plan()
                if is_sending:
                    self._begin_sending()
            self._has_batch, self._is_in_pass = True, is_sending
        is_early = is_sending and self.overlap
        if is_early and self.kv.is_replacement:
            is_early = not self._passes.is_next_over(Companion.of(self.kv).iteration)
        self._listener.group_of = self._outbox.chunk_of if is_early else {}
        if is_sending:
            self._pass_end.at_end(self._end_pass)
        elif self.tables.all():
            self._pass_end.at_end(self.tables.expose)

    def _send_early(self, index: int, last: Tensor) -> None:
        self._outbox.send_early(index, last, self._on_sent)

    def _on_sent(self, chunk: Chunk) -> None:
        """These gradients have been sent, and backward goes on."""

    def _before_resending(self) -> None:
        """Undoes `_on_sent`."""

    def _sends_in_backward(self) -> bool:
        return True

    def _begin_sending(self) -> None:
        self._outbox.begin(self._share)
        self._passes_until_previews = max(self._passes_until_previews - 1, 0)
        self._outbox.wants_previews = (
            self.overlap
            and self.has_rounds
            and not self._passes_until_previews
            and self._has_links()
        )

    def _has_links(self) -> bool:
        """On one host, previews would only add a copy."""
        return self.kv._native.has_links()

    def _end_pass(self) -> None:
        if self._is_in_pass:
            with Calling("backward"):
                self._passes.count(Companion.of(self.kv).iteration)
                self._after_pass(is_simple=self._is_simple_pass)

    def _finish_sending(self, is_simple: bool = False) -> list[Parameter]:
        """Sends the gradients that have not been. Returns the parameters that have none."""
        if not self._is_in_pass:
            self._outbox.begin(self._share)
            self._outbox.wants_previews = False
        self._listener.group_of = {}
        if is_outdated := not is_simple and self._outbox.is_outdated():
            self._before_resending()
        try:
            unused = self._outbox.finish(is_outdated=is_outdated)
        except InvalidError:
            self.abandon()
            raise
        self._is_in_pass = False
        return unused

    def _share_buffers_early(self) -> None:
        """DDP shares them before the next forward pass, which may come before any commit."""
        if self._buffers is not None and self._buffers.are_shared_early:
            source = 0 if self._last is None else self._last.leader
            self._buffers.share_early(self.sender.series, is_source=source == self.kv.rank)

    # Parts.

    @contextmanager
    def running_parts(self) -> Iterator[None]:
        if outside := self.tables.outside():
            raise InvalidError(f"with parts, table {outside[0].key!r} must be in the store's mode")
        companion = Companion.of(self.kv)
        self.zero_grad(set_to_none=True)
        self._before_pass()
        self.plan()
        # Rows from before the last step would make a part depend on who runs it.
        for table in companion.tables.values():
            table.forget_prefetched()
        self._unused_in_parts = set(self._active)
        companion.in_parts = self
        try:
            yield
        finally:
            companion.in_parts = None

    def send_part(self, weight: float) -> None:
        """Sends the gradients that a part has left, and clears them."""
        self.tables.conceal()
        if weight:
            self._outbox.begin(weight)
            self._outbox.wants_previews = False
            self._unused_in_parts.intersection_update(self._outbox.finish(is_outdated=False))
            self.tables.push(weight)
        self.sender.flush()
        self.tables.discard()
        self.optimizer.zero_grad(set_to_none=True)

    def finish_parts(self, scale: float) -> None:
        """Every part is in. From here on the step is as after any backward pass."""
        series, unused = self.sender.series, list(self._unused_in_parts)
        series.seal()
        touched = series.read_touched([each.key for each in unused]) if unused else []
        self._take_sums({each for each, yes in zip(unused, touched, strict=True) if not yes}, scale)
        self.tables.note_sent()
        self.tables.expose()
        for table in self.tables.inside():
            table.scale = scale
        self._is_open = self._has_batch = True

    # The end of a step.

    def end(self, ending: Ending, asked: Iterable[str] = ()) -> Ended:
        self.tables.forget_sent()
        ending.mark = self._passes.mark(ending.wish)
        return super().end(ending, asked)

    def _end_with_results(
        self,
        end: Callable[[Ending], Ended],
        ending: Ending,
        make_room: Callable[[], list[Array]],
        *,
        is_plain: bool,
    ) -> tuple[Ended, list[Preview]]:
        """Ends the step, and has the new values of the active keys written to the room.

        If the step `is_plain`, it expects previews to have brought those already. If they hold, it
        returns them, and has made no room. Some may still be on their way.
        """
        keys, series = [each.key for each in self._active], self.sender.series
        previews = self._outbox.take_previews()
        expects = is_plain and sum(len(each.parameters) for each in previews) == len(keys) > 0
        if not expects:
            ending.pulled, ending.outputs = keys, make_room()
        ended = end(ending)
        holds = expects and ended.previews_hold and ended.has_outputs
        if not is_plain or (previews and not holds):
            self._passes_until_previews = _PASSES_WITHOUT_PREVIEWS
        if holds:
            return ended, previews
        if expects and ended.has_outputs:
            series.pull(keys, make_room())
        return ended, []

    def _finish_step(self, commit: Callable[[], Ended]) -> Ended:
        try:
            ended = commit()
        except RoundError:
            self.tables.give_up()
            raise
        finally:
            self._has_batch = False
        self.tables.finish(self.clip_norm)
        return ended

    def _raise_errors(self, ended: Ended) -> None:
        """Those that have not kept the step from being applied."""
        self.tables.raise_errors()
        if ended.refusal is not None:
            raise ended.refusal
