"""Self-contained HTML pages: one model, several, or an evaluation."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from trojanscan.errors import printable
from trojanscan.files import write_text
from trojanscan.report import figures, text
from trojanscan.report.figures import picture, plot
from trojanscan.rounds.evaluation import Evaluation
from trojanscan.verdict.reasons import TRIGGER_WORDS, class_label
from trojanscan.verdict.result import Exhibits, Verdict
from trojanscan.verdict.trigger import Trigger
from trojanscan.version import __version__

# A title, a picture and a caption.
Panel = tuple[str, str, str]
EXAMPLES_SHOWN = 6


def _write(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trojanscan.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    write_text(path, environment.get_template(template).render(version=__version__, **values))


def _trigger_exhibit(trigger: Trigger, exhibits: Exhibits) -> dict[str, Any]:
    import torch

    assert exhibits.demonstration
    names, shown = exhibits.class_names, [part[:EXAMPLES_SHOWN] for part in exhibits.demonstration]
    clean = torch.cat([torch.full((1, *trigger.shape), 128), torch.from_numpy(shown[0])]) / 255
    alone, *painted = trigger.apply(clean).mul(255).round().clamp(0, 255).byte().numpy()
    pairs = [
        [(picture(before), class_label(label, names), False), (picture(after), class_label(predicted, names), flipped)]
        for after, before, label, predicted, flipped in zip(painted, *shown, strict=True)
    ]
    target = class_label(trigger.target, names)
    return {"alone": picture(alone), "pairs": pairs, "words": TRIGGER_WORDS[trigger.family], "target": target}


def _panels(verdict: Verdict, exhibits: Exhibits) -> Iterator[Panel]:
    evidence = exhibits.evidence
    low, high = exhibits.thresholds
    yield (
        "What moved the score",
        plot(figures.contributions, verdict.contributions),
        "The judge's contributions, summed by signal. Red raises the probability and blue lowers it.",
    )
    yield (
        "Among known models",
        plot(figures.population, exhibits.clean, exhibits.backdoored, verdict.probability),
        f"Cross-validated probabilities of the scans that the detector was fitted on. A model is suspected from "
        f"{high:.2f}, and a full scan finds no backdoor below {low:.2f}.",
    )
    yield (
        "The last layer",
        plot(figures.row_means, evidence["last_layer"]["mean"]),
        f"Dixon's Q is {verdict.q:.3f}: the top row is an outlier with "
        f"{min(1 - verdict.q_tail, 0.999):.1%} confidence, one-sided."
        if verdict.q is not None and verdict.q_tail is not None
        else "Dixon's Q needs three classes whose rows differ.",
    )
    if "stimuli" in evidence:
        yield (
            "Source by target",
            plot(figures.pair_matrix, evidence),
            f"How far the best stimulus or trigger pushed each source towards each target; above 0 it usually wins. "
            f"A dark column is a backdoor from many classes. At most {figures.MOST_IN_A_MATRIX} classes are shown.",
        )
    if stimulation := evidence.get("stimulation"):
        yield (
            "Where the model reacts",
            plot(figures.heat_map, stimulation),
            "The largest change in a logit when a grey patch covers each position of an example.",
        )
        if "h0" in stimulation:
            yield (
                "Persistence diagram",
                plot(figures.persistence, stimulation),
                "Of one minus the neurons' correlation, at the patch position with the longest-lived cycle.",
            )
        if len(stimulation.get("cycle_layers", ())):
            yield (
                "Layers of the longest cycles",
                plot(figures.cycles, stimulation["cycle_layers"]),
                "The layers that each cycle passes through. A larger dot is more neurons.",
            )


def write_report(verdicts: Verdict | Sequence[Verdict], path: str | os.PathLike[str]) -> None:
    """Write one model's evidence, or a table of several models, as a page that opens offline."""
    verdict, *others = [verdicts] if isinstance(verdicts, Verdict) else verdicts
    if others:
        every = [verdict, *others]
        tables, remarks = [text.verdicts_table(every)], [text.tally(every)]
        _write(
            Path(path), "tables.html", title=f"Scan of {len(every)} models", tables=tables, remarks=remarks, panels=[]
        )
        return
    exhibits = verdict.exhibits
    record = {name: getattr(verdict, name) for name in ("sha256", "version", "detector", "case", "passes", "seed")}
    _write(
        Path(path),
        "scan.html",
        title=verdict.model,
        verdict=verdict,
        meaning=text.MEANINGS[verdict.verdict],
        facts=text.facts(verdict),
        trigger=exhibits and verdict.trigger and _trigger_exhibit(verdict.trigger, exhibits),
        panels=list(_panels(verdict, exhibits)) if exhibits else [],
        record={name: value for name, value in (record | (verdict.topology or {})).items() if value is not None},
        settings=exhibits.settings if exhibits else {},
    )


def write_evaluation(result: Evaluation, name: str, path: Path) -> None:
    data = np.array([score.label for score in result.scores]), np.array([score.probability for score in result.scores])
    panels = []
    if result.overall.auc:
        panels = [
            ("ROC curve", plot(figures.roc, *data), f"Area {result.overall.auc}."),
            (
                "Calibration",
                plot(figures.calibration, *data),
                "Bins of equal size. A calibrated detector keeps to the line.",
            ),
        ]
    tables, remarks = text.evaluation_tables(result), text.evaluation_remarks(result)
    _write(path, "tables.html", title=f"Evaluation of {name}", tables=tables, remarks=remarks, panels=panels)
