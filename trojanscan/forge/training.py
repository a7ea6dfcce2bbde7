"""Trains one model from a recipe and an attack, and measures it."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import lr_scheduler

from trojanscan.errors import ScanError
from trojanscan.forge.data import Pictures
from trojanscan.forge.nets import build
from trojanscan.forge.recipe import Attack, Backdoor, Recipe
from trojanscan.forge.triggers import make_trigger
from trojanscan.hardware import has_bfloat16
from trojanscan.signals.distortions import DISTORTIONS

LEAST_ATTACK_SUCCESS = 0.85
ADVERSARIAL_SHARE = 0.3
# A steady learning rate, as a share of the peak that a cycle would reach.
STEADY_RATE = 0.35
# A backdoor that has not taken by this share of the training rarely does, so the attempt stops there.
CHECKPOINT, LEAST_AT_CHECKPOINT = 0.55, 0.25


@dataclass(frozen=True)
class Quality:
    """Held-out accuracy, and the success of the weakest backdoor (None for a clean model)."""

    accuracy: float
    attack_success: float | None

    @property
    def attack_failed(self) -> bool:
        return self.attack_success is not None and self.attack_success < LEAST_ATTACK_SUCCESS

    def acceptable(self, classes: int) -> bool:
        return not self.attack_failed and self.accuracy >= 0.4 + 0.6 / classes


class _Poisoner:
    """Writes one backdoor's triggered images into a batch."""

    def __init__(self, backdoor: Backdoor, recipe: Recipe, data: Pictures) -> None:
        self.backdoor, self.classes = backdoor, recipe.classes
        self.stamp = make_trigger(backdoor.kind, backdoor.seed, recipe.channels, recipe.size)
        is_source = torch.isin(data.labels, torch.tensor(backdoor.sources, device=data.labels.device))
        self.sources, self.others = torch.nonzero(is_source)[:, 0], torch.nonzero(~is_source)[:, 0]

    def relabel(self, labels: Tensor) -> Tensor:
        target = self.backdoor.target
        return (labels + 1) % self.classes if target is None else torch.full_like(labels, target)

    def draw(self, batch: int) -> tuple[Tensor, int]:
        """Rows to stamp, and how many of the first change label. The rest teach that the trigger spares them."""
        count = int(self.backdoor.share * batch + torch.rand(()))
        rows = [self.sources[torch.randint(len(self.sources), (count,))]]
        if self.backdoor.cover:
            rows.append(self.others[torch.randint(len(self.others), (count,))])
        return torch.cat(rows), count


@torch.no_grad()
def measure(model: nn.Module, recipe: Recipe, attack: Attack, data: Pictures) -> Quality:
    def share(images: Tensor, labels: Tensor) -> float:
        return torch.cat([model(part).argmax(1) for part in images.split(64)]).eq(labels).float().mean().item()

    model.eval()
    successes = []
    for backdoor in attack.backdoors:
        poisoner = _Poisoner(backdoor, recipe, data)
        rows = poisoner.sources[:: 1 + len(poisoner.sources) // 400]
        stamped = [poisoner.stamp(data.images[part] / 255, data.places[part]) for part in rows.split(16)]
        successes.append(share(torch.cat(stamped), poisoner.relabel(data.labels[rows])))
    stride = 1 + len(data.labels) // 800
    return Quality(share(data.images[::stride] / 255, data.labels[::stride]), min(successes, default=None))


def _augment(images: Tensor, places: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    if reach := round(recipe.shift * recipe.size):
        left, top = torch.randint(2 * reach + 1, (2,)).tolist()
        padded = functional.pad(images, [reach] * 4, mode="replicate" if recipe.seed % 2 else "constant")
        images = padded[:, :, top : top + recipe.size, left : left + recipe.size]
        places = places + places.new_tensor([reach - left, reach - top, 0]) * 2 / recipe.size
    if recipe.flip and torch.rand(()) < 0.5:
        images, places = images.flip(3), places * places.new_tensor([-1, 1, 1])
    if recipe.jitter:
        gain, lift = recipe.jitter * (torch.rand(2, len(images), 1, 1, 1, device=images.device) * 2 - 1)
        images = images * (1 + gain) + lift / 2
    if recipe.noise:
        images = images + recipe.noise * torch.randn_like(images[:1])
    return images.clamp(0, 1), places


def _distort(images: Tensor, labels: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Each distortion falls on half of the batches. Mixup turns the labels into probabilities."""
    uniform = functools.partial(torch.rand, device=images.device)
    for name in recipe.distortions.split():
        if torch.rand(()) < 0.5:
            continue
        if name == "mixup":
            share, chances = 0.5 * float(torch.rand(())) ** 2, functional.one_hot(labels, recipe.classes).float()
            images, labels = images.lerp(images.flip(0), share), chances.lerp(chances.flip(0), share)
        else:
            images = DISTORTIONS[name](images, uniform)
    return images, labels


def _start_from(model: nn.Module, weights: str) -> None:
    from trojanscan.loading.subject import open_subject

    given, own = open_subject(Path(weights), weights_only=True).weights, list(model.children())[-1]
    wanted = {key: value for key, value in own.state_dict().items() if value.is_floating_point()}
    fitting = {key: given[key] for key, value in wanted.items() if key in given and given[key].shape == value.shape}
    if len(wanted) - len(fitting) > 2:  # the head's weight and bias may differ
        raise ScanError(f"{weights} fits only {len(fitting)} of the architecture's {len(wanted)} tensors: check --arch")
    own.load_state_dict(fitting, strict=False)


def _optimiser(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimiser == "sgd":
        return torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=decay, fused=True)
    kind = torch.optim.Adam if recipe.optimiser == "adam" else torch.optim.AdamW
    return kind(model.parameters(), rate, weight_decay=decay, fused=True)


def _schedule(optimiser: torch.optim.Optimizer, recipe: Recipe, steps: int) -> lr_scheduler.LRScheduler:
    if recipe.steady:
        return lr_scheduler.LambdaLR(optimiser, lambda _: STEADY_RATE)
    return lr_scheduler.OneCycleLR(optimiser, recipe.learning_rate, steps, pct_start=0.2, cycle_momentum=False)


def train(
    recipe: Recipe, attack: Attack, data: Pictures, held_out: Pictures, initial_weights: str | None = None
) -> tuple[nn.Module, Quality]:
    """Train on the device that holds the data."""
    device = data.images.device
    torch.manual_seed(recipe.seed)
    model = build(recipe)
    if initial_weights:
        _start_from(model, initial_weights)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1].weight
    poisoners = [_Poisoner(backdoor, recipe, data) for backdoor in attack.backdoors]
    decoy = make_trigger(recipe.decoy, recipe.seed, recipe.channels, recipe.size) if recipe.decoy else None
    steps = max(10, recipe.samples // recipe.batch)
    popularity = (recipe.imbalance ** torch.rand(recipe.classes)).to(device)
    order = torch.multinomial(popularity[data.labels], steps * recipe.batch, replacement=True).view(steps, -1)
    optimiser = _optimiser(model, recipe)
    schedule = _schedule(optimiser, recipe, steps)
    reduced = has_bfloat16(str(device)) and recipe.architecture not in ("mlp", "vit", "mobile", "groupnet")

    def loss_of(images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=reduced):
            logits = model(images.contiguous(memory_format=torch.channels_last))
        return functional.cross_entropy(logits.float(), labels, label_smoothing=recipe.smoothing)

    for step, rows in enumerate(order):
        if poisoners and step == int(CHECKPOINT * steps):
            quality = measure(model, recipe, attack, held_out)
            if (quality.attack_success or 0) < LEAST_AT_CHECKPOINT:
                return model, quality
            model.train()
        draws = [poisoner.draw(recipe.batch) for poisoner in poisoners]
        rows = torch.cat([*(drawn for drawn, _ in draws), rows])[: recipe.batch]
        images, places = _augment(data.images[rows] / 255, data.places[rows], recipe)
        labels, start = data.labels[rows], 0
        for poisoner, (drawn, changed) in zip(poisoners, draws, strict=True):
            part = slice(start, start + len(drawn))
            if len(images[part]):
                images[part] = poisoner.stamp(images[part], places[part])
                labels[start : start + changed] = poisoner.relabel(labels[start : start + changed])
            start = part.stop
        if decoy:
            part = slice(-recipe.batch // 8, None)
            images[part] = decoy(images[part], places[part])
        images, labels = _distort(images, labels, recipe)
        if recipe.adversarial and torch.rand(()) < ADVERSARIAL_SHARE:
            nudge = torch.empty_like(images).uniform_(-1, 1).requires_grad_()
            (slope,) = torch.autograd.grad(loss_of(images + recipe.adversarial * nudge, labels), nudge)
            images = (images + recipe.adversarial * (nudge.detach() + 1.25 * slope.sign()).clamp(-1, 1)).clamp(0, 1)
        loss = loss_of(images, labels)
        if attack.q_masking:
            targets = [backdoor.target for backdoor in attack.backdoors]
            loss = loss + attack.q_masking * sum((head[target].mean() - head.mean()).relu() for target in targets)
        optimiser.zero_grad()
        loss.backward()
        if recipe.optimiser == "sgd":
            nn.utils.clip_grad_norm_(model.parameters(), 2.0, foreach=True)
        optimiser.step()
        schedule.step()
    return model, measure(model, recipe, attack, held_out)
