"""DeepEP's two formats, in SGLang's classes and under its DeepGEMM runner. DeepEP itself needs several GPUs."""

from unittest import mock

import pytest
import torch
from conftest import DEVICE
from scene import Scene, falls_back, token_error
from sglang.srt.layers.moe.moe_runner.deep_gemm import DeepGemmMoeQuantInfo
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher import deepep, mooncake, moriep, pplx
from sglang.srt.layers.moe.utils import MoeRunnerBackend

import moiety

CAPACITY = 6
formats = pytest.mark.parametrize("format", ["plain", "fp8"])


class Rank(Scene):
    """The model applies the scaling factor after the combine, so it must not show here."""

    def __init__(self, format, tokens):
        super().__init__(format, torch.bfloat16, tokens=tokens, routed_scaling_factor=2.5)
        layer = self.model.layer
        self.runner = MoeRunner(MoeRunnerBackend.DEEP_GEMM, self.config)
        self.sent, self.scales = self.x, None
        self.info = DeepGemmMoeQuantInfo(layer.w13_weight, layer.w2_weight, use_fp8=True)
        if format == "fp8":
            self.info = layer.quant_method.get_deep_gemm_quant_info(layer)
            self.sent, self.scales = self.x.to(torch.float8_e4m3fn), torch.rand(tokens, 2, device=DEVICE) + 0.5
            self.x = self.sent.float() * self.scales.repeat_interleave(128, dim=1)

    def rows(self):
        return deepep.DeepEPNormalDispatchOutput(self.sent, self.scales, self.ids.long(), self.weights, [128] * 4)

    def slabs(self, counts, kind=deepep.DeepEPLLDispatchOutput):
        scales = None if self.scales is None else self.scales.view(4, CAPACITY, 2).mT.contiguous().mT
        return kind(self.sent.view(4, CAPACITY, -1), scales, mock.sentinel.ids, mock.sentinel.weights, counts, 2)

    def check_slabs(self, output, counts):
        assert (output.shape, output.dtype) == ((4, CAPACITY, 256), torch.bfloat16)
        for expert, count in enumerate(counts.tolist()):
            for row in range(count):
                expected = self.expert(self.x[expert * CAPACITY + row].float(), expert)
                assert token_error(output[expert, row], expected) < self.tolerance


@formats
def test_rows_with_local_ids(format):
    rank = Rank(format, tokens=7)
    rank.ids[::2, 1] = -1
    batch = rank.rows()
    result = rank.runner.run(batch, rank.info)
    assert type(result) is deepep.DeepEPNormalCombineInput
    assert result.topk_ids is batch.topk_ids
    assert result.hidden_states.dtype == torch.bfloat16
    assert token_error(result.hidden_states, rank.expected() / 2.5) < rank.tolerance


@formats
def test_a_rank_that_received_nothing(format):
    rank = Rank(format, tokens=0)
    assert rank.runner.run(rank.rows(), rank.info).hidden_states.shape == (0, 256)


@formats
@pytest.mark.parametrize(
    "kind", [deepep.DeepEPLLDispatchOutput, mooncake.MooncakeDispatchOutput, pplx.PplxDispatchOutput]
)
def test_masked_slabs(format, kind):
    rank = Rank(format, tokens=4 * CAPACITY)
    counts = torch.tensor([CAPACITY, 0, 1, 3], dtype=torch.int32, device=DEVICE)
    rank.sent.view(torch.uint8)[CAPACITY : 2 * CAPACITY] = 0xFF  # NaN, in rows that are not in use
    result = rank.runner.run(rank.slabs(counts, kind), rank.info)
    assert type(result) is deepep.DeepEPLLCombineInput
    assert (result.topk_ids, result.topk_weights) == (mock.sentinel.ids, mock.sentinel.weights)
    rank.check_slabs(result.hidden_states, counts)


@pytest.mark.skipif(DEVICE == "cpu", reason="no GPU that this build can use")
@formats
def test_a_graph_follows_the_counts(format):
    rank = Rank(format, tokens=4 * CAPACITY)
    counts = torch.zeros(4, dtype=torch.int32, device=DEVICE)
    batch, graph = rank.slabs(counts), torch.cuda.CUDAGraph()
    rank.runner.run(batch, rank.info)
    with torch.cuda.graph(graph):
        output = rank.runner.run(batch, rank.info).hidden_states
    counts.copy_(torch.tensor([2, CAPACITY, 0, 1]))
    graph.replay()
    rank.check_slabs(output, counts)


def test_rows_whose_adapters_are_unknown_are_not_left_to_sglang():
    rank = Rank("plain", tokens=4 * CAPACITY).with_adapters()
    wrapper = rank.model.experts
    for batch in (rank.rows(), rank.slabs(None)):
        with pytest.raises(moiety.UnsupportedError, match="does not carry adapter ids"):
            wrapper._lora_runner.run(batch, wrapper._quant_info, wrapper._get_lora_info())


def test_leaves_moris_rows_that_have_deepeps_tag(log):
    rank = Rank("plain", tokens=1)
    kind = moriep.MoriEPLLDispatchOutput
    assert falls_back(rank.runner, kind(*[None] * len(kind._fields)), rank.info)
    assert "MoriEPLLDispatchOutput" in log()[0]
