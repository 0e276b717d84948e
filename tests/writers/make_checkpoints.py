"""Has each quantiser's own code write a tiny checkpoint, on the CPU: make_checkpoints.py [NAME...]

README.md says what to install. Beside the checkpoint goes `expected.safetensors`, with the logits of transformers for
the weights as the quantiser itself dequantises them.
"""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_CPU_WORKERS": "2"}

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
TOKENS = (torch.arange(12).view(2, 6) * 7 + 3) % 32
SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 2, "num_experts_per_tok": 2, "vocab_size": 32}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
KEPT = ("config.json", "hf_quant_config.json", "model.safetensors")


def save_plain(folder, **sizes):
    config = transformers.Qwen3MoeConfig(**SIZES | sizes, initializer_range=0.15, pad_token_id=0, eos_token_id=1)
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{id}": id for id in range(32)}, unk_token="t2"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", eos_token="t1").save_pretrained(folder)


def opened(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")


@torch.no_grad()
def logits_with(plain, weights):
    """Of the plain checkpoint, with these of its tensors replaced."""
    tensors = {name: tensor.float() for name, tensor in load_file(f"{plain}/model.safetensors").items()}
    assert weights.keys() <= tensors.keys()
    assert any(".experts." in name for name in weights)
    save_file(tensors | {name: it.float().contiguous() for name, it in weights.items()}, f"{plain}/model.safetensors")
    return opened(plain)(TOKENS).logits


def auto_round(plain, out, *, format="auto_round", **options):
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
    options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "low_cpu_mem_usage": False} | options
    quantiser = AutoRound(opened(plain), tokenizer, **options)
    model, _ = quantiser.quantize()
    linears = {
        name.removesuffix(".orig_layer"): it for name, it in model.named_modules() if type(it) is torch.nn.Linear
    }
    weights = {f"{name}.weight": it.weight.detach().clone() for name, it in linears.items()}
    quantiser.save_quantized(out, format=format)
    return weights


def gptqmodel_fp8(plain, out, **options):
    from gptqmodel import GPTQModel
    from gptqmodel.quantization.config import FP8Config

    model = GPTQModel.load(plain, FP8Config(offload_to_disk=False, device="cpu", **options))
    model.quantize(None)
    modules = {name: it for name, it in model.model.named_modules() if hasattr(it, "weight_scale_inv")}
    weights = {f"{name}.weight": it.dequantize_weight(dtype=torch.float32).T for name, it in modules.items()}
    model.save(out)
    return weights


def with_linear_experts(plain):
    """The checkpoint's tensors as modules, with a Linear for each expert, as llm-compressor arranges them."""
    root = torch.nn.Module()
    for name, tensor in load_file(f"{plain}/model.safetensors").items():
        *path, last, _ = name.split(".")
        owner = root
        for part in path:
            owner = owner._modules.setdefault(part, torch.nn.Module())
        owner.add_module(last, torch.nn.Linear(*tensor.shape[::-1], False) if "_proj" in last else torch.nn.Module())
        owner.get_submodule(last).weight = torch.nn.Parameter(tensor.float(), requires_grad=False)
    return root


def compressed_tensors_w4afp8(plain, out, *, format=None):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = with_linear_experts(plain), quantization.preset_name_to_scheme("W4AFP8", ["Linear"])
    scheme.weights.group_size = 32
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"group_0": scheme}))
    weights = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            groups = module.weight.unflatten(1, (-1, 32))
            scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            module.weight_scale.data = scale
            weights[f"{name}.weight"] = quantization.fake_quantize(module.weight, scale, zero, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    save_file({name: it.contiguous() for name, it in model.state_dict().items()}, f"{out}/model.safetensors")
    shutil.copy(f"{plain}/config.json", out)
    compressor.update_config(out)
    return weights


def modelopt_with_cache(plain, out):
    """FP8 weights, and a cache of keys and values that has scales and offsets."""
    torch.jit.script = lambda function: function  # which it still uses, and torch no longer has
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = mtq.update_quant_cfg_with_kv_cache_quant(mtq.FP8_DEFAULT_CFG, mtq.FP8_AFFINE_KV_CFG["quant_cfg"])
    export_hf_checkpoint(mtq.quantize(opened(plain), config, lambda model: model(TOKENS)), export_dir=out)
    stored = load_file(f"{out}/model.safetensors")
    assert any(name.endswith(".k_bias") for name in stored)
    scaled = [name for name in stored if f"{name}_scale" in stored]
    return {name: stored[name].float() * stored[f"{name}_scale"] for name in scaled}


WIDER = {"self_attn": {"bits": 8}, "mlp.gate": {"bits": 8}}
CHECKPOINTS = {
    "modelopt_cache": modelopt_with_cache,  # first, since AutoRound changes the classes of transformers
    "auto_round_sym": partial(auto_round, group_size=32, layer_config=WIDER),
    "auto_round_asym_mixed": partial(auto_round, group_size=32, sym=False, layer_config=WIDER),
    "auto_round_mxfp4": partial(auto_round, scheme="MXFP4", act_bits=16),
    "auto_round_mxfp8": partial(auto_round, scheme="MXFP8", act_bits=16),
    "auto_round_nvfp4": partial(
        auto_round, scheme="NVFP4", act_bits=16, dataset=[TOKENS], seqlen=6, nsamples=2, batch_size=2
    ),
    "auto_round_fp8": partial(auto_round, scheme="FPW8A16"),
    "auto_round_symmetric_awq": partial(auto_round, group_size=32, format="auto_awq"),
    "gptqmodel_fp8_row": gptqmodel_fp8,
    "gptqmodel_fp8_block": partial(gptqmodel_fp8, weight_scale_method="block", weight_block_size=[16, 32]),
    "w4afp8_packed": compressed_tensors_w4afp8,
    "w4afp8_bytes": partial(compressed_tensors_w4afp8, format="int-quantized"),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        folder = HERE / "checkpoints" / name
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as out:
            save_plain(plain)
            logits = logits_with(plain, CHECKPOINTS[name](plain, out))
            folder.mkdir(parents=True)
            for file in Path(out).rglob("*"):
                if file.name in KEPT:
                    shutil.copy(file, folder)
        save_file({"tokens": TOKENS, "logits": logits}, folder / "expected.safetensors")
