"""Writes at indices that arrays hold."""

import numpy as np
import pytest

import kiln
from tests.python.support.calling import Links, assert_same, on, ramp, refused
from tests.python.support.programs import link


def check(function, device, *arrays, compiled=None):
    given = [on(device, x.copy()) for x in arrays]
    (compiled or kiln.jit(function))(*given)
    function(*(expected := [x.copy() for x in arrays]))
    assert_same(given[0], expected[0])


def indices(extent, *shape):
    return np.random.default_rng(extent).integers(-extent, extent, shape)


def assign(y, i, x):
    y[i] = x * 2


def add(y, i, x):
    np.add.at(y, i, x * 2)


@pytest.mark.parametrize("function", [assign, add])
@pytest.mark.parametrize(
    ("extent", "count", "row"),
    [(7, 1, (5,)), (9, 50, ()), (3, 700, (8,)), (900, 1000, (3,)), (2, 20_000, ()), (4, 0, (2,))],
)
def test_equal_indices(device, function, extent, count, row):
    check(function, device, ramp(extent, *row), indices(extent, count), ramp(count, *row))


@pytest.mark.parametrize("function", [assign, add])
def test_one_symbolic_link_serves_every_size(device, function):
    compiled, links = kiln.jit(function, dynamic=True), Links()
    for extent, count, width in [(5, 40, 8), (300, 129, 3), (2, 3000, 4)]:
        arrays = ramp(extent, width), indices(extent, count), ramp(count, width)
        check(function, device, *arrays, compiled=compiled)
    assert links.count == 1


def test_several_arrays_through_a_view(device):
    def function(y, i, j):
        y[1:].transpose(1, 0, 2)[i, ::2, j] = (i * 9 + j)[..., None]
        np.add.at(y[0], (np.arange(6), j[0, :6]), 1)

    check(function, device, ramp(6, 6, 4), indices(6, 30, 1), indices(4, 1, 7))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "float32", "float64"])
def test_other_combiners(device, dtype):
    def function(y, i, x):
        np.maximum.at(y[0], i, x)
        np.minimum.at(y[1], i, x)
        np.subtract.at(y[2], i, x)

    x = ramp(40, dtype=dtype)
    x[7] = np.nan if x.dtype.kind == "f" else 9
    with np.errstate(invalid="ignore"):
        check(function, device, ramp(3, 5, dtype=dtype), indices(5, 40), x)


def test_indices_and_values_that_come_from_the_target(device):
    def function(y):
        y[y[:60]] = y[40:]

    check(function, device, indices(100, 100))


def test_indices_in_column_major_order_must_not_need_an_order():
    y = ramp(6)
    kiln.jit(assign)(y, np.arange(6).reshape(2, 3).T, ramp(2, 3).T)
    assert_same(y, 2 * ramp(6))
    with refused(ValueError, "equal indices have different values"):
        kiln.jit(assign)(ramp(3), np.array([[0, 1], [1, 2]]).T, ramp(2, 2).T)


def test_a_bad_index_is_an_error_and_on_a_cpu_writes_nothing(device):
    y, i = on(device, ramp(9)), np.array([1, 9, 2])
    with refused(IndexError, "index 9 is out of range"):
        kiln.jit(assign)(y, on(device, i), on(device, ramp(3) + 50))
        kiln.synchronize()
    if device == "cpu":
        assert_same(y, ramp(9))


def test_a_write_costs_its_indices_and_not_its_target(tmp_path):
    def function(cache, i, row):
        cache[i[0]] = row
        cache[i] = row

    shapes = {(1 << 40, 8): "float32", (1,): "int64", (8,): "float32"}
    module = kiln.jit(function).module(*(kiln.Spec(*pair) for pair in shapes.items()))
    link("cpu", module).dump(tmp_path)
    loops = [line for x in tmp_path.rglob("passes.txt") for line in x.read_text().splitlines()]
    kernels = [line for line in loops if line.lstrip().startswith("kernel [")]
    assert kernels and not any(str(1 << 40) in line for line in kernels)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_histograms(device, dtype):
    def function(x, weights):
        even, chosen = np.histogram(x, 7), np.histogram(x, 10, (-1, 2.3), weights=weights)
        return *even, *chosen, np.histogram(x, [-3, 0, 0.5, 4], density=True)[0]

    x = (np.random.default_rng(0).normal(size=(9, 70)) * 3).round(1).astype(dtype)
    results = kiln.jit(function)(on(device, x), on(device, ramp(9, 70)))
    for result, expected in zip(results, function(x, ramp(9, 70)), strict=True):
        assert_same(result, expected)


GUARDED = """kir 1
function "f" {
  parameter @y: TYPE[5, 8]
  parameter @i: int64[90]
  @x: TYPE[90, 8] = TYPE(mod(i0 + i1, 3))
  scatter unordered sum @x into @y at [check_index(true, @i[i0], 5), i1 if i0 < 80]
  return
}
"""


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_text_with_a_guard_and_in_any_order(device, dtype):
    def function(y, i):
        np.add.at(y, i[:80], ((np.arange(80)[:, None] + np.arange(8)) % 3).astype(dtype))

    module = kiln.Module.parse(GUARDED.replace("TYPE", dtype))
    assert kiln.Module.parse(str(module)) == module
    arrays = ramp(5, 8, dtype=dtype), indices(5, 90) % 5
    check(function, device, *arrays, compiled=link(device, module)["f"])


def test_text_cannot_write_outside_its_target(device):
    text = GUARDED.replace("TYPE", "int32").replace("@i[i0], 5)", "@i[i0], 50)")
    function = link(device, kiln.Module.parse(text))["f"]
    with refused(IndexError, "out of range"):
        function(on(device, ramp(5, 8, dtype="int32")), on(device, np.full(90, 40)))
        kiln.synchronize()


def _compile_all_atomics(target):
    for dtype, combiner in [("float32", "sum"), ("bfloat16", "sum"), ("int8", "max")]:
        text = GUARDED.replace("TYPE", dtype).replace(" sum ", f" {combiner} ")
        assert "f" in link(target, kiln.Module.parse(text))


def test_atomics_compile_for_nvidia(real_nvrtc):
    _compile_all_atomics("cuda:sm_75,sm_90")


def test_atomics_compile_for_amd(real_hiprtc):
    _compile_all_atomics("hip:gfx942")


@pytest.mark.parametrize("dynamic", [False, True])
def test_many_counts_go_into_private_bins(dynamic):
    def count(y, i, x):
        np.add.at(y, i, x)

    compiled = kiln.jit(count, dynamic=dynamic)
    for bins, length in [(70, 400_003), (9, 50)][: 1 + dynamic]:
        i, x = indices(bins, length), indices(5, length).astype(np.int32)
        for step in (1, 3):
            ours, theirs = (np.arange(bins * step, dtype=np.int32) for _ in range(2))
            compiled(ours[::step], i, x)
            count(theirs[::step], i, x)
            np.testing.assert_array_equal(ours, theirs)
        i[-1] = bins
        with pytest.raises(IndexError):
            compiled(ours[:bins], i, x)


def test_indices_from_a_running_sum(device):
    def function(y, starts, x):
        np.add.at(y, np.cumsum(starts), x)

    check(function, device, ramp(301), indices(4, 300) > 1, ramp(300))


@pytest.mark.parametrize("count", [1001, 140_001])
def test_indices_that_a_search_gives(count):
    def function(x, edges, weights):
        return np.histogram(x, edges)[0], np.histogram(x, edges, weights=weights)[0]

    x, edges = indices(500, count) * 0.5, np.arange(-40, 40) ** 3 / 300
    arrays = x, edges, indices(4, count) * 1.0
    for ours, theirs in zip(kiln.jit(function)(*arrays), function(*arrays), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_costly_values_go_into_a_reversed_array():
    def function(y, i, x):
        np.add.at(y, i, np.floor(np.exp(np.sin(x)) * np.tanh(x) * 3.3))

    ours, theirs = (np.zeros(120)[::-2] for _ in range(2))
    arrays = indices(60, 1001), indices(9, 1001) * 0.5
    kiln.jit(function)(ours, *arrays)
    function(theirs, *arrays)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64"])
def test_a_small_number_combines_with_any_integers(dtype):
    def function(x, at):
        np.maximum.at(x, at, 1)
        return x

    x, at = np.array([0, 0, 5], dtype), np.array([0, 0, 2])
    assert_same(kiln.jit(function)(x.copy(), at), function(x, at))


def test_odd_weights_are_numpys_or_refused():
    def count(x, weights):
        return np.bincount(x, weights, minlength=2)

    nothing = np.zeros(0, int), np.zeros(0)
    assert_same(kiln.jit(count)(*nothing), count(*nothing))
    histogram = kiln.jit(lambda x, weights: np.histogram(x, np.arange(4.0), weights=weights))
    with pytest.raises(ValueError, match="must be finite"):
        histogram(np.array([-1, 1.5]), np.array([np.nan, 1]))
