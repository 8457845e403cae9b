"""Where in the user's code a function's tensors and calls come from, for `kiln.profile`."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kiln._base.torch_compat import tree_leaves
from kiln._torch.fx.inspection import fake_of, schema_or_none
from kiln._torch.fx.values import Opaque, Tensor
from kiln._torch.rules.table import RULES
from kiln._torch.translate.calls import Callout

# In the metadata of a node that ATen runs: why its rule declined.
REASON = "kiln_reason"


class CallSource(NamedTuple):
    name: str
    reason: str
    stack: str
    bytes: int  # of its operands and results; 0 if sizes are symbolic


@dataclasses.dataclass(frozen=True)
class Sources:
    stacks: dict[int, str]  # by the tensor that is computed or written there
    calls: list[CallSource]


# By the address of the function. Whoever holds that also holds its sources.
SOURCES = weakref.WeakValueDictionary[int, Sources]()


def _stack_of(node: Node) -> str:
    return node.stack_trace or ""


def _reason_for(node: Node) -> str:
    if reason := node.meta.get(REASON):
        return f"Kiln declines it: {reason}"
    rule = RULES.get(node.target)
    if rule is None:
        return "Kiln has no rule for it"
    return "ATen is faster at these sizes" if rule.pays else "Kiln's rule is for other arguments"


def _source_of(call: Callout) -> CallSource:
    if call.node is None or REASON not in call.node.meta:
        return CallSource(call.name, "only PyTorch can do it", "", 0)
    fakes = tree_leaves([fake_of(x) for x in (call.node, *call.node.all_input_nodes)])
    tensors = [x for x in fakes if isinstance(x, torch.Tensor)]
    is_fixed = all(not x.is_nested and type(size) is int for x in tensors for size in x.shape)
    moved = sum(x.numel() * x.itemsize for x in tensors) if is_fixed else 0
    return CallSource(call.name, _reason_for(call.node), _stack_of(call.node), moved)


def sources_of(values: Mapping[Node, Any], callouts: Sequence[Callout]) -> Sources:
    """`values` are in the order of their translation, in which the tensors were numbered."""
    stacks: dict[int, str] = {}
    for node, value in sorted(values.items(), key=lambda item: item[0].op == "call_function"):
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, Tensor | Opaque):
                stacks |= dict.fromkeys(range(len(stacks), each.id + 1), _stack_of(node))
                if getattr(schema_or_none(node.target), "is_mutable", False):
                    stacks[each.id] = _stack_of(node)
    return Sources(stacks, [*map(_source_of, callouts)])
