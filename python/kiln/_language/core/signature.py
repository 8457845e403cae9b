"""What a linked function takes and returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from kiln._language.core.spec import Spec

# Its name, whether it is written, the name of its type or element type, and a tensor's shape.
Described = tuple[str, bool, str, Sequence[int | str] | None]

_KINDS = {kind.__name__: kind for kind in (int, float, bool, object)}


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    type: Spec | type
    written: bool


@dataclasses.dataclass(frozen=True)
class Signature:
    """A type is a `Spec`, `int`, `float` or `bool`, or `object` for what only C can pass."""

    name: str
    device: str  # "cpu", "cuda" or "hip"
    parameters: tuple[Parameter, ...]
    results: tuple[Spec | type, ...]


def _type(name: str, shape: Sequence[int | str] | None) -> Spec | type:
    return _KINDS[name] if shape is None else Spec(shape, name)


def signature_from(
    name: str, device: str, parameters: Sequence[Described], results: Sequence[Described]
) -> Signature:
    return Signature(
        name,
        device,
        tuple(
            Parameter(label, _type(kind, shape), written)
            for label, written, kind, shape in parameters
        ),
        tuple(_type(kind, shape) for _, _, kind, shape in results),
    )
