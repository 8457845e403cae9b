"""One graph, compiled: what AOTAutograd calls."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from kiln import _core
from kiln._base.locks import ProcessLock
from kiln._base.program import Program, count_fallbacks
from kiln._base.torch_compat import (
    DisableAutocast,
    boxed,
    dual_level_of,
    has_storage,
    is_any_autocast_enabled,
    is_zero_tensor,
)
from kiln._errors import Error
from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.symbols import hint_of
from kiln._torch.passes.attention_seeds import move_seeds
from kiln._torch.passes.flex import inline_flex_attention
from kiln._torch.passes.in_place import update_in_place
from kiln._torch.passes.placement import Placement
from kiln._torch.passes.repeats import merge_repeats
from kiln._torch.rules.attention import guard_written_out
from kiln._torch.run import failures, replay, transforms
from kiln._torch.run.audit import has_custom_operators, without_audit
from kiln._torch.run.strides import TracedStrides
from kiln._torch.translate.calls import symbol_of
from kiln._torch.translate.sources import SOURCES, Sources
from kiln._torch.translate.translator import Translation, Translator

_GPU_ALIGNMENT = 16

_numbers = itertools.count()


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def _make_context_current(device: torch.device) -> None:
    """Gives the thread a CUDA context, without which cuBLAS warns. Kiln's launches leave none."""
    if torch.cuda.current_device() == device.index:  # for any other, ATen sets the device itself
        torch.cuda.set_device(device)
        _thread.has_context = True


def drop_idle_detaches(graph: torch.fx.Graph) -> None:
    """Under a dispatch mode, such as the observer, PyTorch detaches what each factory makes."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        (source,) = node.args
        if source.op == "call_function" and len(source.users) == 1:
            node.replace_all_uses_with(source)
            graph.erase_node(node)


@dataclasses.dataclass
class Request:
    """One call of the backend, which leads to one graph, or to a forward and a backward one."""

    dump: str | None
    started: float
    replays: bool
    chunks_logits: bool | None = None  # None leaves it to their size
    resident: frozenset[str] = frozenset()  # the inputs that are parameters or buffers
    number: int = dataclasses.field(default_factory=_numbers.__next__)
    cache_keys: list[str] = dataclasses.field(default_factory=list)  # of its programs on the disk
    on_link: Callable[[str], None] | None = None  # gets each of those

    def note(self, program: Program) -> None:
        if key := program._cache_key():
            self.cache_keys.append(key)
            if self.on_link is not None:
                self.on_link(key)


class CompiledGraph:
    def __init__(
        self, request: Request, role: str, graph: torch.fx.GraphModule, _examples: Sequence[object]
    ) -> None:
        # AOTAutograd hands over its list of inputs, so that each can be freed after its last use.
        boxed(self)
        self._request = request
        self._role = role
        self._graph = graph
        inline_flex_attention(graph)
        drop_idle_detaches(graph.graph)
        update_in_place(graph.graph)
        if role == "inference":
            guard_written_out(graph.graph)
        self._placement = Placement(graph.graph)
        merge_repeats(graph.graph, self._placement)
        self._on_gpu = self._placement.device.type != "cpu"
        inputs = graph.graph.find_nodes(op="placeholder")
        if request.replays and role != "backward" and not request.resident:
            request.resident = replay.resident_inputs(graph.graph)
        if request.replays and role == "backward" and self._on_gpu:
            move_seeds(graph.graph, self._placement.device)
        self._strides = TracedStrides(inputs, self._placement)
        self._may_be_audited = not has_custom_operators(graph.graph)
        self._gradients = transforms.gradient_places(graph.graph) if role == "backward" else []
        self._lock = ProcessLock()
        self._sources: list[Sources] = []
        self._general: _core.TorchGraph | None = None
        exact = not any(map(self._is_misaligned, inputs))
        self._first = self._link(exact=exact, first=True)
        if not exact:
            self._general = self._first

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self._may_be_audited:
            self._may_be_audited = False
            with without_audit():
                return self(inputs)
        if self._role == "backward":
            # It was traced with its casts, and may be started anywhere.
            if is_any_autocast_enabled():
                with DisableAutocast():
                    return self(inputs)
            # A batch under `is_grads_batched` has no memory, nor has a gradient known to be 0.
            for place in self._gradients:
                if isinstance(inputs[place], torch.Tensor) and (
                    not has_storage(inputs[place]) or is_zero_tensor(inputs[place])
                ):
                    return self._run_in_aten(inputs)
            if dual_level_of(forward_ad) >= 0 and transforms.have_tangents(inputs):
                return self._run_in_aten(inputs)
        if self._on_gpu and not _thread.has_context:
            _make_context_current(self._placement.device)
        try:
            outputs = self._first.run(inputs, True) if self._first is not self._general else None
            return self._run_generally(inputs) if outputs is None else outputs
        except (Error, OverflowError) as error:
            graph = self._graph.graph
            # A backward graph empties the list when it frees the first input.
            if not (inputs and failures.can_run_again(graph, error, on_gpu=self._on_gpu)):
                raise failures.as_pytorch_raises(graph, error) from error.__cause__
        return self._run_in_aten(inputs)

    def _is_misaligned(self, node: torch.fx.Node) -> bool:
        if not self._on_gpu or not self._placement.holds(node):
            return False
        fake = fake_of(node)
        return bool((hint_of(fake.storage_offset()) or 0) * fake.itemsize % _GPU_ALIGNMENT)

    def _run_in_aten(self, inputs: list[Any]) -> list[Any]:
        interpreter = torch.fx.Interpreter(self._graph)
        interpreter.extra_traceback = False  # it would change the messages of exceptions
        return list(interpreter.boxed_run(inputs))

    def _run_generally(self, inputs: list[Any]) -> list[Any]:
        """Runs inputs that are misaligned, overlap a written one, or have other strides."""
        originals = self._strides.impose(inputs)
        outputs = self._first.run(inputs, True) if originals else None
        if outputs is None:
            with self._lock():
                if self._general is None:
                    self._general = self._link(exact=False, first=False)
            outputs = self._general.run(inputs, True)
        if outputs is None:  # for a number that Kiln's kernels cannot take
            outputs = self._run_in_aten(inputs)
        for original, copy in originals:
            if original is not None:
                original.copy_(copy)
        return outputs

    def _link(self, *, exact: bool, first: bool) -> _core.TorchGraph:
        name = f"{self._role}_{self._request.number}{'' if first else '_general'}"
        started = time.perf_counter()
        translation = Translator(
            self._graph, self._placement, name, exact=exact, replays=self._request.replays
        ).run()
        translated = time.perf_counter()
        compiler = _core.Compiler(self._placement.target)
        for callee in sorted({symbol_of(callout.name) for callout in translation.callouts}):
            _core.TorchGraph.register_callee(compiler, callee)
        compiler.add(translation.module, "")
        program = Program(compiler)
        self._request.note(program)
        if first:
            count_fallbacks(operation for operation, _ in translation.fallbacks)
        if self._request.dump is not None:
            self._dump(program, os.path.join(self._request.dump, name))
        seconds = {"translate": translated - started, **program.stats["seconds"]}
        if first and self._role != "backward":
            seconds = {"AOTAutograd": started - self._request.started, **seconds}
        _log(name, self._placement.target, translation, program.stats["kernels"], seconds)
        self._sources.append(translation.sources)
        SOURCES[program[name].address] = translation.sources
        linked = _core.TorchGraph(
            program[name],
            self._placement.dlpack_device,
            translation.extern_calls,
            translation.outputs,
            translation.constants,
            self._role == "backward",
        )
        if self._request.replays and self._on_gpu:
            self._allow_replay(linked, name, translation)
        return linked

    def _allow_replay(self, linked: _core.TorchGraph, name: str, translation: Translation) -> None:
        try:
            options = replay.options_for(
                self._graph.graph, self._placement, translation.callouts, self._request.resident
            )
        except replay.NotReplayableError as why:
            _core.log(f"{name} is not replayed: {why}")
        else:
            linked.replay(*options)

    def _dump(self, program: Program, folder: str) -> None:
        program.dump(folder)
        graph = self._graph.print_readable(print_output=False, include_stride=True)
        _core.add_to_dump(os.fsencode(folder), "graph.py", graph)


def _log(
    name: str, target: str, translation: Translation, kernels: int, seconds: dict[str, float]
) -> None:
    def counted(counts: collections.Counter[str]) -> str:
        return ", ".join(f"{what} x{count}" for what, count in counts.most_common()) or "nothing"

    fallbacks = collections.Counter(
        f"{operation} ({why})" if why else operation for operation, why in translation.fallbacks
    )
    in_python = collections.Counter(call.name for call in translation.callouts if not call.native)
    lines = (
        f"{name} for {target}",
        f"  fused into {kernels} distinct kernels: {counted(translation.lowered)}",
        f"  fell back to ATen: {counted(fallbacks)}",
        f"  called through Python: {counted(in_python)}",
        "  seconds: " + ", ".join(f"{phase} {spent:.3f}" for phase, spent in seconds.items()),
    )
    _core.log("\n".join(lines))
