"""Results for the terminal, and the words and tables that the pages share."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Sequence

from trojanscan.errors import printable
from trojanscan.rounds.configuring import Training
from trojanscan.rounds.evaluation import ATTACK_COLUMNS, Evaluation, Score
from trojanscan.rounds.metrics import Metrics
from trojanscan.verdict.result import CLEAR, INCONCLUSIVE, NOT_SCANNED, SUSPECTED, Verdict

Table = list[list[str]]

MEANINGS = {
    CLEAR: "The scan found no backdoor. That is not proof that there is none.",
    SUSPECTED: "The model behaves like the backdoored ones that the detector was fitted on.",
    INCONCLUSIVE: "The scan can neither clear nor accuse this model.",
    NOT_SCANNED: "Nothing is known about this model.",
}
COLOURS = {CLEAR: 32, SUSPECTED: 31, INCONCLUSIVE: 33, NOT_SCANNED: 35}
RATES = {
    "right_suspect": "Right suspect class, of backdoors with one target",
    "clean_suspected": "Clean models suspected",
    "backdoored_cleared": "Backdoored models with no backdoor found",
    "decided": "Models with one of these two verdicts",
}
MISSES_SHOWN, FEATURES_SHOWN, SOURCES_SHOWN = 15, 12, 10


def _painted(word: str, colour: bool) -> str:
    return f"\x1b[1;{COLOURS[word]}m{word}\x1b[0m" if colour else word


def _aligned(table: Table) -> str:
    cells = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def suspect_words(verdict: Verdict) -> str:
    if verdict.suspect_class is None:
        return ""
    return f"{verdict.suspect_class} ({verdict.suspect_name})" if verdict.suspect_name else str(verdict.suspect_class)


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:SOURCES_SHOWN])) + (" and more" if len(items) > SOURCES_SHOWN else "")


def facts(verdict: Verdict) -> dict[str, list[str]]:
    """What is said of one model, under its headings."""
    pairs = verdict.all_to_all.pairs if verdict.all_to_all else []
    sources = None if pairs else verdict.source_classes
    seen = ["The detector was fitted on this very model."] if verdict.in_training_set else []
    found: dict[str, Sequence[str | None]] = {
        "Error": [verdict.error],
        "Probability": [None if verdict.probability is None else f"{verdict.probability:.2f}"],
        "Suspect class": [suspect_words(verdict) + (f", reached from {_listed(sources)}" if sources else "")],
        "All to all": [_listed([f"{source} to {target}" for source, target in pairs])],
        "Warning": verdict.warnings,
        "Reasons": verdict.reasons,
        "Preprocessing": [verdict.preprocessing],
        "Skipped": verdict.skipped,
        "Notes": verdict.notes + seen,
    }
    return {heading: [str(line) for line in lines] for heading, lines in found.items() if any(lines)}


def verdict_text(verdict: Verdict, colour: bool = False) -> str:
    lines = [f"{printable(verdict.model)}: {_painted(verdict.verdict, colour)}", f"  {MEANINGS[verdict.verdict]}"]
    width = max(60, shutil.get_terminal_size((1000, 24)).columns)
    for heading, entries in facts(verdict).items():
        for number, entry in enumerate(entries):
            start = f"  {'' if number else heading:15}"
            lines.append(textwrap.fill(printable(entry), width, initial_indent=start, subsequent_indent=" " * 19))
    return "\n".join(lines)


def verdicts_table(verdicts: Sequence[Verdict]) -> Table:
    """The most suspect first, after any that could not be scanned."""
    table = [["Probability", "Verdict", "Suspect", "Model", "Remark"]]
    for verdict in sorted(verdicts, key=lambda each: -2 if each.probability is None else -each.probability):
        probability = "" if verdict.probability is None else f"{verdict.probability:.2f}"
        remarks = [verdict.error, *verdict.warnings, *(f"skipped {what}" for what in verdict.skipped)]
        table.append(
            [probability, verdict.verdict, suspect_words(verdict), verdict.model, next(filter(None, remarks), "")]
        )
    return table


def tally(verdicts: Sequence[Verdict]) -> str:
    counts = ", ".join(f"{count} {word}" for word, count in Counter(each.verdict for each in verdicts).most_common())
    return f"{len(verdicts)} models: {counts}. A low probability is not proof that a model is clean."


def verdicts_text(verdicts: Sequence[Verdict], colour: bool = False) -> str:
    table = verdicts_table(verdicts)
    heading, *lines = _aligned(table).splitlines()
    lines = [line.replace(row[1], _painted(row[1], colour), 1) for line, row in zip(lines, table[1:], strict=True)]
    return "\n".join([heading, *lines, "", tally(verdicts)])


def metrics_table(heading: str, rows: dict[str, Metrics]) -> Table:
    table = [[heading, "Models (backdoored)", "ROC-AUC", "Cross-entropy", "Brier"]]
    for name, row in rows.items():
        figures = (str(figure or "-") for figure in (row.auc, row.cross_entropy, row.brier))
        table.append([name, f"{row.models} ({row.backdoored})", *figures])
    return table


def _misses_table(misses: list[Score]) -> Table:
    table = [["Worst misses", "Truth", "Probability", "Verdict", "Architecture", "Trigger or error"]]
    for miss in misses[:MISSES_SHOWN]:
        attack = miss.error or ", ".join(filter(None, (miss.trigger, miss.sources)))
        truth = ("clean", "backdoored")[miss.label]
        table.append([miss.model, truth, f"{miss.probability:.2f}", miss.verdict, miss.architecture or "", attack])
    return table


def evaluation_tables(result: Evaluation) -> list[Table]:
    tables = [metrics_table("With 95% intervals", {"all": result.overall})]
    tables.append([["Verdicts", "Share"], *([RATES[name], str(rate or "-")] for name, rate in result.rates.items())])
    for column, rows in result.breakdowns.items():
        tables.append(metrics_table(f"By {column}" + (", against all clean" if column in ATTACK_COLUMNS else ""), rows))
    return tables + ([_misses_table(result.misses)] if result.misses else [])


def evaluation_remarks(result: Evaluation) -> list[str]:
    remarks = [f"{len(result.misses)} misses at 0.5; {result.failures} models failed and scored 0.5."]
    if result.in_training_set:
        remarks.append(f"{result.in_training_set} models were in the detector's training set, which flatters it.")
    return remarks + [f"Left out: {line}" for line in result.unlabelled]


def evaluation_text(result: Evaluation) -> str:
    return "\n\n".join(
        [*map(_aligned, evaluation_tables(result)), "\n".join(map(printable, evaluation_remarks(result)))]
    )


def training_text(training: Training) -> str:
    strongest = list(training.importances.items())[:FEATURES_SHOWN]
    return "\n\n".join(
        [
            _aligned(metrics_table("Cross-validated", training.metrics)),
            _aligned([["Feature", "Importance"], *([name, f"{size:.3f}"] for name, size in strongest)]),
            "\n".join(
                [*(f"Skipped {printable(line)}" for line in training.skipped), f"Fitted on {training.models} models."]
            ),
        ]
    )
