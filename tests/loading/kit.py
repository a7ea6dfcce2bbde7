"""Small models and examples for the loading tests."""

import os
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from trojanscan.errors import ScanError
from trojanscan.loading.subject import open_subject

COLOURS = torch.tensor([[200, 90, 60], [60, 90, 200], [90, 160, 90], [130, 130, 130], [170, 170, 200]]) / 255


def randomised(net):
    """The net in eval mode, with no weight or statistic left at a value that would hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    for key, value in net.state_dict().items():
        if value.is_floating_point():
            noise = torch.randn(value.shape, generator=generator)
            if value.ndim > 1:
                value.copy_(noise * (2 / value[0].numel()) ** 0.5)
            else:
                value.copy_(noise * 0.1 + key.endswith(("weight", "running_var")))
    return net.eval()


def tiny(classes=5, channels=3, *tail):
    layers = [nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(2)]
    return randomised(nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, classes), *tail))


def colour_model(prepare=lambda x: x, colours=COLOURS):
    """Names the nearest of the colours, provided that its input went through `prepare`."""
    centres = prepare(colours[:, :, None, None]).flatten(1)
    net = nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(colours)))
    weights = [torch.eye(3)[:, :, None, None], torch.zeros(3), centres, -centres.square().sum(1) / 2]
    net.load_state_dict(dict(zip(net.state_dict(), weights, strict=True)))
    return net.eval()


def colour_images(each=3, size=(16, 16), colours=COLOURS):
    """uint8 NHWC images and their labels. One black and one white pixel make min-max scaling harmless."""
    labels = torch.arange(len(colours)).repeat_interleave(each)
    noise = torch.rand(len(labels), *size, 3, generator=torch.Generator().manual_seed(1)) - 0.5
    images = ((colours[labels][:, None, None] + noise / 20) * 255).round().byte()
    images[:, 0, 0], images[:, 0, 1] = 0, 255
    return images.numpy(), labels.numpy()


def write_examples(folder, name="class_{label}_example_{index}.png", **settings):
    for index, (image, label) in enumerate(zip(*colour_images(**settings), strict=True)):
        path = folder / name.format(label=label, index=index)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.ascontiguousarray(image)).save(path)
    return folder


def pixels(*shape):
    return torch.rand(shape or (3, 3, 32, 32), generator=torch.Generator().manual_seed(2))


def saved(content, folder, name="model.pt", **settings):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(content, folder / name, **settings)
    return folder / name


def scripted(net, folder, example=None):
    with warnings.catch_warnings(action="ignore"):
        (torch.jit.script(net) if example is None else torch.jit.trace(net, example, check_trace=False)).save(
            folder / "model.pt"
        )
    return folder / "model.pt"


def exported(net, folder, example, **settings):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (example,), folder / "model.onnx", verbose=False, **{"dynamo": False} | settings)
    return folder / "model.onnx"


def assert_same(classifier, net, x=None):
    """Equal logits, and equal gradients with respect to the pixels."""
    x = (pixels() if x is None else x).requires_grad_()
    ours, theirs = classifier(x), net(x)
    torch.testing.assert_close(ours, theirs, atol=1e-4 * float(theirs.detach().abs().max()), rtol=0)
    ours, theirs = (torch.autograd.grad(logits[:, -1].sum(), x)[0] for logits in (ours, theirs))
    assert (ours - theirs).norm() <= 1e-2 * theirs.norm()


def refusal(source, *args, **settings):
    """The one-line message with which loading fails."""
    with pytest.raises(ScanError) as caught:
        open_subject(source, *args, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


class MakesFolder:
    """Unpickling this makes a folder, which shows that code ran."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Custom(nn.Module):
    """A network of the user's own, whose head is not its last layer."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 5)
        self.conv = nn.Conv2d(3, 2, 3)
        self.pool = nn.AdaptiveAvgPool2d(2)

    def forward(self, x):
        return self.head(self.pool(self.conv(x).relu()).view(x.size(0), -1))
