"""Makes a new adapter from a `LoraConfig`, for a model from `load_model`.

PEFT cannot reach that model's experts. So it adapts a stand-in: transformers' own model, with weights that take no
memory. The targets, ranks, scales and first values are then the very ones that PEFT would give the real model.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch

from ..._errors import InvalidArgumentError, UnsupportedError, blamed_on
from ..common.grad_mode import changing_weights
from .adapter_tensors import HeldAdapter, from_model
from .outline import Outline

_HONOURED = (
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "inference_mode"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
)
_ALLOWED: dict[str, tuple[object, ...]] = {
    "init_lora_weights": (True, False, "gaussian", "orthogonal"),  # the others need the base weights, or data
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"),  # the others train a head too
    "modules_to_save": (None, []),
}


def _check(config: Any) -> None:
    """Any option that is not known here must have its default, so that a later PEFT's is not silently ignored."""
    import peft

    if not isinstance(config, peft.LoraConfig) or config.peft_type != "LORA":
        raise InvalidArgumentError(f"adapter_config: expected a peft.LoraConfig, got {type(config).__name__}")
    defaults = peft.LoraConfig()
    for name in (field.name for field in dataclasses.fields(defaults) if field.name not in _HONOURED):
        allowed = _ALLOWED.get(name, (getattr(defaults, name),))
        if (value := getattr(config, name)) not in allowed:
            raise UnsupportedError(
                f"adapter_config: {name}={value!r} is not supported for a model from moiety.load_model; it can be "
                + " or ".join(map(repr, allowed))
            )


def _stand_in(outline: Outline, model: Any) -> Any:
    with torch.device("meta"):
        stand_in = outline.model_class(copy.deepcopy(model.config))
    zero = torch.zeros((), dtype=model.dtype, device=model.device)
    for module in stand_in.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            module._parameters[name] = torch.nn.Parameter(zero.expand(parameter.shape), False)
    return stand_in


def new_adapter(config: Any, outline: Outline, model: Any) -> tuple[HeldAdapter, Any]:
    """Also gives the config as PEFT would save it, with shorthands such as "all-linear" resolved."""
    _check(config)
    import peft

    config = copy.deepcopy(config)
    with changing_weights():
        stand_in = _stand_in(outline, model)
        with blamed_on(InvalidArgumentError, "adapter_config: PEFT refuses it"):
            peft.inject_adapter_in_model(config, stand_in, "new")
    return from_model(stand_in, "new", None), config
