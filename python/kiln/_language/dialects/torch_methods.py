"""PyTorch's methods that compute: conversions, elementwise functions and reductions."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from kiln._base import torch_compat
from kiln._errors import KilnTypeError, KilnValueError
from kiln._language.core import values
from kiln._language.core.dialect import is_array
from kiln._language.core.tensor import Tensor
from kiln._language.core.trace import call_checked
from kiln._language.dialects import operands, torch_overlaps
from kiln._language.dialects.torch_operators import (
    cast,
    compute,
    floating,
    is_half,
    matmul,
    operand,
    promoted,
    refuse_autocast,
    refuse_types,
    store,
    stored_as,
)
from kiln._language.dialects.torch_shapes import dims
from kiln._language.dtypes import (
    DType,
    as_dtype,
    ends_of,
    finfo,
    float8_e4m3fn,
    int64,
    is_float8,
    uint8,
)
from kiln._language.ops import elementwise, indexing, reductions, views

Method = Callable[..., Any]

_CONVERSIONS = {
    "bfloat16": "bfloat16",
    "bool": "bool",
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "int": "int32",
    "long": "int64",
}

# By the name of the method, that of the Array API's function.
BINARY = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "floor_divide": "floor_divide",
    "remainder": "remainder",
    "pow": "pow",
    "matmul": "matmul",
    "maximum": "maximum",
    "minimum": "minimum",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}

# Functions that take integers as the default floating type; autocast leaves the second kind alone.
_WIDENED_BY_AUTOCAST = (
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "reciprocal",
    "rsqrt",
    "erfinv",
)
_FLOATING = (
    *_WIDENED_BY_AUTOCAST,
    *("cos", "erf", "sigmoid", "sin", "sqrt", "tanh", "digamma", "erfc", "i0", "lgamma"),
)


class Extremes(NamedTuple):
    """Passes for what `x.max(dim)` or `x.sort()` returns."""

    values: Any
    indices: Any


@functools.cache
def _extremes_type(name: str) -> type:
    def make(cls: type, items: tuple[object, ...]) -> Any:
        """Rebuilds it, as PyTorch's own type when a call returns real tensors."""
        torch = sys.modules["torch"]
        is_real = isinstance(items[0], torch.Tensor)
        return getattr(torch.return_types, name)(items) if is_real else cls(*items)

    return type(name, (Extremes,), {"_make": classmethod(make)})


def values_and_indices(name: str, x: Tensor, found: Any, indices: Any) -> Any:
    return _extremes_type(name)(*x._dialect.claim((found, indices)))


def _converted(x: Tensor, dtype: object) -> Any:
    return x if dtype is None else cast(x, as_dtype(dtype))


def _to(x: Tensor, *given: Any, dtype: Any = None, device: Any = None, copy: bool = False) -> Any:
    torch = sys.modules["torch"]
    for each in given:
        if isinstance(each, str | torch.device):
            device = each
        else:
            dtype = each.dtype if isinstance(each, Tensor | torch.Tensor) else each
    if device is not None and _device(device) != own_device():
        raise KilnTypeError(
            f"to: a traced tensor cannot move to {device}; pass x.device or nothing"
        )
    result = _converted(x, dtype)
    return x.copy("K") if copy and result is x else result


def _device(*where: object) -> Any:
    torch = sys.modules["torch"]
    with torch_compat.DisableTorchFunction():  # a mode would take it for the function's own call
        return torch.device(*where)


def own_device() -> Any:
    where = ["cpu"] if operands.is_on_cpu() else ["cuda", operands.device()[1]]
    return _device(*where)


def _unary(name: str) -> Method:
    def method(x: Tensor) -> Any:
        if name in _WIDENED_BY_AUTOCAST:
            refuse_autocast(name, x)
        if name not in _FLOATING and x.dtype.kind == "b":
            refuse_types(name, x)
        return elementwise.apply(name, floating(x) if name in _FLOATING else x)

    return method


def _without_halves(name: str) -> Method:
    """PyTorch has it in 16 bits on no device, or only in some versions."""

    def function(x: Tensor) -> Any:
        x = floating(x)
        return refuse_types(name, x) if is_half(x.dtype) else elementwise.apply(name, x)

    return function


def _normal_distribution(x: Tensor) -> Any:
    """PyTorch's steps, which lose the lower tail."""
    erf = elementwise.erf(compute("multiply", x, math.sqrt(0.5)))
    return compute("multiply", compute("add", erf, 1), 0.5)


def _binary(name: str) -> Method:
    return lambda x, other: compute(name, x, other)


def _scaled(name: str) -> Method:
    def method(x: Tensor, other: Any, *, alpha: Any = None) -> Any:
        if alpha is None:
            return compute(name, x, other)
        x, other = promoted(name, x, other)
        if x.dtype.kind != "f" or is_half(x.dtype):
            raise KilnTypeError(f"{name}: alpha= is not supported for {x.dtype}; multiply by it")
        return elementwise.apply(name, x, other * operand(name, alpha))

    return method


def _fitting(name: str, value: Any, dtype: DType) -> Any:
    """PyTorch refuses a number that overflows the type that it fills."""
    value = operand(name, value)
    least, greatest = (finfo(dtype).min, finfo(dtype).max) if dtype.kind == "f" else ends_of(dtype)
    is_checked = dtype.kind != "b" and (type(value) is int or isinstance(value, float))
    if (
        is_checked
        and not least <= value <= greatest
        and (
            dtype.kind != "f" or math.isfinite(value) or (dtype is float8_e4m3fn and value == value)
        )
    ):
        raise KilnValueError(f"{name}: {value!r} cannot be converted to {dtype} without overflow")
    return value


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    bounds = {name: b for name, b in (("maximum", min), ("minimum", max)) if b is not None}
    if not bounds:
        raise KilnValueError("clamp: give min or max")
    x, *limits = promoted("clamp", x, *bounds.values())
    for (name, given), limit in zip(bounds.items(), limits, strict=True):
        if isinstance(_fitting("clamp", given, x.dtype), float) and given != given:
            raise KilnTypeError("clamp: PyTorch may ignore a bound that is NaN; leave it out")
        x = elementwise.apply(name, x, limit)
    return x


def where(condition: Any, input: Any, other: Any) -> Any:
    condition = values.traced("where", condition)
    if not isinstance(condition, Tensor) or condition.dtype not in (as_dtype(bool), uint8):
        refuse_types("where", condition)
    choices = promoted("where", input, other)
    dtype = next(x.dtype for x in choices if isinstance(x, Tensor))
    for given in (input, other):
        _fitting("where", given, dtype)
    return elementwise.where(condition, *choices)


def _filling(name: str, x: Tensor, value: Any) -> Tensor:
    filling = values.tensor(name, stored_as(_fitting(name, value, x.dtype), x.dtype), x.dtype)
    if filling.ndim:
        raise KilnValueError(f"{name}: the value has shape {filling.shape}, not one element")
    return filling


def _masked_fill(x: Tensor, mask: Any, value: Any) -> Any:
    if (mask := values.traced("masked_fill", mask)).dtype.kind != "b":
        refuse_types("masked_fill", mask)
    return elementwise.where(mask, _filling("masked_fill", x, value), x)


def _assigned(x: Tensor, value: Any) -> Tensor:
    torch_overlaps.require_apart("assignment", x, [value])
    indexing.assign(x, stored_as(value, x.dtype))
    return x


def assign(x: Tensor, value: Any) -> None:
    """x[...] = value. Only into a 16-bit float may a number overflow."""
    is_checked = is_float8(x.dtype) or (isinstance(value, float) and not is_half(x.dtype))
    _assigned(x, _fitting("assignment", value, x.dtype) if is_checked else value)


def put(x: Tensor, arrays: Any, value: Any) -> None:
    """x[arrays] = value"""
    if is_float8(x.dtype):
        value = _fitting("assignment", value, x.dtype)
    indexing.set_item(x, arrays, stored_as(value, x.dtype))


def _round(x: Tensor, decimals: int = 0) -> Any:
    if x.dtype.kind == "b" or (decimals and (x.dtype.kind != "f" or is_half(x.dtype))):
        refuse_types("round", x)
    return x.round(decimals) if decimals else elementwise.round(x)


def _sign(x: Tensor) -> Any:
    return x.copy() if x.dtype.kind == "b" else elementwise.where(x == x, elementwise.sign(x), 0)


def _accumulation(name: str) -> Method:
    def method(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        refuse_autocast(name, x)
        if not isinstance(keepdim, int):  # NumPy's order of parameters
            keepdim, dtype = False, keepdim
        to = dtype or (x.dtype if x.dtype.kind == "f" else int64)
        return getattr(x, name)(dims(name, x, dim), dtype=to, keepdims=keepdim)

    return method


def _scan(name: str) -> Method:
    def method(x: Tensor, dim: Any = None, *, dtype: Any = None) -> Any:
        refuse_autocast(name, x)
        to = dtype or (x.dtype if x.dtype.kind == "f" else int64)
        dims(name, x, dim)  # which checks it
        return getattr(x, name)(dim, to) if x.ndim else elementwise.astype(x, to)

    return method


def _floats(name: str, x: Tensor, dtype: Any = None) -> Any:
    x = _converted(x, dtype)
    return x if x.dtype.kind == "f" else refuse_types(name, x)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _floats("mean", x, dtype).mean(dims("mean", x, dim), keepdims=keepdim)


def _spread(name: str) -> Method:
    def method(
        x: Tensor,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        lost = int(unbiased) if correction is None else correction
        return getattr(_floats(name, x), name)(dims(name, x, dim), ddof=lost, keepdims=keepdim)

    return method


def _reduction(name: str) -> Method:
    return lambda x, dim=None, keepdim=False: getattr(x, name)(dims(name, x, dim), keepdims=keepdim)


def _position(name: str) -> Method:
    return lambda x, dim=None, keepdim=False: (
        refuse_types(name, x) if x.dtype.kind == "b" else _reduction(name)(x, dim, keepdim)
    )


def _truth(name: str) -> Method:
    def method(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        axes = () if dim is not None and not values.listed(dim) else dims(name, x, dim)
        result = getattr(x, name)(axes, keepdims=keepdim)
        return _converted(result, uint8 if x.dtype is uint8 else None)

    return method


def _extreme(name: str) -> Method:
    def method(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        if is_array(dim):
            return compute(f"{name}imum", x, dim)
        found = _reduction(name)(x, dim, keepdim)
        if dim is None or values.is_listed(dim):
            return found
        return values_and_indices(name, x, found, _reduction(f"arg{name}")(x, dim, keepdim))

    return method


def _normalised(function: Method) -> Method:
    def method(x: Tensor, dim: int, dtype: Any = None) -> Any:
        name = function.__name__
        refuse_autocast(name, x)
        return function(_floats(name, x, dtype), dims(name, x, values.integer(name, dim, "dim")))

    return method


def _logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    refuse_autocast("logsumexp", x)
    return reductions.logsumexp(floating(x), dims("logsumexp", x, dim), keepdims=keepdim)


def _norm(x: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False) -> Any:
    refuse_autocast("norm", x)
    if p not in ("fro", 1, 2):
        raise KilnTypeError(f"norm: p={p!r} is not supported on traced tensors, only 1 and 2")
    wide = _converted(_floats("norm", x), "float32" if is_half(x.dtype) else None)
    total = _reduction("sum")(abs(wide) if p == 1 else wide * wide, dim, keepdim)
    return _converted(total if p == 1 else elementwise.sqrt(total), x.dtype)


def _product(name: str, rank: int) -> Method:
    def method(x: Tensor, other: Any) -> Any:
        other = values.tensor(name, other)
        if x.ndim != rank or other.ndim != rank:
            raise KilnValueError(f"{name}: PyTorch takes two tensors of rank {rank}; write x @ y")
        if rank == 3:
            views.require_equal(x.shape[0], other.shape[0], f"{name}: the batches differ")
        return matmul(x, other, is_autocast=rank > 1)

    return method


def _trace(x: Tensor) -> Any:
    if x.ndim != 2:
        raise KilnValueError(f"trace: shape {x.shape} is not a matrix's")
    return _accumulation("sum")(x.diagonal())


def _in_place(name: str, method: Method) -> Method:
    def update(x: Tensor, *args: Any, **options: Any) -> Tensor:
        result = call_checked(name, method, x, *args, **options)
        torch_overlaps.require_apart(name, x, [*args, *options.values()])
        return store(name, x, result)

    return update


METHODS: dict[str, Method] = {
    **{name: functools.partial(_converted, dtype=to) for name, to in _CONVERSIONS.items()},
    **{name: _binary(function) for name, function in BINARY.items()},
    **{name: _unary(name) for name in (*_FLOATING, "abs", "ceil", "floor", "relu", "trunc")},
    **{name: functools.partial(elementwise.apply, name) for name in ("isfinite", "isinf", "isnan")},
    **{name: _accumulation(name) for name in ("sum", "prod")},
    **{name: _scan(name) for name in ("cumsum", "cumprod")},
    **{name: _spread(name) for name in ("var", "std")},
    **{name: _truth(name) for name in ("all", "any")},
    **{name: _extreme(name) for name in ("max", "min")},
    **{f"a{name}": _reduction(name) for name in ("max", "min")},
    **{name: _position(name) for name in ("argmax", "argmin")},
    **{name: _product(name, rank) for name, rank in (("dot", 1), ("mm", 2), ("bmm", 3))},
    "add": _scaled("add"),
    "clamp": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "clamp_min": lambda x, min: _clamp(x, min),
    "clip": _clamp,
    "conj": lambda x: x,
    "copy_": lambda x, src: _assigned(x, operand("copy_", src)),
    "fill_": lambda x, value: _assigned(x, _filling("fill_", x, value)),
    "log_softmax": _normalised(reductions.log_softmax),
    "logsumexp": _logsumexp,
    "masked_fill": _masked_fill,
    "mean": _mean,
    "neg": lambda x: compute("negative", x),
    "norm": _norm,
    "round": _round,
    "sign": _sign,
    "softmax": _normalised(reductions.softmax),
    "square": lambda x: compute("pow", x, 2),
    "sub": _scaled("subtract"),
    "to": _to,
    "trace": _trace,
    "type_as": lambda x, other: _converted(x, other.dtype),
    "where": lambda x, condition, other: where(condition, x, other),
    "zero_": lambda x: _assigned(x, False),
}
METHODS |= {
    f"{name}_": _in_place(f"{name}_", METHODS[name])
    for name in ("add", "sub", "mul", "div", "pow", "clamp", "masked_fill", "neg", "relu", "sqrt")
}

# The functions of torch.special.
SPECIAL: dict[str, Method] = {
    **{
        name: METHODS[name] for name in ("digamma", "erf", "erfc", "erfinv", "expm1", "i0", "log1p")
    },
    **{name: _without_halves(name) for name in ("erfcx", "i0e", "i1", "i1e", "log_ndtr", "ndtri")},
    "expit": METHODS["sigmoid"],
    "gammaln": METHODS["lgamma"],
    "ndtr": _normal_distribution,
    "psi": METHODS["digamma"],
}
