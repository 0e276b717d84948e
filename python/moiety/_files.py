"""Folders, and hub names as folders that hold only the files that are needed."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from . import _native
from ._config import Columns, GateUp, Orientation, PairOrder
from ._errors import BadFileError, InvalidArgumentError

Source = str | os.PathLike[str]
_NO_PICKLES = " (pickled .bin files are not read)"


def _says_absent(error: BaseException | None) -> bool:
    """Whether the server answered that it has no such file, as opposed to failing to answer."""
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError):
        # A mirror may answer 404 without the hub's X-Error-Code. The client reports that as it does a failed request.
        return getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
    return isinstance(error, EntryNotFoundError)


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

    def download_if_there(self, file: str) -> bool:
        """A file is absent only if the hub has said so, now or earlier. A request that fails is an error."""
        from huggingface_hub import constants, try_to_load_from_cache

        # The cache gives a path for a file that it has, and a marker for one that this commit is known to lack.
        known = try_to_load_from_cache(self._name, Path(self._subfolder, file).as_posix(), revision=self._revision)
        if known is not None:
            return isinstance(known, str)
        if constants.HF_HUB_OFFLINE:  # the user says that the cache is all there is
            return False
        try:
            self.download(file)
        except BadFileError as error:
            if not _says_absent(error.__cause__):
                raise
            return False
        return True

    def download_index(self, stem: str) -> bool:
        """Downloads the weights if they are one file, and else their index. Returns whether there is an index."""
        whole = f"{stem}.safetensors"
        if self.download_if_there(whole):
            return False
        if not self.download_if_there(f"{whole}.index.json"):
            raise BadFileError(f"{self._name}: the hub has no {whole}{_NO_PICKLES}")
        return True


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


def _model_repository(name: str, revision: str | None, subfolder: str) -> _Repository:
    """With every small file that bears on how the weights are read."""
    repository = _Repository(name, revision, subfolder, "config.json")
    for file in ("hf_quant_config.json", "adapter_config.json"):
        repository.download_if_there(file)
    return repository


def model_folder(source: Source, layer: int, revision: str | None, subfolder: str) -> Path:
    if folder := _local_folder(source, revision, subfolder):
        return folder
    repository = _model_repository(str(source), revision, subfolder)
    _native.files_for_layer(repository.folder, layer)  # refuses a bad config or layer before any weights are downloaded
    if repository.download_index("model"):
        for file in _native.files_for_layer(repository.folder, layer):
            repository.download(file, _NO_PICKLES)
    return repository.folder


def whole_model_folder(source: Source, revision: str | None) -> Path:
    if folder := _local_folder(source, revision, ""):
        return folder
    repository = _model_repository(str(source), revision, "")
    repository.download_if_there("generation_config.json")
    _native.check_model_config(repository.folder)
    if repository.download_index("model"):
        for file in _native.shards_of(repository.folder, "model"):
            repository.download(file, _NO_PICKLES)
    return repository.folder


def adapter_folder(source: Source, revision: str | None, subfolder: str) -> Path:
    if folder := _local_folder(source, revision, subfolder):
        return folder
    repository = _Repository(str(source), revision, subfolder, "adapter_config.json")
    repository.download_if_there("fused_expert_lora.safetensors")  # KTransformers' second file
    if repository.download_index("adapter_model"):
        for file in _native.shards_of(repository.folder, "adapter_model"):
            repository.download(file, _NO_PICKLES)
    return repository.folder


def layout_to_native(
    orientation: Orientation | None, columns: Columns | None, gate_up: GateUp | None, pair_order: PairOrder | None
) -> _native.Layout:
    return _native.Layout.of(
        {"orientation": orientation, "columns": columns, "gate_up": gate_up, "pair_order": pair_order}
    )


def inspect(
    folder: Source,
    *,
    model: Source | None = None,
    orientation: Orientation | None = None,
    columns: Columns | None = None,
    gate_up: GateUp | None = None,
    pair_order: PairOrder | None = None,
) -> dict[str, Any]:
    """Describes the checkpoint or the PEFT adapter in a local folder, as `moiety inspect --json` does.

    For an adapter, `model` is the checkpoint that it must fit, and the other options are those of `Layer.load_adapter`.
    """
    report: dict[str, Any] = json.loads(
        _native.inspect(
            os.path.expanduser(folder),
            None if model is None else os.path.expanduser(model),
            layout_to_native(orientation, columns, gate_up, pair_order),
        )
    )
    return report
