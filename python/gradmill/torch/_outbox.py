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


class Sent(NamedTuple):
    """What a chunk's gradients were when it was sent."""

    used: list[Parameter]
    gradients: list[Tensor]
    versions: list[int]
    unused: list[Parameter]


@dataclass(eq=False, slots=True)
class Chunk:
    """Parameters whose gradients are sent in one call. It is made of whole buckets."""

    parameters: list[Parameter]
    sent: Sent | None = None


class Preview(NamedTuple):
    """The results of a chunk's keys, which come down before the commit."""

    parameters: list[Parameter]
    host: Host
    arrays: list[Array]
    # It has its one handle once the sender has made the call.
    handles: list[Handle]

    def upload(self, targets: list[Tensor] | None = None) -> None:
        """Waits for the results, and copies them to the parameters or to `targets`."""
        for handle in self.handles:
            handle.wait()
        self.host.upload(targets)


class Outbox:
    """The gradients of one pass. Between `begin` and `finish`, any chunk may be sent early."""

    def __init__(self, sender: Sender, weight: float) -> None:
        self._sender, self._weight = sender, weight
        self.chunks: list[Chunk] = []
        # Each parameter's chunk by its id, and how many gradients each chunk still waits for.
        self.chunk_of: dict[int, int] = {}
        self.missing: list[int] = []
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
        self.chunk_of = {
            id(each.tensor): index
            for index, chunk in enumerate(self.chunks)
            for each in chunk.parameters
        }
        self.begin()

    def begin(self) -> None:
        self.missing[:] = [len(chunk.parameters) for chunk in self.chunks]
        for chunk in self.chunks:
            chunk.sent = None

    def send_early(self, index: int, last: Tensor) -> None:
        """Backward has completed the gradients of a chunk, and that of `last` just now."""
        # The script's own hooks may yet change it, and under DDP their changes are averaged.
        if not self._has_resent and len(last._post_accumulate_grad_hooks) == 1:
            self._send(self.chunks[index])

    def finish(self, *, may_have_changed: bool) -> list[Parameter]:
        """Sends the rest. Returns the parameters that have no gradient on this worker.

        If a gradient `may_have_changed` since it was sent, and has, it sends them all again.
        """
        is_outdated = may_have_changed and not all(map(_is_as_sent, self.chunks))
        self._has_resent = is_outdated or min(self.missing, default=0) < 0
        if is_outdated:
            self.retract()
        unused = []
        for chunk in self.chunks:
            sent, chunk.sent = chunk.sent or self._send(chunk), None
            unused += sent.unused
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

    def _send(self, chunk: Chunk) -> Sent:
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
        chunk.sent = Sent(used, gradients, [each._version for each in gradients], unused)
        return chunk.sent

    def _add_preview(self, parameters: list[Parameter]) -> Preview:
        # Backward still reads the weights, and the script may yet skip the step.
        tensors, dtypes = [each.tensor for each in parameters], [each.dtype for each in parameters]
        host = Host(tensors, dtypes, shares=False)
        self._previews.append(Preview(parameters, host, host.make_room(), []))
        return self._previews[-1]


def _is_as_sent(chunk: Chunk) -> bool:
    if (sent := chunk.sent) is None:
        return True
    triples = zip(sent.used, sent.gradients, sent.versions, strict=True)
    return all(each.tensor.grad is None for each in sent.unused) and all(
        each.tensor.grad is gradient and gradient._version == version
        for each, gradient, version in triples
    )
