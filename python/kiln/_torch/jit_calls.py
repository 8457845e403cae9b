"""Lets Dynamo put the call of a `kiln.jit` function into its graph, as one operator.

The operator calls the function as eager code would, so captured values are still read at each call.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import ConstDictVariable, ListVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from kiln import _core, _devices, _results
from kiln._attempts import trace_site
from kiln._errors import KilnTypeError, KilnValueError
from kiln._invoke import Site
from kiln._jit import Jit
from kiln._language import spec
from kiln._language.scalars import DIVIDED_BY_ZERO, NOT_FINITE
from kiln._torch.jit_views import leave_to_eager, view_of
from kiln._torch.symbols import SYMBOLIC, hint_of
from kiln._torch.values import DTYPES
from kiln._tree import Tree


@dataclasses.dataclass(frozen=True)
class _Call:
    """All of a call but its tensors and symbolic ints, which have these places among the leaves."""

    function: Jit
    site: Site
    places: list[int]
    written: list[int]  # the tensors whose new contents follow the results
    # For each new tensor: a leaf of the returned value, and whether that is only a view of it.
    results: list[tuple[int, bool]]
    types: list[tuple[torch.dtype, tuple[int, ...]]]  # with the order of their axes in memory


# By the number that stands in a graph. The function holds its calls, and they go when it does.
_calls = weakref.WeakValueDictionary[int, _Call]()
_numbers = itertools.count()


def _copied(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[torch.Tensor]:
    """Copies in place of those that are written. They keep their strides and their overlaps."""
    given = list(tensors)
    owners = [x.untyped_storage().data_ptr() for x in tensors]
    for owner in {owners[at] for at in written}:
        sharers = {at: x for at, x in enumerate(tensors) if owners[at] == owner}
        memory = next(iter(sharers.values())).untyped_storage()
        memory = memory.clone() if len(sharers) > 1 else None
        for at, x in sharers.items():
            if memory is None:
                given[at] = x.new_empty_strided(x.shape, x.stride()).copy_(x)
            else:
                given[at] = x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())
    return given


def _alone(x: torch.Tensor) -> torch.Tensor:
    """Row-major, in memory of its own."""
    is_alone = x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes
    return x if is_alone else x.clone(memory_format=torch.contiguous_format)


def _layouts(call: _Call, sizes: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shape and strides of each of the operator's results."""
    rest = iter(sizes)
    for _, order in call.types:
        shape, strides, stride = [next(rest) for _ in order], [0] * len(order), 1
        for axis in reversed(order):
            strides[axis], stride = stride, stride * shape[axis]
        yield shape, strides


@torch.library.custom_op("kiln::jit", mutates_args=())  # type: ignore[untyped-decorator]
def _operator(
    number: int, tensors: Sequence[torch.Tensor], ints: Sequence[int], sizes: Sequence[int]
) -> list[torch.Tensor]:
    call = _calls[number]
    given = _copied(tensors, call.written)
    values = call.site.tree.rebuild(_replaced(call.site.tree, call.places, [*given, *ints]))
    first_keyword = len(values) - len(call.site.keywords)
    keywords = dict(zip(call.site.keywords, values[first_keyword:], strict=True))
    with torch.no_grad():
        leaves: list[Any] = Tree([("", call.function(*values[:first_keyword], **keywords))]).leaves
    made = []
    parts = zip(call.results, call.types, _layouts(call, sizes), strict=False)
    for (at, is_view), (dtype, _), (shape, strides) in parts:
        x = leaves[at].view(dtype).as_strided(shape, strides, 0) if is_view else leaves[at]
        is_laid_out = all(
            n < 2 or a == b for n, a, b in zip(shape, x.stride(), strides, strict=True)
        )
        made.append(x if is_laid_out else x.new_empty_strided(shape, strides).copy_(x))
    return made + [_alone(given[at]) for at in call.written]


@_operator.register_fake  # type: ignore[untyped-decorator]
def _describe(
    number: int, tensors: Sequence[torch.Tensor], ints: Sequence[int], sizes: Sequence[int]
) -> list[torch.Tensor]:
    call = _calls[number]
    pairs = zip(call.types, _layouts(call, sizes), strict=True)
    return [tensors[0].new_empty_strided(*layout, dtype=dtype) for (dtype, _), layout in pairs]


def _replaced(tree: Tree, places: Sequence[int], values: Sequence[object]) -> list[object]:
    new = dict(zip(places, values, strict=True))
    return [new.get(place, leaf) for place, leaf in enumerate(tree.leaves)]


class _Inference:
    """Traces the function to learn what it returns."""

    def __init__(self, site: Site, *, symbolic: bool) -> None:
        self._symbolic = symbolic
        self.numbers: dict[str, torch.SymInt] = {}
        leaves: list[Any] = site.tree.leaves
        tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        ints = [at for at, leaf in enumerate(leaves) if symbolic and type(leaf) is torch.SymInt]
        self.places = tensors + ints
        self.tensors, self.ints = ([leaves[at] for at in each] for each in (tensors, ints))
        # What remains is the same in every call, and holds on to none of PyTorch's tracing.
        fixed = [
            None if at in self.places else guard_scalar(x) if isinstance(x, SYMBOLIC) else x
            for at, x in enumerate(leaves)
        ]
        tree = Tree(("", value) for value in site.tree.rebuild(fixed))
        self.site = Site(site.function, site.name, site.keywords, tree, frozenset())
        shapes = [tuple(map(self._declare, tensor.shape)) for tensor in self.tensors]
        parameters: list[spec.Parameter] = [
            spec.TensorParameter(
                site.tree.paths[at],
                DTYPES[leaves[at].dtype],
                shape,
                None
                if leaves[at].is_contiguous()
                else tuple(map(self._declare, leaves[at].stride())),
                torch.Tensor,
                _devices.parse_device(str(leaves[at].device)),
            )
            for at, shape in zip(tensors, shapes, strict=True)
        ]
        parameters += [spec.IntParameter(f"int{at}", hint_of(leaves[at])) for at in ints]
        self._declared = [tuple(getattr(size, "name", size) for size in shape) for shape in shapes]
        with _disable_current_modes():
            self.trace, self.returned = trace_site(
                self.site,
                parameters,
                functools.partial(_replaced, self.site.tree, self.places),
            )

    def _declare(self, size: int | torch.SymInt) -> int | spec.Symbol:
        if not self._symbolic or isinstance(size, int):
            return int(size)
        name = re.sub(r"\W", lambda sign: f"_{ord(sign[0])}_", f"n{size.node.expr}")
        self.numbers[name] = size
        return spec.Symbol(name, hint_of(size))

    def holds_for_all_sizes(self) -> bool:
        """Whether it assumed nothing of the symbols, and each result's sizes are among them."""
        sizes = [size for _, shape in self.trace.result_types.values() for size in shape]
        sizes += [x.text for leaf in self.trace.results for x in _numbers_in(leaf)]
        return (
            self.trace.tensor_shapes == self._declared
            and all(isinstance(size, int) or size in self.numbers for size in sizes)
            and not self._requires_something()
            and not self._returns_numbers()
        )

    def _requires_something(self) -> bool:
        """Arithmetic that is undefined fails the call, so it leads to no other shapes."""
        messages = re.findall(r'^\s*require .*"(.*)"$', str(self.trace.module), re.MULTILINE)
        return not all(text.endswith((DIVIDED_BY_ZERO, NOT_FINITE)) for text in messages)

    def _returns_numbers(self) -> bool:
        return any(isinstance(x, _results.Output) and x.text for x in self.trace.results)


def _numbers_in(leaf: _results.Result) -> list[_results.Output]:
    """Those that say where a view lies, and are symbolic."""
    numbers = (*leaf.shape, *leaf.indices) if isinstance(leaf, _results.View) else ()
    return [number for number in numbers if isinstance(number, _results.Output)]


def _owner(leaf: _results.Result) -> _results.Result:
    return _owner(leaf.base) if isinstance(leaf, _results.View | _results.Retyped) else leaf


def _check(site: Site) -> None:
    tensors: list[Any] = [leaf for leaf in site.tree.leaves if isinstance(leaf, torch.Tensor)]
    if not tensors or any(tensor.dtype not in DTYPES for tensor in tensors):
        raise KilnTypeError(
            f"{site.name}: under torch.compile it needs tensors, of bools, integers or real floats"
        )
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise KilnValueError(
            f"{site.name}: an argument requires grad, but a kiln.jit function has no gradient. "
            "Write it with PyTorch's operations, or call it in a torch.autograd.Function"
        )


def _record(
    function: Jit, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[dict[_results.Result, torch.Tensor], _Inference]:
    """Calls the operator. Returns the results that are new tensors or views."""
    site = Site.of(function._function, function._name, args, kwargs)
    _check(site)
    found = _Inference(site, symbolic=True)
    if not found.holds_for_all_sizes():
        found = _Inference(site, symbolic=False)
    leaves = found.trace.results
    owners = list(map(_owner, leaves))
    if any(isinstance(x, _results.Constant) and _core.is_array(x.value) for x in owners):
        leave_to_eager("an array that it captures")
    new = {x: (at, True) for at, x in enumerate(owners) if isinstance(x, _results.Output)}
    new |= {x: (at, False) for at, x in enumerate(leaves) if isinstance(x, _results.Output)}
    written = sorted(found.trace.written)
    if any(at >= len(found.tensors) for at in written):
        raise KilnTypeError(f"{site.name}: under torch.compile it cannot write a captured array")
    types = [found.trace.result_types[output.index] for output in new]
    types += [(DTYPES[found.tensors[at].dtype], found.trace.tensor_shapes[at]) for at in written]
    orders = [x.order for x in new] + [tuple(range(found.tensors[at].ndim)) for at in written]
    kinds = [
        (getattr(torch, dtype), order) for (dtype, _), order in zip(types, orders, strict=True)
    ]
    call = _Call(function, found.site, found.places, written, list(new.values()), kinds)
    function._graph_calls.append(call)
    _calls[number := next(_numbers)] = call
    sizes = [x if isinstance(x, int) else found.numbers[x] for _, shape in types for x in shape]
    made = _operator(number, found.tensors, found.ints, sizes)
    for at, contents in zip(written, made[len(new) :], strict=True):
        found.tensors[at].copy_(contents)
    outputs = dict(zip(new, made, strict=False))

    def value_of(result: _results.Result) -> Any:
        match result:
            case _results.View(base):
                return view_of(value_of(base), result, value_of)
            case _results.Retyped(base, dtype):
                return value_of(base).view(getattr(torch, dtype))
            case _results.Input(index):
                return found.tensors[index]
            case _results.Constant(value):
                return value
            case _results.Output():
                return found.numbers[result.text] if result.text else outputs[result]

    is_given = _results.Input | _results.Constant
    return {leaf: value_of(leaf) for leaf in leaves if not isinstance(leaf, is_given)}, found


class _JitVariable(VariableTracker):  # type: ignore[misc]
    """What Dynamo knows a jit function as."""

    def __init__(self, function: Jit, **options: Any) -> None:
        super().__init__(**options)
        self.function = function

    def as_python_constant(self) -> Jit:
        return self.function

    def call_function(
        self, tx: Any, args: Sequence[VariableTracker], kwargs: dict[str, VariableTracker]
    ) -> VariableTracker:
        given = Tree([("", (list(map(_opened, args)), {k: _opened(v) for k, v in kwargs.items()}))])
        traced = [at for at, leaf in enumerate(given.leaves) if isinstance(leaf, VariableTracker)]
        constants = _replaced(given, traced, [None] * len(traced))
        frame = Tree([("", given.rebuild(constants)[0])])
        learnt: list[tuple[list[_results.Result], Tree, list[Any]]] = []

        # Dynamo runs it now, and AOTAutograd again later. A graph that runs as it is calls it too.
        def kiln_jit(*values: object) -> tuple[torch.Tensor, ...]:
            call: Any = frame.rebuild(_replaced(frame, traced, values))[0]
            if detect_fake_mode() is None:
                computed, _, results = learnt[0]
                real: list[Any] = Tree([("", self.function(*call[0], **call[1]))]).leaves
                return tuple(real[results.index(each)] for each in computed)
            made, found = _record(self.function, *call)
            learnt[:] = [(list(made), found.returned, found.trace.results)]
            return tuple(made.values())

        variables: list[Any] = [given.leaves[at] for at in traced]
        node = tx.output.create_proxy(
            "call_function", kiln_jit, tuple(variable.as_proxy() for variable in variables), {}
        )
        made = wrap_fx_proxy(tx, node).items
        computed, returned, leaves = learnt[0]
        tensors = [variable for variable in variables if isinstance(variable, TensorVariable)]

        def variable_of(leaf: Any) -> object:
            if isinstance(leaf, _results.Input):
                return tensors[leaf.index]
            return leaf.value if isinstance(leaf, _results.Constant) else made[computed.index(leaf)]

        return VariableTracker.build(tx, returned.rebuild(map(variable_of, leaves))[0])


def _opened(variable: VariableTracker) -> object:
    """The value that it stands for, in which tensors and symbolic numbers are still variables."""
    variable = variable.realize()
    if isinstance(variable, TensorVariable | SymNodeVariable):
        return variable
    if isinstance(variable, ListVariable | TupleVariable):
        kind, items = variable.python_type(), list(map(_opened, variable.items))
        return items if kind is list else getattr(kind, "_make", tuple)(items)
    if isinstance(variable, ConstDictVariable):
        variable.install_dict_keys_match_guard()
        return {key: _opened(item) for key, item in variable.keys_as_python_constant().items()}
    return variable.guard_as_python_constant()


def _wrap(builder: VariableBuilder, function: Jit) -> _JitVariable:
    builder.install_guards(GuardBuilder.ID_MATCH)
    return _JitVariable(function, source=builder.source)


def teach_dynamo() -> None:
    """Dynamo's public hooks take Python functions only, and a `Jit` is a native callable."""
    for traces_numpy in (False, True):
        VariableBuilder._type_dispatch_impl(traces_numpy)[Jit] = _wrap
