"""kiln.jit. A call is looked up and run in native code, which comes here only for a miss."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import logging
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any, overload

from kiln import _core
from kiln._array import bytes_of
from kiln._base import torch_compat
from kiln._base.locks import ProcessLock
from kiln._base.program import checked_text
from kiln._errors import KilnTypeError
from kiln._jit.assumptions import Arguments, History, differences
from kiln._jit.attempts import trace_only
from kiln._jit.invocation import Function, Invocation, inline
from kiln._jit.specializer import Specialization, Specializer
from kiln._language.core.spec import FloatParameter, IntParameter, Parameter, Spec, parameter_of

# For one function; the oldest goes first. Each may hold a program and captured arrays.
MAX_SPECIALIZATIONS = 256

_MAX_REASONS = 32

_log = logging.getLogger("kiln")


@dataclasses.dataclass
class _Family:
    """What is kept for one key."""

    history: History
    watched: list[object]  # the constants whose addresses are in the key, weakly if they allow it
    specializations: list[Specialization] = dataclasses.field(default_factory=list)
    unguarded: str | None = None  # why the last trace served only its own call

    def size(self) -> int:
        return max(len(self.specializations), 1)


class _Method(functools.partial[Any]):
    """A jit function bound to an instance. Calling it runs no Python code either."""

    def module(self, *args: object, **kwargs: Any) -> _core.Module:
        return self.__getattr__("module")(*self.args, *args, **kwargs)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)


class Jit(_core.Dispatcher):
    """A function that is compiled for its arguments when it is called."""

    _bind = _Method

    def __init__(self, function: Function, dynamic: bool, replay: bool) -> None:
        name = getattr(function, "__name__", None)
        self._name = name if isinstance(name, str) and name.isidentifier() else "function"
        super().__init__(self._name)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._dynamic = dynamic
        self._replay = replay
        self._lock = ProcessLock()
        self._specializer = Specializer(replay=replay)
        self._families: dict[bytes, _Family] = {}  # the most recently traced comes last
        self._graph_calls: list[object] = []  # its calls in the graphs of torch.compile
        self._reasons = collections.deque[str](maxlen=_MAX_REASONS)

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = True

    def __repr__(self) -> str:
        return f"kiln.jit({self._function!r})"

    def __reduce__(self) -> str | tuple[object, ...]:
        # As a decorator, it has taken the name by which pickle would look for the function.
        name = getattr(self, "__qualname__", self._name)
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(name)(sys.modules.get(self.__module__)) is self:
                return name
        return Jit, (self._function, self._dynamic, self._replay)

    @property
    def reasons(self) -> list[str]:
        """Why calls after the first were traced again: the latest, oldest first."""
        return list(self._reasons)

    def module(self, *args: object, name: str | None = None, **kwargs: object) -> _core.Module:
        """Traces the function into a `Module` with one function, `name`.

        A `Spec` stands for an array, and the types `int` and `float` for numbers that are given at
        run time. Any other value is a constant. Those in tuples, lists and dicts become parameters
        in their order, and so do the results. The module holds a copy of each array that the
        function captures.
        """
        name = self._name if name is None else checked_text(name, "the name")
        invocation = Invocation.of(self._function, name, args, kwargs)
        declared: dict[int, Parameter] = {}
        for number, (path, leaf) in enumerate(
            zip(invocation.tree.paths, invocation.tree.leaves, strict=True)
        ):
            if isinstance(leaf, Spec):
                declared[number] = parameter_of(leaf, path)
            elif leaf is int or leaf is float:
                declared[number] = (IntParameter if leaf is int else FloatParameter)(path, None)
            elif _core.classify(leaf)[0] == "array":
                raise KilnTypeError(f"{name}: {path} is an array; describe it with a kiln.Spec")

        def leaves_of(values: list[Any]) -> list[object]:
            traced = dict(zip(declared, values, strict=True))
            return [traced.get(number, leaf) for number, leaf in enumerate(invocation.tree.leaves)]

        traced, _ = trace_only(invocation, list(declared.values()), leaves_of, shares_memory=False)
        return traced.module._with_constants([*map(bytes_of, traced.captures)])

    def _inline(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        return inline(self._function, args, kwargs)

    def _miss(self, *call: Any) -> _core.Entry | None:
        # Under torch.compile, Dynamo would go on to compile the code that traces and compiles.
        return torch_compat.hidden_from_dynamo(self._find_entry)(*call)

    def _find_entry(
        self,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        key: bytes,
        constants: tuple[object, ...],
        identities: tuple[object, ...],
        objects: tuple[object, ...],
        tried: tuple[_core.Entry, ...],
        refused: bool,
    ) -> _core.Entry | None:
        """An entry for the call, or None if the entries are no longer those that were tried."""
        with self._lock():
            if self._table.get(key, ()) != tried:
                return None
            invocation = Invocation.of(self._function, self._name, args, kwargs)
            arguments = Arguments(invocation.tree)
            family = self._families.get(key) or _Family(
                History(arguments, self._dynamic), [self._watch(x, key) for x in identities]
            )
            changed = {
                specialization: specialization.changed(objects, arguments)
                for specialization in family.specializations
            }
            reason = self._explain(family, arguments, changed, refused)
            # A call that fails to trace should leave no mark on how later ones are specialized.
            history = copy.copy(family.history)
            assumptions = history.assume(arguments, refused)
            specialization = self._specializer.specialize(
                invocation, arguments, assumptions, constants, objects
            )
            family.history = history
            family.specializations = [old for old in family.specializations if not changed[old]]
            if isinstance(specialization.guards, str):
                family.unguarded = specialization.guards
            else:
                family.unguarded, family.specializations = (
                    None,
                    [*family.specializations, specialization],
                )
            self._publish(key, family)
        if reason:
            self._reasons.append(reason)
            _log.info("%s was traced again: %s", self._name, reason)
        return specialization.entry

    def _explain(
        self,
        family: _Family,
        arguments: Arguments,
        changed: dict[Specialization, list[str]],
        refused: bool,
    ) -> str | None:
        nearest = (
            family
            if family.specializations
            else next(reversed(self._families.copy().values()), family)
        )
        if family.unguarded or not nearest.specializations:
            return family.unguarded or nearest.unguarded
        last = nearest.specializations[-1]
        causes = [f"{path} changed" for path in changed.get(last, ())]
        free = last.assumptions.scalars if nearest is family and not refused else ()
        blameless = {arguments.passed[index].name for index in free}
        causes += differences(last.summary, arguments.summary, blameless)
        if refused and not last.assumptions.exact:
            causes.append("the last trace depended on the value of a size or an int")
        elif refused and not causes:
            causes.append("an array is misaligned, or overlaps one that is written")
        return "; ".join(causes) or "a captured array or a constant changed"

    def _publish(self, key: bytes, family: _Family) -> None:
        self._families.pop(key, None)
        self._families[key] = family
        # Those for exact layouts are the faster, and so are tried first.
        ranked = sorted(
            family.specializations, key=lambda specialization: not specialization.assumptions.exact
        )
        self._table[key] = tuple(specialization.entry for specialization in ranked)
        # A copy, since the death of a constant removes its family at any moment.
        families = self._families.copy()
        if sum(kept.size() for kept in families.values()) > MAX_SPECIALIZATIONS:
            oldest_key, oldest = next(iter(families.items()))
            if len(oldest.specializations) > 1:
                dropped = oldest.specializations.pop(0).entry
                kept = self._table.get(oldest_key, ())
                self._table[oldest_key] = tuple(entry for entry in kept if entry is not dropped)
            else:
                self._forget(oldest_key)

    def _watch(self, constant: object, key: bytes) -> object:
        try:
            return weakref.ref(constant, lambda _: self._forget(key))
        except TypeError:
            return constant

    def _forget(self, key: bytes) -> None:
        self._table.pop(key, None)
        self._families.pop(key, None)


@overload
def jit(function: Function, /, *, dynamic: bool = False, replay: bool = False) -> Jit: ...
@overload
def jit(*, dynamic: bool = False, replay: bool = False) -> Callable[[Function], Jit]: ...
def jit(
    function: Any = ..., /, *, dynamic: bool = False, replay: bool = False
) -> Jit | Callable[[Function], Jit]:
    """Makes `function` run as fused native code, on the device of its arguments.

    Sizes and ints start fixed and become symbolic once they change. With `dynamic=True` they are
    symbolic from the first call. With `replay=True`, calls on a GPU that repeat their sizes and
    numbers launch one recorded graph in place of their kernels.
    """
    for name, switch in (("dynamic", dynamic), ("replay", replay)):
        if not isinstance(switch, bool):
            raise KilnTypeError(f"jit: {name} must be True or False, not {switch!r}")
    if function is ...:
        return functools.partial(jit, dynamic=dynamic, replay=replay)
    if not callable(function):
        raise KilnTypeError(f"jit takes a function, not {type(function).__name__}")
    return Jit(function._function if isinstance(function, Jit) else function, dynamic, replay)
