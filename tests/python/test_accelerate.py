"""`moiety.accelerate`, against transformers and PEFT running the same model by themselves."""

import copy
import importlib
import pickle

import peft
import pytest
import torch
import transformers
from helpers import python
from models import (
    BASE,
    NAMES,
    assert_close,
    assert_differ,
    logits,
    one_at_a_time,
    plain,
    randomize,
    tokens,
    with_adapters,
)
from peft.helpers import rescale_adapter_scale
from peft.utils.hotswap import hotswap_adapter

import moiety

FAMILIES = [
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "gpt_oss", "granitemoe", "llama4", "mixtral", "nemotron_h_latent"),
    *("olmoe", "phimoe", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next_sharded", "qwen3_vl_moe"),
]


@pytest.fixture
def calls(monkeypatch):
    """Each call of moiety's experts."""
    seen, call = [], moiety.Experts.__call__
    monkeypatch.setattr(moiety.Experts, "__call__", lambda self, *rest: seen.append(self) or call(self, *rest))
    return seen


@pytest.fixture
def pair():
    """A PEFT model, and a twin on moiety that has run, and so holds copies that could go stale."""
    reference = with_adapters(plain("qwen3_moe"), ["q_proj"])
    model = moiety.accelerate(copy.deepcopy(reference))
    logits(model, adapter_names=NAMES), logits(model)
    return reference, model


def step_logits(model):
    return torch.cat(tokens(model, output_logits=True, return_dict_in_generate=True).logits)


def expert_factors(model, adapter="red"):
    return [value for name, value in model.named_parameters() if "experts" in name and f"_B.{adapter}." in name]


@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_batch(family, calls):
    model = plain(family)
    model = with_adapters(model, [name for name in ["o_proj"] if f"({name})" in repr(model)])
    expected, expected_tokens = one_at_a_time(model, logits), one_at_a_time(model, tokens)
    with model.disable_adapter():
        base = logits(model)
    assert_differ(expected, base)

    moiety.accelerate(model)
    mixed = logits(model, adapter_names=NAMES)
    assert len(calls) == len(moiety.accelerated_layers(model)) > 0
    assert not any(experts.copied_bytes for experts in calls)
    assert_close(mixed, expected)
    adapted = [row for row, name in enumerate(NAMES) if name != BASE]
    assert_close((mixed - base)[adapted, -1], (expected - base)[adapted, -1], 2e-3)
    assert torch.equal(tokens(model, adapter_names=NAMES), expected_tokens)


def lone_experts(family, name, **settings):
    """The experts of a family that has no tiny checkpoint, in a block of their own."""
    try:
        modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    except ImportError:
        pytest.skip(f"this transformers has no {family}")
    config = transformers.AutoConfig.for_model(family).get_text_config()
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 16)
    counts = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4)
    for key, value in (sizes | counts | settings | {"_experts_implementation": "eager"}).items():
        setattr(config, key, value)
    block = torch.nn.ModuleDict({"experts": getattr(modeling, name)(config)}).requires_grad_(False)
    for parameter in block.parameters():
        parameter.normal_()
    return block


@pytest.mark.parametrize(
    ("family", "name", "settings"),
    [
        ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 2.0}),
        ("gemma4", "Gemma4TextExperts", {}),
        ("lfm2_moe", "Lfm2MoeExperts", {}),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", {}),
        ("mixtral", "MixtralExperts", {"hidden_act": "gelu"}),
        ("mixtral", "MixtralExperts", {"hidden_act": "quick_gelu"}),
        ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", {}),
    ],
)
def test_other_activations_and_layouts(family, name, settings, calls):
    torch.manual_seed(0)
    block = lone_experts(family, name, **settings)
    inputs = torch.randn(9, 16), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    expected = block.experts(*inputs)
    assert_close(moiety.accelerate(block).experts(*inputs), expected)
    assert calls


def test_beam_search(pair):
    reference, model = pair
    expected = one_at_a_time(reference, tokens, num_beams=3)
    assert torch.equal(tokens(model, adapter_names=NAMES, num_beams=3), expected)


def test_adapters_on_the_router_and_the_shared_expert():
    model = with_adapters(plain("qwen2_moe"), ["shared_expert_gate"], ["mlp.gate.weight"])
    expected = one_at_a_time(model, logits)
    assert_close(logits(moiety.accelerate(model), adapter_names=NAMES), expected)


def step(model, **options):
    factors = expert_factors(model)
    for factor in factors:
        factor.grad = torch.ones_like(factor)
    torch.optim.AdamW(factors, lr=0.3, **options).step()


def hot_swap(model, folder):
    hotswap_adapter(model, folder, "red", torch_device="cpu")


def reload(model, folder):
    model.delete_adapter("blue")
    model.load_adapter(folder, "blue")
    model.set_adapter("blue")


def scale(model, _):
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.ParamWrapper):
            module.scaling["red"] *= 3


def tensor_scale(model, _):
    """As `prepare_model_for_compiled_hotswap` keeps them."""
    wrappers = [module for module in model.modules() if isinstance(module, peft.tuners.lora.ParamWrapper)]
    for wrapper in wrappers:
        wrapper.scaling["red"] = torch.tensor(wrapper.scaling["red"])
    logits(model)
    for wrapper in wrappers:
        wrapper.scaling["red"].mul_(3)


def negate_by_numpy(parameter):
    parameter.detach().numpy()[...] *= -1


def doubled(model, part):
    return {
        name: value * (2 if part in name and "experts" in name else 1) for name, value in model.state_dict().items()
    }


CHANGES = {
    "set_adapter": lambda model, _: model.set_adapter("blue"),
    "two_active": lambda model, _: model.base_model.set_adapter(["red", "blue"]),
    "disable": lambda model, _: model.base_model.disable_adapter_layers(),
    "delete_and_load": reload,
    "load_over": lambda model, folder: model.load_adapter(folder, "red"),
    "hot_swap": hot_swap,
    "scaling": scale,
    "in_place": lambda model, _: [factor.detach().neg_() for factor in expert_factors(model)],
    "through_data": lambda model, _: [factor.data.neg_() for factor in expert_factors(model)],
    "through_numpy": lambda model, _: [negate_by_numpy(factor) for factor in expert_factors(model)],
    "shared_memory": lambda model, _: [factor.share_memory_().detach().neg_() for factor in expert_factors(model)],
    "shared_base": lambda model, _: [negate_by_numpy(it.share_memory_()) for it in model.parameters() if it.ndim == 3],
    "tensor_scaling": tensor_scale,
    "new_data": lambda model, _: [setattr(factor, "data", -factor.detach()) for factor in expert_factors(model)],
    "optimizer": lambda model, _: step(model),
    "fused_optimizer": lambda model, _: step(model, fused=True),
    "adapter_state": lambda model, _: model.load_state_dict(doubled(model, "lora_B")),
    "base_state": lambda model, _: model.load_state_dict(doubled(model, "_proj")),
    "assigned_state": lambda model, _: model.load_state_dict(doubled(model, ""), assign=True),
}


@pytest.fixture(scope="module")
def other_adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    model = with_adapters(plain("qwen3_moe"), ["q_proj"], ranks={"c": 2})
    randomize(model, "c")
    model.save_pretrained(folder)
    return folder / "c"


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, pair, other_adapter, calls):
    reference, model = pair
    before = logits(model)
    for each in pair:
        CHANGES[change](each, other_adapter)
    calls.clear()
    assert_differ(logits(model), before)
    assert len(calls) == 2
    assert_close(logits(model), logits(reference))


def test_pefts_context_that_rescales(pair):
    reference, model = pair
    with rescale_adapter_scale(reference, 0.2), rescale_adapter_scale(model, 0.2):
        assert_close(logits(model), logits(reference))
    assert_close(logits(model), logits(reference))


def test_data_that_was_taken_earlier_and_is_written_later(pair):
    views = [factor.data for each in pair for factor in expert_factors(each)]
    logits(pair[1])
    for view in views:
        view.neg_()
    assert_close(logits(pair[1]), logits(pair[0]))


@pytest.mark.parametrize("active", [["red"], ["red", "blue"]], ids=["one", "two"])
@pytest.mark.parametrize("run", [logits, step_logits], ids=["call", "generate"])
def test_a_write_that_torch_does_not_count_reaches_the_next_call(pair, active, run):
    reference, model = pair
    for each in pair:
        each.base_model.set_adapter(active)
    before = run(model)
    for each in pair:
        for factor in expert_factors(each, active[-1]):
            negate_by_numpy(factor)
    assert_differ(run(model), before)
    assert_close(run(model), run(reference))


def test_generate_copies_each_adapter_once_and_sets_none_up_again(pair, monkeypatch):
    refreshes, refresh = [], moiety.Experts._refresh_adapters
    monkeypatch.setattr(moiety.Experts, "_follow_adapter", None)
    monkeypatch.setattr(moiety.Experts, "_refresh_adapters", lambda *it: refreshes.append(it[1:]) or refresh(*it))
    tokens(pair[1], adapter_names=NAMES)
    assert [(len(ids), experts) for ids, experts, _ in refreshes] == [(2, None)] * 2


def test_a_change_within_generate_reaches_its_next_step(pair, other_adapter):
    def replacing(model):
        def replace(ids, scores):
            if ids.shape[1] == 6:
                model.load_adapter(other_adapter, "red")
            return scores

        return tokens(model, logits_processor=[replace], output_logits=True, return_dict_in_generate=True).logits[-1]

    assert_close(replacing(pair[1]), replacing(pair[0]))


def test_a_diverged_adapter_harms_only_its_own_sequences(pair):
    model = pair[1]
    before = logits(model, adapter_names=NAMES)
    for factor in expert_factors(model, "blue"):
        factor.data.fill_(torch.nan)
    after = logits(model, adapter_names=NAMES)
    assert after[2].isnan().all()
    assert torch.equal(after[[0, 1, 3]], before[[0, 1, 3]])


def test_an_adapter_whose_memory_is_freed_and_comes_back(pair):
    reference, model = pair
    factors = [(factor, factor.detach().clone()) for factor in expert_factors(model, "blue")]
    for factor, _ in factors:
        factor.untyped_storage().resize_(0)
    assert_close(logits(model), logits(reference))
    with pytest.raises((moiety.Error, RuntimeError)):
        logits(model, adapter_names=NAMES)
    for factor, values in factors:
        factor.untyped_storage().resize_(values.nbytes)
        factor.data.copy_(values)
    assert_close(logits(model, adapter_names=NAMES), one_at_a_time(reference, logits))


def test_a_new_adapter_under_a_deleted_ones_name(pair, other_adapter, calls):
    reference, model = pair
    logits(model)
    ids = calls[0].adapters
    for each in pair:
        reload(each, other_adapter)
    assert_close(logits(model, adapter_names=NAMES), one_at_a_time(reference, logits))
    assert len(calls[0].adapters) == 2
    assert calls[0].adapters != ids


def test_a_deleted_adapter_frees_its_slot_and_a_full_pool_makes_room(pair, calls):
    reference, model = pair
    model.delete_adapter("blue")
    logits(model)
    assert len(calls[0].adapters) == 1
    expected = one_at_a_time(reference, logits)
    assert_close(one_at_a_time(moiety.accelerate(reference, max_adapters=1), logits), expected)
    with pytest.raises(moiety.InvalidArgumentError, match="more than max_adapters=1"):
        logits(reference, adapter_names=NAMES)
    assert_close(one_at_a_time(reference, logits), expected)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_merging(family, safe_merge, calls):
    model = with_adapters(plain(family))
    adapted, base = logits(model), one_at_a_time(model, logits, ["red", BASE, BASE, BASE])
    logits(moiety.accelerate(model))
    model.merge_adapter(safe_merge=safe_merge)
    assert_close(logits(model), adapted)
    with pytest.raises(moiety.InvalidArgumentError, match="merged"):
        logits(model, adapter_names=NAMES)
    with model.disable_adapter():
        assert_close(logits(model)[1:], base[1:])
    model = model.merge_and_unload(safe_merge=safe_merge)
    calls.clear()
    assert_close(logits(model), adapted)
    assert calls


def test_weights_that_the_back_end_copies_are_copied_for_each_call_or_generate(pair, monkeypatch):
    refreshed = []
    monkeypatch.setattr(moiety.Experts, "copied_bytes", 1)
    monkeypatch.setattr(moiety.Experts, "_copy_weights", lambda self: refreshed.append(self))
    for count, run in enumerate([logits, logits, tokens, tokens], 1):
        run(pair[1])
        assert len(refreshed) == 2 * count


def test_casting_takes_effect(pair, calls):
    for each in pair:
        each.to(torch.float16).to(torch.float32)
    assert_close(logits(pair[1]), logits(pair[0]))
    assert logits(pair[1].to(torch.bfloat16)).dtype == torch.bfloat16
    assert calls[-1]._dtype == "bfloat16"


def test_peft_applied_afterwards():
    expected = one_at_a_time(with_adapters(plain("llama4")), logits)
    assert_close(logits(with_adapters(moiety.accelerate(plain("llama4"))), adapter_names=NAMES), expected)


def test_inference_mode():
    with torch.inference_mode():
        model = with_adapters(plain("gpt_oss"))
        twin = moiety.accelerate(copy.deepcopy(model))
        logits(twin)
        for each in (model, twin):
            expert_factors(each)[0].neg_()
        assert_close(logits(twin), logits(model))


@torch.inference_mode()
def test_a_write_after_a_cast_in_inference_mode(pair):
    for each in pair:
        logits(each.half().float())
        expert_factors(each)[0].neg_()
    assert_close(logits(pair[1]), logits(pair[0]))


def test_adapters_that_transformers_loaded(other_adapter):
    model = plain("qwen3_moe")
    model.load_adapter(str(other_adapter))
    expected = logits(model)
    assert_close(logits(moiety.accelerate(moiety.accelerate(model))), expected)
    with pytest.raises(moiety.InvalidArgumentError, match=r"adapter_names: .* call a PeftModel"):
        logits(model, adapter_names=[BASE] * 4)
    assert not [name for module in moiety.restore(model).modules() for name in vars(module) if "moiety" in name]
    assert b"moiety" not in pickle.dumps(model.model.layers)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
def test_restore_and_save(family, calls, tmp_path):
    model = plain(family)
    expected, state = logits(model), copy.deepcopy(model.state_dict())
    logits(moiety.accelerate(model))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), state, rtol=0, atol=0)
    calls.clear()
    assert torch.equal(logits(moiety.restore(model)), expected)
    assert (calls, moiety.accelerated_layers(model)) == ([], {})
    assert all(parameter.is_contiguous() for parameter in model.parameters())


def test_restore_gives_peft_back(pair):
    reference, model = pair
    assert torch.equal(logits(moiety.restore(model)), logits(reference))
    moiety.restore(moiety.accelerate(model).get_base_model())
    with pytest.raises(ValueError, match="does not support mixed"):
        logits(model, adapter_names=NAMES)


def test_a_copy_is_a_model_of_its_own(pair, calls):
    reference, model = pair
    twin = copy.deepcopy(model)
    randomize(model, "red")
    assert_close(logits(twin), logits(reference))
    assert calls


def test_errors_leave_the_model_as_it_was(pair):
    reference, model = pair
    experts_only = moiety.accelerate(with_adapters(plain("qwen3_moe")))
    before = logits(experts_only)
    with pytest.raises(moiety.InvalidArgumentError, match="a name for each of 4 sequences, got 2"):
        logits(experts_only, adapter_names=["blue", "blue"])
    assert torch.equal(logits(experts_only), before)
    with pytest.raises(ValueError, match="non-existing"):
        logits(model, adapter_names=["red", "red", "red", "typo"])
    with pytest.raises(moiety.InvalidArgumentError, match="no back end 'typo'"):
        moiety.accelerate(model, backend="typo")
    assert len(moiety.accelerated_layers(model)) == 2
    for function in (moiety.accelerate, moiety.restore, moiety.accelerated_layers):
        with pytest.raises(moiety.InvalidArgumentError, match="model: expected a transformers or PEFT model, got str"):
            function("a/name")
    with pytest.raises(moiety.InvalidArgumentError, match="model: expected a model from"):
        moiety.exclusive(reference)
    with pytest.raises(moiety.Error, match=r"adapter blue: .*rank"):
        logits(moiety.accelerate(model, max_rank=2), adapter_names=NAMES)
    assert_close(logits(model), logits(reference))


def test_refusals():
    model = plain("qwen3_moe")
    model.model.layers[0].mlp.experts.act_fn = torch.nn.Mish()
    expected = logits(model)
    with pytest.warns(UserWarning, match=r"layers\.0\.mlp\.experts: its activation"):
        moiety.accelerate(model)
    assert moiety.accelerated_layers(model) == {"model.layers.1.mlp.experts": "cpu"}
    assert_close(logits(model), expected)

    for model, reason in [
        (plain("mixtral").double(), "float64"),
        (plain("mixtral").to("meta"), "meta"),
        (with_adapters(plain("gpt_oss"), parameters=["experts.down_proj_bias"]), "targets its down_proj_bias"),
        (torch.nn.Linear(1, 1), "no experts"),
    ]:
        with pytest.raises(moiety.UnsupportedError, match=reason):
            moiety.accelerate(model)
        assert not moiety.accelerated_layers(model)
    with pytest.raises(moiety.InvalidArgumentError, match="cpu_layers: it has 2"):
        moiety.accelerate(plain("mixtral"), cpu_layers=[2])


def test_experts_implementation(calls):
    model = plain("gpt_oss", experts_implementation="moiety")
    assert torch.equal(tokens(model), tokens(plain("gpt_oss")))
    assert calls
    model, reference = with_adapters(model), with_adapters(plain("gpt_oss"))
    with pytest.warns(UserWarning, match="call moiety.accelerate"):
        assert_close(logits(model), logits(reference))
    assert_close(logits(moiety.accelerate(model), adapter_names=NAMES), one_at_a_time(reference, logits))


def test_importing_moiety_first_registers_it_and_imports_no_torch():
    result = python(
        "-c",
        "import sys, moiety; assert not {'torch', 'transformers'} & set(sys.modules)\n"
        "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS; assert 'moiety' in ALL_EXPERTS_FUNCTIONS",
    )
    assert result.returncode == 0, result.stderr
