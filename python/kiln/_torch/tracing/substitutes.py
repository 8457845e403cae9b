"""Functions that PyTorch reads otherwise for a traced tensor, with what they mean in eager."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kiln._base.torch_compat import (
    FunctionalTensor,
    OpOverload,
    OpOverloadPacket,
    assert_async,
    enter_inference_mode,
    exit_inference_mode,
    is_functorch_wrapped_tensor,
    native_pad,
    no_python_dispatcher,
)

Function = Callable[..., Any]


def _one_hot(function: Function, tensor: torch.Tensor, num_classes: int = -1) -> Any:
    if is_functorch_wrapped_tensor(tensor):  # vmap checks nothing either
        return function(tensor, num_classes)
    if tensor.dtype != torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    is_known = (tensor >= 0) & (tensor < num_classes) if num_classes != -1 else tensor >= 0
    message = "Class values must be non-negative and smaller than num_classes."
    assert_async(is_known.all(), message)
    return function(tensor, num_classes)


def _dropout(
    function: Function, input: torch.Tensor, p: Any = 0.5, *args: Any, **kwargs: Any
) -> Any:
    """If it has nothing to drop it gives the tensor itself, and if everything it does not draw."""
    given = dict(zip(("training", "inplace"), args, strict=False)) | kwargs
    if not given.get("inplace") and 0 <= p <= 1:
        if not given.get("training", given.get("train", True)) or p == 0:
            return input
        if p == 1:
            return input * input.new_zeros(())
    return function(input, p, *args, **kwargs)


def _pad(function: Function, *args: Any, **kwargs: Any) -> Any:
    """PyTorch would trace circular padding as a series of writes, each a kernel of its own."""
    given = dict(zip(("input", "pad", "mode", "value"), args, strict=False)) | kwargs
    x, widths = given.get("input"), given.get("pad", ())
    is_plain = isinstance(x, FunctionalTensor) and all(type(n) is int and n >= 0 for n in widths)
    if not is_plain or given.get("mode") != "circular" or given.get("value") is not None:
        return function(*args, **kwargs)
    assert x is not None
    if len(widths) not in (2, 4, 6) or x.dim() - len(widths) // 2 not in (1, 2):
        return function(*args, **kwargs)
    axes = [(-1 - at // 2, widths[at], widths[at + 1]) for at in range(0, len(widths), 2)]
    if any(max(before, after, 1) > x.shape[axis] for axis, before, after in axes):
        return function(*args, **kwargs)
    for axis, before, after in axes:
        size, counts = x.shape[axis], [1] * x.dim()
        counts[axis] = 3
        x = x.repeat(counts).narrow(axis, size - before, before + size + after)
    return x.clone(memory_format=torch.contiguous_format)


def _with_eagers_gradient(function: Function, *args: Any, **kwargs: Any) -> Any:
    """PyTorch would differentiate a formula, whose gradient has other infinities and NaNs."""
    with no_python_dispatcher():
        return function(*args, **kwargs)


def _enter_inference_mode(_function: Function, mode: bool) -> bool:
    """AOTAutograd cannot take views in that mode, and `no_grad` computes the same."""
    had_grad = bool(torch.is_grad_enabled())
    torch.set_grad_enabled(not mode)
    return had_grad


def _exit_inference_mode(_function: Function, had_grad: bool) -> None:
    torch.set_grad_enabled(had_grad)


_SUBSTITUTES: dict[object, Function] = {
    enter_inference_mode: _enter_inference_mode,
    exit_inference_mode: _exit_inference_mode,
    torch.nn.functional.one_hot: _one_hot,
    torch.nn.functional.dropout: _dropout,
    torch.dropout: _dropout,
    torch.nn.functional.pad: _pad,
    native_pad: _pad,
    torch.nn.functional.softshrink: _with_eagers_gradient,
}


def substitute_for(target: object) -> Function | None:
    """The substitute, if any. It takes the original function and then that one's arguments."""
    if isinstance(target, OpOverload | OpOverloadPacket):
        name = str(target).split(".")[1] if str(target).startswith("aten.") else ""
        target = getattr(torch.nn.functional, name, name)
    return _SUBSTITUTES.get(target)
