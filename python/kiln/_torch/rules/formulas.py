"""Operations that Kiln rewrites with others of PyTorch's, where PyTorch has no formula that fits.

Each returns NotImplemented for the arguments that it leaves to ATen.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kiln._base.torch_compat import OpOverload
from kiln._torch.fx.symbols import hint_of
from kiln._torch.rules.table import MEAN, overloads, working_type

# The Bernoulli numbers B(2), B(4) and so on: enough for float64, from an argument of 10.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
_SERIES_FROM = 10
# The rounding error grows with the order.
_HIGHEST_POLYGAMMA = 6
_EULER_GAMMA = 0.5772156649015329
# On longer rows, pdist is faster in ATen than with gathers.
_LONGEST_PAIRED_ROW = 16
_WITHOUT_PRODUCT = 2  # among the modes of cdist
# Eager takes a product of three tensors one slice at a time, which is slow but needs no memory.
# Kiln holds the product of the first two, up to this many elements.
_LARGEST_PARTIAL_PRODUCT = 1 << 24
# Up to so many multiplications, a kernel is done before a call of the library would be.
_MOST_FUSED_PRODUCTS = 1 << 14


def _polynomial(x: torch.Tensor, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _trigamma(x: torch.Tensor) -> Any:
    """With eager's few terms, which are good to 10^-9, and its finite values at the poles."""
    is_reflected = x < 0.5
    a = torch.where(is_reflected, 1 - x, x)
    total = torch.where(is_reflected, -(math.pi**2) / (x * math.pi).sin().square(), 0)
    for _ in range(6):
        total, a = total + a.square().reciprocal(), a + 1
    inverse = a.reciprocal()
    series = _polynomial(inverse.square(), [1, *_BERNOULLI[:3]]) + inverse * 0.5
    total = total + series * inverse
    return torch.where(is_reflected, -total, total)


def _hurwitz_zeta(power: int, q: torch.Tensor) -> Any:
    """The sum of (q + k)^-power over all k >= 0, for q > 0, by Euler and Maclaurin's formula."""

    def raised(x: torch.Tensor, exponent: int) -> Any:
        return x**exponent if exponent <= 4 else x**4 * x ** (exponent - 4)

    inverse = (q + _SERIES_FROM).reciprocal()
    weights = [
        number * math.comb(power + 2 * k - 2, 2 * k - 1) / (2 * k)
        for k, number in enumerate(_BERNOULLI, 1)
    ]
    series = _polynomial(inverse.square(), [1 / (power - 1), *weights]) + inverse * 0.5
    total = series * raised(inverse, power - 1)
    for k in reversed(range(_SERIES_FROM)):
        total = total + raised((q + k).reciprocal(), power)
    return total


def _cotangent_derivative(order: int, x: torch.Tensor) -> Any:
    """Of pi cot(pi x). Each derivative of the cotangent c is a polynomial in it."""
    terms = [0.0, math.pi]
    for _ in range(order):
        slopes = [-math.pi * k * term for k, term in enumerate(terms)][1:]
        terms = [a + b for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    # The angle is taken from the nearest pole or zero, so that rounding it does no harm.
    rest = x - x.round()
    is_near_pole = rest.abs() < 0.25
    tangent = (torch.where(is_near_pole, rest, rest.sign() * 0.5 - rest) * math.pi).tan()
    c = torch.where(is_near_pole, tangent.reciprocal(), tangent)
    even = _polynomial(c.square(), terms[1 - order % 2 :: 2])
    return even if order % 2 else even * c


def _higher_polygamma(order: int, x: torch.Tensor) -> Any:
    sign, is_reflected = (1 if order % 2 else -1), x <= 0
    size = _hurwitz_zeta(order + 1, torch.where(is_reflected, 1 - x, x)) * math.factorial(order)
    reflected = torch.where(
        x == x.floor(), sign * math.inf, -size - _cotangent_derivative(order, x)
    )
    # Eager gives NaN for infinity.
    return torch.where(is_reflected, reflected, torch.where(x.isinf(), math.nan, size * sign))


def _polygamma(order: Any, x: torch.Tensor) -> Any:
    if type(order) is not int or not 0 <= order <= _HIGHEST_POLYGAMMA:
        return NotImplemented
    if order == 0:
        return x.digamma()
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    wide = x.to(dtype).to(working_type(dtype))
    return (_trigamma(wide) if order == 1 else _higher_polygamma(order, wide)).to(dtype)


def _multivariate_lgamma(x: torch.Tensor, count: Any) -> Any:
    if type(count) is not int or count < 1 or not x.is_floating_point():
        return NotImplemented
    steps = torch.arange(0.5 - count / 2, 0.5, 0.5, dtype=x.dtype, device=x.device)
    return (steps + x.unsqueeze(-1)).lgamma().sum(-1) + count * (count - 1) * math.log(math.pi) / 4


def _spherical_bessel(x: torch.Tensor) -> Any:
    if x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    return torch.where(x.isinf(), 0, torch.where(x == 0, 1, x.sin() / x))


def _bessel_k_near_zero(order: int, x: torch.Tensor) -> Any:
    """The power series, for x <= 1."""
    count = 10 if x.dtype == torch.float64 else 6
    harmonic = [sum(1 / j for j in range(1, k + 1)) - _EULER_GAMMA for k in range(count + 1)]
    plain = [1 / (4**k * math.factorial(k) * math.factorial(k + order)) for k in range(count)]
    weighted = [term * (harmonic[k] + harmonic[k + order]) / 2 for k, term in enumerate(plain)]
    square, log = x.square(), x.log() - math.log(2)
    total = _polynomial(square, weighted) - log * _polynomial(square, plain)
    return x.reciprocal() - total * x * 0.5 if order else total


def _scaled_bessel_k_beyond(order: int, x: torch.Tensor) -> Any:
    """For x >= 1: the integral of exp(-t^2) (1 + t^2 / x)^order / sqrt(2 x + t^2) over all t.

    The trapezoid rule converges on it exponentially.
    """
    step, count = (0.21875, 28) if x.dtype == torch.float64 else (0.4375, 10)
    inverse = x.reciprocal()
    total: Any = 0
    for k in reversed(range(count)):
        square = (k * step) ** 2
        term = (x + square / 2).rsqrt() * (math.exp(-square) * step * math.sqrt(2 if k else 0.5))
        total = total + (term * (inverse * square + 1) if order else term)
    return total


def _bessel_k(order: int, is_scaled: bool, x: torch.Tensor) -> Any:
    """The modified Bessel function of the second kind, times exp(x) if it is scaled."""
    if x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    near, beyond = _bessel_k_near_zero(order, x), _scaled_bessel_k_beyond(order, x)
    near, beyond = (near * x.exp(), beyond) if is_scaled else (near, beyond * x.neg().exp())
    return torch.where(x == 0, math.inf, torch.where(x <= 1, near, beyond))


def _distances(a: torch.Tensor, b: torch.Tensor, power: float) -> Any:
    """Along the last axis."""
    gaps = (a - b).abs()
    if power == math.inf:  # eager passes over a NaN
        return torch.where(gaps.isnan(), 0, gaps).amax(-1)
    if power == 0:
        return gaps.ceil().clamp(max=1).sum(-1)
    return (gaps**power).sum(-1) ** (1 / power)


def _has_distances(x: torch.Tensor, power: Any) -> bool:
    # What a NaN adds to a count of differences on a GPU depends on PyTorch's version.
    is_number = isinstance(power, int | float) and (power > 0 or (power == 0 and x.is_cpu))
    return is_number and x.dtype in (torch.float32, torch.float64) and x.dim() > 1 and x.numel() > 0


def _distances_between(a: torch.Tensor, b: torch.Tensor, power: Any, mode: int | None) -> Any:
    if not (_has_distances(a, power) and _has_distances(b, power)) or a.dtype != b.dtype:
        return NotImplemented
    # Unless told otherwise, eager may take Euclidean distances from a matrix product.
    if a.shape[-1] != b.shape[-1] or (power == 2 and mode != _WITHOUT_PRODUCT):
        return NotImplemented
    return _distances(a.unsqueeze(-2), b.unsqueeze(-3), power).contiguous()


def _distances_within(x: torch.Tensor, power: Any = 2) -> Any:
    if not _has_distances(x, power) or x.dim() != 2 or not x.is_contiguous():
        return NotImplemented
    if (hint_of(x.shape[1]) or 0) > _LONGEST_PAIRED_ROW:
        return NotImplemented
    # Counted from the end, the pairs of each row start at a triangular number.
    rows = x.shape[0]
    left = torch.arange(rows * (rows - 1) // 2, device=x.device).flip(0)
    row = ((left.double() * 8 + 1).sqrt() * 0.5 - 0.5).long()
    return _distances(x[rows - 2 - row], x[rows - 1 - left + row * (row + 1) // 2], power)


def _angle(x: torch.Tensor) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


def _times_power_of_two(x: torch.Tensor, exponent: torch.Tensor) -> Any:
    """Whether integer powers may overflow on their own depends on PyTorch's version."""
    is_plain = x.is_floating_point() and exponent.dtype == x.dtype and exponent.device == x.device
    return x * 2.0**exponent if is_plain else NotImplemented


def _multi_margin_loss(
    scores: torch.Tensor,
    target: torch.Tensor,
    power: Any = 1,
    margin: Any = 1,
    weight: torch.Tensor | None = None,
    reduction: int = MEAN,
) -> Any:
    is_matched = target.dtype == torch.int64 and (weight is None or weight.dtype == scores.dtype)
    if scores.dtype not in (torch.float32, torch.float64) or not is_matched or power not in (1, 2):
        return NotImplemented
    rows, classes = torch.atleast_2d(scores), target.reshape(-1, 1)
    if target.dim() > 1 or classes.shape[0] != rows.shape[0] or rows.dim() > 2 or not rows.numel():
        return NotImplemented
    if weight is not None and weight.shape != rows.shape[1:]:
        return NotImplemented
    excess = margin - rows.gather(1, classes) + rows
    counts = (excess > 0) & (torch.arange(rows.shape[1], device=rows.device) != classes)
    terms = excess if power == 1 else excess.square()
    if weight is not None:
        terms = terms * weight.gather(0, classes[:, 0])[:, None]
    losses = torch.where(counts, terms, 0).mean(1)
    return (
        losses.mean()
        if reduction == MEAN
        else losses.sum()
        if reduction
        else losses.view_as(target)
    )


def _renormed_rows(table: torch.Tensor, indices: torch.Tensor, most: Any, power: Any) -> Any:
    """For `embedding` with `max_norm`. Equal indices write equal rows."""
    is_plain = isinstance(most, int | float) and isinstance(power, int | float)
    if not (is_plain and 0 < power < math.inf) or table.dim() != 2 or not table.numel():
        return NotImplemented
    if table.dtype not in (torch.float32, torch.float64) or indices.device != table.device:
        return NotImplemented
    if indices.dtype not in (torch.int32, torch.int64) or not indices.numel():
        return NotImplemented
    chosen = indices.flatten()
    rows = table[chosen] if table.is_cpu else table.index_select(0, chosen)
    norms = torch.linalg.vector_norm(rows, power, 1, keepdim=True).double()
    shrunk = rows * (torch.full_like(norms, most) / (norms + 1e-7)).to(table.dtype)
    return table.index_put((chosen,), torch.where(norms > most, shrunk, rows))


class _Factor(NamedTuple):
    values: torch.Tensor
    axes: list[int]  # their numbers, rising

    def times(self, other: _Factor, kept: list[int], *, fuses: bool) -> _Factor:
        """Sums over the axes that are not kept."""
        axes = sorted({*self.axes, *other.axes})
        if not fuses and axes != self.axes:
            return _Factor(torch.einsum(*self, *other, kept), kept)
        a, b = (
            x[tuple(slice(None) if k in own else None for k in axes)] for x, own in (self, other)
        )
        summed = [at for at, axis in enumerate(axes) if axis not in kept]
        return _Factor((a * b).sum(summed) if summed else a * b, kept)


def _trilinear(x: torch.Tensor, y: torch.Tensor, z: torch.Tensor, *lists: Any) -> Any:
    """For `bilinear` and its gradients. Three lists name missing axes, and one the summed."""
    rank = x.dim() + len(lists[0])
    *own, kept = (sorted({*range(rank)} - {axis % rank for axis in each}) for each in lists[:4])
    a, b, c = map(_Factor, (x, y, z), own)
    sizes: dict[int, Any] = {}
    for values, axes in (a, b, c):
        if (values.dim(), values.dtype, values.device) != (len(axes), x.dtype, x.device):
            return NotImplemented
        pairs = zip(axes, values.shape, strict=True)
        if any(sizes.setdefault(axis, size) != size for axis, size in pairs):
            return NotImplemented
    if x.dtype not in (torch.float32, torch.float64) or len(sizes) < rank:
        return NotImplemented
    between = sorted({*a.axes, *b.axes} & {*c.axes, *kept})
    held, work = (hint_of(math.prod(sizes[k] for k in each)) or 0 for each in (between, sizes))
    if work == 0:
        return x.new_zeros([sizes[axis] for axis in kept])
    if held > _LARGEST_PARTIAL_PRODUCT:
        return NotImplemented
    fuses = work <= _MOST_FUSED_PRODUCTS
    return a.times(b, between, fuses=fuses).times(c, kept, fuses=fuses).values.contiguous()


_BY_NAME: dict[str, Callable[..., Any]] = {
    "_cdist_forward.default": _distances_between,
    "_pdist_forward.default": _distances_within,
    "_trilinear.default": _trilinear,
    "angle.default": _angle,
    "embedding_renorm.default": _renormed_rows,
    "ldexp.Tensor": _times_power_of_two,
    "multi_margin_loss.default": _multi_margin_loss,
    "mvlgamma.default": _multivariate_lgamma,
    "polygamma.default": _polygamma,
    "special_spherical_bessel_j0.default": _spherical_bessel,
    **{
        f"special_{scaled}modified_bessel_k{order}.default": functools.partial(
            _bessel_k, order, bool(scaled)
        )
        for order in (0, 1)
        for scaled in ("", "scaled_")
    },
}
FORMULAS: dict[OpOverload, Callable[..., Any]] = {
    op: formula for name, formula in _BY_NAME.items() for op in overloads(name)
}
