"""float8 tensors give eager's bits, under torch.compile and under kiln.jit."""

import math

import pytest

import kiln
from kiln._base import libraries
from tests.python.support.torch_support import (  # noqa: F401
    compiled,
    counting,
    significant_strides,
    torch,
    torch_device,
)

TYPES = [torch.float8_e4m3fn, torch.float8_e5m2]


def codes(dtype, device):
    return torch.arange(256, device=device).to(torch.uint8).view(dtype)


def assert_same(results, expected):
    """Of a NaN, only that it is one."""
    for at, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        assert (got.dtype, significant_strides(got)) == (wanted.dtype, significant_strides(wanted))
        if got.is_floating_point():
            got, wanted = (
                x.double().nan_to_num(0.1, 0.2, 0.3).view(torch.int64) for x in (got, wanted)
            )
        assert torch.equal(got, wanted), at


def check(function, make, falls_back=(), jit=True):
    expected = function(*make())
    with counting() as grown:
        assert_same(compiled(function)(*make()), expected)
    assert grown["kernels"] > 0
    assert {name.split(".")[1] for name in grown["fallback_ops"]} == set(falls_back)
    if jit:
        assert_same(kiln.jit(function)(*make()), expected)


def test_widening(device):
    types = [*TYPES, torch.half, torch.bfloat16, torch.float, torch.double, torch.bool]
    types += [torch.int8, torch.uint8, torch.int32, torch.int64]
    check(
        lambda *xs: [x.to(to) for x in xs for to in types],
        lambda: [codes(dtype, device) for dtype in TYPES],
    )


def test_narrowing(device):
    words = torch.arange(-(1 << 15), 1 << 15, device=device).to(torch.int16)
    halves = words.view(torch.half)
    # A float64 next to a tie shows whether it is rounded to float32 first.
    near = [halves.float() * (1 + 2**-23), halves.double() * (1 + 2**-40), words.long() * 3]
    check(
        lambda *xs: [x.to(to) for x in xs for to in TYPES],
        lambda: [words, halves, words.view(torch.bfloat16), *near],
    )


def test_versions_that_saturate(monkeypatch):
    monkeypatch.setattr(libraries, "torch_saturates_e4m3", lambda: True)
    torch.compiler.reset()
    x = torch.tensor([465, -1e9, math.inf, math.nan, 3])
    for make in (compiled, kiln.jit):
        result = make(lambda x: x.to(torch.float8_e4m3fn))(x)
        assert_same([result.float()], [torch.tensor([448, -448, 448, math.nan, 3])])


@pytest.mark.parametrize("dtype", TYPES)
def test_a_cache(device, dtype):
    def step(cache, new, at):
        cache[:, 1] = new[:, 0] * 300
        cache[:, at] = new.to(cache.dtype)
        cache[0, 0] = 1.1
        joined = torch.cat([cache[at], torch.zeros_like(cache[:1])])
        return cache, joined.t().contiguous(), torch.where(at[:, None] > 3, cache[:2], cache[2:4])

    new = torch.randn(16, 2, device=device)
    at = torch.tensor([5, 3], device=device)
    # PyTorch makes the number a tensor on the CPU, and a kernel takes no float8 as a scalar.
    in_aten = [] if device == "cpu" else ["copy", "lift_fresh_copy"]
    check(step, lambda: [codes(dtype, device).view(16, 16), new, at], falls_back=in_aten)


def test_weights_widen_in_a_product(device):
    def layer(x, w, scale):
        return [torch.nn.functional.linear(x, w.to(x.dtype)) * scale]

    x = torch.randint(-1, 2, (1, 64), device=device).bfloat16()
    w = (torch.randint(-4, 5, (8, 64), device=device) / 2).to(torch.float8_e4m3fn)
    check(layer, lambda: [x, w, x[0, :8]], jit=False)


def test_arithmetic_stays_in_aten(device):
    x = codes(torch.float8_e5m2, device)
    check(lambda x: [(x == x) & (x.float() > 1)], lambda: [x], ["eq"], jit=False)
    with pytest.raises(NotImplementedError):
        compiled(lambda x: x.exp())(x)
    for function in (
        lambda x: x == x,
        lambda x: x * 2,
        lambda x: x + x.float(),
        torch.sum,
        torch.tril,
    ):
        with pytest.raises(kiln.Error, match=r"float8.*convert"):
            kiln.jit(function)(x)


@pytest.mark.parametrize("dtype", TYPES)
def test_dlpack(device, dtype):
    x = codes(dtype, device)
    array = kiln.asarray(x)
    assert array.dtype == dtype
    assert torch.from_dlpack(array).data_ptr() == x.data_ptr()
    assert_same([torch.from_dlpack(array)], [x])
