"""`load_model` reads its files as their writer meant them, or refuses them with the cause."""

import json
import shutil

import peft
import pytest
import torch
from helpers import CASES, edited_adapter
from models import assert_close, logits, plain, randomize
from safetensors.torch import load_file, save_file

import moiety
from moiety._transformers.load_model import adapter_files, loading

pytestmark = pytest.mark.filterwarnings("error::moiety.AssumptionWarning")

MODEL = CASES / "qwen3_moe" / "model"
FUSED = CASES / "qwen3_moe" / "adapters" / "fused_r4"  # with q_proj too
WEIGHTS = "adapter_model.safetensors"


def load(folder=MODEL, **options):
    return moiety.load_model(folder, **{"device": "cpu", "dtype": "float32", "progress": False, **options})


@pytest.fixture(scope="module")
def model():
    return load()


def effect(model, source, **options):
    model.load_adapter(source, "it", **options)
    return logits(model, adapter_names=["it"] * len(logits(model))) - logits(model) + 1e-6


def trained(family, folder, base=None, **config):
    """Saves an adapter that PEFT makes, and gives PEFT's model."""
    torch.manual_seed(0)
    result = peft.get_peft_model(base or plain(family), peft.LoraConfig(r=2, lora_alpha=4, **config)).eval()
    randomize(result, "default")
    result.save_pretrained(folder)
    return result


def effect_in_peft(model):
    with model.disable_adapter():
        base = logits(model)
    return logits(model) - base + 1e-6


def rewrite(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(tensors), file)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def test_patterns_reach_dense_modules_under_a_wrappers_prefix(model, tmp_path):
    patterns = {"alpha_pattern": {r"^model\.layers\.1\..*": 12}, "rank_pattern": {r"^model\.layers\.0\..*q_proj": 3}}
    targets = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["experts.down_proj"]}
    expected = effect_in_peft(trained("qwen3_moe", tmp_path, use_rslora=True, **targets, **patterns))
    assert_close(effect(model, tmp_path), expected, 1e-3)
    rewrite(tmp_path / WEIGHTS, renamed("base_model.", "_orig_mod.base_model."))
    assert_close(effect(model, tmp_path), expected, 1e-3)


def test_pairs_that_peft_wraps_in_alphabetical_order(tmp_path):
    base, merged = plain("nemotron_h"), plain("nemotron_h")
    paths = [name for name, _ in base.named_modules() if name.endswith(".experts")]
    for path in paths:
        for name in ("up_proj", "down_proj"):  # as a quantiser does
            torch.nn.utils.parametrize.register_parametrization(base.get_submodule(path), name, torch.nn.Identity())
    targets = [f"{path}.{name}" for path in paths for name in ("up_proj", "down_proj")]
    trained("nemotron_h", tmp_path / "saved", base, target_modules=[], target_parameters=targets)
    before = logits(merged)
    for path in paths:
        outer = base.get_submodule(path)
        assert outer.base_layer.parameter_name == "down_proj"
        for wrapper in (outer, outer.base_layer):
            merged.get_parameter(f"{path}.{wrapper.parameter_name}").data += wrapper.get_delta_weight("default")
    expected = logits(merged) - before + 1e-6

    model = load(CASES / "nemotron_h" / "model")
    assert_close(effect(model, tmp_path / "saved"), expected, 1e-3)
    unversioned = edited_adapter(tmp_path / "saved", tmp_path / "unversioned", peft_version=None)
    with pytest.raises(moiety.BadFileError, match="option pair_order"):
        model.load_adapter(unversioned, "it")
    assert_close(effect(model, unversioned, pair_order="down_first"), expected, 1e-3)


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ({"target_modules": ["v_proj"]}, None, "leave out tensor .*q_proj"),
        ({"layers_to_transform": [1]}, None, r"leave out tensor .*layers\.0\.self_attn"),
        ({"init_lora_weights": "pissa"}, lambda it: {k: v for k, v in it.items() if "q_proj" in k}, "base weights"),
        ({"target_modules": "all-linear"}, renamed("self_attn.q_proj", "feed_forward.up_proj"), "model lacks"),
        ({}, renamed("model.layers.0.self_attn", "audio.layers.0.self_attn"), "model lacks"),
        ({}, lambda it: it | {k[17:]: v.clone() for k, v in it.items() if "q_proj" in k}, "another tensor adapts"),
        ({"target_modules": "all-linear"}, renamed("q_proj", "q\x1b[31m\n"), r"q\\x1b\[31m\\n"),
    ],
)
def test_no_dense_tensor_is_passed_over_or_misplaced(model, tmp_path, settings, change, cause):
    folder = edited_adapter(FUSED, tmp_path / "adapter", **settings)
    rewrite(folder / WEIGHTS, change or dict)
    with pytest.raises(moiety.Error, match=cause):
        model.load_adapter(folder, "it")


@pytest.mark.parametrize(
    ("lost", "note"),
    [("layers.1.mlp", "block of layer 1 is not adapted"), ("layers.1.self_attn", "layers.1.self_attn.q_proj")],
)
def test_a_lost_layer_is_one_warning(model, tmp_path, lost, note):
    folder = edited_adapter(FUSED, tmp_path / "a\x1b[31m")
    rewrite(folder / WEIGHTS, lambda tensors: {name: it for name, it in tensors.items() if lost not in name})
    with pytest.warns(moiety.AssumptionWarning) as caught:
        model.load_adapter(folder, "it")
    [warning] = (it for it in caught if it.category is moiety.AssumptionWarning)
    assert note in str(warning.message)
    assert str(warning.message).isprintable()


def test_a_save_in_the_middle_of_a_load_is_never_mixed_in(model, tmp_path, monkeypatch):
    folder = edited_adapter(FUSED, tmp_path / "adapter")
    expected = effect(model, folder)
    doubled = {name: 2 * tensor for name, tensor in load_file(FUSED / WEIGHTS).items()}
    save_file(doubled, tmp_path / "next")
    reader = adapter_files.DenseReader

    def save_after_the_experts(save):
        monkeypatch.setattr(adapter_files, "DenseReader", lambda *arguments: save() and reader(*arguments))

    save_after_the_experts(lambda: shutil.copyfile(tmp_path / "next", folder / WEIGHTS))
    with pytest.raises(moiety.BadFileError, match="changed while it was being read"):
        model.load_adapter(folder, "it")

    shutil.copyfile(FUSED / WEIGHTS, folder / WEIGHTS)
    save_after_the_experts(lambda: (tmp_path / "next").replace(folder / WEIGHTS))
    assert torch.equal(effect(model, folder), expected)


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "model", copy_function=shutil.copyfile)


def test_a_save_between_layers_is_never_mixed_in(checkpoint, monkeypatch):
    expected, file = logits(load()), checkpoint / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, checkpoint / "next")

    def save_after_the_first_layer(save):
        def layers(sites, **options):
            yield sites[0]
            save()
            yield from sites[1:]

        monkeypatch.setattr(loading, "tqdm", layers)

    save_after_the_first_layer(lambda: shutil.copyfile(checkpoint / "next", file))
    with pytest.raises(moiety.BadFileError, match="changed while it was being read"):
        load(checkpoint)

    shutil.copyfile(MODEL / "model.safetensors", file)
    save_after_the_first_layer(lambda: (checkpoint / "next").replace(file))
    assert torch.equal(logits(load(checkpoint)), expected)


def test_a_loaded_model_no_longer_depends_on_its_files(checkpoint):
    model = load(checkpoint, dtype=None)
    before = logits(model)
    with open(checkpoint / "model.safetensors", "r+b") as file:
        file.write(bytes((checkpoint / "model.safetensors").stat().st_size))
    assert torch.equal(logits(model), before)


def test_a_dense_weight_that_overflows_is_refused(checkpoint):
    rewrite(checkpoint / "model.safetensors", lambda it: it | {"model.norm.weight": it["model.norm.weight"] + 1e5})
    with pytest.raises(moiety.BadFileError, match=r"model\.norm\.weight.* not finite as f16"):
        load(checkpoint, dtype="float16")


def test_an_adapter_beside_the_checkpoint_is_refused(checkpoint):
    shutil.copytree(FUSED, checkpoint, dirs_exist_ok=True)
    with pytest.raises(moiety.UnsupportedError, match="beside the checkpoint"):
        load(checkpoint)


def test_a_checkpoints_text_reaches_no_terminal(checkpoint, capfd):
    rewrite(checkpoint / "model.safetensors", lambda it: it | {"model.\x1b]0;title.weight": torch.ones(1)})
    with pytest.raises(moiety.BadFileError, match=r"\\x1b\]0;title"):
        load(checkpoint)
    assert "title" not in "".join(capfd.readouterr())
    config = json.loads((checkpoint / "config.json").read_text())
    (checkpoint / "config.json").write_text(json.dumps(config | {"model_type": "\x9b2J"}))
    with pytest.raises(moiety.UnsupportedError, match=r"\\x9b2J"):
        load(checkpoint)
