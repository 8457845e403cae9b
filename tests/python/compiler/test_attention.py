"""Attention in the IR, and its template on both sides of each choice that it makes."""

import random

import ml_dtypes
import numpy as np
import pytest

import kiln
from kiln import _core
from tests.python.support.programs import SOAK, link

TOLERANCES = {"float32": 3e-6, "float64": 1e-12, "float16": 1e-3, "bfloat16": 8e-3}


def normal(shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return values.astype(getattr(ml_dtypes, dtype, dtype))


def operands(batch, heads, shared, queries, keys, depth, width, dtype="float32"):
    shapes = [(heads * shared, queries, depth), (heads, keys, depth), (heads, keys, width)]
    return [normal((batch, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


def reference(q, k, v, mask=None, causal=False):
    q, k, v = (np.repeat(x.astype("float64"), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * 0.125
    if causal:
        mask = np.tri(*scores.shape[2:], dtype=bool)
    if mask is not None:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype("float64")
    with np.errstate(invalid="ignore"):
        greatest = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - greatest)
        return np.where(greatest == -np.inf, 0, weights / weights.sum(-1, keepdims=True) @ v)


def module_for(*arrays, causal=False, symbolic=False):
    builder = _core.TorchBuilder("attend", True)
    shapes = [list(x.shape) for x in arrays]
    if symbolic:
        batch, queries, keys = (builder.symbol("size", name, 3) for name in "bqk")
        for shape, length in zip(shapes, (queries, keys, keys, queries), strict=False):
            shape[0], shape[2] = batch, length
        for shape in shapes[3:]:
            shape[3] = keys
    q, k, v, *mask = (
        builder.tensor_parameter(f"x{at}", x.dtype.name, shapes[at], [])
        for at, x in enumerate(arrays)
    )
    scale = builder.constant(0.125)
    scores = builder.scaled_scores(q, k, (*mask, None)[0], scale, causal)
    module = builder.finish([builder.attend(scores, v)])
    assert kiln.Module.parse(str(module)) == module
    return module


def run(program, device, *arrays):
    return program["attend"](*(kiln.asarray(x, device=device) for x in arrays))


def check(device, *arrays, causal=False, program=None, expected=None):
    program = program or link(device.partition(":")[0], module_for(*arrays, causal=causal))
    got = run(program, device, *arrays).numpy()
    expected = reference(*arrays, causal=causal) if expected is None else expected
    tolerance = TOLERANCES[arrays[0].dtype.name]
    np.testing.assert_allclose(got.astype("float64"), expected, rtol=tolerance, atol=tolerance)


# Batch, heads of keys, heads that share each, queries, keys, and the sizes of a key and a value.
SHAPES = {
    "one block": ((2, 2, 1, 1, 37, 64, 64), "bfloat16"),
    "a cluster": ((1, 2, 4, 1, 600, 64, 64), "bfloat16"),
    "two kernels": ((1, 1, 3, 1, 1300, 128, 128), "float16"),
    "an uneven last tile": ((9, 8, 7, 1, 5, 80, 96), "float16"),
    "several steps": ((1, 1, 5, 2, 4300, 24, 24), "bfloat16"),
    "two vectors a thread": ((1, 1, 2, 3, 70, 256, 256), "float32"),
    "odd sizes": ((1, 2, 1, 2, 150, 33, 7), "float32"),
    "plain reductions": ((2, 1, 2, 3, 19, 8, 5), "float64"),
    "one key": ((1, 2, 2, 2, 1, 1, 1), "float32"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(device, name):
    shape, dtype = SHAPES[name]
    batch, _, _, queries, keys, *_ = shape
    ends = np.random.default_rng(0).integers(keys // 3, keys, (batch, 1, queries, 1))
    check(device, *operands(*shape, dtype), np.arange(keys) <= ends)


@pytest.mark.parametrize("seed", range(150 if SOAK else 4))
def test_random_shapes(gpu, seed):
    r = random.Random(seed)
    depth = r.choice([1, 5, 24, 32, 64, 80, 96, 100, 128, 192, 256])
    counts = [r.choice(x) for x in ([1, 3], [1, 2], [1, 2, 3, 8], [1, 1, 2, 16])]
    keys = r.randint(2, r.choice([9, 200, 3000 // max(counts)]))
    dtype = r.choice(["float32", "float16", "bfloat16"])
    arrays = operands(*counts, keys, depth, r.choice([depth, depth, 40]), dtype)
    shape = [r.choice([1, n]) for n in (counts[0], counts[1] * counts[2], counts[3])]
    noise = normal((*shape, keys), dtype, seed)
    bias = np.where(noise > 1, noise, -np.inf).astype(noise.dtype)
    masks = r.choice([[], [noise > 0], [bias]])
    check(gpu, *arrays, *masks, causal=not masks and r.random() < 0.5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_symbolic_sizes(device, dtype):
    program = None
    for batch, queries, keys in [(2, 3, 50), (1, 1, 2100), (1, 2, 0), (0, 1, 4), (1, 0, 4)]:
        arrays = operands(batch, 1, 2, queries, keys, 32, 32, dtype)
        arrays.append(normal((batch, 1, queries, keys), dtype))
        program = program or link(device.partition(":")[0], module_for(*arrays, symbolic=True))
        check(device, *arrays, program=program)


def test_causal(device):
    check(device, *operands(1, 2, 2, 16, 21, 32, 32), causal=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_special_values(device, dtype):
    q, k, v = operands(7, 1, 2, 1, 300, 32, 32, dtype)
    bias = np.zeros((7, 1, 1, 300), "float32")
    bias[0] = -np.inf
    bias[1] = np.finfo("float32").min
    bias[2, ..., 7] = np.nan
    bias[3, ..., 290] = np.inf
    k[4, 0, 100, 3] = np.nan
    v[5, 0, 200, 3] = np.inf
    bias[6, ..., :280] = -np.inf
    check(device, q, k, v, bias)


@pytest.mark.parametrize("masked", [-np.inf, -65504])
def test_masked_places_are_not_read(gpu, masked):
    q, k, v = operands(1, 1, 4, 1, 256, 64, 64, "float16")
    seen = (np.arange(256) > 40) & (np.arange(256) < 131)
    bias = np.where(seen, 0, masked).astype("float16")[None, None, None]
    expected = reference(q, k, v, bias)
    k[:, :, ~seen] = v[:, :, ~seen] = np.nan
    check(gpu, q, k, v, bias, expected=expected)


def written_out(q, k, v, bias):
    """As Gemma 2 has it."""
    k, v = (kiln.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = kiln.tanh(q @ k.mT * 0.125 / 4) * 4 + bias
    return kiln.softmax(scores.astype("float32"), axis=-1).astype(q.dtype) @ v


def both_ways(q, k, v, seen):
    """As GPT-2 has it, where a row may be masked in part by each mask."""
    least = float(np.finfo("float32").min)
    causal = kiln.arange(k.shape[2]) <= kiln.arange(q.shape[2])[:, None] + 9
    scores = kiln.where(causal, q @ k.mT / 8, least) + kiln.where(seen, 0, least).astype(q.dtype)
    return kiln.softmax(scores, axis=-1) @ v


def on_both(gpu, function, arrays):
    """In each case here, what is written out stays so on one of them."""
    jitted = kiln.jit(function)
    results = [jitted(*(kiln.asarray(x, device=at) for x in arrays)) for at in (gpu, "cpu")]
    return [np.asarray(x.numpy(), "float32") for x in results]


def attention_kernels(gpu, function, arrays, folder):
    specs = (kiln.Spec(x.shape, x.dtype.name) for x in arrays)
    link(gpu, kiln.jit(function).module(*specs, name="f")).dump(folder)
    return (folder / "fused.txt").read_text().count(" over [300, ")


@pytest.mark.parametrize(("dtype", "passes"), [("float32", 1), ("bfloat16", 2)])
def test_written_out(gpu, dtype, passes, tmp_path):
    q, k, v = operands(3, 2, 2, 2, 300, 48, 48, dtype)
    bias = np.zeros((3, 1, 2, 300), q.dtype)
    bias[0, :, :, 200:] = bias[0, :, 1, :70] = bias[1, :, 0] = ml_dtypes.finfo(q.dtype).min
    bias[2, :, 0] = -np.inf
    assert attention_kernels(gpu, written_out, (q, k, v, bias), tmp_path) >= passes
    got, expected = on_both(gpu, written_out, (q, k, v, bias))
    np.testing.assert_allclose(got, expected, atol=TOLERANCES[dtype] / 4)
    assert np.isnan(got[2, :, 0]).all()
    if dtype == "bfloat16":  # about half would differ if the probabilities were not rounded
        assert (got == expected)[:2].mean() > 0.97


@pytest.mark.parametrize(("dtype", "found_on"), [("float32", "cpu"), ("bfloat16", "cuda")])
def test_written_out_with_many_queries(gpu, dtype, found_on, tmp_path):
    q, k, v = operands(2, 1, 2, 70, 300, 16, 16, dtype)
    bias = np.zeros((2, 1, 70, 300), q.dtype)
    bias[0, :, :, 120:] = bias[0, :, 1, :70] = bias[1, :, 0] = ml_dtypes.finfo(q.dtype).min
    bias[1, :, 1] = -np.inf
    arrays = q, k, v, bias
    for at in ("cpu", "cuda"):
        count = attention_kernels(gpu if at == "cuda" else at, written_out, arrays, tmp_path / at)
        assert count == (at == found_on)
    got, expected = on_both(gpu, written_out, arrays)
    np.testing.assert_allclose(got, expected, atol=TOLERANCES[dtype])
    assert np.isnan(got[1, :, 1]).all()


def test_masks_that_only_together_hide_a_row(gpu, tmp_path):
    arrays = [*operands(1, 2, 1, 3, 300, 32, 32), np.arange(300) > 9]
    assert attention_kernels(gpu, both_ways, arrays, tmp_path) > 0
    np.testing.assert_allclose(*on_both(gpu, both_ways, arrays), atol=3e-6)


def test_what_is_not_found(gpu, tmp_path):
    def returns_weights(q, k, v):
        weights = kiln.softmax(q @ k.mT, axis=-1)
        return weights @ v, weights

    def over_queries(q, k, v):
        return kiln.softmax(q @ k.mT, axis=-2) @ v

    def scales_weights(q, k, v):
        return (kiln.softmax(q @ k.mT, axis=-1) * 2) @ v

    def writes_between(q, k, v):
        scores = q @ k.mT
        k *= 2
        return kiln.softmax(scores, axis=-1) @ v

    for function in (returns_weights, over_queries, scales_weights, writes_between):
        arrays = operands(1, 1, 1, 2, 300, 8, 8)
        assert attention_kernels(gpu, function, arrays, tmp_path / function.__name__) == 0


def text_of(value, reduced="40, 16", before=""):
    return f"""kir 1
function "attend" {{
  parameter @q: float32[3, 16]
  parameter @k: float32[40, 16]
  parameter @pages: int64[40]
  {before}
  @y: float32[3, 16] over [{reduced}] = {value}
  return @y
}}"""


DOT = "dot(@q[i0, i3], @k[i2, i3])"


def test_scores_and_values_are_expressions(device):
    paged = "@p: float32[40, 16] = @k[check_index(true, @pages[i0], 40), i1]"
    attend = "attend(tanh(dot(@q[i0, i3], @p[i2, i3])), exp(@p[i2, i1]), i2 < i0 * 9 + 1)"
    program = link(
        device,
        kiln.Module.parse(text_of(f"{attend}[0] - {attend}[1] - log({attend}[2])", before=paged)),
    )
    q, k, pages = normal((3, 16)), normal((40, 16)), np.arange(40)[::-1].copy()
    weights = np.exp(np.tanh(q @ k[pages].T)) * (np.arange(40) <= np.arange(3)[:, None] * 9)
    total = weights.sum(1, keepdims=True)
    expected = weights @ np.exp(k[pages]) / total - np.log(total)
    check(device, q, k, pages, program=program, expected=expected)

    pages[39] = 40  # which no query sees
    with pytest.raises(IndexError):
        run(program, device, q, k, pages).numpy()


@pytest.mark.parametrize(
    ("value", "reduced", "message"),
    [
        (DOT, "40, 16", "only in the score"),
        ("attend(@k[i2, 0], @k[i2, i1], true)[0]", "40", "three reduced axes"),
        (f"attend({DOT}, @k[i2, i1], true)[0]", "40, 0", "never 0"),
        (f"attend({DOT}, @k[i2, i3], true)[0]", "40, 16", "outside dot"),
        (f"attend({DOT}, {DOT}, true)[0]", "40, 16", "in its score"),
        ("attend(dot.1(@q[i0, i3], @k[i2, i3]), 1:float32, true)[0]", "40, 16, 16", "second"),
        (f"attend({DOT}, 1:float32, true)[0] + {DOT}", "40, 16", "no other reduction"),
        (f"attend({DOT}, 1:float32, true)[3]", "40, 16", "no part 3"),
        (f"attend.linear({DOT}, 1:float32, true)[1]", "40, 16", "does not take"),
        (f"attend({DOT}, 1:float64, true)[0]", "40, 16", "does not take"),
        ("attend(dot(), 1:float32, true)[0]", "40, 16", "takes 2 operands"),
        ("attend()", "40, 16", "takes 3 operands"),
    ],
)
def test_refusals(value, reduced, message):
    with pytest.raises(ValueError, match=message):
        kiln.Module.parse(text_of(value, reduced))


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_it_compiles_for_amd(real_hiprtc, arch):
    module = module_for(*operands(1, 2, 4, 1, 1024, 64, 64, "bfloat16"), np.ones(1024, bool))
    assert link(f"hip:{arch}", module).stats["kernels"] == 2


def test_warps_of_64_lanes(simulator):
    check("hip:0", *operands(1, 2, 4, 1, 400, 64, 64, "bfloat16"), np.arange(400) < 211)
