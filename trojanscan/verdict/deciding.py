"""Findings and a detector make a verdict."""

from dataclasses import asdict, replace
from statistics import fmean

import numpy as np

from trojanscan.settings import Settings
from trojanscan.signals.last_layer import dixon_q, q_tail
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import CASES_THAT_CLEAR, TWO_CLASSES, WITH_EXAMPLES, rows_of, sample_of
from trojanscan.verdict.findings import Findings
from trojanscan.verdict.judge import Judge
from trojanscan.verdict.reasons import reasons, topology_summary
from trojanscan.verdict.result import CLEAR, INCONCLUSIVE, SUSPECTED, Exhibits, Verdict
from trojanscan.verdict.showing import best_trigger, permuting_trigger


def _word(probability: float, judge: Judge, may_clear: bool, findings: Findings) -> str:
    if findings.doubts:
        return INCONCLUSIVE
    if probability >= judge.suspect_from:
        return SUSPECTED
    return CLEAR if may_clear and not findings.threats and probability < judge.clear_below else INCONCLUSIVE


def _never_cleared(case: str, two_classes: bool) -> str | None:
    """Why no probability is low enough, if none is."""
    if case not in CASES_THAT_CLEAR:
        return "Too little of the scan ran to clear a model."
    if two_classes and case not in WITH_EXAMPLES:
        return "A model of two classes cannot be cleared without examples."
    return None


def decide(model: str, scans: list[Findings], bundle: Bundle, settings: Settings) -> Verdict:
    """Several scans, all of one case, are averaged. The suspect and the evidence come from the most suspicious."""
    case = scans[0].case if bundle.has(scans[0].case) else "weights"
    samples = [sample_of(scan.evidence, scan.passes, case) for scan in scans]
    two_classes = samples[0].has_two_classes
    judged_as = TWO_CLASSES if two_classes and case in WITH_EXAMPLES and bundle.has(TWO_CLASSES) else case
    judge, tables = bundle.judge(judged_as), [rows_of(sample, judged_as) for sample in samples]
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
    never_cleared = _never_cleared(case, two_classes)
    word = _word(ruling.probability, judge, not never_cleared, findings)
    shown = permuting_trigger(evidence.get("permutation", {}), ruling.suspect)
    if shown and word == CLEAR:  # a judge that was fitted on no all-to-all backdoor does not know what this means
        word = INCONCLUSIVE
    accused = word == SUSPECTED or ruling.probability >= judge.clear_below or shown is not None
    if accused and "search" in evidence and case in CASES_THAT_CLEAR:
        shown = shown or best_trigger(evidence["search"], ruling.suspect)
    suspect, tried = (shown.trigger.target, shown.demonstration) if shown else (ruling.suspect, None)
    notes = list(findings.notes)
    if shown and shown.copied:
        notes.append("A class had one example, so the trigger was checked on a moved copy of that image.")
    if never_cleared:
        notes.append(never_cleared)
    means = evidence["last_layer"]["mean"].astype(float)
    q = dixon_q(means)
    thresholds = judge.clear_below, judge.suspect_from
    verdict = Verdict(
        model=model,
        verdict=word,
        probability=round(ruling.probability, 4),
        suspect_class=suspect if accused else None,
        suspect_name=names[suspect] if accused and names and suspect < len(names) else None,
        source_classes=np.unique(tried.labels[tried.flipped]).tolist() if tried else None,
        trigger=shown.trigger if shown else None,
        all_to_all=shown.all_to_all if shown else None,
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
        exhibits=Exhibits(evidence, names, asdict(settings), judge.clean, judge.backdoored, thresholds, tried),
    )
    return replace(verdict, reasons=reasons(verdict, ruling.suspect, names))
