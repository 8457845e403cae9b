"""How an axis passes through an operation, and the same operation on a part of that axis."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from kiln._base.torch_compat import OpOverload, schema_of
from kiln._torch.fx.aliases import are_equal
from kiln._torch.fx.editing import Editor, Extent
from kiln._torch.fx.inspection import fake_of, is_view, named_arguments
from kiln._torch.fx.values import is_plain
from kiln._torch.passes.effects import draws
from kiln._torch.rules.softmax_statistics import SHIFTED_SUM, SOFTMAX_MAX, SOFTMAX_TOTAL
from kiln._torch.rules.table import overloads

aten = torch.ops.aten

Axes = dict[int, int]  # from the positions of operands to an axis of each

PRODUCTS = overloads("mm.default addmm.default bmm.default")
SOFTMAXES = overloads("_log_softmax.default _softmax.default")
SOFTMAX_GRADIENTS = overloads("_log_softmax_backward_data.default _softmax_backward_data.default")
LOSSES = overloads("nll_loss_forward.default nll_loss2d_forward.default")
LOSS_GRADIENTS = overloads("nll_loss_backward.default nll_loss2d_backward.default")
MEANS = overloads("mean.default mean.dim")
SUMS = (*MEANS, *overloads("sum.default sum.dim_IntList"))
GATHERS = overloads("gather.default index.Tensor")
SCATTERS = overloads("scatter_add.default index_put.default")
COPIES = overloads("alias.default detach.default clone.default")
# Their first argument only gives a type and a device.
FILLS = overloads("new_zeros.default")

_RESHAPES = overloads("view.default _unsafe_view.default squeeze unsqueeze.default")
_PERMUTATIONS = overloads("t.default transpose.int permute.default")
_SLICES = overloads("slice.Tensor select.int index_select.default")
_ELEMENTWISE = (*COPIES, *overloads("_to_copy.default masked_fill zeros_like.default"))
_REDUCTIONS = (*SUMS, *overloads("amax.default amin.default argmax.default logsumexp.default"))
REARRANGEMENTS = (*_RESHAPES, *_PERMUTATIONS, *_SLICES)


def arguments(node: Node) -> dict[str, Any]:
    return {parameter.name: value for parameter, value in named_arguments(node)}


def _rank(node: Node) -> int:
    return int(fake_of(node).dim())


def _dim(node: Node, of: Node) -> int:
    """Its argument of that name, as an axis of `of`."""
    return int(arguments(node)["dim"]) % _rank(of)


def reduced_dims(node: Node) -> list[int]:
    dims, rank = arguments(node).get("dim"), _rank(node.args[0])
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims)


def is_elementwise(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or schema_of(op).is_mutable or draws(node):
        return False
    return op in _ELEMENTWISE or (op.namespace == "aten" and torch.Tag.pointwise in op.tags)


def _broadcast(node: Node, like: Node, axis: int, count: int | None = None) -> Axes:
    """Those of its first operands that vary along an axis of `like`, to which they broadcast."""
    extent, back = fake_of(like).shape[axis], _rank(like) - axis
    return {
        at: _rank(x) - back
        for at, x in enumerate(node.args[:count])
        if isinstance(x, Node) and torch.is_tensor(fake_of(x)) and _rank(x) >= back
        if are_equal(fake_of(x).shape[-back], extent)
    }


def _before_reshape(node: Node, axis: int) -> Axes | None:
    old, new = fake_of(node.args[0]).shape, fake_of(node).shape
    for at, extent in enumerate(old):
        if are_equal((extent, math.prod(old[at + 1 :])), (new[axis], math.prod(new[axis + 1 :]))):
            return {0: at}
    return None


def _before_permutation(node: Node, axis: int) -> Axes:
    rank = _rank(node)
    if node.target is aten.permute.default:
        return {0: node.args[1][axis] % rank}
    a, b = (dim % rank for dim in node.args[1:] or (0, -1))
    return {0: {a: b, b: a}.get(axis, axis)}


def _before_product(node: Node, axis: int) -> Axes | None:
    has_bias, side = node.target is aten.addmm.default, axis - (_rank(node) - 2)
    return {**_broadcast(node, node, axis, has_bias), has_bias + side: axis} if side >= 0 else None


def _indexes_all(node: Node) -> bool:
    indices = node.args[1]
    is_integer = (x is not None and fake_of(x).dtype in (torch.int32, torch.int64) for x in indices)
    return len(indices) == _rank(node.args[0]) and all(is_integer)


def _is_on_one_device(node: Node) -> bool:
    fakes = [fake_of(x) for x in node.all_input_nodes if torch.is_tensor(fake_of(x))]
    return all(x.dim() == 0 or (is_plain(x) and x.device == fake_of(node).device) for x in fakes)


def passing_axes(node: Node, axis: int) -> Axes | None:
    """The axes of operands of which each part makes the same part of this axis of the result."""
    op, x = node.target, next(iter(node.args), None)
    if node.op != "call_function" or not is_plain(fake_of(node)) or not _is_on_one_device(node):
        return None
    if any(isinstance(value, Node) for value in node.kwargs.values()):
        return None
    if is_elementwise(node) or op is aten.expand.default:
        return _broadcast(node, node, axis)
    if op in FILLS:
        return {}
    if op in PRODUCTS:
        return _before_product(node, axis)
    if op in _RESHAPES:
        return _before_reshape(node, axis)
    if op in _PERMUTATIONS:
        return _before_permutation(node, axis)
    if op is aten.select.int:
        return {0: axis + (axis >= _dim(node, x))}
    if op in _SLICES:
        return {0: axis} if axis != _dim(node, x) else None
    if op in (aten.slice_scatter.default, aten.select_scatter.default):
        dim = _dim(node, x)
        is_dropped = op is aten.select_scatter.default and axis > dim
        return {0: axis, 1: axis - is_dropped} if axis != dim else None
    if op in SUMS:
        kept = [at for at in range(_rank(x)) if at not in reduced_dims(node)]
        source = axis if _rank(node) == _rank(x) else kept[axis]
        return {0: source} if source in kept else None
    if op is aten.index_put.default:
        return {0: axis} if arguments(node)["accumulate"] and _indexes_all(node) else None
    if op in (*SOFTMAXES, *SOFTMAX_GRADIENTS, aten.scatter_add.default):
        count = 2 if op in SOFTMAX_GRADIENTS else 1
        return dict.fromkeys(range(count), axis) if axis == _dim(node, x) else None
    return {1: axis} if op in LOSS_GRADIENTS and axis == 1 else None


def reduced_axes(node: Node, position: int, axis: int) -> Axes | None:
    """The axes of operands that it reduces together with this axis of one of them."""
    op = node.target
    if op in (aten.mm.default, aten.bmm.default):
        summed = {0: _rank(node) - 1, 1: _rank(node) - 2}
        return summed if summed[position] == axis else None
    if position != 0:
        return None
    if op in _REDUCTIONS:
        dims = reduced_dims(node)
        is_reduced = axis in dims if op in SUMS else dims == [axis]
    elif op in (SOFTMAX_MAX, SOFTMAX_TOTAL, SHIFTED_SUM, aten.gather.default):
        is_reduced = axis == _dim(node, node.args[0])
    else:
        is_reduced = _indexes_all(node) if op in GATHERS else op in LOSSES and axis == 1
    if not is_reduced:
        return None
    return _broadcast(node, node.args[0], axis) if op is SHIFTED_SUM else {0: axis}


def resized(add: Editor, node: Node, args: list[Any], axis: int, extent: Extent) -> Node:
    """The node's operation on other arguments, for which `axis` of the result has that extent."""
    fake = fake_of(node)
    shape = [*fake.shape[:axis], extent, *fake.shape[axis + 1 :]]
    if node.target in _RESHAPES:
        return add.reshape(args[0], shape)
    if node.target is aten.expand.default:
        return add(node.target, args[0], shape)
    if node.target in FILLS:
        return add(aten.zeros.default, shape, dtype=fake.dtype, device=fake.device)
    if is_view(node):
        return add(node.target, *args, **node.kwargs)
    return add.described(add.dense(fake, shape, fake.dtype), node.target, *args, **node.kwargs)
