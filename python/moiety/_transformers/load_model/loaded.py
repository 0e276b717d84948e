"""The model that `load_model` returns: transformers' own class, with moiety's layers in it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ..._config import Columns, GateUp, Orientation, PairOrder
from ..._errors import AssumptionWarning, BadFileError, InvalidArgumentError, UnsupportedError
from ..._files import Source, adapter_folder, layout_to_native
from ..common.names import BASE, check_count, check_list
from ..turns.adoption import adopt
from ..turns.entries import Entry
from ..turns.turn import Use, runs_around_compiled_code
from .adapter_files import read_adapter
from .adapter_tensors import from_model, from_state_dict
from .dense_adapters import DenseAdapters
from .held_adapters import HeldReader
from .outline import Outline
from .selection import Selection
from .store import AdapterStore, Limits


def _loss_of_any_head(logits: Any, labels: Any, vocab_size: int, *others: Any, **keywords: Any) -> Any:
    """An adapter's own head may have another size than the config's."""
    return ForCausalLMLoss(logits, labels, logits.shape[-1], *others, **keywords)


class LoadedModel(torch.nn.Module):
    """A mixin for the transformers class. It replaces that class's methods for adapters."""

    def _adopt(self, selection: Selection, outline: Outline, layers: list[Any], limits: Limits, threads: int) -> None:
        self._selection, self._outline, self._layers = selection, outline, layers
        self._dense_adapters = DenseAdapters(self, outline, selection, layers[0].max_adapters, threads)
        self._held_reader = HeldReader(outline, layers, self.dtype)
        self._store = AdapterStore(selection, layers, self._dense_adapters, limits, self.device.type == "cpu")
        if LOSS_MAPPING.get(self.loss_type) is ForCausalLMLoss:
            self.loss_function = _loss_of_any_head
        selection.turn.is_loaded = True
        adopt(self, selection.turn)
        Entry.of(self).takes_names = True
        for layer in self._layers:
            selection.turn.uses_layer(layer, torch.device(layer.device))
        for parameter in self.parameters():
            selection.turn.uses_device(parameter.device)

    @torch.compiler.disable
    def _take_names(self, names: Sequence[str], generating: bool, arguments: Any, keywords: dict[str, Any]) -> None:
        check_list(names)
        for name in names:
            self._selection.check(name, "adapter_names")
        inputs = [*arguments[:1], *(keywords.get(name) for name in ("inputs", "input_ids", "inputs_embeds"))]
        check_count(len(names), next((len(tensor) for tensor in inputs if tensor is not None), len(names)))
        self._selection.turn.local.set_names(names, copies=None if generating else 1)
        self._store.bring_in(names if self._selection.enabled else ())

    @runs_around_compiled_code
    def _run_with(self, names: Sequence[str], generating: bool, method: Any, *arguments: Any, **keywords: Any) -> Any:
        @runs_around_compiled_code
        def run() -> Any:
            self._take_names(names, generating, arguments, keywords)
            return method(*arguments, **keywords)

        return self._selection.turn.run(Use.CALL, run, named=True)

    @staticmethod
    def _forward_over(original: Any) -> Any:
        """The model's `forward`. It keeps the signature of transformers' own, which `generate` reads."""

        @functools.wraps(original)
        @runs_around_compiled_code
        def forward(model: Any, *arguments: Any, adapter_names: Sequence[str] | None = None, **keywords: Any) -> Any:
            if keywords.get("output_router_logits"):
                raise UnsupportedError("output_router_logits: a model from moiety.load_model gives none")
            if adapter_names is None:
                return model._moiety_entry.enter(functools.partial(original, model), *arguments, **keywords)
            return model._run_with(adapter_names, False, functools.partial(original, model), *arguments, **keywords)

        return forward

    def generate(self, *arguments: Any, adapter_names: Sequence[str] | None = None, **keywords: Any) -> Any:
        if not hasattr(super(), "generate"):
            raise UnsupportedError(f"generate: the checkpoint is a {type(self).__name__}, which has no head for that")
        if adapter_names is None:
            return super().generate(*arguments, **keywords)
        return self._run_with(adapter_names, True, super().generate, *arguments, **keywords)

    def _beam_search(self, *arguments: Any, **keywords: Any) -> Any:
        """transformers takes the size of the logits from the config, and an adapter's own head may have another."""
        selection, dense, config = self._selection, self._dense_adapters, self.config.get_text_config()
        if self._outline.head is None:
            return super()._beam_search(*arguments, **keywords)
        names = selection.turn.local.names or () if (name := selection.for_all_rows()) is None else [name]
        size, usual = max(dense.head_size(selection.find(it).key) for it in names), config.vocab_size
        try:
            config.vocab_size = usual if size == dense.head_size(None) else size
            return super()._beam_search(*arguments, **keywords)
        finally:
            config.vocab_size = usual

    @property
    def adapters(self) -> list[str]:
        return self._selection.known()

    @property
    def resident_adapters(self) -> list[str]:
        return [name for name in self.adapters if name in self._selection.adapters]

    @torch.compiler.disable
    def load_adapter(
        self,
        source: Source | Mapping[str, Any] | torch.nn.Module,
        adapter_name: str,
        *,
        config: object = None,
        revision: str | None = None,
        subfolder: str = "",
        orientation: Orientation | None = None,
        columns: Columns | None = None,
        gate_up: GateUp | None = None,
        pair_order: PairOrder | None = None,
    ) -> None:
        """Loads an adapter, in place of any of that name. If it fails, the old one stays.

        It is a PEFT folder, a hub name, a state dict with its `config`, or a PEFT model, which gives its adapter of
        that name or else its active one.
        """
        if not isinstance(adapter_name, str) or adapter_name in ("", BASE):
            raise InvalidArgumentError(f"adapter_name: it cannot be {adapter_name!r}")
        if config is not None and not isinstance(source, Mapping):
            raise InvalidArgumentError("config: only a state dict takes one")
        if isinstance(source, Mapping | torch.nn.Module):
            if revision or subfolder or orientation or columns or gate_up or pair_order:
                raise InvalidArgumentError("revision, subfolder and the options for a layout apply to files alone")
            self._load_from_memory(source, adapter_name, config)
            return
        layout = layout_to_native(orientation, columns, gate_up, pair_order)
        files = read_adapter(self._outline, self._layers, adapter_folder(source, revision, subfolder), layout)
        for note in files.notes:
            warnings.warn(note, AssumptionWarning, stacklevel=3)  # past the wrapper of torch.compiler.disable
        self._store.load(adapter_name, files)

    @torch.no_grad()
    def _load_from_memory(self, source: Any, name: str, config: object) -> None:
        if isinstance(source, Mapping):
            held = from_state_dict(source, config)
        else:
            embeddings = self._outline.embeddings
            held = from_model(source, name, None if embeddings is None else len(embeddings.weight))
        try:
            self._store.load(name, self._held_reader.read(held))
        except BadFileError as error:  # from the checks that files pass too
            raise InvalidArgumentError(*error.args) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # PEFT is wrapping the model, and has added layers but skipped the experts
            self._store.change(self._dense_adapters.take_new_layers)
            raise UnsupportedError("PEFT cannot reach the experts of a model from moiety.load_model; use load_adapter")
        super().__setattr__(name, value)

    def add_adapter(self, *arguments: object, **keywords: object) -> None:
        raise UnsupportedError("a model from moiety.load_model makes no adapters of its own; use load_adapter")

    @torch.compiler.disable
    def delete_adapter(self, adapter_name: str) -> None:
        if adapter_name == BASE:
            raise InvalidArgumentError(f"adapter_name: {BASE!r} is no adapter")
        self._store.delete(adapter_name)

    def set_adapter(self, adapter_name: str) -> None:
        """Chooses the adapter for calls without `adapter_names`; "__base__" for none."""
        self._selection.check(adapter_name, "adapter_name")
        self._selection.active = adapter_name

    def active_adapters(self) -> list[str]:
        return [name for name in self.adapters if name == self._selection.active]

    def disable_adapters(self) -> None:
        self._selection.enabled = False

    def enable_adapters(self) -> None:
        self._selection.enabled = True

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        was_enabled = self._selection.enabled
        self.disable_adapters()
        try:
            yield
        finally:
            self._selection.enabled = was_enabled

    def _apply(self, change: Any, *arguments: Any, **keywords: Any) -> Any:
        before = torch.empty(0, dtype=self.dtype, device=self.device)
        after = change(before)
        if (after.dtype, after.device) != (before.dtype, before.device):
            raise UnsupportedError("a model from moiety.load_model cannot be moved or cast; pass it device and dtype")
        return super()._apply(change, *arguments, **keywords)

    def resize_token_embeddings(self, *arguments: object, **keywords: object) -> None:
        """Adapters would go on applying to the modules that this replaces."""
        raise UnsupportedError(
            "a model from moiety.load_model keeps its embeddings and head; an adapter brings its own, of any size"
        )

    set_input_embeddings = set_output_embeddings = resize_token_embeddings

    def save_pretrained(self, *arguments: object, **keywords: object) -> None:
        raise UnsupportedError("a model from moiety.load_model cannot be saved: its MoE blocks are not parameters")
