"""Splits the joint graph of a training step into a forward and a backward graph."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from kiln._base.torch_compat import aot_config, lazy_graph_modules, min_cut_partition
from kiln._torch.as_is import UntraceableError
from kiln._torch.autograd.logits import save_less_for_logits
from kiln._torch.autograd.pooling import save_less_for_pooling
from kiln._torch.autograd.rectifiers import mask_from_norms
from kiln._torch.autograd.saved_inputs import save_copies, save_for_checking, saved_by_eager
from kiln._torch.autograd.visible_memory import (
    restore_tags,
    restrict_reads,
    stored_contents,
    visible_tensors,
)
from kiln._torch.passes import effects
from kiln._torch.passes.repeats import merge_all_repeats
from kiln._torch.passes.returned_views import save_views_of_inputs

aten = torch.ops.aten

_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)


def _recompute_log_probabilities(graph: torch.fx.Graph) -> None:
    """A cross-entropy keeps its logits for the backward pass, and not their log_softmax.

    That is the largest tensor of a language model's step, and often twice as wide as the logits.
    The loss needs one element of each row, and the gradient's kernel can normalise the row again.
    The partitioner does not know that Kiln fuses these.
    """
    for node in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        if any(user.target in _LOSSES for user in node.users):
            logits = node.args[0]
            for part in (node, logits) if logits.target is aten._to_copy.default else (node,):
                part.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def _make_detaches_aliases(graph: torch.fx.Graph) -> None:
    """Replaces detaches by aliases, since the partitioner recomputes nothing behind a detach."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        with graph.inserting_before(node):
            alias = graph.call_function(aten.alias.default, node.args)
        alias.meta = node.meta
        node.replace_all_uses_with(alias)
        graph.erase_node(node)


def _checkpoint_random_numbers(graph: torch.fx.Graph) -> None:
    """Under a memory budget the partitioner may draw them again in the backward graph.

    They are the same numbers only if they are marked as checkpointed, which saves their generator.
    """
    for node in filter(effects.draws, graph.nodes):
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


@contextlib.contextmanager
def _with_faster_flows() -> Iterator[None]:
    """Every algorithm finds the same cut. On a model's graph, this one is eight times as fast."""
    from networkx.algorithms import flow  # inference need not wait for it

    usual, flow.maxflow.default_flow_func = flow.maxflow.default_flow_func, flow.boykov_kolmogorov
    try:
        yield
    finally:
        flow.maxflow.default_flow_func = usual


def partition(
    joint: torch.fx.GraphModule,
    numbers: Collection[int],
    chunks_logits: bool | None,
    *args: Any,
    num_fwd_outputs: int,
    **kwargs: Any,
) -> tuple[torch.fx.GraphModule, torch.fx.GraphModule]:
    """`numbers` has the places of the inputs that stand for Python numbers."""
    _make_detaches_aliases(joint.graph)
    has_budget = aot_config.activation_memory_budget < 1  # it asks for checkpoints
    checked = set[str]() if has_budget else saved_by_eager(joint.graph)
    if chunks_logits is not False:
        save_less_for_logits(joint.graph, num_fwd_outputs, numbers, at_any_cost=bool(chunks_logits))
    if has_budget:
        _checkpoint_random_numbers(joint.graph)
    copied = set[str]() if has_budget else restrict_reads(joint.graph, num_fwd_outputs, numbers)
    if not has_budget:
        mask_from_norms(joint.graph, visible_tensors(joint.graph, num_fwd_outputs, numbers))
    # The partitioner takes parameters for free to save, which a copy is not.
    inputs = enumerate(joint.graph.find_nodes(op="placeholder"))
    free = "static_lifetime_input_indices"
    kwargs[free] = [*set(kwargs.get(free) or ()) - {at for at, x in inputs if x.name in copied}]
    merge_all_repeats(joint.graph)
    _recompute_log_probabilities(joint.graph)
    save_less_for_pooling(joint.graph)
    with (
        # Otherwise, on a GPU, checkpointed random numbers get generators and seeds of their own.
        aot_config.patch(graphsafe_rng_functionalization=False, cse=False),
        lazy_graph_modules(True),  # Kiln seldom needs their Python code
        _with_faster_flows(),
        effects.forward_effects_as_results(joint.graph, num_fwd_outputs) as added,
    ):
        forward, backward = min_cut_partition(
            joint, *args, num_fwd_outputs=num_fwd_outputs + added, **kwargs
        )
    if any(map(effects.draws, backward.graph.nodes)):
        raise UntraceableError("the backward graph would draw again")
    effects.drop_results(forward, num_fwd_outputs, added)
    restore_tags(backward.graph)
    save_copies(forward, backward, num_fwd_outputs, copied)
    save_for_checking(forward, backward, num_fwd_outputs, checked)
    read = {node for node in stored_contents(forward.graph) if node.name in checked}
    save_views_of_inputs(forward.graph, num_fwd_outputs, read)
    forward.recompile()
    return forward, backward
