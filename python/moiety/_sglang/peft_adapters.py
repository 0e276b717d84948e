"""Rewrites an adapter as SGLang loads it, where SGLang would misread what PEFT has saved.

SGLang skips PEFT's fused experts, and gives all of an adapter's modules the rank `r` and the scale `lora_alpha / r`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from sglang.srt.lora.lora_config import get_normalized_target_modules
from sglang.srt.plugins.hook_registry import HookType

from .._errors import BadFileError, UnsupportedError
from .._transformers.load_model.adapter_tensors import HeldAdapter, HeldLora

_UP, _DOWN = "gate_up_proj", "down_proj"
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?A(\.weight)?")
_FUSED = re.compile(r"(.+\.experts)(\.base_layer)?")
_ADVICE = "save it with PEFT 0.19.1 or later, or with a pair of factors for each expert"


def _stacks_in(settings: Mapping[str, Any]) -> set[str]:
    return {it.rpartition(".")[2] for it in settings.get("target_parameters") or ()} & {_UP, _DOWN}


def _has_own_scales(settings: Mapping[str, Any]) -> bool:
    return any(settings.get(key) for key in ("use_rslora", "rank_pattern", "alpha_pattern"))


def _targets_of(settings: Mapping[str, Any]) -> Any:
    """SGLang adapts the experts only if both of their matrices are targets."""
    targets = settings.get("target_modules")
    return sorted({*(targets or ()), _UP, _DOWN}) if _stacks_in(settings) and not isinstance(targets, str) else targets


def _add_targets(settings: dict[str, Any], *arguments: Any, **keywords: Any) -> dict[str, Any]:
    return settings | {"target_modules": _targets_of(settings)}


def _widen_config(result: None, config: Any, *arguments: Any, **keywords: Any) -> None:
    settings = config.hf_config
    config.target_modules = _targets_of(settings)
    if _has_own_scales(settings):  # `_rewrite` pads each pair to this rank, and applies its scale
        config.r = config.lora_alpha = max([config.r, *(settings.get("rank_pattern") or {}).values()])


def _unfuse(held: HeldAdapter, path: str, is_up: bool, a: Any, b: Any, model: Any) -> tuple[str, Any, Any]:
    """The parameter's path, and the factors with the experts on the first axis."""
    try:
        held.check_fused_layout()
    except UnsupportedError:
        raise UnsupportedError(f"{path}: its config does not show how its experts are laid out; {_ADVICE}") from None
    path = f"{path}.{_UP if is_up else _DOWN}"
    inner, outer = (b.shape[0], a.shape[1]) if is_up else (a.shape[1], b.shape[0])
    # Some writers transpose the update. For a square matrix only the other matrix of the experts shows that.
    is_unproven = inner == outer and len(_stacks_in(held.settings)) < 2
    rank = held.rank_of(path.removeprefix("base_model.model."))
    if not _stacks_in(held.settings) or outer != model.hidden_size or is_unproven or len(a) % rank:
        raise UnsupportedError(
            f"{path}: factors of {list(a.shape)} and {list(b.shape)} are not those of gated experts in PEFT's usual "
            "orientation; save a pair of factors for each expert"
        )
    b = b.unflatten(1, (rank, -1)).permute(2, 0, 1)
    if is_up and model.model_type == "gpt_oss":  # transformers interleaves its gate and up, and SGLang's pool does not
        b = torch.cat([b[:, ::2], b[:, 1::2]], 1)
    return path, a.unflatten(0, (-1, rank)), b.contiguous()


def _is_skipped_router(path: str, config: Any) -> bool:
    """PEFT's "all-linear" puts routers among `target_parameters`, which SGLang does not read."""
    leaf = path.rpartition(".")[2]
    return leaf in ("gate", "router") and not {leaf, "all"} & get_normalized_target_modules(config.target_modules or ())


def _rewrite(weights: dict[str, Any], config: Any, model: Any) -> None:
    held, keys = HeldAdapter(config.hf_config, [], {}), set(weights)
    for found in filter(None, map(_FACTOR.fullmatch, sorted(keys))):
        path, key_a = found[1], found[0]
        fused = _FUSED.fullmatch(path) if weights[key_a].ndim == 2 else None
        if _is_skipped_router(path, config):
            raise UnsupportedError(f"{path}: SGLang cannot apply LoRA to a router; train with other targets")
        if not (fused or _has_own_scales(held.settings)):
            continue
        ending_a = key_a.removeprefix(path)
        if path + (ending_b := ending_a.replace("_A", "_B")) not in keys:
            raise BadFileError(f"tensor '{path}{ending_b}' is missing")
        a, b = weights.pop(key_a), weights.pop(path + ending_b)
        if fused:  # of two pairs, the first is under `base_layer`
            is_up = bool(fused[2]) or _stacks_in(held.settings) == {_UP}
            path, a, b = _unfuse(held, fused[1], is_up, a, b, model)
        if _has_own_scales(held.settings):
            rank = b.shape[-1]
            scale = held.scale_of(HeldLora(path), path.removeprefix("base_model.model."), rank)
            a = torch.nn.functional.pad(a, (0, 0, 0, config.r - rank))
            b = torch.nn.functional.pad(b * scale, (0, config.r - rank))
        weights[path + ending_a], weights[path + ending_b] = a, b


def _normalize(original: Callable[[Any], None], adapter: Any) -> None:
    for weights in (*(layer.weights for layer in adapter.layers), adapter.embedding_layers):
        _rewrite(weights, adapter.config, adapter.base_hf_config)
    original(adapter)


HOOKS: dict[str, tuple[Callable[..., Any], Any]] = {
    "sglang.srt.arg_groups.lora_hook.load_adapter_config": (_add_targets, HookType.AFTER),
    "sglang.srt.lora.lora_config.LoRAConfig.__init__": (_widen_config, HookType.AFTER),
    "sglang.srt.lora.lora.LoRAAdapter._normalize_weights": (_normalize, HookType.AROUND),
}
