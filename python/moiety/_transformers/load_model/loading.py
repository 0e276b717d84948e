"""`load_model`: puts moiety's layers and transformers' other modules together, each on its device."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from tqdm.auto import tqdm

from ..._config import dtype_name
from ..._extending import Hook
from ..common.experts_module import forward_llama4
from .blocks import LoadedBlock, LoadedExperts
from .checkpoint import Checkpoint, subclass
from .dense_weights import DenseWeights
from .description import Site
from .devices import Request, place, plan
from .loaded import LoadedModel
from .outline import Outline
from .selection import Selection
from .store import Limits

_BITS = {"int4": 4, "int8": 8, "fp8": 8}


@contextmanager
def _progress_of_transformers(shown: bool) -> Iterator[None]:
    logging = transformers.utils.logging
    hide = not shown and logging.is_progress_bar_enabled()
    if hide:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            logging.enable_progress_bar()


def _site_bytes(checkpoint: Checkpoint, dtype: str, options: Mapping[str, Any]) -> dict[Site, int]:
    """About what each will take in memory. It is too much for quantised files that are loaded as a wider dtype."""
    rounding = options["quantize"]
    bits = getattr(torch, dtype).itemsize * 8 if rounding is None else _BITS[rounding["format"]] + 0.5
    ratio = bits / (getattr(torch, checkpoint.stored_dtype).itemsize * 8)
    return {site: int(size * ratio) for site, size in checkpoint.site_bytes().items()}


def load(
    checkpoint: Checkpoint,
    request: Request,
    dtype: object,
    attention: str | None,
    progress: bool,
    options: Mapping[str, Any],
    hook: Hook | None,
    limits: Limits,
    dequantize_dense: bool,
) -> Any:
    """`options` are the native ones for each layer, but for the device. `hook` is the user's `after_gate_up`."""
    dtype, sites = dtype_name(checkpoint.stored_dtype if dtype is None else dtype), checkpoint.sites
    checkpoint.check_attention(attention)
    skeleton, threads = checkpoint.skeleton, options.get("threads", 0)
    # They are read at the first use, so that bad arguments are refused before that.
    dense = functools.cache(
        lambda: DenseWeights(checkpoint.files, checkpoint.folder, skeleton, dtype, dequantize_dense)
    )
    devices = plan(request, skeleton, _site_bytes(checkpoint, dtype, options), lambda: dense().packed_bytes(), dtype)
    layers = {
        site: checkpoint.load_site(site, dtype, {**options, "device": str(devices.of_site(site))}, hook)
        for site in tqdm(sites, desc="Loading MoE layers", unit="layer", disable=not progress)
    }
    with _progress_of_transformers(progress):
        model = checkpoint.load_the_rest(dense().take_state_dict(), dtype, attention).requires_grad_(False)
    dense().install(model, devices.of, threads)
    place(model, devices)
    return assemble(checkpoint, model, layers, limits, threads)


def assemble(checkpoint: Checkpoint, model: Any, layers: Mapping[Site, Any], limits: Limits, threads: int) -> Any:
    """Puts moiety's layers into transformers' model, which has nothing at the sites."""
    selection, outline = Selection(lacks_jitter=checkpoint.has_jitter), Outline.of(checkpoint, model)
    for site, layer in layers.items():
        if checkpoint.block is None:
            experts = checkpoint.stacks[site.path].experts
            model.set_submodule(site.path, LoadedExperts(layer, site.path, selection, experts))
            block = model.get_submodule(site.path.rpartition(".")[0])
            block.register_forward_pre_hook(selection.before_block, with_kwargs=True)
            if checkpoint.stacks[site.path].layout.llama4:
                block.forward = functools.partial(forward_llama4, block)
        else:
            model.set_submodule(site.path, LoadedBlock(layer, site.path, selection, checkpoint.block.returns_pair))
    kind = checkpoint.model_class
    model.__class__ = subclass(LoadedModel, kind, forward=LoadedModel._forward_over(kind.forward))
    model._base_name = str(checkpoint.folder)
    model._adopt(selection, outline, list(layers.values()), limits, threads)
    return model.eval()
