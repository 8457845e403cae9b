"""The traced tensor."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

from kiln._errors import KilnAttributeError, KilnTypeError
from kiln._language import spellings
from kiln._language.dtypes import DType, as_dtype
from kiln._language.scalars import wrap_size
from kiln._language.storage import ElementsNeededError, Stored


def _module(name: str) -> Any:
    # The operations are built on Tensor, so it finds them only when it is used.
    return importlib.import_module(f"kiln._language.{name}")


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        result: Tensor = _module("elementwise").apply(name, self)
        return result

    return method


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if name in ("equal", "not_equal") and (other is None or isinstance(other, str)):
            return NotImplemented
        return _module("elementwise").apply(name, *((other, self) if reflected else (self, other)))

    return method


def _in_place(name: str) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        result: Tensor = _module("elementwise").apply(name, self, other)
        if self._is_scalar():
            return result
        _module("indexing").store_result(name, self, result)
        return self

    return method


def _operators(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    return _operator(name), _operator(name, reflected=True), _in_place(name)


def _needs_value(use: str, advice: str) -> Callable[..., NoReturn]:
    def method(self: Tensor, *args: object, **kwargs: object) -> NoReturn:
        raise ElementsNeededError(
            f"{use} needs the elements of {self!r}, which are not known while tracing; {advice}"
        )

    return method


_KEEP_TRACED = "keep it a tensor, or return it and convert it outside the jit function"


class Tensor(Stored):
    """Stands for an array while its function is traced. It behaves like NumPy's."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that asks `isinstance(x, np.ndarray)` takes the path for arrays."""
        kind: type = getattr(sys.modules.get("numpy"), "ndarray", Tensor)
        return kind

    @property
    def dtype(self) -> DType:
        return as_dtype(self._graph.builder.dtype(self._storage.id))

    @property
    def shape(self) -> tuple[int, ...]:
        if self._scope is None:
            return tuple(wrap_size(self._graph, size) for size in self._sizes)
        if self._scope.mask is not None:
            raise self._scope.refusal("shape")
        return ()

    @shape.setter
    def shape(self, shape: object) -> None:
        raise KilnAttributeError(
            f"cannot set the shape of {self!r} to {shape!r}; write x = x.reshape(shape)"
        )

    @property
    def ndim(self) -> int:
        if self._scope is None or self._scope.mask is None:
            return len(self.shape)
        return len(self._sizes) - len(self._graph.builder.shape(self._scope.mask)) + 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def device(self) -> None:
        """A module knows no device. Functions that take one accept this."""

    @property
    def real(self) -> Tensor:
        return self

    @property
    def T(self) -> Tensor:
        result: Tensor = self.transpose()
        return result

    @property
    def mT(self) -> Tensor:
        result: Tensor = _module("views").matrix_transpose(self)
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method = _module("numpy_dispatch").method(self, name)
        if method is not None:
            return method
        advice = spellings.instead_of_method(name)
        if advice is None and callable(getattr(sys.modules["kiln"], name, None)):
            advice = f"write kiln.{name}(x, ...)"
        raise KilnAttributeError(
            f"a traced tensor has no attribute {name!r}; "
            + (advice or "it has only those methods of NumPy's arrays that the language supports")
        )

    def __getitem__(self, key: object) -> Tensor:
        result: Tensor = _module("indexing").get_item(self, key)
        return result

    def __setitem__(self, key: object, value: object) -> None:
        _module("indexing").set_item(self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise KilnTypeError(f"{self!r} has no axis to measure or iterate over")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        shape = "?" if self._scope and self._scope.mask is not None else self.shape
        return f"<traced {self.dtype} tensor of shape {shape}>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: object = None) -> Tensor:
        result: Tensor = self.copy()
        return result

    __copy__ = __deepcopy__

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __round__(self, decimals: int | None = None) -> Tensor:
        if decimals is None and self.ndim == 0:
            _needs_value("round(x), which gives a Python int,", "use kiln.round(x)")(self)
        result: Tensor = self.round(decimals or 0)
        return result

    def __matmul__(self, other: object) -> Tensor:
        result: Tensor = _module("products").matmul(self, other)
        return result

    def __rmatmul__(self, other: object) -> Tensor:
        result: Tensor = _module("products").matmul(other, self)
        return result

    def __imatmul__(self, other: object) -> Tensor:
        _module("indexing").store_result("matmul", self, self @ other)
        return self

    __bool__ = __contains__ = _needs_value(
        "a Python condition (if, while, and, or, not, min, max)",
        "use kiln.where(condition, a, b), the operators & | ~, or kiln.minimum and kiln.maximum",
    )
    __int__ = __float__ = __complex__ = _needs_value(
        "a conversion to a Python number", f"use kiln's functions instead of math's, {_KEEP_TRACED}"
    )
    __index__ = _needs_value("a size, slice bound or list index", "pass a Python int instead")
    item = tolist = numpy = _needs_value("reading elements into Python", _KEEP_TRACED)
    __array__ = __dlpack__ = _needs_value(
        "a conversion to a real array",
        "use kiln.asarray(x) for np.asarray(x), kiln.asarray(table)[x] for table[x], and "
        "kiln.zeros or np.zeros_like(x) for an array that traced values are assigned into",
    )

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        return importlib.import_module("kiln")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: object, **kwargs: object) -> Any:
        return _module("numpy_dispatch").apply_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        return _module("numpy_dispatch").apply_function(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, *args: object, **kwargs: object) -> NoReturn:
        # PyTorch's operators take a TypeError as their cue to try this class's reflected ones.
        raise KilnTypeError(
            f"PyTorch's {getattr(function, '__name__', function)} does not take traced tensors; "
            + spellings.instead_of_function()
        )
