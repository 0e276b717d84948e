"""What vLLM's CUDA wheel lacks to run on its CPU platform. As a program, it starts vLLM's server."""

import runpy

import torch

KERNELS = ("MARLIN", "TRITON")


def store(key, value, key_cache, value_cache, slots, *args, **options):
    size, live = key_cache.shape[2], slots >= 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[live] // size, :, slots[live] % size] = new[: len(slots)][live]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    for start, end, length, blocks in zip(
        query_start_loc, query_start_loc[1:], seq_lens.tolist(), block_table, strict=False
    ):
        key, value = (
            cache[blocks.long()].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(int(length - (end - start)))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), key, value, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def route(weights, ids, positions, logits, renormalize, *args, **options):
    weights[:], ids[:] = logits.float().softmax(1).topk(ids.shape[1])
    if renormalize:
        weights /= weights.sum(1, keepdim=True)


def gather_rows(group, tensors, dim, sizes):
    by_rank = [None] * group.world_size
    torch.distributed.all_gather_object(by_rank, tensors, group.cpu_group)
    return [torch.cat(parts) for parts in zip(*by_rank, strict=True)]


def sum_and_scatter_rows(group, tensor, dim, sizes):
    torch.distributed.all_reduce(total := tensor.float(), group=group.cpu_group)
    return total.split(sizes)[group.rank_in_group].to(tensor.dtype)


def allow_gpu_kernels():
    """vLLM must find a kernel of its own for a layer before the plug-in takes it. These never run."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExpertsBase
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts, TritonWNA16Experts
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16
    from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
    from vllm.platforms import current_platform

    for kernel in (MarlinExpertsBase, TritonExperts, TritonWNA16Experts):
        kernel._supports_current_device = staticmethod(lambda: True)
    int_wna16._get_priority_backends = lambda: [each for each in int_wna16.WNA16MoEBackend if each.name in KERNELS]
    AutoAWQConfig.get_min_capability = classmethod(lambda cls: -1)
    type(current_platform).num_compute_units = classmethod(lambda cls, device=0: 1)


def prepare():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.v1.attention.backends import cpu_attn

    ops = cpu_attn.ops
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    ops.cpu_attn_get_scheduler_metadata = lambda **options: None
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store, attend
    ops.topk_softmax = route  # which 0.26.0 lacks
    cpu_attn._get_attn_isa = lambda *args, **options: "vec"
    cpu_attn.CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda cls: [])  # any
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False  # so ranks use torch.distributed
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather_rows, sum_and_scatter_rows
    allow_gpu_kernels()


if __name__ in ("__main__", "__mp_main__"):  # the second in the processes that the server spawns
    prepare()

if __name__ == "__main__":
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")
