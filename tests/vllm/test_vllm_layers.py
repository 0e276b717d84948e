"""vLLM's own layer and LoRA context, run by the plug-in, against plain torch with vLLM's own activations."""

from types import SimpleNamespace

import pytest
import torch
from checkpoints import Checkpoint, Plain
from loaded import ADAPTERS, make_config, make_layer
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.v1.worker.workspace import init_workspace_manager

from moiety._vllm import updates

EXPERTS, HIDDEN, WIDTH, TOP_K, SLOTS, RANK, TOKENS = 4, 32, 16, 2, 3, 8, 7
CLAMPED = SimpleNamespace(swiglu_limit=0.5, alpha=1.0, beta=0.0)
SHIFTED = SimpleNamespace(swiglu_limit=0.5, alpha=1.5, beta=0.25)
# For each case, vLLM's name, its options, and the function.
ACTIVATIONS = {
    "silu": ("silu", {}, activations.SiluAndMul.forward_native),
    "clamped": ("silu", {"swiglu_limit": 0.5}, lambda x: activations.SiluAndMulWithClamp.forward_native(CLAMPED, x)),
    "gelu_tanh": (
        "gelu_tanh",
        {},
        lambda x: activations.GeluAndMul.forward_native(SimpleNamespace(approximate="tanh"), x),
    ),
    "gpt-oss": (
        "swigluoai",
        {},
        lambda x: activations.SwigluOAIAndMul.forward_native(SimpleNamespace(alpha=1.702, limit=7), x),
    ),
    "shifted": (
        "swigluoai_uninterleave",
        {"swiglu_limit": 0.5, "swiglu_alpha": 1.5, "swiglu_beta": 0.25},
        lambda x: activations.SiluAndMulWithClamp.forward_native(SHIFTED, x),
    ),
    "ungated": ("relu2_no_mul", {}, lambda x: x.relu().square()),
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    init_workspace_manager(torch.device("cpu"))
    config = make_config(Checkpoint(tmp_path_factory.mktemp("any"), Plain(torch.float16)), **ADAPTERS)
    config.model_config.dtype = config.lora_config.lora_dtype = torch.float32  # which allows tight bounds
    return config


class Scene:
    def __init__(self, config, activation="silu", layout="separate", top_k=TOP_K, **options):
        torch.manual_seed(0)
        name, constants, self.function = ACTIVATIONS[activation]
        self.activation = MoEActivation.from_str(name)
        if not self.activation.is_gated:
            options["ckpt_names"] = ("up_proj", "down_proj", None)
        options |= constants | {"activation": name, "has_bias": True, "params_dtype": torch.float32}
        self.layer = layer = make_layer(config, EXPERTS, top_k, HIDDEN, WIDTH, **options)
        self.first, self.down, *self.biases = (
            each.data.normal_(std=0.3) for each in (layer.w13_weight, layer.w2_weight, layer.w13_bias, layer.w2_bias)
        )
        layer.quant_method.process_weights_after_loading(layer)
        self.x, self.slots = torch.randn(TOKENS, HIDDEN), torch.tensor([0, -1, 2, 1, 0, 2, -1])
        self.weights, self.ids = torch.rand(TOKENS, EXPERTS).topk(top_k)
        rows = self.first.shape[1]
        self.lora = self._lora(1 if layout == "fused" else rows // WIDTH, rows, 1 if layout == "shared" else EXPERTS)
        layer.quant_method.moe_kernel.fused_experts.set_lora_context(self.lora)

    def _lora(self, slices, rows, outer):
        def stacked(count, *shape):
            return tuple(torch.randn(SLOTS, *shape) * 0.2 for _ in range(count))

        return MoELoRAContext(
            w13_lora_a_stacked=stacked(slices, outer, RANK, HIDDEN),
            w13_lora_b_stacked=stacked(slices, EXPERTS, rows // slices, RANK),
            w2_lora_a_stacked=stacked(1, EXPERTS, RANK, WIDTH),
            w2_lora_b_stacked=stacked(1, outer, HIDDEN, RANK),
            adapter_enabled=torch.tensor([1] * SLOTS + [0], dtype=torch.int32),
            max_loras=SLOTS,
            top_k=TOP_K,
            w13_num_slices=slices,
            fully_sharded=False,
            tp_rank=0,
            tp_size=1,
            local_num_experts=EXPERTS,
            punica_wrapper=SimpleNamespace(_token_lora_indices=self.slots),
            use_tuned_config=False,
            enable_moe_shared_loras=outer == 1,
        )

    def run(self):
        return self.layer.forward_modular(self.x, self.weights, self.ids)

    def _merged(self, slot):
        if slot < 0:
            return self.first, self.down
        lora = self.lora
        parts = [b[slot] @ a[slot] for a, b in zip(lora.w13_lora_a_stacked, lora.w13_lora_b_stacked, strict=True)]
        first = torch.stack(parts, 2 if self.activation is MoEActivation.SWIGLUOAI else 1).flatten(1, 2)
        return self.first + first, self.down + lora.w2_lora_b_stacked[0][slot] @ lora.w2_lora_a_stacked[0][slot]

    def expected(self, slots=None, ids=None, weights=None):
        output = torch.zeros_like(self.x)
        for token, slot in enumerate(self.slots if slots is None else slots):
            first, down = self._merged(slot)
            for k, expert in enumerate((self.ids if ids is None else ids)[token]):
                if expert >= 0:
                    inner = self.function(first[expert] @ self.x[token] + self.biases[0][expert])
                    weight = (self.weights if weights is None else weights)[token, k]
                    output[token] += weight * (down[expert] @ inner + self.biases[1][expert])
        return output


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", ["separate", "fused", "shared"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_and_layout_of_the_pool(config, activation, layout, log):
    scene = Scene(config, activation, layout)
    assert (scene.expected() - scene.expected(slots=[-1] * TOKENS)).abs().max() > 0.1
    assert_close(scene.run(), scene.expected())
    assert log == [
        "moiety runs the experts for UnquantizedFusedMoEMethod: float32 weights on cpu, read in place, "
        "with vLLM's LoRA pool read in place"
    ]


def test_it_follows_writes_to_the_weights_and_the_pool(config):
    scene = Scene(config)
    scene.run()
    scene.first.data.neg_()
    scene.lora.w2_lora_b_stacked[0][2].data.normal_()
    scene.slots.copy_(scene.slots.flip(0))
    assert_close(scene.run(), scene.expected())


def test_expert_parallelism_with_gathered_slots_and_padding(config):
    scene = Scene(config)
    scene.layer._expert_map = expert_map = torch.tensor([-1, 0, 1, -1, 2, 3], dtype=torch.int32)
    scene.ids = torch.rand(TOKENS, len(expert_map)).topk(TOP_K).indices
    scene.ids[-1] = -1
    scene.lora.local_token_lora_mapping = gathered = scene.slots.flip(0).int()
    local = torch.where(scene.ids < 0, -1, expert_map[scene.ids])
    assert_close(scene.run(), scene.expected(slots=gathered, ids=local))


def test_slots_that_vllm_has_not_written_name_no_adapter(config):
    scene = Scene(config)
    for _ in ("at first", "after a deep sleep"):
        scene.slots[5:] = torch.tensor([1234, -9])
        assert_close(scene.run(), scene.expected(slots=[0, -1, 2, 1, 0, -1, -1]))
        updates.note_update()


def test_weights_that_vllm_puts_on_the_input_are_not_applied_again(config):
    """This call goes through vLLM's modular kernel, as those between data-parallel ranks do."""
    scene = Scene(config, top_k=1, apply_router_weight_on_input=True)
    output = scene.run()
    scene.x *= scene.weights
    assert_close(output, scene.expected(weights=torch.ones(TOKENS, 1)))
