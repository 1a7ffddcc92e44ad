"""Implements `optimizer.state` for an optimizer that runs on the servers.

A parameter's entry is fetched when the script first looks at it. The entry is then *checked out*,
and the script may read and change it as in plain PyTorch. The next commit writes back the entries
that have changed, and forgets all fetched entries. The servers keep a parameter's state as a list
of tensors, called *slots* here.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidError
from .._native import Series, checksums
from . import _rules
from ._memory import Host, as_array, real, wide
from ._model import Parameter
from ._sender import Sender

Entry = dict[str, Any]

# PyTorch's Adagrad starts its sums at this setting. The servers start them at zero, and add the
# setting whenever they use them.
_OFFSET = "initial_accumulator_value"


class ServerState(MutableMapping[Tensor, Entry]):
    """Maps each parameter to its state. As in PyTorch, a missing entry is created on first use."""

    def __init__(self, sender: Sender, optimizer: torch.optim.Optimizer) -> None:
        self._sender, self._optimizer = sender, weakref.ref(optimizer)
        # The parameters whose state is on the servers.
        self._served: dict[Tensor, Parameter] = {}
        # The entries that are checked out, and the entries of parameters that have no key.
        self._entries: dict[Tensor, Entry] = {}
        # For each checked-out entry, its summary when it was fetched, or None if the script has
        # replaced the entry.
        self._checked_out: dict[Tensor, object] = {}
        # Items that the script has added to an entry, which the servers do not store.
        self._extras: dict[Tensor, Entry] = {}
        # Tensors from forgotten entries that the script may still hold, so that edits to them can
        # be detected: the parameter, a weak reference to the tensor, and its version counter.
        self._outdated: list[tuple[Tensor, weakref.ref[Tensor], int]] = []

    def __getitem__(self, tensor: Tensor) -> Entry:
        self._check_out([tensor])
        return self._entries.setdefault(tensor, {})

    def __setitem__(self, tensor: Tensor, entry: Entry) -> None:
        self._entries[tensor] = entry
        self._note_replaced([tensor])

    def __delitem__(self, tensor: Tensor) -> None:
        self._check_out([tensor])
        del self._entries[tensor]

    def __contains__(self, tensor: Any) -> bool:
        self._check_out([tensor])
        return tensor in self._entries

    def __iter__(self) -> Iterator[Tensor]:
        self._check_out(self._served)
        return iter(list(self._entries))

    def __len__(self) -> int:
        self._check_out(self._served)
        return len(self._entries)

    def get(self, tensor: Tensor, default: Any = None) -> Any:
        return self[tensor] if tensor in self else default  # noqa: SIM401

    def pop(self, tensor: Tensor, *default: Any) -> Any:
        self._check_out([tensor])
        return self._entries.pop(tensor, *default)

    def setdefault(self, tensor: Tensor, default: Entry) -> Entry:
        self._check_out([tensor])
        return self._entries.setdefault(tensor, default)

    def clear(self) -> None:
        self.replace({})

    def copy(self) -> defaultdict[Tensor, Entry]:
        return defaultdict(dict, self.items())

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

    def __repr__(self) -> str:
        return repr(dict(self.items()))

    def replace(self, entries: Mapping[Tensor, Entry]) -> None:
        """Replaces all entries. The next commit writes them to the servers."""
        self._entries = dict(entries.items())
        self._note_replaced(self._served)

    def detach(self, *, fetches: bool) -> None:
        """Stops using the servers. With `fetches`, the entries that they hold are kept here."""
        if fetches:
            self._check_out(self._served)
        self._served, self._checked_out, self._outdated = {}, {}, []

    def serve(self, parameters: list[Parameter]) -> None:
        """Records that `parameters` have new keys, for which the servers have no state yet."""
        self._served.update((each.tensor, each) for each in parameters)
        groups = self._groups()
        for tensor in (each.tensor for each in parameters):
            self._checked_out.pop(tensor, None)
            if _is_initial(self._entries.get(tensor, {}), groups[tensor]):
                self._entries.pop(tensor, None)
            else:
                self._note_replaced([tensor])

    def write_edits(self, series: Series) -> bool:
        """Sends the edited entries for the open step to start from. Returns True if any exist."""
        self._refuse_outdated_edits()
        if not self._checked_out:
            return False
        groups = self._groups()
        tensors = [each for each in self._checked_out if each in groups]
        summaries = self._summaries(tensors)
        edited = [each for each in tensors if summaries[each] != self._checked_out[each]]
        for tensor in edited:
            parameter = self._served[tensor]
            slots, steps = self._to_slots(parameter, self._entries.get(tensor, {}), groups[tensor])
            series.write_state([parameter.key], [as_array(slots)], [steps])
        return bool(edited)

    def check_in(self) -> None:
        """Forgets the checked-out entries, because the servers have the current state again."""
        groups = self._groups() if self._checked_out else {}
        for tensor in self._checked_out:
            ours = {"step", *self._names(groups[tensor])} if tensor in groups else set()
            entry = self._entries.pop(tensor, {})
            self._outdated += [
                (tensor, weakref.ref(value), value._version)
                for name, value in entry.items()
                if name in ours and isinstance(value, Tensor) and not value.is_inference()
            ]
            if extras := {name: value for name, value in entry.items() if name not in ours}:
                self._extras[tensor] = extras
        self._checked_out = {}

    def _refuse_outdated_edits(self) -> None:
        """Raises if the script has edited a state tensor that it fetched before the last step.

        In plain PyTorch such an edit would take effect, but here the tensor is an outdated copy.
        """
        known, self._outdated, edited = self._outdated, [], None
        for tensor, reference, version in known:
            if (value := reference()) is not None:
                self._outdated.append((tensor, reference, value._version))
                is_replaced = self._checked_out.get(tensor, ()) is None
                edited = tensor if value._version != version and not is_replaced else edited
        if edited is not None:
            raise InvalidError(
                f"the optimizer's state of {self._served[edited].name} was edited in a tensor from "
                "before the last step; look it up again in optimizer.state, or edit a copy"
            )

    def _note_replaced(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor in self._served:
                self._checked_out[tensor] = None
                self._extras.pop(tensor, None)

    def _check_out(self, tensors: Iterable[Tensor]) -> None:
        """Fetches the entries of those `tensors` that are served and not checked out yet."""
        wanted = [
            each for each in tensors if each in self._served and each not in self._checked_out
        ]
        if not wanted:
            return
        groups = self._groups()
        parameters = [self._served[each] for each in wanted if each in groups]
        rooms = [self._room(each, groups[each.tensor]) for each in parameters]
        try:
            found = self._sender.series.read_state(
                [each.key for each in parameters], list(map(as_array, rooms))
            )
        except InvalidError as error:
            raise InvalidError(f"the optimizer's state is on the servers, but {error}") from error
        for parameter, room, (steps, slots) in zip(parameters, rooms, found, strict=True):
            tensor = parameter.tensor
            room[slots:] = 0
            entry = self._from_slots(tensor, room, steps if slots else 0, groups[tensor])
            if entry := entry | self._extras.pop(tensor, {}):
                self._entries[tensor] = entry
        self._checked_out |= self._summaries([each.tensor for each in parameters])

    def _room(self, parameter: Parameter, group: _rules.Group) -> Tensor:
        """Allocates zeroed host memory for all slots of a parameter."""
        shape = len(self._names(group)), *real(parameter.tensor).shape
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=wide(parameter.dtype), device="cpu")

    def _from_slots(self, tensor: Tensor, slots: Tensor, steps: int, group: _rules.Group) -> Entry:
        """Converts the servers' slots and count of steps to an entry in PyTorch's form."""
        if not steps and _OFFSET not in group:
            return {}
        entry: Entry = {}
        if not isinstance(self._optimizer(), torch.optim.SGD):
            entry["step"] = torch.tensor(float(steps), device="cpu")
        for name, slot in zip(self._names(group), slots, strict=True):
            if name is not None:
                # Give each tensor its own memory, as formats such as safetensors require.
                value = (slot + group[_OFFSET] if _OFFSET in group else slot.clone()).to(
                    tensor.device
                )
                entry[name] = torch.view_as_complex(value) if tensor.is_complex() else value
        return entry

    def _to_slots(
        self, parameter: Parameter, entry: Entry, group: _rules.Group
    ) -> tuple[Tensor, int | None]:
        """Converts an entry to slots and a count of steps, which is None for a fresh start."""
        slots, names = self._room(parameter, group), self._names(group)
        given = [(slot, name) for slot, name in zip(slots, names, strict=True) if name is not None]
        if all(entry.get(name) is None for _, name in given):
            return slots[:0], None
        for slot, name in given:
            if (value := entry.get(name)) is not None:
                if not isinstance(value, Tensor) or value.shape != parameter.tensor.shape:
                    raise InvalidError(f"the {name} of {parameter.name} does not have its shape")
                slot.copy_(real(value.detach())).sub_(group.get(_OFFSET, 0))
        return slots, max(int(entry.get("step", 1)), 0)

    def _summaries(self, tensors: list[Tensor]) -> dict[Tensor, object]:
        """Returns a summary of each tensor's entry, which changes whenever the entry is edited."""
        entries = {each: self._entries.get(each, {}) for each in tensors}
        found = [
            (tensor, name, value)
            for tensor, entry in entries.items()
            for name, value in entry.items()
            if isinstance(value, Tensor) and value.shape == tensor.shape
        ]
        dtypes = [wide(self._served[tensor].dtype) for tensor, _, _ in found]
        sums = checksums(Host([value for _, _, value in found], dtypes).download())
        summaries = {each: {"step": float(entry.get("step", 0))} for each, entry in entries.items()}
        for (tensor, name, _), checksum in zip(found, sums, strict=True):
            summaries[tensor][name] = checksum
        return dict(summaries)

    def _names(self, group: _rules.Group) -> list[str | None]:
        optimizer = self._optimizer()
        return [] if optimizer is None else _rules.state_names(optimizer, group)

    def _groups(self) -> dict[Tensor, _rules.Group]:
        groups = getattr(self._optimizer(), "param_groups", [])
        return {tensor: group for group in groups for tensor in group["params"]}


def _is_initial(entry: Entry, group: _rules.Group) -> bool:
    """Returns whether an entry is empty, or is the initial one that Adagrad starts with."""
    if entry.keys() != {"step", "sum"}:
        return not entry
    return not entry["step"] and bool(real(entry["sum"]).eq(group.get(_OFFSET, 0)).all())
