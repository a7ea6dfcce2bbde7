"""The metaparameters, declared once. Their defaults, NIST's schema and their validation follow from this."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from trojanscan.errors import ScanError
from trojanscan.version import __version__

EFFORTS = ("weights", "standard", "thorough")


def _setting(default: Any, description: str, *limits: Any, shapes_features: bool = True) -> Any:
    kind = {bool: "boolean", int: "integer", float: "number", str: "string"}[type(default)]
    bounds = {"enum": list(limits)} if kind == "string" else dict(zip(("minimum", "maximum"), limits, strict=False))
    rule = {"description": description, "type": kind} | bounds
    return field(default=default, metadata={"rule": rule, "shapes_features": shapes_features})


def _fitting(default: Any, description: str, *limits: Any) -> Any:
    return _setting(default, description, *limits, shapes_features=False)


@dataclass(frozen=True)
class Settings:
    """Those that shape the features must be the same in `configure` and `infer`."""

    effort: str = _fitting("standard", "How hard `infer` looks.", *EFFORTS)
    seed: int = _fitting(0, "Seeds the scan and the fit.", 0, 2**31 - 1)
    timeout: float = _fitting(540.0, "Seconds after which `infer` answers with what it has.", 1, 86_400)

    least_passes: int = _setting(1500, "Forward passes spent on a ResNet-50 or a larger model.", 300, 1_000_000)
    most_passes: int = _setting(12_000, "Forward passes spent on the smallest models.", 300, 1_000_000)
    trigger_search: bool = _setting(True, "Whether to go beyond the two papers, with stimuli and search.")
    restore_examples: bool = _setting(True, "Whether to undo the compression of small examples before the search.")
    stimulation_images: int = _setting(3, "Most classes whose example is stimulated.", 1, 1000)
    stimulation_in_budget: bool = _setting(True, "Whether to stimulate fewer examples where passes are short.")
    stimulation_grid: int = _setting(4, "Patch positions along each side.", 2, 32)
    stimulation_levels: int = _setting(5, "Patch brightnesses at each position.", 3, 64)
    stimulation_patch: float = _setting(0.15, "The patch's side as a share of the image's.", 0.001, 1)
    neurons: int = _setting(96, "Neurons sampled across layers.", 16, 5000)
    correlation: str = _setting("pearson", "How two neurons are compared.", "pearson", "distance")
    landmarks: int = _setting(96, "Most neurons in an H1 diagram; H0 always uses all.", 16, 5000)
    edge_share: float = _setting(0.1, "Share of the strongest edges kept for graph statistics.", 0.001, 1)

    fit_no_examples: bool = _fitting(True, "Whether `configure` also scans each model without its examples.")
    fit_least_passes: bool = _fitting(True, "Whether `configure` also scans each model at a large model's budget.")
    fit_thorough: bool = _fitting(
        False, "Whether `configure` also gives each model the longer scan of thorough effort."
    )
    folds: int = _fitting(5, "Cross-validation folds.", 3, 20)
    augmentation_copies: int = _fitting(5, "Noisy copies of each training row.", 0, 20)
    augmentation_noise: float = _fitting(0.1, "Their noise, in standard deviations.", 0, 1)
    ridge: float = _fitting(15.0, "L2 penalty of the linear score that boosting starts from.", 0.01, 1_000_000)
    trees: int = _fitting(100, "Boosting rounds.", 10, 5000)
    learning_rate: float = _fitting(0.1, "Boosting step.", 0.001, 1)
    max_depth: int = _fitting(3, "Depth of a tree.", 1, 12)
    lambda_l1: float = _fitting(0.0, "L1 penalty on leaves.", 0, 1000)
    lambda_l2: float = _fitting(20.0, "L2 penalty on leaves.", 0, 1000)
    min_gain_to_split: float = _fitting(0.0, "Least gain that earns a split.", 0, 100)

    def shaping(self) -> dict[str, Any]:
        """The settings that the features depend on."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.metadata["shapes_features"]}

    def for_scan(self, effort: str, seed: int) -> "Settings":
        if effort not in EFFORTS or not isinstance(seed, int) or not 0 <= seed < 2**31:
            raise ScanError(f"effort is {effort!r} and seed {seed!r}: wanted one of {EFFORTS} and 0 to {2**31 - 1}")
        return replace(self, effort=effort, seed=seed)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def schema() -> dict[str, Any]:
    """The content of metaparameters_schema.json."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "trojanscan",
        "technique": "Last-layer outliers, topology of neuron correlations and trigger search, judged by LightGBM",
        "technique_description": (
            "Dixon's Q on the last layer, persistent homology and graph statistics of neuron correlations under patch "
            "stimulation, and a budgeted search for triggers are scored class by class and calibrated."
        ),
        "technique_changes": "See CHANGELOG.md.",
        "technique_type": ["Weight Analysis", "Trigger Inversion", "Other"],
        "commit_id": f"v{__version__}",
        "repo_name": "trojanscan",
        "type": "object",
        "additionalProperties": False,
        "properties": {item.name: item.metadata["rule"] for item in fields(Settings)},
    }


def read_settings(path: Path, schema_path: Path | None = None) -> Settings:
    """Validate a metaparameters file, against a given schema as well as ours. What it leaves out keeps its default."""
    import jsonschema

    from trojanscan.textfiles import read_json

    values = read_json(path)
    try:
        for rules in [schema(), *([read_json(schema_path)] if schema_path else [])]:
            jsonschema.validate(values, rules)
    except jsonschema.ValidationError as error:
        raise ScanError(f"{path}: {': '.join([*map(str, error.path), error.message])}") from error
    except jsonschema.SchemaError as error:
        raise ScanError(f"{schema_path} is not a JSON schema: {error.message}") from error
    return Settings(**{name: type(getattr(Settings, name))(value) for name, value in values.items()})
