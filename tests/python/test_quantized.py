import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import CASES, HAS_GPU, TOLERANCE, Case, Problem, Rig, command, host, python, same, token_error
from safetensors.numpy import load_file

import moiety

problem = Problem()
on_the_host = pytest.mark.parametrize("kind", ["numpy", "torch"])


def values_of(weight):
    """In plain NumPy, with ml_dtypes or torch for the 8-bit floats."""
    codes, scales = host(weight.codes), host(weight.scales)
    if weight.format == "int4":
        codes = np.stack([codes % 16, codes // 16], -1).reshape(*codes.shape[:2], -1)
    rows, columns = np.arange(codes.shape[1]) // weight.block_rows, np.arange(codes.shape[2]) // weight.group_size
    usual_zero = {"int4": 8, "int8": 128, "fp8": 0}[weight.format]
    codes -= usual_zero if weight.zeros is None else host(weight.zeros)[:, :, columns]
    return codes * scales[:, rows][:, :, columns]


def experts_over(gate, up, down):
    return moiety.Experts(moiety.ExpertsConfig(problem.TOP_K), moiety.ExpertWeights(gate=gate, up=up, down=down))


@pytest.mark.filterwarnings("ignore::moiety.AssumptionWarning")
@pytest.mark.parametrize("name", sorted(path.name for path in CASES.glob("quant_*") if path.is_dir()))
def test_agrees_with_peft(name):
    case = Case(name)
    layer = case.load("cpu")
    assert token_error(layer(case.x, case.ids), case.output) < TOLERANCE
    assert all(array.size for array in layer.weights("numpy").values())


@pytest.mark.skipif(not HAS_GPU, reason="no GPU that this build can use")
@pytest.mark.parametrize(
    ("name", "fp8_activations", "tolerance"),
    [("quant_awq4_g64", False, TOLERANCE), ("quant_fp8_block", True, 0.08), ("quant_ct_fp8_channel", True, 0.08)],
)
def test_agrees_with_peft_on_cuda(name, fp8_activations, tolerance):
    torch = pytest.importorskip("torch")
    case = Case(name)
    layer = case.load("cuda", fp8_activations=fp8_activations)
    output = layer(torch.from_numpy(case.x).cuda(), torch.from_numpy(case.ids).cuda())
    assert token_error(output.cpu().numpy(), case.output) < tolerance


@on_the_host
@pytest.mark.parametrize(("format", "error"), [("int4", 0.085), ("int8", 0.01), ("fp8", 0.04)])
def test_quantize_gives_weights_for_experts(kind, format, error):
    rig, exact = Rig("cpu", kind), Problem()
    plain = exact.expert_weights(rig)
    gate, up, down = (moiety.quantize(weight, format, group_size=32) for weight in (plain.gate, plain.up, plain.down))
    assert type(down.codes) is type(down.scales) is type(plain.down)
    assert 0 < np.linalg.norm(values_of(down) - exact.down) / np.linalg.norm(exact.down) < error

    exact.gate_up, exact.down = np.concatenate([values_of(gate), values_of(up)], 1), values_of(down)
    experts, adapter = experts_over(gate, up, down), exact.adapter()
    assert token_error(experts(*exact.inputs(rig)), exact.expected()) < 1e-5
    assert exact.effect_error(experts, rig, experts.load_adapter(adapter), adapter) < 1e-4


def test_every_field_of_quantized_is_used():
    random, exact = np.random.default_rng(1), Problem()
    codes, zeros = random.integers(0, 256, (4, 32, 64), np.uint8), random.integers(100, 156, (4, 32, 2), np.uint8)
    exponents, overall = random.integers(117, 120, (4, 4, 2), np.uint8), random.uniform(0.5, 1, 4).astype(np.float32)
    order = random.permuted(np.tile(np.arange(64, dtype=np.int32) // 32, (4, 1)), axis=1)
    extras = {"block_rows": 8, "zeros": zeros, "group_index": order, "global_scale": overall}
    up = moiety.Quantized("int8", codes, exponents, group_size=32, dtype=np.float32, **extras)

    scales = np.exp2(host(exponents) - 127).repeat(8, 1) * overall[:, None, None]
    zero, scale = (np.take_along_axis(host(array), order[:, None], 2) for array in (zeros, scales))
    exact.gate_up[:, 32:] = (codes - zero) * scale
    experts = experts_over(exact.gate_up[:, :32], up, exact.down)
    assert token_error(experts(*exact.inputs(Rig("cpu", "numpy"))), exact.expected()) < 1e-5


@on_the_host
def test_fp8_input(kind):
    rig = Rig("cpu", kind)
    experts, (x, routing) = problem.experts(rig), problem.inputs(rig)
    x = x.to(torch.float8_e4m3fn) if kind == "torch" else x.astype(ml_dtypes.float8_e4m3fn)
    scales = np.linspace(0.5, 2, problem.TOKENS, dtype=np.float32)[:, None]
    y = experts(x, routing, input_scales=rig.array(scales))
    assert str(y.dtype).removeprefix("torch.") == "float16"
    assert token_error(y, experts(rig.array(host(x).astype(np.float32) * scales), routing)) < 1e-3
    with pytest.raises(moiety.InvalidArgumentError):
        experts(x, routing)


def test_quantizes_at_load_in_the_package_and_the_command(tmp_path):
    case = Case("mixtral")
    layer = case.load("cpu", quantize="int8", group_size=32, max_adapters=4)
    assert layer.bytes < 0.75 * case.load("cpu", max_adapters=4).bytes
    y = layer(case.x, case.ids)
    assert 1e-4 < token_error(y, case.output) < 0.05

    adapters = [word for adapter in case.adapters for word in ("--adapter", adapter)]
    words = ["run", "--model", case.model, "--layer", case.layer, "--input", case.file, "--device", "cpu", *adapters]
    words += ["--output", tmp_path / "y", "--group-size", 32]
    assert command(*words).returncode == 2
    assert command(*words, "--quantize", "int8").returncode == 0
    assert same(load_file(tmp_path / "y")["output"], y)


def test_quantize_works_after_a_fork():
    script = """if True:
        import os, signal, numpy, moiety
        moiety.quantize(numpy.ones((4, 8, 32), "float32"))
        if os.fork() == 0:
            signal.alarm(30)
            moiety.quantize(numpy.ones((4, 8, 32), "float32"))
            os._exit(0)
        assert os.wait()[1] == 0"""
    assert python("-c", script).returncode == 0


def test_refusals():
    with pytest.raises(moiety.InvalidArgumentError, match="format: expected one of int4, int8, fp8, got"):
        moiety.quantize(problem.down, "fp4")
    with pytest.raises(moiety.InvalidArgumentError, match="group_size"):
        moiety.quantize(problem.down, group_size=20)
    with pytest.raises(moiety.UnsupportedError, match="weight-only"):
        Case("quant_fp8_block").load("cpu", fp8_activations=True)
    layer = Case("quant_ct_fp8_channel").load("cpu")
    with pytest.raises(moiety.InvalidArgumentError, match="it is quantised"):
        layer.update_weights({"routed.up": np.zeros((4, 80, 96), np.float32)})
