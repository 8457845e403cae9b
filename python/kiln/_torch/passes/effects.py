"""What an operation does besides giving a result: it may move a generator, or raise.

PyTorch's passes drop such a node if its result is unused, merge it with an equal one, or move it
into the backward graph.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx import Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from kiln._base.torch_compat import (
    HigherOrderOperator,
    OpOverload,
    is_own_kernel,
    is_stream_capturing,
    opname_of,
    python_kernels,
    schema_of,
    tree_leaves,
)
from kiln._torch.as_is import UntraceableError
from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.miniatures import ask_eager
from kiln._torch.rules.table import RULES

# They check their indices, or the values of an operand.
_ASSERTING = (
    *("_assert_async", "_embedding_bag", "embedding", "gather", "index", "masked_scatter", "put"),
    *("scatter", "take", "max_unpool", "repeat_interleave", "bincount", "histc", "searchsorted"),
    *("nll_loss", "multi_margin_loss", "multilabel_margin_loss", "_ctc_loss", "segment_reduce"),
    "binary_cross_entropy.",
)
_CHECKING = (*_ASSERTING, "cholesky", "linalg_", "_linalg_")
_TOTAL = ("linalg_vector_norm", "linalg_cross")
_CONTROL_FLOW = ("cond", "map_impl", "scan", "while_loop")  # their bodies may do anything
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder", "pow")
_KERNEL_KEYS = ("CPU", "CUDA", "CompositeExplicitAutograd")

_is_impure = Node.is_impure


def is_draw(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    given = {parameter.name: parameter.default_value for parameter in schema_of(op).arguments}
    given |= dict(zip(given, args, strict=False), **kwargs)
    return given.get("dropout_p") != 0 and "backward" not in opname_of(op)


def draws(node: Node) -> bool:
    return is_draw(node.target, node.args, node.kwargs)


def may_raise(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload):
        return isinstance(target, HigherOrderOperator) and target.name() in _CONTROL_FLOW
    if target.namespace != "aten":
        return is_custom(target)
    result = fake_of(node)
    if (
        opname_of(target) in _DIVISIONS
        and torch.is_tensor(result)
        and not result.is_floating_point()
    ):
        return True
    if target.__name__.startswith(_CHECKING) and opname_of(target) not in _TOTAL:
        return True
    return _is_refused(node)


def may_interrupt(node: Node) -> bool:
    """Whether it may raise so that the program can go on, which a GPU's assertion rules out."""
    if isinstance(node.target, HigherOrderOperator):
        return not node.target.name().startswith(("flex_attention", "triton"))
    if not may_raise(node):
        return False
    is_on_gpu = any(getattr(fake_of(x), "is_cuda", False) for x in node.all_input_nodes)
    asserts = node.target.__name__.startswith(_ASSERTING) and not is_custom(node.target)
    return not (is_on_gpu and asserts)


def _is_refused(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return False
    can_ask = target in RULES or torch.Tag.pointwise in target.tags
    return can_ask and ask_eager(target, *map_arg((node.args, node.kwargs), fake_of)).refuses


def is_custom(op: Any) -> bool:
    """Whether it may run code that is not PyTorch's."""
    return isinstance(op, OpOverload) and op.namespace not in (
        "aten",
        "prim",
        "prims",
        "kiln_prims",
    )


def kernel_names(op: Any) -> set[str]:
    """As `torch.library` lists those that it has replaced."""
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return set()
    return {f"{op.name().replace('::', '/')}/{key}" for key in _KERNEL_KEYS}


def any_is_replaced(names: set[str]) -> bool:
    """PyTorch's own replacements mean what ATen's kernels do."""
    return not all(map(is_own_kernel, names & python_kernels))


def is_overridden(op: Any) -> bool:
    """Whether `torch.library` has replaced its kernel, which no rule or replay would run."""
    return any_is_replaced(kernel_names(op))


class Generators:
    """The random number generators that a graph draws from."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        drawn = filter(torch.is_tensor, tree_leaves([fake_of(x) for x in graph.nodes if draws(x)]))
        self._devices = [*{x.device for x in drawn if x.device.type in ("cpu", "cuda")}]
        self._is_on_gpu = any(device.type != "cpu" for device in self._devices)

    @property
    def _all(self) -> list[torch.Generator]:
        return [
            torch.default_generator if x.type == "cpu" else torch.cuda.default_generators[x.index]
            for x in self._devices
        ]

    def are_captured(self) -> bool:
        """Whether a CUDA graph is being captured, during which their states cannot be read."""
        return self._is_on_gpu and bool(is_stream_capturing())

    def states(self) -> list[torch.Tensor]:
        return (
            [] if not self._devices or self.are_captured() else [x.get_state() for x in self._all]
        )

    def restore(self, states: Sequence[torch.Tensor]) -> None:
        for generator, state in zip(self._all, states, strict=False):
            generator.set_state(state)


def is_forward(node: Node) -> bool:
    """Whether a joint graph's node is of the forward pass. A custom backward's have no tag."""
    return node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")


def _must_be_saved(node: Node) -> bool:
    """The partitioner obeys this only for what the results depend on."""
    return bool(node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE)


def _is_kept(node: Node, impure_random: bool = True) -> bool:
    return _is_impure(node, impure_random) or (not node.users and (draws(node) or may_raise(node)))


def keeping_effects() -> contextlib.AbstractContextManager[object]:
    """Inside, PyTorch's removal of dead code keeps the nodes that draw or may raise."""
    return mock.patch.object(Node, "is_impure", _is_kept)


@contextlib.contextmanager
def forward_effects_as_results(joint: torch.fx.Graph, result_count: int) -> Iterator[int]:
    """Keeps nodes with effects in the forward graph by making them results. Yields their count.

    The partitioner would copy an impure node into both graphs, so meanwhile they count as pure.
    """
    output = joint.output_node()
    values = tree_leaves(output.args)
    needed = {value for value in values[:result_count] if isinstance(value, Node)}
    added = []
    for node in reversed(joint.nodes):
        if not is_forward(node):
            if draws(node):
                raise UntraceableError(f"the backward pass draws with {node.target}")
            if _is_refused(node):  # the partitioner might move it into the forward graph
                raise UntraceableError(f"eager refuses {node.target} in the backward pass")
        elif node.target is torch.ops.aten.copy_.default:
            needed.add(node)
        elif node not in needed and (draws(node) or may_raise(node) or _must_be_saved(node)):
            added.append(node)
            needed.add(node)
        if node in needed:
            needed.update(node.all_input_nodes)
    descriptions = tree_leaves(output.meta.get("desc", [None] * len(values)))
    output.args = ([*values[:result_count], *added, *values[result_count:]],)
    output.meta["desc"] = [
        *descriptions[:result_count],
        *[None] * len(added),
        *descriptions[result_count:],
    ]

    def is_impure(node: Node, impure_random: bool = True) -> bool:
        return node.name not in tied and bool(_is_impure(node, False))

    tied = {node.name for node in added}
    with mock.patch.object(Node, "is_impure", is_impure):
        yield len(added)


def drop_results(forward: torch.fx.GraphModule, start: int, count: int) -> None:
    output = forward.graph.output_node()
    output.args = ((*output.args[0][:start], *output.args[0][start + count :]),)
    if descriptions := output.meta.get("desc"):
        output.meta["desc"] = [*descriptions[:start], *descriptions[start + count :]]
    forward.recompile()
