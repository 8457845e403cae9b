"""Exported objects, in C programs that have only the runtime library."""

import os
import sys

import pytest

import kiln
from tests.python.support.programs import ROOT, VECTOR, apply, build_c, link, run, scaling

TWO_OBJECTS = """
#include <stdio.h>
#include "first.h"
#include "second.h"

int main(void) {
  KilnContext context;
  KilnDevice cpu = {KILN_CPU, 0};
  kiln_context_init(&context, cpu);
  float x[] = {1, 2, 3};
  int64_t size = 3;
  KilnValue values[3] = {{KILN_VALUE_TENSOR}};
  KilnTensor tensor = {x, cpu, 1, {KILN_FLOAT, 32, 1}, &size};
  values[0].as.tensor = tensor;
  if (first_main(&context, &values[0], 1, &values[1], 1)) return 1;
  if (other_main(&context, &values[1], 1, &values[2], 1)) return 2;
  printf("%g\\n", ((float*)values[2].as.tensor.data)[2]);
  if (other_main(&context, values, 2, &values[2], 1) != KILN_TYPE_ERROR) return 3;
  puts(kiln_last_error());
  return 0;
}
"""


def global_symbols(path, which):
    return run("nm", "--extern-only", which, "--format=just-symbols", path).split()


@pytest.mark.parametrize(("compiler", "source"), [("cc", "main.c"), ("c++", "main.cc")])
def test_two_objects_link_into_one_program(tmp_path, compiler, source):
    link("cpu", scaling(2, "main")).export_object(tmp_path / "first.o")
    link("cpu", scaling(5, "main")).export_object(tmp_path / "second.o", prefix="other")
    (tmp_path / source).write_text(TWO_OBJECTS)
    inputs = [tmp_path / name for name in (source, "first.o", "second.o")]
    printed = run(build_c(tmp_path, *inputs, compiler=compiler))
    assert printed == "30\nmain: it takes 1 argument, but the call has 2\n"


TYPED = """
#include <kiln/gpu.h>
#include <stdio.h>
#include "ops.h"
#include "other.h"

int main(void) {
  KilnContext context;
  KilnDevice cpu = {KILN_CPU, 0};
  kiln_context_init(&context, cpu);
  float state[] = {1, 2, 3}, joined[4], doubled[3];
  const int8_t x[3][2] = {{1, 2}, {3, 4}, {5, 6}};
  int64_t count = 0;
  KilnValue unknown;
  if (ops_step_typed_(&context, state, x[0], 0.5, 3, joined, &count)) return 1;
  if (other_f_typed(&context, state, 3, doubled)) return 2;
  if (ops_ask_typed(&context, state, 3, &unknown)) return 3;
  printf("%g %g %g %d %d\\n", joined[0], joined[3], doubled[2], (int)count,
         (int)unknown.as.tensor.shape[0]);
  context.free(&context, &unknown);
  if (kiln_gpu_copy_to_host(&context, NULL, state, 4) != KILN_VALUE_ERROR) return 4;
  return other_f_typed(&context, state, -1, doubled) == KILN_OK;
}
"""


@pytest.mark.parametrize(("compiler", "source"), [("cc", "main.c"), ("c++", "main.cc")])
def test_typed_wrappers(tmp_path, compiler, source):
    def step(context, int, rate):  # names that C has other uses for
        context += rate
        table = kiln.asarray(list(range(40)), dtype="float32")
        return kiln.concat([table[int[:, 1]], context[::2]])[1:], int.shape[0] // 2

    specs = VECTOR, kiln.Spec(("n", 2), "int8"), float
    ask = kiln.jit(lambda x: kiln.call("step_typed", x, returns=kiln.Spec(("m",), "float32")))
    modules = (
        kiln.jit(step).module(*specs),
        scaling(1, "step_typed"),
        ask.module(VECTOR, name="ask"),
    )
    link("cpu", *modules).export_object(tmp_path / "ops.o")
    link("cpu", scaling(2)).export_object(tmp_path / "other.o")
    (tmp_path / source).write_text(TYPED)
    inputs = [tmp_path / name for name in (source, "ops.o", "other.o")]
    executable = build_c(
        tmp_path, *inputs, "-Wextra", "-pedantic", "-Wcast-qual", compiler=compiler
    )
    assert run(executable) == "4 3.5 7 1 3\n"


def test_the_c_example(tmp_path, device):
    example = ROOT / "examples" / "exported"
    exported = tmp_path / "ops.o"
    run(sys.executable, "-m", "kiln", "compile", example / "ops.kir", "-t", device, "-o", exported)
    assert global_symbols(exported, "--defined-only") == ["ops_softmax"]
    flags = [] if device == "cpu" else ["-DON_GPU"]
    executable = build_c(tmp_path, example / "main.c", exported, *flags)
    assert "is right" in run(executable, KILN_NVRTC_LIBRARY="/nowhere")
    for library in ("LLVM", "stdc++", "absl", "python"):
        assert library not in run("readelf", "--dynamic", executable)


def test_the_runtime_library_shows_only_its_c_functions():
    library = os.path.join(kiln.__path__[0], "lib", "libkiln_runtime.a")
    assert all(name.startswith("kiln_") for name in global_symbols(library, "--defined-only"))


def test_a_real_device_binary_is_inside(real_nvrtc, tmp_path):
    program = link("cuda:sm_90", scaling(2))
    program.dump(tmp_path)
    program.export_object(tmp_path / "3d-ops.o")
    assert (tmp_path / "device.cubin").read_bytes() in (tmp_path / "3d-ops.o").read_bytes()
    assert global_symbols(tmp_path / "3d-ops.o", "--defined-only") == ["program_3d_ops_f"]
    needed = global_symbols(tmp_path / "3d-ops.o", "--undefined-only")
    assert all(name.startswith("kiln_stub_") for name in needed)


@pytest.mark.parametrize(
    ("name", "prefix", "message"),
    [
        ("größe", "ops", "only ASCII letters"),
        ('a"b', "ops", "only ASCII letters"),
        ("alloc", "aligned", "as aligned_alloc"),
        ("stub_enter", "kiln", "as kiln_stub_enter"),
        ("f", "1st", "not a C identifier"),
        ("f", "a b", "not a C identifier"),
    ],
)
def test_names_that_c_cannot_have_are_refused(tmp_path, name, prefix, message):
    program = link("cpu", scaling(2, name))
    with pytest.raises(kiln.Error, match=message):
        program.export_object(tmp_path / "ops.o", prefix=prefix)
    assert not list(tmp_path.iterdir())
    assert apply(program[name]) == [2, 4, 6]


def test_a_function_may_have_the_name_of_a_local_symbol(tmp_path):
    link("cpu", scaling(2)).dump(tmp_path)
    kernel = (tmp_path / "kernels.txt").read_text().split()[0]
    link("cpu", scaling(2, kernel.removeprefix("kiln_"))).export_object(tmp_path / "kiln.o")
    assert global_symbols(tmp_path / "kiln.o", "--defined-only") == [kernel]


def test_unwritable_paths_are_refused_and_nothing_is_lost(tmp_path):
    program = link("cpu", scaling(2))
    (tmp_path / "ops.o").write_text("earlier")
    (tmp_path / "ops.h").mkdir()
    os.mkfifo(tmp_path / "pipe.o")
    for path, reason in [
        ("ops.o", "it is a directory"),
        ("pipe.o", "not a regular file"),
        ("missing/ops.o", "No such file"),
        ("header.h", "the name of its header"),
    ]:
        with pytest.raises(kiln.Error, match=reason):
            program.export_object(tmp_path / path)
    assert (tmp_path / "ops.o").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ops.h", "ops.o", "pipe.o"]


@pytest.mark.parametrize("method", ["export_object", "save"])
def test_a_write_that_fails_half_way_leaves_the_earlier_file(tmp_path, method):
    (tmp_path / "ops.o").write_text("earlier")
    code = f"""
import resource
from tests.python.support.programs import *
program = link("cpu", scaling(2))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
program.{method}("ops.o")
"""
    assert "File too large" in run(sys.executable, "-c", code, status=1, cwd=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_writing_through_a_link_keeps_it_and_the_mode(tmp_path):
    (tmp_path / "real.o").touch(mode=0o600)
    (tmp_path / "ops.o").symlink_to("real.o")
    link("cpu", scaling(2)).export_object(tmp_path / "ops.o")
    assert (tmp_path / "ops.o").is_symlink()
    assert (tmp_path / "real.o").read_bytes().startswith(b"\x7fELF")
    assert (tmp_path / "real.o").stat().st_mode & 0o777 == 0o600
