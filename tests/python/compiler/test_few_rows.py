"""Products of a few rows with weights that are expressions. Small whole numbers keep them exact."""

import re

import ml_dtypes
import numpy as np
import pytest

import kiln
from tests.python.support.calling import assert_same, on
from tests.python.support.programs import link

BFLOAT16 = ml_dtypes.bfloat16


def whole(*shape, dtype="float16", low=-2, high=3):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def check(device, function, *arrays):
    dtype = arrays[0].dtype
    compiled = kiln.jit(lambda *xs: [y.astype(dtype).astype("float64") for y in function(*xs)])
    results = compiled(*(on(device, x) for x in arrays))
    wide = [x.astype("float64") if x.dtype in (BFLOAT16, "float16") else x for x in arrays]
    for result, expected in zip(results, function(*wide), strict=True):
        assert_same(result, expected.astype(dtype).astype("float64"))


def kernels_of(function, *arrays, folder, target="cuda:sm_90"):
    specs = [kiln.Spec(x.shape, x.dtype.name) for x in arrays]
    link(target, kiln.jit(function).module(*specs, name="f")).dump(folder)
    return (folder / "kernels.txt").read_text()


def linear(x, w):
    return (x @ w.T,)


def four_bits(x, packed, scale):
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:2], -1)
    return (x @ ((codes.astype(x.dtype) - 8) * scale).reshape(len(packed), -1).T,)


def four_bit_arguments(rows, outputs, groups, group, dtype="float16"):
    packed = whole(outputs, groups, group // 2, dtype="uint8", low=0, high=256)
    return whole(rows, groups * group, dtype=dtype), packed, whole(outputs, groups, 1, dtype=dtype)


@pytest.mark.parametrize(
    ("rows", "outputs", "terms", "dtype"),
    [
        (1, 32, 256, BFLOAT16),
        (3, 21, 2056, "float16"),
        (8, 40, 264, BFLOAT16),
        (13, 16, 520, "float16"),
        (2, 37, 260, "float32"),
        (4, 17, 1000, "float64"),
        (1, 19, 341, BFLOAT16),
        (11, 16, 1027, "float16"),
        (2, 20, 257, "float32"),
    ],
)
def test_plain_weights(gpu, rows, outputs, terms, dtype):
    check(gpu, linear, whole(rows, terms, dtype=dtype), whole(outputs, terms, dtype=dtype))


@pytest.mark.parametrize(
    ("rows", "outputs", "terms", "dtype"),
    [
        (1, 40, 256, BFLOAT16),
        (3, 72, 1101, "float16"),
        (13, 24, 520, BFLOAT16),
        (8, 8520, 264, "float16"),
        (1, 36, 300, "float32"),
        (4, 48, 259, "float64"),
    ],
)
def test_weights_that_lie_along_the_columns(gpu, rows, outputs, terms, dtype):
    arrays = whole(rows, terms, dtype=dtype), whole(terms, outputs, dtype=dtype)
    check(gpu, lambda x, w: (x @ w,), *arrays)


def along_columns(x, codes, scale, gate, up, bias):
    weights = (codes.astype(x.dtype).reshape(len(scale), -1, len(bias)) * scale).reshape(
        codes.shape
    )
    return x @ weights + bias, np.maximum(x @ gate, 0) - x @ up


def along_columns_arguments(rows):
    codes, scale = whole(320, 48, dtype="int8"), whole(5, 1, 48)
    return whole(rows, 320), codes, scale, whole(320, 16), -whole(320, 16), whole(48)


@pytest.mark.parametrize("rows", [1, 6])
def test_expressions_of_weights_that_lie_along_the_columns(gpu, rows):
    check(gpu, along_columns, *along_columns_arguments(rows))


def test_weights_along_the_columns_use_tensor_cores(real_nvrtc, tmp_path):
    kernels = kernels_of(along_columns, *along_columns_arguments(6), folder=tmp_path)
    assert kernels.count("along_columns on_tensor_cores") == 2


@pytest.mark.parametrize("dtype", [BFLOAT16, "float16", "float32"])
@pytest.mark.parametrize("codes", ["int8", "uint8"])
def test_every_byte_is_widened_exactly(gpu, dtype, codes):
    weights = np.tile(np.arange(256, dtype="uint8").view(codes)[:, None], 256)
    x = np.zeros((4, 256), dtype)
    x[range(4), [0, 5, 130, 255]] = 1
    check(gpu, lambda x, w: (x @ w.astype(x.dtype).T,), x, weights)


@pytest.mark.parametrize(
    ("rows", "groups", "group", "dtype"),
    [(1, 4, 128, BFLOAT16), (9, 9, 32, "float16"), (2, 3, 96, "float32"), (5, 11, 24, "float16")],
)
def test_codes_of_four_bits(device, rows, groups, group, dtype):
    check(device, four_bits, *four_bit_arguments(rows, 19, groups, group, dtype))


def test_eight_codes_in_a_word_and_a_table(device):
    def function(x, words, table):
        codes = (words[..., None] >> np.arange(0, 32, 4, dtype="int32")) & 15
        codes = codes.reshape(len(words), -1)
        return x @ codes.astype(x.dtype).T, x @ table[codes].T

    words = whole(24, 36, dtype="int32", low=-(2**31), high=2**31)
    check(device, function, whole(2, 288), words, whole(16))


def test_experts(gpu):
    def function(x, h, up, chosen):
        weights = up[chosen]
        return weights @ x, (up[chosen[::-1]] @ h[..., None])[..., 0]

    arrays = whole(256), whole(3, 256), whole(5, 24, 256)
    check(gpu, function, *arrays, np.array([4, 0, 4]))
    with pytest.raises(IndexError):
        kiln.jit(function)(*(on(gpu, x) for x in (*arrays, np.array([1, 5, 0]))))[0].numpy()


def layer(x, q, k, gate, up, bias):
    return x @ q.T + bias, x @ k.T, np.maximum(x @ gate.T, 0) - x @ up.T


def layer_arguments():
    return whole(3, 512), whole(48, 512), whole(16, 512), whole(20, 512), -whole(20, 512), whole(48)


def test_products_that_share_an_input(gpu):
    check(gpu, layer, *layer_arguments())


def scaled_to_a_fixed_sum(x):
    """Stands for a norm, and rounds nothing."""
    return x * (np.abs(x).sum(-1, keepdims=True) % 2 + 1).astype(x.dtype)


def normed_layer(x, gain, q, k, along, packed, scale):
    x = scaled_to_a_fixed_sum(x.astype("float32")).astype(x.dtype) * gain
    return x @ q.T, x @ k.T, x @ along, *four_bits(x, packed, scale)


def normed_layer_arguments(terms, dtype="float16"):
    x, packed, scale = four_bit_arguments(1, 24, terms // 64, 64, dtype)
    x[0, 0] = 1 - np.abs(x[0, 1:].astype("float32")).sum() % 2
    weights = [whole(*shape, dtype=dtype) for shape in [(40, terms), (16, terms), (terms, 32)]]
    return x, whole(terms, dtype=dtype), *weights, packed, scale


@pytest.mark.parametrize(("terms", "dtype"), [(320, "float16"), (2624, BFLOAT16), (512, "float32")])
def test_products_of_one_row_take_in_its_norm(gpu, terms, dtype):
    check(gpu, normed_layer, *normed_layer_arguments(terms, dtype))


def test_a_layer_norm_before_a_product(gpu):
    def function(x, w):
        return (x - x.mean()) / np.sqrt(x.var() + 1) @ w.T

    x, w = whole(1, 1028, dtype="float32") + 5, whole(24, 1028, dtype="float32")
    result = kiln.jit(lambda x, w: kiln.layer_norm(x, eps=1) @ w.T)(on(gpu, x), on(gpu, w))
    np.testing.assert_allclose(result.numpy(), function(x, w), atol=1e-4)


def test_a_norm_has_no_kernel_of_its_own(real_nvrtc, tmp_path):
    kernels = kernels_of(normed_layer, *normed_layer_arguments(512), folder=tmp_path)
    products = re.findall(r"^kiln_k\d+_product\w+", kernels, re.MULTILINE)
    assert products
    assert all("abs" in name or "_mod" in name for name in products)


def test_nan_and_infinity_stay_in_their_row_and_column(gpu):
    x, w = whole(3, 264), whole(17, 264)
    x[1, 263], w[16, 5] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        check(gpu, linear, x, w)


def test_any_number_of_rows(gpu):
    function = kiln.jit(lambda x, w: (x[:, None] * w).sum(-1), dynamic=True)
    for rows in (4, 1, 19):
        x, w = whole(rows, 256, dtype="float32"), whole(20, 256, dtype="float32")
        assert_same(function(on(gpu, x), on(gpu, w)), x @ w.T)


def test_a_symbolic_number_of_rows_is_few_until_a_call_has_more(gpu):
    function = kiln.jit(lambda x, w: x @ w.astype(x.dtype).T + 1, dynamic=True)
    w = whole(64, 4096, dtype="int8", low=-1, high=2)
    counts = []
    for rows in (3, 9, 16, 17, 2):
        before = kiln.stats()
        x = whole(rows, 4096, low=-1, high=2)
        assert_same(function(on(gpu, x), on(gpu, w)), x @ w.astype(x.dtype).T + 1)
        counts.append(kiln.stats()["links"] - before["links"])
    assert counts == [1, 0, 0, 1, 0]


def test_four_bits_go_straight_to_the_tensor_cores(real_nvrtc, tmp_path):
    kernels = kernels_of(four_bits, *four_bit_arguments(8, 64, 16, 128, BFLOAT16), folder=tmp_path)
    assert "product vector=16" in kernels
    assert "on_tensor_cores" in kernels


@pytest.mark.parametrize("target", ["hip:gfx942", "hip:gfx1100"])
def test_it_compiles_for_amd(real_hiprtc, target, tmp_path):
    arguments = four_bit_arguments(3, 64, 16, 128)
    assert "product vector=16" in kernels_of(four_bits, *arguments, folder=tmp_path, target=target)


def test_a_result_is_written_into_a_cache(gpu):
    def step(cache, at, x, w):
        cache[:, at] = (x @ w.T)[:, None]

    x, w, at = whole(2, 256), whole(24, 256), np.array([3])
    cache, expected = on(gpu, whole(2, 5, 24)), whole(2, 5, 24)
    kiln.jit(step)(cache, *(on(gpu, a) for a in (at, x, w)))
    step(expected, at, x, w)
    assert_same(cache, expected)


def test_weights_are_not_read_before_they_are_written(gpu):
    """A product loads its weights while the kernels ahead of it still run, where that is safe."""

    def grow(w):
        w += 1

    def within(x, w):
        grow(w)
        return x @ w.T

    x, w = whole(1, 1024, dtype="float32"), whole(256, 1024, dtype="float32")
    grow_apart, product, both = kiln.jit(grow), kiln.jit(linear), kiln.jit(within)
    x_there, w_there = on(gpu, x), on(gpu, w)
    results = []
    for _ in range(4):
        grow_apart(w_there)
        results += [*product(x_there, w_there), both(x_there, w_there)]
    for count, result in enumerate(results, 1):
        assert_same(result, x @ (w + count).T)
