"""What the plug-in cannot run stays vLLM's, with one message."""

import copy
import operator
from unittest import mock

import peft
import pytest
import quant_formats as formats
import torch
import vllm
from checkpoints import IGNORE, Checkpoint, Plain
from loaded import ADAPTERS, Loaded, make_config, make_layer
from vllm import envs
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

from moiety import UnsupportedError, _vllm
from moiety._vllm import hooks

SIZES = 4, 2, 32, 16
# For each reason, a part of the engine's config and its value, and the layer's options.
LEFT = {
    "--fully-sharded-loras": ("lora_config.fully_sharded_loras", True, {}),
    "--lora-dtype": ("lora_config.lora_dtype", torch.bfloat16, {}),
    "offloaded": ("offload_config.uva.cpu_offload_gb", 1, {}),
    "elastic": ("parallel_config.enable_elastic_ep", True, {}),
    "before their sum": ("model_config.hf_text_config.model_type", "ergo", {}),
    "kernels of its own": ("model_config.hf_text_config.model_type", "flint", {}),
    "--moe-backend names marlin": ("kernel_config.moe_backend", "marlin", {}),
    "no activation swiglustep": ("kernel_config.moe_backend", "auto", {"activation": "swiglustep"}),
    "intermediate_pad is set": ("kernel_config.moe_backend", "auto", {"intermediate_pad": 8}),
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return make_config(Checkpoint(tmp_path_factory.mktemp("any"), Plain(torch.float16)), **ADAPTERS)


def assert_left(layers, reason, log):
    for layer in layers:
        layer.quant_method.process_weights_after_loading(layer)
        assert type(layer.quant_method.moe_kernel.fused_experts) is TritonExperts
        assert "apply" not in vars(layer.quant_method)
    [message] = log
    assert message.startswith("moiety leaves experts to vLLM: ")
    assert reason in message


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_known_as_the_layer_is_made(config, reason, log, monkeypatch):
    path, value, options = LEFT[reason]
    owner, _, name = path.rpartition(".")
    monkeypatch.setattr(operator.attrgetter(owner)(config), name, value)
    assert_left([make_layer(config, *SIZES, params_dtype=torch.float16, **options) for _ in range(2)], reason, log)


def test_what_a_model_adds_to_its_layer_later(config, log):
    layer = make_layer(config, *SIZES, params_dtype=torch.float16)
    layer.w2_pre_scale = torch.nn.Parameter(torch.ones(4))
    assert_left([layer], "a parameter w2_pre_scale", log)


def test_a_format_that_neither_can_run_gets_vllms_error(tmp_path, log):
    checkpoint = Checkpoint(tmp_path, formats.CtInt(8, 64, IGNORE, symmetric=False))
    with pytest.raises((NotImplementedError, KeyError), match="uint8"):
        Loaded(checkpoint, **ADAPTERS, fully_sharded_loras=True)


def test_a_layer_without_vllms_padding_is_never_given_back(tmp_path):
    checkpoint = Checkpoint(tmp_path, formats.GptOssMxfp4(), 160, 96)
    refusal = mock.patch("moiety._vllm.bound.PackedLayer", side_effect=UnsupportedError("no"))
    with refusal, pytest.raises(UnsupportedError, match="unset MOIETY_VLLM"):
        Loaded(checkpoint, **ADAPTERS)


def test_compiled_models_are_cached_apart_from_vllms_own(config):
    assert "MOIETY_VLLM" in envs.compile_factors()


def test_it_stays_off_in_another_version(monkeypatch, log):
    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    monkeypatch.setattr(hooks, "register_hooks", pytest.fail)
    _vllm.register()
    assert log == ["moiety leaves experts to vLLM: the plug-in knows vLLM 0.26.0 and 0.36.0, and this is 9.0.0"]


@torch.no_grad()
def test_lora_on_a_router_is_not_skipped(tmp_path):
    checkpoint = Checkpoint(tmp_path, Plain(torch.float16))
    config = peft.LoraConfig(target_modules=[], target_parameters=["mlp.gate.weight"], init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(checkpoint.dense), config).save_pretrained(tmp_path / "a")
    with pytest.raises(UnsupportedError, match="cannot apply LoRA to this router"):
        Loaded(checkpoint, **ADAPTERS).use(["a"])


def test_the_adapters_with_which_vllm_warms_up_may_cover_the_router(tmp_path):
    manager = Loaded(Checkpoint(tmp_path, Plain(torch.float16)), **ADAPTERS).manager
    assert manager.add_dummy_lora(LoRARequest("warm-up", 1, "/nowhere"), rank=8)
