"""Finds a model's files and its examples, and fingerprints them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from trojanscan.errors import ScanError
from trojanscan.loading import hub_files, limits, onnx_file
from trojanscan.loading.formats import KERAS
from trojanscan.loading.images import list_labelled, visible
from trojanscan.loading.sampling import choose_files

_TORCH = (".pt", ".pth", ".ckpt", ".th", ".bin", ".pkl", ".pth.tar", ".jit", ".ts", ".torchscript")
_SUFFIXES = (*_TORCH, ".safetensors", ".onnx", ".pt2", ".h5", ".hdf5", ".keras", ".tflite")
_MAIN_NAMES = ("model.pt", "attack_result.pt")
EXAMPLE_NAMES = (
    "clean-example-data",
    "clean_example_data",
    "example_data",
    "example-data",
    "examples",
    "clean-examples",
    "clean_examples",
    "examples.npz",
)


@dataclass(frozen=True)
class Located:
    """A model file, or a timm or Hugging Face folder, and the clean examples beside it."""

    model: Path
    examples: Path | None


def model_files(folder: Path) -> list[Path]:
    """The files of a folder that are named like models."""
    return [
        entry
        for entry in visible(folder)
        if entry.name.lower().removesuffix(".xz").removesuffix(".gz").removesuffix(".bz2").endswith(_SUFFIXES)
        and not entry.is_dir()
    ]


def holds_model(folder: Path) -> bool:
    """Whether a folder is one model's own, by the names in it."""
    return any((folder / name).is_file() for name in _MAIN_NAMES) or (
        (folder / hub_files.CONFIG).is_file() and any((folder / name).is_file() for name in hub_files.WEIGHTS)
    )


def locate(path: Path) -> Located:
    """The model that a file or folder stands for."""
    if path.is_dir():
        model, folder = _model_in(path), path
    elif path.is_file():
        model, folder = path, path.parent
    elif path.exists():
        raise ScanError(f"{path} is not a regular file; give a model file or its folder.")
    else:
        raise ScanError(f"{path} does not exist; check the path.")
    present = [folder / name for name in EXAMPLE_NAMES if (folder / name).exists()]
    filled = [place for place in present if place.is_file() or visible(place)]
    return Located(model, next(iter(filled or present), None))


def _model_in(folder: Path) -> Path:
    for name in _MAIN_NAMES:
        if (folder / name).is_file():
            return folder / name
    if hub_files.weight_files(folder):
        return folder
    files = [file for file in model_files(folder) if file.is_file()]
    if len(files) > 1:
        raise ScanError(f"{folder} holds several models ({files[0].name}, {files[1].name}, ...); name one of them.")
    if files:
        return files[0]
    if (folder / "saved_model.pb").exists():
        raise ScanError(f"{folder} {KERAS}.")
    cause = "holds no model file" if visible(folder) else "is an empty folder"
    raise ScanError(f"{folder} {cause}; give a model file or the folder that holds it.")


def _sha256(file: Path) -> str:
    try:
        if not file.is_file():
            raise ScanError(f"{file} is not a regular file; check the path.")
        limits.check(file.stat().st_size, limits.FILE_BYTES, f"The size in bytes of {file.name}")
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise ScanError(f"Cannot read {file}: {error.strerror}; check the path and its permissions.") from error


def _joined(parts: list[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()


def model_sha256(model: Path) -> str:
    """The SHA-256 of a model's file, or of a folder's weights file; for shards, a hash of their hashes."""
    hashes = [_sha256(file) for file in (hub_files.weight_files(model) if model.is_dir() else [model])]
    return hashes[0] if len(hashes) == 1 else _joined(hashes)


def content_digest(model: Path, examples: Path | None) -> str:
    """A cache key over all that loading would read. Of the examples it hashes every name, and those decoded."""
    parts = [model_sha256(model)]
    for file in hub_files.config_files(model) or onnx_file.data_files(model):
        parts += [file.name, _sha256(file)]
    if examples is not None and examples.is_file():
        parts.append(_sha256(examples))
    elif examples is not None and examples.is_dir():
        files, labels, names = list_labelled(examples)
        parts += [examples.name, repr(labels), repr(names), *(file.relative_to(examples).as_posix() for file in files)]
        parts += [_sha256(files[index]) for index in choose_files(files, labels)]
    return _joined(parts)
