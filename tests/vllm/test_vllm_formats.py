"""Checkpoints and adapters through vLLM's own loaders, against transformers on the dequantised weights."""

from unittest import mock

import numpy as np
import pytest
import quant_formats as formats
import torch
import vllm
from checkpoints import EXCLUDE, IGNORE, SKIP, Checkpoint, Plain, TensorFp8, gptq
from loaded import ADAPTERS, TOKENS, Loaded, assert_near, inputs_for, reference
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import reload

from moiety import Experts, Routing

OLD = vllm.__version__ == "0.26.0"
# For each, the format, and the kind of weights that the log names.
FORMATS = {
    "bf16": (Plain(torch.bfloat16), "bfloat16"),
    "fp16": (Plain(torch.float16), "float16"),
    "fp8_block": (formats.BlockFp8({"ignored_layers": SKIP}), "fp8"),
    "fp8_tensor": (
        TensorFp8({"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": SKIP}),
        "fp8",
    ),
    "ct_fp8_block": (formats.CtFp8("block", IGNORE), "fp8"),
    "ct_fp8_channel": (formats.CtFp8("channel", IGNORE), "fp8"),
    "ct_fp8_tensor": (formats.CtFp8("tensor", IGNORE), "fp8"),
    "modelopt_fp8": (TensorFp8({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": EXCLUDE}), "fp8"),
    "gptq4": (gptq(4, 32), "int4"),
    "gptq8_channel": (gptq(8, -1), "int8"),
    "awq": (formats.Awq(64, ["self_attn", "mlp.gate"]), "int4"),
    "wna16_awq": (formats.Awq(64, ["self_attn", "mlp.gate"]), "int4"),
    "wna16_gptq8": (gptq(8, 64), "int8"),
    "ct_int4": (formats.CtInt(4, 32, IGNORE), "int4"),
    "ct_int4_zeros": (formats.CtInt(4, 64, IGNORE, symmetric=False), "int4"),
    "ct_int8_channel": (formats.CtInt(8, -1, IGNORE), "int8"),
    "ct_int8_zeros": (formats.CtInt(8, 64, IGNORE, symmetric=False), "int8"),
    "ct_mxfp4": (formats.CtMxfp4(IGNORE), "fp4"),
    "ct_nvfp4": (formats.CtNvfp4(IGNORE), "fp4"),
    "ct_nvfp4_weights": (formats.CtNvfp4(IGNORE, weight_only=True), "fp4"),
    "modelopt_nvfp4": (formats.ModelOptNvfp4(EXCLUDE), "fp4"),
    "gpt_oss": (formats.GptOssMxfp4(), "fp4"),
}
if OLD:  # later versions refuse act-order
    FORMATS["gptq4_act_order"] = gptq(4, 32, desc_act=True), "int4"
    FORMATS["ct_int4_act_order"] = formats.CtInt(4, 32, IGNORE, actorder="group"), "int4"


def checkpoint_in(folder, name, seed=0):
    """Marlin would pad gpt-oss's sizes, and refuses the others, so that vLLM loads them for its WNA16 kernel."""
    sizes = {"gpt_oss": (160, 96), "wna16_awq": (192, 128), "wna16_gptq8": (192, 128)}.get(name, (256, 128))
    return Checkpoint(folder / str(seed), FORMATS[name][0], *sizes, seed=seed)


def expected_for(names, models, x):
    outputs = {name: reference(model, x) for name, model in models.items()}
    return torch.stack([outputs[name][token] for token, name in enumerate(names)])


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_with_adapters_that_are_loaded_and_evicted(name, tmp_path, log):
    checkpoint, (_, kind) = checkpoint_in(tmp_path, name), FORMATS[name]
    merged = {adapter: checkpoint.adapter(adapter, rank) for adapter, rank in {"a": 3, "b": 8, "c": 5}.items()}
    loaded, x = Loaded(checkpoint, **ADAPTERS), inputs_for(checkpoint)
    loaded.use([None] * TOKENS)
    base, expected_base = loaded(x), reference(checkpoint.dense, x)
    assert_near(base, expected_base)
    for names in (["a", "b"] * (TOKENS // 2), ["c", "a"] * (TOKENS // 2)):
        loaded.use(names)
        assert_near(loaded(x) - base, expected_for(names, merged, x) - expected_base)
    [message] = log
    assert f": {kind} weights on cpu" in message

    held = sum(each.untyped_storage().nbytes() for each in loaded.layer.parameters())
    assert held < 1.15 * sum(each.nbytes for key, each in checkpoint.tensors.items() if ".experts." in key)


def load_directly(loaded, tensors):
    loaded.model.load_weights(tensors.items())


def load_and_process(loaded, tensors):
    load_directly(loaded, tensors)
    for module in (loaded.block.experts, loaded.layer):
        if hasattr(module, "quant_method"):
            module.quant_method.process_weights_after_loading(module)


def reload_weights(loaded, tensors):
    if OLD:
        reload.initialize_layerwise_reload(loaded.model)
        load_directly(loaded, tensors)
        reload.finalize_layerwise_reload(loaded.model, loaded.config.model_config)
    else:
        from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

        reload_weights_from_iterator(loaded.config, loaded.model, tensors.items(), is_checkpoint_format=True)


class Replay:
    """As a graph does, it repeats moiety's call with none of the plug-in's Python."""

    def __init__(self, loaded, x):
        with mock.patch.object(Experts, "__call__", autospec=True, side_effect=Experts.__call__) as spy:
            loaded(x)
        (self.experts, _, _, self.ids), self.options = spy.call_args

    def __call__(self, checkpoint, x):
        from vllm.v1.worker.gpu_worker import Worker

        Worker.execute_dummy_batch(mock.MagicMock())  # as every step begins
        block = checkpoint.dense.model.layers[0].mlp
        _, weights, ids = (block.router if hasattr(block, "router") else block.gate)(x)
        return self.experts(x, Routing(ids, weights.detach()), self.ids, **self.options)


@pytest.mark.parametrize(
    ("name", "adapters"),
    [(name, False) for name in ("fp8_tensor", "ct_int8_zeros", "wna16_awq", "ct_nvfp4", "gpt_oss")]
    + [(name, True) for name in ("bf16", "gptq4", "awq", "ct_int4_zeros", "modelopt_nvfp4", "gpt_oss")]
    + [(name, True) for name in FORMATS if "act_order" in name],
)
def test_a_graph_follows_each_kind_of_update(name, adapters, tmp_path):
    checkpoints = [checkpoint_in(tmp_path, name, seed) for seed in range(2)]
    loaded = Loaded(checkpoints[0], **ADAPTERS if adapters else {})
    if adapters:
        loaded.use([None] * TOKENS)
    x = inputs_for(checkpoints[0])
    replay, addresses = Replay(loaded, x), [each.data_ptr() for each in loaded.layer.parameters()]
    for index, update in enumerate([load_directly, reload_weights, load_and_process, reload_weights], 1):
        checkpoint = checkpoints[index % 2]
        tensors = {
            key: each for key, each in checkpoint.tensors.items() if update is reload_weights or "experts" in key
        }
        with set_current_vllm_config(loaded.config):
            update(loaded, tensors)
        assert_near(replay(checkpoint, x), reference(checkpoint.dense, x))
        assert [each.data_ptr() for each in loaded.layer.parameters()] == addresses


def test_an_update_of_gpt_oss_reaches_attention_behind_its_lora_wrappers(tmp_path):
    checkpoint = checkpoint_in(tmp_path, "gpt_oss")
    loaded = Loaded(checkpoint, **ADAPTERS)
    load_directly(loaded, {key: torch.ones_like(each) for key, each in checkpoint.tensors.items() if "attn" in key})
    attention = loaded.model.model.layers[0].attn
    for wrapper in (attention.qkv_proj, attention.o_proj):
        assert (wrapper.base_layer.weight == 1).all()


def test_the_copy_of_fp8_scales_is_renewed_once_after_an_update(tmp_path):
    """Only a GPU has such a copy."""
    checkpoint = checkpoint_in(tmp_path, "fp8_block")
    loaded, x = Loaded(checkpoint), inputs_for(checkpoint)
    replay = Replay(loaded, x)
    with mock.patch.object(replay.experts, "weights_changed") as renew:
        replay(checkpoint, x)
        assert renew.call_count == 0
        load_directly(loaded, {key: each for key, each in checkpoint.tensors.items() if "scale" in key})
        replay(checkpoint, x), replay(checkpoint, x)
        assert renew.call_count == 1


@pytest.mark.skipif(OLD, reason="its load balancer writes with torch, which counts the writes")
def test_the_copy_of_fp8_scales_is_renewed_after_the_load_balancer_moves_an_expert(tmp_path):
    from vllm.distributed.eplb.rebalance_execute import TransferMetadata, move_from_buffer

    checkpoint = checkpoint_in(tmp_path, "fp8_block")
    loaded, x = Loaded(checkpoint), inputs_for(checkpoint)
    replay, weights = Replay(loaded, x), loaded.layer.get_expert_weights()
    experts = np.arange(len(weights[0]))
    moved = experts == 0
    first_from_buffer = TransferMetadata(~moved, moved, np.zeros_like(moved), 0, experts, experts)
    with mock.patch.object(replay.experts, "weights_changed") as renew:
        move_from_buffer(weights, [each.clone() for each in weights], first_from_buffer, experts, 0)
        replay(checkpoint, x)
    assert renew.call_count == 1


def test_weights_that_are_replaced_are_followed(tmp_path):
    checkpoint = checkpoint_in(tmp_path, "fp16")
    loaded, x = Loaded(checkpoint), inputs_for(checkpoint)
    loaded(x)
    loaded.layer.w2_weight.data = -loaded.layer.w2_weight.data
    assert_near(loaded(x), -reference(checkpoint.dense, x))


@pytest.mark.parametrize("name", ["fp8_block", "ct_int4_zeros", "ct_nvfp4"])
def test_vllm_can_move_experts_as_its_load_balancer_does(name, tmp_path):
    checkpoint = checkpoint_in(tmp_path, name)
    loaded, x = Loaded(checkpoint), inputs_for(checkpoint)
    loaded(x)
    with torch.no_grad():
        for tensor in (*loaded.layer.get_expert_weights(), *checkpoint.dense.model.layers[0].mlp.experts.parameters()):
            tensor.copy_(tensor[[1, 2, 3, 0]])
    assert_near(loaded(x), reference(checkpoint.dense, x))


@pytest.mark.parametrize("flags", [{"max_lora_rank": 1}] + ([] if OLD else [{"max_expert_lora_rank": 3}]))
def test_the_pools_rank_is_rounded_up_for_a_gpu(flags, tmp_path):
    checkpoint, [rank] = checkpoint_in(tmp_path, "fp16"), flags.values()
    merged = checkpoint.adapter("a", rank)
    loaded, x = Loaded(checkpoint, **ADAPTERS | flags), inputs_for(checkpoint)
    loaded.use(["a"] * TOKENS)
    base = reference(checkpoint.dense, x)
    assert_near(loaded(x) - base, reference(merged, x) - base)
    assert loaded.block.experts.w2_lora_a_stacked[0].shape[2] == 8


@pytest.mark.parametrize("name", ["bf16", "gpt_oss"])
def test_a_layer_compiles_whole(name, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    checkpoint = checkpoint_in(tmp_path, name)
    merged = checkpoint.adapter("a", 4)
    loaded, x = Loaded(checkpoint, **ADAPTERS), inputs_for(checkpoint)
    loaded.block.experts.base_layer._forward_entry = torch.ops.vllm.moe_forward  # as on a GPU
    loaded.block = torch.compile(loaded.block, fullgraph=True, backend="eager")
    for adapter, model in {None: checkpoint.dense, "a": merged}.items():
        loaded.use([adapter] * TOKENS)
        assert_near(loaded(x), reference(model, x))
