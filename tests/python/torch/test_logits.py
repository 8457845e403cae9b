"""Large logits are computed in chunks of their classes, and the answers stay eager's."""

import contextlib
import itertools
import math

import pytest

from tests.python.support.torch_support import (  # noqa: F401
    assert_same,
    compiled,
    counting,
    torch,
    torch_device,
)

F = torch.nn.functional

BATCH, LENGTH, WIDTH, CLASSES = 4, 33, 24, 1100


@pytest.fixture(autouse=True)
def _small_logits_count_as_large(monkeypatch):
    monkeypatch.setattr("kiln._torch.passes.logits.choice.LEAST_BYTES", 2**17)
    monkeypatch.setattr("kiln._torch.passes.logits.choice._MUCH_MEMORY", 0)
    monkeypatch.setattr("kiln._torch.passes.logits.chunks._FEWEST_CHUNKS", 3)


@pytest.fixture(name="large")
def large_tensors(monkeypatch):
    """For each graph that is compiled, the operations whose results are as large as the logits."""
    from kiln._torch.fx.inspection import fake_of, is_view
    from kiln._torch.passes.logits.region import likely_elements
    from kiln._torch.run.compiled import CompiledGraph

    found, link = {}, CompiledGraph._link

    def noting(self, **options):
        found[self._role] = [
            str(node.target) if node.op == "call_function" else "input"
            for node in self._graph.graph.nodes
            if torch.is_tensor(fake_of(node)) and not is_view(node)
            if likely_elements(node) >= BATCH * (LENGTH - 1) * (CLASSES - 100)
            if "nll_loss" not in str(node.target)  # of whose gradient one element a row is taken
        ]
        return link(self, **options)

    monkeypatch.setattr(CompiledGraph, "_link", noting)
    return found


def operands(device, length=LENGTH, classes=CLASSES, dtype=torch.float32):
    torch.manual_seed(length)
    shapes = (BATCH, length, WIDTH), (classes, WIDTH), (classes,)
    x, w, b = (torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes)
    y = torch.randint(classes, (BATCH, length)).to(device)
    y[0, :2] = torch.tensor([0, classes - 1])
    return x, w, b, y


def flat_loss(logits, y, *args, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), *args, **options)


def ignoring(y, label=-100):
    return y.masked_fill(y % 5 == 1, label)


def plain(x, w, b, y):
    return flat_loss(F.linear(x, w).float(), ignoring(y))


def capped_and_shifted(x, w, b, y):
    logits = 8 * torch.tanh(F.linear(x, w, b) / 8)
    loss = flat_loss(logits[:, :-1].contiguous(), y[:, 1:], reduction="sum")
    return loss + logits.logsumexp(-1).square().mean()


def smoothed_and_weighted(x, w, b, y):
    weights = 1 + b.detach().abs()
    return flat_loss(
        F.linear(x, w, b), ignoring(y, 7), weights, ignore_index=7, label_smoothing=0.1
    )


def classes_second(x, w, b, y):
    logits = F.linear(x, w).transpose(1, 2)
    return F.cross_entropy(logits, ignoring(y), reduction="none", label_smoothing=0.2)


def gathered(x, w, b, y):
    logits = torch.einsum("btd,vd->btv", x, w) * b[0].exp()
    return -logits.log_softmax(-1)[:, :-1].gather(2, y[:, 1:, None]).squeeze(2)


def several_gathered(x, w, b, y):
    chosen = torch.stack([y, y, (y + 400) % len(w)], -1)
    return F.linear(x, w).log_softmax(-1).gather(-1, chosen)


def indexed(x, w, b, y):
    log_p = F.linear(x, w).flatten(0, 1).log_softmax(1)
    return log_p[torch.arange(len(log_p), device=x.device), y.flatten() - len(w) // 2].mean()


def by_hand_with_metrics(x, w, b, y):
    logits = F.linear(x, w, b)
    losses = logits.logsumexp(-1) - logits.gather(-1, y[..., None])[..., 0]
    seen = logits.detach()
    return losses, seen.argmax(-1), seen.amax(-1), seen.mean(), seen[:, -1] * 2


def tied(x, w, b, y):
    return flat_loss(F.linear(x + F.embedding(y, w, padding_idx=0), w), y.roll(1))


def masked(x, w, b, y):
    """The first chunk has no class left."""
    is_banned = torch.arange(len(w), device=x.device) < len(w) // 2
    logits = F.linear(x, w).masked_fill(is_banned, -math.inf) - 300
    return flat_loss(logits, y.clamp(min=len(w) // 2))


def step(function, arguments, between=None, cast=None):
    """The results, and the gradients of an uneven sum of the first."""
    device = arguments[0].device.type
    with torch.autocast(device, cast) if cast else contextlib.nullcontext():
        results = function(*arguments)
    first = results[0] if isinstance(results, tuple) else results
    if between:
        between(results, arguments)
    seed = torch.linspace(0.7, 2, first.numel(), device=device).view(first.shape)
    (first * seed).sum().backward()
    return results, [x.grad for x in arguments[:3]]


def assert_steps_agree(function, make, *, runner=None, atol=2e-4, **options):
    got = step(runner or compiled(function), make(), **options)
    assert_same(got, step(function, make(), **options), rtol=1e-4, atol=atol)


@pytest.mark.parametrize(
    "function",
    [
        *(capped_and_shifted, smoothed_and_weighted, classes_second, gathered, several_gathered),
        *(indexed, by_hand_with_metrics, tied, masked),
    ],
)
def test_the_logits_never_exist_whole(function, device, large):
    with counting() as grown:
        assert_steps_agree(function, lambda: operands(device), atol=1e-3)
    assert large == {"forward": [], "backward": []}
    assert all("mm." in name for name in grown["fallback_ops"])


def test_the_peak_is_a_fraction_of_the_logits(device, monkeypatch):
    """The compiler could undo the chunks, by joining or delaying the kernels that read them."""
    monkeypatch.undo()
    rows, classes = 2048, 2**14 + 1
    x, w, b = (
        torch.randn(shape, device=device, requires_grad=True)
        for shape in ((2, rows // 2, WIDTH), (classes, WIDTH), (classes,))
    )
    y = torch.randint(classes, (2, rows // 2), device=device)
    function = compiled(smoothed_and_weighted, options={"chunk_logits": True})
    function(x, w, b, y).backward()
    assert peak_of(lambda: function(x, w, b, y).backward(), device) < 0.35 * rows * classes * 4


def peak_of(run, device):
    """The most bytes that it holds at a time."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(
        activities=activities, profile_memory=True, acc_events=True
    ) as profile:
        run()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16])
def test_autocast_rounds_where_eager_does(cast, device, large):
    """A sum in another order moves few elements. A rounding that is left out would move most."""
    got, expected = (step(f, operands(device), cast=cast) for f in (compiled(plain), plain))
    assert large == {"forward": [], "backward": []}
    torch.testing.assert_close(got[0], expected[0])
    for ours, eagers in zip(got[1][:2], expected[1][:2], strict=True):
        assert torch.equal(ours, ours.to(cast).float())
        # A GPU's library may round partial sums.
        assert (ours != eagers).float().mean() < (0.02 if device == "cpu" else 0.5)
        assert (ours - eagers).norm() < torch.finfo(cast).eps * eagers.norm()


def test_sizes_may_be_symbolic(device, large):
    def shifted(x, w, b, y):
        return flat_loss(F.linear(x, w)[:, :-1], y[:, 1:])

    function = compiled(shifted, dynamic=True)
    assert_steps_agree(shifted, lambda: operands(device), runner=function)
    with counting() as grown:
        assert_steps_agree(shifted, lambda: operands(device, 21, 1031), runner=function)
    assert large == {"forward": [], "backward": []}
    assert grown["links"] == 0


def test_a_small_first_call_does_not_decide_for_large_ones(device, large):
    function = compiled(lambda x, w, y: flat_loss(F.linear(x, w), y))
    for length in (2, LENGTH):
        x, w, _, y = operands(device, length, 1024)
        for tensor in (x, y):
            torch._dynamo.mark_dynamic(tensor, 1)
        with torch.no_grad(), counting() as grown:
            assert_same(function(x, w, y), flat_loss(F.linear(x, w), y))
        assert grown["links"] == 1
    assert large == {"inference": []}


def test_special_values_give_what_eager_gives(device, large):
    def function(x, w, bias, y):
        logits = F.linear(x, w) + bias
        losses = flat_loss(logits, y, reduction="none", label_smoothing=0.1)
        return (
            losses,
            flat_loss(logits, y, reduction="none"),
            logits.logsumexp(-1),
            logits.argmax(-1),
        )

    x, w, _, y = (each.detach() for each in operands(device))
    bias = torch.zeros(LENGTH, CLASSES, device=device)
    bias[0], bias[1, :600], bias[2, 600:] = -math.inf, -math.inf, -math.inf
    bias[3, 900], bias[4, [500, 1000]], bias[5] = math.inf, math.nan, 1e4
    bias[6, [450, 800]] = 1e30
    assert_same(compiled(function)(x, w, bias, y), function(x, w, bias, y), rtol=1e-4, atol=1e-2)


def test_a_label_out_of_range_raises_as_in_eager():
    for function, label in ((plain, CLASSES), (gathered, -1), (indexed, 2 * CLASSES)):
        x, w, b, y = operands("cpu")
        y[1, 5] = label
        with pytest.raises((IndexError, RuntimeError)) as expected:
            function(x, w, b, y)
        with pytest.raises(expected.type) as got, torch.no_grad():
            compiled(function)(x, w, b, y)
        assert str(got.value) == str(expected.value)


def test_two_products_may_meet_in_one_loss(device, large):
    def distilled(x, w, b, y):
        with torch.no_grad():
            teacher = F.linear(x.flip(0), w.sin()).softmax(-1)
        return -(F.linear(x, w).log_softmax(-1) * teacher).sum(-1)

    assert_steps_agree(distilled, lambda: operands(device))


def test_what_needs_several_sweeps_keeps_the_logits_but_nothing_else(device, large):
    def entropy(x, w, b, y):
        log_p = F.linear(x, w).log_softmax(-1)
        return -(log_p.exp() * log_p).sum(-1)

    assert_steps_agree(entropy, lambda: operands(device))
    assert large["backward"] == ["input"]


def with_logits(x, w, b, y):
    logits = F.linear(x, w)
    return flat_loss(logits.float(), ignoring(y)), logits


def overwrite(results, arguments):
    for tensor in (*arguments[:2], *results[1:]) if isinstance(results, tuple) else arguments[:2]:
        tensor.data.mul_(-0.5)


def test_the_caller_may_overwrite_operands_and_logits_between_the_passes(device, large):
    for function in (plain, with_logits):
        assert_steps_agree(function, lambda: operands(device), between=overwrite)
    assert large["backward"] == ["input"]


def test_returned_logits_keep_their_own_gradient(device):
    def gradients(function):
        x, w, b, y = operands(device)
        loss, logits = function(x, w, b, y)
        logits.retain_grad()
        loss.backward(retain_graph=True)
        (loss + logits.square().mean()).backward()
        return x.grad, w.grad, logits.grad

    assert_same(gradients(compiled(with_logits)), gradients(with_logits))


def test_an_unused_result_gets_no_gradient_of_zeros(device):
    function = compiled(lambda x: (x.sum(), x.expand(2**12, -1) * 2))
    x = torch.ones(64, device=device, requires_grad=True)
    function(x)[0].backward()
    assert peak_of(function(x)[0].backward, device) < 2**12
    assert x.grad.tolist() == [2] * 64


def test_a_second_product_is_only_for_logits_that_crowd_the_device(large, monkeypatch):
    monkeypatch.setattr("kiln._torch.passes.logits.choice._MUCH_MEMORY", 1 / 64)
    step(compiled(plain), operands("cpu"))
    assert large["backward"] == ["input"]
    torch.compiler.reset()
    step(compiled(plain, options={"chunk_logits": False}), operands("cpu"))
    assert "aten._log_softmax_backward_data.default" in large["backward"]


def test_beside_returned_logits_cheap_activations_are_not_saved(device):
    def block(x, w, b, y):
        hidden = x * x.square().mean(-1, keepdim=True).rsqrt() * b[:WIDTH]
        gate, up = (F.linear(hidden, part / 4) for part in (w[:100], w[100:200]))
        return with_logits(F.silu(gate) * up @ (w[200:300] / 9), w, b, y)

    def overwrite_all(results, arguments):
        overwrite(results, arguments)
        arguments[2].data.add_(1)

    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        assert_steps_agree(block, lambda: operands(device), between=overwrite_all, atol=1e-3)
        shapes.clear()
        compiled(block)(*operands(device))
    assert sum(shape.numel() == BATCH * LENGTH * 100 for shape in shapes) == 2
