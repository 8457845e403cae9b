"""Pooling, interpolation, folding and convolutions, and their gradients, against eager."""

import math

import pytest

from tests.python.support.torch_support import (
    assert_same,
    check,
    compiled,
    counting,
    torch,
    torch_device,
    with_gradients,
)

device = torch_device
F = torch.nn.functional


def images(device, *shape, last=False, dtype=torch.float32):
    x = torch.randn(shape, device=device).to(dtype)
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x).requires_grad_()


def check_training(function, calls, *, falls_back=(), tolerance=None, **options):
    with counting() as grown:
        runner = compiled(function, **options)
        for arguments in calls:
            got, expected = (with_gradients(f)(*arguments) for f in (runner, function))
            assert_same(got, expected, **(tolerance or {}))
    assert {name.split(".")[1] for name in grown["fallback_ops"]} == set(falls_back)
    return grown


def pools(x):
    return (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, (2, 3), (1, 2), 1, 2, ceil_mode=True, return_indices=True),
        F.max_pool2d(x, 6, 3, 2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, 2, divisor_override=3),
        F.adaptive_avg_pool2d(x, (3, 5)),
        F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
    )


def resizes(x):
    return (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, scale_factor=(1.7, 0.6), mode="nearest-exact"),
        F.interpolate(x, scale_factor=(2, 3), mode="bilinear"),
        F.interpolate(x, (5, 23), mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=(2, 1.3), mode="bicubic"),
    )


def overlaps(x):
    return (
        F.pad(x, (2, 1, -1, 3), mode="reflect"),
        F.pad(x, (0, 3, 2, 1), mode="replicate"),
        x.unfold(2, 3, 2) * 2,
        F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)),
    )


@pytest.mark.parametrize("function", [pools, resizes, overlaps])
def test_values_and_gradients(device, function):
    calls = [(images(device, 2, 5, 9, 12, last=True),)]
    is_padded_on_a_gpu = function is pools and device == "cuda"
    falls_back = ["avg_pool2d_backward"] if is_padded_on_a_gpu else []
    check_training(function, calls, falls_back=falls_back, tolerance={"atol": 2e-5, "rtol": 1e-5})


def test_a_padded_average_with_channels_first(device):
    def function(x):
        return F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)

    check_training(function, [(images(device, 2, 5, 9, 12),)])


def test_symbolic_sizes(device):
    def function(x):
        y = F.interpolate(F.max_pool2d(x, 3, 2, 1), scale_factor=2, mode="bilinear")
        return F.adaptive_avg_pool2d(y, 3), F.interpolate(x, (4, 7))

    calls = [(images(device, *shape),) for shape in ((2, 5, 9, 12), (3, 6, 11, 14))]
    assert check_training(function, calls, dynamic=True)["links"] == 2


def test_one_and_three_axes(device):
    def function(line, volume):
        return (
            F.max_pool1d(line, 3, 2),
            F.interpolate(line, 7, mode="linear"),
            F.max_pool3d(volume, 2, 1),
            F.avg_pool3d(volume, 2, 2, 1),
            F.interpolate(volume, scale_factor=2, mode="trilinear"),
        )

    check_training(function, [(images(device, 2, 3, 11), images(device, 1, 2, 3, 4, 5))])


def test_ties_and_nans_have_eagers_indices(device):
    def function(x):
        return [F.max_pool2d(x, size, 2, 1, return_indices=True) for size in (3, 6)]

    def calls():
        choices = torch.tensor([-math.inf] * 30 + [0.0, 1.0, 1.0, math.nan], device=device)
        return [(choices[torch.randint(len(choices), (4, 3, 9, 9), device=device)],)]

    check(function, calls)


def test_infinities_spread_through_interpolation_as_in_eager(device):
    def function(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    x = torch.eye(16, device=device).view(1, 16, 4, 4)
    x = x.masked_fill(x == 1, math.inf).requires_grad_()
    seed = torch.eye(64, device=device)[:16].view(1, 16, 8, 8)
    seed = seed.masked_fill(seed == 1, math.inf)
    got, expected = (f(x) for f in (compiled(function), function))
    assert_same(*((y, torch.autograd.grad(y, x, seed)) for y in (got, expected)))


def test_max_pooling_saves_one_byte_for_each_window(device):
    x, saved = images(device, 2, 3, 8, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(lambda x: F.max_pool2d(x + 1, 3, 2, 1))(x)
    assert [(t.dtype, t.shape) for t in saved] == [(torch.uint8, (2, 3, 4, 4))]


@pytest.mark.parametrize(
    ("window", "width", "last", "in_aten"),
    [(2, 56, False, False), (2, 14, True, False), (2, 14, False, True), (3, 56, True, True)],
)
def test_a_cpu_leaves_to_aten_the_gradients_that_it_would_gather_slowly(
    window, width, last, in_aten
):
    torch.compiler.reset()
    calls = [(images("cpu", 2, 64, 14, width, last=last),)]
    names = ["max_pool2d_with_indices_backward"] * in_aten
    check_training(lambda x: F.max_pool2d(x, window, 2), calls, falls_back=names)


def test_the_gradient_of_a_maximum_inside_a_graph(device):
    function = torch.func.grad(lambda x: F.max_pool2d(x, 3, 2, 1).square().sum())
    check(function, lambda: [(torch.randn(2, 3, 7, 8, device=device),)])


@pytest.mark.parametrize("dynamic", [False, True])
def test_lines_with_an_interior_on_a_cpu(dynamic):
    def function(x):
        return (
            F.pad(x, (2, 1, 1, 0), mode="reflect"),
            F.pad(x, (9, 8, 0, 0), mode="replicate"),
            F.pad(x.bfloat16(), (1, -2)).exp2().float() + 1,
            F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
            F.interpolate(x, scale_factor=2, mode="bilinear"),
        )

    def calls():
        shapes = [(2, 6, 37, 53), (3, 4, 5, 4), (3, 2, 2, 20_011)][: 3 if dynamic else 1]
        return [(torch.randint(-9, 9, shape).float(),) for shape in shapes]

    torch.compiler.reset()
    check(function, calls, dynamic=dynamic)


@pytest.mark.parametrize("last", [False, True])
def test_circular_padding(device, last):
    def function(x):
        return F.pad(x, (2, 0, 5, 1), mode="circular"), F.pad(x[0], (-1, 2), mode="circular")

    x = images(device, 2, 3, 5, 6, last=last)
    check_training(function, [(x,)])
    grown = check(lambda x: F.pad(x, (1, 1, 2, 2), "circular"), lambda: [(x.detach(),)])
    assert grown["kernels"] == 1


def test_offsets_also_serve_a_backward_pass_in_aten(device):
    def function(x):
        return F.max_pool2d(x, 3, 2, 1)

    x, seeds = images(device, 2, 3, 7, 8), torch.randn(2, 2, 3, 4, 4, device=device)
    results = [f(x) for f in (compiled(function), function)]
    assert_same(*(torch.autograd.grad(y, x, seeds, is_grads_batched=True) for y in results))
    values, offsets = torch.ops.kiln_prims.max_pool(x, [3, 3], [2, 2], [1, 1], [1, 1], False)
    windows = F.pad(x, (1, 1, 1, 1), value=-math.inf).unfold(2, 3, 2).unfold(3, 3, 2)
    assert_same((values, offsets.long()), tuple(windows.flatten(-2).max(-1)))


def test_an_empty_batch(device):
    check(lambda x: [y + 1 for y in resizes(x)], lambda: [(torch.ones(0, 2, 4, 4).to(device),)])


def test_a_type_that_eager_refuses_is_refused():
    torch.compiler.reset()
    x = torch.ones(1, 2, 4, 4, 4, dtype=torch.bfloat16)
    for function in (F.avg_pool3d, compiled(F.avg_pool3d)):
        with pytest.raises(NotImplementedError, match="BFloat16"):
            function(x, 2)


@pytest.fixture
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("last", [False, True])
def test_convolutions(device, last, monkeypatch, without_tf32):
    """A CPU runs what is meant for a GPU."""
    from kiln._torch.rules import convolutions

    monkeypatch.setattr(convolutions, "_is_on_gpu", lambda x: True)

    def function(x, dense, filters, short, bias):
        y = F.conv2d(F.conv2d(x, dense, bias).relu(), filters, bias, padding=(2, 1), groups=8)
        return y, F.conv1d(x[:, :, 0], short, bias, padding=3, groups=8)

    shapes = [(2, 8, 9, 10), (8, 8, 1, 1), (8, 1, 5, 3)]
    arguments = [images(device, *shape, last=last) for shape in shapes]
    arguments += [images(device, 8, 1, 4), images(device, 8)]
    grown = check_training(
        function,
        [arguments],
        falls_back=["convolution", "convolution_backward"],
        tolerance={"atol": 1e-3, "rtol": 1e-4},
    )
    assert grown["fallback_ops"]["aten.convolution.default"] == 1


def test_large_results_are_stored_over_what_aten_returned(device):
    def function(x, weight):
        kept = F.conv2d(x, weight)
        y = F.conv2d(F.conv2d(kept.relu(), weight) * 2, weight)
        return F.conv2d(y + y.flip(-1), weight), kept + 1

    def calls():
        shapes = (2, 4, 192, 192), (4, 4, 1, 1)
        return [tuple(torch.randint(-2, 3, shape, device=device).float() for shape in shapes)] * 2

    check(function, calls, falls_back=["convolution"])


def test_unpooling(device):
    def function(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)

    check_training(function, [(images(device, 2, 3, 4, 6, last=True),)])


def test_deterministic_mode_refuses_what_eager_refuses(real_gpu):
    torch.compiler.reset()
    x = images(real_gpu, 2, 3, 9, 9)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deterministic"):
            compiled(lambda x: F.adaptive_avg_pool2d(x, 2))(x).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_sizes_at_which_eagers_kernels_disagree_are_left_to_them():
    def function(x):
        return F.interpolate(x, (1, 141), mode="nearest-exact") + 1

    torch.compiler.reset()
    check(function, lambda: [(torch.randn(1, 1, 1, 2),)], falls_back=["_upsample_nearest_exact2d"])
