"""For tests of whole servers: a tiny model with adapters, what transformers generates, and the server's process."""

import contextlib
import copy
import json
import os
import signal
import socket
import subprocess
import time

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

EXPERTS, HIDDEN, WIDTH, NEW_TOKENS = 4, 64, 32, 6
PROMPT = [3, 17, 5, 29, 11]


def make_model():
    config = Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=HIDDEN,
        moe_intermediate_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        initializer_range=0.15,
    )
    return Qwen3MoeForCausalLM(config).eval()


def write_adapter(model, rank, folder):
    """Writes it in PEFT's form for each expert, and returns a copy of the model with it merged."""
    merged, tensors = copy.deepcopy(model), {}
    for index, layer in enumerate(merged.model.layers):
        for expert in range(EXPERTS):
            gate, up = layer.mlp.experts.gate_up_proj[expert].chunk(2)
            for target, weight in {"gate": gate, "up": up, "down": layer.mlp.experts.down_proj[expert]}.items():
                a, b = torch.randn(rank, weight.shape[1]) * 0.2, torch.randn(len(weight), rank) * 0.2
                weight += 2 * b @ a
                name = f"base_model.model.model.layers.{index}.mlp.experts.{expert}.{target}_proj"
                tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = ["gate_proj", "up_proj", "down_proj"]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def greedy(model):
    tokens, log_probabilities = list(PROMPT), []
    for _ in range(NEW_TOKENS):
        best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).max(0)
        tokens.append(int(best.indices))
        log_probabilities.append(float(best.values))
    return tokens[len(PROMPT) :], log_probabilities


@torch.no_grad()
def write_model(folder, ranks):
    """Writes it and an adapter of each name and rank. Returns `greedy` for each name, and for None."""
    model = make_model()
    model.save_pretrained(folder / "model")
    models = {None: model} | {name: write_adapter(model, rank, folder / name) for name, rank in ranks.items()}
    expected = {name: greedy(each) for name, each in models.items()}
    assert len({tuple(tokens) for tokens, _ in expected.values()}) == len(models)
    return expected


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, log, ready, **variables):
    """Waits until the log has the text `ready`. Engines would find their own address by aiming a socket outside."""
    local = {"SGLANG_HOST_IP": "127.0.0.1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as file:
        environment = os.environ | local | quiet | variables
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while ready not in (text := log.read_text()):
            assert server.poll() is None, text
            assert time.monotonic() < deadline, text
            time.sleep(1)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
