"""Whole vLLM servers on the CPU, against transformers."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import quant_formats as formats
import requests
import torch
from checkpoints import Checkpoint, gptq
from served import NEW_TOKENS, PROMPT, free_port, greedy, running, write_model

HERE = Path(__file__).parent
ENGINE = {"skip_tokenizer_init": True, "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
ENGINE |= {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
ENGINE |= {"kv_cache_memory_bytes": 4_000_000, "gpu_memory_utilization": 0.05}
ADAPTERS = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
DATA_PARALLEL = {"data_parallel_size": 2, "data_parallel_coordinator_startup_timeout_seconds": 600}
RANKS = {"a": 3, "b": 8, "c": 5}
VARIABLES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
VARIABLES["VLLM_CPU_SIM_MULTI_NUMA"] = "0"  # with any value, ranks may share a NUMA node


def check_log(folder, ranks):
    log = (folder / "log").read_text()
    assert log.count("moiety runs the experts") == ranks
    assert "leaves experts" not in log


def check_server(folder, expected, options, ranks=1):
    """With adapters it has two slots for three, one of which it loads as it runs."""
    port, adapters = free_port(), "enable_lora" in options
    command = [sys.executable, HERE / "on_the_cpu.py", "--model", folder / "model", "--served-model-name", "base"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float16", "--enable-scale-out"]
    for name, value in (ENGINE | options).items():
        command += [f"--{name.replace('_', '-')}", *([] if value is True else [json.dumps(value)])]
    if adapters:
        command += ["--lora-modules", f"a={folder / 'a'}", f"b={folder / 'b'}"]

    def post(path, **body):
        response = requests.post(f"http://127.0.0.1:{port}/{path}", json=body, timeout=300)
        assert response.ok, response.text
        return response

    def ask(name):
        sampling = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0, "detokenize": False}
        reply = post("inference/v1/generate", model=name or "base", token_ids=PROMPT, sampling_params=sampling)
        return reply.json()["choices"][0]

    names = ["b", None, "a", "b", "c", "a"] if adapters else [None] * 4
    variables = VARIABLES | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with running(command, folder / "log", "Application startup complete", **variables), ThreadPoolExecutor(4) as pool:
        if adapters:
            post("v1/load_lora_adapter", lora_name="c", lora_path=str(folder / "c"))
        replies = list(pool.map(ask, names))
    for name, reply in zip(names, replies, strict=True):
        tokens, log_probabilities = expected[name]
        assert reply["token_ids"] == tokens
        assert [each["logprob"] for each in reply["logprobs"]["content"]] == pytest.approx(log_probabilities, abs=0.02)
    check_log(folder, ranks)


def test_a_server_generates_as_transformers_does(tmp_path):
    torch.manual_seed(0)
    check_server(tmp_path, write_model(tmp_path, RANKS), ADAPTERS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "options"),
    [
        (gptq(4, 32), ADAPTERS | {"tensor_parallel_size": 2}),
        (
            formats.Awq(64, ["self_attn", "mlp.gate"]),
            ADAPTERS | {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        ),
        (gptq(8, 64), DATA_PARALLEL | {"enable_expert_parallel": True}),
    ],
    ids=["tensor", "expert", "data"],
)
@torch.no_grad()
def test_a_server_with_two_ranks(form, options, tmp_path):
    checkpoint = Checkpoint(tmp_path, form, 128, 128)
    models = {None: checkpoint.dense} | {name: checkpoint.adapter(name, rank) for name, rank in RANKS.items()}
    expected = {name: greedy(model) for name, model in models.items()}
    assert len({tuple(tokens) for tokens, _ in expected.values()}) == len(models)
    check_server(tmp_path, expected, options, ranks=2)


@pytest.mark.slow
@torch.no_grad()
def test_gpt_oss_over_two_ranks_that_have_unequal_shares(tmp_path):
    """It runs in bf16, where a tie may go either way, so transformers scores the engine's own tokens."""
    checkpoint, names = Checkpoint(tmp_path, formats.GptOssMxfp4(), 160, 96), [None, "a", "b"]
    models = [checkpoint.adapter(name, RANKS[name]) if name else checkpoint.dense for name in names]
    options = ENGINE | ADAPTERS | {"tensor_parallel_size": 2}
    command = [sys.executable, HERE / "generate.py", tmp_path, json.dumps(options), json.dumps(names)]
    path = os.pathsep.join([str(HERE.parent / "serving"), os.environ.get("PYTHONPATH", "")])
    with running(command, tmp_path / "log", "Generated", **VARIABLES, PYTHONPATH=path):
        replies = json.loads((tmp_path / "replies").read_text())

    def error(model, reply):
        tokens, scores = map(list, zip(*reply, strict=True))
        expected = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].log_softmax(1)
        return (expected[range(len(tokens)), tokens] - torch.tensor(scores)).abs().mean()

    assert all(error(model, reply) < 0.05 for model, reply in zip(models, replies, strict=True))
    assert all(error(checkpoint.dense, reply) > 0.5 for reply in replies[1:])
    check_log(tmp_path, ranks=2)
