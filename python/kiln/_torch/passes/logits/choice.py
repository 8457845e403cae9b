"""Decides which logits are computed in chunks."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import is_plain
from kiln._torch.passes.logits import axes
from kiln._torch.passes.logits.region import Region, likely_bytes, likely_elements
from kiln._torch.passes.logits.statistics import expose_statistics

aten = torch.ops.aten

# Below this, the memory is not worth more launches, more kernels to compile or a second product.
LEAST_BYTES = 2**27
# A chunk of fewer classes, or a product of fewer rows, would leave the processor idle.
LEAST_CLASSES = 1024
_LEAST_ROWS = 32
# Repeated products may always add this share to those of the graph.
_MOST_REPEATED_WORK = 1 / 10
# Logits that take this share of their device's memory are worth a product in each pass, whatever
# share that is.
_MUCH_MEMORY = 1 / 64
# A size that is known to be smaller was given its range by the user, which no guard may narrow.
_UNBOUNDED = 2**50

# Marks a member of a chosen region with its class axis. The mark outlives the partition.
CLASS_AXIS = "kiln_class_axis"


def _softmaxes(graph: torch.fx.Graph) -> Iterator[tuple[Node, int]]:
    """The operands of those that lead to a loss or to log-probabilities, with their axes."""
    for op in (aten._log_softmax.default, aten.logsumexp.default):
        for node in graph.find_nodes(op="call_function", target=op):
            fake = fake_of(x := node.args[0])
            dims = axes.reduced_dims(node) if is_plain(fake) and fake.dim() > 1 else []
            if len(dims) == 1 and (hint_of(fake.shape[dims[0]]) or 0) >= LEAST_CLASSES:
                yield x, dims[0]


def _is_large(region: Region) -> bool:
    """Guards symbolic sizes, so that a small first call decides nothing for large ones."""
    logits = max(region.products, key=likely_bytes)
    if likely_bytes(logits) < LEAST_BYTES:
        size = fake_of(logits).numel() * fake_of(logits).itemsize
        if not statically_known_true(size <= _UNBOUNDED):
            bool(size < LEAST_BYTES)
        return False
    classes = region.classes
    if likely_elements(logits) < _LEAST_ROWS * (hint_of(classes) or 0):
        return False
    if statically_known_true(classes >= LEAST_CLASSES):
        return True
    return not statically_known_true(classes <= _UNBOUNDED) and bool(classes >= LEAST_CLASSES)


def _suits(region: Region) -> bool:
    if not region.products or not region.has_known_sizes():
        return False
    # A checkpoint says for itself what is saved.
    if any("recompute" in x.meta for x in (*region.members, *region.exits)):
        return False
    whole = {*region.escaping, *region.needed_by(region.escaping)}
    return not any(x.target in axes.SOFTMAXES for x in whole) and _is_large(region)


def find_logits(graph: torch.fx.Graph, *, must_stay_inside: bool) -> list[Region]:
    """The regions around large logits, rewritten so that they take few sweeps."""
    products: dict[Node, int] = {}
    seen: set[Node] = set()
    for x, axis in [*_softmaxes(graph)]:
        if x in seen or not x.users:
            continue
        region = Region(x, axis)
        seen.update(region.members)
        if products.keys() & region.products or (must_stay_inside and region.escaping):
            continue
        if _suits(region):
            products |= {product: region.members[product] for product in region.products}
            expose_statistics(region)
    if products:
        graph.eliminate_dead_code()
    regions: list[Region] = []
    for product, axis in products.items():
        if product.users and not any(product in region.members for region in regions):
            regions.append(Region(product, axis))
    return regions


def _work(product: Node) -> int:
    return likely_elements(product) * (hint_of(fake_of(product.args[-1]).shape[-2]) or 0)


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def takes_much_memory(region: Region) -> bool:
    size = sum(map(likely_bytes, region.products))
    return size >= _MUCH_MEMORY * memory_of(fake_of(region.seed).device)


def may_repeat_products(
    region: Region, passes: Sequence[Collection[Node]], *, for_memory: bool = False
) -> bool:
    """Whether its products may be computed anew in each sweep for these groups of exits."""
    repeated, is_least = 0, True
    for product in region.products:
        counts = [
            sum(product in region.needed_by(sweep) for sweep in region.sweeps(exits))
            for exits in passes
        ]
        repeated += (sum(counts) - 1) * _work(product)
        is_least &= max(counts) <= 1
    total = sum(_work(x) for x in region.seed.graph.nodes if x.target in axes.PRODUCTS)
    return (for_memory and is_least) or repeated <= _MOST_REPEATED_WORK * total


def choose(region: Region) -> None:
    for node, axis in region.members.items():
        node.meta[CLASS_AXIS] = axis


def choose_for_inference(graph: torch.fx.Graph) -> None:
    for region in find_logits(graph, must_stay_inside=True):
        if may_repeat_products(region, [region.exits]):
            choose(region)
