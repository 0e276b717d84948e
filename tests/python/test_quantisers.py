"""Checkpoints as their quantisers write them. Those in tests/writers are the quantisers' own output."""

import json
import shutil

import pytest
import torch
from helpers import CASES, ROOT, token_error
from safetensors.torch import load_file, save_file

import moiety

CHECKPOINTS = ROOT / "tests" / "writers" / "checkpoints"
INSTEAD = "original checkpoint with quantize set to int4"


def load(folder):
    return moiety.load_model(folder, device="cpu", dtype="float32", progress=False)


@torch.no_grad()
def error_of(folder):
    expected = load_file(folder / "expected.safetensors")
    return token_error(load(folder)(expected["tokens"]).logits, expected["logits"])


def edited(source, folder, change=lambda tensors: tensors, **quantization):
    """A copy, with other tensors and with these keys set in its quantization_config."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | quantization
    (folder / "config.json").write_text(json.dumps(config))
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", sorted(path.name for path in CHECKPOINTS.iterdir()))
def test_the_logits_are_those_of_the_quantisers_own_weights(name):
    assert error_of(CHECKPOINTS / name) < 5e-3  # some round their scales to f16 only as they save


def test_auto_rounds_own_format_may_hold_awqs_tensors(tmp_path):
    keys = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "version": None}
    assert error_of(edited(CHECKPOINTS / "auto_round_symmetric_awq", tmp_path, **keys)) < 5e-3


def test_a_code_of_four_bits_in_a_byte_is_packed_and_must_fit(tmp_path):
    source = CHECKPOINTS / "w4afp8_bytes"
    assert moiety.inspect(source)["weights"].startswith("int4")
    name = "model.layers.0.mlp.experts.1.up_proj.weight"
    with pytest.raises(moiety.BadFileError, match="do not fit the config's 4 bits"):
        load(edited(source, tmp_path, lambda tensors: tensors | {name: tensors[name] * 2}))


def test_a_scale_that_divides_cannot_be_zero(tmp_path):
    name = "model.layers.0.mlp.experts.1.up_proj.weight_scale_inv"
    with pytest.raises(moiety.BadFileError, match="cannot be divided by"):
        load(edited(CHECKPOINTS / "gptqmodel_fp8_row", tmp_path, lambda tensors: tensors | {name: tensors[name] * 0}))


@pytest.mark.parametrize("stacked", [False, True])
def test_deepseek_v4s_fp4_experts_are_read_as_transformers_reads_them(tmp_path, stacked):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    source, block = CHECKPOINTS / "gptqmodel_fp8_row", "model.layers.0.mlp"
    router = {f"{block}.gate.weight": load_file(source / "model.safetensors")[f"{block}.gate.weight"]}
    torch.manual_seed(0)
    packed, plain = dict(router), dict(router)
    for name, (out, inputs) in {"gate_up_proj": (64, 64), "down_proj": (64, 32)}.items():
        codes = torch.randint(-128, 128, (2, out, inputs // 2), dtype=torch.int8)
        scales = torch.randint(120, 124, (2, out, inputs // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
        plain[f"{block}.experts.{name}"] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        if stacked:
            packed |= {f"{block}.experts.{name}": codes, f"{block}.experts.{name}_scale_inv": scales}
            continue
        parts = ["w2"] if name == "down_proj" else ["w1", "w3"]
        for leaf, stack in {"weight": codes, "scale": scales}.items():
            for part, half in zip(parts, stack.chunk(len(parts), 1), strict=True):
                packed |= {f"{block}.experts.{expert}.{part}.{leaf}": it.clone() for expert, it in enumerate(half)}
    keys = {"weight_scale_semantics": None, "weight_scale_method": None, "expert_dtype": "fp4", "scale_fmt": "ue8m0"}
    x = torch.randn(5, 64)
    results = [
        moiety.Layer.from_pretrained(edited(source, tmp_path, lambda _, it=it: it, **keys), 0, "cpu", dtype="float32")(
            x
        )
        for it in (packed, plain)
    ]
    assert token_error(*results) < 1e-5


def test_bitsandbytes_is_refused_by_name(tmp_path):
    def packed_in(part):
        def change(tensors):
            for name in [name for name in tensors if part in name and name.endswith("_proj.weight")]:
                tensors[name] = torch.zeros(tensors[name].numel() // 2, 1, dtype=torch.uint8)
                tensors |= {f"{name}.absmax": torch.ones(8), f"{name}.quant_map": torch.ones(16)}
            return tensors

        return change

    for part in ("self_attn", "experts"):
        folder = edited(CASES / "qwen3_moe" / "model", tmp_path, packed_in(part), quant_method="bitsandbytes")
        with pytest.raises(moiety.UnsupportedError, match=f"bitsandbytes.*{INSTEAD}"):
            load(folder)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for source in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        for reader in (load, moiety.inspect, lambda it: moiety.Layer.from_pretrained(it, 0)):
            with pytest.raises(moiety.UnsupportedError, match=f"GGUF.*{INSTEAD}"):
                reader(source)


def test_autogptqs_biases_of_zeros_are_no_biases(tmp_path):
    def with_biases(value):
        def change(tensors):
            scales = {name: it for name, it in tensors.items() if name.endswith(".scales")}
            sizes = {name.removesuffix("scales") + "bias": it.shape[1] for name, it in scales.items()}
            return tensors | {
                name: torch.full([size], value if "attn" in name else 0.0) for name, size in sizes.items()
            }

        return edited(CHECKPOINTS / "auto_round_sym", tmp_path, change)

    assert error_of(with_biases(0.0)) < 5e-3
    with pytest.raises(moiety.BadFileError, match=r"_proj\.bias' has no use"):
        load(with_biases(0.1))
