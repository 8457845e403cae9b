"""The backend of `torch.compile(model, backend="kiln")`, which PyTorch finds by its entry point."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kiln._base import torch_compat
from kiln._errors import KilnTypeError, KilnValueError
from kiln._torch.as_is import without_compiling

torch_compat.import_compiler()

with torch_compat.Feature() as _compiling:
    from kiln._torch.run.compiled import Request
    from kiln._torch.tracing.aot import compile_or_leave, prepare

# Without it, each process traces its graphs anew.
with torch_compat.Feature() as _caching:
    from kiln._torch.cache.lookup import find_or_compile

# Without it, Dynamo ends its graph at a jit function and calls that as ordinary Python.
with torch_compat.Feature():
    from kiln._torch.jit.dynamo import teach_dynamo

    teach_dynamo()

_OPTIONS = ("dump",)
# Inductor's, so that changing the backend's name is enough.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_REPLAYING_MODES = ("reduce-overhead", "max-autotune")


def _dump_folder(options: Mapping[str, object]) -> str | None:
    for name in options:
        if name not in _OPTIONS:
            raise KilnValueError(f"unknown option {name!r}; Kiln's are: {', '.join(_OPTIONS)}")
    folder = options.get("dump")
    if folder is None:
        return None
    if not isinstance(folder, str | bytes | os.PathLike):
        raise KilnTypeError(f"the option dump takes a folder's path, not {folder!r}")
    return os.path.abspath(os.fsdecode(folder))


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. Its `name` is a label for PyTorch's own logs."""
    if mode is not None and mode not in _MODES:
        raise KilnValueError(f"unknown mode {mode!r}; the modes are: {', '.join(_MODES)}")
    dump = _dump_folder(options or {})
    if _compiling.why_not is not None:
        return without_compiling(graph, _compiling.why_not)
    request = Request(dump, time.perf_counter(), mode in _REPLAYING_MODES)
    prepare(graph)
    compile_graph = find_or_compile if _caching.why_not is None else compile_or_leave
    return compile_graph(graph, example_inputs, request)
