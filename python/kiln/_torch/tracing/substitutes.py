"""Functions that PyTorch reads otherwise for a traced tensor, with what they mean in eager."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
from kiln._torch.as_is import UntraceableError
from kiln._torch.tracing import product_gradients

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


def _bilinear(function: Function, *args: Any, **kwargs: Any) -> Any:
    """On a CPU, autocast narrows the products inside eager's kernel, which no trace shows."""
    result = function(*args, **kwargs)
    if result.is_cpu and result.dtype != torch.float64 and torch.is_autocast_enabled("cpu"):
        raise UntraceableError("it calls bilinear under autocast on the CPU")
    return result


def _wraps_once(x: Any, widths: Sequence[object]) -> bool:
    """Whether these are widths that eager takes for circular padding, and none is negative."""
    if not isinstance(x, FunctionalTensor) or len(widths) not in (2, 4, 6):
        return False
    return x.dim() - len(widths) // 2 in (1, 2) and all(
        type(width) is int and width >= 0 and max(width, 1) <= x.shape[-1 - at // 2]
        for at, width in enumerate(widths)
    )


def _pad(function: Function, *args: Any, **kwargs: Any) -> Any:
    """PyTorch would trace circular padding as a series of writes, each a kernel of its own."""
    given = dict(zip(("input", "pad", "mode", "value"), args, strict=False)) | kwargs
    is_circular = given.get("mode") == "circular" and given.get("value") is None
    if not is_circular or not _wraps_once(given.get("input"), given["pad"]):
        return function(*args, **kwargs)
    x, widths = given["input"], given["pad"]
    for at in range(0, len(widths), 2):
        axis, (before, after) = -1 - at // 2, widths[at : at + 2]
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
    torch.bilinear: _bilinear,
    torch.nn.functional.pad: _pad,
    native_pad: _pad,
    torch.nn.functional.softshrink: _with_eagers_gradient,
    torch.prod: product_gradients.prod,
    "prod": product_gradients.prod,
    torch.cumprod: product_gradients.cumprod,
    "cumprod": product_gradients.cumprod,
}


def substitute_for(target: object) -> Function | None:
    """The substitute, if any. It takes the original function and then that one's arguments."""
    if isinstance(target, OpOverload | OpOverloadPacket):
        name = str(target).split(".")[1] if str(target).startswith("aten.") else ""
        target = getattr(torch.nn.functional, name, name)
    return _SUBSTITUTES.get(target)
