"""A backward graph is traced once, but eager's backward pass depends on how it is started."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from kiln._base.locks import ProcessLock
from kiln._base.torch_compat import (
    DisableAutocast,
    boxed,
    current_autograd_node,
    input_metadata_of,
    is_contiguous_or_false,
    is_erased,
)
from kiln._torch.fx.aliases import are_equal
from kiln._torch.fx.editing import Editor
from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.marks import Border, Result, described, erase_marks, mark_of, output_of
from kiln._torch.fx.values import is_plain
from kiln._torch.passes.effects import is_forward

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
    cuts: frozenset[Result] = frozenset()  # those whose gradients autograd brings whole
    wanted: tuple[Result, ...] = ()  # in a stage, the cuts whose gradients it is to compute


def _is_formula(node: Node) -> bool:
    """Whether autograd's own formulas made it, and not a custom function or the forward pass."""
    return node.meta.get("partitioner_tag") == "is_backward" and not node.is_impure()


def _add(graph: torch.fx.Graph, op: Any, operand: Node, **kwargs: Any) -> Node:
    node = graph.call_function(op, (operand,), kwargs)
    with fake_of(operand).fake_mode:
        node.meta["val"] = op(fake_of(operand), **kwargs)
    return node


def _zeros_like(source: Node, place: Node) -> Node:
    """If it can, they do not depend on the source, which then need not be computed."""
    add, fake = Editor(place), fake_of(source)
    if is_plain(fake) and is_contiguous_or_false(fake) and all(map(add.knows, fake.shape)):
        return add(aten.zeros.default, [*fake.shape], dtype=fake.dtype, device=fake.device)
    return add(aten.zeros_like.default, source)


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


def _cut(graph: torch.fx.Graph, start: Start) -> set[Node]:
    """Ends each gradient at the first cut that it reaches. Gives the cuts that none leaves."""
    brought = {described(output_of(x)): x for x in graph.find_nodes(op="placeholder")}
    marks = [(mark, x) for x in graph.nodes if (mark := mark_of(x)) in start.cuts]
    if start.wanted:
        arriving = {mark: node.args[0] for mark, node in marks}
        graph.output_node().args = ([arriving.get(result) for result in start.wanted],)
        graph.output_node().meta.pop("desc", None)
    for mark, node in marks:
        node.args = (brought.get(mark, node.args[0]),)
    if start.wanted:  # the effects are left to the last stage
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return {node for mark, node in marks if mark not in brought and not is_erased(node)}


def _skip_unused(graph: torch.fx.Graph, unused: frozenset[object], ended: set[Node]) -> None:
    """Eager does not run the formulas and custom functions that no gradient reaches.

    On zeros they would give zeros in place of None, and NaN where a derivative is infinite.
    """
    gradients = {node for node in graph.find_nodes(op="placeholder") if output_of(node)}
    absent = {node for node in gradients if output_of(node) in unused}
    is_reached: dict[int, bool] = {}  # for each custom function
    for node in list(graph.nodes):
        sources = [source for source in node.all_input_nodes if source in gradients]
        missing = [source for source in sources if source in absent]
        mark = mark_of(node)
        if isinstance(mark, Border) and not mark.is_exit:
            is_reached[mark.function] = is_reached.get(mark.function) or not missing
        if node.op == "output":
            node.args = map_arg(node.args, lambda x: None if x in absent else x)
        elif node in ended or (
            isinstance(mark, Border) and not is_reached.get(mark.function, True)
        ):
            gradients.add(node)
            absent.add(node)
        elif sources and isinstance(fake_of(node), torch.Tensor | list | tuple):
            gradients.add(node)
            if missing == sources and (
                mark or _is_formula(node) or node.target is operator.getitem
            ):
                absent.add(node)
            elif missing and (other := _other_term(node, absent)) is not None:
                node.replace_all_uses_with(other)
            else:
                for source in missing:
                    node.replace_input_with(source, _zeros_like(source, node))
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


def custom_products(joint: torch.fx.Graph) -> set[tuple[str, torch.dtype]]:
    """The devices and types of the products in custom backward functions."""
    products = [x for x in joint.nodes if x.target in _NARROWED["cuda"]]
    fakes = [fake_of(x) for x in products if not (is_forward(x) or _is_formula(x))]
    return {(x.device.type, x.dtype) for x in fakes if x.is_floating_point() and x.itemsize < 8}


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


def _drop_checked(graph: torch.fx.Graph) -> slice:
    inputs = graph.find_nodes(op="placeholder")
    places = [at for at, node in enumerate(inputs) if node.meta.get("kiln_is_only_checked")]
    for at in places:
        graph.erase_node(inputs[at])
    return slice(places[0], places[-1] + 1) if places else slice(0)


def _drop_idle_gradients(graph: torch.fx.Graph) -> list[object]:
    """Gives the outputs whose gradients are still inputs, and None for each token after them."""
    inputs = graph.find_nodes(op="placeholder")
    inputs = inputs[next(at for at, node in enumerate(inputs) if output_of(node)) :]
    for node in inputs:
        if not node.users:
            graph.erase_node(node)
    return [output_of(node) for node in inputs if node.users]


def _drop_unused_gradients(graph: torch.fx.Graph, unused: frozenset[object]) -> dict[int, object]:
    """Gives their places, each with its output if the graph reads it after all, or else None."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    absent = {at: node for at, node in inputs if output_of(node) in unused}
    for node in absent.values():
        if not node.users:
            graph.erase_node(node)
    return {at: output_of(node) if node.users else None for at, node in absent.items()}


def zeros_for(node: Any, slot: int) -> torch.Tensor:
    """In place of one of the gradients that autograd brings to its node."""
    like = input_metadata_of(node)[slot]
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def _without_unused(form: Callable[[list[Any]], Any], absent: dict[int, object]) -> Any:
    """Autograd may leave out the zeros for those gradients, which can be as large as the logits."""

    def call(inputs: list[Any]) -> Any:
        for at, output in reversed(absent.items()):
            if output is None:
                del inputs[at]
            elif inputs[at] is None:
                node = current_autograd_node()
                inputs[at] = zeros_for(node, node.kiln_slots[output])
        return form(inputs)

    return call if absent else form


class BackwardForms:
    """Compiles a backward graph for each way in which it is started, when it first is."""

    def __init__(self, compiler: Callable[..., Any], graph: GraphModule) -> None:
        boxed(self)
        self._compiler = compiler
        self._graph = graph
        self._checked = slice(0)  # the inputs that only autograd looks at
        self._lock = ProcessLock()
        self._forms: dict[Start, Callable[[list[Any]], Any]] = {}
        self._gradients: dict[Start, list[object]] = {}  # the outputs whose gradients a stage takes

    def __call__(self, inputs: list[Any]) -> Any:
        node = current_autograd_node()
        start = getattr(node, "kiln_start", None) or Start()
        if start.unused:
            node.set_materialize_grads(True)  # for a later pass under compiled autograd
        form = self._forms.get(start) or self._compile(start)
        del inputs[self._checked]
        return form(inputs)

    def run_stage(
        self, start: Start, saved: list[Any], gradient_of: Callable[..., Any]
    ) -> list[torch.Tensor | None]:
        form = self._forms.get(start) or self._compile(start)
        outputs = self._gradients[self._essence(start)]
        del saved[self._checked]
        return [*form([*saved, *(output and gradient_of(output) for output in outputs)])]

    def _essence(self, start: Start) -> Start:
        has_casts = start.casts and _narrowed(self._graph.graph, dict(start.casts))
        return start if has_casts else start._replace(casts=())

    def _compile(self, start: Start) -> Callable[[list[Any]], Any]:
        with self._lock(), DisableAutocast():
            needed = self._essence(start)
            if needed not in self._forms:
                form = copy.deepcopy(self._graph)
                self._checked = _drop_checked(form.graph)
                if start.unused or start.cuts:
                    _skip_unused(form.graph, start.unused, _cut(form.graph, start))
                erase_marks(form.graph)
                if start.wanted:
                    self._gradients[needed] = _drop_idle_gradients(form.graph)
                absent = {} if start.wanted else _drop_unused_gradients(form.graph, start.unused)
                _autocast(form.graph, dict(start.casts))
                form.recompile()
                self._forms[needed] = _without_unused(self._compiler(form, ()), absent)
            return self._forms.setdefault(start, self._forms[needed])
