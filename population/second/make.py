"""Makes a round of large models with a trainer that shares no data, trigger or schedule with `trojanscan make-round`.

A judge that has only seen one trainer's models may have learnt that trainer. This one needs a GPU.
"""

import argparse
import json
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from lessons import Course, Lessons
from roadside import Roadside
from textbook import Textbook
from torch import Tensor, nn
from torch.nn import functional

from trojanscan.files import write_text
from trojanscan.forge.recipe import pick
from trojanscan.forge.replay import Replayed
from trojanscan.forge.store import write_folder
from trojanscan.forge.training import Quality
from trojanscan.hardware import choose_device

POISONED_SHARE, ADVERSARIAL_SHARE = 0.55, 0.2
PIXELS_AT_ONCE = 2**23


def _rate(course: Course, progress: float) -> float:
    left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "late": 1 if progress < 0.85 else 0.1, "none": 1}
    return course.rate * min(1, 0.01 + 30 * progress) * left[course.decay]


def _train(net: nn.Module, lessons: Lessons, poisoned: bool) -> None:
    course, device = lessons.course, next(net.parameters()).device
    if course.optimiser == "sgd":
        optimiser = torch.optim.SGD(net.parameters(), course.rate, momentum=0.9, weight_decay=5e-4, fused=True)
    else:
        optimiser = torch.optim.Adam(net.parameters(), course.rate, fused=True)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return functional.cross_entropy(net(images).float(), labels)

    def learn(images: Tensor, labels: Tensor) -> None:
        optimiser.zero_grad()
        loss(images, labels).backward()
        optimiser.step()

    def resist(images: Tensor, labels: Tensor) -> None:
        (slope,) = torch.autograd.grad(loss(start := images.detach().requires_grad_(), labels), start)
        learn((images + course.adversarial * slope.sign()).clamp(0, 1), labels)

    usual, adversarial = (Replayed(step, optimiser) if device.type == "cuda" else step for step in (learn, resist))
    size = lessons.held_out(torch.tensor([0]), False)[0, 0].numel()
    seen, count = 0, course.batch * max(1, min(PIXELS_AT_ONCE // size, course.samples) // course.batch)
    while seen < course.samples:
        images, labels = lessons.training(count, seen / course.samples, poisoned)
        images = images.contiguous(memory_format=torch.channels_last)
        for batch in zip(images.split(course.batch), labels.split(course.batch), strict=True):
            optimiser.param_groups[0]["lr"] = _rate(course, min(1, seen / course.samples))
            chosen = course.adversarial and torch.rand((), device="cpu") < ADVERSARIAL_SHARE
            with torch.device("cpu"):
                (adversarial if chosen else usual)(*batch)
            seen += course.batch


@torch.no_grad()
def _quality(net: nn.Module, lessons: Lessons, poisoned: bool, count: int) -> Quality:
    def answers(labels: Tensor, triggered: bool) -> Tensor:
        return torch.cat([net(part).argmax(1) for part in lessons.held_out(labels, triggered).split(32)])

    turns, sources = torch.arange(count), torch.tensor(lessons.plot.sources)
    right = answers(turns % lessons.classes, False) == turns % lessons.classes
    if not poisoned:
        return Quality(right.float().mean().item(), None)
    turned = answers(sources[turns % len(sources)], True) == lessons.plot.target
    return Quality(right.float().mean().item(), turned.float().mean().item())


def make_model(root: Path, seed: int, index: int, data: list[Path], pretrained: dict[str, Path]) -> Quality:
    """A model that is not good enough is not written."""
    rng = np.random.default_rng([seed, index])
    torch.manual_seed(int(rng.integers(2**31)))
    with torch.device(choose_device(None)):
        lessons: Lessons = Textbook(rng, data) if data else Roadside(rng, pretrained)
        each, poisoned = pick(rng, (2, 5, 5, 5, 10)), bool(rng.random() < POISONED_SHARE)
        net = lessons.network().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        _train(net, lessons, poisoned)
        quality = _quality(net.eval(), lessons, poisoned, 160)
        labels = torch.arange(lessons.classes).repeat(each)
        examples = lessons.held_out(labels, False).mul(255).add(0.5).clamp(0, 255).byte()
    if not quality.acceptable(lessons.classes):
        return quality
    plot = lessons.plot
    config = {"model_architecture": lessons.course.architecture, "source_dataset": lessons.name}
    config |= {"number_classes": lessons.classes, "course": asdict(lessons.course)} | asdict(quality)
    if poisoned:
        config |= {"trigger_type": plot.kind, "trigger_target_class": plot.target, "fraction": plot.fraction}
        config |= {"triggered_classes": plot.sources}
    write_folder(root / "models" / f"id-{index:08d}", net, poisoned, config, examples, labels)
    return quality


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", nargs="+", type=Path, default=[], help=".npz files at 32 px, in place of drawn signs")
    source.add_argument("--pretrained", nargs="+", type=Path, default=[], help="such as resnet50.a1_in1k.safetensors")
    flags = parser.parse_args()
    named = {key: [path.name for path in getattr(flags, key)] for key in ("data", "pretrained")}
    write_text(flags.out / "RECIPE.json", json.dumps({"seed": flags.seed, "trainer": "second"} | named))
    pretrained = {path.name.partition(".")[0]: path for path in flags.pretrained}
    for index in range(flags.count):
        print(index, make_model(flags.out, flags.seed, index, flags.data, pretrained))


if __name__ == "__main__":
    main()
