"""What SGLang lacks on a machine without a GPU and without its compiled wheel. As a program, it starts its server."""

import functools
import importlib
import inspect
import multiprocessing
import os
import sys
from unittest import mock

import torch


def unpinned(make):
    return functools.wraps(make)(lambda *args, pin_memory=False, **options: make(*args, **options))


def sort_pairs(ids, experts, block, sorted_pairs, block_experts, total, *rest):
    """The one kernel of that wheel which the Triton runner needs. Id -1 comes first."""
    sorted_pairs.fill_(ids.numel())
    end = 0
    for expert in range(-1, experts - 1):
        pairs = (ids.flatten() == expert).nonzero().flatten()
        blocks = -(-len(pairs) // block)
        sorted_pairs[end : end + len(pairs)] = pairs
        block_experts[end // block : end // block + blocks] = expert
        end += blocks * block
    total.fill_(end)


def use_gloo_alone():
    """Its groups would also start NCCL, which needs a GPU for each rank."""
    from sglang.srt.distributed.parallel_state import GroupCoordinator

    start = GroupCoordinator.__init__
    off = {"use_pynccl": False, "use_custom_allreduce": False}
    GroupCoordinator.__init__ = lambda *args, **options: start(*args, **options | off)


def allow_several_ranks():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.moe.token_dispatcher import standard

    use_gloo_alone()
    parallel_state._is_cpu = True  # its collectives are otherwise operators for CUDA only, as this one always is
    parallel_state.inplace_all_reduce = inspect.unwrap(parallel_state.inplace_all_reduce)
    standard.get_device = lambda: "cpu"
    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda backend: 1  # the length of a padding request
    importlib.import_module("deep_ep_stand_in").install()
    # Spawned ranks would spend most of a test's time on importing SGLang again.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = mock.Mock()
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"


def prepare():
    os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")
    from sglang.kernels.ops.lora.moe import fused_moe_lora_kernel
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    torch.tensor, torch.empty = unpinned(torch.tensor), unpinned(torch.empty)
    importlib.import_module(f"{fused_moe.__package__}.moe_align_block_size").sgl_moe_align_block_size = sort_pairs
    fused_moe_triton_config.get_device_name = lambda: "cpu"
    # These two are operators for CUDA only.
    fused_moe.outplace_fused_experts = fused_moe.outplace_fused_experts.__wrapped__
    fused_moe_lora_kernel.fused_moe_lora = fused_moe_lora_kernel._fused_moe_lora
    UnquantizedFusedMoEMethod.forward_native = UnquantizedFusedMoEMethod.forward_cuda  # the path with a MoeRunner


if __name__ in ("__main__", "__mp_main__"):  # the second in the processes that the server spawns
    prepare()
    sys.modules["vllm._custom_ops"] = mock.Mock(spec=["rotary_embedding"])  # imported, and not called

if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    if "--tp-size" in sys.argv:
        allow_several_ranks()
    launch_server(prepare_server_args(sys.argv[1:]))
