"""One of SGLang's layers, filled from a quantised checkpoint's tensors by SGLang's own config, method and loader."""

import itertools
from unittest import mock

import quant_formats as formats
import torch
from scene import Scene
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.runtime_context import get_flags
from sglang_model import OneLayer

PREFIX = "model.layers.0.mlp.experts"
# The writer, SGLang's name for the format, and the runner that its arguments resolve to on Hopper.
CHECKPOINTS = {
    "gptq4": (formats.Gptq(4, 128), "gptq_marlin", "auto"),
    "gptq8_by_row": (formats.Gptq(8, -1), "gptq_marlin", "auto"),
    "gptq4_act_order": (formats.Gptq(4, 32, desc_act=True), "gptq_marlin", "auto"),
    "awq": (formats.Awq(64, []), "awq_marlin", "auto"),
    "wna16_zeros": (formats.Gptq(4, 64, sym=False), "moe_wna16", "auto"),
    "wna16_int8": (formats.Gptq(8, 64), "moe_wna16", "auto"),
    "ct_int4": (formats.CtInt(4, 32, []), "compressed-tensors", "auto"),
    "ct_int4_triton": (formats.CtInt(4, 128, []), "compressed-tensors", "triton"),
    "ct_int4_act_order": (formats.CtInt(4, 64, [], actorder="group"), "compressed-tensors", "auto"),
    "ct_int8_by_row": (formats.CtInt(8, -1, []), "compressed-tensors", "auto"),
    "ct_mxfp4": (formats.CtMxfp4([]), "compressed-tensors", "auto"),
    "ct_nvfp4": (formats.CtNvfp4([], weight_only=True), "compressed-tensors", "auto"),
    "modelopt_nvfp4": (formats.ModelOptNvfp4([]), "modelopt_fp4", "marlin"),
    "gpt_oss": (formats.GptOssMxfp4(), "mxfp4", "marlin"),
}
_draws = itertools.count()


class FromCheckpoint(OneLayer):
    def quant_config(self):
        writer, name, _ = CHECKPOINTS[self.format]
        # Without a GPU, SGLang does not list MXFP4, and finds that Marlin has no formats.
        with mock.patch("sglang.srt.layers.quantization.awq.awq.verify_marlin_supported"):
            config = {**QUANTIZATION_METHODS, "mxfp4": Mxfp4Config}[name].from_config(writer.files()["config.json"])
        config.packed_modules_mapping = {}
        return config

    def load(self):
        shape = self.shape
        self.gate_up = torch.empty(shape.experts, 2 * shape.width, shape.hidden, device=self.device)
        self.down = torch.empty(shape.experts, shape.hidden, shape.width, device=self.device)
        self.biases = (None, None)
        self.draw_weights()
        self.layer.quant_method.process_weights_after_loading(self.layer)

    def draw_weights(self):
        if self.format == "gpt_oss":
            self.biases = self.draw_stack("w13", self.gate_up), self.draw_stack("w2", self.down)
            return
        for expert in range(self.shape.experts):
            self.draw_expert(expert)

    def draw_expert(self, expert):
        """As a model's `load_weights` does, by the parameters' names."""
        writer, parameters, draw = CHECKPOINTS[self.format][0], dict(self.named_parameters()), next(_draws)
        mapping = FusedMoE.make_expert_params_mapping("gate_proj", "down_proj", "up_proj", self.shape.experts)
        gate, up = self.gate_up[expert].chunk(2)
        for part, values in {"gate": gate, "up": up, "down": self.down[expert]}.items():
            # Quantisers give gate and up one act-order, since they see the same inputs. The label decides it.
            label = f"{draw}/{part == 'down' if 'act_order' in self.format else part}"
            weight = torch.randn(values.shape) * values.shape[1] ** -0.5
            tensors, dense = writer.pack(label, f"{PREFIX}.{expert}.{part}_proj.weight", weight)
            values.copy_(dense)
            for name, tensor in tensors.items():
                ((own, stored, _, shard),) = (row for row in mapping if row[1] in name)
                parameter = parameters[name := name.replace(stored, own)]
                parameter.weight_loader(parameter, tensor.contiguous(), name, shard_id=shard, expert_id=expert)

    def draw_stack(self, stack, values):
        weight = torch.randn(values.mT.shape) * values.shape[2] ** -0.5
        tensors, dense = CHECKPOINTS[self.format][0].pack(str(next(_draws)), "", weight)
        values.copy_(dense.mT)
        bias = (torch.randn(values.shape[:2]) * 0.3).to(self.device, self.dtype)
        loaded = {"weight": tensors["_blocks"].flatten(2), "weight_scale": tensors["_scales"], "weight_bias": bias}
        for field, tensor in loaded.items():
            parameter = dict(self.named_parameters())[name := f"{PREFIX}.{stack}_{field}"]
            parameter.weight_loader(parameter, tensor, weight_name=name, shard_id=None, expert_id=None)
        return bias


def loaded_scene(format, **options):
    writer, _, runner = CHECKPOINTS[format]
    with get_flags().moe.override(runner_backend=MoeRunnerBackend(runner)):
        return Scene(format, writer.dtype, kind=FromCheckpoint, **{"serves_fused_mxfp4": False, **options})
