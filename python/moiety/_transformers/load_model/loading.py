"""`load_model`: moiety reads a checkpoint's MoE blocks, and transformers is given the rest."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm.auto import tqdm

from ... import _native
from ..._config import dtype_name, dtype_to_native
from ..._errors import BadFileError, UnsupportedError
from ..._files import Source, inspect, whole_model_folder
from ..._layer import Layer
from ..common.placement import layers_on_cpu
from .dense_adapters import DenseAdapters
from .loaded import LoadedBlock, LoadedModel
from .raw_tensors import to_torch
from .selection import Selection

_BLOCKS_THAT_RETURN_PAIRS = ("gpt_oss", "llama4")


def _read_config(folder: Path) -> tuple[Any, Any]:
    """The config without its quantisation, which is moiety's to read, and the model's class."""
    stored = json.loads((folder / "config.json").read_text("utf-8-sig"))
    architecture = next(iter(stored.get("architectures") or ()), "")
    if stored["model_type"] in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[stored["model_type"]]
    elif hasattr(transformers, architecture):
        config_class = getattr(transformers, architecture).config_class
    else:
        raise UnsupportedError(f"{folder}: this version of transformers has no model of type {stored['model_type']}")
    config = config_class.from_pretrained(folder)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
        if getattr(part, "output_router_logits", False):  # left on from training
            part.output_router_logits = False
    multimodal = config.get_text_config() is not config
    classes = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if multimodal else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return config, classes[config_class]


def _subclass(*bases: Any, **members: object) -> Any:
    """A subclass of a model's class, the last base. It keeps its name and module, which transformers looks up."""
    return type(bases[-1].__name__, bases, {"__module__": bases[-1].__module__, **members})


@contextmanager
def _progress_of_transformers(shown: bool) -> Iterator[None]:
    logging = transformers.utils.logging
    hide = not shown and logging.is_progress_bar_enabled()
    if hide:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            logging.enable_progress_bar()


def _weight_files(folder: Path) -> list[str]:
    """Those that are there. Loading a layer names any that it misses."""
    return [name for name in _native.shards_of(folder, "model") if (folder / name).exists()]


class Checkpoint:
    def __init__(self, source: Source, revision: str | None, dtype: object) -> None:
        self._folder = whole_model_folder(source, revision)
        _native.check_model_config(self._folder)
        self._files = ["config.json", *_weight_files(self._folder)]
        self._versions = self._current_versions()
        self._report = inspect(self._folder)
        self._config, self._class = _read_config(self._folder)
        stored = self._config.dtype or self._config.get_text_config().dtype or "bfloat16"
        self._given_dtype, self._dtype = dtype, dtype_name(stored if dtype is None else dtype)
        self._places: dict[int, tuple[str, str]] = {}  # of each MoE block: the list of layers, and its name in a layer

    def _current_versions(self) -> list[tuple[int, int, int]]:
        """Each layer checks the files that it reads, but only this shows that all layers read the same save."""
        try:
            statuses = [os.stat(self._folder / name) for name in self._files]
        except OSError as error:
            raise BadFileError(f"{self._folder}: it changed while it was being read: {error}") from error
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]

    def load(
        self,
        device: object,
        cpu_layers: bool | Iterable[int],
        attention: str | None,
        progress: bool,
        layer_options: Mapping[str, Any],
    ) -> Any:
        device = _native.best_device() if device is None else device
        if str(device).startswith("cuda"):
            device = torch.empty(0, device=device).device
        moe_layers = self._report["moe_layers"]
        on_cpu = layers_on_cpu(cpu_layers, moe_layers)
        layers = {
            index: Layer.from_pretrained(
                self._folder, index, "cpu" if index in on_cpu else device, dtype=self._given_dtype, **layer_options
            )
            for index in tqdm(moe_layers, desc="Loading MoE layers", unit="layer", disable=not progress)
        }
        with _progress_of_transformers(progress):
            model = self._load_the_rest(attention).to(device).requires_grad_(False)
        if self._current_versions() != self._versions:
            raise BadFileError(f"{self._folder}: it changed while it was being read; load it again once it is saved")

        selection = Selection()
        returns_pair = self._report["family"] in _BLOCKS_THAT_RETURN_PAIRS
        for index, (layers_path, name) in self._places.items():
            block = LoadedBlock(layers[index], selection, returns_pair)
            model.set_submodule(f"{layers_path}.{index}.{name}", block)
        model.__class__ = _subclass(LoadedModel, self._class, forward=LoadedModel._forward_over(self._class.forward))
        model._adopt(selection, layers_path, layers, DenseAdapters(model, selection))
        return model.eval()

    def _remove_blocks(self, model: Any) -> None:
        for path, module in list(model.named_modules()):
            layers_path, index, name = ["", "", *path.rsplit(".", 2)][-3:]
            if index.isdecimal() and _native.is_block_name(name) and hasattr(module, "experts"):
                self._places[int(index)] = layers_path, name
                model.set_submodule(path, torch.nn.Identity())
        if list(self._places) != self._report["moe_layers"]:
            raise UnsupportedError(
                f"{self._folder}: transformers has MoE blocks in layers {list(self._places)}, and moiety in "
                f"{self._report['moe_layers']}"
            )

    def _dense_tensors(self) -> dict[str, Any]:
        stored = _native.read_dense_weights(self._folder, dtype_to_native(self._dtype), torch.get_num_threads())
        tensors = {name: to_torch(raw, name, self._folder) for name, raw in stored.items()}
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and tensor.element_size() == 1:
                raise BadFileError(f"{self._folder}: tensor '{name}' is {tensor.dtype}, and has no scales")
        return tensors

    def _load_the_rest(self, attention: str | None) -> Any:
        def without_blocks(model: Any, *arguments: Any, **keywords: Any) -> None:
            self._class.__init__(model, *arguments, **keywords)  # on the meta device, so the experts take no memory
            self._remove_blocks(model)

        model, outcome = _subclass(self._class, __init__=without_blocks).from_pretrained(
            None,
            config=self._config,
            state_dict=self._dense_tensors(),
            dtype=getattr(torch, self._dtype),
            attn_implementation=attention,
            generation_config=self._generation_config(),
            ignore_mismatched_sizes=True,  # so that the error is ours, and names the tensor
            output_loading_info=True,
        )
        faults = {
            "missing_keys": "is missing",
            "unexpected_keys": "has no use",
            "mismatched_keys": "has the wrong shape",
        }
        for kind, fault in faults.items():
            for entry in sorted(outcome[kind]):
                raise BadFileError(f"{self._folder}: tensor '{entry if isinstance(entry, str) else entry[0]}' {fault}")
        model.name_or_path = model.config.name_or_path = str(self._folder)
        return model

    def _generation_config(self) -> Any:
        if (self._folder / "generation_config.json").exists():
            return transformers.GenerationConfig.from_pretrained(self._folder)
        return transformers.GenerationConfig.from_model_config(self._config)
