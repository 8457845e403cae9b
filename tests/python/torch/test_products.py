"""The PyTorch backend's matrix products, which on NVIDIA's GPUs do not run in ATen."""

import pytest

import kiln

torch = pytest.importorskip("torch")
matmul = torch.backends.cuda.matmul


@pytest.fixture(params=["cpu", "cuda"])
def where(request, monkeypatch):
    """The rules build the same stages for any device, so the CPU can stand in for a GPU."""
    from kiln._torch.rules import products

    torch._dynamo.reset()
    torch.manual_seed(0)
    if request.param == "cuda":
        return request.getfixturevalue("real_gpu")
    monkeypatch.setattr(products, "_has_library", lambda device: True)
    return "cpu"


@pytest.fixture
def settings():
    """Restores what the test changes."""
    yield matmul
    matmul.allow_tf32 = False
    matmul.allow_fp16_accumulation = False
    matmul.allow_bf16_reduced_precision_reduction = True


class ProductsInAten:
    """Counts the products that graphs compiled from now on leave to ATen."""

    def __init__(self):
        self._start = self._total()

    @staticmethod
    def _total():
        return sum(n for name, n in kiln.stats()["fallback_ops"].items() if "mm." in name)

    @property
    def count(self):
        return self._total() - self._start


def small(*shape, device, dtype=torch.float32):
    return torch.randint(-1, 2, shape, device=device).to(dtype)


def assert_identical(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result, wanted, rtol=0, atol=0, check_stride=result.numel() > 0)


def many_products(x, w, bias, stack):
    return (
        torch.addmm(bias, x, w.T),
        torch.addmm(bias[None], x[1:, 1:], w.T[1:]),
        torch.addmm(bias[:1], x, w.T),
        torch.bmm(stack, stack.mT),
        torch.bmm(stack, w.T.expand(3, -1, -1)),
        stack.transpose(0, 1).reshape(-1, x.shape[1]) @ w.T,
        x[:1] @ w.T,
        x[:0] @ w.T,
        torch.addmm(bias, x[:, :0], w.T[:0]),
        x[:1].expand(20, -1) @ w.T,
        (x.T @ x).relu().T,
    )


@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [("float32", False), ("bfloat16", False), ("float16", True), ("float64", True)],
)
def test_products_give_eagers_values_and_strides(where, dtype, dynamic):
    in_aten = ProductsInAten()
    compiled = torch.compile(many_products, backend="kiln", dynamic=dynamic)
    for rows in (19, 24) if dynamic else (19,):
        shapes = (rows, 40), (27, 40), (27,), (3, rows, 40)
        inputs = [small(*shape, device=where, dtype=getattr(torch, dtype)) for shape in shapes]
        assert_identical(compiled(*inputs), many_products(*inputs))
    assert in_aten.count == 0


def test_gradients_are_products_too(where):
    def loss(x, w, bias):
        return torch.nn.functional.linear(x, w, bias).relu().matmul(w).sum()

    in_aten = ProductsInAten()
    inputs = [small(*x, device=where).requires_grad_() for x in ((2, 9, 24), (33, 24), (33,))]
    gradients = torch.autograd.grad(torch.compile(loss, backend="kiln")(*inputs), inputs)
    assert_identical(gradients, torch.autograd.grad(loss(*inputs), inputs))
    assert in_aten.count == 0


def test_scaled_products_and_whole_addends_stay_in_aten(where):
    def function(x):
        return (
            torch.addmm(x, x, x),
            torch.addmm(x[0], x, x, alpha=2),
            torch.baddbmm(x, *[x[None]] * 2),
        )

    in_aten = ProductsInAten()
    x = small(16, 16, device=where)
    assert_identical(torch.compile(function, backend="kiln")(x), function(x))
    assert in_aten.count == 3


def test_settings_that_only_aten_knows_are_followed_from_call_to_call(where, settings):
    compiled = torch.compile(torch.mm, backend="kiln")
    x = small(16, 16, device=where, dtype=torch.float16)
    in_aten = ProductsInAten()
    for accumulates, count in ((False, 0), (True, 1), (False, 1), (True, 1)):
        settings.allow_fp16_accumulation = accumulates
        assert_identical([compiled(x, x)], [x @ x])
        assert in_aten.count == count


def test_tf32_follows_the_setting_of_each_pass(real_gpu, settings):
    """TF32 cannot tell 1 + 2^-14 from 1."""
    torch._dynamo.reset()
    compiled = torch.compile(torch.mm, backend="kiln")
    x = torch.eye(256, device=real_gpu, requires_grad=True)
    w = torch.full((256, 256), 1 + 2**-14, device=real_gpu)
    for forward, backward in ((False, False), (False, True), (True, False), (False, False)):
        settings.allow_tf32 = forward
        result = compiled(x, w)
        settings.allow_tf32 = backward
        (gradient,) = torch.autograd.grad(result, x, x.detach())
        assert (bool((result == 1).all()), bool((gradient == 1).all())) == (forward, backward)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_odd_sizes_that_are_padded_give_eagers_gradients(real_gpu, dtype):
    def loss(x, w, bias):
        logits = torch.addmm(bias, x, w.T)
        return logits, logits.clamp(-1, 1).float().square().sum() / 2

    torch._dynamo.reset()
    shapes = (2051, 1023), (4099, 1023), (4099,)
    inputs = [small(*x, device=real_gpu, dtype=getattr(torch, dtype)) for x in shapes]
    inputs = [x.requires_grad_() for x in inputs]
    made, wanted = torch.compile(loss, backend="kiln")(*inputs), loss(*inputs)
    assert_identical(made[:1], wanted[:1])
    assert_identical(torch.autograd.grad(made[1], inputs), torch.autograd.grad(wanted[1], inputs))


def test_a_replayed_product_with_odd_rows_is_padded_and_right(where, tmp_path):
    x, w = (
        small(*shape, device=where, dtype=torch.bfloat16) for shape in ((64, 512), (32771, 512))
    )

    def backend(graph, inputs):
        return kiln._torch.backend(
            graph, inputs, mode="reduce-overhead", options={"dump": tmp_path}
        )

    compiled = torch.compile(torch.nn.functional.linear, backend=backend)
    expected = (x.float() @ w.float().T).bfloat16()
    for _ in range(3):
        assert_identical([compiled(x, w)], [expected])
    assert "32832" in next(tmp_path.rglob("*.kir")).read_text()


def test_a_cpu_takes_a_symbolic_count_of_rows_that_starts_small():
    def function(x, w, codes):
        return x @ w.T, x @ codes.to(x.dtype)

    torch._dynamo.reset()
    in_aten, links = ProductsInAten(), kiln.stats()["links"]
    weights = small(67, 80, device="cpu"), small(80, 67, device="cpu", dtype=torch.int8)
    compiled = torch.compile(function, backend="kiln")
    for rows in (3, 16, 40):
        x = small(rows, 80, device="cpu")
        torch._dynamo.mark_dynamic(x, 0)
        assert_identical(compiled(x, *weights), function(x, *weights))
    assert (in_aten.count, kiln.stats()["links"]) == (0, links + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cpu_generates_the_products_of_few_rows(dtype):
    def function(x, codes, w, bias):
        linear = torch.nn.functional.linear
        return (
            linear(x[:1], codes.to(x.dtype)) * bias,
            linear(x, w.T.contiguous(), bias),
            torch.addmm(bias, x[:5], w, alpha=2, beta=-1),
            torch.addmm(x[:, :67], x, w),
            torch.bmm(w.T.expand(2, -1, -1), x.view(2, 8, 80).mT),
            w.T @ x[0],
        )

    torch._dynamo.reset()
    in_aten = ProductsInAten()
    inputs = [small(*x, device="cpu", dtype=dtype) for x in ((16, 80), (67, 80), (80, 67), (67,))]
    inputs[1] = inputs[1].to(torch.int8)
    assert_identical(torch.compile(function, backend="kiln")(*inputs), function(*inputs))
    assert in_aten.count == 0


def test_a_gpu_fuses_a_symbolic_count_of_rows_while_it_is_small(real_gpu, tmp_path):
    def quantised(x, codes):
        return x @ codes.to(x.dtype).T + 1

    torch.compiler.reset()
    function = torch.compile(quantised, backend="kiln", options={"dump": tmp_path})
    codes = small(512, 512, device="cuda").to(torch.int8)
    for rows in (3, 16, 40, 2):
        x = small(rows, 512, device="cuda", dtype=torch.float16)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=64)
        assert_identical([function(x, codes)], [quantised(x, codes)])
    few, many = ((folder / "fused.txt").read_text() for folder in sorted(tmp_path.iterdir()))
    assert (few.count("group"), many.count("group") > 1) == (1, True)
