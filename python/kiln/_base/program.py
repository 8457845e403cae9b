"""Compiling modules, and the programs that come of it."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from kiln import _core
from kiln._base.locks import ProcessLock
from kiln._errors import KilnTypeError, KilnValueError, as_kiln_errors

_fallback_ops = collections.Counter[str]()
_fallback_lock = ProcessLock()


def checked_text(value: object, what: str) -> str:
    """`value`, if it is a str that native code can hold."""
    if not isinstance(value, str):
        raise KilnTypeError(f"{what} must be a str, not {type(value).__name__}")
    with as_kiln_errors(f"{what} {value!r} is no valid text"):
        value.encode()
    return value


def checked_line(value: object, what: str) -> str:
    text = checked_text(value, what)
    if not text or not text.isprintable():
        raise KilnValueError(f"{what} must be one line of text, not {text!r}")
    return text


def _checked_path(path: str | bytes | os.PathLike[Any]) -> bytes:
    with as_kiln_errors("bad path"):
        encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise KilnValueError(f"the path {path!r} holds a null character")
    return encoded


def _checked_function(name: str, function: object) -> _core.Function | int:
    if isinstance(function, _core.Function):
        return function
    if not isinstance(function, int) or isinstance(function, bool):
        raise KilnTypeError(
            f"cannot register {name!r}: expected a function of a Program, or the address of a "
            f"KilnFunction as an int, not {type(function).__name__}"
        )
    if not 0 < function < 2**64:
        raise KilnValueError(f"cannot register {name!r}: {function} is no address")
    return function


class Program(_core.Program):
    """Linked code, from `Compiler.link`. `program[name]` is one of its functions."""

    __module__ = "kiln"

    def __init__(self, compiler: _core.Compiler | None = None, /) -> None:
        if not isinstance(compiler, _core.Compiler):
            raise KilnTypeError("a Program comes from Compiler.link() or kiln.load()")
        super().__init__(compiler)

    def __iter__(self) -> Iterator[str]:
        """The names of the functions, in the order in which they were added."""
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __reduce__(self) -> NoReturn:
        raise KilnTypeError("a Program cannot be pickled or copied; use save() and kiln.load()")

    def dump(self, directory: str | bytes | os.PathLike[Any]) -> None:
        """Writes every stage of compilation into `directory`, which is made if need be.

        It replaces only the files of an earlier dump, and refuses if another is in the way.
        """
        self._dump(_checked_path(directory))

    def export_object(
        self, path: str | bytes | os.PathLike[Any], *, prefix: str | None = None
    ) -> None:
        """Writes one relocatable ELF file, with the device binary inside, and a C header for it.

        Its functions are named `<prefix>_<name>`. The default prefix is the stem of `path`.
        The header is beside `path`, and replaces no file but a header that Kiln wrote.
        """
        checked = "" if prefix is None else checked_text(prefix, "the prefix")
        self._export_object(_checked_path(path), checked)

    def save(self, path: str | bytes | os.PathLike[Any]) -> None:
        """Writes one file, with the modules' text and the binaries, that `kiln.load` reads."""
        self._save(_checked_path(path))


def load(
    path: str | bytes | os.PathLike[Any],
    *,
    functions: Mapping[str, _core.Function | int] | None = None,
) -> Program:
    """Reads what `Program.save` wrote. The file is code: load only what you would run.

    Where its binaries do not fit this build of Kiln or this machine, it is compiled again.
    `functions` gives what the program calls of those that `Compiler.register` was given.
    """
    if not isinstance(functions, Mapping | None):
        raise KilnTypeError(f"functions must be a dict, not {type(functions).__name__}")
    registered = {
        checked_text(name, "a function's name"): _checked_function(name, function)
        for name, function in (functions or {}).items()
    }
    program = Program.__new__(Program)
    _core.Program.__init__(program, _checked_path(path), registered)
    return program


class Compiler:
    """Gathers modules and links them into one `Program`, with one compile of all device code.

    `target` is "cpu", "cuda" or "hip", or one with an architecture: "cpu:x86-64-v3", "hip:gfx942".
    A GPU target may list several: "cuda:sm_80,sm_90".
    """

    __module__ = "kiln"

    def __init__(self, target: str = "cpu") -> None:
        self._native = _core.Compiler(checked_text(target, "the target"))

    def __repr__(self) -> str:
        return f"<kiln.Compiler for {self._native.target}>"

    def add(self, module: _core.Module, target: str | None = None) -> None:
        """Adds the functions of `module`. With `target="cpu"`, a GPU program gets CPU functions."""
        if not isinstance(module, _core.Module):
            hint = "; make one with function.module(...)" if hasattr(module, "module") else ""
            raise KilnTypeError(f"add takes a kiln.Module, not {type(module).__name__}{hint}")
        if target is not None and not checked_text(target, "the target"):
            raise KilnValueError("unknown target ''")
        self._native.add(module, target or "")

    def register(self, name: str, function: _core.Function | int) -> None:
        """Lets modules call, as `name`, an earlier Program's function or the address of one in C.

        The new Program keeps the earlier one alive. An address must stay valid while it lives.
        """
        self._native.register(checked_text(name, "the name"), _checked_function(name, function))

    def link(self) -> Program:
        """Compiles all that was added. After a success, the compiler takes no more modules."""
        return Program(self._native)


def count_fallbacks(operations: Iterable[str]) -> None:
    """Notes nodes of a PyTorch graph that were compiled as calls to ATen."""
    with _fallback_lock():
        _fallback_ops.update(operations)


def stats() -> dict[str, Any]:
    """Totals for this process: links, device_compiles, kernels, cache_hits and fallback_ops."""
    return {**_core.stats(), "fallback_ops": dict(_fallback_ops)}


def synchronize() -> None:
    """Waits for every GPU that Kiln has used. Raises if a kernel met an index out of range."""
    _core.synchronize()
