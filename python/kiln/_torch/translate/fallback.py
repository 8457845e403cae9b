"""Runs the nodes that Kiln has no rule for through ATen, as calls of the compiled function."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import resolve_unbacked_bindings

from kiln._base.torch_compat import OperatorBase, detect_fake_mode, key_get, schema_of, tree_leaves
from kiln._torch.fx import inspection
from kiln._torch.fx.inspection import fake_of, schema_or_none
from kiln._torch.fx.symbols import SYMBOLIC, is_symbolic, kind_of
from kiln._torch.fx.values import HostScalar, Number, Opaque, Tensor, is_plain
from kiln._torch.passes.effects import may_interrupt
from kiln._torch.passes.placement import Placement
from kiln._torch.translate.calls import Callee, Calls, adapt
from kiln._torch.translate.custom_layouts import callable_for
from kiln._torch.translate.native import identity
from kiln._torch.translate.sources import REASON

aten = torch.ops.aten


def _new_symbols(node: Node) -> dict[Any, Any]:
    """The numbers that depend on data and that the node tells, each with its path in the result."""
    if not (bindings := node.meta.get("unbacked_bindings")):
        return {}
    examples = [fake_of(each) for each in (node, *node.all_input_nodes)]
    mode = detect_fake_mode(tree_leaves(examples))
    return dict(resolve_unbacked_bindings(mode.shape_env, bindings))


def _dimension_at(path: Sequence[Any]) -> tuple[Any, int] | None:
    """If the path leads from a tensor to a size or stride: the operation that reads it, and how."""
    method = getattr(path[0], "name", None) if len(path) == 2 else None
    return (getattr(aten, method).int, path[1].idx) if method in ("size", "stride") else None


class Fallbacks:
    def __init__(self, calls: Calls, placement: Placement, values: dict[Node, Any]) -> None:
        self._calls = calls
        self._symbols = calls.symbols
        self._placement = placement
        self._values = values
        self._postponed: dict[Node, HostScalar] = {}  # in the order of the graph
        self.held: set[int] = set()  # the results that kernels can read
        self.listed: list[tuple[str, str]] = []

    def postpone(self, scalar: HostScalar) -> HostScalar:
        self._postponed[scalar.node] = scalar
        return scalar

    def real(self, arguments: Any) -> Any:
        """`arguments` with values that ATen can take in place of their nodes."""
        wanted: list[Node] = []
        map_arg(arguments, wanted.append)
        self._catch_up(wanted)

        def value_of(node: Node) -> Any:
            value = self._values[node]
            if isinstance(value, HostScalar):
                return value.real
            return getattr(value, "original", None) or value

        return map_arg(arguments, value_of)

    def _catch_up(self, wanted: list[Node]) -> None:
        needed = set()
        while wanted:
            node = wanted.pop()
            if node in self._postponed and node not in needed:
                needed.add(node)
                wanted += node.all_input_nodes
        for node in sorted(needed):
            scalar = self._postponed.pop(node)
            scalar.real = self.run(node, "its result is needed on the CPU")

    def measure(self, value: Opaque) -> None:
        """Asks an opaque tensor for the sizes that nothing else tells."""
        fake = value.fake
        if isinstance(fake, torch.Tensor) and not fake.is_nested:
            for axis, size in enumerate(fake.shape):
                if not self._symbols.knows(size):
                    self._calls.number("size", aten.size.int, [value, axis], size)

    def pack(self, value: object) -> Opaque:
        """Any structure of values and constants as one object."""
        return Opaque(self._calls.add(adapt("pack", identity, [value], {}, [()]), [None])[0])

    def hide(self, node: Node) -> Any:
        """Passes its operand through a call that does nothing."""
        return self._call(node, "unpack", identity, self.real(node.args), {}, [])

    def run(self, node: Node, reason: str) -> Any:
        target = callable_for(node)
        name = inspection.name_of(node.target)
        if isinstance(node.target, OperatorBase):
            self.listed.append((name, reason))
            node.meta[REASON] = reason
        schema = schema_or_none(node.target)
        if schema is not None and schema.is_mutable:
            # What may yet be wanted is made while its operands are unchanged.
            self._catch_up([x for x in self._postponed if any(user > node for user in x.users)])
        args, kwargs = self.real((node.args, node.kwargs))
        writes = self._written(node) if schema is not None else []
        writes = list(dict.fromkeys((*writes, *self._written_after(node))))
        paths = _new_symbols(node)
        result = fake_of(node)
        is_new_number = (
            node.users and isinstance(result, SYMBOLIC) and [*paths] == [result.node.expr]
        )
        if not paths or is_new_number:
            return self._call(node, name, target, args, kwargs, writes)
        callee = adapt(name, target, args, kwargs, [()], node)
        whole = self._run_for_sizes(callee, paths, result, writes)
        return self._call(node, "unpack", identity, [whole], {}, [])

    def _written_after(self, node: Node) -> list[int]:
        """The inputs that must be unchanged if the call fails. It claims to write them.

        Calls keep their order, so the last of those that may fail does it for all.
        """
        if not may_interrupt(node) or not (updates := inspection.input_updates(node.graph)):
            return []
        later = itertools.takewhile(lambda x: x is not node, reversed(node.graph.nodes))
        if any(self._placement.rule_for(x) is None and may_interrupt(x) for x in later):
            return []
        targets = [self._values.get(target) for target in updates]
        return [target.root.id for target in targets if type(target) is Tensor]

    def _written(self, node: Node) -> list[int]:
        """The tensors that the call writes, and those that must be real for it to alias them."""
        args, kwargs = inspection.arguments_of(node, self._values)
        written = []
        for position, parameter in enumerate(schema_of(node.target).arguments):
            if parameter.alias_info is None:
                continue
            given = kwargs.get(parameter.name) if parameter.kwarg_only else args[position]
            for value in tree_leaves(given):
                is_passed = type(value) is Tensor and value.original is None
                if is_passed and (parameter.alias_info.is_write or value.root.computed):
                    written.append(value.root.id)
        return list(dict.fromkeys(written))

    def _run_for_sizes(
        self, callee: Callee, paths: dict[Any, Any], fake: Any, writes: list[int]
    ) -> Opaque:
        """Runs an operation whose sizes or result PyTorch could not know while tracing."""
        numbers = [(self._symbols.new_unbacked(s), int if s.is_integer else float) for s in paths]
        dimensions = [found for path in paths.values() if (found := _dimension_at(path))]
        if len(dimensions) == len(numbers):
            whole = Opaque(self._calls.add(callee, [None], writes)[0], fake)
            for number, (reader, axis) in zip(numbers, dimensions, strict=True):
                self._calls.add(adapt("size", reader, [whole, axis], {}, [()]), [number])
            return whole

        def measuring(*values: object) -> tuple[object, ...]:
            (result,) = callee.function(*values)
            return result, *(key_get(result, path) for path in paths.values())

        in_python = dataclasses.replace(callee, function=measuring, native_call=None)
        return Opaque(self._calls.add(in_python, [None, *numbers], writes)[0])

    def _call(
        self, node: Node, name: str, target: Any, args: Any, kwargs: Any, writes: list[int]
    ) -> Any:
        result = fake_of(node)
        parts = inspection.parts_in_use(node) if isinstance(result, list | tuple) else None
        wanted: dict[tuple[int, ...], tuple[Any, list[Node]]]
        if parts is None:
            wanted = {(): (result, [node])} if node.users else {}
        else:
            wanted = {(index,): (result[index], takers) for index, takers in parts.items()}
        declared = [self._declare(*part) for part in wanted.values()]
        callee = adapt(name, target, args, kwargs, list(wanted), node)
        if self._placement.is_exposed(node) and self._may_be_misaligned(node):
            ids = self._calls.add(callee, [None] * len(declared), writes)
            make = self._value_beside_original
        else:
            ids, make = self._calls.add(callee, declared, writes), self._value
        values = {
            path: make(fake, how, number)
            for (path, (fake, _)), how, number in zip(wanted.items(), declared, ids, strict=True)
        }
        if parts is None:
            return values.get(())
        return [values.get((index,)) for index in range(len(result))]

    def _may_be_misaligned(self, node: Node) -> bool:
        if not self._placement.inherits_place(node):
            return False
        base, result = self._values[node.all_input_nodes[0]], fake_of(node)
        offset = result.storage_offset() if is_plain(result) else None
        is_at_start = type(offset) is int and offset == 0
        return not (is_at_start and isinstance(base, Tensor) and base.root.computed)

    def _declare(self, fake: Any, takers: list[Node]) -> Any:
        if is_symbolic(fake) or isinstance(fake, int | float):
            return self._symbols.new(fake), kind_of(fake)
        read = is_plain(fake) and any(map(self._placement.holds, takers))
        # A result that is said to be expanded may not be, and then no copy could make it so.
        usable = read and self._symbols.describes(fake) and not inspection.overlaps(fake)
        return fake if usable else None

    def _value(self, fake: Any, declared: Any, number: int) -> object:
        if isinstance(declared, tuple):
            symbol, kind = declared
            return Number(self._symbols.as_kind(symbol, kind), kind, measured=True)
        if declared is None:
            return Opaque(number, fake)
        self.held.add(number)
        return Tensor(number, fake)

    def _value_beside_original(self, fake: Any, declared: Any, number: int) -> object:
        """Kernels get a copy of a misaligned result. ATen and the caller get the result itself."""
        original = Opaque(number, fake)
        if declared is None:
            return original
        (held,) = self._calls.add(adapt("unpack", identity, [original], {}, [()]), [declared])
        value = self._value(fake, declared, held)
        return dataclasses.replace(value, original=original) if isinstance(value, Tensor) else value
