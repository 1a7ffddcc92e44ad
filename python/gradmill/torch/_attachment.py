"""Turns optimizers' state into bytes and back, with no pickle, so that a load runs no code.

The bytes are one line of JSON, followed by the elements of all tensors. In the JSON, a value that
JSON has no type for is an object with one member, which is named after the type.
"""

import io
import json
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from .._errors import CheckpointError, InvalidError

# Format 1 holds the output of `torch.save`, which is a ZIP file.
_ZIP_MAGIC = b"PK"

# In earlier releases a crafted file can run code even with `weights_only` (CVE-2025-32434 and
# CVE-2026-24747).
_FIRST_SAFE_TORCH = "2.10"

_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def encode(state: object) -> bytes:
    blobs: list[memoryview] = []
    line = json.dumps(_to_json(state, blobs), separators=(",", ":"))
    return b"".join([line.encode(), b"\n", *blobs])


def decode(attachment: bytes) -> Any:
    is_pickle = attachment.startswith(_ZIP_MAGIC)
    if is_pickle and TorchVersion(torch.__version__) < _FIRST_SAFE_TORCH:
        raise CheckpointError(
            f"the checkpoint is of format 1 and holds a pickle, which PyTorch {torch.__version__} "
            f"cannot open safely; load it once with PyTorch {_FIRST_SAFE_TORCH} or later, and save "
            "it again"
        )
    file = io.BytesIO(attachment)
    try:
        if is_pickle:
            return torch.load(file, map_location="cpu", weights_only=True)
        return _from_json(json.loads(file.readline()), file)
    except Exception as error:
        raise CheckpointError(f"the checkpoint's optimizer state is damaged: {error}") from error


def _to_json(value: object, blobs: list[memoryview]) -> object:
    """Also appends the elements of each tensor to `blobs`."""
    match value:
        case np.floating() | np.complexfloating():
            return _to_json(complex(value) if np.iscomplexobj(value) else float(value), blobs)
        case np.generic():
            return _to_json(value.item(), blobs)
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case complex():
            return {"complex": str(value)}
        case bytes() | bytearray():
            return {"bytes": value.hex()}
        case list():
            return [_to_json(each, blobs) for each in value]
        case tuple():
            return {"tuple": _to_json(list(value), blobs)}
        case deque():
            return {"deque": _to_json([list(value), value.maxlen], blobs)}
        case set() | frozenset():
            return {"set": _to_json(list(value), blobs)}
        case Mapping():
            return {"dict": _to_json([list(item) for item in value.items()], blobs)}
        case torch.dtype():
            return {"dtype": str(value)}
        case torch.device():
            return {"device": str(value)}
        case Tensor() if value.is_sparse:
            return {"sparse": _to_json([value._indices(), value._values(), value.shape], blobs)}
        case Tensor() if _is_plain(value):
            elements = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            flat = elements.as_strided((elements.numel(),), (1,))
            blobs.append(flat.view(torch.uint8).numpy().data)
            return {"tensor": [str(value.dtype), list(value.shape)]}
    raise InvalidError(
        f"an optimizer's groups or state hold a {type(value).__name__}, but a checkpoint takes "
        "only tensors, numbers, text, bytes, lists, tuples, sets, deques and dicts"
    )


def _is_plain(tensor: Tensor) -> bool:
    """Whether its type, shape and elements are all that there is to it."""
    is_builtin = type(tensor) in (Tensor, torch.nn.Parameter)
    return is_builtin and tensor.layout == torch.strided and not tensor.is_quantized


def _from_json(value: object, file: io.BytesIO) -> Any:
    """Takes the elements of each tensor from `file`."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [_from_json(each, file) for each in value]
        case {"float": text}:
            return float(text)
        case {"complex": text}:
            return complex(text)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"tuple": items}:
            return tuple(_from_json(items, file))
        case {"deque": parts}:
            return deque(*_from_json(parts, file))
        case {"set": items}:
            return set(_from_json(items, file))
        case {"dict": items}:
            return dict(_from_json(items, file))
        case {"dtype": name}:
            return _DTYPES[name]
        case {"device": name}:
            return torch.device(name)
        case {"sparse": parts}:
            return torch.sparse_coo_tensor(*_from_json(parts, file), check_invariants=True)
        case {"tensor": [name, shape]}:
            return _read_tensor(file, _DTYPES[name], shape)
    raise ValueError("it has a value of an unknown type")


def _read_tensor(file: io.BytesIO, dtype: torch.dtype, shape: list[int]) -> Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # A shape that asks for more than the file has gets too few bytes, and `reshape` refuses them.
    elements = bytearray(file.read(math.prod(shape) * dtype.itemsize))
    return torch.frombuffer(elements, dtype=dtype).reshape(shape)
