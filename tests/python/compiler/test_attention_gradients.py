"""The gradient of attention as the builder writes it, against float64."""

import random

import ml_dtypes
import numpy as np
import pytest

import kiln
from kiln import _core
from tests.python.compiler.test_attention import normal, operands
from tests.python.support.programs import SOAK, link

TOLERANCES = {"bfloat16": 1e-2, "float32": 3e-6, "float16": 1.5e-3}
SCALE, CAP = 0.2, 4.0


def module_for(arrays, causal, capped, symbolic):
    """The arrays are the queries, keys and values, the result's gradient, and perhaps a mask."""
    builder = _core.TorchBuilder("f", True)
    shapes = [list(x.shape) for x in arrays]
    if symbolic:
        queries, keys = (builder.symbol("size", f"n{at}", shapes[at][2]) for at in range(2))
        for shape, length in zip(shapes, (queries, keys, keys, queries, queries), strict=False):
            shape[2] = length
        for shape in shapes[4:]:
            shape[3] = keys
    q, k, v, g, *given = (
        builder.tensor_parameter(f"x{at}", x.dtype.name, shapes[at], [])
        for at, x in enumerate(arrays)
    )
    scale, one = builder.constant(SCALE), builder.constant(1.0)
    products, scores, mask = builder.scaled_scores(q, k, (*given, None)[0], scale, causal)

    def apply(name, x, y):
        return builder.elementwise(name, [x, builder.constant(y) if type(y) is float else y])

    if capped:
        ratio = builder.elementwise("tanh", [apply("divide", scores, CAP)])
        scores = apply("multiply", ratio, CAP)
    y, dtype = builder.attend((products, scores, mask), v), arrays[0].dtype.name
    saved = [
        builder.softmax_statistic((products, scores, mask), x, dtype) for x in ("max", "log_total")
    ]
    weights, slopes = builder.score_gradient(scores, (v, y, saved), g, None)
    if capped:
        slopes = apply(
            "subtract", slopes, apply("multiply", slopes, apply("multiply", ratio, ratio))
        )
    weights, slopes, heads = (products, weights, mask), (products, slopes, mask), shapes[1][1]
    results = [
        builder.sum_over_keys(slopes, k, scale),
        builder.sum_over_queries(slopes, q, scale, heads),
        builder.sum_over_queries(weights, g, one, heads),
        builder.sum_weights(weights, [1, 2]),
    ]
    return builder.finish([y, *results])


def reference(arrays, causal, capped):
    heads = arrays[1].shape[1]
    q, k, v, g = (
        np.repeat(x.astype("float64"), arrays[0].shape[1] // x.shape[1], 1) for x in arrays[:4]
    )
    scores = q @ k.mT * SCALE
    ratio = np.tanh(scores / CAP) * capped
    scores = ratio * CAP if capped else scores
    for mask in [np.tri(*scores.shape[2:], dtype=bool)] if causal else arrays[4:]:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype("float64")
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    y = weights @ v
    slopes = weights * (g @ v.mT - (g * y).sum(-1, keepdims=True)) * (1 - ratio**2) * SCALE
    by_key = slopes.mT @ q, weights.mT @ g
    by_key = (x.reshape(len(x), heads, -1, *x.shape[2:]).sum(2) for x in by_key)
    return y, slopes @ k, *by_key, weights.sum((1, 2), keepdims=True)


@pytest.mark.parametrize("seed", range(100 if SOAK else 3))
def test_random_cases(device, seed):
    draw = random.Random(seed).choice
    kind = ("bias", "mask", "causal", "none")[seed % 4]
    dtype = [*TOLERANCES][seed % 3]
    queries, keys, depth = draw([3, 66, 140]), draw([9, 70, 260]), draw([16, 32, 40])
    sizes = 1, draw([1, 2]), draw([1, 2]), queries, keys, depth, draw([depth, depth, 24])
    arrays = operands(*sizes, dtype)
    arrays.append(normal((*arrays[0].shape[:3], sizes[-1]), dtype, 3))
    bias = normal((1, 1, queries, keys), dtype, 4)
    is_hidden = (np.arange(keys) // 128 == 1) | (np.arange(queries) == 1)[:, None]
    if kind == "mask":
        arrays.append((bias > -1) & ~is_hidden)
    elif kind == "bias":
        # A row of float16's least number would not absorb its scores, and yet round them.
        bias[0, 0, is_hidden] = -np.inf if dtype == "float16" else ml_dtypes.finfo(bias.dtype).min
        arrays.append(bias)
    options = kind == "causal", kind != "bias" and draw([False, True])
    module = module_for(arrays, *options, symbolic=draw([False, True]))
    results = link(device.partition(":")[0], module)["f"](
        *(kiln.asarray(x, device=device) for x in arrays)
    )
    for got, expected in zip(results, reference(arrays, *options), strict=True):
        bound = TOLERANCES[dtype] * (1 + np.abs(expected).max())
        np.testing.assert_allclose(got.numpy().astype("float64"), expected, rtol=0, atol=bound)
