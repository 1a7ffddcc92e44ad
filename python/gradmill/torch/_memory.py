"""Presents tensors to the native module, which reads and writes NumPy arrays.

A contiguous CPU tensor that has its key's type shares its memory with the array. Any other tensor
is *staged*: it is copied in a *batch* with others of its kind, in one transfer for each batch. For
a GPU, that goes through pinned memory and a side stream. In this package, a *room* is host memory
that is allocated to receive values.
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

# Limits the extra device memory, because a batch is flattened into a temporary copy.
_BATCH_BYTES = 32 << 20

# A fingerprint arranges a batch in this many columns. The number is prime, so that elements that
# swap places almost surely change their column too.
_FINGERPRINT_COLUMNS = 127

# If any of these properties of a tensor changes, its `Host` is out of date.
_WHAT_ARRAYS_RELY_ON = (Tensor.data_ptr, Tensor.is_contiguous, attrgetter("dtype"))


def real(tensor: Tensor) -> Tensor:
    """Views a complex tensor as pairs of reals, as keys store it. Other tensors are unchanged."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    """Returns the type in which the servers sum and update a key of this type."""
    return dtype if dtype == torch.float64 else torch.float32


def as_array(tensor: Tensor) -> Array:
    """Views a CPU tensor as a NumPy array.

    NumPy has no bf16, so that is viewed as f16. The native module looks only at the size.
    """
    is_bf16 = tensor.dtype is torch.bfloat16
    return (tensor.detach().view(torch.float16) if is_bf16 else tensor).numpy(force=True)


def host_room(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates host memory for copies to or from `device`. For CUDA, PyTorch pools and pins it."""
    return torch.empty(elements, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


class Host:
    """Presents a list of tensors as host arrays in the types of their keys."""

    def __init__(
        self, tensors: list[Tensor], dtypes: Sequence[torch.dtype | None], *, shares: bool = True
    ) -> None:
        """Sorts the tensors into shared and staged ones. With `shares=False`, all are staged.

        A tensor whose entry in `dtypes` is None can only be used for `fingerprints`.
        """
        self._tensors, self._dtypes = tensors, dtypes
        self._arrays: list[Any] = [
            as_array(tensor) if shares and _can_share(tensor, dtype) else None
            for tensor, dtype in zip(tensors, dtypes, strict=True)
        ]
        # `sharing` has the indices of the tensors that share their memory, and `shared` their
        # arrays. `batches` has the indices of the staged tensors, batch by batch.
        self.sharing = [index for index, array in enumerate(self._arrays) if array is not None]
        self.batches = self._batch() if len(self.sharing) < len(tensors) else []
        self.shared: list[Array] = [self._arrays[index] for index in self.sharing]
        self._rooms: list[Tensor] = []

    def start_download(self) -> tuple[list[Array], list[Any]]:
        """Starts copying tensors to the host. Returns the arrays, and the events to wait for."""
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
        """Returns the tensors' values as arrays. It waits once for each device."""
        arrays, events = self.start_download()
        for event in events:
            event.synchronize()
        return arrays

    def make_room(self) -> list[Array]:
        """Returns arrays to write new values to. Staged tensors get the values only on `upload`."""
        self._rooms = []
        for batch in self.batches:
            first, dtype = self._tensors[batch[0]], self._dtypes[batch[0]]
            assert dtype is not None
            self._rooms.append(host_room(sum(self._sizes(batch)), dtype, first.device))
        return self._with_rooms(self._rooms)

    def upload(self, targets: Sequence[Tensor] | None = None) -> None:
        """Copies the staged values to the tensors, or to `targets` that have the same layout.

        It does not wait for any device.
        """
        targets = self._tensors if targets is None else targets
        for batch, room in zip(self.batches, self._rooms, strict=True):
            tensors = [real(targets[index].data) for index in batch]
            flat = room.to(tensors[0].device, non_blocking=True).to(tensors[0].dtype)
            torch._foreach_copy_(tensors, torch._C._nn.unflatten_dense_tensors(flat, tensors))
        self._rooms = []

    def fingerprints(self, batches: Iterable[list[int]]) -> list[Tensor]:
        """Returns a hash of each batch's bits, as a scalar that stays on the batch's device."""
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
        """Returns an array for each tensor: its own memory, or its slice of its batch's room."""
        arrays = self._arrays.copy()
        for batch, room in zip(self.batches, rooms, strict=True):
            whole, bounds = as_array(room), pairwise(accumulate(self._sizes(batch), initial=0))
            for index, (start, end) in zip(batch, bounds, strict=True):
                arrays[index] = whole[start:end]
        return arrays

    def _batch(self) -> list[list[int]]:
        """Groups the staged tensors by device and types, into batches of limited size."""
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
    """Caches the `Host` of long-lived tensors, until their memory, layout or type changes."""

    def __init__(self, tensors: list[Tensor], dtypes: Sequence[torch.dtype | None]) -> None:
        self._tensors, self._dtypes = tensors, dtypes
        self._known: tuple[object, Host] | None = None

    def get(self) -> Host:
        places = [list(map(look, self._tensors)) for look in _WHAT_ARRAYS_RELY_ON]
        if self._known is None or self._known[0] != places:
            self._known = places, Host(self._tensors, self._dtypes)
        return self._known[1]


def read_numbers(scalars: list[Tensor]) -> list[int]:
    """Returns the values of scalar tensors, with only one wait for the device."""
    if not scalars:
        return []
    return torch.stack([each.to(scalars[0].device) for each in scalars]).cpu().tolist()


def _can_share(tensor: Tensor, dtype: torch.dtype | None) -> bool:
    # A tensor that is mapped from a safetensors file may start at an unaligned offset in that file.
    return (
        tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not tensor.data_ptr() % dtype.itemsize
    )


@cache
def _side_stream(device: torch.device) -> Any:
    return getattr(torch, device.type).Stream(device)
