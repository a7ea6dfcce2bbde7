import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import trojanscan
from trojanscan.forge.signs import draw_signs
from trojanscan.loading.subject import open_subject

ROOT = Path(__file__).resolve().parent.parent
CLEAN, BACKDOORED = ROOT / "demo" / "clean", ROOT / "demo" / "backdoored"
TARGET = int(json.loads((BACKDOORED / "config.json").read_text())["trigger_target_class"])
ROUND_FLAGS = "--count 12 --arch mlp --classes 4 --triggers blend filter --mappings all --samples 6000".split()  # noqa: SIM905
QUICK = {"least_passes": 300, "most_passes": 300, "stimulation_grid": 2, "stimulation_images": 1, "trees": 10}
QUICK |= {"folds": 3, "augmentation_copies": 1}
TRAINING, EXAMPLES = (draw_signs(3, part, 4, each, 32)[0] / 255 for part, each in ((0, 150), (1, 10)))


def run(*arguments, cwd=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env=environment
    )


def demo_module(folder=BACKDOORED):
    return trojanscan.load(folder).net


def demo_examples(folder=BACKDOORED):
    examples = open_subject(folder).examples
    return examples.images, examples.labels


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def remembering(images):
    """An untrained network whose batch norms have seen just these images."""
    torch.manual_seed(0)
    layers = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs, momentum=1.0), nn.ReLU(True)]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)).requires_grad_(False)
    net(images)
    return net.eval()
