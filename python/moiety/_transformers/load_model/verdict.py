"""For `inspect`: what `load_model` would say of an adapter, from a model that has no weights."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

from ... import _native
from ..._errors import Error
from .adapter_files import read_adapter
from .checkpoint import Checkpoint
from .dense_adapters import peft_layers
from .outline import Outline


def inspect_as_loaded(folder: Path, model: Path, layout: _native.Layout) -> _native.Report:
    checkpoint = Checkpoint(model, None)
    with suppress(Error):  # reading the adapter raises it again
        checkpoint = checkpoint.for_adapters([folder], layout)
    outline = Outline.of(checkpoint, checkpoint.skeleton)
    try:
        files = read_adapter(outline, [], folder, layout)
        peft_layers(files, outline, "inspected")
        refusal, notes = None, files.notes
    except Error as error:
        refusal, notes = str(error), []
    reports = [_native.inspect_against(folder, native, layout, refusal, notes) for native, _ in outline.sets]
    return next((report for report in reports if json.loads(report.json)["refused"]), reports[0])
