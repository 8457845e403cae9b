"""Sorts, medians and searches under torch.compile."""

import pytest

from kiln import _core
from kiln._base.program import Program
from tests.python.support.torch_support import check, torch, torch_device  # noqa: F401

EXACT = {"rtol": 0, "atol": 0}


def with_ties(device, *shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul(3).round()
    x[0, 1::5], x[1, :2] = torch.nan, torch.tensor([torch.inf, -torch.inf])
    return x.to(device)


def test_sorts_give_eagers_indices(device):
    def function(x):
        along_columns = x.sort(dim=0, stable=True, descending=True)
        others = x.T.bfloat16().sort(dim=0, stable=True), x[0, 0].sort(), x.sort().values
        along_rows = x.sort(stable=device == "cpu")
        return along_rows, along_columns, others, x.topk(3).values, x.topk(2, 0, False).values

    check(function, lambda: [(with_ties(device, 4, 70),)], tolerance=EXACT)


def test_medians(device):
    def function(x):
        along = [x.median(1).values, x.nanmedian(1, True).values, x.kthvalue(2, 0).values]
        along.append(x.median(1) if device == "cpu" else x.median(0).values)
        return x.median(), x.nanmedian(), x[2:].int().median(), along

    check(function, lambda: [(with_ties(device, 5, 40),)])


def test_searches_probe_as_eager_does(device):
    """So they agree even on points that are out of order, or NaN."""

    def function(x, points):
        found = [torch.searchsorted(points, x, side=side) for side in ("left", "right")]
        buckets = torch.bucketize(x[2:].int(), points[0], out_int32=True, right=True)
        return found, buckets, torch.isin(x, points + 2), torch.isin(x, x[3, :4], invert=True)

    check(function, lambda: [(with_ties(device, 4, 9), with_ties(device, 4, 21))])


def test_symbolic_sizes(device):
    def function(x):
        values, order = x.sort(stable=True)
        return order, x.median(1).values, torch.bucketize(x, values[2]), x.topk(2).values

    def calls():
        return [(with_ties(device, rows, n),) for rows, n in [(3, 200), (5, 7), (4, 5000)]]

    assert check(function, calls, dynamic=True)["links"] == 1


def test_indices_that_follow_from_eagers_algorithm_are_eagers(device):
    def function(x):
        return (x.topk(3), x.nanmedian(1), x.kthvalue(2), (x + 1).sort())

    left = ["nanmedian", "kthvalue", "sort", *(["topk"] if device == "cpu" else [])]
    check(function, lambda: [(torch.randn(4, 9, device=device),)], falls_back=left)


@pytest.mark.parametrize(
    ("dtype", "length", "k"),
    [
        (torch.float32, 64, 8),
        (torch.bfloat16, 8, 2),
        (torch.float16, 512, 10),
        (torch.float32, 16, 16),
    ],
)
def test_a_gpu_breaks_the_ties_of_top_k_as_eager_does(real_gpu, dtype, length, k):
    def function(x):
        return x.topk(k), x.topk(k, largest=False), x.topk(k, sorted=False)

    def calls():
        return [(with_ties("cuda", 300, length).div(2).round().to(dtype),)]

    check(function, calls, tolerance=EXACT, dynamic=False)


@pytest.mark.parametrize("k", [1, 3, 8, 16])
def test_the_network_of_top_k_sorts_and_loses_no_element(k):
    builder = _core.TorchBuilder("f", True)
    x = with_ties("cpu", 50, 24)
    parameter = builder.tensor_parameter("x", "float32", x.shape, [24, 1])
    compiler = _core.Compiler("cpu")
    compiler.add(builder.finish([*builder.aten_top_k(parameter, k, True, True)]), "")
    values, indices = Program(compiler)["f"](x)
    torch.testing.assert_close(values, x.topk(k).values, equal_nan=True, **EXACT)
    torch.testing.assert_close(values, x.gather(1, indices), equal_nan=True, **EXACT)
    assert all(len(set(row)) == k for row in indices.tolist())


def test_too_large_a_k_is_eagers_error(device):
    function = torch.compile(lambda x, k: x.topk(k).values + 1, backend="kiln", dynamic=True)
    function(torch.randn(6, device=device), 3)
    with pytest.raises(RuntimeError, match="k"):
        function(torch.randn(6, device=device), 7)
