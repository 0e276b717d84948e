"""A whole SGLang server on the CPU, against transformers. It starts three processes, so it runs only when asked for."""

import copy
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

pytestmark = pytest.mark.skipif("MOIETY_TEST_SERVER" not in os.environ, reason="MOIETY_TEST_SERVER is not set")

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


@pytest.fixture
def serve(tmp_path):
    """Starts a server on the loopback address, and gives a function that posts to it."""
    servers = []

    def start(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        key = secrets.token_hex()  # loading an adapter needs one
        flags = (
            f"--host 127.0.0.1 --port {port} --device cpu --dtype float32 --attention-backend torch_native "
            "--skip-tokenizer-init --grammar-backend none --disable-overlap-schedule --max-total-tokens 512 "
            f"--admin-api-key {key}"
        )
        command = [sys.executable, Path(__file__).with_name("on_the_cpu.py"), *flags.split(), *arguments]
        with (tmp_path / "log").open("w") as file:
            servers.append(subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True))
        deadline = time.monotonic() + 600
        while "ready to roll" not in (log := (tmp_path / "log").read_text()):
            assert servers[-1].poll() is None, log
            assert time.monotonic() < deadline, log
            time.sleep(1)

        def post(path, **body):
            headers = {"Authorization": f"Bearer {key}"}
            response = requests.post(f"http://127.0.0.1:{port}/{path}", json=body, headers=headers, timeout=120)
            assert response.ok, response.text
            return response.json()

        return post

    yield start
    for server in servers:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def test_a_server_generates_as_transformers_does(tmp_path, serve):
    model = make_model()
    model.save_pretrained(tmp_path / "model")
    models = {None: model} | {name: write_adapter(model, rank, tmp_path / name) for name, rank in (("a", 3), ("b", 8))}
    expected = {name: greedy(each) for name, each in models.items()}
    assert len({tuple(tokens) for tokens, _ in expected.values()}) == len(models)

    lora = ("--lora-backend", "triton", "--max-lora-rank", "8", "--lora-paths", f"a={tmp_path / 'a'}")
    post = serve("--model-path", tmp_path / "model", *lora)
    assert post("load_lora_adapter", lora_name="b", lora_path=str(tmp_path / "b"))["success"]
    names = ["b", None, "a", "b"]
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    replies = post("generate", input_ids=[PROMPT] * 4, lora_path=names, sampling_params=sampling, return_logprob=True)
    for name, reply in zip(names, replies, strict=True):
        log_probabilities, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        assert list(tokens) == expected[name][0]
        assert log_probabilities == pytest.approx(expected[name][1], abs=1e-3)

    log = (tmp_path / "log").read_text()
    assert "of 2 MoE layers, 2 are set up" in log
    assert log.count("moiety runs the experts") == 1
    assert "leaves experts" not in log
