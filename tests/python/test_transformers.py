"""Against transformers and PEFT as they are installed: models and adapters that they write, and run, here."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import TOLERANCE, Rig, host, token_error
from huggingface_hub import snapshot_download

import moiety

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "The lighthouse stood on a rock two miles from the harbour, and its keeper rowed out every Monday with oil, bread "
    "and the week's letters. In 1911 a storm kept him there for nineteen days. def mean(values): return sum(values) / "
    "len(values). Les marées dépendent de la Lune et du Soleil. Was kostet eine Fahrkarte nach Zürich? If x + 3 = 10, "
    "then x = 7, because subtracting the same number from both sides keeps an equation true."
)
GATE_UP, DOWN = "gate_up_proj", "down_proj"
ADAPTERS = {
    "both": ([GATE_UP, DOWN], {"r": 8, "lora_alpha": 16}),
    "down_rslora": ([DOWN], {"r": 4, "lora_alpha": 4, "use_rslora": True}),
    "gate_up": ([GATE_UP], {"r": 16, "lora_alpha": 8}),
}


@dataclass
class Comparison:
    """One block's hidden states, and what it gives for them without an adapter and with each."""

    source: str | Path
    layer: int
    x: torch.Tensor
    base: torch.Tensor
    clear: torch.Tensor  # the tokens whose routing is not a near tie
    adapted: dict[Path, torch.Tensor]

    def errors(self, backend):
        layer = moiety.Layer.from_pretrained(self.source, layer=self.layer, backend=backend)
        choices = np.array([-1, *map(layer.load_adapter, self.adapted)])
        which = np.arange(len(self.x)) % len(choices)
        expected = host(torch.stack([self.base, *self.adapted.values()]))[which, np.arange(len(self.x))]
        x = self.x.to(Rig(backend, "torch").device)
        output, base = host(layer(x, choices[which])), host(layer(x))
        clear = self.clear.numpy()
        adapted = clear & (which > 0)
        effect = (expected - host(self.base))[adapted]
        assert clear.mean() > 0.9
        assert (np.linalg.norm(effect, axis=1) > 0.1 * np.linalg.norm(expected[adapted], axis=1)).all()
        return token_error(output[clear], expected[clear]), token_error((output - base)[adapted], effect)


def run(block, x):
    output = block(x[None])
    return (output[0] if isinstance(output, tuple) else output).reshape(x.shape)


@torch.no_grad()
def compare(source, model, layer, token_ids, folder):
    torch.manual_seed(0)
    name, block = next(
        (name, module)
        for name, module in model.named_modules()
        if f".layers.{layer}." in name and hasattr(module, "experts")
    )
    inputs = []
    hook = block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    model(token_ids)
    hook.remove()
    x = inputs[0][0].bfloat16().float()
    router = block.gate if hasattr(block, "gate") else block.router
    k = model.config.num_experts_per_tok
    best = torch.nn.functional.linear(x, router.weight, getattr(router, "bias", None)).topk(k + 1).values
    comparison = Comparison(source, layer, x, run(block, x), best[:, k - 1] - best[:, k] > 1e-4, {})

    for adapter, (parameters, options) in ADAPTERS.items():
        targets = [f"{name}.experts.{parameter}" for parameter in parameters]
        wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=targets, **options))
        for module in wrapped.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.lora_B["default"].weight.normal_()
                module.lora_B["default"].weight *= (
                    0.5 * module.get_param().std() / module.get_delta_weight("default").std()
                )
        wrapped.save_pretrained(folder / adapter, save_embedding_layers=False)
        comparison.adapted[folder / adapter] = run(block, x)
        model = wrapped.unload()
    return comparison


def load(source, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, experts_implementation="eager", **options
    ).eval()


@pytest.fixture(scope="module", params=["qwen3_moe", "mixtral", "granitemoe"])
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 40, "num_local_experts": 8}
    others = {"vocab_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        request.param, num_experts_per_tok=3, initializer_range=0.1, **sizes, **others
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(
        folder / "model", max_shard_size="60KB"
    )
    return compare(folder / "model", load(folder / "model"), 1, torch.randint(32, (1, 40)), folder)


def test_tiny_model(tiny, backend):
    assert max(tiny.errors(backend)) < TOLERANCE


@pytest.fixture(scope="module")
def checkpoint():
    try:
        return snapshot_download(GRANITE)
    except Exception as error:
        pytest.skip(f"cannot download {GRANITE}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")


@pytest.fixture(scope="module")
def granite(checkpoint, tmp_path_factory):
    layer = 5
    token_ids = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXT, return_tensors="pt").input_ids
    model = load(checkpoint, num_hidden_layers=layer + 1)  # later layers cannot change this one's input
    return compare(GRANITE, model, layer, token_ids, tmp_path_factory.mktemp("granite"))


def test_published_checkpoint(granite, backend):
    output, effect = granite.errors(backend)
    print(f"{backend}: {int(granite.clear.sum())} of {len(granite.x)} tokens, output {output:.1e}, effect {effect:.1e}")
    assert max(output, effect) < TOLERANCE


QUESTION = "The capital of France is"
ANSWERS = {"pirate": " full of gold, matey", "poet": " a dream of rain and"}


def trained(model, tokenizer):
    """With an adapter for each answer. They are on the last layer only, which keeps the training short."""
    targets = [f"layers.23.block_sparse_moe.experts.{name}" for name in (GATE_UP, DOWN)]
    config = {"target_modules": r".*\.23\.self_attn\.v_proj", "target_parameters": targets, "task_type": "CAUSAL_LM"}
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **config), "pirate")
    model.add_adapter("poet", peft.LoraConfig(r=8, **config))
    for name, answer in ANSWERS.items():
        model.set_adapter(name)
        optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.03)
        ids = tokenizer(QUESTION + answer, return_tensors="pt").input_ids
        for _ in range(3):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


def test_published_model_generates_the_same_text(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = load(checkpoint)
    model.set_experts_implementation("grouped_mm")
    model = trained(model, tokenizer)

    def generate(count=1, **options):
        prompts = tokenizer([QUESTION] * count, return_tensors="pt")
        return tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=6, do_sample=False, **options))

    with model.disable_adapter():
        expected = generate()
    for name in ANSWERS:
        model.set_adapter(name)
        expected += generate()
    print(expected)
    assert "Paris" in expected[0]
    assert len(set(expected)) == 3
    assert len(moiety.accelerated_layers(moiety.accelerate(model))) == 24
    assert generate(3, adapter_names=["__base__", *ANSWERS]) == expected
