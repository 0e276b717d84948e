"""`deep_ep.Buffer` over gloo, with the rows and handles laid out as the source of sgl-deep-ep 0.1.3rc3 defines them.

Each rank gathers everything and keeps its share. What DeepEP leaves unwritten is filled with values that do harm.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from sglang.srt.layers.moe.token_dispatcher import deepep

DONE = SimpleNamespace(current_stream_wait=lambda: None)


def to_fp8(x, *sizes, **options):
    groups = x.float().unflatten(-1, (x.shape[-1] // 128, 128))
    scales = groups.abs().amax(-1).clamp(min=1e-4) / 448
    return (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales


class Buffer:
    across_nodes = False

    def __init__(self, group):
        self.group, self.group_size, self.rank = group, group.size(), group.rank()
        self._last = {}

    capture = staticmethod(lambda: None)

    def _gather(self, value):
        values = [None] * self.group_size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def _stack(self, name, tensor):
        """Every rank's tensor. A graph cannot reach the others, so it reads what they sent in the last eager call."""
        key = name, tensor.shape, tensor.dtype
        if key not in self._last:
            self._last[key] = tensor.new_empty(self.group_size, *tensor.shape)
        if not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._last[key].copy_(torch.stack(self._gather(tensor.cpu())))
        self._last[key][self.rank].copy_(tensor)
        return self._last[key]

    def get_dispatch_layout(self, topk_idx, num_experts, **options):
        per_expert = (topk_idx[..., None] == torch.arange(num_experts, device=topk_idx.device)).sum(1)
        is_token_in_rank = per_expert.unflatten(1, (self.group_size, -1)).any(2)
        return is_token_in_rank.sum(0).int(), None, per_expert.sum(0).int(), is_token_in_rank, DONE

    def _send(self, rows, is_token_in_rank):
        """Rows arrive in the order of their ranks, and then of their tokens."""
        everyone = self._gather((rows.cpu().contiguous().view(torch.uint8), is_token_in_rank.cpu()))
        return torch.cat([each[wanted[:, self.rank]] for each, wanted in everyone]).view(rows.dtype).to(rows.device)

    def dispatch(self, x, handle=None, *, config, topk_idx=None, topk_weights=None, is_token_in_rank=None, **options):
        if handle is not None:
            assert x.is_contiguous() and x.shape[1] * x.element_size() % 16 == 0
            return self._send(x, handle[0 if self.across_nodes else 4]), None, None, None, None, DONE
        wanted = is_token_in_rank
        rows = tuple(self._send(each, wanted) for each in x) if isinstance(x, tuple) else self._send(x, wanted)
        experts = len(options["num_tokens_per_expert"]) // self.group_size
        ids = self._send(topk_idx, wanted) - self.rank * experts
        here = (ids >= 0) & (ids < experts)
        ids, weights = ids.where(here, -1), self._send(topk_weights, wanted) * here
        tokens = self._send(torch.arange(len(wanted), dtype=torch.int32, device=ids.device)[:, None], wanted)[:, 0]
        prefix = torch.stack(self._gather(options["num_tokens_per_rank"].cpu())).cumsum(0).int().to(ids.device)
        self._normal = tokens, prefix, len(wanted)
        handle = (wanted, *[None] * 9) if self.across_nodes else (prefix, None, None, tokens, wanted, None)
        return rows, ids, weights, [int((ids == expert).sum()) for expert in range(experts)], handle, DONE

    def combine(self, x, handle, **options):
        tokens, prefix, count = self._normal
        total = torch.zeros(count, x.shape[1])
        for rank, (rows, sources) in enumerate(self._gather((x.float().cpu(), tokens.cpu()))):
            first, last = [0, *prefix[:, rank].tolist()][self.rank : self.rank + 2]
            total.index_add_(0, sources[first:last], rows[first:last])
        return total.to(x), None, DONE

    def low_latency_dispatch(self, x, topk_idx, capacity, num_experts, use_fp8, **options):
        """Can be captured. Ranks claim their ranges of a slab in any order: here the last comes first."""
        assert len(x) <= capacity
        padding, experts = (0, 0, 0, capacity - len(x)), num_experts // self.group_size
        rows = self._stack("x", torch.nn.functional.pad(x, padding)).flip(0).flatten(0, 1)
        ids = self._stack("ids", torch.nn.functional.pad(topk_idx, padding, value=-1)).flip(0)
        mine = torch.arange(experts, device=x.device) + self.rank * experts
        wanted = (ids == mine[:, None, None, None]).any(3)  # [experts, ranks, capacity]
        counts = wanted.sum(2)
        ranges = ((counts.cumsum(1) - counts) * 2**32 + counts).flip(1)
        order = (~wanted).flatten(1).int().argsort(dim=1, stable=True)
        used = wanted.flatten(1).gather(1, order)
        slabs = rows[order].masked_fill(~used[..., None], torch.nan)
        tokens = (order % capacity).int().masked_fill(~used, 2**30)
        self._low_latency = order, used, capacity
        if use_fp8:
            slabs, scales = to_fp8(slabs)
            slabs = slabs, scales.mT.contiguous().mT
        return slabs, counts.sum(1).int(), (tokens, ranges, capacity, x.shape[1], num_experts), DONE, lambda: None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **options):
        order, used, capacity = self._low_latency
        rows = torch.empty_like(x).scatter_(1, order[..., None].expand_as(x), x.masked_fill(~used[..., None], 0))
        rows = self._stack("y", rows).flatten(0, 1).unflatten(1, (self.group_size, capacity)).flip(1)[:, self.rank]
        terms = rows[topk_idx.clamp(min=0), torch.arange(len(topk_idx), device=x.device)[:, None]]
        weighted = (terms * topk_weights[..., None]).masked_fill((topk_idx < 0)[..., None], 0)
        return weighted.sum(1).to(x.dtype), DONE, lambda: None


def install():
    """SGLang sizes the buffer by the GPU, and combines in normal mode only where it finds DeepGEMM."""

    def get_buffer(group, *sizes, **named_sizes):
        state = deepep.DeepEPBuffer._state()
        state.buffer = state.buffer or Buffer(group)
        return state.buffer

    Buffer.num_sms, Buffer.low_latency_mode = 20, False
    deepep.Buffer, deepep.use_deepep, deepep.DeepEPBuffer.get_deepep_buffer = Buffer, True, staticmethod(get_buffer)
    deepep.sglang_per_token_group_quant_fp8 = to_fp8
    deepep.deep_gemm_wrapper = SimpleNamespace(
        ENABLE_JIT_DEEPGEMM=True, DEEPGEMM_BLACKWELL=False, DEEPGEMM_SCALE_UE8M0=False
    )
