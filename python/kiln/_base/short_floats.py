"""Converts the floats that NumPy lacks on the host, so that Kiln's arrays need no ml_dtypes."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from kiln import _core
from kiln._base import libraries

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FLOAT8_NAN = 0x7F


@functools.cache
def _magnitudes(name: str) -> tuple[float, ...]:
    """Those of a float8 by its bits, and then the first that is too great for it."""
    _, _, exponent_bits, fraction_bits, greatest = _core.ELEMENT_TYPES[name]
    least = math.ldexp(1, 2 - (1 << exponent_bits - 1) - fraction_bits)
    found = [0.0]
    while found[-1] <= greatest:
        exponent = (len(found) - 1) >> fraction_bits
        found.append(found[-1] + math.ldexp(least, max(exponent - 1, 0)))
    return tuple(found)


def decoded(bits: NDArray[Any], name: str) -> NDArray[Any]:
    """The values as float32, in the same order of memory."""
    np = libraries.numpy()
    result: NDArray[Any] = np.empty_like(bits, np.float32)
    if name == "bfloat16":
        np.left_shift(bits, 16, out=result.view(np.uint32), dtype=np.uint32)
        return result
    finite = _magnitudes(name)[:-1]
    table = np.full(_FLOAT8_NAN + 1, np.nan, np.float32)
    table[: len(finite)] = finite
    if len(finite) < _FLOAT8_NAN:
        table[len(finite)] = np.inf
    result[...] = np.concatenate([table, -table])[bits]
    return result


def encoded(values: NDArray[Any], name: str) -> NDArray[Any]:
    """The bits of the nearest values, ties to even."""
    flat = values.reshape(-1)
    bits = _bfloat16_bits(flat) if name == "bfloat16" else _float8_bits(flat, name)
    return bits.reshape(values.shape)


def _bfloat16_bits(flat: NDArray[Any]) -> NDArray[Any]:
    np = libraries.numpy()
    with np.errstate(over="ignore", invalid="ignore"):
        single = flat.astype(np.float32)
    bits = single.view(np.uint32)
    if not np.can_cast(flat.dtype, np.float32):
        # Rounding twice is right only if the first goes to the odd neighbour.
        exact = flat.astype(np.longdouble if flat.dtype.kind in "iu" else flat.dtype)
        inexact = single != exact
        bits -= np.abs(single) > np.abs(exact)
        bits |= inexact
    is_nan = np.isnan(single)
    bits += 0x7FFF + ((bits >> 16) & 1)
    rounded: NDArray[Any] = (bits >> 16).astype(np.uint16)
    rounded[is_nan] = 0x7FC0
    return rounded


def _float8_bits(flat: NDArray[Any], name: str) -> NDArray[Any]:
    np = libraries.numpy()
    magnitudes = np.array(_magnitudes(name))
    ties = (magnitudes[:-1] + magnitudes[1:]) / 2
    # The tie above an odd value rounds up.
    ties[1::2] = np.nextafter(ties[1::2], 0)
    with np.errstate(invalid="ignore"):
        wide = flat.astype(np.float64)
    bits: NDArray[Any] = np.searchsorted(ties, np.abs(wide)).astype(np.uint8)
    bits[np.isnan(wide)] = _FLOAT8_NAN
    bits[np.signbit(wide)] |= 0x80
    return bits
