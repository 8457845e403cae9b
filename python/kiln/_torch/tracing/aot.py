"""Takes Dynamo's graph through AOTAutograd, or leaves it as it is where that would change it."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from kiln import _core
from kiln._base.torch_compat import (
    RestartAnalysis,
    TracingContext,
    aot_autograd,
    aot_config,
    explain_change,
    is_any_autocast_enabled,
    is_zero_tensor,
    set_deterministic,
    without_dynamo_wrapper,
    wraps_python_number,
)
from kiln._torch.as_is import UntraceableError, as_is, unwinding, without_compiling
from kiln._torch.autograd.partition import partition
from kiln._torch.autograd.pooling import mark_own_indices
from kiln._torch.autograd.saved_inputs import written_and_saved
from kiln._torch.autograd.training import Training
from kiln._torch.fx.overlap import Separation
from kiln._torch.passes.constant_masks import drop_constant_masks
from kiln._torch.passes.effects import is_overridden, keeping_effects, kernel_names
from kiln._torch.passes.flex import refuse_float64_statistics, widen_flex_arguments
from kiln._torch.rules.decompositions import decompositions
from kiln._torch.rules.descriptions import corrected_descriptions
from kiln._torch.run.compiled import Request
from kiln._torch.run.recovery import Recovery
from kiln._torch.tracing.assembly import Assembly, Findings, backward_forms, compile_traced
from kiln._torch.tracing.changing_floats import exact_floats
from kiln._torch.tracing.observer import Observer, inputs_of
from kiln._torch.tracing.whole_attention import keeping_attention_whole
from kiln._torch.tracing.whole_operators import keeping_resampling_whole
from kiln._torch.tracing.written_attention import join_written_attention

Call = Callable[..., Any]

_SETTINGS = {
    # The keys of AOTAutograd's cache do not tell backends apart.
    "force_autograd_cache": False,
    # A backward pass has the types of its forward pass, and no casts of its own.
    "backward_pass_autocast": "off",
}
_MERGED = {"SyntheticBaseAOTInput", "ViewBaseAOTInput"}


class Onlooker(Protocol):
    """Whoever wants to keep the work of tracing."""

    findings: Findings | None

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """AOTAutograd runs inside this."""

    def compile(self, role: str, graph: torch.fx.GraphModule, compiler: Callable[[], Call]) -> Call:
        """Sees each graph before the compiler changes it."""


def _is_kilns_fault(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code is compile_traced.__code__ for frame in frames):
        return True
    return str(frames[-1].f_globals.get("__name__")).startswith("kiln.") and not isinstance(
        error, RuntimeError | ValueError | IndexError
    )


def _check_inputs(inputs: Sequence[object]) -> None:
    """Refuses inputs that cannot be traced. Dynamo's guards keep later calls the same."""
    for tensor in inputs:
        if isinstance(tensor, torch.Tensor) and (
            is_zero_tensor(tensor) or tensor.is_neg() or tensor.is_conj()
        ):
            raise UntraceableError("an input is a zero tensor, or a negated or conjugate view")


def _check_settings(graph: torch.fx.GraphModule) -> None:
    """Tracing would make such a change once, and leave it out of the graph."""
    graphs = [x.graph for x in graph.modules() if isinstance(x, torch.fx.GraphModule)]
    if any(node.target is set_deterministic for each in graphs for node in each.nodes):
        raise UntraceableError("it switches deterministic algorithms on or off")


class _Tracing:
    """One of Dynamo's graphs on its way through AOTAutograd."""

    _assembly: Assembly

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        examples: Sequence[object],
        request: Request,
        onlooker: Onlooker | None,
    ) -> None:
        self._graph, self._examples, self._request = graph, examples, request
        self._onlooker = onlooker
        self._has_autocast = bool(is_any_autocast_enabled())  # AOTAutograd compiles without it
        self._held = tuple(inputs_of(graph)[1])
        self._observer = Observer((*examples, *self._held))
        self._training: Training | None = None
        self._kernels: set[str] = set()

    def run(self) -> Call:
        _check_inputs((*self._examples, *self._held))
        _check_settings(self._graph)
        compile_graph = aot_autograd(
            inference_compiler=functools.partial(self._compile_first, "inference"),
            fw_compiler=functools.partial(self._compile_first, "forward"),
            bw_compiler=self._compile_backward,
            decompositions=decompositions(),
            partition_fn=self._partition,
            keep_inference_input_mutations=True,
        )
        with (
            aot_config.patch(_SETTINGS),
            self._onlooker.tracing() if self._onlooker else contextlib.nullcontext(),
            corrected_descriptions(self._examples),
            exact_floats(self._graph, self._examples),
            keeping_attention_whole(),
            keeping_effects(),
            keeping_resampling_whole(),
            self._observer.watching(self._graph),
            unwinding(),
        ):
            compiled = compile_graph(self._graph, self._examples)
        # Dynamo hides from itself what a backend returns, so doing it twice only costs time.
        compiled = self._assembly.shortcut or without_dynamo_wrapper(compiled)
        if self._onlooker is not None:
            self._onlooker.findings = self._assembly.findings
        self._examples, self._onlooker = (), None  # AOTAutograd keeps its compilers
        return self._assembly.gated(compiled, as_is(self._graph))

    def _partition(
        self, joint: torch.fx.GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any
    ) -> Any:
        self._check(joint.graph)
        if self._observer.uncounted and self._observer.uncounted & written_and_saved(joint.graph):
            raise UntraceableError("a gradient reads an input that is written through .data")
        inputs = self._graph.graph.find_nodes(op="placeholder")
        self._training = Training(joint.graph, num_fwd_outputs, inputs, self._observer.written)
        numbers = {at for at, node in enumerate(inputs) if wraps_python_number(node)}
        forward, backward = partition(
            joint,
            numbers,
            self._request.chunks_logits,
            *args,
            num_fwd_outputs=num_fwd_outputs,
            **kwargs,
        )
        self._training.forms = backward_forms(self._request, backward)
        return forward, backward

    def _compile_first(self, role: str, traced: torch.fx.GraphModule, fakes: Sequence[Any]) -> Any:
        if role == "inference":
            self._check(traced.graph)
            mark_own_indices(traced.graph)  # torch.func.grad puts gradients into such a graph
        elif context := TracingContext.try_get():
            # The backward graph follows the deterministic mode, so AOTAutograd need not refuse it.
            context.fw_metadata.deterministic = None
            if context.fw_metadata.bw_donated_idxs:
                # Kiln writes into no saved tensor, and the licence would forbid `retain_graph`.
                context.fw_metadata.bw_donated_idxs.clear()
        self._assembly = Assembly(self._findings(), self._held, self._request)
        compiler = functools.partial(self._assembly.first, role, traced, fakes)
        compiled = self._onlooker.compile(role, traced, compiler) if self._onlooker else compiler()
        if Recovery.is_needed(traced.graph, len(self._observer.written)):
            is_late = self._observer.writes_after_custom
            self._assembly.findings.recovery = Recovery(traced.graph, writes_after_custom=is_late)
        return compiled

    def _compile_backward(self, traced: torch.fx.GraphModule, _fakes: Sequence[Any]) -> Any:
        forms = backward_forms(self._request, traced)
        if self._onlooker is None or self._training is None:
            return forms
        self._training.forms = forms  # this is a copy, and AOTAutograd strips the original
        return self._onlooker.compile("backward", traced, lambda: forms)

    def _findings(self) -> Findings:
        seen, inputs = self._observer, (*self._examples, *self._held)
        tensors = {at: x for at, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        return Findings(
            argument_count=len(self._examples),
            takes_containers=any(isinstance(x, list | tuple | dict) for x in self._examples),
            has_autocast=self._has_autocast,
            tensors={*tensors},
            written=seen.written,
            uncounted=seen.uncounted,
            writes_inference_tensor=any(tensors[at].is_inference() for at in seen.written),
            gives_inference_tensors=seen.gives_inference_tensors,
            repeats=seen.repeats,
            kernels=self._kernels,
            casts=seen.casts,
            training=self._training,
        )

    def _check(self, traced: torch.fx.Graph) -> None:
        self._observer.raise_objection()  # to a custom backward function
        refuse_float64_statistics(traced)
        for node in traced.nodes:  # the formulas of gradients are new
            if is_overridden(node.target):
                raise UntraceableError(f"{node.target} has a kernel in Python")
        operators = {*self._observer.operators, *(node.target for node in traced.nodes)}
        self._kernels = {name for op in operators for name in kernel_names(op)}
        inputs, written = (*self._examples, *self._held), self._observer.written
        # AOTAutograd merges inputs that may overlap, at offsets that a later call need not have.
        kinds = {type(x.meta.get("desc")).__name__ for x in traced.find_nodes(op="placeholder")}
        tensors = {at for at, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        if kinds & _MERGED or (written and not Separation(tensors, written).holds(inputs)):
            raise UntraceableError("a written input overlaps another")


def compile_or_leave(
    graph: torch.fx.GraphModule,
    examples: Sequence[object],
    request: Request,
    onlooker: Onlooker | None = None,
) -> Call:
    drop_constant_masks(graph)
    widen_flex_arguments(graph)
    join_written_attention(graph)
    try:
        return _Tracing(graph, examples, request, onlooker).run()
    except RestartAnalysis:
        raise
    except UntraceableError as error:
        reason = error.reason
    except Exception as error:
        if (change := explain_change(error)) is not None:
            return without_compiling(graph, change)
        if _is_kilns_fault(error):
            raise
        summary = str(error).partition("\n")[0]
        reason = f"PyTorch cannot trace it: {type(error).__name__}: {summary}"
    _core.log(f"graph {request.number} runs as it is, since {reason}")
    return as_is(graph)
