"""Calls an inference graph directly, where AOTAutograd's wrappers would have nothing to do.

They take a quarter of the time of a small function's call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln._base.torch_compat import TracingContext, set_grad_enabled
from kiln._torch.run.audit import has_custom_operators


def _are_plain(descriptions: Sequence[Any], kind: str, count: int) -> bool:
    """Whether they are the function's own, in order: no token, part of a subclass or copy."""
    found = [(type(each).__name__, getattr(each, "idx", None)) for each in descriptions]
    return found == [(kind, place) for place in range(count)]


def _needs_no_wrapper(graph: torch.fx.Graph, argument_count: int) -> bool:
    context = TracingContext.try_get()
    facts = context and context.fw_metadata
    if not facts or context.fakify_first_call:
        return False
    inputs = [node.meta.get("desc") for node in graph.find_nodes(op="placeholder")]
    outputs = graph.output_node().meta.get("desc", [None])
    return (
        _are_plain(inputs, "PlainAOTInput", argument_count)
        and _are_plain(outputs, "PlainAOTOutput", facts.num_outputs)
        and not any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
        and all(each.output_type.name == "non_alias" for each in facts.output_info)
        and not facts.dynamic_outputs
        and facts.grad_enabled_mutation is None
        and not has_custom_operators(graph)
    )


def _with_arguments(run: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    is_grad_enabled = torch.is_grad_enabled

    def call(*arguments: object) -> Any:
        if not is_grad_enabled():
            return run([*arguments])
        set_grad_enabled(False)
        try:
            return run([*arguments])
        finally:
            set_grad_enabled(True)

    return call


def shortcut_for(
    compiled: Callable[..., Any], graph: torch.fx.Graph, argument_count: int
) -> Callable[..., Any] | None:
    """None if the wrappers cannot be left out. It is not for containers, nor under autocast."""
    return _with_arguments(compiled) if _needs_no_wrapper(graph, argument_count) else None
