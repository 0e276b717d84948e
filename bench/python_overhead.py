"""How much time Python adds to a call of a layer, on the CPU and on a GPU if there is one.

    python bench/python_overhead.py

It times `layer(x, adapter_ids)`, with its output and workspace allocated and freed, against the library's own forward
on the same one-token batch with both given. That is called through the C interface, less the cost of an empty foreign
call. On a GPU both times are the host's: bursts are short enough that the queue never fills.
"""

from __future__ import annotations

import argparse
import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from saving import save_report

import moiety

BURSTS, CALLS = 400, 20
CASE = Path(__file__).parents[1] / "tests/cases/qwen3_moe"
MODEL, LAYER, ADAPTER = CASE / "model", 1, CASE / "adapters/fused_r4"

library = ctypes.CDLL(str(Path(moiety.__file__).parent / "lib/libmoiety.so"))
library.moiety_last_error.restype = ctypes.c_char_p


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("dtype", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 4),
    )

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Tensor:
        dtype = {torch.float32: 0, torch.int32: 3}[tensor.dtype]
        device = (1, tensor.device.index) if tensor.is_cuda else (0, 0)
        return cls(tensor.data_ptr(), device, dtype, tensor.ndim, tuple(tensor.shape), tensor.stride())


# The C interface takes structs that end early.
class Batch(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("input", Tensor), ("output", Tensor), ("adapter_ids", Tensor))


class Options(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("backend", ctypes.c_char_p),
        ("threads", ctypes.c_int32),
        ("max_adapters", ctypes.c_int32),
    )


def check(status: int) -> None:
    if status != 0:
        sys.exit(library.moiety_last_error().decode())


def microseconds(calls: dict[str, Callable[[], object]], settle: Callable[[], object]) -> dict[str, float]:
    """The median over bursts. The calls take turns, so that a change in the machine's speed touches all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(BURSTS):
        for name, call in calls.items():
            settle()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def measure(backend: str) -> dict[str, float]:
    layer = moiety.Layer.from_pretrained(MODEL, LAYER, backend=backend, threads=1)
    x = torch.randn(1, layer.hidden_size, device=layer.device)
    ids = torch.tensor([layer.load_adapter(ADAPTER)], dtype=torch.int32, device=layer.device)
    out, workspace = torch.empty_like(x), x.new_empty(layer.workspace_bytes(1), dtype=torch.uint8)

    handle, options = ctypes.c_void_p(), Options(ctypes.sizeof(Options), backend.encode(), 1, layer.max_adapters)
    check(library.moiety_layer_load(bytes(MODEL), LAYER, ctypes.byref(options), ctypes.byref(handle)))
    check(library.moiety_adapter_load(handle, 0, bytes(ADAPTER), None, None, None))
    batch = Batch(ctypes.sizeof(Batch), Tensor.of(x), Tensor.of(out), Tensor.of(ids))
    arguments = (
        handle,
        ctypes.byref(batch),
        ctypes.c_void_p(workspace.data_ptr()),
        ctypes.c_size_t(len(workspace)),
        None,
    )
    check(library.moiety_forward(*arguments))
    if not torch.equal(out, layer(x, ids)):
        sys.exit("the C interface and Python disagree")

    calls: dict[str, Callable[[], object]] = {
        "empty": partial(library.moiety_version, *arguments),
        "library": partial(library.moiety_forward, *arguments),
        "torch": partial(layer, x, ids),
        "torch, [B, S, H]": partial(layer, x[None], ids[None]),
        "torch, one id": partial(layer, x, 0),
        "torch, out=": partial(layer, x, ids, out=out),
    }
    if backend == "cpu":
        calls["NumPy"] = partial(layer, x.numpy(), ids.numpy())
    times = microseconds(calls, torch.cuda.synchronize if x.is_cuda else lambda: None)
    library.moiety_layer_destroy(handle)

    inside = times.pop("library") - times.pop("empty")
    print(f"{layer.device}: the library takes {inside:.1f} us, and Python adds")
    for name, total in times.items():
        print(f"  {total - inside:5.1f} us  {name}")
    return {name: total - inside for name, total in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    options = parser.parse_args()
    backends = ["cpu"] if moiety.best_device() == "cpu" else ["cpu", "cuda"]
    added = {backend: measure(backend) for backend in backends}
    rows = [{"backend": backend, "added_us": times} for backend, times in added.items()]
    save_report(options.json, rows)


if __name__ == "__main__":
    main()
