"""Watches how autograd reaches a compiled graph, which AOTAutograd does not pass on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from kiln._base.torch_compat import (
    autograd_engine,
    current_autograd_node,
    current_backward_pass,
    current_checkpoint_group,
    pass_keeps_graph,
    tree_leaves,
    unchecked_saved_tensors,
)
from kiln._torch.autograd.backward_forms import BackwardForms, Start, custom_products, zeros_for
from kiln._torch.autograd.hooks import autocast_types, never_compiled
from kiln._torch.autograd.second_order import NoSecondOrderError, Rerun, gradients_between
from kiln._torch.autograd.taps import GradientReaders, NoStagesError, Taps, hooks_of
from kiln._torch.fx.marks import Gradients, Result, described, output_of, whole

Call = Callable[..., Any]


class Training:
    """What the calls of one graph share."""

    forms: BackwardForms

    def __init__(
        self,
        joint: torch.fx.Graph,
        result_count: int,
        inputs: Sequence[torch.fx.Node],
        written: Collection[int],
    ) -> None:
        output, placeholders = joint.output_node(), joint.find_nodes(op="placeholder")
        nodes = tree_leaves(output.args)[:result_count]
        parts = [(whole(x), node) for x, node in zip(output.meta["desc"], nodes, strict=False)]
        # In the order of the gradients that autograd brings.
        outputs = [x for x in dict(parts) if "Token" not in type(x).__name__]
        differentiable = [x for x in map(output_of, placeholders) if x]
        self.slots = {x: outputs.index(x) for x in differentiable if x in outputs}
        self.returned = [x for x in map(described, differentiable) if x and x.place >= 0]
        self.rerun = Rerun(joint, {node for x, node in parts if x in self.slots}, inputs, written)
        self.taps = Taps(joint)
        untapped = set(self.returned) - self.taps.earlier.keys()
        self.siblings = untapped - self.taps.cuts if len(untapped) > 1 else set()
        everything = (*output.meta["desc"], *(x.meta.get("desc") for x in placeholders))
        self.has_subclasses = any(whole(x) is not x for x in everything)
        self._custom_products = custom_products(joint)
        self.runs_as_is = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "forms"}

    def needs_eager(self) -> bool:
        """Whether the running pass is one that the traced backward graph does not describe."""
        if torch.is_grad_enabled():
            return True
        # Autocast would change the types of all that follows in the custom function.
        casts = dict(autocast_types()) if self._custom_products else {}
        return any(casts.get(device, dtype) != dtype for device, dtype in self._custom_products)

    def watched(self, compiled: Call, plain: Call) -> Call:
        def call(*arguments: object) -> Any:
            if self.runs_as_is:
                return plain(*arguments)
            step = _Step(self, plain, arguments)
            return step.follow(compiled(*arguments), arguments)

        return call if self.returned else compiled


class _Step:
    """One call, until its backward pass. Autograd's nodes hold it, so it holds none of them."""

    _staged_pass: int | None = None
    _started_pass: int | None = None
    _decided_pass: int | None = None
    _again: tuple[list[Any], Any] | None = None

    def __init__(self, graph: Training, plain: Call, arguments: Sequence[object]) -> None:
        self._graph, self._plain = graph, plain
        self._kept = graph.rerun.keep(arguments)

    def follow(self, results: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
        node = getattr(self._graph.returned[0].among(results), "grad_fn", None)
        if not isinstance(node, torch.autograd.function.BackwardCFunction):
            return results
        node.register_prehook(self._start)
        for result in self._graph.siblings:
            hooks_of(result.among(results))
        if not self._graph.taps.cuts:
            return results
        self._readers = GradientReaders()

        @never_compiled
        def stage(result: Result, gradient: torch.Tensor) -> Gradients:
            return self._run_stage(node, result, gradient) if self._is_staged() else ()

        return self._graph.taps.attach(
            results, arguments, stage, self._refuse_stages, self._readers
        )

    def _refuse_stages(self) -> None:
        if self._readers.are_possible():
            self._graph.runs_as_is = True
            raise NoStagesError

    def _is_staged(self) -> bool:
        current = current_backward_pass()
        if self._decided_pass != current:
            self._decided_pass = current
            self._staged_pass = current if self._readers.are_possible() else None
        return self._staged_pass is not None

    def _cuts(self) -> frozenset[Result]:
        is_staged = self._staged_pass == current_backward_pass()
        return self._graph.taps.cuts if is_staged else frozenset()

    def _run_stage(self, node: Any, result: Result, gradient: torch.Tensor) -> Gradients:
        graph, earlier = self._graph, self._graph.taps.earlier[result]
        if torch.is_grad_enabled():
            autograd_engine.queue_callback(self._refuse_readers)
        if graph.needs_eager() or graph.has_subclasses:
            results = self._run_again()[1]
            return self._between({result: gradient}, [x.among(results) for x in earlier])
        unused = frozenset(x for x in graph.slots if described(x) != result)
        start = Start(unused, autocast_types(), self._cuts(), tuple(earlier))

        def gradient_of(output: object) -> torch.Tensor:
            return zeros_for(node, graph.slots[output]) if output in unused else gradient

        return graph.forms.run_stage(start, _saved_by(node), gradient_of)

    def _refuse_readers(self) -> None:
        """A second derivative would pass through the results of the second run."""
        if self._readers.are_certain() or self._started_pass != self._staged_pass:
            raise NoSecondOrderError("the gradient of one of its results is watched or asked for")

    def _run_again(self) -> tuple[list[Any], Any]:
        was_left, self._graph.runs_as_is = self._graph.runs_as_is, True
        if self._again is None:
            with torch.enable_grad():
                self._again = self._graph.rerun.run(self._plain, self._kept)
        self._graph.runs_as_is = was_left or self._graph.needs_eager()
        return self._again

    def _between(self, given: Mapping[Result, torch.Tensor], wanted: list[Any]) -> Gradients:
        results = self._run_again()[1]
        cuts = [(x.among(results), given.get(x)) for x in self._cuts()]
        return gradients_between([(x.among(results), y) for x, y in given.items()], wanted, cuts)

    @never_compiled
    def _start(self, gradients: Gradients) -> None:
        if torch.compiler.is_dynamo_compiling() or (node := current_autograd_node()) is None:
            return  # compiled autograd takes the backward graph as it was traced
        self._started_pass = self._staged_pass
        unused = frozenset([x for x, at in self._graph.slots.items() if gradients[at] is None])
        is_replaced = self._graph.needs_eager() or (self._graph.has_subclasses and self._cuts())
        node.kiln_start = Start(
            unused, autocast_types(), frozenset() if is_replaced else self._cuts()
        )
        if unused and not (is_replaced or self._graph.has_subclasses):
            node.kiln_slots = self._graph.slots
            node.set_materialize_grads(False)
        if is_replaced:
            self._run_again()

            @never_compiled
            def replace(computed: Gradients, _: Gradients) -> Gradients:
                hook.remove()
                return self._differentiate(gradients, computed)

            hook = node.register_hook(replace)
        elif not pass_keeps_graph():
            self._kept = self._again = None

    def _differentiate(self, gradients: Gradients, computed: Gradients) -> Gradients:
        """Stands in for what the compiled backward graph has `computed`."""
        inputs, slots = self._run_again()[0], self._graph.slots
        given: dict[Any, Any] = {
            described(x): gradients[at] for x, at in slots.items() if gradients[at] is not None
        }
        if len(computed) != len(inputs) or any(x is None or x.place < 0 for x in given):
            raise NoSecondOrderError("it holds or overwrites tensors that have gradients")
        wanted = [at for at, gradient in enumerate(computed) if gradient is not None]
        if not wanted or not given:
            return computed
        found = self._between(given, [inputs[at] for at in wanted])
        self._again = None  # a later pass may free what it saved
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(computed))))


def _saved_by(node: Any) -> list[Any]:
    """The inputs of the backward graph that come before the gradients."""
    # A checkpoint around the call lets each group of readers unpack a tensor only once.
    group = torch.utils.checkpoint.GraphExecGroup
    with contextlib.nullcontext() if current_checkpoint_group() else group():
        tensors = [*node.saved_tensors, *unchecked_saved_tensors(node)]
    return [*node.symints, *tensors, *node.opaque_objects]
