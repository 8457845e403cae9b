"""Autocast's cache of the casts of weights."""

import contextlib
import weakref

import pytest

from tests.python.support.torch_support import compiled, counting, torch, torch_device

device = torch_device


def narrow(device, **options):
    return torch.autocast(device, torch.bfloat16, **options)


def thrice(x, w):
    return x[0] @ w + x[1] @ w + x[2] @ w


def beside_own_casts(x, w):
    return x[0] @ w + x[1] @ w.bfloat16() + x[2] @ w + w.mean()


def in_one_block(x, w):
    with narrow(x.device.type):
        return thrice(x, w)


def in_two_blocks(x, w):
    with narrow(x.device.type):
        first = x[0] @ w
    with narrow(x.device.type):
        return first + x[1] @ w + x[2] @ w


def with_unused_casts(x, w):
    with torch.no_grad():
        offset = x[0] @ w
    return (x[0] @ w).detach() + thrice(x, w) + offset


@pytest.mark.parametrize(
    ("function", "options", "is_leaf"),
    [
        (thrice, {}, True),
        (thrice, {}, False),
        (thrice, {"cache_enabled": False}, True),
        (beside_own_casts, {}, True),
        (with_unused_casts, {}, True),
        (in_one_block, None, True),
        (in_two_blocks, None, True),
        (in_two_blocks, {}, True),
    ],
)
def test_the_gradients_of_a_weight_add_up_in_eagers_type(device, function, options, is_leaf):
    def gradient(function):
        x = torch.tensor([1, 2**-10, 2**-9], device=device).view(3, 1, 1)
        w = torch.ones(1, 1, device=device, requires_grad=True)
        with contextlib.nullcontext() if options is None else narrow(device, **options):
            y = function(x, w if is_leaf else w * 1)
        return torch.autograd.grad(y.sum(), w)[0].item()

    with counting() as grown:
        assert gradient(compiled(function)) == gradient(function)
    assert grown["links"] == 2


def two_steps(first, second, device, between=lambda: None, fused=False, **options):
    x, w = torch.ones(2, 2, device=device), torch.ones(2, 2, device=device, requires_grad=True)
    with narrow(device, **options):
        first(x, w).sum().backward()
        torch.optim.SGD([w], lr=1, fused=fused).step()
        between()
        return second(x, w)


def product(x, w):
    return x @ w


def checkpointed(x, w):
    return torch.utils.checkpoint.checkpoint(torch.nn.functional.linear, x, w, use_reentrant=False)


@pytest.mark.parametrize("second", [product, checkpointed])
@pytest.mark.parametrize("fused", [False, True])
def test_a_weight_that_changes_inside_a_block_keeps_its_old_cast(device, second, fused):
    expected = two_steps(product, second, device, fused=fused)
    assert expected.tolist() == [[2, 2], [2, 2]]
    for pair in [(compiled(product), compiled(second)), (product, compiled(second))]:
        torch.testing.assert_close(two_steps(*pair, device, fused=fused), expected)
    torch.testing.assert_close(two_steps(compiled(product), second, device, fused=fused), expected)


def beside_an_own_cast(x, w):
    return x @ w + 4 * (x @ w.bfloat16())


def in_an_inner_block(x, w):
    with narrow(x.device.type):
        return x @ w


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("function", [product, beside_an_own_cast, in_an_inner_block])
def test_a_change_that_counts_no_version_leaves_the_old_cast(device, function, grad_mode):
    def results(function):
        x = torch.ones(2, 2, device=device, requires_grad=True)
        w = torch.ones(2, 2, device=device, requires_grad=True)
        with narrow(device), grad_mode():
            before = function(x * 1, w)
            w.data.add_(1)
            after = function(x * 1, w)
        gradients = torch.autograd.grad(after.sum(), (x, w)) if after.requires_grad else ()
        return before, after, *gradients

    with counting() as grown:
        torch.testing.assert_close(results(compiled(function)), results(function))
    assert grown["links"] == (2 if grad_mode is torch.enable_grad else 1)


def test_what_dynamo_does_not_guard_may_change_between_calls(device):
    def results(function):
        x, w = torch.ones(2, 2, device=device), torch.ones(2, 2, device=device, requires_grad=True)
        found = [function(x, w * 1)]
        with narrow(device, enabled=False):
            for _ in range(2):
                found.append(function(x, w))
                w.data.add_(1)
        return found

    torch.testing.assert_close(results(compiled(in_an_inner_block)), results(in_an_inner_block))


def test_a_weight_may_be_a_tensor_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    def results(function):
        x, w = torch.ones(2, 2), TwoTensor(torch.ones(2, 2), torch.full((2, 2), 3.0))
        with narrow("cpu"):
            function(x, w.requires_grad_())
            w.a.add_(1)
            after = function(x, w)
        return after.a, after.b

    with counting() as grown:
        torch.testing.assert_close(results(compiled(product)), results(product))
    assert grown["links"] == 1


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (product, {"between": torch.clear_autocast_cache}),
        (product, {"cache_enabled": False}),
        (lambda x, w: x @ w.bfloat16(), {}),
        (lambda x, w: x @ w.t(), {}),
    ],
)
def test_a_weight_may_change_if_eager_casts_it_again(device, function, options):
    ours = compiled(function)
    expected = two_steps(function, function, device, **options)
    torch.testing.assert_close(two_steps(ours, ours, device, **options), expected)


def test_a_weight_may_change_between_blocks_and_is_not_held(device):
    x, w = torch.ones(2, 2, device=device), torch.ones(2, 2, device=device, requires_grad=True)
    ours = compiled(product)
    for _ in range(3):
        with narrow(device), torch.no_grad():
            torch.testing.assert_close(ours(x, w), x @ w)
        w.detach().add_(1)
    with narrow(device), torch.no_grad():
        ours(x, w := torch.ones_like(w, requires_grad=True))
    freed = weakref.ref(w)
    del w
    assert freed() is None


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda w: w.data])
def test_a_graph_that_changes_its_own_weight_keeps_the_old_cast(device, alias):
    def step(x, w):
        before = x @ w
        alias(w).add_(1)
        return before + x @ w

    def run(step):
        x, w = torch.ones(2, 2, device=device), torch.ones(2, 2, device=device, requires_grad=True)
        with narrow(device):
            return step(x, w), step(x, w), w

    torch.testing.assert_close(run(compiled(step)), run(step))
