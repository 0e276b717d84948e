"""A whole SGLang server on the CPU, on one rank or two, against transformers."""

import json
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from served import NEW_TOKENS, PROMPT, free_port, running, write_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import moiety

DEEPEP, DATA_PARALLEL = "--moe-a2a-backend deepep", "--attn-dp-size 2"
LOCAL_LOGITS = "--enable-dp-lm-head --moe-dense-tp-size 1"  # with these, SGLang gathers nothing about the tokens
LAYOUTS = [
    pytest.param("", id="one_rank"),
    pytest.param("--tp-size 2", id="tensor", marks=pytest.mark.slow),
    pytest.param("--tp-size 2 --ep-size 2", id="expert"),
    pytest.param(f"--tp-size 2 --ep-size 2 {DATA_PARALLEL}", id="expert_data", marks=pytest.mark.slow),
    pytest.param(f"--tp-size 2 {DEEPEP}", id="deepep", marks=pytest.mark.slow),
    pytest.param(f"--tp-size 2 {DEEPEP} {DATA_PARALLEL}", id="deepep_data", marks=pytest.mark.slow),
    pytest.param(f"--tp-size 2 {DEEPEP} {DATA_PARALLEL} {LOCAL_LOGITS}", id="deepep_local", marks=pytest.mark.slow),
]


@pytest.mark.skipif(moiety.best_device() != "cpu", reason="its stand-ins are for a machine without a GPU")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_server_generates_as_transformers_does(tmp_path, monkeypatch, layout):
    monkeypatch.setattr("served.WIDTH", 64)  # on the CPU SGLang pads a rank's share to 32, but not an adapter's
    expected = write_model(tmp_path, {"a": 3, "b": 8})
    words = models.WordLevel({str(token): token for token in range(64)}, unk_token="0")  # a completion has a text
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(tmp_path / "model")
    port, key = free_port(), secrets.token_hex()  # loading an adapter needs a key
    flags = (
        f"--host 127.0.0.1 --port {port} --device cpu --dtype float32 --attention-backend torch_native "
        "--grammar-backend none --disable-overlap-schedule --max-total-tokens 512 "
        f"--admin-api-key {key} --lora-backend triton --max-lora-rank 8 --served-model-name tiny {layout}"
    )
    pinned = DATA_PARALLEL in layout  # as SGLang demands
    first = json.dumps({"lora_name": "a", "lora_path": str(tmp_path / "a"), "pinned": pinned})
    paths = ("--model-path", tmp_path / "model", "--lora-paths", first)
    command = [sys.executable, Path(__file__).with_name("on_the_cpu.py"), *flags.split(), *paths]

    def post(path, **body):
        headers = {"Authorization": f"Bearer {key}"}
        response = requests.post(f"http://127.0.0.1:{port}/{path}", json=body, headers=headers, timeout=120)
        assert response.ok, response.text
        return response.json()

    def complete(name):
        options = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "return_token_ids": True}
        reply = post("v1/completions", model=f"tiny:{name}" if name else "tiny", prompt=PROMPT, **options)
        return reply["choices"][0]["token_ids"]

    names = ["b", None, "a", "a", "b"]
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    with running(command, tmp_path / "log", "ready to roll", MOIETY_SGLANG="1", CUDA_VISIBLE_DEVICES=""):
        assert post("load_lora_adapter", lora_name="b", lora_path=str(tmp_path / "b"), pinned=pinned)["success"]
        batch = {"input_ids": [PROMPT] * len(names), "lora_path": names}
        replies = post("generate", **batch, sampling_params=sampling, return_logprob=True)
        with ThreadPoolExecutor(len(names)) as clients:
            completions = list(clients.map(complete, names))
        alone = complete("a")  # under data-parallel attention the other rank is idle, but for its experts
    assert [*completions, alone] == [expected[name][0] for name in [*names, "a"]]
    for name, reply in zip(names, replies, strict=True):
        log_probabilities, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        assert list(tokens) == expected[name][0]
        assert log_probabilities == pytest.approx(expected[name][1], abs=1e-3)

    log = (tmp_path / "log").read_text()
    ranks, modes = 2 if layout else 1, 2 if DEEPEP in layout else 0
    assert log.count("of 2 MoE layers, 2 are set up") == ranks
    assert log.count("moiety runs the experts") == ranks * max(modes, 1)
    assert log.count("each row came from the token") == ranks * modes
    assert "leaves experts" not in log
