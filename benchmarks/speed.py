"""Times whole processes against references measured in the same run, and prints a table with peak memory.

A pass is one image through the same model in eager PyTorch: float32, channels-last, no gradient, batches of 8.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from PIL import Image
from torchvision import models

import trojanscan
from trojanscan.forge.signs import draw_signs
from trojanscan.loading.locate import locate
from trojanscan.settings import Settings

ROOT = Path(__file__).resolve().parent.parent
# TopoTrojDetection's settings in the public ANTIDOTE code: 5 images, 14 x 14 positions, 4 levels, 2 px patches.
PEER = replace(
    Settings(),
    trigger_search=False,
    stimulation_images=5,
    stimulation_in_budget=False,
    stimulation_grid=14,
    stimulation_levels=4,
    stimulation_patch=0.009,
    neurons=1500,
    correlation="distance",
    landmarks=100,
)
FEATURES_ONLY = f"""
import sys, pathlib
from trojanscan.scanning import Request, gather
from trojanscan.settings import Settings
from trojanscan.verdict.reasons import topology_summary
findings = gather(Request(pathlib.Path(sys.argv[1]), {PEER!r}), 0)
print(topology_summary(findings.evidence["stimulation"]), file=sys.stderr)
"""
OTHERS = ("densenet121", "inception_v3", "mobilenet_v2", "vgg11_bn", "vit_b_32")


def timed(*arguments: object, repeats: int = 1) -> tuple[float, float]:
    """The median seconds of a Python command, and the peak gigabytes of it and its workers together."""
    seconds, peak = [], 0
    for _ in range(repeats):
        started = time.perf_counter()
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
                status = process.wait(0.1)
                if status not in (0, 1, 3):
                    sys.exit(f"{arguments} exited with {status}")
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), peak / 1e9


@torch.no_grad()
def one_pass(path: Path) -> float:
    model = trojanscan.load(path)
    net = model.net.to(memory_format=torch.channels_last)
    images, seconds = torch.rand(8, *model.input_shape).contiguous(memory_format=torch.channels_last), []
    for _ in range(8):
        started = time.perf_counter()
        net(images)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:]) / 8


def with_examples(folder: Path, net: torch.nn.Module, count: int, size: int = 224) -> Path:
    """A model's folder with unlabelled signs as its examples. Its batch norms see them, or they would be skipped."""
    (folder / "examples").mkdir(parents=True)
    signs = draw_signs(0, 0, count, 1, size)[0] if count else ()
    if count:
        torch.optim.swa_utils.update_bn([signs / 255], net)
    torch.save(net.eval(), folder / "model.pt")
    for number, image in enumerate(signs):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / "examples" / f"{number}.png")
    return folder


def report(work: str, measured: tuple[float, float], reference: float, unit: str) -> None:
    (seconds, gigabytes), digits = measured, 0 if unit == "passes" else 2
    print(f"| {work} | {seconds:.2f} s | {seconds / reference:,.{digits}f} {unit} | {gigabytes:.2f} GB |", flush=True)


def scan(*arguments: object, repeats: int = 1) -> tuple[float, float]:
    return timed("-m", "trojanscan", "scan", *arguments, repeats=repeats)


def interfaces(model: Path, work: Path) -> dict[str, Callable[[], tuple[float, float]]]:
    nist = (
        f"--model_filepath={locate(model).model}",
        f"--result_filepath={work / 'result'}",
        f"--scratch_dirpath={work}",
    )
    return {
        "command": lambda: scan(model),
        "entrypoint.py": lambda: timed(ROOT / "entrypoint.py", *nist),
        "library": lambda: timed("-c", "import sys, trojanscan; assert not trojanscan.scan(sys.argv[1]).error", model),
    }


def main(flags: argparse.Namespace, work: Path) -> None:
    start_up, a_pass = timed("-c", "import torch", repeats=5)[0], one_pass(flags.resnet50)
    print(f"`import torch` takes {start_up:.2f} s and a ResNet-50 pass {1000 * a_pass:.1f} ms.\n")
    print("| Work | Time | Ratio | Peak memory |\n|---|---|---|---|")
    if "start" in flags.parts:
        report("`--help`", timed("-m", "trojanscan", "--help", repeats=5), start_up, "imports")
        report(
            "`--effort weights`, ResNet-50", scan(flags.resnet50, "--effort=weights", repeats=3), start_up, "imports"
        )
        for name, run in interfaces(flags.small, work).items():
            report(f"Small net, {name}", run(), start_up, "imports")
    if "resnet" in flags.parts:
        for name, run in interfaces(flags.resnet50, work).items():
            report(f"ResNet-50, {name}", run(), a_pass, "passes")
        exact = (
            "import sys, torch, trojanscan; torch.cpu._is_avx512_bf16_supported = bool; trojanscan.scan(sys.argv[1])"
        )
        report("ResNet-50, library, without bfloat16", timed("-c", exact, flags.resnet50), a_pass, "passes")
    if "scale" in flags.parts:
        usual, net = scan(flags.resnet50)[0], trojanscan.load(flags.resnet50).net
        for classes, count in ((130, 20), (1000, 0)):
            wide = models.resnet50(num_classes=classes)
            wide.load_state_dict(net.state_dict() | wide.fc.state_dict(prefix="fc."))
            measured = scan(with_examples(work / str(classes), wide, count))
            report(f"{classes} classes, {count} examples", measured, usual, "5-class scans")
        files = sorted(locate(flags.resnet50).examples.iterdir())
        (work / "many").mkdir()
        for number in range(5000):
            file = files[number % len(files)]
            (work / "many" / f"{file.stem}{number}{file.suffix}").write_bytes(file.read_bytes())
        report("5,000 examples", scan(flags.resnet50, "--examples", work / "many"), usual, "5-class scans")
    if "peer" in flags.parts:
        report("ANTIDOTE at the peer's settings", timed("-c", FEATURES_ONLY, flags.resnet50), a_pass, "passes")
    for name in OTHERS if "others" in flags.parts else ():
        extra = {"aux_logits": False, "init_weights": False} if name == "inception_v3" else {}
        net = models.get_model(name, num_classes=5, **extra)
        if name.startswith("vit"):
            net.heads.head.reset_parameters()  # torchvision starts it at zero
        folder = with_examples(work / name, net, 25)
        report(f"{name}, random weights", scan(folder), one_pass(folder), "passes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("resnet50", type=Path, help="the folder of a pickled ResNet-50 with 5 classes and 25 examples")
    parser.add_argument("small", type=Path, help="the folder of a small network")
    parts = ("start", "resnet", "scale", "peer", "others")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
