"""Writes adapters, and a `Trainer`'s checkpoints, so that a failure leaves the folder as it was."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..._errors import BadFileError, blamed_on
from ..._files import TRAINERS_FILES
from .trainable import as_one_name

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# A `Trainer` resumes a model that is not PEFT's from this file or from model.safetensors. With that one beside it, an
# adapter would be taken for a whole model.
_PARAMETERS = "pytorch_model.bin"


@contextmanager
def _staging_in(folder: Path) -> Iterator[Path]:
    """An empty folder on the same file system, from which files can be renamed into place."""
    with blamed_on(BadFileError, f"{folder}: cannot save there"), ExitStack() as undo:
        if not folder.is_dir():
            folder.mkdir(parents=True)
            undo.callback(folder.rmdir)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            yield Path(staging)
        undo.pop_all()


def _flush(file: Path) -> None:
    """Otherwise a power cut could leave the new name with no contents."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())


def _move_back(source: Path, destination: Path) -> None:
    if os.path.lexists(destination):
        destination.replace(source)


def _install(staging: Path, folder: Path) -> None:
    """One rename if only the values are new. Otherwise the config leaves first and comes last, so none fits wrongly."""
    old = [it for it in (folder / _CONFIG, *folder.glob("adapter_model*")) if it.is_file() or it.is_symlink()]
    if old == [folder / _CONFIG, folder / _WEIGHTS] and old[0].read_bytes() == (staging / _CONFIG).read_bytes():
        (staging / _WEIGHTS).replace(folder / _WEIGHTS)
        return
    moves = [(it, staging / f"old-{it.name}") for it in old] + [
        (staging / it, folder / it) for it in (_WEIGHTS, _CONFIG)
    ]
    with ExitStack() as undo:
        for source, destination in moves:
            undo.callback(_move_back, source, destination)
            source.replace(destination)
        undo.pop_all()


def write_adapter(folder: Path, tensors: dict[str, Any], config: Any) -> None:
    """It replaces any adapter that is there, and leaves other files alone."""
    for name in ("model.safetensors", "model.safetensors.index.json", *TRAINERS_FILES):
        if (folder / name).exists():
            raise BadFileError(f"{folder}: its {name} would change how the adapter is read; save into another folder")
    with _staging_in(folder) as staging:
        config.save_pretrained(str(staging))
        save_file(tensors, staging / _WEIGHTS, {"format": "pt"})
        (staging / _WEIGHTS).chmod((staging / _CONFIG).stat().st_mode)  # safetensors lets only its owner read it
        for name in (_CONFIG, _WEIGHTS):
            _flush(staging / name)
        _install(staging, folder)


def folder_name(adapter_name: str) -> str:
    """It cannot lead out of the folder that it is in."""
    return as_one_name(adapter_name, "/\0." if adapter_name.startswith(".") else "/\0")


def write_parameters(folder: Path, parameters: Mapping[str, Any]) -> None:
    with _staging_in(folder) as staging:
        torch.save(parameters, staging / _PARAMETERS)
        _flush(staging / _PARAMETERS)
        (staging / _PARAMETERS).replace(folder / _PARAMETERS)
