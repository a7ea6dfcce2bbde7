"""Loads TorchScript, after checking that its program only computes."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch import Tensor, nn

from trojanscan.errors import describe
from trojanscan.loading import fused_attention, limits
from trojanscan.loading.checkpoint import read_checkpoint
from trojanscan.loading.formats import open_archive
from trojanscan.loading.network import Network, UnrunnableError
from trojanscan.loading.pickles import Record
from trojanscan.loading.threats import shown

_ADVICE = "export the plain float model with torch.jit.trace, or give its state dict"
_TOUCHES_FILES = re.compile(r"\.[\s\\]*(from_file|save)[\s\\]*\(")
_NEEDED = re.compile(r"[^/]+/(code/.+\.py|(data|constants)(\.pkl|/[^/]+)|version|\.data/version|byteorder)")
_PICKLE_NAMES = re.compile(r"__torch__\.(?!torch\.classes\.).+|torch\.(jit\._pickle\.\w+|\w+Storage|device)")
_PICKLE_CALLS = {"torch._utils._rebuild_tensor_v2", "collections.OrderedDict"}
_THREATS = frozenset({"aten::from_file", "aten::save", "prim::PythonOp"})
# Private operators skip the checks that keep memory safe, so only those that ordinary models compile to may run.
_OPERATORS = re.compile(
    r"""aten::(?!set_$|set_data|resize|manual_seed|set_grad|backward|grad$|wait|sparse|mkldnn|cudnn|miopen)[a-zA-Z]\w*
    |aten::__(is|isnot|not|and|or|xor|getitem|contains|range_length|derive_index|interpolate)(__)?
    |aten::_(convolution(_mode)?|set_item|shape_as_tensor)
    |aten::_upsample_\w+_aa
    |prim::(Constant|GetAttr|SetAttr|If|Loop|(List|Tuple|Dict)(Construct|Unpack|Index|Slice)|NumToTensor|Uninitialized
        |RaiseException|unchecked_cast|isinstance|device|dtype|layout|type|shape|data|min|max|abs|is_\w+|requires_grad
        |ConstantChunk|EnumValue|EnumName)""",
    re.VERBOSE,
)


def read_torchscript(file: IO[bytes], name: str, device: str) -> Network:
    """The weights, read as data, and the program if it is safe to run."""
    checkpoint = read_checkpoint(file, name, ("data", "constants"))
    network = Network(_tensors(checkpoint.content), threats=checkpoint.threats)
    archive = open_archive(file, name)
    members = [member for member in archive.infolist() if _NEEDED.fullmatch(member.filename)]
    sources = [member for member in members if member.filename.split("/")[1] == "code"]
    limits.check(sum(member.file_size for member in sources), limits.SCRIPT_BYTES, f"The bytes of code in {name}")
    code = "\n".join(archive.read(member).decode(errors="replace") for member in sources)
    network.threats += [f"the TorchScript code calls aten::{op}" for op in sorted(set(_TOUCHES_FILES.findall(code)))]
    if "__setstate__" in code:
        network.threats.append("the TorchScript code has a __setstate__ method, which runs on loading")
    try:
        if network.threats:
            raise UnrunnableError(f"its code reaches beyond computing; {_ADVICE}")
        for path in checkpoint.names - _PICKLE_CALLS:
            if not _PICKLE_NAMES.fullmatch(path):
                raise UnrunnableError(f"it holds a {shown(path)}; {_ADVICE}")
        net = _load(archive, members, device)
        _audit(net, network.threats)
        network.net = net
    except UnrunnableError as reason:
        network.cannot_run(reason)
    return network


def _tensors(content: list[Any]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    seen: set[int] = set()

    def visit(key: str, value: Any, depth: int) -> None:
        limits.check(depth, limits.NESTING, "The nesting of modules")
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            found[key[1:]] = value
        elif isinstance(value, Record) and isinstance(value.state, dict):
            for name, item in value.state.items():
                visit(f"{key}.{shown(name)}", item, depth + 1)
        elif isinstance(value, tuple | list):
            for index, item in enumerate(value):
                visit(f"{key}.{index}", item, depth + 1)

    visit(".constants", content[1], 0)  # where a frozen model keeps its weights
    visit("", content[0], 0)
    return found


def _load(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], device: str) -> nn.Module:
    """torch's zip reader gets a fresh archive of the checked members, so that it cannot see other ones."""
    checked = io.BytesIO()
    with zipfile.ZipFile(checked, "w") as copy:
        root = archive.namelist()[0].partition("/")[0] + "/"
        for member in members:
            if member.filename.lower() == (root + fused_attention.MEMBER).lower():
                raise UnrunnableError(f"its code has a module of the scanner's own name; {_ADVICE}")
            if member.filename.startswith(root):
                data = archive.read(member)
                is_code = member.filename.startswith(root + "code/")
                copy.writestr(member.filename, fused_attention.unfused(data) if is_code else data)
        copy.writestr(root + fused_attention.MEMBER, fused_attention.SOURCE)
    checked.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.jit.load(checked, map_location=device)
    except Exception as error:
        raise UnrunnableError(f"torch cannot compile its code ({shown(describe(error))}); {_ADVICE}") from error


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _is_endless(loop: Any) -> bool:
    """A `for` with an early exit is saved as a `while` that compares a counter, and ends."""
    counts = any(node.kind() == "aten::lt" for node in next(loop.blocks()).nodes())
    return (loop.inputsAt(0).toIValue() or 0) > limits.OPERATIONS and not counts


def _audit(net: Any, threats: list[str]) -> None:
    for module in net.modules():
        if module._c._get_forward_hooks() or module._c._get_forward_pre_hooks():
            threats.append(f"the TorchScript module {shown(module.original_name)} has a forward hook")
            raise UnrunnableError(f"hooks are never run; {_ADVICE}")
    if not net._c._has_method("forward"):
        raise UnrunnableError(f"it has no forward method; {_ADVICE}")
    graph = net.inlined_graph  # kept in a name: its nodes do not keep it alive
    kinds = set()
    for node in _nodes(graph):
        kinds.add(node.kind())
        if node.kind() == "prim::Loop" and _is_endless(node):
            raise UnrunnableError(f"it has a loop that may never end; {_ADVICE}")
    threats += [f"the TorchScript code calls {kind}" for kind in sorted(kinds & _THREATS)]
    refused = sorted(kind for kind in kinds if kind in _THREATS or not _OPERATORS.fullmatch(kind))
    if refused:
        raise UnrunnableError(f"it uses the operator {shown(', '.join(refused))}, which is not run; {_ADVICE}")
