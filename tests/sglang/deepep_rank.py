"""One of two ranks of a `DeepEPMoE` with adapters, over a stand-in for DeepEP. test_ranks.py runs both in step."""

import contextlib
import functools
import os
from types import SimpleNamespace
from unittest import mock

import deep_ep_stand_in
import on_the_cpu
import pytest
import sglang_model
import torch
from conftest import DEVICE
from deep_ep_stand_in import Buffer
from from_checkpoint import CHECKPOINTS, FromCheckpoint
from scene import ADAPTERS, Scene
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import dp_attention
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.moe.ep_moe import layer as ep_moe
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.layers.moe.utils import MoeRunnerBackend, initialize_moe_config
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_flags, get_parallel, publish
from sglang.srt.server_args import ServerArgs

import moiety

RANK, CAPACITY = int(os.environ["RANK"]), 6
layouts = pytest.mark.parametrize("data_parallel", [False, True], ids=["one_batch", "data_parallel"])
modes = pytest.mark.parametrize("mode", ["low_latency", "within_a_node", "across_nodes"])


def make_layer(experts, hidden, width, layer_id, top_k, **options):
    return ep_moe.DeepEPMoE(experts, top_k, hidden, width, layer_id, **options)


@pytest.fixture(scope="session", autouse=True)
def scheduler_process():
    torch.set_grad_enabled(False)
    os.environ.update(MOIETY_SGLANG="1", SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=str(CAPACITY))
    load_plugins()
    deep_ep_stand_in.install()
    on_the_cpu.use_gloo_alone()
    ep_moe.deep_gemm_wrapper = deepep.deep_gemm_wrapper
    sglang_model.FusedMoE = make_layer
    sglang_model.LoRARef = lambda *names: LoRARef(*names[:3], pinned=True)  # as data-parallel attention demands
    backends = {"moe_runner_backend": "deep_gemm", "moe_a2a_backend": "deepep"}
    arguments = ServerArgs(model_path="dummy", device=DEVICE, tp_size=2, ep_size=2, **backends)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=RANK, gpu_id=0))
    initialize_moe_config()
    parallel_state.init_distributed_environment(2, RANK, os.environ["STORE"], local_rank=0, backend="gloo")
    parallel_state.initialize_model_parallel(backend="gloo")


def gather(tensor):
    return torch.cat(get_parallel().tp_group.all_gather_object(tensor.cpu())).to(DEVICE)


class Ranks(Scene):
    """Both ranks know the whole batch and all weights, for the reference. Their pools' slots differ."""

    def __init__(self, mode, format):
        if format in CHECKPOINTS:  # each rank's loader takes its own experts
            super().__init__(format, torch.bfloat16, kind=FromCheckpoint)
        else:
            torch.manual_seed(RANK)
            super().__init__(format, torch.bfloat16)
            self.model.gate_up, self.model.down = gather(self.model.gate_up), gather(self.model.down)
        torch.manual_seed(2)
        self.mode, self.data_parallel = mode, get_parallel().attn_dp_enabled
        self.model.enable_lora(slots=4, rank=16)
        for name, (rank, scale) in ADAPTERS.items():
            self.add_adapter(name, rank, scale)
        for name in sorted(ADAPTERS, reverse=RANK == 1):
            self.model.adapters.fetch_new_loras({name})
        self.model.finish_loading()

    def step(self, *requests_by_rank):
        """A request is an adapter and a number of tokens. Without data-parallel attention all are in one batch."""
        everyone = [request for requests in requests_by_rank for request in requests]
        self.names = [name for name, tokens in everyone for _ in range(tokens)]
        if self.data_parallel:
            requests, shares = requests_by_rank[RANK], [sum(n for _, n in each) for each in requests_by_rank]
        else:
            requests, shares = everyone, [-(-len(self.names) // 2)] * 2  # SGLang pads the batch
        self.x, self.ids, self.weights = (
            each.new_empty(sum(shares), each.shape[1]) for each in (self.x, self.ids, self.weights)
        )
        self.draw_batch()
        # Values that a dispatch in FP8 does not round, so that the reference need not.
        self.x.copy_((self.x.clamp(-3.5, 3.5) * 128).to(torch.float8_e4m3fn).float() / 128)
        self.x[:, ::128] = 3.5
        self.mine = [each.split(shares)[RANK] for each in (self.x, self.ids, self.weights)]

        lengths = [tokens for _, tokens in requests]
        mode = ForwardMode.EXTEND if any(tokens > 1 for tokens in lengths) else ForwardMode.DECODE
        batch = SimpleNamespace(
            lora_ids=[name for name, _ in requests],
            batch_size=len(requests),
            forward_mode=mode if requests else ForwardMode.IDLE,
            extend_num_tokens=sum(lengths),
            extend_seq_lens_cpu=lengths,
            extend_seq_lens=torch.tensor(lengths, dtype=torch.int32, device=DEVICE),
            **dict.fromkeys(("return_logprob", "is_prefill_only", "global_num_tokens_cpu")),
        )
        self.model.adapters.prepare_lora_batch(batch)
        dp_attention.set_dp_buffer_len(sum(shares), shares[RANK] if self.data_parallel else sum(shares), False)
        dp_attention.set_is_extend_in_batch(self.mode != "low_latency")

    def run(self):
        return self.model(*self.mine)


@pytest.fixture
def start(monkeypatch):
    with contextlib.ExitStack() as stack:

        def start(mode, data_parallel=True, format="plain"):
            if data_parallel:
                sizes = {"attn_dp_size": 2, "attn_dp_rank": RANK, "attn_tp_size": 1, "attn_tp_rank": 0}
                alone = get_parallel().moe_tp_group
                stack.enter_context(get_parallel().override(attn_dp_enabled=True, attn_tp_group=alone, **sizes))
            monkeypatch.setattr(Buffer, "across_nodes", mode == "across_nodes")
            return Ranks(mode, format)

        yield start


STEPS = [
    ([("b", 2), (None, 1), ("a", 1)], [("a", 2), ("b", 1)]),
    ([("a", 1), ("b", 1), (None, 1)], []),  # an idle rank, or else a padded batch
    ([], [("b", 1)]),
    ([(None, 1)], [(None, 1), (None, 1)]),  # nothing may be left of the last step's adapters
]


@modes
@layouts
@pytest.mark.parametrize("format", ["plain", "fp8"])
def test_each_token_gets_its_adapter(start, log, mode, data_parallel, format):
    ranks = start(mode, data_parallel, format)
    large = [] if mode == "low_latency" else [([("a", 3), ("b", 2 * CAPACITY)], [("a", 2)])]
    for step in large + STEPS:
        ranks.step(*step)
        ranks.check(gather(ranks.run()))
    assert sum("each row came from the token" in message for message in log()) == 1
    assert not any("leaves experts" in message for message in log())


@pytest.mark.parametrize("format", ["plain", "ct_int4"])
def test_rows_stay_in_16_bits_under_the_triton_runner(start, monkeypatch, format):
    monkeypatch.setattr(get_flags().moe, "runner_backend", MoeRunnerBackend.TRITON)
    ranks = start("low_latency", format=format)
    ranks.step(*STEPS[0])
    with mock.patch.object(deep_ep_stand_in, "to_fp8", side_effect=AssertionError):
        ranks.check(gather(ranks.run()))


@layouts
def test_a_graph_follows_later_steps(start, data_parallel):
    """On the CPU a graph's place is taken by the tensors that the first call read."""
    ranks = start("low_latency", data_parallel)
    ranks.step([(None, 3)], [(None, 3)])
    ranks.run()
    inputs, step = [each.clone() for each in ranks.mine], ranks.model.adapters.moiety
    captured = {"slots": step.slots, "lora_ranks": step.lora_ranks, "stride": mock.Mock(return_value=step.stride(3))}
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = ranks.model(*inputs)
    ranks.step([("a", 3 * CAPACITY)], [])  # too large for the fixed buffer
    ranks.step([("b", 1), (None, 1), ("a", 1)], [("a", 1), ("b", 1), ("b", 1)])
    if DEVICE == "cuda":
        ranks.run()  # brings the other rank's rows to the stand-in
        for each, values in zip(inputs, ranks.mine, strict=True):
            each.copy_(values)
        graph.replay()
    else:
        with mock.patch.multiple(type(step), **captured):
            output = ranks.run()
    ranks.check(gather(output))


def swap_halves(handle):
    return handle[0], handle[1] >> 32 | handle[1] << 32, *handle[2:]


OTHER_LAYOUTS = {
    "ranges_of_other_ranks": ("low_latency", lambda handle: (handle[0], handle[1].flip(1), *handle[2:])),
    "ranges_with_the_start_first": ("low_latency", swap_halves),
    "tokens_from_one": ("low_latency", lambda handle: (handle[0] + 1, *handle[1:])),
    "a_longer_handle": ("low_latency", lambda handle: (*handle, None)),
    "prefix_sums_by_row": ("within_a_node", lambda handle: (handle[0].T, *handle[1:])),
    "on_one_rank_only": ("within_a_node", lambda handle: (*handle[:3], handle[3].roll(RANK), *handle[4:])),
    "other_tokens": ("across_nodes", lambda handle: (handle[0].flip(0), *handle[1:])),
}


def change_handles(monkeypatch, mode, change, after_calls=0):
    name, place = ("low_latency_dispatch", 2) if mode == "low_latency" else ("dispatch", 4)
    original, calls = getattr(Buffer, name), iter(range(1000))

    @functools.wraps(original)
    def dispatch(*args, **options):
        result = list(original(*args, **options))
        if result[place] is not None and next(calls) >= after_calls:
            result[place] = change(result[place])
        return result

    monkeypatch.setattr(Buffer, name, dispatch)


@pytest.mark.parametrize("name", OTHER_LAYOUTS)
def test_another_layout_is_caught_though_the_first_tokens_are_all_alike(start, monkeypatch, name):
    ranks = start(OTHER_LAYOUTS[name][0])
    change_handles(monkeypatch, *OTHER_LAYOUTS[name])
    ranks.step([(None, 2)], [(None, 2)])
    ranks.x.fill_(1)
    with pytest.raises(moiety.UnsupportedError, match=r"another layout|does not know this DeepEP's handle"):
        ranks.run()


@pytest.mark.parametrize("format", ["plain", "fp8"])
def test_the_first_batch_is_checked_too(start, monkeypatch, format):
    ranks = start("low_latency", format=format)
    change_handles(monkeypatch, *OTHER_LAYOUTS["ranges_of_other_ranks"], after_calls=1)
    ranks.step([("a", 3)], [("b", 3)])
    with pytest.raises(moiety.UnsupportedError, match="another layout"):
        ranks.run()


def test_a_model_that_sends_the_whole_batch_from_each_rank_is_refused(start):
    ranks = start("low_latency", data_parallel=False)
    ranks.step(*STEPS[0])
    with pytest.raises(moiety.UnsupportedError, match="sends 8 of a batch's 8 tokens"):
        ranks.model(ranks.x, ranks.ids, ranks.weights)


def test_a_layer_that_moiety_cannot_run_is_an_error(start):
    ranks = start("low_latency")
    ranks.step(*STEPS[0])
    ranks.model.experts._lora_runner.set_overlap_args(mock.sentinel.signals, {})
    with pytest.raises(moiety.UnsupportedError, match=r"single-batch overlap.*SGLang itself cannot apply adapters"):
        ranks.run()


def test_adapters_on_a_shared_expert_need_data_parallel_attention():
    model = Scene(dtype=torch.bfloat16).model
    model.model.layers[0].mlp.shared_expert = torch.nn.ModuleDict({"down_proj": ReplicatedLinear(128, 256)})
    with pytest.raises(moiety.UnsupportedError, match="shared expert or a router, unless --attn-dp-size"):
        model.enable_lora(slots=2, rank=8)
