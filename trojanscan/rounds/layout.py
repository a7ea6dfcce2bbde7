"""Which models a round holds, and what is known about each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trojanscan.errors import ScanError, describe
from trojanscan.loading.images import visible
from trojanscan.loading.locate import EXAMPLE_NAMES, holds_model, locate, model_files
from trojanscan.textfiles import column_name, read_json, read_rows, read_table

_MODEL = ("model", "model_path", "path", "model_filepath", "file", "model_name")
_LABEL = ("label", "poisoned", "ground_truth", "backdoored")
_TARGET = ("trigger_target_class", "target", "target_class", "targets")
_TRUTH = {"0": 0, "false": 0, "no": 0, "clean": 0, "1": 1, "true": 1, "yes": 1, "poisoned": 1, "backdoored": 1}
_EMPTY = {"", "none", "nan", "null", "na", "n/a", "#n/a", "-", "[]"}
# R4 and R11 number their triggers: triggers_0_type, trigger_0.target_class, trigger_executors_0_py/object.
_NUMBERED = re.compile(r"trigger(?:s|_executors)?_\d+[._](?:.*[._])??(type|py/object|target_class|source_class)")

Facts = dict[str, str]


@dataclass(frozen=True)
class Entry:
    """One model of a round. None stands for unknown; `error` says why the model cannot be used."""

    name: str
    model: Path
    examples: Path | None = None
    label: int | None = None
    targets: tuple[int, ...] | None = None
    architecture: str | None = None
    trigger: str | None = None
    sources: str | None = None
    group: str | None = None
    error: str | None = None


def expand(path: Path) -> list[Path]:
    """The models that a path means: itself, or every model of a round or folder. Reads no label."""
    if not path.is_dir() or holds_model(path):
        return [path]
    return _model_folders(path) or model_files(path) or [path]


def read_round(path: Path) -> list[Entry]:
    """The models of a round's root, or of a CSV file of paths and labels."""
    if not path.exists():
        raise ScanError(f"{path} does not exist; give a round's folder or a CSV file of models and labels.")
    entries = _from_folder(path) if path.is_dir() else _from_list(path)
    if not entries:
        raise ScanError(f"{path} holds no models; give a folder of id-* folders or a CSV file of models and labels.")
    return entries


def _model_folders(root: Path) -> list[Path]:
    if (root / "models").is_dir():
        root = root / "models"
    folders = [child for child in visible(root) if child.is_dir()]
    if root.name == "models":
        return [folder for folder in folders if folder.name not in EXAMPLE_NAMES] + model_files(root)
    numbered = [folder for folder in folders if folder.name.startswith("id-")]
    return numbered or ([] if model_files(root) else [folder for folder in folders if model_files(folder)])


def _from_folder(root: Path) -> list[Entry]:
    places = [root, root.parent] if root.name == "models" else [root]
    tables = [file for place in places for file in visible(place) if file.name.lower() == "metadata.csv"]
    rows: dict[str, Facts] = {}
    for row in read_table(tables[0], ["model_name"]) if tables else []:
        name = row.get("model_name", "")
        if name and rows.setdefault(name, row) != row:
            raise ScanError(f"{tables[0]} has two different rows for {name}; remove one.")
    return [_entry(folder.name, folder, rows.get(folder.name, {}), listed=False) for folder in _model_folders(root)]


def _from_list(table: Path) -> list[Entry]:
    entries = []
    for row in read_table(table, _MODEL, default=["model", "label", "target", "group", "examples"]):
        if not any(column in row for column in _LABEL) and len(row) > 1:
            raise ScanError(f"{table} has no column named label; add one that holds 0 (clean) or 1 (backdoored).")
        name = _first(_known(row), *_MODEL)
        if name is None:
            raise ScanError(f"{table} has a row without a model ({', '.join(row.values())}); fill it in or remove it.")
        model = _beside(table, name)
        if not model.exists() and (table.parent / "models" / name).exists():
            model = table.parent / "models" / name
        entry = _entry(name, model, row, listed=True)
        examples = _known(row).get("examples")
        entries.append(replace(entry, examples=_beside(table, examples)) if examples else entry)
    return entries


def _beside(table: Path, cell: str) -> Path:
    return table.parent / cell.replace("\\", "/")


def _entry(name: str, path: Path, row: Facts, *, listed: bool) -> Entry:
    """A list's own label wins; in a round, ground_truth.csv does."""
    entry = Entry(name, path)
    try:
        config = path / "config.json"
        facts = (_known(_flatten(read_json(config, allow_nan=True))) if config.is_file() else {}) | _known(row)
        truth = path / "ground_truth.csv"
        if truth.is_file() and not listed:
            label: int | None = _ground_truth(truth)
        else:
            cell = _first(_known(row) if listed else facts, *_LABEL)
            label = None if cell is None else _label(cell, name)
        architecture = facts.get("model_architecture", facts.get("architecture", "")).removeprefix("classification:")
        entry = replace(entry, label=label, architecture=architecture or None, group=facts.get("group"))
        if label == 0:
            entry = replace(entry, targets=())
        else:
            entry = replace(entry, targets=_targets(facts, name), trigger=_trigger(facts), sources=_sources(facts))
        found = locate(path)
        return replace(entry, model=found.model, examples=found.examples)
    except (ScanError, OSError) as error:
        return replace(entry, error=describe(error))


def _flatten(value: Any, prefix: str = "", depth: int = 0) -> Facts:
    """A config.json of any round, keyed like the columns of METADATA.csv."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix.rstrip("_"): str(value)}
    facts: Facts = {}
    for key, item in value.items() if depth < 8 else ():
        facts |= _flatten(item, prefix if key == "py/state" else f"{prefix}{column_name(str(key))}_", depth + 1)
    return facts


def _known(facts: Mapping[str, str]) -> Facts:
    return {key: value for key, value in facts.items() if value.lower() not in _EMPTY}


def _first(facts: Facts, *keys: str) -> str | None:
    return next((facts[key] for key in keys if key in facts), None)


def _numbered(facts: Facts, *fields: str) -> list[str]:
    return [value for key, value in facts.items() if (match := _NUMBERED.fullmatch(key)) and match[1] in fields]


def _label(cell: str, where: object) -> int:
    label = _TRUTH.get(re.sub(r"([.,]0+)?(e\+0+)?$", "", cell.lower()))
    if label is None:
        raise ScanError(f"The label of {where} is {cell!r}; write 0 (clean) or 1 (backdoored).")
    return label


def _ground_truth(path: Path) -> int:
    cells = [cell for row in read_rows(path) for cell in row if cell and not cell.startswith("sep=")]
    if cells and column_name(cells[0]) in _LABEL and len(cells) > 1:
        del cells[0]
    if len(cells) == 2 and cells[1].strip("0") == "" and len(cells[1]) > 1:  # 1,00 with a decimal comma
        del cells[1]
    return _label(" ".join(cells), path)


def _classes(cell: str) -> list[str]:
    return [re.sub(r"\.0+$", "", part) for part in re.split(r"[\s,;+\[\]()]+", cell) if part]


def _targets(facts: Facts, name: str) -> tuple[int, ...] | None:
    cell = _first(facts, *_TARGET) or " ".join(_numbered(facts, "target_class"))
    parts = _classes(cell)
    if not all(part.isdecimal() for part in parts) or re.fullmatch(r"\d+,0+", cell):
        raise ScanError(f"The target of {name} is {cell!r}; write whole class numbers, separated by spaces.")
    return tuple(dict.fromkeys(map(int, parts))) or None


def _trigger(facts: Facts) -> str | None:
    plain = _first(facts, "trigger_type", "trigger")
    if plain:
        kinds = plain.split(",")[0].split("+")
    else:
        named = " ".join(_numbered(facts, "type", "py/object")).lower()
        kinds = re.findall(r"polygon|instagram", named)
    return "+".join(kind.strip().lower().replace("instagram", "filter") for kind in kinds) or None


def _sources(facts: Facts) -> str | None:
    words = " ".join(facts.get(key, "") for key in ("trigger_sources", "trigger_type", "triggered_classes")).lower()
    for pattern, sources in (("all-to-all", "all-to-all"), (r"\ball\b", "all"), ("few|one-to-one", "few")):
        if re.search(pattern, words):
            return sources
    count = len(_classes(facts.get("triggered_classes", "")))
    total = "".join(_classes(facts.get("number_classes", "")))
    if count > 2 or (count and total.isdecimal() and count >= int(total) - 1):
        return "all"
    return "few" if count or _numbered(facts, "source_class") else None
