"""`generate` with its decode step replayed, against the same model with transformers' own loop."""

import copy

import pytest
import torch
import transformers
from helpers import NEEDS_GPU
from models import BASE, NAMES, assert_close, assert_differ, batch, forcing, plain
from replays import stand_in_for_graphs
from tenants import PATIENCE, decoder_of, elsewhere, folders, serving, start

import moiety
from moiety._transformers.turns.adoption import turn_of
from moiety._transformers.turns.decoding import cache, graphs

pytestmark = pytest.mark.filterwarnings("ignore::moiety.AssumptionWarning", "ignore:Adapter .* was active")
KINDS = pytest.mark.parametrize("kind", ["accelerate", "load_model"])
OPTIONS = {"max_new_tokens": 8, "pad_token_id": 0, "eos_token_id": None, "output_logits": True}
WINDOWS = {"gpt_oss": {"sliding_window": 4}}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture
def captures(monkeypatch, device):
    return stand_in_for_graphs(monkeypatch, device)


def generate(model, rows=4, **options):
    torch.manual_seed(0)
    inputs = {name: tensor[:rows] for name, tensor in batch(model.device).items()}
    return model.generate(**{**inputs, **OPTIONS, "return_dict_in_generate": True, **options})


def assert_same(first, second):
    assert torch.equal(first.sequences, second.sequences)
    assert_close(torch.stack(first.logits), torch.stack(second.logits), 0.05 if first.sequences.is_cuda else 2e-4)


def assert_replays(model, **options):
    expected = generate(model, **options, cuda_graphs=False)
    if model.device.type == "cuda":  # in bf16, another length of the cache may tip a close choice
        options["logits_processor"] = [forcing(expected.sequences)]
    result = generate(model, **options)
    assert moiety.why_not_captured(model) is None
    assert_same(result, expected)
    return torch.stack(result.logits)


@KINDS
def test_one_graph_serves_any_names_and_follows_swaps(kind, device, captures):
    model = serving(kind, device)
    first = assert_replays(model, adapter_names=NAMES)
    assert_differ(assert_replays(model, adapter_names=NAMES[::-1]), first)
    assert_replays(model)
    model.load_adapter(folders()["rose"], "red")
    assert_differ(assert_replays(model, adapter_names=NAMES), first)
    model.load_adapter(folders()["green"], "green")
    model.delete_adapter("blue")
    with torch.inference_mode():
        assert_replays(model, adapter_names=["green", "red", BASE, "green"])
    assert len(captures) == 1
    with model.disable_adapter():
        assert_replays(model)


def test_any_write_to_an_accelerated_model_is_followed(device, captures):
    model = serving("accelerate", device)
    before = assert_replays(model)
    attention = decoder_of(model).layers[0].self_attn
    for write, count in [
        (lambda: attention.o_proj.lora_B["red"].weight.data.neg_(), 1),
        (lambda: attention.o_proj.scaling.update(red=-9), 1),
        (lambda: setattr(attention.v_proj.weight, "data", -attention.v_proj.weight), 2),
        (lambda: setattr(attention, "scaling", 5.0), 3),
    ]:
        write()
        assert_differ(after := assert_replays(model), before)
        assert len(captures) == count
        before = after


def test_a_tensor_that_is_a_plain_attribute_counts_if_the_step_reads_it(device, captures):
    """Vision models get new `rope_deltas` in each call."""
    model = serving("accelerate", device)
    norm, earlier = decoder_of(model).norm, []
    norm.__class__ = type("Scaling", (type(norm),), {"forward": lambda self, x: x * self.gain})
    norm.unread = torch.zeros(1, device=device)
    for name, value, count in [("gain", 1, 1), ("unread", 2, 1), ("gain", -1, 2)]:
        earlier.append(torch.full((64,), value, dtype=model.dtype, device=device))
        setattr(norm, name, earlier[-1])
        assert_replays(model)
        assert len(captures) == count


class Streamer(list):
    def __init__(self, after=lambda count: None):
        self._after = after

    def put(self, tokens):
        self.append(tokens.tolist())
        self._after(len(self))

    def end(self):
        self.append("end")


@KINDS
def test_sampling_ends_streams_and_leaves_its_cache_as_transformers_does(kind, monkeypatch):
    stand_in_for_graphs(monkeypatch)
    model, results = serving(kind), []
    options = {"do_sample": True, "top_p": 0.9, "temperature": 2.0, "repetition_penalty": 1.2, "max_new_tokens": 60}
    options |= {"adapter_names": NAMES, "output_scores": True}
    ends = generate(model, **options).sequences[range(4), [7, 9, 12, 8]].tolist()
    for replays in (False, True):
        streamer = Streamer()
        result = generate(model, **options, eos_token_id=ends, streamer=streamer, cuda_graphs=replays)
        layer = next(it for it in result.values() if isinstance(it, transformers.Cache)).layers[1]
        results.append((result, layer.values[:, :, 2:], (streamer, len(result.scores), torch.rand(1).item())))
    assert moiety.why_not_captured(model) is None
    assert 6 < result.sequences.shape[1] <= 13
    for same, first, second in zip((assert_same, assert_close), *results, strict=False):
        same(first, second)
    assert results[0][2] == results[1][2]


@pytest.mark.parametrize("case", ["lfm2_moe", "gpt_oss"])
def test_a_long_answer_moves_to_longer_caches(case, device, captures, monkeypatch):
    monkeypatch.setattr(cache, "_SHORTEST", 8)
    monkeypatch.setattr(cache, "_HEADROOM", 2)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = moiety.accelerate(plain(case, dtype, **WINDOWS.get(case, {})).to(device))
    for _ in range(2):
        assert_replays(model, max_new_tokens=16)
        assert len(captures) == 4  # of 8, 12, 16 and 24 tokens


@pytest.mark.parametrize("case", ["lfm2_moe", "gpt_oss"])
def test_a_conversation_goes_on_from_the_users_cache(case, monkeypatch):
    stand_in_for_graphs(monkeypatch)
    model, results = moiety.accelerate(plain(case, **WINDOWS.get(case, {}))), []
    end = generate(model, 1).sequences[0, 9].item()  # so that a step may have been launched ahead
    for replays in (False, True):
        options = {"past_key_values": transformers.DynamicCache(config=model.config), "cuda_graphs": replays}
        ids = generate(model, 1, **options, eos_token_id=end, return_dict_in_generate=False, output_logits=False)
        results.append(generate(model, input_ids=ids, attention_mask=torch.ones_like(ids), **options))
    assert moiety.why_not_captured(model) is None
    assert_same(*results)


def test_nan_does_not_stay_in_the_cache(device, captures):
    model = serving("accelerate", device)
    decoder_of(model).layers[0].self_attn.q_proj.lora_B["blue"].weight.data.fill_(torch.nan)
    decoder_of(model).layers[0].self_attn.o_proj.lora_B["blue"].weight.data.fill_(torch.nan)
    assert generate(model, adapter_names=["blue"] * 4).logits[-1].isnan().all()
    assert_replays(model)
    assert len(captures) == 1


@KINDS
@pytest.mark.parametrize("callback", ["swap", "generate"])
def test_a_callback_may_change_or_call_the_model(kind, callback, monkeypatch):
    stand_in_for_graphs(monkeypatch)
    results = []
    for replays in (False, True):
        model = serving(kind, cuda_graphs=replays)

        def after(count, model=model):
            if count == 4:
                model.load_adapter(folders()["rose"], "red") if callback == "swap" else generate(model)

        results.append(generate(model, streamer=Streamer(after)))
    assert "a callback" in moiety.why_not_captured(model)
    assert_same(*results)


def test_few_graphs_are_kept_and_only_small_ones(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    captures, model = stand_in_for_graphs(monkeypatch), serving("load_model")
    for rows, count in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)]:
        generate(model, rows)
        assert len(captures) == count
    one_row = min(step.cache.bytes for step in turn_of(model).graphs._steps.values())
    captures = stand_in_for_graphs(monkeypatch, memory=2 * one_row * graphs.SHARE_OF_MEMORY)
    model = serving("load_model")
    for rows, count in [(2, 1), (3, 2), (3, 3), (2, 3), (1, 4), (2, 5)]:
        generate(model, rows)
        assert len(captures) == count


def test_the_user_can_ask_why(device, captures):
    model = serving("accelerate", device)
    for options, reason in [
        ({"num_beams": 2}, "beam_search"),
        ({"max_new_tokens": 3}, "fewer than 8"),
        ({"use_cache": False}, "without a cache"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"cuda_graphs": False}, "is off"),
    ]:
        generate(model, **options)
        assert reason in moiety.why_not_captured(model)
    assert "has not called" in elsewhere(moiety.why_not_captured, model)
    with moiety.record_routing(model):
        generate(model)
    assert "routing" in moiety.why_not_captured(model)
    calls = []
    with decoder_of(model).norm.register_forward_hook(lambda *_: calls.append(None)):
        generate(model)
    assert (len(calls), moiety.why_not_captured(model)) == (8, "its Qwen3MoeRMSNorm has a hook")
    generate(hooked := serving("load_model", device, after_down=lambda *_: None))
    assert moiety.why_not_captured(hooked) == "its layers have a hook"
    assert not captures
    assert_replays(model)
    assert_replays(copy.deepcopy(model))


def test_a_step_that_waits_for_the_device_runs_as_before(device, captures):
    model = serving("accelerate", device)
    norm = decoder_of(model).norm
    norm.__class__ = type("Waiting", (type(norm),), {"forward": lambda self, x: x * (x.abs().sum().item() > 0)})
    expected = generate(model, cuda_graphs=False)
    for _ in range(2):
        assert_same(generate(model), expected)
        assert "the host takes part in it" in moiety.why_not_captured(model)
    assert not captures


@NEEDS_GPU
@KINDS
def test_cuda_greedy_tokens_are_those_of_plain_steps(kind):
    model = serving(kind, "cuda")
    plain_steps, replayed = (generate(model, adapter_names=NAMES, cuda_graphs=it).sequences for it in (False, True))
    assert moiety.why_not_captured(model) is None
    assert torch.equal(replayed, plain_steps)


@NEEDS_GPU
def test_cuda_graphs_outlive_torchs_cublas_workspaces():
    """`torch.compile` frees them as here. The products must be long, so that cuBLAS splits them."""
    sizes = {"hidden_size": 4096, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 64}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, num_experts=8, moe_intermediate_size=64, **sizes)
    with torch.device("cuda"):
        model = moiety.accelerate(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval())
    before = assert_replays(model)

    def memory_of_second_stream():
        stream = turn_of(model).graphs.streams.second.cuda_stream
        return {it["address"] for it in torch.cuda.memory_snapshot() if it["stream"] == stream}

    torch.cuda.empty_cache()
    held = memory_of_second_stream()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert memory_of_second_stream() == held
    assert torch.equal(assert_replays(model), before)


@NEEDS_GPU
def test_cuda_models_on_several_threads_capture_and_sample_at_once():
    def serve(model):
        with torch.cuda.stream(torch.cuda.Stream()):
            for rows in (1, 2, 3, 4):
                model.generate(**{name: it[:rows] for name, it in batch("cuda").items()}, **OPTIONS, do_sample=True)
                assert moiety.why_not_captured(model) is None

    models = [serving(kind, "cuda") for kind in ("accelerate", "load_model", "load_model")]
    for call in [start(serve, model) for model in models]:
        call.result(PATIENCE)
