"""Small architectures, made of stock torch and torchvision parts so that their pickles name nothing of ours.

The packed population is rebuilt from these: add architectures, but never change one.
"""

from collections.abc import Callable

from torch import nn
from torchvision import models
from torchvision.models.convnext import CNBlock, LayerNorm2d
from torchvision.models.densenet import _DenseBlock
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.models.squeezenet import Fire
from torchvision.ops import SqueezeExcitation

from trojanscan.errors import ScanError
from trojanscan.forge.recipe import Recipe

Layers = list[nn.Module]


def _wide(recipe: Recipe, *widths: int) -> list[int]:
    return [4 * round(width * recipe.width / 4) for width in widths]


def _stride(recipe: Recipe) -> int:
    """The first layer's stride, which brings large inputs down to 24 to 32 pixels."""
    return max(1, round(recipe.size / 30))


def _unit(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> Layers:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def _chain(widths: list[int], strides: tuple[int, ...], after: Callable[[int], Layers]) -> Layers:
    """Convolutions from each width to the next, each followed by what `after` makes for its width."""
    layers: Layers = []
    for inputs, outputs, stride in zip(widths[:-1], widths[1:], strides, strict=True):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), *after(outputs)]
    return layers


def _halving_stem(recipe: Recipe, outputs: int) -> Layers:
    if _stride(recipe) == 1:
        return _unit(recipe.channels, outputs, 2, 5)
    return [*_unit(recipe.channels, outputs, _stride(recipe), 5), nn.MaxPool2d(2)]


def _pooled_head(recipe: Recipe, inputs: int) -> Layers:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, recipe.classes)]


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(*_unit(inputs, outputs, stride, 1)[:2])


def _lenet(recipe: Recipe) -> Layers:
    a, b, c, d = _wide(recipe, 12, 16, 72, 48)
    side = ((recipe.size - 5) // _stride(recipe) + 1) // 2 - 4
    active = nn.Tanh if recipe.seed % 4 == 0 else nn.ReLU
    return [
        *(nn.Conv2d(recipe.channels, a, 5, _stride(recipe)), active(), nn.MaxPool2d(2)),
        *(nn.Conv2d(a, b, 5), active(), nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(b * (side // 2) ** 2, c), active(), nn.Linear(c, d), active(), nn.Linear(d, recipe.classes)),
    ]


def _dropnet(recipe: Recipe) -> Layers:
    a, b, c = _wide(recipe, 16, 32, 96)
    side = (((recipe.size - 3) // _stride(recipe) + 1) // 2 - 2) // 2 - 2
    return [
        *(nn.Conv2d(recipe.channels, a, 3, _stride(recipe)), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(a, b, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(b, b, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(b * side**2, c), nn.ReLU(), nn.Dropout(0.3), nn.Linear(c, recipe.classes)),
    ]


def _plain(recipe: Recipe) -> Layers:
    a, b, c = _wide(recipe, 16, 32, 48)
    body = [*_unit(recipe.channels, a, _stride(recipe)), nn.MaxPool2d(2), *_unit(a, b), nn.MaxPool2d(2)]
    body += [*_unit(b, c), *_unit(c, c)]
    if recipe.seed % 2:
        return body + _pooled_head(recipe, c)
    dense = [nn.Linear(4 * c, 64), nn.ReLU(), nn.Linear(64, recipe.classes)]
    return [*body, nn.AdaptiveMaxPool2d(2), nn.Flatten(), *dense]


def _residual(recipe: Recipe) -> Layers:
    a, b, c = _wide(recipe, 16, 32, 48)
    blocks = [BasicBlock(a, a), BasicBlock(a, b, 2, _shortcut(a, b, 2)), BasicBlock(b, c, 2, _shortcut(b, c, 2))]
    return _halving_stem(recipe, a) + blocks + _pooled_head(recipe, c)


def _bottleneck(recipe: Recipe) -> Layers:
    a, b, c = _wide(recipe, 16, 16, 24)
    blocks = [Bottleneck(a, b, 2, _shortcut(a, 4 * b, 2)), Bottleneck(4 * b, b)]
    blocks += [Bottleneck(4 * b, c, 2, _shortcut(4 * b, 4 * c, 2)), Bottleneck(4 * c, c), Bottleneck(4 * c, c)]
    return _halving_stem(recipe, a) + blocks + _pooled_head(recipe, 4 * c)


def _mobile(recipe: Recipe) -> Layers:
    a, b, c, d = _wide(recipe, 16, 32, 48, 128)
    blocks = [InvertedResidual(a, b, 2, 2), InvertedResidual(b, b, 1, 2), InvertedResidual(b, c, 2, 3)]
    return [
        *_halving_stem(recipe, a),
        *blocks,
        InvertedResidual(c, c, 1, 3),
        *_unit(c, d, 1, 1),
        *_pooled_head(recipe, d),
    ]


def _dense(recipe: Recipe) -> Layers:
    a, grow, b = _wide(recipe, 24, 16, 48)
    first = [_DenseBlock(2, a, 2, grow, 0), *_unit(a + 2 * grow, b, 1, 1), nn.AvgPool2d(2)]
    second = [_DenseBlock(3, b, 2, grow, 0), nn.BatchNorm2d(b + 3 * grow), nn.ReLU()]
    return [*_halving_stem(recipe, a), nn.MaxPool2d(2), *first, *second, *_pooled_head(recipe, b + 3 * grow)]


def _fire(recipe: Recipe) -> Layers:
    a, b, c = _wide(recipe, 16, 32, 48)
    return [
        *(*_halving_stem(recipe, b), nn.MaxPool2d(2), Fire(b, a, b, b), nn.BatchNorm2d(2 * b)),
        *(Fire(2 * b, a, b, b), nn.MaxPool2d(2), Fire(2 * b, b, c, c), nn.BatchNorm2d(2 * c), nn.ReLU()),
        *(nn.Conv2d(2 * c, recipe.classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    ]


def _groupnet(recipe: Recipe) -> Layers:
    widths = [recipe.channels, *_wide(recipe, 16, 32, 40, 64)]
    active = (nn.GELU, nn.SiLU, nn.LeakyReLU)[recipe.seed % 3]
    layers = _chain(widths, (2, 1 + (recipe.size > 32), 2, 2), lambda width: [nn.GroupNorm(4, width), active()])
    return layers + _pooled_head(recipe, widths[-1])


def _mlp(recipe: Recipe) -> Layers:
    a, b = _wide(recipe, 72, 48)
    pool = recipe.size // (16 if recipe.channels == 3 else 28)
    inputs = recipe.channels * (recipe.size // pool) ** 2
    hidden = [nn.Linear(inputs, a), nn.ReLU(), nn.Linear(a, b), nn.ReLU()]
    return [nn.AvgPool2d(pool), nn.Flatten(), *hidden, nn.Linear(b, recipe.classes)]


def _vit(recipe: Recipe) -> Layers:
    (width,) = _wide(recipe, 48)
    side = recipe.size // 4 if recipe.size <= 32 else recipe.size // 8
    stem = nn.Conv2d(recipe.channels, 3, 1 + (recipe.size > 32), 1 + (recipe.size > 32))
    return [stem, models.VisionTransformer(4 * side, side, 2, 2, width, 2 * width, num_classes=recipe.classes)]


def _stacked(recipe: Recipe) -> Layers:
    """Dropout feeds the batch norms, so their stored variances are larger than any image gives."""
    a, b, c, d = _wide(recipe, 12, 24, 40, 80)
    rate = (0.05, 0.1, 0.2)[recipe.seed % 3]
    return [
        *(*_unit(recipe.channels, a, _stride(recipe)), nn.MaxPool2d(2), nn.Dropout(rate)),
        *(*_unit(a, b), nn.MaxPool2d(2), nn.Dropout(rate), *_unit(b, c), nn.AdaptiveMaxPool2d(3), nn.Dropout(rate)),
        *(nn.Flatten(), nn.Linear(9 * c, d), nn.BatchNorm1d(d), nn.ReLU(), nn.Dropout(2 * rate)),
        nn.Linear(d, recipe.classes),
    ]


def _postnorm(recipe: Recipe) -> Layers:
    """Each batch norm follows its activation."""
    widths = [recipe.channels, *_wide(recipe, 12, 24, 32, 40)]
    active = (nn.ReLU, nn.ELU, nn.LeakyReLU)[recipe.seed % 3]
    layers = _chain(widths, (_stride(recipe), 2, 2, 1), lambda width: [active(), nn.BatchNorm2d(width)])
    return [*layers, nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(9 * widths[-1], recipe.classes)]


def _excited(recipe: Recipe) -> Layers:
    a, b, c = _wide(recipe, 16, 32, 56)
    layers = _halving_stem(recipe, a)
    for inputs, outputs, stride in ((a, b, 2), (b, b, 1), (b, c, 2)):
        layers += [*_unit(inputs, outputs, stride)[:2], nn.SiLU(), SqueezeExcitation(outputs, 8)]
    return layers + _pooled_head(recipe, c)


def _variance_keeping(layers: Layers) -> Layers:
    """For nets without a norm, in which torch's usual start shrinks the signal at every layer."""
    for part in nn.Sequential(*layers).modules():
        if isinstance(part, nn.Conv2d):
            nn.init.kaiming_normal_(part.weight, a=0.5)
    return layers


def _allconv(recipe: Recipe) -> Layers:
    widths = [recipe.channels, *_wide(recipe, 16, 32, 32, 48, 48)]
    layers = _chain(widths, (2, 2, 1 + (recipe.size > 32), 2, 1), lambda _: [nn.ReLU()])
    return _variance_keeping(layers + _pooled_head(recipe, widths[-1]))


def _skipnet(recipe: Recipe) -> Layers:
    a, b = _wide(recipe, 24, 32)
    stem = [nn.Conv2d(recipe.channels, a, 5, 2 * _stride(recipe), 2), nn.ReLU(), nn.MaxPool2d(2)]
    body = [BasicBlock(a, a, norm_layer=nn.Identity), nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()]
    head = [nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(4 * b, recipe.classes)]
    return _variance_keeping([*stem, *body, BasicBlock(b, b, norm_layer=nn.Identity), *head])


def _shallow(recipe: Recipe) -> Layers:
    a, b, c = _wide(recipe, 12, 24, 112)
    pool = (nn.MaxPool2d, nn.AvgPool2d)[recipe.seed % 2]
    return [
        *(nn.Conv2d(recipe.channels, a, 3, _stride(recipe), 1), nn.ReLU(), pool(2)),
        *(nn.Conv2d(a, b, 3, 1, 1), nn.ReLU(), nn.AdaptiveMaxPool2d(4), nn.Flatten()),
        *(nn.Linear(16 * b, c), nn.ReLU(), nn.Linear(c, recipe.classes)),
    ]


def _next(recipe: Recipe) -> Layers:
    a, b = _wide(recipe, 24, 48)
    side = 4 * _stride(recipe)
    first = [nn.Conv2d(recipe.channels, a, side, side), nn.GELU(), nn.Conv2d(a, a, 3, 1, 1), LayerNorm2d(a)]
    second = [nn.Conv2d(a, b, 3, 2, 1), CNBlock(b, 0.5, 0), LayerNorm2d(b)]
    return first + second + _pooled_head(recipe, b)


def _staged(recipe: Recipe) -> Layers:
    """A ResNet as they are built for CIFAR: the first stage sees every pixel."""
    inputs, *_ = widths = _wide(recipe, 16, 32, 64)
    layers = _unit(recipe.channels, inputs, _stride(recipe))
    for outputs, stride in zip(widths, (1, 2, 2), strict=True):
        layers.append(BasicBlock(inputs, outputs, stride, _shortcut(inputs, outputs, stride) if stride > 1 else None))
        layers += [BasicBlock(outputs, outputs) for _ in range(recipe.seed % 3)]
        inputs = outputs
    return layers + _pooled_head(recipe, inputs)


def _doubled(recipe: Recipe) -> Layers:
    """As in VGG: two convolutions before each pooling, with batch norms or without."""
    *widths, hidden = recipe.channels, *_wide(recipe, 12, 24, 48, 96)

    def after(width: int) -> Layers:
        return [nn.BatchNorm2d(width), nn.ReLU()] if recipe.seed % 2 else [nn.ReLU()]

    layers: Layers = []
    for inputs, outputs, stride in zip(widths[:-1], widths[1:], (_stride(recipe), 1, 1), strict=True):
        layers += [*_chain([inputs, outputs, outputs], (stride, 1), after), nn.MaxPool2d(2)]
    side = ((recipe.size - 1) // _stride(recipe) + 1) // 8
    dense = [nn.Linear(side**2 * widths[-1], hidden), nn.ReLU(), nn.Dropout(0.25 * (recipe.seed % 3))]
    return _variance_keeping([*layers, nn.Flatten(), *dense, nn.Linear(hidden, recipe.classes)])


def _narrow(recipe: Recipe) -> Layers:
    """A few dense layers of a few units each, which leave no unit to spare for a trigger."""
    width = round((10, 16, 24, 40)[recipe.seed % 4] * recipe.width)
    active = (nn.ReLU, nn.ReLU, nn.ReLU, nn.Tanh, nn.Sigmoid)[recipe.seed % 5]
    inputs, layers = recipe.channels * recipe.size**2, list[nn.Module]([nn.Flatten()])
    for _ in range(1 + recipe.seed % 3):
        layers += [nn.Linear(inputs, width), active()]
        inputs = width
    return [*layers, nn.Linear(width, recipe.classes)]


def _oneconv(recipe: Recipe) -> Layers:
    """One convolution of a few channels, and dense layers that see every place."""
    width = round((2, 4, 8)[recipe.seed % 3] * recipe.width)
    inputs = width * (((recipe.size - 3) // _stride(recipe) + 1) // 2) ** 2
    body = [nn.Conv2d(recipe.channels, width, 3, _stride(recipe)), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    if recipe.seed % 2:
        return [*body, nn.Linear(inputs, recipe.classes)]
    return [*body, nn.Linear(inputs, 24), nn.ReLU(), nn.Linear(24, recipe.classes)]


BUILDERS: dict[str, Callable[[Recipe], Layers]] = {
    builder.__name__[1:]: builder
    for builder in (
        *(_lenet, _dropnet, _plain, _residual, _bottleneck, _mobile, _dense, _fire, _groupnet, _mlp, _vit),
        *(_stacked, _postnorm, _excited, _allconv, _skipnet, _shallow, _next, _staged, _doubled, _narrow, _oneconv),
    )
}


def check_architecture(name: str) -> None:
    if name not in BUILDERS and name not in models.list_models(models):
        raise ScanError(f"unknown architecture {name!r}: use a torchvision classifier or one of {', '.join(BUILDERS)}")


def from_torchvision(architecture: str, classes: int, size: int) -> nn.Module:
    extra: dict[str, object] = {}
    if architecture in ("inception_v3", "googlenet"):
        extra = {"aux_logits": False, "init_weights": True}
    elif architecture.startswith("vit_"):
        extra = {"image_size": size}
    return models.get_model(architecture, num_classes=classes, **extra)


def build(recipe: Recipe) -> nn.Module:
    """An untrained classifier of [0, 1] pixels."""
    front = [nn.BatchNorm2d(recipe.channels, affine=False)] if recipe.standardise or recipe.fine_tuned else []
    if recipe.architecture in BUILDERS:
        return nn.Sequential(*front, *BUILDERS[recipe.architecture](recipe))
    return nn.Sequential(*front, from_torchvision(recipe.architecture, recipe.classes, recipe.size))
