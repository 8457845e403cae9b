"""Takes Dynamo's graph through AOTAutograd, or leaves it as it is where that would change it."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch.autograd import forward_ad

from kiln._torch import products, transforms
from kiln._torch.as_is import UntraceableError, as_is, unwinding
from kiln._torch.compiled import CompiledGraph, Request, logs
from kiln._torch.decompositions import decompositions
from kiln._torch.descriptions import corrected_descriptions
from kiln._torch.effects import keeping_effects
from kiln._torch.overlap import Separation
from kiln._torch.partition import partition
from kiln._torch.returned_views import return_views_of_inputs
from kiln._torch.shortcut import Shortcut
from kiln._torch.witness import Witness, inputs_of

Call = Callable[..., Any]

_SETTINGS = {
    # AOTAutograd's cache cannot hold Kiln's graphs, and its keys do not tell backends apart.
    "force_autograd_cache": False,
    # A backward pass has the types of its forward pass, and no casts of its own.
    "backward_pass_autocast": "off",
    # Kiln writes into no saved tensor, and the promise would forbid a second backward pass.
    "donated_buffer": False,
}
_MERGED = {"SyntheticBaseAOTInput", "ViewBaseAOTInput"}


def _compile(
    request: Request, role: str, graph: torch.fx.GraphModule, examples: Sequence[object]
) -> Any:
    if role != "backward":
        return_views_of_inputs(graph.graph)
    compiler = products.following_precision(functools.partial(CompiledGraph, request, role))
    return compiler(graph, examples)


def _is_kilns_fault(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code is _compile.__code__ for frame in frames):
        return True
    return str(frames[-1].f_globals.get("__name__")).startswith("kiln.") and not isinstance(
        error, RuntimeError | ValueError | IndexError
    )


def _check_inputs(inputs: Sequence[object]) -> None:
    """Dynamo guards all this, so later calls have the same."""
    for tensor in inputs:
        if isinstance(tensor, torch.Tensor) and (
            tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj()
        ):
            raise UntraceableError("an input is a zero tensor, or a negated or conjugate view")


def _check_written(traced: torch.fx.Graph, inputs: tuple[Any, ...], written: set[int]) -> None:
    # AOTAutograd merges inputs that may overlap, at offsets that a later call need not have.
    kinds = {type(x.meta.get("desc")).__name__ for x in traced.find_nodes(op="placeholder")}
    if kinds & _MERGED or (written and not Separation(inputs, written).holds(inputs)):
        raise UntraceableError("a written input overlaps another")
    if not torch.is_inference_mode_enabled() and any(inputs[at].is_inference() for at in written):
        raise UntraceableError("an inference tensor is written outside inference mode")


def _trace(graph: torch.fx.GraphModule, examples: Sequence[object], request: Request) -> Call:
    held = tuple(inputs_of(graph)[1])
    inputs = (*examples, *held)
    _check_inputs(inputs)
    witness = Witness()

    def compile_first(role: str, traced: torch.fx.GraphModule, fakes: Sequence[object]) -> Any:
        witness.raise_objection()  # to a custom backward function
        _check_written(traced.graph, inputs, witness.written)
        return _compile(request, role, traced, fakes)

    shortcut = Shortcut(functools.partial(compile_first, "inference"), examples)
    compile_graph = aot_autograd(
        inference_compiler=shortcut,
        fw_compiler=functools.partial(compile_first, "forward"),
        bw_compiler=functools.partial(_compile, request, "backward"),
        decompositions=decompositions(),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with (
        torch._functorch.config.patch(_SETTINGS),
        corrected_descriptions(examples),
        keeping_effects(),
        witness.watching(graph),
        unwinding(),
    ):
        compiled: Call = compile_graph(graph, examples)
    separation = Separation(inputs, witness.written) if witness.written else None
    inputs = ()  # AOTAutograd keeps its compilers
    return _gated(shortcut.call or compiled, as_is(graph), separation, held)


def _gated(
    compiled: Call, plain: Call, separation: Separation | None, held: tuple[object, ...]
) -> Call:
    """Checks what the trace assumed and Dynamo does not guard."""

    def call(*arguments: object) -> Any:
        if forward_ad._current_level >= 0 and transforms.have_tangents(arguments + held):
            return plain(*arguments)
        if separation is not None and not separation.holds(arguments + held):
            return plain(*arguments)
        return compiled(*arguments)

    return call


def compile_or_leave(
    graph: torch.fx.GraphModule, examples: Sequence[object], request: Request
) -> Call:
    try:
        return _trace(graph, examples, request)
    except RestartAnalysis:
        raise
    except UntraceableError as error:
        reason = error.reason
    except Exception as error:
        if _is_kilns_fault(error):
            raise
        summary = str(error).partition("\n")[0]
        reason = f"PyTorch cannot trace it: {type(error).__name__}: {summary}"
    if logs():
        print(f"kiln: graph {request.number} runs as it is, since {reason}", file=sys.stderr)
    return as_is(graph)
