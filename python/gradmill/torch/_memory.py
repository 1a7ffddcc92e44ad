"""Shows tensors to the native module, which reads and writes NumPy arrays.

A contiguous CPU tensor of its key's type shares its memory. Any other is *staged*: it is copied
with its neighbours, in one transfer for each batch, and for a GPU by way of pinned memory and a
side stream.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# A batch takes as much again of its device's memory while it is copied.
_BATCH_BYTES = 32 << 20

# A prime, so that elements which change places almost surely change their column too.
_FINGERPRINT_COLUMNS = 127

_WHAT_ARRAYS_RELY_ON = (Tensor.data_ptr, Tensor.is_contiguous, attrgetter("dtype"))


def real(tensor: Tensor) -> Tensor:
    """A complex number is two elements of a key."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which the servers add up and step a key of this type."""
    return dtype if dtype == torch.float64 else torch.float32


def as_array(tensor: Tensor) -> Array:
    """The same memory. NumPy has no bf16, and the native module looks only at the size."""
    is_bf16 = tensor.dtype is torch.bfloat16
    return (tensor.detach().view(torch.float16) if is_bf16 else tensor).numpy(force=True)


def host_room(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory for copies to or from `device`. PyTorch keeps a pool of the pinned kind."""
    return torch.empty(elements, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


class Host:
    """Tensors, as arrays in the types of their keys."""

    def __init__(
        self, tensors: list[Tensor], dtypes: Sequence[torch.dtype | None], *, shares: bool = True
    ) -> None:
        """A tensor whose type is None is only good for `fingerprints`."""
        self._tensors, self._dtypes = tensors, dtypes
        self._arrays: list[Any] = [
            as_array(tensor) if shares and _can_share(tensor, dtype) else None
            for tensor, dtype in zip(tensors, dtypes, strict=True)
        ]
        # The positions of the tensors that share their memory, and of each batch of the others.
        self.sharing = [index for index, array in enumerate(self._arrays) if array is not None]
        self.batches = self._batch() if len(self.sharing) < len(tensors) else []
        self.shared: list[Array] = [self._arrays[index] for index in self.sharing]
        self._rooms: list[Tensor] = []

    def start_download(self) -> tuple[list[Array], list[Any]]:
        """Returns the arrays, and the events after which they hold the tensors' values."""
        rooms, streams = [], {}
        for batch in self.batches:
            flat = self._flatten(batch).to(self._dtypes[batch[0]])
            if flat.is_cpu:
                rooms.append(flat)
                continue
            backend, stream = getattr(torch, flat.device.type), _side_stream(flat.device)
            stream.wait_stream(backend.current_stream(flat.device))
            with backend.stream(stream):
                room = host_room(len(flat), flat.dtype, flat.device)
                rooms.append(room.copy_(flat, non_blocking=True))
            flat.record_stream(stream)
            streams[flat.device] = stream
        return self._with_rooms(rooms), [stream.record_event() for stream in streams.values()]

    def download(self) -> list[Array]:
        """The tensors' values. It waits once for each device."""
        arrays, events = self.start_download()
        for event in events:
            event.synchronize()
        return arrays

    def make_room(self) -> list[Array]:
        """Arrays to write. What is written reaches staged tensors with `upload`."""
        self._rooms = []
        for batch in self.batches:
            first, dtype = self._tensors[batch[0]], self._dtypes[batch[0]]
            assert dtype is not None
            self._rooms.append(host_room(sum(self._sizes(batch)), dtype, first.device))
        return self._with_rooms(self._rooms)

    def upload(self, targets: Sequence[Tensor] | None = None) -> None:
        """Copies the room to the tensors, or to others like them, and waits for no device."""
        targets = self._tensors if targets is None else targets
        for batch, room in zip(self.batches, self._rooms, strict=True):
            tensors = [real(targets[index].data) for index in batch]
            flat = room.to(tensors[0].device, non_blocking=True).to(tensors[0].dtype)
            torch._foreach_copy_(tensors, torch._C._nn.unflatten_dense_tensors(flat, tensors))
        self._rooms = []

    def fingerprints(self, batches: Iterable[list[int]]) -> list[Tensor]:
        """For each batch a number that changes with its bits. They stay on their devices."""
        return [self._fingerprint(batch) for batch in batches]

    def _fingerprint(self, batch: list[int]) -> Tensor:
        first, row_bytes = self._tensors[batch[0]], 8 * _FINGERPRINT_COLUMNS
        missing = -sum(self._tensors[index].nbytes for index in batch) % row_bytes or row_bytes
        padding = real(first.detach()).new_zeros(missing // real(first).element_size())
        words = self._flatten(batch, padding).view(torch.int64).view(-1, _FINGERPRINT_COLUMNS)
        sums = torch.cat([words.sum(0), words.sum(1)])
        return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()

    def _flatten(self, batch: list[int], *more: Tensor) -> Tensor:
        pieces = (real(self._tensors[index].detach()).reshape(-1) for index in batch)
        return torch.cat([*pieces, *more])

    def _sizes(self, batch: list[int]) -> list[int]:
        return [real(self._tensors[index]).numel() for index in batch]

    def _with_rooms(self, rooms: list[Tensor]) -> list[Array]:
        arrays = self._arrays.copy()
        for batch, room in zip(self.batches, rooms, strict=True):
            whole, bounds = as_array(room), pairwise(accumulate(self._sizes(batch), initial=0))
            for index, (start, end) in zip(batch, bounds, strict=True):
                arrays[index] = whole[start:end]
        return arrays

    def _batch(self) -> list[list[int]]:
        batches: list[list[int]] = []
        filling: dict[object, tuple[list[int], int]] = {}
        for index, tensor in enumerate(self._tensors):
            if self._arrays[index] is None:
                kind = tensor.device, tensor.dtype, self._dtypes[index]
                batch, size = filling.get(kind, ([], 0))
                if not batch or size + tensor.nbytes > _BATCH_BYTES:
                    batch, size = [], 0
                    batches.append(batch)
                batch.append(index)
                filling[kind] = batch, size + tensor.nbytes
        return batches


class HostCache:
    """The `Host` of lasting tensors. It is made anew once their memory or type changes."""

    def __init__(self, tensors: list[Tensor], dtypes: Sequence[torch.dtype | None]) -> None:
        self._tensors, self._dtypes = tensors, dtypes
        self._known: tuple[object, Host] | None = None

    def get(self) -> Host:
        places = [list(map(look, self._tensors)) for look in _WHAT_ARRAYS_RELY_ON]
        if self._known is None or self._known[0] != places:
            self._known = places, Host(self._tensors, self._dtypes)
        return self._known[1]


def read_numbers(scalars: list[Tensor]) -> list[int]:
    """Their values, for one wait."""
    if not scalars:
        return []
    return torch.stack([each.to(scalars[0].device) for each in scalars]).cpu().tolist()


def _can_share(tensor: Tensor, dtype: torch.dtype | None) -> bool:
    # A tensor that was mapped from a safetensors file starts wherever it lies in that file.
    return (
        tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not tensor.data_ptr() % dtype.itemsize
    )


@cache
def _side_stream(device: torch.device) -> Any:
    return getattr(torch, device.type).Stream(device)
