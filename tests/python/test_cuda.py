"""What only a GPU has: streams, graphs, torch's allocator and faults."""

import gc
import threading
import weakref
from functools import partial

import pytest
import torch
from helpers import HAS_GPU, TOLERANCE, Case, Problem, Rig, same, token_error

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


def test_cuda_bad_ids_spoil_their_rows_and_a_later_call_raises():
    layer, (x, ids) = case.load("cuda"), inputs()
    expected, bad = layer(x, ids), ids.clone()
    bad[1] = 99
    y = layer(x, bad).cpu()
    assert y.isnan().any(1).nonzero().tolist() == [[1]]
    assert same(y[2:], expected[2:])
    with pytest.raises(moiety.InvalidArgumentError, match=r"an earlier call .* an adapter id that is not loaded"):
        layer(x, ids)
    layer(x, bad)
    assert layer.take_faults() == moiety.Fault.BAD_ADAPTER_ID
    assert same(layer(x, ids), expected)


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call()
    return graph, y


def replayed(graph, y):
    graph.replay()
    return y.clone()


def test_cuda_graph_of_an_unloaded_adapter_gives_nan():
    layer, (x, _) = case.load("cuda"), inputs()
    graph, y = captured(lambda: layer(x, 1))
    before = replayed(graph, y)
    layer.unload_adapter(1)
    layer.load_adapter(case.adapters[0])
    assert replayed(graph, y).isnan().all()
    assert layer.take_faults() == moiety.Fault.BAD_ADAPTER_ID
    layer.replace_adapter(1, case.adapters[1])
    assert same(replayed(graph, y), before)


@pytest.mark.parametrize("end", ["del", "reset"])
def test_cuda_graph_keeps_its_layer_and_no_longer(end):
    layers, (x, ids) = [case.load("cuda")], inputs()
    graph, y = captured(lambda: layers[0](x, ids))
    alive = weakref.ref(layers.pop())
    other = moiety.Layer.from_pretrained(case.model, 0, "cuda")
    other.load_adapter(case.adapters[1])
    assert token_error(replayed(graph, y), case.output) < TOLERANCE
    if end == "reset":
        graph.reset()
    else:
        del graph
    assert alive() is None


def test_cuda_graph_follows_borrowed_tensors():
    rig, problem = Rig("cuda", "torch"), Problem()
    down = rig.weight(problem.down).mT.contiguous().mT  # which the layer must copy
    experts = moiety.Experts(moiety.ExpertsConfig(2), moiety.ExpertWeights.fused(rig.weight(problem.gate_up), down))
    lora = problem.adapter(8)["down"]
    a, b = rig.weight(lora.a), rig.weight(lora.b)
    experts.attach_adapter(0, {"down": moiety.Lora(a, b)})
    x, routing = problem.inputs(rig)
    graph, y = captured(lambda: experts(x, routing, 0))
    before = replayed(graph, y)
    down.neg_()
    b.data = -b
    assert same(replayed(graph, y), -before)
    down.untyped_storage().resize_(0)
    with pytest.raises(moiety.InvalidArgumentError, match="has moved"):
        graph.replay()


def test_cuda_graph_replays_see_whole_changes_of_another_thread():
    layer, (x, _) = case.load("cuda"), inputs()
    graph, y = captured(lambda: layer(x, 0))
    names = ("routed.gate", "routed.up", "routed.down")
    weights = [{name: sign * layer.weights()[name] for name in names} for sign in (1, -2)]
    adapters = [layer.read_adapter(source) for source in case.adapters[:2]]
    changes = [
        step
        for adapter in adapters
        for state in weights
        for step in (partial(layer.update_weights, state), partial(layer.replace_adapter, 0, adapter))
    ]
    allowed = []
    for change in 2 * changes:
        change()
        allowed.append(layer(x, 0).cpu())
    outputs = []

    def serve():
        with torch.cuda.stream(torch.cuda.Stream()):
            outputs.extend(replayed(graph, y).cpu() for _ in range(500))

    thread = threading.Thread(target=serve)
    thread.start()
    while thread.is_alive():
        for change in changes:
            change()
    assert len(outputs) == 500
    assert all(any(torch.equal(output, one) for one in allowed) for output in outputs)


def test_cuda_tensor_for_a_layer_on_the_cpu():
    with pytest.raises(moiety.InvalidArgumentError, match="it is on cuda:0, but the layer is on cpu"):
        case.load("cpu")(inputs()[0])
