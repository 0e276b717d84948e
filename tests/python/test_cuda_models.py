"""Whole models on a GPU, in bf16, with some or all of their experts on the CPU too."""

import copy

import pytest
import torch
from helpers import CASES, HAS_GPU, host
from models import NAMES, batch, logits, one_at_a_time, plain, randomize, tokens, with_adapters

import moiety

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="no GPU that this build can use")


def assert_near(actual, expected):
    """Rounding changes the experts of a few tokens, so this takes each sequence's median token."""
    actual, expected = torch.tensor(host(actual[:, 2:])), torch.tensor(host(expected[:, 2:]))
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median(dim=1).values.max() < 0.08


def in_bf16(reference):
    return copy.deepcopy(reference).to(torch.bfloat16)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4", "qwen2_moe", "deepseek_v3"])
def test_mixed_batch(family):
    reference = with_adapters(plain(family), ["o_proj"])
    model = moiety.accelerate(in_bf16(reference).cuda())
    assert set(moiety.accelerated_layers(model).values()) == {"cuda:0"}
    assert_near(logits(model, adapter_names=NAMES), one_at_a_time(reference, logits))
    assert tokens(model, adapter_names=NAMES, num_beams=2).shape == (4, 9)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
def test_weights_are_read_in_place(family):
    config = plain(family).config
    config.update({"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128})
    model = type(plain(family))(config).to("cuda", torch.bfloat16).eval()
    expected, before = logits(model), torch.cuda.memory_allocated()
    moiety.accelerate(model)
    assert torch.cuda.memory_allocated() == before
    for name in moiety.accelerated_layers(model):
        assert model.get_submodule(name).forward.__self__.prepare().copied_bytes == 0
    assert_near(logits(model), expected)


def test_padded_weights_follow_a_merge():
    model = plain("qwen3_moe", moe_intermediate_size=20, ignore_mismatched_sizes=True, initializer_range=0.2)
    model = moiety.accelerate(with_adapters(model).to("cuda", torch.bfloat16))
    name = next(iter(moiety.accelerated_layers(model)))
    assert model.get_submodule(name).get_base_layer().forward.__self__.prepare().copied_bytes
    expected = logits(model)
    model.merge_adapter()
    assert_near(logits(model), expected)


@torch.no_grad()
def test_padded_weights_follow_an_uncounted_write_under_a_graph():
    model = plain("qwen3_moe", moe_intermediate_size=20, ignore_mismatched_sizes=True, initializer_range=0.2)
    block = moiety.accelerate(model.to("cuda", torch.bfloat16)).model.layers[0].mlp
    x = torch.randn(4, 3, 64, device="cuda").bfloat16()
    before, graph = block(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block(x)
    block.experts.down_proj.data.neg_()
    graph.replay()
    assert torch.equal(y, block(x))
    assert not torch.equal(y, before)


@torch.no_grad()
def test_bad_expert_ids_make_the_model_raise_once():
    model = moiety.accelerate(plain("qwen3_moe").to("cuda", torch.bfloat16))
    expected, x = logits(model), torch.ones(2, 64, device="cuda").bfloat16()
    routing = torch.tensor([[0, 1, 2], [0, 1, 99]], device="cuda"), torch.ones(2, 3, device="cuda")
    for layer in model.model.layers:
        assert layer.mlp.experts(x, *routing).isnan().any(1).tolist() == [False, True]
    with pytest.raises(moiety.InvalidArgumentError):
        logits(model)
    assert torch.equal(logits(model), expected)


def test_moving_takes_effect_and_f32_is_refused():
    reference = with_adapters(plain("gpt_oss"))
    model = moiety.accelerate(in_bf16(reference))
    for device in ("cpu", "cuda:0", "cpu"):
        assert_near(logits(model.to(device)), logits(reference))
        assert set(moiety.accelerated_layers(model).values()) == {device}
    with pytest.raises(moiety.UnsupportedError, match="not f32"):
        moiety.accelerate(reference.cuda())


@pytest.mark.parametrize(("cpu_layers", "devices"), [(True, ["cpu", "cpu"]), ([1], ["cuda:0", "cpu"])])
def test_experts_on_the_cpu(cpu_layers, devices, tmp_path):
    reference = with_adapters(plain("qwen2_moe"), ["q_proj"])
    reference.save_pretrained(tmp_path)
    expected = one_at_a_time(reference, logits)
    model = moiety.accelerate(in_bf16(reference), device="cuda", cpu_layers=cpu_layers)
    adapters = {name: tmp_path / name for name in reference.peft_config}
    loaded = moiety.load_model(CASES / "qwen2_moe/model", adapters, cpu_layers=cpu_layers, progress=False)
    for each in (model, loaded):
        assert (each.device.type, list(moiety.accelerated_layers(each).values())) == ("cuda", devices)
        assert_near(logits(each, adapter_names=NAMES), expected)
        assert tokens(each, adapter_names=NAMES).is_cuda
    assert all(weight.is_cpu == (".experts." in name) for name, weight in model.named_parameters() if ".1." in name)

    model.load_adapter(adapters["blue"], "late")
    assert_near(logits(model, adapter_names=["red", "__base__", "late", "red"]), expected)
    model.set_adapter("red")
    model(**batch("cuda")).logits.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    assert all(weight.is_cuda for weight in moiety.restore(model).parameters())


@torch.no_grad()
def test_a_captured_block_follows_a_mixed_batchs_adapters():
    model = moiety.accelerate(with_adapters(plain("qwen3_moe")).to("cuda", torch.bfloat16))
    block, x = model.get_base_model().model.layers[0].mlp, torch.randn(4, 3, 64, device="cuda").bfloat16()
    graph = torch.cuda.CUDAGraph()
    with model._enable_peft_forward_hooks(adapter_names=NAMES):
        before = block(x)
        with torch.cuda.graph(graph):
            y = block(x)
        randomize(model, "blue")
        graph.replay()
        assert torch.equal(y, block(x))
    assert not torch.equal(y[2], before[2])


def test_the_compilers_cuda_graphs_never_replay_an_old_adapter():
    model = moiety.accelerate(with_adapters(plain("qwen3_moe")).to("cuda", torch.bfloat16))
    block, x = model.get_base_model().model.layers[0].mlp, torch.randn(4, 3, 64, device="cuda").bfloat16()
    routing = torch.rand(12, 8, device="cuda").topk(3).indices, torch.rand(12, 3, device="cuda")

    def run(x):
        return block.experts(2 * x.view(12, 64), *routing) * 2

    fast = torch.compile(run, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(5):
            randomize(model, "red")
            assert torch.equal(fast(x), run(x))


def saved_with_adapters(case, folder, modules):
    reference = with_adapters(plain(case), modules)
    reference.save_pretrained(folder, save_embedding_layers=False)
    return one_at_a_time(reference, logits), {name: folder / name for name in reference.peft_config}


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_loaded_experts_behind_transformers_router(quantize, tmp_path):
    expected, adapters = saved_with_adapters("gemma4", tmp_path, ["o_proj"])
    model = moiety.load_model(CASES / "gemma4" / "model", adapters, quantize=quantize, group_size=32, progress=False)
    assert set(moiety.accelerated_layers(model).values()) == {"cuda:0"}
    assert_near(logits(model, adapter_names=NAMES), expected)


@pytest.mark.parametrize("case", ["qwen3_moe", "gemma4"])
@pytest.mark.parametrize("on_cpu", [["model.layers.1", "lm_head"], ["model.layers.1.mlp", "model.layers.1.experts"]])
def test_a_device_map_spreads_a_loaded_model(case, on_cpu, tmp_path):
    expected, adapters = saved_with_adapters(case, tmp_path, ["o_proj", "lm_head"])
    device_map = {"": 0} | dict.fromkeys(on_cpu, "cpu")
    model = moiety.load_model(CASES / case / "model", adapters, device_map=device_map, progress=False)
    assert list(moiety.accelerated_layers(model).values()) == ["cuda:0", "cpu"]
    assert_near(logits(model, adapter_names=NAMES), expected)
    assert tokens(model, adapter_names=NAMES).shape == (4, 9)
