"""Switching the plug-in on, its messages and fallbacks, and changes to the weights."""

import dataclasses
from unittest import mock

import pytest
import sglang
import torch
from conftest import DEVICE
from scene import SHAPE, Scene, falls_back
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.plugins.hook_registry import HookRegistry

import moiety
from moiety import _sglang
from moiety._sglang import hooks

on_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="no GPU that this build can use")


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setattr(HookRegistry, "register", mock.Mock())
    return HookRegistry.register


def test_sglang_applied_every_hook():
    assert sglang.__version__ in _sglang.TESTED_VERSIONS
    assert set(hooks._HOOKS) <= HookRegistry._patched


@pytest.mark.parametrize("value", ["", "0"])
def test_off_by_default(value, monkeypatch, registered):
    monkeypatch.setenv("MOIETY_SGLANG", value)
    _sglang.register()
    assert not registered.called


def test_a_misspelt_switch_is_an_error(monkeypatch):
    monkeypatch.setenv("MOIETY_SGLANG", "ture")
    with pytest.raises(moiety.InvalidArgumentError, match="MOIETY_SGLANG: expected 1 or 0, got 'ture'"):
        _sglang.register()


def test_leaves_an_unknown_version_alone(monkeypatch, registered, log):
    monkeypatch.setattr(sglang, "__version__", "9.9")
    _sglang.register()
    assert not registered.called
    assert log() == ["moiety leaves experts to SGLang: the plug-in knows SGLang 1.0.1, and this is 9.9"]


def test_registers_all_hooks_or_none(monkeypatch, registered):
    monkeypatch.delattr(f"{hooks._UPDATER}.end_weight_update")
    with pytest.raises(moiety.UnsupportedError, match=r"stays off.*end_weight_update"):
        _sglang.register()
    assert not registered.called


def test_logs_once_what_it_took_over(log):
    for scene in (Scene().with_adapters(), Scene().with_adapters()):
        scene.run()
        scene.run()
    (message,) = log()
    assert f"StandardDispatchOutput: float16 weights on {DEVICE}" in message
    assert message.endswith(", read in place, with SGLang's LoRA pool read in place")


@pytest.mark.parametrize("format", ["plain", "fp8"])
@pytest.mark.parametrize("adapters", [False, True])
def test_sets_layers_up_at_load(format, adapters, log):
    scene = Scene(format).with_adapters() if adapters else Scene(format)
    scene.model.finish_loading()
    assert "of 1 MoE layers, 1 are set up, 0 stay with SGLang" in log()[0]
    with mock.patch.object(moiety.Experts, "__init__"), mock.patch.object(moiety.Experts, "attach_adapter") as attach:
        scene.check(scene.run())
    assert not attach.called


def batch_of(scene):
    return StandardDispatchOutput(scene.x, None, StandardTopKOutput(scene.weights, scene.ids, None))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "situ"}, "no activation situ"),
        ({"gemm1_clamp_limit": 7.0}, "silu with only gemm1_clamp_limit"),
        ({"gemm1_beta": 0.5}, "MoeRunnerConfig.gemm1_beta is set"),
        ({"no_combine": True, "no_combine_rows": True}, "MoeRunnerConfig.no_combine_rows is set"),
        ({"apply_router_weight_on_input": True, "with_bias": True}, "SGLang weights the bias"),
    ],
)
def test_gives_the_reason_for_a_config(options, reason, log):
    scene = Scene(**options)
    scene.model.finish_loading()
    for _ in range(2):
        assert falls_back(scene.model.layer.runner, batch_of(scene), scene.model.quant_info())
    fallback, summary = log()
    assert reason in fallback
    assert "0 are set up, 1 stay with SGLang" in summary


@pytest.mark.skipif(DEVICE != "cpu", reason="it would compile SGLang's kernels")
def test_a_fallback_gives_sglangs_result(log):
    scene = Scene(gemm1_clamp_limit=0.5)
    scene.check(
        scene.run(), activation=lambda gate, up: torch.nn.functional.silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5)
    )
    assert "leaves experts to SGLang" in log()[0]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"use_int8_w8a8": True}, "TritonMoeQuantInfo.use_int8_w8a8 is set"),
        ({"block_shape": [96, 128]}, "spans both gate and up"),
        ({"w13_scale": torch.ones(1, dtype=torch.uint8)}, "with scales of torch.uint8"),
        ({"w2_block_shape": [128, 64]}, "down"),
    ],
)
def test_gives_the_reason_for_weights(changes, reason, log):
    scene = Scene("fp8")
    assert falls_back(
        scene.model.layer.runner, batch_of(scene), dataclasses.replace(scene.model.quant_info(), **changes)
    )
    assert reason in log()[0]


def test_leaves_another_runner(log):
    scene = Scene()
    assert falls_back(MoeRunner(MoeRunnerBackend.MARLIN, scene.config), batch_of(scene), None)
    assert "the runner is marlin" in log()[0]


def test_leaves_single_batch_overlap(log):
    scene = Scene()
    scene.model.layer.runner.set_overlap_args(object(), {})
    assert falls_back(scene.model.layer.runner, batch_of(scene), scene.model.quant_info())
    assert "single-batch overlap" in log()[0]


def test_leaves_weights_that_move_between_calls(log):
    scene = Scene()
    scene.run()
    offloaded = dataclasses.replace(scene.model.quant_info(), w2_weight=scene.model.down.clone())
    assert falls_back(scene.model.layer.runner, batch_of(scene), offloaded)
    assert "change from one call to the next" in log()[1]
    scene.check(scene.run())


def test_takes_a_pool_of_any_rank(log):
    scene = Scene().with_adapters(rank=4)
    scene.model.finish_loading()
    scene.check(scene.run())
    assert not any("leaves" in each for each in log())


@pytest.mark.parametrize("format", ["plain", "fp8"])
def test_follows_an_update_of_the_weights(format):
    scene = Scene(format)
    scene.run()
    assert scene.model.update(scene.model.draw_weights)[0]
    scene.check(scene.run())


def test_follows_an_update_that_moves_the_weights(log):
    def move():
        scene.model.layer.w2_weight.data = torch.empty_like(scene.model.down)
        scene.model.draw_weights()

    scene = Scene()
    scene.run()
    scene.model.update(move)
    scene.check(scene.run())
    assert len(log()) == 1


@pytest.mark.parametrize(("value", "scale"), [(torch.nan, 1), (torch.inf, 1), (60000, 2)])
def test_an_adapter_that_is_not_finite_fails_to_load(value, scale):
    scene = Scene().with_adapters()
    factors = scene.draw_factors(rank=2)
    factors["down"][1][2, 5, 1] = value
    result = scene.model.load_adapter("broken", factors, scale)
    assert not result.success
    assert "down_proj.lora_B.weight: it has values that are not finite" in result.error_message
    assert "broken" not in scene.model.adapters.loras


@on_a_gpu
def test_reads_block_fp8_in_place(log):
    scene = Scene("fp8").with_adapters()
    scene.model.finish_loading()
    scene.check(scene.run())
    assert any(f"fp8 weights on {DEVICE}" in each and ", read in place, " in each for each in log())


@on_a_gpu
def test_frees_the_weights_that_it_repacked(monkeypatch):
    monkeypatch.setenv("MOIETY_SGLANG_FREE_WEIGHTS", "1")
    monkeypatch.setattr("sglang_model.GROUP", 64)  # too narrow for FP8 activations, so the weights are repacked
    scene = Scene("fp8").with_adapters()
    before = torch.cuda.memory_allocated()
    scene.model.finish_loading()
    assert before - torch.cuda.memory_allocated() >= 3 * SHAPE.experts * SHAPE.hidden * SHAPE.width
    scene.check(scene.run())
    updated, message = scene.model.update(scene.model.draw_weights)
    assert not updated
    assert "MOIETY_SGLANG_FREE_WEIGHTS has freed them" in message
    scene.model.experts._lora_runner.set_overlap_args(object(), {})
    with pytest.raises(moiety.UnsupportedError, match="SGLang cannot run it"):
        scene.run()


def test_frees_nothing_that_is_read_in_place(monkeypatch):
    monkeypatch.setenv("MOIETY_SGLANG_FREE_WEIGHTS", "1")
    scene = Scene()
    scene.model.finish_loading()
    scene.check(scene.run())
