"""Integer and FP4 checkpoints, which the plug-in packs in place of Marlin."""

from unittest import mock

import pytest
import quant_formats as formats
import torch
from conftest import DEVICE
from from_checkpoint import CHECKPOINTS, PREFIX, FromCheckpoint, loaded_scene
from scene import SHAPE
from sglang.srt.model_executor.model_runner_components.weight_exporter import WeightExporter
from sglang.srt.runtime_context import get_exec, get_model
from test_layers import GPT_OSS, gpt_oss
from workload import Shape

import moiety

PADDED = Shape("padded", experts=4, top_k=2, hidden=320, width=96)  # Marlin's would be 512 and 128


def scene_and_maths(format):
    if format == "gpt_oss":
        return loaded_scene(format, shape=PADDED, **GPT_OSS), {"activation": gpt_oss, "interleaved": True}
    return loaded_scene(format), {}


@pytest.mark.parametrize("format", CHECKPOINTS)
def test_a_checkpoint_with_adapters_and_an_update(format, log):
    scene, maths = scene_and_maths(format)
    scene.with_adapters().model.finish_loading()
    scene.check(scene.run(), **maths)
    assert scene.model.update(scene.model.draw_weights)[0]
    scene.check(scene.run(), **maths)
    assert "1 are set up" in log()[0]
    assert "packed for moiety" in log()[1]
    assert len(log()) == 2


@pytest.mark.parametrize("format", ["gptq4", "modelopt_nvfp4", "gpt_oss"])
def test_without_adapters(format):
    scene, maths = scene_and_maths(format)
    scene.check(scene.run(), **maths)


@pytest.mark.parametrize("format", ["gptq4", "awq", "ct_mxfp4"])
def test_the_experts_are_in_memory_once(format):
    scene = loaded_scene(format)
    scene.model.finish_loading()
    codes = 3 * SHAPE.experts * SHAPE.hidden * SHAPE.width // 2
    for _ in range(2):
        assert codes < sum(each.nbytes for each in scene.model.parameters()) < 1.15 * codes
        assert DEVICE == "cpu" or scene.config.moiety._experts.copied_bytes == 0
        scene.model.update(scene.model.draw_weights)


@pytest.mark.parametrize("format", ["gptq4_act_order", "ct_int4", "ct_nvfp4"])
def test_an_update_in_buckets_that_leaves_some_experts_out(format):
    scene = loaded_scene(format).with_adapters()
    scene.model.finish_loading()
    scene.model.updater().begin_weight_update()
    for expert in (2, 0):
        assert scene.model.update(lambda expert=expert: scene.model.draw_expert(expert))[0]
    scene.model.updater().end_weight_update(run_post_load=False)
    scene.check(scene.run())


def test_a_direct_update():
    scene = loaded_scene("ct_mxfp4")
    scene.run()
    scales = torch.full((SHAPE.experts, SHAPE.hidden, SHAPE.width // 32), 122, dtype=torch.uint8)
    # Ones of random signs. Equal weights would give a token one sum, which may cancel and magnify the rounding.
    negative = torch.randint(2, (SHAPE.experts, SHAPE.hidden, SHAPE.width), dtype=torch.uint8)
    codes = 0x22 | negative[..., ::2] << 3 | negative[..., 1::2] << 7
    tensors = [(f"{PREFIX}.w2_weight_scale", scales), (f"{PREFIX}.w2_weight_packed", codes)]
    assert scene.model.updater().update_weights_from_tensor(tensors, "direct")[0]
    scene.model.down.copy_((1 - 2 * negative.float()) * 2**-5)
    scene.check(scene.run())


@pytest.mark.parametrize(("format", "applied"), [("ct_int4", 2.5), ("ct_mxfp4", None)])
def test_the_scaling_factor_is_applied_where_marlin_applies_it(format, applied):
    scene = loaded_scene(format, routed_scaling_factor=2.5)
    assert scene.model.layer.should_fuse_routed_scaling_factor_in_topk == (applied is None)
    output = scene.run()
    scene.config.routed_scaling_factor = applied
    scene.check(output)


@pytest.fixture
def repacks():
    """Marlin's, which needs a GPU and a compiler."""
    module = "sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16_moe"
    with mock.patch(f"{module}.CompressedTensorsWNA16MoE.process_weights_after_loading") as process:
        yield process


def check_left(scene, repacks, log, reason):
    (message,) = log()
    assert reason in message
    repacks.assert_called_once()
    assert scene.model.layer.w13_weight_packed.numel() == SHAPE.experts * SHAPE.hidden * 2 * SHAPE.width // 8


def test_leaves_a_config_that_it_cannot_follow_to_marlin(repacks, log):
    check_left(loaded_scene("ct_int4", gemm1_beta=0.5), repacks, log, "gemm1_beta is set")


@pytest.mark.parametrize(
    ("settings", "change", "reason"),
    [
        (get_model, {"load_format": "sharded_state"}, "--load-format is sharded_state"),
        (lambda: get_exec().offload, {"cpu_offload_gb": 1}, "offloaded"),
    ],
)
def test_leaves_weights_that_the_server_handles_itself(settings, change, reason, repacks, log):
    with settings().override(**change):
        check_left(loaded_scene("ct_int4"), repacks, log, reason)


def test_leaves_zero_points_that_sglang_would_misread(monkeypatch, repacks, log):
    monkeypatch.setitem(CHECKPOINTS, "zeros", (formats.CtInt(4, 32, [], symmetric=False), "compressed-tensors", "auto"))
    with mock.patch("from_checkpoint.FromCheckpoint.draw_weights"):
        check_left(loaded_scene("zeros"), repacks, log, "zero points in another layout")


def test_experts_that_sglang_did_not_load_are_an_error():
    with mock.patch("from_checkpoint.FromCheckpoint.draw_weights"), pytest.raises(moiety.Error, match="loaded none"):
        loaded_scene("ct_mxfp4", serves_fused_mxfp4=True)


def test_released_memory_does_not_come_back_as_the_features_that_a_rank_lacks():
    """On 4 ranks, gpt-oss's last has 672 features where the others have 736, and no update writes the rest."""
    draw_weights = FromCheckpoint.draw_weights

    def load_fewer(model):
        model.layer.loaded_intermediate_size = width = 96
        model.gate_up, model.down = model.gate_up[:, : 2 * width], model.down[..., :width]
        draw_weights(model)

    with mock.patch.object(FromCheckpoint, "draw_weights", load_fewer):
        scene = loaded_scene("gpt_oss", **GPT_OSS)
    for parameter in scene.model.parameters():
        if parameter.numel():
            parameter.data.view(torch.uint8).fill_(0x7B)
    assert scene.model.update(scene.model.draw_weights)[0]
    scene.check(scene.run(), activation=gpt_oss, interleaved=True)


def test_a_rank_of_gpt_oss_may_have_only_padding():
    def load_nothing(model):
        model.layer.loaded_intermediate_size = 0

    with mock.patch("from_checkpoint.FromCheckpoint.draw_weights", load_nothing):
        assert not loaded_scene("gpt_oss", **GPT_OSS).run().any()


def test_a_call_that_it_refuses_is_an_error():
    scene = loaded_scene("ct_int4")
    scene.model.layer.runner.set_overlap_args(object(), {})
    with pytest.raises(moiety.UnsupportedError, match="only moiety has the weights"):
        scene.run()


def test_packed_weights_are_not_saved():
    exporter = mock.Mock(get_model=lambda: loaded_scene("ct_int4").model)
    assert "packed for moiety" in WeightExporter._weight_export_unsupported_reason(exporter)
