"""Training that communicates rarely: local steps, and an outer optimizer on the servers."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from .._errors import InvalidError, RoundError
from .._native import Calling, Series
from .._optimizers import Nesterov, Optimizer
from .._store import KVStore
from . import _model
from ._averaging import Closure
from ._keys import is_wider
from ._memory import Host
from ._mirror import copy_all
from ._replica import Ended, Ending, Holdings, Replica, Wish
from ._table import is_anchor
from ._weights import Weights
from ._wrapper import Wrapper, check_arguments

Codec = Literal["fp16", "bf16", "int8", "2bit", "1bit"]


class DiLoCo(Wrapper):
    """Wraps an optimizer so that the workers communicate only once every `local_steps` steps.

    Each worker takes that many steps alone. Then, in a *round*, the servers average how far the
    workers' weights have moved, and run an outer optimizer with that as its gradient. All workers
    continue from the result.

    Args:
        optimizer: Any optimizer. Its state stays on this worker.
        named_parameters: `model.named_parameters()`. The names of the parameters that `optimizer`
            trains become the keys.
        kv: The store. Its other keys, and its default optimizer, are left alone.
        local_steps: The number of steps between two rounds.
        buffers: The model whose buffers are saved, and taken from one worker in each round. By
            default it is the model that `named_parameters` came from. `()` leaves buffers alone.
        outer: The optimizer that the servers run. By default, `Nesterov(lr=0.7, momentum=0.9)`.
        quorum: Once a round has the changes of this many workers, it waits only `grace` seconds for
            the rest.
        grace: That wait in seconds, by default 0.1.
        compression: How the changes are compressed, as for `KVStore.set_compression`.
        threshold: The quantization step of "2bit".
        prefix: A prefix for each key. By default it is empty, unless the names are already taken.

    Attributes:
        optimizer, local_steps: As given.
    """

    _replica: "_Outer"

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]],
        kv: KVStore,
        local_steps: int,
        *,
        buffers: _model.Buffers | None = None,
        outer: Optimizer | None = None,
        quorum: int | None = None,
        grace: float | None = None,
        compression: Codec | None = None,
        threshold: float | None = None,
        prefix: str | None = None,
    ) -> None:
        check_arguments(optimizer, kv)
        if not isinstance(local_steps, int) or local_steps < 1:
            raise InvalidError(f"local_steps must be a whole number from 1, not {local_steps!r}")
        self.local_steps = local_steps
        mode = "sync" if quorum is None else f"quorum:{quorum}", grace
        with Calling("DiLoCo"):
            replica = _Outer(
                kv, optimizer, _model.names_of(named_parameters), buffers, prefix, mode
            )
            replica.start(
                outer or Nesterov(lr=0.7, momentum=0.9), compression, threshold, local_steps
            )
        super().__init__(replica)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients."""
        self.optimizer.zero_grad(set_to_none)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Closure | None = None, *, weight: float = 1.0) -> float | None:
        """Takes a local step, and runs a round after every `local_steps` of them.

        In the average, a worker's change is weighted by the sum of its steps' `weight`, for which
        you might pass the batch size.
        """
        if not 0 <= weight < float("inf"):
            raise InvalidError(f"the weight of a step must be 0 or more, not {weight}")
        replica = self._replica
        if not replica.kv._has_resumed and replica.kv._native.survives_worker_loss():
            self.resume_round()
        if not replica.steps:
            replica.begin_round()
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        replica.steps, replica.weight = replica.steps + 1, replica.weight + weight
        if replica.steps >= self.local_steps:
            self.synchronize()
        return loss

    def synchronize(self) -> None:
        """Runs the round early, as after the last step of training.

        This does nothing if there has been no local step since the last round.
        """
        with Calling("DiLoCo.synchronize"):
            self._replica.end_round()


class _Outer(Replica):
    """The replica behind `DiLoCo`.

    Each step of its series is one round, but the step numbers count local steps.
    """

    has_own_state = True

    def start(
        self, outer: Optimizer, codec: Codec | None, threshold: float | None, local_steps: int
    ) -> None:
        self.kind = f"{type(self.optimizer).__name__}, DiLoCo"
        self._outer, self._compression, self._local_steps = outer, (codec, threshold), local_steps
        # The number of local steps in this round so far, and their total weight.
        self.steps, self.weight = 0, 0.0
        # During a round, copies of the weights that it started from.
        self._origins: list[Tensor] = []
        # The parameters that the script had edited before the round began.
        self._edited: list[_model.Parameter] = []
        self._weights = Weights([])
        self.plan()

    def plan(self) -> None:
        if any(is_wider(each.tensor, each.dtype) for each in self.parameters.values()):
            raise InvalidError("DiLoCo's keys would round the model's new type; wrap it again")
        if not (new := set(self.all_optimized()) - self.parameters.keys()):
            return
        parameters = self._describe(new)
        mode, grace = self.mode
        codec, threshold = self._compression
        created, kept = self._create_keys(
            parameters, mode=mode, grace=grace, reduce="mean", optimizer=self._outer
        )
        if kept:
            self.kv.set_optimizer(self._outer, keys=[each.key for each in kept])
            self.impose_weights(Weights(kept))
        self.kv.set_compression(codec, threshold=threshold, keys=[each.key for each in parameters])
        Weights(created).note()
        self.parameters.update((each.tensor, each) for each in parameters)
        self._weights = Weights(list(self.parameters.values()))
        self._watch(served=self.parameters)
        self.keys.claim(self.all_optimized(), self._key_for_readers)
        if self.steps:
            self._origins += _copies(parameters)

    def begin_round(self) -> None:
        """Records the weights before the round's first local step."""
        self._recover()
        self.plan()
        self._edited = self._weights.edited()
        self._origins = _copies(self._weights.parameters)

    def end_round(self) -> None:
        if not self.steps:
            return
        try:
            self.conclude("commit")
        except RoundError:
            # Undo the local steps, so that all workers continue from the same weights.
            copy_all([each.tensor for each in self._weights.parameters], self._origins)
            raise
        finally:
            self.steps, self.weight, self._origins, self._edited = 0, 0.0, [], []

    def _attempt(self, wish: Wish, defers: bool) -> Ended:
        series, weights = self.sender.series, self._weights
        ending = Ending(wish, defers, wants_checksums=True)
        if wish == "commit":
            self._push_change(series)
            ending.keys, ending.next_number = [(weights.keys, 1.0)], series.number() + self.steps
        elif wish == "interim":
            weights.write_edits(series)
        ending.pulled, ending.outputs = weights.keys, weights.make_room()
        ended = self.end_with_model(ending, weights.keys if wish == "commit" else ())
        if ended.has_outputs:
            weights.take(ended.checksums or None)
            weights.outdate_graphs()
        return ended

    def _push_change(self, series: Series) -> None:
        """Pushes how far the weights have moved, and writes where edited weights start."""
        origins = dict(zip(self._weights.parameters, self._origins, strict=True))
        dtypes = [each.dtype for each in origins]
        tensors = [each.tensor.detach() for each in origins]
        changes = [
            old.to(new.device, non_blocking=True) - new
            for old, new in zip(self._origins, tensors, strict=True)
        ]
        series.push(self._weights.keys, Host(changes, dtypes).download(), self.weight)
        if edited := self._edited:
            host = Host([origins[each] for each in edited], [each.dtype for each in edited])
            series.write_weights([each.key for each in edited], host.download())

    def _go_on_after_interim(self) -> None:
        """Does nothing, because rounds do not follow backward passes."""

    def idle(self) -> None:
        self.end_round()
        super().idle()

    def _recover(self) -> None:
        if self.finish_interrupted():
            self._weights.fetch(self.sender.series)

    def settle(self) -> None:
        self._recover()

    def broadcast(self) -> None:
        super().broadcast()
        self.steps, self.weight = 0, 0.0
        self.impose_weights(self._weights)

    def holdings(self) -> Holdings:
        # The rows of an embedding layer are saved with its table.
        keys = {each: key for each, key in self.keys.assign().items() if not is_anchor(each)}
        trained = {each.tensor: each.key for each in self.parameters.values()}
        return Holdings(keys | trained, set(trained), set(trained))

    def keep_digits(self) -> None:
        """Does nothing, because the outer optimizer's state cannot move to other keys."""

    def optional_tensors(self) -> set[Tensor]:
        return super().optional_tensors() | (self.names.keys() - self.parameters.keys())

    def create_saved_keys(self, values: dict[str, Tensor]) -> None:
        # After `add_param_group`, a parameter's key is trained, so it needs the options of a round.
        own = {self.keys.prefix + name for name in self.names.values()}
        keys = [key for key, value in values.items() if key in own and value.is_floating_point()]
        mode, grace = self.mode
        trainable = [values[key] for key in keys]
        self.kv.init(keys, trainable, mode=mode, grace=grace, reduce="mean", optimizer=None)
        super().create_saved_keys({key: each for key, each in values.items() if key not in self.kv})

    def write_edits(self, series: Series) -> bool:
        self._recover()
        return not self.steps and self._weights.write_edits(series)

    def next_step(self) -> int:
        return super().next_step() + self.steps

    def local_state(self) -> dict[str, Any]:
        state = super().local_state() | {"buffers": self.named_buffers()}
        if self.steps:
            origins = dict(zip(self._weights.parameters, self._origins, strict=True))
            state["round"] = {
                "steps": self.steps,
                "weight": self.weight,
                "weights": {each.name: each.tensor.detach() for each in origins},
                # The servers hold the origins of the parameters that were not edited.
                "origins": {each.name: origins[each] for each in self._edited},
            }
        return state

    def load_local_state(self, saved: dict[str, Any]) -> bool:
        is_alike = super().load_local_state(saved)
        _copy_by_name(self.named_buffers(), saved.get("buffers", {}))
        if begun := saved.get("round"):
            tensors = {each.name: each.tensor for each in self._weights.parameters}
            _copy_by_name(tensors, begun["origins"])
            self.begin_round()
            _copy_by_name(tensors, begun["weights"])
            self.steps, self.weight = begun["steps"], begun["weight"]
        return is_alike

    def fetch_served(self) -> None:
        self.steps, self.weight = 0, 0.0
        self._weights.fetch(self.sender.series)

    def note_load(self) -> None:
        self.sender.series.take_number_from(self._weights.keys, self._local_steps)

    def fetch_final(self) -> None:
        if self.sender.series.others_have_stepped() and (self.steps or not self._weights.edited()):
            self._weights.fetch(self.sender.series)
            self.fetch_buffers()


def _copy_by_name(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> None:
    """Copies each tensor of `theirs` to the one in `ours` that has the same name and shape."""
    names = [name for name in ours if name in theirs and theirs[name].shape == ours[name].shape]
    copy_all([ours[name] for name in names], [theirs[name] for name in names])


def _copies(parameters: list[_model.Parameter]) -> list[Tensor]:
    tensors = (each.tensor.detach() for each in parameters)
    return [each.to("cpu", copy=True, non_blocking=each.is_cuda) for each in tensors]
