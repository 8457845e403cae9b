"""Has the backward pass compute a tensor of the forward pass again, in place of saving it."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Node, map_arg

from kiln._torch.autograd.visible_memory import keep_in_backward
from kiln._torch.fx.editing import Editor
from kiln._torch.fx.inspection import fake_of, is_view, owner_of


class Repeater:
    """The caller may change the `visible` tensors between the passes, so it starts from copies."""

    def __init__(self, forward: set[Node], visible: Collection[Node]) -> None:
        self.forward, self.visible = forward, visible
        self.repeats: dict[Node, Node] = {}
        self._copies: dict[Node, Node] = {}

    def serve(self, reader: Node, source: Node, steps: Collection[Node]) -> None:
        """Gives a node of the backward pass a repetition of these steps in place of `source`."""
        reader.replace_input_with(source, self._again(source, steps, reader))

    def _again(self, node: Node, steps: Collection[Node], place: Node) -> Node:
        if node not in steps:
            return self._private(node)
        if node not in self.repeats:
            args = map_arg(node.args, lambda x: self._again(x, steps, place))
            add = Editor(place, like=node)
            if is_view(node):
                self.repeats[node] = add(node.target, *args, **node.kwargs)
            else:
                self.repeats[node] = add.described(fake_of(node), node.target, *args, **node.kwargs)
            keep_in_backward(self.repeats[node])
        return self.repeats[node]

    def _private(self, node: Node) -> Node:
        if not torch.is_tensor(fake_of(node)) or owner_of(node) not in self.visible:
            return node
        if node not in self._copies:
            user = min(x for x in node.users if x in self.forward)
            self._copies[node] = Editor(user)(torch.ops.aten.clone.default, node)
            self.forward.add(self._copies[node])
        return self._copies[node]
