"""Lets the gradient of a ReLU tell its mask from the operand of the batch norm before it.

The norm's gradient reads that operand anyway, in the same kernels, so the ReLU's result need not be
read as well.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from kiln._torch.autograd.visible_memory import keep_in_backward
from kiln._torch.fx.editing import Editor
from kiln._torch.fx.inspection import fake_of, owner_of
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import HALVES

aten = torch.ops.aten

# A smaller tensor is read in less time than it takes to save copies of the norm's parameters.
_LEAST_ELEMENTS = 1 << 21


def _norm_before(relu: Node) -> Node | None:
    normed = relu.args[0] if relu.target is aten.relu.default else None
    if normed is None or normed.target is not operator.getitem or normed.args[1] != 0:
        return None
    norm = normed.args[0]
    if norm.target is not aten._native_batch_norm_legit_functional.default:
        return None
    x, weight, bias, _, _, is_training, *_ = norm.args
    is_large = math.prod(hint_of(size) or 0 for size in fake_of(x).shape) >= _LEAST_ELEMENTS
    suits = is_large and fake_of(x).dtype in (*HALVES, torch.float32) and None not in (weight, bias)
    return norm if suits and is_training and "ac_graph_id" not in {*norm.meta, *relu.meta} else None


def _normed_again(mask: Node, norm: Node, statistics: tuple[Node, Node]) -> Node:
    x, *parameters = norm.args[:3]
    # The caller may change the parameters between the passes.
    copies = [Editor(norm)(aten.clone.default, parameter) for parameter in parameters]
    for copy in copies:
        copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    add, previous = Editor(mask), mask.prev
    shape = [-1, *[1] * (fake_of(x).dim() - 2)]
    mean, reciprocal, weight, bias = (
        add(aten.view.default, add.cast(each, torch.float32), shape)
        for each in (*statistics, *copies)
    )
    standard = add(
        aten.mul.Tensor, add(aten.sub.Tensor, add.cast(x, torch.float32), mean), reciprocal
    )
    normed = add(aten.add.Tensor, add(aten.mul.Tensor, standard, weight), bias)
    normed = add.cast(normed, fake_of(x).dtype)
    while (previous := previous.next) is not mask:
        keep_in_backward(previous)
    return normed


def mask_from_norms(joint: torch.fx.Graph, visible: Collection[Node]) -> None:
    """Leaves alone the `visible` tensors, which the caller may write between the passes."""
    gradients = joint.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default)
    for gradient in gradients:
        mask, x, *_, mean, reciprocal = gradient.args[:7]
        if mask.target is not aten.threshold_backward.default or mask.args[2] != 0:
            continue
        relu = mask.args[1]
        while relu.target is aten.alias.default:
            relu = relu.args[0]
        norm = _norm_before(relu)
        if norm is None or x is not norm.args[0] or relu in visible or owner_of(x) in visible:
            continue
        mask.update_arg(1, _normed_again(mask, norm, (mean, reciprocal)))
