"""Turn the committed cases into first inputs for the fuzz targets: make_seeds.py OUT_DIR"""

import json
import re
import sys
from pathlib import Path

CASES = Path(__file__).parent.parent / "cases"
WRITERS = CASES.parent / "writers"
SIDE_FILES = ("automodel_peft_config.json", "kt_adapter_manifest.json", "additional_config.json")
RULE = "\n---\n"
IN_LAYER_1 = re.compile(r"(layers|blocks)\.1\.")


def header_of(file):
    data = file.read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def tensors_in(folder):
    """Layer 1's, since short inputs mutate best."""
    headers = (header_of(file) for file in sorted(folder.glob("*.safetensors")))
    return {name: entry for header in headers for name, entry in header.items() if IN_LAYER_1.search(name)}


def listing(tensors):
    return "\n".join(" ".join([name, entry["dtype"], *map(str, entry["shape"])]) for name, entry in tensors.items())


def compact(file):
    config = {key: value for key, value in json.loads(file.read_text()).items() if key != "vision_config"}
    return json.dumps(config, separators=(",", ":"))


def quantised_seed(model):
    """Its block and k_proj, moved to layer 1. The harness's filler is a wrong shape or order, so most of those go."""
    config = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": 2}
    unwanted = ("weight_shape",) if "gptq4_act_order" in model.parent.name else ("weight_shape", "g_idx")
    tensors = {
        name.replace("layers.0.", "layers.1."): entry
        for name, entry in header_of(model / "model.safetensors").items()
        if re.search(r"\.(mlp|block_sparse_moe|k_proj)\.", name) and not name.endswith(unwanted)
    }
    text = json.dumps(config, separators=(",", ":")).replace('"actorder":"group"', '"actorder":null')
    return RULE.join([text, listing(tensors)]).encode()


def stacked_fp8_seed():
    model = CASES / "qwen3_vl_moe" / "model"
    config = json.loads(compact(model / "config.json"))
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [4, 16]}
    tensors = tensors_in(model)
    for name in [name for name in tensors if ".experts." in name]:
        experts, rows, columns = tensors[name]["shape"]
        tensors[name]["dtype"] = "F8_E4M3"
        tensors[f"{name}_scale_inv"] = {"dtype": "F32", "shape": [experts, -(-rows // 4), -(-columns // 16)]}
    return RULE.join([json.dumps(config), listing(tensors)]).encode()


def deepseek_fp4_seed():
    seed = quantised_seed(CASES / "quant_ct_mxfp4" / "model").decode()
    config, tensors = seed.split(RULE)
    config = json.loads(config) | {"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}}
    tensors = tensors.replace("weight_packed U8", "weight I8").replace("weight_scale U8", "scale F8_E8M0")
    return RULE.join([json.dumps(config), tensors]).encode()


def trainers_seeds():
    """Their tensors' listing, and then each side file."""
    for expected in WRITERS.glob("adapters/*/expected.safetensors"):
        model = CASES / header_of(expected)["__metadata__"]["model"] / "model"
        for config in expected.parent.rglob("adapter_config.json"):
            folder = config.parent
            sides = [compact(folder / name) if (folder / name).exists() else "" for name in SIDE_FILES]
            sections = [compact(model / "config.json"), compact(config), listing(tensors_in(folder)), *sides]
            yield f"{expected.parent.name}-{folder.name}", RULE.join(sections).encode()
    start = [compact(CASES / "gpt_oss" / "model" / "config.json"), '{"r":2,"lora_alpha":2}']
    block = "base_model.model.model.layers.1._fsdp_wrapped_module.mlp.experts"
    projs = [f"{block}.down_projs.{{}}.lora_A.weight F32 2 64", f"{block}.down_projs.{{}}.lora_B.weight F32 64 2"]
    yield "unsloth_linears", RULE.join([*start, "\n".join(it.format(e) for e in range(6) for it in projs)]).encode()
    grouped = f"{block}.lora_A.weight F32 12 64\n{block}.lora_B.weight F32 128 6 2"
    yield "unsloth_grouped", RULE.join([*start, grouped]).encode()
    second = "layers.1.experts.up_lora_a F32 6 2 64\nlayers.1.experts.up_lora_b F32 6 64 2"
    dense = "model.layers.1.attn.q_proj.lora_A.weight F32 2 64"
    yield "ktransformers", RULE.join([*start, dense, "", '{"lora":{"rank":2,"alpha":4}}', "", second]).encode()


def small_safetensors(dtype, size):
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": dtype, "shape": [2, 3], "data_offsets": [0, 6 * size]},
        "b": {"dtype": "U8", "shape": [], "data_offsets": [6 * size, 6 * size + 1]},
        "c": {"dtype": dtype, "shape": [0, 1, 2, 3], "data_offsets": [0, 0]},
    }
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(range(6 * size + 1))


def seeds():
    for dtype, size in {"F32": 4, "F16": 2, "BF16": 2, "I32": 4, "I64": 8, "F8_E4M3": 1}.items():
        yield "safetensors", dtype, small_safetensors(dtype, size)
    yield "config", "stacked_fp8", stacked_fp8_seed()
    yield "config", "signed_bytes", quantised_seed(CASES / "quant_ct_fp8_channel" / "model").replace(b"F8_E4M3", b"I8")
    yield "config", "deepseek_fp4", deepseek_fp4_seed()
    for model in WRITERS.glob("checkpoints/*"):
        yield "config", model.name, quantised_seed(model)
    for name, seed in trainers_seeds():
        yield "adapter", name, seed
    for model in CASES.glob("*/model"):
        if model.parent.name.startswith("quant_"):
            yield "config", model.parent.name, quantised_seed(model)
            continue
        config, tensors = compact(model / "config.json"), tensors_in(model)
        sections = [config, listing(tensors)]
        if (model / "model.safetensors.index.json").exists():
            sections.append(json.dumps({"weight_map": dict.fromkeys(tensors, "shard")}))
        yield "config", model.parent.name, RULE.join(sections).encode()
        for adapter in model.parent.glob("adapters/*"):
            sections = [config, compact(adapter / "adapter_config.json"), listing(tensors_in(adapter))]
            yield "adapter", f"{model.parent.name}-{adapter.name}", RULE.join(sections).encode()


if __name__ == "__main__":
    for reader, name, data in seeds():
        folder = Path(sys.argv[1]) / reader
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
