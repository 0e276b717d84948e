"""One model of either kind that serves several tenants, with adapters on attention and on the experts."""

import contextlib
import functools
import tempfile
import threading
from concurrent.futures import Future, wait
from pathlib import Path

import peft
import torch
import transformers
from helpers import CASES
from models import BASE, plain, with_adapters

import moiety

KINDS = ["accelerate", "accelerate_first", "load_model"]
RANKS = {"red": 2, "rose": 2, "blue": 5, "green": 3}
PATIENCE = 60  # seconds, after which a thread is taken to hang
_folder = tempfile.TemporaryDirectory()


@functools.cache
def folders():
    with_adapters(plain("qwen3_moe"), ["q_proj", "o_proj"], ranks=RANKS).save_pretrained(_folder.name)
    return {name: Path(_folder.name) / name for name in RANKS}


def serving(kind, device="cpu", **options):
    """It has the adapters red, which is active, and blue. The kind "peft" is without moiety."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    if kind == "load_model":
        adapters = {name: folders()[name] for name in ("red", "blue")}
        source = CASES / "qwen3_moe" / "model"
        model = moiety.load_model(source, adapters, device=device, dtype=dtype, progress=False, **options)
        model.set_adapter("red")
        return model
    model = plain("qwen3_moe", dtype).to(device)
    if kind == "accelerate_first":
        moiety.accelerate(model, **options)
    model = peft.PeftModel.from_pretrained(model, folders()["red"], "red")
    model.load_adapter(folders()["blue"], "blue")
    return moiety.accelerate(model, **options) if kind == "accelerate" else model


def decoder_of(model):
    return (model.get_base_model() if isinstance(model, peft.PeftModel) else model).model


def prompts(model, count=1):
    return torch.tensor([[1, 5, 6, 9]] * count, device=model.device)


@torch.no_grad()
def answer(model, name=None, **options):
    names = {} if name is None else {"adapter_names": [name]}
    return model(input_ids=prompts(model), **names, **options).logits


@functools.cache
def peft_answers():
    model = serving("peft")
    with model.disable_adapter():
        answers = {BASE: answer(model)}
    for name, folder in folders().items():
        model.load_adapter(folder, name)
        model.set_adapter(name)
        answers[name] = answer(model)
    return answers


def whose(logits):
    """The adapter for which PEFT alone gives these logits, or None."""
    return next((name for name, own in peft_answers().items() if torch.allclose(logits, own, atol=1e-3)), None)


def start(function, *arguments, **keywords):
    """In a thread that does not keep the process alive if it hangs."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def elsewhere(function, *arguments, **keywords):
    return start(function, *arguments, **keywords).result(PATIENCE)


@contextlib.contextmanager
def paused_halfway(model, call):
    """Another thread makes the call, and stays between the model's two layers until the block ends."""
    arrived, go_on = threading.Event(), threading.Event()

    def pause(*_):
        if not arrived.is_set():
            arrived.set()
            assert go_on.wait(PATIENCE)

    hook = decoder_of(model).layers[1].register_forward_pre_hook(pause)
    future = start(call)
    assert arrived.wait(PATIENCE)
    try:
        yield future
    finally:
        go_on.set()
        wait([future], PATIENCE)
        hook.remove()


def meanwhile(function, *arguments):
    """Gives it the time to run, if nothing holds it up."""
    future = start(function, *arguments)
    wait([future], 0.05)
    return future


@torch.no_grad()
def inner_answers(model):
    x, decoder = torch.ones(1, 4, 64), decoder_of(model)
    return decoder.layers[0].self_attn.q_proj(x), decoder.layers[0].mlp(x), decoder(prompts(model))[0]


def disable_for_a_call(model):
    with model.disable_adapter():
        assert whose(answer(model)) == BASE


def batching(**more):
    return {
        "generation_config": transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
        **more,
    }
