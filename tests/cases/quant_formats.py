"""Writers of the quantised checkpoint formats.

Weights are rounded to nearest, with no calibration. Before that, each group gets its own magnitude and offset, so that
a scale or zero point read from the wrong place changes the output visibly. Gate and up never share a scale or a g_idx.
Producer names in the configs are there for loaders that test them; this module writes every file.
"""

import re
import zlib
from dataclasses import dataclass, field, replace

import torch

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


def seeded(label):
    return torch.Generator().manual_seed(zlib.crc32(label.encode()))


def uniform(label, shape):
    """Values in [-1, 1) that depend on the label alone."""
    return torch.rand(shape, generator=seeded(label)) * 2 - 1


class Grid:
    """The cells of an [N,K] matrix that share a scale. A size of -1 spans the whole dimension."""

    def __init__(self, label, shape, rows, cols, act_order=False):
        n, k = shape
        self.label = label
        self.row = torch.arange(n) // (n if rows == -1 else rows)
        self.col = torch.arange(k) // (k if cols == -1 else cols)
        self.shape = (int(self.row[-1]) + 1, int(self.col[-1]) + 1)
        if act_order:
            self.col = self.col[torch.randperm(k, generator=seeded(f"{label}/order"))]

    def spread(self, cells):
        return cells.float()[self.row][:, self.col]

    def largest(self, values):
        """The maximum of each cell, or 0 if that is larger."""
        index = self.row[:, None] * self.shape[1] + self.col
        cells = torch.zeros(self.shape).flatten().scatter_reduce(0, index.flatten(), values.flatten(), "amax")
        return cells.view(self.shape)

    def vary(self, weight, offsets=False):
        """The weight with a magnitude for each cell and one for the whole matrix."""
        if offsets:
            weight = weight + weight.std() * self.spread(uniform(f"{self.label}/offset", self.shape))
            weight[0], weight[1] = weight[0].abs(), -weight[1].abs()  # zero points at both ends of the range
        octaves = uniform(f"{self.label}/cell", self.shape) + 0.6 * uniform(f"{self.label}/matrix", ())
        return weight * self.spread(0.8 * 2**octaves)


def to_integers(weight, grid, bits, symmetric, scale_dtype, least_zero=0):
    """Unsigned codes [N,K], zero points and scales by cell, and the weight that they stand for."""
    weight, top = grid.vary(weight, not symmetric), 2**bits - 1
    if symmetric:
        scale = (2 * grid.largest(weight.abs()) / top).to(scale_dtype)
        zero = torch.full(grid.shape, 2 ** (bits - 1))
    else:
        below = grid.largest(-weight)
        scale = ((grid.largest(weight) + below) / top).to(scale_dtype)
        zero = (below / scale.float()).round().clamp(least_zero, top).long()
    codes = ((weight / grid.spread(scale)).round() + grid.spread(zero)).clamp(0, top)
    return codes.long(), zero, scale, (codes - grid.spread(zero)) * grid.spread(scale)


def to_words(codes, bits, order=None):
    """Packs the last dimension into int32. Field i, counted from bit 0, takes element order[i]."""
    count = 32 // bits
    fields = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    words = (fields[..., order or list(range(count))] << bits * torch.arange(count)).sum(-1)
    return torch.where(words < 2**31, words, words - 2**32).int()


def to_fp8(weight, grid, scale_dtype, power_of_two=False):
    """E4M3 codes, scales by cell, and the weight that they stand for."""
    weight = grid.vary(weight)
    scale = grid.largest(weight.abs()) / FP8_MAX
    scale = (scale.log2().ceil().exp2() if power_of_two else scale).to(scale_dtype)
    codes = (weight / grid.spread(scale)).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return codes, scale, codes.float() * grid.spread(scale)


def to_fp4(weight, step):
    """E2M1 codes, two to a byte with the even column in the low half, and the weight that they stand for."""
    index = ((weight / step).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (index + 8 * (weight < 0)).to(torch.uint8)
    return codes[:, 0::2] + 16 * codes[:, 1::2], torch.where(weight < 0, -E2M1[index], E2M1[index]) * step


def to_mxfp4(label, weight):
    grid = Grid(label, weight.shape, 1, 32)
    weight = grid.vary(weight)
    exponent = (grid.largest(weight.abs()) / 6).log2().ceil()
    packed, dense = to_fp4(weight, grid.spread(exponent.exp2()))
    return packed, (exponent + 127).to(torch.uint8), dense


def to_nvfp4(label, weight, divide):
    """`divide` says whether the global scale divides the group scales or multiplies them."""
    grid = Grid(label, weight.shape, 1, 16)
    weight = grid.vary(weight)
    unit = weight.abs().max() / (6 * FP8_MAX)
    scale = (grid.largest(weight.abs()) / (6 * unit)).clamp(max=FP8_MAX).to(FP8)
    overall = 1 / unit if divide else unit
    packed, dense = to_fp4(weight, grid.spread(scale.float() / overall if divide else scale.float() * overall))
    return packed, scale, overall, dense


def input_range(label):
    """A plausible calibrated maximum of a projection's input."""
    return 6 + 2 * uniform(f"{label}/input", ())


class Format:
    """pack(label, name, weight) gives the tensors that replace `name`, and the float32 weight that
    they stand for. files() gives JSON files by name; that of config.json is its quantization_config."""

    dtype = torch.bfloat16  # of the tensors that stay unquantised


def beside(name, **tensors):
    return {name.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}


@dataclass
class Gptq(Format):
    bits: int
    group_size: int
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"
    extra: dict = field(default_factory=dict)  # more config keys; overrides under "dynamic" are obeyed
    dtype = torch.float16

    def pack(self, label, name, weight):
        rules = self.extra.get("dynamic", {}).items()
        module = name.removesuffix(".weight")
        own = replace(self, **next((rule for key, rule in rules if re.match(key.removeprefix("+:"), module)), {}))
        bias = int(own.checkpoint_format == "gptq")  # such files cannot hold a zero point of 0 in one field
        grid = Grid(label, weight.shape, 1, own.group_size, own.desc_act)
        codes, zero, scale, dense = to_integers(weight, grid, own.bits, own.sym, self.dtype, bias)
        return beside(
            name,
            qweight=to_words(codes, own.bits).T,
            qzeros=to_words(zero.T - bias, own.bits),
            scales=scale.T,
            g_idx=grid.col.int(),
        ), dense

    def files(self):
        config = dict(
            quant_method="gptq",
            bits=self.bits,
            group_size=self.group_size,
            sym=self.sym,
            desc_act=self.desc_act,
            checkpoint_format=self.checkpoint_format,
            **self.extra,
        )
        if not self.sym:
            config["meta"] = {"quantizer": ["gptqmodel:0.9.0"]}
        return {"config.json": config, "quantize_config.json": config}


@dataclass
class Awq(Format):
    group_size: int
    skip: list
    dtype = torch.float16

    def pack(self, label, name, weight):
        grid, order = Grid(label, weight.shape, 1, self.group_size), [0, 2, 4, 6, 1, 3, 5, 7]
        codes, zero, scale, dense = to_integers(weight, grid, 4, False, self.dtype)
        return beside(
            name, qweight=to_words(codes.T, 4, order), qzeros=to_words(zero.T, 4, order), scales=scale.T
        ), dense

    def files(self):
        return {
            "config.json": {
                "quant_method": "awq",
                "bits": 4,
                "group_size": self.group_size,
                "zero_point": True,
                "version": "gemm",
                "modules_to_not_convert": self.skip,
            }
        }


def ct_args(kind, bits, strategy, **options):
    return {
        "type": kind,
        "num_bits": bits,
        "strategy": strategy,
        "symmetric": True,
        "dynamic": False,
        "group_size": None,
        "block_structure": None,
        "actorder": None,
    } | options


def ct_files(layout, ignore, weights, inputs=None):
    group = {
        "targets": ["Linear"],
        "format": layout,
        "weights": weights,
        "input_activations": inputs,
        "output_activations": None,
    }
    return {
        "config.json": {
            "quant_method": "compressed-tensors",
            "format": layout,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignore,
            "kv_cache_scheme": None,
        }
    }


@dataclass
class CtInt(Format):
    bits: int
    group_size: int  # -1: the channel strategy
    ignore: list
    symmetric: bool = True
    actorder: str | None = None

    def pack(self, label, name, weight):
        grid = Grid(label, weight.shape, 1, self.group_size, self.actorder == "group")
        codes, zero, scale, dense = to_integers(weight, grid, self.bits, self.symmetric, self.dtype)
        tensors = {
            "weight_packed": to_words(codes, self.bits),
            "weight_scale": scale,
            "weight_shape": torch.tensor(weight.shape),
        }
        if not self.symmetric:
            tensors["weight_zero_point"] = to_words(zero.T, self.bits).T
        if self.actorder == "group":
            tensors["weight_g_idx"] = grid.col.int()
        return beside(name, **tensors), dense

    def files(self):
        strategy, size = ("channel", None) if self.group_size == -1 else ("group", self.group_size)
        return ct_files(
            "pack-quantized",
            self.ignore,
            ct_args("int", self.bits, strategy, group_size=size, symmetric=self.symmetric, actorder=self.actorder),
        )


@dataclass
class CtFp8(Format):
    strategy: str
    ignore: list

    def pack(self, label, name, weight):
        cell = {"tensor": (-1, -1), "channel": (1, -1), "block": (128, 128)}[self.strategy]
        codes, scale, dense = to_fp8(weight, Grid(label, weight.shape, *cell), self.dtype)
        if self.strategy != "tensor":
            return beside(name, weight=codes, weight_scale=scale), dense
        input_scale = (input_range(label) / FP8_MAX).to(self.dtype).view(1)
        return beside(name, weight=codes, weight_scale=scale.view(1), input_scale=input_scale), dense

    def files(self):
        inputs = {
            "tensor": ct_args("float", 8, "tensor"),
            "channel": ct_args("float", 8, "token", dynamic=True),
            "block": ct_args("float", 8, "group", dynamic=True, group_size=128),
        }[self.strategy]
        block = [128, 128] if self.strategy == "block" else None
        return ct_files(
            "float-quantized", self.ignore, ct_args("float", 8, self.strategy, block_structure=block), inputs
        )


@dataclass
class CtNvfp4(Format):
    ignore: list
    weight_only: bool = False

    def pack(self, label, name, weight):
        packed, scale, overall, dense = to_nvfp4(label, weight, divide=True)
        tensors = {"weight_packed": packed, "weight_scale": scale, "weight_global_scale": overall.view(1)}
        if not self.weight_only:
            tensors["input_global_scale"] = (6 * FP8_MAX / input_range(label)).view(1)
        return beside(name, **tensors), dense

    def files(self):
        weights = ct_args("float", 4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn")
        inputs = None if self.weight_only else weights | {"dynamic": "local"}
        return ct_files("nvfp4-pack-quantized", self.ignore, weights, inputs)


@dataclass
class CtMxfp4(Format):
    ignore: list

    def pack(self, label, name, weight):
        packed, scale, dense = to_mxfp4(label, weight)
        return beside(name, weight_packed=packed, weight_scale=scale), dense

    def files(self):
        weights = ct_args("float", 4, "group", group_size=32, scale_dtype="torch.uint8")
        return ct_files("mxfp4-pack-quantized", self.ignore, weights)


@dataclass
class BlockFp8(Format):
    extra: dict = field(default_factory=dict)  # more config keys; "scale_fmt" is obeyed

    def pack(self, label, name, weight):
        codes, scale, dense = to_fp8(
            weight, Grid(label, weight.shape, 128, 128), torch.float32, self.extra.get("scale_fmt") == "ue8m0"
        )
        return beside(name, weight=codes, weight_scale_inv=scale), dense

    def files(self):
        return {
            "config.json": dict(
                quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128], **self.extra
            )
        }


class GptOssMxfp4(Format):
    def pack(self, label, name, weight):
        experts, k, n = weight.shape  # the dense parameter is [E,in,out]; the blocks are [E,out,in]
        packed, scale, dense = to_mxfp4(label, weight.mT.reshape(-1, k))
        tensors = {f"{name}_blocks": packed.view(experts, n, -1, 16), f"{name}_scales": scale.view(experts, n, -1)}
        return tensors, dense.view(experts, n, k).mT

    def files(self):
        skip = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"config.json": {"quant_method": "mxfp4", "modules_to_not_convert": skip}}


@dataclass
class ModelOptNvfp4(Format):
    exclude: list
    in_config: bool = True  # False: hf_quant_config.json alone says that the model is quantised

    def pack(self, label, name, weight):
        packed, scale, overall, dense = to_nvfp4(label, weight, divide=False)
        return beside(
            name,
            weight=packed,
            weight_scale=scale,
            weight_scale_2=overall,
            input_scale=input_range(label) / (6 * FP8_MAX),
        ), dense

    def files(self):
        producer = {"name": "modelopt", "version": "0.47.0"}
        summary = {
            "quant_algo": "NVFP4",
            "kv_cache_quant_algo": None,
            "group_size": 16,
            "exclude_modules": self.exclude,
        }
        files = {"hf_quant_config.json": {"producer": producer, "quantization": summary}}
        if self.in_config:
            args = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
            group = {"targets": ["Linear"], "weights": args, "input_activations": args}
            files["config.json"] = {
                "quant_method": "modelopt",
                "quant_algo": "NVFP4",
                "producer": producer,
                "config_groups": {"group_0": group},
                "ignore": self.exclude,
            }
        return files
