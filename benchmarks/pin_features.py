"""Rewrites tests/pinned_features.json. Run it only for a new demo model, a new feature or a new FEATURE_VERSION."""

import json
from pathlib import Path

import trojanscan
from trojanscan.verdict.features import FEATURE_VERSION

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    pinned: dict[str, object] = {"feature_version": FEATURE_VERSION}
    for name in ("clean", "backdoored"):
        features = trojanscan.scan(ROOT / "demo" / name).features
        pinned[name] = {key: round(value, 4) if value == value else None for key, value in features.items()}
    (ROOT / "tests" / "pinned_features.json").write_text(json.dumps(pinned, indent=0) + "\n")
