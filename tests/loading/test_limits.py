"""Input past a limit is refused, in a process that has too little memory to obey it."""

import json
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest
import torch
from loading.kit import saved, tiny
from torch import nn

CAPPED = """
import json, resource, sys
from pathlib import Path
import psutil
from trojanscan.errors import ScanError
from trojanscan.loading.subject import open_subject
cap = psutil.Process().memory_info().vms + (700 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
messages = {}
for folder in Path(sys.argv[1]).iterdir():
    try:
        open_subject(folder)
    except ScanError as error:
        messages[folder.name] = str(error)
print(json.dumps(messages))
"""


def huge_file(folder):
    with open(folder / "model.pt", "wb") as file:
        file.truncate(17 << 30)


def zip_bomb(folder):
    with zipfile.ZipFile(folder / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", "")
        archive.filelist[0].file_size = 3 << 30


def long_string(folder):
    (folder / "model.pt").write_bytes(b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40))


def repeated_tensor(folder):
    saved({"fc.weight": torch.ones(1).expand(1 << 14, 1 << 15)}, folder)


def deep_lists(folder):
    (folder / "model.pt").write_bytes(b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".")


def cycle(folder):
    net = tiny()
    net.append(net)
    saved(net, folder)


def doubled_layers(folder):
    net = tiny()
    for _ in range(40):
        net = nn.Sequential(net, net)
    saved(net, folder)


def huge_activation(folder):
    saved(nn.Sequential(nn.Upsample(scale_factor=3000), tiny()), folder)


def huge_padding(folder):
    saved(nn.Sequential(nn.Conv2d(3, 3, 1, padding=50_000), tiny()), folder)


def many_classes(folder):
    saved(tiny(100_001), folder)


def huge_image(folder):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0))
    (saved(tiny(), folder).parent / "examples").mkdir()
    (folder / "examples" / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))


CASES = {
    huge_file: "size in bytes of model.pt",
    zip_bomb: "unpacked size",
    long_string: "pickle declares",
    repeated_tensor: "size of the tensors",
    deep_lists: "nesting",
    cycle: "nesting",
    doubled_layers: "number of layers",
    huge_activation: "one layer's output",
    huge_padding: "one layer's output",
    many_classes: "number of classes",
    huge_image: "number of pixels",
}


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    for write in CASES:
        (root / write.__name__).mkdir()
        write(root / write.__name__)
    result = subprocess.run([sys.executable, "-c", CAPPED, root], capture_output=True, text=True)
    (root / "huge_file" / "model.pt").unlink()
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")
@pytest.mark.parametrize("write", CASES)
def test_refused_by_its_limit(write, messages):
    assert CASES[write] in messages[write.__name__] and "over the limit" in messages[write.__name__]
