"""`load_model` on every MoE family that the installed transformers has, against transformers and PEFT."""

import importlib
import json
import re

import peft
import pytest
import torch
from families import FAMILIES, experts_of, tiny
from helpers import CASES, ROOT, token_error
from models import BASE, randomize
from safetensors.torch import load_file, save_file

import moiety

pytestmark = pytest.mark.filterwarnings("error::moiety.AssumptionWarning")

TOKENS = torch.randint(3, 16, (3, 5), generator=torch.Generator().manual_seed(0))
NAMES = ["red", BASE, "red"]
SECTION = (ROOT / "docs/transformers.md").read_text().partition("### Families that are refused")[2].partition("\n#")[0]
REFUSED = {
    family: reason
    for families, reason in re.findall(r"^\| (`.*`) \| (.*) \|$", SECTION, re.MULTILINE)
    for family in re.findall(r"`(\w+)`", families)
}


@torch.no_grad()
def output_of(model, **options):
    canvas = {"decoder_input_ids": TOKENS} if model.config.model_type == "diffusion_gemma" else {}
    return model(input_ids=TOKENS, **canvas, **options).logits


def adapted(model):
    """On the experts, and on a few other matrices within and beside their block."""
    paths = list(experts_of(model))
    layers = tuple(re.match(r".*?\.\d+\.", path)[0] for path in paths)
    inside = {path: module for path, module in model.named_modules() if path.startswith(layers)}
    modules = [path for path, it in inside.items() if type(it) is torch.nn.Linear and re.search("o_proj$|share", path)]
    routers = [
        f"{path}.weight"
        for path, module in inside.items()
        if path.endswith((".gate", ".router")) and type(module).__name__.endswith("Router")
        if "weight" in module._parameters
    ]
    stacks = [f"{path}.{name}" for path in paths for name, it in inside[path].named_parameters() if it.ndim == 3]
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=modules, target_parameters=stacks + routers)
    bare = torch.nn.Module()  # given a config, PEFT would take a shared expert's up_proj to mean the routed ones'
    bare._modules = model._modules
    result = peft.get_peft_model(bare, config, "red").eval()
    randomize(result, "red")
    return result


def quantize(folder):
    """Rewrites the experts, which alone are exact in FP8, as FP8 with a scale for each matrix."""
    tensors, count = load_file(folder / "model.safetensors"), 0
    for name, weight in list(tensors.items()):
        exact = weight.is_floating_point() and torch.equal(weight.to(torch.float8_e4m3fn).to(weight), weight)
        if exact and weight.ndim > 1 and weight.any():
            count += 1
            scale = 0.5 ** (1 + (count + torch.arange(weight.shape[:-2].numel())) % 3).view(*weight.shape[:-2], 1, 1)
            tensors |= {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale}
    assert count
    save_quantised(folder, tensors, {"quant_method": "fp8"})


def save_quantised(folder, tensors, settings):
    save_file(tensors, folder / "draft")
    (folder / "draft").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def load(folder, adapters=None):
    return moiety.load_model(folder, adapters, device="cpu", dtype="float32", progress=False, threads=1)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - REFUSED.keys()))
def test_plain_and_quantised_with_an_adapter(family, tmp_path):
    reference, folder = tiny(family), tmp_path / "model"
    reference.save_pretrained(folder)
    base, experts = output_of(reference), experts_of(reference)
    trainer = adapted(reference)
    trainer.save_pretrained(tmp_path, save_embedding_layers=False)
    expected = output_of(reference)
    assert token_error(expected, base) > 0.02

    for rewrite in (None, quantize):
        if rewrite:
            rewrite(folder)
        model = load(folder, {"red": tmp_path / "red"})
        assert len(moiety.accelerated_layers(model)) == len(experts)
        assert not [name for name, _ in model.named_parameters() if name.rpartition(".")[0] in experts]
        plain, mixed = output_of(model), output_of(model, adapter_names=NAMES)
        assert token_error(plain, base) < 5e-4
        assert token_error(mixed[1], base[1]) < 5e-4
        assert token_error((mixed - plain)[::2], (expected - base)[::2]) < 5e-3

    state = peft.get_peft_model_state_dict(trainer, adapter_name="red", save_embedding_layers=False)
    model.load_adapter(state, "red", config=trainer.peft_config["red"])
    assert token_error(output_of(model, adapter_names=NAMES), mixed) < 1e-5


FORMATS = {
    "quant_awq4_g64": lambda formats: formats.Awq(64, []),
    "quant_gptq4_act_order_asym": lambda formats: formats.Gptq(4, 32, sym=False, desc_act=True),
    "quant_ct_int4_asym_act_order": lambda formats: formats.CtInt(4, 32, [], symmetric=False, actorder="group"),
    "quant_ct_nvfp4": lambda formats: formats.CtNvfp4([]),
}


@pytest.mark.parametrize("case", FORMATS)
@pytest.mark.parametrize(
    ("family", "block", "names"),
    [("minimax", "block_sparse_moe.", ("w1", "w3", "w2")), ("gemma4", "", ("gate_proj", "up_proj", "down_proj"))],
)
@torch.no_grad()
def test_a_quantisers_tensors_are_found_without_a_row(case, family, block, names, tmp_path, monkeypatch):
    """Quantisers save each expert apart, even where transformers knows only stacks."""
    monkeypatch.syspath_prepend(CASES)
    form, reference = FORMATS[case](importlib.import_module("quant_formats")), tiny(family)
    reference.save_pretrained(tmp_path)
    tensors = {name: it for name, it in load_file(tmp_path / "model.safetensors").items() if ".experts." not in name}
    for path, module in experts_of(reference).items():
        layer = re.match(r".*?\.\d+\.", path)[0]
        for name, stack in zip(names, (*module.gate_up_proj.chunk(2, dim=1), module.down_proj), strict=True):
            for expert, weight in enumerate(stack):
                key = f"{layer}{block}experts.{expert}.{name}.weight"
                stored, values = form.pack(key, key, weight)
                tensors |= {key: it.contiguous() for key, it in stored.items()}
                weight.copy_(values)
    save_quantised(
        tmp_path, tensors, json.loads((CASES / case / "model/config.json").read_text())["quantization_config"]
    )
    assert token_error(output_of(load(tmp_path)), output_of(reference)) < 5e-4


def test_an_adapter_under_the_checkpoints_names_without_a_row(tmp_path):
    """As PEFT wrote it on transformers 4, with a pair for each expert."""
    reference, factors = tiny("minimax"), {}
    reference.save_pretrained(tmp_path / "model")
    base, block = output_of(reference), reference.model.layers[1].mlp
    matrices = {f"experts.{number}.w2": matrix for number, matrix in enumerate(block.experts.down_proj.data)}
    for name, matrix in (matrices | {"gate": block.gate.weight.data}).items():
        a, b = torch.randn(2, matrix.shape[1]) / 4, torch.randn(len(matrix), 2) / 4
        matrix += b @ a
        module = f"base_model.model.model.layers.1.block_sparse_moe.{name}"
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(r=2, lora_alpha=2, target_modules=["w2", "gate"], layers_to_transform=[1]).save_pretrained(tmp_path)
    mixed = output_of(load(tmp_path / "model", {"red": tmp_path}), adapter_names=NAMES)
    assert token_error((mixed - base)[::2], (output_of(reference) - base)[::2]) < 5e-3


def test_the_docs_list_refused_families():
    assert REFUSED


@pytest.mark.parametrize("family", sorted(REFUSED.keys() & FAMILIES.keys()))
def test_a_family_is_refused_for_the_reason_in_the_docs(family, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    with pytest.raises(moiety.UnsupportedError) as error:
        load(tmp_path)
    assert REFUSED[family].lower() in str(error.value)


@pytest.mark.skipif("step3p7" not in FAMILIES, reason="this transformers has no step3p7")
def test_a_users_hook_runs_before_a_familys_own_activation(tmp_path):
    tiny("step3p7").save_pretrained(tmp_path)
    hooked = moiety.load_model(tmp_path, device="cpu", progress=False, after_gate_up=lambda call: call.values.zero_())
    experts = hooked.get_decoder().layers[3].mlp.experts
    assert not experts(torch.ones(1, 64), torch.tensor([[0, 1]]), torch.ones(1, 2)).any()


@pytest.mark.parametrize(("family", "block"), [("gemma4", "experts"), ("deepseek_v4", "mlp"), ("qwen4_exp", "mlp")])
def test_a_layer_gives_what_its_block_gives_within_the_model(family, block, tmp_path):
    model, seen = tiny(family), []
    model.save_pretrained(tmp_path)
    module = model.get_decoder().layers[3].get_submodule(block)
    module.register_forward_hook(lambda _, inputs, output: seen.extend((inputs[0], output)))
    output_of(model)
    assert token_error(moiety.Layer.from_pretrained(tmp_path, 3, "cpu")(seen[0]), seen[1]) < 1e-4


def test_a_layer_refuses_what_only_the_whole_model_can_route(tmp_path):
    tiny("deepseek_v4").save_pretrained(tmp_path / "hashed")
    with pytest.raises(moiety.UnsupportedError, match=r"layer 0 takes each token's experts from its id.*load_model"):
        moiety.Layer.from_pretrained(tmp_path / "hashed", 0, "cpu")
    model = tiny("gemma4")
    model.get_decoder().layers[0].pre_feedforward_layernorm_2.weight.data[7] = 0
    model.save_pretrained(tmp_path / "lossy")
    with pytest.raises(moiety.UnsupportedError, match=r"loses input 7, which the router reads.*load_model"):
        moiety.Layer.from_pretrained(tmp_path / "lossy", 0, "cpu")


@torch.no_grad()
def test_deepseek_v4_as_it_is_published_with_fp4_experts(tmp_path):
    reference, codes_stand_for = tiny("deepseek_v4"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    reference.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for layer, module in enumerate(experts_of(reference).values()):
        [prefix] = {name.partition("experts.")[0] for name in tensors if f"layers.{layer}.ffn.experts." in name}
        for name, stack in zip(("w1", "w3", "w2"), (*module.gate_up_proj.chunk(2, 1), module.down_proj), strict=True):
            for expert, weight in enumerate(stack):
                codes, exponents = torch.randint(16, weight.shape), torch.randint(-5, -3, weight[:, ::32].shape)
                weight.copy_(
                    codes_stand_for[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** exponents.repeat_interleave(32, 1)
                )
                packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
                tensors[f"{prefix}experts.{expert}.{name}.weight"] = packed.view(torch.int8)
                tensors[f"{prefix}experts.{expert}.{name}.scale"] = (2.0**exponents).to(torch.float8_e8m0fnu)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    save_quantised(tmp_path, tensors, settings)
    assert token_error(output_of(load(tmp_path)), output_of(reference)) < 5e-4


def test_a_model_with_a_decoder_for_text_and_one_for_speech(tmp_path):
    reference = tiny("qwen3_omni_moe", "qwen3_omni_moe", "Qwen3OmniMoeForConditionalGeneration")
    reference.save_pretrained(tmp_path)
    model, states = load(tmp_path), torch.randn(2, 3, 64)
    assert moiety.accelerated_layers(model).keys() == experts_of(reference).keys()
    assert token_error(output_of(model.thinker), output_of(reference.thinker)) < 5e-4
    with torch.no_grad():
        spoken = [it.talker.model(inputs_embeds=states).last_hidden_state for it in (model, reference)]
    assert token_error(*spoken) < 5e-4

    adapted(reference.thinker).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(moiety.UnsupportedError, match=r"several decoders, and the adapter's tensor .* names none"):
        model.load_adapter(tmp_path / "red", "red")  # its shapes fit the talker too


@pytest.mark.skipif("inkling" not in FAMILIES, reason="this transformers has no inkling")
@torch.no_grad()
def test_adapters_on_an_audio_tower_are_not_mixed(tmp_path):
    """There are as many clips as sequences, but both may belong to the first."""
    reference = tiny("inkling")
    reference.save_pretrained(tmp_path / "model")
    model = load(tmp_path / "model")
    adapter = peft.get_peft_model(
        reference, peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["audio_tower.norm"])
    )
    reference.model.audio_tower.norm.weight.add_(1)
    adapter.save_pretrained(tmp_path / "red")
    model.load_adapter(tmp_path / "red", "red")
    clips = torch.ones(2, 3, 64)
    model.lm_head.register_forward_pre_hook(lambda *_: model.model.audio_tower.norm(clips))
    with pytest.raises(moiety.UnsupportedError, match="audio tower cannot be mixed"):
        model(input_ids=TOKENS[:2], adapter_names=["red", BASE])


@torch.no_grad()
def test_a_replaced_norm_with_a_row_for_each_head_in_a_mixed_batch(tmp_path):
    reference = tiny("qwen3_next")
    reference.save_pretrained(tmp_path / "model")
    base, config = (
        output_of(reference),
        peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["linear_attn.norm"]),
    )
    adapter = peft.get_peft_model(reference, config)
    reference.model.layers[0].linear_attn.norm.weight.add_(1)
    adapter.save_pretrained(tmp_path / "red")
    expected = output_of(reference)
    assert token_error(expected, base) > 0.02
    mixed = output_of(load(tmp_path / "model", {"red": tmp_path / "red"}), adapter_names=["red", "red", BASE])
    assert token_error(mixed, torch.cat([expected[:2], base[2:]])) < 5e-4
