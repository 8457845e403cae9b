"""Makes the backward pass of a loss compute again all that is as large as the logits.

It starts from the operands of their product if that lets them never exist whole, and else from the
logits in their own type. Beyond those, only a few numbers for each row are saved.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Node

from kiln._torch.autograd.activations import repeat_activations
from kiln._torch.autograd.repeating import Repeater
from kiln._torch.autograd.visible_memory import forward_nodes, visible_tensors
from kiln._torch.fx.inspection import owner_of
from kiln._torch.passes.logits import axes
from kiln._torch.passes.logits.choice import (
    CLASS_AXIS,
    choose,
    find_logits,
    may_repeat_products,
    takes_much_memory,
)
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


def _compute_again(region: Region, repeater: Repeater, saved: Collection[Node]) -> None:
    steps = (region.members.keys() & repeater.forward) - {*saved}
    users = {user for node in steps for user in node.users}
    for reader in sorted(users - repeater.forward):
        for source in reader.all_input_nodes:
            is_read = reader.op != "output" and not reads_size(reader)
            if is_read and source in steps and owner_of(source) not in repeater.visible:
                repeater.serve(reader, source, steps)
    for node in steps & repeater.repeats.keys():
        repeater.repeats[node].meta[CLASS_AXIS] = region.members[node]


def save_less_for_logits(
    joint: torch.fx.Graph, result_count: int, numbers: Collection[int], *, at_any_cost: bool
) -> None:
    regions = find_logits(joint, must_stay_inside=False)
    if not regions:
        return
    forward = forward_nodes(joint, result_count)
    repeater = Repeater(forward, visible_tensors(joint, result_count, numbers))
    is_short_of_memory = at_any_cost or any(map(takes_much_memory, regions))
    for region in regions:
        passes = [region.exits.keys() & forward, region.exits.keys() - forward]
        repeats = (
            not region.escaping
            and _saves_memory(region, repeater.visible)
            and may_repeat_products(region, passes, for_memory=is_short_of_memory)
        )
        choose(region)
        _compute_again(region, repeater, () if repeats else region.products)
    # Logits that stay whole meet all that is saved, at the end of the forward pass.
    if any(region.escaping for region in regions):
        repeat_activations(joint, repeater)
