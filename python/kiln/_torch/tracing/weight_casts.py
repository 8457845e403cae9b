"""Follows autocast's cache, in which eager keeps a weight's cast until the outermost block ends.

Tracing turns that cache off. A graph that is called inside a block therefore takes its casts from
the real cache, as further inputs, so that it shares them with all other code in the block.
"""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from kiln import _core
from kiln._base.torch_compat import boxed, enter_autocast, exit_autocast, is_autograd_view
from kiln._torch.as_is import UntraceableError, autocast_depth
from kiln._torch.autograd.hooks import autocast_types
from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.marks import CACHED_CAST, Gradients, history, whole
from kiln._torch.fx.values import DTYPES

Call = Callable[..., Any]

BLOCKS = _ENTER, _EXIT = enter_autocast, exit_autocast
_OWN_CASTS = ("to", "type", "type_as", "half", "bfloat16", "_to_copy")
_CAST = torch.ops.aten._to_copy.default


def _may_be_weight(x: Any) -> bool:
    """Dynamo guards this much, but not whether the tensor is a leaf or a view."""
    return isinstance(x, torch.Tensor) and x.requires_grad and x.dtype == torch.float32


def _is_weight(x: Any) -> bool:
    return _may_be_weight(x) and x.is_leaf and not (is_autograd_view(x) or x.is_inference())


class TracedCasts:
    """The casts of a trace that eager may take from the cache."""

    def __init__(self, inputs: Sequence[object]) -> None:
        # The kinds of device and the types, by the places of the sources among the inputs.
        self.types: dict[int, set[tuple[str, torch.dtype]]] = {}
        self.weights = {at for at, x in enumerate(inputs) if _is_weight(x)}
        self.is_in_block = autocast_depth() > 0
        self._candidates = {at for at, x in enumerate(inputs) if _may_be_weight(x)}
        # For the caller, and then for each open block of the graph.
        self._caches = [torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()]
        self._clearings = 0
        self._allowed: dict[str, torch.dtype] = {}  # what the running call may cast to
        self._casts: dict[tuple[int, int], list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def begin_call(self, target: object, name: str, args: Sequence[Any]) -> None:
        if target is _ENTER:
            self._caches.append(self._caches[-1] if args[3] is None else args[3])
        elif target is _EXIT:
            self._caches.pop()
            self._clearings += len(self._caches) == 1 and not self.is_in_block
        is_cached = self._caches[-1] and name not in _OWN_CASTS
        self._allowed = dict(autocast_types()) if is_cached else {}

    def run(self, op: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs any operator, and notes the casts."""
        if op is not _CAST or kwargs.get("dtype", 0) != self._allowed.get(args[0].device.type):
            return op(*args, **kwargs)
        tracing = get_proxy_mode()
        count = len(tracing.tracer.graph.nodes) if tracing else 0
        cast = op(*args, **kwargs)
        self._casts.setdefault((id(args[0]), self._clearings), []).append((args[0], cast))
        if tracing and self.is_in_block:
            nodes = tracing.tracer.graph.nodes
            for node in itertools.islice(reversed(nodes), len(nodes) - count):
                node.meta[CACHED_CAST] = True
        return cast

    def finish(self, places: Mapping[int, int]) -> list[list[torch.Tensor]]:
        """Takes the inputs' places by identity. Groups the casts that are one tensor in eager."""
        casts, self._casts = self._casts, {}
        shared = []
        for (source, _), pairs in casts.items():
            if (place := places.get(source, -1)) in self._candidates:
                group = [cast for _, cast in pairs]
                self.types.setdefault(place, set()).update((x.device.type, x.dtype) for x in group)
                if place in self.weights and len(group) > 1:
                    shared.append(group)
        return shared


def _pass_on(terms: list[torch.Tensor], is_last: bool, gradients: Gradients) -> Gradients:
    terms += [x for x in gradients if x is not None]
    return (functools.reduce(operator.add, terms) if is_last and terms else None,)


def add_in_narrow_type(groups: Sequence[list[torch.Tensor]], ends: Sequence[torch.Tensor]) -> None:
    """Makes the gradients of a group meet before they are widened, at its earliest cast."""
    reached = set(history(ends)) if groups else set()
    for group in groups:
        terms: list[torch.Tensor] = []
        for at, node in enumerate(x.grad_fn for x in group if x.grad_fn in reached):
            node.register_prehook(functools.partial(_pass_on, terms, at == 0))


def _part_of(description: Any, tensors: Mapping[int, Any]) -> Any:
    """The tensor at the described place, or the described part of that tensor subclass."""
    if description is whole(description):
        return tensors[description.idx]
    return getattr(_part_of(description.base, tensors), description.attr)


class CachedCasts:
    """Carries the cache's casts past AOTAutograd's wrappers, into the graph."""

    def __init__(self, traced: TracedCasts) -> None:
        self._traced = traced
        self._places: dict[tuple[str, torch.dtype], list[int]] = {}
        self._call = threading.local()

    def choose(self, argument_count: int, written: Collection[int]) -> None:
        """Once the trace has ended, chooses the arguments to look up."""
        for place, (kind, *others) in sorted(self._traced.types.items()):
            if not others and place < argument_count and place not in written:
                self._places.setdefault(kind, []).append(place)
            elif self._traced.is_in_block and place in self._traced.weights:
                raise UntraceableError("autocast casts a weight to two types, or one that it holds")

    def compile(self, compiler: Call, traced: torch.fx.GraphModule) -> Call:
        """Compiles a forward or inference graph, with an input in place of each cached cast."""
        graph, places = traced.graph, set(itertools.chain(*self._places.values()))
        added: dict[torch.fx.Node, torch.fx.Node] = {}
        last = [*graph.find_nodes(op="placeholder")][-1:]
        for node in graph.find_nodes(op="call_function", target=_CAST):
            source = node.args[0]
            place = getattr(whole(source.meta.get("desc")), "idx", None)
            if CACHED_CAST in node.meta and source.op == "placeholder" and place in places:
                if source not in added:
                    with graph.inserting_after(last[0]):
                        added[source] = last[0] = graph.placeholder(f"cast_of_{source.name}")
                    last[0].meta["val"] = fake_of(node)
                node.replace_all_uses_with(added[source])
                graph.erase_node(node)
        if not added:
            return compiler(traced)  # type: ignore[no-any-return]
        traced.recompile()
        compiled, parts = compiler(traced), [source.meta["desc"] for source in added]

        def call(inputs: list[Any]) -> Any:
            # The graph has its own gradient of each cast.
            inputs += [_part_of(part, self._call.casts).detach() for part in parts]
            return compiled(inputs)

        return boxed(call)

    def gated(self, compiled: Call, plain: Call) -> Call:
        if not self._places:
            return compiled
        if (
            not self._traced.is_in_block
        ):  # so the graph's own blocks have a cache that nothing else sees
            return lambda *arguments: (plain if autocast_depth() else compiled)(*arguments)

        def call(*arguments: Any) -> Any:
            if (casts := self._look_up(arguments)) is None:
                return plain(*arguments)
            self._call.casts = casts
            try:
                return compiled(*arguments)
            finally:
                self._call.casts = None

        return call

    def _look_up(self, inputs: Sequence[Any]) -> dict[int, torch.Tensor] | None:
        found: dict[int, torch.Tensor] = {}
        for (device, dtype), places in self._places.items():
            with torch.autocast(device, dtype, cache_enabled=True):
                weights = [inputs[place] for place in places]
                casts = _core.cached_casts(weights, DTYPES[dtype], device == "cpu")
            # The cache gives out whatever type an earlier block has put in.
            if casts is None or any(cast.dtype != dtype for cast in casts):
                return None
            found.update(zip(places, casts, strict=True))
        return found
