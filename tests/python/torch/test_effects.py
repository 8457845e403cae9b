"""Draws and checks under torch.compile, which count even if nothing uses their results."""

import sys
import types

import pytest

from tests.python.support.torch_support import (
    assert_same,
    check,
    compiled,
    counting,
    torch,
    torch_device,
)

device = torch_device
functional = torch.nn.functional


def checkpoint(function, x, **options):
    return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False, **options)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient + torch.rand(gradient.shape, device=gradient.device)


class MaskedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(torch.rand(x.shape, device=x.device))
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


def unused(x):
    torch.randn(3, device=x.device)
    functional.dropout(x, 0.5)
    return x * torch.zeros_like(torch.rand_like(x)).uniform_()


def unused_branch(x):
    torch.cond(x.sum() < 99, torch.rand_like, torch.zeros_like, (x.detach(),))
    return x * torch.rand_like(x)


def noisy(x):
    return functional.dropout(x.sin(), 0.4).cos()


def checkpointed_as_it_is(x):
    y = x * 2
    y.unfold(0, 1, 2).neg_()
    return checkpoint(noisy, y)


# With whether Kiln compiles it.
DRAWS = {
    "unused": (unused, True),
    "in an unused branch": (unused_branch, True),
    "equal": (lambda x: x * torch.randn_like(x) - x * torch.randn_like(x), True),
    "for the gradient": (lambda x: MaskedGradient.apply(x) + torch.rand_like(x), True),
    "of everything": (lambda x: functional.dropout(x, 1.0) + x, True),
    "in the backward pass": (lambda x: NoisyGradient.apply(x), False),
    "in a transposed tensor": (lambda x: x * (x.detach() * 2).t().bernoulli_(0.5).t(), False),
    "anew in a checkpoint": (lambda x: checkpoint(noisy, x, preserve_rng_state=False), False),
    "again in a checkpoint": (checkpointed_as_it_is, False),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_generator_moves_as_in_eager(device, name):
    function, is_compiled = DRAWS[name]
    runs = []
    with counting() as grown:
        for runner in (function, compiled(function)):
            torch.manual_seed(3)
            x = torch.randn(5, 6, device=device, requires_grad=True)
            y, between = runner(x), torch.rand(2, device=device)
            runs.append((y, between, torch.autograd.grad(y.sum(), x), torch.rand(2, device=device)))
    assert_same(runs[1], runs[0])
    assert bool(grown["links"]) == is_compiled


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "solve", [torch.linalg.inv, torch.linalg.cholesky, lambda a: torch.linalg.solve(a, a[0])]
)
def test_linear_algebra_reports_a_singular_matrix(device, solve, training):
    function = compiled(lambda a: solve(a) * 2)
    regular = torch.eye(3, device=device, requires_grad=training)
    with counting() as grown:
        assert_same(function(regular), solve(regular) * 2)
    assert grown["links"] == 1
    with pytest.raises(torch.linalg.LinAlgError):
        function(torch.zeros(3, 3, device=device, requires_grad=training))


# Each accepts 1 and refuses 0. On a GPU they would ruin the context.
CHECKS = {
    "class too large": lambda x, n: functional.one_hot(3 - n, 3),
    "negative class": lambda x, n: functional.one_hot(n - 1, 3),
    "lookup": lambda x, n: functional.embedding(2 - n, x),
    "division": lambda x, n: 7 // n,
    "assertion": lambda x, n: torch._assert_async(n[0]),
}


@pytest.mark.parametrize(
    ("name", "training"), [*((name, False) for name in CHECKS), ("lookup", True)]
)
def test_a_check_holds_though_its_result_is_unused(name, training):
    def check(x, n):
        CHECKS[name](x, n)
        return x + 1

    torch.compiler.reset()
    function, x = compiled(check), torch.ones(2, 2, requires_grad=training)
    with counting() as grown:
        assert_same(function(x, torch.tensor([1])), x + 1)
    assert grown["links"] == 1
    with pytest.raises((IndexError, RuntimeError)) as expected:
        check(x, torch.tensor([0]))
    with pytest.raises(expected.type):
        function(x, torch.tensor([0]))


def test_what_cannot_fail_is_still_dropped(device):
    def wasteful(x):
        (x @ x).sort()
        return x + 1

    with counting() as grown:
        compiled(wasteful)(torch.ones(3, 3, device=device))
    assert grown["fallback_ops"] == {}


@pytest.mark.parametrize(
    "select", [lambda x, at: x.index_select(0, at), lambda x, at: functional.embedding(at, x)]
)
def test_an_index_is_checked_though_the_result_is_empty(select):
    for runner in (select, compiled(select)):
        with pytest.raises(RuntimeError, match="out of DATA bounds"):
            runner(torch.ones(3, 0), torch.tensor([3]))


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_python_overrides_is_called(device):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", lambda x: x * 3, device.upper())
        function = compiled(lambda x: x.sinh() + 1, mode="reduce-overhead")
        assert [function(torch.ones(1, device=device)).item() for _ in range(4)] == [4] * 4


def test_a_kernel_that_pytorch_itself_overrides_is_compiled(monkeypatch):
    """Newer versions register some in Python, such as that of `bmm` on CUDA."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", lambda x: (x.exp() - (-x).exp()) / 2, "CPU")
        name = "torch._native.registry"
        registry = sys.modules.get(name) or types.SimpleNamespace(_override_libs={})
        monkeypatch.setitem(sys.modules, name, registry)
        monkeypatch.setitem(registry._override_libs, ("aten", "sinh", "CPU"), library)
        check(lambda x: (x @ x).sinh(), lambda: [(torch.rand(2, 3, 3),)])
        earlier = compiled(lambda x: x.sinh() - 1)
        earlier(torch.ones(1))
        with torch.library._scoped_library("aten", "IMPL") as users:
            users.impl("sinh", lambda x: x * 3, "CPU", allow_override=True)
            assert compiled(lambda x: x.sinh() + 1)(torch.ones(1)).item() == 4
            assert earlier(torch.ones(1)).item() == 2


@pytest.mark.parametrize("name", ["sinh", "cosh"])
def test_a_kernel_that_python_overrides_later_is_called(device, name):
    def step(x):
        return x.sinh() + 1

    def run(step):
        x = torch.ones(1, device=device, requires_grad=True)
        return (y := step(x)), torch.autograd.grad(y, x)

    function = compiled(step)
    before = run(function)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, lambda x: x * 3, device.upper())
        assert_same(run(function), run(step))
    assert_same(run(function), before)


def test_a_deviation_whose_square_overflows():
    x = torch.randn(9) * 1e30
    assert_same(compiled(lambda x: x.std())(x), x.std())
