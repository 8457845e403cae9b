"""Computes once the small tensors that a graph computes again and again.

Each layer of a transformer turns the same mask into the same bias for its attention, which would
cost a launch every time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch.fx import Node

from kiln._base.torch_compat import HigherOrderOperator, OpOverload, schema_of
from kiln._torch.fx.inspection import fake_of, may_alias
from kiln._torch.fx.marks import CACHED_CAST, mark_of
from kiln._torch.fx.symbols import hint_of
from kiln._torch.passes.effects import draws
from kiln._torch.passes.placement import Placement

# What is shared lives longer. This bounds what that adds to the peak, and beyond it a launch is a
# small part of the cost of computing a tensor.
_MAX_SHARED_BYTES = 2**20


def _leaving(graph: torch.fx.Graph) -> set[Node]:
    """The nodes whose memory may leave the graph or be written, and so must be their own."""
    leaving: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or _may_write(node) or (node in leaving and may_alias(node)):
            leaving.update(node.all_input_nodes)
    return leaving


def _may_write(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return bool(schema_of(node.target).is_mutable)
    return isinstance(node.target, HigherOrderOperator)


def _likely_bytes(fake: torch.Tensor) -> float:
    sizes = [hint_of(size) for size in fake.shape]
    return math.prod(math.inf if size is None else size for size in sizes) * int(fake.itemsize)


def _repeats(graph: torch.fx.Graph) -> Iterator[tuple[Node, Node]]:
    """Each node that an earlier one could stand for, with that one."""
    leaving = _leaving(graph)
    earlier: dict[tuple[object, str], Node] = {}
    for node in list(graph.nodes):
        if _may_write(node):
            earlier.clear()
        elif node.op == "call_function" and node not in leaving and not draws(node):
            # The text tells 1 from 1.0 and 0.0 from -0.0, and names each node.
            first = earlier.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node and not node.meta.get("unbacked_bindings"):
                yield node, first


def merge_all_repeats(joint: torch.fx.Graph) -> None:
    """In place of the partitioner's own merging, which takes two draws for one and -0.0 for 0.0."""
    for node, first in _repeats(joint):
        if isinstance(node.target, OpOverload) and (node.target.namespace not in ("aten", "prims")):
            continue  # a custom operator may draw without saying so
        if (
            mark_of(node)
            or mark_of(first)
            or len({CACHED_CAST in x.meta for x in (node, first)}) > 1
        ):
            continue
        if "kiln_tag" in node.meta and "kiln_tag" not in first.meta:
            continue  # it reads what the caller may have written since
        node.replace_all_uses_with(first)
        joint.erase_node(node)


def merge_repeats(graph: torch.fx.Graph, placement: Placement) -> None:
    shared: set[Node] = set()
    room: float = _MAX_SHARED_BYTES
    for node, first in _repeats(graph):
        rule, fake = placement.rule_for(node), fake_of(node)
        if rule is None or not isinstance(fake, torch.Tensor):
            continue
        if not rule.is_view and first not in shared:
            if not _likely_bytes(fake) <= room:
                continue
            room -= _likely_bytes(fake)
            shared.add(first)
        node.replace_all_uses_with(first)
        graph.erase_node(node)
