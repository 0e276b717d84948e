"""A checkpoint, opened once: moiety reads all of its files, and transformers is given what moiety does not run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ... import _native
from ..._config import config_to_native, dtype_name
from ..._errors import BadFileError, InvalidArgumentError, UnsupportedError, blamed_on
from ..._experts import Experts
from ..._extending import Hook, hook_to_native
from ..._layer import Layer
from ..common.experts_module import Layout
from .computation import computation_of
from .config import model_class_of, read_config, read_generation_config
from .description import Site, describe, find_experts, sites_in

_FAULTS = {"missing_keys": "is missing", "unexpected_keys": "has no use", "mismatched_keys": "has the wrong shape"}


def subclass(*bases: Any, **members: object) -> Any:
    """A subclass of a model's class, the last base. It keeps its name and module, which transformers looks up."""
    return type(bases[-1].__name__, bases, {"__module__": bases[-1].__module__, **members})


@dataclass(frozen=True)
class Stacks:
    """The routed experts of a site as transformers holds them, which is how PEFT has seen them."""

    path: str
    layout: Layout
    experts: int
    shapes: Mapping[str, tuple[int, int]]  # of each parameter, as an expert's outputs and inputs


class Checkpoint:
    """moiety replaces each whole MoE block where the family's row allows that, and otherwise the routed experts."""

    def __init__(self, folder: Path, fetch_weights: Callable[[], None] | None, whole_blocks: bool = True) -> None:
        """`fetch_weights` is called only once the config has shown that the model can be run.

        Without it the weights are not looked at, and the checkpoint serves only to judge adapters.
        """
        self.folder, self.files = folder, _native.Checkpoint(folder)
        self.block = self.files.block_module() if whole_blocks else None
        self._has_weights = fetch_weights is not None
        self._config = read_config(self.files, folder)
        self.model_class = model_class_of(self._config, folder)
        with blamed_on(BadFileError, f"{folder}: transformers cannot build its model"), torch.device("meta"):
            self.skeleton = self.model_class(copy.deepcopy(self._config))
        with blamed_on(UnsupportedError, str(folder), UnsupportedError):
            self.sites = self._find_blocks(self.block.name) if self.block else find_experts(self.skeleton)
            self._computations = {
                site: computation_of(self.skeleton, site.path) for site in self.sites if not self.block
            }
        if fetch_weights is not None:
            fetch_weights()
        patterns = dict.fromkeys(site.pattern for site in self.sites)
        self._descriptions: dict[str, dict[str, Any]] = {}
        if self.block is None:
            names = [] if fetch_weights is None else self.files.tensor_names()
            with blamed_on(UnsupportedError, str(folder), UnsupportedError):
                self._descriptions = {it: describe(self.skeleton, self.sites, it, names) for it in patterns}
        self._described = ""
        self.models = {pattern: self._files_of(pattern).model() for pattern in patterns}
        self.stacks = {site.path: self._stacks_at(site.path) for site in self.sites}
        self.matrices = {
            path: type(module).forward is torch.nn.Linear.forward
            for path, module in self.skeleton.named_modules()
            if (weight := module._parameters.get("weight")) is not None and weight.ndim == 2
        }
        self.has_jitter = any(
            value
            for site in self.sites
            for module in self.skeleton.get_submodule(site.path).modules()
            for name, value in vars(module).items()
            if name.endswith("jitter_noise")
        )
        self._remove_sites(self.skeleton)

    def for_adapters(self, folders: Iterable[Path], layout: _native.Layout) -> Checkpoint:
        """Itself, or the same files without whole blocks if one of these adapters needs transformers' modules there."""
        if self.block is None:
            return self
        model = next(iter(self.models.values()))
        if not any(_native.AdapterFiles(model, it, layout).exceeds_lora_beside_experts() for it in folders):
            return self
        return Checkpoint(self.folder, (lambda: None) if self._has_weights else None, whole_blocks=False)

    def _stacks_at(self, site: str) -> Stacks:
        path = site if self.block is None else f"{site}.experts"
        module = self.skeleton.get_submodule(path)
        layout = Layout.of(module)
        shapes = {name: getattr(module, name).shape for name in layout.matrices}
        matrices = {name: (it[2], it[1]) if layout.transposed else (it[1], it[2]) for name, it in shapes.items()}
        return Stacks(path, layout, shapes["down_proj"][0], matrices)

    def _find_blocks(self, name: str) -> list[Site]:
        paths = (path for path, module in self.skeleton.named_modules() if "experts" in module._modules)
        sites = [site for site in sites_in(paths) if site.within in (name, "mlp")]
        if not sites:
            raise UnsupportedError("no layer of it has an MoE block")
        theirs, ours = [site.index for site in sites], self.files.model().moe_layers
        if theirs != ours:
            raise UnsupportedError(f"transformers has MoE blocks in layers {theirs}, and moiety in {ours}")
        return sites

    def _files_of(self, pattern: str) -> _native.Checkpoint:
        """The files, with that set of experts as their MoE layers."""
        if self._descriptions and pattern != self._described:
            self.files.describe(self._descriptions[pattern])
            self._described = pattern
        return self.files

    def _remove_sites(self, model: Any) -> None:
        paths = {site.path for site in self.sites}
        for path in paths:
            stand_in = torch.nn.Identity()
            # Some models initialise their experts from the block around them.
            vars(stand_in).update({name: torch.empty(0) for name in model.get_submodule(path)._parameters})
            model.set_submodule(path, stand_in)
        tied = model.all_tied_weights_keys
        model.all_tied_weights_keys = {name: tied[name] for name in tied if name.rpartition(".")[0] not in paths}

    def site_bytes(self) -> dict[Site, int]:
        """In the files."""
        sizes = {pattern: self._files_of(pattern).block_bytes() for pattern in self.models}
        return {site: sizes[site.pattern][site.index] for site in self.sites}

    @property
    def stored_dtype(self) -> str:
        return dtype_name(self._config.dtype or self._config.get_text_config().dtype or "bfloat16")

    def load_site(self, site: Site, dtype: str, options: Mapping[str, object], hook: Hook | None) -> Layer | Experts:
        """`options` are native, and `hook` is the user's `after_gate_up` among them."""
        files = self._files_of(site.pattern)
        if self.block is not None:
            return Layer._loaded(files.load_layer(site.index, options), options)
        config = self._computations[site].config
        options = {**options, "after_gate_up": hook_to_native(self._computations[site].after_gate_up(hook))}
        return Experts._loaded(
            files.load_experts(site.index, config_to_native(config), options), config, dtype, options
        )

    def load_the_rest(self, tensors: dict[str, Any], dtype: str, attention: str | None) -> Any:
        """transformers' model on the CPU, with nothing at the sites."""

        def without_sites(model: Any, *arguments: Any, **keywords: Any) -> None:
            self.model_class.__init__(model, *arguments, **keywords)  # on the meta device, so they take no memory
            self._remove_sites(model)

        generation = read_generation_config(self.files, self.folder, self.model_class)
        with blamed_on(BadFileError, f"{self.folder}: transformers cannot load it"):
            model, outcome = subclass(self.model_class, __init__=without_sites).from_pretrained(
                None,
                config=self._config,
                state_dict=tensors,
                dtype=getattr(torch, dtype),
                attn_implementation=attention,
                generation_config=generation or self._default_generation_config(),
                ignore_mismatched_sizes=True,  # so that the error is ours, and names the tensor
                output_loading_info=True,
            )
        for kind, fault in _FAULTS.items():
            for entry in sorted(outcome[kind]):
                raise BadFileError(f"{self.folder}: tensor '{entry if isinstance(entry, str) else entry[0]}' {fault}")
        model.name_or_path = model.config.name_or_path = str(self.folder)
        return model

    def check_attention(self, attention: str | None) -> None:
        if attention is not None:
            with blamed_on(InvalidArgumentError, "attn_implementation"):
                self.skeleton.set_attn_implementation(attention)

    def _default_generation_config(self) -> Any:
        kind = getattr(self.model_class, "generation_config_class", transformers.GenerationConfig)
        return kind.from_model_config(self._config) if kind is transformers.GenerationConfig else kind()
