import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from loading.kit import Custom, assert_same, pixels, randomised, refusal, saved, tiny
from safetensors.torch import save_file
from torch import nn
from torchvision import models

from trojanscan.loading.options import LoadOptions
from trojanscan.loading.preact import PreActResNet18
from trojanscan.loading.subject import load, open_subject


@pytest.fixture(scope="module")
def net():
    return randomised(models.squeezenet1_1(num_classes=7))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


WRAPPINGS = {
    "bare": lambda state: state,
    "parallel and compiled": lambda state: prefixed("module._orig_mod.", state),
    "nested": lambda state: {
        "run": {"net": state},
        "best": np.float64(0.9),
        "history": np.arange(3),
        "args": argparse.Namespace(rate=0.1, out=Path("runs"), device=torch.device("cuda")),
    },
    "lightning": lambda state: {
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2, 2)}}}],
        "state_dict": prefixed("model.", state) | {"criterion.weight": torch.ones(7)},
    },
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_wrapped_state_dict_is_recognised(wrapping, net, tmp_path):
    subject = open_subject(saved(WRAPPINGS[wrapping](net.state_dict()), tmp_path), options=LoadOptions(size=(32, 32)))
    assert subject.threats == []
    assert list(subject.weights) == list(net.state_dict())
    assert_same(subject.classifier, net)
    assert len(subject.doubts) == 1 and "squeezenet1_1" in subject.doubts[0]


def test_labelled_examples_or_a_name_settle_the_structure(tmp_path):
    net = randomised(models.squeezenet1_1(num_classes=7))
    path, images = saved(net.state_dict(), tmp_path), pixels(8, 3, 32, 32)
    assert open_subject(path, (images, net(images).argmax(1))).doubts == []
    assert open_subject(path, options=LoadOptions(arch="squeezenet1_1", size=(32, 32))).doubts == []


def test_saved_on_a_gpu_in_half_precision(net, tmp_path, monkeypatch):
    state = {key: value.half() for key, value in net.state_dict().items()}
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
    path = saved(state, tmp_path)
    assert b"cuda:1" in path.read_bytes()
    loaded = load(path, size=32).net.state_dict()
    assert all(loaded[key].dtype == torch.float32 and loaded[key].equal(value.float()) for key, value in state.items())


def test_bare_safetensors_keep_the_head_last(tmp_path):
    save_file(
        {"classifier.weight": torch.ones(3, 4), "stem.weight": torch.ones(4, 3, 1, 1)}, tmp_path / "m.safetensors"
    )
    assert list(open_subject(tmp_path).weights) == ["stem.weight", "classifier.weight"]


def test_architecture_that_checks_its_version(tmp_path):
    net = randomised(models.mnasnet0_5(num_classes=3))
    assert_same(load(saved(net.state_dict(), tmp_path), size=32), net)


def test_fine_tuned_head_and_grey_stem(tmp_path):
    net = models.shufflenet_v2_x0_5()
    net.conv1[0], net.fc = nn.Conv2d(1, 24, 3, 2, 1, bias=False), nn.Sequential(nn.Dropout(), nn.Linear(1024, 3))
    classifier = load(saved(randomised(net).state_dict(), tmp_path), size=32)
    assert_same(classifier, net, pixels(2, 1, 32, 32))


@pytest.mark.parametrize("arch", [None, "squeezenet1_1"])
def test_missing_key_is_an_error(arch, net, tmp_path):
    state = dict(net.state_dict())
    del state["features.4.expand3x3.bias"]
    assert "features.4.expand3x3.bias is missing" in refusal(saved(state, tmp_path), options=LoadOptions(arch=arch))


def test_weights_outside_the_recognised_part_are_a_doubt(net, tmp_path):
    path = saved(prefixed("body.", net.state_dict()) | {"gate.weight": torch.ones(7, 7)}, tmp_path)
    assert "gate.weight" in open_subject(path, options=LoadOptions(arch="squeezenet1_1", size=(32, 32))).doubts[0]


def test_second_set_of_weights_is_a_doubt(tmp_path):
    ours, other = tiny().state_dict(), tiny(6).state_dict()
    subject = open_subject(saved({"ema": other, "model": ours}, tmp_path))
    assert len(subject.weights["5.weight"]) == 5 and "'ema'" in subject.doubts[0]
    assert open_subject(saved({"best": ours, "model": ours}, tmp_path)).doubts == []


def test_timm_architecture_by_name(tmp_path):
    net = randomised(timm.create_model("test_convnext", num_classes=4))
    path = saved(net.state_dict(), tmp_path)
    assert "--arch" in open_subject(path).skipped[0]
    assert_same(load(path, arch="test_convnext", size=32), net)
    assert "no classifier resnet19" in refusal(path, options=LoadOptions(arch="resnet19"))


def test_factory_from_a_module_or_a_file(tmp_path):
    net = Custom().eval()
    path = saved({"state_dict": prefixed("net.", net.state_dict())}, tmp_path)
    assert_same(load(path, factory="loading.kit:Custom"), net)
    (tmp_path / "mine.py").write_text("from loading.kit import Custom\ndef build():\n    return Custom()\n")
    assert_same(load(path, factory=f"{tmp_path / 'mine.py'}:build"), net)
    assert "failed" in refusal(path, options=LoadOptions(factory="loading.kit:absent"))


def test_backdoorbench_result(tmp_path):
    net = randomised(PreActResNet18(10))
    result = {"model_name": "preactresnet18", "num_classes": 10, "model": net.state_dict(), "img_size": (32, 32, 3)}
    result |= {"clean_data": "cifar10", "bd_train": {"poison_indicator": np.ones(9), "x.weight": torch.ones(2, 2)}}
    subject = open_subject(saved(result, tmp_path, "attack_result.pt").parent)
    mean, std = torch.tensor([[0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.261]])[:, :, None, None]
    assert (subject.threats, subject.doubts, subject.classifier.input_shape) == ([], [], (3, 32, 32))
    assert_same(subject.classifier, lambda x: net((x - mean) / std), pixels(1, 3, 32, 32))


def test_text_model_is_refused(tmp_path):
    state = {"embeddings.word_embeddings.weight": torch.ones(9, 4), "classifier.weight": torch.ones(2, 4)}
    assert "not an image classifier" in refusal(saved(state, tmp_path))


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    path = saved(tiny().state_dict(), tmp_path)
    assert "trojanscan[timm]" in refusal(path, options=LoadOptions(arch="timm/test_convnext"))
