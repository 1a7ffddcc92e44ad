"""The backend of `torch.distributed.init_process_group("gradmill")`.

Every collective is expressed as a list of legs. In each leg, some members contribute bytes, a
shard reduces them, and some members receive the result.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native, _roles
from .._errors import InvalidError
from ._memory import Array, host_room, real
from ._work import Work

NAME = "gradmill"

_SCALARS = {
    torch.bool: "U8",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}
_REDUCTIONS = {
    "SUM": "SUM",
    "AVG": "MEAN",
    "MIN": "MIN",
    "MAX": "MAX",
    "PRODUCT": "PRODUCT",
    "BAND": "AND",
    "BOR": "OR",
    "BXOR": "XOR",
}


class Leg(NamedTuple):
    """One leg of a collective. `collective.proto` explains the fields. Ranks are the job's."""

    number: int
    members: list[int]
    source: int | None
    destination: int | None
    scalar: str
    reduction: str
    call: str
    input: Array | None
    output: Array | None


class Call:
    """Collects this worker's legs of one collective. Ranks are those of the group."""

    def __init__(self, group: "ProcessGroup", name: str) -> None:
        self._group, self._name, self._rank = group, name, group.rank()
        self._legs: list[Leg] = []
        # Numbers the legs. It also counts those that this worker is not in, so that all workers
        # agree on the numbers.
        self._count = 0
        # Functions that copy results from temporary host memory to the outputs, after the call.
        self._uploads: list[Callable[[], object]] = []

    def reduce(self, value: Tensor, out: Tensor | None, op: Any, to: int | None = None) -> None:
        """Gives `out` the reduction of every rank's `value`: on rank `to`, or on all."""
        name = str(getattr(op, "op", op)).rpartition(".")[2]
        is_unfit = value.is_complex() and name not in ("SUM", "AVG")
        is_unfit |= value.dtype is torch.bool and name == "AVG"
        if name not in _REDUCTIONS or real(value).dtype not in _SCALARS or is_unfit:
            _refuse(f"{self._name} by {name} of {value.dtype}")
        reduction = _REDUCTIONS[name]
        if value.dtype is torch.bool:
            reduction = {"SUM": "OR"}.get(reduction, reduction)
        terms = _SCALARS[real(value).dtype], reduction, f"{self._name} by {name}"
        out = out if to in (None, self._rank) else None
        self._add(range(self._group.size()), None, to, terms, value, out)

    def copy(
        self, value: Tensor | None, out: Tensor | None, source: int, to: int | None = None
    ) -> None:
        """Gives `out` the `value` of rank `source`: on rank `to`, or on all."""
        if source == self._rank and to in (None, source) and out is not None and out is not value:
            assert value is not None
            out.data.copy_(value.detach().reshape(out.shape))
        members = range(self._group.size()) if to is None else sorted({source, to})
        if self._rank not in members or len(members) == 1:
            self._count += 1
        elif source == self._rank:
            self._add(members, source, to, ("U8", "SUM", self._name), value, None)
        else:
            self._add(members, source, to, ("U8", "SUM", self._name), None, out)

    def start(self, result: Sequence[Any], channel: object = None) -> Work:
        """Sends the legs. Workers' calls on the same `channel` are matched up in order."""
        group = self._group
        if not group.store.is_open():
            raise InvalidError(
                "the process group has ended with the store that it shares; close that last"
            )
        name = hashlib.sha256(repr((group.identity, channel)).encode()).digest()
        handle = _native.collective(group.store, int.from_bytes(name[:8]), self._legs)
        return Work(handle, self._name, self._uploads, list(result)).for_pytorch()

    def _add(
        self,
        members: Sequence[int],
        source: int | None,
        destination: int | None,
        terms: tuple[str, str, str],
        value: Tensor | None,
        out: Tensor | None,
    ) -> None:
        """Adds a leg. `terms` holds its scalar type, its reduction and a name for the call."""
        ranks, (scalar, reduction, name) = self._group.ranks, terms
        tensor = out if value is None else value
        if tensor is None or tensor.layout is not torch.strided:
            _refuse(f"{self._name} of sparse tensors")
        call = f"{name} of {tensor.numel()} {str(tensor.dtype).removeprefix('torch.')}"
        roots = (None if each is None else ranks[each] for each in (source, destination))
        arrays = None if value is None else _read(value), None if out is None else self._room(out)
        members = sorted(ranks[each] for each in members)
        self._legs.append(Leg(self._count, members, *roots, scalar, reduction, call, *arrays))  # type: ignore[call-arg, arg-type]
        self._count += 1

    def _room(self, out: Tensor) -> Array:
        """Returns the memory that receives the result for `out`: its own, or a temporary buffer."""
        # Write through `.data`, because autograd must not record a collective.
        target = out.data
        if not (target.is_cpu and target.is_contiguous()) or target.is_conj() or target.is_neg():
            room = host_room(out.numel(), out.dtype, out.device).view(out.shape)
            self._uploads.append(lambda: out.data.copy_(room, non_blocking=True))
            target = room
        return _bytes_of(target)


class ProcessGroup(dist.ProcessGroup):
    """A group of a job's workers. Each collective is one round trip to the servers."""

    def __init__(self, store: _native.Store, name: str, ranks: list[int]) -> None:
        super().__init__(ranks.index(store.rank), len(ranks))
        self.store, self.ranks, self._name = store, ranks, name
        # PyTorch reuses names after `destroy_process_group`, so the identity includes a counter.
        self.identity = name, ranks, _GROUPS_MADE[name, *ranks]
        _GROUPS_MADE[name, *ranks] += 1

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        call = Call(self, "all_reduce")
        for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
            call.reduce(tensor, tensor, _op_of(opts))
        return call.start(tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        call = Call(self, "reduce")
        call.reduce(tensors[0], tensors[0], opts.reduceOp, to=opts.rootRank)
        return call.start(tensors)

    def reduce_scatter(self, outs: list[Tensor], values: Any, opts: Any = None) -> Work:  # type: ignore[override]
        call = Call(self, "reduce_scatter")
        for out, by_rank in zip(outs, values, strict=True):
            for rank, value in enumerate(self._one_for_each(by_rank)):
                call.reduce(value, out, _op_of(opts), to=rank)
        return call.start(outs)

    def reduce_scatter_single(self, out: Tensor, value: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([out], [value], opts)

    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], values: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(outs, values, strict=True)
        return self.reduce_scatter(
            outs, [self._split(value.reshape(-1), out.numel()) for out, value in pairs], opts
        )

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        call = Call(self, "broadcast")
        call.copy(tensors[0], tensors[0], opts.rootRank if opts else 0)
        return call.start(tensors)

    def allgather(self, outs: Any, values: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        return self._all_gather(outs, values).start(outs[0])

    def all_gather_single(self, out: Tensor, value: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([out], [value])

    def all_gather_single_coalesced(
        self, outs: list[Tensor], values: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(outs, values, strict=True)
        by_rank = [self._split(out.detach().view(-1), value.numel()) for out, value in pairs]
        return self._all_gather(by_rank, values).start(outs)

    # Earlier releases of PyTorch call these two methods by other names.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # type: ignore[assignment]

    def gather(self, outs: Any, values: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        call, places = Call(self, "gather"), self._at_root(outs, opts)
        for rank, out in enumerate(places):
            call.copy(values[0], out, rank, to=opts.rootRank)
        return call.start(outs[0] if outs else [])

    def scatter(self, outs: list[Tensor], values: Any, opts: Any) -> Work:  # type: ignore[override]
        call = Call(self, "scatter")
        for rank, value in enumerate(self._at_root(values, opts)):
            call.copy(value, outs[0], opts.rootRank, to=rank)
        return call.start(outs)

    def alltoall(self, outs: list[Tensor], values: list[Tensor], opts: Any = None) -> Work:
        return self._all_to_all(outs, values).start(outs)

    def all_to_all_single(
        self, out: Tensor, value: Tensor, out_sizes: list[int], sizes: list[int], opts: Any = None
    ) -> Work:
        def split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
            return list(tensor.detach().split(sizes or [len(tensor) // self.size()] * self.size()))

        return self._all_to_all(split(out, out_sizes), split(value, sizes)).start([out])

    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def barrier(self, opts: Any = None) -> Work:
        call, nothing = Call(self, "barrier"), torch.empty(0, dtype=torch.uint8, device="cpu")
        call.reduce(nothing, nothing, "SUM")
        return call.start([])

    def send(self, tensors: list[Tensor], to: int, tag: int = 0) -> Work:
        return self._pass(tensors[0], self.rank(), to, tag)

    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> Work:
        return self._pass(tensors[0], source, self.rank(), tag)

    def recv_anysource(self, *_: object) -> NoReturn:
        _refuse("recv with no source")

    def allgather_coalesced(self, *_: object) -> NoReturn:
        _refuse("all_gather_coalesced")

    def gather_single(self, *_: object) -> NoReturn:
        _refuse("gather into one tensor")

    def getBackendName(self) -> str:
        return NAME

    @property
    def group_name(self) -> Any:
        return self._name

    def _get_backend(self, device: torch.device) -> Any:
        """Returns the group itself, which PyTorch then asks what the backend supports.

        PyTorch takes a missing attribute to mean that a feature is not supported.
        """
        return self

    def _all_gather(self, outs: list[list[Tensor]], values: list[Tensor]) -> Call:
        call = Call(self, "all_gather")
        for by_rank, value in zip(outs, values, strict=True):
            for rank, out in enumerate(self._one_for_each(by_rank)):
                call.copy(value, out, rank)
        return call

    def _all_to_all(self, outs: list[Tensor], values: list[Tensor]) -> Call:
        call = Call(self, "all_to_all")
        for source, out in enumerate(self._one_for_each(outs)):
            for to, value in enumerate(self._one_for_each(values)):
                call.copy(value, out, source, to)
        return call

    def _pass(self, tensor: Tensor, source: int, to: int, tag: int) -> Work:
        """Passes a tensor from one rank to another, for both `send` and `recv`."""
        if source == to:
            _refuse("send or recv from a rank to itself")
        call = Call(self, "send and recv")
        call.copy(tensor, tensor, source, to)
        return call.start([tensor], channel=(source, to, tag))

    def _one_for_each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns `tensors`, after checking that there is one for each rank."""
        if len(tensors) != self.size():
            raise InvalidError(
                f"expected a tensor for each of {self.size()} ranks, not {len(tensors)}"
            )
        return tensors

    def _at_root(self, lists: Sequence[Sequence[Tensor]], opts: Any) -> Sequence[Tensor | None]:
        """Returns the root's tensor for each rank. Other ranks get a None for each rank."""
        is_root = opts.rootRank == self.rank()
        return self._one_for_each(lists[0]) if is_root else [None] * self.size()

    def _split(self, flat: Tensor, each: int) -> list[Tensor]:
        if len(flat) != each * self.size():
            raise InvalidError(f"expected {self.size()} times {each} elements, not {len(flat)}")
        return list(flat.view(self.size(), each))


# Exclude the methods from `torch.compile`, which may be tracing the forward pass in which DDP calls
# them.
for _name, _method in list(vars(ProcessGroup).items()):
    if callable(_method) and not _name.startswith("__"):
        setattr(ProcessGroup, _name, torch.compiler.disable(_method))

_GROUPS_MADE: Counter[tuple[Any, ...]] = Counter()


def register() -> None:
    """Registers the backend, through the package's entry point or on import of `gradmill.torch`."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(group: Any, _: object) -> ProcessGroup:
    ranks = list(group.global_ranks_in_group or range(group.group_size))
    if group.global_ranks_in_group:
        store = _roles.store_for_group(None, ranks[group.group_rank], dist.get_world_size())
    else:
        store = _roles.store_for_group(group.store, group.group_rank, len(ranks))
    return ProcessGroup(store, group.group_id, ranks)


def _op_of(opts: Any) -> Any:
    return "SUM" if opts is None else getattr(opts, "reduceOp", opts)


def _read(value: Tensor) -> Array:
    return _bytes_of(value.detach().cpu().resolve_conj().resolve_neg().contiguous())


def _bytes_of(tensor: Tensor) -> Array:
    """Views a contiguous CPU tensor as bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def _refuse(what: str) -> NoReturn:
    raise InvalidError(f"the gradmill backend has no {what}")
