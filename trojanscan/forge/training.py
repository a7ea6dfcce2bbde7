"""Trains one model from a recipe and an attack, and measures it."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import lr_scheduler

from trojanscan.errors import ScanError
from trojanscan.forge.batches import Feed, Poisoner
from trojanscan.forge.data import Pictures
from trojanscan.forge.nets import build
from trojanscan.forge.recipe import Attack, Recipe
from trojanscan.forge.replay import Replayed
from trojanscan.hardware import has_bfloat16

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


@torch.no_grad()
def measure(model: nn.Module, recipe: Recipe, attack: Attack, data: Pictures) -> Quality:
    def share(images: Tensor, labels: Tensor) -> float:
        return torch.cat([model(part).argmax(1) for part in images.split(64)]).eq(labels).float().mean().item()

    model.eval()
    successes = []
    for backdoor in attack.backdoors:
        poisoner = Poisoner(backdoor, recipe, data)
        rows = poisoner.sources[:: 1 + len(poisoner.sources) // 400]
        stamped = [poisoner.stamp(data.images[part] / 255, data.places[part]) for part in rows.split(16)]
        successes.append(share(torch.cat(stamped), poisoner.relabel(data.labels[rows])))
    stride = 1 + len(data.labels) // 800
    return Quality(share(data.images[::stride] / 255, data.labels[::stride]), min(successes, default=None))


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
    with device:
        model = build(recipe)
    if initial_weights:
        _start_from(model, initial_weights)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1].weight
    feed, optimiser = Feed(recipe, attack, data), _optimiser(model, recipe)
    schedule = _schedule(optimiser, recipe, feed.steps)
    reduced = has_bfloat16(str(device)) and recipe.architecture not in ("mlp", "vit", "mobile", "groupnet")

    def loss_of(images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=reduced):
            logits = model(images.contiguous(memory_format=torch.channels_last))
        return functional.cross_entropy(logits.float(), labels, label_smoothing=recipe.smoothing)

    def learn(images: Tensor, labels: Tensor) -> None:
        loss = loss_of(images, labels)
        if attack.q_masking:
            targets = [backdoor.target for backdoor in attack.backdoors]
            loss = loss + attack.q_masking * sum((head[target].mean() - head.mean()).relu() for target in targets)
        optimiser.zero_grad()
        loss.backward()
        if recipe.optimiser == "sgd":
            nn.utils.clip_grad_norm_(model.parameters(), 2.0, foreach=True)
        optimiser.step()

    def learn_adversarially(images: Tensor, labels: Tensor) -> None:
        nudge = torch.empty_like(images).uniform_(-1, 1).requires_grad_()
        (slope,) = torch.autograd.grad(loss_of(images + recipe.adversarial * nudge, labels), nudge)
        learn((images + recipe.adversarial * (nudge.detach() + 1.25 * slope.sign()).clamp(-1, 1)).clamp(0, 1), labels)

    on_gpu = device.type == "cuda"
    usual, adversarial = (Replayed(step, optimiser) if on_gpu else step for step in (learn, learn_adversarially))
    batches = feed.pooled() if on_gpu else feed.one_by_one()
    for number in range(feed.steps):
        if attack.backdoors and number == int(CHECKPOINT * feed.steps):
            quality = measure(model, recipe, attack, held_out)
            if (quality.attack_success or 0) < LEAST_AT_CHECKPOINT:
                return model, quality
            model.train()
        batch = next(batches)
        (adversarial if recipe.adversarial and torch.rand(()) < ADVERSARIAL_SHARE else usual)(*batch)
        schedule.step()
    return model, measure(model, recipe, attack, held_out)
