"""Keeps for the backward graph the old contents of the inputs that the forward graph writes.

PyTorch's partitioner takes inputs for constants. It saves a buffer in place of what was computed
from it, even of its clone, although the forward graph ends by overwriting that buffer.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from kiln._torch.inspection import fake_of, input_updates, is_view

aten = torch.ops.aten


def _owner(node: Node) -> Node:
    """The node whose memory this one is a view of, or itself."""
    while is_view(node):
        node = node.args[0]
    return node


def _clone(node: Node) -> Node:
    graph, fake = node.graph, fake_of(node)
    last = graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
    with graph.inserting_after(last):
        clone = graph.call_function(aten.clone.default, (node,))
    with fake.fake_mode:
        clone.meta["val"] = aten.clone.default(fake)
    return clone


def save_old_contents(forward: GraphModule, backward: GraphModule, result_count: int) -> None:
    # What the backward graph writes too must reach it as itself.
    shared = {node.name for node in input_updates(backward.graph)}
    written = {node for node in input_updates(forward.graph) if node.name not in shared}
    output = forward.graph.output_node()
    results, saved = output.args[0][:result_count], output.args[0][result_count:]
    clones = {node: _clone(node) for node in saved if _owner(node) in written}
    if clones:
        output.args = ((*results, *(clones.get(node, node) for node in saved)),)
        forward.recompile()
