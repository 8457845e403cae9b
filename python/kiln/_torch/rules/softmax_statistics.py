"""Operators for what a softmax takes from each row, which ATen does not give on its own.

Their results keep the axis, and are at least float32. The kernels here serve the calls that Kiln's
cannot.
"""

from __future__ import annotations

import torch

from kiln._torch.fx.values import Tensor
from kiln._torch.rules.table import Lowering, axis_of, rule, working_type


def _shifted(x: torch.Tensor, dim: int) -> torch.Tensor:
    """An infinite maximum is not subtracted."""
    top = _softmax_max(x, dim)
    return x - top.masked_fill(top.isinf(), 0)


def _softmax_max(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.amax(dim, keepdim=True).to(working_type(x.dtype))


def _softmax_total(x: torch.Tensor, dim: int) -> torch.Tensor:
    return _shifted(x, dim).exp().sum(dim, keepdim=True)


def _shifted_sum(x: torch.Tensor, weight: torch.Tensor | None, dim: int) -> torch.Tensor:
    terms = _shifted(x, dim)
    return (terms if weight is None else terms * weight).sum(dim, keepdim=True)


_library = torch.library.Library("kiln_prims", "FRAGMENT")
for _name, _parameters, _kernel in (
    ("softmax_max", "Tensor x, int dim", _softmax_max),
    ("softmax_total", "Tensor x, int dim", _softmax_total),
    ("shifted_sum", "Tensor x, Tensor? weight, int dim", _shifted_sum),
):
    _library.define(f"{_name}({_parameters}) -> Tensor")
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")

SOFTMAX_MAX = torch.ops.kiln_prims.softmax_max.default
SOFTMAX_TOTAL = torch.ops.kiln_prims.softmax_total.default
SHIFTED_SUM = torch.ops.kiln_prims.shifted_sum.default


@rule("kiln_prims::softmax_max.default")
def _lower_max(to: Lowering, x: Tensor, dim: int) -> int:
    return to.builder.softmax_statistics(x.id, axis_of(x, dim))[0]


@rule("kiln_prims::softmax_total.default")
def _lower_total(to: Lowering, x: Tensor, dim: int) -> int:
    return to.builder.softmax_statistics(x.id, axis_of(x, dim))[1]


@rule("kiln_prims::shifted_sum.default")
def _lower_shifted_sum(to: Lowering, x: Tensor, weight: Tensor | None, dim: int) -> int:
    top = _lower_max(to, x, dim)
    shift = to.builder.where(to.apply("isinf", top), to.scalar(0, to.dtype), top)
    terms = to.apply("subtract", to.tensor(x, to.dtype), shift)
    if weight is not None:
        terms = to.apply("multiply", terms, to.tensor(weight, to.dtype))
    return to.builder.reduce("sum", terms, [axis_of(x, dim)], True)
