"""`record_routing` and `replay_routing`, against transformers' own routers."""

import contextlib

import pytest
import torch
from helpers import CASES, NEEDS_GPU
from models import NAMES, assert_close, assert_differ, batch, logits, plain, tokens, with_adapters
from tenants import serving

import moiety

KINDS = pytest.mark.parametrize("kind", ["accelerate", "load_model"])
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])


def on_moiety(kind, case):
    if kind == "accelerate":
        return moiety.accelerate(plain(case))
    return moiety.load_model(CASES / case / "model", device="cpu", dtype="float32", progress=False)


@contextlib.contextmanager
def at_the_experts(model, hook):
    """`hook` gets a layer's number and its experts' routing, in plain transformers, and may return another."""
    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            if path.endswith(".experts"):
                number = int(path.split("layers.")[1].partition(".")[0])

                def before(_, inputs, number=number):
                    return inputs[0], *(hook(number, *inputs[1:]) or inputs[1:])

                stack.callback(module.register_forward_pre_hook(before).remove)
        yield


def densely(ids, weights):
    """Routers give a token's experts in different orders."""
    return torch.zeros(20, 16).scatter(1, ids.reshape(20, -1).long(), weights.reshape(20, -1))


@KINDS
@pytest.mark.parametrize("case", ["qwen3_moe", "deepseek_v3", "gemma4"])
def test_a_record_is_the_routers_and_a_replay_replaces_them(kind, case):
    model, reference, own = on_moiety(kind, case), plain(case), {}
    with at_the_experts(reference, lambda number, *routing: own.update({number: routing})):
        expected = logits(reference)
    with moiety.record_routing(model) as record:
        assert_close(logits(model), expected)
    real = batch()["attention_mask"].flatten() == 1
    assert record.keys() == own.keys()
    for number, routing in record.items():
        assert routing.ids.shape[:2] == (4, 5)
        assert_close(densely(*routing)[real], densely(*own[number])[real])

    other = {number: moiety.Routing(ids.roll(1, 1), 3 * weights) for number, (ids, weights) in record.items()}
    with at_the_experts(
        reference, lambda number, *_: (other[number].ids.flatten(0, 1).long(), other[number].weights.flatten(0, 1))
    ):
        replayed = logits(reference)
    assert_differ(replayed, expected)
    with moiety.replay_routing(model, other):
        assert_close(logits(model), replayed)
    assert_close(logits(model), expected)


@KINDS
@DEVICES
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_record_of_generate_lines_up_with_a_call_over_the_whole_sequences(kind, device, use_cache):
    model = serving(kind, device)
    with moiety.record_routing(model) as record:
        sequences = tokens(model, adapter_names=NAMES, use_cache=use_cache)
    assert record[1].ids.shape == (4, 8, 3)
    with moiety.replay_routing(model, record):
        assert torch.equal(tokens(model, adapter_names=NAMES, use_cache=use_cache), sequences)
    with moiety.record_routing(model) as whole, torch.no_grad():
        model(input_ids=sequences, adapter_names=NAMES)
    unpadded = (record[1].ids[::2].sort().values == whole[1].ids[::2, :-1].sort().values).float().mean()
    assert unpadded >= (1 if device == "cpu" else 0.8)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_trainer_replays_a_rollouts_routing_with_gradients(checkpointing):
    rollout, ids = on_moiety("load_model", "qwen3_moe"), batch()["input_ids"].clamp(min=3)
    with moiety.record_routing(rollout) as record:
        rollout(ids[:, :4].flip(0))  # other tokens, and one fewer

    def force(number, own_ids, own_weights):
        own = own_ids.view(4, 5, -1), own_weights.view(4, 5, -1)
        return [
            torch.cat([it.to(mine), mine[:, 4:]], 1).flatten(0, 1) for it, mine in zip(record[number], own, strict=True)
        ]

    def gradients(model, context):
        with context:
            model.train()(input_ids=ids, labels=ids).loss.backward()
        return torch.cat([it.grad.flatten() for it in model.parameters() if it.grad is not None])

    reference, trainer = (with_adapters(plain("qwen3_moe"), ["q_proj"], ranks={"red": 2}) for _ in range(2))
    if checkpointing:
        trainer.gradient_checkpointing_enable()
    expected = gradients(reference, at_the_experts(reference, force))
    assert_close(gradients(moiety.accelerate(trainer), moiety.replay_routing(trainer, record)), expected)
    trainer.zero_grad()
    assert_differ(gradients(trainer, contextlib.nullcontext()), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@KINDS
def test_what_cannot_line_up_is_refused(kind):
    model = on_moiety(kind, "qwen3_moe")
    with moiety.record_routing(model) as record:
        cache = model(**batch()).past_key_values
    for routing, call, message in [
        ({1: record[1]}, logits, r"each layer of \[0, 1\]"),
        (record | {0: (record[0].ids + 8, record[0].weights)}, logits, "ids from 0 to 7"),
        (record | {0: (record[0].ids[0], record[0].weights[0])}, logits, "sequences, tokens, top_k"),
        (record, lambda model: model(torch.ones(3, 5).long()), "with 3 sequences"),
        (record, lambda model: tokens(model, num_beams=2), "num_beams"),
        (record, lambda model: model.generate_batch([[1]]), "generate_batch"),
        (record, lambda model: model.model.layers[0].mlp(torch.ones(1, 2, 64)), "whole calls"),
        (record, lambda model: moiety.record_routing(model).__enter__(), "already"),
    ]:
        with pytest.raises(moiety.Error, match=message), moiety.replay_routing(model, routing):
            call(model)
    with pytest.raises(moiety.InvalidArgumentError, match="not recorded"), moiety.record_routing(model):
        model(torch.ones(4, 1).long(), past_key_values=cache)
