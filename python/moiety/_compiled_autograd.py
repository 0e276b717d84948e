"""The torch operators for a call with gradients in a compiled graph.

Which adapters a call uses, and how much it saves, is known only when it runs. So the forward operator makes an ordinary
call with gradients, takes that call's node out of autograd, and returns a ticket for it. The compiler saves the ticket
like any tensor, and gives it to `moiety::backward`. What the node has saved lives as long as the ticket's memory does.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _handles
from ._autograd import RESULTS, Pass, differentiate
from ._errors import UnsupportedError
from ._torch import WRITTEN, operands

if TYPE_CHECKING:
    from ._block import Block


@dataclass
class _Node:
    call: Pass
    own: dict[str, Tensor]  # the saved tensors that the graph does not know
    places: dict[str, int]  # the others' positions among the operator's inputs, which the graph saves or recomputes


_numbers = itertools.count()
_nodes: dict[int, _Node] = {}


def _layout(tensor: Tensor) -> object:
    """A graph may pass another tensor object over a parameter's memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def with_ticket(inputs: Sequence[Tensor], run: Callable[[list[Tensor]], Sequence[Tensor]]) -> list[Tensor]:
    """For an operator's kernel. `run` makes one call on the inputs; this returns its results, and then the ticket."""
    with (
        torch.enable_grad(),
        # The caller's hooks, such as checkpointing's, must not see a node that is not in its graph.
        torch.autograd.graph.saved_tensors_hooks(lambda it: it, lambda it: it),
        # A kernel may be run without this, and a view would then not know the parameter that it is of.
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
    ):
        leaves = [it.contiguous().detach().requires_grad_(it.is_floating_point()) for it in inputs]
        results = run(leaves)
    context = results[0].grad_fn
    kept = dict(zip(context.kept_names, context.saved_tensors, strict=True))
    positions = {_layout(leaf): position for position, leaf in enumerate(leaves)}
    places = {name: positions[_layout(kept[name])] for name in context.call.read if _layout(kept[name]) in positions}
    number = next(_numbers)
    ticket = torch.tensor(number, device="cpu")
    _nodes[number] = _Node(context.call, {name: it.detach() for name, it in kept.items() if name not in places}, places)
    weakref.finalize(ticket.untyped_storage(), _nodes.pop, number)
    return [*(result.detach() for result in results), ticket]


def fake_ticket() -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


def _backward(
    ticket: Tensor, given: list[Tensor], inputs: list[Tensor], wanted: list[int], parameters: list[Tensor]
) -> list[Tensor]:
    """The gradients of the inputs at the `wanted` positions, and then of the parameters."""
    node = _nodes.get(int(ticket))
    if node is None:
        raise UnsupportedError("backward: a compiled call of moiety cannot have its saved tensors offloaded or copied")
    kept = node.own | {name: inputs[position].contiguous() for name, position in node.places.items()}
    names = {position: name for name, position in node.places.items() if position in wanted}
    layouts, used = list(map(_layout, parameters)), list(map(_layout, node.call.parameters))
    of_inputs, of_used = node.call.backward(kept, given, names.values(), [layout in layouts for layout in used])
    sums: dict[object, Tensor] = {}
    for layout, gradient in zip(used, of_used, strict=True):
        if gradient is not None:
            sums[layout] = sums[layout] + gradient if layout in sums else gradient
    return [
        *(of_inputs[names[at]] if at in names else inputs[at].new_zeros(inputs[at].shape) for at in wanted),
        *(sums.pop(key) if key in sums else _like(it).zero_() for key, it in zip(layouts, parameters, strict=True)),
    ]


def _like(parameter: Tensor) -> Tensor:
    return parameter.new_empty_strided(parameter.shape, parameter.stride())


def _fake_backward(
    ticket: Tensor, given: list[Tensor], inputs: list[Tensor], wanted: list[int], parameters: list[Tensor]
) -> list[Tensor]:
    return [*(inputs[at].new_empty(inputs[at].shape) for at in wanted), *map(_like, parameters)]


def save_operands(context: Any, inputs: Sequence[Tensor], parameters: Sequence[Tensor], ticket: Tensor) -> None:
    context.wanted = [position for position, it in enumerate(inputs) if it.requires_grad]
    context.input_count = len(inputs)
    context.save_for_backward(ticket, *inputs, *parameters)


def gradients_of_operands(context: Any, given: Sequence[Tensor]) -> tuple[list[Tensor | None], list[Tensor]]:
    """Of the inputs and of the parameters that `save_operands` got."""
    ticket, *tensors = context.saved_tensors
    inputs, parameters = tensors[: context.input_count], tensors[context.input_count :]
    results = torch.ops.moiety.backward(ticket, list(given), inputs, context.wanted, parameters)
    of_inputs = dict(zip(context.wanted, results, strict=False))
    return list(map(of_inputs.get, range(len(inputs)))), results[len(context.wanted) :]


def _new_like(written: Tensor) -> Tensor:
    return written.new_empty(written.shape)


def _forward(
    handle: int, names: str, read: list[Tensor], written: list[Tensor], numbers: list[int], parameters: list[Tensor]
) -> list[Tensor]:
    """As `moiety::forward`, but it returns new tensors for the `written`, of which the results come first."""
    keys = names.split()
    made = [
        _new_like(it).copy_(it) if key.startswith("updated.") else _new_like(it)
        for key, it in zip(keys[len(read) :], written, strict=False)
    ]

    def run(leaves: list[Tensor]) -> list[Tensor]:
        arrays = dict(zip(keys, (*leaves, *made, *numbers), strict=True))
        return differentiate(_handles.find(handle), arrays, None, None)

    *results, ticket = with_ticket(read, run)
    return [*results, *made[len(results) :], ticket]


def _fake_forward(handle: int, names: str, read: list[Tensor], written: list[Tensor], *others: object) -> list[Tensor]:
    return [*map(_new_like, written), fake_ticket()]


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, names, read, written, numbers, parameters = inputs
    ctx.written_names = names.split()[len(read) : len(read) + len(written)]
    ctx.has_numbers = bool(numbers)
    save_operands(ctx, read, parameters, output[-1])


def _differentiate_forward(context: Any, given: list[Tensor]) -> tuple[Any, ...]:
    named = list(zip(context.written_names, given, strict=False))
    of_read, of_parameters = gradients_of_operands(context, [it for name, it in named if name.startswith(RESULTS)])
    of_written = [it if name.startswith("updated.") else None for name, it in named]
    return None, None, of_read, of_written, None if context.has_numbers else [], of_parameters


# These run Python in every call, so they are kept out of the compiler's CUDA graphs.
torch.library.define(
    "moiety::backward",
    "(Tensor ticket, Tensor[] given, Tensor[] inputs, int[] wanted, Tensor[] parameters) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.impl("moiety::backward", "CompositeExplicitAutograd", _backward)
torch.library.register_fake("moiety::backward", _fake_backward)
torch.library.define(
    "moiety::forward_for_backward",
    "(SymInt handle, str names, Tensor[] read, Tensor[] written, SymInt[] numbers, Tensor[] parameters) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.impl("moiety::forward_for_backward", "CompositeExplicitAutograd", _forward)
torch.library.register_fake("moiety::forward_for_backward", _fake_forward)
torch.library.register_autograd(
    "moiety::forward_for_backward", _differentiate_forward, setup_context=_keep_for_backward
)


def trace(block: Block[Any], arrays: dict[str, Any], refusal: str | None) -> list[Any]:
    """As `differentiate`, while the compiler follows the call."""
    if refusal is not None:
        raise UnsupportedError(refusal)
    results = [name for name in arrays if name.startswith(RESULTS)]
    records = [name for name in arrays if name.startswith("record.")]
    names = [name for name in arrays if not name.startswith(WRITTEN)] + results + records
    parameters = [parameter for parameter in block._loans.parameters if parameter.requires_grad]
    made = torch.ops.moiety.forward_for_backward(
        *operands(block._handle, {name: arrays[name] for name in names}), parameters
    )
    for position, name in enumerate(records, len(results)):
        arrays[name].copy_(made[position].detach())
    return list(made[: len(results)])
