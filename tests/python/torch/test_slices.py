"""A write into a slice costs the slice, and an optimiser's step is a few kernels."""

import re

import pytest

from tests.python.support.torch_support import check, compiled, counting, torch, torch_device

device = torch_device


def bytes_of_launches(folder):
    """From the least to the most."""
    (kernels,) = folder.glob("*/kernels.txt")
    return sorted(map(int, re.findall(r"bytes moved: (\d+)", kernels.read_text())))


def test_row_by_row(device, tmp_path):
    def recur(x):
        y = x.clone()
        for i in range(1, len(y)):
            y[i] += y[i - 1] * 0.5
        return y

    grown = check(
        recur, lambda: [(torch.randn(24, 2000, device=device),)], options={"dump": tmp_path}
    )
    assert grown["kernels"] <= 3
    *rows, whole = bytes_of_launches(tmp_path)
    assert (rows, whole) == ([3 * 8000] * 23, 2 * 24 * 8000)


def test_slices_of_an_input(device, tmp_path):
    def update(x, v):
        x[1:, 3] = v[1:]
        x.t()[5] += 1
        x[2, 8:40:3] *= 2
        x.diagonal(-3).mul_(4)
        x.view(-1)[100:164] = v
        return x[:, 3] + x[:, 5]

    def calls():
        return [(torch.randn(64, 2000, device=device), torch.randn(64, device=device))]

    check(update, calls, options={"dump": tmp_path})
    assert bytes_of_launches(tmp_path)[-1] < 4096


@pytest.mark.parametrize("dynamic", [False, True])
def test_old_values_outlive_a_write(device, dynamic):
    def swap(x, y):
        before, first = x.clone(), x[0].clone()
        x[0] = x[1]
        x[1] = first
        for i in range(4):
            y[i, 1:] = y[i, :-1] + before[i, 1:]
        return before, torch.select_scatter(y, first, 0, 2), x * 2

    def calls():
        return [tuple(torch.randn(2, 6, n, device=device).unbind()) for n in (9000, 9001)]

    check(swap, lambda: [(x.clone(), y.clone()) for x, y in calls()], dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_diagonals(device, dynamic):
    def shifted(x):
        y = x * 2
        y.diagonal(0, 2, 0).add_(1)
        return y, x if dynamic else torch.diagonal_scatter(x, y[:, 0, :2].int(), 3, 1, 2)

    check(shifted, lambda: [(torch.randn(3, 4, 5, device=device),)], dynamic=dynamic)


def test_scatters_in_a_row_make_no_copies(tmp_path):
    def spread(x, rows):
        y = x * 2
        for step in (1, 2, 3):
            y = y.index_add(0, rows, x[:2], alpha=step + 1)
        return y

    check(
        spread, lambda: [(torch.randn(64, 500), torch.tensor([5, 9]))], options={"dump": tmp_path}
    )
    assert bytes_of_launches(tmp_path)[-2] < 64 * 500


def test_a_cache_that_aten_reads(tmp_path):
    def attend(cache, q, at):
        cache[:, :, at : at + 1] = q[:, :, :1]
        return torch.nn.functional.scaled_dot_product_attention(q, cache, cache)

    def calls():
        return [(torch.randn(1, 4, 256, 32), torch.randn(1, 4, 20, 32), 7)]

    attention = ["_scaled_dot_product_flash_attention_for_cpu"]
    check(attend, calls, falls_back=attention, options={"dump": tmp_path})
    assert bytes_of_launches(tmp_path) == [2 * 4 * 32 * 4]


def test_a_failure_after_a_write_leaves_it_made_once():
    def update(x, picks):
        x[2] += 1
        return x[picks]

    x = torch.zeros(8, 9000)
    with pytest.raises(IndexError):
        compiled(update)(x, torch.tensor([8]))
    assert x.sum() == x[2].sum() == 9000


def test_halves_of_a_result_are_one_kernel(device):
    def rotate(x):
        y = torch.empty_like(x)
        y[:, :32], y[:, 32:] = -x[:, 32:], x[:, :32]
        return y * 2

    assert check(rotate, lambda: [(torch.randn(4000, 64, device=device),)])["kernels"] == 1


def test_an_optimizer_over_many_sizes(device):
    results = []
    with counting() as grown:
        for wrap in (lambda step: step, lambda step: compiled(step, fullgraph=False)):
            weights = [torch.linspace(-1, 1, 9 + 700 * k, device=device) for k in range(10)]
            step = wrap(torch.optim.AdamW(weights, lr=0.1, foreach=True).step)
            for _ in range(2):
                for weight in weights:
                    weight.grad = weight.cos()
                step()
            results.append(weights)
    torch.testing.assert_close(*results)
    assert 0 < grown["kernels"] <= 4
