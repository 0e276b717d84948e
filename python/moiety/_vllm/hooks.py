"""Where the plug-in enters vLLM.

It stands in for `TritonExperts.apply`. That kernel leaves the weights as they were loaded, so a call that moiety
refuses can still go to it. vLLM picks it for adapters, and runs it inside an operator that its compiler does not trace.
"""

from __future__ import annotations

import functools
from typing import Any

from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

from .._serving.refusals import REFUSALS
from . import LOG
from .takeover import Takeover


@functools.cache
def register_hooks() -> None:
    apply, make_kernel = TritonExperts.apply, FusedMoEKernel.__init__

    @functools.wraps(apply)
    def apply_on_moiety(kernel: Any, *arguments: Any, **call: Any) -> Any:
        # Subclasses pass it weights of their own making. vLLM's own call names every argument.
        if type(kernel) is TritonExperts and not arguments:
            try:
                return Takeover.of(kernel).run(kernel, **call)
            except REFUSALS as error:
                LOG.fallback(str(error))
        return apply(kernel, *arguments, **call)

    @functools.wraps(make_kernel)
    def make_kernel_and_log(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        make_kernel(kernel, *arguments, **keywords)
        if (chosen := type(kernel.fused_experts)) is not TritonExperts:
            LOG.fallback(f"vLLM has chosen {chosen.__name__}, and moiety stands in for TritonExperts alone")

    TritonExperts.apply, FusedMoEKernel.__init__ = apply_on_moiety, make_kernel_and_log
