"""Dispatch modes that watch a network run. They see eager, TorchScript and converted ONNX models alike."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trojanscan.loading import limits

_SQUASHES = frozenset({"_softmax", "softmax", "_log_softmax", "log_softmax", "sigmoid"})
_GROWS = re.compile(r"upsample|pad|repeat|^(zeros|ones|full|empty|arange|eye|randn?|linspace)$|^new_")


class _Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch's compiler, which takes as long as importing torch


class SquashTap(_Watcher):
    """Keeps what went into the last softmax, log-softmax or sigmoid, and what came out."""

    before: Tensor | None = None
    after: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _SQUASHES:
            self.before, self.after = args[0], result
        return result


class Guard(_Watcher):
    """Stops a forward pass that outgrows the limits, and notes the smallest map that a spatial convolution makes."""

    def __init__(self) -> None:
        super().__init__()
        self.smallest_map = limits.INPUT_SIDE
        self.refusal: limits.LimitError | None = None  # TorchScript passes on an error's text but not its class
        self._operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self._operations += 1
        self._check(self._operations, limits.OPERATIONS, "The number of operations in a forward pass")
        if _GROWS.search(name) or _has_wide_window(name, args):
            self._check_size(_rehearse(func, args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        self._check_size(result)
        if "conv" in name and isinstance(result, Tensor) and result.ndim == 4 and args[1].shape[-1] > 1:
            self.smallest_map = min(self.smallest_map, *result.shape[2:])
        return result

    def _check_size(self, result: Any) -> None:
        for part in result if isinstance(result, tuple) else (result,):
            if isinstance(part, Tensor):
                self._check(part.numel(), limits.ACTIVATION_VALUES, "The number of values in one layer's output")

    def _check(self, value: int, limit: int, what: str) -> None:
        try:
            limits.check(value, limit, what)
        except limits.LimitError as error:
            self.refusal = error
            raise


def _has_wide_window(name: str, args: Any) -> bool:
    sizes = (size for arg in args if isinstance(arg, list) for size in arg if isinstance(size, int))
    return ("conv" in name or "pool" in name) and any(size > 64 for size in sizes)


def _rehearse(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator's result in shape only, or None where torch cannot tell without running it."""
    shapes = [arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args]
    try:
        return func(*shapes, **(kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs))
    except (RuntimeError, NotImplementedError):
        return None
