"""Every private interface of PyTorch's that Kiln uses, under a name of Kiln's own.

A name is looked up on first use, so importing this module does not import PyTorch. If the installed
PyTorch lacks the interface, the use raises `MissingInterfaceError`. A module that imports names
from here therefore fails as a whole and early, and `kiln._torch` then takes a slower path.
`optional` is for code that can do without an interface.
"""

from __future__ import annotations

import contextlib
import operator
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from kiln._base import libraries
from kiln._errors import KilnRuntimeError

_Function = TypeVar("_Function", bound=Callable[..., Any])

_AUTOGRAD_CACHE = "_functorch._aot_autograd.autograd_cache"

# Classes, functions and modules, by their paths below `torch`.
_OBJECTS = {
    # Operators
    "DispatchKey": "_C.DispatchKey",
    "HigherOrderOperator": "_ops.HigherOrderOperator",
    "OpOverload": "_ops.OpOverload",
    "OpOverloadPacket": "_ops.OpOverloadPacket",
    "OperatorBase": "_ops.OperatorBase",
    "assert_async": "_assert_async",
    "foreach_add_": "_foreach_add_",
    "foreach_lerp_": "_foreach_lerp_",
    "foreach_mul": "_foreach_mul",
    "foreach_sub": "_foreach_sub",
    "fused_dropout": "_fused_dropout",
    "has_kernel": "_C._dispatch_has_kernel",
    "native_pad": "_C._nn.pad",
    "python_kernels": "library._impls",
    "tag_activation_checkpoint": "_higher_order_ops.wrap.tag_activation_checkpoint",
    "tensor_functions": "_C._VariableFunctions",
    # Tensors
    "ELEMENTWISE_TYPE_PROMOTION_KIND": "_prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND",
    "elementwise_dtypes": "_prims_common.elementwise_dtypes",
    "get_data_attribute": "_C._autograd._get_data_attr",
    "has_storage": "_C._has_storage",
    "increment_version": "_C._increment_version",
    "is_contiguous_or_false": "_prims_common.is_contiguous_or_false",
    "is_dense_or_false": "_prims_common.is_non_overlapping_and_dense_or_false",
    "is_traceable_wrapper_subclass": "utils._python_dispatch.is_traceable_wrapper_subclass",
    "storage_use_count": "_C._storage_Use_Count",
    "suggest_memory_format": "_prims_common.suggest_memory_format",
    "view_func": "Tensor._view_func",
    # Nested arguments
    "key_get": "utils._pytree.key_get",
    "tree_leaves": "utils._pytree.tree_leaves",
    "tree_map_only": "utils._pytree.tree_map_only",
    # Modes and settings
    "DisableAutocast": "_C._DisableAutocast",
    "DisableTorchFunction": "_C.DisableTorchFunction",
    "InferenceMode": "_C._InferenceMode",
    "TorchDispatchMode": "utils._python_dispatch.TorchDispatchMode",
    "bfloat16_reduction_setting": "_C._get_cublas_allow_bf16_reduced_precision_reduction",
    "count_dispatch_modes": "_C._len_torch_dispatch_stack",
    "current_dispatch_mode": "utils._python_dispatch._get_current_dispatch_mode",
    "disable_current_modes": "utils._python_dispatch._disable_current_modes",
    "enter_autocast": "amp._enter_autocast",
    "enter_inference_mode": "autograd.grad_mode._enter_inference_mode",
    "exit_autocast": "amp._exit_autocast",
    "exit_inference_mode": "autograd.grad_mode._exit_inference_mode",
    "float16_accumulation_setting": "_C._get_cublas_allow_fp16_accumulation",
    "float16_reduction_setting": "_C._get_cublas_allow_fp16_reduced_precision_reduction",
    "float32_precision_setting": "_C._get_fp32_precision_getter",
    "is_any_autocast_enabled": "_C._is_any_autocast_enabled",
    "is_profiling": "autograd._profiler_enabled",
    "is_stream_capturing": "cuda.graphs._cuda_isCurrentStreamCapturing",
    "no_python_dispatcher": "_dispatch.python.no_python_dispatcher",
    "pop_mode_temporarily": "utils._python_dispatch._pop_mode_temporarily",
    "set_deterministic": "_C._set_deterministic_algorithms",
    "set_grad_enabled": "_C._set_grad_enabled",
    # Autograd and functorch
    "autograd_engine": "autograd.Variable._execution_engine",
    "compiled_autograd_key": "autograd.Function._compiled_autograd_key",
    "current_autograd_node": "_C._current_autograd_node",
    "current_backward_pass": "_C._current_graph_task_id",
    "current_checkpoint_group": "utils.checkpoint.GraphExecGroup._get_current_group",
    "is_checkpoint_valid": "autograd._is_checkpoint_valid",
    "is_functorch_wrapped_tensor": "_C._functorch.is_functorch_wrapped_tensor",
    "pass_keeps_graph": "_C._autograd._get_current_graph_task_keep_graph",
    "pop_transform": "_C._functorch.pop_dynamic_layer_stack",
    "preserve_versions": "autograd._unsafe_preserve_version_counter",
    "transform_depth": "_C._functorch.get_dynamic_layer_stack_depth",
    # AOTAutograd, fake tensors and symbolic sizes
    "FakeTensorMode": "_subclasses.fake_tensor.FakeTensorMode",
    "FunctionalTensor": "_subclasses.functional_tensor.FunctionalTensor",
    "PythonReferenceAnalysis": "utils._sympy.reference.PythonReferenceAnalysis",
    "SymT": "utils._sympy.symbol.SymT",
    "TracingContext": "_guards.TracingContext",
    "aot_autograd": "_dynamo.backends.common.aot_autograd",
    "aot_config": "_functorch.config",
    "detect_fake_mode": "_guards.detect_fake_mode",
    "lazy_graph_modules": "fx._lazy_graph_module._use_lazy_graph_module",
    "force_recompile": "fx._lazy_graph_module._LazyGraphModule.force_recompile",
    "get_decompositions": "_decomp.get_decompositions",
    "min_cut_partition": "_functorch.partitioners.min_cut_rematerialization_partition",
    "resized_extents": "_decomp.decompositions.upsample_compute_output_size",
    "shape_config": "fx.experimental._config",
    "symbol_is_type": "utils._sympy.symbol.symbol_is_type",
    "sympy_interp": "utils._sympy.interp.sympy_interp",
    "tensorify_sympy_handler": "fx.passes._tensorify_python_scalars._run_sympy_handler",
    "unset_fake_temporarily": "_subclasses.fake_tensor.unset_fake_temporarily",
    # Saving what AOTAutograd has made
    "BackendCacheArtifact": "_dynamo.precompile_context.BackendCacheArtifact",
    "FakeTensor": "_subclasses.fake_tensor.FakeTensor",
    "GlobalStateGuard": "_C._dynamo.guards.GlobalStateGuard",
    "LazyGraphModule": "fx._lazy_graph_module._LazyGraphModule",
    "OutputCode": "_inductor.output_code.OutputCode",
    "SerializableCallable": "_dynamo.aot_compile_types.SerializableCallable",
    "autograd_cache_folder": f"{_AUTOGRAD_CACHE}.AOTAutogradCache._get_tmp_dir_for_key",
    "count_function_modes": "_C._len_torch_function_stack",
    "in_tracing_context": "_guards.tracing",
    "is_saving_graphs": f"{_AUTOGRAD_CACHE}.should_bundle_autograd_cache",
    "record_backend_artifact": "_dynamo.precompile_context.PrecompileContext.record_artifact",
    "record_cache_artifact": "compiler._cache.CacheArtifactManager.record_artifact",
    "save_autograd_entry": f"{_AUTOGRAD_CACHE}.AOTAutogradCache.save",
    "symbols_config": "fx.experimental._config",
    "wrappers_from_entry": (
        "_functorch._aot_autograd.aot_autograd_result.deserialize_bundled_cache_entry"
    ),
    # Inductor
    "inductor_options": "_inductor.list_options",
    # Dynamo
    "debug_folder": "_dynamo.utils.get_debug_dir",
    "CallMethodItemSource": "_dynamo.source.CallMethodItemSource",
    "ConstDictVariable": "_dynamo.variables.ConstDictVariable",
    "ConstantSource": "_dynamo.source.ConstantSource",
    "FrameAction": "_dynamo.types.FrameAction",
    "FrameExecStrategy": "_dynamo.types.FrameExecStrategy",
    "GuardBuilder": "_dynamo.guards.GuardBuilder",
    "ListVariable": "_dynamo.variables.ListVariable",
    "RestartAnalysis": "_dynamo.exc.RestartAnalysis",
    "SymNodeVariable": "_dynamo.variables.tensor.SymNodeVariable",
    "TensorVariable": "_dynamo.variables.tensor.TensorVariable",
    "TensorifyScalarRestartAnalysis": "_dynamo.exc.TensorifyScalarRestartAnalysis",
    "TensorifyState": "_dynamo.symbolic_convert.TensorifyState",
    "TupleVariable": "_dynamo.variables.TupleVariable",
    "VariableTracker": "_dynamo.variables.VariableTracker",
    "set_code_exec_strategy": "_dynamo.eval_frame.set_code_exec_strategy",
    "unimplemented": "_dynamo.exc.unimplemented",
    "variable_builders": "_dynamo.variables.builder.VariableBuilder._type_dispatch_impl",
    "wrap_fx_proxy": "_dynamo.variables.builder.wrap_fx_proxy",
}

# Functions that read an attribute of their argument. The path leads to an example of it.
_ATTRIBUTES = {
    "backward_hooks_of": "Tensor._backward_hooks",
    "base_of": "Tensor._base",
    "dual_level_of": "autograd.forward_ad._current_level",
    "generator_address": "Generator._cdata",
    "has_symbolic_layout": "Tensor._has_symbolic_sizes_strides",
    "input_metadata_of": "autograd.function.BackwardCFunction._input_metadata",
    "is_erased": "fx.Node._erased",
    "opname_of": "ops.aten.add.Tensor._opname",
    "overload_name_of": "ops.aten.add.Tensor._overloadname",
    "schema_of": "ops.aten.add.Tensor._schema",
    "storage_address": "UntypedStorage._cdata",
    "tensor_address": "Tensor._cdata",
    "version_of": "Tensor._version",
}

# Likewise for methods that take no argument.
_METHODS = {
    "can_decompose": "ops.aten.add.Tensor._can_decompose",
    "is_autograd_view": "Tensor._is_view",
    "is_zero_tensor": "Tensor._is_zerotensor",
    "use_count": "Tensor._use_count",
}

# Modules whose functions have no state, and a function that only reports a setting.
PURE_MODULES = (
    *("torch._C._fft", "torch._C._linalg", "torch._C._nn", "torch._C._special"),
    "torch.utils._contextlib",
)
GETTERS = ("torch._jit_internal.is_scripting",)
# Modules whose functions reach objects of the process, or call the user's code.
IMPURE_MODULES = (
    "torch._dynamo",
    "torch._C._dynamo",
    "torch._higher_order_ops",
    "torch.distributed",
)

# Names that Kiln only looks for. Where one has changed, it finds nothing.
AUDIT_MODE_NAME = "_AnalyzeCustomOpInputOutputMode"
CHECKPOINT_CONTEXT_KEY = "_checkpoint_context_fn"
DYNAMO_HINT_PREFIX = "_dynamo"
STATIC_INPUT_KEY = "_dynamo_static_input_type"
_BACKEND_SETTING = re.compile(r"_get_\w*(sdp|cudnn|miopen|mkldnn|onednn|nnpack|cublas|determ)\w*")
_IDLE_SETTING = re.compile("autograd_cache|non_lazy|_save_config|_cache_config")
_DYNAMO_SETTINGS = (
    "capture_scalar_outputs",
    "capture_dynamic_output_shape_ops",
    "specialize_float",
)


class MissingInterfaceError(KilnRuntimeError):
    """The installed PyTorch has moved or removed something that Kiln uses."""


def _missing(what: str) -> MissingInterfaceError:
    version = libraries.torch().__version__
    return MissingInterfaceError(f"Kiln uses {what}, which PyTorch {version} does not have")


def _find(path: str) -> Any:
    try:
        return operator.attrgetter(path)(libraries.torch())
    except (AttributeError, ImportError) as error:
        raise _missing(f"torch.{path}") from error


def __getattr__(name: str) -> Any:
    if name in _OBJECTS:
        found = _find(_OBJECTS[name])
    elif path := _ATTRIBUTES.get(name) or _METHODS.get(name):
        _find(path)
        make = operator.attrgetter if name in _ATTRIBUTES else operator.methodcaller
        found = make(path.rpartition(".")[2])
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found
    return found


def optional(name: str, default: Any) -> Any:
    """The interface, or `default` if PyTorch lacks it."""
    try:
        return getattr(sys.modules[__name__], name)
    except MissingInterfaceError:
        return default


def explain_change(error: BaseException | None) -> str | None:
    """If the error says that PyTorch lacks something that Kiln uses, a sentence that names it."""
    if isinstance(error, MissingInterfaceError):
        return str(error)
    if isinstance(error, ImportError):
        module = str(error.name)
    elif isinstance(error, AttributeError):
        is_module = isinstance(error.obj, types.ModuleType)
        module = getattr(error.obj, "__name__", "") if is_module else type(error.obj).__module__
    else:
        return None
    # Such as an operator of ATen's, or a field of AOTAutograd's records.
    is_internal = module.startswith(
        ("torch._functorch", "torch._ops", "torch.ops", "torch.fx.experimental")
    )
    version = libraries.torch().__version__
    return f"Kiln does not fit PyTorch {version} ({error})" if is_internal else None


class Feature:
    """`with Feature() as feature:` around the imports of something that Kiln can do without."""

    why_not: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.why_not = explain_change(error)
        return self.why_not is not None


@contextlib.contextmanager
def replaced(name: str, replacement: object) -> Iterator[None]:
    """Inside, PyTorch itself finds `replacement` in place of that interface."""
    original = _find(_OBJECTS[name])
    owner, _, attribute = _OBJECTS[name].rpartition(".")
    setattr(_find(owner), attribute, replacement)
    try:
        yield
    finally:
        setattr(_find(owner), attribute, original)


@contextlib.contextmanager
def composite_in_python(op: Any, kernel: Callable[..., Any] | None) -> Iterator[None]:
    """Inside, tracing takes `op` apart with `kernel`, or with None only as eager does."""
    keys = _find(_OBJECTS["DispatchKey"])
    try:
        kernels, cache = op.py_kernels, op._dispatch_cache
    except AttributeError as error:
        raise _missing(f"an operator's {error.name}") from error
    original = dict(kernels)
    for key in (keys.Autograd, keys.CompositeImplicitAutograd):
        kernels.pop(key, None)
        if kernel is not None:
            kernels[key] = kernel
    cache.clear()
    try:
        yield
    finally:
        kernels.clear()
        kernels.update(original)
        cache.clear()


def composite_in_cpp(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes `op` apart as eager does, also inside `composite_in_python`."""
    key = _find(_OBJECTS["DispatchKey"]).CompositeImplicitAutograd
    try:
        call = op._op_dk
    except AttributeError as error:
        raise _missing(f"an operator's {error.name}") from error
    return call(key, *args, **kwargs)


def import_compiler() -> None:
    """Imports the private modules that Dynamo has not, so that the paths above lead into them."""
    with contextlib.suppress(ImportError):  # the first use of a name says what is missing
        import torch._dynamo.backends.common
        import torch._functorch.partitioners
        import torch.fx.passes._tensorify_python_scalars
        import torch.utils._sympy.reference
    with contextlib.suppress(ImportError):
        import torch._dynamo.aot_compile_types
        import torch._dynamo.precompile_context  # noqa: F401


def tracing_settings() -> dict[str, object]:
    """PyTorch's switches on which a trace may depend, such as those for attention's kernels."""
    native, dynamo = _find("_C"), _find("_dynamo.config")
    settings = {"global": _find(_OBJECTS["GlobalStateGuard"])().__getstate__()}
    for name in filter(_BACKEND_SETTING.fullmatch, dir(native)):
        with contextlib.suppress(TypeError, RuntimeError):  # it takes arguments, or is outdated
            settings[name] = repr(getattr(native, name)())
    for config in ("aot_config", "symbols_config"):
        values = _find(_OBJECTS[config]).get_config_copy().items()
        settings |= {name: x for name, x in values if not _IDLE_SETTING.search(name)}
    return settings | {name: x for name in _DYNAMO_SETTINGS if (x := getattr(dynamo, name, None))}


def is_own_kernel(name: str) -> bool:
    """Whether one of `python_kernels` is PyTorch's faster form of ATen's, and still in force."""
    libraries = getattr(sys.modules.get("torch._native.registry"), "_override_libs", {})
    if not any(name in getattr(library, "_op_impls", ()) for library in libraries.values()):
        return False
    namespace, operator, key = name.split("/")
    dump: str = _find("_C._dispatch_dump")(f"{namespace}::{operator}")
    return dump.count(f"\n{key} (inactive)") <= 1


def backend_id_of(graph: Any) -> str | None:
    """The name under which the precompile cache expects what a backend makes of the graph."""
    return getattr(graph, "_backend_id", None)


def library_path() -> bytes:
    """The file of PyTorch's extension, through which its C interface is found."""
    return os.fsencode(_find("_C.__file__"))


def hidden_from_dynamo(function: _Function) -> _Function:
    """Keeps torch.compile from compiling it. Until Dynamo is imported, nothing would."""
    disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
    return disable(function) if disable else function


def without_dynamo_wrapper(function: _Function) -> _Function:
    """The function itself, if it is hidden from Dynamo."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def without_python_wrapper(target: _Function) -> _Function:
    """An operator's native function, which is quicker to call. Any other target stays as it is."""
    return getattr(target, "_op", target)


def wraps_python_number(placeholder: Any) -> bool:
    """Whether this input of Dynamo's graph is a tensor that Dynamo makes of a Python number."""
    argument = placeholder.meta.get("grapharg")
    return getattr(argument, "pass_arg_as_tensor", False) and not getattr(argument, "is_tensor", 1)


def guards_function_of(exported: Any) -> Callable[..., None] | None:
    """What asserts, of its users' inputs, the relations between sizes that an export assumed."""
    try:
        return (
            exported.module()._guards_fn.forward
            if exported._guards_code and exported.example_inputs
            else None
        )
    except AttributeError as error:
        raise _missing(f"an exported program's {error.name}") from error


def boxed(function: _Function) -> _Function:
    """Tells AOTAutograd to pass its arguments as one list, which the function may empty."""
    vars(function)["_boxed_call"] = True
    return function


def set_backward_hooks(tensor: Any, hooks: dict[int, Any]) -> None:
    """Makes `hooks` the table that `tensor.register_hook` fills, and that autograd calls."""
    try:
        tensor._backward_hooks = hooks
        tensor.grad_fn._register_hook_dict(tensor)
    except AttributeError as error:
        raise _missing(f"autograd's {error.name}") from error


def unchecked_saved_tensors(node: Any) -> list[Any]:
    """What AOTAutograd has saved in its autograd node with no check of their versions."""
    try:
        return list(node._tensors_no_vc_check)
    except AttributeError as error:
        raise _missing(f"AOTAutograd's {error.name}") from error
