"""Takes over one layer's quantisation method, from its creation on.

The method keeps its class, whose name steers vLLM's loader, and still makes the parameters. Only the steps that belong
to a kernel are replaced, on that one object. vLLM runs them inside an operator that its compiler does not trace.
"""

from __future__ import annotations

from typing import Any

from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.utils.math_utils import round_up

from .._config import Routing
from .._errors import UnsupportedError
from .._serving.refusals import REFUSALS
from . import LOG, SWITCH
from .bound import BoundExperts
from .formats import GPT_OSS, REPACKED
from .kernel import MoietyExperts
from .updates import note_update

# From these the methods and some models derive a kernel's padding and layout.
_PLAIN_BACKENDS = {"mxfp4_backend": Mxfp4MoeBackend.NONE, "unquantized_backend": UnquantizedMoeBackend.TRITON}
_MXFP4_GROUP = 32


class Takeover:
    def __init__(self, method: Any, layer: Any, vllm_has_a_kernel: bool) -> None:
        self._method, self._layer, moe = method, layer, layer.moe_config
        self.repacks = type(method).__name__ in REPACKED
        self._bound: BoundExperts | None = None
        self._dispatches = True
        hidden, width = moe.hidden_dim, moe.intermediate_size_per_partition
        # gpt-oss's loader gives each rank whole groups. No other padding is needed.
        sizes = hidden, round_up(width, _MXFP4_GROUP) if type(method).__name__ == GPT_OSS else width
        vllms_sizes = method.maybe_roundup_sizes(hidden, width, moe.in_dtype, moe.moe_parallel_config)
        self._vllm_can_run_it = vllm_has_a_kernel and sizes == vllms_sizes
        self._replacements = {name: plain for name, plain in _PLAIN_BACKENDS.items() if name in vars(method)} | {
            "moiety": self,
            "experts_cls": MoietyExperts,
            "maybe_roundup_sizes": lambda *arguments, **keywords: sizes,
            "get_fused_moe_quant_config": lambda layer: FUSED_MOE_UNQUANTIZED_CONFIG,
            "process_weights_after_loading": self._process_weights,
            "apply": self._apply,
        }
        self._replaced = {name: value for name, value in vars(method).items() if name in self._replacements}
        vars(method).update(self._replacements)

    @staticmethod
    def of(module: Any) -> Takeover | None:
        return getattr(getattr(module, "quant_method", None), "moiety", None)

    def _process_weights(self, layer: Any) -> None:
        """vLLM calls it again after each reload, and then also with the LoRA wrapper as `layer`."""
        if self._bound is not None:
            if layer is self._layer:
                self._bound.repack()
                note_update()
            return
        try:
            self._bound = BoundExperts(self._method, layer)
        except REFUSALS as error:
            self._give_back(error)
            return
        method, moe = self._method, layer.moe_config
        method.moe_quant_config = FUSED_MOE_UNQUANTIZED_CONFIG
        dispatch = maybe_make_prepare_finalize(
            moe, method.moe_quant_config, layer._expert_routing_tables(), allow_new_interface=True
        )
        self._dispatches = type(dispatch) is not MoEPrepareAndFinalizeNoDPEPModular
        method.moe_kernel = FusedMoEKernel(dispatch, MoietyExperts(moe, self._bound))
        # The LoRA wrapper would swap the method for one that runs this same kernel, and that cannot reload the weights.
        layer._replace_quant_method = lambda wrapping_method: None

    def _give_back(self, error: Exception) -> None:
        if not self._vllm_can_run_it:
            raise UnsupportedError(
                f"{error}; nor can vLLM run the layer as it was loaded, so unset {SWITCH}"
            ) from error
        LOG.fallback(str(error))
        attributes = vars(self._method)
        for name in self._replacements:
            del attributes[name]
        attributes.update(self._replaced)
        self._method.process_weights_after_loading(self._layer)

    def _apply(
        self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, shared_experts: Any, shared_experts_input: Any
    ) -> Any:
        if self._bound is not None and not self._dispatches and not layer.apply_router_weight_on_input:
            return self._bound(x, Routing(topk_ids, topk_weights), layer.expert_map)  # with no copy of the output
        no_weights = x.new_empty(layer.local_num_experts, 0, 0)
        return self._method.moe_kernel.apply(
            hidden_states=x,
            w1=no_weights,
            w2=no_weights,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
