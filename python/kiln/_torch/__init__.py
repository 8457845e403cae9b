"""The backend of `torch.compile(model, backend="kiln")`, which PyTorch finds by its entry point."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kiln._base import torch_compat
from kiln._torch.as_is import without_compiling
from kiln._torch.options import read_options

torch_compat.import_compiler()

with torch_compat.Feature() as _compiling:
    from kiln._torch.passes.splits import join_splits
    from kiln._torch.run.compiled import Request
    from kiln._torch.tracing.aot import compile_or_leave

# Without it, each process traces its graphs anew.
with torch_compat.Feature() as _caching:
    from kiln._torch.cache.lookup import find_or_compile

# Without it, Dynamo ends its graph at a jit function and calls that as ordinary Python.
with torch_compat.Feature():
    from kiln._torch.jit.dynamo import teach_dynamo

    teach_dynamo()


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. Its `name` is a label for PyTorch's own logs."""
    chosen = read_options(mode, options or {})
    if _compiling.why_not is not None:
        return without_compiling(graph, _compiling.why_not)
    request = Request(chosen.dump, time.perf_counter(), chosen.replays, chosen.chunks_logits)
    join_splits(graph)  # by the lines of the source, which no key of the cache covers
    compile_graph = find_or_compile if _caching.why_not is None else compile_or_leave
    return compile_graph(graph, example_inputs, request)
