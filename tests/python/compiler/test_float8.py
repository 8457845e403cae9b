"""float8 is stored, moved and converted as ml_dtypes does it, and has no arithmetic."""

import ml_dtypes
import numpy as np
import pytest

import kiln
from tests.python.support.programs import link

TYPES = ["float8_e4m3fn", "float8_e5m2"]
FLOATS = ["float16", "bfloat16", "float32", "float64", *TYPES]
CODES = np.arange(256, dtype=np.uint8)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


# v2 has no float16 conversion, and the simulator's HIP has none for float8.
@pytest.fixture(params=["cpu", "cpu:x86-64-v2", "cuda", "hip"])
def target(request):
    if fixture := {"cuda": "gpu", "hip": "simulator"}.get(request.param):
        request.getfixturevalue(fixture)
    return request.param


def run(target, function, *arrays):
    specs = [kiln.Spec(x.shape, x.dtype) for x in arrays]
    compiled = link(target, kiln.jit(function).module(*specs, name="f"))["f"]
    results = compiled(*(kiln.asarray(x, device=target.partition(":")[0]) for x in arrays))
    return [result.numpy() for result in results]


def assert_same(got, expected):
    """Of a NaN, only that it is one."""
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(*(np.signbit(x[x == x]) for x in (got, expected)))


def beside_ties(dtype):
    """Each tie of both types with its neighbours, and the special values."""
    grids = [np.unique(abs(CODES.view(name).astype(dtype))) for name in TYPES]
    ties = np.concatenate([(grid[1:] + grid[:-1]) / 2 for grid in grids] + [[464, 61440]])
    ties = ties.astype(dtype)
    limits = np.finfo(dtype)
    ends = np.array([limits.max, limits.smallest_subnormal, 480, 65536, 1e30], dtype)
    sizes = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), ends, *grids])
    return np.concatenate([sizes, -sizes])


def sources():
    words = np.arange(1 << 16, dtype=np.uint16)
    floats = [words.view("float16"), words.view("bfloat16"), beside_ties("f4"), beside_ties("f8")]
    wide = [np.append(words, [1 << 24 | 1, np.iinfo(t).max]).astype(t) for t in ("i4", "u4", "i8")]
    return [*floats, *wide, words.view("int16"), words, CODES.view("int8"), CODES, CODES > 7]


def nearest(x, dtype):
    """Old versions of ml_dtypes round a float64 twice, unless the first rounding is to odd."""
    x = x.astype(np.float64)
    single = x.astype(np.float32)
    odd = (single.view(np.uint32) - (abs(single) > abs(x))) | (single != x)
    return np.where(x == x, odd.view(np.float32), single).astype(dtype)


def test_every_code_widens(target):
    types = [*FLOATS, "bool", "int32"]
    arrays = [CODES.view(dtype) for dtype in TYPES]
    results = run(target, lambda *xs: [x.astype(to) for x in xs for to in types], *arrays)
    for x in arrays:
        wide = x.astype(np.float32)
        for to in types:
            assert_same(results.pop(0), wide.astype(to))


def test_every_short_input_and_every_tie_narrows(target):
    arrays = sources()
    results = run(target, lambda *xs: [x.astype(to) for x in xs for to in TYPES], *arrays)
    for x in arrays:
        for to in TYPES:
            assert_same(results.pop(0), nearest(x, to))


def moves(x, indices):
    written = x.copy()
    written[indices] = x[::-1][:3]
    written[1:, 5:9] = x[:-1, :4]
    pairs = kiln.stack([x[:, :64], x[:, 3:67]], axis=-1)
    chosen = kiln.where(kiln.arange(x.shape[1]) % 3 == 0, x, x[::-1, ::-1])
    joined = kiln.concat([x[:, 1:], x[:, ::2]], axis=1)
    return x.T.copy(), written, pairs, chosen, joined, x[indices], np.pad(x, 1), x[:2, :2].copy()


@pytest.mark.parametrize("columns", [67, 128])
def test_moves_keep_every_bit(device, columns):
    bits = np.random.default_rng(0).integers(0, 256, (40, columns), np.uint8)
    indices = np.array([7, 0, 39])
    function = kiln.jit(lambda x, i: [y.view("uint8") for y in moves(x.view("float8_e5m2"), i)])
    results = function(*(kiln.asarray(x, device=device) for x in (bits, indices)))
    expected = kiln.jit(moves)(bits, indices)
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted)


def product(x, w, scale):
    return (x @ w.astype(x.dtype).T) * scale


@pytest.mark.parametrize("dtype", TYPES)
def test_a_product_widens_its_weights(device, dtype):
    random = np.random.default_rng(0)
    x, w = random.integers(-1, 2, (1, 256)), random.integers(-4, 5, (24, 256)) / 2
    given = x.astype("bfloat16"), w.astype(dtype), np.full(24, 2, "bfloat16")
    result = kiln.jit(product)(*(kiln.asarray(each, device=device) for each in given))
    np.testing.assert_array_equal(result.numpy(), (x @ w.T * 2).astype("bfloat16").astype("f"))


def test_real_compilers(real_nvrtc, real_hiprtc, tmp_path):
    def casts(x, y):
        return x.astype("bfloat16"), y.astype("float32").astype(x.dtype)

    module = kiln.jit(casts).module(*(kiln.Spec((4096,), dtype) for dtype in TYPES), name="f")
    for target in ("cuda:sm_80", "cuda:sm_89", "hip:gfx942"):
        link(target, module).dump(tmp_path / target)
    for arch, converts in (("sm_80", False), ("sm_89", True)):
        assembly = (tmp_path / f"cuda:{arch}" / "device.ptx").read_text()
        assert ("cvt.rn.f16x2.e4m3x2" in assembly) == converts


@pytest.mark.parametrize("dtype", TYPES)
def test_numpys_arrays(dtype):
    def function(x, y, whole):
        whole[...] = x
        y[::2] = x[::2]
        narrowed = y.astype(x.dtype)
        return (
            x.astype("int8"),
            np.asarray(x, "uint32"),
            narrowed,
            np.where(y > 0, x, 1.5),
            y,
            whole,
        )

    def arguments():
        return CODES.view(dtype), np.linspace(-500, 500, 256, dtype="f"), np.zeros(256, "int16")

    for got, wanted in zip(kiln.jit(function)(*arguments()), function(*arguments()), strict=True):
        assert got.dtype == wanted.dtype
        assert_same(got, wanted)


@pytest.mark.parametrize("dtype", TYPES)
def test_kilns_arrays(device, dtype):
    assert_same(kiln.asarray(CODES.view(dtype), device=device).numpy(), CODES.view(dtype))
    for x in sources():
        assert_same(kiln.asarray(x, dtype=dtype).numpy(), nearest(x, dtype))
    assert kiln.asarray([[1.1]], dtype=dtype, device=device).dtype is getattr(kiln, dtype)
    ours, theirs = kiln.finfo(dtype), ml_dtypes.finfo(dtype)
    for name in ("bits", "eps", "max", "min", "smallest_normal"):
        assert getattr(ours, name) == float(getattr(theirs, name))


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x: x + x, lambda x: x * np.ones(4, "f"), lambda x: x < 1, lambda x: -x),
        *(np.sum, np.max, np.argmax, np.cumsum, np.var, np.sort, lambda x: x @ x),
        *(lambda x: np.float_power(x, 2), lambda x: np.linspace(x, 1)),
        *(lambda x: kiln.softmax(x), lambda x: np.add.at(x, [0], x[0])),
        *(lambda x: kiln.random.uniform(0, (2,), x.dtype), lambda x: kiln.concat([x, [1.0]])),
    ],
)
def test_arithmetic_is_refused(function):
    with pytest.raises(kiln.Error, match=r"float8_e4m3fn.*convert"):
        kiln.jit(function)(np.ones(4, "float8_e4m3fn"))


TEXT = """kir 1
function "f" {
  parameter @x: float8_e4m3fn[4]
  parameter @on: bool[4]
  @y: float8_e4m3fn[4] = VALUE
  return @y
}
"""


def test_text_and_saved_programs(device, tmp_path):
    module = kiln.Module.parse(TEXT.replace("VALUE", "select(@on[i0], @x[i0], -0.3:float8_e4m3fn)"))
    assert kiln.Module.parse(str(module)) == module
    link(device, module).save(tmp_path / "f.kiln")
    function = kiln.load(tmp_path / "f.kiln")["f"]
    on = kiln.asarray([True, False, False, True], device=device)
    x = kiln.asarray([1, 2, 3, 448], dtype="float8_e4m3fn", device=device)
    assert function(x, on).numpy().tolist() == [1, -0.3125, -0.3125, 448]
    with pytest.raises(kiln.Error, match=r"float8_e4m3fn.*float8_e5m2|float8_e5m2.*float8_e4m3fn"):
        function(kiln.asarray(x, dtype="float8_e5m2"), on)
    with pytest.raises(kiln.Error, match="float8 is for storage"):
        kiln.Module.parse(TEXT.replace("VALUE", "add(@x[i0], @x[i0])"))
