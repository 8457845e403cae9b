"""What a function's bytecode says about the variables that it reads."""

from __future__ import annotations

import dataclasses
import dis
import functools
import linecache
import sys
import sysconfig
import types
from collections.abc import Iterator, Sequence
from typing import Any

# Code whose state is taken to be constant, with the standard library. pytest puts calls of its own
# into every function that asserts.
_LIBRARIES = {"kiln", "numpy", "ml_dtypes", "scipy", "torch", "jax", "jaxlib", "cupy", "_pytest"}
_STANDARD_FOLDER = sysconfig.get_path("stdlib")

METADATA = frozenset({"shape", "dtype", "ndim", "size", "device", "itemsize"})

Place = tuple[types.CodeType, int]  # the offset of an instruction

_OPERATIONS = ("BINARY_OP", "BINARY_SUBSCR", "COMPARE_OP", "PRECALL", "CALL", "CALL_KW")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


@dataclasses.dataclass(frozen=True)
class Chain:
    """A variable and the attributes and constant subscripts that follow it: `config.sizes[0]`."""

    is_global: bool
    name: str
    steps: tuple[tuple[bool, Any], ...]  # (whether it is an attribute, its name or the subscript)
    # The offsets of the operator or call that takes the value, if that runs at most once a call.
    consumer: range = range(0)
    is_called: bool = False  # it, or something that is reached from it
    is_counted: bool = False  # only read to be stored again, as in `calls += 1`

    def reads_only_metadata(self) -> bool:
        return bool(self.steps) and self.steps[0][0] and self.steps[0][1] in METADATA


@dataclasses.dataclass(frozen=True)
class Scan:
    """Of a function and those inside it."""

    chains: tuple[Chain, ...]
    names: frozenset[str]  # of globals and attributes, and strings that getattr may be given
    assigned_cells: frozenset[str]
    assigns_globals: bool
    imports: frozenset[str]  # the modules, with a dot for each level of a relative import

    def keeps(self, chain: Chain) -> bool:
        """Whether a copy of the function may be given a copy of the chain's variable."""
        return not (self.assigns_globals if chain.is_global else chain.name in self.assigned_cells)


def _consumer(instructions: Sequence[dis.Instruction], start: int, loops: list[range]) -> range:
    """Follows the value that is on top of the stack before the instruction `start`."""
    above = 0
    for index in range(start, len(instructions) - 1):
        instruction = instructions[index]
        if instruction.opcode in _JUMPS or instruction.opname in ("COPY", "SWAP"):
            break
        above += dis.stack_effect(instruction.opcode, instruction.arg)
        if above > 0 or instruction.opname in ("KW_NAMES", "NOP"):
            continue
        if instruction.opname in _OPERATIONS and not any(instruction.offset in s for s in loops):
            after = index + (2 if instruction.opname == "PRECALL" else 1)
            return range(instruction.offset, instructions[after].offset)
        break
    return range(0)


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    at = instruction.positions
    return None if at is None or at.col_offset is None else (at.lineno, at.col_offset)


def _counts(instructions: Sequence[dis.Instruction], start: int, name: object) -> bool:
    """Whether the instructions from `start` only apply an operator and store into `name`."""
    following = [i for i in instructions[start + 1 : start + 4] if "LOAD_" not in i.opname]
    if len(following) < 2 or following[0].opname != "BINARY_OP":
        return False
    return "STORE_" in following[1].opname and following[1].argval == name


def _chains(instructions: Sequence[dis.Instruction]) -> Iterator[Chain]:
    loops = [range(i.argval, i.offset) for i in instructions if "BACKWARD" in i.opname]
    # In the source, a call starts where its function does.
    calls = {_start(i) for i in instructions if i.opname in _CALLS} - {None}
    for index, instruction in enumerate(instructions):
        opname, names = instruction.opname, instruction.argval
        if opname not in ("LOAD_GLOBAL", "LOAD_DEREF") and "LOAD_FAST" not in opname:
            continue
        *earlier, name = names if isinstance(names, tuple) else (names,)  # two in one instruction
        yield from (Chain(False, other, ()) for other in earlier)
        steps: list[tuple[bool, Any]] = []
        while index + 2 < len(instructions):
            step, after = instructions[index + 1 : index + 3]
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                steps.append((True, step.argval))
                index += 1
            elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and (
                after.opname == "BINARY_SUBSCR" or after.argrepr == "[]"
            ):
                steps.append((False, step.argval))
                index += 2
            else:
                break
        consumer = _consumer(instructions, index + 1, loops)
        is_called = _start(instruction) in calls
        is_counted = _counts(instructions, index + 1, steps[-1][1] if steps else name)
        yield Chain(opname == "LOAD_GLOBAL", name, tuple(steps), consumer, is_called, is_counted)


@functools.lru_cache(maxsize=1024)
def scan(code: types.CodeType) -> Scan:
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    chains, names = list(_chains(instructions)), set(code.co_names)
    stores = [i for i in instructions if i.opname.startswith(("STORE_", "DELETE_"))]
    cells = {store.argval for store in stores if store.opname.endswith("_DEREF")}
    assigns_globals = any(store.opname.endswith("_GLOBAL") for store in stores)
    imports = {
        "." * instructions[index - 2].argval + instruction.argval
        for index, instruction in enumerate(instructions)
        if instruction.opname == "IMPORT_NAME"
    }
    for constant in code.co_consts:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, types.CodeType):
            inner = scan(constant)
            chains += [
                dataclasses.replace(chain, consumer=range(0))
                for chain in inner.chains
                if chain.is_global or chain.name in constant.co_freevars
            ]
            names |= inner.names
            cells |= inner.assigned_cells
            assigns_globals |= inner.assigns_globals
            imports |= inner.imports
    return Scan(
        tuple(chains), frozenset(names), frozenset(cells), assigns_globals, frozenset(imports)
    )


def is_library(module_name: object) -> bool:
    if not isinstance(module_name, str):
        return False
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        path = getattr(sys.modules.get(package), "__file__", None)
        return path is None or path.startswith(_STANDARD_FOLDER)
    return package in _LIBRARIES


def source_line(path: str, line: int) -> str:
    """As a line to end a message with."""
    source = linecache.getline(path, line).strip()
    return f"\n  at {path}:{line}" + (f": {source}" if source else "")


def line_of(place: Place) -> str:
    code, offset = place
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return "" if line is None else source_line(code.co_filename, line)


def users_place() -> Place:
    """The user's instruction that is running."""
    frame = sys._getframe()
    while frame.f_back is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti
