"""Makes the backward graph read inputs and results exactly where eager's backward pass does.

The caller can write those between the two passes, also in ways that autograd does not see. Eager
then reads the new contents of what it saved, and nothing else changes.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from kiln._base.torch_compat import is_dense_or_false, tree_leaves
from kiln._torch.as_is import UntraceableError
from kiln._torch.autograd.gathers import gather_from_copies
from kiln._torch.fx.inspection import fake_of, input_updates, is_view, owner_of, producer_of
from kiln._torch.passes.effects import is_forward

_TAG = "partitioner_tag"


def forward_nodes(joint: torch.fx.Graph, result_count: int) -> set[Node]:
    """PyTorch's own passes leave some of them untagged."""
    results = tree_leaves(joint.output_node().args)[:result_count]
    found = {node for node in results if isinstance(node, Node)}
    for node in reversed(joint.nodes):
        if node in found or is_forward(node):
            found.update((node, *node.all_input_nodes))
    return found


def _computes_tensors(node: Node) -> bool:
    """As opposed to views, sizes, and the stores into inputs."""
    is_looking = is_view(node) or node.target is torch.ops.aten.copy_.default
    return not is_looking and any(map(torch.is_tensor, tree_leaves(fake_of(node))))


def _can_be_copied(node: Node) -> bool:
    """Whether a copy has its layout, on which the views that are taken later rely."""
    fake = fake_of(node)
    if torch.is_tensor(fake) and not (fake.layout == torch.strided and is_dense_or_false(fake)):
        return False
    if owner_of(node) is node:
        return True
    return node.target is not torch.ops.aten.as_strided.default and _can_be_copied(node.args[0])


def stored_contents(graph: torch.fx.Graph) -> set[Node]:
    """In eager these are the inputs themselves. A batch norm that trains reads no statistics."""
    stores = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {x.args[1] for x in stores if x.args[1].target is not operator.getitem}


def _is_saved_and_checkpointed(node: Node, readers: Sequence[Node], forward: set[Node]) -> bool:
    """Whether eager's backward pass may read both the tensor and a second computation of it."""
    region = node.meta.get("ac_graph_id")
    if region is None or forward.issuperset(readers):
        return False
    others = {reader.meta.get("ac_graph_id") for reader in readers if reader in forward} - {region}
    saves_itself = any(user.target is torch.ops.aten.alias.default for user in node.users)
    return None in others or (bool(others) and saves_itself)


def _reads_of(joint: torch.fx.Graph, tensors: Collection[Node]) -> list[tuple[Node, Node]]:
    return [
        (reader, source)
        for reader in joint.nodes
        for source in reader.all_input_nodes
        if owner_of(source) in tensors and _computes_tensors(reader)
    ]


def visible_tensors(
    joint: torch.fx.Graph, result_count: int, numbers: Collection[int]
) -> set[Node]:
    """Nobody can write the inputs at the places in `numbers`, which Dynamo makes of numbers."""
    results = tree_leaves(joint.output_node().args)[:result_count]
    inputs = [
        node
        for node in joint.find_nodes(op="placeholder")
        if node.name.startswith("primals")
        if getattr(node.meta.get("desc"), "idx", None) not in numbers
    ]
    return stored_contents(joint) | {
        owner_of(node)
        for node in (*inputs, *results)
        if isinstance(node, Node) and torch.is_tensor(fake_of(node))
    }


def keep_in_backward(node: Node) -> None:
    node.meta.setdefault("kiln_tag", node.meta.get(_TAG))
    node.meta[_TAG] = "must_be_in_backward"


def restrict_reads(joint: torch.fx.Graph, result_count: int, numbers: Collection[int]) -> set[str]:
    """Comes before the partition. Names the tensors that may be saved only as copies."""
    gradients = tree_leaves(joint.output_node().args)[result_count:]
    forward, stored = forward_nodes(joint, result_count), stored_contents(joint)
    visible = visible_tensors(joint, result_count, numbers)
    reads = _reads_of(joint, visible)
    # A checkpoint reads its operands again in eager too.
    live = {
        owner_of(x) for reader, x in reads if reader not in forward or "recompute" in reader.meta
    }
    # AOTAutograd stores the others after it has saved, which is too late to save the input.
    for node in set(input_updates(joint).values()) - stored:
        if node.target is not operator.getitem and owner_of(node) in live:
            raise UntraceableError("a gradient reads a written input that has a gradient itself")
    for node in (x for x in live if "ac_graph_id" in x.meta):
        if _is_saved_and_checkpointed(node, [x for x, y in reads if owner_of(y) is node], forward):
            raise UntraceableError("a checkpoint's result is returned, and saved outside it")
    never_recomputed = [producer_of(node) for node in live if node.op != "placeholder"]
    gather_from_copies(joint, forward, live)
    for reader, source in _reads_of(joint, visible):
        if reader not in forward:
            keep_in_backward(reader)
        elif owner_of(source) in live or not _can_be_copied(source):
            never_recomputed.append(reader)
    for node in never_recomputed:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    # The offsets of a jagged tensor pass to its gradient, and are known by their identity.
    passed_on = {node for node in gradients if isinstance(node, Node)}
    return {node.name for node in visible - live - stored - passed_on}


def restore_tags(backward: torch.fx.Graph) -> None:
    """They tell autograd's formulas from custom functions."""
    for node in backward.nodes:
        if "kiln_tag" in node.meta:
            node.meta[_TAG] = node.meta.pop("kiln_tag")
