"""A whole SGLang server on the CPU, against transformers."""

import secrets
import sys
from pathlib import Path

import pytest
import requests
from served import NEW_TOKENS, PROMPT, free_port, running, write_model

import moiety


@pytest.mark.skipif(moiety.best_device() != "cpu", reason="its stand-ins are for a machine without a GPU")
def test_a_server_generates_as_transformers_does(tmp_path):
    expected = write_model(tmp_path, {"a": 3, "b": 8})
    port, key = free_port(), secrets.token_hex()  # loading an adapter needs a key
    flags = (
        f"--host 127.0.0.1 --port {port} --device cpu --dtype float32 --attention-backend torch_native "
        "--skip-tokenizer-init --grammar-backend none --disable-overlap-schedule --max-total-tokens 512 "
        f"--admin-api-key {key} --lora-backend triton --max-lora-rank 8"
    )
    paths = ("--model-path", tmp_path / "model", "--lora-paths", f"a={tmp_path / 'a'}")
    command = [sys.executable, Path(__file__).with_name("on_the_cpu.py"), *flags.split(), *paths]

    def post(path, **body):
        headers = {"Authorization": f"Bearer {key}"}
        response = requests.post(f"http://127.0.0.1:{port}/{path}", json=body, headers=headers, timeout=120)
        assert response.ok, response.text
        return response.json()

    names = ["b", None, "a", "b"]
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    with running(command, tmp_path / "log", "ready to roll", MOIETY_SGLANG="1", CUDA_VISIBLE_DEVICES=""):
        assert post("load_lora_adapter", lora_name="b", lora_path=str(tmp_path / "b"))["success"]
        replies = post(
            "generate", input_ids=[PROMPT] * 4, lora_path=names, sampling_params=sampling, return_logprob=True
        )
    for name, reply in zip(names, replies, strict=True):
        log_probabilities, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        assert list(tokens) == expected[name][0]
        assert log_probabilities == pytest.approx(expected[name][1], abs=1e-3)

    log = (tmp_path / "log").read_text()
    assert "of 2 MoE layers, 2 are set up" in log
    assert log.count("moiety runs the experts") == 1
    assert "leaves experts" not in log
