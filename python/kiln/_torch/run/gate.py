"""What each call checks: the assumptions of the trace that Dynamo does not guard."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from kiln._base.torch_compat import InferenceMode, dual_level_of, preserve_versions, python_kernels
from kiln._torch.fx.overlap import Separation
from kiln._torch.passes.effects import any_is_replaced
from kiln._torch.run.recovery import Recovery
from kiln._torch.run.transforms import have_tangents

Call = Callable[..., Any]


def as_traced(compiled: Call, plain: Call, held: tuple[object, ...], kernels: set[str]) -> Call:
    """For calls without tangents, while Python has replaced none of ATen's `kernels`."""

    def call(*arguments: object) -> Any:
        # The first test alone is enough for most calls, and costs least.
        if (not kernels.isdisjoint(python_kernels) and any_is_replaced(kernels)) or (
            dual_level_of(forward_ad) >= 0 and have_tangents(arguments + held)
        ):
            return plain(*arguments)
        return compiled(*arguments)

    return call


def keeping_versions(compiled: Call, held: tuple[Any, ...], places: Collection[int]) -> Call:
    """Keeps the versions of inputs that are written through `.data`, as eager does."""

    def call(*arguments: Any) -> Any:
        inputs = arguments + held
        counted = tuple(inputs[at] for at in places if not inputs[at].is_inference())
        with preserve_versions(counted):
            return compiled(*arguments)

    return call


def with_repeats(compiled: Call, repeats: Mapping[int, int]) -> Call:
    """Puts back the results that are the same tensor as an earlier one."""

    def call(*arguments: object) -> Any:
        results = compiled(*arguments)
        return [results[repeats.get(place, place)] for place in range(len(results))]

    return call


def inferring(compiled: Call) -> Call:
    def call(*arguments: object) -> Any:
        with InferenceMode(True):
            return compiled(*arguments)

    return call


class Writer:
    """The calls of a graph that draws or writes inputs. Its inputs end with the `held` ones."""

    def __init__(self, held: tuple[Any, ...], separation: Separation, needs_inference_mode: bool):
        self._held = held
        self._separation = separation
        self._needs_inference_mode = needs_inference_mode

    def gated(self, compiled: Call, plain: Call, recovery: Recovery | None) -> Call:
        held, are_apart = self._held, self._separation.holds

        def call(*arguments: object) -> Any:
            inputs = arguments + held
            if not are_apart(inputs) or (
                self._needs_inference_mode and not torch.is_inference_mode_enabled()
            ):
                return plain(*arguments)
            if recovery is None:
                return compiled(*arguments)
            states = recovery.generators.states()
            try:
                return compiled(*arguments)
            except Exception as error:
                if not isinstance(error, torch.OutOfMemoryError | MemoryError):
                    recovery.repeat(error, plain, arguments, states)
                raise

        return call
