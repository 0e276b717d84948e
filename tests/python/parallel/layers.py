"""A rank's layer, and its check against the outputs of transformers and PEFT."""

import functools
import inspect

import numpy as np
import pytest
import torch
from helpers import TOLERANCE, Case, token_error
from ranks import on_every_rank

import moiety

OWN_TOKENS = ["all_gather", "all_to_all", "low_latency", "auto"]
DISPATCHERS = ["standard", *OWN_TOKENS]
# Shared experts with and without a gate, biases, weights on the input, a latent layer, odd sizes, a router's adapter.
FAMILIES = ["deepseek_v3", "qwen3_next_sharded", "gpt_oss", "llama4", "nemotron_h_latent", "olmoe", "glm4_moe"]
FORMATS = ["quant_gptq4_act_order_asym", "quant_ct_fp8_channel", "quant_nvfp4_modelopt", "quant_mxfp4_gpt_oss"]
Case = functools.cache(Case)


def load(me, case, tensor_ranks=1, **options):
    options = {"threads": 1, "max_adapters": 8, "max_rank": 8, **me.grid(tensor_ranks), **options}
    return case.load("auto", device=me.device, **options)


def alone(me, case, **options):
    return case.load("auto", device=me.device, threads=1, **options)


def share_of(me, tokens, dispatcher="all_to_all"):
    """All tokens for "standard". Otherwise uneven shares, and with over two ranks none for rank 1."""
    if dispatcher == "standard":
        return slice(None)
    ends = np.cumsum([0, 5, 0, 2, 3][: me.size + 1] if me.size > 2 else [0, 5, 2])
    return slice(*ends[me.rank : me.rank + 2] * tokens // ends[-1])


def some_cases(me, names):
    """Two ranks take all. Three and four, which are slow on two cores, take half each."""
    return map(Case, names if me.size == 2 else names[me.size % 2 :: 2])


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert tuple(actual.shape) == tuple(expected.shape)
    error = token_error(actual, expected) if len(expected) else 0
    assert error <= tolerance, error


def check(me, case, layer, dispatcher):
    mine = share_of(me, len(case.x), dispatcher)
    assert_close(layer(me.tensor(case.x[mine]), me.tensor(case.ids[mine])), case.output[mine])
    assert not layer.take_faults()


def capacity_for(dispatcher):
    return 60 if dispatcher in ("low_latency", "auto") else 0


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph


class Pace:
    """Whether a call learns the ranks' verdict before it goes on, or is `queued` behind it as on a GPU with NCCL.

    A CPU's ranks can be told to do the second too, so that all but the GPU's kernels and NCCL is tested without one.
    """

    def __init__(self, me, pretends=False):
        self._me, self._pretends = me, pretends
        self.queued = pretends or torch.distributed.get_backend(me.group) == "nccl"

    def groups(self, tensor_ranks=1, own=False):
        """Options for `load`. With `own` the communicators are new, for a test that is to end them."""
        groups = self._me.grid(tensor_ranks)
        return {name: self._communicator(group) for name, group in groups.items()} if own or self._pretends else groups

    def _communicator(self, group):
        communicator = moiety.Communicator(group, self._me.device, timeout=30)
        if self._pretends:
            transport = moiety._communicator._TorchTransport(group, "cpu", True, 30)
            communicator._native = moiety._native.Communicator.over(transport, group.rank(), group.size(), "cpu", False)
        return communicator

    def refuses(self, layer, message, call, /, *arguments, waits=False, **options):
        """The call raises; or its output is NaN, and `layer` raises later."""
        refusal = pytest.raises(moiety.InvalidArgumentError, match=f"the ranks differ.*{message}")
        if waits or not self.queued:
            with refusal:
                call(*arguments, **options)
            return
        assert call(*arguments, **options).isnan().all()
        with refusal:
            layer.take_faults()


def on_both_paces(body):
    """As `on_every_rank`, for a body whose second argument is a `Pace`."""
    parameters = [value for name, value in inspect.signature(body).parameters.items() if name != "pace"]

    def on_rank(me, **arguments):
        for pretends in [False] if me.on_gpu else [False, True]:
            body(me, Pace(me, pretends), **arguments)

    functools.update_wrapper(on_rank, body)
    on_rank.__signature__ = inspect.Signature(parameters)  # pytest takes its fixtures from this
    return on_every_rank(on_rank)
