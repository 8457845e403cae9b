"""What a traced function read besides its arguments, so that a change is never missed in silence.

The bytecode tells which globals, closure variables and attributes a function names. Each becomes a
guard, `(read, arguments, expected)`, which native code checks at every call. `read` is a builtin.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import operator
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from kiln import _core
from kiln._bytecode import METADATA, Chain, is_library, scan
from kiln._language.captures import checksum_of
from kiln._language.graph import Traced, is_numpy
from kiln._randomness import Generators
from kiln._trace import Trace

Guard = tuple[Callable[..., object], tuple[object, ...], object]

# Each guard costs every call about 30 ns. Those nearest to the function come first.
_MAX_GUARDS = 4096

# Comparing this much at each call takes about a millisecond, which is worth a warning.
_MOST_BYTES_COMPARED_QUIETLY = 1 << 24

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_ABSENT = object()


def _contents_guards(array: Any) -> list[Guard]:
    """They hold while the elements stay the same, as far as the array's library can tell."""
    if hasattr(array, "is_inference"):
        return [] if array.is_inference() else [(getattr, (array, "_version"), array._version)]
    if not is_numpy(array, "ndarray"):
        return []
    plain = sys.modules["numpy"].asarray(array)
    if not plain.flags.forc:
        return [(plain.tobytes, (), plain.tobytes())]
    memory = memoryview(plain.ravel("K").view("uint8"))
    return [(operator.eq, (bytearray(memory), memory), True)]  # which copies nothing


@dataclasses.dataclass
class _ReachedArray:
    path: str
    array: Any
    checksum: int | None  # before the trace
    # `Chain.consumer` of each use of the real array; empty outside the traced function's own code.
    uses: list[range] = dataclasses.field(default_factory=list)

    def is_only_traced(self, traced: Trace, code: object) -> bool:
        """Whether every use gave it straight to a traced operation, which reads it at each call."""
        offsets = [
            offset
            for capture, places in zip(traced.captures, traced.capture_places, strict=True)
            if _same_memory(self.array, capture)
            for place, offset in places
            if place is code
        ]
        return all(any(offset in use for offset in offsets) for use in self.uses)


def _is_array(value: object) -> bool:
    return _core.classify(value)[0] == "array"


def _is_traced(value: object) -> bool:
    return issubclass(type(value), Traced)


class Reads:
    """The state that `function` can reach by name, as it is before a trace.

    `arguments` holds the function's constant arguments, by the names of its parameters.
    """

    def __init__(self, function: object, arguments: Iterable[tuple[str | None, object]]) -> None:
        self._guards: dict[object, tuple[str, Guard]] = {}
        self._arrays: dict[int, _ReachedArray] = {}
        self._function = function
        self._own = function.__func__ if isinstance(function, types.MethodType) else function
        self._generators = Generators()
        self._names: set[str] = set()  # that the functions read so far mention
        self._used: set[str] = set()  # the paths of the values that they compute with
        self._members: list[tuple[str, object, str]] = []  # that classes give to whole objects
        self._seen: dict[object, object] = {}
        self._pending = collections.deque[tuple[str, object]]()
        bound = {}
        for name, value in arguments:
            if name is not None and isinstance(function, types.FunctionType):
                bound[name] = value
            else:
                self._pending.append((name or "an argument", value))
        if isinstance(function, types.FunctionType):
            self._read_function(function, bound)
        else:
            self._pending.append(("the function", function))
        while self._pending and len(self._guards) < _MAX_GUARDS:
            self._read_whole(*self._pending.popleft())
            if not self._pending:
                self._read_mentioned_members()
        self._generators.watch_shared(self._names)

    def guards(self, traced: Trace, watch_all: bool) -> list[tuple[str, Guard]]:
        """After the trace: each guard, with the name of what it reads.

        What the function itself changed, such as a counter, is no input of it. `watch_all` says
        that the trace ran without `with_traced_arrays`.
        """
        if len(self._guards) >= _MAX_GUARDS:
            self._warn(f"reaches over {_MAX_GUARDS} variables, and may miss a change of the rest")
        guards = [entry for entry in self._guards.values() if _core.guard_holds(entry[1])]
        state = [path for path, guard in self._guards.values() if self._is_state(path, guard)]
        state += [x.path for x in self._arrays.values() if checksum_of(x.array) != x.checksum]
        if state:
            self._warn(
                f"changes {', '.join(dict.fromkeys(state))} only while it is traced, and not at "
                "each call",
                "pass its state as arguments, and return the new state",
            )
        if self._generators.were_used():
            self._warn("draws random numbers, so it is traced again at each call")
            guards.append(("the random numbers", (bool, (), True)))  # which never holds
        compared: dict[str, int] = {}
        for reached in self._arrays.values():
            array, own = reached.array, list[Guard]()
            if hasattr(array, "data_ptr") and not any(array is each for each in traced.captures):
                own.append((array.data_ptr, (), array.data_ptr()))  # a view outlives `x.data = y`
            # What NumPy or PyTorch computed from it during the trace must not go stale.
            if watch_all or not reached.is_only_traced(traced, getattr(self._own, "__code__", 0)):
                own += _contents_guards(array)
                compared[reached.path] = array.nbytes if is_numpy(array, "ndarray") else 0
            guards += [(f"the data of {reached.path}", guard) for guard in own]
        if (total := sum(compared.values())) > _MOST_BYTES_COMPARED_QUIETLY:
            largest = max(compared, key=compared.__getitem__)
            self._warn(
                f"compares {total >> 20} MiB of arrays such as {largest} at each call, in case "
                "NumPy computed from them while it was traced"
            )
        return guards

    def _is_state(self, path: str, guard: Guard) -> bool:
        """Whether the trace left a traced value there, or changed a number that it uses."""
        if _core.guard_holds(guard):
            return False
        read, arguments, before = guard
        try:
            now = arguments[0] if read is len else read(*arguments)
        except Exception:
            return False
        if isinstance(now, (list, tuple, dict, collections.deque)):
            return any(map(_is_traced, now.values() if isinstance(now, dict) else now))
        is_number = type(before) in (int, float) and type(now) in (int, float)
        return _is_traced(now) or (is_number and path in self._used and now != before)

    def _warn(self, problem: str, advice: str = "pass what it needs as arguments") -> None:
        name = getattr(self._function, "__qualname__", "a jit function")
        message = f"kiln: {name} {problem}; {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)

    def _reach(self, path: str, array: object) -> _ReachedArray:
        if id(array) not in self._arrays:
            self._arrays[id(array)] = _ReachedArray(path, array, checksum_of(array))
        return self._arrays[id(array)]

    def _guard(self, path: str, read: Callable[..., object], *arguments: object) -> object:
        try:
            value = read(*arguments)
        except Exception:
            return _ABSENT  # the trace will fail here too, if it gets here
        # Rebinding the name of a library is no more likely than editing it.
        if not (isinstance(value, types.ModuleType) and is_library(value.__name__)):
            place = (read, id(arguments[0]), arguments[1:])
            self._guards.setdefault(place, (path, (read, arguments, value)))
        return value

    def _first_visit(self, *objects: object) -> bool:
        key = tuple(map(id, objects))
        return self._seen.setdefault(key, objects) is objects

    def _read_function(self, function: types.FunctionType, bound: dict[str, object]) -> None:
        if not self._first_visit(function, *bound.values()):
            return
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if is_library(function.__globals__.get("__name__")):
            # A decorator or a base class, which may call the user's code.
            self._pending += [("", value) for value in bound.values()]
            self._pending.append(("", getattr(function, "__wrapped__", None)))
            return
        defaults = function.__defaults__ or ()
        positional = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        known = {**dict(zip(positional, defaults, strict=False)), **(function.__kwdefaults__ or {})}
        known.update(bound)
        scanned = scan(code)
        self._names |= scanned.names
        if "default_rng" in scanned.names and code.co_name not in _CONSTRUCTORS:
            self._generators.may_make_one = True
        if "super" in scanned.names:
            self._pending += bound.items()
        for chain in scanned.chains:
            name = chain.name
            if chain.is_global:
                if name not in function.__globals__:
                    continue
                value = self._guard(name, dict.get, function.__globals__, name, _ABSENT)
            elif name in cells:
                value = self._guard(name, getattr, cells[name], "cell_contents", _ABSENT)
            else:
                value = known.get(name, _ABSENT)
            if function is self._function and _is_array(value) and scanned.keeps(chain):
                if not chain.reads_only_metadata():
                    self._reach(name, value)  # with_traced_arrays hides the real one
            else:
                self._follow(chain, value, chain.consumer if function is self._own else range(0))

    def _follow(self, chain: Chain, value: Any, consumer: range) -> None:
        path = chain.name
        for is_attribute, key in chain.steps:
            if _is_array(value):
                if is_attribute and key in METADATA:
                    return
                if is_attribute and key == "T":
                    continue
                consumer = range(0)
                break
            if isinstance(value, types.ModuleType) and is_library(value.__name__):
                return
            if is_attribute and not isinstance(value, (dict, list, set, collections.deque)):
                path = f"{path}.{key}"
                value = self._read_attribute(path, value, key)
            elif not is_attribute and isinstance(value, (dict, list, tuple)):
                path = f"{path}[{key!r}]"
                if isinstance(key, slice):
                    break
                value = self._read_item(path, value, key)
            else:
                break
        if not chain.is_counted:
            self._used.add(path)
        if _is_array(value):
            self._reach(path, value).uses.append(consumer)
        else:
            self._pending.append((path, value))

    def _read_item(self, path: str, container: object, key: object) -> object:
        if isinstance(container, dict):
            return self._guard(path, dict.get, container, key, _ABSENT)
        return self._guard(path, operator.getitem, container, key)

    def _read_attribute(self, path: str, owner: Any, name: str) -> object:
        """Guards go through `__dict__` where they can, so as not to keep `owner` alive."""
        if owner is _ABSENT:
            return _ABSENT
        self._generators.watch(owner)
        fields = getattr(owner, "__dict__", None)
        found = inspect.getattr_static(type(owner), name, _ABSENT)
        if isinstance(found, property):
            return found.fget and types.MethodType(found.fget, owner)
        if type(fields) is dict and name in fields:
            return self._guard(path, dict.get, fields, name, _ABSENT)
        if found is not _ABSENT and not isinstance(owner, type):
            if isinstance(found, (types.FunctionType, _core.Dispatcher)):
                return types.MethodType(found, owner)
            if not hasattr(found, "__get__"):
                if type(fields) is dict:
                    self._guard(path, dict.get, fields, name, _ABSENT)
                return self._guard(path, getattr, type(owner), name, _ABSENT)
        # torch.nn.Module keeps these aside, and finds them with Python code.
        for group in ("_parameters", "_buffers", "_modules") if type(fields) is dict else ():
            if isinstance(table := vars(owner).get(group), dict) and name in table:
                return self._guard(path, dict.get, table, name, _ABSENT)
        return self._guard(path, getattr, owner, name, _ABSENT)

    def _read_whole(self, path: str, value: Any) -> None:
        """Guards all of a value that is called, or used in ways that the bytecode does not tell."""
        if isinstance(value, types.FunctionType):
            self._read_function(value, {})
        elif isinstance(value, types.MethodType):
            self._read_method(path, value.__func__, value.__self__)
        elif not self._first_visit(value):
            return
        elif _core.is_array(value):
            if _is_array(value):
                self._reach(path, value).uses.append(range(0))
        elif isinstance(value, _core.Dispatcher):
            self._pending.append((path, vars(value)["__wrapped__"]))
        elif isinstance(value, functools.partial):
            self._pending += [(path, part) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, tuple):
            self._pending += [(f"{path}[{i}]", item) for i, item in enumerate(value[:_MAX_GUARDS])]
        elif isinstance(value, (list, dict, collections.deque)):
            self._guard(f"len({path})", len, value)
            keys = value if isinstance(value, dict) else range(len(value))
            for key, _ in zip(list(keys), range(_MAX_GUARDS - len(self._guards)), strict=False):
                item_path = f"{path}[{key!r}]"
                self._pending.append((item_path, self._read_item(item_path, value, key)))
        elif isinstance(value, set):
            self._guard(path, operator.eq, value, frozenset(value))
        elif isinstance(value, property):
            self._pending.append((path, value.fget))
        elif isinstance(value, type):
            self._read_class(path, value, _CONSTRUCTORS)
        elif not isinstance(value, types.ModuleType):
            self._read_object(path, value)

    def _read_method(self, path: str, function: Any, owner: object) -> None:
        if isinstance(function, _core.Dispatcher):
            function = vars(function)["__wrapped__"]
        if isinstance(function, types.FunctionType) and function.__code__.co_argcount > 0:
            self._read_function(function, {function.__code__.co_varnames[0]: owner})
        else:
            self._pending += [(path, function), (path, owner)]

    def _read_object(self, path: str, value: object) -> None:
        self._generators.watch(value)
        kind = type(value)
        module = str(kind.__module__)
        holds_data = kind is types.SimpleNamespace or module.startswith(("argparse", "torch.nn"))
        if is_library(module) and not holds_data:
            return
        for name in [*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())]:
            if not name.startswith("__") and not name.endswith("_hooks"):
                field = f"{path}.{name}"
                self._pending.append((field, self._read_attribute(field, value, name)))
        for name in ("__call__", "forward"):
            if isinstance(method := getattr(kind, name, None), types.FunctionType):
                self._read_method(path, method, value)
        names = self._read_class(path, kind, ())
        self._members += [(path, value, name) for name in names if not name.startswith("__")]

    def _read_class(self, path: str, kind: type, constructors: tuple[str, ...]) -> list[str]:
        """Reads the special methods, which no code names. Returns the names of all members."""
        names: list[str] = []
        for base in (base for base in kind.__mro__ if not is_library(base.__module__)):
            names += vars(base)
            if not self._first_visit(base, constructors):
                continue
            for name, member in vars(base).items():
                if not name.startswith("__"):
                    self._members.append((path, base, name))
                elif callable(member) and (name in constructors or name not in _CONSTRUCTORS):
                    self._pending.append((f"{path}.{name}", getattr(member, "__func__", member)))
        return names

    def _read_mentioned_members(self) -> None:
        """`layer.apply(x)` on a local variable may mean the method of any object used whole."""
        members, self._members = self._members, []
        for path, owner, name in members:
            if name in self._names:
                field = f"{path}.{name}"
                self._pending.append((field, self._read_attribute(field, owner, name)))
            else:
                self._members.append((path, owner, name))


def _same_memory(array: Any, capture: Any) -> bool:
    if array is capture:
        return True
    if is_numpy(array, "ndarray") and is_numpy(capture, "ndarray"):
        return bool(sys.modules["numpy"].may_share_memory(array, capture))
    return getattr(capture, "_base", None) is array
