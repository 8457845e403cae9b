"""The comparison behind `./dev compare` sees changes in code, and none in names."""

import os
import re
import shutil
import sys

import pytest

from tests.python.support.programs import PACKAGE, run

COMPARE = sys.executable, "-m", "tools.compare"
CPU, GPU = (f"rows/sum.float32_9000x300.fixed.{arch}.txt" for arch in ("x86-64-v3", "sm_90"))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    run(*COMPARE, "write", folder, "--only", f"{CPU}|{GPU}")
    return folder


@pytest.fixture
def compare_edited(written, tmp_path):
    def compare(name, pattern, replacement, status, count=0):
        edited, edits = re.subn(pattern, replacement, (written / name).read_text(), count=count)
        assert edits > 0
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(edited)
        return run(*COMPARE, "diff", written, tmp_path, "--only", name, status=status)

    return compare


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        (CPU, "kiln_k0_row_sum", "kiln_k7_total"),
        (CPU, r"\bleave\b", "exit"),
        (CPU, "%begin", "%first"),
        (GPU, "kiln_k0_row_sum", "kiln_k7_total"),
        (GPU, r"(?<!\.)\bv(\d)", r"v9\1"),
        (GPU, "// row", "// line"),
    ],
)
def test_names_are_ignored(compare_edited, name, pattern, replacement):
    assert compare_edited(name, pattern, replacement, status=0) == "0 of 1 files differ\n"


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "shown"),
    [
        (CPU, "fadd", "fsub", "fsub"),
        (CPU, r", %end", ", %begin", "\n+"),
        (GPU, r"\* 300", "* 301", "* 301"),
        (GPU, r"v1 >>", "v0 >>", "v0 >>"),
        (GPU, r'c"\\0\d', r'c"\\7F', r'c"\7F'),
        (GPU, r"(?s)\A.*", "failed: no memory\n", "no memory"),
    ],
    ids=["operation", "operand", "constant", "GPU operand", "table", "failure"],
)
def test_a_change_is_shown(compare_edited, name, pattern, replacement, shown):
    assert shown in compare_edited(name, pattern, replacement, status=1, count=1)


def test_another_checkout_is_the_one_that_compiles(written, tmp_path):
    other = tmp_path / "kiln"
    shutil.copytree(PACKAGE, other, copy_function=os.symlink, ignore=lambda *_: ["__pycache__"])
    for libraries in PACKAGE.parent.glob("*.libs"):  # those that a wheel brings
        (tmp_path / libraries.name).symlink_to(libraries)
    (other / "altered.py").write_text("import kiln\ndel kiln.Compiler\n")
    (other / "__init__.py").unlink()
    (other / "__init__.py").write_text(
        (PACKAGE / "__init__.py").read_text() + "import kiln.altered"
    )
    run(*COMPARE, "write", tmp_path / "code", "--only", GPU, "--package", other)
    printed = run(*COMPARE, "diff", written, tmp_path / "code", "--only", GPU, status=1)
    assert "has no attribute 'Compiler'" in printed


def test_missing_code_is_no_agreement(written, tmp_path):
    assert f"{CPU} is missing" in run(*COMPARE, "diff", written, tmp_path, status=1)
    assert "of 0 files" in run(*COMPARE, "diff", written, written, "--only", "nothing", status=1)
