"""Makes a function of AOTAutograd's graphs, and of what Kiln found while they were traced."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln._torch.autograd.backward_forms import BackwardForms
from kiln._torch.autograd.saved_inputs import joining_aliases, sharing_versions
from kiln._torch.autograd.training import Training
from kiln._torch.fx.overlap import Separation
from kiln._torch.passes.logits.choice import choose_for_inference
from kiln._torch.passes.logits.chunks import compute_in_chunks
from kiln._torch.passes.returned_views import return_views_of_inputs
from kiln._torch.passes.tied_embeddings import add_rows_into_sums
from kiln._torch.run.compiled import CompiledGraph, Request
from kiln._torch.run.gate import Writer, as_traced, inferring, keeping_versions, with_repeats
from kiln._torch.run.recovery import Recovery
from kiln._torch.run.settings import following_settings
from kiln._torch.run.shortcut import shortcut_for
from kiln._torch.tracing.weight_casts import CachedCasts, TracedCasts

Call = Callable[..., Any]


@dataclasses.dataclass
class Findings:
    """All that the graphs do not show. It is pickled with them. Places are among the inputs."""

    argument_count: int  # the inputs end with the tensors that the graph holds
    takes_containers: bool
    has_autocast: bool  # around the call, so that the wrappers must turn it off
    tensors: set[int]
    written: set[int]
    uncounted: set[int]  # those of them that are written only through `.data`
    writes_inference_tensor: bool
    gives_inference_tensors: bool
    repeats: dict[int, int]  # the results that the trace leaves out
    kernels: set[str]  # of ATen's, which Python code must not have replaced
    casts: TracedCasts
    training: Training | None
    recovery: Recovery | None = None


def compile_traced(
    request: Request, role: str, graph: torch.fx.GraphModule, examples: Sequence[object]
) -> Any:
    if role == "inference" and request.chunks_logits is not False:
        choose_for_inference(graph.graph)
    compute_in_chunks(graph)
    add_rows_into_sums(graph.graph)
    if role != "backward":
        return_views_of_inputs(graph.graph)
    compiler = functools.partial(CompiledGraph, request, role)
    return following_settings(compiler, is_backward=role == "backward")(graph, examples)


def backward_forms(request: Request, graph: torch.fx.GraphModule) -> BackwardForms:
    return BackwardForms(functools.partial(compile_traced, request, "backward"), graph)


class Assembly:
    def __init__(self, findings: Findings, held: tuple[Any, ...], request: Request) -> None:
        self.findings, self._held, self._request = findings, held, request
        self._casts = CachedCasts(findings.casts)
        self.shortcut: Call | None = None  # takes the place of AOTAutograd's wrappers

    def first(self, role: str, traced: torch.fx.GraphModule, fakes: Sequence[Any]) -> Call:
        """Compiles the forward or inference graph."""
        found = self.findings
        self._casts.choose(found.argument_count, found.written)
        compiler = functools.partial(compile_traced, self._request, role, examples=fakes)
        compiled = joining_aliases(self._casts.compile(compiler, traced), traced.graph)
        if found.training is not None and not found.training.has_subclasses:
            compiled = sharing_versions(compiled, traced.graph)
        if role == "inference" and not (found.takes_containers or found.has_autocast):
            self.shortcut = shortcut_for(compiled, traced.graph, found.argument_count)
        return compiled

    def gated(self, compiled: Call, plain: Call) -> Call:
        found = self.findings
        compiled = self._casts.gated(compiled, plain)
        if found.gives_inference_tensors:
            compiled = inferring(compiled)
        if found.uncounted:
            compiled = keeping_versions(compiled, self._held, found.uncounted)
        if found.training is not None:
            compiled = found.training.watched(compiled, plain)
        if found.repeats:
            compiled = with_repeats(compiled, found.repeats)
        if found.written or found.recovery is not None:
            separation = Separation(found.tensors, found.written)
            writer = Writer(self._held, separation, found.writes_inference_tensor)
            compiled = writer.gated(compiled, plain, found.recovery)
        return as_traced(compiled, plain, self._held, found.kernels)
