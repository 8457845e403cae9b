"""What later releases must keep is what public_surface.txt lists, and the manual describes it.

Run this file to write the list again.
"""

import functools
import inspect
import re
from pathlib import Path

import pytest

import kiln
from kiln import _cli
from tests.python.support.programs import PACKAGE, ROOT, VECTOR, link, run, scaling

PINNED = Path(__file__).with_name("public_surface.txt")
LIBRARY = ROOT / "build/dev/api/libkiln.so"


def declaration(name, value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # no function, or a native one
        return name
    if list(map(str, parameters)) == ["*args", "**kwargs"]:  # a native one, from Python 3.13
        return name
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def members(name, owner):
    public = [member for member in dir(owner) if not member.startswith("_")]
    return [declaration(f"{name}.{member}", getattr(owner, member)) for member in public]


def python_names():
    program = link("cpu", scaling(2))
    objects = {
        "kiln": kiln,
        "kiln.gpu": kiln.gpu,
        "kiln.random": kiln.random,
        "jit function": kiln.jit(abs),
        "Spec": VECTOR,
        "Module": scaling(2),
        "Compiler": kiln.Compiler(),
        "Program": program,
        "program[name]": program["f"],
        "array": kiln.asarray(1),
        "dtype": kiln.float32,
        "finfo": kiln.finfo(float),
        "iinfo": kiln.iinfo(int),
        "Kernel": kiln.gpu.Kernel("", "k"),
        "Communicator": kiln.gpu.Communicator,
    }
    lines = [line for name, owner in objects.items() for line in members(name, owner)]
    lines += [f"Program.stats: {key}" for key in program.stats]
    return lines + [f"kiln.stats(): {key}" for key in kiln.stats()]


def command_lines(parser=None):
    parser, lines = parser or _cli._parser(), []
    for action in parser._actions:
        if isinstance(action.choices, dict):
            lines += [line for sub in action.choices.values() for line in command_lines(sub)]
        else:
            lines += [f"{parser.prog} {word}" for word in action.choices or action.option_strings]
    return [line for line in lines if not line.endswith(" -h")]


def torch_options():
    source = (PACKAGE / "_torch/options.py").read_text()
    tables = re.findall(r"^_(OPTION|MODE)S = \((.*?)\)", source, re.MULTILINE | re.DOTALL)
    return [f"{kind.lower()} {n}" for kind, names in tables for n in re.findall(r'"(.*?)"', names)]


def settings():
    return sorted(re.findall(r'"(KILN_\w+)"', (ROOT / "runtime/support/settings.cc").read_text()))


def headers():
    return sorted(f"kiln/{header.name}" for header in (ROOT / "include/kiln").iterdir())


def c_declarations():
    lines = []
    for name in ("abi.h", "gpu.h"):
        code = (ROOT / "include/kiln" / name).read_text()
        code = re.sub(r"#ifdef __cplusplus.*?#endif|/\*.*?\*/", "", code, flags=re.DOTALL)
        lines += re.findall(r"#define \w+ \w+", code)
        code = " ".join(re.sub(r"#.*", "", code).split())
        lines += re.split(r"(?<=;) (?=typedef|enum|struct|\w[\w *]* kiln_)", code)
    return lines


def symbols(*arguments):
    listed = run("nm", "--defined-only", "--demangle", "--format=just-symbols", *arguments)
    names = {re.sub(r"\[abi:\w+\]|(?<!operator)\(.*", "", line) for line in listed.splitlines()}
    return sorted(name for name in names if name and not name.endswith(":"))


def library_symbols():
    if not LIBRARY.exists():
        pytest.skip("needs the C++ library: ./dev build kiln")
    return symbols("--dynamic", LIBRARY)


SECTIONS = {
    "Python": python_names,
    "command": command_lines,
    "torch.compile": torch_options,
    "settings": settings,
    "headers": headers,
    "C": c_declarations,
    "libkiln.so": library_symbols,
    "libkiln_runtime.a": lambda: symbols("--extern-only", PACKAGE / "lib/libkiln_runtime.a"),
}


@functools.cache
def pinned():
    parts = re.split(r"^\[(.*)\]\n", PINNED.read_text(), flags=re.MULTILINE)
    return {
        name: text.strip().splitlines() for name, text in zip(parts[1::2], parts[2::2], strict=True)
    }


@pytest.mark.parametrize("section", SECTIONS)
def test_nothing_comes_or_goes_unnoticed(section):
    assert SECTIONS[section]() == pinned()[section]


def test_the_manual_names_it_all():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", " ".join(map(Path.read_text, pages)), re.S))
    known = {*re.findall(r"[\w-]+", code), *re.findall(r"kiln/\w+\.h", code), "--help"}
    names = [line.split()[-1] for each in ("command", "headers") for line in pinned()[each]]
    names += [line.split()[-1] for line in pinned()["torch.compile"] if line.startswith("option")]
    for line in pinned()["Python"]:
        if not line.startswith(("finfo.", "iinfo.")):  # these have the Array API's fields
            names.append(re.search(r"(\w+)(\(.*\))?$", line)[1])
    # The functions of the language have the Array API's arguments.
    own = [line for line in pinned()["Python"] if not is_of_the_language(line)]
    names += [keyword for line in own for keyword in re.findall(r"(\w+)=", line.split("/")[-1])]
    assert sorted(set(names) - known) == []


def is_of_the_language(line):
    return line.partition("(")[0].removeprefix("kiln.") in kiln._namespace.__all__


def test_the_table_of_settings_has_each_and_no_other():
    rows = re.findall(r"^\| (`KILN_.*?) \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"KILN_\w+", " ".join(rows))) == settings()


def test_star_imports_give_the_public_names():
    for module in (kiln, kiln.gpu, kiln.random):
        assert sorted(module.__all__) == [name for name in dir(module) if not name.startswith("_")]


if __name__ == "__main__":
    texts = ["\n".join([f"[{name}]", *lines(), ""]) for name, lines in SECTIONS.items()]
    PINNED.write_text("\n".join(texts))
