"""Pickles FX graphs with their fake values, which come back in a fake mode of their own."""

from __future__ import annotations

import collections
import functools
import io
import operator
import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate

from kiln._base.torch_compat import (
    CHECKPOINT_CONTEXT_KEY,
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    LazyGraphModule,
    OpOverload,
    OpOverloadPacket,
    is_zero_tensor,
    storage_address,
    unset_fake_temporarily,
)
from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.symbols import SYMBOLIC, kind_of

# Of PyTorch's metadata, what Kiln reads after the partition. Its own keys are all kept.
_METADATA = {"val", "desc", "partitioner_tag", "unbacked_bindings", "stack_trace"}
# What a shape environment knows of its symbols. Not every version has them all.
_FACTS = (
    *("backed_var_to_val", "var_to_hint_override", "var_to_range", "size_like", "divisible"),
    *("replacements", "axioms", "unbacked_renamings"),
)
_SYMBOLIC_TYPES = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}


class UnsavableError(Exception):
    """A graph cannot be kept for another process. The message says why."""


class _Symbolic(NamedTuple):
    expr: Any
    kind: type
    hint: Any


def _plain(number: Any) -> Any:
    if not isinstance(number, SYMBOLIC):
        return number
    if number.node.is_nested_int():
        raise UnsavableError("it has a nested tensor")
    return _Symbolic(number.node.expr, kind_of(number), number.node.hint)


def facts_of(shape_env: ShapeEnv | None) -> dict[str, Any]:
    return {name: getattr(shape_env, name) for name in _FACTS if hasattr(shape_env, name)}


class Loader:
    """Rebuilds graphs that share their symbols. `stacks` renames their places in the source."""

    def __init__(self, facts: Mapping[str, Any], stacks: Mapping[str, str]) -> None:
        self._shape_env, self._stacks = ShapeEnv(), stacks
        for name, known in facts.items():
            getattr(self._shape_env, name).update(known)
        self._shape_env.var_to_range_sloc = collections.defaultdict(types.SimpleNamespace)
        self.mode = FakeTensorMode(shape_env=self._shape_env, allow_non_fake_inputs=True)
        # Most of a model's tensors are like some other, and a fake is slow to make.
        self.number = functools.cache(self._make_number)
        self.tensor = functools.cache(self._make_tensor)
        self._storage = functools.cache(lambda _: torch.UntypedStorage(0, device="meta"))

    def load(self, data: bytes) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(data))
        unpickler.persistent_load = lambda _: self  # type: ignore[method-assign]
        with unset_fake_temporarily(), self._shape_env.suppress_guards():
            return unpickler.load()

    def _make_number(self, number: Any) -> Any:
        if not isinstance(number, _Symbolic):
            return number
        node = SymNode(number.expr, self._shape_env, number.kind, number.hint)
        return _SYMBOLIC_TYPES[number.kind](node)

    def _make_tensor(
        self, dtype: torch.dtype, device: torch.device, storage: object, *layout: Any
    ) -> Any:
        offset, shape, strides = layout
        meta = torch.empty(0, dtype=dtype, device="meta")
        sizes = ([*map(self.number, each)] for each in (shape, strides))
        meta.set_(self._storage(storage), self.number(offset), *sizes)
        return FakeTensor(self.mode, meta, device)

    def graph(self, rows: list[Any], attributes: dict[str, Any], meta: dict[str, Any]) -> Any:
        graph, nodes = torch.fx.Graph(), list[Node]()
        for op, name, target, arguments, metadata in rows:
            args, kwargs = _with_nodes(arguments, nodes)
            nodes.append(graph.create_node(op, target, args, kwargs, name))
            nodes[-1].meta = metadata
            if (stack := metadata.get("stack_trace")) in self._stacks:
                metadata["stack_trace"] = self._stacks[stack]
        module = LazyGraphModule(attributes, graph)
        module.meta.update(meta)
        return module


class _Place:
    """Stands for a node among another's arguments."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


def _with_nodes(arguments: Any, nodes: list[Node]) -> Any:
    return map_aggregate(arguments, lambda x: nodes[x.number] if type(x) is _Place else x)


def _call(loader: Loader, method: str, *args: Any) -> Any:
    return getattr(loader, method)(*args)


def _operator(path: str) -> Any:
    return operator.attrgetter(path)(torch.ops)


def _function(module: str, name: str) -> Any:
    return getattr(sys.modules[module], name)


def is_known_by_its_name(function: Any) -> bool:
    """Unlike pickle, it does not mind where the function was defined."""
    return getattr(sys.modules.get(function.__module__), function.__name__, None) is function


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._inputs: dict[int, int] = {}  # by the addresses of their storages

    def persistent_id(self, value: object) -> int | None:
        return 0 if value is self else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FakeTensor):
            return _call, (self, "tensor", *self._described(value))
        if isinstance(value, SYMBOLIC):
            return _call, (self, "number", _plain(value))
        if isinstance(value, OpOverload | OpOverloadPacket):
            return _operator, (str(value),)
        if isinstance(value, HigherOrderOperator):
            return _operator, (f"higher_order.{value.name()}",)
        if isinstance(value, GraphModule):
            return _call, (self, "graph", *self._rows_of(value))
        if isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__:
            if not is_known_by_its_name(value):
                raise UnsavableError(f"it calls the local function {value.__qualname__}")
            return _function, (value.__module__, value.__name__)
        return NotImplemented

    def _described(self, fake: torch.Tensor) -> tuple[Any, ...]:
        is_lazy = fake.is_conj() or fake.is_neg() or is_zero_tensor(fake)
        if fake.layout != torch.strided or fake.is_nested or is_lazy:
            raise UnsavableError("it has a sparse, nested, conjugate or negated tensor")
        # Only for the memory of inputs does it matter which tensors share it.
        storage = self._inputs.get(storage_address(fake.untyped_storage()))
        shape, strides = (tuple(map(_plain, each)) for each in (fake.shape, fake.stride()))
        return fake.dtype, fake.device, storage, _plain(fake.storage_offset()), shape, strides

    def _rows_of(self, module: GraphModule) -> tuple[Any, ...]:
        places = {node: _Place(at) for at, node in enumerate(module.graph.nodes)}
        for fake in map(fake_of, module.graph.find_nodes(op="placeholder")):
            if isinstance(fake, FakeTensor) and fake.layout == torch.strided:
                self._inputs.setdefault(storage_address(fake.untyped_storage()), len(self._inputs))
        rows = [
            (
                *(node.op, node.name, node.target),
                map_arg((node.args, node.kwargs), places.__getitem__),
                {k: x for k, x in node.meta.items() if k in _METADATA or k.startswith("kiln")},
            )
            for node in places
        ]
        names = [node.target for node in places if node.op in ("get_attr", "call_module")]
        attributes = {name: operator.attrgetter(name)(module) for name in names}
        meta = {key: x for key, x in module.meta.items() if key == CHECKPOINT_CONTEXT_KEY}
        return rows, attributes, meta


def dump(value: object) -> bytes:
    file = io.BytesIO()
    try:
        with unset_fake_temporarily():
            _Pickler(file).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise UnsavableError(f"a part of it cannot be pickled: {error}") from error
    return file.getvalue()
