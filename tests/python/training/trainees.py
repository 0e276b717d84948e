"""Tiny whole models whose adapters are all trainable, as PEFT runs them and on moiety."""

import contextlib
import copy
import functools

import pytest
import torch
from helpers import NEEDS_GPU
from models import BASE, NAMES, batch, plain, with_adapters
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import moiety

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])


def skip_without_f16(family, device):
    if family == "deepseek_v4" and device == "cuda":
        pytest.skip("transformers cannot run it in f16")


def unfrozen(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".red" in name or ".blue" in name)
    return model


def twins(case="qwen3_moe", modules=("q_proj",), parameters=(), device="cpu", dtype=None, **options):
    """PEFT's model and moiety's, in training mode. A GPU's experts need 16 bits."""
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    reference = unfrozen(with_adapters(plain(case, dtype, **options), modules, parameters)).to(device).train()
    return reference, moiety.accelerate(copy.deepcopy(reference))


def loss_of(model, rows=slice(None), **options):
    """A sum over the sequences, so that a batch's gradient is the sum of theirs."""
    inputs = batch(model.device)
    logits = model(**inputs, use_cache=False, **options).logits.float()
    losses = -logits.log_softmax(2).gather(2, inputs["input_ids"].flip(1)[..., None])[..., 0]
    return losses[rows][inputs["attention_mask"][rows] > 0].sum()


def loss_curve(model, ids, optimizer, steps):
    losses = []
    for _ in range(steps):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def take_gradients(model):
    gradients = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    model.zero_grad()
    return gradients


def gradients_of(model, **options):
    loss_of(model, **options).backward()
    return take_gradients(model)


def one_adapter_at_a_time(model, names=NAMES):
    for name in sorted(set(names) - {BASE}):
        model.set_adapter(name)
        loss_of(unfrozen(model), [row for row, own in enumerate(names) if own == name]).backward()
    return take_gradients(model)


def assert_gradients(actual, expected, tolerance=1e-3):
    assert actual.keys() == expected.keys()
    assert sum(it.any() for it in expected.values()) > len(expected) / 2
    for name, truth in expected.items():
        assert (actual[name].dtype, actual[name].stride()) == (truth.dtype, truth.stride())
        assert (actual[name] - truth).norm() <= tolerance * truth.norm() + 1e-6, name


def assert_same(actual, expected):
    assert len(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def keeping_products():
    """The options of selective checkpointing, which keeps the results of torch's linear modules."""
    kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    return {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, kept)}


def routing_as(model, reference):
    """Each MoE block of `reference` gets the values of its twin's last input, and keeps its own gradient.

    Otherwise, in 16 bits, a near tie would now and then give a token other experts.
    """

    def note(path, _, arguments):
        inputs[path] = arguments[0].detach()

    def replace(path, _, arguments):
        own, theirs = arguments[0], inputs[path].to(arguments[0])
        assert (own - theirs).norm() < 0.03 * own.norm(), path
        return theirs + (own - own.detach()), *arguments[1:]

    inputs, (first, second) = (
        {},
        (it.get_base_model() if hasattr(it, "peft_config") else it for it in (model, reference)),
    )
    for path in (it.removesuffix(".experts") for it in moiety.accelerated_layers(first)):
        first.get_submodule(path).register_forward_pre_hook(functools.partial(note, path))
        second.get_submodule(path).register_forward_pre_hook(functools.partial(replace, path))


@contextlib.contextmanager
def backward_passes():
    """The class of the block of each of moiety's."""
    from moiety._autograd import Pass

    seen, backward = [], Pass.backward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pass, "backward", lambda it, *rest: seen.append(type(it._block).__name__) or backward(it, *rest))
        yield seen
