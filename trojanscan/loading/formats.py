"""Tells a model file's format from its content, and opens it within the limits."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from trojanscan.errors import ScanError, describe
from trojanscan.loading import limits

Format = Literal["archive", "pickle", "torchscript", "safetensors", "onnx"]

KERAS = "is a Keras or TensorFlow model, which is not read; convert it to ONNX (model.export(format='onnx'), tf2onnx)"
_EXPORTED = (
    "is a torch.export (.pt2) archive, which cannot be loaded without running its code; "
    "save the original model's state_dict, or export it with torch.onnx.export"
)
_REFUSED = {
    (b"version https://git-lfs",): "is a Git LFS pointer, not the model; fetch the file with 'git lfs pull'",
    (b"/annex/objects",): "is a git-annex pointer, not the model; fetch the file with 'git annex get'",
    (b"\x89HDF",): KERAS,
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0"): "is a picture, not a model; give the model file",
    (b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"): "is a web page, not a model; download the file itself",
    (b"\x93NUMPY",): "is a NumPy array, not a model; give the model file",
}
_COMPRESSED: dict[bytes, Callable[..., Any]] = {b"\xfd7zXZ\0": lzma.open, b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open}
_DAMAGE = (zipfile.BadZipFile, EOFError, lzma.LZMAError, zlib.error)


def damaged(name: str, cause: str) -> ScanError:
    """The error for a file that stops short or contradicts itself."""
    return ScanError(f"{name} is truncated or damaged ({cause}); copy or download it again.")


@contextmanager
def open_model(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if it is compressed as a whole."""
    limits.check(path.stat().st_size, limits.FILE_BYTES, f"The size in bytes of {path.name}")
    try:
        with path.open("rb") as file:
            start = file.read(8)
            file.seek(0)
            opener = next((opener for magic, opener in _COMPRESSED.items() if start.startswith(magic)), None)
            yield _unpack(opener(file), path.name) if opener else file
    except _DAMAGE as error:
        raise damaged(path.name, describe(error)) from error


def _unpack(packed: IO[bytes], name: str) -> IO[bytes]:
    unpacked = io.BytesIO()
    while chunk := packed.read(1 << 24):
        if not unpacked.tell() and not chunk.startswith(b"PK"):
            identify(io.BytesIO(chunk), name)
        limits.check(unpacked.tell() + len(chunk), limits.STREAM_BYTES, f"The unpacked size in bytes of {name}")
        unpacked.write(chunk)
    unpacked.seek(0)
    return unpacked


def open_archive(file: IO[bytes], name: str, limit: int = limits.ARCHIVE_BYTES) -> zipfile.ZipFile:
    """A zip archive whose declared contents are within the limits; zipfile reads no more than is declared."""
    packed = file.seek(0, io.SEEK_END)
    archive = zipfile.ZipFile(file)
    members = archive.infolist()
    limits.check(len(members), limits.ARCHIVE_MEMBERS, f"The number of files inside {name}")
    allowed = min(limit, max(limits.PACKING_FREE_BYTES, packed * limits.PACKING_RATIO))
    limits.check(sum(member.file_size for member in members), allowed, f"The unpacked size in bytes of {name}")
    if len({member.filename.lower() for member in members}) < len(members):
        raise damaged(name, "two of its members have one name, so readers may disagree on its content")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise damaged(name, "it uses a compression that torch does not")
    return archive


def identify(file: IO[bytes], name: str) -> Format:
    """The format of an open file, which is left at its start. What is not a model is refused by name."""
    start = file.read(512)
    try:
        if start.startswith(b"PK"):
            return _identify_archive(open_archive(file, name).namelist(), name)
    finally:
        file.seek(0)
    if not start:
        raise ScanError(f"{name} is empty; copy or download it again.")
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return "safetensors"
    for magics, cause in _REFUSED.items():
        if start.lstrip().startswith(magics):
            raise ScanError(f"{name} {cause}.")
    if start[4:8] == b"TFL3" or name.endswith(".pb"):
        raise ScanError(f"{name} {KERAS}.")
    if start[:1] in (b"\x80", b"(", b"}", b"]") or (start[:1] == b"c" and start.count(b"\n") > 1):
        return "pickle"
    if start[:1] == b"\x08":
        return "onnx"
    raise ScanError(f"{name} is not a PyTorch, TorchScript, safetensors or ONNX model; give the model file.")


def _identify_archive(names: list[str], name: str) -> Format:
    inner = {member.partition("/")[2] for member in names}
    if name.endswith(".pt2") or {"archive_format", "serialized_exported_program.json"} & (inner | set(names)):
        raise ScanError(f"{name} {_EXPORTED}.")
    if "model.weights.h5" in names or name.endswith(".keras"):
        raise ScanError(f"{name} {KERAS}.")
    if "data.pkl" not in inner:
        raise ScanError(f"{name} is a zip archive but not a torch checkpoint; unpack it and give the model file.")
    return "torchscript" if "constants.pkl" in inner else "archive"
