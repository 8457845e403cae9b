"""Rewrites `flex_attention` and its gradient as ordinary operators on all scores at once.

Its functions of one score are run on tensors that broadcast to [batch, heads, queries, keys],
between the steps of kiln/_torch/rules/attention_operators.py. As in eager, a BlockMask counts only
through its `mask_mod`: the compiler finds the tiles to skip from that.
"""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from kiln._base.torch_compat import (
    HigherOrderOperator,
    OpOverload,
    opname_of,
    schema_of,
    tree_leaves,
    unset_fake_temporarily,
)
from kiln._torch.as_is import UntraceableError
from kiln._torch.fx.inspection import fake_of, is_view, name_of, parts_in_use
from kiln._torch.fx.values import HALVES, UnsupportedError, is_empty, is_plain
from kiln._torch.passes.effects import draws, is_custom
from kiln._torch.rules.attention_operators import order_of
from kiln._torch.rules.table import overloads, require, working_type

aten, steps = torch.ops.aten, torch.ops.kiln_prims

_RANK = 4
_ELEMENTWISE = frozenset(
    overloads("""
        _to_copy clone alias detach masked_fill floor_divide prims::convert_element_type
        zeros_like ones_like full_like new_zeros new_ones new_full
    """)
)
# These leave a single number as it is.
_RESHAPES = frozenset(overloads("view _unsafe_view expand squeeze permute"))


def _is_flex(node: Node, name: str = "flex_attention") -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == name


def widen_flex_arguments(module: GraphModule) -> None:
    """Makes the functions in Dynamo's graph convert their arguments to the types of eager's.

    They would be traced with scores of the queries' type and with positions of int32.
    """
    for owner in [x for x in module.modules() if isinstance(x, GraphModule)]:
        for call in filter(_is_flex, owner.graph.nodes):
            wide = working_type(call.args[0].meta["example_value"].dtype)
            positions = [torch.int64] * _RANK
            for source, types in (
                (call.args[3], [wide, *positions]),
                (call.args[4][-1], positions),
            ):
                function = getattr(owner, source.target)
                inputs = function.graph.find_nodes(op="placeholder")
                for given, dtype in zip(inputs, types, strict=False):
                    with function.graph.inserting_after(inputs[-1]):
                        wider = function.graph.call_method("to", (given, dtype))
                    given.replace_all_uses_with(wider, lambda user, own=wider: user is not own)
                function.recompile()


class _Lookup(NamedTuple):
    """`table[h]` on its way to `table[h][i]`."""

    table: Node
    indices: list[Node]


def _functional(op: Any) -> Any:
    """`mask_mod` is traced with its writes into its own values."""
    if not isinstance(op, OpOverload) or not schema_of(op).is_mutable:
        return op
    name, _, overload = op.__name__.partition(".")
    found = overloads(f"{name.removesuffix('_')}.{overload}") if name.endswith("_") else []
    require(bool(found), f"a function of it calls {op}")
    return found[0]


class _Rewriter:
    """Adds the nodes that stand for one call."""

    def __init__(self, module: GraphModule, call: Node, scale: object) -> None:
        self._module, self._graph, self._call = module, module.graph, call
        query, key, value = operands = [fake_of(x) for x in call.args[:3]]
        require(all(is_plain(x) and not is_empty(x) for x in operands), "an operand is not plain")
        require(
            query.dtype in (*HALVES, torch.float32, torch.float64)
            and query.dtype == key.dtype == value.dtype,
            "its operands are not floats of one type",
        )
        require(isinstance(scale, int | float), "its scale changes from call to call")
        self._like, self._scale = query, float(scale)  # type: ignore[arg-type]
        self._wide = working_type(query.dtype)
        self._shape = (*query.shape[:3], key.shape[2])
        self._varying: set[Node] = set()  # the nodes that have a value for each score
        self._weights: tuple[Node, Node | None]  # the products and the mask

    # ---- Nodes

    def _add(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        fakes, options = map_arg((args, kwargs), fake_of)
        fake = target(*fakes, **options)
        with self._graph.inserting_before(self._call):
            node = self._graph.call_function(target, args, kwargs)
        node.meta["val"] = fake
        return node

    def _size(self, x: Node, axis: int) -> int | Node:
        size = fake_of(x).shape[axis]
        return size if type(size) is int else self._add(aten.sym_size.int, x, axis)

    def _cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if fake_of(x).dtype == dtype else self._add(aten._to_copy.default, x, dtype=dtype)

    def _for_each_batch(self, x: Node) -> Node:
        if fake_of(x).shape[0] == self._shape[0]:
            return x
        return self._add(aten.expand.default, x, [self._size(self._call.args[0], 0), -1, -1, -1])

    def _positions(self) -> list[Node]:
        query, key = self._call.args[:2]
        sizes = [*(self._size(query, axis) for axis in range(3)), self._size(key, 2)]
        positions = []
        for axis, size in enumerate(sizes):
            line = self._add(aten.arange.default, size, device=self._like.device)
            shape = [size if at == axis else 1 for at in range(_RANK)]
            positions.append(self._add(aten.view.default, line, shape))
        return positions

    # ---- The user's functions

    def _inline(self, source: Node, varying: list[Node], captured: Sequence[object]) -> Any:
        function = getattr(self._module, source.target)
        self._varying.update(varying)
        inputs = function.graph.find_nodes(op="placeholder")
        values: dict[Node, Any] = dict(zip(inputs, [*varying, *captured], strict=True))
        for node in function.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._constant(getattr(function, node.target))
            elif node.op == "call_function":
                values[node] = self._copy(node, *map_arg((node.args, node.kwargs), values.get))
        return map_arg(function.graph.output_node().args[0], values.get)

    def _constant(self, tensor: Any) -> Node:
        require(torch.is_tensor(tensor) and tensor.dim() == 0, "a function of it makes a tensor")
        with unset_fake_temporarily():
            number = tensor.item()
        return self._add(aten.full.default, [], number, dtype=tensor.dtype, device=tensor.device)

    def _copy(self, node: Node, args: Any, kwargs: Any) -> Any:
        op, refusal = _functional(node.target), f"a function of it calls {name_of(node.target)}"
        require(not draws(node) and not node.meta.get("unbacked_bindings"), refusal)
        if op is not node.target:
            written = node.args[0]
            is_own = written.op == "call_function" and not is_view(written)
            require(is_own and not any(map(is_view, written.users)), refusal)
        if op is aten.index.Tensor:
            return self._index(node, *args)
        if isinstance(op, OpOverload) and opname_of(op) == "zeros_and_scatter":
            return self._scatter(*args)
        if op in (aten.lift_fresh_copy.default, aten.lift_fresh.default):
            return args[0]
        operands = tree_leaves((args, kwargs), is_leaf=lambda x: isinstance(x, _Lookup))
        require(not any(isinstance(x, _Lookup) for x in operands), refusal + " on a whole row")
        if not any(isinstance(x, Node) and x in self._varying for x in operands):
            return self._add(op, *args, **kwargs)

        traced = fake_of(node)
        require(isinstance(op, OpOverload) and torch.is_tensor(traced), refusal)
        require(traced.dim() == 0, refusal + " on more than one number")
        if op in _RESHAPES:
            return args[0]
        require(op in _ELEMENTWISE or torch.Tag.pointwise in op.tags, refusal)
        args, kwargs = map_arg((args, kwargs), self._of_full_rank)
        made = self._add(op, *args, **kwargs)
        if op is not node.target:
            require(fake_of(made).shape == fake_of(args[0]).shape, refusal)
            made = self._cast(made, fake_of(args[0]).dtype)
        if fake_of(made).dim() > 0:
            self._varying.add(made)
        return made

    def _of_full_rank(self, x: Node) -> Node:
        """All operands stand for tensors of rank 0, and so have the same say in promotion."""
        if not torch.is_tensor(fake_of(x)) or x in self._varying:
            return x
        if fake_of(x).device != self._like.device:
            x = self._add(aten._to_copy.default, x, device=self._like.device)
        return self._add(aten.view.default, x, [1] * _RANK)

    def _index(self, node: Node, table: Node | _Lookup, indices: Sequence[Any]) -> Node | _Lookup:
        if isinstance(table, _Lookup):
            table, indices = table.table, [*table.indices, *indices]
        refusal = "a function of it indexes with more than numbers"
        require(all(isinstance(x, Node) for x in indices) and table not in self._varying, refusal)
        if self._varying.isdisjoint(indices):
            return self._add(aten.index.Tensor, table, list(indices))
        require(all(x in self._varying or fake_of(x).dim() == 0 for x in indices), refusal)
        require(all(fake_of(x).dtype.is_signed for x in indices), refusal)
        if fake_of(node).dim() > 0:
            return _Lookup(table, list(indices))
        element = self._add(aten.index.Tensor, table, [*map(self._of_full_rank, indices)])
        self._varying.add(element)
        return element

    def _scatter(self, shape: Sequence[Any], indices: Sequence[Node], terms: Node) -> Node:
        """The gradient of a captured tensor, which the function read at `indices`."""
        require(terms in self._varying and len(indices) == len(shape), "a gradient is of a row")
        places = [*map(self._of_full_rank, indices)]
        is_single = [all(_is_one(fake_of(x).shape[at]) for x in places) for at in range(_RANK)]
        axes = [at for at in range(_RANK) if is_single[at]]
        products, mask = self._weights
        sums = self._add(steps.sum_weights.default, products, terms, mask, axes)
        zeros = self._add(aten.zeros.default, shape, dtype=self._wide, device=self._like.device)
        total = self._add(aten.index_put.default, zeros, places, sums, True)
        return self._cast(total, fake_of(terms).dtype)

    def _element(self, value: object) -> Node:
        is_number = isinstance(value, Node) and torch.is_tensor(fake_of(value))
        require(
            is_number and (value in self._varying or fake_of(value).dim() == 0),
            "a function of it gives no single number",
        )
        return self._of_full_rank(value)

    def _scores(
        self, functions: Sequence[Node], captured: Sequence[Any]
    ) -> tuple[list[Node], Node]:
        """Gives the arguments of `score_mod`, and its result."""
        query, key = self._call.args[0], self._for_each_batch(self._call.args[1])
        products = self._add(steps.attention_products.default, query, key)
        arguments = [self._add(aten.mul.Tensor, products, self._scale), *self._positions()]
        scores = self._element(self._inline(functions[0], arguments, captured[0]))
        mask = self._element(self._inline(functions[1], arguments[1:], captured[1]))
        require(fake_of(mask).dtype == torch.bool, "its mask is not of bool")
        is_as_wide = torch.promote_types(fake_of(scores).dtype, self._wide) == self._wide
        require(is_as_wide, "its scores become wider than float32")
        self._weights = products, mask
        return arguments, scores

    # ---- The two halves. Each gives a node for every result that is in use.

    def forward(self, used: set[int]) -> dict[int, Any]:
        _, _, value, score_mod, block_mask, _, _, *captured = self._call.args
        names = {at: name for at, name in ((1, "log_sum_exp"), (2, "max")) if at in used}
        # PyTorch describes them as float32, and computes them in float64.
        require(not names or self._wide == torch.float32, "it gives statistics in float64")
        _, scores = self._scores((score_mod, block_mask[-1]), captured)
        (products, mask), described = self._weights, fake_of(self._call)[0]
        made = self._add(
            steps.attend.default,
            *(products, scores, mask, self._for_each_batch(value)),
            *([*names.values()], order_of(described)),
        )
        results = {0: self._add(operator.getitem, made, 0)}
        for place, at in enumerate(names, 1):
            rows = self._add(aten.squeeze.dim, self._add(operator.getitem, made, place), 3)
            results[at] = self._add(aten.div.Tensor, rows, math.log(2))
        return results

    def backward(self, used: set[int]) -> dict[int, Any]:
        query, key, value, result, log_sum_exp, gradient, of_log_sum_exp = self._call.args[:7]
        score_mod, joint, block_mask, _, _, *captured = self._call.args[7:]
        require(self._wide == torch.float32, "it saves statistics in float64")

        def per_row(op: Any, x: Node) -> Node:  # PyTorch's are to the base 2
            return self._add(aten.unsqueeze.default, self._add(op, x, math.log(2)), 3)

        gradient = gradient or self._add(aten.zeros_like.default, result)
        statistics = [per_row(aten.mul.Tensor, log_sum_exp)]
        more = of_log_sum_exp and per_row(aten.div.Tensor, of_log_sum_exp)
        arguments, scores = self._scores((score_mod, block_mask[-1]), captured)
        both = self._add(
            steps.score_gradient.default,
            *(scores, self._for_each_batch(value), result, statistics, gradient, more),
        )
        weights, slopes = (self._add(operator.getitem, both, at) for at in range(2))
        gradients = self._inline(joint, [*arguments, slopes], captured[0])
        slopes, described = self._element(gradients[0]), fake_of(self._call)
        if slopes.target is aten._to_copy.default:  # the sums round their weights themselves
            slopes = slopes.args[0]
        products, mask = self._weights
        of_captured = gradients[1 + _RANK :]
        require(self._varying.isdisjoint(of_captured), "a captured tensor is used with no index")
        pairs = zip(of_captured, captured[0], strict=True)
        results: dict[int, Any] = {3: [made or self._zeros_like(x) for made, x in pairs]}
        if 0 in used:
            terms = products, slopes, mask, self._for_each_batch(key), self._scale
            order = order_of(described[0])
            results[0] = self._add(steps.sum_over_keys.default, *terms, order)
        if 1 in used:
            results[1] = self._by_key(slopes, query, self._scale, described[1])
        if 2 in used:
            results[2] = self._by_key(weights, gradient, 1.0, described[2])
        return results

    def _zeros_like(self, x: object) -> Node | None:
        if not isinstance(x, Node) or not torch.is_tensor(fake_of(x)):
            return None
        return self._add(aten.zeros_like.default, x, memory_format=torch.contiguous_format)

    def _by_key(self, weights: Node, x: Node, scale: float, described: torch.Tensor) -> Node:
        (products, mask), heads = self._weights, int(described.shape[1])
        terms = steps.sum_over_queries.default, products, weights, mask, x, scale, heads
        if described.shape[0] == self._shape[0]:
            return self._add(*terms, order_of(described))
        return self._add(aten.sum.dim_IntList, self._add(*terms, [0, 1, 2, 3]), [0], True)


def _is_one(size: object) -> bool:
    return type(size) is int and size == 1


def _erase_unused(graph: torch.fx.Graph, nodes: set[Node]) -> None:
    """With all that only they use, such as the making of a BlockMask's tables."""
    suspects = set(nodes)
    for node in reversed(graph.nodes):
        if node not in suspects or node.users or node.op == "placeholder":
            continue
        is_operator = isinstance(node.target, OpOverload)
        if node in nodes or not (
            draws(node)
            or is_custom(node.target)
            or isinstance(node.target, HigherOrderOperator)
            or (is_operator and schema_of(node.target).is_mutable)
            or node.meta.get("unbacked_bindings")
        ):
            suspects.update(node.all_input_nodes)
            graph.erase_node(node)


def _takers(node: Node) -> list[Node]:
    """The nodes that take its results apart."""
    parts = [user for user in node.users if user.target is operator.getitem]
    return [*parts, *(x for part in parts for x in _takers(part))]


def _replace(whole: Node, results: Any) -> None:
    for at, takers in (parts_in_use(whole) or {}).items():
        for taker in [x for x in takers if x.users]:
            if isinstance(results[at], list):
                _replace(taker, results[at])
            else:
                taker.replace_all_uses_with(results[at])


def _warn_of_unfused(call: Node, reason: object) -> None:
    message = f"{call.target.name()} runs unfused and stores all its scores, since {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _rewrite(module: GraphModule, call: Node) -> None:
    is_forward, before = _is_flex(call), call.prev
    try:
        parts = parts_in_use(call)
        require(parts is not None, "its results are used as a whole")
        used = {at for at, takers in (parts or {}).items() if any(x.users for x in takers)}
        with fake_of(call.args[0]).fake_mode:
            rewriter = _Rewriter(module, call, call.args[5 if is_forward else 10])
            _replace(call, (rewriter.forward if is_forward else rewriter.backward)(used))
    except UnsupportedError as reason:
        while call.prev is not before:
            module.graph.erase_node(call.prev)
        _warn_of_unfused(call, reason)
    else:
        added = [node for node in module.graph.nodes if before < node < call]
        _erase_unused(module.graph, {call, *_takers(call), *added})


def refuse_float64_statistics(graph: torch.fx.Graph) -> None:
    """PyTorch traces them as float32, whatever it computes them in."""
    for call in filter(_is_flex, graph.nodes):
        types = {getattr(fake_of(x), "dtype", None) for x in call.all_input_nodes}
        statistics = [x for at, xs in (parts_in_use(call) or {}).items() if at > 0 for x in xs]
        if torch.float64 in types and any(x.users for x in statistics):
            reason = "it needs statistics in float64"
            _warn_of_unfused(call, reason)
            raise UntraceableError(f"flex_attention cannot be traced: {reason}")


def inline_flex_attention(module: GraphModule) -> None:
    names = ("flex_attention", "flex_attention_backward")
    calls = [node for node in module.graph.nodes if any(_is_flex(node, x) for x in names)]
    for call in calls:
        _rewrite(module, call)
    if calls:
        module.recompile()
