"""Joins again the operations that Dynamo splits, such as `addcdiv` into `div`, `mul` and `add`.

Eager computes them in one wide type. Apart, each part rounds to 16 bits or overflows.
"""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

_WIDE = ({torch.float32}, {torch.float64})


def _part(value: object, whole: Node, *targets: object) -> Node | None:
    """The value, if it is one of these calls on the same line, for nothing but `whole`."""
    if not isinstance(value, Node) or value.target not in targets or value.kwargs:
        return None
    is_part = len(value.args) == 2 and len(value.users) == 1 and _source(value) == _source(whole)
    return value if is_part else None


def _source(node: Node) -> str:
    return str(node.meta.get("stack_trace", ""))


def _was_written_as(name: str, node: Node, scaled: Node) -> bool:
    """The same nodes may be the user's own, which only the line of source tells."""
    line = _source(node).rpartition('  File "')[2].partition("\n")[2].strip()
    if name in line:
        return True
    return bool(line) and scaled.target is torch.mul and not re.search(r"\bmul\b", line)


def _join(node: Node) -> None:
    is_in_place = node.op == "call_method" and node.target == "add_"
    if not (is_in_place or node.target is torch.add) or len(node.args) != 2 or node.kwargs:
        return
    scaled = _part(node.args[1], node, torch.mul, operator.mul)
    if scaled is None or not isinstance(factor := scaled.args[1], int | float):
        return
    is_product = scaled.target is operator.mul
    inner = _part(scaled.args[0], node, operator.mul if is_product else torch.div)
    name = "addcmul_" if is_product else "addcdiv"
    parts: tuple[Node, ...]
    if inner is not None and _was_written_as(name, node, scaled):
        operands, parts, keyword = inner.args, (scaled, inner), "value"
        target = f"{name.rstrip('_')}_" if is_in_place else getattr(torch, name, None)
    elif is_in_place and not is_product and _was_written_as("alpha", node, scaled):
        operands, parts, keyword, target = scaled.args[:1], (scaled,), "alpha", "add_"
    else:
        return
    fakes: list[Any] = [
        getattr(x, "meta", {}).get("example_value") for x in (node.args[0], *operands)
    ]
    if target is None or not all(map(torch.is_tensor, fakes)) or {x.dtype for x in fakes} in _WIDE:
        return
    node.target, node.args, node.kwargs = target, (node.args[0], *operands), {keyword: factor}
    for part in parts:
        node.graph.erase_node(part)


def join_splits(graph: GraphModule) -> None:
    for module in graph.modules():
        if isinstance(module, GraphModule):
            count = len(module.graph.nodes)
            for node in list(module.graph.nodes):
                _join(node)
            if len(module.graph.nodes) != count:
                module.recompile()
