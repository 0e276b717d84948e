"""`load_model` keeps a checkpoint's quantised linear modules packed, such as attention's."""

import gc
import importlib
import io
import json

import peft
import pytest
import torch
import transformers
from accelerate.utils import compute_module_sizes
from families import tiny
from helpers import CASES, NEEDS_GPU, ROOT, token_error
from models import assert_close, batch, logits, median_error
from replays import stand_in_for_graphs
from safetensors.torch import load_file, save_file

import moiety
from moiety._transformers.load_model import devices, packed_linear
from moiety._transformers.load_model.packed_linear import PackedLinear, PackedWeight

pytestmark = pytest.mark.filterwarnings("ignore::moiety.AssumptionWarning", "ignore::UserWarning:peft")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
CHECKPOINTS = ROOT / "tests" / "writers" / "checkpoints"
FORMATS = {
    "quant_awq4_g64": lambda formats: formats.Awq(64, []),
    "quant_gptq4_act_order_asym": lambda formats: formats.Gptq(4, 32, sym=False, desc_act=True),
    "quant_gptq8_v2_channel": lambda formats: formats.Gptq(8, -1, sym=False, checkpoint_format="gptq_v2"),
    "quant_fp8_block": lambda formats: formats.BlockFp8(),
    "quant_ct_int4_asym_act_order": lambda formats: formats.CtInt(4, 32, [], symmetric=False, actorder="group"),
    "quant_ct_fp8_channel": lambda formats: formats.CtFp8("channel", []),
    "quant_ct_nvfp4": lambda formats: formats.CtNvfp4([]),
    "quant_nvfp4_modelopt": lambda formats: formats.ModelOptNvfp4([]),
}
INT4 = "quant_gptq4_act_order_asym"


def load(folder, adapters=None, device="cpu", **options):
    dtype = "float32" if device == "cpu" else "float16"
    return moiety.load_model(folder, adapters, device=device, dtype=dtype, progress=False, **options)


def packed_paths(model):
    return {path.removesuffix(".base_layer") for path, it in model.named_modules() if isinstance(it, PackedLinear)}


@torch.no_grad()
def save_quantised(model, folder, case, paths, **settings):
    """In the format of the case, by its writer. The model gets the values that the codes stand for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CASES)
        form = FORMATS[case](importlib.import_module("quant_formats"))
    vars(form).update(settings)
    model.save_pretrained(folder)
    tensors = {name: it.clone() for name, it in load_file(folder / "model.safetensors").items()}
    for path in paths:
        weight = model.get_submodule(path).weight
        stored, values = form.pack(path, f"{path}.weight", weight)
        tensors.pop(f"{path}.weight", None)
        tensors |= {name: it.contiguous() for name, it in stored.items()}
        weight.copy_(values)
    save_file(tensors, folder / "model.safetensors")
    quantization = json.loads((CASES / case / "model/config.json").read_text())["quantization_config"] | settings
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def attention_and_head(model):
    linear = (path for path, module in model.named_modules() if type(module) is torch.nn.Linear)
    return {path for path in linear if "self_attn" in path or path == "lm_head"}


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """Its q, k and v have biases."""
    reference, folder = tiny("qwen2_moe"), tmp_path_factory.mktemp("quantised")
    save_quantised(reference, folder, INT4, attention_and_head(reference))
    return reference, folder


@DEVICES
@pytest.mark.parametrize("name", sorted(path.name for path in CHECKPOINTS.iterdir()))
@torch.no_grad()
def test_the_quantisers_own_attention_stays_packed(name, device):
    model, expected = load(CHECKPOINTS / name, device=device), load_file(CHECKPOINTS / name / "expected.safetensors")
    assert {f"model.layers.0.self_attn.{it}_proj" for it in "qkvo"} <= packed_paths(model)
    assert not [name for name, _ in model.named_parameters() if name.endswith("_proj.weight")]
    assert median_error(model(expected["tokens"].to(device)).logits, expected["logits"]) < 0.02


@DEVICES
@pytest.mark.parametrize("case", FORMATS)
def test_each_format_gives_what_its_codes_stand_for(case, device, tmp_path):
    reference, path = tiny("qwen3_moe"), "model.layers.1.self_attn.q_proj"
    save_quantised(reference, tmp_path, case, [path])
    expected, x = reference.get_submodule(path).weight.detach(), torch.randn(2, 1, 3, 128)[..., ::2]
    module, tolerance = load(tmp_path, device=device).get_submodule(path), 1e-5 if device == "cpu" else 5e-3
    assert isinstance(module, PackedLinear)
    assert token_error(module(x.to(module.weight)), x @ expected.T) < tolerance
    assert token_error(module.weight, expected) < tolerance
    if device == "cpu":
        torch.testing.assert_close(load(tmp_path, dequantize_dense=True).get_submodule(path).weight, expected)


def test_code_that_reads_the_weight_gets_its_values_and_cannot_write(quantised, monkeypatch):
    monkeypatch.setattr(packed_linear, "_INPUTS_AT_ONCE", 24)
    reference, folder = quantised
    model, expected = load(folder), reference.lm_head.weight.detach()
    before, weight, file = logits(model), model.lm_head.weight, io.BytesIO()
    assert_close(before, logits(reference))
    torch.save(weight, file)
    for values in (
        torch.eye(48) @ weight.T.T,
        torch.tensor(weight[:].tolist()),
        weight.data.clone(),
        weight.double().float(),
        torch.load(io.BytesIO(file.getvalue())),
    ):
        torch.testing.assert_close(values, expected)
    assert "format=int4" in repr(model)
    assert "lm_head.weight" not in model.state_dict()
    model.load_state_dict(model.to("cpu").state_dict())
    with torch.inference_mode():
        assert torch.equal(weight.double().neg_().float()[1:], -weight.detach()[1:])
    for write in (
        weight.zero_,
        lambda: weight.__setitem__(0, 1),
        lambda: weight.chunk(2)[1].T.zero_(),
        lambda: weight.data.mul_(2),
        lambda: torch.mul(expected, 2, out=weight),
        lambda: model.load_state_dict({"lm_head.weight": expected}, strict=False),
    ):
        with pytest.raises(moiety.UnsupportedError, match=r"packed.*dequantize_dense"):
            write()
    assert torch.equal(logits(model), before)
    model.lm_head.weight = torch.nn.Parameter(-expected)
    assert_close(logits(model)[0], -before[0])


@pytest.mark.parametrize(
    ("family", "unpacked"), [("deepseek_v3", None), ("jamba", "dt_proj"), ("gemma4", "lm_head"), ("deepseek_v32", None)]
)
def test_what_transformers_reads_itself_or_ties_is_dequantised(family, unpacked, tmp_path):
    reference = tiny(family)
    saved = {path for path in attention_and_head(reference) if path != "lm_head"}
    others = {path for path, _ in reference.named_modules() if unpacked and path.endswith(unpacked)}
    others = {path.replace("lm_head", "model.language_model.embed_tokens") for path in others}
    save_quantised(reference, tmp_path, "quant_ct_fp8_channel", saved | others)
    model = load(tmp_path)
    assert packed_paths(model) == saved
    assert_close(logits(model), logits(reference))


@DEVICES
def test_what_the_device_cannot_run_is_dequantised(device, tmp_path):
    reference, path = tiny("qwen3_moe"), "model.layers.1.self_attn.q_proj"
    save_quantised(reference, tmp_path, INT4, [path], group_size=16)
    model = load(tmp_path, device=device)
    assert packed_paths(model) == ({path} if device == "cpu" else set())
    assert token_error(model.get_submodule(path).weight, reference.get_submodule(path).weight) < 2e-3


def steps(model, **options):
    options |= {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    result = model.generate(**batch(model.device), output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(result.logits, 1)


@DEVICES
def test_every_kind_of_adapter_mixes_over_packed_weights(quantised, device, tmp_path, monkeypatch):
    configs = {
        "red": {"target_modules": ["q_proj", "k_proj", "v_proj", "lm_head"], "bias": "lora_only"},
        "dora": {"target_modules": ["q_proj", "o_proj"], "use_dora": True},
        "bias": {"target_modules": ["q_proj"], "lora_bias": True, "modules_to_save": ["lm_head"]},
        "tokens": {"target_modules": ["o_proj"], "trainable_token_indices": {"lm_head": [3, 7]}},
    }
    trainers = {}
    for name, config in configs.items():
        base = tiny("qwen2_moe")
        base.load_state_dict(quantised[0].state_dict())
        trainers[name] = peft.get_peft_model(base, peft.LoraConfig(r=2, **config)).eval()
        for parameter in trainers[name].parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        trainers[name].save_pretrained(tmp_path / name, save_embedding_layers=False)
    model = load(quantised[1], {name: tmp_path / name for name in configs}, device, max_adapters=4)
    for name, parameter in trainers["dora"].named_parameters():
        parameter.data *= 1.2 if "magnitude" in name else 1
    model.load_adapter(trainers["dora"], "dora")
    for number in range(4):  # so that all come back from host memory
        model.load_adapter(trainers["red"], f"other{number}")
    assert packed_paths(model) == attention_and_head(quantised[0])
    monkeypatch.setattr(PackedWeight, "columns", None)  # no call may dequantise

    base, names = logits(quantised[0]), list(configs)
    expected = torch.stack([logits(trainers[name])[row] for row, name in enumerate(names)])
    effect = logits(model, adapter_names=names) - logits(model)
    assert median_error(effect[:, 2:], (expected - base)[:, 2:]) < (1e-3 if device == "cpu" else 0.1)
    stand_in_for_graphs(monkeypatch, device)
    replayed = steps(model, adapter_names=names)
    assert moiety.why_not_captured(model) is None
    assert median_error(replayed[:, :3], steps(model, adapter_names=names, cuda_graphs=False)[:, :3]) < 0.02


@torch.no_grad()
def test_it_compiles_as_one_graph(quantised):
    module, x = load(quantised[1]).model.layers[0].self_attn.q_proj, torch.randn(3, 64).double()
    compiled = torch.compile(lambda x: module(x.to(module.weight.dtype)), fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), module(x.float()))


def test_a_device_map_counts_them_as_they_are_packed(quantised, monkeypatch):
    sizes, fit = [], devices.fitting_map

    def fit_and_measure(strategy, limits, skeleton, *others):
        found = fit(strategy, limits, skeleton, *others)
        sizes.append(compute_module_sizes(skeleton)["lm_head"])
        return found

    monkeypatch.setattr(devices, "fitting_map", fit_and_measure)
    for unpacked in (False, True):
        options = {"device_map": "sequential", "max_memory": {"cpu": 10**9}, "dequantize_dense": unpacked}
        model = moiety.load_model(quantised[1], dtype="float32", progress=False, **options)
        assert_close(logits(model), logits(quantised[0]))
    assert sizes[0] < sizes[1] / 4


@NEEDS_GPU
def test_a_packed_module_runs_where_the_device_map_puts_it(quantised):
    device_map = {"": 0, "model.layers.1.self_attn.o_proj": "cpu", "model.layers.2": "cpu", "lm_head": "cpu"}
    model = moiety.load_model(quantised[1], device_map=device_map, dtype="float16", progress=False)
    assert [model.model.layers[it].self_attn.o_proj.weight.is_cuda for it in range(4)] == [True, False, False, True]
    assert median_error(logits(model)[:, 2:], logits(quantised[0])[:, 2:]) < 0.02


@DEVICES
def test_memory_is_saved(device, tmp_path):
    sizes = {"hidden_size": 512, "vocab_size": 32, "num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 128}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, moe_intermediate_size=32)
    reference = transformers.Qwen3MoeForCausalLM(config)
    paths = [f"model.layers.0.self_attn.{it}_proj" for it in "qo"]
    save_quantised(reference, tmp_path, "quant_awq4_g64", paths)
    load(tmp_path, device=device)  # for what a process sets up once

    def held():
        gc.collect()
        return torch.cuda.memory_allocated() if device == "cuda" else 0

    before, model = held(), load(tmp_path, device=device)
    modules, weights = [model.get_submodule(path) for path in paths], 2 * 512 * 2048
    others = sum(it.nbytes for it in (*model.parameters(), *model.buffers()))
    borrowed = sum(array.held.nbytes for it in modules for array in it.linear._weights.arrays.values())
    assert others < 0.15 * weights * model.dtype.itemsize
    assert 0.5 * weights <= borrowed + sum(it.linear.copied_bytes for it in modules) < 0.7 * weights
    assert held() - before < others + 2**18  # torch has freed the codes that a GPU has repacked
