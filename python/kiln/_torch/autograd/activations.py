"""Saves no activation that only the gradients of weights read, if it is cheap to compute again.

    h = silu(g) * u;  y = h @ w          The backward pass has g and u anyway, and makes h of them.

PyTorch's partitioner repeats only what it need not store. These take a quarter of what a
transformer saves, and about a hundredth of its time to store again.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from kiln._torch.autograd.repeating import Repeater
from kiln._torch.fx.inspection import fake_of, is_view, owner_of
from kiln._torch.passes.effects import may_raise
from kiln._torch.passes.logits.axes import REARRANGEMENTS, is_elementwise
from kiln._torch.passes.logits.region import likely_bytes, reads_size

aten = torch.ops.aten

# More steps, or more operands of its size, cost more time than the memory is worth.
_MOST_STEPS, _MOST_OPERANDS = 8, 2
# An operand with this share of its bytes costs nothing to save.
_NEGLIGIBLE = 1 / 32
# The gradient of a weight leaves the graph after a few transposes, casts and sums.
_MOST_FOLLOWERS = 12


def _readers(node: Node, forward: set[Node]) -> set[Node]:
    """The nodes of the backward pass that read its memory, through any view."""
    found: set[Node] = set()
    for user in node.users:
        if is_view(user):
            found |= _readers(user, forward)
        elif user not in forward and user.op != "output" and not reads_size(user):
            found.add(user)
    return found


def _followers(product: Node) -> list[Node] | None:
    """With the product itself. None unless they are few, and can all be put off."""
    found = [product]
    for node in found:
        found += [x for x in node.users if x.op != "output" and x not in found]
        if len(found) > _MOST_FOLLOWERS or node.is_impure():
            return None
    return sorted(found)


def _recipe(node: Node, repeater: Repeater) -> tuple[set[Node], set[Node]] | None:
    """Its steps, and the readers of the large tensors from which they start."""
    steps, readers, operands, waiting = set[Node](), set[Node](), set[Node](), [node]
    while waiting:
        step = waiting.pop()
        if not torch.is_tensor(fake_of(step)) or likely_bytes(step) <= _NEGLIGIBLE * likely_bytes(
            node
        ):
            continue
        owner = owner_of(step)
        if owner in repeater.visible or "recompute" in step.meta:
            return None
        if owner is not node and (others := _readers(owner, repeater.forward)):
            operands.add(owner)
            readers |= others
        elif (is_elementwise(step) and not may_raise(step)) or step.target in REARRANGEMENTS:
            steps.add(step)
            waiting += step.all_input_nodes
        else:
            return None
        if len(steps) > _MOST_STEPS or len(operands) > _MOST_OPERANDS:
            return None
    return (steps, readers) if readers else None


def _views_of(node: Node, forward: set[Node]) -> set[Node]:
    views = [x for x in node.users if x in forward and is_view(x)]
    return {node}.union(*(_views_of(view, forward) for view in views))


def repeat_activations(joint: torch.fx.Graph, repeater: Repeater) -> None:
    forward = repeater.forward
    for node in [x for x in joint.nodes if x in forward and is_elementwise(x) and not is_view(x)]:
        products = _readers(node, forward)
        if not products or any(x.target is not aten.mm.default for x in products):
            continue
        followers = [*map(_followers, products)]
        if None in followers or (recipe := _recipe(node, repeater)) is None:
            continue
        steps, neighbours = recipe
        steps |= (views := _views_of(node, forward))
        if not all(x is node or x.target in (*REARRANGEMENTS, aten.alias.default) for x in views):
            continue
        # Right after the others that read the same operands, one kernel can serve them all.
        late = {x for each in followers for x in each or ()}
        between = {x for product in products for x in _backward_views(product, node, forward)}
        if late.isdisjoint(neighbours):
            last = max(neighbours)
            for follower in sorted((x for x in late | between if x < last), reverse=True):
                if all(user > last for user in follower.users):
                    last.append(follower)
        uses = [(user, view) for view in views for user in view.users if user not in forward]
        for user, view in sorted(uses):
            if not reads_size(user):
                repeater.serve(user, view, steps)


def _backward_views(product: Node, owner: Node, forward: set[Node]) -> set[Node]:
    """Those through which the product reads the tensor."""
    found = set()
    for view in (x for x in product.all_input_nodes if owner_of(x) is owner):
        while view not in forward:
            found.add(view)
            view = view.args[0]
    return found
