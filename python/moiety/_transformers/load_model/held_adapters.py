"""Fits an adapter from memory (see adapter_tensors.py) to a model from `load_model`. It changes nothing."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ..._config import Lora
from ..._errors import InvalidArgumentError, UnsupportedError
from .adapter_files import ADVICE_ON_BLOCKS, TRAINING_SETTINGS, AdapterFiles, DenseReader
from .adapter_tensors import HeldAdapter, HeldLora, begin_finite_check
from .checkpoint import Stacks
from .dense_lora import DenseLora
from .outline import Outline

# The matrices of a whole block beside its routed experts, by the names of transformers' modules.
TARGETS = {
    **dict.fromkeys(("gate", "gate.wg", "router", "router.layer", "router.gate"), "router"),
    **{
        f"{module}.{matrix}_proj": f"shared_{matrix}"
        for module in ("shared_expert", "shared_experts", "shared_mlp")
        for matrix in ("gate", "up", "down")
    },
    "shared_expert_gate": "shared_expert_gate",
    "fc1_latent_proj": "latent_in",
    "fc2_latent_proj": "latent_out",
}
_IN_A_LAYER = re.compile(r"(.+?)\.(\d+)\.(.+)")


@dataclass
class _Dense:
    """As the library's reader describes a tensor of a file."""

    key: str
    name: str
    values: Any
    rank: int = 0
    scale: float = 0
    layer: None = None


@dataclass
class _DenseSource:
    adapter: HeldAdapter
    tensors: list[_Dense]

    def read_dense(self) -> list[_Dense]:
        return self.tensors

    def setting(self, key: str) -> str:
        return json.dumps(self.adapter.settings.get(key), default=list)


class HeldReader:
    def __init__(self, outline: Outline, layers: Sequence[Any], dtype: Any) -> None:
        self._outline, self._layers, self._dtype = outline, layers, dtype
        self._numbers = {path: number for number, path in enumerate(outline.stacks)}
        self._stacks = list(outline.stacks.values())
        self._places: dict[
            str, tuple[str, int | None]
        ] = {}  # of the paths that have loaded, which come again and again

    def _place(self, path: str) -> tuple[str, int | None]:
        """The path in this model, and the number of moiety's layer that holds it, if one does."""
        if (place := self._places.get(path)) is not None:
            return place
        own = path.replace(".base_layer", "")
        found = _IN_A_LAYER.fullmatch(own)
        # It may have been trained on the text model alone, or on a whole one that holds it.
        if found and found[1] not in self._outline.modules and not _native.is_in_other_tower(own):
            own = f"{self._outline.layers}.{found[2]}.{found[3]}"
        owners = (own[: dot.start()] for dot in re.finditer(r"\.|$", own))
        return own, next((self._numbers[it] for it in owners if it in self._numbers), None)

    def read(self, adapter: HeldAdapter, is_trainable: bool) -> AdapterFiles:
        """Afterwards no layer can refuse its values."""
        end_finite_check = begin_finite_check(adapter, self._dtype)
        parts: list[dict[str, Lora]] = [{} for _ in self._layers]
        places = {lora.path: self._place(lora.path) for lora in adapter.loras}
        use_dora, lora_bias = (bool(adapter.settings.get(key)) for key in ("use_dora", "lora_bias"))
        result, dense = AdapterFiles(Path("source"), use_dora, lora_bias, parts), []
        if is_trainable:
            result.training = {key: adapter.settings.get(key) for key in TRAINING_SETTINGS}
        for lora in adapter.loras:
            path, number = places[lora.path]
            if number is None:
                own = self._dense_lora(adapter, lora)
                # The reader has nothing to decide about a linear module, and would take longer than the copy does.
                if isinstance(self._outline.modules.get(path), torch.nn.Linear) and path not in result.loras:
                    result.loras[path] = own
                    continue
                for name, tensor in own.tensors.items():
                    dense.append(_Dense(f"{lora.path}.{name}", f"{path}.{name}", tensor, own.rank, own.scale))
                continue
            targets = self._targets(adapter, lora, path, self._stacks[number])
            if not parts[number].keys().isdisjoint(targets):
                raise InvalidArgumentError(f"source: {lora.path} adapts a matrix that another pair adapts too")
            parts[number] |= targets
        for key, tensor in adapter.others.items():
            name, number = self._place(key)
            if number is not None:
                raise UnsupportedError(
                    f"source: tensor '{key}' would replace one of an MoE block; only LoRA can adapt that"
                    + ("" if ".experts." in name else ADVICE_ON_BLOCKS)
                )
            dense.append(_Dense(key, name, tensor))
        end_finite_check()
        if dense:
            DenseReader(_DenseSource(adapter, dense), self._outline, result, are_finite=True).read()
        self._places |= places
        return result

    @staticmethod
    def _dense_lora(adapter: HeldAdapter, lora: HeldLora) -> DenseLora:
        if lora.parameter not in (None, "", "weight"):
            raise UnsupportedError(f"source: {lora.path} adapts {lora.parameter}, which is not a module's weight")
        a = lora.tensors.get("lora_A.weight", lora.tensors.get("lora_embedding_A"))
        if a is None or a.ndim < 2:
            raise InvalidArgumentError(f"source: {lora.path} has {sorted(lora.tensors)}, and no matrix lora_A.weight")
        rank = a.shape[0]
        return DenseLora(rank, adapter.scale_of(lora, _as_matched(adapter, lora), rank), lora.tensors)

    @staticmethod
    def _targets(adapter: HeldAdapter, lora: HeldLora, path: str, stacks: Stacks) -> dict[str, Lora]:
        a, b = lora.tensors.get("lora_A.weight"), lora.tensors.get("lora_B.weight")
        if len(lora.tensors) > 2:
            raise UnsupportedError(
                f"source: {lora.path} has {sorted(lora.tensors)}; an MoE block takes plain LoRA"
                + ("" if path == stacks.path else ADVICE_ON_BLOCKS)
            )
        if a is None or b is None or a.ndim != 2 or b.ndim != 2 or a.shape[0] != b.shape[1]:
            shapes = {name: list(tensor.shape) for name, tensor in lora.tensors.items()}
            raise InvalidArgumentError(f"source: expected a pair of factors for {lora.path}, got {shapes}")
        a, b = a.detach(), b.detach()
        if path != stacks.path:
            target = TARGETS.get(path.removeprefix(stacks.path.rpartition(".")[0] + "."))
            if target is None or lora.parameter not in (None, "", "weight"):
                raise UnsupportedError(f"source: {lora.path} is not a layout that can be loaded from memory; save it")
            return {target: Lora(a, b, adapter.scale_of(lora, _as_matched(adapter, lora), a.shape[0]))}

        if lora.parameter is None:
            adapter.check_fused_layout()
        name = _stack_of(adapter, lora, stacks, (b.shape[0], a.shape[1]))
        rank = a.shape[0] // stacks.experts
        a, b = a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)
        if stacks.layout.llama4:  # PEFT does not know that its matrices are transposed
            a, b = b.mT, a.mT
        scale = adapter.scale_of(lora, f"{lora.path.replace('.base_layer', '')}.{name}", rank)
        return {target: Lora(a, part, scale) for target, part in stacks.layout.split(name, b).items()}


def _is_listed(adapter: HeldAdapter, parameter: str) -> bool:
    return any(f".{parameter}".endswith(f".{it}") for it in adapter.settings.get("target_parameters") or ())


def _as_matched(adapter: HeldAdapter, lora: HeldLora) -> str:
    """What PEFT has matched the config's patterns against."""
    is_parameter = lora.scale is None and _is_listed(adapter, f"{lora.path}.weight")
    return f"{lora.path}.weight" if is_parameter else lora.path


def _stack_of(adapter: HeldAdapter, lora: HeldLora, stacks: Stacks, shape: tuple[int, int]) -> str:
    """The experts' parameter that a fused pair adapts. `shape` is that of the pair's product."""
    shape = shape[::-1] if stacks.layout.llama4 else shape
    names = [name for name, own in stacks.shapes.items() if own == shape and lora.parameter in (None, name)]
    if not names or lora.tensors["lora_A.weight"].shape[0] % stacks.experts:
        raise InvalidArgumentError(
            f"source: the factors of {lora.path} do not fit {stacks.experts} experts with the matrices {stacks.shapes}"
        )
    if len(names) > 1:  # square matrices
        names = [it for it in names if _is_listed(adapter, f"{lora.path.replace('.base_layer', '')}.{it}")]
    if not names:
        raise InvalidArgumentError(f"config: its target_parameters do not tell which matrix {lora.path} adapts")
    return names[0] if lora.path.endswith(".base_layer") else names[-1]  # PEFT wraps the first one first
