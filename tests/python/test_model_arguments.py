"""`load_model` takes what users of `from_pretrained` pass, and the files that a `Layer` takes."""

import json
import shutil

import pytest
import torch
import transformers
from helpers import CASES, edited_adapter
from models import assert_close, batch, logits, plain
from peft import PeftModel
from safetensors.torch import load_file

import moiety
from moiety._transformers.load_model import checkpoint, devices

MODEL = CASES / "qwen3_moe" / "model"
FUSED = CASES / "qwen3_moe" / "adapters" / "fused_r4"  # with q_proj too
HOLDS_ITS_ROUTER = CASES / "gemma4" / "model"


def load(source=MODEL, adapters=None, **options):
    return moiety.load_model(source, adapters, **{"dtype": "float32", "progress": False, **options})


def on_cpu(source=MODEL, adapters=None, **options):
    return load(source, adapters, device="cpu", **options)


def edited_model(source, folder, prefix=b"", **settings):
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_bytes(prefix + json.dumps(config, indent=1).replace("\n", "\r\n").encode())
    return folder


def test_auto_dtype_and_a_subfolder():
    model = on_cpu(MODEL.parent, subfolder="model", dtype="auto")
    assert model.dtype == torch.bfloat16
    assert torch.equal(logits(model), logits(on_cpu(dtype=None)))


def test_an_adapter_as_the_source_brings_its_base_and_is_active(tmp_path):
    folder = edited_adapter(FUSED, tmp_path / "a", base_model_name_or_path=str(MODEL))
    shutil.copyfile(MODEL / "config.json", folder / "config.json")  # as some trainers do
    model = on_cpu(tmp_path, subfolder="a")
    assert model.active_adapters() == ["default"]
    assert_close(logits(model), logits(PeftModel.from_pretrained(plain("qwen3_moe"), folder)))
    for base, cause in [(None, "it names no base model"), ("/mnt/cluster/base", "is not on this machine")]:
        with pytest.raises(moiety.BadFileError, match=f"it is an adapter, and .*{cause}"):
            on_cpu(edited_adapter(FUSED, tmp_path / cause, base_model_name_or_path=base))


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_moe", "gemma4"])
def test_a_text_model_that_was_saved_alone(family, tmp_path):
    reference = plain(family).get_decoder()
    reference.config.tie_word_embeddings = False
    reference.save_pretrained(tmp_path)
    model, tokens = on_cpu(tmp_path), batch()["input_ids"]
    with torch.no_grad():
        assert_close(model(tokens).last_hidden_state, reference(tokens).last_hidden_state)
    with pytest.raises(moiety.UnsupportedError, match="has no head"):
        model.generate(tokens)


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (MODEL, {"num_experts_per_tok": 3.0, "norm_topk_prob": 1, "hidden_act": None, "vocab_size": 32.0}),
        (CASES / "lfm2_moe" / "model", {"num_experts": 4.0, "note": float("nan")}),
        (HOLDS_ITS_ROUTER, {"top_k_experts": 2.0, "enable_moe_block": 1}),
    ],
)
def test_an_untidy_config_gives_the_tidy_ones_result(source, settings, tmp_path):
    folder = edited_model(source, tmp_path / "é model", b"\xef\xbb\xbf", **settings)
    (folder / "generation_config.json").write_bytes(b'\xef\xbb\xbf{"max_new_tokens": 3}')
    model = on_cpu(folder)
    assert torch.equal(logits(model), logits(on_cpu(source)))
    assert model.generation_config.max_new_tokens == 3


def test_an_untidy_adapter_gives_the_tidy_ones_result(tmp_path):
    folder = edited_adapter(FUSED, tmp_path / "adapter", r=4.0)
    (folder / "adapter_model.safetensors").rename(folder / "one.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(folder / "one.safetensors"), "one.safetensors")}
    (folder / "adapter_model.safetensors.index.json").write_text(json.dumps(index))
    model = on_cpu(adapters={"untidy": folder, "tidy": FUSED})
    assert torch.equal(logits(model, adapter_names=["untidy"] * 4), logits(model, adapter_names=["tidy"] * 4))


def test_other_libraries_errors_are_ours_and_name_the_cause(tmp_path):
    for number, (settings, options, cause) in enumerate(
        [
            ({"rms_norm_eps": "small"}, {}, r"config\.json: transformers cannot read it.*rms_norm_eps"),
            ({"rope_parameters": {"rope_type": "new"}}, {}, "transformers cannot build its model.*new"),
            ({"model_type": "llama", "architectures": None}, {}, "LlamaForCausalLM has no experts"),
            ({"model_type": "tomorrow", "architectures": None}, {}, "no model of type tomorrow"),
            ({}, {"attn_implementation": "quick"}, "attn_implementation: .*quick"),
            ({}, {"device": "gpu"}, "device: 'gpu' cannot be used"),
            ({}, {"device": "cpu", "device_map": "cpu"}, "not both"),
            ({}, {"device_map": {"model": "cpu"}}, r"no device for lm_head\.weight"),
            ({}, {"device_map": {"": "disk"}}, "cannot stay on the disk"),
            ({}, {"device_map": "auto", "max_memory": {"cpu": 1000}}, "does not fit"),
            ({}, {"max_memory": {"cpu": 1000}}, "max_memory: it applies where"),
        ]
    ):
        with pytest.raises(moiety.Error, match=cause):
            load(edited_model(MODEL, tmp_path / str(number), **settings), **options)


def test_the_parent_of_a_trainers_saves_is_told_from_them(tmp_path):
    for step in (500, 1000):
        shutil.copytree(FUSED, tmp_path / f"checkpoint-{step}")
    layer = moiety.Layer.from_pretrained(MODEL, 1, "cpu")
    for attempt in (layer.load_adapter, moiety.inspect, on_cpu, lambda folder: on_cpu(adapters={"a": folder})):
        with pytest.raises(moiety.BadFileError, match=r"give the folder that has it: .*-500, .*checkpoint-1000$"):
            attempt(tmp_path)


@pytest.mark.parametrize("device_map", ["cpu", {"": torch.device("cpu")}, {"model": "cpu", "lm_head": "cpu"}, "auto"])
def test_device_maps_on_the_cpu(device_map):
    memory = {"cpu": "1GB"} if device_map == "auto" else None
    assert torch.equal(logits(load(device_map=device_map, max_memory=memory)), logits(on_cpu()))


def test_inputs_follow_the_modules_to_another_device():
    """The only second device that every machine has is `meta`. test_cuda_models.py has the GPU's test."""
    model = load(device_map={"": "cpu", "model.norm": "meta", "lm_head": "meta"})
    assert [model.model.layers[1].self_attn.q_proj.weight.is_meta, model.lm_head.weight.is_meta] == [False, True]
    assert model.lm_head(model.model(**batch()).last_hidden_state).is_meta
    with pytest.raises(NotImplementedError, match="copy out of meta"):  # the logits go back to the input's device
        model(**batch())


@pytest.mark.filterwarnings("ignore:.*not available")
def test_a_strategy_counts_the_packed_experts():
    def spread(site_bytes):
        files = checkpoint.Checkpoint(MODEL, None)
        sizes = {site.path: site_bytes for site in files.sites}
        found = devices.Devices(
            devices.fitting_map("sequential", {0: 2_500_000, "cpu": 10**9}, files.skeleton, sizes, "float32"), set()
        )
        return [found.of_site(site) for site in files.sites]

    assert spread(1000) == [0, 0]
    assert spread(3_000_000) == ["cpu", "cpu"]


def test_a_model_with_another_head(tmp_path):
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, dtype=torch.float32).eval()
    reference.save_pretrained(tmp_path)
    with torch.no_grad():
        assert_close(on_cpu(tmp_path)(**batch()).logits, reference(**batch()).logits)
