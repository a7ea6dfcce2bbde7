"""Refits the bundled detector on the project's population. See README.md beside this file."""

import argparse
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import torch
from records import Record, read_records, write_records
from unkept import read_unkept, write_unkept

import trojanscan
from trojanscan.files import replacing
from trojanscan.forge.lossy import with_lossy_examples
from trojanscan.forge.population import unpack
from trojanscan.loading.locate import model_sha256
from trojanscan.report.text import training_text
from trojanscan.rounds.configuring import fit_judges, scan_labelled, variants, write_fitted
from trojanscan.rounds.evaluation import request_for
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import Entry, read_round
from trojanscan.scanning import Request, gather
from trojanscan.settings import Settings, read_settings
from trojanscan.signals.folding import speed_up
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import CASES, EVIDENCE_VERSION, TWO_CLASSES, sample_of
from trojanscan.verdict.folds import architecture_folds, trigger_folds
from trojanscan.verdict.table import Labelled

HERE = Path(__file__).resolve().parent
LARGE = HERE / "large"
# The models that this folder has no room for.
UNKEPT = HERE / "unkept.txt"
TRUTH = ("label", "targets", "architecture", "trigger", "sources")
# Its batch norms all fold away, and it loads as stock layers, which can be saved again.
FOLDED = "plain"
# The judges of large models and of synthesised images are not fitted on these rounds. The first one's nets are too
# small to say anything about large ones, and the second one's backdoors need a search that those scans lack.
PARTIAL_ROUNDS, SPARED_CASES = ("id-007", "id-015"), ["no-examples", "short"]
# Versions 4 and 6 only add measures, which count as not taken in older evidence. Version 5 only restores examples.
COMPARABLE_EVIDENCE = {3, 4, 5, 6}


def scan_all(entries: list[Entry], template: Request) -> list[Labelled]:
    table, skipped = scan_labelled(entries, template, Executor())
    for line in skipped:
        print(f"Skipped {line}")
    return table


def record(root: Path, template: Request) -> None:
    """Keep the recipe and evidence of a round whose models are too large to keep."""
    entries, recipe = read_round(root), (root / "RECIPE.json").read_text()
    scan_all(entries, template)
    records = [
        Record(entry.name, EVIDENCE_VERSION, {key: getattr(entry, key) for key in TRUTH}, gather(request, 0))
        for entry in entries
        for request in variants(request_for(entry, template))
    ]
    seed = json.loads(recipe)["seed"]
    write_records(LARGE / f"evidence-{seed}.xz", records)
    (LARGE / f"recipe-{seed}.json").write_text(recipe)


def check_comparable(version: int, path: Path, flag: str) -> None:
    if not {version, EVIDENCE_VERSION} <= COMPARABLE_EVIDENCE:
        sys.exit(f"{path.name} is from other signals: make its models again and give them with {flag}")


def recorded() -> list[Labelled]:
    table = []
    for path in sorted(LARGE.glob("evidence-*.xz")):
        for scan in read_records(path):
            check_comparable(scan.evidence_version, path, "--large")
            sample = sample_of(scan.findings.evidence, scan.findings.passes, scan.findings.case)
            table.append(Labelled(scan.findings.sha256, **scan.truth, sample=sample))
    return table


def scan_folded(entries: list[Entry], folder: Path, template: Request) -> list[Labelled]:
    """Some of the models again, with their batch norms folded away as an export to ONNX leaves them."""
    copies, originals = [], {}
    for entry in entries[1::2]:
        if entry.architecture == FOLDED:
            if not (file := folder / entry.name / entry.model.name).exists():
                model = trojanscan.load(entry.model)
                speed_up(model.net, torch.rand(2, *model.input_shape))
                with replacing(file.parent) as partial:
                    shutil.copytree(entry.model.parent, partial)
                    torch.save(model.net, partial / file.name)
            copies.append(replace(entry, model=file))
            originals[model_sha256(file)] = model_sha256(entry.model)
    return [replace(scan, sha256=originals[scan.sha256]) for scan in scan_all(copies, template)]


def without_restoring(template: Request) -> Request:
    """The judge must also know examples that are too large, or too often resized, to be restored."""
    return replace(template, settings=replace(template.settings, restore_examples=False))


def scan_unkept(roots: list[Path], folder: Path, template: Request) -> list[Labelled]:
    """A quarter of the models have compressed examples. Only those of two classes keep their short scans."""
    table = []
    for root in roots:
        entries = read_round(root)
        table += scan_all(with_lossy_examples(entries[::2], folder / root.name), without_restoring(template))
        table += scan_all([entry for place, entry in enumerate(entries) if place % 4], template)
    return [scan for scan in table if scan.sample.case != "short" or scan.sample.has_two_classes]


def bundled_unkept() -> list[Labelled]:
    version, scans = read_unkept(UNKEPT, Bundle.open().table())
    check_comparable(version, UNKEPT, "--unkept")
    return scans


def fit(kept: list[Labelled], unkept: list[Labelled], partial: set[str], settings: Settings) -> None:
    """Fit every judge and write the bundle. `partial` holds the hashes of the models of PARTIAL_ROUNDS."""
    fitted, more = {}, {"standard": [scan for scan in unkept if not scan.sample.has_two_classes], TWO_CLASSES: unkept}
    for case in CASES:
        teachers = [scan for scan in kept if case not in SPARED_CASES or scan.sha256 not in partial]
        fitted |= fit_judges(teachers + more.get(case, []), [case], [settings], (architecture_folds, trigger_folds))
    print(training_text(write_fitted(fitted, kept + unkept, HERE.parent / "learned_parameters")))
    write_unkept(UNKEPT, unkept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the unpacked models and the cache")
    parser.add_argument("--data", nargs="+", required=True, help="the data sets, as README.md names them")
    parser.add_argument("--large", nargs="+", type=Path, default=[], help="made rounds of large models to record")
    parser.add_argument("--unkept", nargs="+", type=Path, help="made rounds to replace those known only by features")
    flags = parser.parse_args()
    settings = read_settings(HERE.parent / "metaparameters.json")
    template = Request(None, settings, cache=flags.work.resolve() / "cache")
    with_examples = replace(template, settings=replace(settings, fit_no_examples=False))
    once = replace(template, settings=replace(with_examples.settings, fit_least_passes=False))
    unkept = scan_unkept(flags.unkept, flags.work / "unkept", with_examples) if flags.unkept else bundled_unkept()
    for root in flags.large:
        record(root, with_examples)
    large = recorded()
    _, lacking, errors = unpack(HERE, flags.work / "round", flags.data, Executor())
    if lacking or errors:
        sys.exit("\n".join([*(f"--data lacks {name}" for name in lacking), *errors]))
    entries = read_round(flags.work / "round")
    partial = [entry for entry in entries if entry.name.startswith(PARTIAL_ROUNDS)]
    table = scan_all([entry for entry in entries if entry not in partial], template) + scan_all(partial, once)
    lossy = scan_all(with_lossy_examples(entries, flags.work / "lossy"), without_restoring(once))
    # A model's usual scan comes last, and so stands for it wherever one scan must.
    table = scan_folded(entries, flags.work / "folded", once) + lossy + table + large
    fit(table, unkept, {model_sha256(entry.model) for entry in partial}, settings)


if __name__ == "__main__":
    main()
