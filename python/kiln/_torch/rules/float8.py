"""Which rules may be used on float8 tensors, which kernels only store and convert."""

from __future__ import annotations

import torch
from torch.fx import Node

from kiln._base.torch_compat import tree_leaves
from kiln._torch.fx.inspection import fake_of, named_arguments
from kiln._torch.fx.values import FLOAT8
from kiln._torch.rules.table import Rule, overloads

# Beside the views.
_MOVING = frozenset(
    overloads("""
    _to_copy clone copy.default copy_.default lift_fresh_copy prims::convert_element_type
    prims::copy_strided
    empty.memory_format empty_like empty_permuted empty_strided new_empty new_empty_strided
    zeros.default zeros_like new_zeros zero ones.default ones_like new_ones
    full.default full_like new_full fill scalar_tensor
    cat.default constant_pad_nd flip prims::rev roll repeat where.self masked_fill.Scalar
    slice_scatter select_scatter diagonal_scatter
    index.Tensor _unsafe_index.Tensor take.default embedding index_select.default gather.default
    index_put.default index_put_.default _unsafe_index_put.default
    index_copy.default index_copy_.default scatter.src scatter_.src
    """)
)


def computes_on_float8(node: Node, rule: Rule) -> bool:
    if rule.is_view:
        return False
    fakes = tree_leaves([fake_of(each) for each in (node, *node.all_input_nodes)])
    if not any(isinstance(x, torch.Tensor) and x.dtype in FLOAT8 for x in fakes):
        return False
    adds = any(each.name == "accumulate" and value for each, value in named_arguments(node))
    return adds or node.target not in _MOVING
