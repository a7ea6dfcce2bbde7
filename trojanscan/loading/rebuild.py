"""Turns the records of a pickled module into layers: known classes, checked attributes, no hooks."""

from collections.abc import Collection, Iterator
from typing import Any, NoReturn, TypeGuard

from torch import Tensor, nn

from trojanscan.errors import ScanError
from trojanscan.loading import catalogue, limits
from trojanscan.loading.network import GIVE_CODE, UnrunnableError
from trojanscan.loading.pickles import Name, Record
from trojanscan.loading.threats import shown

_BOOKKEEPING = frozenset(vars(nn.Module()))
_METHODS = frozenset(name for name in dir(nn.Module) if callable(getattr(nn.Module, name))) | {"_compiled_call_impl"}


def is_module(value: Any) -> TypeGuard[Record]:
    """Whether a value is the record of a torch module, of any class."""
    return isinstance(value, Record) and isinstance(value.state, dict) and "_modules" in value.state


def _table(record: Record, name: str) -> dict[str, Any]:
    table = record.state.get(name, {})
    if not isinstance(table, dict) or not all(isinstance(key, str) and key not in _BOOKKEEPING for key in table):
        raise ScanError(f"A pickled {shown(record.path)} has malformed {name}; save the model again.")
    return table


def walk(root: Record) -> list[tuple[str, Record]]:
    """Every module with its prefix, once for each use, so that cycles and repeats run into the limits."""
    found: list[tuple[str, Record]] = []
    entries = 0

    def visit(prefix: str, record: Record, depth: int) -> None:
        nonlocal entries
        found.append((prefix, record))
        entries += sum(1 + len(value) if isinstance(value, dict | list) else 1 for value in record.state.values())
        limits.check(entries, limits.ATTRIBUTES, "The number of attributes")
        limits.check(depth, limits.NESTING, "The nesting of modules")
        limits.check(len(found), limits.LAYERS, "The number of layers")
        for name, child in _table(record, "_modules").items():
            if is_module(child):
                visit(f"{prefix}{name[:100]}.", child, depth + 1)

    visit("", root, 0)
    return found


def tensors(root: Record) -> dict[str, Tensor]:
    """The state dict of a pickled module, whether or not its classes are known."""
    state = {}
    for prefix, record in walk(root):
        passing = record.state.get("_non_persistent_buffers_set")
        left_out = {name for name in passing if isinstance(name, str)} if isinstance(passing, list) else set()
        for name, value in (_table(record, "_parameters") | _table(record, "_buffers")).items():
            if isinstance(value, Tensor) and name not in left_out:
                state[prefix + name] = value
    return state


def tampering(root: Record) -> list[str]:
    """Hooks and replaced methods: code that would run beside, or instead of, the layers' own."""
    found = (
        threat for prefix, record in walk(root) for threat in _tampering(prefix.rstrip(".") or "the model", record)
    )
    return list(dict.fromkeys(found))[:20]


def _tampering(where: str, record: Record) -> Iterator[str]:
    for name, value in record.state.items():
        if not isinstance(name, str):
            continue
        if name.endswith("_hooks") and isinstance(value, dict):
            for hook in value.values():
                yield f"{shown(where)} has a hook ({shown(name.strip('_'))}) that runs {_target(hook)}"
        elif (name in _METHODS or name.startswith("__")) and value is not None and name != "__constants__":
            yield f"{shown(where)} replaces its {shown(name)} with {_target(value)}"


def _target(value: Any) -> str:
    if isinstance(value, Record) and value.path == "functools.partial" and value.args:
        value = value.args[0]
    return shown(value.path) if isinstance(value, Name | Record) else f"a {type(value).__name__}"


class ReplacedMethodError(UnrunnableError):
    """An attribute hides a method of the layer's own class."""

    def __init__(self, threat: str) -> None:
        super().__init__("replaced methods are never run; remove them and save the model again")
        self.threat = threat


class _Absent:
    """Takes the place of an attribute that is not plain data. Most are left over from construction and never used."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise UnrunnableError(f"it uses {self.path}, which is not built from a file; {GIVE_CODE}")

    __bool__ = __eq__ = __call__
    __hash__ = object.__hash__


def rebuild(root: Record, names: Collection[str]) -> nn.Module:
    """The module that a record describes. Call it only when `tampering` found nothing."""
    return _Builder(names).module(root, 0)


class _Builder:
    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._built: dict[int, Any] = {}
        self._steps = 0

    def module(self, record: Any, depth: int) -> nn.Module:
        if id(record) in self._built and is_module(record):
            return self._built[id(record)]
        kind = catalogue.layer_class(record.path, self._names) if is_module(record) and not record.called else None
        if kind is None:
            raise UnrunnableError(f"the code of {_target(record)} is not in the file; {GIVE_CODE}")
        module = object.__new__(kind)
        nn.Module.__init__(module)
        for name, value in record.state.items():
            if not isinstance(name, str) or name in _BOOKKEEPING or name.startswith("__"):
                continue
            if callable(getattr(kind, name, None)):
                raise ReplacedMethodError(f"a {shown(record.path)} replaces its {shown(name)} with {_target(value)}")
            vars(module)[name] = self._value(value, depth + 1)
        for name, value in _table(record, "_parameters").items():
            module._parameters[name] = None if value is None else self._parameter(value)
        for name, value in _table(record, "_buffers").items():
            module._buffers[name] = None if value is None else _tensor(value)
        for name, value in _table(record, "_modules").items():
            module._modules[name] = None if value is None else self.module(value, depth + 1)
        catalogue.modernise(module)
        self._built[id(record)] = module
        return module

    def _parameter(self, value: Any) -> nn.Parameter:
        return self._built.setdefault(id(value), nn.Parameter(_tensor(value), requires_grad=False))

    def _value(self, value: Any, depth: int) -> Any:
        self._steps += 1
        limits.check(depth, limits.NESTING, "The nesting of a layer's attributes")
        limits.check(self._steps, limits.ATTRIBUTES, "The number of values in the layers' attributes")
        if isinstance(value, list | tuple):
            return type(value)(self._value(item, depth + 1) for item in value)
        if isinstance(value, dict):
            return {key: self._value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Name):
            return catalogue.activation(value.path) or _Absent(shown(value.path))
        if isinstance(value, Record) and value.path == "timm.layers.format.Format" and value.args:
            return self._value(value.args[0], depth + 1)  # an enumeration of strings, equal to its value
        if value is None or isinstance(value, int | float | str | Tensor):
            return value
        return _Absent(_target(value))


def _tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise UnrunnableError(f"one of its weights is {_target(value)}, not a plain tensor; save dense float weights")
    return value
