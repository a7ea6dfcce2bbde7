"""One scan from end to end. The command, NIST's entry point and the library all come through here."""

import hashlib
import json
import math
import time
import zipfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from trojanscan.errors import ScanError
from trojanscan.loading.locate import content_digest, locate
from trojanscan.loading.options import LoadOptions
from trojanscan.settings import Settings
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import EVIDENCE_VERSION, WITH_EXAMPLES, Sample, case_of, sample_of
from trojanscan.verdict.findings import Findings
from trojanscan.verdict.result import Verdict
from trojanscan.version import __version__

# Kept back from a timeout for judging and for the batch under way.
SECONDS_TO_ANSWER = 1.0
# Added to the seed for thorough effort's further scans of a small model. Neighbouring seeds then share none.
FURTHER_SEEDS = (101, 102, 103)


@dataclass(frozen=True)
class Request:
    """What to scan and how. `source` is a path, or in the library a module."""

    source: Any
    settings: Settings
    examples: Any = None
    options: LoadOptions = field(default_factory=LoadOptions)
    detector: Path | None = None
    device: str | None = None
    timeout: float | None = None
    cache: Path | None = None
    without_examples: bool = False
    exhibits: bool = False
    progress: bool = False
    name: str = ""


def _cache_file(request: Request) -> Path | None:
    """Named by all that the evidence depends on. The code behind a factory is not ours to fingerprint."""
    if request.cache is None or request.options.factory:
        return None
    found, settings = locate(request.source), request.settings
    examples = None if request.without_examples or settings.effort == "weights" else request.examples or found.examples
    key = [content_digest(found.model, examples), request.without_examples, asdict(request.options)]
    key += [settings.shaping(), settings.effort, settings.seed, EVIDENCE_VERSION, __version__]
    return request.cache / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.npz"


def _look(request: Request, deadline: float) -> Findings:
    import torch

    from trojanscan.hardware import choose_device
    from trojanscan.loading.subject import open_subject
    from trojanscan.signals.registry import collect, wanted

    settings, device = request.settings, choose_device(request.device)
    with torch.inference_mode(False), torch.no_grad():
        only_weights = settings.effort == "weights"
        subject = open_subject(
            request.source, request.examples, request.options, device=device, weights_only=only_weights
        )
        if request.without_examples:
            subject = replace(subject, examples=None)
        collected = collect(subject, settings, device, deadline, request.progress)
    signals = set(collected.evidence)
    return Findings(
        evidence=collected.evidence,
        case=case_of(signals, collected.passes, signals >= set(wanted(settings))),
        passes=collected.passes,
        hurried=collected.hurried,
        sha256=subject.sha256,
        class_names=subject.class_names,
        preprocessing=subject.preprocessing,
        notes=subject.notes + collected.notes,
        skipped=subject.skipped + collected.skipped,
        threats=subject.threats,
        doubts=subject.doubts,
    )


def gather(request: Request, started: float) -> Findings:
    """The evidence on a model, from the cache if it is there."""
    cached = _cache_file(request)
    if cached and cached.exists():
        try:
            return Findings.load(cached)
        except (ValueError, EOFError, zipfile.BadZipFile):
            cached.unlink()
    findings = _look(request, started + (request.timeout or math.inf) - SECONDS_TO_ANSWER)
    # A scan that was cut short, or that lacked a package, may go better next time.
    if cached and not findings.hurried and (findings.case != "weights" or request.settings.effort == "weights"):
        cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        findings.save(cached)
    return findings


def gather_thoroughly(request: Request, started: float) -> list[Findings]:
    """One longer scan of a large model, or several scans of a small one, whose search gains nothing by length."""

    def stopped(scans: list[Findings], cause: str) -> list[Findings]:
        return [replace(scan, skipped=[*scan.skipped, f"the rest of thorough effort: {cause}"]) for scan in scans]

    usual, began = replace(request.settings, effort="standard"), time.monotonic()
    scans = [first := gather(replace(request, settings=usual), started)]
    if first.hurried:
        return stopped(scans, "out of time")
    if first.case not in WITH_EXAMPLES:
        return stopped(scans, "it needs examples and a model that runs with a gradient")
    latest_start = started + (request.timeout or math.inf) - (time.monotonic() - began)
    longer = first.case == "short"
    for settings in [request.settings] if longer else [replace(usual, seed=usual.seed + n) for n in FURTHER_SEEDS]:
        found = gather(replace(request, settings=settings), started) if time.monotonic() < latest_start else None
        if found is None or found.case not in (first.case, "standard"):
            return stopped(scans, "out of time")
        scans = [found] if longer else [*scans, found]
    return scans


def run_scan(request: Request) -> Verdict:
    started = time.monotonic()
    from trojanscan.verdict.deciding import decide

    bundle = Bundle.open(request.detector)
    bundle.check(request.settings)
    import lightgbm  # noqa: F401  # now, so that the deadline allows for it

    thorough = request.settings.effort == "thorough"
    scans = gather_thoroughly(request, started) if thorough else [gather(request, started)]
    verdict = decide(request.name or str(request.source), scans, bundle, request.settings)
    return verdict if request.exhibits else replace(verdict, exhibits=None)


def run_for_training(request: Request) -> tuple[str, Sample]:
    """A model's hash and features."""
    findings = gather(request, time.monotonic())
    if (
        problems := findings.threats
        + findings.doubts
        + (findings.skipped if findings.case in ("weights", "forward") else [])
    ):
        raise ScanError(problems[0])
    assert findings.sha256
    return findings.sha256, sample_of(findings.evidence, findings.passes, findings.case)
