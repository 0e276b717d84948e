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
_NO_SUCH_SERVICE = (400, 401, 403, 404, 405, 501)  # what mirrors answer to a call of the hub's API


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _says_absent(error: BaseException | None) -> bool:
    """Whether the server answered that it has no such file, as opposed to failing to answer."""
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError):
        # A mirror may answer 404 without the hub's X-Error-Code. The client reports that as it does a failed request.
        return _status_of(error.__cause__) == 404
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
            raise BadFileError(
                f"{self._name}: it is no local folder, and the hub gave no {file}{advice}: {_one_line(error)}"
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

    def file_names(self) -> list[str]:
        """Those in the folder. It is empty offline, and from a mirror that serves files but cannot list them."""
        from huggingface_hub import HfApi, constants

        if constants.HF_HUB_OFFLINE:
            return []
        try:
            entries = HfApi().list_repo_tree(self._name, self._subfolder.strip("/") or None, revision=self._revision)
            return [Path(entry.path).name for entry in entries if hasattr(entry, "size")]  # a folder has no size
        except Exception as error:
            # Once the weights are in the cache, so are the files that were listed then, and the hub is not needed.
            if _status_of(error) in _NO_SUCH_SERVICE or any(self.folder.glob("*.safetensors")):
                return []
            raise BadFileError(f"{self._name}: the hub gave no list of its files: {_one_line(error)}") from error

    def tensor_names(self, file: str) -> list[str]:
        """From the header of a safetensors file, which is not downloaded. It is empty if the file is malformed."""
        from huggingface_hub import HfApi
        from huggingface_hub.errors import SafetensorsParsingError

        path = Path(self._subfolder, file).as_posix()
        try:
            return list(HfApi().parse_safetensors_file_metadata(self._name, path, revision=self._revision).tensors)
        except SafetensorsParsingError:
            return []
        except Exception as error:
            raise BadFileError(f"{self._name}: the hub gave no {file}: {_one_line(error)}") from error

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


def _download_other_factors(repository: _Repository) -> None:
    """Downloads the files that may hold factors, so that the library judges the folder as it does a local one."""
    for file in repository.file_names():
        if file == "adapter_model.safetensors" or (repository.folder / file).exists():
            continue
        if re.search(r"lora.*\.(pt|pth|bin)$", file, re.IGNORECASE) or (
            file.endswith(".safetensors") and any("lora_" in name for name in repository.tensor_names(file))
        ):
            repository.download(file)


def adapter_folder(source: Source, revision: str | None, subfolder: str) -> Path:
    if folder := _local_folder(source, revision, subfolder):
        return folder
    repository = _Repository(str(source), revision, subfolder, "adapter_config.json")
    _download_other_factors(repository)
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
