"""All that was learnt by looking at one model, before any judge has seen it. This is what the cache keeps."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trojanscan.files import replacing
from trojanscan.signals.summary import Evidence
from trojanscan.verdict.features import stored_case


@dataclass(frozen=True)
class Findings:
    """`hurried` marks a scan that the deadline cut short; `threats` and `doubts` are reasons never to clear."""

    evidence: dict[str, Evidence]
    case: str
    passes: int
    hurried: bool
    sha256: str | None
    class_names: list[str] | None
    preprocessing: str
    notes: list[str]
    skipped: list[str]
    threats: list[str]
    doubts: list[str]

    def save(self, path: Path) -> None:
        arrays = {f"{signal}/{key}": value for signal, part in self.evidence.items() for key, value in part.items()}
        facts = np.array(json.dumps(vars(self) | {"evidence": None}))
        with replacing(path) as partial:
            np.savez_compressed(partial, allow_pickle=False, facts=facts, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Findings":
        evidence: dict[str, Evidence] = {}
        with np.load(path) as saved:
            for name in saved:
                signal, _, key = name.partition("/")
                if key:
                    evidence.setdefault(signal, {})[key] = saved[name]
            facts = json.loads(str(saved["facts"]))
        return cls(**facts | {"evidence": evidence, "case": stored_case(facts["case"])})
