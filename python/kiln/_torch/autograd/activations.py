"""Saves no activation that only products and attention read, if it is cheap to compute again.

    h = silu(g) * u;  y = h @ w          The backward pass has g and u anyway, and makes h of them.

PyTorch's partitioner repeats only what it need not store. These take a third of what a transformer
saves, and a hundredth or two of its time to store again.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from kiln._torch.autograd.repeating import Repeater
from kiln._torch.fx.inspection import fake_of, is_view, opname_or_empty, owner_of
from kiln._torch.passes.effects import may_raise
from kiln._torch.passes.logits.axes import REARRANGEMENTS, is_elementwise
from kiln._torch.passes.logits.region import likely_bytes, likely_elements, reads_size

aten = torch.ops.aten

_VIEWS = (*REARRANGEMENTS, aten.alias.default, aten.expand.default)

# More steps, or more operands of its size, cost more time than the memory is worth.
_MOST_STEPS, _MOST_OPERANDS = 12, 2
# Smaller operands, such as keys before their heads are repeated, may be saved in its place if they
# come to this share of its bytes.
_SMALL = 1 / 2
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
    steps, readers, large, small = (set[Node]() for _ in range(4))
    waiting, room = [node], _SMALL * likely_bytes(node)
    while waiting:
        step = waiting.pop()
        if not torch.is_tensor(fake_of(step)):
            continue
        owner = owner_of(step)
        if likely_bytes(step) <= room and likely_elements(step) < likely_elements(node):
            small.add(step)
        elif "recompute" in step.meta or (owner in repeater.visible and not is_view(step)):
            return None
        elif step is owner and step is not node and (others := _readers(step, repeater.forward)):
            large.add(step)
            readers |= others
        elif (is_elementwise(step) and not may_raise(step)) or step.target in _VIEWS:
            steps.add(step)
            waiting += step.all_input_nodes
        else:
            return None
        if len(steps) > _MOST_STEPS or len(large) > _MOST_OPERANDS:
            return None
    return (steps, readers) if sum(likely_bytes(owner_of(x)) for x in small) <= room else None


def _views_of(node: Node, forward: set[Node]) -> set[Node]:
    views = [x for x in node.users if x in forward and is_view(x)]
    return {node}.union(*(_views_of(view, forward) for view in views))


def _stores_its_operands(reader: Node) -> bool:
    return reader.target is aten.mm.default or "attention" in opname_or_empty(reader.target)


def _put_off(node: Node, products: set[Node], neighbours: set[Node], forward: set[Node]) -> None:
    """Right after the others that read the same operands, one kernel can serve them all."""
    followers = [*map(_followers, products)]
    late = {x for each in followers for x in each or ()}
    if not neighbours or None in followers or not late.isdisjoint(neighbours):
        return
    late.update(*(_backward_views(product, node, forward) for product in products))
    last = max(neighbours)
    for follower in sorted((x for x in late if x < last), reverse=True):
        if all(user > last for user in follower.users):
            last.append(follower)


def repeat_activations(joint: torch.fx.Graph, repeater: Repeater) -> None:
    forward = repeater.forward
    for node in [x for x in joint.nodes if x in forward and is_elementwise(x) and not is_view(x)]:
        readers, views = _readers(node, forward), _views_of(node, forward)
        if not readers or not all(map(_stores_its_operands, readers)):
            continue
        recipe = _recipe(node, repeater)
        if recipe is None or not all(x is node or x.target in _VIEWS for x in views):
            continue
        steps, neighbours = recipe
        _put_off(node, readers, neighbours, forward)
        uses = [(user, view) for view in views for user in view.users if user not in forward]
        for user, view in sorted(uses):
            if not reads_size(user):
                repeater.serve(user, view, steps | views)


def _backward_views(product: Node, owner: Node, forward: set[Node]) -> set[Node]:
    """Those through which the product reads the tensor."""
    found = set()
    for view in (x for x in product.all_input_nodes if owner_of(x) is owner):
        while view not in forward:
            found.add(view)
            view = view.args[0]
    return found
