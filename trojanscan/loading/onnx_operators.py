"""The ONNX operators that image classifiers use, as differentiable torch functions.

Each takes the node's attributes, then its inputs. Values that moved from attributes to inputs between operator
sets are accepted in either place.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trojanscan.loading.network import UnrunnableError

Attributes = dict[str, Any]  # with the model's operator set under "opset"

ADVICE = "give the PyTorch model or a TorchScript export"
# Every float type is computed in float32.
_TYPES = dict.fromkeys((1, 10, 11, 16), torch.float32) | {6: torch.int32, 7: torch.int64, 9: torch.bool}


def _unsupported(what: str) -> UnrunnableError:
    return UnrunnableError(f"it uses ONNX's {what}, which is not supported; {ADVICE}")


def _either(a: Attributes, name: str, given: Tensor | None, default: Any = None) -> Any:
    return a.get(name, default) if given is None else given.tolist()


def _margins(a: Attributes, x: Tensor, kernel: list[int]) -> tuple[list[int], list[int]]:
    """The padding before and after each spatial axis."""
    rank, mode = len(kernel), a.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        pads = a.get("pads", [0] * 2 * rank)
        return pads[:rank], pads[rank:]
    axes = zip(x.shape[2:], kernel, a.get("strides", [1] * rank), a.get("dilations", [1] * rank), strict=True)
    totals = [max(0, (-(-side // step) - 1) * step + (width - 1) * gap + 1 - side) for side, width, step, gap in axes]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def _padded(x: Tensor, before: list[int], after: list[int], mode: str = "constant", value: Any = None) -> Tensor:
    return F.pad(x, [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair], mode, value)


def _conv(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    before, after = _margins(a, x, list(weight.shape[2:]))
    if before != after:
        x, before = _padded(x, before, after), [0] * len(before)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[weight.ndim - 3]
    return convolve(x, weight, bias, a.get("strides", 1), before, a.get("dilations", 1), a.get("group", 1))


def _max_pool(a: Attributes, x: Tensor) -> Tensor:
    kernel = a["kernel_shape"]
    before, after = _margins(a, x, kernel)
    if before != after or any(2 * side > width for side, width in zip(before, kernel, strict=True)):
        x, before = _padded(x, before, after, value=-math.inf), [0] * len(before)
    pool = (F.max_pool1d, F.max_pool2d)[len(kernel) - 1]
    return pool(x, kernel, a.get("strides", 1), before, a.get("dilations", 1), ceil_mode=bool(a.get("ceil_mode")))


def _average_pool(a: Attributes, x: Tensor) -> Tensor:
    kernel, with_padding = a["kernel_shape"], bool(a.get("count_include_pad"))
    if set(a.get("dilations", [1])) != {1}:
        raise _unsupported("dilated AveragePool")
    before, after = _margins(a, x, kernel)
    function = (F.avg_pool1d, F.avg_pool2d)[len(kernel) - 1]
    pool = partial(function, kernel_size=kernel, stride=a.get("strides", 1), ceil_mode=bool(a.get("ceil_mode")))
    if before == after and all(2 * side <= width for side, width in zip(before, kernel, strict=True)):
        return pool(x, padding=before, count_include_pad=with_padding)
    mean = pool(_padded(x, before, after))
    return mean if with_padding else mean / pool(_padded(torch.ones_like(x[:1, :1]), before, after))


def _gemm(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, weight = x.T if a.get("transA") else x, weight if a.get("transB") else weight.T
    if a.get("alpha", 1) == a.get("beta", 1) == 1:
        return F.linear(x, weight, bias)
    return a.get("alpha", 1) * F.linear(x, weight) + (0 if bias is None else a.get("beta", 1) * bias)


def _batch_norm(a: Attributes, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    if a.get("training_mode"):
        raise UnrunnableError("it was exported in training mode; export it after model.eval()")
    return F.batch_norm(x, mean, variance, scale, bias, eps=a.get("epsilon", 1e-5))


def _layer_norm(a: Attributes, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    shape = x.shape[a.get("axis", -1) :]
    bias = None if bias is None else bias.expand(shape)
    return F.layer_norm(x, shape, scale.expand(shape), bias, a.get("epsilon", 1e-5))


def _lrn(a: Attributes, x: Tensor) -> Tensor:
    if a["size"] % 2 == 0:
        raise _unsupported("LRN of even size")
    return F.local_response_norm(x, a["size"], a.get("alpha", 1e-4), a.get("beta", 0.75), a.get("bias", 1))


def _softmax(function: Callable[..., Tensor], a: Attributes, x: Tensor) -> Tensor:
    if a["opset"] >= 13:
        return function(x, a.get("axis", -1))
    return function(x.flatten(a.get("axis", 1)), -1).reshape(x.shape)


def _reduce(function: Callable[..., Tensor], a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    over = _either(a, "axes", axes)
    if not over and a.get("noop_with_empty_axes"):
        return x
    return function(x, dim=over or list(range(x.ndim)), keepdim=bool(a.get("keepdims", 1)))


def _reshape(a: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    sides = [
        x.shape[axis] if side == 0 and not a.get("allowzero") else side for axis, side in enumerate(shape.tolist())
    ]
    return x.reshape(sides)


def _flatten(a: Attributes, x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[: a.get("axis", 1)]), -1)


def _squeeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    over = _either(a, "axes", axes)
    return x.squeeze() if over is None else x.squeeze(over)


def _unsqueeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    new = _either(a, "axes", None if axes is None else axes.flatten())
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(new)) for axis in new), x)


def _slice(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (
        _either(a, name, value) for name, value in zip(names, (*given, *[None] * 4), strict=False)
    )
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        kept = range(x.shape[axis])[start:end:step]
        if step > 0:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(kept.start, kept.stop, step),)]
        else:
            x = x.index_select(axis, torch.arange(kept.start, kept.stop, step, device=x.device))
    return x


def _gather(a: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    return x[(slice(None),) * (a.get("axis", 0) % x.ndim) + (indices.long(),)]


def _split(a: Attributes, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = a.get("axis", 0)
    return x.split(_either(a, "split", sizes, -(-x.shape[axis] // a["outputs"])), axis)


def _pad(a: Attributes, x: Tensor, pads: Any = None, value: Any = None, axes: Any = None) -> Tensor:
    amounts, over = _either(a, "pads", pads), _either(a, "axes", axes, range(x.ndim))
    before, after = [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(over):
        before[axis], after[axis] = amounts[index], amounts[index + len(over)]
    mode: str = a.get("mode", "constant")
    if mode == "constant":
        return _padded(x, before, after, value=a.get("value", 0) if value is None else value.item())
    if any(before[:2] + after[:2]):
        raise _unsupported(f"{mode} Pad of the first two axes")
    return _padded(x, before[2:], after[2:], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _resize(a: Attributes, x: Tensor, _region: Any = None, scales: Any = None, sizes: Any = None) -> Tensor:
    mode, grid = a.get("mode", "nearest"), a.get("coordinate_transformation_mode", "half_pixel")
    if mode == "nearest":
        known = (grid, a.get("nearest_mode")) == ("asymmetric", "floor")
    else:
        known = mode == "linear" and grid in ("half_pixel", "pytorch_half_pixel", "align_corners")
    if not known or a["opset"] < 11 or "axes" in a or a.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise _unsupported("Resize with these settings")
    target = {"scale_factor": scales.tolist()[2:]} if sizes is None else {"size": sizes.tolist()[2:]}
    if mode == "nearest":
        return F.interpolate(x, **target)
    corners, antialias = grid == "align_corners", bool(a.get("antialias"))
    return F.interpolate(x, **target, mode="bilinear", align_corners=corners, antialias=antialias)


def _clip(a: Attributes, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    bounds = [a.get(name) if given is None else given.item() for name, given in (("min", low), ("max", high))]
    return x if bounds == [None, None] else x.clamp(*bounds)


def _cast(a: Attributes, x: Tensor) -> Tensor:
    if a["to"] not in _TYPES:
        raise _unsupported(f"Cast to type {a['to']}")
    return x.to(_TYPES[a["to"]])


def _dropout(_: Attributes, x: Tensor, _ratio: Any = None, training: Any = None) -> tuple[Tensor, None]:
    if training:
        raise UnrunnableError("it was exported in training mode; export it after model.eval()")
    return x, None


def _constant_of_shape(a: Attributes, shape: Tensor) -> Tensor:
    return a.get("value", torch.zeros(1)).to(shape.device).reshape(()).expand(shape.tolist())


def _attention(a: Attributes, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    if query.ndim != 4 or a.get("softcap"):
        raise _unsupported("Attention with these settings")
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(a.get("is_causal")), scale=a.get("scale")
    )


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: function(*inputs)


def _folded(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: reduce(function, inputs)


_SAME_NAME = (
    "Abs Add Ceil Cos Erf Exp Floor Log MatMul Mul Neg Pow Reciprocal Relu Round Sigmoid Sign Sin Sqrt Sub Tanh"
)
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "And": torch.logical_and,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Mish": F.mish,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Where": torch.where,
    "CastLike": lambda x, other: x.to(other.dtype),
    "Div": lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Expand": lambda x, shape: torch.broadcast_tensors(x, x.new_zeros(()).expand(shape.tolist()))[0],
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Range": lambda start, end, step: torch.arange(start.item(), end.item(), step.item(), device=start.device),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    **{name: _plain(function) for name, function in _RENAMED.items()},
    "Attention": _attention,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": lambda a, *inputs: torch.cat(inputs, a["axis"]),
    "ConstantOfShape": _constant_of_shape,
    "Conv": _conv,
    "Dropout": _dropout,
    "Elu": lambda a, x: F.elu(x, a.get("alpha", 1)),
    "Flatten": _flatten,
    "Gather": _gather,
    "Gelu": lambda a, x: F.gelu(x, approximate=a.get("approximate", "none")),
    "Gemm": _gemm,
    "GroupNormalization": lambda a, x, scale, bias: F.group_norm(
        x, a["num_groups"], scale, bias, a.get("epsilon", 1e-5)
    ),
    "HardSigmoid": lambda a, x: (a.get("alpha", 0.2) * x + a.get("beta", 0.5)).clamp(0, 1),
    "InstanceNormalization": lambda a, x, scale, bias: F.group_norm(x, x.shape[1], scale, bias, a.get("epsilon", 1e-5)),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda a, x: F.leaky_relu(x, a.get("alpha", 0.01)),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "LRN": _lrn,
    "Max": _folded(torch.maximum),
    "MaxPool": _max_pool,
    "Min": _folded(torch.minimum),
    "Mod": lambda a, x, y: torch.fmod(x, y) if a.get("fmod") else torch.remainder(x, y),
    "Pad": _pad,
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceMin": partial(_reduce, torch.amin),
    "ReduceSum": partial(_reduce, torch.sum),
    "Reshape": _reshape,
    "Resize": _resize,
    "Selu": lambda a, x: a.get("gamma", 1.0507009873554805) * F.elu(x, a.get("alpha", 1.6732632423543772)),
    "Shape": lambda a, x: torch.tensor(x.shape[a.get("start", 0) : a.get("end")], dtype=torch.int64, device=x.device),
    "Slice": _slice,
    "Softmax": partial(_softmax, torch.softmax),
    "Split": _split,
    "Squeeze": _squeeze,
    "Sum": _folded(torch.add),
    "Transpose": lambda a, x: x.permute(a.get("perm", list(range(x.ndim))[::-1])),
    "Unsqueeze": _unsqueeze,
}
