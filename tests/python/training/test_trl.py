"""TRL's own trainers take the same steps on moiety as with transformers and PEFT alone."""

import sys

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers
from loaded_models import EXPERTS, load, saved_tensors, with_new
from models import plain
from test_generate import WORDS, save_tokenizer
from trainees import DEVICES, backward_passes

import moiety

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("error:with gradients")

STEPS, ACCUMULATED, LAYERS = 3, 2, 2


@pytest.fixture(autouse=True)
def by_itself(monkeypatch):
    """TRL would report each trainer to the hub, and take the folder tests/vllm for that package."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setitem(sys.modules, "vllm", None)


def text(row, count):
    return "".join(f" {WORDS[8 + (5 * row + 3 * place) % 20]}" for place in range(count))


ROWS = [
    {"prompt": text(row, 3), "chosen": text(row + 1, 2 + row % 3), "rejected": text(row + 2, 3)} for row in range(8)
]


def sft(options):
    data = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
    return trl.SFTTrainer, trl.SFTConfig(**options), data, {}


def dpo(options):
    return trl.DPOTrainer, trl.DPOConfig(**options), ROWS, {}


def grpo(options):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    config = trl.GRPOConfig(**{"num_generations": 2, "max_completion_length": 4, "beta": 0.1, **options})
    return trl.GRPOTrainer, config, [{"prompt": row["prompt"]} for row in ROWS], {"reward_funcs": reward}


def lora():
    torch.manual_seed(0)
    return peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=EXPERTS, task_type="CAUSAL_LM")


def trainer_for(method, model, folder, reentrant=False, peft_config=None, **options):
    """A GPU trains under autocast."""
    save_tokenizer(folder)
    on_cpu = model.device.type == "cpu"
    options |= {
        "output_dir": str(folder),
        "report_to": "none",
        "save_steps": 2,
        "disable_tqdm": True,
        "use_cpu": on_cpu,
        "bf16": not on_cpu,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": ACCUMULATED,
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }
    kind, config, data, others = method(options)
    tokenizer, data = transformers.AutoTokenizer.from_pretrained(folder), datasets.Dataset.from_list(data)
    return kind(model, args=config, train_dataset=data, processing_class=tokenizer, peft_config=peft_config, **others)


def change_by(trainer, **options):
    """Of the adapter."""

    def values():
        is_pefts = isinstance(model := trainer.model, peft.PeftModel)
        tensors = peft.get_peft_model_state_dict(model) if is_pefts else saved_tensors(model, "red")
        return torch.cat([tensors[key].flatten().cpu() for key in sorted(tensors)])

    before = values()
    trainer.train(**options)
    return values() - before


def assert_same_change(actual, expected, method, device):
    assert expected.norm() > 1e-3
    if device == "cpu":
        assert (actual - expected).norm() < 2e-3 * expected.norm()
    elif method is grpo:  # in bf16 the two may sample other tokens
        assert 0.3 < actual.norm() / expected.norm() < 3
    else:  # and route a few otherwise
        assert torch.cosine_similarity(actual, expected, 0) > 0.8


def base(device):
    return plain("qwen3_moe", torch.float32 if device == "cpu" else torch.bfloat16).to(device)


@DEVICES
@pytest.mark.parametrize("method", [sft, dpo, grpo])
@pytest.mark.parametrize(("reentrant", "wraps"), [(False, False), (True, True)])
def test_an_accelerated_model(method, reentrant, wraps, device, tmp_path):
    """With `wraps` it is the trainer that applies PEFT."""

    def change(prepare):
        model, config = base(device), lora()
        model, config = (model, config) if wraps else (peft.get_peft_model(model, config), None)
        return change_by(trainer_for(method, prepare(model), tmp_path, reentrant, config))

    with backward_passes() as seen:
        actual = change(moiety.accelerate)
    assert seen.count("Experts") == seen.count("Updates") == STEPS * ACCUMULATED * LAYERS
    assert_same_change(actual, change(lambda model: model), method, device)


@DEVICES
@pytest.mark.parametrize(
    ("method", "options"), [(sft, {}), (dpo, {"precompute_ref_log_probs": True}), (grpo, {"beta": 0})]
)
def test_a_loaded_model(method, options, device, tmp_path):
    """With those options TRL loads no second model for a reference."""
    reference = peft.get_peft_model(base(device), lora())
    expected = change_by(trainer_for(method, reference, tmp_path, **options))
    trainer = trainer_for(method, with_new(load("qwen3_moe", device), red=lora()), tmp_path, **options)
    assert getattr(trainer, "ref_model", None) is None
    assert_same_change(change_by(trainer), expected, method, device)


@pytest.mark.parametrize(
    ("method", "options"), [(sft, {}), (dpo, {"precompute_ref_log_probs": True}), (grpo, {"beta": 0})]
)
def test_a_loaded_model_refuses_an_adapter_on_the_head(method, options, tmp_path):
    model = with_new(load("qwen3_moe"), red=peft.LoraConfig(target_modules=["q_proj", "lm_head"]))
    with pytest.raises(moiety.UnsupportedError, match="'red' covers the model's head"):
        trainer_for(method, model, tmp_path, **options).train()


def test_an_accelerated_model_resumes(tmp_path):
    def trainer():
        return trainer_for(sft, moiety.accelerate(peft.get_peft_model(base("cpu"), lora())), tmp_path)

    whole_run = change_by(trainer())
    assert torch.equal(change_by(trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole_run)
