"""Takes an exported program through AOTAutograd, as `torch.compile` does a graph for inference."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from kiln import _core
from kiln._base.torch_compat import aot_autograd, aot_config, shape_config
from kiln._errors import KilnValueError
from kiln._torch.as_is import AUTOCAST_DEVICES, UntraceableError, unwinding
from kiln._torch.export.graph import graph_of, is_constant, skip_copies_before_writes
from kiln._torch.export.inputs import Inputs
from kiln._torch.export.translator import ExportTranslator, WithoutAten
from kiln._torch.passes.effects import keeping_effects
from kiln._torch.passes.flex import inline_flex_attention, widen_flex_arguments
from kiln._torch.passes.in_place import update_in_place
from kiln._torch.passes.repeats import merge_repeats
from kiln._torch.rules.decompositions import decompositions
from kiln._torch.rules.descriptions import corrected_descriptions
from kiln._torch.run.compiled import drop_idle_detaches
from kiln._torch.tracing.observer import Observer, inputs_of
from kiln._torch.tracing.whole_operators import keeping_resampling_whole


@contextlib.contextmanager
def _plain_inference() -> Iterator[None]:
    """The modes of the caller are no part of the program."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        for library in torch.backends.mkldnn, torch.backends.cudnn:  # recurrent layers go to them
            stack.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        stack.enter_context(aot_config.patch(force_autograd_cache=False))
        # A shortcut for a size of 1 is then passed over, and not guarded against.
        stack.enter_context(shape_config.patch(backed_size_oblivious=True))
        yield


def _translate(traced: GraphModule, name: str, inputs: Inputs) -> _core.Module:
    inline_flex_attention(traced)
    drop_idle_detaches(traced.graph)
    skip_copies_before_writes(traced.graph)
    update_in_place(traced.graph)
    placement = WithoutAten(traced.graph)
    merge_repeats(traced.graph, placement)
    return ExportTranslator(traced, placement, name, inputs).module()


def _trace(exported: ExportedProgram, name: str) -> _core.Module:
    inputs = Inputs(exported)
    graph = graph_of(exported, inputs)
    widen_flex_arguments(graph)
    examples = [x for x in inputs.examples if not is_constant(x)]
    result_count = len(graph.graph.output_node().args[0])
    modules = []

    def translate(traced: GraphModule, _examples: Sequence[object]) -> Any:
        if len(traced.graph.output_node().args[0]) != result_count:
            raise UntraceableError("it changes more of an input than its elements")
        modules.append(_translate(traced, name, inputs))
        return traced

    trace = aot_autograd(
        fw_compiler=translate,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    with (
        inputs.mode,
        corrected_descriptions(examples),
        keeping_effects(),
        keeping_resampling_whole(),
        Observer((*examples, *inputs_of(graph)[1])).watching(graph),
        unwinding(),
    ):
        trace(graph, examples)
    return modules[0]


def module_of(exported: ExportedProgram, name: str) -> _core.Module:
    try:
        with _plain_inference():
            return _trace(exported, name)
    except UntraceableError as error:
        raise KilnValueError(
            f"from_torch: only PyTorch can run the program, since {error.reason}"
        ) from None
