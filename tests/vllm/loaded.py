"""A checkpoint in vLLM's own model, loader and LoRA manager, with no engine around them."""

import functools
import tempfile

import on_the_cpu
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry

from moiety import _vllm

ADAPTERS = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
TOKENS = 12


@functools.cache
def _start():
    on_the_cpu.prepare()
    _vllm.register()
    registry._run_in_subprocess = lambda inspect: inspect()  # which saves importing vLLM again
    return tempfile.TemporaryDirectory()


def make_config(checkpoint, **flags):
    store = _start().name
    sizes = {"max_model_len": 64, "max_num_seqs": 16, "max_num_batched_tokens": 64}
    plain = {"skip_tokenizer_init": True, "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    config = EngineArgs(str(checkpoint.path), **sizes | plain | flags).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{store}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
    return config


def make_layer(config, *sizes, **options):
    """One `RoutedExperts`, with weights that are not yet loaded."""
    factory = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
    prefix = f"layers.{len(config.compilation_config.static_forward_context)}.experts"
    with set_current_vllm_config(config):
        return factory(*sizes, prefix=prefix, **options).routed_experts


class Loaded:
    def __init__(self, checkpoint, **flags):
        self.checkpoint, self.config = checkpoint, make_config(checkpoint, **flags)
        with set_current_vllm_config(self.config):
            self.model = get_model(vllm_config=self.config)
            self.block = self.model.model.layers[0].mlp
            self.layer = self.block.experts.routed_experts
            if self.config.lora_config:
                device = torch.device("cpu")
                self.manager = LRUCacheWorkerLoRAManager(self.config, device, self.model.embedding_modules)
                self.manager.create_lora_manager(self.model, self.config)

    def use(self, names):
        """Gives each token the adapter of that name, a letter, or none. vLLM loads and evicts them as it must."""
        ids = [ord(name) if name else 0 for name in names]
        requests = {LoRARequest(name, ord(name), str(self.checkpoint.folder / name)) for name in names if name}
        self.manager.set_active_adapters(requests, LoRAMapping(tuple(ids), (0,), is_prefill=True))

    @torch.inference_mode()
    def __call__(self, x):
        with set_forward_context(None, self.config, num_tokens=len(x)):
            return self.block(x.to(self.checkpoint.dtype)).float()


@torch.no_grad()
def inputs_for(checkpoint):
    """Tokens whose choice of experts no rounding can change."""
    x = torch.randn(8 * TOKENS, checkpoint.dense.config.hidden_size).to(checkpoint.dtype).float()
    block = checkpoint.dense.model.layers[0].mlp
    router = block.router if hasattr(block, "router") else block.gate
    logits = (x @ router.weight.T).sort(descending=True).values
    return x[(logits[:, 1] - logits[:, 2]).topk(TOKENS).indices]


@torch.no_grad()
def reference(model, x):
    output = model.model.layers[0].mlp(x[None])
    return (output[0] if isinstance(output, tuple) else output)[0]


def assert_near(actual, expected):
    """For each token. An adapter's effect that is a tenth too weak fails."""
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03
