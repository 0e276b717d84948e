"""A whole `sglang.Engine`. Without SGLang's compiled wheels it has Triton's attention, and stand-ins."""

from __future__ import annotations

import importlib.util
import os
import pickle
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import sgl_kernel_stand_in

from .engine import Adapters, Engine, Prompts, Reply, Setup

_FORCED_OPTIONS: dict[str, Any] = {}
if importlib.util.find_spec("sgl_kernel") is None:
    sgl_kernel_stand_in.install()
    _FORCED_OPTIONS = {"attention_backend": "triton", "sampling_backend": "pytorch"}
    os.environ.update(
        SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
        SGLANG_ENABLE_JIT_DEEPGEMM="0",
        SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python",
    )


def _replace_dummy_weights(setup: Setup) -> None:
    loader: Any = import_module("sglang.srt.model_loader.loader")
    runner = import_module("sglang.srt.model_executor.model_runner").ModelRunner
    load_model = runner.load_model

    def load(self: Any) -> None:
        if setup.before_loading:
            setup.before_loading()
        load_model(self)
        self.load_config = type(self.load_config)()  # adapters cannot be loaded under the format "dummy"

    loader.initialize_dummy_weights, runner.load_model = setup.fill_weights, load


def _scheduler_process(setup: Setup, *args: Any, **kwargs: Any) -> None:
    scheduler = import_module("sglang.srt.managers.scheduler")

    def answer(self: Any, request: Any) -> Any:
        pickle.loads(bytes.fromhex(request.parameters["function"]))()
        return scheduler.RpcReqOutput(success=True, message="")

    scheduler.Scheduler.handle_rpc_request = answer  # only `call_in_workers` reaches it: no server listens
    sgl_kernel_stand_in.suit_triton_3_6()
    if setup.ranks > 1:  # its gather of the logits by multicast needs a GPU for each rank
        gather = import_module("sglang.srt.distributed.device_communicators.triton_symm_mem_ag").MultimemAllGatherer
        gather._create_state = lambda *args, **kwargs: None
    if setup.fill_weights:
        _replace_dummy_weights(setup)
    scheduler.run_scheduler_process(*args, **kwargs)


def _options(setup: Setup) -> dict[str, Any]:
    options = {
        "model_path": str(setup.model),
        "load_format": "dummy" if setup.fill_weights else "auto",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "disable_radix_cache": True,
        "host": "127.0.0.1",
        "log_level": "info",
        "decode_log_interval": 10**6,
        "watchdog_timeout": 3000,  # its kernels may take minutes to build
        "context_length": 1024,
        "chunked_prefill_size": 8192,
        "max_running_requests": max(setup.decode_graphs),
        "cuda_graph_bs_decode": list(setup.decode_graphs),
        "cuda_graph_bs_prefill": list(setup.prefill_graphs),
        # So the cache has this size, whatever other processes take of the GPU.
        "max_total_tokens": setup.kv_tokens,
        "mem_fraction_static": 0.99,
    }
    if setup.adapters:
        options["lora_paths"] = [f"{path.name}={path}" for path in setup.adapters]
        options["max_lora_rank"] = setup.rank
        options["max_loras_per_batch"] = len(setup.adapters)
    if setup.ranks > 1:
        options["tp_size"], options["ep_size"] = setup.ranks, setup.ranks if setup.expert_parallel else 1
        options["disable_custom_all_reduce"] = True
    return options | _FORCED_OPTIONS | dict(setup.options)


class SglangEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        os.environ.update(
            SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{setup.scratch}/store",
            SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK="0",
        )
        entry: Any = import_module("sglang.srt.entrypoints.engine")
        entry.compute_local_gpu_id = lambda *args, **kwargs: 0
        entry.Engine.run_scheduler_process_func = staticmethod(partial(_scheduler_process, setup))
        self._engine = entry.Engine(**_options(setup))
        self._loaded = set(setup.adapters)

    def _generate(self, prompts: Prompts, adapters: Adapters, new_tokens: int, **more: Any) -> Any:
        for path in {each for each in adapters if each} - self._loaded:
            result = self._engine.load_lora_adapter(path.name, str(path))
            if not result.success:
                raise RuntimeError(f"SGLang cannot load {path}: {result.error_message}")
            self._loaded.add(path)
        if any(adapters):
            more["lora_path"] = [path and path.name for path in adapters]
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return self._engine.generate(input_ids=list(prompts), sampling_params=sampling, **more)

    def generate(self, prompts: Prompts, adapters: Adapters, new_tokens: int) -> None:
        self._generate(prompts, adapters, new_tokens)

    def generate_with_logprobs(self, prompts: Prompts, adapters: Adapters, new_tokens: int) -> list[Reply]:
        replies = []
        outputs = self._generate(prompts, adapters, new_tokens, return_logprob=True, logprob_start_len=0)
        for prompt, output in zip(prompts, outputs, strict=True):
            entries = output["meta_info"]["input_token_logprobs"] + output["meta_info"]["output_token_logprobs"]
            # In a prompt's entries SGLang reports the vocabulary's last token as 0.
            tokens = prompt + [entry[1] for entry in entries[len(prompt) :]]
            replies.append(Reply(tokens, [entry[0] for entry in entries[1:]]))
        return replies

    def call_in_workers(self, function: Callable[[], None]) -> None:
        self._engine.collective_rpc("call", function=pickle.dumps(function).hex())

    def update_weights(self, model: Path) -> None:
        succeeded, message, *_ = self._engine.update_weights_from_disk(str(model))
        if not succeeded:
            raise RuntimeError(f"SGLang cannot update its weights from {model}: {message}")


ENGINE = SglangEngine
