"""The `Experts` of one vLLM layer, bound to its weights and to its part of the LoRA pool."""

from __future__ import annotations

from typing import Any

from .._config import Routing
from .._experts import Experts
from .._serving.packed import PackedLayer
from .._serving.refusals import refuse_during_capture
from . import LOG
from .config import experts_config, geometry_of, pool_of
from .formats import scheme_of
from .in_place import InPlace, InPlaceLayer
from .updates import Follower, finish_updates


class BoundExperts(Follower):
    """If moiety refuses the weights, making one raises and leaves the layer as it was."""

    def __init__(self, method: Any, layer: Any) -> None:
        self._config, self._geometry = experts_config(layer.moe_config), geometry_of(layer.moe_config)
        self._method_name = type(method).__name__
        self._weights: InPlaceLayer | PackedLayer
        scheme = scheme_of(method, layer)
        if isinstance(scheme, InPlace):
            self._weights = InPlaceLayer(layer, scheme, self._geometry)
            self._kind = "fp8" if scheme.scales else str(self._geometry.dtype).removeprefix("torch.")
        else:
            self._weights, self._kind = PackedLayer(layer, scheme, self._geometry), scheme.format
        self._experts: Experts | None = None
        self._addresses: list[int] = []
        self._lora: Any = None
        super().__init__()

    def use_pool(self, lora: Any) -> None:
        """Takes a `MoELoRAContext`."""
        self._experts, self._lora = None, lora

    def repack(self) -> None:
        if isinstance(self._weights, PackedLayer):
            self._weights.pack()

    def follow_update(self) -> None:
        if self._experts is None:
            return
        if isinstance(self._weights, InPlaceLayer) and not self._has_moved():
            self._experts.weights_changed()  # vLLM writes through `.data`, which leaves no trace
        self._clear_unwritten_slots()

    def __call__(self, x: Any, routing: Routing, expert_map: Any, out: Any = None) -> Any:
        finish_updates()
        if self._experts is None or self._has_moved():
            refuse_during_capture(x)
            self._experts = self._make()
        ids = enabled = None
        if (lora := self._lora) is not None:
            # A graph that is captured without adapters is replayed with them, so the device alone decides who has one.
            gathered, enabled = lora.local_token_lora_mapping, lora.adapter_enabled
            ids = (lora.punica_wrapper._token_lora_indices if gathered is None else gathered)[: len(x)]
        return self._experts(x, routing, ids, adapter_enabled=enabled, expert_map=expert_map, out=out)

    def _has_moved(self) -> bool:
        return isinstance(self._weights, InPlaceLayer) and self._weights.addresses() != self._addresses

    def _make(self) -> Experts:
        """In vLLM's profiling run, which comes after the pool is made and before any graph is captured."""
        pool = None if self._lora is None else pool_of(self._lora, self._geometry)
        experts = self._weights.experts(self._config, **(pool.options if pool else {"max_adapters": 0}))
        if pool is not None:
            pool.attach_to(experts)
            self._clear_unwritten_slots()
        how = "repacked"
        if isinstance(self._weights, InPlaceLayer):
            how, self._addresses = "read in place", self._weights.addresses()
        LOG.takeover(f"{self._kind} weights on {experts.device}, {how}", self._method_name, pool is not None)
        return experts

    def _clear_unwritten_slots(self) -> None:
        """vLLM does not initialise this buffer, at first or after a deep sleep, and rows that pad a batch read it."""
        if self._lora is not None:
            slots = self._lora.punica_wrapper._token_lora_indices
            slots.masked_fill_((slots < 0) | (slots >= self._lora.max_loras), -1)
