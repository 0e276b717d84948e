"""A whole `vllm.LLM`. Without its FlashAttention libraries it has Triton's attention."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import importlib.util
import json
import operator
import os
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from .engine import Adapters, Engine, Prompts, Reply, Setup

_PACKAGE = Path(str(importlib.metadata.distribution("vllm").locate_file("vllm")))
_FORCED_OPTIONS: dict[str, Any] = {}


def _do_without(*modules: str) -> None:
    """vLLM imports these, and never calls them under Triton's attention and with no grammar."""
    for name in modules:
        sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))


# One rank then runs in the script's own process.
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="spawn")
_do_without(*(name for name in ("xgrammar", "llguidance") if importlib.util.find_spec(name) is None))
if not any(_PACKAGE.glob("vllm_flash_attn/_vllm_fa2_C*")):
    _do_without("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C")
    _FORCED_OPTIONS = {"attention_backend": "TRITON_ATTN"}
    os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_USE_DEEP_GEMM="0")


def _module(name: str) -> Any:
    return import_module(f"vllm.{name}")


def _replace_dummy_weights(fill: Callable[[Any], None], before_loading: Callable[[], None] | None) -> None:
    loader = _module("model_executor.model_loader.dummy_loader").DummyModelLoader
    load_model = loader.load_model

    def load(*args: Any, **kwargs: Any) -> Any:
        if before_loading:
            before_loading()
        return load_model(*args, **kwargs)

    loader.load_model, loader.load_weights = load, lambda self, model, *args, **kwargs: fill(model)


def _kv_cache_bytes(setup: Setup) -> int:
    config = json.loads((setup.model / "config.json").read_text())
    values: int = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    return setup.kv_tokens * values * 2


def _options(setup: Setup) -> dict[str, Any]:
    # vLLM captures no large prefill by default, so of those sizes it gets the least.
    graphs = {"cudagraph_capture_sizes": [*setup.decode_graphs, min(setup.prefill_graphs)]}
    options = {
        "model": str(setup.model),
        "load_format": "dummy" if setup.fill_weights else "auto",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": 1024,
        "max_num_batched_tokens": 8192,
        "max_num_seqs": max(setup.decode_graphs),
        # So the cache has this size, whatever other processes take of the GPU.
        "kv_cache_memory_bytes": _kv_cache_bytes(setup),
        "gpu_memory_utilization": 0.01,
    }
    if setup.adapters:
        options |= {"enable_lora": True, "max_loras": len(setup.adapters), "max_lora_rank": setup.rank}
    if setup.ranks > 1:
        options |= {"tensor_parallel_size": setup.ranks, "enable_expert_parallel": setup.expert_parallel}
        options |= {"distributed_executor_backend": "mp", "disable_custom_all_reduce": True}
    compilation = {"compilation_config": graphs | setup.options.get("compilation_config", {})}
    return options | _FORCED_OPTIONS | dict(setup.options) | compilation


class VllmEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        # An engine must not find a model that another compiled.
        os.environ.update(VLLM_CACHE_ROOT=str(setup.scratch / "cache"), VLLM_ALLREDUCE_USE_SYMM_MEM="0")
        # A new process would lack the modules that `_do_without` replaced.
        _module("model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()
        # Its own choice is a free port, which another engine could take first.
        for executor in ("uniproc_executor", "multiproc_executor"):
            _module(f"v1.executor.{executor}").get_distributed_init_method = lambda *_: f"file://{setup.scratch}/store"
        if setup.ranks > 1:  # `device_ids` may not name a GPU twice
            _module("engine.arg_utils").EngineArgs._resolve_device_ids = lambda self: [0] * setup.ranks
        if setup.fill_weights:
            _replace_dummy_weights(setup.fill_weights, setup.before_loading)
            # Pinning each expert's factors only slows the load.
            _module("lora.lora_model").PIN_MEMORY = _module("lora.model_manager").PIN_MEMORY = False
        self._llm = _module("entrypoints.llm").LLM(**_options(setup))
        self._requests: dict[Path, Any] = {}

    def _request(self, adapter: Path) -> Any:
        if adapter not in self._requests:
            number = len(self._requests) + 1
            self._requests[adapter] = _module("lora.request").LoRARequest(adapter.name, number, str(adapter))
        return self._requests[adapter]

    def _generate(self, prompts: Prompts, adapters: Adapters, new_tokens: int, **more: Any) -> Any:
        greedy = {"temperature": 0, "max_tokens": new_tokens, "ignore_eos": True, "detokenize": False}
        return self._llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            _module("sampling_params").SamplingParams(**greedy, **more),
            lora_request=[path and self._request(path) for path in adapters] if any(adapters) else None,
            use_tqdm=False,
        )

    def generate(self, prompts: Prompts, adapters: Adapters, new_tokens: int) -> None:
        self._generate(prompts, adapters, new_tokens)

    def generate_with_logprobs(self, prompts: Prompts, adapters: Adapters, new_tokens: int) -> list[Reply]:
        replies = []
        for output in self._generate(prompts, adapters, new_tokens, logprobs=0, prompt_logprobs=0):
            tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
            entries = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
            if len(entries) != len(tokens) - 1 or not all(map(operator.contains, entries, tokens[1:])):
                raise RuntimeError(f"reply {len(replies)} is {tokens}, but vLLM scored {[*map(list, entries)]}")
            logprobs = [entry[token].logprob for token, entry in zip(tokens[1:], entries, strict=True)]
            replies.append(Reply(tokens, logprobs))
        return replies

    def call_in_workers(self, function: Callable[[], None]) -> None:
        self._llm.collective_rpc(lambda worker: function())

    def update_weights(self, model: Path) -> None:
        self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(model)})


ENGINE = VllmEngine
