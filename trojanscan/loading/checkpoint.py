"""Reads what torch.save wrote, in the zip or the older format, into tensors, plain values and inert records."""

import io
import math
import zipfile
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from trojanscan.errors import ScanError, describe
from trojanscan.loading import limits
from trojanscan.loading.formats import damaged, open_archive
from trojanscan.loading.pickles import Name, Reader
from trojanscan.loading.threats import reached

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RuntimeError, OSError, Warning)


@dataclass(frozen=True)
class Checkpoint:
    """A file's content, everything that its pickles name, and the threats among those names."""

    content: Any
    names: frozenset[str]
    threats: list[str]


@dataclass(frozen=True, eq=False)
class _Storage:
    values: Tensor


def read_checkpoint(file: IO[bytes], name: str, members: tuple[str, ...] = ("data",)) -> Checkpoint:
    """Read a checkpoint. From an archive's several `members` (TorchScript has two) the content is a list."""
    loader = _Loader(name)
    try:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        if is_archive:
            archive = open_archive(file, name)
            contents = [loader.from_archive(archive, member) for member in members]
            content = contents if len(members) > 1 else contents[0]
        else:
            content = loader.from_stream(file)
    except (*_MALFORMED, ScanError) as error:
        threats = reached(loader.reader.names)
        if threats:
            raise hostile(name, threats) from error
        if isinstance(error, ScanError):
            raise
        raise damaged(name, describe(error)) from error
    return Checkpoint(content, frozenset(loader.reader.names), reached(loader.reader.names))


def hostile(name: str, threats: list[str]) -> ScanError:
    """The error for a file that reaches for something and cannot be scanned."""
    return ScanError(f"{name} is unsafe: {'; '.join(threats[:5])}. Nothing was run; do not load it with other tools.")


class _Loader:
    def __init__(self, name: str) -> None:
        self._name = name
        self._storages: dict[str, _Storage] = {}
        self._archive: tuple[zipfile.ZipFile, str] | None = None
        self._room = 0  # bytes that the file can still supply
        self._values = 0  # in tensors
        self._stored = 0  # in the storages that they view
        self._nested = False
        self.reader = Reader(
            {
                "collections.OrderedDict": lambda *pairs: self.reader.mapping(*pairs),
                "builtins.set": _first,
                "torch.Size": _first,
                "_codecs.encode": self._bytes,
                "torch._utils._rebuild_tensor": self._tensor,
                "torch._utils._rebuild_tensor_v2": self._tensor,
                "torch._utils._rebuild_parameter": _first,
                "torch._utils._rebuild_parameter_with_state": _first,
                "torch._tensor._rebuild_from_type_v2": self._subclass,
                "torch.storage._load_from_bytes": self._embedded,
            },
            self._persistent,
        )

    def from_archive(self, archive: zipfile.ZipFile, member: str) -> Any:
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/byteorder" in archive.namelist() and archive.open(f"{root}/byteorder").read(6) != b"little":
            raise ScanError(f"{self._name} was saved on a big-endian machine; save it again on a little-endian one.")
        self._archive, self._storages = (archive, f"{root}/{member}/"), {}
        info = archive.getinfo(f"{root}/{member}.pkl")
        limits.check(info.file_size, limits.PICKLE_BYTES, f"The size in bytes of the pickle in {self._name}")
        return self.reader.read(io.BytesIO(archive.open(info).read(info.file_size)))

    def from_stream(self, file: IO[bytes]) -> Any:
        self._room = file.seek(0, io.SEEK_END)
        file.seek(0)
        first = self.reader.read(file)
        if not (isinstance(first, int) and first == _LEGACY_MAGIC):
            return first  # written by pickle.dump
        _version, _machine, content, keys = (self.reader.read(file) for _ in range(4))
        if not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(self._storages):
            raise ValueError("its list of tensors is not the one in use")
        for key in keys:
            values = self._storages[key].values
            if int.from_bytes(file.read(8), "little") != values.numel():
                raise ValueError("a tensor has the wrong length")
            _fill(values, file)
        return content

    def _persistent(self, reference: Any) -> Any:
        if reference[0] == "module":  # the older format keeps each class's source beside its name
            return reference[1]
        _, kind, key, _device, count, *view = reference
        if not (isinstance(kind, Name) and isinstance(key, str) and isinstance(count, int)) or count < 0 or any(view):
            raise ValueError("a tensor's storage is malformed")
        if key not in self._storages:
            self._storages[key] = _Storage(self._allocate(kind, key, count))
        return self._storages[key]

    def _allocate(self, kind: Name, key: str, count: int) -> Tensor:
        dtype = _STORAGES.get(kind.path.rpartition(".")[2].removesuffix("Storage"))
        if dtype is None:
            raise ScanError(f"{self._name} holds quantised or other unusual tensors; scan the float model instead.")
        limits.check(count, limits.MODEL_VALUES, f"The number of values in a tensor of {self._name}")
        self._stored += count
        if self._archive is None:
            self._room -= count * dtype.itemsize
            if self._room < 0:
                raise ValueError("its tensors need more bytes than it has")
            return torch.empty(count, dtype=dtype)
        archive, folder = self._archive
        if archive.getinfo(folder + key).file_size < count * dtype.itemsize:
            raise ValueError("a tensor needs more bytes than it has")
        values = torch.empty(count, dtype=dtype)
        with archive.open(folder + key) as member:
            _fill(values, member)
        return values

    def _tensor(self, storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
        if len(shape) > 16 or len(strides) != len(shape):
            raise ValueError("a tensor's shape is malformed")
        if not all(isinstance(number, int) and 0 <= number < 1 << 62 for number in (offset, *shape, *strides)):
            raise ValueError("a tensor's shape is malformed")
        if len(rest) > 2 and rest[2]:
            raise ValueError("a tensor is marked as negated or conjugated")
        count = math.prod(max(side, 1) for side in shape)
        self._values += count
        limits.check(count, limits.TENSOR_VALUES, f"The number of values in a tensor of {self._name}")
        limits.check(self._values, limits.MODEL_VALUES, f"The number of values in {self._name}")
        # Views can repeat a few stored values without end; tied weights repeat them a few times.
        allowed = limits.REPEATS * self._stored + (1 << 24)
        limits.check(self._values, allowed, f"The size of the tensors that {self._name} makes of {self._stored} values")
        return storage.values.as_strided(tuple(shape), tuple(strides), offset)

    def _subclass(self, rebuild: Name, kind: Name, args: Any, _state: Any) -> Tensor:
        if rebuild.path != "torch._utils._rebuild_tensor_v2" or kind.path != "torch.Tensor":
            self.reader.names[rebuild.path] = self.reader.names[kind.path] = True
            raise ValueError("it holds a tensor subclass")
        return self._tensor(*args)

    def _bytes(self, text: str, _encoding: str = "") -> bytes:
        self.reader.spend(len(text) >> 10)
        return text.encode("latin-1")

    def _embedded(self, data: bytes) -> Any:
        """pickle.dump writes each storage as a small checkpoint of its own."""
        if self._nested or self._archive:
            raise ValueError("checkpoints are nested")
        self.reader.spend(len(data) >> 10)
        outer = self._storages, self._room
        self._nested, self._storages = True, {}
        storage = self.from_stream(io.BytesIO(data))
        self._nested, (self._storages, self._room) = False, outer
        return storage


def _first(value: Any = (), *_: Any) -> Any:
    return value


def _fill(values: Tensor, file: IO[bytes]) -> None:
    if not values.numel():
        return
    target = memoryview(values.view(torch.uint8).numpy())  # type: ignore[arg-type]
    for start in range(0, len(target), 1 << 20):
        part = target[start : start + (1 << 20)]
        chunk = file.read(len(part))
        if len(chunk) < len(part):
            raise ValueError("it ends in the middle of a tensor")
        part[:] = chunk
