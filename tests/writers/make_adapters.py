"""Has each trainer's own code write a tiny adapter, on the CPU: make_adapters.py [NAME...]

README.md says what to install. An adapter is for a model of ../cases. Beside it goes `expected.safetensors`, with the
logits that the trainer's own model gives without and with the adapter.
"""

import json
import os
import runpy
import shutil
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

os.environ |= {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(os.path.relpath(Path(__file__).parent))
TOKENS = (torch.arange(12).view(2, 6) * 7 + 3) % 32
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def model_folder(case):
    return str(HERE.parent / "cases" / case / "model")


def opened(folder):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


@torch.no_grad()
def logits(model):
    output = model(TOKENS)
    return getattr(output, "logits", output).float()


@torch.no_grad()
def randomize(model):
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.normal_(std=0.15)


def mlx_lm(case, folder, **options):
    """One step of its own training, from random factors."""
    import mlx.core as mx
    from mlx_lm import lora
    from mlx_lm.tuner.utils import load_adapters
    from mlx_lm.utils import load_model

    class Prompts(list):
        def process(self, tokens):
            return tokens, 0

    def load():
        stored = json.loads(Path(model_folder(case), "config.json").read_text())
        older_keys = {"num_experts": stored.get("num_local_experts"), **stored.get("rope_parameters", {})}
        model, _ = load_model(Path(model_folder(case)), model_config=older_keys | options.get("config", {}))
        model.set_dtype(mx.float32)
        return model

    def run(model):
        model.eval()
        return torch.from_numpy(np.array(model(mx.array(TOKENS.numpy()))))

    parameters = {"rank": 2, "dropout": 0.0, "scale": 3.0} | options.get("lora", {})
    settings = {"iters": 1, "batch_size": 2, "learning_rate": 0.05, "num_layers": options.get("num_layers", -1)}
    settings |= {"model": case, "lora_parameters": parameters, "fine_tune_type": options.get("type", "lora")}
    arguments = SimpleNamespace(**lora.CONFIG_DEFAULTS | settings | {"adapter_path": str(folder)})
    lora.train_model(arguments, load(), Prompts(TOKENS.tolist()), Prompts(TOKENS.tolist()))
    return run(load()), run(load_adapters(load(), folder))


def automodel(case, folder, *, rank_scaling=False, converted=True, **saving):
    """Unless `converted`, the factors keep their own names, as they do for gpt-oss, which it cannot run on a CPU."""
    import triton

    triton.autotune = lambda **_: lambda kernel: kernel  # its GPU kernels are not used, and need another Triton
    from nemo_automodel._transformers.registry import ModelRegistry
    from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules
    from nemo_automodel.components.checkpoint.checkpointing import Checkpointer, CheckpointingConfig
    from nemo_automodel.components.models.common import BackendConfig

    torch.cuda.current_device = lambda: 0
    source = opened(model_folder(case))
    backend = BackendConfig(experts="torch", dispatcher="torch", attn="sdpa", enable_hf_state_dict_adapter=True)
    model = ModelRegistry.model_arch_name_to_cls[type(source).__name__].from_config(source.config, backend=backend)
    model = model.float().eval()
    for module in model.modules():
        if hasattr(module, "ntk_alpha"):  # its rotary tables, which it always puts on a GPU
            module.device = torch.device("cpu")
    weights = load_file(f"{model_folder(case)}/model.safetensors")
    model.load_state_dict(model.state_dict_adapter.from_hf({name: it.float() for name, it in weights.items()}))
    if not converted:
        del model.state_dict_adapter
    base = logits(model)
    top_k = source.config.num_experts_per_tok
    config = PeftConfig(["*.experts", "*.o_proj"], dim=2 * top_k if rank_scaling else 2, alpha=3)
    config.moe_rank_scaling = rank_scaling
    apply_lora_to_linear_modules(model, config)
    randomize(model)
    with tempfile.TemporaryDirectory() as run:
        saver = Checkpointer(CheckpointingConfig(checkpoint_dir=run, is_peft=True, **saving), 0, 0, 0)
        saver.save_model(model, run, peft_config=config)
        shutil.copytree(f"{run}/model", folder)
    return base, logits(model)


def with_peft(case, **targets):
    model = opened(model_folder(case))
    base = logits(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **targets))
    randomize(model)
    return model, base


def verl(case, folder):
    """Its merger, given the state dict that FSDP gathers."""
    from verl.model_merger.base_model_merger import BaseModelMerger

    model, base = with_peft(case, target_modules=["q_proj"], target_parameters=EXPERTS)
    with tempfile.TemporaryDirectory() as run:
        Path(run, "lora_train_meta.json").write_text(json.dumps({"r": 2, "lora_alpha": 3, "task_type": "CAUSAL_LM"}))
        merger = SimpleNamespace(config=SimpleNamespace(local_dir=run, target_dir=run))
        merger._load_lora_train_meta = partial(BaseModelMerger._load_lora_train_meta, merger)
        shutil.copytree(BaseModelMerger.save_lora_adapter(merger, model.state_dict()), folder)
    return base, logits(model)


def swift(case, folder):
    from swift.tuners.peft import LoraConfig, get_peft_model

    model = opened(model_folder(case))
    base = logits(model)
    config = LoraConfig(r=2, lora_alpha=3, target_modules=["q_proj"], target_parameters=EXPERTS, use_rslora=True)
    model = get_peft_model(model, config)
    randomize(model)
    model.save_pretrained(str(folder))
    return base, logits(model)


def unsloth_portable(case, folder):
    """The config as Unsloth rewrites it, which moves the shared expert's modules to target_parameters."""
    # The package cannot be imported without a GPU, but this module runs alone.
    script = Path(find_spec("unsloth_zoo").origin).with_name("portable_expert_adapters.py")
    write_portable_expert_configs = runpy.run_path(str(script))["write_portable_expert_configs"]
    model = opened(model_folder(case))
    base = logits(model)
    targets = {"target_modules": ["q_proj", "up_proj"], "target_parameters": EXPERTS}
    config = peft.LoraConfig(r=2, lora_alpha=3, alpha_pattern={"up_proj": 5}, **targets)
    model.config.model_type, family = "", model.config.model_type  # as under Unsloth, PEFT then keeps the targets
    model = peft.get_peft_model(model, config)
    model.config.model_type = family
    randomize(model)
    model.save_pretrained(folder)
    write_portable_expert_configs(model, str(folder))
    assert "unsloth_trained_targets" in (folder / "adapter_config.json").read_text()
    return base, logits(model)


def ktransformers(case, folder):
    """Its own buffers and save, beside PEFT's file. The logits are transformers', with the updates merged."""
    from kt_kernel.sft import lora

    model, base = with_peft(case, target_modules=["q_proj"])
    model.save_pretrained(folder)
    config, wrappers = model.config, []
    sizes = SimpleNamespace(expert_num=config.num_local_experts, intermediate_size=config.moe_intermediate_size)
    for index, layer in enumerate(model.get_base_model().model.layers):
        buffers, _, parameters = lora._create_fused_expert_lora_buffers(config, sizes, 2)
        wrappers.append(SimpleNamespace(layer_idx=index, _fused_expert_lora_params=parameters))
        for buffer in buffers.values():
            buffer.normal_(std=0.15)
        gate, up, down = (
            buffers[f"{it}_lora_b"].float() @ buffers[f"{it}_lora_a"].float() for it in ("gate", "up", "down")
        )
        layer.mlp.experts.gate_up_proj.data += 1.5 * torch.cat([gate, up], 1)
        layer.mlp.experts.down_proj.data += 1.5 * down
    lora._save_fused_expert_lora(wrappers, str(folder))
    return base, logits(model)


def tinker(case, folder, *, attention="self_attn"):
    """Its cookbook's export of a download, and the model that the cookbook merges from the same download."""
    from tinker_cookbook.weights import build_lora_adapter
    from tinker_cookbook.weights._merge import merge_adapter_weights

    model = opened(model_folder(case))
    base, config = logits(model), model.config
    experts, hidden = config.num_local_experts, config.hidden_size
    width = getattr(config, "moe_intermediate_size", config.intermediate_size)
    shapes = {"unembed_tokens": [(2, hidden), (config.vocab_size, 2)]}
    for layer in range(config.num_hidden_layers):
        shapes[f"layers.{layer}.{attention}.q_proj"] = (2, hidden), (config.num_attention_heads * config.head_dim, 2)
        for name in ("w1", "w3"):
            shapes[f"layers.{layer}.mlp.experts.{name}"] = (1, 2, hidden), (experts, width, 2)
        shapes[f"layers.{layer}.mlp.experts.w2"] = (experts, 2, width), (1, hidden, 2)
    factors = {
        f"base_model.model.model.{name}.lora_{side}.weight": torch.randn(shape) * 0.15
        for name, pair in shapes.items()
        for side, shape in zip("AB", pair, strict=True)
    }
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": "all-linear"}
    download = folder / "download"
    with tempfile.TemporaryDirectory() as run:
        save_file(factors, f"{run}/adapter_model.safetensors")
        Path(run, "adapter_config.json").write_text(json.dumps(settings))
        build_lora_adapter(base_model=model_folder(case), adapter_path=run, output_path=str(folder))
        shutil.copytree(run, download)
    merge_adapter_weights(model, factors, settings)
    return base, logits(model)


ADAPTERS = {
    "mlx_qwen3_moe": ("qwen3_moe", mlx_lm),
    "mlx_last_layer": ("qwen2_moe", partial(mlx_lm, num_layers=1, config={"num_experts": 6})),
    "mlx_mixtral": ("mixtral", mlx_lm),
    "mlx_nemotron_h": ("nemotron_h", partial(mlx_lm, config={"hybrid_override_pattern": ["*", "E"]})),
    "mlx_ends": ("qwen3_moe", partial(mlx_lm, lora={"keys": ["lm_head", "model.embed_tokens"]})),
    "mlx_dora": ("qwen3_moe", partial(mlx_lm, type="dora", lora={"keys": ["self_attn.v_proj"]})),
    "automodel_fused": ("qwen3_moe", partial(automodel, rank_scaling=True)),
    "automodel_legacy": ("qwen3_moe", partial(automodel, legacy_paramwrapper_layout=True)),
    "automodel_per_expert": ("qwen3_moe", partial(automodel, rank_scaling=True, v4_compatible=True)),
    "automodel_ungated": ("nemotron_h", partial(automodel, rank_scaling=True)),
    "automodel_own_names": ("qwen3_moe", partial(automodel, rank_scaling=True, converted=False)),
    "verl": ("qwen3_moe", verl),
    "swift": ("qwen3_moe", swift),
    "unsloth_portable": ("qwen2_moe", unsloth_portable),
    "ktransformers": ("qwen3_moe", ktransformers),
    "tinker_qwen3_moe": ("qwen3_moe", tinker),
    "tinker_gpt_oss": ("gpt_oss", partial(tinker, attention="attn")),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or ADAPTERS:
        case, write = ADAPTERS[name]
        folder = HERE / "adapters" / name
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(0)
        base, adapted = write(case, folder)
        (folder / "README.md").unlink(missing_ok=True)
        save_file(
            {"tokens": TOKENS, "base": base, "adapted": adapted}, folder / "expected.safetensors", {"model": case}
        )
