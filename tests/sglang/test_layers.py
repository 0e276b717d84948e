"""The plug-in's results, under SGLang's `FusedMoE`, `FusedMoEWithLoRA`, LoRA manager and pool."""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE
from from_checkpoint import CHECKPOINTS, loaded_scene
from scene import LENGTHS, REQUESTS, Scene, token_error
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang_model import without_plugin

FORMATS = ["plain", "fp8", "fp8_tensor"]
cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, bench/sglang_plugin.py runs SGLang's kernels")
on_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="no GPU that this build can use")


@pytest.fixture(autouse=True)
def no_fallback(log, caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "leaves" in record.getMessage()]
    assert any("runs the experts" in record.getMessage() for record in caplog.get_records("call"))


def gpt_oss(gate, up):
    gate, up = gate.clamp(max=1), up.clamp(-1, 1)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 1.0, "with_bias": True}
# FusedMoE's options, and the maths that they ask for.
CONFIGS = {
    "scaling": ({"routed_scaling_factor": 2.5}, {}),
    "gelu": ({"activation": "gelu"}, {"activation": lambda gate, up: F.gelu(gate) * up}),
    "relu2": ({"activation": "relu2", "is_gated": False}, {"activation": lambda up: up.relu() ** 2}),
    "gpt_oss": (GPT_OSS, {"activation": gpt_oss, "interleaved": True}),
    "gpt_oss_halves": ({**GPT_OSS, "gate_up_interleaved": False}, {"activation": gpt_oss}),
    "weight_on_input": ({"apply_router_weight_on_input": True}, {"on_input": True}),
    "limit": ({"swiglu_limit": 1.0}, {"activation": lambda gate, up: F.silu(gate.clamp(max=1)) * up.clamp(-1, 1)}),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_formats(format, dtype):
    scene = Scene(format, dtype)
    scene.check(scene.run())
    scene = Scene(format, dtype).with_adapters()
    scene.model.finish_loading()
    scene.check(scene.run())


@pytest.mark.parametrize("name", CONFIGS)
def test_follows_the_config(name):
    options, maths = CONFIGS[name]
    scene = Scene(**options).with_adapters()
    scene.check(scene.run(), **maths)


@cpu_only
@pytest.mark.parametrize(
    "options",
    [options for name, (options, _) in CONFIGS.items() if name != "limit"]  # SGLang's needs a GPU
    + [{"no_combine": True, "routed_scaling_factor": 2.5}],
    ids=str,
)
def test_agrees_with_sglangs_kernels(options):
    scene = Scene(**options)
    with without_plugin():
        expected = scene.run()
    assert token_error(scene.run(), expected) < 0.01


@cpu_only
def test_adapters_have_the_effect_that_they_have_in_sglang():
    scene = Scene(routed_scaling_factor=2.5).with_adapters(slots=32)  # with many slots SGLang sorts on the host
    with without_plugin():
        expected = scene.run()
    base = scene.expected(with_adapters=False)
    adapted = [name is not None for name in scene.names]
    assert token_error((scene.run() - base)[adapted], (expected - base)[adapted]) < 0.01


def test_no_combine():
    scene = Scene(no_combine=True, routed_scaling_factor=2.5).with_adapters()
    assert token_error(scene.run(), scene.terms()) < scene.tolerance
    scene.config.no_combine_keep_router_weight = True
    assert token_error(scene.run(), scene.terms() * scene.weights[..., None]) < scene.tolerance


def test_in_place():
    scene = Scene(inplace=True)
    expected = scene.expected()
    assert scene.run().data_ptr() == scene.x.data_ptr()
    assert token_error(scene.x, expected) < scene.tolerance


def test_weights_that_sglang_interleaved():
    scene = Scene()
    scene.model.layer.quant_method.w13_swiglu_interleaved = True
    scene.check(scene.run(), interleaved=True)


def test_remote_experts_and_padding_rows():
    scene = Scene(tokens=10).with_adapters()  # two rows belong to no request
    scene.ids[::2, 0] = -1
    scene.check(scene.run())


def test_empty_batch():
    assert Scene(tokens=0).run().shape == (0, 256)


def test_shared_outer_adapters():
    scene = Scene().with_adapters(shared_outer=True)
    scene.check(scene.run())


def test_follows_evictions_from_the_pool():
    scene = Scene().with_adapters()
    scene.check(scene.run())
    scene.add_adapter("c", rank=1)
    for names in (["c", "a", "b", "c"], [None] * 4, REQUESTS):
        scene.schedule(names, LENGTHS)
        scene.check(scene.run())


def test_does_not_trust_the_hosts_flag_of_active_adapters():
    scene = Scene().with_adapters()
    scene.model.adapters.lora_backend.batch_info.has_active_lora = False  # as it is during a capture
    scene.check(scene.run())


@on_a_gpu
@pytest.mark.parametrize("backend", ["triton", "triton_v2"])
@pytest.mark.parametrize("format", ["plain", "fp8", "awq"])
def test_a_graph_captured_without_adapters_serves_later_batches(format, backend):
    scene = loaded_scene(format) if format in CHECKPOINTS else Scene(format, torch.bfloat16)
    scene.with_adapters(backend=backend)
    manager = scene.model.adapters
    manager.init_cuda_graph_moe_buffers(8, 3, scene.x.dtype, scene.model.experts)
    scene.model.finish_loading()
    manager.init_decode_cuda_graph_batch_info(8, 1)
    scene.schedule([None] * 8)
    graph = torch.cuda.CUDAGraph()
    with model_capture_mode(), torch.cuda.graph(graph):
        output = scene.run()
    scene.add_adapter("c", rank=8)
    for names in (["a", "b", None, "a"] * 2, ["c", "b", "a"], [None] * 8):
        scene.draw_batch()
        scene.schedule(names)
        graph.replay()
        scene.check(output)
    scene.model.update(scene.model.draw_weights)
    graph.replay()
    scene.check(output)
