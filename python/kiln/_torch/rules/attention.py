"""The rule for scaled dot-product attention with a few queries, as in generating text.

ATen's kernels are built for many queries, and need their keys, values and mask in memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kiln._errors import KilnValueError
from kiln._torch.fx.inspection import fake_of, named_arguments, parts_in_use
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import HALVES, Tensor, UnsupportedError, is_empty
from kiln._torch.rules.attention_steps import unexpanded
from kiln._torch.rules.table import Lowering, overloads, require, rule, working_type

aten = torch.ops.aten

_Lower = Callable[..., int]

# Beyond these, a library's tiled products gain more than reading the keys in place does.
_MAX_QUERIES = {"cuda": 16, "cpu": 4}
MAX_HEAD_SIZE = 256
# A size that is known to be smaller was given its range by the user, which no guard may narrow.
_UNBOUNDED = 2**40
_BEFORE_THE_VALUES = overloads("where _to_copy clone expand view _unsafe_view")


def _are_few(queries: int | torch.SymInt, most: int) -> bool:
    """Makes Dynamo guard a symbolic count that is small now."""
    if statically_known_true(queries <= most):
        return True
    is_small_now = (hint_of(queries) or math.inf) <= most
    is_free = not statically_known_true(queries <= _UNBOUNDED)
    return is_small_now and is_free and bool(queries <= most)


def has_few_queries(query: torch.Tensor) -> bool:
    """In the call that is traced."""
    return (hint_of(query.shape[2]) or math.inf) <= _MAX_QUERIES.get(query.device.type, 0)


def guard_written_out(graph: torch.fx.Graph) -> None:
    """Bounds the queries of each softmax that weighs values, so that the compiler may fuse it."""
    for softmax in graph.find_nodes(op="call_function", target=aten._softmax.default):
        fake = fake_of(softmax)
        if not fake.is_cuda or fake.dim() < 3 or softmax.args[1] not in (-1, fake.dim() - 1):
            continue
        node = softmax
        while len(node.users) == 1 and node.target is not aten.bmm.default:
            (node,) = node.users
            if node.target not in _BEFORE_THE_VALUES:
                break
        if node.target is aten.bmm.default:
            _are_few(fake.shape[-2], _MAX_QUERIES["cuda"])


def _agree(a: torch.Tensor, b: torch.Tensor, *axes: int) -> bool:
    """Whether the traced sizes do. The function then requires it of every call."""
    pairs = [(hint_of(a.shape[axis]), hint_of(b.shape[axis])) for axis in axes]
    return all(x is not None and x == y for x, y in pairs)


def _applies(types: tuple[torch.dtype, ...], node: Node) -> bool:
    given = {parameter.name: value for parameter, value in named_arguments(node)}
    query, key, value = operands = [fake_of(given[name]) for name in ("query", "key", "value")]
    parts = parts_in_use(node)
    # A gradient needs the other results.
    if parts is None or any(x.users for at, users in parts.items() if at > 0 for x in users):
        return False
    return (
        given["dropout_p"] == 0
        and not given.get("compute_log_sumexp")
        and query.dtype in types
        and all(x.dim() == 4 and x.dtype == query.dtype and not is_empty(x) for x in operands)
        and all(type(x.shape[3]) is int and x.shape[3] <= MAX_HEAD_SIZE for x in operands)
        and all(statically_known_true(x.stride(3) == 1) for x in operands)
        and _agree(query, key, 0, 3)
        and _agree(key, value, 0, 1, 2)
        and _are_few(query.shape[2], _MAX_QUERIES.get(query.device.type, 0))
    )


def _rule(name: str, *types: torch.dtype) -> Callable[[_Lower], _Lower]:
    applies = functools.partial(_applies, types)
    return rule(f"_scaled_dot_product_{name}.default", applies=applies, gives_first=True)


def _attend(
    to: Lowering, operands: tuple[Tensor, ...], bias: Tensor | None, causal: object, scale: object
) -> int:
    query, key, value = operands
    require(isinstance(causal, bool) and not (causal and bias), "a causal mask beside another")
    require(bias is None or bias.dtype == query.dtype, "a mask of another type")
    require(bias is None or bias.rank in (2, 4), "the rank of its mask")
    heads = [hint_of(x.fake.shape[1]) or 0 for x in (query, key)]
    require(heads[1] > 0 and heads[0] % heads[1] == 0, "its numbers of heads")
    scale = 1 / math.sqrt(query.fake.shape[3]) if scale is None else scale
    # ATen's kernels find a row's maximum before they scale it.
    require(isinstance(scale, int | float) and 0 < scale < math.inf, "its scale")
    mask = unexpanded(to, bias)
    factor = to.scalar(scale, working_type(query.dtype))
    try:
        scores = to.builder.scaled_scores(query.id, key.id, mask, factor, bool(causal))
        return to.builder.attend(scores, value.id)
    except KilnValueError:
        raise UnsupportedError("shapes that do not fit") from None


def _have_one_size(a: Tensor, b: Tensor, axis: int) -> bool:
    return bool(statically_known_true(a.fake.shape[axis] == b.fake.shape[axis]))


@_rule("cudnn_attention", *HALVES)
def _cudnn(
    to: Lowering,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _log_sum_exp: object,
    _dropout: object,
    is_causal: object,
    _debug_mask: object,
    *,
    scale: object = None,
) -> int:
    return _attend(to, (query, key, value), bias, is_causal, scale)


@_rule("efficient_attention", *HALVES, torch.float32)
def _efficient(
    to: Lowering,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _log_sum_exp: object,
    _dropout: object,
    is_causal: object,
    *,
    scale: object = None,
) -> int:
    require(_have_one_size(query, key, 1), "grouped heads")
    return _attend(to, (query, key, value), bias, is_causal, scale)


@_rule("flash_attention", *HALVES)
def _flash(
    to: Lowering,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _dropout: object,
    is_causal: object,
    _debug_mask: object,
    *,
    scale: object = None,
) -> int:
    # This kernel lines up the last query with the last key, and not the first with the first.
    require(not is_causal or _have_one_size(query, key, 2), "a causal mask that is not square")
    return _attend(to, (query, key, value), None, is_causal, scale)


@_rule("flash_attention_for_cpu", *HALVES, torch.float32, torch.float64)
def _on_cpu(
    to: Lowering,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _dropout: object,
    is_causal: object,
    *,
    attn_mask: Tensor | None = None,
    scale: object = None,
) -> int:
    return _attend(to, (query, key, value), attn_mask, is_causal, scale)
