"""Sorting, and the functions that build on it, against NumPy."""

import numpy as np
import pytest

import kiln
from tests.python.support.language_checks import check, function_of, sample


def arguments(rows, length):
    odd = sample((rows, length), "float64").round()
    odd[0, 1::3], odd[1], odd[2, :2] = np.nan, np.nan, [np.inf, -np.inf]
    return {
        "x": sample((rows, length)),
        "cube": sample((2, rows, length), "float64"),
        "n": sample((rows, length), "int8", -100, 100),
        "odd": odd,
    }


ORDERS = [
    "np.sort(x), np.sort(odd, 0), np.sort(n, None), np.sort(cube, 1, 'stable')",
    "np.argsort(x), np.argsort(odd, stable=True), n.argsort(0, kind='stable'), np.argsort(x[0, 0])",
    "x.sort(0); n[1].sort(); x",
    ("kiln.top_k(x, 2, axis=0)", "np.sort(x, 0)[:-3:-1], np.argsort(-x, 0)[:2]"),
]
STATISTICS = [
    "np.median(x), np.median(odd, 1), np.median(n, 0, keepdims=True), np.median(cube, (2, 0))",
    "np.nanmedian(odd, 1), np.nanmedian(odd), np.median(x[:, :0], 1), np.median(n > 0)",
    "np.quantile(x, 0.3), np.quantile(odd, [0, 0.55, 1], 1), np.quantile(n, 1, 0)",
    "np.percentile(x, [[10], [75]], 0, keepdims=True), np.percentile(n, 40, 1)",
    "[np.quantile(x, [0.1, 0.5], 1, method=m) for m in ('lower', 'higher', 'nearest', 'midpoint')]",
]
SEARCHES = [
    "np.isin(odd, odd[:, 1:] + 2), np.isin(n, n[::2], invert=True), np.isin(x, n[:0])",
    "np.isin(abs(n).astype('u8'), n), np.isin(n, abs(n[1:]).astype('u8'))",
    "[np.sort(odd, None).searchsorted(odd, side) for side in ('left', 'right')]",
    "np.searchsorted(x[0, :0], x), np.searchsorted(np.sort(n[0]), 2.5)",
]


@pytest.mark.parametrize("programs", [ORDERS, STATISTICS, SEARCHES])
def test_fixed_sizes(programs):
    check(programs, "cpu", arguments(5, 14))


def test_symbolic_sizes():
    programs = ["np.median(odd, 1), np.quantile(x, 0.3, 1), np.isin(n, n[0] + 1)"]
    check(programs, "cpu", arguments(4, 9), arguments(7, 60), dynamic=True)


def test_ranks_of_long_rows(device):
    """Keys that share their leading digits, or all of them, take more steps to tell apart."""
    x = sample((3, 5001), "float64")
    x[1], x[2] = 1 + x[1].round(1) * 2.0**-40, x[2] > 0
    programs = ["np.median(x, 1), np.quantile(x, [0, 0.4, 1], 1, method='lower')", "np.median(n)"]
    check(programs, device, {"x": x, "n": sample((9000,), "int16", -9, 9)}, slack=0)


def test_on_a_gpu(gpu):
    programs = ["np.median(odd, 1), np.quantile(x, 0.3, 0), np.isin(n, n[1:] + 1)", "x.sort(); x"]
    check(programs, gpu, arguments(5, 14))


def test_a_search_is_traced_again_only_when_the_points_have_grown_far():
    function = kiln.jit(lambda points, x: np.searchsorted(points, x), dynamic=True)
    links = []
    for length in (10, 3, 500, 5000):
        points, x = np.arange(length) * 2.0, np.arange(-1.0, 2 * length)
        np.testing.assert_array_equal(function(points, x), np.searchsorted(points, x))
        links.append(kiln.stats()["links"])
    assert [count - links[0] for count in links] == [0, 0, 0, 1]


def test_results_have_numpys_order_in_memory():
    program = "np.sort(x), np.argsort(x), np.median(x, 1), np.quantile(x, [0.2, 0.7], 1)"
    function, x = function_of(program, np, ["x"]), sample((3, 4, 5), "float64").T
    for got, want in zip(kiln.jit(function)(x), function(x), strict=True):
        assert got.strides == want.strides


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        ("np.argsort(x > 0)", ValueError, "pass stable=True"),
        ("np.sort(x[0])", IndexError, "axis -1 is out of range"),
        ("np.sort(x, kind='bubble')", ValueError, "no kind 'bubble'"),
        ("kiln.top_k(x, 7)", ValueError, "k = 7 is out of range"),
        ("kiln.top_k(x, -1)", ValueError, "k = -1 is out of range"),
        ("np.partition(x, 2)", TypeError, "NumPy's own"),
        ("np.percentile(x, 101)", ValueError, r"\[0, 100\]"),
        ("np.quantile(x, 0.5, method='hazen')", ValueError, "the methods are"),
        ("np.quantile(x[:0], 0.5)", IndexError, "range"),
        ("np.median(x, overwrite_input=True)", TypeError, "omit it"),
    ],
)
def test_errors(program, error, message):
    with pytest.raises(error, match=message):
        kiln.jit(function_of(program, np, ["x"]))(sample((6,)))


@pytest.mark.parametrize("shape", [(3,), (2,), (3, 2), (4, 2), (599, 2), (600, 2), (601, 2)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_median_of_numbers_overflows_where_numpys_does(shape, dtype):
    x = np.full(shape, np.finfo(dtype).max)
    with np.errstate(over="ignore"):
        expected = np.nanmedian(x, 0)
    np.testing.assert_array_equal(kiln.jit(lambda x: np.nanmedian(x, 0))(x), expected, strict=True)
