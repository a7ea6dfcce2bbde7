"""Parses an ONNX file and reads its external data, from the model's folder only."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trojanscan.errors import ScanError
from trojanscan.loading import limits
from trojanscan.loading.extras import require
from trojanscan.loading.formats import damaged
from trojanscan.loading.threats import shown

_EXTERNAL = 1


def parse(file: IO[bytes], name: str) -> Any:
    """The model's description, without its external data."""
    model = require("onnx", "onnx").ModelProto()
    limits.check(file.seek(0, 2), limits.STREAM_BYTES, f"The size in bytes of the ONNX graph {name}")
    file.seek(0)
    try:
        model.ParseFromString(file.read())
    except require("google.protobuf.message", "onnx").DecodeError as error:
        raise damaged(name, "it starts like ONNX but does not parse") from error
    if not model.graph.node or not model.opset_import:
        raise damaged(name, "it starts like ONNX but holds no whole graph")
    limits.check(len(model.graph.node), limits.OPERATIONS, f"The number of operators in {name}")
    return model


def tensors(graph: Any) -> Iterator[Any]:
    """Every tensor stored in a graph and its subgraphs."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from attribute.tensors
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from tensors(attribute.g)


def _external(model: Any, path: Path) -> Iterator[tuple[Any, Path, dict[str, str]]]:
    # A download cache links both files into one other folder.
    homes = (path.parent.resolve(), path.resolve().parent)
    for tensor in tensors(model.graph):
        if tensor.data_location != _EXTERNAL:
            continue
        where = {entry.key: entry.value for entry in tensor.external_data}
        location = str(where.get("location", "")).replace("\0", "?")
        file = path.parent / location
        plain = not Path(location).is_absolute() and ".." not in Path(location).parts
        linked = path.is_symlink() and file.resolve().parent == homes[1]
        if not plain or not (file.resolve().is_relative_to(homes[0]) or linked):
            raise ScanError(
                f"{path.name} is unsafe: its external data points to {shown(location)}, outside the model's folder. "
                "Nothing was read; do not load it with other tools."
            )
        if not file.is_file():
            raise ScanError(f"{path.name} keeps its weights in {shown(location)}, which is missing; put it beside it.")
        yield tensor, file, where


def data_files(path: Path) -> list[Path]:
    """The external data of an ONNX file; nothing for any other model."""
    if not path.is_file():
        return []
    with path.open("rb") as file:
        if file.read(1) != b"\x08":
            return []
        return sorted({data for _, data, _ in _external(parse(file, path.name), path)})


def load_external(model: Any, path: Path) -> None:
    """Move external data into the model's tensors."""
    total = 0
    for tensor, file, where in list(_external(model, path)):
        size = file.stat().st_size
        offset = int(where.get("offset", 0))
        length = int(where.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise damaged(file.name, "it is shorter than the graph says")
        total += length
        limits.check(total, min(limits.FILE_BYTES, max(4 * size, 1 << 30)), f"The bytes of data that {path.name} uses")
        with file.open("rb") as data:
            data.seek(offset)
            tensor.raw_data = data.read(length)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
