"""What continuous batching needs to know of a model's adapters. All but `check` need the model's turn."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any, Protocol

import torch

from ...._errors import InvalidArgumentError, UnsupportedError
from ...common.names import BASE
from ...common.peft_layers import is_peft_layer
from ..entries import Entry
from ..turn import Turn


class Catalog(Protocol):
    def check(self, name: str) -> None:
        """Raises unless a request can have this adapter."""

    def check_mixable(self) -> None:
        """Raises unless the model is in a state to mix adapters."""

    def fit(self, names: Collection[str]) -> bool:
        """Whether one step can use them all."""

    def bring_in(self, names: Collection[str]) -> None:
        """Makes them ready for the present call."""

    def version(self, name: str) -> Hashable:
        """It differs once the adapter has other values."""


def checksum(tensor: Any) -> Any:
    """Of its bits. A plain sum would miss a permutation, and in 32 bits also a doubling or a change of all signs."""
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    matrix = torch.atleast_2d(bits).flatten(1)
    sums = torch.cat([matrix.sum(axis, dtype=torch.int64) for axis in (0, 1)])
    return (sums * torch.arange(1, len(sums) + 1, device=sums.device).square()).sum()


class PeftCatalog:
    """For a model from `accelerate`."""

    def __init__(self, model: Any, turn: Turn) -> None:
        self._model, self._turn = model, turn
        self._changes: int | None = None

    def _look_again(self) -> None:
        if self._changes != self._turn.changes:
            modules = list(self._turn.modules)
            self._layers = list(filter(is_peft_layer, modules))
            self._slots = min(Entry.of(module).max_adapters for module in modules)
            self._changes = self._turn.changes

    def check(self, name: str) -> None:
        configs = getattr(self._model, "peft_config", {})
        if name != BASE and name not in configs:
            raise InvalidArgumentError(f"no adapter is called {name!r}; there are {list(configs)}")
        if name != BASE and (configs[name].peft_type != "LORA" or getattr(configs[name], "alora_invocation_tokens", 0)):
            raise UnsupportedError(f"{name!r} is not a LoRA adapter that applies to every token")

    def check_mixable(self) -> None:
        self._look_again()
        if any(vars(layer).get("merged_adapters") for layer in self._layers):
            raise InvalidArgumentError("an adapter is merged; call unmerge_adapter first")

    def fit(self, names: Collection[str]) -> bool:
        self._look_again()
        return len(set(names) - {BASE}) <= self._slots

    def bring_in(self, names: Collection[str]) -> None:
        """Each layer copies what it needs."""

    def version(self, name: str) -> Hashable:
        """A write through `.data`, NumPy or a collective leaves no trace, so this reads each parameter."""
        self._look_again()
        sums: list[Any] = []
        scales = []
        for layer in self._layers:
            scales.append(float(vars(layer).get("scaling", {}).get(name, 0)))
            for table in layer._modules.values():
                if isinstance(table, torch.nn.ModuleDict | torch.nn.ParameterDict) and name in table:
                    sums += map(checksum, [table[name]] if torch.is_tensor(table[name]) else table[name].parameters())
        device = self._model.device
        return self._turn.changes, *scales, *(torch.stack([it.to(device) for it in sums]).tolist() if sums else ())
