"""Describes an exported program's inputs anew, for tracing it again.

PyTorch exports as if no dynamic size were 0 or 1, and then accepts those all the same. These
descriptions have the true ranges, so whatever tracing assumes of a size shows as a guard.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from kiln._base.torch_compat import ConstantSource, FakeTensorMode, guards_function_of
from kiln._errors import KilnTypeError
from kiln._torch.fx.inspection import describe, fake_of
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import is_plain


def linear_form(expr: sympy.Expr) -> tuple[sympy.Symbol, int, int] | None:
    """The symbol, factor and offset of a size such as `2 * n + 1`."""
    offset, term = expr.as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    return (symbol, int(factor), int(offset)) if symbol.is_Symbol and factor.is_Integer else None


class Inputs:
    def __init__(self, exported: ExportedProgram) -> None:
        self.shapes = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shapes, allow_non_fake_inputs=True)
        self.names: dict[sympy.Expr, str] = {}  # of the sizes that give the symbols their values
        self._ranges = exported.range_constraints
        self._symbols: dict[sympy.Symbol, sympy.Symbol] = {}
        self.specs = exported.graph_signature.input_specs
        traced = [fake_of(node) for node in exported.graph.find_nodes(op="placeholder")]
        self._make_symbols(traced)
        self.examples = [
            self._like(x, spec.arg.name) for x, spec in zip(traced, self.specs, strict=True)
        ]
        if (check := guards_function_of(exported)) is not None:
            pairs = zip(self.examples, self.specs, strict=True)
            check(*(x for x, spec in pairs if spec.kind is InputKind.USER_INPUT))

    def _make_symbols(self, traced: Sequence[Any]) -> None:
        numbers = []
        for x, spec in zip(traced, self.specs, strict=True):
            if isinstance(x, torch.SymInt):
                numbers.append((spec.arg.name, x))
            elif is_plain(x):
                for axis, size in enumerate(x.shape):
                    if isinstance(size, torch.SymInt):
                        numbers.append((f"{spec.arg.name}.shape[{axis}]", size))
        for name, number in sorted(numbers, key=lambda x: not x[1].node.expr.is_Symbol):
            form = linear_form(number.node.expr)
            if form is None or form[0] in self._symbols:
                continue
            old, factor, offset = form
            known = self._ranges.get(old) or number.node.shape_env.bound_sympy(old)
            low, high = known.lower, known.upper
            # PyTorch cannot tell a least size of 2 from one of 1, and accepts both.
            low = 1 if low == 2 else low
            given = hint_of(number)
            hint = int(max(low, min(2, high))) if given is None else (given - offset) // factor
            low = min(low, hint)
            new = self.shapes.create_symbol(
                hint, ConstantSource(str(old)), DimDynamic.DYNAMIC, positive=bool(low > 0) or None
            )
            self.shapes.constrain_symbol_range(new, low, high)
            self._symbols[old] = new
            self.names[factor * new + offset] = name

    def _number(self, number: int | torch.SymInt) -> Any:
        if not isinstance(number, torch.SymInt):
            return number
        return self.shapes.create_symintnode(number.node.expr.xreplace(self._symbols), hint=None)

    def _like(self, x: Any, name: str) -> Any:
        if isinstance(x, torch.SymInt):
            return self._number(x)
        if x is None or isinstance(x, int | float | str):
            return x
        if not is_plain(x) or hasattr(x, "__tensor_flatten__"):
            what = f"a {type(x).__name__}" if is_plain(x) else describe(x)
            raise KilnTypeError(f"from_torch: the input {name} is {what}, which Kiln cannot take")
        shape, strides = [*map(self._number, x.shape)], [*x.stride()]
        if any(isinstance(each, torch.SymInt) for each in (*shape, *strides)):
            step = 1
            for axis in reversed(order_of(x)):
                strides[axis], step = step, step * shape[axis]
        with self.mode:
            return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)


def order_of(x: torch.Tensor) -> list[int]:
    """Its axes from the outermost in memory to the innermost. Expanded ones keep their places."""
    strides = [hint_of(stride) or 0 for stride in x.stride()]
    moved = [at for at, stride in enumerate(strides) if stride and hint_of(x.shape[at]) != 1]
    places = dict(zip(moved, sorted(moved, key=lambda at: -strides[at]), strict=True))
    return [places.get(at, at) for at in range(x.dim())]
