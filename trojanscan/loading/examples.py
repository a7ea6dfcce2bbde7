"""Clean examples from a folder, an .npz file or tensors."""

import hashlib
import zipfile
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trojanscan.errors import ScanError, describe
from trojanscan.loading import limits, sampling
from trojanscan.loading.formats import open_archive
from trojanscan.loading.images import list_labelled, read_image

_IMAGE_KEYS = ("images", "x", "data", "x_test", "inputs", "arr_0")
_LABEL_KEYS = ("labels", "y", "targets", "y_test", "arr_1")


@dataclass(frozen=True)
class Examples:
    """Images as the classifier takes them, ordered so that any first few are spread over the classes."""

    images: Tensor
    labels: Tensor  # the model's own predictions if not `labelled`
    labelled: bool
    accuracy: float | None


@dataclass(frozen=True)
class Pictures:
    """Decoded examples at their own sizes: CHW, as uint8 or as floats in [0, 1]."""

    pixels: list[Tensor]
    labels: list[int] | None
    names: list[str] | None = None  # of class folders, in the order of their labels
    folders: dict[int, str] = field(default_factory=dict)  # how each label's folder is spelt
    nist_names: bool = False  # class_C_example_N.png, as in rounds 1 to 4
    round_one: bool = False  # laid out like round 1, whose models take BGR


def read_examples(source: Path | Tensor | tuple[Tensor, Tensor], longest: int) -> Pictures | None:
    """A sample of the examples, or None if there are none. Images larger than `longest` are shrunk on the way."""
    if not isinstance(source, Path):
        images, labels = source if isinstance(source, tuple | list) and len(source) == 2 else (source, None)
        return _from_arrays(_array(images), None if labels is None else _array(labels), "The examples")
    if source.is_dir():
        return _from_folder(source, longest)
    return _from_npz(source) if source.exists() else None


def _array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def _from_folder(folder: Path, longest: int) -> Pictures | None:
    files, labels, names = list_labelled(folder)
    if not files:
        return None
    chosen = sampling.choose_files(files, labels)
    pixels = [_decode(files[index], longest) for index in chosen]
    nist = labels is not None and files[0].name.lower().startswith("class_")
    round_one = nist and pixels[0].shape == (3, 224, 224) and (folder.name == "example_data" or len(files) == 500)
    folders = {label: file.parent.name for file, label in zip(files, labels or [], strict=False)}
    folders = folders if len(set(folders.values())) > 1 else {}
    pixels, kept = _interleave(pixels, labels and [labels[index] for index in chosen])
    return Pictures(pixels, kept, names, folders, nist, round_one)


def _decode(file: Path, longest: int) -> Tensor:
    image = read_image(file)
    image.thumbnail((longest, longest), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def _from_npz(path: Path) -> Pictures | None:
    try:
        with path.open("rb") as file:
            open_archive(file, path.name, limits.STREAM_BYTES)
            file.seek(0)
            arrays = np.load(file, allow_pickle=False)
            keys = {key.lower(): key for key in arrays.files}
            images, labels = (
                next((arrays[keys[key]] for key in wanted if key in keys), None)
                for wanted in (_IMAGE_KEYS, _LABEL_KEYS)
            )
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise ScanError(f"Cannot read {path} as examples ({describe(error)}); give a folder or an .npz.") from error
    if images is None:
        raise ScanError(f"{path} has no array named images; save it with np.savez(images=..., labels=...).")
    return _from_arrays(images, labels, f"The examples in {path.name}")


def _from_arrays(images: np.ndarray, labels: np.ndarray | None, what: str) -> Pictures | None:
    if images.ndim and not len(images):
        return None
    if images.ndim == 3:
        images = images[:, None]
    if images.ndim == 4 and images.shape[1] not in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.size or images.dtype.kind not in "uif":
        raise ScanError(f"{what} are not a batch of images; give numbers as NCHW or NHWC with 1 or 3 channels.")
    limits.check(images.shape[2] * images.shape[3], limits.IMAGE_PIXELS, "The number of pixels in an example")
    numbers = None if labels is None else _class_numbers(labels, len(images), what)
    chosen = sampling.choose(len(images), numbers, lambda index: images[index].tobytes())
    sample = torch.from_numpy(images[chosen].astype(np.float32))
    low, high = float(sample.min()), float(sample.max())
    if images.dtype == np.uint8 or (low >= 0 and 16 < high <= 255):
        sample /= 255
    elif not (low >= -1e-3 and high <= 1.001):
        raise ScanError(f"{what} run from {low:.3g} to {high:.3g}; give pixels in [0, 1] or 0-255, not normalised.")
    return Pictures(*_interleave(list(sample.clamp(0, 1)), numbers and [numbers[index] for index in chosen]))


def _class_numbers(labels: np.ndarray, count: int, what: str) -> list[int]:
    if labels.ndim == 2 and labels.dtype.kind in "uifb" and labels.size:  # a column, or one-hot rows
        labels = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
    if labels.shape != (count,) or labels.dtype.kind not in "uifb" or not ((labels >= 0) & (labels % 1 == 0)).all():
        raise ScanError(f"{what} have labels that are not {count} class numbers; give one number from 0 up for each.")
    return [int(label) for label in labels]


def as_float(pixels: Tensor) -> Tensor:
    """A picture in [0, 1]."""
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def _interleave(pixels: list[Tensor], labels: list[int] | None) -> tuple[list[Tensor], list[int] | None]:
    """One of each class in turn. Classes go in the order of their content, so that renumbering them changes nothing."""

    def content(group: list[int]) -> bytes:
        return hashlib.sha256((as_float(pixels[group[0]]) * 255).round().byte().numpy().tobytes()).digest()

    groups = sorted(sampling.by_class(labels or range(len(pixels))), key=content)
    order = [index for turn in zip_longest(*groups) for index in turn if index is not None]
    return [pixels[index] for index in order], labels and [labels[index] for index in order]
