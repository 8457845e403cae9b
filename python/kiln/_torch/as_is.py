"""Runs Dynamo's graph as it is, which is what eager does, where tracing it further would not be."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint, noop_context_fn

_DEVICES = ("cpu", "cuda")


class UntraceableError(Exception):
    """AOTAutograd's graph would not mean what Dynamo's does."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason  # PyTorch adds to the message


def autocast_types() -> tuple[tuple[str, torch.dtype], ...]:
    """For each kind of device on which it is enabled."""
    if not torch._C._is_any_autocast_enabled():
        return ()
    return tuple((x, torch.get_autocast_dtype(x)) for x in _DEVICES if torch.is_autocast_enabled(x))


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """A graph has a `with` block as two plain calls, so an exception would skip the second."""
    has_grad, depth = torch.is_grad_enabled(), _autocast_depth()
    casts = [(x, torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES]
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(has_grad)
        for device, is_enabled, dtype in casts:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        for _ in range(_autocast_depth() - depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
        raise


def _checkpoint(body: torch.fx.GraphModule, *args: object, **options: Any) -> Any:
    contexts = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(body, *args, **{**options, "use_reentrant": False, "context_fn": contexts})


def _restore_checkpoints(graph: torch.fx.GraphModule) -> None:
    """Dynamo leaves a mark for the partitioner, which by itself saves no memory or generator."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            marks = [
                node for node in module.graph.nodes if node.target is tag_activation_checkpoint
            ]
            for node in marks:
                node.target = _checkpoint
            if marks:
                module.recompile()


def as_is(graph: torch.fx.GraphModule) -> Callable[..., Any]:
    """For after tracing, since it changes the graph."""
    _restore_checkpoints(graph)

    def call(*arguments: object) -> Any:
        with unwinding():
            return graph.forward(*arguments)

    return call
