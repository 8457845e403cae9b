"""Describes all on which AOTAutograd's work on a graph depends.

What a graph may call is an allow-list. The formulas and fake kernels of anything else are code that
no key could cover.
"""

from __future__ import annotations

import enum
import hashlib
import operator
import os
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kiln import _core
from kiln._base import torch_compat
from kiln._base.torch_compat import (
    CHECKPOINT_CONTEXT_KEY,
    IMPURE_MODULES,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    TensorifyState,
    TracingContext,
    base_of,
    count_dispatch_modes,
    count_function_modes,
    is_zero_tensor,
    python_kernels,
    storage_address,
    transform_depth,
    wraps_python_number,
)
from kiln._torch.as_is import autocast_depth
from kiln._torch.autograd.hooks import autocast_types
from kiln._torch.cache.pickling import UnsavableError, is_known_by_its_name
from kiln._torch.fx.symbols import SYMBOLIC
from kiln._torch.passes.logits.choice import memory_of

_LITERALS = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, *SYMBOLIC),
)
_NAMESPACES = ("aten", "prims", "kiln_prims")
# Their bodies are graphs, which the key covers.
_HIGHER_ORDER = (
    *("autograd_function_apply", "tag_activation_checkpoint", "flex_attention"),
    *("cond", "while_loop", "map_impl", "scan", "associative_scan"),
)
_BUILT_IN = ("torch", "_operator", "builtins", "math")
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_VARIABLES = ("TORCH_", "PYTORCH_", "ATEN_")
_IDLE_VARIABLES = ("TORCH_LOGS", "TORCH_TRACE", "TORCH_HOME", "TORCH_NCCL", "TORCH_COMPILE_")
# Python's kernels for other keys do not take part in tracing, or are checked at each call.
_TRACED_KEYS = ("Autograd", "Autocast", "ADInplaceOrView", "CompositeImplicit", "Functionalize")


def _sources() -> bytes:
    """A digest of the Python code that was imported with this module."""
    package, digest = Path(__file__).parents[2], hashlib.blake2b()
    for path in sorted(x for folder in ("_base", "_torch") for x in (package / folder).rglob("*")):
        if path.suffix in (".py", ".pyc") and path.parent.name != "__pycache__":
            digest.update(path.read_bytes())
    return digest.digest()


# The builds of Kiln, PyTorch and Python.
BUILDS = _core.cache_key(
    repr((_sources(), torch.__version__, torch.version.git_version, sys.version_info[:2])).encode()
)


def _name_of(function: Any) -> str:
    if isinstance(function, OpOverload | OpOverloadPacket):
        name = str(function)
        is_known = name.partition(".")[0] in _NAMESPACES
    elif isinstance(function, HigherOrderOperator):
        name = function.name()
        is_known = name in _HIGHER_ORDER
    else:
        module = str(getattr(getattr(function, "__objclass__", function), "__module__", None))
        name = f"{module}.{getattr(function, '__qualname__', type(function).__name__)}"
        is_known = module.partition(".")[0] in _BUILT_IN and not module.startswith(IMPURE_MODULES)
        if isinstance(function, types.FunctionType):  # which may be the user's, under torch's name
            name += f".{function.__name__}"
            is_known &= function.__code__.co_filename.startswith(_TORCH_FOLDER)
            is_known &= is_known_by_its_name(function)
        else:
            native = types.BuiltinFunctionType | types.MethodDescriptorType | type
            is_known &= isinstance(function, native | types.WrapperDescriptorType)
    if not is_known:
        raise UnsavableError(f"it calls {name}")
    return name


def _text(value: Any, places: Mapping[Node, int] = types.MappingProxyType({})) -> str:
    if isinstance(value, Node):
        return f"%{places[value]}"
    if type(value) in _LITERALS or isinstance(value, enum.Enum):
        return repr(value)
    if isinstance(value, slice):
        return "slice" + _text((value.start, value.stop, value.step), places)
    if isinstance(value, Mapping):
        return "dict" + _text([*value.items()], places)
    if isinstance(value, list | tuple | set | frozenset):
        texts = [_text(item, places) for item in value]
        is_ordered = isinstance(value, Sequence)
        return f"{type(value).__name__}({', '.join(texts if is_ordered else sorted(texts))})"
    if not callable(value):
        raise UnsavableError(f"it depends on a {type(value).__name__}")
    return _name_of(value)


def _graph_lines(module: torch.nn.Module) -> Iterator[str]:
    if not isinstance(module, GraphModule):
        raise UnsavableError(f"it calls a {type(module).__name__}")
    if module.meta.get(CHECKPOINT_CONTEXT_KEY) is not None:
        raise UnsavableError("a checkpoint has a context_fn")
    places = {node: at for at, node in enumerate(module.graph.nodes)}
    for node in places:
        if node.op == "placeholder":
            yield _text((node.meta.get("tensor_dict"), wraps_python_number(node)))
            yield from _layout_lines(node.meta.get("example_value"))
            continue
        if node.op == "get_attr" and not isinstance(
            operator.attrgetter(node.target)(module), GraphModule
        ):
            raise UnsavableError("it holds a tensor or an object")
        yield node.op + _text((node.target, node.args, node.kwargs), places)
        yield repr([node.meta.get(key) for key in ("unbacked_bindings", "custom", "recompute")])
    for name, child in module.named_children():
        yield from (name, *_graph_lines(child), "end")


def _layout_lines(fake: object) -> Iterator[str]:
    if isinstance(fake, torch.Tensor) and fake.layout == torch.strided and not fake.is_nested:
        yield repr((fake.dtype, fake.device, fake.shape, fake.stride(), fake.storage_offset()))
    elif isinstance(fake, SYMBOLIC):
        yield repr(fake)


def _input_lines(examples: Sequence[object]) -> Iterator[str]:
    """Also what Dynamo does not guard, since tracing may look at it."""
    storages: dict[int, int] = {}
    for at, x in enumerate(examples):
        if type(x) not in (torch.Tensor, torch.nn.Parameter):
            if type(x) not in _LITERALS:
                raise UnsavableError(f"it takes a {type(x).__name__}")
            yield repr(x)
            continue
        assert isinstance(x, torch.Tensor)
        if x.layout != torch.strided or x.is_nested or not (x.is_cpu or x.is_cuda):
            raise UnsavableError("it takes a sparse or nested tensor, or one on another device")
        sharer = storages.setdefault(storage_address(x.untyped_storage()), at)
        base = base_of(x)
        history = x.requires_grad, x.is_leaf, x.is_leaf and x.grad_dtype, x.is_inference()
        memory = sharer, x is examples[sharer], x.is_conj(), x.is_neg(), is_zero_tensor(x)
        yield repr((type(x), history, memory, None if base is None else base.requires_grad))


def _symbol_lines(shape_env: Any) -> Iterator[str]:
    """Tracing relies on all that Dynamo has assumed. Sizes of one magnitude share their kernels."""
    for symbol, hint in shape_env.backed_var_to_val.items():
        yield f"{symbol} {int(hint).bit_length() if symbol.is_integer else ''}"
    yield from (str(guard.expr) for guard in shape_env.guards)
    yield from (str(x.expr) for each in shape_env.deferred_runtime_asserts.values() for x in each)
    yield repr((shape_env.var_to_range, shape_env.replacements, shape_env.settings))
    yield _text(TensorifyState.force_specializations)


def _setting_lines(examples: Sequence[object]) -> Iterator[str]:
    if count_dispatch_modes() or count_function_modes() or transform_depth():
        raise UnsavableError("a mode or a transform of PyTorch's is active")
    if any(
        x.startswith("aten/") and x.split("/")[2].startswith(_TRACED_KEYS) for x in python_kernels
    ):
        raise UnsavableError("Python code has replaced how an operator of ATen's is traced")
    yield _text(torch_compat.tracing_settings())
    yield repr((autocast_types(), torch.is_autocast_cache_enabled(), autocast_depth() > 0))
    yield repr((torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()))
    yield repr((torch.backends.opt_einsum.is_available(), torch.backends.opt_einsum.strategy))
    yield repr((torch.backends.opt_einsum.enabled, torch.backends.cpu.get_cpu_capability()))
    for name, value in sorted(os.environ.items()):
        if name.startswith(_VARIABLES) and not name.startswith(_IDLE_VARIABLES):
            yield f"{name}={value}"
    # In whole GiB, since equal machines differ by a few pages.
    yield str(memory_of(torch.device("cpu")) >> 30)
    # A graph may also make tensors on a GPU that none of its inputs is on.
    if torch.cuda.is_initialized():
        gpus = {x.device.index for x in examples if isinstance(x, torch.Tensor) and x.is_cuda}
        yield repr((torch.cuda.current_device(), torch.backends.cudnn.version()))
        for index in sorted({*gpus, torch.cuda.current_device()}):
            gpu = torch.cuda.get_device_properties(index)
            yield repr(
                (
                    index,
                    gpu.name,
                    gpu.major,
                    gpu.minor,
                    gpu.multi_processor_count,
                    gpu.total_memory >> 30,
                )
            )


def key_of(graph: GraphModule, examples: Sequence[object], shape_env: Any, options: object) -> str:
    """Raises UnsavableError if no key could tell a changed graph from this one."""
    if getattr(TracingContext.try_get(), "fakify_first_call", False):
        raise UnsavableError("it is a bucket of DistributedDataParallel")
    lines = (
        *(BUILDS, repr(options)),
        *_input_lines(examples),
        *_graph_lines(graph),
        *_symbol_lines(shape_env),
        *_setting_lines(examples),
    )
    return _core.cache_key("\n".join(lines).encode(errors="backslashreplace"))
