"""Findings and a detector make a verdict."""

from dataclasses import asdict, replace
from statistics import fmean

import numpy as np

from trojanscan.settings import Settings
from trojanscan.signals.last_layer import dixon_q, q_tail
from trojanscan.signals.search_features import tracks
from trojanscan.signals.summary import Evidence, ahead
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import CASES_THAT_CLEAR, rows_of, sample_of
from trojanscan.verdict.findings import Findings
from trojanscan.verdict.judge import Judge
from trojanscan.verdict.reasons import reasons, topology_summary
from trojanscan.verdict.result import CLEAR, INCONCLUSIVE, SUSPECTED, Exhibits, Verdict
from trojanscan.verdict.trigger import Trigger


def _word(probability: float, judge: Judge, case: str, findings: Findings) -> str:
    if findings.doubts:
        return INCONCLUSIVE
    if probability >= judge.suspect_from:
        return SUSPECTED
    may_clear = case in CASES_THAT_CLEAR and not findings.threats
    return CLEAR if may_clear and probability < judge.clear_below else INCONCLUSIVE


def _conviction(track: Evidence, i: int) -> float:
    """Highest for a trigger that always works, on every class, by a margin that other targets lack."""
    success = (track["predicted"][i] == track["targets"][i]).mean() * (3 + (track["sources"][i] < 0))
    lead = np.nan_to_num(ahead(track["margin"])[i])
    return float(success + min(lead, 1) + 2 * min(track["margin"][i] - track["capped"][i], 1))


def _best_trigger(search: Evidence, suspect: int) -> tuple[Trigger | None, list[int], list[int], list[int]]:
    """The most convincing trigger for the suspect, the classes that fell to it, its images and their new classes."""
    rows = [(name, track, i) for (name, _), track in tracks(search).items() for i in range(len(track["targets"]))]
    working = [row for row in rows if row[1]["targets"][row[2]] == suspect and suspect in row[1]["predicted"][row[2]]]
    if not working:
        return None, [], [], []
    name, track, i = max(working, key=lambda row: _conviction(*row[1:]))
    shown, first = np.unique(track["shown"][i], return_index=True)
    predicted = track["predicted"][i][first]
    flipped = predicted == suspect
    source = int(track["sources"][i])
    trigger = Trigger(
        family=name,
        target=suspect,
        source=source if source >= 0 else None,
        flipped=int(flipped.sum()),
        tried=len(shown),
        shape=tuple(search["images"].shape[1:]),
        strength=float(track["strength"]),
        values=track["rows"][i],
    )
    return trigger, np.unique(search["labels"][shown[flipped]]).tolist(), shown.tolist(), predicted.tolist()


def decide(model: str, scans: list[Findings], bundle: Bundle, settings: Settings) -> Verdict:
    """Several scans, all of one case, are averaged. The suspect and the evidence come from the most suspicious."""
    case = scans[0].case if bundle.has(scans[0].case) else "weights"
    judge = bundle.judge(case)
    tables = [rows_of(sample_of(scan.evidence, scan.passes, case), case) for scan in scans]
    rulings = [judge.rule(rows) for rows in tables]
    findings, rows, ruling = max(zip(scans, tables, rulings, strict=True), key=lambda each: each[2].probability)
    ruling = replace(
        ruling,
        probability=fmean(each.probability for each in rulings),
        contributions={
            name: fmean(each.contributions.get(name, 0) for each in rulings) for name in ruling.contributions
        },
    )
    skipped, evidence, names = list(findings.skipped), findings.evidence, findings.class_names
    if case != findings.case:
        skipped.append(f"all but the last layer: this detector was not fitted for the case `{findings.case}`")
    word = _word(ruling.probability, judge, case, findings)
    accused = word == SUSPECTED or ruling.probability >= judge.clear_below

    trigger, sources, shown, predicted = None, list[int](), list[int](), list[int]()
    if accused and "search" in evidence and case in CASES_THAT_CLEAR:
        trigger, sources, shown, predicted = _best_trigger(evidence["search"], ruling.suspect)
    notes = list(findings.notes)
    if trigger and evidence["search"]["copied"][shown].any():
        notes.append("A class had one example, so the trigger was checked on a moved copy of that image.")
    if case not in CASES_THAT_CLEAR:
        notes.append("Too little of the scan ran to clear a model.")
    means = evidence["last_layer"]["mean"].astype(float)
    q = dixon_q(means)
    thresholds = judge.clear_below, judge.suspect_from
    verdict = Verdict(
        model=model,
        verdict=word,
        probability=round(ruling.probability, 4),
        suspect_class=ruling.suspect if accused else None,
        suspect_name=names[ruling.suspect] if accused and names and ruling.suspect < len(names) else None,
        source_classes=sources or None,
        trigger=trigger,
        q=q,
        q_class=None if q is None else int(means.argmax()),
        q_tail=None if q is None else q_tail(q, len(means)),
        preprocessing=findings.preprocessing,
        skipped=skipped,
        warnings=[f"Unsafe file: {threat}." for threat in findings.threats] + findings.doubts,
        notes=notes,
        contributions={name: round(value, 4) for name, value in ruling.contributions.items()},
        topology=topology_summary(evidence["stimulation"]) if "stimulation" in evidence else None,
        case=case,
        passes=sum(scan.passes for scan in scans),
        seed=settings.seed,
        in_training_set=bundle.was_fitted_on(findings.sha256),
        sha256=findings.sha256,
        detector=bundle.name,
        features={name: float(value[0]) for name, value in rows.model.items()},
        exhibits=Exhibits(
            evidence, names, asdict(settings), judge.clean, judge.backdoored, thresholds, shown, predicted
        ),
    )
    return replace(verdict, reasons=reasons(verdict, ruling.suspect, names))
