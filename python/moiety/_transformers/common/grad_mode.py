"""The mode of autograd in which moiety makes or writes a model's parameters."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def changing_weights() -> Iterator[None]:
    """What is made here stays fit for training, even within `torch.inference_mode`."""
    with torch.inference_mode(False), torch.no_grad():
        yield
