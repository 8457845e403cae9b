"""The sort template, on both sides of the sizes at which it changes its method."""

import re

import numpy as np
import pytest

import kiln


def sample(shape, dtype):
    """Has many ties, and every special value of the type."""
    random = np.random.default_rng(shape[-1])
    if dtype == "bool":
        return random.random(shape) < 0.5
    size = np.dtype(dtype).itemsize
    choices = np.frombuffer(random.bytes(size * max(shape[-1] // 2, 1)), dtype)
    if choices.dtype.kind == "f":
        special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal]
    else:
        special = [0, np.iinfo(dtype).min, np.iinfo(dtype).max]
    is_special = random.random(shape) < 0.2
    return np.where(
        is_special, random.choice(np.array(special, dtype), shape), random.choice(choices, shape)
    )


def falling_order(x):
    """Stable, so equal elements keep their order."""
    return (x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True))[..., ::-1]


def assert_elements(got, x, positions):
    got, want = got.numpy(), np.take_along_axis(x, positions, -1)
    np.testing.assert_array_equal(got, want, strict=True)
    if x.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


def assert_sorted(results, x, positions):
    np.testing.assert_array_equal(results[1].numpy(), positions, strict=True)
    assert_elements(results[0], x, positions)


def run_each(function, device, arrays):
    """With one link."""
    together = kiln.jit(lambda arrays: [function(x) for x in arrays])
    return zip(together([kiln.asarray(x, device=device) for x in arrays]), arrays, strict=True)


def with_positions(x):
    return kiln.sort(x), kiln.argsort(x)


def test_fixed_lengths(device):
    shapes = [(3, 0), (0, 5), (5, 1), (300, 3), (9, 64), (3, 65), (2, 4096), (2, 4097), (1, 40001)]
    for results, x in run_each(with_positions, device, [sample(s, "f4") for s in shapes]):
        assert_sorted(results, x, np.argsort(x, stable=True))


def test_every_width_of_key(device):
    cases = [(40, "bool"), (9000, "i1"), (200, "u2"), (700, "f2"), (33, "i8"), (2600, "f8")]

    def function(x):
        return (kiln.sort(x, descending=True), kiln.argsort(x, descending=True))

    for results, x in run_each(function, device, [sample((2, n), dtype) for n, dtype in cases]):
        assert_sorted(results, x, falling_order(x))


def test_values_alone(device):
    arrays = [sample((3, 51), "f8"), sample((2, 300), "f4"), sample((1, 9000), "u4")]
    for result, x in run_each(lambda x: kiln.sort(x, stable=False), device, arrays):
        np.testing.assert_array_equal(result.numpy(), np.sort(x), strict=True)


def test_the_first_few_ranks(device):
    rising = np.arange(9000, dtype="f4")[None]
    arrays = [sample((2, 500), "f8"), sample((2, 8200), "f4"), rising, np.zeros((1, 4100), "u1")]

    def function(x):
        return [kiln.top_k(x, k) for k in (0, 1, 40)]

    for all_results, x in run_each(function, device, arrays):
        for results, k in zip(all_results, (0, 1, 40), strict=True):
            assert_sorted(results, x, falling_order(x)[:, :k])


def test_one_symbolic_link_serves_every_length(device):
    function = kiln.jit(lambda x, k: (with_positions(x), kiln.top_k(x, k)), dynamic=True)
    links = kiln.stats()["links"]
    for length, k in [(5000, 20), (0, 0), (2, 2), (64, 5), (65, 65), (4096, 9), (4200, 4000)]:
        x = sample((2, length), "f2")
        rising, first = function(kiln.asarray(x, device=device), k)
        assert_sorted(rising, x, np.argsort(x, stable=True))
        assert_sorted(first, x, falling_order(x)[:, :k])
    assert kiln.stats()["links"] == links + 1


def test_wavefronts_of_64_lanes(simulator):
    arrays = [sample((2, length), "f2") for length in (100, 4200)]

    def function(x):
        return (with_positions(x), kiln.top_k(x, 3))

    for (rising, first), x in run_each(function, "hip:0", arrays):
        assert_sorted(rising, x, np.argsort(x, stable=True))
        assert_sorted(first, x, falling_order(x)[:, :3])


def test_a_very_long_row_on_a_real_gpu(real_gpu):
    x = sample((1, 3_000_001), "f4")
    function = kiln.jit(lambda x: (with_positions(x), kiln.top_k(x, 100)))
    rising, first = function(kiln.asarray(x, device=real_gpu))
    assert_sorted(rising, x, np.argsort(x, stable=True))
    assert_sorted(first, x, falling_order(x)[:, :100])


def schedules(target, folder, function, length):
    text = str(kiln.jit(function).module(kiln.Spec((2, length), "float16"), name="f"))
    compiler = kiln.Compiler(target)
    compiler.add(kiln.Module.parse(text.replace('"f" {', '"f" exact_layouts {')))
    compiler.link().dump(folder)
    source = folder / ("device.cu" if target.startswith("cuda") else "device.hip")
    return re.findall(r"// sort (\w+)", source.read_text())


def test_nvrtc_compiles_it_and_the_passes_share_their_kernels(real_nvrtc, tmp_path):
    assert (
        schedules("cuda:sm_90", tmp_path, lambda x: kiln.argsort(x.astype("f4")), 300_000)
        == ["radix"] * 5
    )


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_hiprtc_compiles_it(real_hiprtc, arch, tmp_path):
    assert schedules(f"hip:{arch}", tmp_path, lambda x: kiln.argsort(x), 100) == ["block"]


RANKS = """kir 1
function "f" {
  symbol $n: size
  parameter @x: uint32[2, $n]
  @keys: uint32[2, 3] over [$n] = sort.7(i1 * 2 + 1, @x[i0, i2])[0]
  @positions: int64[2, 3] over [$n] = int64(sort.7(i1 * 2 + 1, @x[i0, i2])[1])
  @wild: uint32[2, 3] over [$n] = sort.7(i1 * 1000000 - 1000000, @x[i0, i2])[0]
  return @keys, @positions, @wild
}
"""


def test_text_picks_any_ranks_and_stays_in_memory(device):
    compiler = kiln.Compiler(device)
    compiler.add(kiln.Module.parse(RANKS))
    function = compiler.link()["f"]
    for length in (6, 100, 9000):
        x = sample((2, length), "u4")
        keys, positions, _ = function(kiln.asarray(x, device=device))
        assert_sorted((keys, positions), x % 128, np.argsort(x % 128, stable=True)[:, 1:6:2])


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "u8"])
def test_many_integers_are_looked_up_in_a_table(device, dtype):
    generator, limits = np.random.default_rng(0), np.iinfo(dtype)
    ends = np.array([limits.min, limits.max, 0, 1], dtype)
    near = generator.integers(0, 120, 50).astype(dtype)
    compiled = kiln.jit(lambda x, among: np.isin(x, among), dynamic=dtype == "i8")
    for among in (near, limits.max - near, limits.min + near, np.append(near[4:], ends)):
        x = np.append(generator.choice(among, 17_000) + generator.choice(ends, 17_000), ends)
        found = compiled(*(kiln.asarray(each, device=device) for each in (x, among)))
        np.testing.assert_array_equal(found.numpy(), np.isin(x, among, kind="sort"))
