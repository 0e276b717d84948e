"""Describes the experts of a family that has no row to moiety's reader, from the model that transformers builds.

Their sizes and layout are those of the model's experts modules. Their tensors in the checkpoint are found as
`from_pretrained` finds them: by transformers' own mapping of names, whose conversions show how they are stored.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ... import _native
from ..._errors import UnsupportedError
from ..common.experts_module import Layout, is_llama4
from ..common.interface import has_interface


@dataclass(frozen=True)
class Site:
    """Where a module that moiety replaces lies in the model."""

    layers: str  # the path of the list of layers
    index: int
    within: str  # its path in that layer

    @property
    def path(self) -> str:
        return f"{self.layers}.{self.index}.{self.within}"

    @property
    def pattern(self) -> str:
        """It names the set of experts. Most models have one, and a few another for a second decoder or for images."""
        return f"{self.layers}.*.{self.within}"


def sites_in(paths: Iterable[str]) -> list[Site]:
    """Of those that lie in a layer of the text model, set by set."""
    matches = (re.fullmatch(r"(.+?)\.(\d+)\.(.+)", path) for path in paths if not _native.is_in_other_tower(path))
    sites = [Site(match[1], int(match[2]), match[3]) for match in matches if match]
    return sorted(sites, key=lambda site: site.pattern)


def find_experts(model: Any) -> list[Site]:
    sites = sites_in(path for path, module in model.named_modules() if has_interface(module) or is_llama4(module))
    if not sites:
        raise UnsupportedError(f"{type(model).__name__} has no experts that use transformers' experts interface")
    return sites


class _Roles:
    """Gives each tensor of a set of experts the name that moiety's reader knows it by."""

    def __init__(self, model: Any, sites: Sequence[Site], layout: Layout, experts: int) -> None:
        self.reordered = False
        self.transposed: set[bool | None] = set()
        self._layout, self._experts = layout, experts
        transforms = get_model_conversion_mapping(model)
        self._renamings = [it for it in transforms if isinstance(it, WeightRenaming)]
        self._converters = [it for it in transforms if isinstance(it, WeightConverter)]
        self._converter_of = {pattern: it for it in self._converters for pattern in it.source_patterns}
        self._known = model.state_dict().keys()
        self._layer_of: dict[str, int] = {}
        prefix = f"{model.base_model_prefix}."  # which transformers adds or removes wherever a name needs it
        for site in sites:
            down = f"{site.path}.down_proj"
            path = model.all_tied_weights_keys.get(down, down).rpartition(".")[0]  # tied experts are stored once
            self._layer_of |= dict.fromkeys((path, path.removeprefix(prefix), prefix + path), site.index)

    def _place(self, name: str) -> tuple[int, str] | None:
        """The layer of a name that lies under the model's experts, and the rest of that name."""
        ends = (dot.start() for dot in re.finditer(r"\.", name))
        return next(
            ((self._layer_of[name[:end]], name[end + 1 :]) for end in ends if name[:end] in self._layer_of), None
        )

    def of(self, name: str) -> tuple[int, str] | None:
        target, pattern = rename_source_key(name, self._renamings, self._converters)
        if found := self._matrix(name, target, pattern):
            return found
        # The mapping knows plain weights alone, so a quantiser's tensors go where their weight would.
        module, _, leaf = name.rpartition(".")
        stack, scale, rest = leaf.partition("_scale")
        for weight, own in ((f"{module}.weight", leaf), (f"{module}.{stack}", scale[1:] + rest)):
            renamed = weight != name and rename_source_key(weight, self._renamings, self._converters)
            if renamed and (found := self._matrix(weight, *renamed)):
                return found[0], f"{found[1]}.{own}"
        place = self._place(target) or (None if target in self._known else self._place(name))
        return None if place is None or pattern is not None else (place[0], f"experts.{place[1]}")

    def _matrix(self, source: str, target: str, pattern: str | None) -> tuple[int, str] | None:
        """The layer and the role of the tensor `source`, if it is a matrix of these experts, or a stack of them."""
        converter: Any = None if pattern is None else self._converter_of[pattern]
        numbers = re.findall(r"\.(\d+)\.", source)
        expert = int(numbers[-1]) if numbers else 0
        if converter is not None and "*" in str(pattern):  # a list of experts may be dealt out to several sets
            share, expert = divmod(expert, self._experts) if converter.target_patterns[1:] else (0, expert)
            if share >= len(converter.target_patterns):
                return None
            target = target.replace(converter.target_patterns[0], converter.target_patterns[share], 1)
        place = self._place(target)
        if place is None or place[1] not in self._layout.matrices:
            return None
        owner, matrix = "experts", place[1]
        transposed: bool | None = self._layout.transposed
        for kind, axis, step in _steps_of(converter):
            if kind == "MergeModulelist" and axis == 0 and not transposed:
                owner = f"experts.{expert}"
            elif kind == "Concatenate" and axis == 1 and not transposed:
                if len(converter.source_patterns) == 2:
                    matrix = ("gate_proj", "up_proj")[converter.source_patterns.index(pattern)]
            elif kind == "Interleave" and axis == (2 if transposed else 1) and not step.inverse:
                self.reordered = True
            elif kind == "Transpose" and {step.dim0 % 3, step.dim1 % 3} == {1, 2}:
                transposed = None if step.check_dims else not transposed
            elif "Dequantize" not in kind:  # moiety's reader judges the scales that such a step would take
                raise UnsupportedError(f"transformers converts tensor '{source}' by {kind}, which moiety cannot follow")
        self.transposed.add(transposed)
        return place[0], f"{owner}.{matrix}"


def _steps_of(converter: Any) -> Iterator[tuple[str, int | None, Any]]:
    """The kind, the axis and the object of each of its operations."""
    for step in () if converter is None else converter.operations:
        if hasattr(step, "stack_dim") and hasattr(step, "concat_dim"):  # both in one
            yield from [("MergeModulelist", step.stack_dim, step), ("Concatenate", step.concat_dim, step)]
        else:
            yield type(step).__name__, getattr(step, "dim", None), step


def describe(model: Any, all_sites: Sequence[Site], pattern: str, names: Iterable[str]) -> dict[str, Any]:
    """The reader's `ExpertsDescription` of one set of experts. `names` are those of the checkpoint's tensors."""
    sites = [site for site in all_sites if site.pattern == pattern]
    modules = [model.get_submodule(site.path) for site in sites]
    if len({(Layout.of(module), module.down_proj.shape) for module in modules}) > 1:
        raise UnsupportedError("its layers' experts differ in number or size, which is not supported")
    layout, down = Layout.of(modules[0]), modules[0].down_proj
    experts, hidden, width = (down.mT if layout.transposed else down).shape

    roles = _Roles(model, sites, layout, experts)
    tensors: dict[int, dict[str, str]] = {site.index: {} for site in sites}
    for name in names:
        if found := roles.of(name):
            tensors[found[0]][name] = found[1]
    if len(roles.transposed) > 1:
        raise UnsupportedError("its experts' matrices are stored in different orientations, which is not supported")
    return {
        "family": getattr(modules[0], "config", model.config).model_type,
        "path": pattern,
        "other_paths": sorted({site.pattern for site in all_sites} - {pattern}),
        "layers": len(model.get_submodule(sites[0].layers)),
        "experts": experts,
        "hidden": hidden,
        "width": width,
        "gated": layout.gated,
        "biases": layout.biased,
        "transposed": layout.transposed,
        "stored_transposed": next(iter(roles.transposed), layout.transposed),
        "interleaved": layout.interleaved,
        "reordered": roles.reordered,
        "tensors": tensors,
    }
