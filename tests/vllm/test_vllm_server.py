"""A whole vLLM server on the CPU, against transformers."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
import torch
from served import NEW_TOKENS, PROMPT, free_port, running, write_model


def test_a_server_generates_as_transformers_does(tmp_path):
    """It has two slots for three adapters, one of which it loads as it runs."""
    torch.manual_seed(0)
    expected, port = write_model(tmp_path, {"a": 3, "b": 8, "c": 5}), free_port()
    flags = (
        f"--served-model-name base --host 127.0.0.1 --port {port} --dtype float16 --skip-tokenizer-init "
        "--enforce-eager --max-model-len 64 --max-num-seqs 4 --max-num-batched-tokens 64 "
        '--kv-cache-memory-bytes 4000000 --compilation-config {"custom_ops":["none"]} --enable-scale-out '
        "--enable-lora --max-loras 2 --max-lora-rank 8"
    )
    paths = ("--model", tmp_path / "model", "--lora-modules", f"a={tmp_path / 'a'}", f"b={tmp_path / 'b'}")
    command = [sys.executable, Path(__file__).with_name("on_the_cpu.py"), *flags.split(), *paths]
    variables = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}

    def post(path, **body):
        response = requests.post(f"http://127.0.0.1:{port}/{path}", json=body, timeout=300)
        assert response.ok, response.text
        return response

    def ask(name):
        sampling = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0, "detokenize": False}
        reply = post("inference/v1/generate", model=name or "base", token_ids=PROMPT, sampling_params=sampling)
        return reply.json()["choices"][0]

    names = ["b", None, "a", "b", "c", "a"]
    with running(command, tmp_path / "log", "Application startup complete", **variables), ThreadPoolExecutor(4) as pool:
        post("v1/load_lora_adapter", lora_name="c", lora_path=str(tmp_path / "c"))
        replies = list(pool.map(ask, names))
    for name, reply in zip(names, replies, strict=True):
        tokens, log_probabilities = expected[name]
        assert reply["token_ids"] == tokens
        assert [each["logprob"] for each in reply["logprobs"]["content"]] == pytest.approx(log_probabilities, abs=0.02)

    log = (tmp_path / "log").read_text()
    assert log.count("moiety runs the experts") == 1
    assert "leaves experts" not in log
