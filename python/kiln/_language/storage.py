"""The memory behind traced tensors, and how views share it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from kiln import _core
from kiln._errors import KilnTypeError
from kiln._language.captures import Capture
from kiln._language.graph import Graph, Size, Traced


@dataclasses.dataclass(slots=True)
class Storage:
    """The memory that a tensor shares with its views."""

    id: int  # the tensor of the function that holds the elements now
    parameter: int | None = None
    capture: Capture | None = None
    array_type: type | None = None  # of the real array behind a parameter or a capture
    is_lent: bool = False  # by a callee or by the function's surroundings, so updates go to a copy
    version: int = 0
    # Conditions on a layout that chose between a view and a copy. Only a write can tell them apart.
    choices: list[_core.Scalar] = dataclasses.field(default_factory=list)
    # The rest describes how it was made.
    recipe: int | None = None  # its place in Graph.recipes
    counts_along: int | None = None  # the axis, from the back, along which it is 0, 1, 2, ...
    positions_along: int | None = None  # the axis of its mask, if `nonzero` made it
    is_array: bool = False  # even at rank 0, where NumPy's operations give scalars
    derivation: tuple[Stored, Callable[[Any], Stored]] | None = None  # see Stored._derived


@dataclasses.dataclass(frozen=True)
class Scope:
    """Marks a tensor that stands for some of its elements. Few but elementwise functions take one.

    It holds a value for every element, selected or not.
    """

    mask: int | None  # None for the element that the indices of compute or reduce select
    trailing_axes: int = 0  # which are not selected from

    def stretches(self, shape: tuple[Size, ...]) -> bool:
        """Whether an ordinary tensor of this shape is the same for all that is selected."""
        surplus = len(shape) - self.trailing_axes
        return surplus <= 0 or (surplus == 1 and shape[0] == 1 and self.mask is not None)

    def refusal(self, operation: str) -> KilnTypeError:
        if self.mask is None:
            return KilnTypeError(
                f"{operation}: in compute and reduce, what depends on an index is one element. "
                "Index every axis, as in a[i, k], and combine elements with kiln.reduce"
            )
        return MaskNeededError(
            f"{operation}: the size of x[mask] depends on the data, so it can only be updated "
            "elementwise, reduced, and assigned under the same mask. Use "
            "kiln.where(mask, x, fill), and mask.sum() for its length"
        )


class ElementsNeededError(KilnTypeError):
    """Something asked for the elements of a traced tensor."""


class MaskNeededError(KilnTypeError):
    """Something asked for more of `x[mask]` than can be had without the mask's elements."""


class Stored(Traced):
    """A view of a `Storage`: all of a traced tensor but its operators and methods."""

    __slots__ = ("_last_read", "_read_only", "_scope", "_storage", "_view")

    def __init__(
        self,
        graph: Graph,
        storage: Storage,
        view: _core.View | None = None,
        read_only: bool = False,
        scope: Scope | None = None,
    ) -> None:
        self._graph, self._storage, self._view = graph, storage, view
        self._read_only, self._scope = read_only, scope
        self._last_read = (-1, -1)  # the storage's version, and the tensor that was read from it

    @property
    def _version(self) -> int:
        """Grows whenever the elements may have changed. Arguments may overlap each other."""
        storage = self._storage
        is_outside = storage.parameter is not None or storage.capture is not None
        return storage.version + (self._graph.parameter_writes.total() if is_outside else 0)

    @property
    def _base_id(self) -> int:
        """The tensor of the function that holds all of the storage now."""
        storage = self._storage
        if storage.derivation is not None:
            source, derive = storage.derivation
            _ = source._base_id
            if source._version != storage.version:
                storage.id, storage.version = derive(source)._id, source._version
        return storage.id

    @property
    def _id(self) -> int:
        """The tensor of the function that holds the elements now."""
        builder, base = self._builder, self._base_id
        if self._view is None:
            return base
        if self._last_read[0] != self._version:
            self._last_read = self._version, builder.read(base, self._view)
        return self._last_read[1]

    @property
    def _sizes(self) -> tuple[Size, ...]:
        builder = self._graph.builder
        return builder.view_shape(self._view) if self._view else builder.shape(self._storage.id)

    @property
    def _as_view(self) -> _core.View:
        return self._view or self._builder.whole(self._storage.id)

    def _viewed(self, view: _core.View, read_only: bool = False) -> Self:
        return type(self)(self._graph, self._storage, view, read_only or self._read_only)

    def _scoped(self, scope: Scope | None) -> Self:
        return type(self)(self._graph, self._storage, self._view, self._read_only, scope)

    def _is_scalar(self) -> bool:
        """Whether NumPy would have a scalar here, which `+=` replaces and never changes."""
        if self._scope is not None:
            return self._scope.mask is None
        is_array = self._storage.is_array or self._storage.parameter is not None
        return not (is_array or self._view or self._sizes)

    def _derived(self, derive: Callable[[Self], Self]) -> Self:
        """A read-only view that is no index arithmetic. It is computed again after each write."""
        made = derive(self)
        storage = Storage(made._id, version=self._version, derivation=(self, derive))
        return type(self)(self._graph, storage, read_only=True, scope=made._scope)

    def _view_or_copy(self, fact: tuple[bool, _core.Scalar], view: _core.View) -> Self:
        """The view if the fact about the layout holds, else a copy of it, as NumPy chooses."""
        holds, condition = fact
        self._storage.choices.append(condition)
        if holds:
            return self._viewed(view)
        copy = Storage(self._builder.read(self._base_id, view), choices=[condition])
        return type(self)(self._graph, copy)

    def _row_major_fact(self) -> tuple[bool, _core.Scalar]:
        return self._builder.is_row_major(self._storage.id, self._as_view)

    def _is_whole(self) -> bool:
        builder = self._builder
        return not self._view or builder.same_view(self._view, builder.whole(self._storage.id))
