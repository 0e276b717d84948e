"""torch's autograd over a call of a `Layer`, of `Experts` or of a `Linear`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _native
from ._borrowed import Writes
from ._errors import InvalidArgumentError, UnsupportedError
from ._gradients import Chosen, Factors
from ._torch import WRITTEN

if TYPE_CHECKING:
    from ._block import Block

RESULTS = ("output", "updated.", "logits")  # how the names of the arrays that get a grad_fn start


# The identities of the parameters that calls have used. One that is stale does no harm, whereas torch refuses to swap
# a tensor that has a weak reference.
_trained: set[int] = set()


def _count_step(optimizer: Any, *others: object) -> None:
    """torch counts no write of a fused optimiser, so an earlier forward's backward would mix old values and new."""
    if not torch.compiler.is_compiling():  # a compiled step counts its writes
        own = [it for group in optimizer.param_groups for it in group["params"] if id(it) in _trained]
        torch.autograd.graph.increment_version([it for it in own if it.grad is not None])


register_optimizer_step_post_hook(_count_step)


def _gradient_key(name: str) -> str:
    stem, dot, number = name.partition(".")
    return f"{'output' if stem == 'updated' else stem}_gradient{dot}{number}"


class Pass:
    """What a backward must know of its forward, other than the tensors that autograd keeps for it."""

    def __init__(
        self,
        block: Block[Any],
        arrays: Mapping[str, Any],
        factors: Sequence[Factors],
        check: Callable[[], None] | None,
    ) -> None:
        self._block, self._factors, self._check = block, [each for each in factors if each.is_trainable], check
        self.parameters = [parameter for each in self._factors for parameter in each.parameters]
        self._watched = [parameter for each in factors for parameter in each.parameters]
        self.results = [name for name in arrays if name.startswith(RESULTS)]
        self.updated = self.results if "updated.0" in arrays else []
        self.read: list[str] = []
        self._constants: dict[str, Any] = {}
        for name, array in arrays.items():
            if name.startswith(WRITTEN) or name == "outputs_ready":
                continue
            if isinstance(array, torch.Tensor):
                self.read.append(name)
            else:
                self._constants[name] = array.copy() if isinstance(array, np.ndarray) else array
        self._output_shape = arrays[self.results[0]].shape

    def forward(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Runs the call, and returns the tensors that `backward` must be given."""
        block, native = self._block, self._block._native
        stream = block._begin_call()
        # Autograd's own check would miss a write when the saved tensors are offloaded, since it then checks a copy.
        self._writes, self._weight_changes = Writes(), block._weight_changes
        self._writes.watch([*self._watched, *block._weight_arrays()])
        _trained.update(map(id, self._watched))
        kept = {name: arrays[name].clone() if arrays[name].is_inference() else arrays[name] for name in self.read}
        if isinstance(native, _native.Linear):
            self._saved = native.save()
            native.forward(arrays, stream)
        else:
            size = native.saved_bytes(math.prod(arrays["input"].shape[:-1]))
            kept["saved"] = torch.empty(size, dtype=torch.uint8, device=block.device)
            self._saved = native.forward_for_backward(arrays | {"saved": kept["saved"]}, stream)
        return kept

    def _check_unchanged(self) -> None:
        if self._check is not None:
            self._check()
        if self._writes.have_happened() or self._weight_changes != self._block._weight_changes:
            raise InvalidArgumentError(
                "backward: an adapter or a weight that the forward used has since been written to in place, as by an "
                "optimiser's step; run the backward before that, or the forward again"
            )

    def backward(
        self, kept: Mapping[str, Any], given: Sequence[Any], inputs: Iterable[str], wanted: Sequence[bool]
    ) -> tuple[dict[str, Any], list[Any]]:
        """From the gradient of each of `results`, or None, those of the named `inputs` and the `wanted` parameters."""
        self._check_unchanged()
        arrays = {**self._constants, **kept}
        for name, gradient in zip(self.results, given, strict=True):
            if gradient is not None:  # its tokens must be evenly spaced
                arrays[_gradient_key(name)] = gradient if gradient.ndim < 3 else gradient.contiguous()
            elif name == "output":  # only the logits were used
                arrays["output_gradient"] = kept["input"].new_zeros(self._output_shape)
        of_inputs = {name: kept[name].new_empty(kept[name].shape) for name in inputs}
        arrays |= {_gradient_key(name): gradient for name, gradient in of_inputs.items()}
        flags = iter(wanted)
        gradients = {each.id: each.gradients([next(flags) for _ in each.parameters]) for each in self._factors}
        views = {id: each.views for id, each in gradients.items() if each.views}
        if of_inputs or views:
            native = self._block._native
            run = native.backward_of_update if self.updated else native.backward
            run(self._saved, arrays, views, self._block._begin_backward())
        return of_inputs, [tensor for each in gradients.values() for tensor in each.finish()]


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, call: Pass, arrays: dict[str, Any], *tensors: Any) -> tuple[Any, ...]:
        """`tensors` are the call's `read`, `updated` and `parameters`."""
        kept = call.forward(arrays)
        context.call, context.kept_names = call, list(kept)
        context.save_for_backward(*kept.values())
        context.set_materialize_grads(False)
        # An updated output comes back as a new tensor over the same memory. Were it marked as changed in place,
        # autograd would copy its whole gradient if it is a view, as the output of torch's linear often is.
        return tuple([arrays[name].detach() if call.updated else arrays[name] for name in call.results])

    @staticmethod
    def backward(context: Any, *given: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("create_graph: moiety's backward pass has no gradient of its own")
        call: Pass = context.call
        needed = context.needs_input_grad[2:]
        of_inputs, of_parameters = call.backward(
            dict(zip(context.kept_names, context.saved_tensors, strict=True)),
            given,
            [name for name, needs in zip(call.read, needed, strict=False) if needs],
            needed[len(call.read) + len(call.updated) :],
        )
        return None, None, *map(of_inputs.get, call.read), *(given if call.updated else ()), *of_parameters


def _factors_in(block: Block[Any], arrays: Mapping[str, Any]) -> list[Factors]:
    """Of the adapters that a call may use. Ids on a GPU are not read, since that would wait for it."""
    ids = arrays.get("adapter_ids", arrays.get("req_to_lora"))
    if ids is None or not block._loans.roots:
        return []
    return block._factors_of(None if getattr(ids, "is_cuda", False) else np.unique(np.asarray(ids)).tolist())


def differentiate(block: Block[Any], arrays: dict[str, Any], adapter_ids: object, refusal: str | None) -> list[Any]:
    """Makes the call, and returns its results with their grad_fn. `refusal` says why it can have no gradients."""
    chosen = adapter_ids if isinstance(adapter_ids, Chosen) else Chosen(None, _factors_in(block, arrays))
    call = Pass(block, arrays, chosen.factors, chosen.check)
    tensors = [*map(arrays.__getitem__, call.read + call.updated), *call.parameters]
    if not any(tensor.requires_grad for tensor in tensors):
        block._run_forward(arrays)
        return [arrays[name] for name in call.results]
    if refusal is not None:
        raise UnsupportedError(refusal)
    return list(_Call.apply(call, arrays, *tensors))
