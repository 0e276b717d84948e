"""A model from `load_model` as an adapter must fit it. It never changes, so threads read it outside the turn."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ... import _native
from .checkpoint import Checkpoint, Stacks
from .direct_reads import reads_directly
from .packed_linear import PackedLinear


@dataclass(frozen=True)
class Outline:
    sets: Sequence[tuple[_native.Model, int]]  # each set of experts, and how many of moiety's layers it has
    layers: str  # the path of the list of layers
    modules: Mapping[str, Any]  # by the paths that they have before PEFT wraps any
    blocks: frozenset[str]  # those whose routed experts alone are moiety's
    embeddings: Any  # this and the head may be None
    head: Any
    is_head_tied: bool
    renamings: Sequence[Any]  # transformers', from a checkpoint's names to the model's
    stacks: Mapping[str, Stacks]  # by the paths of moiety's layers, in their order
    # The modules of transformers' own model that have a matrix as their weight, and whether each is a plain linear one.
    matrices: Mapping[str, bool]
    model_class: Any  # transformers' own

    @classmethod
    def of(cls, checkpoint: Checkpoint, model: Any) -> Outline:
        sites = checkpoint.sites
        embeddings = head = None
        with contextlib.suppress(NotImplementedError):  # a model with several decoders does not say which is meant
            embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        return cls(
            [(native, len(native.moe_layers)) for native in checkpoint.models.values()],
            sites[0].layers,
            dict(model.named_modules(remove_duplicate=False)),
            frozenset() if checkpoint.block else frozenset(site.path.rpartition(".")[0] for site in sites),
            embeddings,
            head,
            head is not None and bool(getattr(model.config, "tie_word_embeddings", False)),
            [it for it in get_model_conversion_mapping(model) if isinstance(it, WeightRenaming)],
            checkpoint.stacks,
            checkpoint.matrices,
            checkpoint.model_class,
        )

    @functools.cached_property
    def path_of(self) -> Mapping[Any, str]:
        return {module: path for path, module in self.modules.items()}

    def tensor(self, name: str) -> Any:
        """A parameter, a buffer or a packed weight; or None."""
        path, _, leaf = name.rpartition(".")
        module = self.modules.get(path)
        if isinstance(module, PackedLinear) and leaf == "weight":
            return module.weight
        return None if module is None else module._parameters.get(leaf, module._buffers.get(leaf))

    def is_read_by_parent(self, name: str) -> bool:
        *above, child, leaf = name.split(".")
        # Models index their embeddings only to find ids again, or for a placeholder that they overwrite.
        may_index = self.modules[name.rpartition(".")[0]] is self.embeddings
        return reads_directly(self.modules[".".join(above)], child, leaf, may_index=may_index)

    def present_name(self, name: str) -> str:
        """An adapter from an earlier transformers, or from a model's own code, has the checkpoint's names."""
        path, marker, rest = name.partition(".lora_")
        weight = f"{path}.weight" if marker else name
        if self.tensor(weight) is not None:
            return name
        renamed: str = rename_source_key(weight, self.renamings, [])[0]
        if self.tensor(renamed) is None:
            return name
        return renamed.removesuffix(".weight") + marker + rest if marker else renamed

    def is_in_block(self, path: str) -> bool:
        while path and path not in self.blocks:
            path = path.rpartition(".")[0]
        return bool(path)
