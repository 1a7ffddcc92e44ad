"""Gives a model the weights, buffers and tables of one version of a job."""

import re
from itertools import count

import torch
from torch import Tensor, nn

from .._errors import InvalidError, SnapshotError
from .._readers import Reader, Snapshot
from .._store import KVStore
from . import _buffers, _keys, _model
from ._layer import Layer
from ._local import FINAL
from ._memory import real

# A snapshot is lost when a shard moves, but the next snapshot is then very likely to last.
_TRIES = 5

_LOCAL_UPDATE = (
    'the job has update="local", so its servers do not have the weights; read its checkpoints '
    "with gradmill.open_checkpoint"
)

# Tensors of the model, each with its value in the version.
Copies = list[tuple[Tensor, Tensor]]


def load_into(model: nn.Module, reader: Reader, *, prefix: str = "", strict: bool = True) -> int:
    """Loads one version of a job or a checkpoint into `model`, and returns the version's step.

    Parameters and buffers are copied. The model's embedding layers read their rows from the same
    version until the next call. If this raises an error, the model has not changed.

    Args:
        model: A model whose parameters and buffers have the same names as those being trained.
        reader: The result of `connect`, `open_checkpoint` or `snapshot`.
        prefix: A prefix for each name, such as "module." if the job wrapped the model in DDP.
        strict: Whether to raise an error if the job lacks a parameter that requires a gradient, or
            the statistics of a batch norm. Otherwise such tensors keep their values.
    """
    if not isinstance(model, nn.Module) or not isinstance(reader, Reader):
        raise InvalidError("load_into takes a model, and then a reader or a snapshot")
    layers = [each for each in model.modules() if isinstance(each, Layer)]
    if any(isinstance(layer._kv, KVStore) for layer in layers):
        raise InvalidError("this model's layers train on a store; build one on the reader")
    for tries_left in reversed(range(_TRIES)):
        version = reader.snapshot()
        try:
            copies = _read(model, layers, version, prefix, strict)
            break
        except BaseException as error:
            version.close()
            if not (isinstance(error, SnapshotError) and tries_left):
                raise
    with torch.no_grad():
        for target, value in copies:
            target.copy_(value)
    for layer in layers:
        layer._read_from(version)
    if not layers:
        version.close()
    return version.step


def _read(
    model: nn.Module, layers: list[Layer], version: Snapshot, prefix: str, strict: bool
) -> Copies:
    """Reads the values of the model's parameters and buffers, without changing the model."""
    # `prefix` may consist of the training wrapper's prefix and a part of the parameters' names,
    # such as "module.". The wrapper's prefix is the longest start of it that has a mirror key.
    starts = [prefix[:length] for length in range(len(prefix), -1, -1)]
    wrapper = next((each for each in starts if _has(version, each + _model.MIRROR)), None)
    moves = _read_moves(version)
    record_key = None
    if wrapper is not None:
        # A newer wrapper may have taken over the model.
        mirror = wrapper + _model.MIRROR
        newest = moves.get(mirror, mirror).removesuffix(_model.MIRROR)
        if _has(version, newest + FINAL):
            raise InvalidError(_LOCAL_UPDATE)
        if _has(version, newest + _buffers.KEY):
            record_key = newest + _buffers.KEY
    # This raises an error if a layer's table is missing.
    version._describe([layer.name for layer in layers])
    anchors = {layer._anchor for layer in layers}
    names = _model.names_of(each for each in model.named_parameters() if each[1] not in anchors)
    keys = _keys_of(version, {tensor: prefix + name for tensor, name in names.items()}, moves)
    missing = [each for each in names if each not in keys and (each.requires_grad or not keys)]
    if strict and missing:
        raise InvalidError(
            f"there is no key {prefix + names[missing[0]]!r}; check prefix=, and freeze the "
            "parameters that the job does not train or pass strict=False"
        )
    copies = _pull(version, {key: tensor for tensor, key in keys.items()})
    return copies + _read_buffers(model, version, prefix, wrapper, record_key, strict)


def _read_moves(version: Snapshot) -> dict[str, str]:
    """Returns the key in use for each alias. A checkpoint has none, as its aliases are current."""
    moves: dict[str, str] = {}
    for key in map(_keys.moves_key, count()):
        if not _has(version, key):
            break
        moves |= _keys.decode_moves(version.pull(key))
    return moves


def _keys_of(
    version: Snapshot, wanted: dict[Tensor, str], moves: dict[str, str]
) -> dict[Tensor, str]:
    """Finds each parameter's key in the version, and leaves out the parameters that have none.

    A parameter that belongs to a later optimizer than the first may have the prefix "2/", "3/" and
    so on.
    """
    keys = {key for key in version.keys() if isinstance(key, str)}  # noqa: SIM118
    later = {key.partition("/")[2]: key for key in sorted(keys) if re.match(r"\d+/", key)}
    found = {}
    for tensor, key in wanted.items():
        moved = moves.get(key, key)
        if moved.endswith(FINAL) and key in keys:
            raise InvalidError(_LOCAL_UPDATE)
        if moved in keys:
            found[tensor] = moved
        elif key in keys:
            found[tensor] = key
        elif key in later and version._describe([later[key]])[0].shape == list(real(tensor).shape):
            found[tensor] = later[key]
    return found


def _read_buffers(
    model: nn.Module,
    version: Snapshot,
    prefix: str,
    wrapper: str | None,
    record_key: str | None,
    strict: bool,
) -> Copies:
    """Reads the buffers from whichever keys have their latest values.

    Each step writes all buffers to one packed key. A save or a load gives each buffer its own key.
    """
    buffers = _model.buffer_source(model)()
    has_record = record_key is not None
    if wrapper is not None and record_key is not None:
        inner = {(prefix + name).removeprefix(wrapper): each for name, each in buffers.items()}
        record = version.pull(record_key)
        try:
            if copies := _buffers.unpack(record, inner):
                return copies
        except InvalidError:
            if strict:
                raise
            return []
    # If the job passed `buffers=model.buffers()`, its buffers have numbers instead of names.
    numbered = _model.buffer_source(buffers.values())()
    named = numbered if any(_has(version, prefix + name) for name in numbered) else buffers
    found = {prefix + name: each for name, each in named.items() if _has(version, prefix + name)}
    # If a running job has no packed key, the separate keys are older than its last step.
    copies = _pull(version, found) if wrapper is None or has_record else []
    if strict and not copies and (statistics := _model.norm_statistics(model, buffers)):
        remedy = "give the training script's optimizer buffers=model"
        if has_record:
            remedy = "wait for the job's first step, with reader.snapshot(after=0)"
        raise InvalidError(f"there is no buffer {min(statistics)!r}; {remedy}")
    return copies


def _pull(version: Snapshot, tensors: dict[str, Tensor]) -> Copies:
    tensors = {_widest(version, key): each for key, each in tensors.items()}
    targets, values = [real(each.detach()) for each in tensors.values()], []
    for spec, target in zip(version._describe(list(tensors)), targets, strict=True):
        if spec.is_table or spec.shape != list(target.shape):
            raise InvalidError(
                f"key {spec.key!r} has the shape {spec.shape}, but the model's {list(target.shape)}"
            )
        values.append(torch.empty(spec.shape, dtype=getattr(torch, spec.type_name), device="cpu"))
    version.pull(list(tensors), out=values)
    return list(zip(targets, values, strict=True))


def _widest(version: Snapshot, key: str) -> str:
    """Returns the key that holds the value of `key` since the model's last cast."""
    while _has(version, _keys.CAST + key):
        key = _keys.CAST + key
    return key


def _has(version: Snapshot, key: str) -> bool:
    """Returns whether a key exists. `keys()` cannot tell, as it leaves out hidden keys."""
    try:
        version._describe([key])
    except InvalidError:
        return False
    return True
