"""Forward passes of the commonest torchvision classes, for modules rebuilt from a pickle.

Importing torchvision takes as long as importing torch, and some of these classes have left it. Each class here is
filled with the pickled layers and never constructed. The tests hold them equal to torchvision's.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Shell(nn.Module):
    """A module whose layers come from a file."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)

    def through(self, x: Tensor, names: str) -> Tensor:
        """Apply the named layers in turn."""
        for name in names.split():
            x = getattr(self, name)(x)
        return x


def _pooled(x: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(x, 1).flatten(1)


class BasicBlock(Shell):
    def branch(self, x: Tensor) -> Tensor:
        return self.through(x, "conv1 bn1 relu conv2 bn2")

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.branch(x) + (x if self.downsample is None else self.downsample(x)))


class Bottleneck(BasicBlock):
    def branch(self, x: Tensor) -> Tensor:
        return self.through(super().branch(x), "relu conv3 bn3")


class ResNet(Shell):
    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.through(x, "conv1 bn1 relu maxpool layer1 layer2 layer3 layer4 avgpool").flatten(1))


class DenseLayer(Shell):
    def forward(self, x: Tensor | list[Tensor]) -> Tensor:
        joined = x if isinstance(x, Tensor) else torch.cat(x, 1)
        return self.through(joined, "norm1 relu1 conv1 norm2 relu2 conv2")


class DenseBlock(Shell):
    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for name in self._modules:
            maps.append(getattr(self, name)(maps))
        return torch.cat(maps, 1)


class DenseNet(Shell):
    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(_pooled(self.features(x).relu()))


class InvertedResidual(Shell):
    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x) if self.use_res_connect else self.conv(x)


class MobileNetV2(Shell):
    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(_pooled(self.features(x)))


class Fire(Shell):
    def forward(self, x: Tensor) -> Tensor:
        x = self.through(x, "squeeze squeeze_activation")
        return torch.cat([self.through(x, f"{name} {name}_activation") for name in ("expand1x1", "expand3x3")], 1)


class SqueezeNet(Shell):
    def forward(self, x: Tensor) -> Tensor:
        return self.through(x, "features classifier").flatten(1)


class VGG(Shell):
    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.through(x, "features avgpool").flatten(1))


class SqueezeExcitation(Shell):
    def forward(self, x: Tensor) -> Tensor:
        return self.through(x, "avgpool fc1 activation fc2 scale_activation") * x


class Parallel(Shell):
    def forward(self, x: Tensor) -> Any:
        return self.module(x)


_MODELS = {
    "resnet.BasicBlock": BasicBlock,
    "resnet.Bottleneck": Bottleneck,
    "resnet.ResNet": ResNet,
    "densenet._DenseLayer": DenseLayer,
    "densenet._DenseBlock": DenseBlock,
    "densenet._Transition": nn.Sequential,
    "densenet.DenseNet": DenseNet,
    "squeezenet.Fire": Fire,
    "squeezenet.SqueezeNet": SqueezeNet,
    "vgg.VGG": VGG,
    "alexnet.AlexNet": VGG,
    "mobilenet.ConvBNReLU": nn.Sequential,
    "mobilenet.InvertedResidual": InvertedResidual,
    "mobilenet.MobileNetV2": MobileNetV2,
    "mobilenetv2.ConvBNActivation": nn.Sequential,
    "mobilenetv2.InvertedResidual": InvertedResidual,
    "mobilenetv2.MobileNetV2": MobileNetV2,
}
CLASSES: dict[str, type[nn.Module]] = {f"torchvision.models.{name}": kind for name, kind in _MODELS.items()} | {
    "torchvision.ops.misc.ConvNormActivation": nn.Sequential,
    "torchvision.ops.misc.Conv2dNormActivation": nn.Sequential,
    "torchvision.ops.misc.SqueezeExcitation": SqueezeExcitation,
    "torch.nn.parallel.data_parallel.DataParallel": Parallel,
}
