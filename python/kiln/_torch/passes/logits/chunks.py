"""Computes the chosen regions of a graph one chunk of the classes at a time.

    x = mm(h, w)             x0 = mm(h, w[:, :500]);  m0 = barrier(amax(x0))
    m = amax(x)      =>      x1 = mm(h, w[:, 500:]);  m1 = barrier(amax(x1))
                             m = maximum(m0, m1)

Chunks of classes leave the rows as they are, however those are shifted or counted. They also make
each part of the weights' gradient in one product. Only that of the activations is summed over them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from kiln._torch.fx.editing import Editor, Extent
from kiln._torch.fx.inspection import fake_of, may_overlap, schema_or_none
from kiln._torch.fx.values import HALVES
from kiln._torch.passes.effects import draws, is_custom
from kiln._torch.passes.logits import axes
from kiln._torch.passes.logits.choice import CLASS_AXIS, LEAST_CLASSES
from kiln._torch.passes.logits.region import Region, likely_bytes, reads_size
from kiln._torch.passes.logits.statistics import COMPOSITES, shift_of
from kiln._torch.rules.softmax_statistics import SHIFTED_SUM, SOFTMAX_MAX, SOFTMAX_TOTAL
from kiln._torch.rules.table import working_type

aten = torch.ops.aten

# Each chunk costs kernels to compile, and a pass over the gradient of the activations.
_FEWEST_CHUNKS, _MOST_CHUNKS = 8, 32
_CHUNK_BYTES = 2**28
# A library's fast kernels need rows of whole vectors, and waste least on whole tiles.
_VECTOR, _TILE = 8, 256

_FOLDS = {
    aten.amax.default: aten.maximum.default,
    aten.amin.default: aten.minimum.default,
    SOFTMAX_MAX: aten.maximum.default,
}
_ACCUMULATING = {aten.mm.default: aten.addmm, aten.bmm.default: aten.baddbmm}


def _edges(region: Region) -> list[Extent]:
    size, classes = min(map(likely_bytes, (region.seed, *region.products))), region.classes
    count = max(_FEWEST_CHUNKS, min(-(-size // _CHUNK_BYTES), _MOST_CHUNKS))
    if isinstance(classes, torch.SymInt):
        width = classes // (count * _VECTOR) * _VECTOR
        return [0, *(at * width for at in range(1, count)), classes]
    unit = _TILE if classes >= count * LEAST_CLASSES else _VECTOR
    width = -(-classes // (count * unit)) * unit
    # Only a few last classes are left to the slow kernels.
    has_odd_end = classes % _VECTOR and not fake_of(region.seed).is_cpu
    end = classes - classes % _VECTOR - _VECTOR if has_odd_end else classes
    return [*range(0, end - _VECTOR, width), end, *[classes][: bool(has_odd_end)]]


def _has_wide_products(device: torch.device) -> bool:
    """Whether ATen gives a float32 result for 16-bit factors."""
    return device.type == "cuda" and int(torch.cuda.get_device_capability(device)[0]) >= 8


class _Sweep:
    """What the chunks of one group of exits share."""

    def __init__(self, region: Region, place: Node, *, is_repeat: bool) -> None:
        self.region, self.add = region, Editor(place)
        self.outside = functools.cache(self._hidden) if is_repeat else lambda node: node
        self.classes_of = functools.cache(self._checked_classes)

    def _hidden(self, node: Node) -> Node:
        """Or else the compiler would keep what the first sweep computed, and not repeat it."""
        fake = fake_of(node)
        is_hidden = torch.is_tensor(fake) and fake.dim() > 0 and not may_overlap(fake)
        return self.add.barrier(node) if is_hidden else node

    def _checked_classes(self, node: Node) -> Node:
        """What a gather or a scatter has for the class axis, counted from 0. A bad one raises."""
        add, fake, axis = self.add, fake_of(node.args[0]), self.region.operands_of(node)[0]
        numbers = add(aten.arange.default, self.region.classes, device=fake.device)
        numbers = add.reshape(numbers, [self.region.classes, *[1] * (fake.dim() - 1 - axis)])
        numbers = add(aten.expand.default, numbers, [*fake.shape])
        if isinstance(node.args[1], Sequence):
            return add(aten.index.Tensor, numbers, node.args[1])
        return add(aten.gather.default, numbers, axis, node.args[2])


class _Chunk:
    def __init__(self, sweep: _Sweep, start: Extent, stop: Extent) -> None:
        self._sweep, self._add, self._region = sweep, sweep.add, sweep.region
        self.start, self._stop, self.width = start, stop, stop - start
        self._part_of = functools.cache(self._make_part)

    def _make_part(self, node: Node, axis: int) -> Node:
        if self._region.members.get(node) == axis:
            return self.computed(node, axis)
        return self._add(aten.slice.Tensor, self._sweep.outside(node), axis, self.start, self._stop)

    def arguments(self, node: Node) -> list[Any]:
        operands = self._region.operands_of(node)
        return [
            self._part_of(x, operands[at]) if at in operands else map_arg(x, self._sweep.outside)
            for at, x in enumerate(node.args)
        ]

    def computed(self, node: Node, axis: int) -> Node:
        """Its part of a node that has the class axis."""
        add = self._add
        args = [] if node.target in axes.FILLS else self.arguments(node)
        if node.target in axes.SCATTERS:
            at, classes = 2 if node.target is aten.index_put.default else 3, self.classes_of(node)
            is_before = add(aten.lt.Scalar, classes, self.start)
            is_after = add(aten.ge.Scalar, classes, self._stop)
            is_outside = add(aten.logical_or.default, is_before, is_after)
            args[at] = add(aten.masked_fill.Scalar, args[at], is_outside, 0)
            args = self.with_own_indices(node, args)
        return axes.resized(add, node, args, axis, self.width)

    def classes_of(self, node: Node) -> Node:
        return self._sweep.classes_of(node)

    def with_own_indices(self, node: Node, args: list[Any]) -> list[Any]:
        """For a gather or a scatter. The class of another chunk becomes some class of this one."""
        add, axis = self._add, self._region.operands_of(node)[0]
        own = add(aten.sub.Tensor, self.classes_of(node), self.start)
        own = add(aten.clamp.default, own, 0, self.width - 1)
        if isinstance(args[1], Sequence):
            return [args[0], [*args[1][:axis], own, *args[1][axis + 1 :]], *args[2:]]
        return [*args[:2], own, *args[3:]]


class _Result:
    """One exit: what each chunk contributes to it, and how those contributions combine."""

    def __init__(self, sweep: _Sweep, node: Node) -> None:
        self._add, self._node, self._exit = sweep.add, node, sweep.region.exits[node]
        self._parts: list[list[Node]] = []
        self._chunks: list[_Chunk] = []

    def take(self, chunk: _Chunk) -> None:
        if self._exit.axis is None and self._node.target in axes.PRODUCTS:
            self._parts = [[self._add.barrier(self._accumulate(chunk.arguments(self._node)))]]
        else:
            self._parts.append([*map(self._add.barrier, self._contributions(chunk))])
        self._chunks.append(chunk)

    def _accumulate(self, factors: list[Node]) -> Node:
        """In at least float32, so that the sum is rounded once."""
        add, fake, op = self._add, fake_of(self._node), self._node.target
        before, wide = [x for (x,) in self._parts], working_type(fake.dtype)
        packet = _ACCUMULATING[op] if before else op.overloadpacket
        if fake.dtype in HALVES and _has_wide_products(fake.device):
            return add.described(
                add.dense(fake, fake.shape, wide), packet.dtype, *before, *factors, wide
            )
        return add(packet.default, *before, *(add.cast(x, wide) for x in factors))

    def _contributions(self, chunk: _Chunk) -> list[Node]:
        add, node, op = self._add, self._node, self._node.target
        if self._exit.axis is not None:
            return [chunk.computed(node, self._exit.axis)]
        args, axis, dtype = chunk.arguments(node), self._exit.operands[0], fake_of(node).dtype
        if op in axes.GATHERS:
            return [add(op, *chunk.with_own_indices(node, args))]
        if op in axes.SUMS:
            terms, dims = add.cast(args[0], dtype), axes.reduced_dims(node)
            return [add(aten.sum.dim_IntList, terms, dims, True, dtype=working_type(dtype))]
        if op is aten.argmax.default:
            return [
                add(x, args[0], dim, True) for x, dim in ((op, axis), (aten.amax.default, [axis]))
            ]
        found = [add(op, *args, **node.kwargs)]
        if op in (SOFTMAX_TOTAL, SHIFTED_SUM):
            found.append(add(SOFTMAX_MAX, args[0], axis))
        if op is SHIFTED_SUM and args[1] is not None:
            weights = add.cast(args[1], dtype)
            found.append(add(aten.sum.dim_IntList, weights, [self._exit.operands[1]], True))
        return found

    def _fold(self, op: Any, nodes: Sequence[Node]) -> Node:
        return functools.reduce(functools.partial(self._add, op), nodes)

    def combined(self) -> Node:
        add, node, op = self._add, self._node, self._node.target
        parts, *others = map(list, zip(*self._parts, strict=True))
        if self._exit.axis is not None:
            return add(aten.cat.default, parts, self._exit.axis)
        if op in axes.PRODUCTS:
            return parts[0]
        if op in _FOLDS:
            return self._fold(_FOLDS[op], parts)
        if op in axes.GATHERS:
            result = parts[0]
            for chunk, part in zip(self._chunks[1:], parts[1:], strict=True):
                is_earlier = add(aten.lt.Scalar, chunk.classes_of(node), chunk.start)
                result = add(aten.where.self, is_earlier, result, part)
            return result
        if op in (SOFTMAX_TOTAL, SHIFTED_SUM):
            return self._fold(aten.add.Tensor, self._shifted_alike(parts, *others))
        result = self._first_greatest(parts, *others) if others else self._sum(parts)
        return add.reshape(result, fake_of(node).shape)

    def _sum(self, parts: list[Node]) -> Node:
        total, node = self._fold(aten.add.Tensor, parts), self._node
        if node.target not in axes.MEANS:
            return total
        extents = [fake_of(node.args[0]).shape[dim] for dim in axes.reduced_dims(node)]
        return self._add(aten.div.Tensor, total, math.prod(extents))

    def _first_greatest(self, places: list[Node], maxima: list[Node]) -> Node:
        add, axis = self._add, self._exit.operands[0]
        pairs = zip(places, self._chunks, strict=True)
        classes = [add(aten.add.Tensor, place, chunk.start) for place, chunk in pairs]
        best = add(aten.argmax.default, add(aten.cat.default, maxima, axis), axis, True)
        return add(aten.gather.default, add(aten.cat.default, classes, axis), axis, best)

    def _shifted_alike(
        self, parts: list[Node], maxima: list[Node], counts: Sequence[Any] = ()
    ) -> list[Node]:
        """Each part was shifted by the maximum of its chunk, and is now by that of the row."""
        add = self._add
        shift = shift_of(add, self._fold(aten.maximum.default, maxima))

        def total(part: Node, top: Node, _: object) -> Node:
            scale = add(aten.exp.default, add(aten.sub.Tensor, top, shift))
            return add(aten.mul.Tensor, part, scale)

        def shifted_sum(part: Node, top: Node, count: Any) -> Node:
            step = add(aten.sub.Tensor, shift_of(add, top), shift)
            return add(aten.add.Tensor, part, add(aten.mul.Tensor, step, count))

        move = total if self._node.target is SOFTMAX_TOTAL else shifted_sum
        return [*map(move, parts, maxima, counts or [chunk.width for chunk in self._chunks])]


def _writes(node: Node) -> bool:
    return bool(getattr(schema_or_none(node.target), "is_mutable", False))


def _any_between(is_it: Callable[[Node], bool], first: Node, last: Node) -> bool:
    return any(is_it(node) for node in first.graph.nodes if first < node < last)


def _can_be_cut(region: Region, sweeps: list[list[Node]]) -> bool:
    """A sweep does all of its work in one place, past which nothing with an effect may move."""
    nodes = (*region.members, *region.exits)
    if region.escaping or not sweeps or any(x.target in COMPOSITES for x in nodes):
        return False
    return (
        region.has_known_sizes()
        and not _any_between(_writes, min(nodes), max(nodes))
        and not any(
            _any_between(lambda x: draws(x) or is_custom(x.target), exits[0], exits[-1])
            for exits in sweeps
        )
    )


def _bring_operands_ahead(exits: list[Node]) -> None:
    waiting, late = [*exits], set[Node]()
    while waiting:
        sources = {x for x in waiting.pop().all_input_nodes if x > exits[0]} - late
        waiting += sources
        late |= sources
    for node in sorted(late):
        exits[0].prepend(node)


def _cut(region: Region, sweeps: list[list[Node]]) -> None:
    for node in [user for x in region.members for user in x.users if reads_size(user)]:
        size = Editor(node).size(fake_of(node))
        for user in [*node.users]:
            user.args = map_arg(user.args, lambda x, old=node, new=size: new if x is old else x)
        node.graph.erase_node(node)
    edges = _edges(region)
    for exits in sweeps:
        _bring_operands_ahead(exits)
        sweep = _Sweep(region, exits[0], is_repeat=exits is not sweeps[0])
        results = [_Result(sweep, node) for node in exits]
        for start, stop in itertools.pairwise(edges):
            chunk = _Chunk(sweep, start, stop)
            for result in results:
                result.take(chunk)
        combined = [result.combined() for result in results]
        # The first goes last, since it is the place of all that is added.
        for node, new in reversed([*zip(exits, combined, strict=True)]):
            sweep.add.replace(node, new)
    for node in sorted(region.members, reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def compute_in_chunks(graph: torch.fx.GraphModule) -> None:
    for node in [*graph.graph.nodes]:
        if node.op == "call_function" and CLASS_AXIS in node.meta:
            region = Region(node, node.meta[CLASS_AXIS])
            for member in region.members:
                member.meta.pop(CLASS_AXIS, None)
            if _can_be_cut(region, sweeps := region.sweeps(region.exits)):
                _cut(region, sweeps)
                graph.recompile()
