"""Which MoE layers go on the CPU."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable

from ..._errors import InvalidArgumentError


def layers_on_cpu(cpu_layers: bool | Iterable[int], moe_layers: Collection[int]) -> set[int]:
    if isinstance(cpu_layers, bool):
        return set(moe_layers) if cpu_layers else set()
    try:
        chosen = set(map(operator.index, cpu_layers))
    except TypeError:
        raise InvalidArgumentError(
            f"cpu_layers: expected True, or layers' numbers such as range(8), got {cpu_layers!r}"
        ) from None
    if wrong := chosen - set(range(max(moe_layers) + 1)):
        raise InvalidArgumentError(f"cpu_layers: it has {min(wrong)}, and the last MoE layer is {max(moe_layers)}")
    return chosen & set(moe_layers)
