"""Makes the gradients of pooling and padding save less, before the joint graph is split."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from kiln._base.torch_compat import is_dense_or_false
from kiln._torch.fx.inspection import fake_of, named_arguments
from kiln._torch.fx.values import is_plain
from kiln._torch.rules.pooling import MAX_POOLS, OWN_INDICES, gathers_gradient, window_of
from kiln._torch.rules.table import overloads
from kiln._torch.rules.windows import Window

aten = torch.ops.aten

_MAX_OFFSETS = 256

_RANKS = {forward: rank for rank, (forward, _) in MAX_POOLS.items()}
# From each gradient that reads indices to its pooling.
_POOLS = {backward: forward for forward, backward in MAX_POOLS.values()} | {
    aten.adaptive_max_pool2d_backward.default: aten.adaptive_max_pool2d.default,
    aten.adaptive_max_pool3d_backward.default: aten.adaptive_max_pool3d.default,
}
# Of their second argument, these need only the layout.
_READING_LAYOUTS = (
    *_POOLS,
    *overloads("""
        avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
        _adaptive_avg_pool3d_backward reflection_pad1d_backward reflection_pad2d_backward
        reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
        replication_pad3d_backward
    """),
)


def _arguments(node: Node) -> list[Any]:
    return [value for _, value in named_arguments(node)]


def _original(node: Node) -> Node:
    while node.target is aten.alias.default:
        node = node.args[0]
    return node


def _pool_of(gradient: Node) -> Node | None:
    """The pooling whose indices it reads, if it has the same operand and windows."""
    _, x, *_, indices = _arguments(gradient)
    indices = _original(indices)
    pool = indices.args[0] if indices.target is operator.getitem else None
    if pool is None or pool.target is not _POOLS[gradient.target]:
        return None
    rank = _RANKS.get(pool.target)
    is_alike = rank is None or window_of(rank, pool) == window_of(rank, gradient)
    return pool if _original(pool.args[0]) is _original(x) and is_alike else None


def _use_offsets(pool: Node, window: Window) -> None:
    """Changes nothing unless only gradients read the indices."""
    labels = [user for user in pool.users if user.args[1] == 1]
    for node in labels:
        labels += [user for user in node.users if user.target is aten.alias.default]
    gradients = {user for node in labels for user in node.users} - {*labels}
    if not all(OWN_INDICES in node.meta for node in gradients):
        return
    values, indices = fake_of(pool)
    offsets = indices.new_empty_strided(indices.shape, indices.stride(), dtype=torch.uint8)
    pool.target, pool.kwargs = torch.ops.kiln_prims.max_pool.default, {}
    pool.args, pool.meta["val"] = (pool.args[0], *window), (values, offsets)
    for node in labels:
        node.meta["val"] = offsets
        node.meta.pop("tensor_meta", None)
    for node in gradients:
        node.target = torch.ops.kiln_prims.max_pool_backward.default
        node.args = (*node.args[:2], *window, node.args[-1])


def _read_layout_only(node: Node) -> None:
    gradient, x = node.args[:2]
    graph, fake = node.graph, fake_of(x)
    if not (is_plain(fake) and is_dense_or_false(fake) and fake.dtype == fake_of(gradient).dtype):
        return

    def measure(op: Any, axis: int, value: int | torch.SymInt) -> int | Node:
        if isinstance(value, int):
            return value
        with graph.inserting_before(node):
            number = graph.call_function(op, (x, axis))
        number.meta["val"] = value
        return number

    shape = [measure(aten.sym_size.int, *each) for each in enumerate(fake.shape)]
    strides = [measure(aten.sym_stride.int, *each) for each in enumerate(fake.stride())]
    with graph.inserting_before(node):
        empty = graph.call_function(aten.new_empty_strided.default, (gradient, shape, strides))
    empty.meta["val"] = fake.new_empty_strided(fake.shape, fake.stride())
    empty.meta["partitioner_tag"] = "is_backward"
    node.update_arg(1, empty)


def mark_own_indices(graph: torch.fx.Graph) -> list[Node]:
    """Marks the gradients of maxima that Kiln is to compute, and gives their poolings."""
    pools = []
    for node in graph.nodes:
        pool = _pool_of(node) if node.target in _POOLS else None
        if pool is None:
            continue
        rank = _RANKS.get(pool.target)
        if rank is None or gathers_gradient(window_of(rank, pool), fake_of(pool.args[0])):
            node.meta[OWN_INDICES] = True
            pools.append(pool)
    return list(dict.fromkeys(pools))


def save_less_for_pooling(joint: torch.fx.Graph) -> None:
    gradients = [node for node in joint.nodes if node.target in _READING_LAYOUTS]
    for pool in mark_own_indices(joint):
        window = window_of(_RANKS[pool.target], pool) if pool.target in _RANKS else None
        # With dilation, a window may hold no element and so have no offset.
        if window and math.prod(window.size) <= _MAX_OFFSETS and max(window.dilation) == 1:
            _use_offsets(pool, window)
    for node in gradients:
        # On a CPU, filling a stand-in for the operand would add a third to the time of ATen's.
        is_in_aten = node.target in _POOLS and OWN_INDICES not in node.meta
        if not (is_in_aten and fake_of(node).is_cpu):
            _read_layout_only(node)
