"""Where PyTorch's tracing, or Kiln's own arithmetic, would give another answer than eager."""

import math

import pytest

from tests.python.support.torch_support import assert_same, compiled, counting, torch, torch_device

device = torch_device

F = torch.nn.functional
NAN, INF = math.nan, math.inf
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint32)
EXACT = {"rtol": 0, "atol": 0}


def ramp(device, *shape, dtype=torch.float32):
    return torch.arange(math.prod(shape), device=device).view(shape).sub(2).to(dtype)


def outcome(function, arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


def agree(function, *calls, **options):
    """Compiles once. Each call gives eager's bits, or raises an exception of eager's type."""
    torch.compiler.reset()
    ours = compiled(function, **options)
    raised = 0
    for arguments in calls:
        copies = [x.clone() if torch.is_tensor(x) else x for x in arguments]
        expected, got = outcome(function, arguments), outcome(ours, copies)
        if isinstance(expected, Exception):
            assert isinstance(got, type(expected)), (got, expected)
            assert not isinstance(got, torch._dynamo.exc.TorchDynamoException), got
            raised += 1
        elif isinstance(got, Exception):
            raise got
        else:
            assert_same((got, copies), (expected, list(arguments)), **EXACT)
    return raised


def test_norms_over_axes_of_size_1(device):
    def norms(x):
        found = [x.norm(dim=-1), x.norm(3, (-1, 0)), torch.linalg.vector_norm(x, 1, -3)]
        return [*found, x[0, 0, 0].norm(dim=-1), found[0].sum(-1), torch.linalg.norm(x, dim=-1) + 1]

    x = ramp(device, 1, 3, 1).add(0.5).requires_grad_()
    got, expected = compiled(norms)(x), norms(x)
    assert_same(got, expected)
    assert_same(*(torch.autograd.grad(sum(y.sum() for y in ys), x) for ys in (got, expected)))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
        lambda x, w: F.batch_norm(x, w.detach() * 0, w.detach() * 1, w, training=True),
        lambda x, w: F.layer_norm(x, (4,), w),
        lambda x, w: F.group_norm(x, 2, w),
    ],
    ids=["batch", "running", "layer", "group"],
)
def test_statistics_beside_float32_weights_are_float32(norm):
    torch.compiler.reset()
    torch.manual_seed(1)
    x, seed = torch.randn(2, 40, 4, 4).bfloat16()
    x, w = x + 20, torch.ones(4, requires_grad=True)
    got, exact = compiled(norm)(x, w), norm(x.float(), w)
    gradients = [torch.autograd.grad(y, w, seed.to(y.dtype)) for y in (got, exact)]
    assert_same(*gradients, rtol=1e-4, atol=1e-3)


def test_types_of_results_whose_size_depends_on_data(device):
    def count(x, labels):
        _, places, counts = torch.unique(x, return_inverse=True, return_counts=True)
        runs = torch.unique_consecutive(x, return_counts=True)[1]
        weighted = labels.bincount(x), labels.bincount(x.double()), labels.bincount()
        return places + 1, counts * 2, runs // 2, [each / 2 for each in weighted]

    with counting() as grown:
        agree(count, (ramp(device, 9) // 2, ramp(device, 9, dtype=torch.int32) % 3))
    assert "aten.mul.Tensor" not in grown["fallback_ops"]


def test_layouts_that_tracing_describes_wrongly(device):
    def combine(a, b, wide):
        mixed = [wide + a, a.clamp(min=b), b[0, 0].clamp(min=a), wide.logical_or(a), 2**a]
        return [x + 1 for x in (*mixed, a.ldexp(b), F.logsigmoid(a), a.logical_and(b))]

    arguments = ramp(device, 5, 3).t(), ramp(device, 3, 5), ramp(device, 5).char().expand(3, 5)
    assert_same(compiled(combine)(*arguments), combine(*arguments))


def test_layouts_of_random_results(device):
    def draw(a, b):
        slopes = F.rrelu(a, training=True) + 1, F.rrelu(a) + 1
        return slopes, torch.normal(b, a.abs()) + 1, torch.rand_like(b)

    runs = []
    for run in (compiled(draw), draw):
        torch.manual_seed(3)
        runs.append(run(ramp(device, 5, 3).t(), ramp(device, 3, 5)))
    assert_same(*runs)


def _custom(name, function, fake, **options):
    op = torch.library.custom_op(f"kiln_as_eager::{name}", function, **options)
    op.register_fake(fake)
    return op


@pytest.mark.parametrize(
    ("name", "real"), [("type", lambda x: x.double()), ("size", lambda x: x[1:] + 1)]
)
def test_a_result_that_is_not_what_its_operator_promised(device, name, real):
    schema = {"schema": "(Tensor x) -> Tensor", "mutates_args": ()}
    op = _custom(f"wrong_{name}_{device}", real, torch.empty_like, **schema)
    agree(lambda x: op(x * 2) + 1, *[(ramp(device, 6),)] * 2)


@pytest.mark.parametrize(
    "tag", ["needs_contiguous_strides", "needs_exact_strides", "needs_fixed_stride_order"]
)
def test_a_custom_operator_gets_the_strides_that_its_tag_asks_for(device, tag):
    seen = []

    def read(x):
        seen.append(x.stride())
        return x.clone(memory_format=torch.contiguous_format)

    def write(x):
        seen.append(x.stride())
        x.add_(1)

    tags = {"tags": [getattr(torch.Tag, tag)]}
    reads = {"schema": "(Tensor x) -> Tensor", "mutates_args": (), **tags}
    writes = {"schema": "(Tensor(a!) x) -> ()", "mutates_args": ("x",), **tags}
    read = _custom(f"read_{tag}_{device}", read, lambda x: x.new_empty(x.shape), **reads)
    write = _custom(f"write_{tag}_{device}", write, lambda x: None, **writes)

    def use(x):
        y = x.t() * 2
        write(y)
        return read(x.t() + 1), y

    x = ramp(device, 3, 4)
    expected = use(x)
    seen.clear()
    assert_same(compiled(use)(x), expected)
    assert seen == [(3, 1) if tag == "needs_contiguous_strides" else (1, 4)] * 2


def test_floats_that_an_integer_cannot_hold(device):
    values = [INF, -INF, NAN, 3e9 + 77, -3e9 - 77, 70000.5, -70000.5, 300.5, -200.5, 1e19, -1.5]
    x = torch.tensor(values, dtype=torch.float64, device=device)
    agree(lambda *xs: [x.to(to) for x in xs for to in INTEGERS], [x.to(each) for each in FLOATS])


def test_wide_values_reach_16_bits_through_float32(device):
    x = torch.tensor([2**24 + 2**16 + 1], device=device)
    tie = 1 + 2**-8 + 2**-30
    agree(lambda x, y: (x.bfloat16(), x + y, y.new_full((1,), tie)), (x, x.bfloat16() * 0))


@pytest.mark.parametrize(
    "divide",
    [
        lambda a, b: a // b,
        lambda a, b: (a % b)[:1],
        lambda a, b: a.fmod(b) * 0,
        lambda a, b: a.div_(b, rounding_mode="trunc"),
        lambda a, b: 7 // b,
        lambda a, b: a // 0,
        lambda a, b: a[:0, None] // b,
    ],
)
def test_integer_division_by_zero(device, divide):
    a = ramp(device, 5, dtype=torch.int64)
    agree(divide, (a.clone(), a + 9), (a.clone(), a), (a.int(), a.int()))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x.masked_fill(x > 0, 7e4), torch.float16),
        (lambda x: torch.where(x > 0, x, 1e39), torch.float32),
        (lambda x: torch.full_like(x, 200), torch.int8),
        (lambda x: x.clone().fill_(NAN), torch.int32),
        (lambda x: F.pad(x, (1, 1), value=1e10), torch.int32),
        (lambda x: x.masked_fill(x > 0, x.long().sum() + 999), torch.int8),
        (lambda x: x.add(x, alpha=1000), torch.int8),
        (lambda x: x**-1, torch.int64),
        (lambda x: F.layer_norm(x, (4,), x.double()), torch.float32),
        (lambda x: x.clamp(max=1e39), torch.float32),
        (lambda x: x.softmax(0), torch.int64),
    ],
)
def test_what_eager_refuses_though_tracing_does_not(device, function, dtype):
    assert agree(function, (ramp(device, 4, dtype=dtype),)) == 1


def test_numbers_that_eager_converts_in_its_own_way(device):
    def convert(half, small):
        filled = small.masked_fill(small > 0, -1), torch.full_like(small, 2.7)
        return filled, half + 1e5, half < 1e5, small + 300, small == 254, small * -1, small & -2

    agree(convert, (ramp(device, 5, dtype=torch.float16), ramp(device, 5, dtype=torch.uint8)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.masked_fill_(x > 0, n),
        lambda x, n: x.clamp(max=n),
        lambda x, n: x**n,
        lambda x, n: x % (n - 5),
        lambda x, n: x + 1000 // (n - 5),
    ],
)
def test_an_int_that_changes_to_one_that_eager_refuses(device, function):
    calls = [(ramp(device, 6, dtype=torch.int8), n) for n in (2, 3, 300, 5, -2, 4)]
    agree(function, *calls, dynamic=True)


def test_pythons_ints_beyond_64_bits(device):
    def step(x, n):
        return x.add_(n * n % 1009) * ((n * 6364136223846793005 + 1) % 2**64 % 7)

    sizes = [3, 5, 2**40, 2**70, 7]
    for first in (0, 3):
        agree(step, *[(ramp(device, 4), n) for n in sizes[first:]], dynamic=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, r: x.sub(r, alpha=2),
        lambda x, r: (x[2] + 0.3) == r,
        lambda x, r: x * (r // 0.1),
    ],
)
def test_a_float_that_changes_is_not_a_tensor(device, function):
    agree(function, *[(ramp(device, 4), r) for r in (0.2, 0.3, 1.3)])


def test_floats_made_of_an_int_round_at_each_step():
    calls = [(ramp("cpu", 4, dtype=torch.float64), n) for n in (3, 7, 11, 2**24 + 1)]
    agree(lambda x, n: (x * (n * 0.1 * 3), x * (n / 7 + 0.1 + 0.2)), *calls, dynamic=True)


def test_a_float64_of_rank_0_is_not_a_python_float():
    def accumulate(total, x):
        total.add_(x.sum())
        return total * 1

    agree(accumulate, *[(torch.tensor(n, dtype=torch.float64), ramp("cpu", 4)) for n in (1, 2)])


def test_nan_is_not_hidden(device):
    def loss(x):
        return F.smooth_l1_loss(x, torch.zeros_like(x), beta=0.5)

    x = torch.tensor([NAN, 0.25, -3.0], device=device, requires_grad=True)
    assert_same(*(torch.autograd.grad(run(x), x) for run in (compiled(loss), loss)))
    agree(lambda x: x.clamp(min=NAN), (x.detach(),))


def test_a_number_divided_by_16_bits_rounds_before_the_floor(device):
    x = ramp(device, 40, dtype=torch.bfloat16) + 290
    agree(lambda x: (70000 // x, torch.div(x.new_tensor(7e4), x, rounding_mode="trunc")), (x,))


def test_a_norm_over_a_symbolic_size(device):
    def norm(x):
        return F.rms_norm(x, x.shape[-1:], eps=0.1) + F.layer_norm(x, x.shape[-1:])

    x = ramp(device, 6, 3).t().requires_grad_()
    assert_same(compiled(norm, dynamic=True)(x), norm(x))


def test_roots_at_minus_infinity_and_minus_zero(device):
    x = torch.tensor([-INF, -0.0, 4.0, -1.0], device=device)
    agree(lambda *xs: [1 / x**e for x in xs for e in (0.5, -0.5)], [x.to(each) for each in FLOATS])


@pytest.mark.parametrize(
    "look_up",
    [
        lambda x, at: x.gather(1, at[None]),
        lambda x, at: x.add_(1).gather(1, at[None]),
        lambda x, at: x.index_select(0, at),
        lambda x, at: x.index_select(1, at),
        lambda x, at: F.embedding(at, x),
    ],
)
def test_a_bad_index_raises_eagers_type(look_up):
    assert agree(look_up, (ramp("cpu", 3, 3), torch.tensor([1, 5]))) == 1


def test_a_failing_call_prints_nothing(capfd):
    scatter = compiled(lambda x, at: x.scatter(0, at, x * 2))
    x = ramp("cpu", 2)
    scatter(x, torch.tensor([1, 0]))
    with pytest.raises(RuntimeError, match="out of bounds"):
        scatter(x, torch.tensor([1, 7]))
    assert capfd.readouterr().err == ""


def test_division_by_a_number_that_float32_rounds(device):
    def divide(x, r):
        quotients = [x / number for number in (0.3 / 7, 0.9 / 7, 3, 1e-40, r)]
        return quotients, x.div(0.9 / 7, rounding_mode="trunc"), torch._foreach_div([x], 0.9 / 7)

    x = ramp(device, 200) * 0.15
    runner = compiled(divide)
    for r in (0.1, 0.7 / 3, 1.3 / 7):
        assert_same(runner(x, r), divide(x, r), rtol=0, atol=0)
