"""Adapters that were rebuilt from their trainers' sources, since those need a GPU or a service.

Each is held to transformers, with the update added to the weights.
"""

import copy
import json
import re

import pytest
import torch
import transformers
from helpers import CASES, token_error
from models import plain
from safetensors.torch import save_file

import moiety

pytestmark = pytest.mark.filterwarnings("error::moiety.AssumptionWarning")

TOKENS = (torch.arange(12).view(2, 6) * 7 + 3) % 32
RANK, SCALE = 2, 1.5
PEFT = "base_model.model."
SMALL = {"hidden_size": 32, "vocab_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
SMALL |= {"num_experts_per_tok": 2, "moe_intermediate_size": 24}


class Trained:
    """Makes random factors, adds their update to transformers' model, and checks that a file of them gives the same."""

    def __init__(self, folder, case=None, config=None):
        torch.manual_seed(0)
        self.folder, self.source = folder / "adapter", CASES / case / "model" if case else folder / "model"
        self.folder.mkdir()
        if config is not None:
            config.initializer_range = 0.2
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(self.source)
        self.base = plain(case) if case else transformers.AutoModelForCausalLM.from_pretrained(self.source).eval()
        self.merged = copy.deepcopy(self.base).requires_grad_(False)
        self.blocks = [name for name, _ in self.base.named_modules() if name.endswith(".experts")]

    def pair(self, name, rows=slice(None), shared="", scale=SCALE):
        """A [..., r, in] and B [..., out, r]. `shared` is the factor that all experts have in common."""
        weight = self.merged.get_parameter(name)
        is_in_out = weight.ndim == 3 and self.base.config.model_type == "gpt_oss"
        weight = (weight.mT if is_in_out else weight)[..., rows, :]
        *experts, out, inputs = weight.shape
        a = torch.randn(*[1] if shared == "A" else experts, RANK, inputs) * 0.2
        b = torch.randn(*[1] if shared == "B" else experts, out, RANK) * 0.2
        weight += scale * b @ a
        return a, b

    def save(self, tensors, file="adapter_model.safetensors"):
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, self.folder / file)

    def write(self, file, content):
        (self.folder / file).write_text(json.dumps(content))

    def load(self, **config):
        self.write("adapter_config.json", {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK * SCALE} | config)
        return moiety.load_model(self.source, {"it": self.folder}, device="cpu", dtype="float32", progress=False)

    @torch.no_grad()
    def check(self, **config):
        model = self.load(**config)
        base, adapted = (model(TOKENS, adapter_names=[name] * 2).logits for name in ("__base__", "it"))
        expected = self.merged(TOKENS).logits - self.base(TOKENS).logits
        assert token_error(adapted, base) > 0.01
        assert token_error(adapted - base, expected) < 2e-3


def named(pairs, prefix=PEFT):
    return {
        f"{prefix}{name}.lora_{side}.weight": it
        for name, pair in pairs.items()
        for side, it in zip("AB", pair, strict=True)
    }


def each(pattern, pair):
    return {pattern.format(expert): one for expert, one in enumerate(zip(*pair, strict=True))}


def fused(trained):
    """Both pairs of each block, packed as PEFT packs them."""
    pairs = {}
    for block in trained.blocks:
        for name, parameter in ((f"{block}.base_layer", "gate_up_proj"), (block, "down_proj")):
            a, b = trained.pair(f"{block}.{parameter}")
            pairs[name] = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
    return pairs


def test_unsloths_four_bit_gpt_oss(tmp_path):
    trained, pairs = Trained(tmp_path, "gpt_oss"), {}
    for block in trained.blocks:
        router = block.replace("experts", "router")
        pairs |= each(block + ".gate_up_projs.{}", trained.pair(f"{block}.gate_up_proj"))
        pairs |= each(block + ".down_projs.{}", trained.pair(f"{block}.down_proj", scale=3))
        pairs[f"{router}.linear"] = trained.pair(f"{router}.weight")
    targets = ["linear", *(f"{name}.{expert}" for name in ("gate_up_projs", "down_projs") for expert in range(6))]
    trained.save(named(pairs))
    trained.check(target_modules=targets, alpha_pattern={r"down_projs\.\d+": 6}, auto_mapping={"unsloth_fixed": True})
    trained.save(named({name: pair for name, pair in pairs.items() if not name.endswith("down_projs.4")}))
    with pytest.raises(moiety.BadFileError, match="lacks the down of expert 4"):
        trained.load(target_modules=targets)


def test_unsloths_grouped_columns_in_three_axes(tmp_path):
    trained, pairs = Trained(tmp_path, "qwen3_moe"), {}
    for block in trained.blocks:
        for name, parameter in ((f"{block}.base_layer", "gate_up_proj"), (block, "down_proj")):
            a, b = trained.pair(f"{block}.{parameter}")
            pairs[name] = a.flatten(0, 1), b.transpose(0, 1)
    trained.save(named(pairs))
    trained.check(auto_mapping={"unsloth_fixed": True})
    trained.save(named({name: (a, b.mT) for name, (a, b) in pairs.items()}))
    with pytest.raises(moiety.BadFileError, match="8 columns for each expert, but the rank is 2"):
        trained.load()


def test_unsloths_scales_for_each_module_under_mlx(tmp_path):
    trained, modules = Trained(tmp_path, "qwen3_moe"), ["model.layers.1.self_attn.q_proj", "model.layers.1.mlp.gate"]
    scales = dict(zip(modules, (4.0, SCALE), strict=True))
    pairs = {name: trained.pair(f"{name}.weight", scale=scale) for name, scale in scales.items()}
    tensors = {f"{name}.lora_{side}": it.T for name, pair in pairs.items() for side, it in zip("ab", pair, strict=True)}
    trained.save(tensors, "adapters.safetensors")
    trained.check(lora_parameters={"rank": RANK, "scale": 9}, unsloth_mlx_lora_module_scales=scales)


def test_the_flat_stack_of_early_mlx_lm_and_its_tied_head(tmp_path):
    config = transformers.Qwen3MoeConfig(**SMALL, num_experts=4, num_hidden_layers=1, tie_word_embeddings=True)
    trained = Trained(tmp_path, config=config)
    a, b = trained.pair("model.layers.0.mlp.experts.down_proj")
    tensors = {"model.layers.0.mlp.switch_mlp.down_proj.lora_a": a.flatten(0, 1)}
    tensors["model.layers.0.mlp.switch_mlp.down_proj.lora_b"] = b
    a, b = trained.pair("model.embed_tokens.weight")
    trained.save(tensors | {"model.embed_tokens.lora_a": b, "model.embed_tokens.lora_b": a}, "adapters.safetensors")
    trained.check(lora_parameters={"rank": RANK, "scale": SCALE}, lora_alpha=None)
    with pytest.raises(moiety.UnsupportedError, match="fine_tune_type 'full'"):
        trained.load(fine_tune_type="full")
    with pytest.raises(moiety.BadFileError, match="scale"):
        trained.load(lora_parameters={"rank": RANK, "alpha": 3})


def test_gemma_4_from_mlx_lm_loads_and_from_automodel_is_refused(tmp_path):
    trained = Trained(tmp_path, "gemma4")
    block = trained.blocks[0]
    a, b = trained.pair(f"{block}.down_proj")
    name = f"{block}.switch_glu.down_proj"
    trained.save({f"{name}.lora_a": a, f"{name}.lora_b": b}, "adapters.safetensors")
    trained.check(lora_parameters={"rank": RANK, "scale": SCALE})
    (trained.folder / "adapters.safetensors").unlink()
    name = PEFT + block.replace(".experts", ".moe.experts")
    trained.save({f"{name}.lora_down_A": a.mT, f"{name}.lora_down_B": b.mT})
    with pytest.raises(moiety.UnsupportedError, match="per_expert_scale"):
        trained.load()


def test_automodels_gpt_oss_is_interleaved(tmp_path):
    trained, tensors = Trained(tmp_path, "gpt_oss"), {}
    for block in trained.blocks:
        for name, parameter in (("gate_and_up", "gate_up_proj"), ("down", "down_proj")):
            a, b = trained.pair(f"{block}.{parameter}")
            tensors |= {f"{PEFT}{block}.lora_{name}_A": a.mT, f"{PEFT}{block}.lora_{name}_B": b.mT}
    trained.save(tensors)
    trained.write("automodel_peft_config.json", {"moe_rank_scaling": True})
    trained.check(r=4 * RANK + 1, target_modules=["model.layers.0.self_attn.q_proj"], use_dora=True)


def test_swifts_megatron_export_of_gpt_oss_is_in_halves(tmp_path):
    trained, pairs = Trained(tmp_path, "gpt_oss"), {}
    for block in trained.blocks:
        a, b = trained.pair(f"{block}.gate_up_proj")
        pairs |= each(block + ".{}.gate_up_proj", (a, torch.cat([b[:, 0::2], b[:, 1::2]], 1)))
    trained.save(named(pairs))
    with pytest.raises(moiety.BadFileError, match="option gate_up"):
        trained.load(target_modules=["gate_up_proj"])
    trained.write("additional_config.json", {"lora_dtype": None, "lorap_lr_ratio": None, "lorap_emb_lr": 1e-6})
    trained.check(target_modules=["gate_up_proj"])


def test_swifts_file_of_whole_weights_is_not_passed_over(tmp_path):
    trained = Trained(tmp_path, "qwen3_moe")
    trained.save(named(fused(trained)))
    trained.save({f"{PEFT}model.visual.merger.weight": torch.ones(4, 4)}, "vit.safetensors")
    with pytest.raises(moiety.BadFileError, match=r"visual\.merger.*the model lacks"):
        trained.load()


def test_prime_rls_gpt_oss(tmp_path):
    trained = Trained(tmp_path, "gpt_oss")
    trained.save(named(fused(trained), prefix=""))
    trained.check(target_modules=["experts"], modules_to_save=None)
    with pytest.warns(moiety.AssumptionWarning, match="'lm_head' is unchanged: modules_to_save"):
        trained.load(target_modules=["experts"], modules_to_save=["lm_head"])


def test_prime_rls_ungated_experts(tmp_path):
    trained, pairs = Trained(tmp_path, "nemotron_h"), {}
    [block] = trained.blocks
    for name in ("up_proj", "down_proj"):
        pairs |= each(f"{block}.{{}}.{name}", trained.pair(f"{block}.{name}"))
        shared = block.replace("experts", f"shared_experts.{name}")
        pairs[shared.replace("shared_experts", "shared_expert")] = trained.pair(f"{shared}.weight")
    trained.save(named(pairs, prefix=""))
    trained.check(target_modules=["down_proj", "experts", "up_proj"])


def test_ktransformers_manifest_gives_its_own_alpha(tmp_path):
    trained, attention = Trained(tmp_path, "qwen3_moe"), "model.layers.0.self_attn.q_proj"
    trained.save(named({attention: trained.pair(f"{attention}.weight")}))
    pair = trained.pair("model.layers.1.mlp.experts.down_proj", scale=4)
    tensors = {f"layers.1.experts.down_lora_{side}": it for side, it in zip("ab", pair, strict=True)}
    trained.save(tensors, "fused_expert_lora.safetensors")
    trained.write("kt_adapter_manifest.json", {"status": "ready", "lora": {"rank": RANK, "alpha": 8.0}})
    trained.check(target_modules=[attention])
    trained.save({f"{PEFT}model.layers.1.mlp.lora_experts.0.le_up.weight": pair[0]}, "lora_experts.safetensors")
    with pytest.raises(moiety.UnsupportedError, match="kt_use_lora_experts"):
        trained.load(target_modules=[attention])


def test_tinkers_nemotron_has_sliced_mamba_and_an_empty_projection(tmp_path):
    sizes = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 4}
    sizes |= {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16, "hybrid_override_pattern": "ME*"}
    trained, mamba = Trained(tmp_path, config=transformers.NemotronHConfig(**SMALL, **sizes)), "model.layers.0.mixer"
    [block] = trained.blocks
    pairs = {
        f"{mamba}.gate_proj": trained.pair(f"{mamba}.in_proj.weight", slice(0, 32)),
        f"{mamba}.x_proj": trained.pair(f"{mamba}.in_proj.weight", slice(32, 64)),
        f"{block}.w1": trained.pair(f"{block}.up_proj", shared="A"),
        f"{block}.w2": trained.pair(f"{block}.down_proj", shared="B"),
        f"{block}.w3": (torch.empty(0), torch.empty(0)),
        "model.lm_head": trained.pair("lm_head.weight"),
    }
    trained.save(named(pairs))
    trained.check(target_modules="all-linear")


def test_tinkers_sliced_linear_attention(tmp_path):
    sizes = {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    sizes |= {"num_experts": 4, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    trained, at = (
        Trained(tmp_path, config=transformers.Qwen3_5MoeTextConfig(**SMALL, **sizes)),
        "model.layers.0.linear_attn",
    )
    rows = {"q": slice(0, 8), "k": slice(8, 16), "v": slice(16, 32)}
    pairs = {f"{at}.in_proj_{name}": trained.pair(f"{at}.in_proj_qkv.weight", own) for name, own in rows.items()}
    trained.save(named(pairs))
    trained.check(target_modules="all-linear")
    del pairs[f"{at}.in_proj_k"]
    trained.save(named(pairs))
    with pytest.raises(moiety.BadFileError, match="for each of in_proj_q, in_proj_k, in_proj_v"):
        trained.load(target_modules="all-linear")


@pytest.mark.parametrize("wrapper", ["_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"])
def test_torchs_wrappers_in_keys_or_in_the_config_and_shards(tmp_path, wrapper):
    def wrapped(name):
        return re.sub(r"(layers\.\d+)\.", rf"\1.{wrapper}.", name)

    trained, attention = Trained(tmp_path, "qwen3_moe"), "model.layers.1.self_attn.q_proj"
    tensors = named(fused(trained) | {attention: trained.pair(f"{attention}.weight", scale=4)})
    raw = {f"{wrapper}.{wrapped(name)}".replace(".weight", ".default.weight"): it for name, it in tensors.items()}
    for stored, target in ((tensors, wrapped(attention)), (raw, attention)):
        shards = {name: f"adapter_model-{index % 2}.safetensors" for index, name in enumerate(stored)}
        for shard in set(shards.values()):
            trained.save({name: it for name, it in stored.items() if shards[name] == shard}, shard)
        trained.write("adapter_model.safetensors.index.json", {"weight_map": shards})
        parameters = ["experts.gate_up_proj", "experts.down_proj"]
        trained.check(target_modules=[target], target_parameters=parameters, alpha_pattern={re.escape(target): 8})
