"""Turns one of AOTAutograd's graphs into one Kiln function, node by node."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from kiln import _core
from kiln._base.torch_compat import opname_of, schema_of, tree_leaves
from kiln._torch.fx import inspection
from kiln._torch.fx.editing import BARRIER
from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.miniatures import ask_eager
from kiln._torch.fx.symbols import SYMBOLIC, is_symbolic, kind_of
from kiln._torch.fx.values import (
    DTYPES,
    HostScalar,
    Number,
    Opaque,
    Size,
    Tensor,
    UnsupportedError,
    holds,
    is_empty,
)
from kiln._torch.passes.placement import Placement
from kiln._torch.rules.float8 import computes_on_float8
from kiln._torch.rules.table import RULES, Lowering, Rule, require
from kiln._torch.translate.calls import Callout, Calls, Crossing, Operands
from kiln._torch.translate.draws import NodeDraws
from kiln._torch.translate.fallback import Fallbacks
from kiln._torch.translate.sources import Sources, sources_of

aten = torch.ops.aten

# They say what tracing has already checked.
_WITHOUT_EFFECT = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)

_ON_FLOATS = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
}

# Kiln's operation, and whether it takes the operands the other way round.
_COMPARISONS = {
    operator.eq: ("equal", False),
    operator.ne: ("not_equal", False),
    operator.lt: ("less", False),
    operator.le: ("less_equal", False),
    operator.gt: ("less", True),
    operator.ge: ("less_equal", True),
}


def _has_indices(node: Node) -> bool:
    given = [x for each, x in inspection.named_arguments(node) if each.name in ("index", "indices")]
    sources = [fake_of(x) for x in tree_leaves(given) if isinstance(x, Node)]
    return any(isinstance(x, torch.Tensor) and not is_empty(x) for x in sources)


@dataclasses.dataclass(frozen=True)
class Translation:
    module: _core.Module
    extern_calls: list[_core.ExternCall]
    callouts: list[Callout]  # one for each of those
    outputs: list[_core.Pick]
    constants: tuple[object, ...]  # the function's last arguments
    lowered: collections.Counter[str]
    fallbacks: list[tuple[str, str]]  # the operation, and why
    sources: Sources


class Translator:
    def __init__(
        self,
        graph: torch.fx.GraphModule,
        placement: Placement,
        name: str,
        *,
        exact: bool,
        replays: bool,
    ) -> None:
        self._exact = exact
        self._replays = replays
        self._graph = graph
        self._placement = placement
        self._builder = _core.TorchBuilder(name, exact)
        self._calls = Calls(self._builder)
        self._symbols = self._calls.symbols
        self._values: dict[Node, Any] = {}
        self._fallbacks = Fallbacks(self._calls, placement, self._values)
        self._constants: list[object] = []
        self._parameters: dict[int, int] = {}  # from a tensor's number to its position
        self._claimed: set[int] = set()  # the stages that stand for a node
        self._lowered = collections.Counter[str]()

    def run(self) -> Translation:
        nodes = self._graph.graph.nodes
        inputs = [*(node for node in nodes if node.op == "placeholder"), *self._read_attributes()]
        self._declare(inputs)
        self._compute_integers()
        for node in nodes:
            if node.op == "call_function":
                self._values[node] = self._translate(node)
        results = Operands(self._builder, self._symbols, first=len(inputs))
        for tensor, position in self._parameters.items():
            results.alias(tensor, position)
        returned = self._fallbacks.real(self._graph.graph.output_node().args[0])
        outputs = [self._output(value, results) for value in returned]
        return Translation(
            self._builder.finish(results.listed),
            self._calls.extern_calls,
            self._calls.callouts,
            outputs,
            tuple(self._constants),
            self._lowered,
            self._fallbacks.listed,
            sources_of(self._values, self._calls.callouts),
        )

    def _read_attributes(self) -> list[Node]:
        """Returns the nodes of those that are tensors."""
        tensors = []
        for node in self._graph.graph.nodes:
            if node.op == "get_attr":
                self._values[node] = operator.attrgetter(node.target)(self._graph)
                if isinstance(self._values[node], torch.Tensor):
                    self._constants.append(self._values[node])
                    tensors.append(node)
        return tensors

    def _declare(self, inputs: list[Node]) -> None:
        builder, symbols = self._builder, self._symbols
        fakes = {node: fake_of(node) for node in inputs}
        held = {node for node in inputs if self._placement.holds(node)}
        sizes = [size for node in held for size in (*fakes[node].shape, *fakes[node].stride())]
        size_symbols = {s for x in sizes if isinstance(x, SYMBOLIC) for s in x.node.expr.atoms()}

        # Symbols come before the expressions that are made of them.
        def is_compound(number: Any) -> bool:
            return isinstance(number, SYMBOLIC) and not number.node.expr.is_Symbol

        numbers = [node for node in inputs if is_symbolic(fakes[node])]
        scalars = {
            node: symbols.new(fakes[node], is_size=fakes[node].node.expr in size_symbols)
            for node in sorted(numbers, key=lambda node: is_compound(fakes[node]))
        }
        for node in inputs:
            for size in (*fakes[node].shape, *fakes[node].stride()) if node in held else ():
                if not is_compound(size):
                    symbols.declared(size)

        for position, node in enumerate(inputs):
            fake = fakes[node]
            if node in scalars:
                builder.scalar_parameter(scalars[node])
            elif node in held:
                shape, strides = ([*map(symbols.declared, x)] for x in (fake.shape, fake.stride()))
                tensor = builder.tensor_parameter(node.name, DTYPES[fake.dtype], shape, strides)
                self._values[node] = Tensor(tensor, fake)
            else:
                self._declare_other(node)
            if node in self._values:
                self._parameters[self._values[node].id] = position

        # What needs a call comes first, since kernels are not fused across one that gives numbers.
        for node in inputs:
            fake = fakes[node]
            if node in scalars:
                self._values[node] = self._number(fake)
            elif isinstance(fake, int | float):
                self._values[node] = fake
            elif node not in held:
                self._fallbacks.measure(self._values[node])
                if self._placement.is_host_scalar(fake) and self._placement.is_read(node):
                    self._read_host_scalar(node)

    def _declare_other(self, node: Node) -> None:
        self._values[node] = Opaque(self._builder.opaque_parameter(node.name), fake_of(node))

    def _compute_integers(self) -> None:
        """Arithmetic on Python's ints comes first, so that ATen can take over if it overflows."""
        symbols = self._symbols
        for node in self._graph.graph.nodes:
            number = fake_of(node)
            is_integer = is_symbolic(number) and kind_of(number) is int and node.op != "placeholder"
            if is_integer and symbols.knows(number):
                symbols.evaluate_early(number)

    def _number(self, number: Any) -> object:
        if not isinstance(number, SYMBOLIC):
            return number
        expr, kind = number.node.expr, kind_of(number)
        return Number(self._symbols.scalar(number), kind) if expr.free_symbols else kind(expr)

    def _read_host_scalar(self, node: Node) -> None:
        real = self._values[node]
        example = 0.0 if real.fake.dtype.is_floating_point else 0
        number = self._calls.number("item", aten._local_scalar_dense.default, [real], example)
        tensor = self._builder.astype(number.scalar, DTYPES[real.fake.dtype])
        self._claimed.add(tensor)
        self._values[node] = HostScalar(tensor, real.fake, real=real)

    def _translate(self, node: Node) -> object:
        fake = fake_of(node)
        if node.target is operator.getitem and isinstance(self._values[node.args[0]], list):
            return self._values[node.args[0]][node.args[1]]
        if node.target in _WITHOUT_EFFECT:
            return None
        if BARRIER in node.meta:
            return self._fallbacks.hide(node)
        if (computed := self._compute_float(node)) is not None:
            return computed
        if self._is_known_number(node):
            return self._number(fake)
        if (comparison := self._compare(node)) is not None:
            return comparison
        try:
            rule = self._placement.rule_for(node)
            require(rule is not None, "")
            value = self._lower(node, RULES[node.target])
        except UnsupportedError as reason:
            return self._fallbacks.run(node, str(reason))
        self._lowered[opname_of(node.target)] += 1
        return value

    def _is_known_number(self, node: Node) -> bool:
        fake = fake_of(node)
        if not isinstance(fake, (*SYMBOLIC, int, float)) or not inspection.is_arithmetic(node):
            return False
        values = (self._values[source] for source in node.all_input_nodes)
        return self._symbols.knows(fake) and not any(getattr(x, "measured", 0) for x in values)

    def _compute_float(self, node: Node) -> Number | None:
        """Step by step, since SymPy's expression has merged constants and rounds otherwise."""
        if node.target not in _ON_FLOATS or not isinstance(fake_of(node), torch.SymFloat):
            return None
        builder, values = self._builder, map_arg(node.args, self._values.__getitem__)
        numbers = [value for value in values if isinstance(value, Number)]
        others = [value for value in values if not isinstance(value, Number)]
        if not all(isinstance(x, int | float) and holds(torch.float64, x) for x in others):
            return None
        scalars = [x.scalar if isinstance(x, Number) else builder.constant(x) for x in values]
        floats = [builder.cast(scalar, "float64") for scalar in scalars]
        scalar = self._symbols.compute(_ON_FLOATS[node.target], floats, on_floats=True)
        return Number(scalar, float, measured=any(number.measured for number in numbers))

    def _compare(self, node: Node) -> Number | None:
        """Of ints that were read from tensors. What PyTorch says of the result is only assumed."""
        if node.target not in _COMPARISONS:
            return None
        name, is_swapped = _COMPARISONS[node.target]
        operands = []
        for value in map_arg(node.args, self._values.__getitem__):
            if isinstance(value, Number) and value.kind is int:
                operands.append(value.scalar)
            elif type(value) is int and abs(value) < 2**62:
                operands.append(self._builder.cast(value, "index"))
            else:
                return None
        scalar = self._builder.compute(name, operands[::-1] if is_swapped else operands)
        return Number(scalar, bool, measured=True)

    def _lower(self, node: Node, rule: Rule) -> object:
        require(not node.meta.get("unbacked_bindings"), "a size that depends on data")
        require(not computes_on_float8(node, rule), "arithmetic on float8")
        result = fake_of(node)
        if rule.gives_first:
            result = [result[0], *(None for _ in result[1:])]
        fakes = [result] if isinstance(result, torch.Tensor) else list(result or ())
        on_host = self._placement.is_host_scalar(result) and not schema_of(node.target).is_mutable
        for fake in fakes:
            if fake is not None:
                require(on_host or self._placement.can_hold(fake), inspection.describe(fake))
                require(self._symbols.describes(fake), "a size that depends on data")
                require(rule.is_view or not inspection.overlaps(fake), "an expanded result")
        for source in node.all_input_nodes:
            self._check_operand(source, on_host)

        answer = ask_eager(node.target, *map_arg((node.args, node.kwargs), fake_of))
        require(not answer.refuses, "eager refuses it")

        args, kwargs = inspection.arguments_of(node, self._values)
        if rule.is_view and self._placement.is_exposed(node):
            require(args[0].original is None, "a view of a view that ATen made")
        if fakes and all(fake is not None and is_empty(fake) for fake in fakes):
            # Whether eager checks the indices even so depends on the operation and the device.
            require(not _has_indices(node), "an empty result")
            made = [None] * len(fakes)
        else:
            draws = NodeDraws(node, self._calls, self._placement, self._exact)
            lowering = Lowering(
                self._builder,
                self._symbols,
                result,
                self._replays,
                draws,
                self._placement.stands_alone,
                node,
            )
            made = rule.lower(lowering, *args, **kwargs)
            if isinstance(result, torch.Tensor) or rule.gives_first:
                made = [made, *fakes[1:]]
        if schema_of(node.target).is_mutable:
            return args[0]
        base = args[0].root if rule.is_view else None
        values = list(itertools.starmap(self._finish(base), zip(made, fakes, strict=True)))
        if on_host:
            return self._fallbacks.postpone(HostScalar(values[0].id, result, node=node))
        return values[0] if isinstance(result, torch.Tensor) else values

    def _check_operand(self, source: Node, on_host: bool) -> None:
        value = self._values[source]
        if isinstance(value, Opaque):
            require(self._placement.is_host_scalar(value.fake), inspection.describe(value.fake))
            self._read_host_scalar(source)
        elif isinstance(value, Tensor):
            require(isinstance(value, HostScalar) or not on_host, "a copy to the CPU")
        else:
            require(not isinstance(value, list), "a list as an operand")

    def _finish(self, base: Tensor | None) -> Any:
        builder = self._builder

        def finish(tensor: int | None, fake: torch.Tensor | None) -> Tensor | None:
            if fake is None:
                return None
            dtype, shape = DTYPES[fake.dtype], self._symbols.sizes(fake.shape)
            if tensor is None:
                require(is_empty(fake), "a result that Kiln does not compute")
                tensor = builder.filled("empty", shape, dtype, builder.constant(False))
            elif base is None:
                if builder.dtype(tensor) != dtype or self._is_taken(tensor):
                    tensor = builder.astype(tensor, dtype)
                if [size == 1 for size in builder.shape(tensor)] != [size == 1 for size in shape]:
                    tensor = builder.filled("result", shape, dtype, tensor)
            self._claimed.add(tensor)
            if base is None:
                builder.set_strides(tensor, self._strides_of(fake))
            return Tensor(tensor, fake, base, computed=base is None)

        return finish

    def _strides_of(self, fake: torch.Tensor) -> list[Size]:
        return self._symbols.sizes(fake.stride())

    def _is_taken(self, tensor: int) -> bool:
        """Whether it stands for another node already."""
        return any(tensor in x for x in (self._claimed, self._parameters, self._fallbacks.held))

    def _output(self, value: Any, results: Operands) -> _core.Pick:
        if value is None:
            return _core.Pick(-1, False, [])
        if isinstance(value, int | float):
            constant = self._builder.constant(value)
            scalar = self._builder.cast(constant, "index") if type(value) is int else constant
            value = Number(scalar, type(value))
        if not isinstance(value, Crossing):
            value = self._fallbacks.pack(value)
        return results.pick(value)
