"""Keeps copies of PEFT's adapters in a pool, in step with their parameters.

They cannot be read in place: PEFT interleaves the experts in B's columns, and mostly keeps both factors in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._config import Lora
from .._errors import Error
from .._experts import Experts
from .changes import stamp
from .weights import Layout
from .wrappers import lora_of

Choice = tuple[tuple[str, ...], ...]
"""For each wrapper, the adapters whose sum it adds."""


@dataclass
class _Copy:
    id: int
    state: list[object]


class Slots:
    def __init__(self, experts: Experts, layout: Layout, wrappers: Sequence[Any]) -> None:
        self._experts = experts
        self._layout = layout
        self._wrappers = wrappers
        # Going through torch's attribute lookup would take longer than the experts do.
        self._tables = [(wrapper.lora_A._modules, wrapper.lora_B._modules, wrapper) for wrapper in wrappers]
        self._copies: dict[Choice, _Copy] = {}
        self._known: list[tuple[str, ...]] = []

    def ids(self, choices: Sequence[Choice]) -> list[int]:
        """The slot of each choice, with its present values; -1 for one that adapts nothing here."""
        known = [tuple(names) for names, _, _ in self._tables]
        if known != self._known:
            self._known = known
            self._unload([choice for choice in self._copies if not self._state(choice)])
        return [self._id(choice, choices) for choice in choices]

    def refresh(self) -> None:
        """Copies again all that it holds, into the same slots."""
        for copy in self._copies.values():
            copy.state = []
        self.ids(list(self._copies))

    def clear(self) -> None:
        self._unload(list(self._copies))

    def _state(self, choice: Choice) -> list[object]:
        state: list[object] = []
        for (lora_a, lora_b, wrapper), names in zip(self._tables, choice, strict=True):
            for name in names:
                if name in lora_a:
                    a, b = lora_a[name]._parameters["weight"], lora_b[name]._parameters["weight"]
                    # PEFT may replace the whole table of scalings, or keep them as tensors that it writes to.
                    state += stamp(a), stamp(b), float(wrapper.scaling[name])
        return state

    def _id(self, choice: Choice, in_use: Sequence[Choice]) -> int:
        state = self._state(choice)
        if not state:
            return -1
        copy = self._copies.get(choice)
        if copy is None or copy.state != state:
            if copy is None and len(self._copies) == self._experts.max_adapters:
                self._unload([other for other in self._copies if other not in in_use][:1])
            copy = self._copies[choice] = _Copy(self._load(choice, copy.id if copy else None), state)
        return copy.id

    @torch.no_grad()
    def _load(self, choice: Choice, id: int | None) -> int:
        targets: dict[str, Lora] = {}
        for wrapper, names in zip(self._wrappers, choice, strict=True):
            if present := [name for name in names if name in wrapper.lora_A]:
                lora = lora_of(wrapper, present, self._layout.transposed)
                parts = self._layout.split(wrapper.parameter_name, lora.b)
                targets |= {target: Lora(lora.a, part, lora.scale) for target, part in parts.items()}
        try:
            return self._experts.load_adapter(targets, id=id)
        except Error as error:
            raise type(error)(f"adapter {', '.join(sorted(set().union(*choice)))}: {error}") from None

    def _unload(self, choices: Sequence[Choice]) -> None:
        for choice in choices:
            self._experts.unload_adapter(self._copies.pop(choice).id)
