"""NumPy's meanings, which Kiln's own arrays and Specs have too."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from kiln._base import libraries
from kiln._base.devices import device_name
from kiln._errors import KilnTypeError
from kiln._language.core import values
from kiln._language.core.callers import Caller
from kiln._language.core.dialect import Options
from kiln._language.core.tensor import Tensor
from kiln._language.core.trace import current
from kiln._language.dialects import operands
from kiln._language.dialects.language import PROTOCOLS, Language
from kiln._language.dtypes import DType, as_dtype, bfloat16, float32, is_float8, uint8
from kiln._language.numpy.functions import as_truth
from kiln._language.ops import checks, elementwise, indexing, powers

# What sets none of the flags that np.errstate acts on.
_QUIET = frozenset({
    *PROTOCOLS, *operands.COMPARISONS, "abs", "absolute", "negative", "positive", "invert",
    *(f"{kind}_{op}" for kind in ("bitwise", "logical") for op in ("and", "or", "xor", "not")),
    "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift", "left_shift", "right_shift",
    "all", "any", "argmax", "argmin", "max", "min", "maximum", "minimum", "isnan", "isinf",
    "isfinite", "where", "take", "flatten", "ravel", "reshape", "squeeze", "swapaxes", "transpose",
    "flip", "moveaxis", "expand_dims", "broadcast_to", "shape", "ndim", "size", "zeros_like",
}) - {"round"}  # fmt: skip

_CASTS = ("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray", "astype")
_LOGIC = ("bitwise_and", "bitwise_or", "bitwise_xor")


def refuse_error_handlers(name: str) -> None:
    """A kernel has no floating-point flags, so np.errstate can only ignore or warn."""
    if name in _QUIET or "numpy" not in sys.modules:
        return
    current().setting("np.geterr()")
    for error, handling in sys.modules["numpy"].geterr().items():
        if handling not in ("ignore", "warn"):
            raise KilnTypeError(
                f"{name}: a compiled function cannot honour np.errstate({error}={handling!r}); "
                "compute under np.errstate(all='ignore'), and test the result with np.isfinite"
            )


def numpy_dtype(dtype: DType) -> Any:
    is_missing = libraries.numpy_lacks(dtype.name) and "ml_dtypes" not in sys.modules
    return dtype if is_missing else dtype.dtype


def _power(base: Any, exponent: Any) -> Any:
    checks.require_natural_power(base, exponent)
    if all(x._scope is None and x._is_scalar() for x in (base, exponent) if isinstance(x, Tensor)):
        return powers.without_root(elementwise.pow(base, exponent), base, exponent)
    if type(exponent) is int and exponent == 2:
        return elementwise.square(base)  # which differs for bools
    return powers.with_root(elementwise.pow(base, powers.known_root(exponent)), base, exponent)


def _is_truth(x: object) -> bool:
    return isinstance(x, Tensor) and x._storage.is_truth


def _truth_refusal(use: str) -> KilnTypeError:
    return KilnTypeError(
        f"{use}: np.allclose and np.array_equal give a Python bool, which is not known while "
        "tracing; make it one of NumPy's with np.asarray"
    )


def _among_truths(name: str, given: Sequence[Any]) -> Any:
    """Python's own operator, which only for some gives what NumPy's does."""
    is_logic = name in _LOGIC and all(_is_truth(x) or type(x) is bool for x in given)
    if not is_logic and name not in operands.COMPARISONS:
        raise _truth_refusal(name)
    return as_truth(elementwise.apply(name, *given))


class NumPyLike(Language):
    """The language, with the odd types and the errors of NumPy's operators."""

    precedence = 1
    believes_isinstance = False

    def compute(self, name: str, *given: Any) -> Any:
        return _power(*given) if name == "pow" else super().compute(name, *given)

    def compare_with_object(self, name: str, x: Tensor, other: str | None) -> Any:
        return elementwise.where(elementwise.astype(x, bool), *[name == "not_equal"] * 2)

    def attribute(self, x: Any, name: str) -> Any:
        if name == "device":
            return current().device and device_name(operands.device())
        return super().attribute(x, name)

    def call_ufunc(self, ufunc: Any, method: str, inputs: Sequence[Any], options: Options) -> Any:
        refuse_error_handlers(ufunc.__name__)
        return super().call_ufunc(ufunc, method, inputs, options)

    def call_numpy(self, name: str, args: Sequence[Any], options: Options) -> Any:
        refuse_error_handlers(name)
        if args and _is_truth(args[0]):  # NumPy makes an array of a Python bool
            args = [super().call_numpy("asarray", args[:1], {}), *args[1:]]
        result = super().call_numpy(name, args, options)
        if _is_truth(result) and Caller.of("__array_function__").tests_identity_of_bools():
            raise _truth_refusal("is True")
        return numpy_dtype(result) if isinstance(result, DType) else result

    def real_class(self, x: Tensor) -> type:
        kind: type = getattr(sys.modules.get("numpy"), "ndarray", Tensor)
        return kind


def _factors(given: Sequence[Any]) -> list[Tensor]:
    """NumPy has no matrix product of bfloat16, and takes that of float32."""
    factors = values.promoted("matmul", given)
    return [values.tensor("matmul", x, float32 if x.dtype is bfloat16 else None) for x in factors]


def _follows_ml_dtypes() -> bool:
    return bool(current().library == "numpy" and current().device and "ml_dtypes" in sys.modules)


def _as_ml_dtypes_casts(x: Any, result: Any) -> Any:
    """`result`, the cast of `x`. What an integer makes of a float8 that it cannot hold depends on
    the version of ml_dtypes, so its answers are looked up.
    """
    if not (isinstance(x, Tensor) and is_float8(x.dtype) and _follows_ml_dtypes()):
        return result
    if result.dtype.kind not in "iu":
        return result
    numpy = sys.modules["numpy"]
    with numpy.errstate(all="ignore"):
        answers = numpy.frombuffer(bytes(range(256)), x.dtype.dtype).astype(result.dtype.dtype)
    indexing.assign(result, values.tensor("astype", answers)[x.view(uint8)])
    return result


def _beside_floats(name: str, given: Sequence[Any]) -> Sequence[Any]:
    """The operands in the type where one of ml_dtypes meets a Python float, which has changed."""
    tensors = [x for x in given if isinstance(x, Tensor)]
    types = {x.dtype for x in tensors}
    if len(types) != 1 or not libraries.numpy_lacks(types.pop().name) or not _follows_ml_dtypes():
        return given
    if not any(values.is_weak(x) and isinstance(x, float) for x in given):
        return given
    numpy = sys.modules["numpy"]
    samples = [
        numpy.ones(1, x.dtype.dtype) if isinstance(x, Tensor) else 1.0 if values.is_weak(x) else x
        for x in given
    ]
    if name == "where":
        made = numpy.where(True, *samples)
    else:  # a comparison does not show the type that it works in
        made = getattr(numpy, "add" if name in operands.COMPARISONS else name, numpy.add)(*samples)
    dtype = as_dtype((made[0] if isinstance(made, tuple) else made).dtype)
    if dtype.kind != "f":
        return given
    return [operands.converted(x, dtype) if isinstance(x, Tensor) else x for x in given]


class NumPy(NumPyLike):
    precedence = 0

    def operate(self, name: str, *given: Any) -> Any:
        refuse_error_handlers(name)
        if any(map(_is_truth, given)) and all(_is_truth(x) or values.is_weak(x) for x in given):
            return _among_truths(name, given)
        if name == "multiply":
            operands.refuse_repeated_list(given, lambda x: x._is_scalar())
        given = tuple(_beside_floats(name, given))
        return super().operate(name, *(_factors(given) if name == "matmul" else given))

    def call_ufunc(self, ufunc: Any, method: str, inputs: Sequence[Any], options: Options) -> Any:
        if method == "__call__" and options.get("dtype") is None:
            inputs = _beside_floats(ufunc.__name__, inputs)
        inputs = _factors(inputs) if ufunc.__name__ == "matmul" else inputs
        return super().call_ufunc(ufunc, method, inputs, options)

    def call_numpy(self, name: str, args: Sequence[Any], options: Options) -> Any:
        if name in ("clip", "where") and not options:
            kept = int(name == "where")
            args = [*args[:kept], *_beside_floats(name, args[kept:])]
        result = super().call_numpy(name, args, options)
        return _as_ml_dtypes_casts(args[0], result) if name in _CASTS and args else result

    def attribute(self, x: Any, name: str) -> Any:
        if _is_truth(x):
            raise _truth_refusal(name)
        if name == "dtype":
            return numpy_dtype(x._dtype)
        return "cpu" if name == "device" else super().attribute(x, name)

    def call_method(self, name: str, x: Tensor, /, *args: Any, **options: Any) -> Any:
        refuse_error_handlers(name)
        if name == "clip" and not options:
            return self.call_numpy(name, [x, *args], options)
        result = super().call_method(name, x, *args, **options)
        return _as_ml_dtypes_casts(x, result) if name == "astype" else result

    def set_item(self, x: Any, key: Any, value: Any) -> None:
        if isinstance(value, Tensor) and is_float8(value.dtype):
            value = _as_ml_dtypes_casts(value, elementwise.astype(value, x.dtype, copy=False))
        super().set_item(x, key, value)

    def real_class(self, x: Tensor) -> type:
        if _is_truth(x):
            return bool
        dtype = numpy_dtype(x._dtype)
        is_scalar = x._is_scalar() and not isinstance(dtype, DType)
        return dtype.type if is_scalar else super().real_class(x)


NUMPY = NumPy()
KILN = NumPyLike()
