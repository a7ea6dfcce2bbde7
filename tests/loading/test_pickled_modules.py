import gzip
import lzma
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import timm
import torch
from loading.kit import Custom, assert_same, pixels, randomised, saved, tiny
from torch import nn
from torchvision import models
from torchvision.models import convnext, mobilenetv3, resnet, squeezenet
from torchvision.ops import SqueezeExcitation

from trojanscan.errors import ScanError
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.subject import load, open_subject


def headed(*layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 5))


def small_vgg():
    net = models.VGG.__new__(models.VGG)
    nn.Module.__init__(net)
    net.features, net.avgpool, net.classifier = nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(7), nn.Linear(98, 5)
    return net


def small_vit(**settings):
    return timm.models.VisionTransformer(32, 8, num_classes=5, embed_dim=16, depth=2, num_heads=2, **settings)


NETS = {
    "layers": lambda: headed(
        *(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.GELU(), nn.MaxPool2d(2)),
        *(nn.LeakyReLU(), nn.SiLU(), nn.Tanh(), nn.ELU(), nn.Hardswish(), nn.Dropout(), nn.AvgPool2d(2)),
        width=4,
    ),
    "resnet": lambda: models.ResNet(resnet.BasicBlock, [1, 1, 1, 1], 5),
    "blocks": lambda: headed(
        nn.Conv2d(3, 8, 3), resnet.Bottleneck(8, 2), squeezenet.Fire(8, 2, 4, 4), SqueezeExcitation(8, 2), width=8
    ),
    "densenet": lambda: models.DenseNet(4, (2, 2), 8, drop_rate=0.2, num_classes=5),
    "mobilenet_v2": lambda: models.MobileNetV2(5, 0.5, [[1, 16, 1, 1], [2, 16, 2, 2]]),
    "mobilenet_v3": lambda: mobilenetv3.MobileNetV3(
        [mobilenetv3.InvertedResidualConfig(8, 3, 16, 8, True, "HS", 1, 1, 1)], 8, 5
    ),
    "squeezenet": lambda: models.SqueezeNet("1_1", 5),
    "vgg": small_vgg,
    "shufflenet": lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 32, 64, 64], 5),
    "convnext": lambda: models.ConvNeXt([convnext.CNBlockConfig(8, None, 2)], 0.1, num_classes=5),
    "vit": lambda: models.VisionTransformer(32, 8, 1, 2, 16, 32, num_classes=5),
    "swin": lambda: models.SwinTransformer([4, 4], 8, [2], [2], [4, 4], num_classes=5),
    "timm_vit": small_vit,
    "timm_efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=5),
    "parallel": lambda: nn.DataParallel(tiny()),
}


@pytest.mark.parametrize("name", NETS)
def test_rebuilt_module_computes_what_the_original_does(name, tmp_path):
    net = randomised(NETS[name]())
    subject = open_subject(saved(net.train(), tmp_path), options=LoadOptions(size=(32, 32)))
    assert (subject.skipped, subject.threats, subject.doubts) == ([], [], [])
    assert_same(subject.classifier, net.eval())


@pytest.mark.parametrize(
    "settings", [{"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}, {"pickle_protocol": 5}]
)
def test_every_way_of_saving(settings, tmp_path):
    assert_same(load(saved(tiny(), tmp_path, **settings)), tiny())


@pytest.mark.parametrize("pack", [lzma.compress, gzip.compress])
def test_compressed_file(pack, tmp_path):
    path = saved(tiny(), tmp_path)
    path.write_bytes(pack(path.read_bytes()))
    assert_same(load(path), tiny())


def test_plain_pickle_and_module_inside_a_dict(tmp_path):
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(tiny()))
    assert_same(load(tmp_path / "plain.pkl"), tiny())
    assert_same(load(saved({"epoch": 3, "loss": nn.CrossEntropyLoss(), "model": tiny()}, tmp_path)), tiny())


def renamed(path, *pairs):
    """The file as a release with other module names would have written it."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            for new, old in pairs if name.endswith("data.pkl") else ():
                assert new in data
                data = data.replace(new, old)
            archive.writestr(name, data)
    return path


def test_mobilenet_from_before_its_classes_moved(tmp_path):
    net = randomised(NETS["mobilenet_v2"]())
    path = renamed(
        saved(net, tmp_path),
        (b"ops.misc\nConv2dNormActivation", b"models.mobilenet\nConvBNReLU"),
        (b"models.mobilenetv2\n", b"models.mobilenet\n"),
    )
    assert_same(load(path), net)


@pytest.mark.parametrize("settings", [{}, {"global_pool": "avg", "no_embed_class": True}])
def test_vision_transformer_of_timm_0_6(settings, tmp_path):
    net = randomised(small_vit(**settings))
    path = renamed(
        saved(net, tmp_path),
        (b"timm.layers.patch_embed\n", b"timm.models.layers.patch_embed\n"),
        (b"timm.layers.mlp\n", b"timm.models.layers.mlp\n"),
        (b"timm.layers.attention\n", b"timm.models.vision_transformer\n"),
    )
    classifier = load(path)
    assert type(classifier.net).__module__.startswith("trojanscan")
    assert_same(classifier, net)


def test_attributes_that_old_releases_did_not_save(tmp_path):
    net = randomised(models.GoogLeNet(5, aux_logits=False, init_weights=False))
    expected = net(pixels())
    del net.aux1, net.aux2, net.conv1.conv.padding_mode
    torch.testing.assert_close(load(saved(net, tmp_path), size=32)(pixels()), expected, rtol=1e-3, atol=1e-3)


def test_absent_code_leaves_the_weights_and_a_factory_brings_it_back(tmp_path):
    net = Custom().eval()
    net.spare_activation, net.random = torch.tanh, np.random.RandomState(0)
    path = saved(net, tmp_path)
    subject = open_subject(path)
    assert subject.classifier is None and subject.threats == []
    assert list(subject.weights) == list(net.state_dict())
    assert "Custom" in subject.skipped[0] and "--factory" in subject.skipped[0]
    with pytest.raises(ScanError, match="--factory"):
        load(path)
    assert_same(load(path, factory="loading.kit:Custom"), net)


def test_common_models_load_without_the_slow_libraries(tmp_path):
    path = saved(NETS["blocks"](), tmp_path)
    program = (
        "import sys, trojanscan.loading.locate, trojanscan.rounds.layout, trojanscan.loading.options\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)\n"
        "from trojanscan.loading.subject import load\n"
        "load(sys.argv[1])\n"
        "print(sorted({'torchvision', 'timm', 'transformers', 'onnx', 'torch._dynamo'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stderr
