"""Scatters and scans under torch.compile."""

import pytest

import kiln
from tests.python.support.torch_support import (
    assert_same,
    check,
    compiled,
    counting,
    torch,
    torch_device,  # noqa: F401
    with_gradients,
)

F = torch.nn.functional


def whole(device, *shape):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-9, 9, shape, device=device).float()


@pytest.mark.parametrize("dynamic", [False, True])
def test_scatters(device, dynamic):
    def function(y, rows, x):
        each, once = rows[:, None].expand_as(x), torch.arange(3, device=y.device).flip(0)
        return (
            y.index_add(0, rows, x * 2, alpha=3),
            y.index_put((rows - len(y),), x, accumulate=True),
            y.index_copy(0, once, x[:3]),
            y.index_fill(1, once, 7),
            y.scatter_add(0, each, x),
            y.scatter(0, each, 1.5),
            y.scatter_reduce(0, each, x, "amax", include_self=False),
            y.scatter_reduce(0, each, x, "mean"),
            y.masked_scatter(y > 0, x),
        )

    def calls():
        sizes = [(7, 300, 4), (9, 201, 5)][: 1 + dynamic]
        return [
            (whole(device, n, w), torch.randint(n, (m,), device=device), whole(device, m, w))
            for n, m, w in sizes
        ]

    check(function, calls, dynamic=dynamic)


def test_a_count_in_16_bits_goes_on_as_far_as_eagers():
    def calls():
        ones = torch.ones(900, 16, dtype=torch.bfloat16)
        return [(torch.zeros_like(ones[:2]), torch.randint(2, (900,)), ones)]

    check(lambda y, rows, x: y.index_add(0, rows, x), calls, falls_back=["index_add"])


def test_gradients_of_gathers(device):
    def function(table, ids):
        looked_up = F.embedding(ids, table, padding_idx=2)
        return (
            looked_up,
            table[ids] * 2,
            table.gather(1, ids[:6] % 8),
            table.index_select(0, ids[0]),
        )

    table = whole(device, 6, 8).requires_grad_()
    ids = torch.randint(6, (40, 5), device=device)
    with counting() as grown:
        got = with_gradients(compiled(function))(table, ids)
    assert_same(got, with_gradients(function)(table, ids), atol=1e-4, rtol=1e-5)
    assert not grown["fallback_ops"]


@pytest.mark.parametrize("gather", [lambda x, i: x[i], lambda x, i: x.index_select(0, i)])
def test_a_large_gather_is_not_saved(device, gather):
    def function(x, weights, source):
        return (gather(x, source) * weights).sum() + x.square().sum()

    gradients, saved = [], []
    for runner in (function, compiled(function)):
        torch.manual_seed(0)
        x, weights = whole(device, 10, 32).requires_grad_(), whole(device, 500, 1).requires_grad_()
        source = torch.randint(10, (500,), device=device)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            saved.clear()
            total = runner(x, weights, source)
        x.data.mul_(2)  # which reaches the gradient of the square, and not that of the weights
        source.data.copy_(source.flip(0))
        gradients.append(torch.autograd.grad(total, (x, weights)))
    assert_same(gradients[1], gradients[0])
    assert 0 < max(t.numel() for t in saved) <= 500


def test_a_cache_is_written_in_place(device):
    def function(cache, at, x):
        cache.index_copy_(1, at, x * 2)
        return cache.sum(1)

    def calls():
        return [(whole(device, 2, 50, 8), torch.tensor([7], device=device), whole(device, 2, 1, 8))]

    check(function, calls)


def test_methods_under_jit(device):
    def function(y, rows, x):
        each, once = rows[:, None].expand(-1, 3), rows[:1]
        results = y.index_add(0, rows, x), y.index_copy(0, once, x[:1]), y.scatter(0, each[:1], x)
        return *results, y.scatter_add_(0, each, x) * 2

    y, rows, x = whole(device, 7, 4), torch.randint(7, (90,), device=device), whole(device, 90, 4)
    assert_same(kiln.jit(function)(y.clone(), rows, x), function(y.clone(), rows, x))


def test_bad_indices_raise_as_in_eager():
    torch.compiler.reset()
    y, x = torch.zeros(4), torch.ones(2)
    for function in (lambda i: y.index_add(0, i, x), lambda i: y.scatter(0, i, x)):
        for bad in (torch.tensor([0, 4]), torch.tensor([0, -1])):
            with pytest.raises((IndexError, RuntimeError)) as eager:
                function(bad)
            with pytest.raises(eager.type):
                compiled(function)(bad)


def test_the_deterministic_mode_uses_no_atomics(device, tmp_path):
    def function(y, rows, x):
        return y.index_add(0, rows, x)

    rows = torch.randint(3, (50_000,), device=device)
    arguments = torch.zeros(3, 4, device=device), rows, torch.randn(50_000, 4, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        run = compiled(function, options={"dump": tmp_path})
        results = [run(*arguments) for _ in range(4)]
        assert_same(results[0], function(*arguments), atol=1e-2, rtol=1e-4)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(result, results[0]) for result in results)
    dumps = [path.read_text() for path in tmp_path.rglob("*.kir")]
    assert any("scatter sum" in text for text in dumps)
    assert not any("unordered" in text for text in dumps)


@pytest.fixture
def deterministic():
    """Switches the mode, and leaves it off."""
    torch.compiler.reset()
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("traced_with", [False, True])
def test_a_backward_graph_follows_the_deterministic_mode(
    device, traced_with, deterministic, tmp_path
):
    def function(x, rows):
        return x.index_select(0, rows)

    x, rows = whole(device, 3, 4).requires_grad_(), torch.randint(3, (500,), device=device)
    seed = whole(device, 500, 4)
    deterministic(traced_with)
    result = compiled(function, options={"dump": tmp_path})(x, rows)
    for mode in (False, True):
        deterministic(mode)
        got = torch.autograd.grad(result, x, seed, retain_graph=True)
        assert_same(got, torch.autograd.grad(function(x, rows), x, seed))
        (dump,) = tmp_path.glob("backward*/*.kir")
        assert ("unordered" in dump.read_text()) != mode


def test_the_deterministic_mode_is_switched_inside_a_graph(deterministic):
    def function(x, at):
        torch.use_deterministic_algorithms(True)
        return x.put(at, x[:2])

    for _ in range(2):
        with pytest.raises(RuntimeError, match="deterministic"):
            compiled(function)(torch.ones(3), torch.tensor([0, 1]))
        assert torch.are_deterministic_algorithms_enabled()
        deterministic(False)


def test_the_deterministic_mode_fills_new_memory(device, deterministic):
    def function(x):
        return [torch.empty_like(x, dtype=t) for t in (torch.float32, torch.int16, torch.bool)]

    deterministic(True)
    check(function, lambda: [(whole(device, 5),)])


def test_indices_that_a_scan_gives(device):
    def function(y, starts, x):
        return y.index_add(0, starts.cumsum(0), x), y.index_add(0, starts.long(), x.cumsum(0))

    def calls():
        return [(whole(device, 200), whole(device, 199) > 5, whole(device, 199))]

    check(function, calls)


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_through_a_mask(device, dynamic):
    def function(x, row):
        rows, columns = x[:, 0] > 0, x[0] > 0
        return (
            x.index_put((rows,), row),
            x.index_put((rows,), row[None], accumulate=True),
            torch.ops.aten.index_put(x, [None, columns], x[:, :1]),
            x.index_put((x > 0,), row[0], accumulate=True),
        )

    check(function, lambda: [(whole(device, 9, 6), whole(device, 6))], dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_value_for_each_true_element_of_a_mask(dynamic):
    def function(x, mask, rows):
        y = x * 2
        y[mask] = rows
        return y

    torch.compiler.reset()
    x, mask, rows = whole("cpu", 5, 6, 7), torch.arange(30).view(5, 6) % 4 == 1, whole("cpu", 8, 7)
    check(function, lambda: [(x, mask, rows)], dynamic=dynamic)
    for wrong in (~mask, torch.zeros_like(mask)):
        with pytest.raises(RuntimeError, match="shape mismatch"):
            compiled(function, dynamic=dynamic)(x, wrong, rows)
    with pytest.raises(RuntimeError, match="dtypes match"):
        compiled(function, dynamic=dynamic)(x, mask, rows.double())


@pytest.mark.parametrize("dynamic", [False, True])
def test_scans(device, dynamic):
    def function(x):
        sums = x.cumsum(0), (x > 0).cumsum(1), x.sign().cumprod(1), x.logcumsumexp(1)
        return sums, tuple(x.cummax(1)), tuple(x.t().cummin(1))

    def calls():
        x = whole(device, 9, 300)
        x[1, [40, 90]], x[2, :3], x[3, 100] = torch.nan, -torch.inf, torch.inf
        return [(x,)]

    check(function, calls, dynamic=dynamic)


def test_a_saved_index_beyond_32_bits_is_still_out_of_range():
    def function(x, weights, source):
        return (x[source] * weights).sum()

    x, weights = whole("cpu", 10, 32).requires_grad_(), whole("cpu", 500, 1).requires_grad_()
    runner, source = compiled(function), torch.randint(-10, 10, (500,))
    assert_same(*(with_gradients(f)(x, weights, source) for f in (runner, function)))
    source[7] = 2**32 + 1
    with pytest.raises(IndexError):
        runner(x, weights, source)
