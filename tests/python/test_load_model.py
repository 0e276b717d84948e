"""`moiety.load_model`: whole models whose MoE blocks are moiety's layers."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import CASES, TOLERANCE, Case, token_error
from models import (
    BASE,
    NAMES,
    assert_close,
    batch,
    logits,
    one_at_a_time,
    plain,
    randomize,
    tokens,
    with_adapters,
)
from safetensors.torch import load_file, save_file

import moiety

pytestmark = pytest.mark.filterwarnings("ignore::moiety.AssumptionWarning")


def load(folder, adapters=None, **options):
    return moiety.load_model(folder, adapters, **{"device": "cpu", "dtype": "float32", "progress": False, **options})


def saved(model, folder):
    model.save_pretrained(folder)
    return {name: folder / name for name in model.peft_config}


@pytest.mark.parametrize(
    "family",
    [
        *(
            "deepseek_v2",
            "deepseek_v3",
            "glm4_moe",
            "gpt_oss",
            "granitemoe",
            "kimi_k25",
            "llama4_multimodal",
            "mixtral",
        ),
        *("nemotron_h_latent", "olmoe", "phimoe", "qwen2_moe", "qwen3_5_moe", "qwen3_next_sharded", "qwen3_vl_moe"),
    ],
)
def test_mixed_batch(family, tmp_path):
    reference = plain(family)
    attention = [name for name, _ in reference.named_modules() if name.endswith("o_proj") and "vis" not in name]
    reference = with_adapters(reference, attention)
    model = load(CASES / family / "model", saved(reference, tmp_path))
    assert_close(logits(model, adapter_names=NAMES), one_at_a_time(reference, logits))
    assert torch.equal(tokens(model, adapter_names=NAMES), one_at_a_time(reference, tokens))


@pytest.mark.parametrize(
    "name", [*sorted(path.name for path in CASES.glob("quant_*/") if path.is_dir()), "qwen3_moe_layouts", "kimi_k2"]
)
def test_blocks_give_what_peft_gave_on_the_dequantised_weights(name):
    case = Case(name)
    model = moiety.load_model(case.model, {str(i): path for i, path in enumerate(case.adapters)}, progress=False)
    block = model.get_submodule(next(path for path in moiety.accelerated_layers(model) if f".{case.layer}." in path))
    outputs = []
    block.register_forward_pre_hook(lambda *_: torch.tensor(case.x[:, None], device=model.device))
    block.register_forward_hook(lambda _, __, y: outputs.append(y[0] if isinstance(y, tuple) else y) or 1 / 0)
    names = [BASE if id < 0 else str(id) for id in case.ids]
    with pytest.raises(ZeroDivisionError):  # the later layers have no use for that output
        model(torch.ones(len(names), 1, dtype=torch.long, device=model.device), adapter_names=names)
    assert token_error(outputs[0][:, 0], case.output) < TOLERANCE
    assert block.layer.bytes == moiety.Layer.from_pretrained(case.model, case.layer).bytes
    assert not list(block.parameters())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With adapters on attention, on a dense layer's neighbours and on the router."""
    reference = with_adapters(plain("qwen2_moe"), ["q_proj", "shared_expert_gate", "lm_head"], ["mlp.gate.weight"])
    return reference, saved(reference, tmp_path_factory.mktemp("adapters"))


@pytest.fixture
def model(trained):
    return load(CASES / "qwen2_moe" / "model", trained[1])


def test_choosing_and_swapping(model, trained):
    reference, folders = trained
    expected = one_at_a_time(reference, logits)
    assert_close(logits(model)[1], expected[1])
    assert_close(one_at_a_time(model, logits), expected)
    assert (model.adapters, model.active_adapters()) == (["red", "blue"], ["red"])

    model.load_adapter(folders["blue"], "red")
    assert_close(logits(model)[2], expected[2])
    model.set_adapter(BASE)
    model.delete_adapter("red")
    assert_close(logits(model)[1], expected[1])
    model.load_adapter(folders["red"], "c")
    assert_close(logits(model, adapter_names=["c", BASE, "blue", "c"]), expected)


def test_ranks_and_alphas_follow_modules_that_have_another_path(tmp_path, recwarn):
    """Trained on the text model alone, whose layers lie deeper in the whole checkpoint's model."""
    folder = CASES / "qwen3_5_moe" / "model"
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = peft.LoraConfig(
        r=2,
        target_modules=["o_proj"],
        target_parameters=["v_proj.weight"],
        rank_pattern={"model.layers.1.self_attn.o_proj": 3},
        alpha_pattern={"model.layers.0.self_attn.o_proj": 1, "v_proj.weight": 2},
    )
    reference = peft.get_peft_model(reference, config, "red").eval()
    randomize(reference, "red")
    recwarn.clear()
    assert_close(logits(load(folder, saved(reference, tmp_path)), adapter_names=["red"] * 4), logits(reference))
    assert not [warning for warning in recwarn if "did not match" in str(warning.message)]


def test_a_config_that_asks_for_router_logits(tmp_path):
    folder = shutil.copytree(CASES / "mixtral" / "model", tmp_path / "model", copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"output_router_logits": True}))
    assert_close(logits(load(folder)), logits(plain("mixtral")))


def test_beams_and_samples(model, trained):
    expected = one_at_a_time(trained[0], tokens, num_beams=3)
    assert torch.equal(tokens(model, adapter_names=NAMES, num_beams=3), expected)
    sampling = {"max_new_tokens": 4, "do_sample": True, "top_k": 1, "num_return_sequences": 2, "eos_token_id": None}
    assert torch.equal(
        model.generate(**batch(), **sampling, adapter_names=NAMES)[1::2], tokens(model, adapter_names=NAMES)
    )


def test_errors_leave_the_model_as_it_was(model, trained, tmp_path):
    base, before = logits(model), logits(model, adapter_names=NAMES)
    untrained = peft.LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    broken, infinite = (shutil.copytree(trained[1]["blue"], tmp_path / name) for name in ("broken", "infinite"))
    tensors = load_file(broken / "adapter_model.safetensors")
    name = next(name for name in tensors if "q_proj.lora_B" in name)
    save_file(tensors | {name: tensors[name] / 0}, infinite / "adapter_model.safetensors")
    del tensors[name]
    save_file(tensors, broken / "adapter_model.safetensors")
    for attempt, message in [
        (lambda: model.load_adapter(broken, "red"), r"q_proj\.lora_B\.weight' is missing"),
        (lambda: model.load_adapter(Case("mixtral").adapters[1], "red"), "another model|shape"),
        (lambda: logits(model, adapter_names=["red", "typo", "red", "red"]), "no adapter is called 'typo'"),
        (lambda: tokens(model, adapter_names=["red", "blue"]), "each of 4 sequences, got 2"),
        (lambda: model.half(), "cannot be moved or cast"),
        (lambda: model.save_pretrained(tmp_path), "cannot be saved"),
        (lambda: model.resize_token_embeddings(40), "an adapter brings its own"),
        (lambda: model.set_output_embeddings(torch.nn.Linear(64, 32)), "keeps its embeddings and head"),
        (lambda: moiety.accelerate(model), "already"),
        (lambda: moiety.restore(model), "no other experts"),
        (lambda: model.load_adapter(infinite, "red"), r"q_proj\.lora_B\.weight' has values that are not finite"),
        (lambda: model.set_adapter(["red"]), r"no adapter is called \['red'\]"),
        (lambda: peft.PeftModel.from_pretrained(model, trained[1]["blue"]), "use load_adapter"),
        (lambda: peft.get_peft_model(model, untrained), "use load_adapter"),
        (lambda: load(CASES / "mixtral" / "model", quantize="fp4"), "quantize: expected one of int4, int8, fp8, got"),
        (lambda: load(CASES / "mixtral" / "model", cpu_layers=["0"]), "cpu_layers: expected True, or"),
        (lambda: load(CASES / "qwen2_moe" / "model", [broken]), "adapters: expected a mapping"),
    ]:
        with pytest.raises(moiety.Error, match=message):
            attempt()
    assert torch.equal(logits(model, adapter_names=np.array(NAMES)), before)
    assert torch.equal(logits(model), base)


@pytest.mark.parametrize("option", [{"shard": (0, 2)}, {"local_experts": [0]}, {"no_combine": True}], ids=str)
def test_what_only_a_layer_takes_is_refused(option):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{next(iter(option))}'"):
        load(CASES / "mixtral" / "model", **option)


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path):
    folder = shutil.copytree(CASES / "mixtral" / "model", tmp_path / "model", copy_function=shutil.copyfile)
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(moiety.BadFileError, match=r"'model\.norm\.weight' is missing"):
        load(folder)


def test_quantising_at_load_shows_progress(capsys):
    folder = CASES / "mixtral" / "model"
    exact = logits(load(folder))
    assert not capsys.readouterr().err
    rounded = logits(load(folder, quantize="int8", group_size=32, progress=True))
    assert "Loading MoE layers: 100%" in capsys.readouterr().err
    assert 1e-4 < token_error(rounded, exact) < 0.1
