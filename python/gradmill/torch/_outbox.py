"""Sends gradients in chunks, while backward is still producing others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import InvalidError
from .._native import Handle, Series
from ._memory import Array, Host
from ._model import Parameter
from ._sender import Sender

# Small enough that sending starts early, and large enough that the overhead of a call is small
# compared with copying its data.
_CHUNK_BYTES = 4 << 20


@dataclass(eq=False, slots=True)
class Chunk:
    """Parameters whose gradients are sent in one call. A bucket is never split between chunks."""

    parameters: list[Parameter]
    # If the chunk was sent early, each parameter's `.grad` and its version counter just afterwards.
    sent: list[tuple[Any, int]] | None = None


class Preview(NamedTuple):
    """The new values of a chunk's keys, which the servers send before the commit."""

    parameters: list[Parameter]
    host: Host
    arrays: list[Array]
    # Empty until the sender has made the call, and then holds that call's handle.
    handles: list[Handle]

    def upload(self, targets: list[Tensor] | None = None) -> None:
        """Waits for the results, and copies them to the parameters or to `targets`."""
        for handle in self.handles:
            handle.wait()
        self.host.upload(targets)


class Outbox:
    """Sends the gradients of a pass. Between `begin` and `finish`, any chunk may be sent early."""

    def __init__(self, sender: Sender) -> None:
        self._sender, self._weight = sender, 1.0
        self.chunks: list[Chunk] = []
        # Maps each parameter's `id()` to the index of its chunk.
        self.chunk_of: dict[int, int] = {}
        # The number of gradients that each chunk still waits for. The `Listener` shares this list
        # and counts down in it, so it must be changed in place.
        self.missing: list[int] = []
        self.wants_previews = False
        self._previews: list[Preview] = []
        # Whether the last pass changed a gradient after completing it, as when reentrant
        # checkpoints share a layer. If so, the next pass sends nothing early.
        self._has_resent = False

    def plan(self, parameters: list[Parameter]) -> None:
        """Divides the parameters into chunks, in the order in which backward tends to go."""
        runs = self._sender.series.runs([each.key for each in parameters])
        members = ([parameters[index] for index in run] for run in runs)
        self.chunks, size = [], _CHUNK_BYTES
        for run in sorted(members, key=lambda run: -min(each.position for each in run)):
            if size >= _CHUNK_BYTES:
                self.chunks.append(Chunk([]))
                size = 0
            self.chunks[-1].parameters += run
            size += sum(each.tensor.nbytes for each in run)
        self.chunk_of = {
            id(each.tensor): index
            for index, chunk in enumerate(self.chunks)
            for each in chunk.parameters
        }
        self._reset()

    def begin(self, weight: float) -> None:
        """Starts a pass whose gradients have this weight in the sum."""
        self._weight = weight
        self._reset()

    def _reset(self) -> None:
        self.missing[:] = [len(chunk.parameters) for chunk in self.chunks]
        for chunk in self.chunks:
            chunk.sent = None

    def send_early(self, index: int, last: Tensor, then: Callable[[Chunk], None]) -> None:
        """Sends a chunk whose gradients are complete, if that is safe, and then calls `then`.

        `last` is the parameter whose gradient has just completed the chunk.
        """
        # The script's own hooks may still change the gradient of `last`, and DDP would include
        # their changes in the average.
        if self._has_resent or len(last._post_accumulate_grad_hooks) > 1:
            return
        chunk = self.chunks[index]
        if all(each.tensor.grad is not None for each in chunk.parameters):
            self._send(chunk)
            then(chunk)
            gradients: list[Any] = [each.tensor.grad for each in chunk.parameters]
            chunk.sent = [(each, each._version) for each in gradients]

    def is_outdated(self) -> bool:
        """Returns whether any gradient has changed since it was sent."""
        return any(
            gradient._version != version or parameter.tensor.grad is not gradient
            for chunk in self.chunks
            for parameter, (gradient, version) in zip(
                chunk.parameters, chunk.sent or (), strict=False
            )
        )

    def finish(self, *, is_outdated: bool) -> list[Parameter]:
        """Sends the remaining chunks, or all chunks again if `is_outdated` is set.

        Returns the parameters that have no gradient on this worker.
        """
        self._has_resent = is_outdated or min(self.missing, default=0) < 0
        if is_outdated:
            self.retract()
        unused = []
        for chunk in self.chunks:
            unused += [] if chunk.sent else self._send(chunk)
            chunk.sent = None
        return unused

    def retract(self) -> None:
        """Takes back everything that has been sent in the open step."""
        self._sender.series.retract()
        self._previews = []
        self._reset()

    def take_previews(self) -> list[Preview]:
        """Removes and returns the previews. There is either one for each chunk, or none at all."""
        previews, self._previews = self._previews, []
        return previews

    def _send(self, chunk: Chunk) -> list[Parameter]:
        """Sends a chunk's gradients, and returns its parameters that have none."""
        used, gradients, unused = [], [], []
        for each in chunk.parameters:
            if (gradient := each.tensor.grad) is None:
                unused.append(each)
            elif gradient.layout is torch.strided:
                used.append(each)
                gradients.append(gradient)
            else:
                raise InvalidError(
                    f"the gradient of {each.name} is sparse; create its layer with sparse=False"
                )
        keys, dtypes = [each.key for each in used], [each.dtype for each in used]
        (arrays, events), weight = Host(gradients, dtypes).start_download(), self._weight
        preview = self._add_preview(chunk.parameters) if self.wants_previews else None

        def push(series: Series) -> None:
            series.push(keys, arrays, weight)
            if preview:
                pulled = [each.key for each in preview.parameters]
                preview.handles.append(series.preview(pulled, preview.arrays))

        self._sender.after(events, push)
        return unused

    def _add_preview(self, parameters: list[Parameter]) -> Preview:
        # A preview must not overwrite the weights, because backward still reads them and the script
        # may yet skip the step.
        tensors, dtypes = [each.tensor for each in parameters], [each.dtype for each in parameters]
        host = Host(tensors, dtypes, shares=False)
        self._previews.append(Preview(parameters, host, host.make_room(), []))
        return self._previews[-1]
