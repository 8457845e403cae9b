"""Each template on both sides of the sizes at which its schedule changes."""

import re

import numpy as np
import pytest

import kiln
from tests.python.compiler import test_attention_statement

LENGTHS = [2, 3, 24, 100, 101, 768, 4096, 4099, 20000, 50257, 140000]


def run(function, device, *arrays, dynamic=False):
    results = kiln.jit(function, dynamic=dynamic)(*(kiln.asarray(x, device=device) for x in arrays))
    return [result.numpy() for result in results]


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(np.float32)


def statistics(x, axis):
    return kiln.softmax(x, axis=axis), x.var(axis), x.argmax(axis)


def check_statistics(results, x, axis):
    x = x.astype(np.float64)
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    softmax = exponentials / exponentials.sum(axis, keepdims=True)
    np.testing.assert_allclose(results[0], softmax, rtol=3e-6)
    np.testing.assert_allclose(results[1], x.var(axis), rtol=3e-6, atol=1e-7)
    np.testing.assert_array_equal(results[2], x.argmax(axis))


@pytest.mark.parametrize("length", LENGTHS)
def test_rows(device, length):
    x = normal(max(3, 3000 // length), length)
    check_statistics(run(lambda x: statistics(x, -1), device, x), x, -1)


@pytest.mark.parametrize(("shape", "dynamic"), [((2, 35, 301), False), ((1, 33, 5000), True)])
def test_rows_that_share_a_vector_go_in_bands(shape, dynamic):
    def function(x, v, total):
        total += (x * v).sum(-1)

    update, best = kiln.jit(function, dynamic=dynamic), kiln.jit(lambda x, v: (x * v).argmax(-1))
    for rows in (shape[1], 2) if dynamic else shape[1:2]:
        x = (normal(shape[0], rows, shape[2]) * 9).round()
        v, total = x[0, 0].copy(), np.ones(x.shape[:2], "float32")
        update(x, v, total)
        np.testing.assert_array_equal(total, x @ v + 1)
    np.testing.assert_array_equal(best(x, v), (x * v).argmax(-1))


@pytest.mark.parametrize("shape", [(3, 5000), (70, 64), (33, 37), (5000, 24), (70000, 3)])
def test_columns(device, shape):
    x = normal(*shape)
    check_statistics(run(lambda x: statistics(x, 0), device, x), x, 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_one_symbolic_link_serves_every_length(device, axis):
    function = kiln.jit(lambda x: statistics(x, axis), dynamic=True)
    links = kiln.stats()["links"]
    for length in [64, *LENGTHS]:
        x = normal(5, length) if axis == 1 else normal(length, 4)
        check_statistics([y.numpy() for y in function(kiln.asarray(x, device=device))], x, axis)
    assert kiln.stats()["links"] == links + 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), [((2, 128, 64), "f2"), ((3, 70, 33), "f4")])
def test_transposes(device, shape, dtype, dynamic):
    a = normal(*shape).astype(dtype)
    b = np.ascontiguousarray(a[::-1].swapaxes(1, 2))
    (result,) = run(lambda a, b: [a + b.swapaxes(1, 2)], device, a, b, dynamic=dynamic)
    np.testing.assert_array_equal(result, a + a[::-1])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", ["i1", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(2, 301, 33), (1, 258, 200), (3, 17, 530), (2, 392, 71)])
def test_tiles_of_any_shape_and_alignment(device, shape, dtype, dynamic):
    def function(a, b, row):
        turned = a.swapaxes(1, 2)
        return turned.copy(), np.maximum(b, turned) > row

    a = (normal(*shape) * 9).astype(dtype)
    arguments = a, np.ascontiguousarray(a[:, ::-1].swapaxes(1, 2)), a[0, :, 0].copy()
    results = run(function, device, *arguments, dynamic=dynamic)
    for result, expected in zip(results, function(*arguments), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", ["i2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(2, 529, 300), (1, 1024, 640), (3, 20, 4099)])
def test_cpu_tiles_that_follow_the_lines_of_the_result(shape, dtype, dynamic):
    a = (normal(*shape) * 9).astype(dtype)
    b = np.ascontiguousarray(a[:, ::-1].swapaxes(1, 2))
    (result,) = run(lambda a, b: [a + b.swapaxes(1, 2)], "cpu", a, b, dynamic=dynamic)
    np.testing.assert_array_equal(result, a + a[:, ::-1])


@pytest.mark.parametrize("dtype", ["f2", "f8"])
@pytest.mark.parametrize("shape", [(301, 64), (301, 16), (16, 301), (1001, 33)])
def test_tiles_of_many_inputs_fit_shared_memory(real_nvrtc, shape, dtype):
    compiler = kiln.Compiler("cuda:sm_90")
    function = kiln.jit(lambda a, b, c, d: (a + b > c * d).T.copy())
    compiler.add(function.module(*[kiln.Spec(shape, np.dtype(dtype).name)] * 4, name="turn"))
    assert "turn" in compiler.link()


@pytest.mark.parametrize("length", [12000, 30000, 50304, 128256])
def test_long_rows_of_two_inputs(device, length):
    def function(a, b):
        return [a - b * (a * b).max(axis=-1, keepdims=True)]

    a, b = np.round(normal(2, 3, length) * 2).astype(np.float16)
    np.testing.assert_array_equal(run(function, device, a, b), function(a, b))


@pytest.mark.parametrize("shape", [(1 << 21,), (1 << 20, 2)])
def test_long_sums_do_not_drift(device, shape):
    x = np.full(shape, 0.1, np.float32)
    (total,) = run(lambda x: [x.sum(0)], device, x)
    np.testing.assert_allclose(total, x.astype(np.float64).sum(0), rtol=2e-6)


@pytest.mark.parametrize(
    "gather",
    [
        lambda x, i: x[:1][i],
        lambda x, i: kiln.broadcast_to(x[0], (4,))[i],
        lambda x, i: kiln.zeros(4)[i] + x[0],
        lambda x, i: x[i].sum(),
    ],
)
def test_an_index_is_checked_even_where_its_value_does_not_matter(device, gather):
    x = kiln.asarray(normal(4), device=device)
    function = kiln.jit(gather)
    function(x, kiln.asarray(np.array([0, -1, 0]), device=device))
    kiln.synchronize()
    bad = kiln.asarray(np.array([0, 7, 0]), device=device)
    with pytest.raises(IndexError, match="7"):
        (function(x, bad), kiln.synchronize())


def test_kernels_that_differ_only_in_unused_sizes_get_their_own_arguments(device):
    def function(x, y):
        x[...] = y.sum()
        x[...] = x[0]
        return x[0] + 0, x + 0, y + 0

    x, y = np.arange(6).reshape(2, 3), np.arange(4)
    results = run(function, device, x.copy(), y, dynamic=True)
    for result, expected in zip(results, function(x, y), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("rows", "expected"), [(1, 52), (2, 104)])
def test_a_write_of_no_elements_stores_nothing(device, rows, expected):
    def function(x, y):
        last = y[-1:][: x.shape[0] // 2]
        last[...] = 2 * last.sum()
        return [y + 0]

    (y,) = run(function, device, np.zeros((rows, 3)), np.array([50, 51, 52]), dynamic=True)
    assert y.tolist() == [50, 51, expected]


@pytest.mark.parametrize("rows", [100, 4100])
def test_row_and_column_sums_of_a_sum_of_several(gpu, rows):
    def gradients(a, b, c, x):
        g = a + b + c
        return g - (g * x).sum(-1, keepdims=True), (g * x).sum(0)

    arrays = np.round(normal(4, rows, 24) * 2)
    results = kiln.jit(gradients)(*(kiln.asarray(array, device=gpu) for array in arrays))
    for result, expected in zip(results, gradients(*arrays), strict=True):
        np.testing.assert_array_equal(result.numpy(), expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(4100, 24), (4097, 1000), (2, 2050, 320), (100, 64)])
def test_row_and_column_sums_of_the_same_data(device, shape, dynamic):
    def gradients(x, y):
        g, leading = x + y, tuple(range(x.ndim - 1))
        return g - (g * y).sum(-1, keepdims=True), (g * x).sum(leading), g.sum(leading) * 2

    # Small integers, whose sums are exact in any order.
    x, y = (np.round(normal(2, *shape) * 2)[k] for k in range(2))
    function = kiln.jit(gradients, dynamic=dynamic)
    for length in (shape[-1], shape[-1] - 8) if dynamic else shape[-1:]:
        arrays = [np.ascontiguousarray(array[..., :length]) for array in (x, y)]
        results = function(*(kiln.asarray(array, device=device) for array in arrays))
        for result, expected in zip(results, gradients(*arrays), strict=True):
            np.testing.assert_array_equal(result.numpy(), expected)


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_a_guard_that_is_false_for_whole_registers_loads_nothing(device, dtype):
    def function(x):
        return [np.pad(x, [(8, 3), (0, 3)], constant_values=1).max(axis=0)]

    x = (normal(65, 7) * 9).astype(dtype)
    np.testing.assert_array_equal(run(function, device, x), function(x))


def test_a_float64_sum_of_many_short_runs_does_not_drift(device):
    x = np.full((20000, 8), 0.1)
    (total,) = run(lambda x: [x[:, :4].sum()], device, x)
    np.testing.assert_allclose(total, 8000, rtol=5e-15)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_float16_sum_rounds_from_its_wide_total(device, dynamic):
    x = np.full(33280, 0.25, np.float16)
    results = run(lambda x: [x.sum(), kiln.tanh(x.sum())], device, x, dynamic=dynamic)
    assert results == [8320, 1]


def templates(function, device, tmp_path, *arrays):
    """The template of each kernel that is linked for exactly these arrays."""
    compiler = kiln.Compiler(device)
    specs = [kiln.Spec(x.shape, x.dtype.name) for x in arrays]
    compiler.add(kiln.jit(function).module(*specs, name="f"))
    compiler.link().dump(tmp_path)
    return re.findall(r"template: (\w+)", (tmp_path / "kernels.txt").read_text())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("length", [2, 3, 7, 10, 16])
def test_many_short_rows(device, length, dynamic):
    x = normal((1 << 16) // length + 5, length)
    check_statistics(run(lambda x: statistics(x, -1), device, x, dynamic=dynamic), x, -1)


def test_short_rows_are_unrolled(device, tmp_path):
    assert "pointwise" in templates(lambda x: x.max(-1), device, tmp_path, normal(30000, 3))


def test_a_short_symbolic_row_may_change(device):
    function = kiln.jit(lambda x: statistics(x, -1), dynamic=True)
    for length in (3, 4, 40, 3):
        x = normal(24000, length)
        check_statistics([y.numpy() for y in function(kiln.asarray(x, device=device))], x, -1)


def rotate_pairs(x):
    even, odd = x[..., ::2], x[..., 1::2]
    return [np.stack([even - odd, even + odd], -1).reshape(x.shape)]


def swap_in_place(x):
    x[..., 0], x[..., 2] = x[..., 2] + 0, x[..., 0] + 0
    x[..., 1] += 1
    return [x + 0]


def centre_in_place(x):
    x -= x.max(-1, keepdims=True)
    return [x + 0]


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (rotate_pairs, (515, 128)),
        (lambda x: [x.transpose(0, 2, 1).copy()], (3, 8000, 3)),
        (lambda x: [x.transpose(0, 2, 1).copy()], (3, 6, 4001)),
        (lambda x: [x.transpose(0, 2, 1).copy(), x.T.copy() > 0], (2, 12, 4000)),
        (lambda x: [np.repeat(x, 2, axis=-1)], (300, 200)),
        (lambda x: [x + x[0]], (22001, 3)),
        (swap_in_place, (22001, 3)),
        (centre_in_place, (22001, 5)),
    ],
)
def test_interleaved_elements(device, function, shape, dtype):
    x = (normal(*shape) * 9).astype(dtype)
    for result, expected in zip(run(function, device, x.copy()), function(x), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(2, 4500, 6, 10), (1, 400, 31, 49)])
def test_rows_made_of_short_runs(device, shape, dynamic):
    def function(x):
        axes = (1, 3)
        shifted = x - x.max(axes, keepdims=True)
        return shifted / np.sqrt(shifted.var(axes, keepdims=True)), x.min(axes), shifted.mean(axes)

    x = normal(*shape)
    results = run(function, device, x, dynamic=dynamic)
    for result, expected in zip(results, function(x.astype(np.float64)), strict=True):
        np.testing.assert_allclose(result, expected, rtol=3e-6, atol=1e-6)


def test_short_runs_are_read_as_columns(device, tmp_path):
    x = normal(2, 4500, 6, 10)
    assert "column" in templates(lambda x: x.sum((1, 3)), device, tmp_path, x)


@pytest.mark.parametrize("start", [0, -(2**30), 2**31 - 2**25])
def test_positions_divide_exactly_by_a_symbolic_size(device, start):
    def function(x, y):
        divided = (lambda i: (i * 997 + start) // y.shape[0], lambda i: (i + start) % y.shape[0])
        return [kiln.compute(x.shape, each) for each in divided]

    compiled, x = kiln.jit(function, dynamic=True), kiln.asarray(normal(5003), device=device)
    for divisor in (7, 2, 3, 641, 997, 4096, 65537, 2**30 + 1, 2**31 - 2**25):
        y = kiln.asarray(np.empty((divisor, 0), np.int8), device=device)
        quotients, remainders = (result.numpy() for result in compiled(x, y))
        np.testing.assert_array_equal(quotients, (np.arange(5003) * 997 + start) // divisor)
        np.testing.assert_array_equal(remainders, (np.arange(5003) + start) % divisor)


@pytest.mark.parametrize("count", [40, (1 << 24) + 9])
def test_positions_that_pass_through_floats(count):
    def function(x):
        at = np.arange(count).astype(np.float32)
        pairs = ((0, 0.5), (0.5, 0.25), (0, 1 / 3), (-2.5, 0.5), (0.5, 1.5))
        return [((at + shift) * scale).astype(np.int64)[-40:] + x for shift, scale in pairs]

    x = np.zeros((), np.int64)
    np.testing.assert_array_equal(run(function, "cpu", x), function(x))


@pytest.mark.parametrize("shift", [(0, 1), (1, 0), (3, 2)])
def test_loads_and_stores_that_disagree_on_alignment(device, shift):
    def function(x, rows, flat):
        part = x[:, shift[0] :][:, :1001]
        rows[:, shift[1] :][:, :1001] = part - part.max(-1, keepdims=True)
        flat[:, shift[1] :][:, :1000] = part[:, :1000]
        return rows + 0, flat + 0

    arrays = [normal(70, width).astype(np.float16) for width in (1008, 1005, 1008)]
    for result, expected in zip(run(function, device, *arrays), function(*arrays), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_small_unrelated_results_share_a_launch(gpu, tmp_path):
    def function(x, y, z):
        return x + 1, y.T * 2, np.repeat(z, 3, axis=0), z - 1

    arrays = normal(6, 40), normal(20, 12), normal(2, 40)
    for result, expected in zip(run(function, gpu, *arrays), function(*arrays), strict=True):
        np.testing.assert_array_equal(result, expected)
    compiler = kiln.Compiler(gpu)
    compiler.add(kiln.jit(function).module(*(kiln.Spec(x.shape, "float32") for x in arrays)))
    compiler.link().dump(tmp_path)
    assert (tmp_path / "fused.txt").read_text().count("group") == 2


def test_short_symbolic_rows_are_unrolled_at_their_first_length(simulator):
    x = kiln.asarray(normal(12000, 7), device="cuda")
    kiln.jit(lambda x: kiln.softmax(x, axis=-1), dynamic=True)(x)
    assert ["pointwise" in launch.kernel for launch in simulator.take_launches()] == [True]


@pytest.mark.parametrize("dynamic", [False, True])
def test_runs_that_change_places(dynamic):
    x = normal(3, 70, 5, 2, 19)
    orders = [(0, 2, 1, 3, 4), (3, 0, 2, 1, 4), (2, 3, 1, 0, 4)]
    results = run(lambda x: [x.transpose(o).copy() for o in orders], "cpu", x, dynamic=dynamic)
    for result, order in zip(results, orders, strict=True):
        np.testing.assert_array_equal(result, x.transpose(order))


@pytest.mark.parametrize("types", [("f8", "u4"), ("f4", "i1"), ("f2", "f8", "i2")])
def test_columns_of_mixed_types(device, types):
    arrays = [(abs(normal(300, 33)) * 9).astype(dtype) for dtype in types]
    (least,) = run(lambda *xs: [sum(xs).min(0)], device, *arrays)
    np.testing.assert_array_equal(least, sum(arrays).min(0))


PREFETCHED = {
    "pointwise": lambda x: x[::-1] * 2 + x[0],
    "row": lambda x: x - x.max(axis=1, keepdims=True),
    "column": lambda x: x.max(axis=0),
    "transpose": lambda x: x.T.copy(),
}


@pytest.mark.parametrize("template", PREFETCHED)
@pytest.mark.parametrize(("rows", "is_large"), [(70, False), (1100, True)])
def test_a_cpu_prefetches_only_large_arrays(template, rows, is_large, tmp_path):
    function, x = PREFETCHED[template], normal(rows, 301)
    compiler = kiln.Compiler("cpu")
    compiler.add(kiln.jit(function).module(kiln.Spec(x.shape, "float32"), name="f"))
    program = compiler.link()
    program.dump(tmp_path)
    assert f"template: {template}" in (tmp_path / "kernels.txt").read_text()
    assert ("\tprefetcht0" in (tmp_path / "host.s").read_text()) == is_large
    np.testing.assert_array_equal(program["f"](x), function(x))


@pytest.mark.parametrize("mode", ["constant", "reflect", "wrap"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_padded_lines_have_an_interior(mode, dynamic):
    def function(x):
        return np.pad(x, ((0, 0), (3, 2)), mode)[:, :-1] + 1, np.pad(x, ((1, 0), (20, 9)), mode)

    compiled = kiln.jit(function, dynamic=dynamic)
    for shape in [(150, 131), (2, 70_001), (3, 22)][: 2 + dynamic]:
        x = (normal(*shape) * 30).astype(np.int8)
        for ours, theirs in zip(compiled(x), function(x), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_under_a_triangular_mask(dynamic):
    def function(x):
        i, j = kiln.arange(x.shape[0])[:, None], kiln.arange(x.shape[1])
        band = kiln.where((j >= i - 3) & (j < i + 40), x, -np.inf)
        return np.tril(x, -2).sum(1), np.triu(x * 2, 5).sum(1), band.max(1)

    compiled = kiln.jit(function, dynamic=dynamic)
    for shape in [(300, 203), (9, 4)][: 1 + dynamic]:
        x = (normal(*shape) * 9).round()
        x[1, -1] = x[-1, 0] = np.nan
        for ours, theirs in zip(compiled(x), function(x), strict=True):
            np.testing.assert_array_equal(ours, np.asarray(theirs))


@pytest.mark.parametrize("length", [130, 4200])
def test_a_convolution_of_equal_lengths(length):
    a, v = (normal(2, length) * 3).round()
    compiled = kiln.jit(lambda a, v: np.convolve(a, v))
    for special in (1, np.inf):
        v[40] = special
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(compiled(a, v), np.convolve(a, v))


def test_a_choice_that_all_elements_share():
    def function(flags, x, i):
        costly = np.floor(np.exp(np.tanh(x)) * np.cos(x) * 0) + x[::-1]
        return np.where(flags[0], x, costly), np.where(flags[1], 0, np.exp(np.tanh(x[i])) > 1)

    compiled, x, i = kiln.jit(function), normal(20_001), np.arange(20_001)
    for flags in (np.array([True, False]), np.array([False, True])):
        for ours, theirs in zip(compiled(flags, x, i), function(flags, x, i), strict=True):
            np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(IndexError):
        compiled(flags, x, i + 1)


@pytest.mark.parametrize(("queries", "keys"), [(9, 64), (10, 65), (129, 9)])
def test_attention_in_tiles_on_a_cpu(queries, keys):
    test_attention_statement.check("cpu", 2, 1, queries, keys, 24, 24)


@pytest.mark.parametrize("queries", [16, 17])
def test_attention_in_tiles_on_a_gpu(gpu, queries, tmp_path):
    arrays = [normal(1, 1, rows, 8).astype("f2") for rows in (queries, 40, 40)]
    chosen = templates(kiln.attention, gpu, tmp_path, *arrays)
    assert set(chosen) == {"tiled" if queries > 16 else "attention"}
