"""Decides which device a graph runs on, and which of its nodes become kernels."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.fx import Node

from kiln._base import devices
from kiln._base.torch_compat import (
    OpOverload,
    opname_of,
    tree_leaves,
)
from kiln._torch.fx.inspection import (
    fake_of,
    is_view,
    may_alias,
    opname_or_empty,
    schema_or_none,
    writes_first,
)
from kiln._torch.fx.values import FLOAT8, is_plain
from kiln._torch.rules.table import RULES, Rule

# DLPack's numbers.
_CPU, _CUDA, _ROCM = 1, 2, 10


def _disturbs_kernels(node: Node) -> bool:
    """Whether it may change the stream, or the memory behind a tensor."""
    target = node.target
    if not isinstance(target, OpOverload):
        return False
    return target.namespace == "streams" or opname_of(target) in ("set_", "resize_storage_bytes_")


def _is_kept_for_its_errors(node: Node) -> bool:
    """Whether nothing uses its result, which a kernel would then not compute."""
    schema = schema_or_none(node.target)
    return not node.users and schema is not None and bool(schema.returns) and not may_alias(node)


def _addressed(graph: torch.fx.Graph) -> set[Node]:
    """The nodes in whose storage `as_strided` may look. ATen's scatters copy all of a base's."""
    reached: set[Node] = set()
    for node in reversed(graph.nodes):
        passes_on = node in reached and (
            is_view(node) or opname_or_empty(node.target).endswith("_scatter")
        )
        if opname_or_empty(node.target).startswith("as_strided") or passes_on:
            reached.update(node.all_input_nodes[:1])
    return reached


def _returned(graph: torch.fx.Graph) -> set[Node]:
    """The nodes whose memory leaves the graph."""
    reached = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in reached and is_view(node):
            reached.update(node.all_input_nodes[:1])
    return reached


class Placement:
    """Decides which device the function runs on, and which tensors it holds."""

    stands_alone = False  # the function may run where PyTorch is not

    def __init__(self, graph: torch.fx.Graph) -> None:
        gpus = collections.Counter(
            fake.device
            for node in graph.nodes
            for fake in tree_leaves(fake_of(node))
            if isinstance(fake, torch.Tensor) and fake.is_cuda
        )
        self.device = gpus.most_common(1)[0][0] if gpus else torch.device("cpu")
        self._lowers = not any(map(_disturbs_kernels, graph.nodes))
        addressed = _addressed(graph)
        self._left_to_aten = {
            node for node in addressed if opname_or_empty(node.target).endswith("_scatter")
        }
        self._exposed = addressed | _returned(graph)

    @property
    def dlpack_device(self) -> tuple[int, int]:
        if self.device.type == "cpu":
            return _CPU, 0
        return _ROCM if torch.version.hip else _CUDA, self.device.index

    @property
    def target(self) -> str:
        return devices.device_name(self.dlpack_device)

    def rule_for(self, node: Node) -> Rule | None:
        rule = None if _is_kept_for_its_errors(node) else self._right_rule(node)
        return rule if rule is None or rule.pays is None or rule.pays(node) else None

    def _right_rule(self, node: Node) -> Rule | None:
        may_lower = self._lowers and node.op == "call_function" and node not in self._left_to_aten
        rule = RULES.get(node.target) if may_lower else None
        return rule if rule is None or rule.applies is None or rule.applies(node) else None

    def is_exposed(self, node: Node) -> bool:
        """Whether it matters where its elements lie, so that a copy cannot stand in for it."""
        return node in self._exposed

    def inherits_place(self, node: Node) -> bool:
        """Whether ATen's result lies where its argument does in a storage, aligned or not."""
        return node in self._left_to_aten or (
            bool(opname_or_empty(node.target)) and may_alias(node)
        )

    def can_hold(self, fake: Any) -> bool:
        return is_plain(fake) and fake.device == self.device

    def is_host_scalar(self, fake: Any) -> bool:
        beside_gpu = self.device.type != "cpu" and is_plain(fake) and fake.is_cpu
        return beside_gpu and fake.dim() == 0 and fake.dtype not in (torch.uint64, *FLOAT8)

    def is_read(self, node: Node) -> bool:
        """Whether a kernel may read it. What only passes from ATen to ATen is left as it comes.

        An input that ATen writes on the CPU counts too, so that no check changes places with that.
        """
        is_ordered = node.op == "placeholder" and self.device.type == "cpu"
        return any(
            self.rule_for(user) is not None or (is_ordered and writes_first(user, node))
            for user in node.users
        )

    def holds(self, node: Node) -> bool:
        return self.can_hold(fake_of(node)) and self.is_read(node)
