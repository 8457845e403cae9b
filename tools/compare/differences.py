"""Compares two folders of generated code, whatever the names of kernels, values and labels."""

import difflib
import itertools
import re
from collections.abc import Callable
from pathlib import Path

# How a file starts that holds an error in place of code.
FAILURE = "failed: "
SHOWN_LINES = 60

# Strings come first, so that nothing inside one is taken for a comment or a name.
_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\\n]|\\.)*")
    |(?P<comment>[ ]*//.*|^;.*|[ ]+;[ ]preds[ ]=.*)
    |(?P<function>^(?:define|KILN_KERNEL|KILN_CLUSTER_KERNEL)\b)
    |(?P<kernel>\bkiln_k\d+_\w+?(?=(?:_ptr)?\b))
    |(?P<label>^[\w.]+(?=:[ ]*(?:;|$)))
    |(?P<local>(?<=%)[\w.]+|\bv\d+(?=\b|_))""",
    re.MULTILINE | re.VERBOSE,
)
# As a stub's table holds it, for profilers.
_PADDED_NAME = re.compile(r"kiln_k\d+_\w+(?:\\00)+")


def renamed(code: str, spell: Callable[[int], str] = str) -> list[str]:
    """Its lines without comments, where each name is numbered in the order of first use."""
    kernels: dict[str, int] = {}
    local_names: dict[str, int] = {}

    def replace(token: re.Match[str]) -> str:
        match token.lastgroup:
            case "string":
                return _PADDED_NAME.sub("kernel", token[0])
            case "comment":
                return ""
            case "kernel":
                return "kernel" + spell(kernels.setdefault(token[0], len(kernels)))
            case "label" | "local":
                return "v" + spell(local_names.setdefault(token[0], len(local_names)))
            case "function":
                local_names.clear()
        return token[0]

    return [line for line in _TOKEN.sub(replace, code).splitlines() if line]


def hunks(old: str, new: str) -> list[str]:
    """One new value renumbers all later ones, so numbers are shown only if nothing else differs."""
    sides = [renamed(code, lambda _: "") for code in (old, new)]
    if sides[0] == sides[1]:
        sides = [renamed(old), renamed(new)]
    # A stub's table, which has the shapes of its launches, is one long line.
    before, after = (re.findall(r".{1,160}", "\n".join(side)) for side in sides)
    lines = difflib.unified_diff(before, after, lineterm="", n=2)
    return list(itertools.islice(lines, 2, 2 + SHOWN_LINES))


def compare(old: Path, new: Path, only: re.Pattern[str], shown: int) -> bool:
    """Prints the differences. True if there was something to compare, and it is all the same."""
    found = {str(path.relative_to(side)) for side in (old, new) for path in side.rglob("*.txt")}
    names = sorted(filter(only.search, found))
    differing = 0
    for name in names:
        if missing := [side for side in (old, new) if not (side / name).exists()]:
            print(f"{name} is missing from {missing[0]}")
            differing += 1
            continue
        before, after = (old / name).read_text(), (new / name).read_text()
        if after.startswith(FAILURE):
            print(name, after, end="")
        elif before == after or renamed(before) == renamed(after):
            continue
        else:
            print(f"{name} differs", *(hunks(before, after) if differing < shown else ()), sep="\n")
        differing += 1
    print(f"{differing} of {len(names)} files differ")
    return bool(names) and differing == 0
