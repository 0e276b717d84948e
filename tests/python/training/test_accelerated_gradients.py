"""Training a model from `moiety.accelerate`, against transformers and PEFT training the same model by themselves."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from helpers import NEEDS_GPU
from models import BASE, NAMES, batch, expert_parameters, plain, randomize
from test_accelerate import FAMILIES
from torch.nn.parallel import replicate
from torch.utils.checkpoint import checkpoint
from trainees import (
    DEVICES,
    assert_gradients,
    assert_same,
    backward_passes,
    gradients_of,
    keeping_products,
    loss_of,
    one_adapter_at_a_time,
    routing_as,
    skip_without_f16,
    take_gradients,
    twins,
    unfrozen,
)

import moiety

pytestmark = pytest.mark.filterwarnings("error:with gradients")

OTHER_FAMILIES = [
    *("deepseek_v32", "deepseek_v4", "ernie4_5_moe", "gemma4", "glm4_moe_lite", "glm_moe_dsa", "granitemoehybrid"),
    *("hunyuan_v1_moe", "hy_v3", "kimi_k25", "kimi_linear", "lfm2_moe", "minimax_m2", "mistral4", "nemotron_h"),
    *("qwen3_5_moe", "qwen4_moe"),
]
OTHER_NAMES = ["blue", "blue", "red", BASE]
ROUTER = ["mlp.gate.weight"]
REENTRANT = pytest.mark.parametrize("reentrant", [False, True])


def checkpointing(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return model


def assert_same_logits(model, **options):
    inputs = batch(model.device) | options
    with torch.no_grad():
        expected = model(**inputs, use_cache=False).logits
    actual = model(**inputs, use_cache=False).logits
    assert actual.requires_grad
    assert_same(actual, expected)


@DEVICES
@pytest.mark.parametrize("family", FAMILIES + OTHER_FAMILIES)
def test_every_family(family, device):
    skip_without_f16(family, device)
    reference, model = (it.eval() for it in twins(family, ["lm_head"], device=device))  # Phi-MoE would route at random
    is_exact = model.dtype == torch.float32
    if not is_exact:
        routing_as(model, reference)
    with backward_passes() as seen:
        assert_gradients(gradients_of(model), gradients_of(reference), tolerance := 1e-3 if is_exact else 0.03)
    assert sorted(seen) == ["Experts"] * len(moiety.accelerated_layers(model)) + ["Updates"]
    mixed = gradients_of(model, adapter_names=NAMES)
    assert_gradients(mixed, one_adapter_at_a_time(reference if is_exact else model), tolerance)
    assert_same_logits(model, adapter_names=NAMES)


@DEVICES
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_16_bits_with_f32_adapters(family, device):
    exact = twins(family, ["q_proj", "o_proj"])[0]
    model = moiety.accelerate(twins(family, ["q_proj", "o_proj"], device=device, dtype=torch.float16)[0])
    actual = {name: it.cpu() for name, it in gradients_of(model, adapter_names=NAMES).items()}
    assert_gradients(actual, one_adapter_at_a_time(exact), 0.05)
    assert_same(gradients_of(model), gradients_of(model))
    for options in ({}, {"adapter_names": NAMES}):
        assert_same_logits(model, **options)
        with torch.autocast(device, torch.bfloat16):
            assert_same_logits(model, **options)


@DEVICES
def test_autocast(device):
    reference, model = twins(device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    routing_as(model, reference)
    with torch.autocast(device, torch.bfloat16):
        loss = loss_of(model)
    loss.backward()
    actual, expected = (
        torch.cat([it.flatten() for it in each.values()]) for each in (take_gradients(model), gradients_of(reference))
    )
    assert torch.cosine_similarity(actual, expected, 0) > 0.98


WHOLE_ADAPTERS = {
    "shared_expert_and_router": {"target_modules": r".*(shared_expert\.\w+_proj|shared_expert_gate)", "router": ROUTER},
    "dora": {"target_modules": ["q_proj"], "use_dora": True, "experts": False},
    "saved_modules": {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head", "input_layernorm"]},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [4, 9]},
}


def with_whole_adapters(kind):
    options, model = dict(WHOLE_ADAPTERS[kind]), plain("qwen2_moe")
    targets = [*(expert_parameters(model) if options.pop("experts", True) else ()), *options.pop("router", ())]
    torch.manual_seed(0)
    for name in ("red", "blue"):
        config = peft.LoraConfig(r=3, target_parameters=targets or None, task_type="CAUSAL_LM", **options)
        if name == "red":
            model = peft.get_peft_model(model, config, name)
        else:
            model.add_adapter(name, config)
        randomize(model, name)
    reference = unfrozen(model).train()
    return reference, moiety.accelerate(copy.deepcopy(reference))


@pytest.mark.parametrize("kind", WHOLE_ADAPTERS)
def test_whole_adapters_in_a_mixed_batch(kind):
    reference, model = with_whole_adapters(kind)
    assert_same_logits(model)
    assert_same_logits(model, adapter_names=NAMES)
    clean = gradients_of(model, adapter_names=NAMES)
    assert_gradients(clean, one_adapter_at_a_time(reference))

    for name, parameter in model.named_parameters():
        if ".blue" in name:
            parameter.data.fill_(torch.nan)
    poisoned = gradients_of(model, adapter_names=NAMES)
    assert_same(*({name: it for name, it in each.items() if ".red" in name} for each in (poisoned, clean)))


@DEVICES
def test_an_absent_adapter_gets_no_gradient(device):
    gradients = gradients_of(twins(device=device)[1], adapter_names=["blue", BASE, BASE, BASE])
    assert gradients
    assert all(".blue." in name for name in gradients)


def test_several_active_adapters():
    reference, model = twins()
    for each in (reference, model):
        each.base_model.set_adapter(["red", "blue"])
    assert_gradients(gradients_of(model), gradients_of(reference))


def test_steps_with_accumulation_follow_peft():
    reference, model = twins()
    for each in (reference, model):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.01)
        for _ in range(3):
            for rows in ([0, 1], [2, 3]):
                loss_of(each, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert loss_of(reference) < 0.95 * loss_of(twins()[0])
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)


def test_the_routers_auxiliary_loss():
    reference, model = twins(parameters=ROUTER)

    def run(model, **options):
        return model(**batch(), output_router_logits=True, **options)

    for each in (reference, model):
        run(each).aux_loss.backward()
    assert_gradients(take_gradients(model), take_gradients(reference))

    mixed, alone = run(model, adapter_names=NAMES), run(reference)
    assert len(mixed.router_logits) == len(alone.router_logits)
    torch.testing.assert_close(mixed.router_logits[1][:5], alone.router_logits[1][:5], rtol=1e-3, atol=1e-4)
    mixed.aux_loss.backward()
    assert all(it.any() for name, it in take_gradients(model).items() if "mlp.gate.lora" in name)


def of_several_calls(model):
    """One backward for calls with other names, with none, with another active adapter, and with a replayed routing."""
    loss = loss_of(model, adapter_names=NAMES) + 2 * loss_of(model) + 3 * loss_of(model, adapter_names=OTHER_NAMES)
    model.set_adapter("blue")
    with moiety.record_routing(unfrozen(model)) as routing:
        loss = loss + 4 * loss_of(model)
    with moiety.replay_routing(model, routing):
        loss = loss + 5 * loss_of(model, adapter_names=NAMES)
    with torch.no_grad(), model.disable_adapter():
        loss_of(model)
    return loss


@DEVICES
@REENTRANT
@pytest.mark.parametrize("thread", ["same", "other"])
def test_checkpointing_repeats_each_call_as_it_was(reentrant, thread, device):
    model = twins(parameters=ROUTER, device=device)[1]
    checkpointed = checkpointing(copy.deepcopy(model), reentrant)
    of_several_calls(model).backward()
    loss = of_several_calls(checkpointed)
    with ThreadPoolExecutor(1) as pool:
        loss.backward() if thread == "same" else pool.submit(loss.backward).result()
    assert_gradients(take_gradients(checkpointed), take_gradients(model), 1e-5 if device == "cpu" else 5e-3)


@DEVICES
def test_selective_checkpointing(device):
    model = twins(device=device)[1]
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable(keeping_products())
    actual, expected = (gradients_of(it, adapter_names=NAMES) for it in (checkpointed, model))
    assert_gradients(actual, expected, 1e-5 if device == "cpu" else 5e-3)


def test_a_checkpoint_around_whole_calls():
    model = twins()[1]

    def both():
        return loss_of(model) + loss_of(model, adapter_names=NAMES)

    both().backward()
    expected = take_gradients(model)
    checkpoint(lambda: both().square().sqrt(), use_reentrant=False).backward()
    assert_gradients(take_gradients(model), expected, 1e-5)


def test_a_routing_that_was_dropped_is_an_error():
    model = checkpointing(twins(num_hidden_layers=1)[1], False)
    with moiety.record_routing(model):
        losses = [loss_of(model) for _ in range(9)]
    losses[-1].backward()
    with pytest.raises(moiety.UnsupportedError, match="recorded or replayed routing"):
        losses[0].backward()


@DEVICES
@pytest.mark.parametrize("checkpointed", [False, True])
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)  # or no graph holds a checkpoint
def test_compiled(checkpointed, device):
    model = twins(device=device, num_hidden_layers=1)[1]
    expected = [gradients_of(model, adapter_names=names) for names in (NAMES, OTHER_NAMES)]
    torch.compiler.reset()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # whose hook no full graph can hold
    model.get_base_model().model.compile(fullgraph=True, backend="aot_eager")
    losses = [loss_of(model, adapter_names=names) for names in (NAMES, OTHER_NAMES)]
    for loss, gradients in zip(losses, expected, strict=True):
        with backward_passes() as seen:
            loss.backward()
        assert seen == ["Experts"]
        assert_gradients(take_gradients(model), gradients, 1e-4 if device == "cpu" else 0.05)


@NEEDS_GPU
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_whole_model_compiled_by_inductor_on_a_gpu(mode):
    eager, model = (twins(device="cuda", num_hidden_layers=1)[1] for _ in range(2))
    for each in (eager, model):
        each.set_adapter("red")  # which freezes the other
    torch.compiler.reset()
    model.compile(mode=mode)
    for _ in range(4):  # the compiler's graphs replay from the third
        torch.compiler.cudagraph_mark_step_begin()
        for each in (eager, model):
            with backward_passes() as seen:
                loss_of(each).backward()
            assert "Experts" in seen
            torch.optim.SGD(each.parameters(), lr=1e-4).step()
        assert_gradients(take_gradients(model), take_gradients(eager), 0.05)


@pytest.mark.parametrize("change", ["step", "fused step", "merge", "replace"])
def test_a_change_between_the_passes_raises(change):
    model = twins()[1]
    loss_of(model).backward()
    loss, state = loss_of(model), copy.deepcopy(model.state_dict())
    {
        "step": torch.optim.SGD(model.parameters(), lr=1).step,
        "fused step": torch.optim.AdamW(model.parameters(), fused=True).step,
        "merge": model.merge_adapter,
        "replace": lambda: model.load_state_dict(state),
    }[change]()
    with pytest.raises((moiety.InvalidArgumentError, RuntimeError), match=r"since|modified by an inplace"):
        loss.backward()


def test_a_step_of_another_adapter_is_no_change():
    model = twins()[1]
    expected = gradients_of(model, adapter_names=["red"] * 4)
    loss = loss_of(model, adapter_names=["red"] * 4)
    loss_of(model, adapter_names=["blue"] * 4).backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    model.zero_grad()
    loss.backward()
    assert_same(take_gradients(model), expected)


@DEVICES
def test_data_parallel_stays_with_the_original(device):
    """It copies a model only for several GPUs. One may be named twice, and a CPU gets only the first of those calls."""
    reference, model = twins(modules=(), device=device)
    with pytest.warns(UserWarning, match="DataParallel copies") as told:
        replica = model._replicate_for_data_parallel() if device == "cpu" else replicate(model, [0, 0])[1]
    assert (len(told), moiety.accelerated_layers(model)) == (1, {})
    assert not any("_call_impl" in vars(it) for it in replica.modules())
    assert_gradients(gradients_of(model), gradients_of(reference))


def test_new_parameters_over_the_same_memory():
    model = twins()[1]
    expected = gradients_of(model)
    model.load_state_dict(model.state_dict(), assign=True)
    assert_same(gradients_of(model), expected)


@pytest.mark.parametrize("cause", ["weights", "hook"])
def test_experts_that_moiety_cannot_train_stay_with_the_original(cause):
    reference, model = twins(modules=())
    if cause == "hook":
        moiety.accelerate(model, after_down=lambda call: None)
    for each in (reference, model):
        for layer in each.get_base_model().model.layers:
            layer.mlp.experts.get_base_layer().down_proj.requires_grad_(cause == "weights")
    with backward_passes() as seen, pytest.warns(UserWarning, match=f"the experts run .*{cause}") as told:
        assert_gradients(gradients_of(model), gradients_of(reference))
        mixed = gradients_of(model, adapter_names=NAMES)
    assert (len(told), seen) == (1, [])
    assert_gradients({name: it for name, it in mixed.items() if "lora" in name}, one_adapter_at_a_time(reference))


def test_a_trained_scale_stays_with_peft():
    scales = []
    with pytest.warns(UserWarning, match="linear modules run .* scale is trained"):
        for each in twins():
            scales.append(torch.tensor(2.0, requires_grad=True))
            each.get_base_model().model.layers[0].self_attn.q_proj.scaling["red"] = scales[-1]
            loss_of(each).backward()
    torch.testing.assert_close(scales[1].grad, scales[0].grad, rtol=1e-3, atol=0)


def test_a_frozen_model_by_the_interface():
    """Gradients pass through experts that have no adapters."""
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    results = []
    for implementation in ("eager", "moiety"):
        torch.manual_seed(0)
        with backward_passes() as seen:
            results.append(
                gradients_of(peft.get_peft_model(plain("qwen3_moe", experts_implementation=implementation), config))
            )
    assert seen == ["Experts"] * 2
    assert_gradients(*reversed(results))
