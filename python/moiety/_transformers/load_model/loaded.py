"""The model that `load_model` returns: transformers' own class, with moiety's layers in it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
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
from .new_adapters import new_adapter
from .outline import Outline
from .peft_form import peft_form
from .saving import folder_name, write_adapter, write_parameters
from .selection import Selection
from .store import AdapterStore, Limits
from .trainable import PREFIX


def _loss_of_any_head(logits: Any, labels: Any, vocab_size: int, *others: Any, **keywords: Any) -> Any:
    """An adapter's own head may have another size than the config's."""
    return ForCausalLMLoss(logits, labels, logits.shape[-1], *others, **keywords)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or name in ("", BASE):
        raise InvalidArgumentError(f"adapter_name: it cannot be {name!r}")


def _check_head_was_called(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
    """A `forward` with a fused loss reads the head's weight directly. It gives no logits, or has TRL's flag."""
    selection = model._selection
    if not (keywords.get("fused_lm_head") or getattr(output, "logits", ()) is None) or not selection.enabled:
        return
    for name in dict.fromkeys(keywords.get("adapter_names") or selection.turn.local.names or [selection.active]):
        if model._dense_adapters.adapts_head(selection.find(name).key):
            raise UnsupportedError(
                f"adapter {name!r} covers the model's head, but a fused loss, such as TRL's or Liger's, reads the "
                "head's weight directly, so that part would neither apply nor train; leave lm_head out of "
                "target_modules, or use transformers' own loss"
            )


class LoadedModel(torch.nn.Module):
    """A mixin for the transformers class. It replaces that class's methods for adapters."""

    _base_name: str  # the folder or hub name that it was loaded by

    def _adopt(self, selection: Selection, outline: Outline, layers: list[Any], limits: Limits, threads: int) -> None:
        self._selection, self._outline, self._layers = selection, outline, layers
        self._dense_adapters = DenseAdapters(self, outline, selection, layers[0].max_adapters, threads)
        self._held_reader = HeldReader(outline, layers, self.dtype)
        by_path = dict(zip(outline.stacks, layers, strict=True))
        self._store = AdapterStore(self, selection, by_path, self._dense_adapters, limits)
        if LOSS_MAPPING.get(self.loss_type) is ForCausalLMLoss:
            self.loss_function = _loss_of_any_head
        self.base_model.register_forward_pre_hook(selection.before_decoder, with_kwargs=True)
        self.register_forward_hook(_check_head_was_called, with_kwargs=True)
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
        is_trainable: bool = False,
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
        that name or else its active one. With `is_trainable` its factors become parameters of this model.
        """
        _check_name(adapter_name)
        if config is not None and not isinstance(source, Mapping):
            raise InvalidArgumentError("config: only a state dict takes one")
        if isinstance(source, Mapping | torch.nn.Module):
            if revision or subfolder or orientation or columns or gate_up or pair_order:
                raise InvalidArgumentError("revision, subfolder and the options for a layout apply to files alone")
            self._load_from_memory(source, adapter_name, config, is_trainable)
            return
        layout = layout_to_native(orientation, columns, gate_up, pair_order)
        folder = adapter_folder(source, revision, subfolder)
        files = read_adapter(self._outline, self._layers, folder, layout, is_trainable)
        for note in files.notes:
            warnings.warn(note, AssumptionWarning, stacklevel=3)  # past the wrapper of torch.compiler.disable
        self._store.load(adapter_name, files)

    @torch.no_grad()
    def _load_from_memory(self, source: Any, name: str, config: object, is_trainable: bool) -> None:
        if isinstance(source, Mapping):
            held = from_state_dict(source, config)
        else:
            embeddings = self._outline.embeddings
            held = from_model(source, name, None if embeddings is None else len(embeddings.weight))
        try:
            self._store.load(name, self._held_reader.read(held, is_trainable))
        except BadFileError as error:  # from the checks that files pass too
            raise InvalidArgumentError(*error.args) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # PEFT is wrapping the model, and has added layers but skipped the experts
            self._store.change(self._dense_adapters.take_new_layers)
            for adapter in self._selection.trainable.values():  # which it has frozen too
                adapter.requires_grad_(True)
            raise UnsupportedError(
                "PEFT cannot reach the experts of a model from moiety.load_model; use load_adapter or add_adapter"
            )
        super().__setattr__(name, value)

    @torch.compiler.disable
    def add_adapter(self, adapter_config: object, adapter_name: str = "default") -> None:
        """Makes a new adapter of a `peft.LoraConfig`, whose factors are parameters of this model. It is not chosen."""
        _check_name(adapter_name)
        if adapter_name in self.adapters:
            raise InvalidArgumentError(f"adapter_name: there is an adapter {adapter_name!r} already")
        held, config = new_adapter(adapter_config, self._outline, self)
        with torch.no_grad():
            files = self._held_reader.read(held, is_trainable=True)
        files.path, files.made_from = Path("adapter_config"), config
        self._store.load(adapter_name, files)
        self._selection.trainable[adapter_name].requires_grad_(not config.inference_mode)

    def _peft_form(self, name: str) -> tuple[dict[str, Any], Any]:
        self._selection.check(name, "adapter_name")
        if name not in self._selection.trainable:
            raise InvalidArgumentError(
                f"adapter_name: only a trainable adapter can be saved, and {name!r} is none; load it with is_trainable"
            )
        return peft_form(self._selection.trainable[name], self._outline, self._base_name)

    @torch.compiler.disable
    def save_adapter(self, folder: Source, adapter_name: str = "default") -> None:
        """Saves a trainable adapter as PEFT does, in place of any in that folder. If it fails, the old one stays."""
        form = self._selection.turn.run(Use.HOLD, functools.partial(self._peft_form, adapter_name))
        write_adapter(Path(folder).expanduser(), *form)

    @torch.compiler.disable
    def delete_adapter(self, adapter_name: str) -> None:
        if adapter_name == BASE:
            raise InvalidArgumentError(f"adapter_name: {BASE!r} is no adapter")
        self._store.delete(adapter_name)

    def set_adapter(self, adapter_name: str) -> None:
        """Chooses the adapter for calls without `adapter_names`; "__base__" for none."""
        self._selection.check(adapter_name, "adapter_name")
        self._selection.active, self._selection.was_chosen = adapter_name, True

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

    def _replicate_for_data_parallel(self) -> None:
        raise UnsupportedError(
            "a model from moiety.load_model cannot be copied, as DataParallel would; run a process for each GPU, or "
            "set CUDA_VISIBLE_DEVICES to one"
        )

    def save_pretrained(self, save_directory: Source, is_main_process: bool = True, state_dict: None = None) -> None:
        """Saves the trainable adapters, and their parameters for a `Trainer` to resume from. No base weight is saved.

        A lone adapter, or one called "default", lies in the folder itself, and any other in a folder of its name.
        """
        names, folder = list(self._selection.trainable), Path(save_directory).expanduser()
        if not names:
            raise UnsupportedError("a model from moiety.load_model cannot be saved, but only its trainable adapters")
        if state_dict is not None:
            raise UnsupportedError("state_dict: a model from moiety.load_model saves only its own values")
        parameters = {}
        for name, parameter in self.named_parameters():
            if name.startswith(f"{PREFIX}."):
                parameters[name] = parameter.detach()
            elif parameter.requires_grad:
                raise UnsupportedError(f"{name} requires grad, but would not be saved: only adapters are")
        if is_main_process:
            for name in names:
                is_lone = name == "default" or len(names) == 1
                self.save_adapter(folder if is_lone else folder / folder_name(name), name)
            write_parameters(folder, {name: it.cpu() for name, it in parameters.items()})

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """A `Trainer` resumes without `strict`, and would go on with an adapter that its checkpoint does not fit."""
        if not state_dict or not all(key.startswith(f"{PREFIX}.") for key in state_dict):
            return super().load_state_dict(state_dict, strict, assign)
        own = {name: list(it.shape) for name, it in self.named_parameters() if name.startswith(f"{PREFIX}.")}
        given = {name: list(it.shape) for name, it in state_dict.items()}
        for name in sorted(it for it in own.keys() | given.keys() if own.get(it) != given.get(it)):
            raise InvalidArgumentError(
                f"state_dict: it is of other adapters than this model's. {name} is {given.get(name, 'absent')} there, "
                f"and {own.get(name, 'absent')} here"
            )
        return super().load_state_dict(state_dict, False, assign)._replace(missing_keys=[])
