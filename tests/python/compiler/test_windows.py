"""Kernels over sliding windows on every device. Tests of the backend hold them against eager."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import kiln
from kiln import _core
from tests.python.support.programs import link


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(np.float32)


def depthwise(shape, side, stride, dtype="float32", symbolic=False):
    """Of a batch with the channels last, and with padding of half a filter."""
    builder = _core.Builder("f", True)
    n, h, w, c = shape
    w = builder.symbol("size", "w", w) if symbolic else w
    x, filters, bias = (
        builder.tensor_parameter(name, dtype, sizes, [])
        for name, sizes in (("x", [n, h, w, c]), ("filters", [side, side, c]), ("bias", [c]))
    )
    counts = [builder.compute("add", [extent, stride - 1]) for extent in (h, w)]
    counts = [builder.compute("floor_div", [count, stride]) for count in counts]
    axes = [(2 + at, count, side, stride, side // 2, 1, False) for at, count in enumerate(counts)]
    x = builder.read(x, builder.permuted(builder.whole(x), [0, 3, 1, 2]))
    windows = builder.sliding_windows([n, c, h, w], axes)
    y = builder.depthwise_convolution(x, builder.packed(filters), bias, windows)
    return builder.finish([builder.read(y, builder.permuted(builder.whole(y), [0, 2, 3, 1]))])


def check_depthwise(function, device, shape, side, stride):
    x, filters, bias = normal(*shape), normal(side, side, shape[3]), normal(shape[3])
    result = function(*(kiln.asarray(each, device=device) for each in (x, filters, bias)))
    padded = np.pad(x, [(0, 0), *[(side // 2, side // 2)] * 2, (0, 0)])
    windows = sliding_window_view(padded, (side, side), (1, 2))[:, ::stride, ::stride]
    expected = np.einsum("nhwcij,ijc->nhwc", windows, filters) + bias
    np.testing.assert_allclose(result.numpy(), expected, atol=3e-5)


@pytest.mark.parametrize(
    ("shape", "side", "stride"), [((8, 14, 14, 192), 7, 1), ((4, 61, 45, 100), 3, 2)]
)
def test_depthwise_convolution(device, shape, side, stride):
    check_depthwise(link(device, depthwise(shape, side, stride))["f"], device, shape, side, stride)


def test_tiles_of_a_symbolic_width(device):
    function = link(device, depthwise((4, 10, 64, 96), 3, 1, symbolic=True))["f"]
    for width in (1, 2, 17):
        check_depthwise(function, device, (4, 10, width, 96), 3, 1)


def test_neighbours_share_their_loads(real_nvrtc, tmp_path):
    link("cuda:sm_90", depthwise((128, 28, 28, 192), 7, 1, "bfloat16")).dump(tmp_path)
    source = next(tmp_path.rglob("*.cu")).read_text()
    # For 7 results of 7 taps: 13 elements and 7 weights in each row, and then the bias.
    assert source[source.index("stencil") :].count("kiln_fetch8(") == 13 + 7 + 1


def pooling_and_resampling(dtype):
    builder = _core.Builder("f", True)
    shape = [builder.symbol("size", "n", 3), 8, 12, 16]
    x = builder.tensor_parameter("x", dtype, shape, [])
    results = []
    for size, counts in ((3, (6, 8)), (7, (6, 8)), (0, (5, 3))):
        axes = [(2 + at, n, size, 2, size // 2, 1, False) for at, n in enumerate(counts)]
        windows = builder.sliding_windows(shape, axes)
        maxima, labels = builder.max_pool(x, windows), builder.label_maxima(x, windows, size > 0)
        results += [maxima, labels, builder.max_pool_gradient(maxima, labels, windows)]
        means = builder.average_pool(x, windows, False, None, False)
        results.append(builder.average_pool(means, windows, False, None, True))
    for mode in ("nearest-exact", "linear", "cubic"):
        how = (mode, False, True, [(12, 17, None), (16, 32, 2.0)], range(4))
        results.append(builder.resample(builder.resample(x, how, False), how, True))
    return builder.finish(results)


def test_gpus_pool_and_resample_as_the_cpu_does(gpu):
    module, x = pooling_and_resampling("float32"), normal(3, 8, 12, 16)
    results = [link(on, module)["f"](kiln.asarray(x, device=on)) for on in (gpu, "cpu")]
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-5, atol=1e-5)


def test_a_gpus_ranges_for_the_gradient_of_nearest_sources():
    builder = _core.Builder("f", True)
    gradient = builder.tensor_parameter("gradient", "float32", [37], [])
    result = builder.resample(gradient, ("nearest", False, True, [(22, 37, 1.7)], [0]), True)
    x = normal(37)
    edges = np.ceil(np.arange(22, dtype=np.float32) * np.float32(1.7)).astype(int)
    got = link("cpu", builder.finish([result]))["f"](x)
    np.testing.assert_allclose(got, np.add.reduceat(x, edges), atol=1e-6)


@pytest.mark.parametrize("target", ["hip:gfx942", "hip:gfx1100"])
def test_the_stencil_compiles_for_amd(real_hiprtc, target):
    assert "f" in link(target, depthwise((64, 14, 14, 96), 3, 1, "float16"))


def test_a_stencil_with_the_channels_first(gpu, tmp_path):
    """Lanes run along the rows, and a tile down the columns, whose length it does not divide."""
    shape, builder = (6, 10, 37, 41), _core.Builder("f", True)
    x = builder.tensor_parameter("x", "float16", shape, [])
    filters = builder.tensor_parameter("filters", "float16", [5, 5, 10], [])
    windows = builder.sliding_windows(shape, [(at, shape[at], 5, 1, 2, 1, False) for at in (2, 3)])
    module = builder.finish([builder.depthwise_convolution(x, filters, None, windows)])
    arguments = [np.round(normal(*each)).astype(np.float16) for each in (shape, (5, 5, 10))]
    programs = {on: link(on, module) for on in (gpu, "cpu")}
    got, expected = (
        program["f"](*(kiln.asarray(each, device=on) for each in arguments)).numpy()
        for on, program in programs.items()
    )
    np.testing.assert_array_equal(got, expected)
    programs[gpu].dump(tmp_path)
    assert "stencil vector=1" in (tmp_path / "plan.txt").read_text()


def taps(x, stride):
    padded = np.pad(x, ((0, 0), (2, 2)))
    return sum(padded[:, at : at + x.shape[1] : stride] * (at + 1) for at in range(5))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("stride", [1, 2])
def test_taps_take_their_lanes_from_an_aligned_one(gpu, dtype, stride):
    function = kiln.jit(lambda x: taps(x, stride), dynamic=True)
    for shape in [(5, 64), (3, 24), (2, 7)]:
        x = (normal(*shape) * 9).round().astype(dtype)
        np.testing.assert_array_equal(
            function(kiln.asarray(x, device=gpu)).numpy(), taps(x, stride)
        )


def test_a_shifted_tap_loads_only_its_ends(real_nvrtc, tmp_path):
    module = kiln.jit(lambda x: taps(x, 1)).module(kiln.Spec((64, 64), "float32"), name="f")
    link("cuda:sm_90", module).dump(tmp_path)
    source = (tmp_path / "device.cu").read_text()
    fast = next(part for part in source.split("KILN_KERNEL(kiln_k")[1:] if "load16" in part)
    assert fast.count("kiln_load16(") == 1
    assert fast.count("kiln_load4(") <= 6
