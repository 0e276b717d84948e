"""Quantised experts that are kept once, in an engine's parameters: packing, unpacking and updates."""

import dataclasses
import itertools

import pytest
import torch

import moiety
from moiety._serving import packings
from moiety._serving.packed import PackedLayer, close_open_layer
from moiety._serving.stored import Field, Geometry, Scheme

DEVICES = ["cpu"] + (["cuda"] if moiety.best_device() != "cpu" else [])
EXPERTS, HIDDEN, WIDTH = 3, 256, 96
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

GPTQ = Scheme(
    format="int4",
    group_size=32,
    codes=Field("codes", packings.WORDS_OF_INPUTS),
    scales=Field("scales", packings.TRANSPOSED),
)
FP4 = Scheme(format="fp4", group_size=32, codes=Field("codes", packings.BYTES), scales=Field("scales"))
SCHEMES = {
    "gptq": GPTQ,
    "gptq_by_row": dataclasses.replace(GPTQ, group_size=-1),
    "gptq8": dataclasses.replace(GPTQ, format="int8"),
    "act_order": dataclasses.replace(GPTQ, group_index=Field("order")),
    "awq": dataclasses.replace(
        GPTQ, codes=Field("codes", packings.AWQ_CODES), zeros=Field("zeros", packings.AWQ_ZEROS)
    ),
    "mxfp4": dataclasses.replace(FP4, bias="bias"),
    "nvfp4": dataclasses.replace(FP4, group_size=16, global_scale=Field("global", packings.RECIPROCAL)),
}


def words(values, bits, order=None):
    """Packs the last axis into int32, by arithmetic."""
    values = values.long().unflatten(-1, (-1, 32 // bits))
    values = values if order is None else values[..., order]
    return (values << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def draw(name, rows, inputs, dtype, halves):
    """A stack's tensors as an engine holds them, and its values."""
    scheme = SCHEMES[name]
    bits, size = 8 if scheme.format == "int8" else 4, scheme.group_size if scheme.group_size > 0 else inputs
    codes, shape = torch.randint(2**bits, (EXPERTS, rows, inputs)), (EXPERTS, rows, inputs // size)
    order = (torch.arange(inputs) // size).expand(EXPERTS, -1)
    tensors = {}
    if name == "act_order":
        order = tensors["order"] = (torch.rand(EXPERTS, inputs).argsort() // size).int()

    def spread(tensor):
        return tensor.float().gather(2, order.long()[:, None].expand(-1, rows, -1))

    if name == "mxfp4":
        scales = torch.randint(119, 123, shape, dtype=torch.uint8)
        tensors |= {"codes": words(codes, 4).view(torch.uint8), "scales": scales, "bias": torch.randn(shape[:2])}
        return tensors, E2M1[codes] * spread(2.0 ** (scales.float() - 127))
    if name == "nvfp4":
        scales, divisor = (torch.rand(shape) + 0.5).to(torch.float8_e4m3fn), torch.rand(EXPERTS, halves) * 40 + 30
        tensors |= {"codes": words(codes, 4).view(torch.uint8), "scales": scales, "global": divisor.squeeze(1)}
        return tensors, E2M1[codes] * spread(scales) / divisor.repeat_interleave(rows // halves, 1)[..., None]
    scales, zeros = ((torch.rand(shape) + 0.5) / 2 ** (bits + 2)).to(dtype), torch.full(shape, 2 ** (bits - 1))
    tensors |= {"codes": words(codes, bits).mT.contiguous(), "scales": scales.mT.contiguous()}
    if name == "awq":
        zeros, awq = torch.randint(5, 11, shape), [0, 2, 4, 6, 1, 3, 5, 7]
        tensors |= {"codes": words(codes.mT, 4, awq), "zeros": words(zeros.mT, 4, awq)}
    return tensors, (codes - spread(zeros)) * spread(scales)


def load_expert(parameter, values, expert):
    parameter.data[expert] = values


class Engine(torch.nn.Module):
    def __init__(self, name, device, dtype=torch.bfloat16):
        super().__init__()
        self.name, self.device, self.dtype = name, device, dtype
        self.tensors, self.values = self.draw()
        for key, tensor in self.tensors.items():
            self.register_parameter(key, torch.nn.Parameter(tensor.to(device, copy=True), requires_grad=False))
            getattr(self, key).weight_loader = load_expert
        self.x = torch.randn(EXPERTS, HIDDEN).to(device, dtype)
        self.routing = moiety.Routing(
            torch.arange(EXPERTS, device=device)[:, None], torch.ones(EXPERTS, 1, device=device)
        )

    def draw(self):
        stacks = {"w13": (2 * WIDTH, HIDDEN, self.dtype, 2), "w2": (HIDDEN, WIDTH, self.dtype, 1)}
        drawn = {stack: draw(self.name, *sizes) for stack, sizes in stacks.items()}
        tensors = {f"{stack}_{key}": each for stack in stacks for key, each in drawn[stack][0].items()}
        return tensors, {stack: drawn[stack][1] for stack in stacks}

    def pack(self, **geometry):
        self.geometry = Geometry(**{"hidden": HIDDEN, "width": WIDTH, "dtype": self.dtype, **geometry})
        self.packed = PackedLayer(self, SCHEMES[self.name], self.geometry)
        self.experts = self.packed.experts(moiety.ExpertsConfig(top_k=1))
        return self

    def update(self, stack, expert):
        tensors, values = self.draw()
        self.values[stack][expert] = values[stack][expert]
        for key in (key for key in tensors if key.startswith(stack)):
            self.tensors[key][expert] = tensors[key][expert]
            getattr(self, key).weight_loader(getattr(self, key), tensors[key][expert], expert)

    def run(self):
        return self.experts(self.x[:, : self.geometry.hidden], self.routing)

    def check(self, output):
        hidden, width = self.geometry.hidden, self.geometry.width
        first = self.values["w13"][..., :hidden] @ self.x.cpu().float()[:, :hidden, None]
        first = first[..., 0] + self.tensors.get("w13_bias", 0)
        gate, up = (first[:, 0::2], first[:, 1::2]) if self.geometry.interleaved else first.chunk(2, 1)
        inner = (torch.nn.functional.silu(gate) * up)[:, :width, None]
        expected = ((self.values["w2"][..., :width] @ inner)[..., 0] + self.tensors.get("w2_bias", 0))[:, :hidden]
        assert ((output.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SCHEMES)
def test_an_update_of_one_matrix_keeps_every_other_byte(name, device, dtype):
    engine = Engine(name, device, dtype).pack()
    engine.check(engine.run())
    assert engine.w13_codes.numel() == engine.w2_scales.numel() == engine.experts.copied_bytes * (device == "cuda") == 0
    engine.update("w13", 1)
    close_open_layer()
    engine.update("w2", 2)
    close_open_layer()
    engine.check(engine.run())
    with engine.packed.opened():
        for key, tensor in engine.tensors.items():
            assert getattr(engine, key).cpu().view(torch.uint8).equal(tensor.view(torch.uint8)), key
    close_open_layer()


@pytest.mark.parametrize("device", DEVICES)
def test_padding_and_alternate_rows(device):
    engine = Engine("mxfp4", device).pack(hidden=192, width=64, interleaved=True)
    engine.check(engine.run())
    engine.update("w13", 0)
    close_open_layer()
    engine.check(engine.run())


@pytest.mark.parametrize("device", DEVICES)
def test_one_layer_is_unpacked_at_a_time(device):
    first, second = Engine("gptq", device).pack(), Engine("awq", device).pack()
    first.update("w2", 0)
    assert first.w13_codes.numel() > 0
    second.update("w2", 0)
    assert first.w13_codes.numel() == 0
    first.check(first.run())
    close_open_layer()
    second.check(second.run())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["act_order", "awq", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("byte", [0, 255])
def test_an_update_in_buckets_after_the_engine_has_released_its_memory(byte, name, device):
    engine = Engine(name, device).pack()
    for parameter in engine.parameters():
        if parameter.numel():
            parameter.data.view(torch.uint8).fill_(byte)
    for stack, expert in itertools.product(("w13", "w2"), range(EXPERTS)):
        engine.update(stack, expert)
        close_open_layer()
        output = engine.run()  # a GPU checks the orders when it packs, and the CPU only here
    engine.check(output)


def test_a_refusal_leaves_the_layer_as_it_was():
    engine = Engine("gptq", "cpu")
    engine.w2_scales.data = torch.cat([engine.w2_scales] * 2, dim=1)  # as act-order has them under tensor parallelism
    with pytest.raises(moiety.UnsupportedError, match="not whole groups"):
        engine.pack()
    assert engine.w13_codes.equal(engine.tensors["w13_codes"])
    assert engine.w13_codes.weight_loader is load_expert


@pytest.mark.skipif("cuda" not in DEVICES, reason="no GPU that this build can use")
@pytest.mark.parametrize("name", ["act_order", "nvfp4"])
def test_a_graph_follows_updates_and_experts_that_the_engine_moves(name):
    engine = Engine(name, "cuda").pack()
    engine.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = engine.run()
    engine.update("w13", 0)
    close_open_layer()
    for tensor in (*engine.parameters(), *engine.values.values()):
        tensor.data.view(torch.uint8).copy_(tensor.data.view(torch.uint8).roll(1, 0)) if tensor.numel() else None
    graph.replay()
    engine.check(output)
