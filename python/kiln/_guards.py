"""What a traced function read besides its arguments, so that a change is never missed in silence.

The bytecode tells which globals, closure variables and attributes a function names. Each becomes a
guard, `(read, arguments, expected)`, which native code checks at every call. `read` is a builtin.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import inspect
import operator
import sys
import types
import warnings
from collections.abc import Callable, Iterable, MappingView
from typing import Any

from kiln import _core
from kiln._array_guards import Guard, ReachedArray, stays_equal
from kiln._bytecode import METADATA, Chain, is_library, scan
from kiln._language.graph import Traced, is_numpy
from kiln._randomness import Generators
from kiln._trace import Trace

# Each guard costs every call about 30 ns. Those nearest to the function come first.
_MAX_GUARDS = 4096

# Comparing this much at each call takes about a millisecond, which is worth a warning.
_MOST_BYTES_COMPARED_QUIETLY = 1 << 24

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_CONTAINERS = (dict, list, set, collections.deque)
_ABSENT = object()


def _is_array(value: object) -> bool:
    return _core.classify(value)[0] == "array"


def _is_traced(value: object) -> bool:
    return issubclass(type(value), Traced)


def _holds_traced(value: object) -> bool:
    if isinstance(value, (list, tuple, dict, collections.deque)):
        return any(map(_is_traced, value.values() if isinstance(value, dict) else value))
    return _is_traced(value)


def _is_users_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and not is_library(value.__name__)


class Reads:
    """The state that `function` can reach by name, as it is before a trace.

    `arguments` holds the function's constant arguments, by the names of its parameters.
    """

    def __init__(self, function: object, arguments: Iterable[tuple[str | None, object]]) -> None:
        self._guards: dict[object, tuple[str, Guard]] = {}
        self._arrays: dict[int, ReachedArray] = {}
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
        guards, state = self._sort_changes()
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
            array, own = reached.array, reached.identity_guards(traced)
            # What NumPy or PyTorch computed from it during the trace must not go stale.
            if watch_all or not reached.is_only_traced(traced, getattr(self._own, "__code__", 0)):
                own += reached.contents_guards()
                compared[reached.path] = array.nbytes if is_numpy(array, "ndarray") else 0
            guards += [(f"the data of {reached.path}", guard) for guard in own]
        if (total := sum(compared.values())) > _MOST_BYTES_COMPARED_QUIETLY:
            largest = max(compared, key=compared.__getitem__)
            self._warn(
                f"compares {total >> 20} MiB of arrays such as {largest} at each call, in case "
                "NumPy computed from them while it was traced"
            )
        return guards

    def _sort_changes(self) -> tuple[list[tuple[str, Guard]], list[str]]:
        """The guards that stay, and the paths of the state that calls will fail to change."""
        kept, filled, numbers, state = [], [], [], []
        for path, guard in self._guards.values():
            if _core.guard_holds(guard):
                kept.append((path, guard))
                continue
            read, arguments, before = guard
            try:
                now = arguments[0] if read is len else read(*arguments)
            except Exception:
                continue
            if _holds_traced(now):
                state.append(path)
            elif path not in self._used or read is next:
                continue
            elif before is None or before is _ABSENT or type(before) is bool:
                filled.append((path, guard))
            elif type(before) in (int, float) and type(now) in (int, float) and now != before:
                numbers.append(path)
        state += [reached.path for reached in self._arrays.values() if reached.was_changed()]
        # The guard of a cache that the trace filled fails, so the next trace guards what is in it.
        return kept + filled, state if filled else state + numbers

    def _warn(self, problem: str, advice: str = "pass what it needs as arguments") -> None:
        name = getattr(self._function, "__qualname__", "a jit function")
        message = f"kiln: {name} {problem}; {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)

    def _reach(self, path: str, array: object) -> ReachedArray:
        if id(array) not in self._arrays:
            self._arrays[id(array)] = ReachedArray(path, array)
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

    def _guard_equal(self, path: str, read: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(Exception):
            place = (read, id(arguments[0]), arguments[1:])
            self._guards.setdefault(place, (path, stays_equal(read, *arguments)))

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
        if function is not self._own:  # reloading a module in a notebook edits its old functions
            self._guard(function.__name__, getattr, function, "__code__")
        if defaults:
            self._guard(f"a default of {function.__name__}", getattr, function, "__defaults__")
        if function.__kwdefaults__:
            self._guard(f"a default of {function.__name__}", getattr, function, "__kwdefaults__")
            for name in function.__kwdefaults__:
                self._read_item(name, function.__kwdefaults__, name)
        positional = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        known = {**dict(zip(positional, defaults, strict=False)), **(function.__kwdefaults__ or {})}
        known.update(bound)
        scanned = scan(code)
        self._names |= scanned.names
        if "default_rng" in scanned.names and code.co_name not in _CONSTRUCTORS:
            self._generators.may_make_one = True
        if "super" in scanned.names:
            self._pending += bound.items()
        for name in scanned.imports:
            self._read_import(name, function.__globals__.get("__package__"))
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
                if chain.reads_only_metadata():
                    self._follow(chain, value, range(0))
                else:
                    self._reach(name, value)  # with_traced_arrays hides the real one
            else:
                self._follow(chain, value, chain.consumer if function is self._own else range(0))

    def _read_import(self, name: str, package: str | None) -> None:
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, package)
            if not is_library(name):
                self._used.add(name)
                self._pending.append((name, self._read_item(name, sys.modules, name)))

    def _follow(self, chain: Chain, value: Any, consumer: range) -> None:
        path = chain.name
        for is_attribute, key in chain.steps:
            if _is_array(value):
                if is_attribute and key in METADATA:
                    if not callable(getattr(value, key, None)):  # as PyTorch's `size` is
                        self._guard_equal(f"{path}.{key}", getattr, value, key)
                    return
                if is_attribute and key == "T":
                    continue
                consumer = range(0)
                break
            if isinstance(value, types.ModuleType) and is_library(value.__name__):
                return
            if is_attribute and not isinstance(value, _CONTAINERS):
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
            self._guard(path, getattr, type(owner), name, _ABSENT)
            return found.fget and types.MethodType(found.fget, owner)
        if type(fields) is dict and name in fields:
            return self._guard(path, dict.get, fields, name, _ABSENT)
        if found is not _ABSENT and not isinstance(owner, type):
            is_method = isinstance(found, (types.FunctionType, _core.Dispatcher))
            if is_method or not hasattr(found, "__get__"):
                if type(fields) is dict:
                    self._guard(path, dict.get, fields, name, _ABSENT)
                member = self._guard(path, getattr, type(owner), name, _ABSENT)
                return types.MethodType(found, owner) if is_method else member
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
        elif isinstance(value, (*_CONTAINERS, types.MappingProxyType)):
            self._read_container(path, value)
        elif isinstance(value, MappingView):
            self._pending.append((path, getattr(value, "mapping", None)))
        elif isinstance(value, types.BuiltinMethodType):
            self._pending.append((path, value.__self__))
        elif isinstance(value, property):
            self._pending.append((path, value.fget))
        elif isinstance(value, type):
            self._read_class(path, value, _CONSTRUCTORS)
        elif _is_users_module(value):
            self._members += [(path, value, name) for name in vars(value) if name[:2] != "__"]
        elif not isinstance(value, types.ModuleType):
            self._read_object(path, value)

    def _read_container(self, path: str, value: Any) -> None:
        self._read_object(path, value)  # a subclass may have attributes
        if isinstance(value, set):
            self._guard(path, operator.eq, value, frozenset(value))
            return
        self._guard(f"len({path})", len, value)
        is_mapping = isinstance(value, (dict, types.MappingProxyType))
        if is_mapping and 1 < len(value) <= _MAX_GUARDS:
            self._guard_equal(f"the order of {path}", tuple, value)
        keys = value if is_mapping else range(len(value))
        for key, _ in zip(list(keys), range(_MAX_GUARDS - len(self._guards)), strict=False):
            item_path = f"{path}[{key!r}]"
            self._pending.append((item_path, self._read_item(item_path, value, key)))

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
        holds_data = module.startswith(("argparse", "collections", "torch.nn"))
        if is_library(module) and not holds_data and kind is not types.SimpleNamespace:
            return
        if type(fields := getattr(value, "__dict__", None)) is dict:  # for hasattr and getattr
            self._guard(f"the attributes of {path}", dict.__len__, fields)
        for name in [*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())]:
            if not name.startswith("__") and not name.endswith("_hooks"):
                field = f"{path}.{name}"
                self._pending.append((field, self._read_attribute(field, value, name)))
        for name in ("__call__", "forward"):
            if isinstance(method := getattr(kind, name, None), types.FunctionType):
                self._guard(f"{path}.{name}", getattr, kind, name)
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
