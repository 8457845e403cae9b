"""Splits the joint graph of a training step into a forward and a backward graph."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from kiln._torch.inspection import named_arguments
from kiln._torch.saved_inputs import save_old_contents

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
    """Autograd saves results through a detach, behind which the partitioner recomputes nothing."""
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
    for node in graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            given = {parameter.name: value for parameter, value in named_arguments(node)}
            if given.get("dropout_p") != 0:
                node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    _recompute_log_probabilities(joint.graph)
    _make_detaches_aliases(joint.graph)
    if torch._functorch.config.activation_memory_budget < 1:
        _checkpoint_random_numbers(joint.graph)
    # Otherwise, on a GPU, checkpointed random numbers get generators and seeds of their own.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    save_old_contents(forward, backward, kwargs["num_fwd_outputs"])
    return forward, backward
