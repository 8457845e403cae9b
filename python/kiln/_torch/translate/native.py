"""Describes a call of ATen, from its schema, so that native code can make it without Python."""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kiln import _core
from kiln._base.torch_compat import OpOverload, has_kernel, is_zero_tensor, opname_of, schema_of
from kiln._core import Form, Return, Route
from kiln._torch.fx.values import Number, Opaque, Tensor, UnsupportedError
from kiln._torch.rules.generator import reserve
from kiln._torch.rules.table import overloads

aten = torch.ops.aten

# A native call that fails is made again through Python, which alone gives the exception. So of the
# operations that write, only those are native that leave the same behind when they are repeated.
_REPEATABLE_WRITES = overloads("""
    copy_.default index_copy_.default index_fill_.int_Tensor index_put_.default
    masked_scatter_.default scatter_.src
""")

_SCALED_PRODUCTS = (aten.addmm.default, aten.baddbmm.default)
_ATTENTIONS = overloads("""
    _scaled_dot_product_flash_attention.default _scaled_dot_product_cudnn_attention.default
""")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ITEM_TYPES = (torch.float32, torch.float64, torch.int64, torch.bool)

_RETURNS = {
    "Tensor": Return.TENSOR,
    "List[Tensor]": Return.TENSOR_LIST,
    "int": Return.INT,
    "bool": Return.INT,
    "float": Return.FLOAT,
}

# By the kind of a type in a schema: the class of its values, and what the shims call it.
_ENUMERATIONS = {
    "ScalarTypeType": (torch.dtype, "dtype"),
    "LayoutType": (torch.layout, "layout"),
    "MemoryFormatType": (torch.memory_format, "memory_format"),
}


@dataclasses.dataclass(frozen=True)
class NativeCall:
    operator: _core.Operator
    sources: list[int]  # for each wanted result, its place among what the operator returns


def identity(value: object) -> object:
    return value


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def _argument(
    form: Form, number: int = 0, text: str = "", items: Sequence[_core.OperatorArgument] = ()
) -> _core.OperatorArgument:
    return _core.OperatorArgument(form, number, text, items)


@functools.cache
def _code(prefix: str, value: object) -> int:
    code = _core.Operator.code_of(f"{prefix}_{str(value).removeprefix('torch.')}")
    if code is None:
        raise UnsupportedError
    return code


class _Arguments:
    """Takes the arguments of one call in the order of their schema."""

    def __init__(self, crossing: Sequence[object]) -> None:
        self._places: dict[int, list[int]] = {}
        for place, value in enumerate(crossing):
            self._places.setdefault(id(value), []).append(place)

    def _given(self, form: Form, value: object) -> _core.OperatorArgument:
        return _argument(form, self._places[id(value)].pop())

    def tensor(self, value: Any) -> _core.OperatorArgument:
        # A Python number in a tensor's place has its own rules of promotion.
        _require(isinstance(value, Tensor | Opaque) and isinstance(value.fake, torch.Tensor))
        return self._given(Form.TENSOR, value)

    def integer(self, value: Any) -> _core.OperatorArgument:
        if isinstance(value, Number) and value.kind is not float:
            return self._given(Form.INT, value)
        _require(isinstance(value, int) and -(2**63) <= value < 2**63)
        return _argument(Form.BITS, int(value))

    def real(self, value: Any) -> _core.OperatorArgument:
        if isinstance(value, Number):
            return self._given(Form.FLOAT, value)
        _require(isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53))
        return _argument(Form.BITS, *struct.unpack("q", struct.pack("d", value)))

    def of_type(self, declared: Any, value: Any) -> _core.OperatorArgument:
        kind = declared.kind()
        if kind == "OptionalType":
            if value is None:
                return _argument(Form.BITS)
            return _argument(Form.SOME, items=[self.of_type(declared.getElementType(), value)])
        if kind == "ListType":
            _require(isinstance(value, list | tuple))
            items = [self.of_type(declared.getElementType(), item) for item in value]
            return _argument(Form.LIST, items=items)
        if kind == "TensorType":
            return _argument(Form.UNDEFINED) if value is None else self.tensor(value)
        if kind in ("IntType", "SymIntType"):
            return self.integer(value)
        if kind == "BoolType":
            _require((value.kind if isinstance(value, Number) else type(value)) is bool)
            return self.integer(value)
        return self.real(value) if kind == "FloatType" else _constant(kind, value)


def _constant(kind: str, value: Any) -> _core.OperatorArgument:
    if kind == "StringType":
        _require(isinstance(value, str) and value.isascii())
        return _argument(Form.TEXT, text=value)
    if kind == "DeviceObjType":
        _require(isinstance(value, torch.device))
        index = -1 if value.index is None else value.index
        return _argument(Form.BITS, _code("device_type", value.type) << 32 | index % 2**32)
    _require(kind in _ENUMERATIONS)
    values, prefix = _ENUMERATIONS[kind]
    if type(value) is int:  # a schema's default
        return _argument(Form.BITS, value)
    _require(isinstance(value, values))
    return _argument(Form.BITS, _code(prefix, value))


def _bind(schema: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    bound = {}
    for position, parameter in enumerate(schema.arguments):
        if position < len(args):
            bound[parameter.name] = args[position]
        else:
            _require(parameter.name in kwargs or parameter.has_default_value())
            bound[parameter.name] = kwargs.get(parameter.name, parameter.default_value)
    return bound


def _runs_without_python(target: OpOverload) -> bool:
    """Other libraries' operators may be written in Python, or have effects that no schema tells."""
    return target.namespace == "aten" and bool(has_kernel(target.name()))


def _through_dispatcher(
    target: OpOverload, bound: dict[str, Any], arguments: _Arguments
) -> _core.Operator:
    schema = schema_of(target)
    _require(_runs_without_python(target))
    if schema.is_mutable:
        _require(target in _REPEATABLE_WRITES and not bound.get("accumulate"))
    returns = [_RETURNS.get(str(each.type)) for each in schema.returns]
    known = [each for each in returns if each is not None]
    _require(known == returns and (Return.TENSOR_LIST not in known or len(known) == 1))
    # PyTorch's C interface converts each result by the type of its mirror image in the schema.
    _require(known == known[::-1])
    given = [arguments.of_type(each.real_type, bound[each.name]) for each in schema.arguments]
    return _core.Operator(Route.DISPATCHER, schema.name, schema.overload_name, given, known)


def _through_shim(
    target: OpOverload, bound: dict[str, Any], arguments: _Arguments
) -> _core.Operator:
    values = list(bound.values())
    tensors = [arguments.tensor(value) for value in values[:3]]
    fakes = [value.fake for value in values[:3]]
    # A shim goes straight to the kernel for dense tensors of one device.
    _require(all(fake.layout == torch.strided and not is_zero_tensor(fake) for fake in fakes))
    if target is aten._local_scalar_dense.default:
        _require(fakes[0].dtype in _ITEM_TYPES)
        name = f"aoti_torch_item_{str(fakes[0].dtype).removeprefix('torch.')}"
        return _core.Operator(Route.ITEM, name, "", tensors, [])
    device = fakes[0].device
    _require(device.type in ("cpu", "cuda"))
    _require(all(fake.device == device and fake.dtype in _FLOATS for fake in fakes))
    name = f"aoti_torch_{device.type}_{opname_of(target)}"
    if target in _ATTENTIONS:
        rest = [
            arguments.of_type(x.real_type, bound[x.name]) for x in schema_of(target).arguments[3:]
        ]
        return _core.Operator(Route.ATTENTION, name, target.name(), [*tensors, *rest], [])
    factors = [arguments.real(value) for value in values[3:]]
    return _core.Operator(
        Route.SCALED_PRODUCT, f"{name}_out", target.name(), [*tensors, *factors], []
    )


def _operator(
    target: object, args: Sequence[object], kwargs: Mapping[str, object], arguments: _Arguments
) -> _core.Operator:
    if target is identity:
        return _core.Operator(Route.SAME, "", "", [arguments.tensor(args[0])], [])
    if target is reserve:
        return _core.Operator(Route.RESERVE, "", "", [*map(arguments.integer, args)], [])
    if target is aten._assert_scalar.default:
        return _core.Operator(Route.ASSERT, "", "", [arguments.real(args[0])], [])
    if not isinstance(target, OpOverload):
        raise UnsupportedError
    has_shim = target in (*_SCALED_PRODUCTS, *_ATTENTIONS, aten._local_scalar_dense.default)
    bound = _bind(schema_of(target), args, kwargs)
    return (_through_shim if has_shim else _through_dispatcher)(target, bound, arguments)


def _returns_sequence(target: object) -> bool:
    if not isinstance(target, OpOverload):
        return False
    returns = schema_of(target).returns
    return bool(len(returns) != 1 or returns[0].type.kind() == "ListType")


def describe(
    target: object,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    crossing: Sequence[object],
    paths: Sequence[tuple[int, ...]],
) -> NativeCall | None:
    """None if only Python can make the call. The arguments are those of `adapt`, and its list."""
    try:
        _require(all(len(path) == _returns_sequence(target) for path in paths))
        operator = _operator(target, args, kwargs, _Arguments(crossing))
    except UnsupportedError:
        return None
    return NativeCall(operator, [path[0] if path else 0 for path in paths])
