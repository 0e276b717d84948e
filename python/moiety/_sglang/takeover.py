"""The `Experts` that stands in for one SGLang layer, kept in step with that layer's weights."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, ClassVar

import torch
from sglang.srt.runtime_context import get_lora

from .._block import Options
from .._config import ExpertsConfig
from .._errors import InvalidArgumentError, UnsupportedError
from .._experts import Experts
from .._serving.pool import Pool
from .._serving.refusals import REFUSALS, refuse_during_capture
from .config import experts_config
from .weights import PoolTensors, Weights, addresses_of, check_quant_info

FREE_WEIGHTS = "MOIETY_SGLANG_FREE_WEIGHTS"


def _check_layer(layer: Any) -> None:
    if getattr(layer, "weight_load_method", None) is not None or getattr(layer, "_dwdp_bound", False):
        raise UnsupportedError("the weights are paged or fetched between calls")
    if getattr(layer, "_mega_moe_weights_built", False):
        raise UnsupportedError("the weights are in MegaMoE's layout")


def _make_experts(config: ExpertsConfig, weights: Weights, pool: Pool | None) -> Experts:
    options: Options = {}
    if pool is not None:
        options = pool.options
    elif not get_lora().enable_lora:
        options = {"max_adapters": 0}
    if weights.format == "fp8":
        # SGLang rounds the activations too. Where moiety cannot, they stay in 16 bits.
        with contextlib.suppress(UnsupportedError):
            return Experts(config, weights.views, **(options | {"fp8_activations": True}))
    return Experts(config, weights.views, **options)


class Takeover:
    """A layer's runners, with adapters and without, have one config, and through it one of these."""

    every: ClassVar[weakref.WeakSet[Takeover]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.description = ""
        self.freed = False
        self._bound: tuple[Experts, Weights] | None = None
        self._refusal = ""
        self._addresses: list[int] = []
        self._pool_addresses: list[int] = []
        self._all_to_all = False
        self._may_bind = True
        self._in_place = False
        self.every.add(self)

    @classmethod
    def of(cls, config: Any) -> Takeover:
        if "moiety" not in vars(config):
            config.moiety = cls()
        takeover: Takeover = config.moiety
        return takeover

    def experts(self, config: Any, info: Any, pool: PoolTensors | None, all_to_all: bool) -> Experts:
        """Makes them the first time, and after an update that moved the weights. Otherwise graphs depend on them."""
        check_quant_info(info)
        addresses = addresses_of(info)
        if addresses != self._addresses or all_to_all != self._all_to_all:
            if not self._may_bind:
                raise UnsupportedError("the layer's weights, scales or dispatcher change from one call to the next")
            refuse_during_capture(info.w13_weight)
            self._bind(config, info, pool, all_to_all)
            self._addresses, self._all_to_all, self._may_bind = addresses, all_to_all, False
        if self._bound is None:
            raise UnsupportedError(self._refusal)
        experts = self._bound[0]
        if pool is not None and pool.addresses() != self._pool_addresses:
            self._pool_addresses = []
            pool.views(config).attach_to(experts)
            self._pool_addresses = pool.addresses()
        return experts

    def expect_update(self) -> None:
        self._may_bind = True

    def follow_update(self) -> None:
        if self._bound is not None and not self.freed:
            experts, weights = self._bound
            weights.refresh()
            try:
                experts.weights_changed()
            except InvalidArgumentError:  # the update has moved them, so the next call makes the experts again
                self._addresses = []

    def free_originals(self, layer: Any) -> None:
        """Leaves moiety's repacked copy as the only one. Whatever then reads SGLang's tensors fails."""
        if self._bound is None:
            return
        weights = self._bound[1]
        storages = [matrix.untyped_storage() for matrix in weights.matrices]
        if self._in_place or weights.format is None or not all(each.resizable() for each in storages):
            return
        self._bound[0]._release_weights(weights.matrices)
        for storage in storages:
            storage.resize_(0)
        self._addresses[: len(storages)] = [matrix.data_ptr() for matrix in weights.matrices]
        self.freed = True
        layer._derived_weight_cache_error = f"The experts' weights cannot be updated: {FREE_WEIGHTS} has freed them."
        torch.cuda.empty_cache()  # for the next layer's copy, which is not torch's

    def _bind(self, config: Any, info: Any, pool: PoolTensors | None, all_to_all: bool) -> None:
        self._bound, self._pool_addresses = None, []
        try:
            _check_layer(config.layer)
            weights = Weights(info, config)
            experts = _make_experts(experts_config(config, all_to_all), weights, pool.views(config) if pool else None)
        except REFUSALS as error:
            self._refusal = str(error)
            return
        self._bound = experts, weights
        kind = weights.format or str(info.w13_weight.dtype).removeprefix("torch.")
        # A copy of the scales alone is far smaller than the weights.
        self._in_place = experts.copied_bytes < sum(each.untyped_storage().nbytes() for each in weights.matrices)
        how = "read in place" if self._in_place else "repacked"
        self.description = f"{kind} weights on {experts.device}, {how}"
