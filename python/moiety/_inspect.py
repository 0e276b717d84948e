"""`inspect`, which adds two things to the library's: hub names, and `load_model`'s verdict on a whole adapter."""

from __future__ import annotations

import importlib.util
import json
import struct
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from . import _native
from ._config import Columns, GateUp, Orientation, PairOrder
from ._errors import Error
from ._files import Repository, Source, adapter_folder, is_adapter, layout_to_native, whole_model_files

_REQUESTS_AT_ONCE = 16


class _Headers(Repository):
    """A repository as a folder under `root`, whose weights are sparse files that hold only their headers."""

    def __init__(self, root: Path, name: str, revision: str | None, subfolder: str, config: str) -> None:
        self._stand_in = root / f"models--{name.replace('/', '--')}" / subfolder  # as the cache spells a model's name
        super().__init__(name, revision, subfolder, config)
        self.folder = self._stand_in

    def _fetch(self, file: str) -> Path:
        path = self._stand_in / file
        path.parent.mkdir(parents=True, exist_ok=True)
        if not file.endswith(".safetensors") or isinstance(self._cached(file), str):
            real = super()._fetch(file)
            if not path.exists():
                path.symlink_to(real)
            return real
        tensors = self._header(file)
        entries = {name: {key: getattr(it, key) for key in ("dtype", "shape", "data_offsets")} for name, it in tensors}
        header = json.dumps({"__metadata__": {"moiety": "no values"}} | entries).encode()
        with path.open("wb") as stand_in:
            stand_in.write(struct.pack("<Q", len(header)) + header)
            stand_in.truncate(stand_in.tell() + max((it.data_offsets[1] for _, it in tensors), default=0))
        return path

    def download_all(self, files: Iterable[str]) -> None:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(self.download, files))


def _needs_blocks_apart(checkpoint: _native.Checkpoint, folder: Path, layout: _native.Layout) -> bool:
    """Whether `load_model` would leave the routers and shared experts to transformers, and so may take the adapter."""
    try:
        return _native.AdapterFiles(checkpoint.model(), folder, layout).exceeds_lora_beside_experts()
    except Error:  # which the report gives already
        return False


def _against(folder: Path, model: Path, layout: _native.Layout) -> _native.Report:
    """transformers is slow to import, so it is asked only about what the library cannot judge by itself."""
    checkpoint = _native.Checkpoint(model)
    if checkpoint.block_module() is not None:
        report = _native.inspect(folder, model, layout)
        if (facts := json.loads(report.json))["refused"]:
            if not _needs_blocks_apart(checkpoint, folder, layout):
                return report
        elif not facts["outside"]:
            return report
    doubt = "transformers is not installed"
    if all(map(importlib.util.find_spec, ("torch", "transformers"))):
        from ._transformers.load_model.verdict import inspect_as_loaded

        try:
            return inspect_as_loaded(folder, model, layout)
        except Error as error:
            if not checkpoint.has_row():
                raise
            doubt = str(error)
    note = f"what lies outside the MoE blocks was not compared with the model's modules: {doubt}"
    return _native.inspect_against(folder, checkpoint.model(), layout, None, [note])


def report_on(
    source: Source, model: Source | None, revision: str | None, subfolder: str, layout: _native.Layout
) -> tuple[str, str]:
    """As JSON and as text."""
    with tempfile.TemporaryDirectory() as root:
        headers, names = partial(_Headers, Path(root)), {}
        if is_adapter(source, revision, subfolder):
            folder = adapter_folder(source, revision, subfolder, headers)
        else:
            folder, fetch_headers = whole_model_files(source, revision, subfolder, headers)
            fetch_headers()
        names[folder] = Path(source, subfolder)
        try:
            if model is None:
                report = _native.inspect(folder, None, layout)
            else:
                checkpoint = whole_model_files(model, None, "", headers)[0]
                names[checkpoint] = Path(model)
                report = _against(folder, checkpoint, layout)
        except Error as error:
            raise type(error)(_renamed(str(error), names, root)) from None
        return _renamed(report.json, names, root), _renamed(report.text, names, root)


def _renamed(text: str, names: dict[Path, Path], root: str) -> str:
    """With hub names in place of the folders under `root` that stood for them."""
    for folder in sorted(names, reverse=True):
        text = text.replace(str(folder), str(names[folder])) if folder.is_relative_to(root) else text
    return text


def inspect(
    folder: Source,
    *,
    model: Source | None = None,
    revision: str | None = None,
    subfolder: str = "",
    orientation: Orientation | None = None,
    columns: Columns | None = None,
    gate_up: GateUp | None = None,
    pair_order: PairOrder | None = None,
) -> dict[str, Any]:
    """Describes a checkpoint or a PEFT adapter, as `moiety inspect --json` does.

    Of a hub name it reads the configs and the weights' headers, and downloads no weights. For an adapter, `model` is
    the checkpoint that it must fit, and the other options are those of `Layer.load_adapter`.
    """
    layout = layout_to_native(orientation, columns, gate_up, pair_order)
    report: dict[str, Any] = json.loads(report_on(folder, model, revision, subfolder, layout)[0])
    return report
