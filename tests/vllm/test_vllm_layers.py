"""vLLM's own kernel class and LoRA context, run by the plug-in, against plain torch with vLLM's own activations."""

import logging
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

from moiety import _vllm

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


class LeftToVllm(Exception):
    pass


@pytest.fixture(autouse=True)
def log(caplog, monkeypatch):
    """The plug-in's messages. vLLM's kernel cannot run here, so its first step raises."""

    def refuse(*arguments):
        raise LeftToVllm

    torch.manual_seed(0)
    _vllm.register()
    _vllm.LOG.said.clear()
    monkeypatch.setattr(TritonExperts, "moe_problem_size", refuse)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, _vllm.LOG.logger.name)
    return lambda: [record.getMessage() for record in caplog.records if record.name == _vllm.LOG.logger.name]


class Scene:
    def __init__(self, activation="silu", layout="separate", **options):
        name, constants, self.function = ACTIVATIONS[activation]
        self.activation = MoEActivation.from_str(name)
        rows = 2 * WIDTH if self.activation.is_gated else WIDTH
        self.first, self.down = torch.randn(EXPERTS, rows, HIDDEN) * 0.3, torch.randn(EXPERTS, HIDDEN, WIDTH) * 0.3
        self.biases = torch.randn(EXPERTS, rows), torch.randn(EXPERTS, HIDDEN)
        sizes = {"num_experts": EXPERTS, "num_local_experts": EXPERTS, "num_logical_experts": EXPERTS}
        moe = config.FusedMoEConfig(
            **sizes | constants | options,
            experts_per_token=TOP_K,
            hidden_dim=HIDDEN,
            intermediate_size=WIDTH,
            activation=self.activation,
            device="cpu",
            routing_method=config.RoutingMethodType.Default,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=torch.float32,
        )
        self.kernel = TritonExperts(moe, config.biased_moe_quant_config(*self.biases))
        self.x, self.slots = torch.randn(TOKENS, HIDDEN), torch.tensor([0, -1, 2, 1, 0, 2, -1])
        self.weights, self.ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
        self.lora = self._lora(1 if layout == "fused" else rows // WIDTH, rows, 1 if layout == "shared" else EXPERTS)
        self.kernel.set_lora_context(self.lora)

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
            punica_wrapper=SimpleNamespace(_token_lora_indices=self.slots, indices_len=[TOKENS]),
            use_tuned_config=False,
            enable_moe_shared_loras=outer == 1,
        )

    def run(self, expert_map=None, weight_on_input=False):
        output = torch.empty_like(self.x)
        unused = dict.fromkeys(("a1q_scale", "a2_scale", "workspace13", "workspace2", "expert_tokens_meta"))
        self.kernel.apply(
            output=output,
            hidden_states=self.x,
            w1=self.first,
            w2=self.down,
            topk_weights=self.weights,
            topk_ids=self.ids,
            activation=self.activation,
            global_num_experts=EXPERTS,
            expert_map=expert_map,
            apply_router_weight_on_input=weight_on_input,
            **unused,
        )
        return output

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
def test_each_activation_and_layout_of_the_pool(activation, layout, log):
    scene = Scene(activation, layout)
    assert (scene.expected() - scene.expected(slots=[-1] * TOKENS)).abs().max() > 0.1
    assert_close(scene.run(), scene.expected())
    assert log() == [
        "moiety runs the experts for TritonExperts: float32 weights on cpu, read in place, "
        "with vLLM's LoRA pool read in place"
    ]


def test_it_follows_writes_to_the_weights_and_the_pool():
    scene = Scene()
    scene.run()
    scene.first.data.neg_()
    scene.lora.w2_lora_b_stacked[0][2].data.normal_()
    scene.slots.copy_(scene.slots.flip(0))
    assert_close(scene.run(), scene.expected())


def test_expert_parallelism_with_gathered_slots_and_padding():
    scene, expert_map = Scene(), torch.tensor([-1, 0, 1, -1, 2, 3], dtype=torch.int32)
    scene.ids = torch.rand(TOKENS, len(expert_map)).topk(TOP_K).indices
    scene.ids[-1] = -1
    scene.lora.local_token_lora_mapping = gathered = scene.slots.flip(0).int()
    local = torch.where(scene.ids < 0, -1, expert_map[scene.ids])
    assert_close(scene.run(expert_map), scene.expected(slots=gathered, ids=local))


def test_rows_past_what_vllm_has_written_have_no_adapter():
    scene = Scene()
    scene.slots[5:], scene.lora.punica_wrapper.indices_len[0] = 1234, 5
    assert_close(scene.run(), scene.expected(slots=[0, -1, 2, 1, 0, -1, -1]))


def test_weights_that_vllm_has_put_on_the_input_are_not_applied_again():
    scene = Scene()
    assert_close(scene.run(weight_on_input=True), scene.expected(weights=torch.ones(TOKENS, TOP_K)))


def move_weights(scene):
    scene.run()
    scene.down = scene.down.clone()


LEFT = {
    "--fully-sharded-loras": lambda scene: setattr(scene.lora, "fully_sharded", True),
    "before their sum": lambda scene: setattr(scene.kernel, "post_gemm2_hook", print),
    "no activation swiglustep": lambda scene: setattr(scene, "activation", MoEActivation.SWIGLUSTEP),
    "intermediate_pad is set": lambda scene: setattr(scene.kernel.moe_config, "intermediate_pad", 8),
    "offloaded": lambda scene: setattr(scene.first, "_vllm_is_uva_offloaded", True),
    "have moved": move_weights,
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_it_cannot_run_is_left_to_vllm_with_one_message(reason, log):
    scene = Scene()
    LEFT[reason](scene)
    for _ in range(2):
        with pytest.raises(LeftToVllm):
            scene.run()
    [message] = [each for each in log() if "leaves experts to vLLM" in each]
    assert reason in message


def test_it_stays_off_in_another_version(monkeypatch, log):
    from moiety._vllm import hooks

    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    monkeypatch.setattr(hooks, "register_hooks", pytest.fail)
    _vllm.register()
    assert log() == ["moiety leaves experts to vLLM: the plug-in knows vLLM 0.36.0, and this is 9.0.0"]
