"""JSON and CSV files, as editors, Windows and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from trojanscan.errors import ScanError

MAX_TEXT_BYTES = 64 << 20
_DELIMITERS = ",;\t|"


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, with or without a byte-order mark."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ScanError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text; check the path.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ScanError(f"Cannot read {path}: {error.strerror}; check the path.") from error
    except UnicodeDecodeError as error:
        raise ScanError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').") from error
    if "\0" in text:
        raise ScanError(f"{path} holds NUL characters, as UTF-16 does; save it as UTF-8.")
    return text


def _not_a_number(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")


def read_json(path: Path, *, allow_nan: bool = False) -> Any:
    """The value in a JSON file. NaN passes any range check, so it is refused unless the file is a program's record."""
    try:
        return json.loads(read_text(path), parse_constant=float if allow_nan else _not_a_number)
    except (ValueError, RecursionError) as error:
        raise ScanError(f"{path} is not valid JSON ({error}); correct it.") from error


def read_rows(path: Path) -> list[list[str]]:
    """The non-empty rows of a CSV file with trimmed cells, split on the delimiter that most lines hold."""
    text = read_text(path)
    lines = re.sub(r'"[^"]*"', "", text).splitlines()
    delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in line for line in lines))
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise ScanError(f"{path}, line {reader.line_num}, is not valid CSV ({error}); correct it.") from error
    return [row for row in rows if any(row)]


def column_name(cell: str) -> str:
    """A heading in one spelling: `Model Name` becomes `model_name`."""
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())


def read_table(path: Path, keys: Collection[str], default: list[str] | None = None) -> list[dict[str, str]]:
    """The rows of a CSV file by column name.

    The header is the first row that names one of `keys`; titles above it are passed over.
    A file without one has the `default` columns.
    """
    rows = read_rows(path)
    names = [[column_name(cell) for cell in row] for row in rows]
    headers = [index for index, row in enumerate(names) if any(name in keys for name in row)]
    if headers:
        start = next((index for index in headers if sum(map(bool, names[index])) > 1), headers[0])
        header = names[start]
        rows = [row for row, named in zip(rows[start:], names[start:], strict=True) if named != header]
    elif default:
        header = default
    else:
        raise ScanError(f"{path} has no column named {' or '.join(keys)}; add a header row.")
    for name in filter(None, header):
        if header.count(name) > 1:
            raise ScanError(f"{path} has two columns named {name}; remove one.")
    for row in rows:
        if any(row[len(header) :]):
            raise ScanError(f"{path}: the row of {row[0]!r} has more cells than the header; quote cells with commas.")
    return [dict(zip(header, row, strict=False)) for row in rows]
