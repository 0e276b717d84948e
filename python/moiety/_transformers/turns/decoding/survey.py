"""Looks over a model before each call of `generate`: whether a graph can stand for its step, and what that fixes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from ...common.peft_layers import is_peft_layer, modules_under

_PLAIN = frozenset((bool, int, float, str))
_ATTENTIONS = ("sdpa", "eager")


@dataclass
class Survey:
    obstacle: str | None = None
    # Users write to a model in many ways that leave no trace, so a graph is reused only while these are equal.
    settings: list[object] = field(default_factory=list)
    tensors: list[object] = field(default_factory=list)
    # The storage and address of tensors that are plain attributes. Some are new in each call, and a step reads few.
    attributes: dict[tuple[int, str], tuple[int, int]] = field(default_factory=dict, compare=False)


def comes_from(function: Any, *packages: str) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0] in packages


def _obstacle_in(module: Any, members: dict[str, Any]) -> str | None:
    """A replay runs no Python, so it would skip these."""
    if members["training"]:
        return "is in training mode"
    if members.get("_compiled_call_impl") is not None:
        return "is compiled"
    if "forward" in members and not comes_from(members["forward"], "moiety"):
        return "has a replaced or compiled forward"
    for hook in (*members["_forward_pre_hooks"].values(), *members["_forward_hooks"].values()):
        if not comes_from(hook, "moiety", "transformers"):  # whose hooks idle unless outputs are asked for
            return "has a hook"
    return None


def survey(model: Any) -> Survey:
    device, config, hooks = model.device, model.config.get_text_config(decoder=True), torch.nn.modules.module
    if config._attn_implementation not in _ATTENTIONS:
        return Survey(f"its attention is {config._attn_implementation}, and not {' or '.join(_ATTENTIONS)}")
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return Survey("torch has a hook on all modules")
    result = Survey()
    settings, tensors = result.settings, result.tensors
    settings += torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type), type(config)
    settings += [it for it in vars(config).values() if type(it) in _PLAIN]
    for module in modules_under(model):
        members = vars(module)
        if (obstacle := _obstacle_in(module, members)) is not None:
            return Survey(f"its {type(module).__name__} {obstacle}")
        settings += id(module), type(module)
        if is_peft_layer(module):  # its adapters are told by the `Usage`
            continue
        settings += [it for it in members.values() if type(it) in _PLAIN]
        for name in [name for name, it in members.items() if type(it) is torch.Tensor]:
            settings.append(name)
            result.attributes[id(module), name] = members[name].untyped_storage().data_ptr(), members[name].data_ptr()
        for tensor in (*members["_parameters"].values(), *members["_buffers"].values()):
            if tensor is None:
                continue
            if tensor.device != device or type(tensor) not in (torch.nn.Parameter, torch.Tensor):
                return Survey(f"its {type(module).__name__} has a {type(tensor).__name__} on {tensor.device}")
            tensors += tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return result
