"""Continuous batching with an adapter for each request, against PEFT with one adapter and one prompt at a time."""

import contextlib
import functools
import gc
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers import CASES, NEEDS_GPU
from models import BASE, expert_parameters, plain, with_adapters
from tenants import PATIENCE, decoder_of, elsewhere, folders, serving

import moiety
from moiety._transformers.turns.adoption import turn_of
from moiety._transformers.turns.batching.catalog import PeftCatalog

KINDS = pytest.mark.parametrize("kind", ["accelerate", "load_model"])
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
BLOCK = "page_size" if "page_size" in transformers.ContinuousBatchingConfig.__dataclass_fields__ else "block_size"
# Beside a GPU, transformers takes padding as a wish for CUDA graphs, even of a model on the CPU.
PADDING = {"q_padding_interval_size": 8, "use_cuda_graph": False}
_folder = tempfile.TemporaryDirectory()


@pytest.fixture(autouse=True)
def without_full_collections(monkeypatch):
    """Every manager makes one as it stops, which would take most of these tests' time."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


def options(new_tokens=4, generation=(), **settings):
    """Blocks have 8 tokens, and a step at most 16, so that prompts are split and share steps with others' decoding."""
    settings = {BLOCK: 8, "num_blocks": 64, "max_batch_tokens": 16, "return_logprobs": True} | settings
    generation = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": -1, **dict(generation)}
    return {
        "generation_config": transformers.GenerationConfig(**generation),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**settings),
    }


def prompt_of(length, seed=0):
    return torch.randint(3, 16, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def error_of(result, reference, name):
    """How far the tokens' log-probabilities are from PEFT's. Unlike the tokens, they allow for rounding."""
    assert result.error is None
    assert len(result.generated_tokens) == len(result.logprobs) > 0
    if name != BASE:
        reference.set_adapter(name)
    with reference.disable_adapter() if name == BASE else contextlib.nullcontext():
        logits = reference(input_ids=torch.tensor([result.prompt_ids + result.generated_tokens])).logits
    expected = logits[0, len(result.prompt_ids) - 1 : -1].log_softmax(-1)
    chosen = expected[range(len(expected)), result.generated_tokens]
    return (chosen - torch.tensor(result.logprobs)).abs().max().item()


def check(results, names, reference=None, device="cpu"):
    reference = reference or by_peft()
    for result, name in zip(results, names, strict=True):
        error, other = (error_of(result, reference, it) for it in (name, "red" if name == BASE else BASE))
        assert error < (1e-3 if device == "cpu" else other / 2), name
        assert other > 0.02


@functools.cache
def by_peft():
    model = serving("peft")
    for name in ("rose", "green"):
        model.load_adapter(folders()[name], name)
    return model


def served(manager, prompt, **keywords):
    manager.add_request(prompt, **keywords)
    return manager.get_result(timeout=PATIENCE)


@functools.cache
def whole_adapters(case):
    """Between them they have every sort of part outside the experts."""
    torch.manual_seed(0)
    model = plain(case)
    experts, router = expert_parameters(model), "router.weight" if case == "gpt_oss" else "gate.weight"
    linear = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    present = [name for name, it in model.named_modules() if isinstance(it, torch.nn.Linear)]
    linear = [name for name in present if name.rpartition(".")[2] in linear]
    configs = {
        "red": {"target_modules": [*linear, "embed_tokens"], "target_parameters": [*experts, f"mlp.{router}"]},
        "dora": {"target_modules": ["o_proj"], "use_dora": True},
        "saved": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "input_layernorm", "k_norm"]},
    }
    for name, config in configs.items():
        config = peft.LoraConfig(r=2, lora_alpha=4, **config)
        model = peft.get_peft_model(model, config, name) if name == "red" else model.add_adapter(name, config) or model
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if any(part in name for part in ("lora_B", "lora_embedding_A", "lora_magnitude", "modules_to_save")):
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(Path(_folder.name) / case, save_embedding_layers=False)
    return model.eval(), {name: Path(_folder.name) / case / name for name in configs}


@pytest.mark.filterwarnings("ignore::UserWarning")
@KINDS
@DEVICES
@pytest.mark.parametrize("case", ["qwen3_moe", "qwen2_moe", "gpt_oss"])
def test_each_request_has_its_own_whole_adapter(kind, device, case):
    reference, adapters = whole_adapters(case)
    dtype = torch.float32 if device == "cpu" else torch.float16
    if kind == "load_model":
        model = moiety.load_model(CASES / case / "model", adapters, device=device, dtype=dtype, progress=False)
    else:
        model = peft.PeftModel.from_pretrained(plain(case, dtype), adapters["red"], "red")
        for name in ("dora", "saved"):
            model.load_adapter(adapters[name], name)
        moiety.accelerate(model, device=device)
    names = ["red", BASE, "dora", "saved", "red", "saved"]
    prompts = [prompt_of(length, length) for length in (21, 3, 1, 17, 5, 2)]
    results = model.generate_batch(prompts, adapter_names=names, **options())
    assert [result.prompt_ids for result in results.values()] == prompts
    check(results.values(), names, reference, device)


@pytest.mark.skipif(BLOCK != "page_size", reason="this transformers cannot batch latent attention")
@KINDS
@pytest.mark.parametrize("padded", [False, True])
def test_latent_attention_expands_each_requests_cache_with_its_own_adapter(kind, padded, tmp_path):
    reference, model = (with_adapters(plain("deepseek_v3"), ["kv_b_proj"]) for _ in range(2))
    if kind == "load_model":
        reference.save_pretrained(tmp_path)
        adapters = {name: tmp_path / name for name in ("red", "blue")}
        model = moiety.load_model(CASES / "deepseek_v3/model", adapters, device="cpu", dtype="float32", progress=False)
    names, settings = ["red", BASE, "blue"], options(**PADDING, kv_padding_interval_size=32)
    model = moiety.accelerate(model) if kind == "accelerate" else model
    with model.continuous_batching_context_manager(**settings) as manager:
        manager.batch_processor.model_runner.pad_inputs = padded
        ids = manager.add_requests([prompt_of(length) for length in (3, 19, 6)], adapter_names=names)
        results = {it.request_id: it for it in (manager.get_result(timeout=PATIENCE) for _ in ids)}
    check(map(results.get, ids), names, reference)


@NEEDS_GPU
@KINDS
@pytest.mark.parametrize("overlapped", [False, True])
def test_captured_steps_serve_any_mix_and_follow_a_replacement(kind, overlapped):
    model, calls = serving(kind, "cuda"), []
    decoder_of(model).norm.register_forward_hook(lambda *_: calls.append(1))
    settings = options(40, use_cuda_graph=True, use_async_batching=overlapped, allow_block_sharing=False)
    with model.continuous_batching_context_manager(**settings, warmup=False) as manager:
        for round, names in enumerate([["red", "blue", BASE], [BASE, "red", "red"], ["blue", "red", "blue"]]):
            if round == 2:
                model.load_adapter(folders()["rose"], "red")
            calls.clear()
            ids = manager.add_requests([prompt_of(4, seed) for seed in range(3)], adapter_names=names)
            results = {it.request_id: it for it in (manager.get_result(timeout=PATIENCE) for _ in ids)}
            names = ["rose" if (round, name) == (2, "red") else name for name in names]
            check(map(results.get, ids), names, device="cuda")
            assert len(calls) < 30


@NEEDS_GPU
@pytest.mark.parametrize("overlapped", [False, True])
def test_the_first_step_is_right_on_a_busy_gpu(overlapped, monkeypatch):
    holder = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs
    clear = holder._reset_static_tensors

    def clear_late(self, full_reset=False):
        if self.device.type == "cuda":
            torch.cuda._sleep(500_000_000 * full_reset)
        clear(self, full_reset)

    monkeypatch.setattr(holder, "_reset_static_tensors", clear_late)
    settings = options(use_cuda_graph=False, use_async_batching=overlapped)
    with serving("load_model", "cuda").continuous_batching_context_manager(**settings, warmup=False) as manager:
        check([served(manager, prompt_of(4), adapter_name="red")], ["red"], device="cuda")


@KINDS
def test_padded_steps_keep_their_adapters_in_one_tensor(kind):
    """As on a GPU with graphs."""
    model, steps = serving(kind), []
    turn = decoder_of(model)._moiety_entry.turn
    with model.continuous_batching_context_manager(**options(**PADDING), warmup=False) as manager:
        served(manager, [1])
        manager.batch_processor.model_runner.pad_inputs = True
        decoder_of(model).norm.register_forward_hook(lambda *_: steps.append(turn.local.step))
        names = ["blue", BASE, None, "blue"]
        check([served(manager, prompt_of(5), adapter_name=name) for name in names], ["blue", BASE, "red", "blue"])
    assert list(dict.fromkeys(step.names for step in steps)) == [("blue",), ("blue", BASE), ("blue", BASE, "red")]
    assert len({step.tokens.data_ptr() for step in steps if len(step.names) > 1}) == 1


@KINDS
@DEVICES
def test_requests_join_a_running_batch_whatever_their_threads_have_chosen(kind, device):
    model, prompt = serving(kind, device), prompt_of(6)
    with model.continuous_batching_context_manager(**options()) as manager:
        manager.add_request(prompt, "long", max_new_tokens=60, streaming=True)
        manager.get_result(timeout=PATIENCE)
        with moiety.exclusive(model):
            elsewhere(manager.add_request, prompt, "blue", adapter_name="blue")
            with model.disable_adapter():
                manager.add_request(prompt, "disabled", adapter_name="blue")
        results = {}
        while len(results) < 3:
            if (result := manager.get_result(timeout=PATIENCE)).is_finished():
                results[result.request_id] = result
    check([results[id] for id in ("long", "blue", "disabled")], ["red", "blue", BASE], device=device)


@KINDS
def test_names_apply_in_a_manager_that_was_made_without_adapters(kind):
    model = serving(kind)
    model.disable_adapters() if kind == "load_model" else model.base_model.disable_adapter_layers()
    with model.continuous_batching_context_manager(**options()) as manager:
        results = [elsewhere(served, manager, [4, 5], adapter_name="blue"), served(manager, [4, 5])]
    check(results, ["blue", BASE])


@KINDS
def test_samples_and_restarted_requests_keep_their_adapter(kind, monkeypatch):
    state, restarts = transformers.generation.continuous_batching.RequestState, []
    restart = state.create_equivalent_initial_request
    monkeypatch.setattr(state, "create_equivalent_initial_request", lambda it: restarts.append(it) or restart(it))
    model, prompts, names = serving(kind), [prompt_of(9), prompt_of(9), prompt_of(7, 1)], ["blue", BASE, "red"]
    settings = options(20, {"do_sample": True, "num_return_sequences": 2, "top_k": 0}, num_blocks=8)
    with model.continuous_batching_context_manager(**settings) as manager:
        name_of = dict(zip(manager.add_requests(prompts, adapter_names=names), names, strict=True))
        results = [manager.get_result(timeout=PATIENCE) for _ in range(6)]
    assert any(it.generated_tokens for it in restarts)
    check(results, [name_of[result.request_id.partition("__")[0]] for result in results])


@KINDS
@DEVICES
def test_a_prefix_is_shared_within_one_version_of_one_adapter(kind, device):
    model, prompt, computed = serving(kind, device), prompt_of(27), []
    decoder_of(model).norm.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].shape[1]))

    def shares(name, expected):
        computed.clear()
        check([served(manager, prompt, adapter_name=name)], [expected], device=device)
        return sum(computed) < len(prompt)

    with model.continuous_batching_context_manager(**options(use_cuda_graph=False)) as manager:
        assert not any(shares(name, name) for name in ("red", "blue", BASE))
        assert all([shares(None, "red"), shares("blue", "blue"), shares(BASE, BASE)])
        model.load_adapter(folders()["rose"], "red")
        assert [shares("red", "rose"), shares(None, "rose")] == [False, True]
        if kind == "load_model":
            assert shares("blue", "blue")
            return
        reds = {name: it for name, it in by_peft().named_parameters() if ".red." in name}
        for name, values in reds.items():
            model.get_parameter(name).data.copy_(values)  # which leaves no trace
        assert [shares("red", "red"), shares("red", "red")] == [False, True]


def test_writes_that_keep_the_sum_of_an_adapters_bits_are_new_versions():
    model = serving("accelerate")
    catalog, factor = PeftCatalog(model, turn_of(model)), decoder_of(model).layers[0].self_attn.o_proj.lora_B["red"]
    factor.weight.data = torch.randn(64, 8)  # doubling 512 floats adds 2**32 to their bits
    versions = [catalog.version("red")]
    for write in (torch.neg, lambda it: 2 * it, lambda it: it.flip(0), lambda it: it.flip(1)):
        factor.weight.data.copy_(write(factor.weight.data))
        versions.append(catalog.version("red"))
    assert len(set(versions)) == len(versions)


@KINDS
def test_a_request_that_saw_two_versions_shares_nothing_afterwards(kind):
    model, prompt = serving(kind), prompt_of(40)
    with model.continuous_batching_context_manager(**options()) as manager:
        served(manager, [1])
        update = manager.batch_processor.update_batch

        def update_and_replace():
            update()
            manager.batch_processor.update_batch = update
            model.load_adapter(folders()["rose"], "red")

        manager.batch_processor.update_batch = update_and_replace
        assert error_of(served(manager, prompt, adapter_name="red"), by_peft(), "rose") > 1e-3
        check([served(manager, prompt, adapter_name="red")], ["rose"])
        model.load_adapter(folders()["red"], "red")
        check([served(manager, prompt, adapter_name="red")], ["red"])


@KINDS
@DEVICES
def test_requests_wait_until_their_adapters_fit(kind, device):
    model = serving(kind, device, **{"max_adapters" if kind == "accelerate" else "max_resident_adapters": 2})
    for name in ("rose", "green"):
        model.load_adapter(folders()[name], name)
    names = ["green", "red", "blue", BASE, "rose", "red", "green"]
    results = model.generate_batch([prompt_of(2)] * len(names), adapter_names=names, **options())
    check(results.values(), names, device=device)


@pytest.mark.filterwarnings("ignore:Adapter red was active")
@KINDS
def test_a_deleted_adapter_ends_its_own_requests_alone(kind):
    model = serving(kind)
    with model.continuous_batching_context_manager(**options(30)) as manager:
        for name in ("red", "blue", None):
            manager.add_request([4, 5], str(name), adapter_name=name, streaming=name == "red")
        manager.get_result(timeout=PATIENCE)
        model.delete_adapter("red")
        results = {}
        while len(results) < 3:
            if (result := manager.get_result(timeout=PATIENCE)).error or result.is_finished():
                results[result.request_id] = result
        check([results["blue"], served(manager, [4], adapter_name="blue")], ["blue", "blue"])
    assert "'red'" in results["red"].error
    assert "'red', was deleted" in results["None"].error


@KINDS
def test_bad_names_are_refused_at_once(kind):
    model = serving(kind)
    manager = model.init_continuous_batching(**options())
    for attempt, message in [
        (lambda: model.generate_batch([[1]], adapter_names=["green"], **options()), "adapter_names: .*'green'"),
        (lambda: model.generate_batch([[1]], adapter_names=["red", "red"], **options()), "each of 1 sequences"),
        (lambda: model.generate_batch([[1]] * 3, adapter_names="red", **options()), "expected a list"),
        (lambda: model.generate_batch([[1]], adapter_name="red", **options()), "takes adapter_names"),
        (lambda: manager.add_requests([[1], [2]], adapter_names=["red", None]), "name for each request"),
        (lambda: manager.add_request([1], adapter_name="green"), "adapter_name: .*'green'"),
        (lambda: manager.add_request([1], adapter_names=["red"]), "takes one adapter_name"),
    ]:
        with pytest.raises(moiety.InvalidArgumentError, match=message):
            attempt()
    assert manager.input_queue.empty()
    if kind == "accelerate":
        model.merge_adapter()
        with pytest.raises(moiety.InvalidArgumentError, match="merged"):
            model.generate_batch([[1]], adapter_names=["blue"], **options())
