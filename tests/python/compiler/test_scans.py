"""The templates for scans, on both sides of the sizes at which their schedules change."""

import numpy as np
import pytest

import kiln
from tests.python.support.calling import Links, assert_same, on, ramp
from tests.python.support.programs import link

SHAPES = [(5, 1), (70, 3), (9, 24), (7, 101), (3, 4096), (2, 60_001), (1, 140_000), (0, 4), (4, 0)]


def scans(x, axis):
    return np.cumsum(x, axis) * 2, np.maximum.accumulate(x, axis)


def assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)


@pytest.mark.parametrize("axis", [0, 1])
def test_fixed_sizes(device, axis):
    for shape in SHAPES:
        x = ramp(*(shape if axis else shape[::-1]))
        assert_all_same(kiln.jit(scans)(on(device, x), axis), scans(x, axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_one_symbolic_link_serves_every_size(device, axis):
    function, links = kiln.jit(lambda x: scans(x, axis), dynamic=True), Links()
    for shape in [(8, 64), (70, 3), (7, 101), (4, 40_000), (2, 60_001)]:
        x = ramp(*(shape if axis else shape[::-1]), dtype="int64")
        assert_all_same(function(on(device, x)), scans(x, axis))
    assert links.count == 1


@pytest.mark.parametrize("shape", [(3, 700), (2, 30_000), (1, 140_000), (9000, 4)])
def test_a_sum_of_terms_that_are_not_negative_never_goes_down(device, shape):
    generator, axis = np.random.default_rng(0), int(np.argmax(shape))
    x = (generator.random(shape) ** 30 * (generator.random(shape) < 0.5)).astype("float32")
    sums = np.asarray(kiln.cumulative_sum(on(device, x), axis=axis))
    assert (np.diff(sums, axis=axis) >= 0).all()
    np.testing.assert_allclose(sums, np.cumsum(x, axis, "float64"), rtol=2e-6, atol=1e-30)


def test_a_product_on_a_cpu_overflows_only_where_numpy_does():
    x = np.float32([[1e-30, 1, 1e30, 1e30, 1e-30, 0, 1e30, 1e30]] * 5)
    assert_same(kiln.cumulative_prod(x, axis=1), np.cumprod(x, 1))


def test_nan_and_in_place(device):
    def function(x):
        x[...] = np.minimum.accumulate(x[:, ::-1], 1)

    x = ramp(3, 300)
    x[1, 200] = np.nan
    result = on(device, x.copy())
    kiln.jit(function)(result)
    function(x)
    assert_same(result, x)


RESTARTING = """kir 1
function "f" {
  symbol $n: size
  parameter @x: int32[$n]
  @sums: int32[$n] over [$n] = scan.sum(i0, @x[i1] == 3:int32, @x[i1])
  @where: int64[$n] over [$n] = int64(scan.argmax(i0, false, @x[i1], i1)[1])
  return @sums, @where
}
"""


def test_text_that_restarts_and_finds_positions(device):
    module = kiln.Module.parse(RESTARTING)
    assert kiln.Module.parse(str(module)) == module
    function = link(device, module)["f"]
    for count in (1, 50, 30_000):
        x = np.random.default_rng(count).integers(-999, 999, count, "int32")
        starts = np.maximum.accumulate(np.where(x == 3, np.arange(count), 0))
        sums = (np.cumsum(x) - (np.cumsum(x) - x)[starts]).astype("int32")
        best = np.maximum.accumulate(x)
        assert_all_same(function(on(device, x)), [sums, np.searchsorted(best, best)])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("scan.sum(0, false, @x[i1])", "a kept axis as long as"),
        ("scan.sum(i0, false, @x[i0])", "that the others do not use"),
        ("scan.sum(i0, false, @x[i1]) + reduce.sum(@x[i1])", "but only one"),
        ("scan.sum(i0, @x[i1])", "scan does not take"),
    ],
)
def test_text_that_is_no_scan(value, message):
    text = RESTARTING.replace("scan.sum(i0, @x[i1] == 3:int32, @x[i1])", value)
    with pytest.raises(ValueError, match=message):
        kiln.Module.parse(text)


def running_shares(x):
    shares = kiln.exp(x - kiln.max(x, axis=1, keepdims=True))
    total = kiln.sum(shares, axis=1, keepdims=True)
    return kiln.cumulative_sum(shares / total, axis=1), total


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_row_is_reduced_and_then_scanned(device, dynamic):
    function = kiln.jit(running_shares, dynamic=dynamic)
    for shape in [(6, 2048), (70, 3), (5, 101), (2, 20_000)]:
        x = np.random.default_rng(0).normal(size=shape)
        results = function(on(device, x))
        shares = np.exp(x - x.max(1, keepdims=True))
        total = shares.sum(1, keepdims=True)
        np.testing.assert_allclose(np.asarray(results[0]), np.cumsum(shares / total, 1), 1e-12)
        np.testing.assert_allclose(np.asarray(results[1]), total, 1e-12)


TILED = """kir 1
function "f" exact_layouts {{
  parameter @x: {type}[{length}, {width}]
  parameter @starts: bool[{length}]
  @y: {type}[{length}, {width}] over [{length}] = scan.{reducer}(i0, {restart}, @x[i2, i1])
  return @y
}}
"""
# Each has more tiles than one window of a GPU holds.
TILINGS = [
    {"type": "float32", "length": 540_000, "width": 1, "reducer": "sum", "restart": "false"},
    {"type": "int64", "length": 9001, "width": 36, "reducer": "sum", "restart": "false"},
    {"type": "float64", "length": 40_000, "width": 3, "reducer": "sum", "restart": "@starts[i2]"},
    {"type": "float16", "length": 9001, "width": 40, "reducer": "max", "restart": "@starts[i2]"},
]


@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: tiling["type"])
def test_blocks_pass_on_their_totals(gpu, tiling, tmp_path):
    generator, length = np.random.default_rng(0), tiling["length"]
    x = generator.integers(-9, 9, (length, tiling["width"]))
    x = (x << 33 if tiling["type"] == "int64" else x).astype(tiling["type"])
    starts = np.isin(np.arange(length), [5, 6, 255, 256, 2048, 8500])
    cuts = np.flatnonzero(starts) if tiling["restart"] != "false" else []
    scan = {"sum": np.add, "max": np.maximum}[tiling["reducer"]].accumulate
    program = link(gpu, kiln.Module.parse(TILED.format(**tiling)))
    result = program["f"](on(gpu, x), on(gpu, starts))
    assert_same(result, np.concatenate([scan(part) for part in np.split(x, cuts)]))
    program.dump(tmp_path)
    assert "looks_back" in (tmp_path / "kernels.txt").read_text()


@pytest.mark.parametrize("target", ["hip:gfx942", "hip:gfx1100"])
def test_looking_back_compiles_for_amd(real_hiprtc, target):
    assert "f" in link(target, kiln.Module.parse(TILED.format(**TILINGS[2])))
