"""llama.cpp's experts: `ggml_mul_mat_id` on the CPU, called in the shared libraries of an installation."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

import torch
from int4 import Int4
from torch import Tensor
from workload import Batch, Contender, Forward, Model

# ggml_type
F32, Q4_0, I32, BF16 = 0, 2, 26, 30
Q4_0_BLOCK = 32


class _ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "version": (c_char_p,),
    "init": (c_void_p, _ContextOptions),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "new_tensor_3d": (c_void_p, c_void_p, c_int, c_int64, c_int64, c_int64),
    "get_data": (c_void_p, c_void_p),
    "mul_mat_id": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "swiglu": (c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}
_REPACKING_BUFFER_TYPE = "_Z35ggml_backend_cpu_repack_buffer_typev"


def _q4_0(weight: Int4) -> Tensor:
    """The same values in blocks of an f16 scale and 16 bytes, of which byte i holds codes i and i + 16."""
    first, second = weight.codes.unflatten(-1, (-1, Q4_0_BLOCK // 2)).chunk(2, dim=-1)
    codes = torch.stack((first & 15 | second << 4, first >> 4 | second & 240), dim=-1).flatten(-2)
    scales = weight.scales.half().repeat_interleave(weight.group_size // Q4_0_BLOCK, dim=-1)
    return torch.cat((scales[..., None].view(torch.uint8), codes), dim=-1)


class Ggml:
    def __init__(self, folder: Path) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._library, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
        self._backend = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        self.isa = next((each for each in ("avx512", "avx2", "neon", "sse3") if self._has(each)), "scalar")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(self._library, f"ggml_{name}")
        return function

    def contenders(self, model: Model) -> list[Contender]:
        """llama.cpp repacks Q4_0 where it has kernels for that. Either layout may be the faster."""
        layouts = {"as stored": self.backend_cpu_buffer_type()}
        if isinstance(model.down, Int4) and self.isa in ("avx512", "avx2"):
            repacking = getattr(self._library, _REPACKING_BUFFER_TYPE)
            repacking.restype = c_void_p
            layouts["repacked"] = repacking()
        stored = [_q4_0(each) if isinstance(each, Int4) else each for each in (model.gate_up, model.down)]
        return [
            Contender(f"ggml {self.isa}", partial(self._forward, model, *self._load(model, stored, kind)), None, layout)
            for layout, kind in layouts.items()
        ]

    def _has(self, feature: str) -> bool:
        return bool(getattr(self._library, f"ggml_cpu_has_{feature}")())

    def _context(self) -> Any:
        return self.init(_ContextOptions(1 << 20, None, True))

    def _set(self, tensor: int, values: Tensor) -> None:
        self.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)

    def _load(self, model: Model, stored: list[Tensor], buffer_type: int) -> tuple[int, int]:
        shape, context = model.shape, self._context()
        kind = Q4_0 if isinstance(model.down, Int4) else BF16
        gate_up = self.new_tensor_3d(context, kind, shape.hidden, 2 * shape.width, shape.experts)
        down = self.new_tensor_3d(context, kind, shape.width, shape.hidden, shape.experts)
        self.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        self._set(gate_up, stored[0])
        self._set(down, stored[1])
        return gate_up, down

    def _forward(self, model: Model, gate_up: int, down: int) -> Forward:
        """It gives [T, k, H]. The weighted sum, the graph and the conversion of inputs are left out of ggml's time."""
        shape = model.shape
        graphs: dict[Batch, tuple[int, Tensor]] = {}

        def build(batch: Batch) -> tuple[int, Tensor]:
            tokens, context = len(batch.x), self._context()
            x = self.new_tensor_3d(context, F32, shape.hidden, 1, tokens)
            ids = self.new_tensor_2d(context, I32, shape.top_k, tokens)
            y = self.mul_mat_id(context, down, self.swiglu(context, self.mul_mat_id(context, gate_up, x, ids)), ids)
            graph = self.new_graph(context)
            self.build_forward_expand(graph, y)
            self.backend_alloc_ctx_tensors_from_buft(context, self.backend_cpu_buffer_type())
            self._set(x, batch.x.float())
            self._set(ids, batch.expert_ids)
            values = (ctypes.c_float * (tokens * shape.top_k * shape.hidden)).from_address(self.get_data(y))
            return graph, torch.frombuffer(values, dtype=torch.float32).view(tokens, shape.top_k, shape.hidden)

        def forward(batch: Batch) -> Tensor:
            if batch not in graphs:
                graphs[batch] = build(batch)
            graph, output = graphs[batch]
            if status := self.backend_graph_compute(self._backend, graph):
                raise RuntimeError(f"ggml failed with status {status}")
            return output

        return forward
