"""Whole engines on a GPU, with their CUDA graphs and the plug-in, against transformers in f32.

Each test starts one engine, in a process of its own. A dozen fit one GPU, so pytest-xdist can run them side by side.
"""

import importlib.util
import json
import os
import random
import sys
from pathlib import Path

import pytest
import served
import torch
from effects import PROMPT_TOKENS, STAGES, STRENGTH_TOLERANCE, WEAK, errors, logprobs
from serving import engine as engines
from small_models import CHECKPOINTS, VOCABULARY, write_adapter, write_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

NEW_TOKENS = 24
# The ranks, and the order in which they are used. An engine starts with the first three, and has three slots.
ADAPTERS = {"first": 16, "second": 8, "third": 16, "late": 16}
# Twice the error of transformers in bf16, and of that with the experts' inputs rounded to FP8.
TOLERANCE, FP8_TOLERANCE = 0.07, 0.14
UNCOMPILED = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
COMPILED_IN_VLLM = ("bf16", "int4")  # compiling takes most of a start


@pytest.fixture(params=engines.ENGINES)
def engine(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"needs {request.param}")
    return request.param


def write_adapters(model, folder, engine):
    """Returns the merged models of each adapter, at its strength and weakened. Only "first-weak" is ever served."""
    folder.mkdir(exist_ok=True)
    return {
        name: (
            write_adapter(model, folder / name, engine, rank=rank, seed=seed),
            write_adapter(model, folder / f"{name}-weak", engine, rank=rank, seed=seed, strength=WEAK),
        )
        for seed, (name, rank) in enumerate(ADAPTERS.items(), 100)
    }


def phases(update):
    draw = random.Random(0)

    def batch(adapters):
        prompts = [draw.choices(range(VOCABULARY), k=PROMPT_TOKENS) for _ in adapters]
        return {"adapters": adapters, "prompts": prompts}

    # 48 requests, so that the graph for 64 has rows of padding.
    found = {
        "mixed": {"batches": [batch(["first", None, "second"] * 16)]},
        "loaded late": {"batches": [batch(["third", "late", "first-weak"] * 16)]},
        "evicted and back": {"batches": [batch([None, "second", "first"] * 16)]},
        "alone": {"batches": [batch([name]) for name in ["first"] * 4 + [None]]},
    }
    if update:
        found["updated"] = {"update": "new", "batches": [batch(["first", None, "second"] * 16)]}
    return found


def run_engine(engine, folder, setup, update):
    """Returns what it saw in each phase."""
    sizes = {"adapters": list(ADAPTERS)[:3], "decode_graphs": [1, 64], "prefill_graphs": [128], "kv_tokens": 8192}
    plan = {"engine": engine, "setup": sizes | setup, "new_tokens": NEW_TOKENS, "phases": phases(update)}
    (folder / "plan.json").write_text(json.dumps(plan))
    command = [sys.executable, Path(__file__).with_name("engine_process.py"), folder]
    path = os.pathsep.join(filter(None, [str(Path(engines.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    log = folder / "log"
    with served.running(command, log, "the plan is finished", PYTHONPATH=path, **engines.environment(engine, True)):
        text = log.read_text()
    assert engines.TOOK_OVER in text
    assert not [line for line in text.splitlines() if engines.FELL_BACK in line]
    return json.loads((folder / "seen.json").read_text())


def faults_of(phase, seen, base, merged, tolerance):
    """Prints every figure, and yields those that are wrong."""
    if seen["replays"] < NEW_TOKENS - 1:
        yield f"{phase}: only {seen['replays']} graphs were replayed"
    for name in dict.fromkeys(reply["adapter"] for reply in seen["replies"]):
        replies = [reply for reply in seen["replies"] if reply["adapter"] == name]
        if name is None:
            tokens, got = (torch.tensor([reply[field] for reply in replies]) for field in ("tokens", "logprobs"))
            plain, adapted = logprobs(base, tokens), logprobs(merged["first"][0], tokens)
            for stage, positions in STAGES.items():
                error = float((got - plain)[:, positions].norm() / (adapted - plain)[:, positions].norm())
                print(line := f"{phase}, no adapter, {stage}: off by {error:.3f} of an adapter's effect")
                if not error < 2 * tolerance:  # of few tokens, in the phase with one request
                    yield line
            continue
        for stage, found in errors(replies, base, *merged[name.removesuffix("-weak")]).items():
            print(line := f"{phase}, {name}, {stage}: {found}")
            if not name.endswith("-weak"):
                if not found.within(tolerance):
                    yield line
            # The weak copy is judged as if it were the adapter itself. It must be rejected, and for its weakness.
            elif found.within(tolerance) or found.strength != pytest.approx(WEAK - 1, abs=STRENGTH_TOLERANCE):
                yield line


def check(engine, weights, folder, update=False, **setup):
    base = write_checkpoint(CHECKPOINTS[weights], folder / "model", seed=0)
    models = {False: (base, write_adapters(base, folder, engine))}
    if update:
        new = write_checkpoint(CHECKPOINTS[weights], folder / "new", seed=1)
        models[True] = (new, write_adapters(new, folder / "same adapters", engine))
    if engine == "vllm" and (weights not in COMPILED_IN_VLLM or setup or update):
        setup["options"] = UNCOMPILED
    tolerance = FP8_TOLERANCE if weights == "fp8" else TOLERANCE
    faults = []
    for phase, seen in run_engine(engine, folder, setup, update).items():
        faults += faults_of(phase, seen, *models[phase == "updated"], tolerance)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("weights", CHECKPOINTS)
def test_adapters_have_their_effect(engine, weights, tmp_path):
    if (engine, weights) == ("sglang", "mxfp4"):
        pytest.skip("SGLang's Qwen3 cannot load compressed-tensors' MXFP4")
    check(engine, weights, tmp_path)


@pytest.mark.parametrize("weights", ["bf16", "int4"])
@pytest.mark.parametrize("split", ["tensor_parallel", "expert_parallel"])
def test_two_ranks_share_the_experts(engine, split, weights, tmp_path):
    check(engine, weights, tmp_path, ranks=2, expert_parallel=split == "expert_parallel")


def test_captured_graphs_follow_an_update_of_quantised_weights(engine, tmp_path):
    check(engine, "int4", tmp_path, update=True)
