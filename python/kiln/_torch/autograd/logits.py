"""Makes the backward pass of a loss compute again all that is as large as the logits.

It starts from the operands of their product if that lets them never exist whole, and else from the
logits in their own type. Beyond those, only a few numbers for each row are saved.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

import torch
from torch.fx import Node, map_arg

from kiln._torch.autograd.visible_memory import forward_nodes, keep_in_backward, visible_tensors
from kiln._torch.fx.editing import Editor
from kiln._torch.fx.inspection import fake_of, is_view, owner_of
from kiln._torch.passes.logits import axes
from kiln._torch.passes.logits.choice import CLASS_AXIS, choose, find_logits, repeats_little
from kiln._torch.passes.logits.region import Region, likely_bytes, likely_elements, reads_size

# A sum over the chunks has two float32 tensors at a time.
_ACCUMULATOR_BYTES = 8


def _saves_memory(region: Region, visible: Collection[Node]) -> bool:
    operands = {x for product in region.products for x in product.all_input_nodes}
    copies = sum(likely_bytes(x) for x in operands if owner_of(x) in visible)
    sums = [
        x for x, exit in region.exits.items() if x.target in axes.PRODUCTS and exit.axis is None
    ]
    needed = copies + _ACCUMULATOR_BYTES * sum(map(likely_elements, sums))
    return needed < sum(map(likely_bytes, region.products))


def _compute_again(
    region: Region, forward: set[Node], visible: Collection[Node], saved: Collection[Node]
) -> None:
    """The caller may change the `visible` tensors between the passes, so it starts from copies."""

    users = {user for node in region.members for user in node.users}
    readers = sorted(x for x in users - forward if x.op != "output" and not reads_size(x))

    @functools.cache
    def again(node: Node) -> Node:
        if node in region.members and node not in saved:
            add, args = Editor(reader, like=node), map_arg(node.args, again)
            if is_view(node):
                new = add(node.target, *args, **node.kwargs)
            else:
                new = add.described(fake_of(node), node.target, *args, **node.kwargs)
            new.meta[CLASS_AXIS] = region.members[node]
            keep_in_backward(new)
            return new
        if not torch.is_tensor(fake_of(node)) or owner_of(node) not in visible:
            return node
        user = min(x for x in node.users if x in forward)
        return Editor(user, like=user)(torch.ops.aten.clone.default, node)

    for reader in readers:
        for source in reader.all_input_nodes:
            if source in forward and source in region.members and owner_of(source) not in visible:
                reader.replace_input_with(source, again(source))


def save_less_for_logits(
    joint: torch.fx.Graph, result_count: int, numbers: Collection[int]
) -> None:
    for region in find_logits(joint, must_stay_inside=False):
        forward = forward_nodes(joint, result_count)
        visible = visible_tensors(joint, result_count, numbers)
        passes = [region.exits.keys() & forward, region.exits.keys() - forward]
        repeats = (
            not region.escaping
            and repeats_little(region, passes)
            and _saves_memory(region, visible)
        )
        choose(region)
        _compute_again(region, forward, visible, () if repeats else region.products)
