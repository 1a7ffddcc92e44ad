"""Turns the state of optimizers and other objects into bytes and back, with no pickle.

The bytes are one line of JSON, followed by the elements of all arrays. In the JSON, a value that
JSON has no type for is an object with one member, which is named after the type. Checkpoints hold
these bytes, so a type may be added but not changed.
"""

import importlib
import io
import json
import math
import sys
import zlib
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._errors import InvalidError

_TORCH_TYPES = {"dtype", "device", "sparse", "tensor"}


def encode(state: object) -> bytes:
    return b"".join(_pieces(state))


def checksum(state: object) -> int:
    """Returns the CRC-32 of the encoded state, without copying its arrays into one buffer."""
    crc = 0
    for piece in _pieces(state):
        crc = zlib.crc32(piece, crc)
    return crc


def decode(encoded: bytes) -> Any:
    file = io.BytesIO(encoded)
    return _from_json(json.loads(file.readline()), file)


def _pieces(state: object) -> list[bytes | memoryview]:
    blobs: list[memoryview] = []
    line = json.dumps(_to_json(state, blobs), separators=(",", ":"))
    return [line.encode(), b"\n", *blobs]


def _to_json(value: object, blobs: list[memoryview]) -> object:
    """Converts `value` to JSON types, and appends the elements of its arrays to `blobs`."""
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
            name = "counter" if isinstance(value, Counter) else "dict"
            return {name: _to_json([list(item) for item in value.items()], blobs)}
        case np.ndarray() if value.dtype.kind in "biufc":
            blobs.append(value.ravel().view(np.uint8).data)
            return {"array": [value.dtype.str, list(value.shape)]}
    if "torch" in sys.modules and (converted := _torch_to_json(value, blobs)):
        return converted
    raise InvalidError(
        f"a state holds a {type(value).__name__}, but only tensors, arrays, numbers, text, bytes, "
        "lists, tuples, sets, deques and dicts can be saved or sent"
    )


def _torch_to_json(value: Any, blobs: list[memoryview]) -> object:
    """Like `_to_json`, for PyTorch's types. Returns None if `value` is not supported."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.dtype | torch.device):
        return {type(value).__name__: str(value)}
    if isinstance(value, torch.Tensor) and value.is_sparse:
        return {"sparse": _to_json([value._indices(), value._values(), value.shape], blobs)}
    # Subclasses, other layouts and quantized tensors are left out, because their type, shape and
    # elements do not describe them fully.
    is_builtin = type(value) in (torch.Tensor, torch.nn.Parameter)
    if is_builtin and value.layout == torch.strided and not value.is_quantized:
        elements = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        flat = elements.as_strided((elements.numel(),), (1,))
        blobs.append(flat.view(torch.uint8).numpy().data)
        return {"tensor": [str(value.dtype), list(value.shape)]}
    return None


def _from_json(value: object, file: io.BytesIO) -> Any:
    """Reverses `_to_json`, reading the elements of each array from `file`."""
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
        case {"counter": items}:
            return Counter(dict(_from_json(items, file)))
        case {"array": [name, shape]}:
            dtype = np.dtype(name)
            return np.frombuffer(_read(file, shape, dtype.itemsize), dtype).reshape(shape)
        case dict() if value.keys() & _TORCH_TYPES:
            return _torch_from_json(value, file)
    raise ValueError("it has a value of an unknown type")


def _torch_from_json(value: dict[str, Any], file: io.BytesIO) -> Any:
    torch = importlib.import_module("torch")
    if "device" in value:
        return torch.device(value["device"])
    if "sparse" in value:
        return torch.sparse_coo_tensor(*_from_json(value["sparse"], file), check_invariants=True)
    name, shape = value.get("tensor") or (value["dtype"], None)
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise ValueError(f"PyTorch has no type {name}")
    if shape is None:
        return dtype
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(_read(file, shape, dtype.itemsize), dtype=dtype).reshape(shape)


def _read(file: io.BytesIO, shape: list[int], itemsize: int) -> bytearray:
    """Reads the elements of one array.

    If `shape` needs more bytes than the file has, the result is too short and the caller's
    `reshape` raises an error.
    """
    return bytearray(file.read(math.prod(shape) * itemsize))
