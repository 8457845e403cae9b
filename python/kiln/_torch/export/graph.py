"""Makes of an exported graph one that writes its inputs in place, and returns only its results."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

from kiln._base.torch_compat import schema_of, shape_config, tree_leaves
from kiln._torch.export.inputs import Inputs
from kiln._torch.export.library_calls import attention, convolve
from kiln._torch.fx.inspection import fake_of, opname_or_empty, owner_of

aten = torch.ops.aten

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
_CUTS = ("slice_copy", "narrow", "split", "split_with_sizes", "chunk", "tensor_split")
# These ask whether a size is 1 only to choose between a view and a copy, or among strides. Kiln's
# builder checks for itself that their shapes fit.
_CHOOSING_LAYOUTS = (
    *("view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten"),
    *("contiguous", "clone", "to", "matmul", "linear", "scaled_dot_product_attention"),
    *_CONVOLUTIONS,
)


def _squeeze(op: Any, x: torch.Tensor, *dims: Any) -> Any:
    """Decides for each dynamic size, with a guard, since the rank depends on it."""
    axes = [range(x.dim()), *dims][-1] if x.dim() else []
    for axis in [axes] if isinstance(axes, int) else axes:
        bool(x.shape[axis] == 1)
    return op(x, *dims)


def _slice(
    shapes: ShapeEnv,
    x: torch.Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Any:
    """Guards which bounds lie inside the axis. PyTorch then decides the same way, unguarded."""
    size = x.shape[dim]

    def clamped(bound: Any) -> Any:
        if bound < 0:
            return bound + size if bound >= -size else 0
        return bound if bound <= size else size

    first = 0 if start is None else clamped(start)
    bool(first <= (size if end is None or statically_known_true(end >= 2**62) else clamped(end)))
    with shapes.suppress_guards(), shape_config.patch(backed_size_oblivious=False):
        return aten.slice.Tensor(x, dim, start, end, step)


def _cut(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Without guards, a dynamic bound that may lie past the end gives a size that nothing tells."""
    given = dict(zip((each.name for each in schema_of(op).arguments), args, strict=False), **kwargs)
    numbers = tree_leaves((args[0].shape[given.get("dim", 0)], args[1:]))
    is_fixed = not any(isinstance(number, torch.SymInt) for number in numbers)
    with shape_config.patch(backed_size_oblivious=is_fixed):
        return op(*args, **kwargs)


def _replacement(node: Node, shapes: ShapeEnv) -> Any:
    name, function = opname_or_empty(node.target), node.target
    if name == "scaled_dot_product_attention":
        function = functools.partial(attention, fake_of(node))
    elif name in _CONVOLUTIONS:
        function = functools.partial(convolve, node.target)
    elif name.startswith("squeeze"):
        function = functools.partial(_squeeze, node.target)
    elif node.target is aten.slice.Tensor:
        function = functools.partial(_slice, shapes)
    elif name in _CUTS:
        function = functools.partial(_cut, node.target)
    elif name not in _CHOOSING_LAYOUTS:
        return function

    def replacement(*args: Any, **kwargs: Any) -> Any:
        with shapes.suppress_guards() if name in _CHOOSING_LAYOUTS else contextlib.nullcontext():
            return function(*args, **kwargs)

    return replacement


def _copied(module: GraphModule, shapes: ShapeEnv) -> GraphModule:
    held = {}
    for node in module.graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(module)
        held[node.target] = _copied(value, shapes) if isinstance(value, GraphModule) else value
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        # The observer knows a value by Dynamo's key. What the first trace bound means nothing now.
        node.meta = {"val": fake_of(node), "example_value": fake_of(node)} | {
            key: value for key, value in node.meta.items() if key == "stack_trace"
        }
        node.target = _replacement(node, shapes)
    return GraphModule(held, graph)


def _kept(value: Any) -> Any:
    """What the value is now, whatever is then written into the inputs."""
    if not isinstance(value, Node) or not torch.is_tensor(fake_of(value)):
        return value
    if owner_of(value).op != "placeholder":
        return value
    return value.graph.call_function(aten.clone.default, (value,))


def _write_back(exported: ExportedProgram, graph: torch.fx.Graph) -> list[Any]:
    """A functional graph returns the new contents of its inputs. Gives the other results."""
    signature, output = exported.graph_signature, graph.output_node()
    inputs = {
        (spec.target is None, spec.target or spec.arg.name): node
        for spec, node in zip(
            signature.input_specs, graph.find_nodes(op="placeholder"), strict=True
        )
    }
    kinds = [spec.kind.name for spec in signature.output_specs]
    if not any(kind.endswith("_MUTATION") for kind in kinds):
        return list(output.args[0])
    results = []
    with graph.inserting_before(output):
        values = [*map(_kept, output.args[0])]
        for spec, kind, value in zip(signature.output_specs, kinds, values, strict=True):
            if kind.endswith("_MUTATION"):
                target = inputs[kind.startswith("USER_"), spec.target]
                graph.call_function(aten.copy_.default, (target, value))
            else:
                results.append(value)
    return results


def is_constant(example: object) -> bool:
    return not isinstance(example, torch.Tensor | torch.SymInt)


def graph_of(exported: ExportedProgram, inputs: Inputs) -> GraphModule:
    """It leaves out the inputs that are constants, and the results that are None or text."""
    module = _copied(exported.graph_module, inputs.shapes)
    graph = module.graph
    results = _write_back(exported, graph)
    graph.output_node().args = (tuple(x for x in results if not isinstance(x, str | None)),)
    pairs = zip(graph.find_nodes(op="placeholder"), inputs.examples, strict=True)
    constants = {node: example for node, example in pairs if is_constant(example)}
    for user in {user for node in constants for user in node.users}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: constants.get(x, x))
    for node in constants:
        graph.erase_node(node)
    module.recompile()
    return module


def skip_copies_before_writes(graph: torch.fx.Graph) -> None:
    """Tracing turns `x.copy_(y)` into a functional copy, and a write of that."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, contents = write.args[:2]
        if contents.target is not aten.copy.default or len(contents.users) > 1:
            continue
        source = contents.args[1]
        if not isinstance(source, Node) or owner_of(source).op == "placeholder":
            continue
        a, b = fake_of(target), fake_of(source)
        if (a.dtype, a.device, str(a.shape)) == (b.dtype, b.device, str(b.shape)):
            write.update_arg(1, source)
            graph.erase_node(contents)
