"""Measures the special functions against mpmath. Run it for a denser sweep than the tests make:

.venv/bin/python -m tests.python.support.special_functions --samples 13 cpu cpu:x86-64-v2 cuda
"""

import argparse
import functools
import math

import numpy as np
from mpmath import mp

import kiln
from tests.python.support import accuracy

INF, NAN = math.inf, math.nan


def _erfcx(x):
    if x > 1e5:
        return (1 - 1 / (2 * x * x) + 3 / (4 * x**4)) / (x * mp.sqrt(mp.pi))
    return INF if x < -30 else mp.erfc(x) * mp.exp(x * x)


def _erfc(x):
    return mp.erfc(max(min(x, 30), -30))


def _ndtri(p):
    if not 0 < p < 1:
        return {0: -INF, 1: INF}.get(p, NAN)
    if abs(p - 0.5) < 0.25:
        return mp.erfinv(2 * p - 1) * mp.sqrt(2)
    goal = mp.log(min(p, 1 - p))
    x = -mp.sqrt(-2 * goal)
    for _ in range(7):
        mass = mp.ncdf(x)
        x -= (mp.log(mass) - goal) * mass / mp.npdf(x)
    return x if p < 0.5 else -x


def _is_pole(x):
    return x <= 0 and (mp.isinf(x) or mp.isint(x))


def _bessel(order):
    def scaled(x):
        if abs(x) > 1e20:
            return mp.sign(x) ** order / mp.sqrt(2 * mp.pi * abs(x))
        return mp.besseli(order, x) * mp.exp(-abs(x))

    return scaled


# By their names in kiln. Each takes and gives mpmath's numbers.
_REFERENCES = {
    "erfc": _erfc,
    "erfcx": _erfcx,
    "erfinv": lambda x: NAN if abs(x) > 1 else mp.erfinv(x),
    "ndtri": _ndtri,
    "lgamma": lambda x: INF if _is_pole(x) or x == INF else mp.loggamma(x).real,
    "digamma": lambda x: (NAN if x else -INF) if _is_pole(x) else mp.digamma(x),
    "i0e": _bessel(0),
    "i1e": _bessel(1),
}
NAMES = list(_REFERENCES)


def exact(name, x):
    values = accuracy.by_mpmath(_REFERENCES[name])(x)
    # mpmath's zero has no sign.
    if name == "erfinv":
        return np.copysign(values, x)
    if name == "i1e":  # PyTorch and SciPy give 0.0 for -0.0
        return np.copysign(values, x + 0)
    return np.where(x == 0, np.copysign(values, -x), values) if name == "digamma" else values


def sweep(name, dtype, count):
    """Special values, every exponent, and many where the function's pieces lie and meet."""
    generator = np.random.default_rng(0)
    digits, least, greatest = accuracy.FORMATS[dtype]

    def spread(low, high):
        return generator.uniform(low, high, count // 4)

    if name in ("erfinv", "ndtri"):
        parts = [spread(-(name == "erfinv"), 1), spread(0, 1), 1 - 2 ** spread(-digits - 1, -1)]
        parts.append(2 ** spread(least - digits, 0))
    else:
        parts = [spread(0, 5), spread(-9, 9), spread(-28, 28)]
        parts.append(2 ** spread(least - digits, greatest + 1) * np.sign(spread(-1, 3)))
    joints = np.array([0.5, 1, 1.4616321449683623, 2, 4, 8])
    parts += [joints * (1 + step * 2.0**-digits) for step in (-1, 0, 1)]
    return accuracy.round_to(np.concatenate([accuracy.special_values(dtype), *parts]), dtype)


@functools.cache
def case(dtype, count):
    operands = [sweep(name, dtype, count) for name in NAMES]
    return operands, list(map(exact, NAMES, operands))


def _apply_each(*operands):
    return [getattr(kiln, name)(x) for name, x in zip(NAMES, operands, strict=True)]


def worst_errors(target, dtype, count):
    """In ulp. Below 0, lgamma and digamma have zeros where their error is only absolute."""
    operands, wanted = case(dtype, count)
    call = accuracy.compile_for(target, _apply_each, dtype, len(NAMES), len(operands[0]))
    worst = {}
    for name, x, got, want in zip(NAMES, operands, call(*operands), wanted, strict=True):
        errors = accuracy.ulp_errors(got, want, dtype)
        if name in ("lgamma", "digamma"):
            with np.errstate(all="ignore"):
                absolute = np.abs(got - want) / accuracy.last_place(np.array(4.0), dtype)
            errors = np.where(x < 0, np.fmin(errors, absolute), errors)
        worst[name] = float(errors.max()), float(x[errors.argmax()])
    return worst


def main():
    parser = argparse.ArgumentParser(description="Prints each function's worst error in ulp.")
    parser.add_argument("--samples", type=int, default=12, help="log2 of their number")
    parser.add_argument("targets", nargs="+")
    options = parser.parse_args()
    for dtype in ("float32", "float64"):
        for target in options.targets:
            for name, (error, x) in worst_errors(target, dtype, 1 << options.samples).items():
                print(f"{dtype} {target} {name}: {error:.2f} at {x}")


if __name__ == "__main__":
    main()
