"""kiln.attention, against the same formulas in float64."""

import functools
import random

import ml_dtypes
import numpy as np
import pytest

import kiln
from tests.python.support.programs import SOAK

TOLERANCES = {"float32": 1e-5, "bfloat16": 1.5e-2, "float64": 1e-12, "float16": 2e-3}

# Each works on broadcast positions too. `t` has the captured tensors.
SCORES = {
    "capped": lambda t, s, b, h, i, j: 3 * np.tanh(s / 3),
    "plain": None,
    "alibi": lambda t, s, b, h, i, j: s - t["slopes"][h] * abs(i - j),
    "buckets": lambda t, s, b, h, i, j: s + t["slopes"][t["buckets"][abs(i - j)]],
    "bias": lambda t, s, b, h, i, j: np.where(i == 1, -np.inf, s + t["bias"][i, j, h]),
}
MASKS = {
    "window": lambda t, b, h, i, j: (i >= j) & (i - j < 70),
    "documents": lambda t, b, h, i, j: (t["documents"][b, i] == t["documents"][b, j]) & (j != i),
    "none": None,
    "tensor": lambda t, b, h, i, j: (t["bias"][i, j, 0] > 0) | (j < 128),
    "prefix": lambda t, b, h, i, j: (j < b * 7) | ((i > j) & ((i + h) % 3 != 0)),
    "causal": lambda t, b, h, i, j: i >= j,
}


def attend(score, mask, q, k, v, t):
    functions = (x and functools.partial(x, t) for x in (SCORES[score], MASKS[mask]))
    return kiln.attention(q, k, v, *functions)


def exact(score, mask, q, k, v, t):
    q, k, v = (np.repeat(x.astype("float64"), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT / np.sqrt(q.shape[3])
    places = np.indices(scores.shape, sparse=True)
    if SCORES[score]:
        scores = SCORES[score](t, scores, *places)
    if MASKS[mask]:
        scores = np.where(MASKS[mask](t, *places), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def arguments_for(sizes, dtype, seed=0):
    batch, heads, shared, queries, keys, depth, width = sizes
    rng, longest = np.random.default_rng(seed), max(queries, keys)
    shapes = [(heads * shared, queries, depth), (heads, keys, depth), (heads, keys, width)]
    kind = getattr(ml_dtypes, dtype, dtype)
    tables = {
        "slopes": rng.random(heads * shared, "float32") / 8,
        "buckets": rng.integers(heads * shared, size=longest),
        "bias": rng.standard_normal((queries, keys, heads * shared), "float32"),
        "documents": (rng.random((batch, longest)) < 0.01).cumsum(1),
    }
    return *(rng.standard_normal((batch, *shape)).astype(kind) for shape in shapes), tables


def check(function, device, score, mask, arguments):
    *operands, tables = arguments
    on_device = functools.partial(kiln.asarray, device=device)
    tables = {name: on_device(x) for name, x in tables.items()}
    got = function(score, mask, *map(on_device, operands), tables)
    assert got.dtype.name == operands[0].dtype.name
    tolerance = TOLERANCES[got.dtype.name]
    expected = exact(score, mask, *arguments)
    np.testing.assert_allclose(
        got.numpy().astype("float64"), expected, rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("seed", range(120 if SOAK else 5))
def test_random_cases_agree_with_float64(device, seed):
    draw = random.Random(seed).choice
    lengths = draw([1, 20, 70, 130]), draw([5, 64, 129, 260, 300])
    depth = draw([8, 32, 40])
    sizes = draw([1, 2]), draw([1, 2]), draw([1, 2]), *lengths, depth, draw([depth, depth, 24])
    score, mask = [*SCORES][seed % len(SCORES)], [*MASKS][seed % len(MASKS)]
    dtype = [*TOLERANCES][(seed + seed // 12) % len(TOLERANCES)]
    check(kiln.jit(attend), device, score, mask, arguments_for(sizes, dtype, seed))


def test_lengths_may_be_symbolic_or_empty():
    function = kiln.jit(attend)
    for queries, keys in [(20, 300), (33, 280), (150, 7), (0, 9), (5, 0)]:
        arguments = arguments_for((2, 1, 2, queries, keys, 8, 8), "float32")
        check(function, "cpu", "alibi", "documents", arguments)


def test_it_works_on_real_arrays_and_captures_them():
    q, k, v, t = arguments_for((1, 1, 2, 9, 12, 8, 8), "float32")
    slopes = t["slopes"]
    got = kiln.attention(q, k, v, score=lambda s, b, h, i, j: s - kiln.take(slopes, h) * abs(i - j))
    assert type(got) is np.ndarray
    np.testing.assert_allclose(got, exact("alibi", "none", q, k, v, t), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((2, 4, 8), "f")}, ValueError, "batch, heads, length, size"),
        ({"k": np.ones((1, 2, 4, 7), "f")}, ValueError, "queries and keys"),
        ({"v": np.ones((1, 2, 5, 8), "f")}, ValueError, "scores and values"),
        ({"k": np.ones((1, 3, 4, 8), "f")}, ValueError, "do not fit"),
        (dict.fromkeys("qkv", np.ones((1, 2, 4, 8), "i")), TypeError, "floats"),
        ({"score": lambda s: s}, TypeError, r"function of \(s, b, h, i, j\)"),
        ({"mask": np.ones((4, 4), bool)}, TypeError, "a function or None"),
        ({"mask": lambda b, h, i, j: i - j}, TypeError, "bool"),
        ({"score": lambda s, b, h, i, j: kiln.softmax(s)}, TypeError, "one element"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        kiln.attention(**dict.fromkeys("qkv", np.ones((1, 2, 4, 8), "f")) | change)
