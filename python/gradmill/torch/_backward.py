"""Hooks into autograd to detect when a gradient is complete, and when a whole pass has ended."""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_current_task = torch._C._current_graph_task_id

# Maps each parameter to the latest listener that watches it, and to the handle of its hook.
_HOOKS: Any = WeakIdKeyDictionary()


class Listener:
    """Counts gradients as backward completes them, and reports to two weakly held methods.

    `on_task` is called with the first gradient of each autograd task, and `on_group` with the last
    gradient of each group. All other gradients are only counted, which has to be cheap because a
    model may have thousands.
    """

    def __init__(
        self, on_task: Callable[[Tensor], None], on_group: Callable[[int, Tensor], None]
    ) -> None:
        self._on_task, self._on_group = weakref.WeakMethod(on_task), weakref.WeakMethod(on_group)
        # Backward has a thread for each device.
        self.lock = threading.RLock()
        self._task: int | None = None
        # Maps the `id()` of each parameter that is being counted to its group.
        self.group_of: Mapping[int, int] = {}
        # The number of gradients that each group still waits for.
        self.missing: list[int] = []
        # Whether a newer listener has taken over any of this one's parameters.
        self.is_superseded = False

    def watch(self, tensor: Tensor) -> None:
        """Hooks a parameter, and takes it over from any earlier listener."""
        earlier, handle = _HOOKS.get(tensor, (None, None))
        if earlier is self or not (tensor.is_floating_point() or tensor.is_complex()):
            return
        if earlier is not None:
            earlier.is_superseded = True
            handle.remove()
        # PyTorch refuses to hook a frozen parameter, but the hook is needed if the script unfreezes
        # it later.
        was_trained = tensor.requires_grad
        _HOOKS[tensor] = (
            self,
            tensor.requires_grad_().register_post_accumulate_grad_hook(self._hook),
        )
        tensor.requires_grad_(was_trained)

    def _hook(self, tensor: Tensor) -> None:
        if _current_task() != self._task:
            self._enter_task(tensor)
        if (group := self.group_of.get(id(tensor))) is not None:
            self.missing[group] -= 1
            if not self.missing[group]:
                self._complete(group, tensor)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter_task(self, tensor: Tensor) -> None:
        with self.lock:
            if (task := _current_task()) != self._task and (on_task := self._on_task()):
                on_task(tensor)
            self._task = task

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _complete(self, group: int, tensor: Tensor) -> None:
        with self.lock:
            if on_group := self._on_group():
                on_group(group, tensor)


# This has the effect of `torch.compiler.disable`, whose wrapper would cost more than the hook.
torch._dynamo.eval_frame.skip_code(Listener._hook.__code__)


class PassEnd:
    """Runs a callback when the outermost backward pass ends."""

    def __init__(self) -> None:
        self._awaited_pass: int | None = None

    def at_end(self, call: Callable[[], None]) -> None:
        """Schedules `call` to run at least once at the end. Call this during backward."""
        if self._awaited_pass != (present := _current_task()):
            self._awaited_pass = present
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._ended(call))

    def _ended(self, call: Callable[[], None]) -> None:
        # Reentrant checkpointing runs a nested pass inside a node of the outer pass. If only such a
        # nested pass has ended, schedule the call again from the outer pass's next node.
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if not following:
            return call()

        def resume(gradients: object) -> None:
            handle.remove()
            self.at_end(call)

        handle = following[0].register_prehook(resume)
