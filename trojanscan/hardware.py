"""Which device runs the networks, and at what precision."""

import torch

from trojanscan.errors import ScanError


def choose_device(asked: str | None) -> str:
    """The device that was asked for, checked; otherwise CUDA when there is one."""
    if asked is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.ones(1, device=asked).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ScanError(f"device {asked!r} cannot be used here: try --device cpu") from error
    return asked


def has_bfloat16(device: str) -> bool:
    """Whether the hardware computes in bfloat16. Emulated, it is several times slower than float32."""
    if torch.device(device).type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()
