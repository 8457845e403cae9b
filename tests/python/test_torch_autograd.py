"""Compiled graphs under the less usual ways of differentiating."""

import pytest
from torch_support import assert_same, compiled, torch, torch_device, with_gradients

device = torch_device
functional = torch.nn.functional


def wave(x):
    return x.sin() * x


def compare(use, function, **options):
    """`use` takes the function, eager and then compiled, and makes its own tensors."""
    results = []
    for runner in (function, compiled(function, **options)):
        torch.manual_seed(0)
        results.append(use(runner))
    assert_same(results[1], results[0])


def contrast_with_queue(x, queue):
    scores = x @ queue.clone().t()
    queue[1:3] = x.detach()[:2]
    return scores


def scale_by_running_mean(x, mean):
    scaled = (x / (mean[1:] + 5)).sin()
    mean.lerp_(x.detach().mean(0), 0.5)
    return scaled


def count_after_use(x, counts):
    weighted = x * counts[:3].exp()
    counts.index_add_(0, torch.arange(2, device=x.device), x.detach()[:2])
    return weighted


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("step", [contrast_with_queue, scale_by_running_mean, count_after_use])
def test_gradients_see_a_buffer_as_it_was_before_its_update(device, step, dynamic):
    def use(step):
        x, buffer = torch.randn(3, 5, device=device), torch.randn(5, 4, device=device).t()
        return with_gradients(step)(x.requires_grad_(), buffer), buffer

    compare(use, step, dynamic=dynamic)


def test_gradients_see_an_activation_as_it_was_before_a_write(device):
    def consume(x, weight):
        y = (weight * x.exp()).sin()
        x.mul_(2)
        return y

    def use(consume):
        x, weight = (torch.randn(3, device=device, requires_grad=True) for _ in range(2))
        return torch.autograd.grad(consume(x.clone(), weight).sum(), (x, weight))

    compare(use, consume)


@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_a_memory_budget_keeps_the_masks_of_dropout(device, budget):
    def layers(x):
        for _ in range(2):
            x = functional.dropout(x @ x, 0.3).sigmoid()
        return x

    def use(layers):
        return with_gradients(layers)(torch.randn(4, 4, device=device, requires_grad=True))

    with torch._functorch.config.patch(activation_memory_budget=budget):
        compare(use, layers)


def test_a_backward_pass_started_under_autocast_keeps_its_types(device):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad((x @ x).sin().sum(), x)
    loss = compiled(lambda x: (x @ x).sin().sum())(x)
    with torch.autocast(device):
        (gradient,) = torch.autograd.grad(loss, x)
    assert_same(gradient, expected)


def test_a_batch_of_gradients(device):
    jacobian = torch.autograd.functional.jacobian
    compare(lambda wave: jacobian(wave, torch.randn(4, device=device), vectorize=True), wave)


def test_a_gradient_that_is_known_to_be_zero(device):
    def use(wave):
        x = torch.randn(4, device=device, requires_grad=True)
        return torch.autograd.grad(wave(x).sgn().sum(), x)[0] + 1

    compare(use, wave)


def test_forward_mode_through_a_graph_that_was_compiled_without(device):
    forward_ad = torch.autograd.forward_ad

    def use(wave):
        x, direction = torch.randn(2, 4, device=device)
        plain = wave(x)
        with forward_ad.dual_level():
            return plain, *forward_ad.unpack_dual(wave(forward_ad.make_dual(x, direction)))

    compare(use, wave, fullgraph=False)


def test_jagged_tensors(device):
    def use(normalize):
        results = []
        for lengths in ((2, 3), (1, 4, 2)):
            rows = [torch.randn(length, 4, device=device) for length in lengths]
            x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
            values = normalize(x).values()
            values.sin().sum().backward()
            results.append((values, x.grad.values()))
        return results

    compare(use, lambda x: functional.layer_norm(x.sin() * 2, (4,)))
