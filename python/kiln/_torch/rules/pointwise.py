"""Rules for functions of corresponding elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from kiln._base.torch_compat import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from kiln._torch.fx.values import (
    DTYPES,
    HALVES,
    HostScalar,
    Number,
    Operand,
    Tensor,
    holds,
    is_rounded,
)
from kiln._torch.rules.table import MEAN, Lowering, require, rule, working_type

# Each table maps ATen's names to Kiln's.

# Operands are converted to the result's type.
_ON_ANY_TYPE = {
    "abs": "abs",
    "bitwise_and __and__": "bitwise_and",
    "bitwise_not": "bitwise_invert",
    "bitwise_or __or__": "bitwise_or",
    "bitwise_xor __xor__": "bitwise_xor",
    "minimum min.other": "minimum",
    "maximum max.other": "maximum",
    "fmax": "fmax",
    "fmin": "fmin",
    "round.default": "round",
    **{name: name for name in ("ceil", "floor", "relu", "trunc")},
}
_ON_NUMBERS = {
    "bitwise_left_shift __lshift__": "bitwise_left_shift",
    "bitwise_right_shift __rshift__": "bitwise_right_shift",
    "neg": "negative",
    **{name: name for name in ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh")},
    **{name: name for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "erf", "sigmoid")},
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log10", "log1p", "log2")},
    **{name: name for name in ("copysign", "hypot", "logaddexp", "nextafter")},
    **{name: name for name in ("reciprocal", "rsqrt", "silu", "sqrt")},
    **{name: name for name in ("digamma", "erfc", "erfinv", "lgamma")},
    **{f"special_{name}": name for name in ("erfcx", "i0e", "i1e", "log_ndtr", "ndtri")},
    "i0 special_modified_bessel_i0": "i0",
    "special_i1 special_modified_bessel_i1": "i1",
}
# Operands are converted to their common type.
_TESTS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    **{name: name for name in ("isinf", "isnan", "signbit")},
}
_LOGICAL = {name: name for name in ("logical_and", "logical_not", "logical_or", "logical_xor")}


def _common_type(*values: object) -> torch.dtype:
    examples = [
        x.fake if isinstance(x, Tensor) else x.kind() if isinstance(x, Number) else x
        for x in values
    ]
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return elementwise_dtypes(*examples, type_promotion_kind=kind)[1]


def _on_any_type(name: str, to: Lowering, *values: object) -> int:
    return to.apply_as(to.dtype, name, *values)


def _on_numbers(name: str, to: Lowering, *values: object) -> int:
    require(to.dtype != torch.bool, "bools")
    return to.apply_as(to.dtype, name, *values)


def _test(name: str, to: Lowering, *values: object) -> int:
    dtype = _common_type(*values)
    require(not dtype.is_complex, "a complex scalar")
    return to.apply(name, *(to.operand(x, dtype, wraps=isinstance(x, Number)) for x in values))


def _logical(name: str, to: Lowering, *values: object) -> int:
    return to.apply_as(torch.bool, name, *values)


def _register(table: dict[str, str], lower: Callable[..., int]) -> None:
    for names, name in table.items():
        rule(names)(functools.partial(lower, name))


_register(_ON_ANY_TYPE, _on_any_type)
_register(_ON_NUMBERS, _on_numbers)
_register(_TESTS, _test)
_register(_LOGICAL, _logical)


def _is_scalar(value: object) -> bool:
    return not isinstance(value, Tensor) or (value.rank == 0 and value.fake.is_cpu)


def _is_one(value: object) -> bool:
    return isinstance(value, int | float) and value == 1


def _arithmetic(to: Lowering, *values: object, whole_on_cpu: int | None = None) -> list[Operand]:
    """The operands as eager computes with them: in float32, if a scalar meets a 16-bit tensor.

    On a GPU no scalar is rounded to 16 bits first. On the CPU all are, but that at `whole_on_cpu`.
    """
    if to.dtype not in HALVES or not any(map(_is_scalar, values)):
        return [to.operand(value, to.dtype, wraps=at < 2) for at, value in enumerate(values)]
    return [
        to.operand(value, torch.float32, wraps=place < 2)
        if _is_scalar(value) and (place == whole_on_cpu or not to.first.is_cpu)
        else to.cast(to.operand(value, to.dtype, wraps=place < 2), torch.float32)
        for place, value in enumerate(values)
    ]


def _scaled_sum(to: Lowering, name: str, a: object, b: object, alpha: object) -> int:
    require(name == "add" or to.dtype != torch.bool, "bools")
    if _is_one(alpha):
        return to.apply(name, *_arithmetic(to, a, b))
    left, right, factor = _arithmetic(to, a, b, alpha)
    return to.apply(name, left, to.apply("multiply", right, factor))


@rule("add.Tensor add.Scalar")
def _add(to: Lowering, a: object, b: object, alpha: object = 1) -> int:
    return _scaled_sum(to, "add", a, b, alpha)


@rule("sub.Tensor sub.Scalar")
def _subtract(to: Lowering, a: object, b: object, alpha: object = 1) -> int:
    return _scaled_sum(to, "subtract", a, b, alpha)


@rule("rsub")
def _subtract_from(to: Lowering, a: object, b: object, alpha: object = 1) -> int:
    return _scaled_sum(to, "subtract", b, a, alpha)


@rule("mul.Tensor mul.Scalar")
def _multiply(to: Lowering, a: object, b: object) -> int:
    return to.apply("multiply", *_arithmetic(to, a, b, whole_on_cpu=1))


def _check_divisor(to: Lowering, divisor: object) -> None:
    """For an integer 0, eager raises on the CPU. On a GPU it gives what the hardware happens to."""
    if to.dtype.is_floating_point:
        return
    if isinstance(divisor, Tensor):
        require(to.first.is_cpu, "an integer divisor that may be 0")
        nonzero = to.apply_as(to.dtype, "not_equal", divisor, 0)
        # Nothing is divided if the result is empty.
        everywhere = to.builder.filled("divide", to.shape, "bool", nonzero)
        to.builder.check(everywhere, "runtime", "ZeroDivisionError")
    elif isinstance(divisor, Number):
        require(not divisor.measured, "an integer divisor that may be 0")
        value = to.builder.cast(to.scalar(divisor, to.dtype), "index")
        to.assume(to.builder.compute("not_equal", [value, 0]), "a divisor other than 0")
    else:
        require(
            isinstance(divisor, int) and holds(to.dtype, divisor) and divisor != 0, "its divisor"
        )


def _remainder(name: str, to: Lowering, a: object, b: object) -> int:
    require(to.dtype != torch.bool, "bools")
    _check_divisor(to, b)
    return to.apply_as(to.dtype, name, a, b)


_register({"fmod": "fmod", "remainder": "remainder"}, _remainder)


@rule("div true_divide")
def _divide(to: Lowering, a: object, b: object, rounding_mode: str | None = None) -> int:
    require(to.dtype != torch.bool, "bools")
    require(rounding_mode != "floor" or to.dtype not in HALVES, "eager rounds at each of its steps")
    _check_divisor(to, b)
    if rounding_mode is None or _is_scalar(b):
        left, right = _arithmetic(to, a, b, whole_on_cpu=1)
    else:  # eager rounds the quotient to the type, before it truncates
        left, right = (to.operand(value, to.dtype, wraps=True) for value in (a, b))
    if rounding_mode == "floor":
        return to.apply("floor_divide", left, right)
    if not to.dtype.is_floating_point:
        return to.apply("trunc_divide", left, right)
    if _is_scalar(b) and not to.first.is_cpu:  # as eager does there
        divisor = right if rounding_mode else to.operand(b, torch.float64, wraps=True)
        inverse = to.cast(to.apply("reciprocal", divisor), working_type(to.dtype))
        quotient = to.apply("multiply", left, inverse)
    else:
        quotient = to.apply("divide", left, right)
    return quotient if rounding_mode is None else to.apply("trunc", quotient)


@rule("floor_divide")
def _floor_divide(to: Lowering, a: object, b: object) -> int:
    return _divide(to, a, b, "floor")


@rule("pow")
def _power(to: Lowering, base: object, exponent: object) -> int:
    require(to.dtype != torch.bool, "bools")
    if isinstance(exponent, Number) and not to.dtype.is_floating_point and exponent.kind is int:
        require(not exponent.measured, "an exponent that may be negative")
        to.assume(to.builder.compute("less_equal", [0, exponent.scalar]), "no negative exponent")
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        # Eager takes a root, which differs from the power at -inf and -0, except in this case.
        if to.dtype != torch.float16 or not to.first.is_cpu:
            return to.apply_as(to.dtype, "sqrt" if exponent > 0 else "rsqrt", base)
        x = to.operand(base, to.dtype)
        magnitude = to.apply("abs", x)
        is_zero = to.apply("equal", x, to.scalar(0, to.dtype))
        has_no_sign = to.apply("logical_or", is_zero, to.apply("isinf", x))
        unsigned = to.builder.where(has_no_sign, magnitude, x)
        return to.apply("sqrt" if exponent > 0 else "rsqrt", unsigned)
    return to.apply_as(to.dtype, "pow", base, exponent)


@rule("round.decimals")
def _round(to: Lowering, x: Tensor, *, decimals: int) -> int:
    is_moderate = isinstance(decimals, int) and abs(decimals) <= 22  # so the power is exact
    require(to.dtype.is_floating_point and is_moderate, "its decimals")
    dtype = working_type(to.dtype) if to.first.is_cpu else to.dtype  # as in eager
    scale = to.scalar(10.0 ** abs(decimals), dtype)
    there, back = ("divide", "multiply") if decimals < 0 else ("multiply", "divide")
    return to.apply(back, to.apply("round", to.apply(there, to.tensor(x, dtype), scale)), scale)


@rule("frexp.Tensor")
def _split_exponent(to: Lowering, x: Tensor) -> list[int]:
    wide = working_type(x.dtype)
    whole, places, bias = (
        (torch.int64, 52, 1023) if wide == torch.float64 else (torch.int32, 23, 127)
    )
    value, where = to.tensor(x, wide), to.builder.where

    def on_bits(name: str, bits: int, number: int) -> int:
        return to.apply(name, bits, to.scalar(number, whole))

    is_tiny = to.apply("less", to.apply("abs", value), to.scalar(1.0, wide))
    normal = where(is_tiny, to.apply("multiply", value, to.scalar(2.0**places, wide)), value)
    bits = to.builder.reinterpret(normal, DTYPES[whole])
    field = on_bits("bitwise_and", on_bits("bitwise_right_shift", bits, places), 2 * bias + 1)
    exponent = on_bits("subtract", field, bias - 1)
    fraction = to.apply("subtract", bits, on_bits("bitwise_left_shift", exponent, places))
    exponent = where(is_tiny, on_bits("subtract", exponent, places), exponent)
    splits = to.apply("logical_and", to.apply("isfinite", value), to.cast(value, torch.bool))
    return [
        where(splits, to.builder.reinterpret(fraction, DTYPES[wide]), value),
        where(splits, exponent, to.scalar(0, whole)),
    ]


@rule("binary_cross_entropy.default")
def _binary_cross_entropy(
    to: Lowering, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> int:
    is_matched = all(each is None or each.dtype == to.dtype for each in (x, target, weight))
    require(is_matched and x.rank == target.rank, "operands that differ in type or rank")
    require(weight is None or weight.rank <= x.rank, "weights of a higher rank")
    for pair in zip(to.shape_of(x), to.shape_of(target), strict=True):
        to.assume(to.builder.compute("equal", pair), "an input and a target of one shape")
    wide = working_type(to.dtype)
    zero, one, least = (to.scalar(number, wide) for number in (0, 1, -100))
    p, t = to.tensor(x, wide), to.tensor(target, wide)
    for name, each in (("input", p), ("target", t)):
        sides = to.apply("less_equal", zero, each), to.apply("less_equal", each, one)
        message = f"all elements of {name} should be between 0 and 1"
        to.builder.check(to.apply("logical_and", *sides), "runtime", message)
    logs = to.apply("log1p", to.apply("negative", p)), to.apply("log", p)
    missed, hit = (to.apply("maximum", log, least) for log in logs)
    missed = to.apply("multiply", to.apply("subtract", t, one), missed)
    loss = to.apply("subtract", missed, to.apply("multiply", t, hit))
    if weight is not None:
        loss = to.apply("multiply", loss, to.tensor(weight, wide))
    if not reduction:
        return loss
    return to.builder.reduce("mean" if reduction == MEAN else "sum", loss, range(x.rank), False)


@rule("sign sgn")
def _sign(to: Lowering, x: Tensor) -> int:
    """Unlike Kiln's, it is 0 for NaN."""
    if x.dtype == torch.bool:
        return x.id
    above, below = (to.apply_as(x.dtype, name, x, 0) for name in ("greater", "less"))
    return to.apply("subtract", to.cast(above, x.dtype), to.cast(below, x.dtype))


@rule("clamp")
def _clamp(to: Lowering, x: Tensor, low: object, high: object) -> int:
    # By its version and device, eager gives NaN or ignores such a bound.
    require(not any(isinstance(b, float) and math.isnan(b) for b in (low, high)), "a bound of NaN")
    result = to.tensor(x, to.dtype)
    for name, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            result = to.apply(name, result, to.operand(bound, to.dtype))
    return result


@rule("clamp_min")
def _clamp_from_below(to: Lowering, x: Tensor, low: object) -> int:
    return _clamp(to, x, low, None)


@rule("clamp_max")
def _clamp_from_above(to: Lowering, x: Tensor, high: object) -> int:
    return _clamp(to, x, None, high)


@rule("where.self")
def _where(to: Lowering, condition: Tensor, a: object, b: object) -> int:
    return to.builder.where(condition.id, to.operand(a, to.dtype), to.operand(b, to.dtype))


@rule("masked_fill")
def _masked_fill(to: Lowering, x: Tensor, mask: Tensor, value: object) -> int:
    if isinstance(value, Tensor):  # eager takes its item, and refuses one that does not fit
        require(torch.promote_types(value.dtype, x.dtype) == x.dtype, "a value of a wider type")
    return _where(to, mask, value, x)


@rule("threshold_backward")
def _threshold_gradient(to: Lowering, gradient: Tensor, x: Tensor, threshold: object) -> int:
    require(not is_rounded(x.dtype, threshold), "a threshold that only some devices round")
    cut = to.apply_as(x.dtype, "less_equal", x, threshold)
    return to.builder.where(cut, to.scalar(0, to.dtype), to.tensor(gradient, to.dtype))


@rule("_assert_async")
def _assert(to: Lowering, condition: Tensor, message: str | None = None) -> list[int]:
    require(not isinstance(condition, HostScalar), "a condition on the CPU")
    text = message or "Expected Tensor with single nonzero value, but got zero"
    to.builder.check(to.builder.astype(condition.id, "bool"), "runtime", text)
    return []


@rule("_to_copy clone lift_fresh_copy prims::convert_element_type prims::copy_strided")
def _convert(to: Lowering, x: Tensor, *_: object, **options: object) -> int:
    require(not options.get("pin_memory"), "pinned memory")
    return to.cast(x.id, to.dtype)


@rule("copy.default")
def _copy(to: Lowering, _like: Tensor, source: object, _non_blocking: bool) -> int:
    return to.cast(to.operand(source, to.dtype, wraps=True), to.dtype)
