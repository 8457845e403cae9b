"""Turns a traced graph into a function that makes no call, or says what would need one."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from kiln import _core
from kiln._base.torch_compat import (
    OperatorBase,
    is_contiguous_or_false,
    is_dense_or_false,
    unset_fake_temporarily,
)
from kiln._errors import KilnValueError
from kiln._torch.export.graph import is_constant
from kiln._torch.export.inputs import Inputs, linear_form
from kiln._torch.fx import inspection
from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.values import DTYPES, Number, Size, Tensor
from kiln._torch.passes.placement import Placement
from kiln._torch.rules.table import Rule
from kiln._torch.translate.translator import Translator

aten = torch.ops.aten


class WithoutAten(Placement):
    """Takes every rule that is right, however fast ATen would be."""

    stands_alone = True

    def rule_for(self, node: Node) -> Rule | None:
        return self._right_rule(node)

    def is_read(self, node: Node) -> bool:
        return True


def _bytes_of(tensor: torch.Tensor) -> bytes:
    with unset_fake_temporarily():
        return bytes(tensor.cpu().contiguous().view(-1).view(torch.uint8).tolist())


class ExportTranslator(Translator):
    def __init__(self, graph: GraphModule, placement: Placement, name: str, inputs: Inputs) -> None:
        super().__init__(graph, placement, name, exact=False, replays=False)
        self._inputs = inputs
        self._symbols.names.update(inputs.names)

    def module(self) -> _core.Module:
        parameters = self._name_parameters()
        self._declare([*parameters, *self._read_attributes()])
        self._solve_sizes()
        for node in self._graph.graph.nodes:
            if node.op == "call_function":
                self._values[node] = self._translate(node)
        for guard in self._inputs.shapes.guards:
            self._require(guard.expr)
        returned = self._graph.graph.output_node().args[0]
        self._refuse_calls([*parameters, *returned])
        module = self._builder.finish([*map(self._result, returned)])
        module = module._with_constants([*map(_bytes_of, self._constants)])
        return module._with_exact_parameters(self._exact_places(parameters))

    def _name_parameters(self) -> list[Node]:
        """The graph's inputs, and a new one for each number that the export fixed."""
        graph, parameters = self._graph.graph, []
        traced = iter(graph.find_nodes(op="placeholder"))
        for spec, example in zip(self._inputs.specs, self._inputs.examples, strict=True):
            if isinstance(example, str | None):
                continue
            node = torch.fx.Graph().placeholder("fixed") if is_constant(example) else next(traced)
            node.name = spec.arg.name
            node.meta.setdefault("val", example)
            node.meta["is_weight"] = spec.kind is not InputKind.USER_INPUT
            parameters.append(node)
        return parameters

    def _declare_other(self, node: Node) -> None:
        fixed, builder = fake_of(node), self._builder
        if not isinstance(fixed, int | float):
            super()._declare_other(node)
            return
        is_float = isinstance(fixed, float)
        given = builder.symbol("float" if is_float else "int", node.name, None)
        builder.scalar_parameter(given)
        if math.isnan(fixed):
            holds = builder.compute("not_equal", [given, given])
        else:
            number = builder.constant(fixed) if is_float else int(fixed)
            holds = builder.compute("equal", [given, number])
        builder.require(holds, f"{node.name} must be {fixed}, as it was in the export")

    def _solve_sizes(self) -> None:
        """Finds `n` where the inputs only have sizes such as `2 * n`."""
        builder, symbols = self._builder, self._symbols
        for expr, name in self._inputs.names.items():
            symbol, factor, offset = linear_form(expr)  # type: ignore[misc]
            if expr != symbol and self._inputs.shapes.replace(symbol) == symbol:
                multiple = builder.compute("sub", [symbols.of_expression(expr), offset])
                divides = builder.compute("equal", [builder.compute("mod", [multiple, factor]), 0])
                builder.require(
                    divides, f"{name} must be {expr.subs(symbol, sympy.Symbol('n'))} for some n"
                )
                symbols.define(symbol, builder.compute("floor_div", [multiple, factor]))

    def _require(self, condition: sympy.Basic) -> None:
        condition = self._inputs.shapes.replace(condition)
        names = {expr: sympy.Symbol(name) for expr, name in self._inputs.names.items()}
        if condition is not sympy.true:
            message = f"the exported program needs {condition.xreplace(names)}"
            self._builder.require(self._symbols.of_expression(condition), message)

    def _translate(self, node: Node) -> object:
        if node.target is not aten._assert_scalar.default:
            return super()._translate(node)
        condition = self._values[node.args[0]] if isinstance(node.args[0], Node) else node.args[0]
        scalar = condition.scalar if isinstance(condition, Number) else None
        if not getattr(condition, "measured", False):
            self._builder.require(scalar or self._builder.constant(bool(condition)), node.args[1])
        return None

    def _strides_of(self, fake: torch.Tensor) -> list[Size]:
        """Without `max(n, 1)`, which matters only if it is empty, and hides that it is dense."""
        sizes = [size for size in fake.shape if isinstance(size, torch.SymInt)]
        floors = [(torch.sym_max(size, 1), size.node.expr) for size in sizes]
        plain = {x.node.expr: expr for x, expr in floors if isinstance(x, torch.SymInt)}
        return [
            x if isinstance(x, int) else self._symbols.of_expression(x.node.expr.xreplace(plain))
            for x in fake.stride()
        ]

    def _refuse_calls(self, crossing: Sequence[Any]) -> None:
        """`crossing` has the parameters and the results, which must be on the one device."""
        needs = collections.Counter(
            f"{name} ({why})" if why else name for name, why in self._fallbacks.listed
        )
        for call in self._calls.callouts:
            if call.node is not None and call.name == "reserve":
                needs[f"{inspection.name_of(call.node.target)} (PyTorch's generator)"] += 1
            elif call.name == "arithmetic" or (
                call.node is not None
                and call.name != "unpack"
                and call.node.target is not operator.getitem
                and not isinstance(call.node.target, OperatorBase)
            ):
                needs[f"{call.name} (on Python's numbers)"] += 1
        for node in crossing:
            fake = fake_of(node) if isinstance(node, Node) else None
            if isinstance(fake, torch.Tensor) and not self._placement.can_hold(fake):
                where = f"beside {self._placement.device}"
                needs[f"{node.name} ({inspection.describe(fake)}, {where})"] += 1
        needs = needs or collections.Counter(call.name for call in self._calls.callouts)
        if needs:
            lines = [f"\n  {what}{f', {n} times' if n > 1 else ''}" for what, n in needs.items()]
            raise KilnValueError(
                "from_torch: a module cannot call PyTorch, which these need:" + "".join(lines)
            )

    def _result(self, returned: Any) -> int | _core.Scalar:
        value = self._values[returned] if isinstance(returned, Node) else returned
        if isinstance(value, Tensor):
            # A new stage is row-major, and fuses with what it copies.
            is_ready = value.computed and is_contiguous_or_false(value.fake)
            return value.id if is_ready else self._builder.astype(value.id, DTYPES[value.dtype])
        if isinstance(value, Number):
            return value.scalar
        constant = self._builder.constant(value)
        return self._builder.cast(constant, "index") if type(value) is int else constant

    def _exact_places(self, parameters: Sequence[Node]) -> list[int]:
        """Weights need no kernels for other layouts. For the rest the meaning depends on it."""
        graph = self._graph.graph
        sees_memory = any("as_strided" in inspection.opname_or_empty(x.target) for x in graph.nodes)
        return [
            at
            for at, node in enumerate(parameters)
            if torch.is_tensor(fake_of(node))
            if sees_memory
            or any(inspection.writes_first(user, node) for user in node.users)
            or (node.meta["is_weight"] and is_dense_or_false(fake_of(node)))
        ]
