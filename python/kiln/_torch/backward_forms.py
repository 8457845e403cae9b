"""A backward graph is traced once, but eager's backward pass depends on how it is started."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from kiln._locks import ProcessLock
from kiln._torch.aliases import are_equal
from kiln._torch.inspection import fake_of

aten = torch.ops.aten

# Of what gradients are made of, autocast narrows these.
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_NARROWED = {
    "cpu": _PRODUCTS,
    "cuda": (*_PRODUCTS, aten.mv.default, aten.addmv.default, aten.addr.default),
}


class Start(NamedTuple):
    """How a backward pass reached the graph. It is noted on autograd's node, as `kiln_start`."""

    unused: frozenset[object] = frozenset()  # the results that got no gradient, as described
    casts: tuple[tuple[str, torch.dtype], ...] = ()  # autocast's type for each kind of device


def result_of(node: Node) -> Any:
    """The description of the result whose gradient this input is, if it is one."""
    description = node.meta.get("desc")
    return description.output if type(description).__name__ == "TangentAOTInput" else None


def _is_formula(node: Node) -> bool:
    """Whether autograd's own formulas made it, and not a custom function or the forward pass."""
    return node.meta.get("partitioner_tag") == "is_backward" and not node.is_impure()


def _add(graph: torch.fx.Graph, op: Any, operand: Node, **kwargs: Any) -> Node:
    node = graph.call_function(op, (operand,), kwargs)
    with fake_of(operand).fake_mode:
        node.meta["val"] = op(fake_of(operand), **kwargs)
    return node


def _other_term(node: Node, absent: set[Node]) -> Node | None:
    """If the node only adds an absent gradient to one that is laid out as the sum is."""
    if node.target is not aten.add.Tensor or node.kwargs:
        return None
    other = next((term for term in node.args if term not in absent), None)
    if not isinstance(other, Node) or not torch.is_tensor(fake_of(other)):
        return None
    a, b = fake_of(node), fake_of(other)
    is_alike = a.dtype == b.dtype and are_equal((a.shape, a.stride()), (b.shape, b.stride()))
    return other if is_alike else None


def _skip_unused(graph: torch.fx.Graph, unused: frozenset[object]) -> None:
    """Eager does not run the formulas that no gradient reaches.

    On zeros they would give zeros in place of None, and NaN where a derivative is infinite.
    """
    gradients = {node for node in graph.find_nodes(op="placeholder") if result_of(node)}
    absent = {node for node in gradients if result_of(node) in unused}
    for node in list(graph.nodes):
        sources = [source for source in node.all_input_nodes if source in gradients]
        missing = [source for source in sources if source in absent]
        if node.op == "output":
            node.args = map_arg(node.args, lambda x: None if x in absent else x)
        elif sources and isinstance(fake_of(node), torch.Tensor | list | tuple):
            gradients.add(node)
            if missing == sources and (_is_formula(node) or node.target is operator.getitem):
                absent.add(node)
            elif missing and (other := _other_term(node, absent)) is not None:
                node.replace_all_uses_with(other)
            else:
                for source in missing:
                    with graph.inserting_before(node):
                        zeros = _add(graph, aten.zeros_like.default, source)
                    node.replace_input_with(source, zeros)
    graph.eliminate_dead_code()


def _narrowed(graph: torch.fx.Graph, casts: dict[str, torch.dtype]) -> dict[Node, torch.dtype]:
    found = {}
    for node in graph.nodes:
        if node.target in _NARROWED["cuda"] and _is_formula(node):
            dtype, device = fake_of(node).dtype, fake_of(node).device.type
            is_eligible = dtype.is_floating_point and dtype != torch.float64
            if is_eligible and casts.get(device, dtype) != dtype:
                found[node] = casts[device]
    return {x: to for x, to in found.items() if x.target in _NARROWED[fake_of(x).device.type]}


def _autocast(graph: torch.fx.Graph, casts: dict[str, torch.dtype]) -> None:
    """Autograd gives each gradient its tensor's type again."""
    for node, dtype in _narrowed(graph, casts).items():
        with graph.inserting_before(node):
            tensors = [x for x in node.all_input_nodes if isinstance(fake_of(x), torch.Tensor)]
            narrow = {x: _add(graph, aten._to_copy.default, x, dtype=dtype) for x in tensors}
            product = graph.node_copy(node, lambda x, narrow=narrow: narrow.get(x, x))
            with fake_of(node).fake_mode:
                product.meta["val"] = fake_of(node).to(dtype)
            wide = _add(graph, aten._to_copy.default, product, dtype=fake_of(node).dtype)
        node.replace_all_uses_with(wide)
        graph.erase_node(node)


class BackwardForms:
    """Compiles a backward graph for each way in which it is started, when it first is."""

    def __init__(self, compiler: Callable[..., Any], graph: GraphModule, _examples: object) -> None:
        self._boxed_call = True
        self._compiler = compiler
        self._graph = graph
        self._lock = ProcessLock()
        self._forms: dict[Start, Callable[[list[Any]], Any]] = {}

    def __call__(self, inputs: list[Any]) -> Any:
        start = getattr(torch._C._current_autograd_node(), "kiln_start", None) or Start()
        if start not in self._forms:
            with self._lock(), torch._C._DisableAutocast():
                self._compile(start)
        return self._forms[start](inputs)

    def _compile(self, start: Start) -> None:
        casts = dict(start.casts)
        needed = start if _narrowed(self._graph.graph, casts) else Start(start.unused)
        if needed not in self._forms:
            form = copy.deepcopy(self._graph)
            if start.unused:
                _skip_unused(form.graph, start.unused)
            _autocast(form.graph, casts)
            form.recompile()
            self._forms[needed] = self._compiler(form, ())
        self._forms[start] = self._forms[needed]
