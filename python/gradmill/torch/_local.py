"""`update="local"`: the servers average the gradients, and each worker steps, as under DDP.

A step takes two exchanges with the servers. At the end of backward, an "interim" exchange averages
the gradients through hidden keys. After the worker's own update, the commit compares a digest of
the weights between workers, and shares the leader's buffers.
"""

import atexit
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import cast

import numpy as np
import torch
from torch import Tensor

from .._encoding import decode, encode
from .._errors import Error, InvalidError
from .._native import Series, checksums
from .._store import KVStore
from . import _local_state, _model
from ._averaging import Averaging, Closure, Options
from ._companion import Companion
from ._memory import Array, Host, real, wide
from ._model import Parameter
from ._replica import Ended, Ending, Wish
from ._weights import download

# Every wrapper with a local update has this key, after its prefix. It holds a checksum of the final
# weights once `offer_final` has written them.
FINAL = f"{_model.HIDDEN}-final"

# The digest of a worker that has not run its update yet. It differs from every real digest.
_NOT_STEPPED = 1


class LocalReplica(Averaging):
    """The replica of a `DistributedOptimizer` whose wrapped optimizer runs on each worker."""

    def __init__(
        self,
        kv: KVStore,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]],
        options: Options,
    ) -> None:
        self.kind = f"{type(optimizer).__name__}, update=local"
        super().__init__(kv, optimizer, named_parameters, options)
        # While the step is open, each active parameter's `.grad` as the last pass left it.
        self._averaged: list[Tensor | None] = []
        self._is_stepping = False
        self.past = _local_state.Past()
        # Set only in a replacement's first iteration. Given a step's number, it loads the state
        # that a donor has after that step.
        self.catch_up: Callable[[int], None] | None = None
        self._final_key = self.prefix + FINAL
        kv.init(self._final_key, np.zeros(1, np.int64), optimizer=None)
        self.start()
        _LIVE.add(self)

    def _adopt(self, active: list[Tensor]) -> None:
        known = self.parameters
        new = [
            each for each in active if each not in known or known[each].dtype != real(each).dtype
        ]
        for dtype in sorted({real(each).dtype for each in new}, key=str):
            suffix = f"{_model.HIDDEN}-gradient-{str(dtype).removeprefix('torch.')}"
            parameters = self._describe((each for each in new if real(each).dtype == dtype), suffix)
            self._create_keys(parameters, optimizer=None)
            known.update((each.tensor, each) for each in parameters)

    def _on_plan(self) -> None:
        self._watch(stepped=[each.tensor for each in self._active])

    def _key_for_readers(self, tensor: Tensor) -> str:
        return self._final_key

    def round_keys(self) -> list[str]:
        raise InvalidError(
            "resume_round cannot give a replacement the local state; loop over optimizer.steps, or "
            'use update="server"'
        )

    def end(self, ending: Ending, asked: Iterable[str] = ()) -> Ended:
        # A replacement that repeats this step needs to read the sums.
        ending.keeps_sums = self.kv._native.waits_for_replacements
        return super().end(ending, asked)

    def _digest(self) -> int:
        return 0 if self.catch_up else super()._digest()

    # Backward.

    def _before_pass(self) -> None:
        self._recover()
        # If the script has kept any average, this pass accumulates into the same step. Otherwise
        # the script has cleared the gradients, which discards the open step.
        pairs = zip(self._active, self._averaged, strict=False)
        is_kept = any(old is not None and each.tensor.grad is old for each, old in pairs)
        if not is_kept:
            self._discard_if_open()
        self._is_open, self._averaged = False, []
        if self.tables.are_sent:
            self.abandon()

    def _after_pass(self, *, is_simple: bool) -> None:
        # `is_simple` is ignored. These gradients are plain tensors, which do not report an edit by
        # a hook, so `_finish_sending` always has to check for one.
        if self._passes.skip_if_repeated("interim"):
            self._take_latest_average()
        else:
            self._average(Ending("interim"))
        self.tables.send()
        self.tables.expose()
        if self.tables.are_sent:
            self.sender.after([], Series.seal)

    def _take_latest_average(self) -> None:
        """Reads the latest sums, in a replacement that repeats an already averaged pass."""
        self.abandon()
        used = [each for each in self._active if each.tensor.grad is not None]
        self._read_sums(used, is_current=False)
        self._is_open, self._averaged = True, [each.tensor.grad for each in self._active]

    def _average(self, ending: Ending) -> Ended:
        """Sends the gradients and, on an interim decision, replaces them with the averages."""
        if self.tables.are_sent:
            self.abandon()
        unused = self._finish_sending()
        gradients, is_interim = _writable_gradients(self._active), ending.wish == "interim"
        if is_interim:
            self._share_buffers_early()
        host = Host(gradients, [each.dtype for each in self._active])
        if is_interim:
            ending.keys.append(([each.key for each in self._active], 1.0))
        end, asked = self.end if is_interim else self.end_with_model, [each.key for each in unused]
        ended, previews = self._end_with_results(
            lambda ending: end(ending, asked), ending, host.make_room, is_plain=is_interim
        )
        if ended.wish != "interim":
            return ended
        by_parameter = dict(zip(self._active, gradients, strict=True)) if previews or unused else {}
        for preview in previews:
            preview.upload([by_parameter[each] for each in preview.parameters])
        if not previews:
            host.upload()
        for parameter, is_used in zip(unused, ended.touched, strict=True):
            if is_used:
                parameter.tensor.grad = by_parameter[parameter]
        self._is_open, self._averaged = True, [each.tensor.grad for each in self._active]
        return ended

    def _take_sums(self, untouched: set[Parameter], scale: float) -> None:
        used = [each for each in self._active if each not in untouched]
        for parameter, gradient in zip(used, self._read_sums(used, is_current=True), strict=True):
            parameter.tensor.grad = gradient if scale == 1 else gradient.mul_(scale)
        self._averaged = [each.tensor.grad for each in self._active]

    def _read_sums(self, parameters: list[Parameter], *, is_current: bool) -> list[Tensor]:
        """Overwrites the parameters' gradients with the servers' sums, and returns them."""
        gradients = _writable_gradients(parameters)
        host = Host(gradients, [wide(each.dtype) for each in parameters])
        keys = [each.key for each in parameters]
        try:
            self.sender.series.read_sums(keys, host.make_room(), is_current)
        except InvalidError:
            # A shard that has moved since the commit has lost its sums. That does no harm while
            # catching up, because a donor supplies the result of this step.
            if not self.catch_up:
                raise
            return [each.zero_() for each in gradients]
        host.upload()
        return gradients

    # Steps.

    def step(self, closure: Closure | None) -> float | None:
        self._recover()
        # If this worker has no batch, the step ends before its own update, and this list then holds
        # the outcome.
        missed: list[Ended] = []

        def evaluate() -> float | None:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self.plan()
            if not self._is_open and not missed:
                if any(each.tensor.grad is not None for each in self._active):
                    self._average(Ending("interim", defers=not self._has_batch))
                else:
                    missed.append(self._finish_step(self._follow_the_others))
            if self.clip_norm is not None:
                anchors = [table.anchor for table in self.tables.inside()]
                tensors = [each.tensor for each in self._active]
                torch.nn.utils.clip_grad_norm_([*tensors, *anchors], self.clip_norm)
            self.tables.conceal()
            return loss

        iteration, number = Companion.of(self.kv).iteration, self.sender.series.number()
        is_donor = iteration is not None and self.kv._native.waits_for_replacements
        if iteration is not None and is_donor:
            self.past.keep_weights(iteration, list(self.names))
        self._is_stepping = True
        try:
            if closure is None:
                evaluate()
                loss = self.optimizer.step()
            else:
                loss = self.optimizer.step(cast(Closure, evaluate))
        finally:
            self._is_stepping = False
        self._is_open, self._averaged = False, []
        if missed:
            self._reconcile(ended := missed[0], is_idle=False, defers=True)
        else:
            defers = not self._has_batch or self.catch_up is not None
            ended = self._finish_step(lambda: self.conclude("commit", defers))
        if self.catch_up:
            self.catch_up(number)
            self.fetch_buffers()
        if is_donor:
            self.past.note_commit(number, self.optimizer)
        self._raise_errors(ended)
        return loss

    def _follow_the_others(self) -> Ended:
        """Takes part in the other workers' passes until they end the step.

        This is for a worker with no batch, which cannot know how many passes the others will make.
        """
        while True:
            ending = Ending("commit", defers=True, digest=_NOT_STEPPED)
            self.tables.add_to(ending)
            if (ended := self._average(ending)).wish != "interim":
                break
        if ended.wish != "commit":
            self.optimizer.zero_grad()
        return ended

    def zero_grad(self, set_to_none: bool) -> None:
        self._discard_if_open()
        super().zero_grad(set_to_none)

    def _discard_if_open(self) -> None:
        was_open, self._is_open, self._averaged = self._is_open, False, []
        # An optimizer such as LBFGS clears the gradients many times in one step.
        if was_open and not self._is_stepping and not self._passes.skip_if_repeated("discard"):
            self.conclude("discard")

    def _attempt(self, wish: Wish, defers: bool) -> Ended:
        self._is_open, self._averaged = False, []
        ending = Ending(wish, defers)
        if wish == "commit":
            self.tables.add_to(ending)
        return self.end_with_model(ending)

    def _go_on_after_interim(self) -> None:
        """Does nothing. This worker has stepped too early, which the digests will reveal."""

    def _share_local_state(self, source: int) -> None:
        optimizer, is_source = self.optimizer, self.kv.rank == source
        own = (
            [_local_state.settings_of(optimizer), _local_state.entries_of(self)]
            if is_source
            else []
        )
        if (data := self._mirror.share_bytes(encode(own), source)) and not is_source:
            settings, entries = decode(data)
            _local_state.load_entries(self, entries)
            _local_state.load_settings(optimizer, settings)

    def _would_lead_if_senior(self, ending: Ending) -> bool:
        # A replacement also defers while it lacks the optimizer's state, but its buffers are right.
        return not ending.defers or (self.catch_up is not None and self._has_batch)

    # The end of a job.

    def leave(self) -> None:
        super().leave()
        self.offer_final()

    def offer_final(self) -> None:
        """Writes the final weights to the hidden keys, for the workers that have left earlier."""
        last, self._last = self._last, None
        if last is not None and last.has_absent and last.leader == self.kv.rank:
            self.write_alone(self._write_final)

    def _write_final(self, series: Series) -> bool:
        parameters = list(self.parameters.values())
        arrays = download(parameters)
        series.write_weights([each.key for each in parameters], arrays)
        series.write_weights([self._final_key], [_seal_of(arrays)])
        return True

    def fetch_final(self) -> None:
        if not self.sender.series.others_have_stepped():
            return
        parameters = list(self.parameters.values())
        tensors, dtypes = [each.tensor for each in parameters], [each.dtype for each in parameters]
        host, seal = Host(tensors, dtypes, shares=False), np.zeros(1, np.int64)
        arrays = host.make_room()
        keys = [*(each.key for each in parameters), self._final_key]
        self.sender.series.pull(keys, [*arrays, seal], is_collective=True)
        # If the last worker was lost, the keys still hold gradients.
        if seal != _seal_of(arrays):
            raise Error("the workers that went on were lost, so this one lacks the final model")
        host.upload()
        self.fetch_buffers()


def _seal_of(arrays: list[Array]) -> Array:
    """Returns a checksum of the final weights, which shows that the keys do not hold gradients."""
    return np.array([hash(tuple(sorted(checksums(arrays))))], np.int64)


def _writable_gradients(parameters: list[Parameter]) -> list[Tensor]:
    """Returns a tensor for each parameter, into which its average can be written.

    That is its gradient, copied first if it shares memory or is a lazy conjugate. A parameter that
    has no gradient gets an uninitialized tensor.
    """
    gradients, addresses = [], set()
    for each in parameters:
        gradient = each.tensor.grad
        if gradient is None:
            dtype = getattr(each.tensor, "grad_dtype", None)
            gradient = torch.empty_like(each.tensor, dtype=dtype)
        # Autograd may give two parameters views of one gradient.
        elif gradient.data_ptr() in addresses or gradient.is_conj() or 0 in gradient.stride():
            gradient = each.tensor.grad = torch.empty_like(gradient).copy_(gradient)
        addresses.add(gradient.data_ptr())
        gradients.append(gradient)
    return gradients


_LIVE: weakref.WeakSet[LocalReplica] = weakref.WeakSet()


@atexit.register
def _offer_final_models() -> None:
    """Offers the final weights if the script ends without `close`.

    The store then leaves the job only after Python has shut down, which is too late for this.
    """
    for replica in list(_LIVE):
        if replica.kv._native.is_open():
            with suppress(Error):
                replica.offer_final()
