"""Activations and remainders at infinities, NaN, their bounds and the ends of a type's range."""

import math

import pytest

from tests.python.support.torch_support import assert_same, compiled, counting, torch, torch_device

device = torch_device
F = torch.nn.functional

ACTIVATIONS = {
    **{x.__name__: x for x in (F.gelu, F.elu, F.celu, F.selu, F.hardtanh, F.relu6, F.hardswish)},
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
    "elu in place": lambda x: F.elu_(x * 1),
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    **{
        f"{name} at {bound}": lambda x, function=function, bound=bound: function(x, bound)
        for bound in (0.3, 0.7)  # bfloat16 rounds one up and one down
        for name, function in {
            "hardtanh": lambda x, bound: F.hardtanh(x, -bound, bound),
            "threshold": lambda x, bound: F.threshold(x, bound, 2.0),
            "hardshrink": F.hardshrink,
            "softshrink": F.softshrink,
        }.items()
    },
}


def one_by_one(function, *columns):
    """Eager's answers for elements that are alone, which no vector code computes."""
    rows = [function(*row) for row in zip(*(x.split(1) for x in columns), strict=True)]
    return [torch.cat(parts) for parts in zip(*rows, strict=True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_activation_gives_what_eager_gives_for_an_element_alone(device, dtype):
    greatest = torch.finfo(dtype).max
    ends = [math.nan, math.inf, -math.inf, greatest, -greatest, 0, 0.3, -0.3, 0.5, 0.7, 3, -3]
    columns = (torch.tensor(x, dtype=dtype, device=device) for x in (ends, [1, math.inf]))
    values, seeds = (x.clone() for x in torch.cartesian_prod(*columns).unbind(1))
    functions = [*ACTIVATIONS.values()]

    def activate(inputs):
        return [function(x) for function, x in zip(functions, inputs, strict=True)]

    def run(activate, values, seeds):
        inputs = [values.clone().requires_grad_() for _ in functions]
        results = activate(inputs)
        return *results, *torch.autograd.grad(results, inputs, [seeds] * len(inputs))

    names = [*ACTIVATIONS, *(f"the gradient of {name}" for name in ACTIVATIONS)]
    got = run(compiled(activate), values, seeds)
    expected = one_by_one(lambda *row: run(activate, *row), values, seeds)
    got, expected = (dict(zip(names, x, strict=True)) for x in (got, expected))
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_the_gradient_of_softshrink_fuses_with_symbolic_sizes(device):
    def gradient(function):
        x = torch.linspace(-1, 1, 9, device=device, requires_grad=True)
        return torch.autograd.grad(function(x), x, torch.full_like(x, math.inf))

    with counting() as grown:
        got = gradient(compiled(torch.nn.Softshrink(), dynamic=True))
    assert_same(got, gradient(F.softshrink))
    assert (grown["links"], grown["fallback_ops"]) == (2, {})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_remainder_whose_quotient_overflows_is_eagers_for_an_element_alone(device, dtype):
    def remainders(a, b):
        return a.fmod(b), a % b

    info, steps = torch.finfo(dtype), torch.arange(1, 41, dtype=dtype, device=device)
    a, b = torch.full_like(steps, info.max) / steps, steps * info.tiny * (-1) ** steps
    assert_same([*compiled(remainders)(a, b)], one_by_one(remainders, a, b), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [6, 8])
def test_an_infinity_in_a_row_of_an_rms_norm(device, dtype, length):
    def norm(x):
        return F.rms_norm(x, (length,))

    x = torch.ones(3, length, dtype=dtype, device=device)
    x[0, 1], x[1, -1] = math.inf, -math.inf
    assert_same(compiled(norm)(x), norm(x))


PRODUCTS = {
    "all": torch.prod,
    "rows": lambda x: x.prod(-1),
    "kept": lambda x: torch.prod(x.T, dim=0, keepdim=True, dtype=torch.float64),
    "running": lambda x: x.cumprod(1),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_gradient_of_a_product_takes_eagers_formula(device, name):
    def gradient(function, row):
        x = torch.tensor([row, [1, 2, 1, 0.5]], device=device, requires_grad=True)
        return torch.autograd.grad(function(x).sum(), x)

    function, big = compiled(PRODUCTS[name], dynamic=name == "rows"), 2.0**100
    for row in (
        [2, 0, math.nan, 3],
        [2, math.inf, 3, 1],
        [0, math.inf, 0, 1],
        [1 / big, 1 / big, 2, 1],
        [2, 0, 3, 4],
        [2, -1, 3, 4],
    ):
        torch.testing.assert_close(
            gradient(function, row), gradient(PRODUCTS[name], row), equal_nan=True
        )
