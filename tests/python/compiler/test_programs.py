"""Compiler and Program from Python, and what they say to bad input."""

import ctypes
import gc
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import kiln
from kiln import _errors
from tests.python.support.calling import assert_same, on, ramp, refused
from tests.python.support.programs import VECTOR, link


@kiln.jit
def scale(x, y, factor, shift):
    return x * factor + y + shift


def scale_module(name="scale"):
    return scale.module(VECTOR, VECTOR, float, int, name=name)


def unary(function, name):
    return kiln.jit(function).module(VECTOR, name=name)


def test_many_modules_become_one_program(device):
    caller = unary(lambda x: kiln.call("inner", x, returns=VECTOR) * 3, "outer")
    before = kiln.stats()
    program = link(device, caller, unary(lambda x: x + 1, "inner"), unary(lambda x: x + 1, "twin"))
    assert list(program) == ["outer", "inner", "twin"]
    assert len(program) == 3 and "twin" in program and "other" not in program
    assert "outer(x: float32[?])" in repr(program)
    assert_same(program["outer"](on(device, ramp(9))), (ramp(9) + 1) * 3)

    stats, compiles = program.stats, int(device != "cpu")
    assert set(stats) == {"modules", "kernels", "device_compiles", "cache_hit", "seconds"}
    assert (stats["modules"], stats["device_compiles"], stats["cache_hit"]) == (3, compiles, False)
    assert stats["seconds"] and all(spent >= 0 for spent in stats["seconds"].values())
    assert kiln.stats() == before | {
        "links": before["links"] + 1,
        "device_compiles": before["device_compiles"] + compiles,
        "kernels": before["kernels"] + stats["kernels"],
    }


def test_a_gpu_program_may_hold_cpu_functions(gpu):
    compiler = kiln.Compiler(gpu)
    compiler.add(unary(lambda x: x + 1, "there"))
    compiler.add(unary(lambda x: x + 2, "here"), target="cpu")
    program = compiler.link()
    assert_same(program["there"](on(gpu, ramp(4))), ramp(4) + 1)
    assert_same(program["here"](ramp(4)), ramp(4) + 2)


def test_scalars_keywords_and_several_results(device):
    nested = kiln.jit(lambda p, k=2: {"sum": p["a"] + p["b"] * k, "rest": (p["a"].shape[0],)})
    nothing = kiln.jit(lambda: kiln.arange(3))
    modules = scale_module(), nested.module({"a": VECTOR, "b": VECTOR}, name="nested")
    program = link(device, *modules, nothing.module(name="nothing"))
    x = on(device, ramp(5))
    assert_same(program["scale"](x, x, 2, np.int8(3)), ramp(5) * 3 + 3)
    assert_same(program["scale"](x, shift=True, factor=0.5, y=x), ramp(5) * 1.5 + 1)
    total, size = program["nested"](x, x)
    assert_same(total, ramp(5) * 3)
    assert size == 5
    assert_same(program["nothing"](), np.arange(3))


def test_bad_arguments_leave_the_function_usable(device):
    function = link(device, scale_module())["scale"]
    x = on(device, ramp(5))
    for arguments, builtin, message in [
        ((x,), TypeError, "takes 4 arguments, but got 1"),
        ((x, x, 1.0, 1, 1), TypeError, "takes 4 arguments, but got 5"),
        ((x, [1.0] * 5, 1.0, 1), TypeError, "argument 'y' must be an array.*list"),
        ((x, None, 1.0, 1), TypeError, "argument 'y' must be an array.*NoneType"),
        ((x, x, "1", 1), TypeError, "argument 'factor' must be a float, not str"),
        ((x, x, x, 1), TypeError, "argument 'factor' must be a float"),
        ((x, x, 1.0, 1.5), TypeError, "argument 'shift' must be an int, not float"),
        ((x, x, 1.0, 1 << 70), ValueError, "argument 'shift' does not fit 64 bits"),
        ((x, on(device, ramp(5, dtype="float64")), 1.0, 1), TypeError, "float64"),
        ((x, on(device, ramp(5, 1)), 1.0, 1), ValueError, "'y'.*2"),
        ((x, on(device, ramp(6)), 1.0, 1), ValueError, "'y'.*6"),
    ]:
        with refused(builtin, message):
            function(*arguments)
    with refused(TypeError, r"misses argument 'shift'.*\['shfit'\]"):
        function(x, x, 1.0, shfit=1)
    assert_same(function(x, x, 1.0, 0), 2 * ramp(5))


def test_arguments_on_the_wrong_device(gpu):
    for target, given in [("cpu", gpu), (gpu, "cpu")]:
        with refused(ValueError, f"'x' is on the device {given}.*runs on {target}"):
            link(target, unary(lambda x: -x, "f"))["f"](on(given, ramp(3)))


def test_bad_modules_leave_the_compiler_usable(device):
    compiler = kiln.Compiler(device)
    compiler.add(unary(lambda x: kiln.call("later", x, returns=VECTOR), "first"))
    with refused(ValueError, "first"):
        compiler.add(unary(lambda x: x * 2, "first"))
    with refused(TypeError, r"function.module\("):
        compiler.add(scale)
    with refused(ValueError, "tpu"):
        compiler.add(scale_module(), target="tpu")
    with refused(kiln.Error, "later"):
        compiler.link()
    compiler.add(unary(lambda x: x * 2, "later"))
    program = compiler.link()
    with refused(kiln.Error, "link"):
        compiler.add(scale_module())
    with refused(KeyError, "missing"):
        program["missing"]
    with refused(TypeError, "not int"):
        program[0]
    assert_same(program["first"](on(device, ramp(3))), 2 * ramp(3))


@pytest.mark.parametrize("target", ["tpu", "", "cpu:pentium-9", "cuda:sm_x", "cpu\0", "\ud800"])
def test_unknown_targets(target):
    with refused(ValueError, "target|architecture"):
        kiln.Compiler(target)


def test_wrong_kinds_of_argument():
    for call, message in [
        (lambda: kiln.Compiler(None), "must be a str"),
        (kiln.Program, "Compiler.link"),
        (lambda: kiln.jit(3), "takes a function"),
        (lambda: kiln.jit(abs, dynamic="yes"), "'yes'"),
        (lambda: scale.module(VECTOR), "missing a required argument: 'y'"),
        (lambda: scale.module(ramp(2), VECTOR, 1, 1), "x is an array"),
        (lambda: scale_module(name=7), "must be a str"),
    ]:
        with refused(TypeError, message):
            call()


def test_any_name_works(device):
    names = ["exp", "main", "int", "größe", 'a"b\\c', "kiln_stub_launch", "memcpy", "a b"]
    modules = [unary(lambda x, k=k: kiln.exp(x * 0) + k, name) for k, name in enumerate(names)]
    program = link(device, *modules)
    for k, name in enumerate(names):
        assert_same(program[name](on(device, ramp(3))), np.float32([k + 1] * 3))


def test_a_failed_device_compile_shows_its_log_and_can_be_retried(simulator):
    compiler = kiln.Compiler("cuda")
    compiler.add(unary(lambda x: x * 5, "f"))
    simulator.fail_next_compile()
    with refused(RuntimeError, "error"):
        compiler.link()
    assert_same(compiler.link()["f"](on("cuda", ramp(3))), 5 * ramp(3))


@pytest.mark.parametrize(
    ("setting", "target"), [("KILN_NVRTC_LIBRARY", "cuda:sm_90"), ("KILN_CUDA_LIBRARY", "cuda")]
)
def test_a_missing_library_names_the_place_searched(setting, target, tmp_path):
    code = f"""
import kiln
try:
    compiler = kiln.Compiler({target!r})
    compiler.add(kiln.jit(lambda x: -x).module(kiln.Spec((4,), "float32")))
    compiler.link()
except kiln.Error as error:
    print(error)
assert kiln.arange(3).sum() == 3
"""
    environment = {**os.environ, setting: str(tmp_path / "absent.so")}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert environment[setting] in printed


def test_dump_and_export(device, tmp_path):
    program = link(device, scale_module())
    program.dump(tmp_path / "new" / "folder")
    assert {".kir", ".ll", ".s", ".o"} <= {p.suffix for p in (tmp_path / "new/folder").iterdir()}
    program.export_object(str(tmp_path / "ops.o"), prefix="my")
    assert (tmp_path / "ops.o").read_bytes().startswith(b"\x7fELF")
    assert "my_scale" in (tmp_path / "ops.h").read_text()
    for write in (program.dump, program.export_object):
        with refused(OSError, "ops.o"):
            write(tmp_path / "ops.o" / "below_a_file.o")
        with refused(TypeError, "path"):
            write(3)
        with refused(ValueError, "null"):
            write("a\0b")


def test_a_function_keeps_its_program_alive():
    function = link("cpu", unary(lambda x: x + 1, "f"))["f"]
    gc.collect()
    assert_same(function(ramp(3)), ramp(3) + 1)

    # A context as abi.h lays it out, for a call that must only report its wrong count.
    report = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_char_p)
    messages = []
    callback = report(lambda context, status, message: messages.append(message))
    context = (ctypes.c_uint64 * 8)(64 | 1 << 32, 1)
    context[7] = ctypes.cast(callback, ctypes.c_void_p).value
    pointer, count = ctypes.c_void_p, ctypes.c_int32
    entry = ctypes.CFUNCTYPE(ctypes.c_int32, pointer, pointer, count, pointer, count)
    assert entry(function.address)(context, None, 0, None, 0) == 1
    assert len(messages) == 1


def test_an_index_out_of_range_is_an_index_error(device):
    take = kiln.jit(lambda x, i: x[i])
    x = on(device, ramp(4))
    with refused(IndexError, "17"):
        take(x, on(device, np.array([17])))
        kiln.synchronize()
    assert_same(take(x, on(device, np.array([2]))), ramp(4)[[2]])


def test_other_threads_run_during_long_work():
    """The interval is so long that this thread loses the GIL only where it lets go of it."""
    function = link("cpu", unary(kiln.tanh, "f"))["f"]
    x, ran, go = ramp(1 << 22), [], threading.Event()
    for work in (lambda: function(x), lambda: link("cpu", scale_module())):
        thread = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1000)
        try:
            thread.start()
            go.set()
            assert any((work(), ran)[1] for _ in range(200))
        finally:
            sys.setswitchinterval(interval)
            thread.join()
        ran.clear()
        go.clear()


def test_every_error_can_be_pickled():
    kinds = [kind for kind in vars(_errors).values() if isinstance(kind, type)]
    for kind in (kind for kind in kinds if issubclass(kind, Exception)):
        copy = pickle.loads(pickle.dumps(kind("no 'f'")))
        assert (type(copy), str(copy)) == (kind, "no 'f'")
        assert isinstance(copy, kiln.Error)
