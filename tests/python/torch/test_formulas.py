"""Special functions, small products and other formulas against eager, at special values too."""

import math

import pytest

from tests.python.support.torch_support import (
    check,
    compiled,
    counting,
    torch,
    torch_device,
    with_gradients,
)

device = torch_device
F, special = torch.nn.functional, torch.special

ENDS = [math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 2, -3, 1e-30, 80, -80, 1e30]
SPECIAL = [
    *(torch.erfc, torch.erfinv, torch.lgamma, torch.digamma, torch.i0, special.i0e, special.i1),
    *(special.i1e, special.erfcx, special.log_ndtr, special.ndtri),
]
# Eager's own errors are several last places, and absolute near a zero.
TOLERANCES = {
    torch.float32: {"rtol": 2e-5, "atol": 2e-6},
    torch.float64: {"rtol": 1e-13, "atol": 1e-14},
}


def values(device, dtype, ends=ENDS):
    spread = torch.cat([torch.rand(20), torch.rand(41) * 18 - 9])
    return torch.cat([torch.tensor(ends), spread]).to(device, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_special_functions(device, dtype):
    def functions(x):
        others = special.modified_bessel_i0, special.spherical_bessel_j0, torch.angle
        others += special.modified_bessel_k0, special.scaled_modified_bessel_k1
        polygammas = [torch.polygamma(order, x) for order in (3, 6)]
        return [function(x) for function in (*SPECIAL, *others)], polygammas

    check(functions, lambda: [(values(device, dtype),)], tolerance=TOLERANCES[dtype])


def test_formulas_keep_eagers_layouts(device):
    def functions(x):
        plain = x.polygamma(2), x.angle(), special.modified_bessel_k1(x), x.ldexp(x[0])
        return plain, (x + 1).mvlgamma(2), x.round(decimals=1), x.frexp(), torch.cdist(x, x, 1)

    check(functions, lambda: [(torch.rand(3, 4, 5, device=device).permute(2, 0, 1) + 0.1,)])


def test_their_gradients(device):
    def functions(inputs):
        differentiable = [*SPECIAL, lambda x: x.polygamma(1), lambda x: (x + 1).mvlgamma(3)]
        return [function(x) for function, x in zip(differentiable, inputs, strict=True)]

    results = []
    for runner in (functions, compiled(functions)):
        torch.manual_seed(0)
        inputs = [
            (torch.rand(3, 7, device=device) * 0.9 + 0.05).requires_grad_() for _ in range(13)
        ]
        results.append(with_gradients(runner)(inputs))
    torch.testing.assert_close(*results, **TOLERANCES[torch.float32])


def test_the_gradient_of_digamma_is_eagers_below_zero(device):
    def calls():
        return [(values(device, torch.float64, [math.nan, math.inf, -math.inf, 0]),)]

    check(lambda x: x.polygamma(1), calls, tolerance=TOLERANCES[torch.float64])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rounding_and_exponents_are_exact(device, dtype):
    def functions(x, finite):
        rounded = [x.round(decimals=count) for count in (0, 2, -1)]
        return (
            rounded,
            x.frexp().mantissa,
            *finite.frexp(),
            finite.ldexp(finite.clamp(-9, 9).round()),
        )

    def calls():
        info = torch.finfo(dtype)
        ends = torch.tensor(
            [0, info.tiny / 8, -info.tiny, 1, -info.max], dtype=dtype, device=device
        )
        return [(values(device, dtype), torch.cat([ends, values(device, dtype, [])]))]

    check(functions, calls, tolerance={"rtol": 0, "atol": 0})


def test_distances(device):
    def distances(a, b):
        powers = 0, 1, 1.5, math.inf
        direct = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
        return direct, [torch.cdist(a, b, p) for p in powers], F.pdist(b), F.pdist(b[:1])

    def calls():
        a, b = torch.randn(2, 3, 5, device=device), torch.randn(7, 5, device=device)
        a[0, 0, 1], a[0, 1, 2], a[1, 0] = math.nan, math.inf, b[0]
        return [(a, b)]

    check(distances, calls, falls_back=["_cdist_forward"] if device == "cuda" else [])


def test_losses(device):
    def losses(p, target, weight, classes):
        return [
            (
                F.binary_cross_entropy(p, target, each, reduction=reduction),
                F.multi_margin_loss(p, classes, power, 0.5, each, reduction=reduction),
            )
            for reduction, power, each in [("none", 1, weight), ("mean", 2, None), ("sum", 1, None)]
        ]

    def calls():
        p, target = torch.rand(2, 4, 5, device=device)
        p[0, :2] = torch.tensor([0, 1])
        return [
            (p, target, torch.rand(5, device=device), torch.tensor([0, 4, 2, 2], device=device))
        ]

    check(losses, calls)


def test_bad_operands_of_losses_raise():
    torch.compiler.reset()
    entropy, good = compiled(lambda p, t: F.binary_cross_entropy(p, t)), torch.full((3,), 0.5)
    for bad in (1.5, -0.1, math.nan):
        with pytest.raises(RuntimeError, match="input should be between 0 and 1"):
            entropy(torch.tensor([0.5, bad, 0.5]), good)
    with pytest.raises(RuntimeError, match="target should be between 0 and 1"):
        entropy(good, good * 3)
    margin = compiled(lambda x, classes: F.multi_margin_loss(x, classes))
    for bad in (3, -1):
        with pytest.raises(RuntimeError):
            margin(good[None], torch.tensor([bad]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_products_with_a_vector(device, dynamic):
    def products(a, v, w):
        unread = torch.full_like(w, math.nan)
        scaled = torch.addmv(w, a, v, beta=0.5, alpha=3), torch.addmv(unread, a, v, beta=0)
        return a @ v, a.T @ w, v @ v, torch.vdot(w, w), a[:, :0] @ v[:0], scaled

    def calls():
        return [[torch.randn(shape, device=device) for shape in [(7, 40), (40,), (7,)]]]

    check(products, calls, dynamic=dynamic)


def test_tiny_products_fuse_on_a_cpu():
    def products(a, b, bias):
        scaled = [f(bias, a, b, beta=2, alpha=0.5) for f in (torch.baddbmm, torch.addbmm)]
        return a @ b, (a[0] @ b[0]).relu(), F.linear(a[0], b[0].T, bias), scaled

    torch.compiler.reset()
    check(products, lambda: [(torch.randn(9, 3, 4), torch.randn(9, 4, 5), torch.randn(5))])


def test_signs_of_zero(device):
    def functions(x):
        odd = torch.erfinv, special.i1, special.i1e, special.modified_bessel_i1
        return [function(x).signbit() for function in odd]

    check(functions, lambda: [(torch.tensor([0.0, -0.0] * 9, device=device),)])


@pytest.mark.parametrize("batch", [0, 3, 200])
def test_bilinear_and_its_gradients(device, batch):
    torch.compiler.reset()
    shapes = (batch, 5), (batch, 6), (7, 5, 6), (7,)
    arguments = [torch.randn(shape, device=device).double().requires_grad_() for shape in shapes]
    with counting() as grown:
        got = with_gradients(compiled(lambda *x: F.bilinear(*x)))(*arguments)
    torch.testing.assert_close(got, with_gradients(F.bilinear)(*arguments))
    assert set(grown["fallback_ops"]) <= ({"aten.bmm.default"} if batch > 3 else set())


def test_bilinear_under_autocast_rounds_as_in_eager():
    def function(*operands):
        with torch.autocast("cpu"):
            return F.bilinear(*operands)

    operands = torch.randn(9, 5), torch.randn(9, 6), torch.randn(7, 5, 6)
    assert torch.equal(compiled(function)(*operands), function(*operands))
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("power", [1.0, 2.0])
def test_an_embedding_with_a_greatest_norm(device, power):
    def calls():
        table = torch.randn(30, 4, device=device) * torch.rand(30, 1, device=device)
        return [(torch.randint(20, (4, 9), device=device), table)]

    check(lambda ids, table: F.embedding(ids, table, max_norm=0.9, norm_type=power), calls)


def test_chunks_are_joined_in_one_kernel():
    def calls():
        return [(torch.randn(5, 3), torch.randn(7))]

    assert check(lambda a, b: torch._chunk_cat([a * 2, b], 0, 2), calls)["kernels"] == 1
