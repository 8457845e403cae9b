"""Watches how autograd reaches a compiled graph, which AOTAutograd does not pass on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.utils._pytree import tree_leaves

from kiln._torch.as_is import autocast_types
from kiln._torch.backward_forms import Start, result_of
from kiln._torch.second_order import Kept, NoSecondOrderError, Rerun

Call = Callable[..., Any]
Gradients = Sequence[torch.Tensor | None]


def _never_compiled(hook: Call) -> Call:
    """`backward()` may be called in a compiled function. This costs a call less than `disable`."""
    set_code_exec_strategy(hook.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return hook


def _kind(description: object) -> str:
    return type(description).__name__


def _find(description: Any, results: Sequence[Any]) -> torch.Tensor | None:
    """The tensor that one of AOTAutograd's descriptions means, unless it is a written input."""
    if _kind(description) == "IntermediateBaseAOTOutput":
        return getattr(_find(description.base_of, results), "_base", None)
    return results[description.idx] if _kind(description) == "PlainAOTOutput" else None


class Training:
    def __init__(
        self,
        joint: torch.fx.Graph,
        result_count: int,
        inputs: Sequence[torch.fx.Node],
        written: Collection[int],
    ) -> None:
        output = joint.output_node()
        nodes = tree_leaves(output.args)[:result_count]
        described = dict(zip(output.meta["desc"], nodes, strict=False))
        # In the order of the gradients that autograd brings.
        self._results = [each for each in described if "Token" not in _kind(each)]
        differentiable = [x for x in map(result_of, joint.find_nodes(op="placeholder")) if x]
        self._differentiable = [
            (self._results.index(x), x) for x in differentiable if x in described
        ]
        self._returned = [x for x in differentiable if "Mutation" not in _kind(x)]
        self._rerun = Rerun(joint, {described.get(x) for x in differentiable}, inputs, written)
        self._is_second_order = False
        everything = (*described, *(x.meta.get("desc") for x in joint.find_nodes(op="placeholder")))
        self.can_watch = bool(self._returned) and not any(
            "Subclass" in _kind(x) for x in everything
        )

    def watched(self, compiled: Call, plain: Call) -> Call:
        def call(*arguments: object) -> Any:
            if self._is_second_order:
                return plain(*arguments)
            kept = [self._rerun.keep(arguments)]
            results = compiled(*arguments)
            node = getattr(_find(self._returned[0], results), "grad_fn", None)
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.register_prehook(functools.partial(self._start, plain, kept))
            return results

        return call

    @_never_compiled
    def _start(self, plain: Call, kept: list[Kept | None], gradients: Gradients) -> None:
        if (
            torch.compiler.is_dynamo_compiling()
            or (node := torch._C._current_autograd_node()) is None
        ):
            return  # compiled autograd takes the backward graph as it was traced
        unused = frozenset([x for at, x in self._differentiable if gradients[at] is None])
        node.kiln_start = Start(unused, autocast_types())
        if torch.is_grad_enabled():
            self._is_second_order = True
            inputs, results = self._rerun.run(plain, kept[0])

            @_never_compiled
            def replace(computed: Gradients, _: Gradients) -> Gradients:
                hook.remove()
                return self._differentiate(inputs, results, gradients, computed)

            hook = node.register_hook(replace)
        elif not torch._C._autograd._get_current_graph_task_keep_graph():
            kept[0] = None

    def _differentiate(
        self, inputs: list[Any], results: Any, gradients: Gradients, computed: Gradients
    ) -> Gradients:
        """Stands in for what the compiled backward graph has `computed`."""
        given = [(x, gradients[at]) for at, x in self._differentiable if gradients[at] is not None]
        roots = [_find(description, results) for description, _ in given]
        if len(computed) != len(inputs) or any(root is None for root in roots):
            raise NoSecondOrderError("it holds or overwrites tensors that have gradients")
        wanted = [at for at, gradient in enumerate(computed) if gradient is not None]
        if not wanted or not given:
            return computed
        found = torch.autograd.grad(
            roots,
            [inputs[at] for at in wanted],
            [gradient for _, gradient in given],
            create_graph=True,
            allow_unused=True,
        )
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(computed))))
