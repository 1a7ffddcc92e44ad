"""The base of `ServerReplica` and `LocalReplica`, which follows backward and sends gradients.

Hooks tell it when a pass begins, when a chunk of gradients is complete, and when the pass ends. The
subclasses decide how the averages come back and where the update runs.
"""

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

# When previews have turned out to be useless, none are requested for this many passes.
_PASSES_WITHOUT_PREVIEWS = 16

_layout = attrgetter("dtype", "device", "shape")


class Options(NamedTuple):
    """Arguments of `DistributedOptimizer`."""

    buffers: _model.Buffers | None
    clip_norm: float | None
    overlap: bool
    prefix: str | None


class Averaging(Replica):
    """A replica that steps on the average of the workers' gradients.

    A backward pass outside `no_sync` is *in progress* from its first gradient to its end. From then
    until the script steps or clears the gradients, the step is *open*.
    """

    follows_backward = reuses_keys = True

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
        # Holds the `buffers=` argument, which may be the model, until the first pass has checked it
        # for SyncBatchNorm. With only one worker there is nothing to check.
        self._unchecked = [options.buffers] if kv._native.max_workers > 1 else []
        self._outbox = Outbox(self.sender)
        self._passes = Passes(self.sender.series)
        # The parameters that have had no gradient in any part that this worker has run in this
        # step.
        self._unused_in_parts: set[Parameter] = set()
        self._listener = Listener(self._enter_task, self._send_early)
        self._listener.missing, self._pass_end = self._outbox.missing, PassEnd()
        self._is_in_pass = self._is_open = False
        # Whether the pass in progress has so far been a single autograd task. Such a pass completes
        # each gradient only once.
        self._is_simple_pass = False
        # Whether there has been any pass since the last step or `zero_grad`.
        self._has_batch = False
        self._passes_until_previews = 0
        # The parameters that take part in this step.
        self._active: list[Parameter] = []
        # What `plan` derived `_active` from, so that it can tell when nothing has changed.
        self._signature: list[object] = []
        # The shape that each parameter had when it got its key.
        self._shapes: dict[Tensor, torch.Size] = {}
        self.tables = StepTables(kv, self.sender, optimizer)
        self._anchors = anchors

    @abstractmethod
    def step(self, closure: Closure | None) -> float | None: ...

    @abstractmethod
    def _adopt(self, active: list[Tensor]) -> None:
        """Creates keys for the `active` parameters that have none, whenever the plan changes."""

    @abstractmethod
    def _on_plan(self) -> None:
        """Called after the active parameters have changed."""

    @abstractmethod
    def _before_pass(self) -> None:
        """Called when a backward pass begins, possibly more than once."""

    @abstractmethod
    def _after_pass(self, *, is_simple: bool) -> None:
        """Called when the pass in progress has ended.

        If `is_simple` is set, the pass was a single task, so the gradients that were sent early are
        still valid.
        """

    @abstractmethod
    def _take_sums(self, untouched: set[Parameter], scale: float) -> None:
        """Makes each `.grad` the sum of the step's parts, times `scale`."""

    def start(self) -> None:
        """Finishes the setup. Subclasses call this at the end of their constructor."""
        self.plan()
        self.tables.enrol(self._anchors)

    @property
    def is_superseded(self) -> bool:
        return self._listener.is_superseded

    @property
    def is_joining(self) -> bool:
        """Whether the script is inside a `join` block."""
        return Companion.of(self.kv).joins > 0

    @property
    def _share(self) -> float:
        """The weight of this worker's gradient in the average.

        As in DDP, a worker that has no gradient counts as if its gradient were zero.
        """
        return 1 / self.kv.num_workers if self.has_rounds else 1.0

    def round_keys(self) -> list[str]:
        self.plan()
        return [*super().round_keys(), *(table.key for table in self.tables.outside())]

    def holdings(self) -> Holdings:
        if not self.is_superseded and not self._is_in_pass:
            self._update_plan()
        keys = self.keys.assign()
        known = self.registry.checksums
        if taken := [key for key in keys.values() if key in self.kv and key not in known]:
            raise InvalidError(f"key {taken[0]!r} is needed for the model; give that a prefix=")
        return Holdings(keys, set(self.all_optimized()), set())

    def retire(self) -> None:
        self.abandon_open_step()

    def move_to_new_keys(self, prefix: str) -> None:
        super().move_to_new_keys(prefix)
        # The next `plan` has to create the keys.
        self._signature = []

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
        """Retracts what this worker has contributed to the step, without waiting for the others."""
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
        self._update_plan()

    def _update_plan(self) -> None:
        """Works out which parameters take part in this step, and prepares their keys and chunks.

        A parameter that is frozen after the step's first pass still takes part in that step.
        """
        groups = [group["params"] for group in self.optimizer.param_groups]
        tensors = [each for group in groups for each in group]
        are_active = [each.requires_grad or each.grad is not None for each in tensors]
        if self._has_batch and not all(are_active):
            kept = {id(each.tensor) for each in self._active}
            are_active = [
                flag or id(each) in kept for each, flag in zip(tensors, are_active, strict=True)
            ]
        signature: list[object] = [list(map(len, groups)), list(map(id, tensors)), are_active]
        # A change of type or device between two passes of a step takes effect in the next step.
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
        self.keys.claim(self.all_optimized(), self._key_for_readers)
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
        """Finishes a commit that Ctrl-C has interrupted. Call this first in every entry point."""
        if self.finish_interrupted():
            self.abandon()

    # Backward.

    def _enter_task(self, tensor: Tensor) -> None:
        """Called with the first gradient of each autograd task. The first task starts the pass.

        A pass has several tasks under reentrant checkpointing, or if it follows a pass that failed.
        """
        # For a GPU, autograd runs this on a thread of its own, which stays idle between passes.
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
            is_early = not self._passes.is_next_a_repeat(Companion.of(self.kv).iteration)
        self._listener.group_of = self._outbox.chunk_of if is_early else {}
        if is_sending:
            self._pass_end.at_end(self._end_pass)
        elif self.tables.all():
            self._pass_end.at_end(self.tables.expose)

    def _send_early(self, index: int, last: Tensor) -> None:
        self._outbox.send_early(index, last, self._on_sent)

    def _on_sent(self, chunk: Chunk) -> None:
        """Called when a chunk's gradients have been sent while backward is still running."""

    def _before_resending(self) -> None:
        """Undoes `_on_sent`."""

    def _sends_in_backward(self) -> bool:
        return True

    def _begin_sending(self) -> None:
        """Prepares the outbox for a pass, and decides whether to request previews."""
        self._outbox.begin(self._share)
        self._passes_until_previews = max(self._passes_until_previews - 1, 0)
        self._outbox.wants_previews = (
            self.overlap
            and self.has_rounds
            and not self._passes_until_previews
            and self._has_links()
        )

    def _has_links(self) -> bool:
        """Returns whether any server is on another host. Otherwise previews only add a copy."""
        return self.kv._native.has_links()

    def _end_pass(self) -> None:
        if self._is_in_pass:
            with Calling("backward"):
                self._passes.count(Companion.of(self.kv).iteration)
                self._after_pass(is_simple=self._is_simple_pass)

    def _finish_sending(self, is_simple: bool = False) -> list[Parameter]:
        """Sends the remaining gradients. Returns the parameters that have no gradient here."""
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
        """Shares the buffers at the end of a pass, if training reads buffers that change.

        DDP shares them before the next forward pass, and that may come before the next commit.
        """
        if self._buffers is not None and self._buffers.are_shared_early:
            self._buffers.share_early(self.sender.series)

    # Parts.

    @contextmanager
    def running_parts(self) -> Iterator[None]:
        """Wraps the loop over a step's parts. Inside it, backward passes only accumulate."""
        if outside := self.tables.outside():
            raise InvalidError(f"with parts, table {outside[0].key!r} must be in the store's mode")
        companion = Companion.of(self.kv)
        self.zero_grad(set_to_none=True)
        self._before_pass()
        self.plan()
        # Prefetched rows may predate the last step, so a part's result would depend on which worker
        # runs it.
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
        """Opens the step, as a backward pass does, once the servers have all of its parts."""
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
        ending.mark = self._passes.mark_ending(ending.wish).encode()
        return super().end(ending, asked)

    def _end_with_results(
        self,
        end: Callable[[Ending], Ended],
        ending: Ending,
        make_room: Callable[[], list[Array]],
        *,
        is_plain: bool,
    ) -> tuple[Ended, list[Preview]]:
        """Ends the step by calling `end`, and fetches the new values of the active keys.

        Normally the values are written to the arrays that `make_room()` returns, and the returned
        list of previews is empty.

        `is_plain` says that the script has edited nothing, so that previews should already be
        bringing the right values. If the decision confirms them, this returns the previews and
        never calls `make_room`. Some of them may still be on their way.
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
        """Calls `commit`, and then finishes the tables' step, even if the commit was skipped."""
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
        """Raises the errors that did not prevent the step from being applied."""
        self.tables.raise_errors()
        if ended.refusal is not None:
            raise ended.refusal
