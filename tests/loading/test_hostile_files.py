import functools
import io
import os
import pickle
import zipfile

import pytest
import torch
from loading.kit import MakesFolder, exported, pixels, refusal, saved, scripted, tiny
from PIL import Image
from torch import nn

from trojanscan.errors import ScanError
from trojanscan.loading.subject import load, open_subject

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("zipped", [True, False])
def test_payload_beside_the_weights_is_named_and_not_run(zipped, tmp_path):
    path = saved({"model": tiny(), "x": MakesFolder(tmp_path / "ran")}, tmp_path, _use_new_zipfile_serialization=zipped)
    assert open_subject(path).threats == [f"the pickle calls {os.name}.mkdir"]
    with pytest.raises(ScanError, match="mkdir"):
        load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("kept", [None, -1])
def test_bare_payload_is_named_even_if_the_pickle_breaks_after_it(protocol, kept, tmp_path):
    (tmp_path / "model.pt").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran"), protocol)[:kept])
    assert "mkdir" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_call_spelt_through_getattr_is_named(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"cbuiltins\ngetattr\n(cos\npath\nVexists\ntR(Vx\ntR.")
    assert "calls os.path.exists" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("tamper", "words"),
    [
        (lambda net, code: net[0].register_forward_hook(code), "0 has a hook (forward_hooks)"),
        (lambda net, code: net.register_forward_pre_hook(code), "the model has a hook"),
        (lambda net, code: setattr(net[2], "forward", code), "2 replaces its forward"),
        (lambda net, code: setattr(net[0], "_conv_forward", code), "replaces its _conv_forward"),
        (lambda net, code: setattr(net[0], "_call_impl", code), "replaces its _call_impl"),
    ],
)
def test_hooks_and_replaced_methods_stop_the_model_from_running(tamper, words, tmp_path):
    net = tiny()
    tamper(net, functools.partial(MakesFolder, tmp_path / "ran"))
    subject = open_subject(saved(net, tmp_path))
    assert subject.classifier is None and "5.weight" in subject.weights
    assert words in subject.threats[0] and "MakesFolder" in subject.threats[0]


def test_function_kept_as_a_layers_attribute_is_not_called(tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.Flatten(2), nn.TransformerEncoderLayer(16, 2, 4), nn.Flatten())
    assert open_subject(saved(net, tmp_path)).classifier is not None
    net[2].activation = os.mkdir
    subject = open_subject(saved(net, tmp_path))
    assert subject.classifier is None and "mkdir" in subject.threats[0]


def test_weight_named_like_a_modules_own_attribute(tmp_path):
    net = tiny()
    net[0]._parameters["training"] = net[0].bias
    assert "malformed" in refusal(saved(net, tmp_path))


class Writes(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.net, self.path = tiny(), str(path)

    def forward(self, x):
        torch.save(x, self.path)
        return self.net(x)


class Reads(Writes):
    def forward(self, x):
        return self.net(x) + torch.from_file(self.path, True, 5)


class Restores(Writes):
    def forward(self, x):
        return self.net(x)

    @torch.jit.export
    def __getstate__(self):
        return self.path, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[str, bool]):
        self.path, self.training = state


@pytest.mark.parametrize(("kind", "words"), [(Writes, "aten::save"), (Reads, "aten::from_file")])
def test_torchscript_that_touches_files_is_not_run(kind, words, tmp_path):
    subject = open_subject(scripted(kind(tmp_path / "ran"), tmp_path))
    assert subject.classifier is None and words in subject.threats[0]
    assert not (tmp_path / "ran").exists()


def test_torchscript_graph_is_audited_when_its_text_hides_the_call(tmp_path):
    path = scripted(Writes(tmp_path / "ran"), tmp_path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(b"torch.save(", b"(torch.save)("))
    subject = open_subject(path)
    assert subject.classifier is None and "aten::save" in subject.threats[0]
    assert not (tmp_path / "ran").exists()


def test_torchscript_that_runs_on_loading(tmp_path):
    assert "__setstate__" in refusal(scripted(Restores("x"), tmp_path))


def passes_on(module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output


def test_torchscript_hook(tmp_path):
    net = tiny()
    net.register_forward_hook(passes_on)
    subject = open_subject(scripted(net, tmp_path))
    assert subject.classifier is None and "hook" in subject.threats[0]


class Endless(Writes):
    def forward(self, x):
        while len(self.path) > 0:
            pass
        return self.net(x)


def test_torchscript_that_never_ends(tmp_path):
    assert "loop" in open_subject(scripted(Endless("x"), tmp_path)).skipped[0]


def zipped(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return data.getvalue()


def picture():
    data = io.BytesIO()
    Image.new("RGB", (4, 4)).save(data, "JPEG")
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (picture(), "is a picture"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (zipped("config.json", "model.weights.h5"), "convert it to ONNX"),
        (zipped("model/archive_format", "model/models/model.json"), ".pt2"),
        (zipped("notes.txt"), "unpack it"),
        (b"some words", "is not a PyTorch"),
        (pickle.dumps({"epoch": 1}), "holds no model"),
    ],
)
def test_what_is_not_a_model_is_named(content, cause, tmp_path):
    (tmp_path / "model.pt").write_bytes(content)
    assert cause in refusal(tmp_path / "model.pt")


def test_missing_empty_and_ambiguous_paths(tmp_path):
    assert "empty folder" in refusal(tmp_path)
    assert "does not exist" in refusal(tmp_path / "absent.pt")
    saved(tiny(), tmp_path, "a.pth"), saved(tiny(), tmp_path, "b.pth")
    assert "several models" in refusal(tmp_path)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: saved(tiny(), folder),
        lambda folder: saved(tiny(), folder, _use_new_zipfile_serialization=False),
        lambda folder: scripted(tiny(), folder),
        lambda folder: exported(tiny(), folder, pixels()),
    ],
)
def test_truncated_file(write, tmp_path):
    path = write(tmp_path)
    whole = path.read_bytes()
    for kept in (len(whole) // 10, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:kept])
        assert "truncated" in refusal(path)


def test_nan_never_reaches_a_result(tmp_path):
    net = tiny()
    net[1].running_var[0] = -1
    assert "output is NaN" in refusal(saved(net, tmp_path))
    net[5].weight.data[0, 0] = torch.nan
    assert "5.weight holds NaN" in refusal(saved(net.state_dict(), tmp_path))


def test_loading_writes_nothing(tmp_path):
    path = scripted(tiny(), tmp_path)
    load(path)
    assert list(tmp_path.iterdir()) == [path]
