"""The mode of autograd in which moiety makes or writes a model's parameters."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def changing_weights() -> Iterator[None]:
    """Leaves `torch.inference_mode`, since a tensor that is made within it could never be trained."""
    with torch.inference_mode(False), torch.no_grad():
        yield
