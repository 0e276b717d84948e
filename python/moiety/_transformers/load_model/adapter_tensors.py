"""Takes an adapter that is in memory, as a PEFT model or a state dict. Its tensors stay where they are, as views.

The library's reader knows every trainer's files. This knows only the layout of the PEFT versions that moiety runs with.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._errors import InvalidArgumentError, UnsupportedError
from ..common.peft_layers import is_peft

# What torch's and PEFT's wrappers add to a module's path.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PREFIX = re.compile(r"^(module\.)*base_model\.model\.")
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora", "arrow_config", "kasa_config")
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora", "true", "false", "none")
_FACTORS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")


@dataclass
class HeldLora:
    """The LoRA of one of PEFT's layers."""

    path: str  # with a "base_layer" for each wrapper around that layer
    tensors: dict[str, Any] = field(default_factory=dict)  # by names such as "lora_A.weight"
    # These two come from a model. For a state dict the config tells them, once it is known what the layer adapts.
    parameter: str | None = None
    scale: float | None = None


@dataclass
class HeldAdapter:
    settings: Mapping[str, Any]  # PEFT's config
    loras: list[HeldLora]
    others: dict[str, Any]  # tensors that replace the model's, by PEFT's keys

    def tensors(self) -> Iterator[tuple[str, str, Any]]:
        yield from ((lora.path, name, tensor) for lora in self.loras for name, tensor in lora.tensors.items())
        yield from ((*key.rpartition(".")[::2], tensor) for key, tensor in self.others.items())

    def scale_of(self, lora: HeldLora, target: str, rank: int) -> float:
        """`target` is the module or the parameter, which is what PEFT matches its patterns against."""
        if lora.scale is not None and not math.isfinite(lora.scale):
            raise InvalidArgumentError(f"source: the scale of {target} is {lora.scale}")
        if lora.scale is not None:
            return lora.scale
        own_rank, alpha = self.rank_of(target), self._setting_for(target, "alpha", "lora_alpha")
        if own_rank != rank:
            raise InvalidArgumentError(f"config: it gives {target} the rank {own_rank}, but its factors have {rank}")
        if not isinstance(alpha, int | float) or not math.isfinite(alpha):
            raise InvalidArgumentError(f"config: expected a finite number as the lora_alpha of {target}, got {alpha!r}")
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def rank_of(self, target: str) -> Any:
        return self._setting_for(target, "rank", "r")

    def _setting_for(self, target: str, kind: str, key: str) -> Any:
        patterns = self.settings.get(f"{kind}_pattern") or {}
        matching = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", target))
        return next(matching, self.settings.get(key))

    def check_fused_layout(self) -> None:
        """Other writers pack the experts' factors otherwise, under the same names and in the same shapes."""
        version = [int(number) for number in re.findall(r"\d+", str(self.settings.get("peft_version")))[:3]]
        by_unsloth = "unsloth_fixed" in (self.settings.get("auto_mapping") or ())
        if version < [0, 19, 1] or by_unsloth or {"lora_B_layout", "moiety_layout"} & self.settings.keys():
            raise UnsupportedError(
                "config: a state dict's fused experts must be laid out as by PEFT 0.19.1 or later, with that "
                "peft_version; load any other from its folder"
            )


@functools.lru_cache(maxsize=1 << 14)
def _plain_name(key: str) -> str:
    return _PREFIX.sub("", _WRAPPERS.sub("", f"{key}."))[:-1]


def _settings_of(config: object) -> Mapping[str, Any]:
    settings = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    if not settings:
        raise InvalidArgumentError(f"config: a state dict needs its LoraConfig, or that as a dict; got {config!r}")
    if (kind := settings.get("peft_type", "LORA")) not in ("LORA", "lora"):
        raise UnsupportedError(f"config: peft_type {getattr(kind, 'value', kind)} is not supported; LORA is")
    for key in _VARIANTS:
        if settings.get(key) or settings.get(key) == {}:
            raise UnsupportedError(f"config: {key} is not supported")
    if str(init := settings.get("init_lora_weights")).lower() not in _PLAIN_INITS:
        raise UnsupportedError(f"config: init_lora_weights {init!r} is not supported: it changes the base weights")
    return settings


def from_state_dict(tensors: Mapping[str, Any], config: object) -> HeldAdapter:
    adapter, loras = HeldAdapter(_settings_of(config), [], {}), {}
    for key, tensor in tensors.items():
        if not isinstance(key, str):
            raise InvalidArgumentError(f"source: expected a state dict, and it has the key {key!r}")
        path, marker, name = _plain_name(key).partition(".lora_")
        if not marker:
            adapter.others[path] = tensor
            continue
        if path not in loras:
            loras[path] = HeldLora(path)
        loras[path].tensors["lora_" + name.replace(".default", "")] = tensor
    adapter.loras += loras.values()
    return _checked(adapter)


def _walk(module: Any, path: str, name: str, loras: list[HeldLora]) -> None:
    """It reads the modules' own tables, since torch's walks and lookups would take longer than the copy does."""
    children = module._modules
    if "lora_A" in children and name in module.r:
        lora = HeldLora(_plain_name(path), {}, vars(module).get("parameter_name", ""), float(module.scaling[name]))
        for kind in _FACTORS:
            table = children.get(kind)
            if table is not None and name in table._modules:
                parameters = table._modules[name]._parameters
                lora.tensors |= {f"{kind}.{leaf}": it for leaf, it in parameters.items() if it is not None}
            elif table is not None and name in table._parameters:
                lora.tensors[kind] = table._parameters[name]
        loras.append(lora)
    for child_name, child in children.items():
        if child is not None and child._modules and not child_name.startswith("lora_"):
            _walk(child, f"{path}.{child_name}" if path else child_name, name, loras)


def from_model(model: Any, name: str, vocabulary: int | None) -> HeldAdapter:
    """Its adapter of that name, or else its active one. `vocabulary` is the size of the base model's embeddings."""
    while not hasattr(model, "peft_config") and (inner := model._modules.get("module")) is not None:
        model = inner  # out of DistributedDataParallel
    configs = getattr(model, "peft_config", None)
    if not configs:
        raise InvalidArgumentError(f"source: this {type(model).__name__} has no adapter of PEFT")
    if name not in configs:
        active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
        if len(active) != 1:
            raise InvalidArgumentError(f"source: it has no adapter {name!r}, and {len(active)} are active, not one")
        [name] = active
    adapter = HeldAdapter(settings := _settings_of(configs[name]), [], {})
    _walk(model, "", name, adapter.loras)
    embeddings = model.get_input_embeddings() if vocabulary and hasattr(model, "get_input_embeddings") else None
    is_resized = embeddings is not None and len(embeddings.weight) != vocabulary
    replaces = settings.get("modules_to_save") or settings.get("trainable_token_indices") or settings["bias"] != "none"
    if is_resized or replaces:
        import peft

        inner = model._orig_mod if is_peft(model._modules.get("_orig_mod"), "PeftModel") else model
        saved = peft.get_peft_model_state_dict(inner, adapter_name=name, save_embedding_layers=is_resized)
        adapter.others = {_plain_name(key): tensor for key, tensor in saved.items() if ".lora_" not in key}
    return _checked(adapter)


def _checked(adapter: HeldAdapter) -> HeldAdapter:
    if not adapter.loras and not adapter.others:
        raise InvalidArgumentError("source: it has no tensors")
    for path, name, tensor in adapter.tensors():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_floating_point() or tensor.is_meta:
            what = f"{tensor.dtype} on {tensor.device}" if type(tensor) is torch.Tensor else type(tensor).__name__
            raise InvalidArgumentError(f"source: expected a whole tensor of floats as '{path}.{name}', got {what}")
        if tensor.numel() == 0:
            raise InvalidArgumentError(f"source: tensor '{path}.{name}' is empty; gather a sharded adapter first")
    return adapter


def begin_finite_check(adapter: HeldAdapter, dtype: Any) -> Callable[[], None]:
    """The result ends the check. It waits once for each GPU, which has meanwhile read the values."""
    groups: dict[Any, list[tuple[str, str, Any]]] = {}
    for entry in adapter.tensors():
        groups.setdefault((entry[2].device, entry[2].dtype), []).append(entry)
    bounds = []
    for (device, _), entries in groups.items():
        tensors = [tensor for _, _, tensor in entries]
        if device.type == "cuda":
            bounds.append(torch.stack(torch._foreach_norm(tensors, math.inf)))
        else:  # where a norm is many times slower
            bounds.append(torch.stack([bound for it in tensors for bound in it.aminmax()]).view(-1, 2).abs().amax(1))

    def end() -> None:
        for entries, greatest in zip(groups.values(), bounds, strict=True):
            for (path, name, _), bound in zip(entries, greatest.to(dtype).tolist(), strict=True):
                if not math.isfinite(bound):
                    raise InvalidArgumentError(
                        f"source: tensor '{path}.{name}' has values that are not finite in {dtype}"
                    )

    return end
