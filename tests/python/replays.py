"""Runs the fixed buffers of `generate` on a CPU, where a plain call stands for a CUDA graph's replay."""

import contextlib

from moiety._transformers.turns.decoding import capture


def stand_in_for_graphs(monkeypatch, device="cpu", memory=2**40):
    """Returns a list that gets an entry for each capture. On a GPU the graphs stay real."""
    captures = []

    class Counted(capture.CudaGraph):
        def __init__(self, step, sharing):
            super().__init__(step, sharing)
            captures.append(None)

    class PlainCall:
        serves = staticmethod(lambda device: True)
        memory_of = staticmethod(lambda device: memory)
        recording = staticmethod(lambda device: contextlib.nullcontext())

        def __init__(self, step, sharing):
            self._step, self._local = step, step.args[1]
            self._names = {name: getattr(self._local, name) for name in ("names", "name_count", "copies")}
            captures.append(None)

        def replay(self, checked):
            """As a graph does, it knows only the names of the call that captured it."""
            present = dict(vars(self._local))
            vars(self._local).update(self._names)
            try:
                return self._step()
            finally:
                vars(self._local).update(present)

    monkeypatch.setattr(capture, "CudaGraph", PlainCall if device == "cpu" else Counted)
    return captures
