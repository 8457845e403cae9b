"""Views and layouts that a kiln.jit function returns under torch.compile."""

import pytest
from torch_support import assert_same, check, torch, torch_device

import kiln

device = torch_device


@kiln.jit
def parts(x):
    y = x * 2
    halves = kiln.split(x + 1, 2, axis=1)
    return x[1], kiln.matrix_transpose(x), kiln.reshape(x, (-1,)), y, y[:, ::2], *halves


def test_views_share_memory_as_in_eager(device):
    def run(x):
        row, turned, flat, y, part, left, right = parts(x)
        row += 1
        part *= 3
        return turned + 0, flat, y, left, right

    def calls():
        return [(torch.arange(rows * 4.0, device=device).view(rows, 4),) for rows in (3, 5)]

    check(run, calls, falls_back=["jit"])


def test_layouts_and_overlaps_of_the_arguments_count(device):
    @kiln.jit
    def update(a, b):
        kiln.reshape(a, (-1,))[0] = 9  # a copy, since a has gaps
        a += 1
        return kiln.matrix_transpose(b) * 2

    def run(x):
        return update(x[:, :2], x[:, 1:])

    def calls():
        return [(torch.arange(12.0, device=device).view(3, 4),)]

    check(run, calls, falls_back=["jit"])


def test_a_view_that_no_graph_can_take_is_left_to_eager(device):
    best = kiln.jit(lambda table, score: table[kiln.argmax(score)])

    def run(table):
        best(table, table[:, 0] * 2).zero_()
        return table + 1

    ours, theirs = (torch.arange(6.0, device=device).view(3, 2) for _ in range(2))
    assert_same((torch.compile(run, backend="kiln")(ours), ours), (run(theirs), theirs))
    assert ours[2].tolist() == [0, 0]
    torch._dynamo.reset()
    with pytest.raises(Exception, match="chosen by data"):
        torch.compile(run, backend="kiln", fullgraph=True)(ours)
