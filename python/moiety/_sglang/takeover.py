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
from .weights import PackedInfo, PoolTensors, Weights, addresses_of, check_quant_info

FREE_WEIGHTS = "MOIETY_SGLANG_FREE_WEIGHTS"


def _check_layer(layer: Any) -> None:
    if getattr(layer, "weight_load_method", None) is not None or getattr(layer, "_dwdp_bound", False):
        raise UnsupportedError("the weights are paged or fetched between calls")
    if getattr(layer, "_mega_moe_weights_built", False):
        raise UnsupportedError("the weights are in MegaMoE's layout")


def _options_for(pool: Pool | None) -> Options:
    if pool is not None:
        return pool.options
    return {} if get_lora().enable_lora else {"max_adapters": 0}


def _make_experts(config: ExpertsConfig, weights: Weights, options: Options) -> Experts:
    if weights.is_fp8:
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
        self.packed: PackedInfo | None = None
        self.replaces_v2_runner = False  # then SGLang has nothing of its own for adapters
        self._experts: Experts | None = None
        self._freeable: tuple[Any, ...] = ()
        self._tried = False
        self._refusal = ""
        self._addresses: list[int] = []
        self._pool_addresses: list[int] = []
        self._all_to_all = False
        self._may_bind = True
        self.every.add(self)

    @classmethod
    def of(cls, config: Any) -> Takeover:
        if "moiety" not in vars(config):
            config.moiety = cls()
        takeover: Takeover = config.moiety
        return takeover

    @property
    def engine_has_weights(self) -> bool:
        return not self.freed and self.packed is None

    def try_weights(self, config: Any, info: Any) -> None:
        """Raises if moiety would refuse them. It keeps nothing, since the pool is not yet there."""
        if not self._tried and self._experts is None and self.packed is None:
            check_quant_info(info)
            self._bind(config, info, None, False)
            self._tried, self._experts = self._experts is not None, None
            if not self._tried:
                raise UnsupportedError(self._refusal)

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
        if (experts := self._experts) is None:
            raise UnsupportedError(self._refusal)
        if pool is not None and pool.addresses() != self._pool_addresses:
            self._pool_addresses = []
            pool.views(config).attach_to(experts)
            self._pool_addresses = pool.addresses()
        return experts

    def expect_update(self) -> None:
        self._may_bind = True

    def follow_update(self) -> None:
        if self._experts is not None and not self.freed:
            try:
                self._experts.weights_changed()
            except InvalidArgumentError:  # the update has moved them, so the next call makes the experts again
                self._addresses = []

    def free_originals(self, layer: Any) -> None:
        """Leaves moiety's repacked copy of FP8 weights as the only one. Whatever then reads SGLang's tensors fails."""
        storages = [matrix.untyped_storage() for matrix in self._freeable]
        if self._experts is None or not storages or not all(each.resizable() for each in storages):
            return
        self._experts._release_weights(self._freeable)
        for storage in storages:
            storage.resize_(0)
        self._addresses[: len(storages)] = [matrix.data_ptr() for matrix in self._freeable]
        self.freed = True
        layer._derived_weight_cache_error = f"The experts' weights cannot be updated: {FREE_WEIGHTS} has freed them."
        torch.cuda.empty_cache()  # for the next layer's copy, which is not torch's

    def _bind(self, config: Any, info: Any, pool: PoolTensors | None, all_to_all: bool) -> None:
        self._experts, self._freeable, self._pool_addresses = None, (), []
        try:
            _check_layer(config.layer)
            asked, options = experts_config(config, all_to_all), _options_for(pool.views(config) if pool else None)
            if isinstance(info, PackedInfo):
                self._experts = info.layer.experts(asked, **options)
                self.description = f"{info.layer.scheme.format} weights on {self._experts.device}, packed for moiety"
                return
            weights = Weights(info, config)
            self._experts = _make_experts(asked, weights, options)
        except REFUSALS as error:
            self._refusal = str(error)
            return
        # A copy of the scales alone is far smaller than the weights.
        in_place = self._experts.copied_bytes < sum(each.untyped_storage().nbytes() for each in weights.matrices)
        self._freeable = weights.matrices if weights.is_fp8 and not in_place else ()
        kind = "fp8" if weights.is_fp8 else str(info.w13_weight.dtype).removeprefix("torch.")
        self.description = f"{kind} weights on {self._experts.device}, {'read in place' if in_place else 'repacked'}"
