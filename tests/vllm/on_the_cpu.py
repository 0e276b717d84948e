"""What vLLM's CUDA wheel lacks to run on its CPU platform. As a program, it starts vLLM's server."""

import runpy

import torch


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


def prepare():
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.v1.attention.backends import cpu_attn

    ops = cpu_attn.ops
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    ops.cpu_attn_get_scheduler_metadata = lambda **options: None
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store, attend
    cpu_attn._get_attn_isa = lambda *args, **options: "vec"
    cpu_attn.CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda cls: [])  # any
    TritonExperts._supports_current_device = staticmethod(lambda: True)


if __name__ in ("__main__", "__mp_main__"):  # the second in the processes that the server spawns
    prepare()

if __name__ == "__main__":
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")
