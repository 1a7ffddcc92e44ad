"""A stand-in for a GPU, which counts how often the host waits for the device.

Its tensors keep their values on the CPU. As on a real GPU, a non-blocking copy to the host is
complete only once the host has waited for its event. Importing this module registers the device for
the whole process, so test_torch_devices.py imports it in a separate process.
"""

import contextlib
import threading

import torch
from gradmill.torch._lazy import LazyGradient
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default)

# One entry for each wait, which is true if the wait has blocked a backward pass. Waits on the
# sender's thread are not recorded.
waits = []
_unfinished_copies = []


def _wait():
    if not threading.current_thread().name.startswith("gradmill-sender"):
        waits.append(torch._C._current_graph_task_id() != -1)


class Event:
    """Completes the copies that were queued before it, once the host waits for it."""

    def __init__(self):
        self.copies, _unfinished_copies[:] = _unfinished_copies[:], []

    def synchronize(self):
        _wait()
        for target, values in self.copies:
            target.copy_(values)


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def record_event(self):
        return Event()


_setup_privateuseone_for_python_backend("fake")
DEVICE = torch.device("fake", 0)
vars(torch.fake).update(Stream=Stream, current_stream=Stream, stream=contextlib.nullcontext)


class OnDevice(torch.Tensor):
    """A tensor that claims to be on the fake device, and keeps its values in `on_host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=DEVICE
        )
        tensor.on_host = values
        return tensor

    def record_stream(self, stream):
        pass

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return (
            NotImplemented if LazyGradient in types else _run(operation, arguments, options or {})
        )


class Running(TorchDispatchMode):
    """A context in which tensors can be created on the fake device."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        is_subclass = set(types) - {torch.Tensor, torch.nn.Parameter}
        return NotImplemented if is_subclass else _run(operation, arguments, options or {})


def _run(operation, arguments, options):
    """Runs an operation on the CPU, and records a wait wherever a real GPU would need one."""

    def unwrap(value):
        return value.on_host if isinstance(value, OnDevice) else value

    is_from_device = any(isinstance(each, OnDevice) for each in tree_leaves(arguments))
    is_to_device = options["device"].type == "fake" if options.get("device") else is_from_device
    is_blocking = not options.get("non_blocking")
    if operation is aten.copy_.default:
        is_to_device, is_from_device = (isinstance(each, OnDevice) for each in arguments[:2])
        is_blocking = not any(arguments[2:])
        if is_from_device and not is_to_device and not is_blocking:
            _unfinished_copies.append((arguments[0], arguments[1].on_host.clone()))
            return arguments[0].zero_()
    is_copy = operation in (aten.copy_.default, aten._to_copy.default)
    is_transfer = is_copy and is_from_device != is_to_device
    if (is_transfer and is_blocking) or (is_from_device and operation in _READS):
        _wait()
    if options.get("device") and is_to_device:
        options = {**options, "device": torch.device("cpu")}
    result = operation(*tree_map(unwrap, arguments), **tree_map(unwrap, options))
    if operation._schema.is_mutable and isinstance(result, torch.Tensor):
        return options.get("out", arguments[0])
    return tree_map_only(torch.Tensor, OnDevice, result) if is_to_device else result
