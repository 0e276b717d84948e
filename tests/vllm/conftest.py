"""These tests run vLLM on its CPU platform, which it chooses as it is imported."""

import os

os.environ.update(
    MOIETY_VLLM="1",
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    TORCHDYNAMO_DISABLE="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
)
