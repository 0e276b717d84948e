"""transformers' config and class for a checkpoint, from the JSON that moiety's own reader has parsed."""

from __future__ import annotations

import dataclasses
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers

from ... import _native
from ..._errors import BadFileError, UnsupportedError, blamed_on


def _config_class(stored: dict[str, Any]) -> Any:
    """None if transformers has none."""
    model_type = stored.get("model_type")
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    return transformers.CONFIG_MAPPING[model_type] if is_known else None


def _architecture(names: object) -> Any:
    return getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None


def _as_type(value: Any, words: list[str]) -> Any:
    """`words` are those of a field's annotation."""
    if isinstance(value, list):
        return [_as_type(item, words) for item in value]
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if not is_whole or type(value).__name__ in words:
        return value
    if "bool" in words and "int" not in words and value in (0, 1):
        return bool(value)
    return int(value) if "int" in words else float(value) if "float" in words else value


def _tidied(stored: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """transformers checks each key's type. moiety's reader takes 16.0 for 16, 1 for true, and null for absent."""
    types = {field.name: re.findall(r"\w+", str(field.type)) for field in dataclasses.fields(config_class)}
    aliases = config_class.attribute_map
    for first, second in aliases.items():
        for key, other in ((first, second), (second, first)):
            if other in types:
                types.setdefault(key, types[other])
    tidy = {}
    for key, value in stored.items():
        if key == "quantization_config" or (
            value is None and {"None", "Optional"}.isdisjoint(types.get(key, ["None"]))
        ):
            continue
        if key in config_class.sub_configs and isinstance(value, dict):
            inner = _config_class(value) or config_class.sub_configs[key]
            tidy[key] = _tidied(value, inner if dataclasses.is_dataclass(inner) else transformers.PreTrainedConfig)
        else:
            tidy[key] = _as_type(value, types.get(key, []))
    return tidy


def _from_json(kind: Any, values: dict[str, Any], file: Path) -> Any:
    """Through a file, since only `from_pretrained` takes all that `save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as folder, blamed_on(BadFileError, f"{file}: transformers cannot read it"):
        Path(folder, file.name).write_text(json.dumps(values), "ascii")
        return kind.from_pretrained(folder)


def read_config(files: _native.Checkpoint, folder: Path) -> Any:
    """Without its quantisation, which is moiety's to read."""
    stored = json.loads(files.json("config.json") or "")
    config_class = _config_class(stored)
    if config_class is None and files.has_row():  # such as kimi_k2, which transformers knows by its architecture
        config_class = getattr(_architecture(stored.get("architectures")), "config_class", None)
    if config_class is None:
        raise UnsupportedError(
            f"{folder}: this version of transformers has no model of type {stored.get('model_type')}"
        )
    config = _from_json(config_class, _tidied(stored, config_class), folder / "config.json")
    for part in (config, config.get_text_config()):
        if getattr(part, "output_router_logits", False):  # left on from training
            part.output_router_logits = False
    return config


def read_generation_config(files: _native.Checkpoint, folder: Path, model_class: Any) -> Any:
    """None if the checkpoint has none."""
    if (stored := files.json("generation_config.json")) is None:
        return None
    kind = getattr(model_class, "generation_config_class", transformers.GenerationConfig)
    return _from_json(kind, json.loads(stored), folder / "generation_config.json")


def model_class_of(config: Any, folder: Path) -> Any:
    """The class that saved the checkpoint. A text model that was saved alone has no head, unless that is tied."""
    generating = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    if config.get_text_config() is not config:
        generating.reverse()
    classes = [table[type(config)] for table in (*generating, transformers.MODEL_MAPPING) if type(config) in table]
    saved = _architecture(config.architectures)
    if getattr(saved, "config_class", None) is type(config):
        has_tied_head = classes and saved is classes[-1] and getattr(config, "tie_word_embeddings", False)
        return classes[0] if has_tied_head else saved
    if not classes:
        raise UnsupportedError(f"{folder}: transformers has no model for a {type(config).__name__} alone")
    return classes[0]
