"""Reads a pickle as data. Nothing that it names is imported or called: a call becomes a `Record` of the request."""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from trojanscan.loading import limits

_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset(
    op.name for op in pickletools.opcodes if op.name.endswith(("INT", "INT1", "INT2", "FLOAT", "STRING", "8"))
) | {"LONG", "LONG1", "LONG4", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"}


@dataclass(frozen=True)
class Name:
    """A class or function that the pickle refers to."""

    path: str


@dataclass(eq=False, repr=False)
class Record:
    """An object that the pickle asks for. `called` is false if it would be made without running a constructor."""

    path: str
    args: tuple[Any, ...]
    called: bool
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)


class Reader:
    """A pickle machine over plain values. `makers` are our own stand-ins for the calls that carry data.

    Malformed input raises ValueError, or the LookupError, TypeError or AttributeError of a misused stack.
    """

    def __init__(self, makers: Mapping[str, Callable[..., Any]], persistent: Callable[[Any], Any]) -> None:
        self.names: dict[str, bool] = {}  # everything named, and whether it would be called
        self._makers = makers
        self._persistent = persistent
        self._steps = 0

    def read(self, file: IO[bytes]) -> Any:
        """The next pickle in the file."""
        stack: list[Any] = []
        below: list[list[Any]] = []
        memo: dict[int, Any] = {}
        for opcode, arg, _ in pickletools.genops(_Metered(file)):  # type: ignore[arg-type]
            self.spend(1)
            op = opcode.name
            if op in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if arg is None else _key(arg)] = stack[-1]
            elif op in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[_key(arg)])
            elif op in _LITERALS:
                stack.append(arg)
            elif op == "MARK":
                below.append(stack)
                stack = []
            elif pickletools.markobject in opcode.stack_before or op == "INST":
                marked, stack = stack, below.pop()
                self._close(op, arg, stack, marked)
            elif op == "STOP":
                break
            else:
                self._apply(op, arg, stack)
        return stack.pop()

    def spend(self, steps: int) -> None:
        """Count work against the limit."""
        self._steps += steps
        if self._steps > limits.PICKLE_STEPS:
            limits.check(self._steps, limits.PICKLE_STEPS, "The number of steps in the pickle")

    def _close(self, op: str, arg: Any, stack: list[Any], marked: list[Any]) -> None:
        match op:
            case "TUPLE":
                stack.append(tuple(marked))
            case "LIST" | "FROZENSET":
                stack.append(marked)
            case "DICT":
                stack.append({})
                _set_items(stack[-1], marked)
            case "SETITEMS":
                _set_items(stack[-1], marked)
            case "APPENDS" | "ADDITEMS":
                _append(stack[-1], marked)
            case "INST":
                stack.append(self._make(self._name(*arg.split(" ", 1)), tuple(marked), called=True))
            case "OBJ":
                stack.append(self._make(marked[0], tuple(marked[1:]), called=True))

    def _apply(self, op: str, arg: Any, stack: list[Any]) -> None:
        match op:
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(_take(stack, int(op[-1]))))
            case "REDUCE" | "NEWOBJ":
                target, args = _take(stack, 2)
                stack.append(self._make(target, args, called=op == "REDUCE" or bool(args)))
            case "NEWOBJ_EX":
                target, args, keywords = _take(stack, 3)
                stack.append(self._make(target, args, called=bool(args or keywords)))
            case "BUILD":
                _build(stack[-2], stack.pop())
            case "SETITEM":
                _set_items(stack[-3], _take(stack, 2))
            case "APPEND":
                _append(stack[-2], [stack.pop()])
            case "GLOBAL":
                stack.append(self._name(*arg.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._name(*_take(stack, 2)))
            case "BINPERSID":
                stack.append(self._persistent(stack.pop()))
            case "POP":
                stack.pop()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME":
                pass
            case _ if op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            case _:
                raise ValueError(f"the pickle instruction {op} has no place in a checkpoint")

    def _name(self, module: Any, name: Any) -> Name:
        if not (isinstance(module, str) and isinstance(name, str)) or len(module) + len(name) > 1000:
            raise ValueError("a class name is malformed")
        path = f"{_RENAMED.get(module, module)}.{name}"
        self.names.setdefault(path, False)
        return Name(path)

    def _make(self, target: Any, args: Any, *, called: bool) -> Any:
        if not isinstance(args, tuple):
            raise ValueError("a call has no argument list")
        if isinstance(target, Record):
            target = self._name("the result of " + target.path[:200], "__call__")
        if not isinstance(target, Name):
            raise ValueError("a value is called like a function")
        if target.path == "builtins.getattr" and [type(arg) for arg in args] == [Name, str]:
            return self._name(args[0].path, args[1])  # how torch.relu and some enumerations are written
        if target.path == "copyreg._reconstructor" and args[1:] == (Name("builtins.object"), None):
            target, args, called = args[0], (), False
        self.names[target.path] |= called
        maker = self._makers.get(target.path)
        return maker(*args) if maker else Record(target.path, args, called)

    def mapping(self, pairs: Any = ()) -> dict[Any, Any]:
        """Stands in for dict and OrderedDict."""
        self.spend(len(pairs))
        return dict(pairs) if isinstance(pairs, dict) else {_key(key): value for key, value in pairs}


class _Metered:
    """A file that refuses to give a pickle more than its limit, however much a length field asks for."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._used = 0

    def read(self, count: int) -> bytes:
        self._used += count
        if self._used > limits.PICKLE_BYTES:
            limits.check(self._used, limits.PICKLE_BYTES, "The size in bytes that the pickle declares")
        return self._file.read(count)

    def readline(self) -> bytes:
        line = self._file.readline(1 << 20)
        self._used += len(line)
        return line


def _take(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _key(key: Any) -> Any:
    """Hashing a nested tuple or colliding integers can take for ever, so such keys count by identity."""
    if isinstance(key, tuple) or (isinstance(key, int) and key.bit_length() > 60):
        return Record("key", (key,), called=False)
    return key


def _set_items(target: Any, flat: list[Any]) -> None:
    entries = target.entries if isinstance(target, Record) else target
    if not isinstance(entries, dict):
        raise ValueError("an entry is set on something other than a dictionary")
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        entries[_key(key)] = value


def _append(target: Any, values: list[Any]) -> None:
    items = target.items if isinstance(target, Record) else target
    if not isinstance(items, list):
        raise ValueError("an item is added to something other than a list")
    items.extend(values)


def _build(target: Any, state: Any) -> None:
    if isinstance(target, Record) and target.state is None:
        target.state = state
    # A state dict carries its version numbers this way. Any other attribute could replace a method.
    elif not (isinstance(target, dict) and isinstance(state, dict) and state.keys() <= {"_metadata"}):
        raise ValueError("attributes are set twice, or on a class, tensor or container")
