"""Drops a mask of attention that Dynamo's graph computes from constants, if it says nothing new.

`transformers` passes no mask where none or `is_causal` will do, except while it is traced. The
libraries' fastest kernels take none.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from kiln._base.torch_compat import (
    TorchDispatchMode,
    get_data_attribute,
    opname_of,
    tree_leaves,
    version_of,
)
from kiln._torch.fx.values import HALVES
from kiln._torch.passes.effects import is_draw, is_overridden
from kiln._torch.rules.attention import MAX_HEAD_SIZE
from kiln._torch.rules.attention_operators import in_order, order_of

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# The mask is computed once on the CPU, and more would show in the time to compile.
_MAX_ELEMENTS = 2**26


class _NotConstantError(Exception):
    pass


class _OnHost(TorchDispatchMode):  # type: ignore[misc]
    """Lets through what gives the same on every device and in every call."""

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if op.namespace != "aten" or "empty" in opname_of(op):
            raise _NotConstantError
        if is_draw(op, args, kwargs) or is_overridden(op):
            raise _NotConstantError
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        result = op(*args, **kwargs)
        tensors = filter(torch.is_tensor, tree_leaves(result))
        if any(x.is_floating_point() or x.is_complex() or not x.is_cpu for x in tensors):
            raise _NotConstantError
        return result


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_never_written(node: Node) -> bool:
    example = _example(node)
    return torch.is_tensor(example) and not example.is_inference() and version_of(example) == 0


def _is_plain_call(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    is_known = node.op == "call_method" or any(
        getattr(module, name, None) is node.target for module in (torch, operator)
    )
    if not (is_known and _is_never_written(node)):
        return False
    count = _example(node).numel()
    return type(count) is int and count <= _MAX_ELEMENTS


def _ancestors(mask: Node) -> list[Node] | None:
    """With the mask itself, in the graph's order. None unless all are plain calls."""
    found, waiting = {mask}, [mask]
    while waiting:
        node = waiting.pop()
        if not _is_plain_call(node):
            return None
        waiting += set(node.all_input_nodes) - found
        found.update(node.all_input_nodes)
    return sorted(found)


def _evaluated(nodes: list[Node]) -> torch.Tensor | None:
    values: dict[Node, Any] = {}
    try:
        with _OnHost():
            for node in nodes:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                if node.op == "call_method":
                    values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
                else:
                    values[node] = node.target(*args, **kwargs)
    except (_NotConstantError, RuntimeError, IndexError):
        return None  # an error is the graph's to raise
    return values[nodes[-1]]


def _meaning(mask: Node) -> str | None:
    nodes = _ancestors(mask)
    value = None if nodes is None else _evaluated(nodes)
    if value is None or value.dtype != torch.bool or value.dim() < 2 or value.numel() == 0:
        return None
    if value.all():
        return "nothing"
    causal = value.new_ones(value.shape[-2:]).tril()
    return "causal" if torch.equal(value, causal.expand_as(value)) else None


def _hides_layout(call: Node) -> bool:
    """Whether all that follows is a transpose and a `contiguous` whose result is only read."""
    node = call
    for method in ("transpose", "contiguous"):
        if [user.target for user in node.users] != [method]:
            return False
        (node,) = node.users
    return _is_never_written(node)


def _unrepeated(x: Node) -> list[Node] | None:
    """If `x` has each head of a tensor several times, the nodes from that tensor on."""
    nodes = [x]
    for target in ("reshape", "expand", operator.getitem):
        if nodes[0].target != target or len(nodes[0].users) > 1 or not nodes[0].args:
            return None
        nodes.insert(0, nodes[0].args[0])
    if not all(isinstance(node, Node) and _is_never_written(node) for node in nodes):
        return None
    source, _, expanded, result = (_example(node).shape for node in nodes)
    whole = slice(None)
    if nodes[1].args[1] not in ((whole, whole, None), (whole, whole, None, whole, whole)):
        return None
    fits = (
        len(source) == 4
        and len(expanded) == 5
        and (*expanded[:2], *expanded[3:]) == source
        and result == (source[0], source[1] * expanded[2], *source[2:])
    )
    return nodes if fits else None


def _share_heads(call: Node) -> None:
    """`transformers` repeats them only beside a mask, since few kernels take both."""
    query, key, value = (call.kwargs[name] for name in _PARAMETERS[:3])
    result, keys, values = _example(call), _unrepeated(key), _unrepeated(value)
    if (
        keys is None
        or values is None
        or query in (key, value)
        or key is value
        or result.dtype not in HALVES
    ):
        return
    # These are what flash attention needs.
    if (
        (
            result.is_cpu
            or (result.is_cuda and torch.cuda.get_device_capability(result.device) >= (8, 0))
        )
        and not torch.version.hip
        and torch.backends.cuda.flash_sdp_enabled()
        and _example(query).dim() == 4
        and _example(query).shape[:2] == _example(key).shape[:2]
        and _example(keys[0]).shape == _example(values[0]).shape
        and all(_example(x[0]).stride(3) == 1 for x in (keys, values))
        and result.shape[3] <= MAX_HEAD_SIZE
    ):
        call.kwargs = {**call.kwargs, "key": keys[0], "value": values[0], "enable_gqa": True}
        for node in (*keys[:0:-1], *values[:0:-1]):
            call.graph.erase_node(node)


def _drop(call: Node, given: dict[str, Any], meaning: str) -> None:
    call.args, call.kwargs = (), given | {"attn_mask": None, "is_causal": meaning == "causal"}
    _share_heads(call)
    if not _hides_layout(call):  # another kernel may lay its result out otherwise
        with call.graph.inserting_after(call):
            laid_out = call.graph.call_function(in_order, (call, order_of(_example(call))))
        laid_out.meta = dict(call.meta)
        call.replace_all_uses_with(laid_out, lambda user: user is not laid_out)
    for node in reversed(_ancestors(given["attn_mask"]) or ()):
        if not node.users:
            call.graph.erase_node(node)


def drop_constant_masks(module: GraphModule) -> None:
    find = functools.partial(module.graph.find_nodes, op="call_function")
    calls = find(target=torch.nn.functional.scaled_dot_product_attention)
    settings = torch.backends.cuda
    # A write through `.data` leaves no trace. A user who has ruled out kernels may want an error.
    if not calls or find(target=get_data_attribute) or not settings.math_sdp_enabled():
        return
    meaning_of, has_changed = functools.cache(_meaning), False
    for call in calls:
        given = dict(zip(_PARAMETERS, call.args, strict=False), **call.kwargs)
        mask = given.get("attn_mask")
        # With dropout, another kernel would draw other numbers.
        if not isinstance(mask, Node) or given.get("dropout_p", 0) != 0 or given.get("is_causal"):
            continue
        meaning = meaning_of(mask)
        lengths = [_example(given[name]).shape[-2] for name in ("query", "key")]
        is_whole = [x if type(x) is int else None for x in lengths] == [*_example(mask).shape[-2:]]
        if _is_never_written(call) and (meaning == "nothing" or (meaning and is_whole)):
            _drop(call, given, meaning)
            has_changed = True
    if has_changed:
        module.recompile()
