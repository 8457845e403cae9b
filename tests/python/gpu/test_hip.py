"""AMD GPUs and lists of architectures: what the real hipRTC makes, and the simulator's devices."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import kiln
from benchmarks.workloads import WORKLOADS
from tests.python.support.programs import apply, link, llvm_tool, run, scaling

WAVES = {"gfx90a": 64, "gfx942": 64, "gfx1100": 32, "gfx1201": 32}
DTYPES = ["bool", "float16", "bfloat16", "float32", "float64"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SCALAR_BYTES = {"bool": 1, "float": 4, "double": 8}
SCALAR_BYTES |= {f"{sign}{bits}": bits // 8 for sign in "iu" for bits in (8, 16, 32, 64)}


def kernels_in(binary):
    """The metadata of each kernel of a code object, as text, by name."""
    notes = run(llvm_tool("llvm-readelf"), "--notes", binary)
    parts = re.split(r"\n  - (?=\.)", notes)[1:]
    return {re.search(r"\n    \.name: +(\w+)", part)[1]: part for part in parts}


def field(kernel, name):
    return int(re.search(rf"\.{name}: +(\d+)", kernel)[1])


def check_code_object(program, folder, arch):
    """The launcher hands over one address for each parameter of the source, to at most 8 bytes."""
    program.dump(folder)
    kernels = kernels_in(folder / "device.hsaco")
    source = (folder / "device.hip").read_text()
    declared = re.findall(r"\nKILN_KERNEL\((\w+), (\d+), \d+,\s*([^)]*)\)", source)
    assert len(declared) == len(kernels) == program.stats["kernels"]
    for name, threads, parameters in declared:
        expected, offset = [], 0
        for parameter in parameters.split(", "):
            size = 8 if "*" in parameter else SCALAR_BYTES[parameter.split()[0]]
            offset += -offset % size
            expected.append((offset, size, "global_buffer" if "*" in parameter else "by_value"))
            offset += size
        found = re.findall(r"offset: +(\d+)\s+.size: +(\d+)\s+.value_kind: +(\w+)", kernels[name])
        assert [(int(o), int(s), kind) for o, s, kind in found if "hidden" not in kind] == expected
        assert field(kernels[name], "wavefront_size") == WAVES[arch]
        assert field(kernels[name], "max_flat_workgroup_size") == int(threads)
    return kernels


def every_template(a, b, c, d, e):
    return a * a, b.max(-1), c.sum(0, dtype=c.dtype), kiln.maximum(d, e.T)


def exact(module):
    """With only the kernels for the expected layouts, as `kiln.jit` links them."""
    return kiln.Module.parse(re.sub(r'(?m)^(function ".*") \{', r"\1 exact_layouts {", str(module)))


@pytest.mark.parametrize("arch", WAVES)
def test_every_template_and_element_type_compiles(real_hiprtc, arch, tmp_path):
    shapes = [(4096,), (2000, 1024), (16, 65536), (256, 128), (128, 256)]
    modules = [
        exact(kiln.jit(every_template).module(*(kiln.Spec(s, dtype) for s in shapes), name=dtype))
        for dtype in DTYPES
    ]
    general = kiln.jit(lambda x, i, s: (kiln.tanh(x[i] * s) // 3, np.sin(x.astype("f8")) ** 1.5))
    specs = kiln.Spec(("n",), "float32"), kiln.Spec(("m",), "int32"), float
    program = link(f"hip:{arch}", *modules, general.module(*specs, name="general"))
    assert program.stats["device_compiles"] == 1
    check_code_object(program, tmp_path, arch)
    templates = re.findall(r"(?:template:|beside) (\w+)", (tmp_path / "kernels.txt").read_text())
    for template in ("pointwise", "row", "column", "transpose"):
        assert templates.count(template) >= len(DTYPES), template


@pytest.mark.parametrize("arch", WAVES)
def test_the_workloads_do_not_spill(real_hiprtc, arch, tmp_path):
    modules = []
    for name, workload in WORKLOADS.items():
        specs = [kiln.Spec(s.shape, s.dtype or "bfloat16") for s in workload.inputs()]
        modules.append(exact(kiln.jit(workload.function).module(*specs, name=name)))
    assert len(modules) == 16
    for name, kernel in check_code_object(link(f"hip:{arch}", *modules), tmp_path, arch).items():
        spills = ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")
        assert [field(kernel, spill) for spill in spills] == [0, 0, 0], name


def test_the_special_functions_compile(real_hiprtc, tmp_path):
    names = ("erfc", "erfcx", "erfinv", "ndtri", "lgamma", "digamma", "i0", "i1e")
    each = kiln.jit(lambda *both: [getattr(kiln, name)(x) for name in names for x in both])
    module = each.module(kiln.Spec((2,), "float32"), kiln.Spec((2,), "float64"), name="f")
    assert check_code_object(link("hip:gfx942", exact(module)), tmp_path, "gfx942")


def test_accesses_are_wide_and_nothing_is_contracted(real_hiprtc, tmp_path):
    specs = [kiln.Spec((1 << 20,), "float32")] * 3
    link("hip:gfx942", exact(kiln.jit(lambda a, b, c: a * b + c).module(*specs))).dump(tmp_path)
    code = run(llvm_tool("llvm-objdump"), "--disassemble", tmp_path / "device.hsaco")
    assert set(re.findall(r"global_\w+", code)) == {"global_load_dwordx4", "global_store_dwordx4"}
    assert "mul_f32" in code and not re.search(r"v_\w*(fma|mac|mad)\w*_f32", code)


def test_a_list_has_a_code_object_for_each(real_hiprtc, tmp_path):
    program = link("hip:gfx1100,gfx90a,gfx1100", scaling(2))
    assert "hip:gfx90a,gfx1100" in repr(program) and program.stats["device_compiles"] == 2
    program.dump(tmp_path)
    for arch in ("gfx90a", "gfx1100"):
        for kernel in kernels_in(tmp_path / f"device.{arch}.hsaco").values():
            assert field(kernel, "wavefront_size") == WAVES[arch]


@pytest.mark.parametrize("target", ["hip:gfx9ff", "hip:gfx942,gfx1999"])
def test_a_name_that_hiprtc_does_not_know_is_an_error(real_hiprtc, target):
    with pytest.raises(ValueError, match=r"does not know gfx(9ff|1999); it compiles for .*gfx942"):
        link(target, scaling(2))


def test_an_unwritable_temporary_folder_is_named(real_hiprtc, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/nonexistent/folder")
    with pytest.raises(kiln.Error, match="TMPDIR"):
        link("hip:gfx942", scaling(2))


@pytest.mark.parametrize(
    "target", ["hip:", "hip:gfx", "hip:GFX942", "hip:gfx0942", "hip:gfx942,", "hip:gfx942,sm_90"]
)
def test_malformed_targets(target):
    with pytest.raises(ValueError, match="unknown target"):
        kiln.Compiler(target)


def test_the_real_runtime_has_every_entry_point_and_says_that_there_is_no_gpu(real_hiprtc):
    if Path("/dev/kfd").exists():
        pytest.skip("this machine may have an AMD GPU")
    # conda's HIP needs a newer C++ library than the system's, which the process would load first.
    newer = Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "lib/libstdc++.so.6"
    settings = {"KILN_HIP_LIBRARY": "", "LD_PRELOAD": str(newer) if newer.exists() else ""}
    printed = run(sys.executable, "-c", "import kiln; kiln.Compiler('hip')", status=1, **settings)
    # A library that lacks an entry point is refused before it is started.
    assert re.search(r"libamdhip64\S*\) finds no GPU: there is no /dev/kfd", printed)


def test_doctor_reports_rocm(simulator):
    report = " ".join(run(sys.executable, "-m", "kiln", "doctor").split())
    assert re.search(r"hip:0 .* gfx942, .* Test hip:1 compiled and ran a kernel", report)
    absent = run(sys.executable, "-m", "kiln", "doctor", KILN_HIP_LIBRARY="/nowhere")
    assert "cannot open the HIP runtime" in absent and "hip:0" not in absent


def test_rocm_arrays_choose_the_target_by_themselves(simulator):
    function = kiln.jit(lambda x: x + 1)
    for number in (0, 1):
        x = kiln.asarray(np.float32([1, 2]), device=f"hip:{number}")
        assert x.__dlpack_device__() == (10, number)
        assert function(x).device == f"hip:{number}"
        assert function(x).numpy().tolist() == [2, 3]
    with pytest.raises(IndexError, match="7"):
        (kiln.jit(lambda x, i: x[i])(x, kiln.asarray([7], device="hip:1")), kiln.synchronize())


def statistics(x):
    return kiln.softmax(x, axis=-1), x.sum(0)


@pytest.mark.parametrize(
    ("target", "devices"),
    [("hip:gfx942,gfx1100", ["hip:0", "hip:1"]), ("cuda:sm_80,sm_90", ["cuda:0", "cuda:2"])],
)
def test_one_saved_program_picks_its_binary_at_load(simulator, target, devices, tmp_path):
    module = kiln.jit(statistics).module(kiln.Spec(("n", "m"), "float32"), name="f")
    link(target, module).save(tmp_path / "p.kiln")
    compiles = simulator.compiles()
    function = kiln.load(tmp_path / "p.kiln")["f"]
    for device in devices:
        for shape in [(3, 5), (7, 100), (3, 3000), (300, 24)]:
            x = np.random.default_rng(0).random(shape, np.float32)
            softmax, sums = function(kiln.asarray(x, device=device))
            np.testing.assert_allclose(softmax.numpy(), np.exp(x) / np.exp(x).sum(1)[:, None], 1e-5)
            np.testing.assert_allclose(sums.numpy(), x.sum(0), 1e-5)
    assert simulator.compiles() == compiles


def test_a_list_runs_on_the_gpu_of_this_run(gpu):
    assert apply(link("cuda:sm_80,sm_90,sm_100,sm_120", scaling(2))["f"], gpu) == [2, 4, 6]


def test_a_device_outside_the_list(simulator, tmp_path):
    program = link("hip:gfx90a,gfx1201", scaling(2))
    with pytest.raises(kiln.Error, match='does not fit hip:0 .* compile it for "hip:gfx942"'):
        apply(program["f"], "hip")
    program.save(tmp_path / "p.kiln")
    assert apply(kiln.load(tmp_path / "p.kiln")["f"], "hip") == [2, 4, 6]


def test_the_cache_tells_architectures_apart(simulator, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE", "1")
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    for device, hit in [("hip:0", False), ("hip:1", False), ("hip:0", True)]:
        program = link(device, scaling(2))
        assert program.stats["cache_hit"] == hit
        assert apply(program["f"], device) == [2, 4, 6]
