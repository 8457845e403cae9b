"""PyTorch's symbolic numbers as Kiln's scalars. Nothing here adds a guard to the graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch

from kiln import _core
from kiln._errors import KilnValueError
from kiln._torch.fx.python_arithmetic import evaluate_in_python
from kiln._torch.fx.values import Size, UnsupportedError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_MAX_INT = 2**63 - 1

# By the name of a SymPy class. They fold from the left.
_OPERATIONS = {
    "Add": "add",
    "Mul": "mul",
    "Max": "max",
    "Min": "min",
    "FloorDiv": "floor_div",
    "CleanDiv": "floor_div",
    "Mod": "mod",
    "PythonMod": "mod",
    "Abs": "abs",
    "And": "and",
    "Or": "or",
    "Not": "not",
    "Equality": "equal",
    "Unequality": "not_equal",
    "StrictLessThan": "less",
    "LessThan": "less_equal",
}
_SWAPPED = {"StrictGreaterThan": "less", "GreaterThan": "less_equal"}
_ON_FLOATS = {"IntTrueDiv": "div", "FloatTrueDiv": "div", "OpaqueUnaryFn_sqrt": "sqrt"}

# Calls a Python function of scalars at run time, for a result of this kind.
Evaluate = Callable[[Callable[..., Any], Sequence[_core.Scalar], type], _core.Scalar]


def is_symbolic(fake: object) -> bool:
    """Whether it is a number at run time. The ragged size of a nested tensor stays an object."""
    return isinstance(fake, SYMBOLIC) and not fake.node.is_nested_int()


def kind_of(number: object) -> type:
    if isinstance(number, bool | torch.SymBool):
        return bool
    return float if isinstance(number, float | torch.SymFloat) else int


def _kind_of_expression(expr: sympy.Basic) -> type:
    if not isinstance(expr, sympy.Expr):
        return bool
    return int if expr.is_integer else float


class Symbols:
    def __init__(self, builder: _core.TorchBuilder, evaluate: Evaluate) -> None:
        self._builder = builder
        self._evaluate = evaluate
        self._known: dict[sympy.Basic, _core.Scalar] = {}
        self.names: dict[sympy.Expr, str] = {}  # where PyTorch's own would tell a user nothing

    def knows(self, number: object) -> bool:
        """Whether the function can tell the number at this point."""
        return not isinstance(number, SYMBOLIC) or self._knows(number.node.expr)

    def evaluate_early(self, number: torch.SymInt) -> None:
        """A requirement is checked as soon as its symbols are known."""
        self._require("not_equal", [self.scalar(number), -_MAX_INT - 1], "an integer of 64 bits")

    def _require(self, comparison: str, operands: Sequence[Size], what: str) -> None:
        """ATen runs the calls for which it does not hold."""
        with contextlib.suppress(KilnValueError):  # then tracing has failed already
            self._builder.require(self._builder.compute(comparison, operands), f"expected {what}")

    def describes(self, fake: torch.Tensor) -> bool:
        return all(map(self.knows, (*fake.shape, *fake.stride())))

    def _knows(self, expr: sympy.Basic) -> bool:
        return expr in self._known or (not expr.is_Symbol and all(map(self._knows, expr.args)))

    def new(self, number: Any, *, is_size: bool = False) -> _core.Scalar:
        """A symbol that a parameter or a call is to bind. From now on it stands for `number`."""
        symbol = self._new(number, is_size)
        if isinstance(number, SYMBOLIC) and not self.knows(number):
            self._known[number.node.expr] = self.as_kind(symbol, kind_of(number))
        return symbol

    def new_unbacked(self, symbol: sympy.Symbol) -> _core.Scalar:
        kind = "int" if symbol.is_integer else "float"
        scalar = self._builder.symbol(kind, symbol.name, None)
        self._known.setdefault(symbol, scalar)
        return scalar

    def _new(self, number: Any, is_size: bool) -> _core.Scalar:
        name = str(number.node.expr) if isinstance(number, SYMBOLIC) else "number"
        name = self.names.get(number.node.expr, name) if isinstance(number, SYMBOLIC) else name
        if kind_of(number) is not int:
            return self._builder.symbol("float" if kind_of(number) is float else "int", name, None)
        low, high = (0, _core.MAX_SIZE) if is_size else (-_MAX_INT, _MAX_INT)
        hint = hint_of(number) if isinstance(number, SYMBOLIC) else None
        if hint is not None:
            # Dynamo guards these ranges. Those of numbers without hints are only assumed.
            bounds = number.node.shape_env.bound_sympy(number.node.expr)
            low, high = int(max(bounds.lower, low)), int(min(bounds.upper, high))
            if not low <= hint <= high:  # such calls are ATen's
                hint, low, high = None, -_MAX_INT, _MAX_INT
        return self._builder.bounded_symbol(name, hint, low, high)

    def as_kind(self, symbol: _core.Scalar, kind: type) -> _core.Scalar:
        """A bool arrives as an int."""
        return self._builder.compute("not_equal", [symbol, 0]) if kind is bool else symbol

    def declared(self, size: int | torch.SymInt) -> Size:
        """An extent or stride of a parameter: what it must be, or else a symbol that it binds."""
        if not isinstance(size, torch.SymInt):
            return size
        try:
            return self._convert(size.node.expr, self._convert_natively)
        except UnsupportedError:
            symbol = self._known[size.node.expr] = self._new(size, is_size=True)
            return symbol

    def size(self, size: int | torch.SymInt) -> Size:
        return self.scalar(size) if isinstance(size, torch.SymInt) else size

    def sizes(self, sizes: Iterable[int | torch.SymInt]) -> list[Size]:
        return [self.size(size) for size in sizes]

    def scalar(self, number: Any) -> _core.Scalar:
        return self._convert_somehow(number.node.expr)

    def of_expression(self, expr: sympy.Basic) -> _core.Scalar:
        return self._convert_somehow(expr)

    def define(self, expr: sympy.Basic, scalar: _core.Scalar) -> None:
        self._known[expr] = scalar

    def _convert_natively(self, expr: sympy.Basic) -> _core.Scalar:
        return self._convert(expr, self._convert_natively)

    def _convert_somehow(self, expr: sympy.Basic) -> _core.Scalar:
        if expr not in self._known:
            if not self._knows(expr):
                raise UnsupportedError(f"nothing tells the value of {expr}")
            try:
                self._known[expr] = self._convert(expr, self._convert_somehow)
            except UnsupportedError:
                self._known[expr] = self._in_python(expr)
        return self._known[expr]

    def _in_python(self, expr: sympy.Basic) -> _core.Scalar:
        symbols = sorted(expr.free_symbols, key=str)
        kind = _kind_of_expression(expr)

        def evaluate(*values: float) -> Any:
            return kind(evaluate_in_python(expr, dict(zip(symbols, values, strict=True))))

        return self._evaluate(evaluate, list(map(self._convert_somehow, symbols)), kind)

    def _convert(
        self, expr: sympy.Basic, convert: Callable[[sympy.Basic], _core.Scalar]
    ) -> _core.Scalar:
        builder = self._builder
        if expr in self._known:
            return self._known[expr]
        if expr.is_Integer:
            if abs(int(expr)) > _MAX_INT:
                raise UnsupportedError(f"{expr} needs more than 64 bits")
            return builder.cast(builder.constant(int(expr)), "index")
        if expr.is_Number:
            return builder.constant(float(expr))
        if expr in (sympy.true, sympy.false):
            return builder.constant(bool(expr))
        name, args = type(expr).__name__, expr.args
        if name == "Pow" and args[1].is_Integer and 0 < args[1] <= 8:
            name, args = "Mul", (args[0],) * int(args[1])
        if name == "ToFloat":
            return builder.cast(convert(args[0]), "float64")
        if name in _SWAPPED:
            args = args[::-1]
        operation = _OPERATIONS.get(name) or _SWAPPED.get(name) or _ON_FLOATS.get(name)
        inexact = any(arg.is_Rational and not arg.is_Integer for arg in args)
        if operation is None or inexact:
            raise UnsupportedError(f"Kiln cannot compute {expr}")
        operands = [convert(arg) for arg in args]
        on_floats = name in _ON_FLOATS or float in map(_kind_of_expression, args)
        if on_floats:
            operands = [builder.cast(operand, "float64") for operand in operands]
        return self.compute(operation, operands, on_floats=on_floats)

    def compute(
        self, operation: str, operands: Sequence[_core.Scalar], *, on_floats: bool
    ) -> _core.Scalar:
        """Where Python would raise, the call is ATen's."""
        builder = self._builder
        zero = builder.constant(0.0) if on_floats else 0
        if operation in ("floor_div", "mod", "div"):
            self._require("not_equal", [operands[1], zero], "a divisor other than 0")
        elif operation == "sqrt":
            self._require("less_equal", [zero, operands[0]], "a number with a square root")
        if len(operands) == 1:
            return builder.compute(operation, operands)
        return functools.reduce(lambda a, b: builder.compute(operation, [a, b]), operands)


def hint_of(size: int | torch.SymInt) -> int | None:
    """The value that it had when the graph was traced, unless it depends on data or is ragged."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if hint is None or isinstance(hint, torch.SymInt) else int(hint)
