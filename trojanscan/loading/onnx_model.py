"""Turns an ONNX graph into a torch module."""

from pathlib import Path
from typing import IO

import torch

from trojanscan.loading import onnx_file
from trojanscan.loading.extras import require
from trojanscan.loading.network import Network


def read_onnx(file: IO[bytes], path: Path) -> Network:
    model = onnx_file.parse(file, path.name)
    onnx_file.load_external(model, path)
    helper = require("onnx", "onnx").numpy_helper
    network = Network({t.name: torch.tensor(helper.to_array(t)) for t in model.graph.initializer})
    network.net = require("onnx2pytorch", "onnx").ConvertModel(model)
    return network
