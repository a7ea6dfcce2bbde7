"""Image files and folders of them."""

import re
import warnings
from pathlib import Path

from PIL import Image, ImageOps

from trojanscan.errors import ScanError, describe
from trojanscan.loading import limits
from trojanscan.textfiles import read_json

_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".ppm", ".pgm"})
_DECODERS = ("PNG", "JPEG", "WEBP", "BMP", "PPM")
_NIST_NAME = re.compile(r"class_(\d+)_example_\d+", re.IGNORECASE)
_POISONED_NAME = re.compile(r"class_\d+_trigger_\d+_example_\d+", re.IGNORECASE)
_POISONED_FOLDER = re.compile(r"poisoned[-_]example", re.IGNORECASE)
_NUMBERED_FOLDER = re.compile(r"(?:class[-_ ]?)?(\d{1,9})", re.IGNORECASE)


def visible(folder: Path) -> list[Path]:
    """A folder's entries in natural order, without those that operating systems and notebooks leave behind."""
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX", "__pycache__"))]
    except OSError as error:
        raise ScanError(f"Cannot list {folder}: {error.strerror}; check the path.") from error
    return sorted(entries, key=lambda entry: (re.sub(r"\d+", lambda run: run[0].zfill(20), entry.name), entry.name))


def read_image(path: Path) -> Image.Image:
    """An image as a viewer shows it, in 8-bit RGB or L. Transparent parts are laid on white."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_DECODERS) as opened:
            limits.check(opened.width * opened.height, limits.IMAGE_PIXELS, f"The number of pixels in {path}")
            image = ImageOps.exif_transpose(opened)
    except Image.DecompressionBombError as error:
        raise limits.LimitError(f"{path} is over the limit of {limits.IMAGE_PIXELS:,} pixels; shrink it.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ScanError(f"{path} is not a readable image ({describe(error)}); replace or remove it.") from error
    if image.mode.startswith("I"):
        return image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    mode = "L" if image.mode in ("1", "L", "LA", "F") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def list_labelled(folder: Path) -> tuple[list[Path], list[int] | None, list[str] | None]:
    """A folder's images, their labels if all have one, and the class names if folders give them.

    Folders named by numbers give those numbers; other names are numbered in sorted order, as ImageFolder does.
    """
    entries = visible(folder)
    files = _images(entries)
    classes = {
        entry.name: found
        for entry in entries
        if entry.suffix.lower() not in _SUFFIXES and entry.is_dir() and not _POISONED_FOLDER.match(entry.name)
        if (found := _images_below(entry))
    }
    if len(classes) == 1 and not files and not _NUMBERED_FOLDER.fullmatch(only := next(iter(classes))):
        inner = list_labelled(folder / only)  # an archive unpacked into a folder of its own
        if inner[1] is not None:
            return inner
    if not classes or (len(classes) == 1 and files):
        return _list_flat(files, {entry.name for entry in entries})
    numbers = {name: int(match[1]) for name in classes if (match := _NUMBERED_FOLDER.fullmatch(name))}
    names = None if len(numbers) == len(classes) else sorted(classes)
    if names:
        numbers = {name: index for index, name in enumerate(names)}
    labels = [numbers[name] for name, found in classes.items() for _ in found]
    return [file for found in classes.values() for file in found], labels, names


def _images(entries: list[Path]) -> list[Path]:
    return [entry for entry in entries if entry.suffix.lower() in _SUFFIXES and not _POISONED_NAME.match(entry.name)]


def _images_below(folder: Path) -> list[Path]:
    entries = visible(folder)
    return _images(entries) or [file for entry in entries if entry.is_dir() for file in _images(visible(entry))]


def _list_flat(files: list[Path], beside: set[str]) -> tuple[list[Path], list[int] | None, None]:
    labels = {}
    for file in files:
        if match := _NIST_NAME.match(file.name):
            labels[file] = int(match[1])
        elif f"{file.stem}.json" in beside and isinstance(label := read_json(file.with_suffix(".json")), int):
            labels[file] = label
    if 2 * len(labels) > len(files):  # the few others are strays, such as a picture of the trigger
        return list(labels), list(labels.values()), None
    return files, None, None
