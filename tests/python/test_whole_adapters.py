"""Adapters on every linear module, mixed in one batch, against PEFT run with one at a time."""

import copy
import json
import sys

import peft
import pytest
import torch
import transformers
from helpers import CASES, NEEDS_GPU
from huggingface_hub.errors import StrictDataclassError
from models import (
    BASE,
    EXACT,
    NAMES,
    assert_close,
    assert_differ,
    batch,
    expert_parameters,
    logits,
    one_at_a_time,
    plain,
)
from replays import stand_in_for_graphs
from tenants import answer, folders, serving, whose

import moiety

pytestmark = pytest.mark.filterwarnings("ignore::moiety.AssumptionWarning", "ignore::UserWarning:peft")
KINDS = pytest.mark.parametrize("kind", ["accelerate", "load_model"])
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
FAMILIES = [
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "ernie4_5_moe", "gemma4", "glm4_moe"),
    *("glm4_moe_lite", "glm_moe_dsa", "gpt_oss", "granitemoe", "granitemoehybrid", "hunyuan_v1_moe", "hy_v3"),
    *("kimi_k2", "kimi_k25", "kimi_linear", "lfm2_moe", "llama4", "minimax_m2", "mixtral", "nemotron_h"),
    *("olmoe", "phimoe", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next_sharded", "qwen3_vl_moe"),
    *("mistral4", "nemotron_h_latent", "qwen4_moe"),
]
REPLAYED = ("deepseek_v3", "gemma4", "gpt_oss", "llama4", "nemotron_h", "qwen2_moe", "qwen3_vl_moe")
TOKENS = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


def linear_paths(model):
    """What "all-linear" means, and the head, but for towers, routers, and those that PEFT refuses in Mamba."""
    skipped = ("visual", "vision", "projector", "router", ".gate.", "mamba.out_proj", "mixer.out_proj")
    linear = (path for path, module in model.named_modules() if type(module) is torch.nn.Linear)
    return [path for path in linear if not any(word in f"{path}." for word in skipped)]


def config_of(case):
    folder = CASES / case / "model"
    if case != "kimi_k2":
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    stored = json.loads((folder / "config.json").read_text())  # transformers knows it only by its architecture
    return transformers.AutoConfig.for_model(**stored | {"model_type": "deepseek_v3"})


def base_model(case):
    if case not in ("kimi_k2", "mistral4"):
        return plain(case)
    config = config_of(case)
    return getattr(transformers, config.architectures[0]).from_pretrained(
        CASES / case / "model", config=config, dtype=torch.float32, experts_implementation="eager"
    )


def adapted(case, folder, **configs):
    torch.manual_seed(0)
    model = base_model(case)
    targets = {"target_modules": "|".join(linear_paths(model)), "target_parameters": expert_parameters(model)}
    for name, options in configs.items():
        config = peft.LoraConfig(lora_alpha=4, **(targets | options))
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, name)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                parameter.normal_(std=0.1)
            elif "modules_to_save" in name or "trainable_tokens_delta" in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def on_moiety(kind, case, model, folder, device="cpu"):
    dtype = torch.float32 if device == "cpu" else torch.float16
    if kind == "accelerate":
        return moiety.accelerate(model.to(device, dtype))
    adapters = {name: folder / name for name in model.peft_config}
    return moiety.load_model(CASES / case / "model", adapters, device=device, dtype=dtype, progress=False)


def assert_same_effect(model, expected, base, names=NAMES):
    """In 16 bits a few tokens get other experts, so a GPU is judged by each sequence's median token."""
    effect = (logits(model, adapter_names=names) - logits(model, adapter_names=[BASE] * 4)).float().cpu()
    rows = [row for row, name in enumerate(names) if name != BASE]
    effect, expected = effect[rows, 2:], (expected - base)[rows, 2:]
    errors = (effect - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 2e-3 if model.device.type == "cpu" else errors.median(dim=1).values.max() < 0.1


def assert_replayed_alike(model, names=NAMES):
    """On a GPU a close choice may tip, after which that sequence differs."""
    replayed = steps(model, adapter_names=names).float()
    assert moiety.why_not_captured(model) is None
    expected = steps(model, adapter_names=names, cuda_graphs=False).float()
    errors = (replayed - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < EXACT if model.device.type == "cpu" else errors[:, 1:4].median(dim=1).values.max() < 0.02


def steps(model, **options):
    result = model.generate(
        **batch(model.device), **TOKENS, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(result.logits, 1)


@pytest.fixture
def updates(monkeypatch):
    """The ids of each call of a `Linear`."""
    seen, add = [], moiety.Linear._with_update
    monkeypatch.setattr(moiety.Linear, "_with_update", lambda *all: seen.append(all[3]) or add(*all))
    return seen


@DEVICES
@pytest.mark.parametrize("case", FAMILIES)
def test_every_family(case, device, tmp_path, monkeypatch, updates):
    try:
        config_of(case)
    except (ValueError, StrictDataclassError):
        pytest.skip(f"this transformers cannot read {case}")
    if (case, device) == ("deepseek_v4", "cuda"):
        pytest.skip("transformers' own model fails in f16")
    reference = adapted(case, tmp_path, red={"r": 2}, blue={"r": 5})
    expected = one_at_a_time(reference, logits)
    with reference.disable_adapter():
        base = logits(reference)
    assert_differ(expected, base)
    stand_in_for_graphs(monkeypatch, device)
    monkeypatch.setattr(peft.tuners.lora.layer.Linear, "forward", None)
    for kind in ("load_model", "accelerate"):
        model = on_moiety(kind, case, reference, tmp_path, device)
        updates.clear()
        assert_same_effect(model, expected, base)
        assert updates
        if device == "cpu":
            assert_close(logits(model, adapter_names=NAMES), expected)
        if case in REPLAYED and (device == "cuda" or kind == "accelerate"):
            assert_replayed_alike(model)


def test_no_family_of_the_cases_is_left_out():
    def family(folder):
        config = json.loads((folder / "config.json").read_text())
        return config.get("text_config", config)["model_type"].removesuffix("_text")

    assert {family(CASES / case / "model") for case in FAMILIES} >= set(map(family, CASES.glob("*/model")))


@KINDS
def test_layers_share_one_tensor_of_ids(kind, updates, monkeypatch):
    for block in (moiety.Layer, moiety.Experts):

        def note(*arguments, call=block.__call__, **keywords):
            updates.append(arguments[-1])
            return call(*arguments, **keywords)

        monkeypatch.setattr(block, "__call__", note)
    logits(serving(kind), adapter_names=NAMES)
    assert len(updates) == 6
    assert len({ids.data_ptr() for ids in updates}) == 1


@KINDS
def test_dora_biases_and_embeddings_share_a_batch(kind, tmp_path, monkeypatch):
    dense = {"target_modules": ["q_proj", "o_proj", "lm_head"], "target_parameters": None}
    configs = {
        "red": {"r": 2, **dense},
        "dora": {"r": 3, "use_dora": True, **dense, "target_modules": ["q_proj", "v_proj", "embed_tokens"]},
        "bias": {"r": 4, "lora_bias": True, **dense},
    }
    reference, names = adapted("qwen2_moe", tmp_path, **configs), ["dora", "red", "bias", BASE]
    mixes = [names, [*names[1:], names[0]], ["red", BASE] * 2]
    expected = [one_at_a_time(reference, steps, mix) for mix in mixes]
    assert_differ(*expected[:2])
    model = on_moiety(kind, "qwen2_moe", reference, tmp_path)
    stand_in_for_graphs(monkeypatch)
    for mix, own in zip(mixes, expected, strict=True):
        assert_close(steps(model, adapter_names=mix), own)
        assert moiety.why_not_captured(model) is None
    norms, of_peft = [], peft.tuners.lora.dora.DoraLinearLayer.get_weight_norm
    monkeypatch.setattr(
        peft.tuners.lora.dora.DoraLinearLayer,
        "get_weight_norm",
        lambda *all, **more: norms.append(type(all[0]).__name__) or of_peft(*all, **more),
    )
    model.get_decoder().layers[0].self_attn.v_proj.base_layer.weight.data[::2] *= -3  # the kept norms must follow
    assert_differ(written := steps(model, adapter_names=names), expected[0])
    assert norms.count("DoraLinearLayer") == 2 * len(model.get_decoder().layers)
    with torch.no_grad():
        sequences = torch.cat([batch()["input_ids"], written.argmax(-1)[:, :-1]], 1)[:1]
        assert_close(written[:1], model(input_ids=sequences, adapter_names=["dora"]).logits[:, 4:])
    if kind == "accelerate":  # torch's operators read this factor, so the graph must be captured again
        factor = model.get_base_model().model.layers[0].self_attn.q_proj.lora_B["dora"].weight
        factor.data = -3 * factor.data
        assert_differ(moved := steps(model, adapter_names=names), written)
        assert_close(moved, steps(model, adapter_names=names, cuda_graphs=False))


ROUTER = {"target_modules": ["q_proj"], "target_parameters": ["mlp.gate.weight"]}
BESIDE_EXPERTS = {"target_modules": ["o_proj", "shared_expert.up_proj"], "target_parameters": None}
O_PROJ = {"target_modules": ["o_proj"], "target_parameters": None}
PARTS = {
    "router, head and tokens": (
        "qwen3_moe",
        *[ROUTER | {"modules_to_save": ["lm_head"], "trainable_token_indices": [5, 6]}] * 2,
    ),
    "tied tokens": ("gemma4", *(O_PROJ | {"trainable_token_indices": it} for it in ([9, 5, 6], [4, 5]))),
    "one adapter's saved modules": (
        "qwen2_moe",
        O_PROJ | {"modules_to_save": ["lm_head", "input_layernorm", "mlp.gate", "shared_expert"]},
        O_PROJ,
    ),
    "dora and a bias on a shared expert": (
        "llama4",
        BESIDE_EXPERTS | {"use_dora": True},
        BESIDE_EXPERTS | {"lora_bias": True},
    ),
    "a saved linear router, and tokens whose weight the model reads": (
        "llama4",
        {"target_modules": ["shared_expert.up_proj"], "modules_to_save": ["router"], "trainable_token_indices": [5]},
        {"target_modules": ["shared_expert.down_proj"]},
    ),
}


@DEVICES
@pytest.mark.parametrize("parts", PARTS)
def test_what_torch_runs_is_mixed_and_one_graph_serves_any_order(parts, device, tmp_path, monkeypatch):
    case, red, blue = PARTS[parts]
    if peft.__version__.startswith("0.21.") and ("trainable_token_indices" in red) > (
        "trainable_token_indices" in blue
    ):
        pytest.skip("this PEFT cannot save an adapter without trainable tokens beside one that has them")
    reference, other = (
        adapted(case, tmp_path, red={"r": 2, **red}, blue={"r": 3, **blue}),
        ["blue", "red", BASE, "blue"],
    )
    with reference.disable_adapter():
        base = logits(reference)
    expected, generated = one_at_a_time(reference, logits), one_at_a_time(reference, steps, other)
    captures = stand_in_for_graphs(monkeypatch, device)
    for kind in ("load_model", "accelerate"):  # the active adapter is then the one with fewer parts
        model = on_moiety(kind, case, reference, tmp_path, device)
        captures.clear()
        assert_same_effect(model, expected, base)
        steps(model, adapter_names=NAMES)
        if device == "cpu":
            assert_close(steps(model, adapter_names=other), generated)
            assert moiety.why_not_captured(model) is None
        else:
            assert_replayed_alike(model, other)
        assert len(captures) == 1


def test_a_whole_block_says_how_to_load_what_it_refuses(tmp_path):
    reference = adapted("llama4", tmp_path, red={"r": 2, "use_dora": True, **BESIDE_EXPERTS})
    folder, options = CASES / "llama4" / "model", {"device": "cpu", "dtype": "float32", "progress": False}
    whole, apart = (moiety.load_model(folder, whole_blocks=it, **options) for it in (True, False))
    for source in (tmp_path / "red", reference):
        with pytest.raises(moiety.UnsupportedError, match="whole_blocks=False"):
            whole.load_adapter(source, "red")
        apart.load_adapter(source, "red")
        assert_close(logits(apart, adapter_names=["red"] * 4), logits(reference))
    assert not moiety.inspect(tmp_path / "red", model=folder)["refused"]


@pytest.mark.parametrize("case", ["llama4", "gpt_oss", "granitemoe", "qwen3_moe_h_eq_i", "quant_fp8_block"])
def test_adapters_are_read_alike_without_whole_blocks(case):
    adapters = {path.name: path for path in (CASES / case / "adapters").iterdir()}
    options = {"device": "cpu", "dtype": "float32", "progress": False}
    whole, apart = (
        moiety.load_model(CASES / case / "model", adapters, whole_blocks=it, **options) for it in (True, False)
    )
    assert all(path.endswith(".experts") for path in moiety.accelerated_layers(apart))
    for name in adapters:
        assert_close(*(logits(it, adapter_names=[name, BASE] * 2) for it in (apart, whole)))


def test_plain_lora_loads_without_peft(monkeypatch):
    assert whose(answer(serving("peft"))) == "red"
    monkeypatch.setitem(sys.modules, "peft", None)
    model = serving("load_model")
    model.load_adapter(folders()["green"], "red")
    assert whose(answer(model)) == "green"


def test_dropout_and_large_ranks_stay_with_peft(tmp_path, updates):
    dense = {"target_modules": ["q_proj"], "target_parameters": None}
    reference = adapted("qwen3_moe", tmp_path, red={"r": 2, "lora_dropout": 0.5, **dense}, blue={"r": 300, **dense})
    model = moiety.accelerate(copy.deepcopy(reference))
    assert_close(logits(model, adapter_names=NAMES), one_at_a_time(reference, logits))
    with pytest.warns(UserWarning, match="lora_dropout") as told:
        model.train()(**batch()).logits.sum().backward()
    assert len(told) == 1
    assert all(it.grad.any() for name, it in model.named_parameters() if "lora_B.red" in name)
    assert_differ(logits(model), logits(reference))
    assert not updates
    assert_close(logits(model.eval()), logits(reference))
    assert updates
