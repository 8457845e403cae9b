"""Marks in a backward graph the places of autograd's own graph, which tracing flattens.

A mark is an `alias` of a gradient, which a hook adds while the backward pass is traced.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from kiln._base.torch_compat import base_of

Gradients = Sequence[torch.Tensor | None]

# In the metadata of a cast that autocast's cache may hold from before the call.
CACHED_CAST = "kiln_is_cached_cast"


class Result(NamedTuple):
    """One of Dynamo's results, the tensor that it is a view of, or an input as it was written.

    It marks that tensor's whole gradient.
    """

    place: int  # among the results and then the reversed inputs, so ~i for input i
    is_base: bool = False

    def among(self, results: Sequence[Any]) -> Any:
        return base_of(results[self.place]) if self.is_base else results[self.place]


class Border(NamedTuple):
    """Marks a gradient that enters or leaves the backward of a custom `autograd.Function`."""

    function: int
    is_exit: bool


def mark_of(node: Node) -> Result | Border | None:
    return node.meta.get("kiln_mark")  # type: ignore[no-any-return]


def whole(description: Any) -> Any:
    """The description of a whole tensor subclass, from that of one of its parts."""
    while type(description).__name__.startswith("Subclass"):
        description = description.base
    return description


def described(description: Any) -> Result | None:
    """What AOTAutograd's description of an output means."""
    kind = type(description).__name__
    if kind == "IntermediateBaseAOTOutput":
        return Result(description.base_of.idx, is_base=True)
    if kind == "InputMutationAOTOutput" and hasattr(description.mutated_input, "idx"):
        return Result(~description.mutated_input.idx)
    return Result(description.idx) if kind == "PlainAOTOutput" else None


def output_of(node: Node) -> Any:
    """The description of the output whose gradient this input is, if it is one."""
    description = whole(node.meta.get("desc"))
    return description.output if type(description).__name__ == "TangentAOTInput" else None


def _marked(mark: Result | Border, slot: int | None, gradients: Gradients, *_: object) -> Gradients:
    graph = get_proxy_mode().tracer.graph
    count = len(graph.nodes)
    marked = tuple(
        x.detach() if x is not None and slot in (at, None) else x for at, x in enumerate(gradients)
    )
    for node in itertools.islice(reversed(graph.nodes), len(graph.nodes) - count):
        if not node.users and node.target in (
            torch.ops.aten.alias.default,
            torch.ops.aten.detach.default,
        ):
            node.meta["kiln_mark"] = mark
    return marked


def history(tensors: Sequence[torch.Tensor]) -> Iterator[Any]:
    waiting, seen = [tensor.grad_fn for tensor in tensors], set()
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [source for source, _ in step.next_functions]
            yield step


def repeated_results(inputs: Sequence[object], results: Sequence[object]) -> dict[int, int]:
    """For each result with a gradient that is an earlier one, the place of that.

    AOTAutograd would give each a gradient of its own, of which a mark stands for one.
    """
    given, first = set(map(id, inputs)), dict[int, int]()
    return {
        place: first[id(x)]
        for place, x in enumerate(results)
        if getattr(x, "grad_fn", None) and id(x) not in given
        if first.setdefault(id(x), place) != place
    }


def plant_marks(inputs: Sequence[Any], results: Sequence[object]) -> None:
    """Adds the marks. Call it at the end of the traced forward pass."""
    found: dict[int, tuple[Result, torch.Tensor]] = {}
    tensors = [(at, x) for at, x in enumerate(results) if isinstance(x, torch.Tensor)]
    for is_base in (False, True):
        for place, result in tensors:
            tensor = base_of(result) if is_base else result
            if getattr(tensor, "grad_fn", None) and all(tensor is not x for x in inputs):
                found.setdefault(id(tensor), (Result(place, is_base), tensor))
    for place, tensor in enumerate(inputs):
        # AOTAutograd starts with a clone of each input that is written.
        if getattr(tensor, "grad_fn", None) and tensor.grad_fn.name() != "CloneBackward0":
            found[id(tensor)] = Result(~place), tensor
    for mark, tensor in found.values():
        tensor.grad_fn.register_prehook(functools.partial(_marked, mark, tensor.output_nr))
    for number, step in enumerate(history([tensor for _, tensor in found.values()])):
        if isinstance(step, torch.autograd.function.BackwardCFunction):
            step.register_prehook(functools.partial(_marked, Border(number, False), None))
            step.register_hook(functools.partial(_marked, Border(number, True), None))


def nearest_results(starts: Collection[Node], results: Collection[Result]) -> list[Result]:
    """Those of the `results` that a gradient reaches from the `starts` without passing another."""
    waiting, seen, reached = [*starts], set[Node](), set[Result]()
    while waiting:
        for user in waiting.pop().users.keys() - seen:
            seen.add(user)
            if isinstance(mark := mark_of(user), Result) and mark in results:
                reached.add(mark)
            else:
                waiting.append(user)
    return sorted(reached)


def erase_marks(graph: torch.fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.alias.default):
        if mark_of(node) is not None:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
