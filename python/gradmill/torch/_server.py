"""`update="server"`: the servers step at the commit, and the workers fetch the weights."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import InvalidError
from .._native import Series, checksums
from .._store import KVStore
from . import _keys, _rules
from ._averages import Averages
from ._averaging import Averaging, Closure, Options
from ._companion import Companion
from ._lazy import Source
from ._memory import Host, as_array, wide
from ._model import HIDDEN, Parameter
from ._outbox import Chunk, Preview
from ._replica import Ended, Ending, Holdings, Wish
from ._shared_sum import SharedSum
from ._state import ServerState
from ._weights import Weights, download


class ServerReplica(Averaging):
    """The replica of a `DistributedOptimizer` whose update and state are on the servers."""

    def __init__(
        self,
        kv: KVStore,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]],
        options: Options,
    ) -> None:
        self.kind = f"{type(optimizer).__name__}, update=server"
        super().__init__(kv, optimizer, named_parameters, options)
        self._averages = Averages(Source(self.sender, not self.has_rounds, self._before_pass))
        # Whether `.grad` stands for the sums of the open step.
        self._has_averages = False
        self._state = ServerState(self.sender, optimizer)
        self._weights = Weights([])
        # The group settings that were last sent to the servers, or None to force sending them
        # again.
        self._settings: object = None
        self._keys_by_group: list[list[str]] = []
        # Counts the workers that take part in a pass. It is used only under `join`, and
        # `_is_counted` says whether the last pass was counted.
        self._present, self._is_counted = SharedSum(kv, f"{self.prefix}{HIDDEN}-passes", 1), False
        # Whether the plan has changed since `plan` last compared the types with those of the keys.
        self._has_new_plan = False
        # The parameters that have had keys before a move. Frozen ones take their state along too.
        self._moving: set[Tensor] = set()
        self.start()

    # Keys.

    def plan(self) -> None:
        """Also moves to new keys if the model is to be trained in a wider type than its keys have.

        A cast that the script undoes before the next pass, as for an evaluation, moves nothing.
        """
        self._update_plan()
        while self._has_new_plan and any(
            _keys.is_wider(each.tensor, each.dtype) for each in self.parameters.values()
        ):
            self.move_to_new_keys(_keys.CAST + self.keys.prefix)
            self._update_plan()
        self._has_new_plan = False

    def keep_digits(self) -> None:
        # A move would discard the gradients of the open step.
        if not self._has_batch:
            super().keep_digits()

    def _adopt(self, active: list[Tensor]) -> None:
        state = self._current_state()
        new, self._moving = (set(active) | self._moving) - self.parameters.keys(), set()
        reused: list[Parameter] = []
        for tensors, group in zip(self.optimized(), self.optimizer.param_groups, strict=True):
            if not (parameters := self._describe(new.intersection(tensors)) if new else []):
                continue
            # Create the keys with their optimizer, so that a lack of room for its state fails here.
            rule = _rules.translate(self.optimizer, group, self.clip_norm)
            created, kept = self._create_keys(parameters, optimizer=rule)
            Weights(created).note()
            reused += kept
            self.parameters.update((each.tensor, each) for each in parameters)
            state.serve(parameters)
        self._settings = None
        self._apply_settings()
        self._clear_earlier_state()
        if reused:
            self.impose_weights(Weights(reused))

    def _clear_earlier_state(self) -> None:
        """Clears the state that earlier optimizers have left in the keys of this one's model."""
        owners = self.registry.state_owners
        trained = {each.key for each in self.parameters.values()}
        stale = [
            key
            for key in self.keys.assign().values()
            if owners.get(key, self.prefix) != self.prefix
            and (key in trained or owners[key] in self.keys.replaces)
        ]
        owners.update(dict.fromkeys([*stale, *trained], self.prefix))
        if stale and not self.is_arriving:
            self._clear_state(stale)
        # Otherwise a load would warn that the earlier optimizer of these keys has no state.
        if untrained := [key for key in stale if key not in trained]:
            self.kv.set_optimizer(None, keys=untrained)

    def _clear_state(self, keys: list[str]) -> None:
        def write(series: Series) -> bool:
            for key in keys:
                no_slots = torch.empty(0, dtype=wide(_keys.key_type(self.kv, key)), device="cpu")
                series.write_state([key], [as_array(no_slots)], [None])
            return True

        for replica in Companion.of(self.kv).superseded:
            replica.retire()
        # Every worker must have fetched the earlier optimizer's state before it is cleared.
        self.kv.barrier()
        self.impose(write)

    def retire(self) -> None:
        super().retire()
        # For a newcomer, the keys may already hold the state of the newer optimizer.
        self._state.detach(fetches=not self.kv._native.is_behind_job())

    def _on_plan(self) -> None:
        self._has_new_plan = True
        self._weights = Weights(self._active)
        self._watch(served=[each.tensor for each in self._active])

    def move_to_new_keys(self, prefix: str) -> None:
        self.settle()
        # Fetch all optimizer state from the old keys, and mark it to be written to the new ones.
        self._state.replace(self._current_state())
        super().move_to_new_keys(prefix)
        # Otherwise a load would warn that the old keys have no state for their optimizer.
        self.kv.set_optimizer(None, keys=[each.key for each in self.parameters.values()])
        self._moving |= self.parameters.keys()
        self.parameters = {}

    def _apply_settings(self) -> None:
        """Sends the groups' settings, such as learning rates, to the servers if they changed."""
        optimizer = self.optimizer
        settings = [_rules.settings_of(optimizer, group) for group in optimizer.param_groups]
        if settings == self._settings:
            return
        if self._settings is None:
            self._keys_by_group = [
                [self.parameters[each].key for each in group if each in self.parameters]
                for group in self.optimized()
            ]
        rules = [
            _rules.translate(optimizer, group, self.clip_norm) for group in optimizer.param_groups
        ]
        self.kv.set_optimizer_groups(zip(self._keys_by_group, rules, strict=True))
        self._settings = settings

    def _current_state(self) -> ServerState:
        """Returns the `ServerState`, after making sure that it is still `optimizer.state`.

        `load_state_dict`, or the script, may have assigned another mapping, whose entries it then
        takes.
        """
        if self.optimizer.state is not self._state:
            self._state.replace(self.optimizer.state)
            self.optimizer.state = self._state  # type: ignore[assignment]
        return self._state

    # Backward.

    def _sends_in_backward(self) -> bool:
        return self.overlap

    def _begin_sending(self) -> None:
        super()._begin_sending()
        if self._outbox.wants_previews:
            self._apply_settings()

    def _on_sent(self, chunk: Chunk) -> None:
        self._averages.replace_early(self._outbox.chunks, chunk)

    def _before_resending(self) -> None:
        self._averages.release(to_own=True)

    def _before_pass(self) -> None:
        """Restores this worker's own gradients, and ends the open attempt before the next pass.

        A lazy gradient also calls this if anything touches it in the middle of a pass.
        """
        with self._listener.lock:
            self._recover()
            self._is_simple_pass &= not self._is_in_pass
            accumulates = self._averages.release(to_own=True, present_share=self._present_share)
            self._has_averages = False
            if self._is_open and (
                accumulates or any(each.has_gradients() for each in self.tables.all())
            ):
                self._outbox.take_previews()
                self._passes_until_previews += 2
                self._is_open = False
                self.end(Ending("interim"))
            elif self._is_open:
                self.conclude("discard")

    def _present_share(self) -> float:
        """Returns the fraction of the workers that were not idle in the last pass."""
        if not self._is_counted:
            return 1.0
        (count,) = self._present.read(
            self.sender.series, is_current=self._averages.source.is_current
        )
        return float(count) / self.kv.num_workers or 1.0

    def _after_pass(self, *, is_simple: bool) -> None:
        if self._passes.skip_if_repeated("interim"):
            self.abandon()
        else:
            self._send_pass(is_simple=is_simple)

    def _send_pass(self, *, is_simple: bool) -> None:
        """Sends the rest of a pass's gradients, seals the pass, and installs the lazy averages."""
        unused = self._finish_sending(is_simple)
        self._is_counted = self._is_in_lockstep and self.is_joining
        if self._is_counted:
            self.sender.after([], lambda series: self._present.add(series, np.ones(1)))
        self.tables.send()
        self.tables.expose()
        self._share_buffers_early()
        self.sender.after([], Series.seal)
        self._is_open = True
        untouched = set(unused)
        if unused and self.has_rounds:
            touched = self.sender.series.read_touched([each.key for each in unused])
            untouched = {each for each, is_used in zip(unused, touched, strict=True) if not is_used}
        self._averages.install(self._outbox.chunks, unused, untouched)
        self._has_averages = True

    def _take_sums(self, untouched: set[Parameter], scale: float) -> None:
        self._averages.install(self._outbox.chunks, self._active, untouched)
        self._averages.set_scale(scale)
        self._has_averages, self._is_counted = True, False

    # Steps.

    def step(self, closure: Closure | None) -> float | None:
        # The wrapped optimizer's own `step` never runs, but its hooks and schedulers expect it to.
        inner = self.optimizer
        for hook in inner._optimizer_step_pre_hooks.values():
            hook(inner, (inner,), {})
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._recover()
        self.plan()
        self.tables.conceal()
        if not self._is_open:
            self._send_as_they_are()
        ended = self._finish_step(lambda: self.conclude("commit", defers=not self._has_batch))
        vars(inner)["_opt_called"] = True
        for hook in inner._optimizer_step_post_hooks.values():
            hook(inner, (inner,), {})
        self._raise_errors(ended)
        return loss

    def zero_grad(self, set_to_none: bool) -> None:
        super().zero_grad(set_to_none)
        if self._is_open:
            self.conclude("discard")

    def _send_as_they_are(self) -> None:
        """Sends gradients that no complete pass has sent, such as those set by the script."""
        if self._averages.release(to_own=True) or self._is_in_pass:
            self._send_pass(is_simple=False)
        else:
            self._finish_sending()
            self._is_open, self._has_averages = True, False

    def _go_on_after_interim(self) -> None:
        self._averages.set_scale(1.0)
        self._send_as_they_are()

    def _attempt(self, wish: Wish, defers: bool) -> Ended:
        ending = Ending(
            wish, defers, wants_checksums=True, keeps_sums=self.overlap and self.has_rounds
        )
        is_plain = wish == "commit"
        if wish in ("commit", "interim"):
            self._apply_settings()
            is_plain &= not self._write_edits(self.sender.series, self._weights)
        if wish == "commit":
            is_plain &= self._add_updates(ending)
            self.tables.add_to(ending)
            ending.clip_norm = self.clip_norm
        try:
            ended, previews = self._end_with_results(
                self.end_with_model, ending, self._weights.make_room, is_plain=is_plain
            )
        finally:
            self._is_open = self._averages.source.is_current = False
        if ended.has_outputs:
            # If Ctrl-C interrupts this copy, `_recover` must fetch the weights again. Otherwise the
            # half-copied weights would look like an edit by the script.
            self._is_ending = True
            self._take_weights(ended, previews)
            self._is_ending = False
        if ended.wish in ("commit", None) or ended.wish == wish == "interim":
            self._current_state().check_in()
        return ended

    def _add_updates(self, ending: Ending) -> bool:
        """Adds the keys to update to `ending`, and sends any gradients that the script has edited.

        Returns whether all updates use the servers' sums unchanged.
        """
        if not self._has_averages:
            ending.keys.append((self._weights.keys, 1.0))
            return True
        scaled, replaced = self._averages.edits(self._active)
        ending.keys += [(keys, scale) for scale, keys in scaled.items()]
        if replaced:
            keys, dtypes = [each.key for each in replaced], [each.dtype for each in replaced]
            self.sender.series.write_sums(keys, Host(list(replaced.values()), dtypes).download())
            ending.keys.append((keys, 1.0))
        return not replaced and scaled.keys() <= {1.0}

    def _take_weights(self, ended: Ended, previews: list[Preview]) -> None:
        """Copies the new weights to the parameters, from the previews or the step's outputs."""
        if previews:
            sums: dict[Parameter, int] = {}
            for preview in previews:
                preview.upload()
                sums.update(zip(preview.parameters, checksums(preview.arrays), strict=True))
            self._weights.note([sums[each] for each in self._active])
        else:
            self._weights.take(ended.checksums or None)
        if torch._C._current_graph_task_id() == -1:
            self._weights.outdate_graphs()

    def _write_edits(self, series: Series, weights: Weights) -> bool:
        """Sends the script's edits to weights and optimizer state. Returns True if any exist."""
        edited = weights.edited()
        if edited and not self.has_rounds and self.kv._native.max_workers > 1:
            raise InvalidError(
                f"{edited[0].name} was changed outside this optimizer, which on an asynchronous "
                "store would undo the other workers' steps. Load weights before wrapping, or call "
                "broadcast_parameters() on every worker"
            )
        if edited:
            series.write_weights([each.key for each in edited], download(edited))
        return self._current_state().write_edits(series) or bool(edited)

    def abandon(self) -> None:
        self._averages.release(to_own=True)
        super().abandon()

    def settle(self) -> None:
        self._recover()
        self._averages.release(to_own=False)
        super().settle()

    def _recover(self) -> None:
        if self.finish_interrupted():
            self._is_open = False
            self._weights.fetch(self.sender.series)
            self._state.check_in()

    # Checkpoints, and the start and end of a job.

    def broadcast(self) -> None:
        self._recover()
        super().broadcast()
        self.plan()
        self.impose_weights(self._all_weights())

    def holdings(self) -> Holdings:
        self._recover()
        holdings = super().holdings()
        return holdings if self.is_superseded else holdings._replace(served=set(self.parameters))

    def write_edits(self, series: Series) -> bool:
        if self.is_superseded:
            return False
        self._apply_settings()
        # Without rounds, this worker's weights may be older than the servers'.
        has_weights = (
            self.has_rounds or self.kv._native.max_workers == 1
        ) and self._all_weights().write_edits(series)
        return self._current_state().write_edits(series) or has_weights

    def local_state(self) -> dict[str, Any]:
        """Returns the parameter groups without the optimizer's state, which the servers save."""
        state, self.optimizer.state = self._current_state(), defaultdict(dict)
        try:
            return super().local_state()
        finally:
            self.optimizer.state = state  # type: ignore[assignment]

    def fetch_served(self) -> None:
        weights = self._all_weights()
        weights.fetch(self.sender.series)
        weights.outdate_graphs()
        self._current_state().check_in()

    def note_load(self) -> None:
        self.sender.series.take_number_from(self._all_weights().keys, 1)
        self._current_state().check_in()

    def fetch_final(self) -> None:
        series = self.sender.series
        is_behind = (
            series.others_have_stepped() if self.has_rounds else self.kv._native.max_workers > 1
        )
        # A script that has since loaded other weights, such as its best, keeps them.
        if is_behind and not self._weights.edited():
            self._all_weights().fetch(series)
            self.fetch_buffers()

    def _all_weights(self) -> Weights:
        """Returns all parameters that have keys, including those that have been frozen since."""
        is_all = len(self._active) == len(self.parameters)
        return self._weights if is_all else Weights(list(self.parameters.values()))
