"""Asks eager PyTorch what it does with an operation, by running it on tiny tensors.

Tracing accepts types and numbers that eager refuses, and describes some results with the wrong type
or layout. Eager's answers depend on its version and on the device, so no table could hold them.
"""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kiln._base.torch_compat import (
    OpOverload,
    opname_of,
    overload_name_of,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from kiln._torch.fx.symbols import SYMBOLIC, hint_of, kind_of
from kiln._torch.fx.values import FLOAT8, holds, is_plain

# Longer axes are cut to this. It is even, and leaves room for windows that overlap.
_LONGEST = 4

# An operation with any other integer parameter has no miniature.
_KEPT_INTEGERS = ("dim", "dims", "dim1", "dim2", "reduction", "ignore_index", "decimals")
_SHRUNK_INTEGERS = ("pad", "padding", "shifts", "diagonal", "minlength", "padding_idx", "group")
_REPEATED_SIZES = ("normalized_shape", "N", "C", "HxW")
_WITHOUT_MINIATURE = (
    *("cudnn_batch_norm", "cudnn_batch_norm_backward"),  # they would start a library
    "glu_backward",  # its sizes are related
    "_fused_rms_norm_backward",  # it follows a forward pass that eager accepted
)
# Operations on windows get ones of a single element, under which all sizes agree.
_ON_WINDOWS = re.compile(
    r"_?(upsample_\w+|(adaptive_)?(avg|max)_pool)\dd(?!_aa)|\w+_pad\dd_backward"
)
_UNIT_WINDOW = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot")
_INDICES = ("index", "indices", "target")


@dataclasses.dataclass(frozen=True)
class Miniature:
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def filled(self, value: int) -> torch.Tensor:
        reach = sum(size * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = torch.full((reach + 1,), value, dtype=self.dtype).to(self.device)
        return memory.as_strided(self.shape, self.strides)

    def order_for(self, fake: torch.Tensor) -> list[int] | None:
        """The axes from the outermost in, if this tells them and `fake` has them otherwise."""
        layout = _hinted_layout(fake)
        if layout is None or len(self.shape) != fake.dim() or 0 in (*self.shape, *layout[0]):
            return None
        long_axes = [axis for axis, size in enumerate(layout[0]) if size > 1]
        if any(self.shape[axis] == 1 or self.strides[axis] == 0 for axis in long_axes):
            return None
        order = sorted(range(fake.dim()), key=lambda a: (-self.strides[a], -self.shape[a]))
        described = sorted(long_axes, key=lambda axis: -layout[1][axis])
        return None if described == [axis for axis in order if axis in long_axes] else order


@dataclasses.dataclass(frozen=True)
class Answer:
    """What eager did. It is empty if there was no need or no way to ask."""

    refuses: bool = False
    results: Sequence[Miniature | None] = ()


def _hinted_layout(fake: torch.Tensor) -> tuple[list[int], list[int]] | None:
    shape, strides = ([hint_of(x) for x in each] for each in (fake.shape, fake.stride()))
    return None if None in (*shape, *strides) else (shape, strides)  # type: ignore[return-value]


def _shrunk(fake: torch.Tensor) -> Miniature:
    """Keeps the order of the strides, and where they leave gaps, overlap or are 0."""
    shape, strides = _hinted_layout(fake) or ([], [])
    small = [min(size, _LONGEST) for size in shape]
    places = {0: 0, 1: 1}  # from the offsets where an axis steps or ends to the miniature's

    def place(offset: int) -> int:
        return places.get(offset) or places[max(x for x in places if x <= offset)] + (offset > 0)

    for stride, size, count in sorted(zip(strides, shape, small, strict=True)):
        if size > 1:
            places[stride] = place(stride)
            places.setdefault(stride * size, places[stride] * count)
    return Miniature(fake.dtype, fake.device, tuple(small), tuple(map(place, strides)))


def _is_integer(declared: Any) -> bool:
    if declared.kind() in ("OptionalType", "ListType"):
        return _is_integer(declared.getElementType())
    return declared.kind() in ("IntType", "SymIntType")


def _takes_generator(op: OpOverload) -> bool:
    return any(each.name == "generator" for each in schema_of(op).arguments)


@functools.cache
def _has_miniature(op: OpOverload) -> bool:
    if _ON_WINDOWS.match(opname_of(op)):
        return not schema_of(op).is_mutable and overload_name_of(op) == "default"
    parameters = schema_of(op).arguments
    integers = {each.name for each in parameters if _is_integer(each.real_type)}
    return (
        opname_of(op) not in _WITHOUT_MINIATURE
        and op.namespace != "kiln_prims"
        and (torch.Tag.nondeterministic_seeded not in op.tags or _takes_generator(op))
        and not any(each.alias_info for each in parameters)
        and integers <= {*_KEPT_INTEGERS, *_SHRUNK_INTEGERS, *_REPEATED_SIZES}
    )


def _shrunk_argument(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_shrunk_argument(name, item) for item in value)
    if isinstance(value, torch.Tensor):
        return _shrunk(value)
    if name in _SHRUNK_INTEGERS and isinstance(value, int | torch.SymInt):
        return int((hint_of(value) or 0) > 0)
    return kind_of(value)(1) if isinstance(value, SYMBOLIC) else value


def _with_repeated_sizes(arguments: dict[str, Any]) -> dict[str, Any]:
    """A norm is also told the sizes of its input. A group norm gets one group."""
    if "normalized_shape" in arguments:
        rank = len(arguments["normalized_shape"])
        return arguments | {"normalized_shape": arguments["input"].shape[-rank:]}
    if "HxW" not in arguments:
        return arguments
    batch, channels, *rest = arguments["input"].shape
    statistics = {
        name: dataclasses.replace(arguments[name], shape=(batch, 1), strides=(1, 1))
        for name in ("mean", "rstd")
        if name in arguments
    }
    return arguments | statistics | {"N": batch, "C": channels, "HxW": math.prod(rest)}


def _with_one_value(arguments: dict[str, Any]) -> dict[str, Any]:
    """A write through a mask takes as many values as the mask has true elements, or else one."""
    values, indices = arguments.get("values"), arguments.get("indices")
    if not isinstance(values, Miniature) or not isinstance(indices, tuple):
        return arguments
    if all(index is None or index.dtype != torch.bool for index in indices):
        return arguments
    return arguments | {"values": dataclasses.replace(values, shape=(1,) * len(values.shape))}


def _with_unit_windows(
    name: str, arguments: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """`given` has the arguments before they were shrunk."""
    changed: dict[str, Any] = {}
    for key, value in arguments.items():
        if key in _UNIT_WINDOW:
            changed[key] = (_UNIT_WINDOW[key],) * len(value)
        elif key in ("input_size", "output_size"):
            changed[key] = tuple(min(hint_of(size) or 0, _LONGEST) for size in given[key])
        elif key.startswith("scales"):
            changed[key] = None
    if "adaptive" not in name and "self" in arguments and "grad_output" in arguments:
        # Only the layout of `self` counts, and the others take its shape.
        like = arguments["self"]
        for key in {"grad_output", "indices"} & arguments.keys():
            changed[key] = _shrunk_like(arguments[key], like.shape)
    return arguments | changed


def _shrunk_like(miniature: Miniature, shape: tuple[int, ...]) -> Miniature:
    """A dense one of another shape, with the axes in the same order."""
    order = sorted(range(len(shape)), key=lambda axis: (miniature.strides[axis], -axis))
    strides = [
        math.prod(shape[x] for x in order[: order.index(axis)]) for axis in range(len(shape))
    ]
    return dataclasses.replace(miniature, shape=shape, strides=tuple(strides))


@dataclasses.dataclass(frozen=True)
class _Question:
    op: OpOverload
    text: str  # unlike the arguments, it tells 1 from 1.0 and True
    default_dtype: torch.dtype
    arguments: dict[str, Any] = dataclasses.field(compare=False)

    def run(self) -> Answer:
        given = {
            name: tree_map_only(Miniature, lambda x, at=name: x.filled(at not in _INDICES), value)
            for name, value in self.arguments.items()
        }
        if _takes_generator(self.op):  # the user's must not move
            tensor = next(x for x in tree_leaves(given) if isinstance(x, torch.Tensor))
            given["generator"] = torch.Generator(tensor.device)
        try:
            results = tree_leaves(self.op(**given))
        except (RuntimeError, TypeError, ValueError, IndexError, OverflowError):
            return Answer(refuses=True)
        return Answer(
            results=[
                Miniature(x.dtype, x.device, tuple(x.shape), x.stride()) if is_plain(x) else None
                for x in results
            ]
        )


def _run_with_pythons_warnings(question: _Question) -> Answer:
    """ATen prints its warnings, unless a method of a tensor is further up the stack."""
    answers = []

    def run(element: float) -> float:
        answers.append(question.run())
        return element

    torch.zeros(1, device="cpu").apply_(run)
    return answers[0]


@functools.lru_cache(maxsize=4096)
def _answer(question: _Question) -> Answer:
    # A new thread has none of the modes in which PyTorch traces.
    with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(1) as thread:
        warnings.simplefilter("ignore")
        return thread.submit(_run_with_pythons_warnings, question).result()


def _is_ordinary(tensors: Sequence[torch.Tensor], leaves: Sequence[object]) -> bool:
    """Whether these are floats of one type, in row-major order, with numbers that it holds."""
    dtype = tensors[0].dtype
    return (
        dtype.is_floating_point
        and dtype not in FLOAT8
        and all(x.dtype == dtype and _is_row_major(x) for x in tensors)
        and all(holds(dtype, x) for x in leaves if isinstance(x, int | float))
    )


def _is_row_major(fake: torch.Tensor) -> bool:
    shape, strides = _hinted_layout(fake) or ([], [])
    return all(
        size == 1 or strides[at] == math.prod(shape[at + 1 :]) for at, size in enumerate(shape)
    )


def _can_be_made(fake: torch.Tensor) -> bool:
    layout = _hinted_layout(fake) if is_plain(fake) else None
    if layout is None:
        return False
    # On a GPU, an index into an empty tensor would ruin the context.
    return bool(fake.is_cpu or (fake.is_cuda and 0 not in layout[0] and torch.cuda.is_available()))


def ask_eager(
    op: OpOverload,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    *,
    always: bool = False,
) -> Answer:
    """Runs the operator on miniatures of the fake arguments.

    A GPU would have to load a kernel, so it is not asked about ordinary arguments.
    """
    if not _has_miniature(op) or kwargs.get("pin_memory"):
        return Answer()
    leaves = tree_leaves((args, dict(kwargs)))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    if not tensors or not all(map(_can_be_made, tensors)):
        return Answer()
    if not always and not all(x.is_cpu for x in tensors) and _is_ordinary(tensors, leaves):
        return Answer()
    is_uniform = all(x.dtype == tensors[0].dtype and x.is_floating_point() for x in tensors)
    if opname_of(op) in _PRODUCTS and is_uniform:  # cuBLAS would allocate a workspace
        return Answer()
    named = dict(zip((each.name for each in schema_of(op).arguments), args, strict=False), **kwargs)
    arguments = {name: _shrunk_argument(name, value) for name, value in named.items()}
    arguments = _with_one_value(_with_repeated_sizes(arguments))
    if _ON_WINDOWS.match(opname_of(op)):
        arguments = _with_unit_windows(opname_of(op), arguments, named)
    return _answer(_Question(op, repr(arguments), torch.get_default_dtype(), arguments))
