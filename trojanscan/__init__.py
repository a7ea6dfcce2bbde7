"""Finds backdoors in image classifiers. The public names load on first use, so that `--help` never waits for torch."""

import importlib
from typing import TYPE_CHECKING, Any

from trojanscan.errors import ScanError
from trojanscan.version import __version__

if TYPE_CHECKING:
    from trojanscan.api import scan
    from trojanscan.loading.subject import load
    from trojanscan.report.page import write_report
    from trojanscan.verdict.result import Verdict
    from trojanscan.verdict.trigger import Trigger

__all__ = ["ScanError", "Trigger", "Verdict", "__version__", "load", "scan", "write_report"]
_HOMES = {
    "scan": "api",
    "load": "loading.subject",
    "write_report": "report.page",
    "Verdict": "verdict.result",
    "Trigger": "verdict.trigger",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trojanscan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trojanscan.{_HOMES[name]}"), name)
