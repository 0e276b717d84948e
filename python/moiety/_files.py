"""Folders, and hub names as folders that hold only the files that are needed."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from . import _native
from ._config import Columns, GateUp, Orientation, number_of
from ._errors import BadFileError, InvalidArgumentError

Source = str | os.PathLike[str]


class _Repository:
    """One commit of a hub repository: the one that its config came from."""

    def __init__(self, name: str, revision: str | None, subfolder: str, config: str) -> None:
        self._name, self._revision, self._subfolder = name, revision, subfolder
        self.folder = self.download(config).parent
        self._revision = self.folder.parts[-1 - len(Path(subfolder).parts)]

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download  # slow to import

        return Path(hf_hub_download(self._name, file, subfolder=self._subfolder or None, revision=self._revision))

    def download(self, file: str, advice: str = "") -> Path:
        try:
            return self._download(file)
        except Exception as error:  # the types differ between the hub client's versions and transports
            cause = " ".join(str(error).split())
            raise BadFileError(
                f"{self._name}: it is no local folder, and the hub gave no {file}{advice}: {cause}"
            ) from error

    def download_if_there(self, file: str) -> None:
        from huggingface_hub.errors import EntryNotFoundError

        try:
            self.download(file)
        except BadFileError as error:
            if not isinstance(error.__cause__, EntryNotFoundError):
                raise


def _local_folder(source: Source, revision: str | None, subfolder: str) -> Path | None:
    if (
        isinstance(source, str)
        and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII)
        and not Path(source).exists()
    ):
        return None
    if revision is not None:
        raise InvalidArgumentError(f"revision: it applies to hub names, and {os.fspath(source)} is a local path")
    return Path(os.path.expanduser(source), subfolder)


_NO_PICKLES = " (pickled .bin files are not read)"


def model_folder(source: Source, layer: int, revision: str | None, subfolder: str) -> Path:
    if folder := _local_folder(source, revision, subfolder):
        return folder
    repository = _Repository(str(source), revision, subfolder, "config.json")
    repository.download_if_there("model.safetensors.index.json")
    for file in _native.files_for_layer(repository.folder, layer):
        repository.download(file, _NO_PICKLES)
    return repository.folder


def whole_model_folder(source: Source, revision: str | None) -> Path:
    if folder := _local_folder(source, revision, ""):
        return folder
    repository = _Repository(str(source), revision, "", "config.json")
    for file in ("generation_config.json", "hf_quant_config.json", "model.safetensors.index.json"):
        repository.download_if_there(file)
    if not (repository.folder / "model.safetensors.index.json").exists():
        repository.download("model.safetensors", _NO_PICKLES)
    for file in inspect(repository.folder)["missing_files"]:
        repository.download(file, _NO_PICKLES)
    return repository.folder


def adapter_folder(source: Source, revision: str | None, subfolder: str) -> Path:
    if folder := _local_folder(source, revision, subfolder):
        return folder
    repository = _Repository(str(source), revision, subfolder, "adapter_config.json")
    repository.download("adapter_model.safetensors", _NO_PICKLES)
    return repository.folder


def layout_to_native(
    orientation: Orientation | None, columns: Columns | None, gate_up: GateUp | None
) -> _native.Layout:
    return number_of("orientation", orientation), number_of("columns", columns), number_of("gate_up", gate_up)


def inspect(
    folder: Source,
    *,
    model: Source | None = None,
    orientation: Orientation | None = None,
    columns: Columns | None = None,
    gate_up: GateUp | None = None,
) -> dict[str, Any]:
    """Describes the checkpoint or the PEFT adapter in a local folder, as `moiety inspect --json` does.

    For an adapter, `model` is the checkpoint that it must fit, and the other options are those of `Layer.load_adapter`.
    """
    report: dict[str, Any] = json.loads(
        _native.inspect(
            os.path.expanduser(folder),
            None if model is None else os.path.expanduser(model),
            layout_to_native(orientation, columns, gate_up),
        )
    )
    return report
