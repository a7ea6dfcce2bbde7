"""Finds the model among what a checkpoint holds."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from trojanscan.errors import ScanError
from trojanscan.loading import architectures, backdoorbench, limits, rebuild
from trojanscan.loading.checkpoint import Checkpoint, hostile
from trojanscan.loading.network import Network, UnrunnableError
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.pickles import Record
from trojanscan.loading.threats import shown

_LIKELY_KEYS = ("state_dict", "model_state_dict", "model", "net", "model_state", "network", "weights", "module")
_NOT_WEIGHTS = ("optim", "sched", "scaler", "rng", "callbacks", "loops", "hyper_param", "bd_train", "bd_test")


def from_checkpoint(checkpoint: Checkpoint, name: str, options: LoadOptions) -> Network:
    """The network of a pickled module or a state dict, however it is nested."""
    threats = list(checkpoint.threats)
    try:
        found = list(_models(checkpoint.content, "", set()))
        limits.check(len(found), limits.MODELS_IN_FILE, f"The number of models in {name}")
        modules = [model for _, model in found if isinstance(model, Record)]
        threats += [threat for module in modules for threat in rebuild.tampering(module)][:20]
        found = sorted((pair for pair in found if not pair[0] or _has_matrix(pair[1])), key=lambda pair: _rank(pair[0]))
        if not found:
            raise ScanError(f"{name} holds no model or state dict; give a file written by torch.save(model, ...).")
        (where, model), others = found[0], found[1:]
        if isinstance(model, Record):
            network = _from_module(model, checkpoint, options)
        elif backdoorbench.is_result(checkpoint.content):
            network = backdoorbench.read_result(checkpoint.content, _unwrapped(model), options)
        else:
            network = from_state_dict(model, options)
    except ScanError as error:
        if threats:
            raise hostile(name, threats) from error
        raise
    network.threats = list(dict.fromkeys(threats + network.threats))
    if rivals := [key for key, other in others if not _same_weights(other, model)]:
        network.doubts.append(
            f"Only the weights under '{where}' were scanned, not those under '{rivals[0]}'; "
            "save the ones that will be used in a file of their own."
        )
    return network


def from_state_dict(state: dict[str, Tensor], options: LoadOptions) -> Network:
    """The network for weights that come without code."""
    network = Network(_unwrapped(state))
    architectures.attach(network, options)
    return network


def _rank(where: str) -> int:
    key = where.rpartition("/")[2]
    return (_LIKELY_KEYS.index(key) if key in _LIKELY_KEYS else len(_LIKELY_KEYS)) + 100 * ("ema" in where)


def _models(value: Any, where: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Pickled modules and state dicts, each with the keys that lead to it."""
    if not isinstance(value, Record | dict | list | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    limits.check(where.count("/"), limits.NESTING, "The nesting of the checkpoint")
    if rebuild.is_module(value):
        yield where[1:], value
        return
    if isinstance(value, Record):
        value = value.entries or (value.state if isinstance(value.state, dict) else ())
        if id(value) in seen:
            return
        seen.add(id(value))
    pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
    state = {key: item for key, item in pairs if isinstance(key, str) and isinstance(item, Tensor)}
    if any(item.ndim > 1 and ("." in key or "weight" in key) for key, item in state.items()):
        yield where[1:], state
    for key, item in pairs:
        if isinstance(item, Record | dict | list | tuple) and not (
            isinstance(key, str) and any(word in key for word in _NOT_WEIGHTS)
        ):
            yield from _models(item, f"{where}/{shown(key).replace('/', '|')}", seen)


def _values(model: Record | dict[str, Tensor]) -> list[Tensor]:
    return list((rebuild.tensors(model) if isinstance(model, Record) else model).values())


def _has_matrix(model: Any) -> bool:
    return any(tensor.ndim > 1 for tensor in _values(model))


def _same_weights(first: Any, second: Any) -> bool:
    ours, theirs = _values(first), _values(second)
    return len(ours) == len(theirs) and all(a.equal(b) for a, b in zip(ours, theirs, strict=True))


def _unwrapped(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Keys without the prefixes that DataParallel and torch.compile add."""
    plain = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    while plain and all(key.startswith("module.") for key in plain):
        plain = {key.removeprefix("module."): value for key, value in plain.items()}
    return plain if len(plain) == len(state) else state


def _from_module(record: Record, checkpoint: Checkpoint, options: LoadOptions) -> Network:
    network = Network(_unwrapped(rebuild.tensors(record)), threats=rebuild.tampering(record))
    try:
        if network.threats:
            raise UnrunnableError("hooks and replaced methods are never run; remove them and save the model again")
        network.net = rebuild.rebuild(record, checkpoint.names)
        if options.arch or options.factory:
            network.notes.append("The file holds the network's structure, so --arch and --factory were not used.")
    except UnrunnableError as reason:
        if isinstance(reason, rebuild.ReplacedMethodError):
            network.threats.append(reason.threat)
        if options.arch or options.factory:
            architectures.attach(network, options)
        else:
            network.cannot_run(reason)
    return network
