"""A decode step over fixed buffers with its graph, and the few of them that a model keeps."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from ...._errors import UnsupportedError
from ...common.grad_mode import changing_weights
from ...common.usage import Usage
from . import capture
from .branches import side_by_side
from .cache import FixedCache
from .survey import Survey

MOST_GRAPHS = 8
SHARE_OF_MEMORY = 16  # between calls, the graphs' caches keep at most one part in so many of the GPU's memory


class FixedStep:
    """It holds no reference to the model."""

    def __init__(self, cache: FixedCache, inputs: Mapping[str, Any], layers: Collection[Any], adapted: bool) -> None:
        """`inputs` are the model's for one step, without the cache and the mask. `layers` are moiety's."""
        self.cache, self.layers = cache, list(layers)
        self.graph: capture.CudaGraph | None = None
        self.attributes: dict[Any, Any] = {}  # those of a `Survey` that the graph reads
        self._inputs = {name: it.clone() if torch.is_tensor(it) else it for name, it in inputs.items()}
        self.tokens = self._inputs["input_ids"]
        self._mask = self.tokens.new_ones(len(self.tokens), cache.length, dtype=torch.bool)
        self._table = self.tokens.new_full((len(layers), len(self.tokens)), -1, dtype=torch.int32)
        self._rows = {layer: row if adapted else None for layer, row in zip(layers, self._table, strict=True)}

    def choose(self, usage: Usage, mask: Any) -> None:
        """Sets a call's adapters, and its prompts' padding."""
        table = np.full(self._table.shape, -1, np.int32)
        for row, layer in zip(table, self.layers, strict=True):
            if (ids := usage.ids.get(layer)) is not None:
                row.reshape(len(ids), -1).T[:] = ids
        self._table.copy_(torch.from_numpy(table))
        self._mask.fill_(True)
        if mask is not None:
            self._mask[:, : mask.shape[1]] = mask

    def seek(self, filled: int, position_ids: Any) -> None:
        self.cache.position.fill_(filled)
        if position_ids is not None:
            self._inputs["position_ids"].copy_(position_ids)

    def _run(self, model: Any, local: Any, cache_name: str, streams: Any) -> Any:
        outer, device = local.usage, self.tokens.device
        try:
            local.usage, local.id_rows = None, self._rows
            with (
                changing_weights(),
                capture.NumbersOnDevice(),
                _without_cached_casts(device),
                side_by_side(model, streams),
            ):
                cache = {cache_name: self.cache.for_a_step()}
                logits = model(**self._inputs, **cache, attention_mask=self._mask, return_dict=True).logits
        finally:
            local.usage, local.id_rows = outer, None
        self.cache.position.add_(1)
        if (position_ids := self._inputs.get("position_ids")) is not None:
            position_ids.add_(1)
        return logits

    def capture(self, model: Any, local: Any, cache_name: str, graphs: Graphs, found: Survey) -> None:
        """It raises if the step cannot be captured. `seek` must follow."""
        run, device = partial(self._run, model, local, cache_name, graphs.streams), self.tokens.device
        with capture.CudaGraph.recording(graphs.streams):
            for _ in range(2):  # the first run may make small tensors that later ones find
                with self.cache.trial(), capture.HostTraffic(device) as traffic:
                    run()
                if traffic.found is None:
                    self.attributes = {key: it for key, it in found.attributes.items() if it[0] in traffic.storages}
                    self.graph = capture.CudaGraph(run, graphs.any_graph())
                    return
        raise UnsupportedError(f"the host takes part in it, through {traffic.found}")


def _without_cached_casts(device: Any) -> Any:
    """autocast frees its copies of weights when its block ends, and a graph would go on reading them."""
    enabled, dtype = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


class Graphs:
    """Those of a model as one `Survey` has found it. Use them only within its turn."""

    def __init__(self, survey: Survey, device: Any) -> None:
        self.survey = survey
        self.streams = capture.CudaGraph.streams_for(self, device)
        self.refusals: OrderedDict[Hashable, str] = OrderedDict()  # why steps could not be captured
        self._budget = capture.CudaGraph.memory_of(device) // SHARE_OF_MEMORY
        self._steps: OrderedDict[Hashable, FixedStep] = OrderedDict()  # the one that was used longest ago comes first

    def take(self, key: Hashable) -> FixedStep | None:
        """A step is out of the set while a call uses it."""
        return self._steps.pop(key, None)

    def put_back(self, key: Hashable, step: FixedStep) -> None:
        if step.graph is not None and step.cache.bytes <= self._budget:
            self._steps[key] = step
        while len(self._steps) > MOST_GRAPHS or sum(it.cache.bytes for it in self._steps.values()) > self._budget:
            self._steps.popitem(last=False)

    def refuse(self, key: Hashable, reason: str) -> None:
        self.refusals[key] = reason
        if len(self.refusals) > MOST_GRAPHS:
            self.refusals.popitem(last=False)

    def any_graph(self) -> capture.CudaGraph | None:
        """torch frees a pool of memory with its last graph, so the pool is always taken from one that lives."""
        return next((step.graph for step in self._steps.values()), None)
