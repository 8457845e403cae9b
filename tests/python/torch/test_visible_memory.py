"""Writes to inputs and results between the forward and the backward pass."""

import pytest

from tests.python.support.torch_support import compiled, counting, torch, torch_device

device = torch_device
F = torch.nn.functional


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(w, x * 2)
        return x + w

    @staticmethod
    def backward(context, gradient):
        w, doubled = context.saved_tensors
        return gradient * w.cos(), gradient * doubled


def loss_beside_logits(x, w, _):
    logits = x @ w
    return F.cross_entropy(logits, torch.arange(4, device=x.device)), logits


def result_and_more(x, w, _):
    hidden = x + w
    return hidden, (hidden * 2).sin()


def updated_state(x, w, state):
    return (x * state.add_(1) + w[0] * state[1].exp(),)


def checkpointed(x, w, _):
    return (torch.utils.checkpoint.checkpoint(lambda x: (x + w).sin(), x, use_reentrant=False),)


FUNCTIONS = {
    "a bias": lambda x, w, _: ((x + w[0]).sin(),),
    "a saved result": lambda x, w, _: ((x + w).exp(),),
    "one of several saved results": lambda x, w, _: (*(x + w).max(1), F.layer_norm(x, (4,), w[0])),
    "saved and recomputed from": lambda x, w, _: (x.sin() * x.cos() * (x * w).tanh().exp(),),
    "a mask of a saved input": lambda x, w, _: (x.clamp(-0.5, 0.5) + w.abs(),),
    "views": lambda x, w, s: ((x.t()[::2] + w[1].expand(2, 4) + s[:, 1]).cos(),),
    "a lookup": lambda x, w, s: ((w[s.argmax(1)] + x).sin(),),
    "a custom function": lambda x, w, _: (Doubled.apply(x, w),),
    **{x.__name__: x for x in (loss_beside_logits, result_and_more, updated_state, checkpointed)},
}


def gradients(function, device, place, write):
    torch.manual_seed(0)
    inputs = [torch.randn(4, 4, device=device, requires_grad=at < 2) for at in range(3)]
    results = [x for x in function(*inputs) if x.requires_grad]
    write([*inputs, *results][place])
    seeds = [torch.ones_like(x).cumsum(-1) for x in results]
    return torch.autograd.grad(results, inputs[:2], seeds)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_write_reaches_the_gradient_only_where_it_does_in_eager(device, name):
    function = FUNCTIONS[name]
    ours = compiled(function, dynamic=name == "views")
    with counting() as grown:
        for place in (0, 1, 2, 3, -1):
            hidden = device, place, lambda x: x.data.mul_(-1.5)
            torch.testing.assert_close(gradients(ours, *hidden), gradients(function, *hidden))
    assert grown["links"] >= 2


@pytest.mark.parametrize(
    ("name", "place"),
    [("a bias", 1), ("views", 2), ("loss_beside_logits", 4), ("one of several saved results", 4)],
)
def test_what_eager_does_not_save_may_be_changed_in_place(device, name, place):
    function, counted = FUNCTIONS[name], (device, place, lambda x: x.detach().mul_(2))
    expected = gradients(function, *counted)
    torch.testing.assert_close(gradients(compiled(function), *counted), expected)


def rectified_in_place(x, w, _):
    return (x.relu_() + w,)


def after_a_checkpoint(x, w, _):
    hidden = torch.utils.checkpoint.checkpoint(torch.mul, x, w, use_reentrant=False)
    return hidden, hidden.sin()


def between_checkpoints(x, w, _):
    hidden = torch.utils.checkpoint.checkpoint(torch.exp, x + w, use_reentrant=False)
    return hidden, torch.utils.checkpoint.checkpoint(torch.sin, hidden, use_reentrant=False)


@pytest.mark.parametrize("function", [rectified_in_place, after_a_checkpoint, between_checkpoints])
def test_a_write_to_what_the_graph_could_not_save_as_itself(device, function):
    def with_history(function):
        return lambda x, *rest: (*function(y := x * 1, *rest), y)

    ours = with_history(compiled(function))
    for place in (3, -1):
        hidden = device, place, lambda x: x.data.mul_(-1.5)
        expected = gradients(with_history(function), *hidden)
        torch.testing.assert_close(gradients(ours, *hidden), expected)


def test_a_write_through_an_array_that_numpy_had_before():
    def gradient(function):
        x = torch.linspace(0, 1, 4, requires_grad=True)
        array = x.detach().numpy()
        y = function(x)
        array += 1
        return torch.autograd.grad(y.sum(), x)

    def wave(x):
        return (x + 1).sin()

    torch.testing.assert_close(gradient(compiled(wave)), gradient(wave))


@pytest.mark.parametrize("make", [float, torch.tensor])
def test_only_a_real_scalar_tensor_is_saved_as_a_copy(tmp_path, make):
    x = torch.linspace(0, 1, 4, requires_grad=True)
    runner = compiled(lambda x, shift: (x + shift).sin(), dynamic=True, options={"dump": tmp_path})
    gradient = torch.autograd.grad(runner(x, make(0.5)).sum(), x)[0]
    torch.testing.assert_close(gradient, (x + 0.5).cos())
    [forward] = tmp_path.glob("forward_*/graph.py")
    assert forward.read_text().count("aten.clone") == (1 if make is float else 2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_relu_after_a_batch_norm_keeps_its_mask_without_its_result(device, layout, tmp_path):
    def function(x, mean, variance, weight, bias):
        normed = torch.nn.functional.batch_norm(x.sin(), mean, variance, weight, bias, True)
        return normed.relu().sum((2, 3))

    def gradients(function):
        torch.manual_seed(0)
        x = torch.randint(-3, 4, (8, 16, 128, 128), device=device).float()
        x = x.contiguous(memory_format=layout)
        leaves = [x, *torch.randn(2, 16, device=device)]
        x, weight, bias = (each.requires_grad_() for each in leaves)
        y = function(x, torch.zeros_like(bias), torch.ones_like(bias), weight, bias)
        weight.data.neg_(), bias.data.add_(1)
        return torch.autograd.grad(y, leaves, torch.rand_like(y) / 1000)

    ours = compiled(function, options={"dump": tmp_path})
    torch.testing.assert_close(gradients(ours), gradients(function), rtol=1e-3, atol=1e-4)
    (backward,) = tmp_path.glob("backward*/graph.py")
    assert "relu" not in backward.read_text().partition("def forward(")[2].splitlines()[0]
