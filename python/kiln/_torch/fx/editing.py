"""Adds nodes to a traced graph, each with the fake value that tracing would have given it."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from kiln._base.torch_compat import DisableAutocast, is_contiguous_or_false
from kiln._torch.fx.aliases import are_equal
from kiln._torch.fx.inspection import fake_of, is_view
from kiln._torch.fx.symbols import hint_of

aten = torch.ops.aten

Extent: TypeAlias = int | torch.SymInt

# What a new node takes over from the one that it stands for: its pass, and its place in the source.
_INHERITED = ("partitioner_tag", "stack_trace", "nn_module_stack", "seq_nr", "custom")
# By the name of a SymPy class. They fold from the left.
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}

# Marks an `alias` that the compiler cannot see through. Its operand is complete by then, and
# nothing that is computed from it is taken for equal to anything else.
BARRIER = "kiln_is_barrier"


def _terms_of(expr: sympy.Basic) -> tuple[Any, Sequence[sympy.Basic]]:
    if expr.is_Pow and expr.args[1].is_Integer and expr.args[1] > 0:
        return operator.mul, expr.args[:1] * int(expr.args[1])
    return _ARITHMETIC.get(type(expr).__name__), expr.args


def _summary(value: object, with_place: bool) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    return (
        id(value) if with_place else f"{value.dtype} {value.device} {value.shape} {value.stride()}"
    )


def _memory_order(fake: torch.Tensor) -> list[int]:
    return sorted(range(fake.dim()), key=lambda axis: -(hint_of(fake.stride(axis)) or 0))


def _dense_strides(shape: Sequence[Extent], order: Sequence[int]) -> list[Extent]:
    return [
        math.prod(shape[x] for x in order[order.index(axis) + 1 :]) for axis in range(len(shape))
    ]


class Editor:
    """Inserts before `place`. Arguments may be symbolic sizes, which it computes from inputs."""

    def __init__(self, place: Node, *, like: Node | None = None) -> None:
        self._place = place
        self._meta = {key: x for key, x in (like or place).meta.items() if key in _INHERITED}
        self._fakes: dict[object, Any] = {}
        inputs = place.graph.find_nodes(op="placeholder")
        self._numbers = {
            fake_of(x).node.expr: x for x in inputs if isinstance(fake_of(x), torch.SymInt)
        }

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """It adds no guard, so it is for operations whose like the graph has already."""
        args = map_aggregate(args, self.size)
        return self.described(
            self._fake(op, *map_arg(args, fake_of), **kwargs), op, *args, **kwargs
        )

    def _fake(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """With symbolic sizes each takes PyTorch long, so equal calls share one."""
        places = getattr(op, "is_view", True)
        key = op, repr(map_aggregate((args, kwargs), lambda x: _summary(x, places)))
        if key not in self._fakes:
            mode = self._fake_mode
            silence = mode.shape_env.suppress_guards if mode.shape_env else contextlib.nullcontext
            with mode, torch.no_grad(), DisableAutocast(), silence():
                self._fakes[key] = op(*args, **kwargs)
        return self._fakes[key]

    @functools.cached_property
    def _fake_mode(self) -> Any:
        fakes = map(fake_of, self._place.graph.nodes)
        return next(fake.fake_mode for fake in fakes if hasattr(fake, "fake_mode"))

    def dense(self, like: torch.Tensor, shape: Sequence[Extent], dtype: torch.dtype) -> Any:
        """A fake with no gaps, whose axes lie in memory in the order of those of `like`."""
        strides = _dense_strides(shape, _memory_order(like))
        return self._fake(
            aten.empty_strided.default, shape, strides, dtype=dtype, device=like.device
        )

    def described(self, fake: object, op: Any, *args: Any, **kwargs: Any) -> Node:
        """A call whose result is known to be like `fake`."""
        args = map_aggregate(args, self.size)
        with self._place.graph.inserting_before(self._place):
            node = self._place.graph.call_function(op, args, kwargs)
        node.meta = {**self._meta, "val": fake}
        return node

    def knows(self, size: Extent) -> bool:
        return isinstance(size, int) or self._knows(size.node.expr)

    def _knows(self, expr: sympy.Basic) -> bool:
        if expr.is_Integer or expr in self._numbers:
            return True
        combine, terms = _terms_of(expr)
        return combine is not None and all(map(self._knows, terms))

    def size(self, size: Any) -> Any:
        """The node of a symbolic size that it `knows`. Anything else stays as it is."""
        return self._number(size.node.expr) if isinstance(size, torch.SymInt) else size

    def _number(self, expr: sympy.Basic) -> Any:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._numbers:
            combine, terms = _terms_of(expr)
            self._numbers[expr] = functools.reduce(
                lambda *pair: self.described(combine(*map_arg(pair, fake_of)), combine, *pair),
                map(self._number, terms),
            )
        return self._numbers[expr]

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if fake_of(x).dtype == dtype else self(aten._to_copy.default, x, dtype=dtype)

    def contiguous(self, x: Node) -> Node:
        if is_contiguous_or_false(fake_of(x)):
            return x
        return self(aten.clone.default, x, memory_format=torch.contiguous_format)

    def reshape(self, x: Node, shape: Sequence[Extent]) -> Node:
        if are_equal(tuple(fake_of(x).shape), tuple(shape)):
            return x
        x, strides = self.contiguous(x), _dense_strides(shape, range(len(shape)))
        view = self._fake(aten.as_strided.default, fake_of(x), [*shape], strides)
        return self.described(view, aten.view.default, x, [*shape])

    def barrier(self, x: Node) -> Node:
        node = self(aten.alias.default, x)
        node.meta[BARRIER] = True
        return node

    def replace(self, old: Node, new: Node) -> Node:
        """Gives the users of a dense tensor a new one of its type and layout, under its name."""
        like = fake_of(old)
        new = self.cast(new, like.dtype)
        if not are_equal(fake_of(new).stride(), like.stride()):
            order = _memory_order(like)
            dense = self.contiguous(self(aten.permute.default, new, order))
            new = self(aten.permute.default, dense, [*map(order.index, range(like.dim()))])
        if is_view(new):
            new = self(aten.clone.default, new)
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)
        new.name = old.name
        return new
