"""The `mode` and `options` of `torch.compile`. Inductor's are accepted, so a switch is one word."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from typing import NamedTuple

from kiln import _core
from kiln._base import torch_compat
from kiln._errors import KilnTypeError, KilnValueError

_OPTIONS = ("chunk_logits", "dump")
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_REPLAYING_MODES = ("reduce-overhead", "max-autotune")

# Of Inductor's, those that mean something to Kiln.
_FOLLOWED = ("triton.cudagraphs", "trace.enabled", "trace.debug_dir")
# These ask for eager's results, which Kiln always gives, or only steer Inductor's code.
_COMMON = ("emulate_precision_casts", "epilogue_fusion", "fallback_random", "max_autotune")
_FOLDERS = ("dump", "trace.debug_dir")


class Options(NamedTuple):
    dump: str | None
    replays: bool
    chunks_logits: bool | None


def _check_other(name: str, value: object) -> None:
    inductors = torch_compat.optional("inductor_options", list)()
    if name not in inductors:
        near = difflib.get_close_matches(name, [*_OPTIONS, *_FOLLOWED, *_COMMON, *inductors], 1)
        raise KilnValueError(
            f"unknown option {name!r}; Kiln's are: {', '.join(_OPTIONS)}. It also takes Inductor's"
            + (f". Did you mean {near[0]!r}?" if near else "")
        )
    if callable(value):  # such as a pass, on whose work the caller may rely
        raise KilnValueError(f"Kiln would never call the value of Inductor's option {name}")
    _core.log(f"Inductor's option {name} has no effect in Kiln")


def _folder(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | bytes | os.PathLike):
        raise KilnTypeError(f"the option {name} takes a folder's path, not {value!r}")
    return os.path.abspath(os.fsdecode(value))


def read_options(mode: str | None, options: Mapping[str, object]) -> Options:
    if mode is not None and mode not in _MODES:
        raise KilnValueError(f"unknown mode {mode!r}; the modes are: {', '.join(_MODES)}")
    given = {str(name).replace("-", "_"): value for name, value in options.items()}
    for name, value in given.items():
        if name not in (*_OPTIONS, *_FOLLOWED, *_COMMON):
            _check_other(name, value)
        elif name not in _FOLDERS and not isinstance(value, bool | None):
            raise KilnTypeError(f"the option {name} takes True or False, not {value!r}")
    dump, traces = (_folder(name, given.get(name)) for name in _FOLDERS)
    if dump is None and given.get("trace.enabled"):
        dump = os.path.abspath(os.path.join(traces or torch_compat.debug_folder(), "kiln"))
    chunks = given.get("chunk_logits")
    replays = mode in _REPLAYING_MODES or bool(given.get("triton.cudagraphs"))
    return Options(dump, replays, None if chunks is None else bool(chunks))
