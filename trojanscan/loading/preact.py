"""The pre-activation ResNet-18 (He, Zhang, Ren and Sun, 2016) for small images, with BackdoorBench's weight names."""

from torch import Tensor, nn
from torch.nn import functional as F


class _Unit(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.bn1 = nn.BatchNorm2d(before)
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.shortcut = nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False)) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu()
        change = self.conv2(self.bn2(self.conv1(active)).relu())
        return change + (x if self.shortcut is None else self.shortcut(active))


class PreActResNet18(nn.Module):
    """Four stages of two units. No normalisation or activation follows the last one."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Unit(max(64, width // 2), width), _Unit(width, width)) for width in (64, 128, 256, 512)
        )
        self.linear = nn.Linear(512, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.conv1(x)))))
        return self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))
