"""The gradients of a model from `load_model`, against PEFT's on transformers' own model."""

import re

import make_cases
import make_quant_cases
import peft
import pytest
import torch
from case_list import CASES as PLAIN_CASES
from families import tiny
from helpers import NEEDS_GPU
from loaded_models import (
    DEVICES,
    EXPERTS,
    QUIET,
    TOKENS,
    assert_match,
    gradients_of,
    load,
    logits_of,
    loss_of,
    parameters_of,
    pefts_gradients,
    whole,
    with_new,
)
from models import BASE, expert_parameters, plain
from replays import stand_in_for_graphs
from test_packed_dense import INT4, attention_and_head, save_quantised
from trainees import keeping_products, routing_as, skip_without_f16

import moiety

pytestmark = QUIET
NAMES = ["red", BASE, "blue", "frozen"]
# One case of each family. transformers knows kimi_k2 only as deepseek_v3.
FAMILIES = sorted({*{it.model_type: name for name, it in reversed(PLAIN_CASES.items())}.values(), "nemotron_h_latent"})


def precise(device):
    """Against a reference in f32, the rounding of bf16 would hide errors of a tenth."""
    return "float32" if device == "cpu" else "float16"


def whole_for(reference):
    """The experts, all that lies beside them in their block, and attention's output."""
    blocks = tuple(path.removesuffix("experts") for path, _ in reference.named_modules() if path.endswith(".experts"))
    matrices = {
        path: type(module) is torch.nn.Linear
        for path, module in reference.named_modules()
        if re.search(
            r"(\.gate|wg|router(\.proj)?|shared_.*|latent_proj)$" if path.startswith(blocks) else "o_proj$", path
        )
        if "weight" in module._parameters and "vis" not in path
        if "Hash" not in type(module).__name__  # the case's table gives a token one expert twice, so no gradient
    }
    parameters = [*expert_parameters(reference), *(f"{path}.weight" for path, it in matrices.items() if not it)]
    modules = [path for path, is_linear in matrices.items() if is_linear]
    return peft.LoraConfig(r=2, target_modules=modules, target_parameters=parameters, init_lora_weights=False)


def as_pefts(model, reference, folder):
    model.save_adapter(folder / "adapter", "red")
    return peft.PeftModel.from_pretrained(reference, folder / "adapter", is_trainable=True).eval()


def compare(model, reference, tolerance, **options):
    for it in (model, reference):
        loss_of(it, **options).backward()
    assert_match(gradients_of(model, "red"), pefts_gradients(reference), tolerance)


@DEVICES
@pytest.mark.parametrize("case", [it for it in FAMILIES if it != "kimi_k2"])
def test_each_family(case, device, tmp_path):
    """The adapter is saved, loaded and saved again, so its config is the one that moiety writes."""
    skip_without_f16(case, device)
    reference = plain(case)
    model = with_new(load(case, device, dtype=precise(device)), first=whole_for(reference))
    model.save_adapter(tmp_path, "first")
    model.load_adapter(tmp_path, "red", is_trainable=True)
    first = logits_of(model)
    model.set_adapter("red")
    assert torch.equal(logits_of(model), first)
    reference, is_exact = as_pefts(model, reference, tmp_path), model.dtype == torch.float32
    if not is_exact:
        routing_as(model, reference)
    compare(model, reference, 2e-3 if is_exact else 0.03)


@DEVICES
@pytest.mark.parametrize("name", sorted(make_quant_cases.CASES))
def test_each_format_against_its_dequantised_weights(name, device, tmp_path):
    case, folder = make_quant_cases.CASES[name], tmp_path / "model"
    make_cases.write_model(name, case, folder)
    case.prepare(name, folder)
    reference, block = make_cases.load(case, folder)
    reference.load_state_dict({key: it.clone() for key, it in reference.state_dict().items()}, assign=True)
    case.rewrite(folder)
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], target_parameters=EXPERTS, init_lora_weights=False)
    model = with_new(load(folder, device, dtype=precise(device)), red=config)
    reference, inputs = as_pefts(model, reference, tmp_path), []
    # In 16 bits a near tie may go to another expert. With one layer that changes only the token's own logits.
    with block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])), torch.no_grad():
        logits_of(reference)
        clear = make_cases.clear_routing(block, case, inputs[0].flatten(0, 1)).view(TOKENS.shape)
    compare(model, reference, 2e-3 if device == "cpu" else 0.03, weights=clear)


@DEVICES
@pytest.mark.parametrize("whole_blocks", [True, False])
def test_over_packed_attention_and_head(whole_blocks, device, tmp_path):
    reference = tiny("qwen2_moe")
    save_quantised(reference, tmp_path, INT4, attention_and_head(reference))
    model = with_new(load(tmp_path, device, dtype=precise(device), whole_blocks=whole_blocks))
    reference = as_pefts(model, reference, tmp_path)
    routing_as(model, reference)
    compare(model, reference, 2e-3 if device == "cpu" else 0.03)


@DEVICES
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("case", ["qwen3_moe", "gpt_oss"])
def test_the_routers_auxiliary_loss(case, checkpointing, device, tmp_path):
    reference, tolerance = plain(case), 2e-3 if device == "cpu" else 0.05
    model = with_new(load(case, device, dtype=precise(device)), red=whole_for(reference))
    reference, logits = as_pefts(model, reference, tmp_path), []
    routing_as(model, reference)
    if checkpointing:
        model.train().gradient_checkpointing_enable()
    for it in (model, reference):
        tokens = TOKENS.to(it.device)
        output = it(input_ids=tokens, labels=tokens, output_router_logits=True, use_cache=False)
        (output.loss + 10 * output.aux_loss).backward()
        logits.append(torch.stack(output.router_logits).cpu())
    torch.testing.assert_close(*logits, rtol=tolerance / 10, atol=tolerance / 10)
    assert_match(gradients_of(model, "red"), pefts_gradients(reference), tolerance)


@DEVICES
def test_an_evaluation_has_the_auxiliary_loss_too(device):
    model, tokens = with_new(load(device=device)), TOKENS.to(device)
    expected = model(input_ids=tokens, labels=tokens, output_router_logits=True)
    with torch.no_grad():
        actual = model(input_ids=tokens, labels=tokens, output_router_logits=True)
    assert torch.equal(actual.logits, expected.logits)
    assert all(map(torch.equal, actual.router_logits, expected.router_logits))


def gradients(model):
    found = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    model.zero_grad()
    return found


def mixed_model(device, **options):
    model = with_new(load(device=device, **options), red=whole(), blue=whole(5), idle=whole())
    trainer = peft.get_peft_model(plain("qwen2_moe"), whole(3))
    model.load_adapter(trainer, "frozen")
    return model.train()


@DEVICES
@pytest.mark.parametrize("whole_blocks", [True, False])
def test_a_mixed_batch_gives_each_adapter_its_own_gradients(whole_blocks, device):
    model = mixed_model(device, whole_blocks=whole_blocks)
    loss_of(model, adapter_names=NAMES).backward()
    assert all(it.grad is None for it in parameters_of(model, "idle"))
    mixed = gradients(model)
    for name in ("red", "blue"):  # over the same batch, so that torch's own operators round alike
        model.set_adapter(name)
        loss_of(model, weights=torch.tensor([it == name for it in NAMES])[:, None]).backward()
    assert_match(mixed, gradients(model), 1e-4 if device == "cpu" else 0.03)

    for parameter in parameters_of(model, "blue"):
        parameter.data.fill_(torch.nan)
    loss_of(model, adapter_names=NAMES).backward()
    poisoned = gradients(model)
    assert all(it.isnan().any() for name, it in poisoned.items() if ".blue." in name)
    assert all(torch.equal(it, mixed[name]) for name, it in poisoned.items() if ".red." in name)


@DEVICES
@pytest.mark.parametrize("options", [{"use_reentrant": False}, {"use_reentrant": True}, keeping_products()])
def test_checkpointing_repeats_each_forward_with_its_own_adapters(options, device):
    def two_forwards():
        loss = loss_of(model, adapter_names=NAMES) + loss_of(model, adapter_names=NAMES[::-1])
        with torch.no_grad(), model.disable_adapter():
            logits_of(model)
        loss.backward()
        return gradients(model)

    model = mixed_model(device)
    expected = two_forwards()
    model.gradient_checkpointing_enable(dict(options))
    assert_match(two_forwards(), expected, 1e-5 if device == "cpu" else 0.03)


@DEVICES
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_forward_with_gradients_has_the_bits_of_one_without(quantize, device):
    model = mixed_model(device, dtype="bfloat16", **({"quantize": quantize, "group_size": 32} if quantize else {}))
    for options in ({}, {"adapter_names": NAMES}):
        trained = logits_of(model.train(), **options)
        with torch.inference_mode():
            assert torch.equal(logits_of(model.eval(), **options), trained)
        assert trained.requires_grad


@DEVICES
def test_the_next_generate_has_the_new_values(device, monkeypatch, tmp_path):
    def sample(name):
        options = {"max_new_tokens": 8, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        logits = model.generate(TOKENS.to(device), adapter_names=[name, BASE] * 2, **options).logits
        assert moiety.why_not_captured(model) is None
        return torch.stack(logits)

    captures, model = stand_in_for_graphs(monkeypatch, device), with_new(load(device=device))
    model.save_adapter(tmp_path, "red")
    model.load_adapter(tmp_path, "served")
    optimizer, before = torch.optim.AdamW(parameters_of(model, "red"), 0.01, fused=True), sample("red")
    for write in (optimizer.step, lambda: [it.data.mul_(0.5) for it in parameters_of(model, "red")]):
        loss_of(model).backward()
        write()
        after = sample("red")
        model.save_adapter(tmp_path, "red")
        model.load_adapter(tmp_path, "served")
        assert torch.equal(after, sample("served"))
        assert not torch.equal(after[:, 0], before[:, 0])
        assert torch.equal(after[:, 1], before[:, 1])
        before = after
    assert len(captures) == 1


@NEEDS_GPU
def test_a_users_cuda_graph_follows_a_step():
    model, tokens, graph = with_new(load(device="cuda")), TOKENS[:, :1].cuda(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        before = model(tokens).logits
        with torch.cuda.graph(graph):
            replayed = model(tokens).logits
    loss_of(model).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    graph.replay()
    assert torch.equal(replayed, model(tokens).logits)
    assert not torch.equal(replayed, before)


@NEEDS_GPU
def test_experts_on_the_cpu_train_beside_a_gpu():
    found = []
    for cpu_layers in (False, True):
        model = with_new(load(device="cuda", dtype="float16", cpu_layers=cpu_layers))
        loss_of(model, adapter_names=["red", BASE] * 2).backward()
        found.append(torch.cat([it.flatten().cpu() for it in gradients(model).values()]))
    assert torch.cosine_similarity(*found, dim=0) > 0.95


@DEVICES
def test_a_compiled_model_has_the_same_gradients(device):
    model = with_new(load(device=device), red=whole(), blue=peft.LoraConfig(target_modules=["k_proj"])).train()
    loss_of(model).backward()
    expected = gradients(model)
    for module in (
        model.model.layers[1].self_attn.q_proj,
        model.model.layers[1].self_attn.k_proj,
        model.model.layers[1].mlp,
    ):
        module.compile(backend="aot_eager", fullgraph=True)
    loss_of(model).backward()
    assert_match(
        {name: it for name, it in gradients(model).items() if it.any()}, expected, 1e-4 if device == "cpu" else 0.03
    )


def test_a_compiled_block_gives_its_logits_to_a_call_of_the_decoder_alone():
    """TRL's trainers work out the auxiliary loss from such a call."""
    model = with_new(load())
    model.model.layers[1].mlp.compile(backend="aot_eager")
    model.model(TOKENS, output_router_logits=True).router_logits[-1].square().sum().backward()
    assert gradients(model)["trainable_adapters.red.model.layers.1.mlp.router.lora_A"].any()


def test_recording_the_routing_leaves_the_router_its_gradient():
    model = with_new(load())
    loss_of(model).backward()
    expected = gradients(model)
    with moiety.record_routing(model) as routing:
        loss_of(model).backward()
    assert_match(gradients(model), expected, 0)
    with moiety.replay_routing(model, routing), pytest.raises(moiety.UnsupportedError, match="a replayed routing"):
        logits_of(model, output_router_logits=True)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_between_the_passes_is_an_error(fused):
    model = with_new(load())
    loss_of(model).backward()
    loss = loss_of(model)
    torch.optim.AdamW(model.parameters(), fused=fused).step()
    with pytest.raises(moiety.InvalidArgumentError, match="written to in place"):
        loss.backward()


def test_dropout_is_each_adapters_own():
    attention = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    configs = {"red": peft.LoraConfig(lora_dropout=0.5, **attention), "blue": peft.LoraConfig(**attention)}
    model, reference = with_new(load(), **configs), plain("qwen2_moe")
    torch.manual_seed(0)
    reference = peft.get_peft_model(reference, configs["red"]).train()
    names, without = ["red", "blue"] * 2, logits_of(model, adapter_names=["red", "blue"] * 2)
    for it in (model.train(), reference):
        torch.manual_seed(1)
        loss_of(it).backward()
    assert_match(gradients_of(model, "red"), pefts_gradients(reference), 2e-3)
    assert [torch.equal(*pair) for pair in zip(logits_of(model, adapter_names=names), without, strict=True)] == [
        False,
        True,
    ] * 2
