"""Compiles one of Dynamo's graphs, and traces it only if no earlier process has."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from kiln import _core
from kiln._base.torch_compat import (
    MissingInterfaceError,
    RestartAnalysis,
    TensorifyScalarRestartAnalysis,
    TensorifyState,
    backend_id_of,
    detect_fake_mode,
    is_saving_graphs,
)
from kiln._torch.as_is import as_is
from kiln._torch.cache import artifacts
from kiln._torch.cache.keys import key_of
from kiln._torch.cache.pickling import UnsavableError, dump
from kiln._torch.cache.records import Record, Recorder, restore, stacks_of
from kiln._torch.cache.standalone import Standalone
from kiln._torch.run.compiled import Request
from kiln._torch.tracing.aot import compile_or_leave
from kiln._torch.tracing.observer import inputs_of

Call = Callable[..., Any]

# The last two come from a PyTorch that has changed, which must cost no more than the cache.
_OBSTACLES = UnsavableError, MissingInterfaceError, AttributeError


class _Entry(NamedTuple):
    record: Record | None  # unless tracing made Dynamo start again
    guards: Sequence[sympy.Basic] = ()  # what tracing and compiling assumed beyond Dynamo
    constants: frozenset[str] = frozenset()  # the floats that Dynamo is then to take as such


class _Assumptions:
    """What is added to a shape environment from now on."""

    def __init__(self, shape_env: Any) -> None:
        self._shape_env = shape_env
        self._count, self._ranges = len(shape_env.guards), dict(shape_env.var_to_range)
        self._symbols = set(shape_env.backed_var_to_val)

    def guards(self) -> list[sympy.Basic]:
        guards = [guard.expr for guard in self._shape_env.guards[self._count :]]
        for symbol in self._symbols:
            old, new = self._ranges.get(symbol), self._shape_env.var_to_range.get(symbol)
            if old is not None and new is not None:
                guards += [symbol >= new.lower] if new.lower != old.lower else []
                guards += [symbol <= new.upper] if new.upper != old.upper else []
        if not all(guard.free_symbols <= self._symbols for guard in guards):
            raise UnsavableError("tracing made symbols of its own")
        return guards


class _Lookup:
    def __init__(
        self, graph: torch.fx.GraphModule, examples: Sequence[object], request: Request
    ) -> None:
        self._graph, self._examples, self._request = graph, examples, request
        self._shape_env: Any = getattr(detect_fake_mode(examples), "shape_env", None)
        self.record: Record | UnsavableError | None = None
        self.key: str | None = None
        if _core.is_cache_on() and not torch.compiler.config.force_disable_caches:
            try:
                if self._shape_env is None:
                    raise UnsavableError("it does not come from Dynamo")
                self.key = key_of(graph, examples, self._shape_env, request.chunks_logits)
            except _OBSTACLES as error:
                self._log(f"is traced in each process, since {error}")

    def _log(self, what: str) -> None:
        _core.log(f"graph {self._request.number} {what}")

    def find(self) -> Call | None:
        if self.key is None:
            return None
        data = _core.find_in_cache(self.key)
        if data is None and artifacts.fetch_loaded():
            data = _core.find_in_cache(self.key)
        if data is None:
            return None
        try:
            call = self._use(pickle.loads(data))
        except RestartAnalysis:
            raise
        except Exception as error:  # if it is no fault of the entry's, tracing meets it again
            self._log(f"has an entry in the cache that fails: {type(error).__name__}: {error}")
            return None
        if call is not None:
            self._log("was traced by an earlier compile, and is found in the cache")
        return call

    def _use(self, entry: _Entry) -> Call | None:
        assert self.key is not None
        hints = self._shape_env.backed_var_to_val
        if not all(guard.xreplace(hints) == sympy.true for guard in entry.guards):
            return None
        artifacts.offer(self.key)
        if entry.record is None:
            TensorifyState.force_specializations.update(entry.constants)
            raise TensorifyScalarRestartAnalysis
        stacks = dict(zip(entry.record.stacks, stacks_of(self._graph), strict=True))
        call = restore(entry.record, self._request, lambda: as_is(self._graph), stacks)
        for guard in entry.guards:
            self._shape_env.evaluate_expr(guard)
        self.record = entry.record
        return call

    def trace(self) -> Call:
        recorder, constants = Recorder(), set(TensorifyState.force_specializations)
        stacks = stacks_of(self._graph)  # before Kiln's passes change the graph
        assumptions = None if self.key is None else _Assumptions(self._shape_env)
        try:
            call = compile_or_leave(self._graph, self._examples, self._request, recorder)
        except TensorifyScalarRestartAnalysis:
            if added := frozenset(TensorifyState.force_specializations - constants):
                self._store(_Entry(None, constants=added))
            raise
        try:
            if inputs_of(self._graph)[1]:
                raise UnsavableError("it holds a tensor")
            if recorder.findings is not None:
                self.record = recorder.record(stacks, self._shape_env)
                self._store(_Entry(self.record, assumptions.guards() if assumptions else ()))
        except _OBSTACLES as error:
            self._log(f"is traced in each process, since {error}")
            self.record = self.record or UnsavableError(*error.args)
        return call

    def _store(self, entry: _Entry) -> None:
        if self.key is not None:
            _core.store_in_cache(self.key, pickle.dumps(entry))
            artifacts.offer(self.key)


def find_or_compile(
    graph: torch.fx.GraphModule, examples: Sequence[object], request: Request
) -> Call:
    request.on_link = artifacts.offer
    lookup, is_saving = _Lookup(graph, examples, request), is_saving_graphs()
    if lookup.key is None and not is_saving:
        return compile_or_leave(graph, examples, request)
    if not is_saving:
        return lookup.find() or lookup.trace()
    try:
        pickled: bytes | UnsavableError = dump(graph)
    except UnsavableError as error:
        pickled = UnsavableError(*error.args)
    call = lookup.find() or lookup.trace()
    standalone = Standalone.of(call, request, pickled, lookup.record)
    if (backend_id := backend_id_of(graph)) is not None:
        standalone.offer_for_precompiling(backend_id)
    return standalone
