"""Stages that attend with several dots, and those that share a kernel, written as text."""

import ml_dtypes
import numpy as np
import pytest

import kiln
from tests.python.support.programs import link

SCALE = 0.125


def text_of(heads, shared, queries, keys, depth, width, dtype="float32"):
    """Causal attention with its log-sum-exp, and then its gradients."""
    how = "relaxed" if dtype == "float32" else "coarse"
    second = "dot" if depth == width else "dot.1"
    depths = f"{depth}" if depth == width else f"{depth}, {width}"
    along = "i4" if depth == width else "i5"
    all_heads, scale = heads * shared, f"{SCALE}:float32"

    def load(name, *indices):
        return f"float32(@{name}[{', '.join(indices)}])"

    head = f"floor_div(i0, {shared})"
    score = f"dot({load('q', 'i0', 'i1', 'i4')}, {load('k', head, 'i3', 'i4')}) * {scale}"
    forward = f"attend.{how}({score}, {load('v', head, 'i3', 'i2')}, i3 <= i1)"
    statistics = f"attend.{how}({score}, 0:float32, i3 <= i1)"
    slope = f"{second}({load('g', 'i0', 'i1', along)}, {load('v', head, 'i3', along)})"
    by_query = f"exp.{how}({score} - @lse[i0, i1, 0]) * ({slope} - @delta[i0, i1])"
    # Here the rows are keys, and the sum runs over the queries of all heads that share them.
    at = (f"i0 * {shared} + floor_div(i3, {queries})", f"mod(i3, {queries})")
    score = f"dot({load('k', 'i0', 'i1', 'i4')}, {load('q', *at, 'i4')}) * {scale}"
    weight = f"exp.{how}({score} - @lse[{', '.join(at)}, 0])"
    slope = f"{second}({load('v', 'i0', 'i1', along)}, {load('g', *at, along)})"
    by_key = f"{weight} * ({slope} - @delta[{', '.join(at)}])"
    linear, mask = f"attend.linear.{how}", f"i1 <= {at[1]}"
    return f"""kir 1
function "f" exact_layouts {{
  parameter @q: {dtype}[{all_heads}, {queries}, {depth}]
  parameter @k: {dtype}[{heads}, {keys}, {depth}]
  parameter @v: {dtype}[{heads}, {keys}, {width}]
  parameter @g: {dtype}[{all_heads}, {queries}, {width}]
  @y: {dtype}[{all_heads}, {queries}, {width}] over [{keys}, {depth}] = {dtype}({forward}[0])
  @lse: float32[{all_heads}, {queries}, 1] over [{keys}, {depth}] = {{
    {statistics}[1] + log({statistics}[2])
  }}
  @delta: float32[{all_heads}, {queries}] over [{width}] = {{
    reduce.sum({load("g", "i0", "i1", "i2")} * {load("y", "i0", "i1", "i2")})
  }}
  @dq: {dtype}[{all_heads}, {queries}, {depth}] over [{keys}, {depths}] = {{
    {dtype}({linear}({by_query}, {load("k", head, "i3", "i2")}, i3 <= i1)[0] * {scale})
  }}
  @dk: {dtype}[{heads}, {keys}, {depth}] over [{shared * queries}, {depths}] = {{
    {dtype}({linear}({by_key}, {load("q", *at, "i2")}, {mask})[0] * {scale})
  }}
  @dv: {dtype}[{heads}, {keys}, {width}] over [{shared * queries}, {depths}] = {{
    {dtype}({linear}({weight}, {load("g", *at, "i2")}, {mask})[0])
  }}
  return @y, @lse, @dq, @dk, @dv
}}
"""


def reference(q, k, v, g):
    q, k, v, g = (x.astype("float64") for x in (q, k, v, g))
    heads = len(k)
    k, v = (np.repeat(x, len(q) // heads, 0) for x in (k, v))
    scores = np.where(np.tri(q.shape[1], k.shape[1], dtype=bool), q @ k.mT * SCALE, -np.inf)
    lse = np.log(np.exp(scores).sum(-1, keepdims=True))
    weights = np.exp(scores - lse)
    y = weights @ v
    slopes = weights * (g @ v.mT - (g * y).sum(-1, keepdims=True)) * SCALE
    by_key = [x.reshape(heads, -1, *x.shape[1:]).sum(1) for x in (slopes.mT @ q, weights.mT @ g)]
    return y, lse, slopes @ k, *by_key


def check(device, heads, shared, queries, keys, depth, width, dtype="float32"):
    module = kiln.Module.parse(text_of(heads, shared, queries, keys, depth, width, dtype))
    assert kiln.Module.parse(str(module)) == module
    rows = [(heads * shared, queries), (heads, keys), (heads, keys), (heads * shared, queries)]
    random = np.random.default_rng(0)
    arrays = [
        random.standard_normal((*shape, size)).astype(getattr(ml_dtypes, dtype, dtype))
        for shape, size in zip(rows, (depth, depth, width, width), strict=True)
    ]
    program = link(device.partition(":")[0], module)
    results = program["f"](*(kiln.asarray(x, device=device) for x in arrays))
    tolerance = 1e-5 if dtype == "float32" else 3e-2
    for got, expected in zip(results, reference(*arrays), strict=True):
        np.testing.assert_allclose(
            got.numpy().astype("float64"), expected, rtol=tolerance, atol=tolerance
        )


@pytest.mark.parametrize("case", [(1, 2, 40, 33, 16, 16, "bfloat16"), (2, 1, 33, 40, 16, 8)])
def test_gradients_are_linear_attention(device, case):
    check(device, *case)
