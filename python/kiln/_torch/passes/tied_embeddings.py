"""Adds the gradient of an embedding into the table's other gradient, and not into zeros first.

    add(g, embedding_dense_backward(rows, ids))   =>   index_put(g, [ids], rows, accumulate=True)

A language model that ties its head to its embedding is spared two passes over the table.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from kiln._torch.fx.aliases import are_equal
from kiln._torch.fx.editing import Editor
from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.values import is_empty, is_plain

aten = torch.ops.aten

# Narrower sums would be rounded in other places, and not only taken in another order.
_TYPES = (torch.float32, torch.float64)


def _other_term(total: Node, gradient: Node) -> Node | None:
    if total.target is not aten.add.Tensor or total.kwargs:
        return None
    other = next((x for x in total.args if x is not gradient), None)
    if not isinstance(other, Node) or not is_plain(fake_of(other)):
        return None
    a, b = fake_of(other), fake_of(gradient)
    is_alike = (a.dtype, a.device) == (b.dtype, b.device) and a.dtype in _TYPES
    return other if is_alike and are_equal((a.shape, a.stride()), (b.shape, b.stride())) else None


def add_rows_into_sums(graph: torch.fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        rows, ids, _, padding, scales = node.args
        if (
            len(node.users) != 1
            or scales
            or not isinstance(padding, int)
            or is_empty(fake_of(rows))
        ):
            continue
        (total,) = node.users
        if (other := _other_term(total, node)) is None:
            continue
        add = Editor(total)
        if padding != -1:
            is_padding = add(aten.unsqueeze.default, add(aten.eq.Scalar, ids, padding), -1)
            rows = add(aten.masked_fill.Scalar, rows, is_padding, 0)
        add.replace(total, add(aten.index_put.default, other, [ids], rows, True))
        graph.erase_node(node)
