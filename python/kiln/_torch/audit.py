"""AOTAutograd watches a graph's first call with a dispatch mode, to check its custom operators.

That sends every operation and allocation through Python. A graph that has none is spared it.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils import _python_dispatch


def has_custom_operators(graph: torch.fx.Graph) -> bool:
    return any(
        isinstance(node.target, torch._ops.OperatorBase)
        and getattr(node.target, "namespace", None) not in ("aten", "prims")
        for node in graph.nodes
    )


def without_audit() -> contextlib.AbstractContextManager[Any]:
    mode = _python_dispatch._get_current_dispatch_mode()
    if type(mode).__name__ != "_AnalyzeCustomOpInputOutputMode":
        return contextlib.nullcontext()
    popped: contextlib.AbstractContextManager[Any] = _python_dispatch._pop_mode_temporarily()
    return popped
