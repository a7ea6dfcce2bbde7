"""Learned parameters on disk: a named judge for each case, as LightGBM text and JSON.

Every file but the manifest is named after its content, and the manifest is replaced last, so a reader finds the old
bundle or the new one whenever a fit is interrupted.
"""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trojanscan.errors import ScanError
from trojanscan.files import replacing, shipped, write_text
from trojanscan.settings import Settings
from trojanscan.verdict.features import FEATURE_VERSION
from trojanscan.verdict.judge import Calibration, Judge, Scorer
from trojanscan.verdict.table import Labelled, read_table, table_bytes

FORMAT_VERSION = 3
MANIFEST = "bundle.json"
VECTORS = ("mean", "deviation", "weights")
PART = re.compile(r"(trees|features|table)-([0-9a-f]{12})\.(txt|json|npz)")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


@dataclass(frozen=True)
class Bundle:
    """A detector's folder. Trees are read only for the case that a scan needs."""

    folder: Path
    manifest: dict[str, Any]
    name: str

    @classmethod
    def open(cls, folder: Path | None = None) -> "Bundle":
        folder = (folder or shipped("learned_parameters")).resolve()
        try:
            content = (folder / MANIFEST).read_bytes()
            manifest = json.loads(content)
            versions = manifest["format_version"], manifest["feature_version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ScanError(
                f"{folder} has no readable {MANIFEST}: give a folder made by `train` or `configure`"
            ) from error
        if versions[0] not in range(1, FORMAT_VERSION + 1) or versions[1] != FEATURE_VERSION:
            raise ScanError(
                f"{folder} has format {versions[0]} and features {versions[1]}, but this release reads formats up to "
                f"{FORMAT_VERSION} and features {FEATURE_VERSION}: use the release that made it, or fit it again"
            )
        return cls(folder, manifest, _digest(content))

    @property
    def settings(self) -> Settings:
        return replace(Settings(), **self.manifest["settings"])

    def check(self, settings: Settings) -> None:
        for name, fitted in self.settings.shaping().items():
            if (given := getattr(settings, name)) != fitted:
                raise ScanError(
                    f"{name} is {given}, but {self.folder} was fitted with {fitted}: use the metaparameters.json "
                    "that it was fitted with, or run `configure` with the new one"
                )

    def _part(self, name: str) -> Path:
        path, named = self.folder / name, PART.fullmatch(name)
        if not named or not path.is_file() or _digest(path.read_bytes()) != named[2]:
            raise ScanError(f"{path} is missing or damaged: copy the whole detector folder again, unchanged")
        return path

    def _scorer(self, parts: dict[str, str]) -> Scorer:
        import lightgbm

        features = json.loads(self._part(parts["features"]).read_bytes())
        booster = lightgbm.Booster(model_str=self._part(parts["trees"]).read_text())
        mean, deviation, weights = (np.array(features[name]) for name in VECTORS)
        if self.manifest["format_version"] == 1:  # its linear score has no bends
            weights = np.pad(weights, (0, len(weights)))
        return Scorer(booster, features["names"], mean, deviation, weights, features["bias"], features["importances"])

    def has(self, case: str) -> bool:
        return case in self.manifest["judges"]

    def judge(self, case: str) -> Judge:
        saved = self.manifest["judges"][case]
        scorers = {role: self._scorer(saved[role]) for role in ("suspects", "model")}
        calibration = Calibration(**saved["calibration"])
        if self.manifest["format_version"] < 3:  # it has no weight for the permutation
            calibration = replace(calibration, weights=(*calibration.weights, 0.0))
        return Judge(**saved | scorers | {"calibration": calibration})

    def table(self) -> list[Labelled]:
        return read_table(self._part(self.manifest["table"]))

    def was_fitted_on(self, sha256: str | None) -> bool:
        return sha256 is not None and sha256[:16] in self.manifest["fitted_on"]


def write_bundle(
    folder: Path, judges: dict[str, Judge], table: list[Labelled], settings: Settings, validation: dict[str, Any]
) -> None:
    written = set()

    def part(kind: str, suffix: str, content: bytes) -> str:
        written.add(name := f"{kind}-{_digest(content)}.{suffix}")
        with replacing(folder / name) as partial:
            partial.write_bytes(content)
        return name

    def parts_of(scorer: Scorer) -> dict[str, str]:
        features = {"names": scorer.names, "bias": scorer.bias} | {
            name: getattr(scorer, name).tolist() for name in VECTORS
        }
        return {
            "trees": part("trees", "txt", scorer.booster.model_to_string().encode()),
            "features": part("features", "json", json.dumps(features | {"importances": scorer.importances}).encode()),
        }

    manifest = {
        "format_version": FORMAT_VERSION,
        "feature_version": FEATURE_VERSION,
        "settings": asdict(settings),
        "validation": validation,
        "table": part("table", "npz", table_bytes(table)),
        "judges": {
            case: vars(judge)
            | {"suspects": parts_of(judge.suspects), "model": parts_of(judge.model)}
            | {"calibration": asdict(judge.calibration)}
            for case, judge in judges.items()
        },
        "fitted_on": sorted({scan.sha256[:16] for scan in table}),
    }
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items())
    write_text(folder / MANIFEST, f"{{\n{lines}\n}}\n")
    write_text(folder / "metaparameters.json", settings.to_json())
    for path in folder.iterdir():
        if PART.fullmatch(path.name) and path.name not in written:
            path.unlink()
