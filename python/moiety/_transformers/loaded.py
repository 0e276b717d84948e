"""The model that `load_model` returns: transformers' own class, with a `Layer` for each MoE block."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .. import _handles
from .._config import Columns, GateUp, Orientation
from .._errors import InvalidArgumentError, UnsupportedError
from .._files import Source, layout_to_native
from .._layer import Layer
from .adapter_files import read_adapter
from .compiling import module_forward
from .dense_adapters import DenseAdapters
from .names import BASE, check_count, token_ids
from .selection import Selection


class LoadedBlock(torch.nn.Module):
    def __init__(self, layer: Layer, selection: Selection, returns_pair: bool) -> None:
        super().__init__()
        self.layer = layer
        self._selection = selection
        self._returns_pair = returns_pair
        self._device = torch.device(layer.device)
        self._handle = _handles.handle_for(self)

    def extra_repr(self) -> str:
        return repr(self.layer)

    def forward(self, hidden_states: Any) -> Any:
        if hidden_states.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                "a model from moiety.load_model has no backward pass; to train, use transformers and moiety.accelerate"
            )
        if torch.compiler.is_compiling():
            output = module_forward(self._handle, hidden_states, [], True)
        else:
            output = self.run_untraced(hidden_states)
        return (output, None) if self._returns_pair else output

    def run_untraced(self, x: Any, adapted: bool = True) -> Any:
        selection = self._selection
        name = selection.for_all() if adapted else BASE
        if name is None:
            ids = tuple(map(selection.ids.__getitem__, selection.for_each(len(x))))
            adapter_ids = token_ids(ids, x.numel() // x.shape[-1], self._device)
        else:
            adapter_ids = selection.ids[name]
        if x.device == self._device:
            return self.layer(x, adapter_ids)
        return self.layer(x.to(self._device), adapter_ids).to(x.device)


class LoadedModel(torch.nn.Module):
    """Goes before the transformers class among the bases of the model's."""

    def _adopt(
        self, selection: Selection, layers_path: str, layers: Mapping[int, Layer], dense_adapters: DenseAdapters
    ) -> None:
        self._selection, self._layers, self._dense_adapters = selection, list(layers.values()), dense_adapters
        self._layers_path, self._moe_layers = layers_path, layers

    def _check_loaded(self, names: Sequence[str], argument: str) -> None:
        if unknown := [name for name in names if not isinstance(name, str) or name not in self._selection.ids]:
            raise InvalidArgumentError(f"{argument}: no adapter is called {unknown[0]!r}; there are {self.adapters}")

    def _run_with(self, names: Sequence[str], generating: bool, method: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(names, str) or len(names) == 0:
            raise InvalidArgumentError(f"adapter_names: expected a list with a name for each sequence, got {names!r}")
        self._check_loaded(names, "adapter_names")
        inputs = [*arguments[:1], *(keywords.get(name) for name in ("inputs", "input_ids", "inputs_embeds"))]
        check_count(len(names), next((len(tensor) for tensor in inputs if tensor is not None), len(names)))
        self._selection.change(names=list(names), generating=generating)
        try:
            return method(*arguments, **keywords)
        finally:
            self._selection.change(names=None, generating=False)

    @staticmethod
    def _forward_over(original: Any) -> Any:
        """The model's `forward`. It keeps the signature of transformers' own, which `generate` reads."""

        @functools.wraps(original)
        def forward(model: Any, *arguments: Any, adapter_names: Sequence[str] | None = None, **keywords: Any) -> Any:
            if keywords.get("output_router_logits"):
                raise UnsupportedError("output_router_logits: a model from moiety.load_model gives none")
            if adapter_names is None:
                return original(model, *arguments, **keywords)
            return model._run_with(adapter_names, False, functools.partial(original, model), *arguments, **keywords)

        return forward

    def generate(self, *arguments: Any, adapter_names: Sequence[str] | None = None, **keywords: Any) -> Any:
        if adapter_names is None:
            return super().generate(*arguments, **keywords)
        return self._run_with(adapter_names, True, super().generate, *arguments, **keywords)

    @property
    def adapters(self) -> list[str]:
        return [name for name in self._selection.ids if name != BASE]

    @torch.compiler.disable
    def load_adapter(
        self,
        source: Source,
        adapter_name: str,
        *,
        revision: str | None = None,
        subfolder: str = "",
        orientation: Orientation | None = None,
        columns: Columns | None = None,
        gate_up: GateUp | None = None,
    ) -> None:
        """Loads a PEFT folder or a hub name, in place of any adapter of that name. A bad file changes nothing."""
        if not isinstance(adapter_name, str) or adapter_name in ("", BASE):
            raise InvalidArgumentError(f"adapter_name: it cannot be {adapter_name!r}")
        layout = layout_to_native(orientation, columns, gate_up)
        files = read_adapter(self, self._layers_path, self._moe_layers, source, revision, subfolder, layout)

        ids = self._selection.ids
        id = ids.get(adapter_name, min(set(range(len(ids))) - set(ids.values())))
        if id >= self._layers[0].max_adapters:
            raise InvalidArgumentError(f"all {id} adapter slots are full: delete an adapter, or raise max_adapters")
        self._dense_adapters.assign(adapter_name, self._dense_adapters.stage(files))
        ids[adapter_name] = id
        try:
            for layer, part in zip(self._layers, files.parts, strict=True):
                layer.load_adapter(part, id=id)
        except BaseException:  # out of memory, say: no adapter is better than half of one
            self.delete_adapter(adapter_name)
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # PEFT sets it once it has added its layers, and has passed over the experts
            self._dense_adapters.discard_foreign(value)
            raise UnsupportedError("PEFT cannot reach the experts of a model from moiety.load_model; use load_adapter")
        super().__setattr__(name, value)

    def add_adapter(self, *arguments: object, **keywords: object) -> None:
        raise UnsupportedError("a model from moiety.load_model takes adapters from files alone; use load_adapter")

    @torch.compiler.disable
    def delete_adapter(self, adapter_name: str) -> None:
        self._check_loaded([adapter_name], "adapter_name")
        if adapter_name == BASE:
            raise InvalidArgumentError(f"adapter_name: {BASE!r} is no adapter")
        if self._selection.active == adapter_name:
            self._selection.active = BASE
        id = self._selection.ids.pop(adapter_name)
        self._dense_adapters.assign(adapter_name, None)
        for layer in self._layers:
            if id in layer.adapters:
                layer.unload_adapter(id)

    def set_adapter(self, adapter_name: str) -> None:
        """Chooses the adapter for calls without `adapter_names`; "__base__" for none."""
        self._check_loaded([adapter_name], "adapter_name")
        self._selection.change(active=adapter_name)

    def active_adapters(self) -> list[str]:
        return [name for name in self.adapters if name == self._selection.active]

    def disable_adapters(self) -> None:
        self._selection.change(enabled=False)

    def enable_adapters(self) -> None:
        self._selection.change(enabled=True)

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        was_enabled = self._selection.enabled
        self.disable_adapters()
        try:
            yield
        finally:
            self._selection.change(enabled=was_enabled)

    def _apply(self, change: Any, *arguments: Any, **keywords: Any) -> Any:
        before = torch.empty(0, dtype=self.dtype, device=self.device)
        after = change(before)
        if (after.dtype, after.device) != (before.dtype, before.device):
            raise UnsupportedError("a model from moiety.load_model cannot be moved or cast; pass it device and dtype")
        return super()._apply(change, *arguments, **keywords)

    def save_pretrained(self, *arguments: object, **keywords: object) -> None:
        raise UnsupportedError("a model from moiety.load_model cannot be saved: its MoE blocks are not parameters")
