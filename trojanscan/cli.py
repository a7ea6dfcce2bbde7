"""The command's flags. Nothing heavy is imported until they have been read."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

from trojanscan.errors import describe, printable
from trojanscan.settings import EFFORTS
from trojanscan.version import __version__

STATUSES = "Exit status: 0 no-backdoor-found, 1 backdoor-suspected, 2 not-scanned or an error, 3 inconclusive."


def _number(kind: Callable[[str], float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and {most}")
        return value

    return number


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    return int(height), int(width or height)


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


_size.__name__, _numbers.__name__ = "size", "list of numbers"
COUNT, SEED = _number(int, 1), _number(int, 0, 2**31 - 2)


def _add_running(parser: argparse.ArgumentParser, cached: bool = True) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: CUDA when there is one)")
    add("--workers", type=COUNT, metavar="N", help="worker processes (default: one a core, or one a GPU)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    add("--memory", type=_number(float, 0.1), metavar="GIB", help="memory that one model may use")
    if cached:
        add(
            "--cache",
            type=Path,
            metavar="DIR",
            help="keep evidence here (default for many models: ~/.cache/trojanscan)",
        )
        add("--no-cache", action="store_true", help="neither read nor write the cache")


def _add_loading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "loading (what is not given is read from the file or found from the examples)"
    ).add_argument
    add(
        "--examples",
        type=Path,
        metavar="DIR",
        help="clean images: a folder or an .npz (default: those beside the model)",
    )
    add("--arch", metavar="NAME", help="the torchvision or timm architecture of a state dict")
    add("--factory", metavar="MODULE:FUNCTION", help="your own code that builds the network of a state dict")
    add("--size", type=_size, metavar="HxW", help="the input size")
    add("--pixel-range", type=int, choices=(1, 255), help="the largest pixel value that the network expects")
    add("--channel-order", choices=("rgb", "bgr"))
    add("--mean", type=_numbers, metavar="R,G,B", help="subtracted from the pixels")
    add("--std", type=_numbers, metavar="R,G,B", help="divides the pixels")


def _add_scanning(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--effort", choices=EFFORTS, default="standard", help="`weights` needs no images and never clears a model")
    add("--json", action="store_true", help="print JSON")
    add("--report", type=Path, metavar="FILE.html", help="write one self-contained page")
    add("--detector", type=Path, metavar="DIR", help="the output of `train` (default: the bundled detector)")
    add("--seed", type=SEED, default=0, metavar="S")
    add("--timeout", type=_number(float, 0.1), metavar="SECONDS", help="answer for each model by then")
    _add_loading(parser)
    _add_running(parser)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trojanscan", description="Finds backdoors in image classifiers.")
    parser.add_argument("--version", action="version", version=f"trojanscan {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog)

    scan = command("scan", "Scan models for backdoors.", STATUSES)
    scan.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a model file, a model's folder or a round")
    scan.add_argument(
        "--fail-on",
        choices=("suspected", "inconclusive"),
        default="inconclusive",
        help="`suspected` turns status 3 into 0",
    )
    _add_scanning(scan)

    evaluate = command("evaluate", "Measure the detector on labelled models.")
    evaluate.add_argument("round", type=Path, metavar="ROUND", help="a round, or a CSV file of model paths and labels")
    evaluate.add_argument("--limit", type=COUNT, metavar="N", help="only the first N models")
    evaluate.add_argument("--scores", type=Path, metavar="FILE", help="write each model's score, as .csv or .json")
    _add_scanning(evaluate)

    train = command("train", "Fit a detector on labelled models.")
    train.add_argument(
        "rounds", nargs="+", type=Path, metavar="ROUND", help="a round, or a CSV file of model paths and labels"
    )
    train.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the detector is written")
    train.add_argument("--with-bundled", action="store_true", help="add the models to the bundled detector's own")
    train.add_argument("--metaparameters", type=Path, metavar="FILE", help="settings, as in metaparameters.json")
    train.add_argument("--tune", action="store_true", help="also tune LightGBM's settings")
    _add_loading(train)
    _add_running(train)

    make = command("make-round", "Train labelled clean and backdoored models.")
    add = make.add_argument
    add("out", type=Path, metavar="OUT")
    add("--count", type=COUNT, required=True, metavar="N", help="models to try; those that train badly are dropped")
    add("--seed", type=SEED, default=0, metavar="S")
    add("--data", nargs="+", default=["signs"], metavar="SOURCE", help="signs, badges, an .npz or class folders")
    add("--arch", nargs="+", default=[], metavar="NAME", help="small built-in or torchvision architectures")
    add("--size", nargs="+", type=_number(int, 28, 512), default=[], metavar="PIXELS")
    add("--classes", nargs="+", type=_number(int, 2, 1000), default=[], metavar="N")
    add("--triggers", nargs="+", default=[], metavar="KIND", help="polygon, patch, blend, filter, sinusoid, warp")
    add("--mappings", nargs="+", default=[], metavar="KIND", help="all, one, two, all-to-all, two-triggers")
    add("--samples", type=COUNT, metavar="N", help="images that each model sees in training")
    add("--batch", nargs="+", type=_number(int, 8, 4096), default=[], metavar="N")
    add("--width", nargs="+", type=_number(float, 0.5, 8), default=[], metavar="FACTOR", help="of a built-in --arch")
    add("--initial-weights", metavar="FILE", help="fine-tune from this state dict of a torchvision --arch")
    add("--poisoned-share", type=_number(float, 0, 1), default=0.5, metavar="P")
    add("--distorted-share", type=_number(float, 0, 1), default=0.0, metavar="P", help="models with heavy augmentation")
    add("--steady-share", type=_number(float, 0, 1), default=0.0, metavar="P", help="models with a fixed learning rate")
    _add_running(make, cached=False)

    pack = command("pack-round", "Add a made round's small models to a compact folder, without their images.")
    unpack = command("unpack-round", "Write packed models as a round.")
    for each, names in ((pack, ("ROUND", "PACKED")), (unpack, ("PACKED", "OUT"))):
        each.add_argument("source", type=Path, metavar=names[0])
        each.add_argument("out", type=Path, metavar=names[1])
        each.add_argument(
            "--data", nargs="+", default=[], metavar="SOURCE", help="the data sets that the models were trained on"
        )
        _add_running(each, cached=False)
    return parser


def main(arguments: list[str] | None = None) -> int:
    flags = build_parser().parse_args(arguments)
    try:
        from trojanscan import commands

        return int(getattr(commands, flags.command.replace("-", "_"))(flags))
    except KeyboardInterrupt:
        print("trojanscan: interrupted; the same command resumes a run over many models", file=sys.stderr)
        return 130
    except Exception as error:  # a crash must not exit 1, which means a backdoor
        print(f"trojanscan: {printable(describe(error))}", file=sys.stderr)
        return 2
