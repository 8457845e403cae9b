"""Finds attention in Dynamo's graph that is written as a product, a softmax and a product.

Autograd would save its probabilities. Here the backward pass computes the scores again, and has
autograd differentiate only what lies between the first product and the softmax.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from kiln._base.torch_compat import FunctionalTensor
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import is_plain
from kiln._torch.rules.attention_operators import order_of
from kiln._torch.tracing.whole_attention import has_fast_tiles, is_transformed

steps = torch.ops.kiln_prims

# With fewer queries or keys, or with larger heads, a library's products are as fast.
_LEAST_LENGTH = 65
_MAX_HEAD_SIZE = 128
_HEAD_MULTIPLE = 8  # as tensor cores need

_CASTS = {"to", "float", "half", "bfloat16", "type_as"}
# Autocast changes none of these, so they mean the same in the backward pass.
_POINTWISE = {"add", "sub", "mul", "div", "truediv", "neg", "tanh", "clamp", "where", "masked_fill"}
_IN_PLACE = {"iadd", "isub", "imul", "itruediv", "add_", "sub_", "mul_", "div_", "masked_fill_"}
# What may stand between the two products, besides their own steps. It writes nothing.
_BYSTANDERS = {
    *_CASTS,
    *_POINTWISE,
    *("getitem", "size", "transpose", "permute", "view", "reshape", "expand", "unsqueeze"),
    *("contiguous", "repeat_interleave", "eq", "ne", "lt", "le", "gt", "ge", "invert", "bool"),
    *("and_", "or_", "logical_not", "full", "tensor", "ones", "arange", "tril", "triu"),
    *("flatten", "unflatten", "squeeze", "getattr", "and", "or", "rsub"),
}


def _name(node: Node) -> str:
    """Of a method, or of a function of PyTorch's or Python's. Any other call has none."""
    if node.op == "call_method":
        return str(node.target).removeprefix("__").removesuffix("__")
    name = getattr(node.target, "__name__", "")
    homes = torch, operator, builtins, torch.nn.functional
    is_known = any(getattr(home, name, None) is node.target for home in homes)
    return name if node.op == "call_function" and is_known and "out" not in node.kwargs else ""


def _example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _hints(node: object) -> list[int | None]:
    return [*map(hint_of, _example(node).shape)] if is_plain(_example(node)) else []


def _is_product(node: Node) -> bool:
    """Of two batches of matrices, neither of which is broadcast."""
    if _name(node) not in ("matmul", "bmm") or len(node.args) != 2 or node.kwargs:
        return False
    a, b = map(_hints, node.args)
    return len(a) == len(b) and len(a) in (3, 4) and a[:-2] == b[:-2] and all((*a, *b))


def _is_idle_dropout(node: Node) -> bool:
    given = dict(zip(("input", "p", "training"), node.args, strict=False), **node.kwargs)
    is_idle = given.get("p") == 0 or given.get("training") is False
    return node.target is torch.nn.functional.dropout and is_idle


def _steps_from(first: Node) -> list[Node] | None:
    """The nodes up to the second product, each of which is all that uses the one before."""
    chain, is_after_softmax = [first], False
    while len(chain[-1].users) == 1:
        last, (node,) = chain[-1], chain[-1].users
        name, is_on_last = _name(node), node.args[:1] == (last,)
        if is_after_softmax and is_on_last and _is_product(node) and node.args[1] is not last:
            return [*chain, node]
        if _hints(node) != _hints(first) or _example(node).device != _example(first).device:
            return None
        if name == "softmax" and not is_after_softmax:
            axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
            fits = is_after_softmax = is_on_last and axis in (-1, len(_hints(node)) - 1)
        elif name in _CASTS:
            fits = is_on_last
        elif is_after_softmax:
            fits = _is_idle_dropout(node)
        else:
            fits = name in _POINTWISE or (name in _IN_PLACE and is_on_last)
        # No step may be narrower than the products, or wider than the kernel's scores.
        if not fits or _example(node).dtype not in (_example(first).dtype, torch.float32):
            return None
        chain.append(node)
    return None


def _gains(chain: Sequence[Node]) -> bool:
    scores, result = _example(chain[0]), _example(chain[-1])
    operands = [_example(x) for x in (*chain[0].args, chain[-1].args[1])]
    sizes = operands[0].shape[-1], result.shape[-1]
    return bool(
        # The compiler finds the others by itself, and skips what they mask.
        (result.requires_grad or scores.is_cpu)
        and has_fast_tiles(scores)
        and (scores.is_cuda or scores.dtype == torch.float32)
        and result.dtype == scores.dtype
        # Autocast would keep the cast of a weight.
        and not any(x.is_leaf and x.requires_grad and x.dtype != scores.dtype for x in operands)
        and min(_hints(chain[0])[-2:]) >= _LEAST_LENGTH  # type: ignore[type-var,operator]
        and all(type(x) is int and x <= _MAX_HEAD_SIZE and x % _HEAD_MULTIPLE == 0 for x in sizes)
    )


@dataclasses.dataclass(frozen=True)
class _Written:
    """Copies of the nodes, which take the first product's operands, the values and the others."""

    graph: torch.fx.Graph
    nodes: list[Node]
    softmax: int  # its place among those
    dtypes: tuple[torch.dtype, torch.dtype]  # of the products, and of the softmax

    def run(self, nodes: Sequence[Node], values: dict[Node, Any]) -> dict[Node, Any]:
        for node in nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "call_method":
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                values[node] = node.target(*args, **kwargs)
        return values

    def scores(self, products: Tensor, others: Sequence[Any]) -> Any:
        first, inputs = self.nodes[0], self.graph.find_nodes(op="placeholder")
        shaped = products if _example(first).dim() == 4 else products.squeeze(1)
        values = dict(zip(inputs[3:], others, strict=True))
        values[first] = shaped.to(self.dtypes[0], copy=True)
        scores = self.run(self.nodes[1 : self.softmax], values)[self.nodes[self.softmax - 1]]
        return scores.to(self.dtypes[1]).to(products.dtype).view(products.shape)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, written: _Written, query: Tensor, key: Tensor, *rest: Any) -> Any:
        value, *others = rest
        products = steps.attention_products.default(query, key)
        scores = products, written.scores(products, others), None
        result, greatest, log_total = steps.attend.default(
            *scores, value, ["max", "log_total"], order_of(query)
        )
        # A softmax of nothing but minus infinity is NaN.
        is_empty = greatest == -math.inf
        result, greatest = (x.masked_fill(is_empty, math.nan) for x in (result, greatest))
        tensors = [x if torch.is_tensor(x) else None for x in others]
        ctx.save_for_backward(query, key, value, result, greatest, log_total, *tensors)
        ctx.written, ctx.numbers = written, [None if torch.is_tensor(x) else x for x in others]
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, result, greatest, log_total, *tensors = ctx.saved_tensors
        is_wanted = ctx.needs_input_grad[4:]
        products = steps.attention_products.default(query, key)
        with torch.enable_grad():
            leaf = products.detach().requires_grad_()
            others = [
                number if x is None else x.detach().requires_grad_(wanted)
                for x, number, wanted in zip(tensors, ctx.numbers, is_wanted, strict=True)
            ]
            scores = ctx.written.scores(leaf, others)
        weights, slopes = steps.score_gradient.default(
            scores.detach(), value, result, [greatest, log_total], gradient, None
        )
        leaves = [x for x, wanted in zip(others, is_wanted, strict=True) if wanted]
        slopes, *rest = torch.autograd.grad(scores, [leaf, *leaves], slopes)
        by_key = functools.partial(steps.sum_over_queries.default, products)
        heads = key.shape[1]
        return (
            None,
            steps.sum_over_keys.default(products, slopes, None, key, 1.0, order_of(query)),
            by_key(slopes, None, query, 1.0, heads, order_of(key)),
            by_key(weights, None, gradient, 1.0, heads, order_of(value)),
            *(rest.pop(0) if wanted else None for wanted in is_wanted),
        )


def _function_for(written: _Written) -> Callable[..., Any]:
    def written_out_attention(*args: Any) -> Any:
        tensors = [x for x in args if torch.is_tensor(x)]
        query, key, value = args[0], args[1].mT, args[2]
        if (
            any(type(x) is not FunctionalTensor for x in tensors)
            or is_transformed()
            or not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
        ):
            values = dict(zip(written.graph.find_nodes(op="placeholder"), args, strict=True))
            return written.run(written.nodes, values)[written.nodes[-1]]
        has_heads = query.dim() == 4
        operands = [x.to(written.dtypes[0]) for x in (query, key, value)]
        operands = operands if has_heads else [x.unsqueeze(1) for x in operands]
        result = _Attention.apply(written, *operands, *args[3:])
        # Its caller may write it, which must leave the saved one as it is.
        result = result if has_heads else result.squeeze(1)
        return result.clone(memory_format=torch.contiguous_format)

    return written_out_attention


def _replace(chain: list[Node]) -> None:
    first, last = chain[0], chain[-1]
    softmax = [*map(_name, chain)].index("softmax")
    others = [*{x: None for node in chain[1:-1] for x in node.all_input_nodes if x not in chain}]
    arguments = [*first.args, last.args[1], *others]
    graph = torch.fx.Graph()
    inputs = [graph.placeholder(f"input_{at}") for at in range(len(arguments))]
    copies = dict(zip(others, inputs[3:], strict=True))
    copies[first] = graph.create_node(first.op, first.target, tuple(inputs[:2]))
    copies[first].meta = first.meta
    for node in chain[1:-1]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    copies[last] = graph.create_node(last.op, last.target, (copies[chain[-2]], inputs[2]))
    dtypes = _example(first).dtype, _example(chain[softmax]).dtype
    written = _Written(graph, [copies[node] for node in chain], softmax, dtypes)
    last.op, last.target, last.args = "call_function", _function_for(written), tuple(arguments)
    for node in reversed(chain[:-1]):
        node.graph.erase_node(node)


def _is_undisturbed(chain: Sequence[Node]) -> bool:
    """Whether its first steps may wait until its last."""
    node = chain[0]
    while (node := node.next) is not chain[-1]:
        if node not in chain and _name(node) not in _BYSTANDERS:
            return False
    return True


def join_written_attention(module: GraphModule) -> None:
    for owner in [x for x in module.modules() if isinstance(x, GraphModule)]:
        chains = [_steps_from(node) for node in owner.graph.nodes if _is_product(node)]
        taken: set[Node] = set()
        for chain in filter(None, chains):
            if taken.isdisjoint(chain) and _gains(chain) and _is_undisturbed(chain):
                taken.update(chain)
                _replace(chain)
        if taken:
            owner.recompile()
