"""The package's modules import each other in the order of docs/architecture.md, and openly."""

import ast
import functools
import graphlib
import re

import pytest

from tests.python.support.programs import ROOT

SOURCES = ROOT / "python"

# A module belongs to the longest of these that it is in, and may import only from that room and
# those before it. Any may import the extension, which imports nothing.
ROOMS = (
    "kiln._errors",
    "kiln._base",
    "kiln._language.dtypes",
    "kiln._language.core",
    "kiln._language.ops",
    "kiln._language.numpy",
    "kiln._language.dialects",
    "kiln._language",
    "kiln._array",
    "kiln._hooks",
    "kiln._jit.tracing",
    "kiln._jit.stand_ins",
    "kiln._jit.state",
    "kiln._jit",
    "kiln._namespace",
    "kiln.gpu",
    "kiln.random",
    "kiln._torch.as_is",
    "kiln._torch.options",
    "kiln._torch.fx",
    "kiln._torch.rules",
    "kiln._torch.passes",
    "kiln._torch.translate",
    "kiln._torch.run",
    "kiln._torch.autograd",
    "kiln._torch.tracing",
    "kiln._torch.cache",
    "kiln._torch.jit",
    "kiln._torch.export",
    "kiln._torch",
    "kiln",
)


@functools.cache
def modules():
    def name_of(path):
        parts = path.relative_to(SOURCES).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    return {name_of(path): ast.parse(path.read_text()) for path in SOURCES.glob("kiln/**/*.py")}


def imported_names(tree):
    """Also those in functions, and those that are only for type checkers."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def longest_prefix(name, prefixes):
    return max((each for each in prefixes if f"{name}.".startswith(f"{each}.")), key=len)


@functools.cache
def imports():
    return {
        module: {
            longest_prefix(name, modules())
            for name in imported_names(tree)
            if re.match(r"kiln\b(?!\._core\b)", name)
        }
        for module, tree in modules().items()
    }


def test_no_module_imports_from_a_later_room():
    def rank(module):
        return ROOMS.index(longest_prefix(module, ROOMS))

    pairs = [(module, target) for module, targets in imports().items() for target in targets]
    assert len(pairs) > len(modules())
    assert [(module, target) for module, target in pairs if rank(target) > rank(module)] == []


def test_no_modules_form_a_circle():
    try:
        graphlib.TopologicalSorter(imports()).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def test_nothing_is_imported_by_a_string():
    by_string = re.compile(r"\b(import_module|__import__\(|pkgutil|runpy)")
    assert [name for name, tree in modules().items() if by_string.search(ast.unparse(tree))] == []


def test_the_extension_imports_nothing():
    sources = [*ROOT.glob("pybind/**/*.cc"), *ROOT.glob("pybind/**/*.h")]
    imports = re.compile(r"\bimport_\(|PyImport_Import")
    assert sources and [path.name for path in sources if imports.search(path.read_text())] == []
