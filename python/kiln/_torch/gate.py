"""What each call checks: the assumptions of the trace that Dynamo does not guard."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from kiln._torch.overlap import Separation
from kiln._torch.transforms import have_tangents

Call = Callable[..., Any]


def without_tangents(compiled: Call, plain: Call, held: tuple[object, ...]) -> Call:
    def call(*arguments: object) -> Any:
        if forward_ad._current_level >= 0 and have_tangents(arguments + held):
            return plain(*arguments)
        return compiled(*arguments)

    return call


class Writer:
    """The calls of a graph that writes some of its inputs, which end with the `held` ones."""

    def __init__(self, examples: Sequence[Any], held: tuple[Any, ...], written: Collection[int]):
        self._held = held
        self._separation = Separation((*examples, *held), written)
        self._needs_inference_mode = any((*examples, *held)[at].is_inference() for at in written)

    def gated(self, compiled: Call, plain: Call, *, can_repeat: bool) -> Call:
        """`can_repeat` says that a call that fails has had no effect."""
        held, are_apart = self._held, self._separation.holds

        def call(*arguments: object) -> Any:
            inputs = arguments + held
            if (
                not are_apart(inputs)
                or (forward_ad._current_level >= 0 and have_tangents(inputs))
                or (self._needs_inference_mode and not torch.is_inference_mode_enabled())
            ):
                return plain(*arguments)
            try:
                return compiled(*arguments)
            except (IndexError, RuntimeError) as error:
                if can_repeat and not isinstance(error, torch.OutOfMemoryError):
                    plain(*arguments)  # fails too, after the writes that eager makes first
                raise

        return call
