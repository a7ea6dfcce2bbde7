"""`trojanscan.scan`."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from trojanscan.errors import ScanError, describe
from trojanscan.loading.options import LoadOptions
from trojanscan.scanning import Request, run_scan
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.result import NOT_SCANNED, Verdict


def scan(
    path_or_module: Any,
    examples: Any = None,
    *,
    effort: str = "standard",
    detector: str | os.PathLike[str] | None = None,
    device: str | None = None,
    seed: int = 0,
    timeout: float | None = None,
    progress: bool = False,
    **options: Any,
) -> Verdict:
    """Scan a model file, a model's folder or a torch module, which is left unchanged.

    `examples` is a folder, an .npz, a tensor of NCHW pixels in [0, 1], or such a tensor and its labels. `options` are
    those of `trojanscan.load`. A model that cannot be scanned gives `not-scanned`; wrong settings raise ScanError.
    """
    if unknown := options.keys() - {option.name for option in fields(LoadOptions)}:
        raise TypeError(f"scan() got an unexpected keyword argument {min(unknown)!r}")
    if timeout is not None and not timeout > 0:
        raise ScanError(f"timeout is {timeout}: give a number of seconds above 0")
    bundle = Bundle.open(None if detector is None else Path(detector))
    is_path = isinstance(path_or_module, str | os.PathLike)
    request = Request(
        source=Path(path_or_module) if is_path else path_or_module,
        settings=bundle.settings.for_scan(effort, seed),
        examples=existing(Path(examples)) if isinstance(examples, str | os.PathLike) else examples,
        options=LoadOptions(**options),
        detector=bundle.folder,
        device=device,
        timeout=timeout,
        exhibits=True,
        progress=progress,
        name=str(path_or_module) if is_path else f"<{type(path_or_module).__name__}>",
    )
    try:
        return run_scan(request)
    except (ScanError, OSError, RuntimeError) as error:
        return Verdict(request.name, NOT_SCANNED, error=describe(error))


def existing(examples: Path) -> Path:
    """A mistyped path must not turn into a scan without examples."""
    if not examples.exists():
        raise ScanError(f"the examples {examples} do not exist: check the path")
    return examples.resolve()
