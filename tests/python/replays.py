"""Runs the fixed buffers of `generate` on a CPU, with a stand-in for the CUDA graph.

Like a graph, it repeats the recorded operators on the same memory, and runs none of the model's Python. So it goes
wrong, as a graph would, if a step depends on a Python number or on a tensor that has since been replaced.
"""

import contextlib
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from moiety import _block, _graphs
from moiety._transformers.turns.decoding import capture


def _repeat(operator, arguments, keywords, results):
    for old, new in zip(tree_leaves(results), tree_leaves(operator(*arguments, **keywords)), strict=True):
        if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            operands = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.launches.append(functools.partial(_repeat, operator, *operands))
        return result


class _Recorded:
    serves = staticmethod(lambda device: True)
    streams_for = staticmethod(lambda owner, device: None)
    recording = staticmethod(lambda streams: contextlib.nullcontext())

    def __init__(self, step, sharing):
        recorder, self._ties, forward = _Recorder(), _graphs._Ties(), _block.Block._forward

        def record(*arguments):
            recorder.launches.append(functools.partial(forward, *arguments))
            forward(*arguments)

        with pytest.MonkeyPatch.context() as patch, step.func.__self__.cache.trial(), recorder:
            patch.setattr(_block.Block, "_forward", record)
            patch.setattr(_graphs, "_current_capture", lambda: 1)
            patch.setattr(_graphs, "_ties_of", lambda _: self._ties)
            self._output = step()
        self._launches = recorder.launches

    def replay(self, checked):
        with contextlib.ExitStack() as guarded:
            for guard in self._ties.guards.values() if checked else ():
                guarded.enter_context(guard())
            for launch in self._launches:
                launch()
        return self._output


def stand_in_for_graphs(monkeypatch, device="cpu", memory=2**40):
    """Returns a list that gets an entry for each capture. On a GPU the graphs stay real."""
    captures = []

    class Counted(_Recorded if device == "cpu" else capture.CudaGraph):
        memory_of = staticmethod(lambda device: memory)

        def __init__(self, step, sharing):
            super().__init__(step, sharing)
            captures.append(None)

    monkeypatch.setattr(capture, "CudaGraph", Counted)
    return captures
