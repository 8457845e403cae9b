"""The CPU's template for products of few rows. Small whole numbers keep the sums exact."""

import ml_dtypes
import numpy as np
import pytest

import kiln
from tests.python.compiler.test_cpu_levels import before_a_fence, link_for, skip_unless_it_runs
from tests.python.support.programs import link

BFLOAT16 = ml_dtypes.bfloat16


def whole(*shape, dtype="float32", low=-2, high=3):
    return before_a_fence(np.random.default_rng(shape).integers(low, high, shape).astype(dtype))


def module_of(function, *arrays):
    specs = [kiln.Spec(x.shape, x.dtype.name) for x in arrays]
    return kiln.jit(function).module(*specs, name="f")


def assert_right(results, function, *arrays):
    wide = [x.astype("float64") if x.dtype in (BFLOAT16, "float16") else x for x in arrays]
    for result, expected in zip(results, function(*wide), strict=True):
        np.testing.assert_array_equal(result, expected.astype(result.dtype))


def check(function, *arrays):
    assert_right(kiln.jit(function)(*arrays), function, *arrays)


def both_layouts(x, out_in, in_out):
    return x @ out_in.astype(x.dtype).T, x[::-1] @ in_out.astype(x.dtype)


def arguments(rows, columns, terms, dtype="float32", stored=None):
    weights = [whole(*x, dtype=stored or dtype) for x in ((columns, terms), (terms, columns))]
    return whole(rows, terms, dtype=dtype), *weights


@pytest.mark.parametrize(
    ("rows", "columns", "terms", "dtype", "stored"),
    [
        (1, 96, 128, "float32", None),
        (1, 131, 4099, "float32", "int8"),
        (2, 33, 37, BFLOAT16, None),
        (5, 66, 1001, "float64", None),
        (7, 97, 600, BFLOAT16, "uint8"),
        (13, 1100, 333, "float32", "float16"),
        (16, 64, 20000, "float32", None),
    ],
)
def test_both_layouts_of_weights(rows, columns, terms, dtype, stored):
    check(both_layouts, *arguments(rows, columns, terms, dtype, stored))


@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
def test_every_level_uses_the_template(level, tmp_path):
    arrays = arguments(9, 70, 531, stored="int8")
    program = link_for(level, tmp_path, module_of(both_layouts, *arrays))
    program.dump(tmp_path / "dump")
    kernels = (tmp_path / "dump/kernels.txt").read_text()
    assert "along_columns tile=" in kernels
    assert "kiln.product" not in (tmp_path / "dump/plan.txt").read_text()
    skip_unless_it_runs(level)
    assert_right(program["f"](*arrays), both_layouts, *arrays)


@pytest.mark.parametrize(("rows", "groups", "group"), [(1, 3, 128), (3, 50, 36), (11, 2, 700)])
def test_scales_for_groups_of_terms(rows, groups, group):
    def function(x, out_in, in_out, scales):
        a = out_in.reshape(-1, groups, group).astype(x.dtype) * scales[..., None]
        b = (in_out.reshape(groups, group, -1).astype(x.dtype) - 1) * scales.T.copy()[:, None]
        return x @ a.reshape(out_in.shape).T, (x + 1) @ b.reshape(in_out.shape)

    check(function, *arguments(rows, 77, groups * group, stored="int8"), whole(77, groups))


def test_sums_that_share_their_results():
    def function(x, gate, up, bias, total):
        total += np.maximum(x @ gate.T + bias, 0) * (x @ up.T)
        return (total.reshape(2, 3, 5, 18).swapaxes(1, 2).copy(),)

    arrays = whole(2, 3, 70), whole(90, 70), -whole(90, 70), whole(90)
    (result,) = kiln.jit(function)(*arrays, np.ones((2, 3, 90), "float32"))
    np.testing.assert_array_equal(result, *function(*arrays, np.ones((2, 3, 90), "float32")))


def test_gathered_experts_check_their_indices():
    def function(x, h, experts, chosen):
        return experts[chosen] @ x, h @ experts[chosen[::-1]]

    arrays = whole(104), whole(3, 2, 41), whole(5, 41, 104)
    check(function, *arrays, before_a_fence(np.array([4, 0, -1])))
    with pytest.raises(IndexError):
        kiln.jit(function)(*arrays, np.array([1, 5, 0]))


def test_nothing_past_the_last_term_reaches_a_sum():
    x, w = whole(3, 37, low=1), whole(33, 37, low=1)
    x[1, 36], w[32, 36] = np.nan, 0
    with np.errstate(divide="ignore", invalid="ignore"):
        check(lambda x, w: ((2 / x) @ (2 / w).T,), x, w)


def test_symbolic_sizes():
    specs = [kiln.Spec(shape, "float32") for shape in [(2, "k"), ("n", "k"), ("k", "n")]]
    program = link("cpu", kiln.jit(both_layouts).module(*specs, name="f"))
    for columns, terms in [(1, 1), (50, 0), (0, 9), (49, 2500), (9000, 35), (3, 70001)]:
        arrays = arguments(2, columns, terms)
        assert_right(program["f"](*arrays), both_layouts, *arrays)


def test_a_long_sum_does_not_drift():
    x = np.full((1, 1 << 17), 0.1, "float32")
    ones = np.ones((32, x.size), "int8")
    for result in kiln.jit(both_layouts)(x, ones, ones.T.copy()):
        np.testing.assert_allclose(result, x.astype("float64").sum(), rtol=1e-5)


@pytest.mark.parametrize("dtype", [BFLOAT16, "float16", "float32"])
def test_bytes_that_are_unpacked_round_as_numpy_does(dtype):
    def function(signed, unsigned, scale):
        a, b = signed.astype(dtype), unsigned.astype(dtype)
        low, high = (signed & 15).astype(dtype), (signed >> 4).astype(dtype)
        return (
            (low - 8) * scale,
            high * scale,
            b + b + 1,
            b - a,
            (unsigned >> 4).astype(dtype) - low,
        )

    codes = np.arange(256, dtype="uint8")
    scale = np.resize([0.3, -1.7, np.inf, np.nan, -0.0, 1e-7, 3e3], 256).astype(dtype)
    arrays = codes.view("int8"), codes[::-1].copy(), scale
    with np.errstate(all="ignore"):
        for result, expected in zip(kiln.jit(function)(*arrays), function(*arrays), strict=True):
            np.testing.assert_array_equal(result.astype(float), expected.astype(float))


@pytest.mark.parametrize("level", ["x86-64-v3", "x86-64-v4"])
def test_small_tables_are_permuted_in_registers(level, tmp_path):
    def function(codes, wide, short, by_row):
        own = np.take_along_axis(by_row, codes, 1)
        return wide[codes], short[codes % 5], own, np.pad(short, (0, 11))[codes]

    codes = whole(3, 77, dtype="int64", low=-11, high=11)
    arrays = codes, whole(16, high=99), whole(5, dtype="float16"), whole(3, 11, dtype="int8")
    program = link_for(level, tmp_path, module_of(function, *arrays))
    program.dump(tmp_path / "dump")
    assert "permd" in (tmp_path / "dump/host.ll").read_text().replace("permvar", "permd")
    skip_unless_it_runs(level)
    assert_right(program["f"](*arrays), function, *arrays)
    codes[1, 3] = 11
    with pytest.raises(IndexError):
        program["f"](*arrays)


@pytest.mark.parametrize("stored", ["float32", "int8"])
def test_any_number_of_rows(stored):
    function = kiln.jit(both_layouts, dynamic=True)
    for rows in (3, 1, 2, 16, 17, 0, 37):
        arrays = arguments(rows, 70, 300, stored=stored)
        assert_right(function(*arrays), both_layouts, *arrays)


def test_a_call_with_few_rows_gives_the_bits_of_the_generated_kernel():
    def linked(rows):
        specs = kiln.Spec((rows, 512), "float32"), kiln.Spec((96, 512), "float32")
        return link("cpu", kiln.jit(lambda x, w: x @ w.T).module(*specs, name="f"))["f"]

    x, w = np.split(np.random.default_rng(0).standard_normal((112, 512), "float32"), [16])
    np.testing.assert_array_equal(linked("m")(x, w), linked(16)(x, w))
