#!/usr/bin/env python3
"""Write tiny MoE checkpoints, LoRA adapters and reference outputs.

    python tests/cases/make_cases.py OUT_DIR [CASE ...]

Needs torch, transformers 5, peft 0.20 or later and safetensors; no GPU, no network. case_list.py has the cases.

OUT_DIR/<case>/model/                  save_pretrained, bf16
OUT_DIR/<case>/adapters/<name>/        PEFT save_pretrained
OUT_DIR/<case>/expected.safetensors    hidden_states [T,H] f32, adapter_ids [T] i32, output [T,H] f32
OUT_DIR/<case>/case.json               layer, adapters (sorted; adapter_ids index this list, -1 = none)

`output` is the whole sparse block (router, routed experts, shared experts) run in float32 on the files as read back
from disk. Every weight and input is exactly representable in bf16. A layout that these libraries do not write comes
from rewrites.py, which repacks their files after `output` is known.

transformers 5 holds experts as 3-D parameters, so PEFT cannot write per-expert adapters on it. For those, the experts
of the loaded model are first split into one nn.Linear per projection, under their checkpoint names (and checked against
the stock block); router, shared experts and LoRA layers remain the libraries' own.
"""

import json
import re
import shutil
import sys
import zlib
from pathlib import Path

import peft
import torch
import transformers
from case_list import CASES, COMMON, GATE_UP
from safetensors.torch import save_file
from torch import nn

TOKENS_PER_GROUP = 9  # tokens for each adapter, and for "no adapter"
CANDIDATES = 512  # inputs drawn per group, before near ties are dropped
LOGIT_MARGIN = 0.15  # least gap between the last chosen and first rejected logit
SCORE_MARGIN = 0.02  # the same for sigmoid + bias scores and for group scores
MIN_EFFECT = 0.10  # least |adapted - base| / |adapted| of any adapted token
MAX_BYTES = 1_000_000
SELECTION_BIASES = ("correction_bias", "expert_bias")
SCORES = {  # beside a selection bias, where they are no sigmoid
    "deepseek_v4": lambda logits: nn.functional.softplus(logits).sqrt(),
    "ernie4_5_moe": lambda logits: logits.softmax(1),
}


def noise(label, shape, std):
    """Normal values that bf16 holds exactly and that depend on the label alone."""
    generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
    return (torch.randn(tuple(shape), generator=generator) * std).bfloat16().float()


def model_class(case):
    if case.vision or transformers.CONFIG_MAPPING[case.model_type] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def write_model(name, case, path):
    keys = COMMON | case.config
    if case.vision:
        keys = {"text_config": keys, "vision_config": dict(case.vision)}
    model = model_class(case).from_config(transformers.AutoConfig.for_model(case.model_type, **keys))
    unit = case.config["hidden_size"] ** -0.5
    for key, tensor in model.state_dict().items():
        if key.endswith(("router.scale", "per_expert_scale", "layernorm_2.weight")):
            tensor.copy_(1 + noise(f"{name}/{key}", tensor.shape, 0.25))
            continue
        if "norm" in key or not tensor.is_floating_point():
            continue
        if key.endswith("bias"):
            std = 0.15 if key.endswith(SELECTION_BIASES) else 0.5
        elif key.endswith((".gate.weight", ".router.weight", ".wg.weight")):
            std = 1.5 * unit
        elif key.endswith(".router.proj.weight"):  # its input is divided by the root of its size
            std = 1.5
        else:
            std = unit * (case.gain if key.endswith(GATE_UP) else 1.0)
        tensor.copy_(noise(f"{name}/{key}", tensor.shape, std))
    model.to(torch.bfloat16).save_pretrained(path, **case.save)
    (path / "generation_config.json").unlink(missing_ok=True)


class SplitExperts(nn.ModuleList):
    """[E,out,in] experts as one nn.Linear per expert and projection."""

    def __init__(self, experts, names):
        super().__init__()
        self.names, self.activation = names, experts.act_fn.forward
        gated = hasattr(experts, "gate_up_proj")
        for first, down in zip(experts.gate_up_proj if gated else experts.up_proj, experts.down_proj, strict=True):
            expert = nn.Module()
            for proj, weight in zip(names, (*first.chunk(2 if gated else 1), down), strict=True):
                linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
                linear.weight.copy_(weight)
                expert.add_module(proj, linear)
            self.append(expert)

    def forward(self, x, chosen, weights):
        out = torch.zeros_like(x)
        for index, expert in enumerate(self):
            first, *up, down = (getattr(expert, proj) for proj in self.names)
            share = (weights * (chosen == index)).sum(-1, keepdim=True)
            out += share * down(self.activation(first(x)) * (up[0](x) if up else 1))
        return out


class GemmaBlock(nn.Module):
    """Gemma 4's router and experts, as a function of the experts' input. The two have norms of their own."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.router = layer, layer.router
        self.router.norm = nn.Identity()

    def router_input(self, x):
        return x / self.layer.pre_feedforward_layernorm_2.weight

    def forward(self, x):
        _, weights, chosen = self.router(self.router_input(x[0]))
        return self.layer.experts(x[0], chosen, weights)


def load(case, path, split=False):
    """The float32 model and the MoE block under test."""
    model = model_class(case).from_pretrained(path, dtype=torch.float32, experts_implementation="eager").eval()
    model.name_or_path = model.config.name_or_path = ""  # keeps local paths out of adapter files
    layers = next(m for key, m in model.named_modules() if key.endswith("model.layers") and "vision" not in key)
    block = getattr(layers[case.layer], case.block) if case.block else GemmaBlock(layers[case.layer])
    if not split:
        return model, block
    probe = noise("probe", (16, case.config["hidden_size"]), 1.0)
    stock = run(block, probe)
    for layer in layers:
        mlp = getattr(layer, case.block)
        if hasattr(mlp, "experts"):
            mlp.experts = SplitExperts(mlp.experts, case.proj)
        delattr(layer, case.block)
        layer.add_module(case.disk_block or case.block, mlp)
    torch.testing.assert_close(run(block, probe), stock, rtol=1e-4, atol=1e-5)
    bare = nn.Module()  # it has no .config, so PEFT leaves the targets as they are written
    bare.model = model.model
    return bare, block


def run(block, x):
    out = block(x[None].clone())
    return (out[0] if isinstance(out, tuple) else out).reshape(x.shape).float()


def write_adapter(label, case, adapter, model_path, path):
    model, _ = load(case, model_path, adapter.split)
    task = None if adapter.split else "CAUSAL_LM"
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, **adapter.config))
    for key, module in model.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
            keys = {"A": key, "B": key}
            if adapter.shared_outer:
                keys["B" if key.endswith("down_proj") else "A"] = re.sub(r"experts\.\d+", "experts", key)
            # Makes the update about as large as the weight itself, whatever the rank and scaling.
            b_std = 0.8 * case.gain**0.5 / (module.scaling["default"] * module.r["default"] ** 0.5)
            a.data = noise(f"{label}/{keys['A']}/A", a.shape, a.shape[1] ** -0.5).to(getattr(torch, adapter.dtype))
            b.data = noise(f"{label}/{keys['B']}/B", b.shape, b_std).to(getattr(torch, adapter.dtype))
    model.save_pretrained(path, save_embedding_layers=False)
    (path / "README.md").unlink(missing_ok=True)


def gap(values, k):
    if k >= values.shape[-1]:
        return torch.full(values.shape[:1], torch.inf)
    top = values.topk(k + 1).values
    return top[:, k - 1] - top[:, k]


def clear_groups(scores, best_of_group, config, margin):
    """Which rows have no tie among the groups, nor among the experts of the groups that are kept."""
    scores, kept_groups = scores.unflatten(1, (config.get("n_group", 1), -1)), config.get("topk_group", 1)
    groups = scores.topk(best_of_group).values.sum(-1)
    kept = groups >= groups.topk(kept_groups).values[:, -1:]
    scores = scores.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    return (gap(groups, kept_groups) > margin) & (gap(scores, config["num_experts_per_tok"]) > margin)


def clear_sparse_mixer(logits, epsilon):
    """Which rows have no tie in either round, and no logit at the edge of a round's sum."""
    clear = (gap(logits, 1) > LOGIT_MARGIN) & (gap(logits, 2) > LOGIT_MARGIN)
    ranked = logits.sort(descending=True).values
    for start in (0, 1):
        best, rest = ranked[:, start : start + 1], ranked[:, start + 1 :]
        clear &= ((best - rest - 2 * epsilon * torch.maximum(rest.abs(), best)).abs() > LOGIT_MARGIN).all(1)
    return clear


def clear_routing(block, case, x):
    """Which rows of x are far from every routing tie."""
    router, config = block.gate if hasattr(block, "gate") else block.router, case.config
    if isinstance(block, GemmaBlock):
        logits = router.proj(block.router_input(x) * router.scale * router.scalar_root_size)
        return gap(logits, config["top_k_experts"]) > LOGIT_MARGIN
    delta, router = 0.0, getattr(router, "wg", router)
    if isinstance(router, peft.tuners.lora.LoraLayer):
        delta, router = router.get_delta_weight("default"), router.get_base_layer()
    logits = nn.functional.linear(x, router.weight + delta, getattr(router, "bias", None))
    for key, bias in block.state_dict().items():
        if key.endswith(SELECTION_BIASES):
            return clear_groups(SCORES.get(case.model_type, torch.sigmoid)(logits) + bias, 2, config, SCORE_MARGIN)
    if case.model_type == "mistral4":
        return clear_groups(logits.softmax(1), 2, config, SCORE_MARGIN)
    if config.get("topk_method") == "group_limited_greedy":
        return clear_groups(logits, 1, config, LOGIT_MARGIN)
    if "router_jitter_noise" in config:
        return clear_sparse_mixer(logits, config["router_jitter_noise"])
    return gap(logits, config["num_experts_per_tok"]) > LOGIT_MARGIN


def write_case(name, case, root):
    folder = root / name
    if (folder / "case.json").exists():
        shutil.rmtree(folder)
    model_path = folder / "model"
    write_model(name, case, model_path)
    if case.prepare:
        case.prepare(name, model_path)
    _, base = load(case, model_path)
    names = sorted(case.adapters)
    inputs, ids, outputs, effects = [], [], [], {}
    for index, adapter_name in enumerate([None, *names], start=-1):
        label, block = f"{name}/{adapter_name}", base
        if adapter_name:
            adapter, path = case.adapters[adapter_name], folder / "adapters" / adapter_name
            write_adapter(label, case, adapter, model_path, path)
            model, block = load(case, model_path, adapter.split)
            peft.PeftModel.from_pretrained(model, str(path)).eval()  # changes `block` in place
        x = noise(label, (CANDIDATES, case.config["hidden_size"]), 1.0)
        y = run(block, x)
        effect = (y - run(base, x)).norm(dim=1) / y.norm(dim=1)
        usable = clear_routing(block, case, x) & clear_routing(base, case, x)
        if adapter_name:
            usable &= effect > 2 * MIN_EFFECT
        rows = usable.nonzero()[:TOKENS_PER_GROUP, 0]
        if len(rows) < TOKENS_PER_GROUP:
            raise RuntimeError(f"{label}: too few inputs with clear routing and a visible adapter effect")
        if adapter_name:
            effects[adapter_name] = round(effect[rows].min().item(), 2)
        inputs.append(x[rows])
        outputs.append(y[rows])
        ids.append(torch.full((len(rows),), index, dtype=torch.int32))

    for owner, path in [(case, model_path), *((case.adapters[n], folder / "adapters" / n) for n in names)]:
        if owner.rewrite:
            owner.rewrite(path)
    order = torch.randperm(len(ids) * TOKENS_PER_GROUP, generator=torch.Generator().manual_seed(0))
    tensors = {"hidden_states": inputs, "adapter_ids": ids, "output": outputs}
    save_file({key: torch.cat(parts)[order] for key, parts in tensors.items()}, folder / "expected.safetensors")
    info = {
        "layer": case.layer,
        "adapters": names,
        "model_type": case.model_type,
        "least_adapter_effect": effects,
        "versions": {lib.__name__: lib.__version__ for lib in (torch, transformers, peft)},
    }
    (folder / "case.json").write_text(json.dumps(info, indent=2) + "\n")
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    if size >= MAX_BYTES:
        raise RuntimeError(f"{name}: {size} bytes")
    print(f"{name}: {len(order)} tokens, {size // 1000} kB, least adapter effect {min(effects.values())}")


def main(args, cases=CASES, usage=__doc__):
    if not args or args[0].startswith("-") or not set(args[1:]) <= set(cases):
        sys.exit(f"{usage}\nCases: {', '.join(cases)}")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for name in args[1:] or cases:
        write_case(name, cases[name], Path(args[0]))


if __name__ == "__main__":
    main(sys.argv[1:])
