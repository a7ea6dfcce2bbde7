"""The detector that NIST's layout expects: `infer` and `configure`, over the trojanscan package."""

import csv
import io
import sys
from pathlib import Path

from trojanscan.errors import ScanError
from trojanscan.files import shipped, write_text
from trojanscan.report.text import training_text, verdict_text
from trojanscan.rounds.batch import scan_all
from trojanscan.rounds.configuring import configure
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import read_round
from trojanscan.scanning import Request
from trojanscan.settings import read_settings


class Detector:
    """Validates its settings before any work. Paths that are not given are the project's own."""

    def __init__(
        self, metaparameters: Path | None = None, learned_parameters: Path | None = None, schema: Path | None = None
    ) -> None:
        self.learned_parameters = (learned_parameters or shipped("learned_parameters")).resolve()
        self.settings = read_settings(metaparameters or shipped("metaparameters.json"), schema)

    def infer(self, model: Path, result: Path, examples: Path | None = None, features: Path | None = None) -> float:
        """Write the probability that the model is poisoned."""
        request = Request(
            source=model.absolute(),
            settings=self.settings,
            # Some harness versions name a folder that is not there, while the examples lie beside the model.
            examples=examples.resolve() if examples and examples.exists() else None,
            detector=self.learned_parameters,
            timeout=self.settings.timeout,
            name=str(model),
        )
        [(_, verdict)] = scan_all([request], Executor())
        if verdict.probability is None:
            raise ScanError(verdict.error)
        print(verdict_text(verdict), file=sys.stderr)
        if features:
            csv.writer(table := io.StringIO(), lineterminator="\n").writerows(
                [verdict.features, ("" if value != value else value for value in verdict.features.values())]
            )
            write_text(features, table.getvalue())
        # One number cannot carry a warning, so a scan that has one never reads as clean.
        probability = max(verdict.probability, 0.5) if verdict.warnings else verdict.probability
        write_text(result, f"{probability}\n")
        return probability

    def configure(self, models: Path, scratch: Path, automatic: bool = False) -> None:
        """Fit on a folder of labelled models, and replace the learned parameters."""
        template = Request(None, self.settings, cache=scratch.resolve() / "evidence")
        print(training_text(configure(read_round(models), self.learned_parameters, template, Executor(), automatic)))
