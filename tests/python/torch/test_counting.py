"""Histograms, nonzero elements and segments under torch.compile, on the CPU."""

import math

import pytest

from tests.python.support.torch_support import check, compiled, torch

EXACT = {"atol": 0, "rtol": 0}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_next_to_an_edge_fall_into_eagers_bins(dtype):
    def function(x, odd):
        given = [torch.histc(odd, bins, -0.3, 1.7) for bins in (7, 100)]
        return *given, torch.histc(x, 50), torch.histc(x * 0, 4), torch.histc(x[:0], 3)

    def calls():
        edges = torch.linspace(-0.3, 1.7, 701, dtype=dtype)
        x = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)]).repeat(70)
        return [(x, torch.cat([x, x.new_tensor([math.nan, math.inf, -math.inf, 1e30])]))]

    check(function, calls, tolerance=EXACT)


def test_a_histogram_of_equal_values():
    numbers = (0.3, -5.0, 2.0**24, -(2.0**24), 3e7, 2.0**100, 1e30, torch.finfo().max)
    check(lambda x: torch.histc(x, 5), lambda: [(torch.full((3,), x),) for x in numbers])


def test_a_histogram_without_a_finite_range_raises():
    function = compiled(lambda x: torch.histc(x, 4))
    for values in ([1, math.nan], [0, math.inf]):
        with pytest.raises(RuntimeError, match="histc"):
            function(torch.tensor(values))


@pytest.mark.parametrize("dynamic", [False, True])
def test_nonzero_static(dynamic):
    def function(x):
        few, many = x.nonzero_static(size=3), (x > 0).nonzero_static(size=99, fill_value=7)
        return few, many, x[0, 0].nonzero_static(size=2)

    check(function, lambda: [(torch.randint(-1, 2, (3, 4, 5)).float(),)], dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_segments(dynamic):
    def function(x, lengths, offsets):
        names = ("sum", "mean", "prod", "max", "min")
        return (
            [torch.segment_reduce(x, name, lengths=lengths) for name in names],
            torch.segment_reduce(x[:, 0], "mean", offsets=offsets, initial=2),
            torch.segment_reduce(x.t(), "max", offsets=offsets.expand(3, -1), axis=1),
        )

    def calls():
        x = torch.randint(-2, 3, (20, 3)).float()
        x[0, 1], x[5, 1], x[19, 0] = math.nan, math.inf, math.nan
        return [(x, torch.tensor([0, 4, 11, 0, 5]), torch.tensor([2, 2, 9, 17]).int())]

    check(function, calls, dynamic=dynamic)


def test_segments_that_do_not_fit_raise():
    function = compiled(lambda x, lengths: torch.segment_reduce(x, "sum", lengths=lengths))
    for lengths, message in (([2, 2], "sum to"), ([-1, 6], "negative"), ([9, 1], "sum to")):
        with pytest.raises(RuntimeError, match=message):
            function(torch.ones(5), torch.tensor(lengths))
    with pytest.raises(RuntimeError, match="sum to"):
        function(torch.ones(5, 0), torch.tensor([2, 2]))
