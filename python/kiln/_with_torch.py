"""The public functions that need the PyTorch front end, which they import when called."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from kiln import _core
from kiln._base import libraries
from kiln._base.program import checked_text
from kiln._errors import KilnTypeError


def from_torch(exported: Any, name: object) -> _core.Module:
    if not isinstance(exported, getattr(sys.modules.get("torch.export"), "ExportedProgram", ())):
        raise KilnTypeError(
            "from_torch takes what torch.export.export(model, arguments) returns, not "
            + type(exported).__name__
        )
    from kiln._torch.export.tracing import module_of

    return module_of(exported, checked_text(name, "the name"))


def profile() -> contextlib.AbstractContextManager[Any]:
    """`with kiln.profile() as steps:` lists the kernels and fallbacks that run in the block.

    Each has its time, its share of the rate of a copy, its source line, and a fallback its reason.
    """
    libraries.torch()
    from kiln._torch.run.profile import profile as listing

    return listing()
