import dataclasses
import gc

import numpy as np
import pytest
import torch
from helpers import TOLERANCE, Problem, Rig, host, same, token_error

import moiety

problem = Problem()


def on_device(rig, adapter):
    return {target: moiety.Lora(rig.weight(lora.a), rig.weight(lora.b), lora.scale) for target, lora in adapter.items()}


def test_matches_numpy(rig):
    assert token_error(problem.experts(rig)(*problem.inputs(rig)), problem.expected()) < TOLERANCE


def test_no_combine_and_expert_map(rig):
    config = moiety.ExpertsConfig(problem.TOP_K, no_combine=True)
    experts = moiety.Experts(config, problem.expert_weights(rig), backend=rig.backend)
    x, (ids, weights) = problem.inputs(rig)
    terms = experts(x, (3 - ids, weights), expert_map=[3, 2, 1, 0])
    assert token_error(terms, problem.terms()) < TOLERANCE


def test_shared_expert_biases_and_activation(rig):
    up, down, bias = problem.random(1, 48, 64), problem.random(1, 64, 48), problem.random(1, 64) * 8
    shared = moiety.ExpertWeights(up=rig.weight(up), down=rig.weight(down), down_bias=rig.weight(bias))
    routed = dataclasses.replace(problem.expert_weights(rig), gate=None)
    config = moiety.ExpertsConfig(problem.TOP_K, moiety.Activation("relu2", limit=1.5))
    experts = moiety.Experts(config, routed, shared, backend=rig.backend)
    x, (ids, weights) = problem.inputs(rig)
    y = experts(x, (ids * 0 - 1, weights), shared_weights=weights[:, 0])
    expected = (np.clip(problem.x @ up[0].T, 0, 1.5) ** 2 @ down[0].T + bias) * problem.weights[:, :1]
    assert token_error(y, expected) < TOLERANCE


def test_own_workspace(backend):
    rig = Rig(backend, "torch")
    experts = problem.experts(rig)
    workspace = torch.full((experts.workspace_bytes(problem.TOKENS),), 255, dtype=torch.uint8, device=rig.device)
    assert same(experts(*problem.inputs(rig), workspace=workspace), experts(*problem.inputs(rig)))


def test_slabs_match_numpy_and_leave_other_rows(rig):
    experts, adapter = problem.experts(rig, max_sms=3), problem.adapter()
    slot = experts.load_adapter(adapter)
    capacity = problem.TOKENS
    slabs = np.full((problem.EXPERTS, capacity, problem.HIDDEN), np.nan, np.float32)
    adapter_ids = np.full(slabs.shape[:2], 999)
    counts = np.zeros(problem.EXPERTS, np.int32)
    rows = np.zeros_like(problem.ids)
    for (token, choice), expert in np.ndenumerate(problem.ids):
        rows[token, choice] = counts[expert]
        counts[expert] += 1
    slabs[problem.ids, rows], adapter_ids[problem.ids, rows] = problem.x[:, None], slot

    def run(ids):
        out = rig.array(np.full_like(slabs, 7))
        experts(rig.array(slabs), None, ids, slab_counts=rig.array(counts), expected_pairs=24, out=out)
        assert (host(out)[np.arange(capacity) >= counts[:, None]] == 7).all()
        return host(out)[problem.ids, rows] * problem.weights[..., None]

    assert token_error(run(None), problem.terms()) < TOLERANCE
    assert token_error(run(rig.array(adapter_ids)) - run(None), problem.terms(adapter) - problem.terms()) < TOLERANCE
    with pytest.raises(moiety.InvalidArgumentError, match="capacity, 12"):
        experts(rig.array(slabs), slab_counts=[0, 13, 0, 0])
    with pytest.raises(moiety.InvalidArgumentError, match="each of the 2 slabs"):
        experts(rig.array(slabs[:2]), slab_counts=counts)
    with pytest.raises(moiety.InvalidArgumentError, match="routing: give it"):
        experts(rig.array(slabs))


def test_slabs_of_fp8_with_transposed_scales(backend):
    rig = Rig(backend, "torch")
    weights = moiety.ExpertWeights.fused(rig.weight(problem.random(2, 16, 256)), rig.weight(problem.random(2, 256, 8)))
    experts = moiety.Experts(moiety.ExpertsConfig(1), weights, backend=backend)
    codes = rig.array(problem.random(2, 3, 256) * 16).to(torch.float8_e4m3fn)
    scales = rig.array(np.arange(1, 13, dtype=np.float32).reshape(2, 2, 3) / 8).transpose(1, 2)
    widened = codes.float() * scales.repeat_interleave(128, 2)
    y = experts(codes, slab_counts=[3, 3], input_scales=scales)
    assert token_error(y, experts(widened, slab_counts=[3, 3])) < TOLERANCE


def test_a_capped_workspace_changes_no_bit(rig):
    experts = problem.experts(rig)
    capped = problem.experts(rig, max_workspace_bytes=experts.workspace_bytes(5))
    assert capped.workspace_bytes(problem.TOKENS) == capped.slab_workspace_bytes(10**6) == experts.workspace_bytes(5)
    assert same(capped(*problem.inputs(rig)), experts(*problem.inputs(rig)))


def test_keeps_the_memory_of_a_parameter(backend):
    rig = Rig(backend, "torch")
    gate_up, down = (torch.nn.Parameter(rig.weight(weight)) for weight in (problem.gate_up, problem.down))
    experts = moiety.Experts(moiety.ExpertsConfig(2), moiety.ExpertWeights.fused(gate_up, down), backend=backend)
    for parameter in (gate_up, down):
        parameter.data = parameter.data.float()  # as Module.to does
        rig.weight(np.full(parameter.shape, np.nan))
    assert token_error(experts(*problem.inputs(rig)), problem.expected()) < TOLERANCE


def test_load_replace_and_unload(rig):
    experts, first, second = problem.experts(rig), problem.adapter(), {"down": problem.adapter(20)["down"]}
    predicted = experts.adapter_bytes(first)
    assert experts.load_adapter(first) == 0
    assert experts.adapter_bytes() == predicted > 0
    assert experts.load_adapter(on_device(rig, second), id=5) == 5
    assert problem.effect_error(experts, rig, 0, first) < TOLERANCE
    assert problem.effect_error(experts, rig, 5, second) < TOLERANCE

    experts.replace_adapter(0, second)
    assert problem.effect_error(experts, rig, 0, second) < TOLERANCE
    experts.unload_adapter(0)
    assert experts.adapters == [5]
    with pytest.raises(moiety.InvalidArgumentError, match="id 0"):
        experts(*problem.inputs(rig), 0)


def test_factors_that_serve_every_expert(rig):
    experts, up = problem.experts(rig), problem.adapter()["up"]
    adapter = {"up": moiety.Lora(up.a[0], up.b, up.scale)}
    assert problem.effect_error(experts, rig, experts.load_adapter(adapter), adapter) < TOLERANCE


def test_attached_adapter_is_read_in_place(rig):
    experts, adapter = problem.experts(rig), problem.adapter(16)
    attached = on_device(rig, adapter)
    experts.attach_adapter(3, attached)
    assert experts.adapter_bytes() == 0
    for version in (adapter, attached):
        version["down"].b[...] *= -2
    del attached, version
    gc.collect()
    on_device(rig, problem.adapter(16))
    assert problem.effect_error(experts, rig, 3, adapter) < TOLERANCE


def test_failed_change_keeps_the_old_adapter(rig):
    experts, good = problem.experts(rig), problem.adapter()
    experts.load_adapter(good)
    a, b = good["down"].a, good["down"].b
    not_finite = on_device(rig, {"down": moiety.Lora(a * np.nan, b)})
    for change, adapter, message in [
        (experts.replace_adapter, not_finite, "finite"),
        (experts.attach_adapter, not_finite, "finite"),
        (experts.replace_adapter, {"dwon": good["down"]}, "target: expected one of gate, up, .* got 'dwon'"),
        (experts.replace_adapter, {"up": good["down"]}, "up"),
        (experts.replace_adapter, {"down": a}, "moiety.Lora"),
        (experts.replace_adapter, "folder", "moiety.Lora"),
    ]:
        with pytest.raises(moiety.InvalidArgumentError, match=message):
            change(0, adapter)
    assert problem.effect_error(experts, rig, 0, good) < TOLERANCE


def test_bad_config():
    weights = problem.expert_weights(Rig("cpu", "numpy"))
    with pytest.raises(moiety.InvalidArgumentError, match="kind: expected one of silu, gelu"):
        moiety.Experts(moiety.ExpertsConfig(2, moiety.Activation("swish")), weights)
    with pytest.raises(moiety.InvalidArgumentError, match=r"top_k: it cannot be 2\.5"):
        moiety.Experts(moiety.ExpertsConfig(2.5), weights)
    with pytest.raises(moiety.InvalidArgumentError, match=r"routed: expected moiety\.ExpertWeights, got tuple"):
        moiety.Experts(moiety.ExpertsConfig(2), (weights.up, weights.down))
    with pytest.raises(moiety.InvalidArgumentError, match=r"shared: expected moiety\.ExpertWeights, got ndarray"):
        moiety.Experts(moiety.ExpertsConfig(2), weights, weights.up)


@pytest.mark.filterwarnings("error::moiety.AssumptionWarning")
def test_options_settle_a_layout_that_the_files_do_not_tell(square_case_of_unknown_origin):
    case = square_case_of_unknown_origin
    folder = case.adapters[1]
    layer = moiety.Layer.from_pretrained(case.model, case.layer, "cpu")
    with pytest.raises(moiety.BadFileError, match="option orientation"):
        layer.load_adapter(folder)

    rows = case.ids == 1
    layouts = [("standard", "rank_major"), ("swapped", "rank_major"), ("standard", "grouped_by_expert")]
    ids = [layer.load_adapter(folder, orientation=orientation, columns=columns) for orientation, columns in layouts]
    agrees = [token_error(layer(case.x[rows], id), host(case.output[rows])) < TOLERANCE for id in ids]
    assert agrees == [True, False, False]
