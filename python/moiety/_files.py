"""Folders, and hub names as folders that hold only the files that are needed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from . import _native
from ._config import Columns, GateUp, Orientation, PairOrder
from ._errors import BadFileError, InvalidArgumentError, UnsupportedError

Source = str | os.PathLike[str]
_CONFIGS = ("config.json", "adapter_config.json")
# What src/formats/peft reads beside PEFT's own files: for mlx-lm, KTransformers, ms-swift and NeMo Automodel.
TRAINERS_FILES = (
    "adapters.safetensors",
    "fused_expert_lora.safetensors",
    "lora_experts.safetensors",
    "kt_adapter_manifest.json",
    "vit.safetensors",
    "additional_config.json",
    "automodel_peft_config.json",
)
_MODEL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_NO_PICKLES = " (pickled .bin files are not read)"
_NO_SUCH_SERVICE = (400, 401, 403, 404, 405, 501)  # what mirrors answer to a call of the hub's API


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _says_absent(error: BaseException | None) -> bool:
    """Whether the server answered that it has no such file, as opposed to failing to answer."""
    from huggingface_hub.errors import (
        EntryNotFoundError,
        LocalEntryNotFoundError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    if isinstance(error, LocalEntryNotFoundError):
        # A mirror may answer 404 without the hub's X-Error-Code. The client reports that as it does a failed request.
        return _status_of(error.__cause__) == 404
    return isinstance(error, EntryNotFoundError) or (
        _status_of(error) == 404 and not isinstance(error, (RepositoryNotFoundError, RevisionNotFoundError))
    )


class Repository:
    """One commit of a hub repository: the one that its config came from."""

    def __init__(self, name: str, revision: str | None, subfolder: str, config: str) -> None:
        self._name, self._revision, self._subfolder = name, revision, subfolder
        self.folder = self._download_config(config).parent
        self._revision = self.folder.parts[-1 - len(Path(subfolder).parts)]

    def _download_config(self, config: str) -> Path:
        try:
            return self.download(config)
        except BadFileError as error:
            if _says_absent(error.__cause__) and (folders := self._folders_with(config)):
                message = f"{self._name}: it has no {config} here; give the subfolder that has it: {folders}"
                raise BadFileError(message) from error.__cause__
            if _says_absent(error.__cause__):
                self._refuse_gguf()
            raise

    def _folders_with(self, file: str) -> str:
        """The last few, as trainers' checkpoint-500 and the like are ordered. It is empty if the hub cannot tell."""
        from huggingface_hub import HfApi

        with contextlib.suppress(Exception):  # the caller has an error to raise already
            paths = [Path(path) for path in HfApi().list_repo_files(self._name, revision=self._revision)]
            folders = [path.parent.as_posix() for path in paths if path.name.endswith(file) and path.name in _CONFIGS]
            return ", ".join(sorted(folders, key=lambda folder: (len(folder), folder))[-3:])
        return ""

    def _refuse_gguf(self) -> None:
        from huggingface_hub import HfApi

        kinds = set()
        with contextlib.suppress(Exception):  # the caller has an error to raise already
            kinds = {Path(path).suffix for path in HfApi().list_repo_files(self._name, revision=self._revision)}
        if ".gguf" in kinds and ".safetensors" not in kinds:
            raise UnsupportedError(
                f"{self._name}: GGUF files are not supported. Load the original checkpoint with quantize set to int4, "
                "or its GPTQ, AWQ or compressed-tensors build"
            )

    def _fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download  # slow to import

        return Path(hf_hub_download(self._name, file, subfolder=self._subfolder or None, revision=self._revision))

    def _cached(self, file: str) -> object:
        """A path for a file that the cache has, a marker for one that this commit is known to lack, or None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self._name, Path(self._subfolder, file).as_posix(), revision=self._revision)

    def _header(self, file: str) -> list[tuple[str, Any]]:
        """The tensors of a safetensors file, which is not downloaded."""
        from huggingface_hub import HfApi

        path = Path(self._subfolder, file).as_posix()
        return list(HfApi().parse_safetensors_file_metadata(self._name, path, revision=self._revision).tensors.items())

    def download_all(self, files: Iterable[str]) -> None:
        for file in files:
            self.download(file, _NO_PICKLES)

    def download(self, file: str, advice: str = "") -> Path:
        try:
            return self._fetch(file)
        except Exception as error:  # the types differ between the hub client's versions and transports
            raise BadFileError(
                f"{self._name}: it is no local folder, and the hub gave no {file}{advice}: {_one_line(error)}"
            ) from error

    def download_if_there(self, file: str) -> bool:
        """A file is absent only if the hub has said so, now or earlier. A request that fails is an error."""
        from huggingface_hub import constants

        known = self._cached(file)
        # Offline, the user says that the cache is all there is.
        if not isinstance(known, str) and (known is not None or constants.HF_HUB_OFFLINE):
            return False
        try:
            self.download(file)
        except BadFileError as error:
            if not _says_absent(error.__cause__):
                raise
            return False
        return True

    def has(self, file: str) -> bool:
        """As `download_if_there`, without the download."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        if (known := self._cached(file)) is not None or constants.HF_HUB_OFFLINE:
            return isinstance(known, str)
        try:
            get_hf_file_metadata(
                hf_hub_url(self._name, file, subfolder=self._subfolder or None, revision=self._revision)
            )
        except Exception as error:
            if not _says_absent(error):
                raise BadFileError(f"{self._name}: the hub gave no {file}: {_one_line(error)}") from error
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
        from huggingface_hub.errors import SafetensorsParsingError

        try:
            return [name for name, _ in self._header(file)]
        except SafetensorsParsingError:
            return []
        except Exception as error:
            raise BadFileError(f"{self._name}: the hub gave no {file}: {_one_line(error)}") from error

    def download_index(self, stem: str, *, needed: bool = True) -> bool:
        """Downloads the weights if they are one file, and else their index. Returns whether there is an index."""
        whole = f"{stem}.safetensors"
        if self.download_if_there(whole):
            return False
        if not self.download_if_there(f"{whole}.index.json"):
            if not needed:
                return False
            self._refuse_gguf()
            raise BadFileError(f"{self._name}: the hub has no {whole}{_NO_PICKLES}")
        return True


Opener = Callable[[str, str | None, str, str], Repository]


def local_folder(source: Source, revision: str | None, subfolder: str) -> Path | None:
    if (
        isinstance(source, str)
        and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII)
        and not Path(source).exists()
    ):
        return None
    if revision is not None:
        raise InvalidArgumentError(f"revision: it applies to hub names, and {os.fspath(source)} is a local path")
    return Path(os.path.expanduser(source), subfolder)


def _model_repository(name: str, revision: str | None, subfolder: str, opener: Opener = Repository) -> Repository:
    """With every small file that bears on how the weights are read."""
    repository = opener(name, revision, subfolder, "config.json")
    for file in ("hf_quant_config.json", "adapter_config.json"):
        repository.download_if_there(file)
    return repository


def model_folder(source: Source, layer: int, revision: str | None, subfolder: str) -> Path:
    if folder := local_folder(source, revision, subfolder):
        return folder
    repository = _model_repository(str(source), revision, subfolder)
    _native.files_for_layer(repository.folder, layer)  # refuses a bad config or layer before any weights are downloaded
    if repository.download_index("model"):
        repository.download_all(_native.files_for_layer(repository.folder, layer))
    return repository.folder


def whole_model_files(
    source: Source, revision: str | None, subfolder: str, opener: Opener = Repository
) -> tuple[Path, Callable[[], None]]:
    """A folder with the configs, and a function that brings the weights into it."""
    if folder := local_folder(source, revision, subfolder):
        return folder, lambda: None
    repository = _model_repository(str(source), revision, subfolder, opener)
    repository.download_if_there("generation_config.json")

    def fetch_weights() -> None:
        if repository.download_index("model"):
            repository.download_all(_native.shards_of(repository.folder, "model"))

    return repository.folder, fetch_weights


def _download_other_factors(repository: Repository, listed: Iterable[str]) -> None:
    """Downloads the files that may hold factors, so that the library judges the folder as it does a local one."""
    for file in listed:
        if file in ("adapter_model.safetensors", *TRAINERS_FILES) or (repository.folder / file).exists():
            continue
        if re.search(r"lora.*\.(pt|pth|bin)$", file, re.IGNORECASE) or (
            file.endswith(".safetensors") and any("lora_" in name for name in repository.tensor_names(file))
        ):
            repository.download(file)


def adapter_folder(source: Source, revision: str | None, subfolder: str, opener: Opener = Repository) -> Path:
    if folder := local_folder(source, revision, subfolder):
        return folder
    repository = opener(str(source), revision, subfolder, "adapter_config.json")
    listed = repository.file_names()
    _download_other_factors(repository, listed)
    for file in TRAINERS_FILES:
        if file in listed or not listed:
            repository.download_if_there(file)
    is_by_mlx = (repository.folder / "adapters.safetensors").exists()
    if repository.download_index("adapter_model", needed=not is_by_mlx):
        for file in _native.shards_of(repository.folder, "adapter_model"):
            repository.download(file, _NO_PICKLES)
    return repository.folder


def is_adapter(source: Source, revision: str | None, subfolder: str) -> bool:
    """Whether it has an adapter's config and no model's weights. Some trainers save the model's config beside that."""
    if folder := local_folder(source, revision, subfolder):
        has_weights = any(os.path.lexists(folder / file) for file in _MODEL_WEIGHTS)
        return os.path.lexists(folder / "adapter_config.json") and not has_weights
    from huggingface_hub import constants

    for config in _CONFIGS:
        try:
            repository = Repository(str(source), revision, subfolder, config)
        except BadFileError as error:
            if not (constants.HF_HUB_OFFLINE or _says_absent(error.__cause__)):
                raise
        else:
            return repository.download_if_there("adapter_config.json") and not any(map(repository.has, _MODEL_WEIGHTS))
    return False  # opening it as a model says what it lacks


def base_of_adapter(source: Source, revision: str | None, subfolder: str) -> str | None:
    """The model that `source` names as its base, or None if it is no adapter."""
    if not is_adapter(source, revision, subfolder):
        return None
    base = _native.base_model_of(adapter_folder(source, revision, subfolder))
    if not base or (local_folder(base, None, "") and not os.path.exists(os.path.expanduser(base))):
        what = f"its base model {base!r} is not on this machine" if base else "it names no base model"
        raise BadFileError(f"{source}: it is an adapter, and {what}; load the base model, and give this in adapters")
    return base


def layout_to_native(
    orientation: Orientation | None, columns: Columns | None, gate_up: GateUp | None, pair_order: PairOrder | None
) -> _native.Layout:
    return _native.Layout.of(
        {"orientation": orientation, "columns": columns, "gate_up": gate_up, "pair_order": pair_order}
    )
