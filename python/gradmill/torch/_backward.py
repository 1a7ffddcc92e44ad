"""The two moments of backward that matter: a gradient is complete, and the whole pass is."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

# For each parameter, the hook of the listener that was the last to watch it.
_HOOKS: Any = WeakIdKeyDictionary()


class Listener:
    """Calls a method with each gradient of its parameters, for as long as its object lives."""

    def __init__(self, on_gradient: Callable[[Tensor], None]) -> None:
        self._on_gradient = weakref.WeakMethod(on_gradient)
        self._hooks: dict[Tensor, RemovableHandle] = {}

    @property
    def is_superseded(self) -> bool:
        return any(_HOOKS[tensor] is not hook for tensor, hook in self._hooks.items())

    def watch(self, tensor: Tensor) -> None:
        if tensor in self._hooks or not tensor.is_floating_point():
            return
        method = self._on_gradient

        def hook(tensor: Tensor) -> None:
            if (on_gradient := method()) is not None:
                on_gradient(tensor)

        if tensor in _HOOKS:
            _HOOKS[tensor].remove()
        # A frozen parameter takes no hook, but must have one if it is thawed.
        was_trained = tensor.requires_grad
        handle = tensor.requires_grad_().register_post_accumulate_grad_hook(hook)
        tensor.requires_grad_(was_trained)
        self._hooks[tensor] = _HOOKS[tensor] = handle


class PassEnd:
    """Waits for the end of backward."""

    def __init__(self) -> None:
        self._awaited_pass: int | None = None

    def at_end(self, call: Callable[[], None]) -> None:
        """From inside a backward pass: has `call` run, once or more, as the outermost one ends."""
        if self._awaited_pass != (present := torch._C._current_graph_task_id()):
            self._awaited_pass = present
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._ended(call))

    def _ended(self, call: Callable[[], None]) -> None:
        # Reentrant checkpointing runs a pass inside a node of another. That one goes on after it.
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if not following:
            return call()

        def resume(gradients: object) -> None:
            handle.remove()
            self.at_end(call)

        handle = following[0].register_prehook(resume)
