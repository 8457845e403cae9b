"""Gradients that can be differentiated again, as `create_graph=True` asks.

What a compiled graph saves has no history. So Dynamo's graph runs once more as it is, on the inputs
of the call, and autograd differentiates that.
"""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from kiln._errors import KilnValueError
from kiln._torch.as_is import autocast_types
from kiln._torch.effects import draws
from kiln._torch.inspection import fake_of, named_arguments
from kiln._torch.symbols import hint_of

# An input that nothing else holds is kept until the backward pass if it is no larger. Labels and
# masks are, and the activations between graphs should not add to the peak.
_MAX_KEPT_BYTES = 2**20

_version_of = operator.attrgetter("_version")


class NoSecondOrderError(KilnValueError, RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"create_graph=True needs to run a compiled graph again, but {reason}. "
            "From now on that graph runs uncompiled, so the step can be repeated"
        )


class Kept(NamedTuple):
    arguments: list[Any]
    versions: list[int]
    generators: list[torch.Tensor]


def _influences(node: torch.fx.Node, results: Collection[torch.fx.Node]) -> bool:
    """Whether a result depends on it. A batch norm that trains only updates its statistics."""
    waiting, seen = [node], set[torch.fx.Node]()
    while waiting and waiting[-1] not in results:
        source = waiting.pop()
        for user in source.users.keys() - seen:
            given = {parameter.name: value for parameter, value in named_arguments(user)}
            statistics = given.get("running_mean"), given.get("running_var")
            if not (given.get("training") is True and source in statistics):
                seen.add(user)
                waiting.append(user)
    return bool(waiting)


def _generator_of(device: torch.device) -> torch.Generator:
    is_cpu = device.type == "cpu"
    return torch.default_generator if is_cpu else torch.cuda.default_generators[device.index]


class Rerun:
    def __init__(
        self,
        joint: torch.fx.Graph,
        results: Collection[torch.fx.Node],
        inputs: Sequence[torch.fx.Node],
        written: Collection[int],
    ) -> None:
        """`inputs` are those of Dynamo's graph, and `results` those of the joint one."""
        self._written = frozenset(written)
        self._casts = autocast_types()
        fakes = [x.meta.get("example_value") for x in inputs]
        self._tensors = [at for at, fake in enumerate(fakes) if isinstance(fake, torch.Tensor)]
        self._versioned = [at for at in self._tensors if at not in self._written]
        self._holders: list[tuple[int, Callable[[torch.Tensor], object]]] = []
        for at in self._tensors:
            marks = inputs[at].meta.get("tensor_dict", {})
            if isinstance(fakes[at], torch.nn.Parameter) or marks.get("_dynamo_static_input_type"):
                continue
            size = hint_of(fakes[at].numel() * fakes[at].element_size())
            is_small = size is not None and size <= _MAX_KEPT_BYTES
            # Holding a tensor with a history could close a cycle that nothing collects.
            is_kept = is_small and not fakes[at].requires_grad
            self._holders.append((at, torch.Tensor.detach if is_kept else weakref.ref))
        drawn = [fake_of(node) for node in joint.nodes if draws(node)]
        tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(drawn))
        devices = {x.device for x in tensors if x.device.type in ("cpu", "cuda")}
        self._generators = list(map(_generator_of, devices))
        self._is_on_gpu = any(device.type != "cpu" for device in devices)
        self._loses_input = any(
            getattr(node.meta.get("desc"), "idx", None) in self._written
            and (fakes[node.meta["desc"].idx].requires_grad or _influences(node, results))
            for node in joint.find_nodes(op="placeholder")
        )

    def keep(self, arguments: Sequence[Any]) -> Kept | None:
        """Comes before the call."""
        if self._loses_input or (self._is_on_gpu and torch.cuda.is_current_stream_capturing()):
            return None
        kept = [*arguments]
        for at, hold in self._holders:
            kept[at] = hold(kept[at])
        return Kept(kept, self._versions(arguments), [x.get_state() for x in self._generators])

    def _versions(self, arguments: Sequence[Any]) -> list[int]:
        try:
            return [*map(_version_of, map(arguments.__getitem__, self._versioned))]
        except RuntimeError:  # an inference tensor has none
            tensors = map(arguments.__getitem__, self._versioned)
            return [0 if tensor.is_inference() else tensor._version for tensor in tensors]

    def run(self, graph: Callable[..., Any], kept: Kept | None) -> tuple[list[Any], Any]:
        """Gives the tensors among the inputs, and the results."""
        if kept is None:
            raise NoSecondOrderError("it has overwritten an input")
        arguments: list[Any] = [x() if isinstance(x, weakref.ref) else x for x in kept.arguments]
        if any(arguments[at] is None for at in self._tensors):
            raise NoSecondOrderError("one of its inputs has been freed")
        if self._versions(arguments) != kept.versions:
            raise NoSecondOrderError("one of its inputs has been modified in place")
        # One input may come from another, and the gradient of each is that of its own uses.
        for at in self._tensors:
            tensor = arguments[at]
            arguments[at] = tensor.clone() if at in self._written else torch.ops.aten.alias(tensor)
        with contextlib.ExitStack() as stack:
            for generator, state in zip(self._generators, kept.generators, strict=True):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for device in {*dict(self._casts), *dict(autocast_types())}:
                dtype = dict(self._casts).get(device)
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            return [arguments[at] for at in self._tensors], graph(*arguments)
