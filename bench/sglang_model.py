"""A model of one MoE layer in SGLang's own `FusedMoE`, LoRA manager and pool, for the plug-in's tests and timing."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_lora, get_server_args, publish
from sglang.srt.server_args import ServerArgs
from torch import Tensor
from transformers import Qwen3MoeConfig
from workload import Shape

GROUP = 128
_PREFIX = "model.layers.0.mlp.experts"


def start(device: str) -> None:
    """What a scheduler's process does before it loads a model, with the plug-in switched on."""
    os.environ.update(MOIETY_SGLANG="1", SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    load_plugins()
    if not hasattr(MoeRunner.run, "__wrapped__"):
        raise RuntimeError("SGLang did not load the plug-in; is the package moiety installed?")
    arguments = ServerArgs(model_path="dummy", device=device, moe_runner_backend="triton")
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    initialize_moe_config()
    store = f"file://{tempfile.mkdtemp()}/store"
    parallel_state.init_distributed_environment(1, 0, store, local_rank=0, backend="gloo")
    parallel_state.initialize_model_parallel(backend="gloo")


@contextlib.contextmanager
def without_plugin() -> Iterator[None]:
    with mock.patch.object(MoeRunner, "run", MoeRunner.run.__wrapped__):
        yield


def _fill(codes: Tensor, scales: Tensor | None) -> Tensor:
    """Writes random weights, plain or FP8, and returns their values."""
    if scales is None:
        return codes.normal_(std=codes.shape[2] ** -0.5)
    values = codes.copy_(torch.randn(codes.shape, device=codes.device)).float()
    scales.uniform_(0.5, 1.5).div_(values.std() * values.shape[2] ** 0.5)
    grid = scales.view(-1, 1, 1) if scales.ndim == 1 else scales
    for axis in (1, 2):
        grid = grid.repeat_interleave(values.shape[axis] // grid.shape[axis], dim=axis)
    return values * grid


class OneLayer(torch.nn.Module):
    """`format` is plain, fp8 or fp8_tensor, and `options` go to `FusedMoE`.

    `gate_up` and `down` are the weights' values, whatever their format.
    """

    def __init__(self, shape: Shape, format: str, dtype: torch.dtype, device: str, **options: Any) -> None:
        super().__init__()
        self.shape, self.format, self.dtype, self.device = shape, format, dtype, device
        self.config = Qwen3MoeConfig(
            num_hidden_layers=1,
            hidden_size=shape.hidden,
            moe_intermediate_size=shape.width,
            num_experts=shape.experts,
            dtype=dtype,
        )
        sizes = (shape.experts, shape.hidden, shape.width, 0, shape.top_k)
        with torch.device(device):
            layer = FusedMoE(*sizes, params_dtype=dtype, quant_config=self.quant_config(), prefix=_PREFIX, **options)
        mlp = torch.nn.ModuleDict({"mlp": torch.nn.ModuleDict({"experts": layer})})
        self.model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([mlp])})
        self.adapters: Any = None
        self.load()

    def quant_config(self) -> Any:
        if self.format == "plain":
            return None
        return Fp8Config(True, weight_block_size=[GROUP, GROUP] if self.format == "fp8" else None)

    def load(self) -> None:
        for parameter in self.layer.parameters():
            parameter.fill_(1)
        self.layer.quant_method.process_weights_after_loading(self.layer)
        self.draw_weights()

    @property
    def experts(self) -> Any:
        return self.get_submodule(_PREFIX)

    @property
    def layer(self) -> Any:
        return getattr(self.experts, "base_layer", self.experts)

    def quant_info(self) -> Any:
        return self.layer.quant_method.get_triton_quant_info(self.layer)

    def draw_weights(self) -> None:
        info = self.quant_info()
        self.gate_up = _fill(info.w13_weight.data, info.w13_scale)
        self.down = _fill(info.w2_weight.data, info.w2_scale)
        self.biases = (info.b13, info.b2)
        for bias in self.biases:
            if bias is not None:
                bias.normal_(std=0.3)

    def get_hidden_dim(self, module: str, layer: int) -> tuple[int, int]:
        hidden, width = self.shape.hidden, self.shape.width
        return (width, hidden) if "down" in module else (hidden, self.get_stacked_multiply(module) * width)

    def get_stacked_multiply(self, module: str) -> int:
        return 2 if "gate_up" in module and self.layer.moe_runner_config.is_gated else 1

    def enable_lora(self, slots: int, rank: int, backend: str = "triton", **arguments: Any) -> None:
        with get_lora().override(**arguments):
            self.adapters = LoRAManager(
                base_model=self,
                base_hf_config=self.config,
                max_device_loras=slots,
                load_config=LoadConfig(),
                dtype=self.dtype,
                server_args=get_server_args(),
                lora_backend=backend,
                max_lora_rank=rank,
                target_modules={"gate_up_proj", "down_proj"},
            )

    def finish_loading(self) -> None:
        """Runs the plug-in's hook on `ModelRunner.initialize`, for a runner that has nothing left to do itself."""
        ModelRunner.initialize(mock.Mock(model=self, device=self.device, startup_weight_load=None))

    def updater(self) -> Any:
        unused = dict.fromkeys(("model_config", "update_model_fields", "recapture_cuda_graph", "get_model_runner"))
        return WeightUpdater(
            tp_rank=0, device=self.device, gpu_id=0, custom_weight_loaders={}, get_model=lambda: self, **unused
        )

    def update(self, write: Callable[[], None]) -> tuple[bool, str]:
        """Has SGLang's `WeightUpdater` call `write` as the model's `load_weights`."""
        self.load_weights = lambda tensors: write()
        result: tuple[bool, str] = self.updater().load_weights_from_distributed([])
        return result

    def load_adapter(self, name: str, factors: dict[str, tuple[Tensor, Tensor]], scale: float = 1) -> Any:
        """`factors` are A and B of "gate", "up" and "down", with the experts on the first axis."""
        tensors = {
            f"base_model.model.{_PREFIX}.{target}_proj.lora_{letter}.weight": factor
            for target, pair in factors.items()
            for letter, factor in zip("AB", pair, strict=True)
        }
        rank = next(iter(tensors.values())).shape[1]
        targets = [f"{target}_proj" for target in factors]
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank, "target_modules": targets}
        return self.adapters.load_lora_adapter_from_tensors(LoRARef(name, name, name, False), tensors, config)

    def schedule(self, names: Sequence[str | None], lengths: Sequence[int] | None = None) -> None:
        """Prepares a batch with these requests' adapters: a prefill of `lengths`, or else a decode step."""
        batch = SimpleNamespace(lora_ids=list(names), batch_size=len(names), forward_mode=ForwardMode.DECODE)
        batch.return_logprob = batch.is_prefill_only = False
        if lengths is not None:
            batch.forward_mode, batch.extend_num_tokens = ForwardMode.EXTEND, sum(lengths)
            batch.extend_seq_lens_cpu = list(lengths)
            batch.extend_seq_lens = torch.tensor(lengths, dtype=torch.int32, device=self.device)
        self.adapters.fetch_new_loras(set(names))
        self.adapters.prepare_lora_batch(batch)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routing = StandardTopKOutput(weights, ids, None)
        output: Tensor = self.experts(x, routing)
        return output
