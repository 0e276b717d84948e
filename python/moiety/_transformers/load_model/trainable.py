"""The parameters of an adapter that trains on a model from `load_model`.

They are f32, so that small steps add up. The kernels read a copy in the model's dtype, which each call makes again: a
write through `.data` or by a fused optimiser leaves no trace, so nothing can tell when that copy is out of date.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import _native
from ..._arrays import Torch
from ..._block import Adapter, Block
from ..._config import Lora
from ..._errors import BadFileError, UnsupportedError
from ..common.grad_mode import changing_weights
from ..common.updates import MAX_RANK, OUTPUT
from ..turns.batching.catalog import checksum
from .adapter_files import AdapterFiles
from .outline import Outline
from .pooled_lora import A, B, can_pool

PREFIX = "trainable_adapters"
"""The model's child that holds them all, and so the start of each parameter's name."""


def _as_parameter(factor: Any, device: Any) -> Any:
    """Experts lie one after another in its rows, since some optimisers take only matrices."""
    values = torch.empty((factor.shape[:-1].numel(), factor.shape[-1]), dtype=torch.float32, device=device)
    values.view(factor.shape).copy_(factor)
    return torch.nn.Parameter(values)


class Pair(torch.nn.Module):
    """The factors of one matrix, or of one stack of experts. An up that shares gate's A has no `lora_A` of its own."""

    def __init__(self, lora: Lora, device: Any, has_own_a: bool = True) -> None:
        super().__init__()
        self.scale, self.shapes = float(lora.scale), (tuple(lora.a.shape), tuple(lora.b.shape))
        self.lora_A: Any = _as_parameter(lora.a, device) if has_own_a else None
        self.lora_B = _as_parameter(lora.b, device)

    def extra_repr(self) -> str:
        return f"a={list(self.shapes[0])}, b={list(self.shapes[1])}, scale={self.scale:g}"


@dataclass(frozen=True)
class Merging:
    """In place of a `Replacement`, for a module such as a router, whose weight gets the update in each call."""

    pair: Pair
    rows: None = None

    def over(self, base: Any) -> Any:
        with torch.autocast(base.device.type, enabled=False):
            b, a = self.pair.lora_B.float(), self.pair.lora_A.float()
            return base.float().addmm(b, a, alpha=self.pair.scale).to(base.dtype)


@dataclass
class Part:
    """The pairs for one of moiety's layers, or for one module outside them, by their targets."""

    pairs: dict[str, Pair]
    _places: list[object] = field(default_factory=list)  # of the parameters, when the pool was told of them
    _period: object = None  # in which the pool last copied them

    def parameters(self) -> list[Any]:
        return [it for pair in self.pairs.values() for it in pair._parameters.values() if it is not None]

    def loras(self) -> dict[str, Lora]:
        """Over views of the parameters."""
        loras: dict[str, Lora] = {}
        for target, pair in self.pairs.items():
            a = loras["gate"].a if pair.lora_A is None else pair.lora_A.view(pair.shapes[0])
            loras[target] = Lora(a, pair.lora_B.view(pair.shapes[1]), pair.scale)
        return loras

    def lend(self, block: Block[Any], adapter_id: int) -> None:
        """Makes that adapter of the block follow the parameters, unless it does already."""
        places: list[object] = [(id(it), it.data_ptr(), it.dtype) for it in self.parameters()]
        if places != self._places:
            with changing_weights():
                block._follow_adapter(self.loras(), id=adapter_id)
            self._places = places

    def refresh(self, block: Block[Any], adapter_id: int, period: object) -> None:
        """Before each call of the block. Within a `Turn.period` it copies only once."""
        if period is None or period != self._period:
            self.lend(block, adapter_id)
            block._refresh_adapters([adapter_id])
            self._period = period


def _loras_of(part: Adapter) -> Mapping[str, Lora]:
    """With three axes each, wherever they come from."""
    if not isinstance(part, _native.HostAdapter):
        held: Mapping[str, Any] = part
        return {name: it if it.a.ndim == 3 else Lora(it.a[None], it.b[None], it.scale) for name, it in held.items()}
    return {name: Lora(Torch().wrap(a), Torch().wrap(b), scale) for name, (a, b, scale) in part._targets.items()}


def _pairs_of(loras: Mapping[str, Any], device: Any) -> dict[str, Pair]:
    views = {name: (it.a.data_ptr(), it.a.shape, it.a.stride()) for name, it in loras.items()}
    shares_a = "up" in views and views["up"] == views.get("gate")
    return {name: Pair(loras[name], device, name != "up" or not shares_a) for name in sorted(loras)}


def _check_module(files: AdapterFiles, outline: Outline, path: str) -> None:
    """Of one outside moiety's layers."""
    module, lora, where = outline.modules[path], files.loras[path], f"{files.path}: the adapter of {path}"
    has_matrix = module.weight.ndim == 2 and not isinstance(module, torch.nn.Embedding)
    has_projections = any(isinstance(it, torch.nn.Linear) for it in module.children())
    if not has_matrix or has_projections or outline.is_read_by_parent(f"{path}.weight"):
        raise UnsupportedError(f"{where}, a {type(module).__name__}, cannot be trained; leave it out of target_modules")
    if lora.rank > MAX_RANK:
        raise UnsupportedError(f"{where} has the rank {lora.rank}; r can be at most {MAX_RANK} there")
    expected = {A: [lora.rank, module.weight.shape[1]], B: [len(module.weight), lora.rank]}
    if (shapes := {name: list(it.shape) for name, it in lora.tensors.items()}) != expected:
        raise BadFileError(f"{where} has the tensors {shapes}, and the model needs {expected}")


def _check(files: AdapterFiles, outline: Outline, adapted: Sequence[str]) -> None:
    """`adapted` are the paths of moiety's layers that have a part."""
    for option in ("use_dora", "lora_bias"):
        if getattr(files, option):
            raise UnsupportedError(f"{files.path}: an adapter with {option} cannot be trained")
    for path in files.replacements:
        raise UnsupportedError(
            f"{files.path}: it replaces a tensor of {path}, as modules_to_save, trainable_token_indices and bias do; "
            "only LoRA can be trained"
        )
    for path in files.loras:
        _check_module(files, outline, path)
    dropout = (files.training or {}).get("lora_dropout") or 0
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise UnsupportedError(f"{files.path}: lora_dropout must be from 0 to below 1, and is {dropout!r}")
    unpooled = (path for path, lora in files.loras.items() if not can_pool(outline.modules[path], lora))
    for path in (*adapted, *unpooled) if dropout else ():
        raise UnsupportedError(f"{files.path}: lora_dropout cannot be applied to {path}; set it to 0")


class TrainableAdapter(torch.nn.Module):
    """Its children mirror the model's, so a parameter's name tells what it adapts."""

    def __init__(self, files: AdapterFiles, outline: Outline, layers: Sequence[Any]) -> None:
        super().__init__()
        loras = dict(zip(outline.stacks, map(_loras_of, files.parts), strict=True))
        _check(files, outline, [path for path, own in loras.items() if own])
        self.settings, self.made_from = files.training or {}, files.made_from
        self.parts: dict[str, Part] = {}  # by the path of moiety's layer, or of the module
        with changing_weights():
            for (path, own), layer in zip(loras.items(), layers, strict=True):
                if own:
                    self.parts[path] = Part(_pairs_of(own, layer.device))
                    for target, pair in self.parts[path].pairs.items():
                        owner = outline.stacks[path].path if target in ("gate", "up", "down") else path
                        self._place(f"{owner}.{target}", pair)
            for path, lora in sorted(files.loras.items()):
                pair = Pair(Lora(lora.tensors[A], lora.tensors[B], lora.scale), outline.modules[path].weight.device)
                self.parts[path] = Part({OUTPUT: pair})
                self._place(path, pair)

    def _place(self, path: str, pair: Pair) -> None:
        *above, name = path.split(".")
        parent: Any = self
        for step in above:
            parent = parent._modules.setdefault(step, torch.nn.Module())
        parent._modules[name] = pair

    @property
    def dropout(self) -> float:
        return float(self.settings.get("lora_dropout") or 0)

    def _form(self) -> object:
        pairs = ((path, it) for path, it in self.named_modules() if isinstance(it, Pair))
        return self.dropout, {path: (it.shapes, it.lora_A is None, _as_f32(it.scale)) for path, it in pairs}

    def take_values_of(self, other: TrainableAdapter) -> bool:
        """Only if it has the same targets, ranks and scales. An optimiser then keeps its parameters."""
        if self._form() != other._form():
            return False
        sources = dict(other.named_parameters())
        with changing_weights():
            torch._foreach_copy_(list(self.parameters()), [sources[name] for name, _ in self.named_parameters()])
        return True

    def version(self) -> Hashable:
        """It differs once a parameter has other values."""
        sums = [checksum(it) for it in self.parameters()]
        return tuple(torch.stack([it.to(sums[0].device) for it in sums]).tolist())

    def _apply(self, *arguments: Any, **keywords: Any) -> TrainableAdapter:
        """The model allows only a `.to()` that leaves its own weights alone, and that must not cast or move these."""
        return self

    def __repr__(self) -> str:
        return f"TrainableAdapter({sum(it.numel() for it in self.parameters()):,} values)"


def _as_f32(scale: float) -> float:
    """As the library's reader gives a scale."""
    return float(torch.tensor(scale, dtype=torch.float32, device="cpu"))


def as_one_name(name: str, reserved: str) -> str:
    """An adapter's name, with the characters that would split it written as in a URL."""
    return "".join(f"%{ord(it):02X}" if it in f"%{reserved}" else it for it in name)


def show_parameters(model: Any, adapters: Mapping[str, TrainableAdapter]) -> None:
    """Makes these adapters' parameters the model's last, and removes any others'.

    They are sorted, since an optimiser's saved state goes by position, and a resumed run may add them in another order.
    """
    if not adapters:
        model._modules.pop(PREFIX, None)
        return
    holder = model._modules.setdefault(PREFIX, torch.nn.Module())
    holder._modules = {as_one_name(name, "."): adapters[name] for name in sorted(adapters)}
    holder.train(model.training)
