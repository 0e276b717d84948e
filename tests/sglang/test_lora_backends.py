"""The experts under `triton_v2`, and the choice of a LoRA back end."""

import json
from unittest import mock

import pytest
import torch
from conftest import DEVICE
from from_checkpoint import loaded_scene
from scene import LENGTHS, REQUESTS, Scene
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_exec, get_flags, get_lora, get_server_args
from test_layers import GPT_OSS, gpt_oss

import moiety
from moiety._sglang.lora_manager import choose_backend


@pytest.mark.parametrize(
    ("format", "shared_outer", "rank"),
    [("plain", False, 16), ("plain", True, 32), ("fp8", False, 32), ("gptq4", True, 16)],
)
def test_v2(format, shared_outer, rank, log):
    scene = loaded_scene(format) if format == "gptq4" else Scene(format, routed_scaling_factor=2.5)
    scene.with_adapters(shared_outer, rank=rank, backend="triton_v2").model.finish_loading()
    scene.check(scene.run())
    scene.add_adapter("c", rank=1, shared_outer=shared_outer)
    for names in (["c", "a", "b", "c"], [None] * 4, REQUESTS):
        scene.schedule(names, LENGTHS)
        scene.check(scene.run())
    scene.model.adapters.reset_lora_batch()
    scene.names = []
    scene.check(scene.run())
    assert not any("leaves" in each for each in log())


def test_v2_with_what_sglangs_runners_refuse():
    scene = Scene(**GPT_OSS).with_adapters(backend="triton_v2")
    scene.check(scene.run(), activation=gpt_oss, interleaved=True)


@pytest.mark.parametrize("runner", ["lora_triton", "lora_cutedsl"])
def test_v2_with_a_runner_that_the_user_named(runner, log):
    with get_flags().moe.override(runner_backend=MoeRunnerBackend(runner)):
        scene = Scene(dtype=torch.bfloat16).with_adapters(backend="triton_v2")
        scene.model.finish_loading()
        scene.check(scene.run())
    assert "1 are set up" in log()[0]


def test_v2_leaves_a_layer_to_sglangs_runner(log):
    with (
        get_flags().moe.override(runner_backend=MoeRunnerBackend.LORA_TRITON),
        mock.patch("sglang.srt.lora.moe.runner.MoeLoraRunner._admit", side_effect=KeyError("SGLang's own")),
        pytest.raises(KeyError, match="SGLang's own"),
    ):
        Scene(gemm1_beta=0.5).with_adapters(backend="triton_v2")
    assert "gemm1_beta is set" in log()[0]


def test_v2_does_not_start_with_a_pool_that_moiety_refuses():
    scene = Scene().with_adapters(backend="triton_v2")
    scene.model.experts.down_lora_b_weights = scene.model.experts.down_lora_b_weights[:, :, :-8]
    with pytest.raises(moiety.InvalidArgumentError, match=r"down\.b"):
        scene.model.finish_loading()


@pytest.fixture
def as_on_a_gpu():
    def choose(model):
        with mock.patch.object(model, "parameters", lambda: iter([mock.Mock(is_cuda=True)])):
            return choose_backend(model)

    return choose


def test_chooses_v2_where_it_suits(as_on_a_gpu, log):
    assert as_on_a_gpu(Scene().model) == as_on_a_gpu(loaded_scene("awq").model) == "triton_v2"
    assert "triton_v2 for dense adapters, the fastest" in log()[0]
    assert as_on_a_gpu(Scene(gemm1_beta=0.5).model) == "csgmv"
    assert "does not suit experts that stay with SGLang" in log()[-1]
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        assert as_on_a_gpu(Scene().model) == "csgmv"
    assert "deterministic inference" in log()[-1]


@pytest.mark.parametrize(
    ("command", "named"),
    [("--lora-paths a", False), ("--lora-backend csgmv", True), ("Engine(lora_backend='csgmv')", True), (None, False)],
)
def test_keeps_the_default_back_end_if_the_user_named_it(command, named, monkeypatch, log):
    monkeypatch.setitem(vars(get_server_args()), "_launch_command", command)
    scene = Scene()
    scene.model.enable_lora(3, 16, "csgmv")
    assert any("chose the LoRA back end" in each for each in log()) != named
    assert scene.model.adapters.lora_backend.name == ("csgmv" if named or DEVICE == "cpu" else "triton_v2")


class FusesItsSharedExpert:
    """As GLM-4.5 and DeepSeek-V3 do on a GPU."""

    shared_experts_fusion_disable_reason = staticmethod(lambda config, quant_config: None)
    num_fusable_shared_experts = staticmethod(lambda config: 1)


@pytest.mark.parametrize(
    ("targets", "stays_apart"), [(["q_proj"], False), (["gate_proj", "down_proj"], True), ("all-linear", True)]
)
def test_a_shared_expert_stays_apart_from_experts_with_adapters(targets, stays_apart, tmp_path):
    def layout(**arguments):
        with get_lora().override(**arguments):
            return loader.resolve_shared_experts_config(FusesItsSharedExpert, None, None)

    (tmp_path / "adapter_config.json").write_text(json.dumps({"target_modules": targets}))
    paths, fused = [LoRARef("a", "a", str(tmp_path), False)], layout()
    with get_exec().moe.override(disable_shared_experts_fusion=True):
        apart = layout()
    assert (fused.num_fused_shared_experts, apart.num_fused_shared_experts) == (1, 0)
    assert layout(enable_lora=True, lora_paths=paths) == (apart if stays_apart else fused)
    with get_exec().moe.override(enforce_shared_experts_fusion=True):
        assert layout(enable_lora=True, lora_paths=paths) == fused
