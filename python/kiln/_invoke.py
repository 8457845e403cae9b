"""Runs a user's function on traced values in place of its arguments."""

from __future__ import annotations

import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kiln import _core, _stand_ins
from kiln._errors import KilnTypeError
from kiln._language import creation
from kiln._language.spec import Parameter, TensorParameter
from kiln._specialize import describe_array
from kiln._trace import Trace, trace
from kiln._tree import Tree

Function = Callable[..., Any]

# If set, it turns the arrays that a function names into traced values.
_capture = contextvars.ContextVar[Callable[[object], object] | None]("capture", default=None)


@dataclasses.dataclass(frozen=True)
class Site:
    """A call of a Python function, with its arguments taken apart."""

    function: Function
    name: str
    keywords: tuple[str, ...]
    tree: Tree
    parameter_names: frozenset[str]

    @staticmethod
    def of(
        function: Function, name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Site:
        names = [f"args[{index}]" for index in range(len(args))]
        try:
            signature = inspect.signature(function, follow_wrapped=False)
        except (TypeError, ValueError):  # a builtin
            signature = inspect.Signature()
        else:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
                raise KilnTypeError(f"{name}{inspect.Signature(bare)}: {error}") from None
        for index, parameter in enumerate(list(signature.parameters.values())[: len(args)]):
            if parameter.kind == parameter.VAR_POSITIONAL:
                names[index:] = [f"{parameter.name}[{i}]" for i in range(len(args) - index)]
                break
            names[index] = parameter.name
        tree = Tree([*zip(names, args, strict=True), *kwargs.items()])
        return Site(function, name, tuple(kwargs), tree, frozenset(signature.parameters))

    def run(self, leaves: Sequence[object]) -> object:
        values = self.tree.rebuild(leaves)
        named = [(f"argument {index + 1}", value) for index, value in enumerate(values)]
        before = Tree(named)
        positional = len(values) - len(self.keywords)
        kwargs = dict(zip(self.keywords, values[positional:], strict=True))
        result = _with_captures(self.function)(*values[:positional], **kwargs)
        _refuse_changes(self.name, before, Tree(named))
        return result


def _with_captures(function: Function) -> Any:
    function, capture = _stand_ins.applied_to(function), _capture.get()
    return function if capture is None else _stand_ins.with_traced_arrays(function, capture)


def _refuse_changes(name: str, before: Tree, after: Tree) -> None:
    old, new = (dict(zip(tree.paths, tree.leaves, strict=True)) for tree in (before, after))
    for path in {**old, **new}:
        if path not in old or path not in new or old[path] is not new[path]:
            raise KilnTypeError(
                f"{name}: changes {path}, but the caller's list or dict would stay as it is; "
                "return the new value, or write into the array with x[...] = value"
            )


def _describe_capture(value: object, name: str) -> TensorParameter | None:
    if _core.classify(value)[0] != "array":
        return None
    array = describe_array(value, name, "a captured array")
    return TensorParameter(name, array.dtype, array.shape, array.strides, type(value), array.device)


def trace_site(
    site: Site,
    parameters: Sequence[Parameter],
    leaves_of: Callable[[list[Any]], Sequence[object]],
    *,
    exact_layouts: bool = False,
    shares_memory: bool = True,
    capture: Callable[[object], object] | None = None,
) -> tuple[Trace, Tree]:
    """The trace, and the containers of its results.

    `leaves_of` gives the leaves of the arguments from the traced values of `parameters`.
    """

    def attempt() -> tuple[Trace, Tree]:
        trees: list[Tree] = []

        def run(values: list[Any]) -> list[tuple[str, object]]:
            trees.append(Tree([("the result", site.run(leaves_of(values)))]))
            return list(zip(trees[0].paths, trees[0].leaves, strict=True))

        made = trace(
            run,
            parameters,
            name=site.name,
            exact_layouts=exact_layouts,
            describe=_describe_capture,
            shares_memory=shares_memory,
        )
        return made, trees[0]

    token = _capture.set(capture)
    _core.count_trace(1)
    try:
        traced, returned = _stand_ins.best_trace(site.function, attempt)
    finally:
        _core.count_trace(-1)
        _capture.reset(token)
    return traced, returned.emptied()


def inline(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Calls a jit function from inside another's trace."""

    def convert(value: object) -> object:
        tree = Tree([("", value)])
        is_array = [_core.classify(leaf)[0] == "array" for leaf in tree.leaves]
        if not any(is_array):
            return value
        pairs = zip(tree.leaves, is_array, strict=True)
        return tree.rebuild(creation.asarray(leaf) if array else leaf for leaf, array in pairs)[0]

    return _with_captures(function)(
        *map(convert, args), **{k: convert(v) for k, v in kwargs.items()}
    )
