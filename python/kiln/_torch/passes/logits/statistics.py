"""Takes softmax and the likelihood loss apart, into statistics of rows and elementwise steps.

    nll_loss(log_softmax(x), y)   =>   m, s = softmax_max(x), softmax_total(x)
                                       nll_loss(expand((gather(x, y) - m) - log(s)), y)

One sweep over the classes then serves the loss, and one its gradient, which needs no reduction.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from kiln._torch.fx.aliases import are_equal
from kiln._torch.fx.editing import Editor
from kiln._torch.fx.inspection import fake_of
from kiln._torch.passes.logits import axes
from kiln._torch.passes.logits.region import Region
from kiln._torch.rules.softmax_statistics import SHIFTED_SUM, SOFTMAX_MAX, SOFTMAX_TOTAL
from kiln._torch.rules.table import working_type

aten = torch.ops.aten

COMPOSITES = (
    *axes.SOFTMAXES,
    *axes.SOFTMAX_GRADIENTS,
    *axes.LOSSES,
    *axes.LOSS_GRADIENTS,
    aten.logsumexp.default,
)


def shift_of(add: Editor, top: Node) -> Node:
    """What `softmax_total` and `shifted_sum` subtract from a row with this maximum."""
    return add(aten.masked_fill.Scalar, top, add(aten.isinf.default, top), 0)


def _widened(add: Editor, x: Node) -> Node:
    return add.cast(x, working_type(fake_of(x).dtype))


class _Origin(NamedTuple):
    """A tensor as an elementwise function of others, which are all rearranged as it is."""

    operands: list[Node]
    dtype: torch.dtype  # to which that function's result is rounded
    steps: tuple[Node, ...] = ()  # the operations on one tensor that follow


class _Rewriter:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._axes = dict(region.members)
        # With the logits, each row's maximum and the logarithm of its total.
        self._log_probabilities: dict[Node, _Origin] = {}
        # With the one element of each row that is not zero.
        self._one_hots: dict[Node, _Origin] = {}

    def run(self) -> None:
        for node in sorted((*self._region.members, *self._region.exits)):
            add, op = Editor(node), node.target
            if op in axes.SOFTMAXES:
                self._softmax(add, node)
            elif op in axes.SOFTMAX_GRADIENTS:
                self._softmax_gradient(add, node)
            elif op in axes.LOSSES:
                self._loss(add, node)
            elif op in axes.LOSS_GRADIENTS:
                self._loss_gradient(add, node)
            elif op is aten.logsumexp.default:
                self._logsumexp(add, node)
            elif op is aten.scatter_add.default:
                self._scatter(add, node)
            elif op in axes.GATHERS and node in self._region.exits:
                if (picked := self._pick(add, op, *node.args)) is not None:
                    add.replace(node, picked)
            elif op in axes.SUMS and node in self._region.exits:
                self._sum(add, node)

    def _replace(self, add: Editor, old: Node, new: Node) -> Node:
        new = add.replace(old, new)
        self._axes[new] = self._axes[old]
        return new

    def _origin(self, add: Editor, node: Node, known: dict[Node, _Origin]) -> _Origin | None:
        if node in known or node not in self._axes:
            return known.get(node)
        tensors = [x for x in node.all_input_nodes if torch.is_tensor(fake_of(x))]
        is_step = axes.is_elementwise(node) and len(tensors) == 1
        if not is_step and node.target not in axes.REARRANGEMENTS:
            return None
        origin = self._origin(add, tensors[0], known)
        if origin is None or node.target in axes.COPIES:
            return origin
        if is_step:
            return origin._replace(steps=(*origin.steps, node))

        def rearranged(x: Node) -> Node:
            extent = fake_of(x).shape[self._axes[tensors[0]]]
            return axes.resized(add, node, [x, *node.args[1:]], self._axes[node], extent)

        return origin._replace(operands=[*map(rearranged, origin.operands)])

    @staticmethod
    def _finish(add: Editor, origin: _Origin, value: Node) -> Node:
        value = add.cast(value, origin.dtype)
        for step in origin.steps:
            args = map_arg(step.args, lambda x, y=value: y if torch.is_tensor(fake_of(x)) else x)
            value = add(step.target, *args, **step.kwargs)
        return value

    @staticmethod
    def _normalise(add: Editor, x: Node, top: Node, log_total: Node) -> Node:
        return add(aten.sub.Tensor, add(aten.sub.Tensor, _widened(add, x), top), log_total)

    def _softmax(self, add: Editor, node: Node) -> None:
        dtype, axis = fake_of(node).dtype, self._axes[node]
        x = add.cast(node.args[0], dtype)
        top, total = add(SOFTMAX_MAX, x, axis), add(SOFTMAX_TOTAL, x, axis)
        # A row that holds infinity is all NaN.
        total = add(aten.masked_fill.Scalar, total, add(aten.eq.Scalar, top, math.inf), math.nan)
        if node.target is aten._softmax.default:
            terms = add(aten.exp.default, add(aten.sub.Tensor, _widened(add, x), top))
            scale = add(aten.reciprocal.default, total)
            self._replace(add, node, add(aten.mul.Tensor, terms, scale))
            return
        operands = [x, top, add(aten.log.default, total)]
        new = self._replace(add, node, self._normalise(add, *operands))
        self._log_probabilities[new] = _Origin(operands, dtype)

    def _logsumexp(self, add: Editor, node: Node) -> None:
        x, axis = add.cast(node.args[0], fake_of(node).dtype), self._region.exits[node].operands[0]
        log_total = add(aten.log.default, add(SOFTMAX_TOTAL, x, axis))
        result = add(aten.add.Tensor, log_total, shift_of(add, add(SOFTMAX_MAX, x, axis)))
        add.replace(node, add.reshape(result, fake_of(node).shape))

    def _softmax_gradient(self, add: Editor, node: Node) -> None:
        gradient, output = (_widened(add, x) for x in node.args[:2])
        dims = [self._axes[node]]
        if node.target is aten._softmax_backward_data.default:
            total = add(aten.sum.dim_IntList, add(aten.mul.Tensor, gradient, output), dims, True)
            result = add(aten.mul.Tensor, add(aten.sub.Tensor, gradient, total), output)
        else:
            origin = self._origin(add, node.args[0], self._one_hots)
            if origin and all(x.target is aten._to_copy.default for x in origin.steps):
                total = _widened(add, self._finish(add, origin, *origin.operands))
            else:
                total = add(aten.sum.dim_IntList, gradient, dims, True)
            share = add(aten.mul.Tensor, add(aten.exp.default, output), total)
            result = add(aten.sub.Tensor, gradient, share)
        self._replace(add, node, result)

    def _pick(self, add: Editor, gather: Any, source: Node, *where: Any) -> Node | None:
        """Gathers log-probabilities from the logits, so that it need not wait for the totals."""
        origin = self._origin(add, source, self._log_probabilities)
        if origin is None:
            return None
        x, *statistics = origin.operands
        picked = add(gather, x, *where)
        rows = [
            each
            if gather is aten.gather.default
            and are_equal(fake_of(each).shape, fake_of(picked).shape)
            else add(gather, add(aten.expand.default, each, [*fake_of(x).shape]), *where)
            for each in statistics
        ]
        return self._finish(add, origin, self._normalise(add, picked, *rows))

    def _classes_of(self, add: Editor, labels: Node) -> Node:
        """With a class axis, and in range. The loss still gets the labels, and checks them."""
        wide = add.cast(add(aten.unsqueeze.default, labels, 1), torch.int64)
        return add(aten.clamp.default, wide, 0, self._region.classes - 1)

    def _loss(self, add: Editor, node: Node) -> None:
        scores, classes = node.args[0], self._classes_of(add, node.args[1])
        gather = aten.gather.default
        picked = self._pick(add, gather, scores, 1, classes) or add(gather, scores, 1, classes)
        node.update_arg(0, add(aten.expand.default, picked, [*fake_of(scores).shape]))

    def _loss_gradient(self, add: Editor, node: Node) -> None:
        gradient, _, labels, *rest = node.args
        fake, classes = fake_of(node), self._classes_of(add, labels)
        zero = add(aten.zeros.default, [], dtype=fake.dtype, device=fake.device)
        like = add(aten.expand.default, zero, [*fake.shape])
        # Only the gathered elements of this are ever computed.
        whole = add(node.target, gradient, like, labels, *rest)
        self._one_hot(add, node, classes, add(aten.gather.default, whole, 1, classes))

    def _scatter(self, add: Editor, node: Node) -> None:
        """The gradient of a gather of one class for each row, which has checked the indices."""
        base, _, classes, value = node.args
        row = [*fake_of(node).shape]
        row[self._axes[node]] = 1
        is_whole = all(are_equal([*fake_of(x).shape], row) for x in (classes, value))
        if (
            base.target in axes.FILLS
            and is_whole
            and node.meta.get("partitioner_tag") == "is_backward"
        ):
            self._one_hot(add, node, classes, value)

    def _one_hot(self, add: Editor, node: Node, classes: Node, value: Node) -> None:
        fake, count = fake_of(node), self._region.classes
        numbers = add(aten.arange.default, count, dtype=torch.int32, device=fake.device)
        numbers = add.reshape(numbers, [count, *[1] * (fake.dim() - 1 - self._axes[node])])
        is_chosen = add(aten.eq.Tensor, numbers, add.cast(classes, torch.int32))
        zero = add(aten.zeros.default, [], dtype=fake.dtype, device=fake.device)
        new = self._replace(add, node, add(aten.where.self, is_chosen, value, zero))
        self._one_hots[new] = _Origin([value], fake.dtype)

    def _sum(self, add: Editor, node: Node) -> None:
        """Of log-probabilities, as in label smoothing, which need not wait for the totals either.

        Those of 16 bits must, since each is rounded.
        """
        terms, weight, exit = node.args[0], None, self._region.exits[node]
        dtype, axis = fake_of(node).dtype, exit.operands[0]
        if exit.axis is not None or node.target in axes.MEANS or working_type(dtype) != dtype:
            return
        if terms.target is aten.mul.Tensor and len(factors := self._factors(terms)) == 2:
            terms, weight = factors
        origin = self._origin(add, terms, self._log_probabilities)
        if origin is None or origin.steps or origin.dtype != dtype:
            return
        x, _, log_total = origin.operands
        count: Any = self._region.classes
        if weight is not None:
            dims = [axis - fake_of(x).dim()]
            count = add(aten.sum.dim_IntList, add.cast(weight, dtype), dims, True)
        rows = add(SHIFTED_SUM, x, weight, axis)
        rows = add(aten.sub.Tensor, rows, add(aten.mul.Tensor, log_total, count))
        add.replace(node, add(node.target, rows, *node.args[1:], **node.kwargs))

    def _factors(self, product: Node) -> list[Node]:
        """A member of its shape, and then weights of the classes that are no member."""
        factors = [product.args[at] for at in self._region.operands_of(product)]
        same = [x for x in factors if are_equal(fake_of(x).shape, fake_of(product).shape)]
        members = [x for x in same if x in self._axes]
        weights = [x for x in factors if x not in self._axes]
        return [*members, *weights] if len(members) == len(weights) == 1 else []


def expose_statistics(region: Region) -> None:
    """The region no longer describes the graph afterwards, but its products remain."""
    _Rewriter(region).run()
