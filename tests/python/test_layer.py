import gc
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import CASES, TOLERANCE, Case, Problem, edited_adapter, host, python, same, token_error
from safetensors.torch import load_file, save_file

import moiety

case = Case()


@pytest.mark.filterwarnings("ignore::moiety.AssumptionWarning")
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "olmoe", "gpt_oss", "deepseek_v3", "qwen2_moe_shared_lora"])
def test_agrees_with_peft(rig, name):
    case = Case(name)
    x = rig.array(case.x)
    y = case.load(rig.backend)(x, rig.array(case.ids))
    assert (type(y), y.dtype, y.device) == (type(x), x.dtype, x.device)
    assert token_error(y, case.output) < TOLERANCE


@pytest.mark.filterwarnings("error::moiety.AssumptionWarning")
@pytest.mark.parametrize("slot", [None, 0, 3])
def test_an_assumption_that_is_made_an_error_changes_nothing(slot, tmp_path):
    layouts = Case("qwen3_moe_layouts")
    folder = CASES / "qwen3_moe_layouts" / "adapters"
    layer = moiety.Layer.from_pretrained(layouts.model, layouts.layer, "cpu")
    layer.load_adapter(folder / "shared_outer_r3")
    before = layer(layouts.x, 0)
    with pytest.raises(moiety.AssumptionWarning, match="alpha of 0"):
        layer.load_adapter(edited_adapter(folder / "swapped_r3", tmp_path / "adapter", lora_alpha=0), id=slot)
    assert layer.adapters == [0]
    assert same(layer(layouts.x, 0), before)


def test_reads_an_adapter_without_loading_it(backend):
    layer = moiety.Layer.from_pretrained(case.model, case.layer, backend=backend)
    adapters = [layer.read_adapter(folder) for folder in case.adapters]
    predicted = sum(map(layer.adapter_bytes, adapters))
    assert (layer.adapters, adapters[0].notes) == ([], [])
    assert [layer.load_adapter(adapter) for adapter in adapters] == [0, 1, 2, 3]
    del adapters
    assert layer.adapter_bytes() == predicted
    assert token_error(layer(case.x, case.ids), case.output) < TOLERANCE


@pytest.mark.filterwarnings("error::moiety.AssumptionWarning")
def test_gate_up_reads_an_interleaved_stack(tmp_path):
    oss = Case("gpt_oss_layouts")
    rows = oss.ids == 2
    folder = shutil.copytree(oss.adapters[2], tmp_path / "adapter", copy_function=shutil.copyfile)
    tensors = load_file(oss.adapters[2] / "adapter_model.safetensors")
    for name in tensors:
        if "gate_up_proj.lora_B" in name:
            tensors[name] = torch.stack(tensors[name].chunk(2, -2), -2).flatten(-3, -2)
    save_file(tensors, folder / "adapter_model.safetensors")

    layer = moiety.Layer.from_pretrained(oss.model, oss.layer, "cpu")
    ids = [layer.load_adapter(folder, gate_up=order) for order in ("interleaved", "halves")]
    assert [token_error(layer(oss.x[rows], id), oss.output[rows]) < TOLERANCE for id in ids] == [True, False]
    with pytest.raises(moiety.InvalidArgumentError, match="gate_up: this model does not interleave"):
        case.load("cpu").load_adapter(case.adapters[1], gate_up="interleaved")


def test_describes_itself():
    layer = case.load("cpu", max_adapters=7)
    assert (layer.device, layer.backend, layer.hidden_size, layer.num_experts) == ("cpu", "cpu", 64, 8)
    assert (layer.adapters, layer.max_adapters) == ([0, 1, 2, 3], 7)
    assert layer.config == moiety.LayerConfig(layer.config.router, moiety.ExpertsConfig(top_k=3))
    assert layer.config.router.renormalize
    assert layer.bytes >= 8 * 3 * 64 * 24 * 2
    assert "top 3 of 8 experts, 4 adapters" in repr(layer)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_keeps_the_dtype(rig, dtype):
    x = rig.array(case.x)
    x = x.to(getattr(torch, dtype)) if rig.kind == "torch" else x.astype(getattr(ml_dtypes, dtype, dtype))
    y = case.load(rig.backend)(x, case.ids)
    assert y.dtype == x.dtype
    assert token_error(y, case.output) < TOLERANCE


@pytest.mark.parametrize("dtype", ["f32", "float32", torch.float32, np.float32, np.dtype("float32")], ids=repr)
def test_loads_in_another_dtype(dtype):
    assert token_error(case.load("cpu", dtype=dtype)(case.x, case.ids), case.output) < 1e-5


def test_ids_in_every_form(rig):
    layer, x = case.load(rig.backend), rig.array(case.x)
    expected = layer(x, rig.array(case.ids))
    forms = [case.ids.tolist(), tuple(case.ids), case.ids.astype(">i8"), torch.tensor(case.ids).short()]
    for ids in [*forms, rig.array(case.ids.astype(np.int64)), np.repeat(case.ids, 2)[::2]]:
        assert same(layer(x, ids), expected)
    for one in (2, np.int64(2), torch.tensor(2), rig.array(2)):
        assert same(layer(x, one), layer(x, [2] * len(x)))
    assert same(layer(x, -1), layer(x))
    assert not same(layer(x, 2), layer(x))


def test_leading_axes(rig):
    layer, x = case.load(rig.backend), rig.array(case.x)
    flat = layer(x, case.ids)
    batched = x.reshape(5, 9, -1)
    assert same(layer(batched, rig.array(case.ids).reshape(5, 9)), flat.reshape(5, 9, -1))
    assert same(layer(batched, case.ids), flat.reshape(5, 9, -1))
    assert same(layer(x.reshape(5, 1, 3, 3, -1), case.ids.reshape(5, 1, 3, 3)), flat.reshape(5, 1, 3, 3, -1))
    assert same(layer(batched.swapaxes(0, 1), case.ids.reshape(5, 9).T), flat.reshape(5, 9, -1).swapaxes(0, 1))
    assert same(layer(x[7], int(case.ids[7])), flat[7])

    by_sequence = [3, -1, 0, 0, 2]
    expected = layer(x, np.repeat(by_sequence, 9))
    assert same(layer(batched, rig.array(by_sequence)), expected.reshape(5, 9, -1))
    assert same(layer(x, moiety.Requests(range(0, 46, 9), rig.array(by_sequence))), expected)
    with pytest.raises(moiety.InvalidArgumentError, match=r"adapter_ids: shape \[9, 5\] does not fit"):
        layer(batched, case.ids.reshape(9, 5))


def test_empty_batch(rig):
    layer = case.load(rig.backend)
    assert tuple(layer(rig.array(case.x[:0]), []).shape) == (0, 64)
    assert tuple(layer(rig.array(case.x[:0]).reshape(3, 0, 64), 1).shape) == (3, 0, 64)


def test_strided_input():
    layer = case.load("cpu")
    expected = layer(case.x, case.ids)
    assert same(layer(np.asfortranarray(case.x), case.ids), expected)
    assert same(layer(case.x[::-1], case.ids[::-1]), expected[::-1])


def test_out(rig):
    layer, x = case.load(rig.backend), rig.array(case.x)
    expected = layer(x, case.ids)
    wide = rig.array(np.zeros((len(x), 100), np.float32))
    out = wide[:, 10:74]
    assert layer(x, case.ids, out=out) is out
    assert same(out, expected)
    assert not host(wide)[:, :10].any()
    assert layer(x, case.ids, out=x) is x
    assert same(x, expected)


def test_enabled_and_ranks(rig):
    layer, x = case.load(rig.backend), rig.array(case.x)
    expected = layer(x, np.where(case.ids == 1, -1, case.ids))
    assert same(layer(x, case.ids, adapter_enabled=rig.array([True, False, True, True])), expected)
    assert same(layer(x, case.ids, adapter_ranks=[256, 0, 256, 256]), expected)


def test_record_replay_and_logits(rig):
    layer, x = case.load(rig.backend), rig.array(case.x).reshape(5, 9, -1)
    record = layer.empty_routing(x)
    y = layer(x, case.ids, record=record)
    logits = host(x) @ host(layer.weights()["router.weight"]).T
    assert same(np.sort(host(record.ids)), np.sort(np.argsort(-logits)[..., :3]))
    assert all(map(same, layer.route(x), record))
    assert same(layer(x, case.ids, replay=record), y)

    reversed_logits = rig.array(-logits.astype(np.float32))
    other = layer.route(x, router_logits=reversed_logits)
    assert same(np.sort(host(other.ids)), np.sort(np.argsort(logits)[..., :3]))
    assert same(layer(x, router_logits=reversed_logits), layer(x, replay=other))
    assert not same(layer(x, replay=other), layer(x))


def test_no_combine_and_local_experts(rig):
    x = rig.array(case.x)
    terms = case.load(rig.backend, no_combine=True)(x.reshape(5, 9, -1), case.ids)
    assert token_error(terms.sum(2).reshape(45, -1), case.output) < TOLERANCE
    halves = [case.load(rig.backend, local_experts=range(first, 8, 2))(x, case.ids) for first in (0, 1)]
    assert token_error(halves[0] + halves[1], case.output) < TOLERANCE


def test_slices_take_their_part_of_an_adapter(rig):
    x = rig.array(case.x)
    whole = case.load("reference")
    experts, hidden, width = whole.weights()["routed.down"].shape
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32) for shape in [(experts, 2, width), (1, hidden, 2)])
    whole.replace_adapter(0, {"down": moiety.Lora(a, b)})
    parts = [case.load(rig.backend, shard=(index, 3)) for index in range(3)]
    for part in parts:
        own = part.part_of({"down": moiety.Lora(rig.array(a.copy()), rig.array(b.copy()))})
        gc.collect()
        part.replace_adapter(0, own)
    assert token_error(sum(host(part(x, case.ids)) for part in parts), whole(case.x, case.ids)) < TOLERANCE


def test_from_tensors(rig):
    problem = Problem()
    router = problem.random(problem.EXPERTS, problem.HIDDEN)
    config = moiety.LayerConfig(moiety.RouterConfig("sigmoid"), moiety.ExpertsConfig(2, routed_scaling_factor=2.5))
    weights = moiety.LayerWeights(moiety.RouterWeights(rig.weight(router)), problem.expert_weights(rig))
    layer = moiety.Layer(config, weights, backend=rig.backend)
    del weights
    gc.collect()
    scores = 1 / (1 + np.exp(-host(problem.x) @ router.T))
    problem.ids = np.argsort(-scores)[:, :2]
    problem.weights = 2.5 * np.take_along_axis(scores, problem.ids, 1)
    assert token_error(layer(rig.array(problem.x)), problem.expected()) < TOLERANCE
    assert layer.config.router.scoring == "sigmoid"


def test_weights_update(rig):
    layer, x = case.load(rig.backend), rig.array(case.x)
    before = host(layer(x))
    down = layer.weights()["routed.down"]
    doubled = rig.array(2 * host(down).astype(np.float32))
    with pytest.raises(moiety.InvalidArgumentError, match=r"routed.up: expected floats of shape \[8, 24, 64\]"):
        layer.update_weights({"routed.down": doubled, "routed.up": doubled})
    assert same(layer(x), before)
    layer.update_weights({"routed.down": doubled})
    assert same(layer(x), 2 * before)
    down *= 2
    layer.weights_changed()
    assert same(layer(x), 4 * before)


def test_weights_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(moiety.UnsupportedError, match="pass 'numpy'"):
        case.load("cpu").weights()


def test_weights_outlive_the_layer():
    layer = case.load("cpu")
    down = layer.weights("numpy")["routed.down"]
    expected = down.copy()
    del layer
    gc.collect()
    case.load("cpu", dtype="f16")
    assert down.dtype == ml_dtypes.bfloat16
    assert same(down, expected)


def test_threads_call_while_adapters_change(rig):
    layer, x = case.load(rig.backend, threads=1), rig.array(case.x)
    expected = host(layer(x, case.ids))

    def work(index):
        layer.replace_adapter(index % 4, case.adapters[index % 4])
        return same(layer(x[: index + 1], case.ids[: index + 1]), expected[: index + 1])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(len(x))))


def test_autograd_sees_a_write_to_out():
    layer, x = case.load("cpu"), torch.tensor(case.x, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert same(layer(x, out=torch.empty_like(x)), layer(case.x))

    saved = torch.ones_like(x)
    product = (x * saved).sum()
    layer(x.detach(), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


READ_ONLY = case.x.copy()
READ_ONLY.flags.writeable = False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": case.x.tolist()}, "x: expected a NumPy array or a torch tensor, got list"),
        ({"x": case.x.astype(np.float64)}, "not float64"),
        ({"x": torch.tensor(case.x).double()}, "not torch.float64"),
        ({"x": case.x.astype(">f4")}, "not >f4"),
        ({"x": case.x.astype(np.int32)}, "input: expected f32, f16 or bf16"),
        ({"x": case.x[:, :63]}, r"input: expected shape \[any, 64\]"),
        ({"adapter_ids": 4}, "no adapter with id 4"),
        ({"adapter_ids": 2**70}, "out of range"),
        ({"adapter_ids": [9] * 45}, "id 9"),
        ({"adapter_ids": [2**32] * 45}, "id 4294967296"),
        ({"adapter_ids": [-2] * 45}, "id -2"),
        ({"adapter_ids": [0] * 44}, r"expected shape \[45\]"),
        ({"adapter_ids": [0.5] * 45}, "expected integers"),
        ({"adapter_ids": True}, "expected integers"),
        ({"adapter_ids": "first"}, "expected integers"),
        ({"adapter_ids": moiety.Requests([0, 50], [0])}, "seg_indptr"),
        ({"replay": (np.full((45, 3), 8), np.ones((45, 3), np.float32))}, "-1 to 7"),
        ({"out": READ_ONLY}, "out: it is read-only"),
        ({"out": case.x[:3].copy()}, r"output: expected shape \[45, 64\]"),
        ({"x": case.x.reshape(5, 9, 64), "out": case.x.reshape(9, 5, 64).swapaxes(0, 1)}, "not evenly spaced"),
        ({"workspace": np.empty(1, np.uint8)}, "workspace"),
    ],
)
def test_bad_call(backend, arguments, message):
    with pytest.raises(moiety.InvalidArgumentError, match=message):
        case.load(backend)(**{"x": case.x, **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"layer": 7}, moiety.Error, "7"),
        ({"device": "tpu"}, ValueError, "expected cpu, cuda or cuda:N"),
        ({"backend": "fast"}, ValueError, "no back end 'fast'"),
        ({"dtype": "int8"}, ValueError, "dtype: expected one of"),
        ({"threads": "two"}, ValueError, "threads: it cannot be 'two'"),
        ({"local_experts": []}, ValueError, "local_experts: it is empty"),
        ({"shard": 2}, ValueError, "shard: it cannot be 2"),
        ({"revision": "main"}, ValueError, "local path"),
        ({"max_adapter": 1}, TypeError, "unexpected keyword argument 'max_adapter'"),
    ],
)
def test_bad_load(arguments, error, message):
    with pytest.raises(error, match=message):
        moiety.Layer.from_pretrained(case.model, **{"layer": 1, **arguments})


def test_paths(tmp_path):
    with pytest.raises(moiety.BadFileError, match="absent: cannot open"):
        moiety.Layer.from_pretrained(str(tmp_path / "absent"), 1)
    folder = shutil.copytree(case.model, tmp_path / "modèle \udcff")
    assert same(moiety.Layer.from_pretrained(str(folder), 1, "cpu")(case.x), case.load("cpu")(case.x))


def test_inspect():
    assert "qwen3_moe" in moiety.inspect(case.model).values()
    with pytest.raises(moiety.BadFileError, match="cases"):
        moiety.inspect(CASES)


def test_needs_neither_torch_nor_the_hub_client():
    program = f"""
import sys
sys.modules.update(torch=None, huggingface_hub=None, ml_dtypes=None, typing_extensions=None)
import moiety, numpy
layer = moiety.Layer.from_pretrained({str(case.model)!r}, layer=1)
print(layer(numpy.ones((2, 64), "f4"), [layer.load_adapter({str(case.adapters[0])!r}), -1]).shape)
"""
    result = python("-c", program)
    assert (result.stdout, result.stderr) == ("(2, 64)\n", "")


def test_works_after_a_fork():
    program = f"""
import os, signal, numpy as np, moiety
layer = moiety.Layer.from_pretrained({str(case.model)!r}, {case.layer}, "cpu", threads=2)
x = np.random.default_rng(0).standard_normal((600, 64), np.float32)
y = layer(x)
child = os.fork()
signal.alarm(60)
assert (layer(x) == y).all()
assert child == 0 or os.waitpid(child, 0)[1] == 0
"""
    result = python("-c", program)
    assert result.returncode == 0, result.stderr


def test_the_first_layer_may_be_made_after_a_fork():
    program = f"""
import ctypes, os, signal, numpy as np, moiety
ctypes.CDLL("libgomp.so.1").GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)  # starts threads, as torch does
if os.fork() == 0:
    signal.alarm(30)
    moiety.Layer.from_pretrained({str(case.model)!r}, {case.layer}, "cpu", threads=2)(np.ones((60, 64), "f4"))
    os._exit(0)
assert os.wait()[1] == 0
"""
    result = python("-c", program)
    assert result.returncode == 0, result.stderr


def test_runs_on_the_threads_that_torch_has():
    wanted = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.ones(1 << 20).sum()
        threads = set(os.listdir("/proc/self/task"))
        case.load("cpu")(np.ones((600, 64), np.float32))
        assert set(os.listdir("/proc/self/task")) <= threads
    finally:
        torch.set_num_threads(wanted)
