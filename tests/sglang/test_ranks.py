"""Adapters on experts that are spread over ranks: through DeepEP on two processes, and what is refused at start-up."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from from_checkpoint import loaded_scene
from scene import Scene
from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
from sglang.srt.runtime_context import get_exec, get_flags
from test_layers import GPT_OSS

import moiety


def test_two_ranks_through_deepep(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "--tb=short",
        "-pno:cacheprovider",
        Path(__file__).with_name("deepep_rank.py"),
    ]
    shared = os.environ | {"STORE": f"file://{tmp_path}/store", "OMP_NUM_THREADS": "1"}
    logs, ranks = [tmp_path / "0.log", tmp_path / "1.log"], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                ranks.append(subprocess.Popen(command, env=shared | {"RANK": str(rank)}, stdout=file, stderr=file))
        assert [each.wait(600) for each in ranks] == [0, 0], "\n".join(log.read_text() for log in logs)
    finally:
        for each in ranks:
            each.kill()


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("enable_eplb", True),
        ("ep_num_redundant_experts", 2),
        ("init_expert_location", "counts.pt"),
        ("elastic_ep_backend", "mooncake"),
    ],
)
def test_experts_may_not_move_from_under_their_adapters(option, value):
    scene = Scene()
    flag = "--" + option.replace("_", "-")
    with get_exec().moe.override(**{option: value}), pytest.raises(moiety.UnsupportedError, match=flag):
        scene.with_adapters()


@pytest.mark.parametrize("backend", ["csgmv", "triton_v2"])
def test_fused_shared_experts_are_refused(backend):
    with pytest.raises(moiety.UnsupportedError, match="shared experts that are fused"):
        Scene(num_fused_shared_experts=1).with_adapters(backend=backend)


def test_weights_and_adapters_must_be_split_alike():
    """On 4 ranks, gpt-oss's weights have 736 features each, and its adapters 720."""
    scene = loaded_scene("gpt_oss", **GPT_OSS)
    scene.model.layer.intermediate_size_per_partition -= 16
    with pytest.raises(moiety.UnsupportedError, match="--ep-size"):
        scene.with_adapters()


@pytest.mark.parametrize("backend", ["mooncake", "nixl", "pplx", "deepep_v2", "mori", "megamoe"])
def test_other_all_to_alls_are_refused(monkeypatch, backend):
    scene = Scene()
    scene.model.layer.runner.runner_backend = MoeRunnerBackend.DEEP_GEMM
    monkeypatch.setattr(get_flags().moe, "a2a_backend", MoeA2ABackend(backend))
    with pytest.raises(moiety.UnsupportedError, match=f"--moe-a2a-backend {backend}"):
        scene.with_adapters()


@pytest.mark.parametrize(("flag", "message"), [("tbo_enabled", "two-batch"), ("sbo_enabled", "single-batch")])
def test_overlaps_are_refused(monkeypatch, flag, message):
    scene = Scene()
    monkeypatch.setattr(get_flags().moe, "a2a_backend", MoeA2ABackend.DEEPEP)
    monkeypatch.setattr(get_flags().moe, flag, True)
    with pytest.raises(moiety.UnsupportedError, match=f"--enable-{message}-overlap"):
        scene.with_adapters()
