"""Turns an ONNX graph into a torch module that runs it node by node."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from trojanscan.errors import ScanError
from trojanscan.loading import limits, onnx_file
from trojanscan.loading.extras import require
from trojanscan.loading.formats import damaged
from trojanscan.loading.network import Network
from trojanscan.loading.onnx_operators import ADVICE, OPERATORS, Attributes
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.threats import shown

_OWN_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7  # earlier ones broadcast differently


@dataclass(frozen=True)
class _Step:
    operator: str
    attributes: Attributes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class OnnxGraph(nn.Module):
    """`batch` is the batch size that the exporter wrote into the graph's shapes, which is replaced by the real one."""

    def __init__(
        self, steps: list[_Step], constants: dict[str, Tensor], source: str, results: list[str], batch: int | None
    ) -> None:
        super().__init__()
        self._steps, self._source, self._results, self._batch = steps, source, results, batch
        self._slots = {name: f"value{index}" for index, name in enumerate(constants)}
        self._last_use = {name: index for index, step in enumerate(steps) for name in step.inputs}
        for name, value in constants.items():
            if value.is_floating_point():
                self.register_parameter(self._slots[name], nn.Parameter(value, requires_grad=False))
            else:
                self.register_buffer(self._slots[name], value)

    def forward(self, x: Tensor) -> list[Tensor]:
        values = {name: getattr(self, slot) for name, slot in self._slots.items()} | {self._source: x}
        for index, step in enumerate(self._steps):
            inputs = [values[name] if name else None for name in step.inputs]
            if step.operator == "Reshape" and self._batch not in (None, len(x)):
                inputs[1] = self._freed(values[step.inputs[0]], values[step.inputs[1]], len(x))
            made = OPERATORS[step.operator](step.attributes, *inputs)
            for name in step.inputs:
                if self._last_use[name] == index and name not in self._results:
                    values.pop(name, None)
            values.update(zip(step.outputs, made if isinstance(made, tuple) else (made,), strict=False))
        return [values[name] for name in self._results]

    def _freed(self, value: Tensor, shape: Tensor, count: int) -> Tensor:
        sides = shape.tolist()
        if sides[:1] == [self._batch] and value.shape[:1] == (count,):
            return shape.new_tensor([count, *sides[1:]])
        return shape


def read_onnx(file: IO[bytes], path: Path) -> Network:
    """The graph's weights, and a module if every operator is a known one."""
    model = onnx_file.parse(file, path.name)
    onnx_file.load_external(model, path)
    try:
        return _convert(model, path)
    except (TypeError, LookupError) as error:
        raise damaged(path.name, f"a tensor or node is malformed: {shown(error)}") from error


def _convert(model: Any, path: Path) -> Network:
    opset = max((entry.version for entry in model.opset_import if entry.domain in _OWN_DOMAINS), default=0)
    constants = {tensor.name: _tensor(tensor) for tensor in model.graph.initializer}
    steps = _steps(model.graph, constants, opset)
    network = Network(_weights(steps, constants))
    sources = [value for value in model.graph.input if value.name not in constants]
    shape = [side.dim_value or None for side in sources[0].type.tensor_type.shape.dim] if sources else []
    if len(sources) != 1 or len(shape) not in (0, 2, 4):
        raise ScanError(
            f"{path.name} is not an image classifier: it does not take one batch of images; give one that does."
        )
    network.batch = shape[0] if shape else None
    limits.check(network.batch or 1, limits.FIXED_BATCH, f"The fixed batch size of {path.name}")
    if len(shape) == 4:
        network.channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
        network.channels, height, width = (shape[3], *shape[1:3]) if network.channels_last else shape[1:]
        network.declared = LoadOptions(size=(height, width) if height and width else None)
    foreign = sorted({f"{node.domain}::{node.op_type}" for node in model.graph.node if node.domain not in _OWN_DOMAINS})
    network.threats = [f"the ONNX graph calls Python code through {shown(op)}" for op in foreign if _is_python(op)]
    unknown = foreign or sorted({step.operator for step in steps} - OPERATORS.keys())
    if unknown or opset < _OLDEST_OPSET:
        what = shown(", ".join(unknown)) or f"operator set {opset}"
        network.cannot_run(f"it uses ONNX's {what}, which is not supported; {ADVICE}")
    else:
        results = [value.name for value in model.graph.output]
        network.net = OnnxGraph(steps, constants, sources[0].name, results, network.batch)
    return network


def _is_python(operator: str) -> bool:
    return any(mark in operator for mark in ("PyOp", "PythonOp", "ai.onnx.contrib"))


def _tensor(stored: Any) -> Tensor:
    limits.check(math.prod(stored.dims[:64]), limits.TENSOR_VALUES, f"The number of values in {shown(stored.name)}")
    array = require("onnx", "onnx").numpy_helper.to_array(stored)
    return torch.from_numpy(
        array.astype({"b": np.bool_, "i": np.int64, "u": np.int64}.get(array.dtype.kind, np.float32))
    )


def _attribute(attribute: Any) -> Any:
    if attribute.type == attribute.TENSOR:
        return _tensor(attribute.t)
    if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
        return None
    value = require("onnx", "onnx").helper.get_attribute_value(attribute)
    return shown(value.decode(errors="replace")) if isinstance(value, bytes) else value


def _steps(graph: Any, constants: dict[str, Tensor], opset: int) -> list[_Step]:
    """The nodes that compute. Those that only name a constant add it to `constants`."""
    steps = []
    for node in graph.node:
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        if node.op_type == "Constant" and len(attributes) == 1 and "sparse_value" not in attributes:
            constants[node.output[0]] = torch.as_tensor(*attributes.values())
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]].detach()
        else:
            attributes |= {"opset": opset, "outputs": len(node.output)}
            steps.append(_Step(node.op_type, attributes, tuple(node.input), tuple(node.output)))
    return steps


def _weights(steps: list[_Step], constants: dict[str, Tensor]) -> dict[str, Tensor]:
    """The constants in the order of use, with each matrix as torch keeps it: a row for each output."""
    weights = {}
    for step in steps:
        flipped = step.operator == "MatMul" or (step.operator == "Gemm" and not step.attributes.get("transB"))
        for position, name in enumerate(step.inputs):
            if name in constants:
                value = constants[name]
                weights[shown(name)] = value.T if flipped and position == 1 and value.ndim == 2 else value
    return weights
