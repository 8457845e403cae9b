"""Rules for the products that Kiln does in less time than ATen.

On NVIDIA's GPUs it calls cuBLASLt itself. Products with a vector fuse, and on a CPU so do tiny ones
and those of few rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from kiln import _core
from kiln._base.torch_compat import (
    bfloat16_reduction_setting,
    float16_accumulation_setting,
    float16_reduction_setting,
    float32_precision_setting,
)
from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import Tensor
from kiln._torch.rules.table import Lowering, require, rule, working_type

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)

# The multiplications for each matrix up to which a CPU's library spends longer on its call.
_TINY_WORK = 512
# With sums of this many terms, a CPU's generated kernel beats its library for up to 16 rows. If the
# columns are fewer than that, it does so for up to 4.
_LONG_SUM = 64
_FEW_ROWS = 16
_FEWER_ROWS = 4


def _half_precision(allows_reduced: bool, allows_split: bool) -> bool | None:
    return allows_reduced if allows_split else None


def _float16_precision() -> bool | None:
    if float16_accumulation_setting():
        return None
    return _half_precision(*float16_reduction_setting())


def _float32_precision() -> bool | None:
    setting = float32_precision_setting("cuda", "matmul")
    return {"none": False, "ieee": False, "tf32": True}.get(setting)


# For each type, whether PyTorch's settings now allow a coarse product. None if only ATen can do
# what they ask.
_PRECISIONS: dict[torch.dtype, Callable[[], bool | None]] = {
    torch.float16: _float16_precision,
    torch.bfloat16: lambda: _half_precision(*bfloat16_reduction_setting()),
    torch.float32: _float32_precision,
    torch.float64: lambda: False,
}


def _has_library(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and not torch.version.hip
        and not torch.cuda.tunable.is_enabled()
        and _core.TorchBuilder.has_cublas_lt()
    )


def _are_ones(scales: Iterable[object]) -> bool:
    return all(type(x) in (int, float) and x == 1 for x in scales)


def _suits_library(node: Node) -> bool:
    result = fake_of(node)
    if node.target is aten.addmm.default:
        bias = fake_of(node.args[0])
        is_row = bias.dim() > 0 and all(type(size) is int and size == 1 for size in bias.shape[:-1])
        if not is_row or not _are_ones(node.kwargs.values()):
            return False
    return result.dtype in _PRECISIONS and _has_library(result.device)


def _has_floats(node: Node) -> bool:
    return fake_of(node).dtype in _PRECISIONS


def _is_tiny(node: Node) -> bool:
    a, b = map(fake_of, node.args[-2:])
    sizes = (*a.shape[-2:], b.shape[-1])
    is_fixed = all(type(size) is int for size in sizes)
    return _has_floats(node) and a.is_cpu and is_fixed and math.prod(sizes) <= _TINY_WORK


def _has_few_rows(node: Node) -> bool:
    a, b = map(fake_of, node.args[-2:])
    if not (a.is_cpu and _has_floats(node)) or (hint_of(a.shape[-1]) or 0) < _LONG_SUM:
        return False
    for rows, columns, weights in (a.shape[-2], b.shape[-1], b), (b.shape[-1], a.shape[-2], a):
        most = _FEW_ROWS if (hint_of(columns) or 0) >= _FEW_ROWS else _FEWER_ROWS
        count = hint_of(rows)
        if count is not None and count <= most and 1 in map(hint_of, weights.stride()[-2:]):
            return True
    return False


def _pays(node: Node) -> bool:
    if _is_tiny(node) or _has_few_rows(node):
        return True
    return _suits_library(node) and _PRECISIONS[fake_of(node).dtype]() is not None


@rule("mm.default bmm.default", applies=_has_floats, pays=_pays)
def _multiply(to: Lowering, a: Tensor, b: Tensor, bias: int | None = None) -> int:
    require(a.dtype == b.dtype, "factors of two types")
    for_library = not a.fake.is_cpu and not to.stands_alone
    coarse = for_library and bool(_PRECISIONS[to.dtype]())
    specializes = not to.stands_alone and to.draws.has_general_form()
    return to.builder.linear(a.id, b.id, bias, coarse, for_library, to.replays, specializes)


@rule("dot.default vdot.default mv.default", applies=_has_floats)
def _multiply_by_vector(to: Lowering, a: Tensor, b: Tensor) -> int:
    require(a.dtype == b.dtype, "factors of two types")
    return to.builder.linear(a.id, b.id)


@rule("addmv.default", applies=_has_floats)
@rule("baddbmm.default addbmm.default", applies=_has_floats, pays=_is_tiny)
def _scale_and_add(
    to: Lowering, bias: Tensor, a: Tensor, b: Tensor, *, beta: object = 1, alpha: object = 1
) -> int:
    require(bias.dtype == a.dtype == b.dtype, "operands of several types")
    # A library may skip the product for an alpha of 0, with any NaN in it.
    is_plain = all(isinstance(x, int | float) and math.isfinite(x) for x in (alpha, beta))
    require(is_plain and alpha != 0, "its factors")
    wide = working_type(to.dtype)
    total = to.builder.linear(to.tensor(a, wide), to.tensor(b, wide))
    if b.rank > to.first.dim():
        total = to.builder.reduce("sum", total, [0], False)
    total = to.apply("multiply", total, to.scalar(alpha, wide))
    return total if beta == 0 else to.apply("add", total, to.apply_as(wide, "multiply", bias, beta))


@rule("addmm.default", applies=_has_floats, pays=_pays)
def _multiply_and_add(to: Lowering, bias: Tensor, a: Tensor, b: Tensor, **scales: object) -> int:
    if not _are_ones(scales.values()):
        return _scale_and_add(to, bias, a, b, **scales)
    require(bias.dtype == a.dtype, "operands of several types")
    return _multiply(to, a, b, bias.id)


def precision_readers(graph: torch.fx.Graph) -> list[Callable[[], object]]:
    """Functions that give the settings on which the graph's products depend."""
    products = [x for x in graph.nodes if x.target in _PRODUCTS and _suits_library(x)]
    return [_PRECISIONS[dtype] for dtype in {fake_of(node).dtype for node in products}]
