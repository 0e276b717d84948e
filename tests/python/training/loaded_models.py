"""What the tests of training a model from `load_model` share."""

import contextlib
import tempfile

import peft
import pytest
import torch
from helpers import CASES, NEEDS_GPU
from safetensors.torch import load_file

import moiety

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TOKENS = torch.randint(3, 16, (4, 7), generator=torch.Generator().manual_seed(0))
QUIET = pytest.mark.filterwarnings("ignore::moiety.AssumptionWarning", "ignore:::peft")


def load(case="qwen2_moe", device="cpu", **options):
    """In f32 on a CPU, unless `dtype` says otherwise."""
    folder = CASES / case / "model" if isinstance(case, str) else case
    options = {"dtype": "float32" if device == "cpu" else None, "threads": 1, "progress": False, **options}
    return moiety.load_model(folder, device=device, **options)


def whole(rank=2, **options):
    """For qwen2_moe: the experts, the router, attention, the shared expert and its gate, and the head."""
    shared = [f"shared_expert.{it}_proj" for it in ("gate", "up", "down")]
    modules = ["q_proj", "o_proj", "shared_expert_gate", "lm_head", *shared]
    targets = {"target_modules": modules, "target_parameters": [*EXPERTS, "mlp.gate.weight"]}
    return peft.LoraConfig(**{"r": rank, "lora_alpha": 4, "init_lora_weights": False, **targets, **options})


def with_new(model, **configs):
    """The first is chosen."""
    torch.manual_seed(0)
    for name, config in (configs := configs or {"red": whole()}).items():
        model.add_adapter(config, name)
    model.set_adapter(next(iter(configs)))
    return model


def parameters_of(model, name):
    return [it for key, it in model.named_parameters() if key.startswith(f"trainable_adapters.{name}.")]


def logits_of(model, rows=slice(None), **options):
    return model(input_ids=TOKENS[rows].to(model.device), **options).logits


def loss_of(model, rows=slice(None), weights=1, **options):
    """A sum over the tokens, so that a batch's is the sum of its sequences'."""
    logits = logits_of(model, rows, use_cache=False, **options).float().cpu()
    return -(logits.log_softmax(-1).gather(-1, TOKENS[rows, :, None] - 1)[..., 0] * weights).sum()


def saved_tensors(model, name):
    with tempfile.TemporaryDirectory() as folder:
        model.save_adapter(folder, name)
        return {key: it.clone() for key, it in load_file(f"{folder}/adapter_model.safetensors").items()}


@contextlib.contextmanager
def gradients_as_values(parameters):
    values = [it.data for it in parameters]
    for it in parameters:
        it.data = torch.zeros_like(it) if it.grad is None else it.grad
    yield
    for it, own in zip(parameters, values, strict=True):
        it.data = own


def gradients_of(model, name):
    """In PEFT's layout and under its keys, since saving only rearranges."""
    with gradients_as_values(parameters_of(model, name)):
        return saved_tensors(model, name)


def pefts_gradients(model):
    with gradients_as_values([it for it in model.parameters() if it.requires_grad]):
        return {
            key: it.clone() for key, it in peft.get_peft_model_state_dict(model, save_embedding_layers=False).items()
        }


def assert_match(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert values.norm() > 0, key
        assert (actual[key] - values).norm() <= tolerance * values.norm(), key
