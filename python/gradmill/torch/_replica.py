"""One worker's copy of a model, and the steps that keep it the same as the other workers' copies.

Each worker ends a step with a *wish*, such as to commit or to skip, and the *leader's* wish
decides. The leader is the longest-serving worker among those that had a batch. Its settings, edits
and buffers are the ones that count, too. Workers also compare a digest of the tensors that the
servers do not hold, and all take the leader's tensors if the digests differ.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._errors import InvalidError, RoundError, TableFullError
from .._native import SMALL_KEY_BYTES, Series
from .._store import KVStore
from . import _keys, _model
from ._buffers import KEY as BUFFERS_KEY
from ._buffers import SharedBuffers, source_of
from ._discovery import find_models, outermost_modules
from ._memory import FLOAT_TYPES, Array, real
from ._mirror import Mirror, check_alike
from ._model import Parameter
from ._sender import Sender
from ._weights import Sampler, Weights

# `step.proto` explains each wish.
Wish = Literal["idle", "discard", "skip", "commit", "interim"]


@dataclass
class Ending:
    """How this worker wants the open step to end. `gradmill::Ending` documents the fields."""

    wish: Wish
    defers: bool = False
    keys: list[tuple[list[str], float]] = field(default_factory=list)
    clip_norm: float | None = None
    drained: list[str] = field(default_factory=list)
    pulled: list[str] = field(default_factory=list)
    outputs: list[Array] = field(default_factory=list)
    wants_checksums: bool = False
    keeps_sums: bool = False
    mark: int = 0
    digest: int = 0
    next_number: int | None = None


class Ended(NamedTuple):
    """How a step has ended."""

    # The wish that was decided on. It is None if the step ended without this worker, whose outputs
    # then have the latest values.
    wish: Wish | None
    leader: int | None
    # Whether all workers' digests were equal.
    is_unanimous: bool
    # Whether any rank did not count in the step.
    has_absent: bool
    # For each key that was asked about, whether any worker had a gradient.
    touched: list[bool]
    # Whether the previews turned out to have the right values.
    previews_hold: bool
    # The checksum of each output, if they were requested and are known.
    checksums: list[int]
    # Set if the step was applied, but some new rows were left out for lack of room.
    refusal: TableFullError | None

    @property
    def has_outputs(self) -> bool:
        return self.wish in ("commit", "interim", None)


class Holdings(NamedTuple):
    """The tensors of one replica that a checkpoint must contain, with their keys."""

    keys: dict[Tensor, str]
    # The tensors in the optimizer's groups.
    optimized: set[Tensor]
    # The optimized tensors that the servers train.
    served: set[Tensor]


class Replica(ABC):
    """One worker's copy of a model. `DistributedOptimizer` and `DiLoCo` delegate to a subclass.

    Every worker must create it, because the constructor compares and synchronizes the models.
    """

    # Names the optimizer and the kind of update. A load uses saved state only if its kind matches.
    kind: str
    # Whether the replica hooks into backward passes.
    follows_backward = False
    # Whether workers differ in their `local_state`.
    has_own_state = False
    # Whether the replica may use the keys of one that it takes over from, and pass on its own.
    reuses_keys = False

    def __init__(
        self,
        kv: KVStore,
        optimizer: torch.optim.Optimizer,
        names: dict[Tensor, str],
        buffers: _model.Buffers | None,
        prefix: str | None,
        mode: tuple[str, float | None],
    ) -> None:
        """`mode` is the mode of the replica's keys, and the grace period if that is a quorum."""
        self.kv, self.optimizer, self.names = kv, optimizer, names
        # This prefix identifies the replica in checkpoints, and starts its hidden keys. The keys of
        # its tensors have the prefix of `keys`, which may be another.
        self.prefix = _model.free_prefix(kv, names.values()) if prefix is None else prefix
        self.mode, self.registry = mode, _keys.Registry.of(kv)
        # Whether the script has left it to us to find the model and its buffers.
        self.finds_buffers = buffers is None
        if buffers is None:
            buffers = find_models(names)
            # Sharing buffers costs time in each step, which a model without any should not pay.
            # Buffers that it registers later are still saved.
            may_have_buffers = buffers.has_buffers()
        else:
            may_have_buffers = isinstance(buffers, nn.Module)
        self.named_buffers = _model.buffer_source(buffers)
        self.has_rounds = mode[0] != "async"
        # Whether several workers all take part in every step. Only then can a step be followed by a
        # collective.
        self._is_in_lockstep = mode[0] == "sync" and kv._native.max_workers > 1
        # The parameters that have keys.
        self.parameters: dict[Tensor, Parameter] = {}
        self._samplers: list[Sampler] = []
        # The outcome of the latest commit.
        self._last: Ended | None = None
        self._is_ending = False
        # Whether the replica has taken part in a step, or has been loaded from a checkpoint.
        self.is_used = False
        # Set while a newcomer is taking over the job's models.
        self.is_arriving = False

        # Returns all buffers and parameters by name.
        self._everything = partial(_model.tensors_by_name, names, self.named_buffers)
        optimized, everything = self.all_optimized(), self._everything()
        check_alike(kv, everything)
        self.keys = _keys.ModelKeys(
            kv,
            self.prefix,
            self._everything,
            optimized,
            outermost_modules(buffers),
            is_reusable=self.reuses_keys,
            may_reuse=self.reuses_keys and prefix is None,
        )
        self.sender = Sender(Series(kv._native, f"{self.prefix}#optimizer", *mode))
        # A second series, for writes in which no other worker takes part.
        self._own_series = Series(kv._native, f"{self.prefix}#worker", "async", None)
        self._mirror = Mirror(kv, self.prefix + _model.MIRROR, everything)
        self._mirror.share(everything, source=0)
        self._buffers = None
        may_have_buffers = may_have_buffers or bool(self.named_buffers())
        # A job of one worker needs the key too, for its readers.
        has_takers = kv._native.max_workers > 1 or kv._native.survives_worker_loss()
        if may_have_buffers and (has_takers or self.named_buffers()) and self.has_rounds:
            key = self.prefix + BUFFERS_KEY
            unread = _model.norm_statistics(buffers, self.named_buffers())
            may_be_early = self.follows_backward and self._is_in_lockstep
            self._buffers = SharedBuffers(
                kv, key, self.named_buffers, unread if may_be_early else None
            )

    # Methods that subclasses implement or override.

    @abstractmethod
    def _attempt(self, wish: Wish, defers: bool) -> Ended:
        """Tries once to end the open step, by calling `end`.

        The wish "interim" only gives all workers the leader's model.
        """

    @abstractmethod
    def _go_on_after_interim(self) -> None:
        """Called when another worker turns out to have one more backward pass in this step."""

    @abstractmethod
    def plan(self) -> None:
        """Adapts to changes in which parameters the optimizer trains, and creates new keys."""

    @abstractmethod
    def settle(self) -> None:
        """Ends a step that the script has left open, before a `load` or the end of the job."""

    @abstractmethod
    def holdings(self) -> Holdings: ...

    @abstractmethod
    def fetch_final(self) -> None:
        """Fetches the final weights, if other workers have trained on after this one left."""

    @property
    def is_superseded(self) -> bool:
        """Whether a newer replica has taken over any of this one's parameters."""
        return False

    def retire(self) -> None:  # noqa: B027
        """Called on a superseded replica before a newer one starts to use its keys."""

    def keep_digits(self) -> None:
        """Before a save, moves to new keys if the present ones would round the model."""
        while self.keys.would_round():
            self.move_to_new_keys(_keys.CAST + self.keys.prefix)

    def optional_tensors(self) -> set[Tensor]:
        """Returns the tensors that a checkpoint may lack, as earlier releases left them out."""
        return set(self.named_buffers().values()) if self.finds_buffers else set()

    def create_saved_keys(self, values: dict[str, Tensor]) -> None:
        """Creates keys for tensors that only the workers hold. Every worker calls it."""
        self.kv._init_for_save(list(values), list(values.values()))

    def next_step(self) -> int:
        """Returns the number of the step that the script takes next."""
        return self.sender.series.number()

    def round_keys(self) -> list[str]:
        """Returns the keys on which the replica takes a turn in every step, for `resume_round`."""
        return [self.sender.series.clock()]

    def local_state(self) -> dict[str, Any]:
        """Returns the state that a checkpoint stores in addition to the keys."""
        return {
            "kind": self.kind,
            "state": self.optimizer.state_dict(),
            "step": self.sender.series.number(),
            "replaces": self.keys.replaces,
            "reuses_keys": self.keys.are_reused,
            "key_prefix": self.keys.prefix,
            "casts": self.keys.casts(),
        }

    def load_local_state(self, saved: dict[str, Any]) -> bool:
        """Loads what `local_state` returned. Returns False if it is of a different optimizer."""

        def describe(kind: str, groups: list[dict[str, Any]]) -> str:
            return f"{kind}, with groups of {[len(group['params']) for group in groups]}"

        theirs = describe(saved["kind"], saved["state"]["param_groups"])
        if theirs == (ours := describe(self.kind, self.optimizer.param_groups)):
            self.optimizer.load_state_dict(saved["state"])
            return True
        message = f"the checkpoint has {theirs}, so {ours} keeps its own groups and local state"
        warnings.warn(message, stacklevel=5)
        return False

    def jump_to_step(self, number: int) -> None:
        """Makes `number` the next step, by skipping the open one. Every worker calls it."""
        if number != self.sender.series.number() and not self.kv._native.is_behind_job():
            self.end(Ending("skip", next_number=number))

    def write_edits(self, series: Series) -> bool:
        """Writes the script's edits to state on the servers. Returns whether there are any."""
        return False

    def fetch_served(self) -> None:  # noqa: B027
        """Fetches the weights that the servers train, after a load or in a replacement."""

    def note_load(self) -> None:  # noqa: B027
        """Called at the end of a load, once the replica has all of its state."""

    def leave(self) -> None:
        """Called when this worker is about to close its store."""
        self.settle()

    def _after_idle_step(self) -> None:  # noqa: B027
        """Called when the other workers have committed a step while this worker is idle."""

    def _share_local_state(self, source: int) -> None:  # noqa: B027
        """Gives every worker the source's optimizer state, where the workers hold that."""

    # Steps.

    def conclude(self, wish: Wish, defers: bool = False) -> Ended:
        """Ends the open step, after waiting through any further passes of other workers.

        A worker that `defers` becomes the leader only if all workers defer.
        """
        ended = self._attempt(wish, defers)
        while ended.wish == "interim" and wish != "discard":
            self._go_on_after_interim()
            ended, defers = self._attempt(wish, True), True
        self._reconcile(ended, is_idle=wish == "idle", defers=defers)
        return ended

    def idle(self) -> None:
        """Lets the other workers step until they are idle too, and then takes their model."""
        is_behind = False
        while True:
            try:
                wish = self.conclude("idle").wish
            except RoundError:
                wish = "commit"
            if wish == "idle":
                break
            if wish == "commit":
                self._after_idle_step()
            is_behind = True
        if self._is_in_lockstep:
            ended = self._attempt("interim", is_behind)
            self._reconcile(ended, is_idle=False, defers=is_behind, warns=False)

    def end(self, ending: Ending, asked: Iterable[str] = ()) -> Ended:
        """Sends `ending`, and waits for the decision. `Ended.touched` is for the `asked` keys."""
        series = self.sender.series
        series.start_ending(ending)
        self._is_ending = self.is_used = True
        try:
            ended = Ended(*series.finish_ending(list(asked)))
        except RoundError:
            self._is_ending = False
            raise
        self._is_ending = False
        if ended.wish == "commit":
            self._last = ended
        return ended

    def end_with_model(self, ending: Ending, asked: Iterable[str] = ()) -> Ended:
        """Like `end`, but also sends the digest and shares the buffers."""
        if ending.wish != "idle":
            ending.digest = ending.digest or self._digest()
        if (buffers := self._buffers) is None:
            return self.end(ending, asked)
        if ending.wish in ("commit", "interim"):
            is_replacement = self.kv.is_replacement and self.kv._native.waits_for_replacements
            stands_in = is_replacement and self._would_lead_if_senior(ending)
            buffers.write(self.sender.series, stands_in=stands_in)
        record = buffers.make_room()
        ending.pulled = [*ending.pulled, buffers.key]
        ending.outputs = [*ending.outputs, record.numpy()]
        ended = self.end(ending, asked)
        if ended.wish in ("commit", None) or ended.wish == ending.wish == "interim":
            if ended.wish == "commit":
                buffers.note_commit(record)
            is_leader = ended.leader == self.kv.rank
            # If this worker had no batch, a buffer that grows during forward may not have grown
            # yet.
            must_match = ending.wish == "commit" and not ending.defers
            # A replacement that repeats a step may read a record that its predecessor has written.
            if source_of(record) != self.kv.rank or not is_leader:
                buffers.take(record, must_match=must_match)
            if self._is_in_lockstep and ended.leader is not None:
                buffers.take_oversized(
                    record, self._mirror, ended.leader, is_leader=is_leader, must_match=must_match
                )
        # The last checksum is that of the buffers' key, which the caller did not ask for.
        return ended._replace(checksums=ended.checksums[:-1])

    def _would_lead_if_senior(self, ending: Ending) -> bool:
        """For a replacement: returns whether its predecessor could have led this attempt."""
        return not ending.defers

    def finish_interrupted(self) -> bool:
        """Waits for a commit that Ctrl-C has cut short, and returns whether there was one."""
        if was_ending := self._is_ending:
            with suppress(RoundError):
                self.sender.series.finish_ending([])
            self._is_ending = False
        return was_ending

    def _digest(self) -> int:
        """Returns a digest of the tensors that the servers do not hold.

        Two values are reserved: 0 means no digest, and 1 is certain to differ. Setting bit 1 keeps
        a real digest clear of both.
        """
        if not self._is_in_lockstep:
            return 0
        turn = self.sender.series.number()
        return hash(tuple(sampler.digest(turn) for sampler in self._samplers)) % 2**64 | 2

    def _watch(self, served: Iterable[Tensor] = (), stepped: Iterable[Tensor] = ()) -> None:
        """Chooses the tensors that the digest covers.

        It leaves out the `served` tensors, which come from the servers. The `stepped` tensors
        change at every step, so they are sampled separately from the rest.
        """
        ordered = sorted(self.names, key=self.names.__getitem__)
        stepped = set(stepped)
        others = set(ordered) - set(served) - stepped
        self._samplers = [
            Sampler([each for each in ordered if each in tensors], all_change=tensors is stepped)
            for tensors in (stepped, others)
            if tensors
        ]

    def _reconcile(self, ended: Ended, *, is_idle: bool, defers: bool, warns: bool = True) -> None:
        """If the digests differed, compares them again, and may then copy the leader's model."""
        if ended.is_unanimous:
            return
        again = Ending("idle") if is_idle else Ending("discard", defers, digest=self._digest())
        ended = self.end(again)
        if ended.is_unanimous or ended.leader is None:
            return
        self._mirror.share({name: each for each, name in self.names.items()}, ended.leader)
        self._share_local_state(ended.leader)
        if warns:
            warnings.warn(
                f"the workers' weights differed, so all now have worker {ended.leader}'s. That is "
                "slow if it recurs: let all make the same edits, with the same settings",
                stacklevel=2,
            )

    # The model and its keys.

    def move_to_new_keys(self, prefix: str) -> None:
        """Gives the model keys under `prefix`, and keeps its present keys as aliases."""
        self.keys.move(prefix)

    def _key_for_readers(self, tensor: Tensor) -> str:
        """Returns the key at which a reader of the running job finds an optimized parameter."""
        return self.keys.prefix + self.names[tensor]

    def impose(self, write: Callable[[Series], bool]) -> None:
        """Applies what `write(series)` writes on rank 0. Every worker calls it."""
        if self.is_arriving:
            return
        if self.kv.rank == 0 and not self.kv._native.is_behind_job():
            self.write_alone(write)
        self.kv.barrier()

    def impose_weights(self, weights: Weights) -> None:
        """Gives the keys rank 0's weights. Every worker calls it."""
        self.impose(weights.write_edits)
        weights.note()

    def write_alone(self, write: Callable[[Series], bool]) -> None:
        """Applies what `write(series)` writes, if it returns True. No other worker takes part."""
        if write(self._own_series):
            self._own_series.start_ending(Ending("interim"))
            self._own_series.finish_ending([])

    def broadcast(self) -> None:
        """Gives every worker rank 0's parameters and buffers."""
        check_alike(self.kv, everything := self._everything())
        self._mirror.share(everything, source=0)

    def fetch_buffers(self) -> None:
        """Fetches the buffers of the latest step."""
        if self._buffers is not None:
            record = self._buffers.make_room()
            self.sender.series.pull([self._buffers.key], [record.numpy()])
            self._buffers.take(record, must_match=False)
            self._buffers.note_source(record)

    def keep_own_buffers(self) -> None:
        """Stops taking the leader's buffers, unless the script has asked for that by `buffers=`."""
        if self.finds_buffers and self._buffers is not None:
            self._buffers.are_own = True

    def withdraw_buffers(self, series: Series) -> bool:
        """Empties the buffers' key if a step has written it, and returns whether one had."""
        if self._buffers is None or self._last is None:
            return False
        self._buffers.withdraw(series)
        return True

    def optimized(self) -> list[list[Tensor]]:
        """Returns the parameters of each of the optimizer's groups. Raises if one has no name."""
        groups = [
            list(filter(self._is_ours, each["params"])) for each in self.optimizer.param_groups
        ]
        for tensor in (each for group in groups for each in group if each not in self.names):
            raise InvalidError(f"named_parameters lacks a parameter of shape {list(tensor.shape)}")
        return groups

    def all_optimized(self) -> list[Tensor]:
        return [each for group in self.optimized() for each in group]

    def _is_ours(self, tensor: Tensor) -> bool:
        """Returns whether an optimized tensor is an ordinary parameter, not a table's anchor."""
        return True

    def _describe(self, tensors: Iterable[Tensor], suffix: str = "") -> list[Parameter]:
        """Returns a `Parameter` for each tensor, in the best order for creating their keys.

        A `suffix` makes the keys hidden ones, which belong to this replica alone.
        """
        wanted, described = set(tensors), []
        for position, (tensor, name) in enumerate(self.names.items()):
            if tensor in wanted:
                if (dtype := real(tensor).dtype) not in FLOAT_TYPES:
                    raise InvalidError(f"{name} is of {tensor.dtype}, which cannot be trained")
                if suffix:
                    key = self.prefix + name + suffix
                else:
                    key, dtype = self.keys.prefix + name, self.keys.type_for(name, tensor)
                described.append(Parameter(tensor, name, key, dtype, position))
        # Small keys of one type share a bucket if they are created next to each other.
        return sorted(
            described, key=lambda each: (each.tensor.nbytes > SMALL_KEY_BYTES, str(each.dtype))
        )

    def _create_keys(
        self, parameters: list[Parameter], **options: Any
    ) -> tuple[list[Parameter], list[Parameter]]:
        """Returns the parameters whose keys this has created, and those that had one already.

        An existing key comes from a save or an earlier optimizer, and keeps its type and its value.
        """
        known = self.registry.checksums
        kept = [each for each in parameters if each.key in known]
        created = [each for each in parameters if each.key not in known]
        values = [real(each.tensor.detach()).to(each.dtype) for each in created]
        self.kv.init([each.key for each in created], values, **options)
        known.update((each.key, None) for each in parameters)
        for each in kept:
            each.dtype = _keys.key_type(self.kv, each.key)
        return created, kept
