"""Kiln's exceptions. Each is a `kiln.Error` and also the built-in one that a caller would catch."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class _Thread(threading.local):
    errors: list[Error] | None = None


_thread = _Thread()


class Error(Exception):
    """The base of every exception that Kiln raises."""

    __module__ = "kiln"


class _Noted(Error):
    """The errors that tracing can raise. See `noting_errors`."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if _thread.errors is not None:
            _thread.errors.append(self)


class KilnTypeError(_Noted, TypeError):
    """A wrong count, kind or element type, or something that Kiln cannot trace."""


class KilnOperandError(KilnTypeError):
    """A TypeError that the real array raises too, which the traced function may therefore catch."""


class KilnValueError(_Noted, ValueError):
    """A wrong size, device, name or other value."""


class KilnIndexError(_Noted, IndexError):
    """An index or axis out of range."""


class KilnAxisError(KilnValueError, KilnIndexError):
    """An axis out of range, which in NumPy is both a ValueError and an IndexError."""


class KilnOverflowError(KilnValueError, OverflowError):
    """A Python integer that does not fit its type."""


class KilnAttributeError(_Noted, AttributeError):
    """An attribute of NumPy's arrays that traced values lack."""


class KilnKeyError(Error, KeyError):
    """An unknown function."""

    def __str__(self) -> str:
        # KeyError shows the repr of its argument, which suits a key but not a sentence.
        return Exception.__str__(self)


class KilnOSError(Error, OSError):
    """A path that cannot be read or written."""


class KilnMemoryError(Error, MemoryError):
    """An allocation failed."""


class KilnBufferError(Error, BufferError):
    """An array cannot be exported as DLPack's consumer asks."""


class KilnRuntimeError(Error, RuntimeError):
    """A missing library, a failure of a device or its compiler, or a fault in Kiln."""


def is_refusal(error: BaseException) -> bool:
    """Whether it says that Kiln cannot trace something that real arrays can do."""
    return isinstance(error, KilnTypeError) and not isinstance(error, KilnOperandError)


@contextlib.contextmanager
def noting_errors() -> Iterator[list[Error]]:
    """Lists the errors that this thread makes, also those that somebody catches."""
    outer, errors = _thread.errors, list[Error]()
    _thread.errors = errors
    try:
        yield errors
    finally:
        _thread.errors = outer
        errors.clear()  # through their tracebacks they hold the list


@contextlib.contextmanager
def forgiving(kind: type[Error]) -> Iterator[None]:
    """As `contextlib.suppress`, and what it catches does not end the trace."""
    count = len(_thread.errors or ())
    try:
        yield
    except kind:
        del (_thread.errors or [])[count:]


@contextlib.contextmanager
def as_kiln_errors(doing: str) -> Iterator[None]:
    """Turns the complaints of a library about its arguments into Kiln's own."""
    try:
        yield
    except Error:
        raise
    except TypeError as error:
        raise KilnTypeError(f"{doing}: {error}") from error
    except OverflowError as error:
        raise KilnOverflowError(f"{doing}: {error}") from error
    except ValueError as error:
        raise KilnValueError(f"{doing}: {error}") from error
    except MemoryError as error:
        raise KilnMemoryError(f"{doing}: out of memory") from error
