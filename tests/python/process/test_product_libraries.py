"""How the libraries of matrix products are found, and what happens without them."""

import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import kiln
from tests.python.support.programs import ROOT, build_c, link, run

# It has 32-bit integers, prints its calls, and adds 0.5 to show who computed.
FAKE_BLAS = """
#include <stdio.h>
void dgemm_(void) {}
void sgemm_(const char* ta, const char* tb, const int* m, const int* n, const int* k,
            const float* alpha, const float* a, const int* lda, const float* b, const int* ldb,
            const float* beta, float* c, const int* ldc) {
  printf("sgemm %c%c %d %d %d\\n", *ta, *tb, *m, *n, *k);
  fflush(stdout);
  for (int j = 0; j < *n; ++j) {
    for (int i = 0; i < *m; ++i) {
      c[i + j * *ldc] = 0.5;
      for (int l = 0; l < *k; ++l) c[i + j * *ldc] += a[i + l * *lda] * b[l + j * *ldb];
    }
  }
}
"""

C_CALLER = """
#include <stdio.h>
#include "ops.h"

int main(void) {
  KilnContext context;
  KilnDevice cpu = {KILN_CPU, 0};
  kiln_context_init(&context, cpu);
  float x[32 * 32];
  for (int i = 0; i < 32 * 32; ++i) x[i] = 2;
  int64_t shape[] = {32, 32};
  KilnValue values[2] = {{KILN_VALUE_TENSOR}};
  KilnTensor tensor = {x, cpu, 2, {KILN_FLOAT, 32, 1}, shape};
  values[0].as.tensor = tensor;
  if (ops_f(&context, &values[0], 1, &values[1], 1)) return puts(kiln_last_error()) < 0;
  printf("%g\\n", ((float*)values[1].as.tensor.data)[17]);
  return 0;
}
"""

MULTIPLY = """
import sys, numpy as np, kiln
rows = 16 if sys.argv[1] == "cpu" else 32  # a GPU multiplies fewer without its library
x = kiln.asarray(np.full((rows, 16), 2, "float32"), device=sys.argv[1])
try:
    print(kiln.jit(lambda x: x @ x[:16])(x).numpy()[1, 1], kiln.stats()["cache_hits"])
except kiln.Error as error:
    print(error)
"""

FORKING = """
import os, threading, numpy as np, kiln
square, x, done = kiln.jit(lambda x: x @ x), np.full((300, 300), 2, "float32"), threading.Event()
square(x)
def work():
    while not done.is_set():
        square(x)
thread = threading.Thread(target=work)
thread.start()
for _ in range(5):
    if (child := os.fork()) == 0:
        os._exit(int((square(x) != 1200).any()))
    print(os.waitpid(child, 0)[1], end="")
done.set()
"""


def python(script, *arguments, **environment):
    return run(sys.executable, "-W", "ignore", "-c", script, *arguments, **environment)


def in_package(package, path):
    spec = importlib.util.find_spec(package)
    found = [Path(folder, path) for folder in (spec and spec.submodule_search_locations) or ()]
    return next(filter(Path.exists, found), None) or pytest.skip(f"needs {package}/{path}")


@pytest.fixture
def fake_blas(tmp_path):
    (tmp_path / "blas.c").write_text(FAKE_BLAS)
    run("cc", "-shared", "-fPIC", tmp_path / "blas.c", "-o", tmp_path / "libblas.so")
    return str(tmp_path / "libblas.so")


def test_a_cached_program_takes_the_library_of_each_process(fake_blas, tmp_path):
    cache = {"KILN_CACHE": "1", "KILN_CACHE_DIR": str(tmp_path / "cache")}
    assert python(MULTIPLY, "cpu", KILN_BLAS_LIBRARY="0", **cache) == "64.0 0\n"
    printed = python(MULTIPLY, "cpu", KILN_BLAS_LIBRARY=fake_blas, **cache)
    assert printed == "sgemm NN 16 16 16\n64.5 1\n"


def test_an_exported_object_runs_with_a_library_and_without(fake_blas, tmp_path):
    module = kiln.jit(lambda x: x @ x).module(kiln.Spec(("n", "n"), "float32"), name="f")
    link("cpu", module).export_object(tmp_path / "ops.o")
    (tmp_path / "main.c").write_text(C_CALLER)
    executable = build_c(tmp_path, tmp_path / "main.c", tmp_path / "ops.o")
    assert run(executable) == "128\n"
    assert run(executable, KILN_BLAS_LIBRARY=fake_blas) == "sgemm NN 32 32 32\n128.5\n"


def test_a_setting_is_final(device):
    setting = "KILN_BLAS_LIBRARY" if device == "cpu" else "KILN_CUBLASLT_LIBRARY"
    assert python(MULTIPLY, device, **{setting: "off"}) == "64.0 0\n"
    printed = python(MULTIPLY, device, **{setting: "libm.so.6"})
    assert f"{setting}=libm.so.6" in printed
    assert re.search("libm.so.6 lacks (sgemm|cublasLtCreate)", printed)


def test_doctor_names_each_devices_library(gpu):
    doctor = sys.executable, "-m", "kiln", "doctor"
    report = run(*doctor, KILN_CUBLASLT_LIBRARY="0")
    if np.__config__.CONFIG["Build Dependencies"]["blas"]["name"] == "scipy-openblas":
        assert re.search(r"BLAS +matrix products use /.*numpy.libs/libscipy_openblas", report)
    assert re.search("cuBLASLt +matrix products use generated kernels: turned off", report)


@pytest.mark.parametrize("library", ["NumPy's", "MKL"])
def test_a_fork_amid_products_hangs_neither_process(library):
    setting = str(in_package("torch", "lib/libtorch_cpu.so")) if library == "MKL" else ""
    threads = {"OPENBLAS_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "MKL_DYNAMIC": "false"}
    assert python(FORKING, KILN_BLAS_LIBRARY=setting, **threads) == "00000"


HEADER_CHECK = """
#include <cublasLt.h>
#include <type_traits>
#include "runtime/products/cublas_lt_api.h"
using namespace kiln::runtime::lt;

#define CHECK_CONSTANT(name, original, value) static_assert(name == original);
KILN_CUBLAS_LT_CONSTANTS(CHECK_CONSTANT)

template <typename... Theirs, typename... Ours>
constexpr bool Agree(cublasStatus_t (*)(Theirs...), int (*)(Ours...)) {
  return ((sizeof(Theirs) == sizeof(Ours) &&
           std::is_pointer_v<Theirs> == std::is_pointer_v<Ours>) && ...);
}
#define CHECK_CALL(member, symbol, ...) static_assert(Agree(&symbol, Api().member.function));
KILN_CUBLAS_LT_CALLS(CHECK_CALL)

using Result = cublasLtMatmulHeuristicResult_t;
static_assert(sizeof(Layout) >= sizeof(cublasLtMatrixLayoutOpaque_t));
static_assert(sizeof(Operation) >= sizeof(cublasLtMatmulDescOpaque_t));
static_assert(sizeof(Preference) >= sizeof(cublasLtMatmulPreferenceOpaque_t));
static_assert(sizeof(Heuristic) == sizeof(Result));
static_assert(offsetof(Heuristic, workspace_bytes) == offsetof(Result, workspaceSize));
static_assert(offsetof(Heuristic, status) == offsetof(Result, state));
"""


def test_the_declarations_are_nvidias(tmp_path):
    headers = in_package("nvidia", "cu13/include/cublasLt.h").parent
    compiler_headers = in_package("triton", "backends/nvidia/include/crt").parent
    (tmp_path / "check.cc").write_text(HEADER_CHECK)
    cccl = in_package("nvidia", "cu13/include/cccl")
    folders = [f"-I{x}" for x in (ROOT, ROOT / "include", headers, compiler_headers, cccl)]
    assert run("c++", "-std=c++20", "-fsyntax-only", "-w", *folders, tmp_path / "check.cc") == ""
