"""The rule for `topk`.

Which of several equal elements eager gives, and in which order, is no part of PyTorch's interface.
So Kiln computes indices only after its kernels have given eager's on this device.
"""

from __future__ import annotations

import concurrent.futures
import functools
import math
from typing import NamedTuple

import torch

from kiln import _core
from kiln._base import devices
from kiln._base.program import Program
from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.values import DTYPES, HALVES, Number, Tensor
from kiln._torch.rules.sorting import argument, assume_at_most, gives_only_values
from kiln._torch.rules.table import Lowering, axis_of, require, rule

# As in choosing experts. In longer rows the search outweighs ATen's two launches.
_LONGEST_ROW = 1024
# Eager has one kernel for few rows and another for many.
_TRIAL_ROWS = (16, 4100)
_TRIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 3.0, -3.0)


class _Choice(NamedTuple):
    length: int
    k: int
    largest: bool
    ordered: bool


def _needs_no_ties(node: torch.fx.Node) -> bool:
    return gives_only_values(node) and bool(argument(node, "sorted", True))


def _may_follow_eager(node: torch.fx.Node) -> bool:
    x, k, dim = fake_of(node.args[0]), node.args[1], argument(node, "dim", -1)
    length = x.shape[-1] if x.dim() and dim in (-1, x.dim() - 1) else None
    return (
        x.is_cuda
        and x.dtype in (*HALVES, torch.float32)
        and type(length) is type(k) is int
        and 1 <= k <= min(length, _core.TorchBuilder.MOST_TOP_K)
        and length <= _LONGEST_ROW
        and not torch.are_deterministic_algorithms_enabled()
        and torch.cuda.is_available()
        and not torch.version.hip
    )


@rule("topk.default", applies=lambda node: _needs_no_ties(node) or _may_follow_eager(node))
def _top_k(
    to: Lowering, x: Tensor, k: int | Number, dim: int, largest: bool, ordered: bool
) -> list[int]:
    require(x.rank > 0, "a tensor of rank 0")
    if to.node is not None and not _needs_no_ties(to.node):
        assert isinstance(k, int)
        require(not torch.cuda.is_current_stream_capturing(), "it is compiled during a capture")
        choice = _Choice(x.fake.shape[-1], k, largest, ordered)
        require(_agrees(choice, x.dtype, x.fake.device), "in a trial, eager gave other ties")
        return [*to.builder.aten_top_k(x.id, k, largest, ordered)]
    assume_at_most(to, to.size(k), to.shape_of(x)[axis_of(x, dim)])
    return [*to.builder.sort(x.id, axis_of(x, dim), largest, False, to.size(k))]


@functools.cache
def _agrees(choice: _Choice, dtype: torch.dtype, device: torch.device) -> bool:
    # A new thread has none of the modes in which PyTorch traces.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        trial = thread.submit(_try, choice, dtype, device)
        return trial.exception() is None and trial.result()


def _try(choice: _Choice, dtype: torch.dtype, device: torch.device) -> bool:
    length, k, largest, ordered = choice
    shape = (max(_TRIAL_ROWS), length)
    generator = torch.Generator(device).manual_seed(0)
    draw = functools.partial(torch.randint, generator=generator, device=device)
    values = torch.tensor(_TRIAL_VALUES, dtype=dtype, device=device)
    # Each row has its own background, and about twice k elements that stand out from it.
    x = values[
        draw(len(values), shape).where(
            draw(length, shape) < 2 * k, draw(len(values), (shape[0], 1))
        )
    ]

    builder = _core.TorchBuilder("trial", True)
    operand = builder.tensor_parameter("x", DTYPES[dtype], shape, [length, 1])
    compiler = _core.Compiler(devices.device_name((devices.CUDA, device.index)))
    compiler.add(builder.finish([builder.aten_top_k(operand, k, largest, ordered)[1]]), "")
    indices = Program(compiler)["trial"](x)
    return all(
        torch.equal(indices[:rows], x[:rows].topk(k, -1, largest, ordered).indices)
        for rows in _TRIAL_ROWS
    )
