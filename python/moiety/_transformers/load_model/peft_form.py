"""A trainable adapter as PEFT saves one: its tensors under PEFT's keys, with the experts fused, and its config."""

from __future__ import annotations

import copy
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .checkpoint import Stacks
from .held_adapters import TARGETS
from .outline import Outline
from .trainable import TrainableAdapter


class _Factors(NamedTuple):
    a: Any
    b: Any
    scale: float


@dataclass(frozen=True)
class _Layer:
    """One of PEFT's."""

    key: str  # of its tensors
    target: str  # what a config must name: the path of a linear module, or of a parameter
    is_parameter: bool
    rank: int
    lora: _Factors  # two matrices


def _on_host(lora: Any) -> _Factors:
    return _Factors(lora.a.detach().to("cpu", copy=True), lora.b.detach().to("cpu", copy=True), lora.scale)


def _joined(loras: Mapping[str, _Factors], stacks: Stacks, name: str, shares_a: bool) -> _Factors | None:
    """One pair of stacks for the experts' parameter of that name. Gate and up that do not share A add their ranks."""
    outputs = stacks.shapes[name][0]
    targets = [it for it in stacks.layout.split(name, torch.empty(0, outputs, device="meta")) if it in loras]
    if not targets:
        return None
    all_a = [loras[it].a.expand(stacks.experts, -1, -1) for it in (targets[:1] if shares_a else targets)]
    a, scale = torch.cat(all_a, 1), max((loras[it].scale for it in targets), key=abs)
    b, first = a.new_zeros(stacks.experts, outputs, a.shape[1]), 0
    for target in targets:
        own = loras[target]
        rows = stacks.layout.split(name, b)[target]
        rows[..., first : first + own.b.shape[2]] = own.b if own.scale == scale else own.b * (own.scale / scale)
        first += 0 if shares_a else own.b.shape[2]
    return _Factors(a, b, scale)


def _of_experts(loras: Mapping[str, _Factors], stacks: Stacks, shares_a: bool) -> Iterator[_Layer]:
    joined = {name: it for name in stacks.shapes if (it := _joined(loras, stacks, name, shares_a)) is not None}
    for position, (name, lora) in enumerate(joined.items(), 1):
        a, b = (lora.b.mT, lora.a.mT) if stacks.layout.llama4 else (lora.a, lora.b)
        key = stacks.path + ".base_layer" * (len(joined) - position)  # PEFT wraps the first one first
        fused = _Factors(a.flatten(0, 1), b.permute(1, 2, 0).flatten(1), lora.scale)
        yield _Layer(key, f"{stacks.path}.{name}", True, a.shape[1], fused)


def _of_module(path: str, is_linear: bool, lora: _Factors) -> _Layer:
    a, b = lora.a.flatten(0, -2), lora.b.flatten(0, -2)
    return _Layer(path, path if is_linear else f"{path}.weight", not is_linear, len(a), _Factors(a, b, lora.scale))


def _layers_of(adapter: TrainableAdapter, outline: Outline) -> Iterator[_Layer]:
    for path, part in adapter.parts.items():
        loras = {target: _on_host(lora) for target, lora in part.loras().items()}
        if (stacks := outline.stacks.get(path)) is None:
            yield from (_of_module(path, outline.matrices[path], lora) for lora in loras.values())
            continue
        yield from _of_experts(loras, stacks, any(pair.lora_A is None for pair in part.pairs.values()))
        for name, target in TARGETS.items():
            if target in loras and (module := f"{path}.{name}") in outline.matrices:
                yield _of_module(module, outline.matrices[module], loras[target])


def _shortened(values: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Where a path has the same value in every layer that has it, its name within a layer stands for all."""
    alike = defaultdict(list)
    for path in known:
        alike[re.sub(r".*?\.\d+\.", "", path, count=1)].append(path)
    short: dict[str, Any] = {}
    for name, paths in alike.items():
        if len(own := {values.get(path) for path in paths}) == 1 and not _ends_another(name, alike):
            short |= {name: own.pop()} if paths[0] in values else {}
        else:
            short |= {path: values[path] for path in paths if path in values}
    return short


def _ends_another(name: str, names: Collection[str]) -> bool:
    return any(it.endswith(f".{name}") for it in names)


def _alpha_of(layer: _Layer) -> float:
    alpha = layer.lora.scale * layer.rank
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-7) else alpha  # a file's scale comes as f32


def _config_for(layers: Collection[_Layer], outline: Outline, settings: Mapping[str, Any]) -> Any:
    import peft

    known = [path if is_linear else f"{path}.weight" for path, is_linear in outline.matrices.items()]
    known += [f"{stacks.path}.{name}" for stacks in outline.stacks.values() for name in stacks.shapes]
    [((rank, alpha), _)] = Counter((it.rank, _alpha_of(it)) for it in layers).most_common(1)
    return peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=list(_shortened({it.target: True for it in layers if not it.is_parameter}, known)),
        target_parameters=list(_shortened({it.target: True for it in layers if it.is_parameter}, known)) or None,
        rank_pattern=_shortened({it.target: it.rank for it in layers if it.rank != rank}, known),
        alpha_pattern=_shortened({it.target: _alpha_of(it) for it in layers if _alpha_of(it) != alpha}, known),
        **{key: value for key, value in settings.items() if value is not None},
    )


def peft_form(adapter: TrainableAdapter, outline: Outline, base: str) -> tuple[dict[str, Any], Any]:
    """Copies of its tensors on the host, and its `LoraConfig`. `base` is the name of the model."""
    layers = list(_layers_of(adapter, outline))
    config = copy.deepcopy(adapter.made_from) or _config_for(layers, outline, adapter.settings)
    config.base_model_name_or_path, config.inference_mode = base, True
    tensors = {
        f"base_model.model.{layer.key}.lora_{side}.weight": factor.contiguous()
        for layer in layers
        for side, factor in (("A", layer.lora.a), ("B", layer.lora.b))
    }
    return tensors, config
