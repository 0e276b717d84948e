"""CUDA graphs of whole models follow their adapters and weights, or refuse to replay.

Without a GPU a stand-in for the graph collects the model's guards and runs them, so only the refusals are tested.
"""

import concurrent.futures
import contextlib

import peft
import pytest
import torch
from helpers import NEEDS_GPU, token_error
from models import plain, with_adapters
from safetensors.torch import load_file
from tenants import PATIENCE, decoder_of, folders, serving, start

import moiety
from moiety import _graphs

pytestmark = pytest.mark.filterwarnings("ignore::moiety.AssumptionWarning", "ignore:Adapter .* was active")
BOTH_KINDS = pytest.mark.parametrize("kind", ["accelerate", "load_model"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    with torch.no_grad():
        yield request.param


class Captured:
    """Attention's and the experts' outputs in every layer, with the adapter that is active now."""

    def __init__(self, model, parts=("self_attn.q_proj", "mlp"), compile=False):
        modules = [layer.get_submodule(part) for layer in decoder_of(model).layers for part in parts]
        x = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)

        def run(x):
            return torch.cat([module(x) for module in modules], -1)

        step = torch.compile(run, fullgraph=True, backend="eager") if compile else run
        self.eager = lambda: run(x)
        self.first = step(x)
        if x.is_cuda:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._output = step(x)
            return
        self._graph, self._ties = None, _graphs._Ties()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_graphs, "_current_capture", lambda: 1)
            patch.setattr(_graphs, "_ties_of", lambda _: self._ties)
            step(x)

    def replay(self):
        if self._graph is not None:
            self._graph.replay()
            return self._output.clone()
        with contextlib.ExitStack() as guarded:
            for guard in self._ties.guards.values():
                guarded.enter_context(guard())
        return None

    def assert_gives(self, expected):
        """`expected` is called after the replay, so that no plain call brings anything up to date for it."""
        output = self.replay()
        assert output is None or token_error(output, expected()) < 0.01

    def assert_follows(self):
        self.assert_gives(self.eager)
        assert token_error(self.eager(), self.first) > 0.05

    def assert_refuses(self, cause):
        for _ in range(2):
            with pytest.raises(moiety.InvalidArgumentError, match=cause):
                self.replay()


def factors(model, where=""):
    return [value for name, value in model.named_parameters() if "lora_B.red" in name and where in name]


@BOTH_KINDS
def test_a_replacement_reaches_the_graph(kind, device):
    model = serving(kind, device)
    graph = Captured(model)
    model.load_adapter(folders()["rose"], "red")
    graph.assert_follows()


@BOTH_KINDS
def test_a_graph_keeps_its_adapter_whatever_happens_to_others(kind, device):
    model = serving(kind, device)
    graph = Captured(model)
    model.load_adapter(folders()["green"], "green")
    model.set_adapter("green")
    model.delete_adapter("blue")
    graph.eager()
    graph.assert_gives(lambda: graph.first)
    model.delete_adapter("green")
    graph.assert_gives(lambda: graph.first)


@BOTH_KINDS
@pytest.mark.parametrize("part", ["self_attn.q_proj", "mlp"])
@pytest.mark.parametrize("name", ["red", "rose"])
def test_a_deleted_adapters_graph_never_runs_another(kind, device, part, name):
    model = serving(kind, device)
    graph = Captured(model, [part])
    model.delete_adapter("red")
    model.load_adapter(folders()["rose"], name)
    model.set_adapter(name)
    graph.assert_refuses("red.* was deleted")
    graph.eager()
    graph.assert_refuses("red.* was deleted")


def test_a_replacement_whose_attention_has_another_rank(device):
    model = serving("load_model", device)
    graph = Captured(model)
    model.load_adapter(folders()["green"], "red")
    graph.assert_refuses("other ranks")


def test_a_replacement_that_is_on_the_experts_alone_may_have_another_rank(device, tmp_path):
    model = serving("load_model", device)
    with_adapters(plain("qwen3_moe")).save_pretrained(tmp_path)
    model.load_adapter(tmp_path / "red", "tenant")
    model.set_adapter("tenant")
    graph = Captured(model, ["mlp"])
    model.load_adapter(tmp_path / "blue", "tenant")
    graph.assert_follows()
    model.load_adapter(folders()["rose"], "tenant")
    graph.assert_refuses("targets")


def set_state(model):
    peft.set_peft_model_state_dict(model, load_file(folders()["rose"] / "adapter_model.safetensors"), "red")


def rescale(model, where):
    for name, module in model.named_modules():
        if where in name and isinstance(module, peft.tuners.lora.LoraLayer):
            module.scaling["red"] *= 3


def move(parameters):
    for parameter in parameters:
        parameter.data = -parameter.data


FOLLOWED = {
    "state_dict": set_state,
    "through_data": lambda model: [factor.data.neg_() for factor in factors(model)],
    "experts_factors_moved": lambda model: move(factors(model, "experts")),
    "experts_rescaled": lambda model: rescale(model, "experts"),
    "base_weights": lambda model: [weight.data.neg_() for weight in model.parameters() if weight.ndim == 3],
}
REFUSED = {
    "attention_factors_moved": (lambda model: move(factors(model, "attn")), "have moved"),
    "attention_rescaled": (lambda model: rescale(model, "attn"), "another scale"),
    "base_weights_moved": (lambda model: move(it for it in model.parameters() if it.ndim == 3), "have moved"),
    "merged": (lambda model: model.merge_adapter(), "merged"),
    "restored": (moiety.restore, "no longer run on moiety"),
}


@pytest.mark.parametrize("change", FOLLOWED)
def test_an_accelerated_models_graph_follows(change, device):
    model = serving("accelerate", device)
    graph = Captured(model)
    FOLLOWED[change](model)
    graph.assert_follows()


@pytest.mark.parametrize("change", REFUSED)
def test_an_accelerated_models_graph_refuses(change, device):
    model = serving("accelerate", device)
    graph = Captured(model)
    REFUSED[change][0](model)
    graph.assert_refuses(REFUSED[change][1])


def test_several_active_adapters(device):
    model = serving("accelerate", device)
    model.base_model.set_adapter(["red", "blue"])
    graph = Captured(model, ["mlp"])
    FOLLOWED["through_data"](model)
    graph.assert_follows()
    FOLLOWED["experts_factors_moved"](model)
    graph.assert_refuses("replaced")


def test_an_evicted_adapters_graph_never_runs_another(device):
    model = serving("accelerate", device, max_adapters=1)
    graph = Captured(model)
    for name in ("blue", "red"):
        model.set_adapter(name)
        graph.eager()
        graph.assert_refuses("evicted")


def test_a_graph_of_compiled_code_guards_attention_too(device):
    torch.compiler.reset()
    model = serving("accelerate", device)
    graph = Captured(model, compile=True)
    set_state(model)
    graph.assert_follows()
    move(factors(model, "attn"))
    graph.assert_refuses("have moved")


@BOTH_KINDS
def test_a_replay_takes_the_turn(kind, device):
    model = serving(kind, device)
    graph = Captured(model)
    with moiety.exclusive(model):
        replay = start(graph.replay)
        with pytest.raises(concurrent.futures.TimeoutError):
            replay.result(0.1)
    replay.result(PATIENCE)


@NEEDS_GPU
@BOTH_KINDS
@pytest.mark.parametrize("replayed", [False, True])
@torch.no_grad()
def test_cuda_work_that_is_still_queued_on_another_stream_gets_the_old_adapter(kind, replayed):
    model = serving(kind, "cuda")
    graph = Captured(model)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.eager()
        torch.cuda._sleep(1_000_000_000)
        output = graph.replay() if replayed else graph.eager()
    model.load_adapter(folders()["rose"], "red")
    torch.cuda.synchronize()
    assert token_error(output, graph.first) < 0.01
    graph.assert_follows()


@NEEDS_GPU
@torch.no_grad()
def test_cuda_streams_take_turns_as_their_threads_do():
    model = serving("accelerate", "cuda")
    graph = Captured(model)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.eager()
        torch.cuda._sleep(1_000_000_000)
        output = graph.eager()
    with torch.cuda.stream(torch.cuda.Stream()), moiety.exclusive(model):
        FOLLOWED["through_data"](model)
    graph.assert_follows()
    assert token_error(output, graph.first) < 0.01
