"""Compiles a graph again when a setting of PyTorch's that it depends on has changed.

Dynamo guards only some of the settings, and none for a backward graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln._base.torch_compat import boxed
from kiln._torch.rules.products import precision_readers


class _PerSetting:
    def __init__(self, compile_now: Callable[[], Any], readers: Sequence[Callable[[], object]]):
        boxed(self)
        self._compile = compile_now
        self._readers = readers
        self._graphs = {tuple(read() for read in readers): compile_now()}

    def __call__(self, inputs: list[Any]) -> Any:
        settings = tuple([read() for read in self._readers])
        if settings not in self._graphs:
            self._graphs.setdefault(settings, self._compile())
        return self._graphs[settings](inputs)


def following_settings(compiler: Callable[..., Any], *, is_backward: bool) -> Callable[..., Any]:
    """One of AOTAutograd's compilers, whose graphs obey the settings of each call."""

    def compile_graph(graph: torch.fx.GraphModule, examples: Sequence[object]) -> Any:
        readers = precision_readers(graph.graph)
        if is_backward:
            readers.append(torch.are_deterministic_algorithms_enabled)
        if not readers:
            return compiler(graph, examples)
        return _PerSetting(functools.partial(compiler, graph, ()), readers)

    return compile_graph
