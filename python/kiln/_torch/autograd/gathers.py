"""Lets the backward graph gather again, where the result is larger than what it comes from.

A graph network's `x[source]` has a row for each edge, and `x` only one for each node. What is
computed elementwise from such gathers alone may be computed again too.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from kiln._base.torch_compat import is_dense_or_false
from kiln._torch.fx.inspection import fake_of, owner_of
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import is_plain
from kiln._torch.passes.effects import draws

aten = torch.ops.aten

_GATHERS = (
    aten.index.Tensor,
    aten.gather.default,
    aten.index_select.default,
    aten.embedding.default,
)
# Below this ratio of the result's bytes to its operands', the memory saved is not worth the work.
_LEAST_GROWTH = 1.5


def _bytes(node: Node) -> int:
    fake = fake_of(node)
    return int(math.prod(hint_of(size) or 0 for size in fake.shape) * fake.itemsize)


def _expands(node: Node) -> bool:
    if node.target not in _GATHERS or "recompute" in node.meta:
        return False
    operands = [x for x in node.all_input_nodes if torch.is_tensor(fake_of(x))]
    if not all(is_plain(fake_of(x)) and is_dense_or_false(fake_of(x)) for x in operands):
        return False
    return _bytes(node) > _LEAST_GROWTH * sum(map(_bytes, operands))


def _add(gather: Node, op: Any, *args: Any, is_saved: bool = False, **kwargs: Any) -> Node:
    with gather.graph.inserting_before(gather):
        node = gather.graph.call_function(op, args, kwargs)
    with fake_of(gather).fake_mode, torch.no_grad():
        node.meta = {**gather.meta, "val": op(*map_arg(args, fake_of), **kwargs)}
    if not is_saved:
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
    return node


def _copy(source: Node, gather: Node) -> list[Node]:
    """The last of these nodes has the value of `source`. Indices are saved in 32 bits."""
    table, limits = gather.args[0], torch.iinfo(torch.int32)
    is_index = source is not table and fake_of(source).dtype == torch.int64
    if not (is_index and all(type(n) is int and n < limits.max for n in fake_of(table).shape)):
        return [_add(gather, aten.clone.default, source, is_saved=True)]
    # An index that is out of range stays so.
    bounded = _add(gather, aten.clamp.default, source, limits.min, limits.max, is_saved=True)
    narrow = _add(gather, aten._to_copy.default, bounded, dtype=torch.int32, is_saved=True)
    return [bounded, narrow, _add(gather, aten._to_copy.default, narrow, dtype=torch.int64)]


def _only_maps(node: Node, sources: Collection[Node]) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_free = "recompute" not in node.meta and not draws(node)
    inputs = node.all_input_nodes
    return is_pointwise and is_free and bool(inputs) and all(x in sources for x in inputs)


def gather_from_copies(joint: torch.fx.Graph, forward: set[Node], live: Collection[Node]) -> None:
    """The caller may change the `live` tensors between the passes, so those are copied.

    A copy that the partitioner does not save fuses away. The new nodes join `forward`.
    """
    copies: dict[Node, list[Node]] = {}
    repeated: set[Node] = set()
    for node in [x for x in joint.nodes if x in forward]:
        if _expands(node):
            for source in (x for x in node.all_input_nodes if owner_of(x) in live):
                if source not in copies:
                    copies[source] = _copy(source, node)
                node.replace_input_with(source, copies[source][-1])
        elif owner_of(node) in live or not _only_maps(node, repeated):
            continue
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        repeated.add(node)
    forward.update(*copies.values())
