"""Eager's gradients of `prod` and `cumprod`.

Eager chooses a formula by whether the input holds a zero. A trace always gets the one for zeros,
which overflows elsewhere and has other NaNs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kiln._base.torch_compat import is_functorch_wrapped_tensor


@torch.library.custom_op("kiln::cumprod_gradient", mutates_args=())  # type: ignore[untyped-decorator]
def _cumprod_gradient(seed: Tensor, x: Tensor, result: Tensor, dim: int) -> Tensor:
    """No trace looks inside this, so ATen sees the values."""
    return x.new_empty(x.shape).copy_(torch.ops.aten.cumprod_backward(seed, x, dim, result))


@_cumprod_gradient.register_fake  # type: ignore[untyped-decorator]
def _like_input(seed: Tensor, x: Tensor, result: Tensor, dim: int) -> Tensor:
    return x.new_empty(x.shape)


def _product_before(x: Tensor, dim: int) -> Tensor:
    ones = torch.ones_like(x.narrow(dim, 0, 1))
    return torch.cat([ones, x], dim).narrow(dim, 0, x.shape[dim]).cumprod(dim)


def _prod_gradient(seed: Tensor, x: Tensor, result: Tensor, dim: int | None) -> Tensor:
    terms, axis = (x.flatten(), 0) if dim is None else (x, dim)
    if result.dim() < terms.dim():
        seed, result = seed.unsqueeze(axis), result.unsqueeze(axis)
    others = _product_before(terms, axis) * _product_before(terms.flip(axis), axis).flip(axis)
    zeros = (x == 0).sum()
    gradient = seed * torch.where(zeros == 0, result / terms, others)
    return gradient.masked_fill(zeros > 1, 0).view(x.shape) if dim is None else gradient


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, run: Callable[[Tensor], Tensor], gradient: Any, dim: int | None
    ) -> Tensor:
        result = run(x)
        ctx.save_for_backward(x, result)
        ctx.gradient, ctx.dim = gradient, dim
        return result

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor, None, None, None]:
        x, result = ctx.saved_tensors
        return ctx.gradient(seed, x.to(result.dtype), result, ctx.dim), None, None, None


def _substitute(gradient: Any) -> Callable[..., Any]:
    def call(function: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
        def run(x: Tensor) -> Any:
            return function(x, *args, **kwargs)

        is_real = input.is_floating_point() and not is_functorch_wrapped_tensor(input)
        has_gradient = input.requires_grad and torch.is_grad_enabled()
        if not (is_real and has_gradient) or input.dim() == 0 or 0 in input.shape:
            return run(input)
        dim = args[0] if args else kwargs.get("dim", kwargs.get("axis"))
        return _Product.apply(input, run, gradient, dim)

    return call


prod = _substitute(_prod_gradient)
cumprod = _substitute(_cumprod_gradient)
