"""Keeps an engine's quantised experts in memory once, in the form that moiety's kernels read.

That form replaces the layer's parameters, as Marlin's does. It is in the engine's own memory and has the experts on
its first axis, so the engine can move, save and release it. When a loader writes to one of the old parameters, that
layer is unpacked for it, and is later packed again at the same addresses. So captured graphs stay valid, and an update
may hold any few of a layer's tensors.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from .._block import Options
from .._config import ExpertsConfig, ExpertWeights
from .._experts import Experts
from .stored import Geometry, Scheme, decode, encode, views_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PART = "moiety_packed_{}"
_ANY_CONFIG = ExpertsConfig(top_k=1)  # the packed form does not depend on it
_LOCK = threading.RLock()  # some models load on several threads


def close_open_layer() -> None:
    """Call it between an update of the weights and the next step."""
    if PackedLayer.open_layer is not None:
        with _LOCK:
            if PackedLayer.open_layer is not None:
                PackedLayer.open_layer.pack()


class PackedLayer:
    """If moiety refuses the weights, making one raises and leaves the layer as it was."""

    open_layer: ClassVar[PackedLayer | None] = None  # one at a time, so that an update needs little memory

    def __init__(self, layer: Any, scheme: Scheme, geometry: Geometry) -> None:
        self._layer, self.scheme, self._geometry = layer, scheme, geometry
        self._outlines = {name: getattr(layer, name).detach().to("meta") for name in scheme.emptied}
        decoded = self._decode(self.scheme.packed | self.scheme.kept)
        packer = self._make(_ANY_CONFIG, decoded, max_adapters=0)
        self.device = torch.device(packer.device)
        sizes, experts = packer._packed_bytes(), len(next(iter(decoded.values())))
        # The CPU has no packed form of its own, and reads the decoded tensors.
        self._decoded = {} if sizes else decoded
        parts = [torch.empty(experts, size, dtype=torch.uint8, device=self.device) for size in sizes]
        self._parts = [torch.nn.Parameter(each, requires_grad=False) for each in parts or decoded.values()]
        if sizes:
            packer._move_packed(self._parts, fill=True)
        self._replace_parameters()

    def experts(self, config: ExpertsConfig, **options: Unpack[Options]) -> Experts:
        """New ones over the packed weights, which follow every later update."""
        if self._decoded:
            return self._make(config, self._decoded, **options)
        blanks = {name: self._zeros(()).to(each.dtype).expand(each.shape) for name, each in self._decoded_outlines()}
        experts = self._make(config, blanks | self._decode(self.scheme.kept), **options)
        experts._move_packed(self._parts, fill=False)
        return experts

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Inside it the layer has its old parameters, with their values. `close_open_layer` packs them again."""
        with _LOCK:
            if PackedLayer.open_layer is not self:
                close_open_layer()
                self._unpack()
                PackedLayer.open_layer = self
            yield

    def pack(self) -> None:
        """Packs the layer's old parameters again, if they are there: it was opened, or the engine remade them."""
        with _LOCK:
            if not self._is_whole():
                return
            decoded = self._decode(self.scheme.packed | self.scheme.kept)
            if self._decoded:
                for name, tensor in decoded.items():
                    self._decoded[name].copy_(tensor)  # `Experts` notices the write
            else:
                self._make(_ANY_CONFIG, decoded, max_adapters=0)._move_packed(self._parts, fill=True)
            self._replace_parameters()
            if PackedLayer.open_layer is self:
                PackedLayer.open_layer = None

    def _is_whole(self) -> bool:
        return all(getattr(self._layer, name).numel() for name in self.scheme.packed)

    def _zeros(self, shape: Any, dtype: Any = None) -> Any:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _decode(self, packings: dict[str, Any]) -> dict[str, Any]:
        with torch.inference_mode(False):  # where torch would not count later writes
            return {name: decode(getattr(self._layer, name).detach(), each) for name, each in packings.items()}

    def _decoded_outlines(self) -> Iterator[tuple[str, Any]]:
        return ((name, packing.decode(self._outlines[name])) for name, packing in self.scheme.packed.items())

    def _views(self, decoded: dict[str, Any]) -> ExpertWeights:
        return views_of(decoded, self._layer, self.scheme, self._geometry)

    def _make(self, config: ExpertsConfig, decoded: dict[str, Any], **options: Unpack[Options]) -> Experts:
        torch.cuda.empty_cache()  # `Experts` first packs into memory that is not torch's
        return Experts(config, self._views(decoded), **options)

    def _reset_lost_orders(self) -> None:
        """Memory that an engine has released comes back with other contents, which `Experts` refuses as an act-order.

        Those experts get the plain order until the update, which may come in several calls, has reached them.
        """
        for name in self.scheme.orders:
            groups = getattr(self._layer, name).data
            inputs = groups.shape[1]
            size = self.scheme.group_size if self.scheme.group_size > 0 else inputs
            plain = torch.arange(inputs, dtype=groups.dtype, device=groups.device) // size
            groups[(groups.sort().values != plain).any(1)] = plain

    def _unpack(self) -> None:
        if self._is_whole():
            return
        self._reset_lost_orders()
        decoded = dict(self._decoded)
        if not decoded:
            decoded = {name: self._zeros(each.shape, each.dtype) for name, each in self._decoded_outlines()}
            self.experts(_ANY_CONFIG, max_adapters=0)._unpack(self._views(decoded | self._decode(self.scheme.kept)))
        whole = {name: self._zeros(outline.shape, outline.dtype) for name, outline in self._outlines.items()}
        for name, packing in self.scheme.packed.items():
            encode(decoded.pop(name), packing, whole[name])
        for name, tensor in whole.items():
            getattr(self._layer, name).data = tensor

    def _loaders(self) -> Iterator[tuple[Any, str]]:
        """The engines' subclasses of `Parameter` keep theirs behind a property."""
        for attributes in map(vars, self._layer.parameters(recurse=False)):
            yield from ((attributes, name) for name in ("weight_loader", "_weight_loader") if attributes.get(name))

    def _replace_parameters(self) -> None:
        for name, outline in self._outlines.items():
            getattr(self._layer, name).data = self._zeros((len(outline), 0), outline.dtype)
        for index, part in enumerate(self._parts):
            self._layer.register_parameter(_PART.format(index), part)
        for attributes, name in self._loaders():
            if getattr(attributes[name], "packed_layer", None) is not self:
                attributes[name] = self._opening(attributes[name])

    def _opening(self, loader: Any) -> Any:
        @functools.wraps(loader)
        def load(*arguments: Any, **keywords: Any) -> Any:
            with self.opened():
                return loader(*arguments, **keywords)

        vars(load)["packed_layer"] = self
        return load
