"""Writes each model's score as CSV or JSON."""

import csv
import io
import json
from dataclasses import asdict, fields
from pathlib import Path

from trojanscan.files import write_text
from trojanscan.rounds.evaluation import Score


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def write_scores(scores: list[Score], path: Path) -> None:
    if path.suffix.lower() == ".json":
        write_text(path, json.dumps([asdict(score) for score in scores], indent=1) + "\n")
        return
    writer = csv.writer(table := io.StringIO(), lineterminator="\n")
    writer.writerow(column.name for column in fields(Score))
    writer.writerows(map(_cell, vars(score).values()) for score in scores)
    write_text(path, table.getvalue())
