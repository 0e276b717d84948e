"""These tests run vLLM on its CPU platform, which it chooses as it is imported."""

import os

import pytest
import torch

os.environ.update(
    MOIETY_VLLM="1",
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    TORCHDYNAMO_DISABLE="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
)


@pytest.fixture(autouse=True)
def default_dtype():
    """vLLM leaves the model's in force when a load fails."""
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def log(monkeypatch):
    """The plug-in's messages. vLLM resets its loggers' handlers as it starts."""
    from moiety._vllm import LOG

    messages = []
    monkeypatch.setattr(LOG, "said", set())
    monkeypatch.setattr(LOG.logger, "log", lambda level, message: messages.append(message))
    return messages
