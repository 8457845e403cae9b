"""A record of one graph's tracing, and the compiled function that is made of it again.

It holds AOTAutograd's graphs as they were before Kiln compiled them. So a function that comes from
a record goes the same way as a fresh one, and can compile its other forms when it needs them.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from kiln._base.torch_compat import (
    DisableAutocast,
    OutputCode,
    TracingContext,
    aot_config,
    boxed,
    in_tracing_context,
    replaced,
    wrappers_from_entry,
)
from kiln._torch.cache.pickling import Loader, UnsavableError, dump, facts_of
from kiln._torch.passes.effects import keeping_effects
from kiln._torch.rules.descriptions import corrected_descriptions
from kiln._torch.run.compiled import Request
from kiln._torch.tracing.assembly import Assembly, Findings, backward_forms

Call = Callable[..., Any]

# With these AOTAutograd describes its wrappers in an entry for its own cache. It finds no key for a
# graph that Kiln watches, and so looks for none of Inductor's entries.
_MAKING_AN_ENTRY = {
    "force_autograd_cache": True,
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
    "bundled_autograd_cache": True,
    "bypass_autograd_cache_key": True,
    "strict_autograd_cache": False,
    "autograd_cache_normalize_inputs": False,
    "force_non_lazy_backward_lowering": True,
}


class _Slot(OutputCode):  # type: ignore[misc]
    """Where a compiled graph goes in AOTAutograd's entry. It is pickled empty."""

    def __init__(self, run: Call | None = None) -> None:
        boxed(self).run = run

    def __call__(self, inputs: list[Any]) -> Any:
        return self.run(inputs)

    def __reduce__(self) -> Any:
        return _Slot, ()

    def post_compile(self, *_: object) -> None:
        """There is nothing left to do for Inductor's hook."""


@dataclasses.dataclass(frozen=True)
class Record:
    graphs: dict[str, bytes]  # by their roles
    rest: bytes  # Kiln's findings, AOTAutograd's facts and its entry
    symbols: dict[str, Any]
    stacks: list[str]  # of the nodes of Dynamo's graph


def stacks_of(graph: GraphModule) -> list[str]:
    modules = [x for x in graph.modules() if isinstance(x, GraphModule)]
    return [node.meta.get("stack_trace", "") for x in modules for node in x.graph.nodes]


class Recorder:
    """Looks on while a graph is traced."""

    def __init__(self) -> None:
        self._graphs: dict[str, bytes] = {}
        self._failure: UnsavableError | None = None
        self._entry: Any = None
        self._facts: Any = None
        self.findings: Findings | None = None  # unless the graph runs as it is

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        def keep(_key: str, entry: object, *_: object, **__: object) -> None:
            self._entry = entry

        with aot_config.patch(_MAKING_AN_ENTRY), replaced("save_autograd_entry", keep):
            yield

    def compile(self, role: str, graph: GraphModule, compiler: Callable[[], Call]) -> Call:
        if role != "backward":
            self._facts = getattr(TracingContext.try_get(), "fw_metadata", None)
        try:
            self._graphs[role] = dump(graph)
        except UnsavableError as error:
            self._failure = UnsavableError(*error.args)  # without the frames of the trace
        return _Slot(compiler())

    def record(self, stacks: list[str], shape_env: Any) -> Record:
        """Call it once, before the compiled function."""
        entry, facts, self._entry, self._facts = self._entry, self._facts, None, None
        if self._failure is not None:
            raise self._failure
        if entry is None or facts is None:
            raise UnsavableError("PyTorch's caches are disabled")
        if facts.tokens or facts.num_backward_tokens:
            raise UnsavableError("it has an operator with an effect")
        rest = dump((self.findings, facts, entry))
        return Record(self._graphs, rest, facts_of(shape_env), stacks)


@contextlib.contextmanager
def _as_in_tracing(loader: Loader, facts: Any) -> Iterator[None]:
    context = TracingContext(loader.mode)
    context.fw_metadata = facts
    with in_tracing_context(context), corrected_descriptions(()), keeping_effects():
        yield


def restore(
    record: Record, request: Request, plain: Callable[[], Call], stacks: Mapping[str, str]
) -> Call:
    """`plain` makes the function that runs Dynamo's graph as it is, once all else has worked."""
    loader = Loader(record.symbols, stacks)
    findings, facts, entry = loader.load(record.rest)
    assembly = Assembly(findings, (), request)
    role = "forward" if "backward" in record.graphs else "inference"
    with _as_in_tracing(loader, facts):
        with DisableAutocast(), torch.no_grad():
            entry.compiled_fw.result.run = assembly.first(
                role, loader.load(record.graphs[role]), ()
            )
        if role == "forward":
            forms = findings.training.forms = backward_forms(
                request, loader.load(record.graphs["backward"])
            )
            entry.compiled_bw.result.run = forms
        # The wrappers turn autocast off if it is on while they are made.
        with torch.autocast("cpu") if findings.has_autocast else DisableAutocast():
            compiled = assembly.shortcut or wrappers_from_entry(entry)
    return assembly.gated(compiled, plain())
