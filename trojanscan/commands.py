"""What each command does with its flags. Each returns the exit status."""

import json
import os
import sys
from argparse import Namespace
from dataclasses import fields, replace
from pathlib import Path

from tqdm import tqdm

from trojanscan.api import existing
from trojanscan.errors import ScanError, printable
from trojanscan.files import shipped
from trojanscan.loading.options import LoadOptions
from trojanscan.report import text
from trojanscan.report.scores import write_scores
from trojanscan.rounds import evaluation
from trojanscan.rounds.batch import scan_all
from trojanscan.rounds.configuring import configure
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import expand, read_round
from trojanscan.scanning import Request
from trojanscan.settings import Settings, read_settings
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.result import Verdict, exit_status


def _executor(flags: Namespace) -> Executor:
    return Executor(flags.workers, flags.scheduler, flags.device, memory=flags.memory and int(flags.memory * 2**30))


def _template(flags: Namespace, settings: Settings, many: bool) -> Request:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trojanscan"
    cache = None if flags.no_cache else flags.cache or (usual if many else None)
    return Request(
        source=None,
        settings=settings,
        examples=flags.examples and existing(flags.examples),
        options=LoadOptions(**{option.name: getattr(flags, option.name) for option in fields(LoadOptions)}),
        device=flags.device,
        cache=cache and cache.resolve(),
    )


def _scan_template(flags: Namespace, many: bool) -> Request:
    _check_output(flags.report, ".html", ".htm")
    bundle = Bundle.open(flags.detector)
    template = _template(flags, bundle.settings.for_scan(flags.effort, flags.seed), many)
    return replace(template, detector=bundle.folder, timeout=flags.timeout)


def _check_output(path: Path | None, *suffixes: str) -> None:
    """Before the work, and so that a forgotten file name cannot make a model the output."""
    if path and (path.suffix.lower() not in suffixes or path.is_dir()):
        raise ScanError(f"cannot write {path}: give a file name that ends in {' or '.join(suffixes)}")


def scan(flags: Namespace) -> int:
    paths = [model for path in flags.paths for model in expand(path)]
    alone = len(paths) == 1
    template = replace(_scan_template(flags, not alone), progress=alone, exhibits=alone and bool(flags.report))
    requests = [replace(template, source=path.absolute(), name=str(path)) for path in paths]
    finished: dict[int, Verdict] = {}
    verdicts: list[Verdict] = []
    for index, verdict in scan_all(requests, _executor(flags)):
        finished[index] = replace(verdict, features={})
        while len(verdicts) in finished:  # in the order given, as early as that allows
            verdicts.append(finished.pop(len(verdicts)))
            if flags.json:
                tqdm.write(json.dumps(verdicts[-1].to_dict(), allow_nan=False))
                sys.stdout.flush()
            if not alone:
                verdicts[-1] = replace(verdicts[-1], trigger=None)
    if not flags.json:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(text.verdict_text(verdicts[0], colour) if alone else text.verdicts_text(verdicts, colour))
    if flags.report:
        from trojanscan.report.page import write_report

        write_report(verdicts, flags.report)
    return exit_status((verdict.verdict for verdict in verdicts), flags.fail_on)


def evaluate(flags: Namespace) -> int:
    _check_output(flags.scores, ".csv", ".json")
    if flags.scores and flags.scores.resolve() == flags.round.resolve():
        raise ScanError(f"--scores would overwrite {flags.round}: give another file")
    template = _scan_template(flags, many=True)
    result = evaluation.evaluate(read_round(flags.round)[: flags.limit], template, _executor(flags))
    print(json.dumps(result.to_dict(), allow_nan=False) if flags.json else text.evaluation_text(result))
    if flags.scores:
        write_scores(result.scores, flags.scores)
    if flags.report:
        from trojanscan.report.page import write_evaluation

        write_evaluation(result, str(flags.round), flags.report)
    return 0


def train(flags: Namespace) -> int:
    template = _template(flags, read_settings(flags.metaparameters or shipped("metaparameters.json")), many=True)
    entries = [entry for path in flags.rounds for entry in read_round(path)]
    base = Bundle.open() if flags.with_bundled else None
    print(text.training_text(configure(entries, flags.out, template, _executor(flags), flags.tune, base)))
    print(f"Use it with --detector {printable(str(flags.out))}")
    return 0


def _finish(summary: str, errors: list[str]) -> int:
    print(printable(summary))
    for error in errors:
        print(f"trojanscan: {printable(error)}", file=sys.stderr)
    return 2 if errors else 0


def make_round(flags: Namespace) -> int:
    from trojanscan.forge import maker
    from trojanscan.forge.recipe import Menu

    menu = Menu(
        data=tuple(flags.data),
        architectures=tuple(flags.arch),
        sizes=tuple(flags.size),
        classes=tuple(flags.classes),
        triggers=tuple(flags.triggers),
        mappings=tuple(flags.mappings),
        samples=flags.samples,
        initial_weights=flags.initial_weights,
        poisoned_share=flags.poisoned_share,
        distorted_share=flags.distorted_share,
        steady_share=flags.steady_share,
        widths=tuple(flags.width),
        batches=tuple(flags.batch),
    )
    made = maker.make_round(flags.out, flags.count, flags.seed, menu, replace(_executor(flags), seconds=7 * 86_400))
    poisoned = sum(row["poisoned"] for row in made.rows)
    summary = f"{len(made.rows)} models ({poisoned} backdoored) in {flags.out}; {made.dropped} were dropped."
    return _finish(summary, made.errors)


def pack_round(flags: Namespace) -> int:
    from trojanscan.forge.population import pack

    count, left_out, errors = pack(flags.source, flags.out, flags.data, _executor(flags))
    return _finish(f"{count} models packed in {flags.out}; {left_out} were too large or did not bear rounding.", errors)


def unpack_round(flags: Namespace) -> int:
    from trojanscan.forge.population import unpack

    count, lacking, errors = unpack(flags.source, flags.out, flags.data, _executor(flags))
    rest = f" Give --data for {', '.join(lacking)} to get the rest." if lacking else ""
    return _finish(f"{count} models in {flags.out}.{rest}", errors)
