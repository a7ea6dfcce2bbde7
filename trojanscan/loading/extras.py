"""Libraries that only some formats need."""

import importlib
from types import ModuleType

from trojanscan.errors import ScanError


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ScanError(f"This model needs {module} ({error}); run: pip install 'trojanscan[{extra}]'") from error
