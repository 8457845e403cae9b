"""Watches AOTAutograd trace Dynamo's graph, and sees each ATen call before it is functionalised.

What tracing would get wrong is put right on the way, or makes the graph run as it is.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from kiln._base.torch_compat import (
    FunctionalTensor,
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    base_of,
    can_decompose,
    enter_inference_mode,
    exit_inference_mode,
    get_data_attribute,
    is_autograd_view,
    opname_of,
    schema_of,
    tag_activation_checkpoint,
)
from kiln._torch.as_is import UntraceableError
from kiln._torch.fx.aliases import Aliases, tensors_in
from kiln._torch.fx.inspection import may_overlap
from kiln._torch.fx.marks import plant_marks, repeated_results
from kiln._torch.passes.effects import is_custom, is_draw, is_overridden
from kiln._torch.tracing.substitutes import substitute_for
from kiln._torch.tracing.weight_casts import BLOCKS, TracedCasts, add_in_narrow_type
from kiln._torch.tracing.writes import Write

_HIDDEN_VIEWS = ("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes", "_unsafe_view")


def _is_cut_off(view: torch.Tensor) -> bool:
    """AOTAutograd would take it again after the graph, and so with a gradient."""
    return bool(is_autograd_view(view) and base_of(view).requires_grad and view.grad_fn is None)


def _method(name: str) -> Callable[..., Any]:
    def call(receiver: object, /, *args: object, **kwargs: object) -> Any:
        return getattr(receiver, name)(*args, **kwargs)

    call.__name__ = name
    return call


class _Repetition(NamedTuple):
    """What eager's backward pass does with a call, if that is in a checkpoint."""

    runs_again: bool = False
    draws_anew: bool = False

    def within(self, call: Node) -> _Repetition:
        if call.target is not tag_activation_checkpoint:
            return self
        preserves = call.kwargs.get("preserve_rng_state", True)
        return _Repetition(True, self.draws_anew or not preserves)


def _calls_of(graph: GraphModule, repetition: _Repetition) -> Iterator[tuple[Node, _Repetition]]:
    """The calls that may reach ATen, also in the bodies of higher-order operators."""
    for node in graph.graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            # Attention's bodies are scalar expressions, which it traces by rules of its own.
            if not node.target.name().startswith("flex_attention"):
                for source in node.all_input_nodes:
                    body = getattr(graph, source.target, None) if source.op == "get_attr" else None
                    if isinstance(body, GraphModule):
                        yield from _calls_of(body, repetition.within(node))
        elif node.op in ("call_function", "call_method") and (
            substitute_for(node.target) is not None
            or node.target in BLOCKS
            or tensors_in([x.meta.get("example_value") for x in (node, *node.all_input_nodes)])
        ):
            yield node, repetition


def inputs_of(graph: GraphModule) -> tuple[list[Node], list[torch.Tensor]]:
    """The nodes of its arguments and then of the tensors that it holds, and those tensors."""
    attributes = {x.target: x for x in graph.graph.find_nodes(op="get_attr")}
    values = {node: operator.attrgetter(name)(graph) for name, node in attributes.items()}
    held = {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}
    return [*graph.graph.find_nodes(op="placeholder"), *held], [*held.values()]


class Observer(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[object]) -> None:
        super().__init__()
        self.casts = TracedCasts(inputs)
        self.operators: set[OpOverload] = set()
        self.written: set[int] = set()  # places among `inputs_of` the graph
        self.uncounted: set[int] = set()  # those of them that are written only through `.data`
        self.writes_after_custom = False  # whether an input is, by or after a custom operator
        self.gives_inference_tensors = False
        self.objection: UntraceableError | None = None
        self.repeats: dict[int, int] = {}  # the results that the trace leaves out
        self._start()

    def _start(self) -> None:
        self._aliases = Aliases()
        self._made: dict[int, torch.Tensor] = {}  # these two of the node that is running
        self._repetition = _Repetition()
        self._written: dict[int, torch.Tensor] = {}  # these eight by the identities of roots
        self._rewritten: dict[int, torch.Tensor] = {}
        self._replaced: dict[int, torch.Tensor] = {}
        self._reindexed: dict[int, torch.Tensor] = {}
        self._addressed: dict[int, torch.Tensor] = {}
        self._counted: dict[int, torch.Tensor] = {}
        self._late: dict[int, torch.Tensor] = {}
        self._inferred: dict[int, torch.Tensor] = {}
        self._data: dict[int, torch.Tensor] = {}  # what `.data` gave
        self._has_seen_custom = False
        self._inference_depth = 0

    @contextlib.contextmanager
    def watching(self, graph: GraphModule) -> Iterator[None]:
        """Inside, the graph's nodes run under this mode, but PyTorch's own work does not."""
        calls = dict(_calls_of(graph, _Repetition()))
        originals = {node: (node.op, node.target) for node in calls}
        for node, repetition in calls.items():
            node.op, node.target = "call_function", self._watched(node.target, repetition)
        output = graph.graph.output_node()
        (results,) = output.args
        with graph.graph.inserting_before(output):
            end = graph.graph.call_function(self._finisher(), (inputs_of(graph)[0], results))
            places = range(len(results))
            finished = [graph.graph.call_function(operator.getitem, (end, at)) for at in places]
        output.args = (tuple(finished),)
        owners = {graph, *(node.graph.owning_module for node in originals)}
        for owner in owners:
            owner.recompile()
        try:
            yield
        finally:
            output.args = (results,)
            for node in (*finished, end):
                graph.graph.erase_node(node)
            for node, original in originals.items():
                node.op, node.target = original
            for owner in owners:
                owner.recompile()
            self._start()

    def _watched(self, target: Any, repetition: _Repetition) -> Callable[..., Any]:
        function = _method(target) if isinstance(target, str) else target
        name = getattr(function, "__name__", "").partition(".")[0]
        if (substitute := substitute_for(target)) is not None:
            function = functools.partial(substitute, function)

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._made, self._repetition = {}, repetition
            self.casts.begin_call(target, name, args)
            with self:
                result = function(*args, **kwargs)
            if name == get_data_attribute.__name__:
                self._data[id(result)] = result
            self._follow_inference_mode(name, args, kwargs, result)
            for view in tensors_in(result) if name in _HIDDEN_VIEWS else ():
                self._aliases.add_hidden_view(view, name, tensors_in((args, kwargs))[0])
            return result

        return watched

    def _follow_inference_mode(self, name: str, args: Any, kwargs: Any, result: object) -> None:
        """Tracks inference mode, which is traced as `no_grad` and so makes ordinary tensors."""
        if name == enter_inference_mode.__name__:
            self._inference_depth += 1
            if not args[0]:
                self._object("it leaves inference_mode")
        elif name == exit_inference_mode.__name__:
            self._inference_depth -= 1
        elif self._inference_depth:
            given = {id(self._aliases[x].root) for x in tensors_in((args, kwargs))}
            made = [self._aliases[x].root for x in tensors_in(result)]
            self._inferred |= {id(root): root for root in made if id(root) not in given}
        elif name != "clone" and any(map(self._is_inferred, tensors_in((args, kwargs)))):
            self._object("a tensor that is made under inference_mode is used outside it")

    def _is_inferred(self, tensor: torch.Tensor) -> bool:
        return id(self._aliases[tensor].root) in self._inferred

    def _finisher(self) -> Callable[..., list[object]]:
        def finish(inputs: list[object], results: Sequence[object]) -> list[object]:
            roots = {id(x): place for place, x in enumerate(inputs)}
            self.written |= {roots[root] for root in self._written if root in roots}
            self.uncounted = self.written - {roots.get(root) for root in self._counted}
            self.writes_after_custom = bool(self._late.keys() & roots)
            made = [x for x in tensors_in(results) if id(self._aliases[x].root) not in roots]
            self.gives_inference_tensors = any(map(self._is_inferred, made))
            if self.gives_inference_tensors and (
                not all(map(self._is_inferred, made))
                or any(x.grad_fn for x in tensors_in((inputs, results)))
            ):
                self._object("only some of its results are made under inference_mode")
            if self._rewritten.keys() & roots:
                self._object("a checkpoint writes an input, which it does again when it recomputes")
            if self._reindexed.keys() & roots:
                self._object("the shape of an input changes")
            for root in self._addressed.keys() & roots:
                if root in self._replaced or self.written - {roots[root]}:
                    self._object("as_strided looks around an input, in memory that may be written")
            for view in tensors_in(results) if torch.is_grad_enabled() else ():
                if id(view) not in roots and _is_cut_off(view):
                    self._object("a view that was taken under no_grad is returned")
                # AOTAutograd may take the view again with `as_strided`, whose gradient is the mean
                # over the elements that share an address.
                root = self._aliases[view].root
                is_taken_again = view is not root and id(root) in roots
                if is_taken_again and view.requires_grad and may_overlap(root):
                    self._object("a view of an input that may overlap itself needs a gradient")
            shared = self.casts.finish(roots)
            if self.written & self.casts.weights & self.casts.types.keys():
                self._object("it writes a weight whose cast autocast keeps")
            self._start()
            self.raise_objection()
            self.repeats = repeated_results(inputs, results)
            distinct = [None if at in self.repeats else x for at, x in enumerate(results)]
            plant_marks(inputs, distinct)
            add_in_narrow_type(shared, tensors_in((inputs, results)))
            return distinct

        return finish

    def _object(self, reason: str) -> None:
        """The trace goes on to its end, where the graph has left all of its `with` blocks."""
        self.objection = self.objection or UntraceableError(reason)

    def raise_objection(self) -> None:
        if self.objection is not None:
            raise self.objection

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload) or self.objection is not None:
            return op(*args, **kwargs)
        if self._repetition.draws_anew and is_draw(op, args, kwargs):
            self._object(f"a checkpoint that does not preserve the generator draws with {op}")
        self.operators.add(op)
        if is_overridden(op):
            self._object(f"{op} has a kernel in Python")
        self._has_seen_custom |= is_custom(op)
        is_view, is_write = _kind_of(op)
        if not is_view and not is_write:
            result = self.casts.run(op, args, kwargs)
            # A composite operation that arrives whole may give back its argument.
            self._made |= {id(x): x for x in tensors_in(result) if all(x is not y for y in args)}
            return result
        if any(kind is not FunctionalTensor for kind in types):  # a subclass says what it means
            for target in Write(op, args, kwargs).targets if is_write else ():
                self._note_write(target, target)
            return op(*args, **kwargs)
        if can_decompose(op):  # under inference_mode, where autograd has not done so
            with self:
                return op.decompose(*args, **kwargs)
        if is_write:
            return self._write(op, args, kwargs)
        result = op(*args, **kwargs)
        for view in tensors_in(result):
            self._aliases.add_view(view, opname_of(op), args)
        if opname_of(op) == "as_strided":
            root = self._aliases[args[0]].root
            self._addressed[id(root)] = root
        return result

    def _note_write(self, target: torch.Tensor, root: torch.Tensor) -> None:
        self._written[id(root)] = root
        if self._has_seen_custom:
            self._late[id(root)] = root
        if not any(id(view.tensor) in self._data for view in self._aliases[target].lineage()):
            self._counted[id(root)] = root

    def _write(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        write = Write(op, args, kwargs)
        roots = {id(root): root for root in (self._aliases[x].root for x in write.targets)}
        # A composite operation knows what it does with the tensors that it made itself.
        is_own = roots.keys() <= self._made.keys()
        if is_own and write.may_resize:
            return op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            self._reindexed |= {id(target): target for target in write.targets}
        else:
            for target in write.targets:
                self._note_write(target, self._aliases[target].root)
            if self._repetition.runs_again and torch.is_grad_enabled():
                self._rewritten |= roots
            if not all(self._aliases[target].is_part for target in write.targets):
                self._replaced |= roots
        try:
            if not is_own:
                write.check_memory(self._aliases)
            return write.run()
        except UntraceableError as error:
            self._object(error.reason)
            return op(*args, **kwargs)


@functools.cache
def _kind_of(op: OpOverload) -> tuple[bool, bool]:
    """Whether it takes a view, and whether it writes."""
    schema = schema_of(op)
    is_write = bool(schema.is_mutable)
    return not is_write and any(x.alias_info for x in schema.returns), is_write
