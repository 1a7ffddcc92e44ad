"""The two moments of backward that matter: a gradient is complete, and the whole pass is."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# For each parameter, the listener that was the last to watch it, and its hook.
_HOOKS: Any = WeakIdKeyDictionary()


class Listener:
    """Calls a method with each gradient of its parameters, for as long as its object lives."""

    def __init__(self, on_gradient: Callable[[Tensor], None]) -> None:
        self._owner = weakref.ref(on_gradient.__self__)  # type: ignore[attr-defined]
        self._function = on_gradient.__func__  # type: ignore[attr-defined]
        # Whether another has come to watch any of its parameters.
        self.is_superseded = False

    def watch(self, tensor: Tensor) -> None:
        earlier, handle = _HOOKS.get(tensor, (None, None))
        if earlier is self or not (tensor.is_floating_point() or tensor.is_complex()):
            return
        if earlier is not None:
            earlier.is_superseded = True
            handle.remove()
        # A frozen parameter takes no hook, but must have one if it is thawed.
        was_trained = tensor.requires_grad
        _HOOKS[tensor] = (
            self,
            tensor.requires_grad_().register_post_accumulate_grad_hook(self._hook),
        )
        tensor.requires_grad_(was_trained)

    def _hook(self, tensor: Tensor) -> None:
        if (owner := self._owner()) is not None:
            self._function(owner, tensor)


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
