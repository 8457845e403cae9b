"""Answers NumPy's ufuncs and functions, and the methods of its arrays, for traced tensors."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kiln._errors import KilnOperandError, KilnTypeError, KilnValueError
from kiln._language.core import layouts, rebinding, spellings, values
from kiln._language.core.tensor import Tensor
from kiln._language.core.trace import call_checked
from kiln._language.dtypes import as_dtype, dtype_of, float16, refuse_float8
from kiln._language.numpy import (
    counting,
    creation,
    edits,
    formulas,
    functions,
    outputs,
    reductions,
    sorting,
)
from kiln._language.ops import (
    checks,
    conversions,
    elementwise,
    indexing,
    powers,
    products,
    scans,
    selections,
)

_FUNCTIONS = (
    functions.FUNCTIONS
    | reductions.FUNCTIONS
    | formulas.FUNCTIONS
    | creation.FUNCTIONS
    | edits.FUNCTIONS
    | counting.FUNCTIONS
    | sorting.FUNCTIONS
)

_UFUNC_MODULES = ("numpy._core.umath", "numpy", "scipy.special", "cupy")

_RENAMED_UFUNCS = {
    "absolute": "abs",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "power": "pow",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: name for name in ("exp2", "fabs", "fmax", "fmin", "fmod", "rint")},
    # SciPy's.
    "expit": "sigmoid",
    "psi": "digamma",
}


def _as_float(x: Any) -> Any:
    return elementwise.copysign(x, x)


def _heaviside(x: Any, at_zero: Any) -> Any:
    signed = elementwise.astype(x, elementwise.copysign(x, at_zero).dtype)
    step = elementwise.maximum(elementwise.sign(signed), 0)
    return elementwise.where(elementwise.equal(x, 0), at_zero, step)


def _modf(x: Any) -> Any:
    whole = elementwise.trunc(_as_float(x))
    return elementwise.copysign(elementwise.where(elementwise.isinf(x), 0, x - whole), x), whole


def _gammaln(x: Any) -> Any:
    """SciPy's differs from C's at -inf."""
    return elementwise.where(elementwise.isinf(x), x, elementwise.lgamma(x))


def _in_float64(name: str) -> Callable[[Any], Any]:
    """For those of SciPy's functions whose steps would overflow or lose digits in float32."""
    return lambda x: elementwise.astype(
        elementwise.apply(name, elementwise.astype(x, float)), x.dtype
    )


def _matvec(a: Any, v: Any) -> Any:
    a, v = values.tensor("matvec", a), values.tensor("matvec", v)[..., None, :]
    return layouts.batched(products.vecdot(a, v), [a, v])


def _vecmat(v: Any, a: Any) -> Any:
    return products.matmul(values.tensor("vecmat", v)[..., None, :], a)[..., 0, :]


_COMPOSED_UFUNCS: dict[str, Callable[..., Any]] = {
    "clip": elementwise.clip,
    "conjugate": lambda x: elementwise.astype(x, "int8" if x.dtype.kind == "b" else x.dtype),
    "deg2rad": lambda x: _as_float(x) * (math.pi / 180),
    "degrees": lambda x: _as_float(x) * (180 / math.pi),
    "divmod": lambda a, b: (elementwise.floor_divide(a, b), elementwise.remainder(a, b)),
    "float_power": lambda a, b: elementwise.astype(a, float) ** b,
    "heaviside": _heaviside,
    "matmul": products.matmul,
    "matvec": _matvec,
    "modf": _modf,
    "rad2deg": lambda x: _as_float(x) * (180 / math.pi),
    "radians": lambda x: _as_float(x) * (math.pi / 180),
    "vecdot": products.vecdot,
    "vecmat": _vecmat,
    # SciPy's.
    "gammaln": _gammaln,
    **{name: _in_float64(name) for name in ("i0", "i1", "log_ndtr")},
}

_UFUNC_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "minimum": "min",
    "maximum": "max",
    "logical_and": "all",
    "logical_or": "any",
    "logaddexp": "logsumexp",
}

_METHODS = (
    *("all", "any", "argmax", "argmin", "astype", "clip", "cumprod", "cumsum", "diagonal", "dot"),
    *("max", "mean", "min", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum"),
    *("argsort", "nonzero", "searchsorted", "swapaxes", "take", "trace", "var"),
)

# Those that take `where=`, and so can reduce a selection by a mask.
_MASKED_REDUCTIONS = (
    *("sum", "prod", "mean", "var", "std", "any", "all", "min", "max"),
    *("nansum", "nanprod", "nanmean", "nanvar", "nanstd"),
)

# How many axes of its result a generalized ufunc does not broadcast, at most.
_CORE_AXES = {"matmul": 2, "matvec": 1, "vecmat": 1}


def _unsupported(name: str) -> KilnTypeError:
    return KilnTypeError(
        f"{name} is not supported on traced tensors. Write it with the functions of kiln or with "
        "kiln.compute, or call it outside the jit function"
    )


def _stored(name: str, result: Any, out: Any) -> Any:
    if out is None:
        return result
    indexing.require_traced(name, out)
    indexing.store_result(name, out, result)
    return out


def _call_ufunc(name: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    refuse_float8(name, *inputs)
    function = _COMPOSED_UFUNCS.get(name)
    if function is None and (name in _RENAMED_UFUNCS or hasattr(elementwise, name)):
        function = functools.partial(elementwise.apply, _RENAMED_UFUNCS.get(name, name))
    if function is None:
        raise _unsupported(f"the ufunc {name}")
    if options and name != "vecdot":
        raise _unsupported(f"the option {next(iter(options))} of np.{name}")
    return call_checked(f"np.{name}", function, *inputs, **options)


def _cast_for(
    ufunc: Any, inputs: Sequence[Any], outs: Sequence[Any], dtype: object, casting: str
) -> list[Any]:
    """The inputs in the types of the loop that NumPy chooses for `dtype=` and `casting=`."""

    def type_of(x: Any) -> Any:
        if values.is_weak(x):
            return float if isinstance(x, float) else bool if isinstance(x, bool) else int
        return (x if isinstance(x, Tensor) else values.tensor(ufunc.__name__, x)).dtype.dtype

    given = [as_dtype(bool).dtype if kind is bool else kind for kind in map(type_of, inputs)]
    made = [None if out is None else dtype_of(out).dtype for out in outs]
    signature = (
        *[None] * ufunc.nin,
        *[None if dtype is None else as_dtype(dtype).dtype] * ufunc.nout,
    )
    try:
        loop = ufunc.resolve_dtypes((*given, *made), signature=signature, casting=casting)
    except TypeError as error:
        raise KilnTypeError(f"np.{ufunc.__name__}: {error}") from None
    return [
        values.tensor(ufunc.__name__, x, as_dtype(to))
        if values.is_weak(x)
        else elementwise.astype(x, to)
        for x, to in zip(inputs, loop, strict=False)
    ]


def _as_scipy_operand(ufunc: Any, x: Any) -> Any:
    """SciPy widens integers and float16 further than NumPy, and how far depends on its version."""
    if not isinstance(x, Tensor) or (x.dtype.kind == "f" and x.dtype is not float16):
        return x
    return elementwise.astype(x, ufunc.resolve_dtypes((x.dtype.dtype, *[None] * ufunc.nout))[0])


def _accumulate(name: str, x: Any, out: Any, axis: int | None = 0, dtype: object = None) -> Any:
    x = values.tensor(name, x)
    if x.ndim == 0:
        raise KilnOperandError(f"np.{name}.accumulate: a tensor of rank 0 has no axis")
    if axis is None and x.ndim > 1:
        raise KilnValueError(f"np.{name}.accumulate: shape {x.shape} needs an axis")
    if out is not None:
        indexing.require_traced(name, out)
        outputs.require_shape(name, x, out)
        x = outputs.widened(name, x, out) if dtype is None else x
    return _stored(name, scans.cumulative(_UFUNC_REDUCTIONS[name], x, axis, dtype), out)


def _core_axes(name: str, operands: Sequence[Any]) -> int:
    vectors = sum(values.tensor(name, x).ndim == 1 for x in operands) if name == "matmul" else 0
    return _CORE_AXES[name] - vectors


def call_ufunc(ufunc: Any, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    name = ufunc.__name__
    # Anyone may make a ufunc of any name, as with Numba.
    if not any(getattr(sys.modules.get(module), name, None) is ufunc for module in _UFUNC_MODULES):
        raise _unsupported(f"the ufunc {name}")
    is_real = not isinstance(inputs[0], Tensor) and options.get("out", (None,))[0] is inputs[0]
    is_rebound = is_real and rebinding.is_lone_array(inputs)
    outs = options.pop("out", (None,) * ufunc.nout)
    if is_rebound:  # so later uses see the traced result
        outs = (values.tensor(name, outs[0]).copy("K"), *outs[1:])
    if method == "at" and name in indexing.COMBINERS:
        target, key, terms = inputs
        indexing.require_traced(f"np.{name}.at", target)
        indexing.apply_at(name, target, key, terms)
        return None
    if method == "reduce" and name in _UFUNC_REDUCTIONS:
        options = {
            "axis": 0,
            "out": outs[0],
            **{k: v for k, v in options.items() if k != "dtype" or v},
        }
        return call_function(_UFUNC_REDUCTIONS[name], inputs, options)
    if method == "accumulate" and name in ("add", "multiply", "minimum", "maximum"):
        return call_checked(f"np.{name}.accumulate", _accumulate, name, *inputs, *outs, **options)
    operands = inputs
    if method == "outer":
        first, second = (values.tensor(name, x) for x in inputs)
        operands = first[(..., *[None] * second.ndim)], second
    elif method != "__call__":
        raise _unsupported(f"np.{name}.{method}")
    where, casting = options.pop("where", True), options.pop("casting", None)
    options.pop("subok", None)
    if not (values.is_weak(where) or isinstance(where, list | tuple)):
        conversions.require_castable("where=", where, as_dtype(bool), "safe")
    if (order := options.pop("order", "K")) not in ("K", "C", "F"):
        raise _unsupported(f"order={order!r} of np.{name}")
    if (dtype := options.pop("dtype", None)) is not None or casting is not None:
        operands = _cast_for(ufunc, operands, outs, dtype, casting or "same_kind")
    if name == "power":
        exponent = operands[1] if where is True else elementwise.where(where, operands[1], False)
        checks.require_natural_power(operands[0], exponent)
        operands = [operands[0], powers.known_root(operands[1])]
    if ufunc.nin == 1 and getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        operands = [_as_scipy_operand(ufunc, x) for x in operands]
    made = _call_ufunc(name, operands, options)
    if name == "power":
        made = powers.with_root(made, *operands)
    results = []
    for result, out in zip(made if isinstance(made, tuple) else [made], outs, strict=True):
        if out is None and where is not True:  # what it leaves out may hold anything
            result = elementwise.where(where, result, result)
        if isinstance(out, Tensor) and name in _CORE_AXES:
            outputs.require_axes(name, result, out, _core_axes(name, operands))
        if out is None and order != "K":
            result = layouts.ordered(result, order)
        if out is not None and (casting == "unsafe" or where is not True):
            conversions.require_castable(name, result, dtype_of(out), casting or "same_kind")
            result = elementwise.astype(result, out.dtype)
        if out is not None and where is not True:
            result = elementwise.where(where, result, out)
        results.append(_stored(name, result, out))
    return tuple(results) if ufunc.nout > 1 else results[0]


def call_function(name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if name not in _FUNCTIONS:
        raise _unsupported(f"np.{name}")
    options = {k: v for k, v in options.items() if type(v).__name__ != "_NoValueType"}
    out = options.pop("out", None)
    function = _FUNCTIONS[name]
    if out is not None:
        indexing.require_traced(name, out)
        args, options = outputs.prepared(name, args, options, out)
    if name in _MASKED_REDUCTIONS and args and selections.is_selection(args[0]):
        checked = functools.partial(call_checked, f"np.{name}", function)
        function = functools.partial(selections.reduce, name, checked)
    result = call_checked(f"np.{name}", function, *args, **options)
    return result if out is None else outputs.store(name, result, out)


def _packed(arguments: tuple[Any, ...]) -> Any:
    """x.reshape(2, 3) is x.reshape((2, 3))."""
    return arguments[0] if len(arguments) == 1 else arguments


def _view(x: Tensor, dtype: object = None, *sizes: object) -> Any:
    if sizes or isinstance(dtype, int | tuple):
        raise KilnTypeError(f"view takes an element type; {spellings.instead_of_method('view')}")
    if dtype is None or as_dtype(dtype) is x.dtype:
        return x[...]
    return x._retyped(as_dtype(dtype).name)


_OTHER_METHODS: dict[str, Callable[..., Any]] = {
    "conj": lambda x: x,
    "conjugate": lambda x: x,
    "copy": lambda x, order="C": call_function("astype", [x, x.dtype, order], {}),
    "fill": indexing.fill,
    "flatten": lambda x, order="C": x.ravel(order).copy(),
    "reshape": lambda x, *shape, **options: call_function("reshape", [x, _packed(shape)], options),
    "sort": sorting.sort_in_place,
    "transpose": lambda x, *axes: call_function("transpose", [x, _packed(axes or (None,))], {}),
    "view": _view,
}


METHODS = frozenset((*_METHODS, *_OTHER_METHODS))


def call_method(name: str, x: Tensor, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if name in _METHODS:
        return call_function(name, [x, *args], options)
    return call_checked(name, _OTHER_METHODS[name], x, *args, **options)
