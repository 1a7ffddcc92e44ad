"""Sends gradients while backward is still producing others."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import InvalidError
from .._native import Handle, Series
from ._memory import Array, Host
from ._model import Parameter
from ._sender import Sender

# Small enough to start early, and large enough that a call costs little beside its copy.
_CHUNK_BYTES = 4 << 20


@dataclass(eq=False, slots=True)
class Chunk:
    """Parameters whose gradients are sent in one call. It is made of whole buckets."""

    parameters: list[Parameter]
    # How many gradients it still waits for in this pass.
    missing: int = 0
    # Once it is sent: each gradient, with the version that it had.
    sent: list[tuple[Tensor | None, int]] | None = None


class Preview(NamedTuple):
    """The results of a chunk's keys, which come down before the commit."""

    parameters: list[Parameter]
    host: Host
    arrays: list[Array]
    # It has its one handle once the sender has made the call.
    handles: list[Handle]


class Outbox:
    """The gradients of one pass. Between `begin` and `finish`, each may `arrive` or not."""

    def __init__(self, sender: Sender, weight: float) -> None:
        self._sender, self._weight = sender, weight
        self.chunks: list[Chunk] = []
        self._chunk_of: dict[int, Chunk] = {}
        self.wants_previews = False
        self._previews: list[Preview] = []
        # Whether the last pass had to be sent again, as when reentrant checkpoints share a layer.
        self._has_resent = False

    def plan(self, parameters: list[Parameter]) -> None:
        runs = self._sender.series.runs([each.key for each in parameters])
        members = ([parameters[index] for index in run] for run in runs)
        self.chunks, size = [], _CHUNK_BYTES
        for run in sorted(members, key=lambda run: -min(each.position for each in run)):
            if size >= _CHUNK_BYTES:
                self.chunks.append(Chunk([]))
                size = 0
            self.chunks[-1].parameters += run
            size += sum(each.tensor.nbytes for each in run)
        self._chunk_of = {
            id(each.tensor): chunk for chunk in self.chunks for each in chunk.parameters
        }

    def begin(self) -> None:
        for chunk in self.chunks:
            chunk.missing, chunk.sent = len(chunk.parameters), None

    def arrive(self, tensor: Tensor) -> None:
        """Takes note of a gradient that backward has just completed."""
        if (chunk := self._chunk_of.get(id(tensor))) is None:
            return
        chunk.missing -= 1
        # The script's own hooks may yet change it, and under DDP their changes are averaged.
        if not (chunk.missing or self._has_resent or len(tensor._post_accumulate_grad_hooks) > 1):
            self._send(chunk)

    def finish(self) -> list[Parameter]:
        """Sends the rest. Returns the parameters that have no gradient on this worker."""
        is_outdated = not all(map(_is_as_sent, self.chunks))
        self._has_resent = is_outdated or any(chunk.missing < 0 for chunk in self.chunks)
        if is_outdated:
            self.retract()
        unused = []
        for chunk in self.chunks:
            pairs = zip(chunk.parameters, chunk.sent or self._send(chunk), strict=True)
            unused += [parameter for parameter, (gradient, _) in pairs if gradient is None]
            chunk.sent = None
        return unused

    def retract(self) -> None:
        """Takes back all that it has sent."""
        self._sender.series.retract()
        self._previews = []
        self.begin()

    def take_previews(self) -> list[Preview]:
        """Either there is one for each chunk, or there are none."""
        previews, self._previews = self._previews, []
        return previews

    def _send(self, chunk: Chunk) -> list[tuple[Tensor | None, int]]:
        keys, gradients, dtypes, sent = [], [], [], []
        for each in chunk.parameters:
            gradient = each.tensor.grad
            sent.append((gradient, 0 if gradient is None else gradient._version))
            if gradient is None:
                continue
            if gradient.layout is not torch.strided:
                raise InvalidError(
                    f"the gradient of {each.name} is sparse; create its layer with sparse=False"
                )
            keys.append(each.key)
            gradients.append(gradient)
            dtypes.append(each.dtype)
        (arrays, events), weight = Host(gradients, dtypes).start_download(), self._weight
        preview = self._add_preview(chunk.parameters) if self.wants_previews else None

        def push(series: Series) -> None:
            series.push(keys, arrays, weight)
            if preview:
                pulled = [each.key for each in preview.parameters]
                preview.handles.append(series.preview(pulled, preview.arrays))

        self._sender.after(events, push)
        chunk.sent = sent
        return sent

    def _add_preview(self, parameters: list[Parameter]) -> Preview:
        # Backward still reads the weights, and the script may yet skip the step.
        tensors, dtypes = [each.tensor for each in parameters], [each.dtype for each in parameters]
        host = Host(tensors, dtypes, shares=False)
        self._previews.append(Preview(parameters, host, host.make_room(), []))
        return self._previews[-1]


def _is_as_sent(chunk: Chunk) -> bool:
    return chunk.sent is None or all(
        parameter.tensor.grad is gradient and (gradient is None or gradient._version == version)
        for parameter, (gradient, version) in zip(chunk.parameters, chunk.sent, strict=True)
    )
