"""PyTorch's meanings. A spelling of NumPy's that PyTorch lacks, such as `astype`, is NumPy's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kiln._errors import KilnTypeError
from kiln._language.core import rebinding, values
from kiln._language.core.callers import Caller
from kiln._language.core.dialect import Options
from kiln._language.core.tensor import Tensor
from kiln._language.core.trace import call_checked
from kiln._language.dialects import (
    operands,
    torch_methods,
    torch_operators,
    torch_overlaps,
    torch_scatters,
    torch_shapes,
    torch_sorting,
)
from kiln._language.dialects.language import ATTRIBUTES, PROTOCOLS, Language
from kiln._language.dialects.numpy import NUMPY
from kiln._language.dialects.torch_operators import is_numpy_array, wrapped
from kiln._language.dtypes import refuse_float8
from kiln._language.numpy import dispatch
from kiln._language.ops import arrange, creation, indexing

METHODS = (
    torch_shapes.METHODS | torch_scatters.METHODS | torch_methods.METHODS | torch_sorting.METHODS
)

OWN_ATTRIBUTES: dict[str, Callable[[Tensor], Any]] = {
    "device": lambda x: torch_methods.own_device(),
    "dtype": lambda x: torch_operators.torch_dtype(x.dtype),
    "is_cuda": lambda x: not operands.is_on_cpu(),
    "shape": lambda x: torch_shapes.Size(x.shape),
    "size": torch_shapes.SizeMethod,
}

NUMPYS_METHODS = ("astype", "conjugate", "copy", "fill")
_NUMPYS_KEYWORDS = {"a_min", "a_max", "axis1", "axis2", "ddof", "initial", "mode", "order", "where"}
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}  # PyTorch takes these as well

# NumPy's functions that give a tensor for a tensor; the others give NumPy's own arrays. The first
# kind compute in NumPy and hand the result back. The second call the tensor's methods, or fail.
_WRAPPING = (
    *("argmax", "argmin", "clip", "cumprod", "cumsum", "delete", "fix", "insert", "isneginf"),
    *("isposinf", "linalg.matmul", "linalg.vecdot", "linspace", "ptp", "repeat", "reshape"),
    *("argsort", "round", "searchsorted", "take", "transpose"),
)
_DELEGATING = (
    *("array_split", "dsplit", "hsplit", "split", "vsplit", "real", "squeeze", "swapaxes"),
    *("all", "any", "max", "mean", "min", "prod", "std", "sum", "var"),
    *("flip", "moveaxis", "take_along_axis", "unstack"),
)

# What PyTorch calls the operators that reach a traced tensor from a real one on the left.
_OPERATORS = {
    **torch_methods.BINARY,
    **{f"__{name}__": f"bitwise_{name}" for name in ("and", "or", "xor")},
    "__eq__": "equal",
    "__floordiv__": "floor_divide",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
}


def _like(fill: int) -> Callable[..., Any]:
    return lambda x, *, dtype=None: creation.full_like(x, fill, dtype)


def _joining(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensors, dim=0: function(
        [operands.converted(x, dtype) for dtype in [_common_type(tensors)] for x in tensors], dim
    )


def _common_type(tensors: Sequence[Tensor]) -> Any:
    return functools.reduce(torch_operators.promote_types, (x.dtype for x in tensors))


# Beside those that mean the method of their name.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cat": _joining(arrange.concat),
    "einsum": torch_operators.einsum,
    "linalg_multi_dot": torch_operators.multi_dot,
    "ones_like": _like(1),
    "stack": _joining(arrange.stack),
    "where": torch_methods.where,
    "zeros_like": _like(0),
    **{f"special_{name}": function for name, function in torch_methods.SPECIAL.items()},
}


def _public(name: str) -> object:
    """The function that calls itself so, as torch.special.erfc does "special_erfc"."""
    torch, (module, _, rest) = sys.modules["torch"], name.partition("_")
    if module in ("linalg", "special"):
        return getattr(getattr(torch, module), rest, None)
    return getattr(torch, name, None)


def _operand(value: Any) -> Any:
    """What fails as an operand in PyTorch, but is a tensor or a number in NumPy."""
    if isinstance(value, torch_methods.Extremes):
        return value.values
    return value.count if isinstance(value, torch_shapes.SizeMethod) else value


def _traced(name: str, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_traced(name, each) for each in value)
    is_real = isinstance(value, sys.modules["torch"].Tensor)
    return values.tensor(name, value) if is_real else value


def _write_refusal(name: str) -> KilnTypeError:
    return KilnTypeError(
        f"{name}: cannot store traced values in a real Tensor; pass it as an argument, or make "
        "it with torch.zeros_like(x)"
    )


# They only move elements, but PyTorch has them for float8 on only some devices, if any.
_WITHOUT_FLOAT8 = ("flip", "gather", "index_copy", "masked_fill", "scatter", "take", "tril", "triu")


def _call(name: str, function: Callable[..., Any], args: Sequence[Any], options: Options) -> Any:
    if name.removesuffix("_") in _WITHOUT_FLOAT8:
        refuse_float8(name, *args[:1])
    named = {_ALIASES.get(key, key): value for key, value in options.items()}
    return call_checked(name, function, *args, **named)


_DEFAULTS = {"out": None, "dtype": None, "inplace": False}


class PyTorch(Language):
    name = "PyTorch"

    def adopt(self, x: Any) -> Any:
        x._storage.is_array = True
        return super().adopt(x)

    def operate(self, name: str, *given: Any) -> Any:
        x = given[0]
        if name == "hash":
            return id(x)
        if name == "copy":
            return torch_shapes.view_of_all(x)
        if name == "reversed":
            return METHODS["flip"](x, 0) if x.ndim else x
        if name in PROTOCOLS:
            return super().operate(name, *given)
        given = tuple(map(_operand, given))
        is_equality = name in ("equal", "not_equal")
        if is_equality and isinstance(given[1], str | list | tuple | None):
            return NotImplemented
        if name == "multiply":
            operands.refuse_repeated_list(given, lambda x: x.dtype.kind != "f" and x.size == 1)
        return torch_operators.compute(name, *given)

    def update(self, name: str, target: Any, other: Any) -> Any:
        is_listed, other = isinstance(other, list | tuple), _operand(other)
        other = torch_operators.operand(name, other)
        result = self.operate(name, target, other)
        if operands.is_numpys(target):
            if target._is_scalar() or (name == "divide" and operands.is_on_cpu()):
                return result
            indexing.store_result(name, target, result)
            return target
        if name == "matmul" or (target._scope is not None and target._is_scalar()):
            return result
        if is_numpy_array(other) and not is_listed and operands.is_on_cpu():
            if target._storage.parameter is not None and target._view is None:
                raise KilnTypeError(
                    f"{name}: with one of NumPy's arrays on its right, PyTorch rebinds the name "
                    "and leaves the tensor as it was; write x[...] = x + y, or x = x + y"
                )
            return result
        torch_overlaps.require_apart(name, target, [other])
        return torch_operators.store(name, target, result)

    def get_item(self, x: Any, key: Any) -> Any:
        view, arrays = torch_shapes.selected(x, key)
        return view if arrays is None else indexing.get_item(view, arrays)

    def set_item(self, x: Any, key: Any, value: Any) -> None:
        view, arrays = torch_shapes.selected(x, key)
        if arrays is None:
            torch_methods.assign(view, _operand(value))
        else:
            torch_methods.put(view, arrays, _operand(value))

    def attribute(self, x: Any, name: str) -> Any:
        if name in OWN_ATTRIBUTES:
            return OWN_ATTRIBUTES[name](x)
        if name in METHODS:
            return functools.partial(self.call_method, name, x)
        if name in (*ATTRIBUTES, *NUMPYS_METHODS, "item", "tolist", "numpy"):
            return super().attribute(x, name)
        raise self.missing(x, name)

    def call_method(self, name: str, x: Tensor, /, *args: Any, **options: Any) -> Any:
        is_numpys = name not in METHODS or not _NUMPYS_KEYWORDS.isdisjoint({*options})
        if name in dispatch.METHODS and (is_numpys or "out" in options):
            return super().call_method(name, x, *args, **options)
        return _call(name, METHODS[name], [x, *args], options)

    def call_ufunc(self, ufunc: Any, method: str, inputs: Sequence[Any], options: Options) -> Any:
        has_out = "out" in options
        if not has_out and (name := operands.operator_behind(ufunc, method, inputs)):
            # NumPy makes an array of its scalar before it compares.
            is_scalar = name in operands.COMPARISONS and inputs[0].ndim == 0
            return self.operate(name, inputs[0][()] if is_scalar else inputs[0], inputs[1])
        result = NUMPY.call_ufunc(ufunc, method, inputs, options)
        return NUMPY.claim(result) if has_out else wrapped(result)

    def call_numpy(self, name: str, args: Sequence[Any], options: Options) -> Any:
        is_own = bool(args) and isinstance(args[0], Tensor) and args[0]._dialect is self
        if is_own and name in ("nonzero", "size"):
            raise KilnTypeError(
                f"np.{name} gives PyTorch's x.{name}; write np.where(mask) or x.numel()"
            )
        if is_own and name == "shape":
            return self.attribute(args[0], name)
        result = NUMPY.call_numpy(name, args, options)
        if is_own and name in _WRAPPING:
            return wrapped(result)
        return result if is_own and name in _DELEGATING else NUMPY.retagged(result)

    def call_torch(self, function: Any, args: Sequence[Any], options: Options) -> Any:
        torch, name = sys.modules["torch"], getattr(function, "__name__", "")
        caller = Caller.of("__torch_function__", skipping=("torch", "kiln"))
        if caller.is_operator():
            return self._reflect(function, args, caller)
        if function is torch.Tensor.__getitem__:
            return self.get_item(values.tensor("index", args[0]), args[1])
        is_method = function is getattr(torch.Tensor, name, None)
        known = METHODS if is_method else METHODS | FUNCTIONS
        is_plain = is_method or function in (_public(name), torch.nn.functional.relu)
        # PyTorch's functions that are written in Python pass on their defaults.
        options = {k: v for k, v in options.items() if _DEFAULTS.get(k, ...) is not v}
        args = args or ([options.pop("input")] if "input" in options else [])
        if name == "__setitem__" or (is_method and name.endswith("_") and name in known):
            raise _write_refusal(name)
        if not (is_plain and args and name in known) or name.endswith("_"):
            return super().call_torch(function, args, options)
        args = _traced(name, list(args))
        operands.require_one_library(name, args)
        return _call(name, known[name], args, options)

    def _reflect(self, function: Any, args: Sequence[Any], caller: Caller) -> Any:
        """An operator with a real tensor on its left."""
        name = function.__name__
        if name in _OPERATORS:
            return self.operate(_OPERATORS[name], *args)
        plain = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
        if plain not in _OPERATORS:
            return super().call_torch(function, args, {})
        if not (caller.updates_local() and rebinding.is_lone_tensor(args)):
            raise _write_refusal(_OPERATORS[plain])
        target = self.claim(values.tensor(name, args[0]).copy("K"))
        return self.update(_OPERATORS[plain], target, args[1])

    def real_class(self, x: Tensor) -> type:
        kind: type = sys.modules["torch"].Tensor
        return kind


TORCH = PyTorch()
