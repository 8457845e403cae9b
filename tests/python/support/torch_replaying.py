"""What the tests of torch.compile(mode="reduce-overhead") share."""

import pytest

from tests.python.support.replaying import Replays
from tests.python.support.torch_support import compiled, torch


@pytest.fixture(name="replays")
def torch_replays(real_gpu):
    torch.compiler.reset()
    torch.manual_seed(0)
    yield Replays()
    torch.compiler.reset()


def replayed(function, **options):
    return compiled(function, mode="reduce-overhead", **options)


def steps(x):
    """Kiln's kernels and ATen's, in turns."""
    for _ in range(3):
        x = torch.softmax(torch.igamma(x.detach().abs() + 1, x.abs().flip(0) + 1), 1) + x
    return x
