"""Finds the part of a graph whose tensors are as large as the logits, and their class axes."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch.fx import Node

from kiln._torch.fx.editing import Editor
from kiln._torch.fx.inspection import fake_of, is_view, owner_of
from kiln._torch.fx.symbols import hint_of
from kiln._torch.passes.logits.axes import FILLS, PRODUCTS, Axes, passing_axes, reduced_axes

# A tensor with this share of the logits' elements is worth computing in chunks too.
_LEAST_SHARE = 1 / 4


def likely_elements(node: Node) -> int:
    return math.prod(hint_of(size) or 0 for size in fake_of(node).shape)


def likely_bytes(node: Node) -> int:
    return likely_elements(node) * int(fake_of(node).itemsize)


def reads_size(node: Node) -> bool:
    return node.target is torch.ops.aten.sym_size.int


class Exit(NamedTuple):
    operands: Axes
    axis: int | None  # of its result, unless it reduces over the classes


class Region:
    """Any chunk of a *member* can be computed from the same chunk of its operands.

    An *exit* makes something small of members. A member *escapes* if it is needed whole.
    """

    def __init__(self, seed: Node, axis: int) -> None:
        self.seed = seed
        self.classes = fake_of(seed).shape[axis]
        self.members: dict[Node, int] = {}  # with the class axis of each
        self.exits: dict[Node, Exit] = {}
        self._operands: dict[Node, Axes] = {}  # of both
        self._waiting: list[Node] = []
        self._join(seed, axis)
        while self._waiting:
            node = self._waiting.pop()
            for at, source_axis in self._operands[node].items():
                if node.target not in PRODUCTS and self._is_large(node.args[at]):
                    self._join(node.args[at], source_axis)
            for user in node.users:
                self._follow(node, user)
        self.members = dict(sorted(self.members.items()))
        self.products = [x for x in self.members if x.target in PRODUCTS]
        self.escaping = [x for x in self.members if self._escapes(x)]

    def _is_large(self, node: Node) -> bool:
        return likely_elements(node) >= _LEAST_SHARE * likely_elements(self.seed)

    def _join(self, node: Node, axis: int) -> None:
        if node not in self._operands and (operands := passing_axes(node, axis)) is not None:
            self.members[node], self._operands[node] = axis, operands
            self._waiting.append(node)

    def _follow(self, node: Node, user: Node) -> None:
        position = next((at for at, x in enumerate(user.args) if x is node), None)
        if user in self._operands or position is None:
            return
        if operands := reduced_axes(user, position, self.members[node]):
            self.exits[user], self._operands[user] = Exit(operands, None), operands
            return
        for axis in range(fake_of(user).dim()) if torch.is_tensor(fake_of(user)) else ():
            operands = passing_axes(user, axis) or {}
            if operands.get(position) != self.members[node]:
                continue
            if is_view(user) or (user.target not in PRODUCTS and self._is_large(user)):
                self._join(user, axis)
            else:
                self.exits[user], self._operands[user] = Exit(operands, axis), operands
            return

    def _escapes(self, node: Node) -> bool:
        def takes_chunks(user: Node) -> bool:
            if user not in self._operands:
                return reads_size(user)
            positions = [at for at, x in enumerate(user.args) if x is node]
            axes = {self._operands[user].get(at) for at in positions}
            return user.target in FILLS or axes == {self.members[node]}

        return owner_of(node) in self.members and not all(map(takes_chunks, node.users))

    def operands_of(self, node: Node) -> Axes:
        return self._operands[node]

    def has_known_sizes(self) -> bool:
        """Whether they follow from the graph's inputs, so that a chunk's can be computed."""
        editor = Editor(self.seed)
        nodes = {x for node in self._operands for x in (node, *node.all_input_nodes)}
        shapes = [fake_of(x).shape for x in nodes if torch.is_tensor(fake_of(x))]
        return all(hint_of(size) and editor.knows(size) for shape in shapes for size in shape)

    def needed_by(self, nodes: Iterable[Node]) -> set[Node]:
        """The members from which these are computed."""
        waiting, found = [*nodes], set[Node]()
        while waiting:
            node = waiting.pop()
            sources = {node.args[at] for at in self._operands[node]} & self.members.keys()
            waiting += sources - found
            found |= sources
        return found

    def sweeps(self, exits: Collection[Node]) -> list[list[Node]]:
        """Groups these exits, so that those of a group need no result of it or of a later one."""
        groups: dict[int, list[Node]] = collections.defaultdict(list)
        depths: dict[Node, int] = {}
        for node in self.seed.graph.nodes:
            depths[node] = max(map(depths.__getitem__, node.all_input_nodes), default=0)
            if node in exits:
                groups[depths[node]].append(node)
                depths[node] += 1
        return [groups[depth] for depth in sorted(groups)]
