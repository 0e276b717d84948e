"""What only a GPU has: streams, graphs, torch's allocator and faults."""

import gc

import pytest
import torch
from helpers import HAS_GPU, TOLERANCE, Case, same, token_error

import moiety

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="no GPU that this build can use")
case = Case()


@pytest.fixture(autouse=True)
def no_garbage():
    """An earlier test's layer must not be freed in the middle of a capture."""
    gc.collect()


def inputs():
    return torch.tensor(case.x, device="cuda"), torch.tensor(case.ids, device="cuda")


def test_cuda_is_the_default_device():
    assert moiety.Layer.from_pretrained(case.model, case.layer).device == "cuda:0"
    assert moiety.Layer.from_pretrained(case.model, case.layer, torch.device("cuda")).backend == "cuda"


def test_cuda_work_goes_on_the_current_stream():
    layer, (x, ids) = case.load("cuda"), inputs()
    late = torch.zeros_like(x)
    layer(x, ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(x)
        assert token_error(layer(late, ids), case.output) < TOLERANCE


@pytest.mark.parametrize("options", [{}, {"after_down": lambda call: call.values.mul_(2)}], ids=["fused", "hooked"])
def test_cuda_graph_follows_ids_adapters_and_weights(options):
    layer, (x, ids) = case.load("cuda", **options), inputs()
    layer(x, ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mixed, single = layer(x, ids), layer(x, 2)

    def replay():
        graph.replay()
        assert same(mixed, layer(x, ids))
        assert same(single, layer(x, 2))
        return mixed.clone()

    first = replay()
    ids.copy_(ids.flip(0))
    second = replay()
    layer.replace_adapter(2, case.adapters[0])
    third = replay()
    layer.update_weights({"routed.down": -layer.weights()["routed.down"]})
    assert not any(map(same, (first, second, third), (second, third, replay())))


def test_cuda_graph_with_a_torch_without_the_exchange_table():
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    layer, (x, ids) = case.load("cuda"), inputs()
    x = x.as_subclass(Older)
    layer(x, ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, ids)
    graph.replay()
    assert token_error(y, case.output) < TOLERANCE


def test_cuda_graph_refuses_ids_on_the_host():
    layer, (x, ids) = case.load("cuda"), inputs()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(x, ids)
        with pytest.raises(moiety.InvalidArgumentError, match="captured"):
            layer(x, case.ids)


def test_cuda_memory_comes_from_torch():
    layer, (x, ids) = case.load("cuda"), inputs()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer(x, ids)
    assert torch.cuda.max_memory_allocated() - before >= layer.workspace_bytes(len(x)) + x.nbytes
    assert torch.cuda.memory_allocated() == before


def test_cuda_faults():
    layer, (x, ids) = case.load("cuda"), inputs()
    assert same(layer(x, torch.full_like(ids, 99)), layer(x))
    assert layer.take_faults() == moiety.Fault.BAD_ADAPTER_ID
    assert not layer.take_faults()


def test_cuda_tensor_for_a_layer_on_the_cpu():
    with pytest.raises(moiety.InvalidArgumentError, match="it is on cuda:0, but the layer is on cpu"):
        case.load("cpu")(inputs()[0])
