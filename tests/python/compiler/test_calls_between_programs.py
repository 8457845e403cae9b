"""Inlined calls, registered functions, signatures and `out=`."""

import ctypes
import gc
import re

import numpy as np
import pytest

import kiln
from tests.python.support.programs import VECTOR, apply, link, scaling


def module(function, name, *specs):
    return kiln.jit(function).module(*(specs or [VECTOR]), name=name)


def calling(callee, name="f"):
    return module(lambda x: kiln.call(callee, x + 1, returns=VECTOR) - 1, name)


def plan_of(program, name, folder):
    program.dump(folder)
    text = (folder / "plan.txt").read_text()
    return re.search(rf'^host "{name}" {{$.*?^}}$', text, re.MULTILINE | re.DOTALL)[0]


def double_in_place(x):
    x *= 2


def test_nested_calls_fuse_into_one_kernel(device, tmp_path):
    fixed = kiln.Spec((3,), "float32")

    def outer(x):
        y, count = kiln.call("middle", x * x, 0.5, 3, returns=(kiln.Spec(("m",), "float32"), int))
        return y + count

    def middle(x, factor, count):
        return kiln.call("inner", x, returns=fixed) * factor, count + 1

    inner = module(lambda x: x + np.float32([10, 20, 30]), "inner", fixed)
    program = link(
        device, module(outer, "f", fixed), module(middle, "middle", fixed, float, int), inner
    )
    assert apply(program["f"], device) == [9.5, 16, 23.5]
    assert apply(program["inner"], device) == [11, 22, 33]
    plan = plan_of(program, "f", tmp_path)
    assert "call " not in plan
    assert plan.count("allocate ") == 1


def test_an_inlined_callee_writes_and_checks(tmp_path):
    def caller(x, i):
        y = x + 1
        kiln.call("double", y, writes=[0])
        return kiln.call("take", y, i, returns=kiln.Spec(i.shape, x.dtype)) + y.sum()

    indices = kiln.Spec(("m",), "int64")
    take = module(lambda x, i: x[i], "take", VECTOR, indices)
    program = link(
        "cpu", module(caller, "f", VECTOR, indices), module(double_in_place, "double"), take
    )
    assert "call " not in plan_of(program, "f", tmp_path)
    assert program["f"](np.float32([1, 2]), np.int64([1, 0, 1])).tolist() == [16, 14, 16]
    assert program["f"](np.float32([]), np.int64([])).tolist() == []
    with pytest.raises(IndexError):
        program["f"](np.float32([1, 2]), np.int64([2]))


def test_what_an_inlined_callee_asks_of_a_size_is_checked(tmp_path):
    callee = kiln.Module.parse("""kir 1
    function "g" {
      symbol $n: size min 2 multiple 2
      parameter @x: float32[$n]
      require $n < 7 "it is too long"
      @y: float32[$n] = @x[i0] + @x[1]
      return @y
    }""")
    program = link("cpu", calling("g"), callee)
    assert "call " not in plan_of(program, "f", tmp_path)
    assert program["f"](np.float32([1, 2])).tolist() == [4, 5]
    for size, message in (0, "g: n must be"), (3, "g: n must be"), (8, "g: it is too long"):
        with pytest.raises(ValueError, match=message):
            program["f"](np.ones(size, "float32"))


def test_a_call_stays_if_nothing_fuses_or_its_shapes_may_differ(tmp_path):
    forwarding = module(lambda x: kiln.call("g", x, returns=VECTOR), "forwarding")
    three = module(lambda x: x * 2, "three", kiln.Spec((3,), "float32"))
    program = link("cpu", forwarding, calling("three"), scaling(2, "g"), three)
    for name in "forwarding", "f":
        assert "call " in plan_of(program, name, tmp_path)
    assert apply(program["f"]) == [3, 5, 7]
    with pytest.raises(ValueError, match="three: argument 1"):
        program["f"](np.ones(4, "float32"))


def test_a_registered_function_outlives_its_name(device, tmp_path):
    compiler = kiln.Compiler(device)
    compiler.register("earlier", link(device, scaling(3, "triple"))["triple"])
    compiler.add(calling("earlier"))
    program = compiler.link()
    del compiler
    gc.collect()
    assert apply(program["f"], device) == [5, 8, 11]

    program.save(path := tmp_path / "caller.kiln")
    with pytest.raises(ValueError, match='"earlier", which is not registered'):
        kiln.load(path)
    double = link(device, scaling(2))["f"]
    for function in double, double.address:
        assert apply(kiln.load(path, functions={"earlier": function})["f"], device) == [3, 5, 7]


def test_a_function_in_c_is_called_by_its_address():
    seen = []

    @ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32])
    def note(_context, _arguments, count):
        seen.append(count)
        return 0

    compiler = kiln.Compiler()
    compiler.register("note", ctypes.cast(note, ctypes.c_void_p).value)
    compiler.add(module(lambda x: kiln.call("note", x, 5), "f"))
    compiler.link()["f"](np.ones(1, "float32"))
    assert seen == [2]


@pytest.mark.parametrize("cached", [False, True])
def test_calls_are_checked_against_a_registered_function(cached, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE", str(int(cached)))
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))

    def link_with(callee):
        compiler = kiln.Compiler()
        compiler.register("g", link("cpu", callee)["g"])
        compiler.add(module(lambda x: kiln.call("g", x), "f"))
        return compiler.link()

    link_with(module(lambda x: None, "g"))
    with pytest.raises(ValueError, match="does not declare that write"):
        link_with(module(double_in_place, "g"))
    with pytest.raises(TypeError, match="argument 1 is float32"):
        link_with(module(lambda x: None, "g", kiln.Spec(("n",), "int8")))


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("g", print, "not builtin_function"),
        ("g", True, "not bool"),
        ("g", 0, "is no address"),
        (1, 8, "must be a str"),
        ("", 8, "empty name"),
        ("f", 8, "duplicate"),
    ],
)
def test_bad_registrations_are_refused(name, function, message):
    compiler = kiln.Compiler()
    compiler.add(scaling(2))
    with pytest.raises(kiln.Error, match=message):
        compiler.register(name, function)


def test_a_function_tells_its_signature(device, tmp_path):
    def step(state, x, rate):
        state += rate
        return kiln.concat([x, x]), x.shape[0]

    matrix = kiln.Spec(("n", 4), "int8")
    link(device, module(step, "step", VECTOR, matrix, float)).save(tmp_path / "step.kiln")
    signature = kiln.load(tmp_path / "step.kiln")["step"].signature
    assert (signature.name, signature.device) == ("step", device)
    assert [(each.name, each.type, each.written) for each in signature.parameters] == [
        ("state", VECTOR, True),
        ("x", matrix, False),
        ("rate", float, False),
    ]
    assert signature.results == (kiln.Spec(("n * 2", 4), "int8"), int)


def test_results_go_into_out(device):
    three = module(lambda x: (x * 2, x.shape[0], x + 1), "three")
    program = link(device, scaling(3), three)
    x, out = (kiln.asarray(np.float32(each), device=device) for each in ([1, 2], [0, 0]))
    assert program["f"](x, out=out) is out
    assert out.numpy().tolist() == [3, 6]
    doubled, count, filled = program["three"](x=x, out=(None, None, out))
    assert (doubled.numpy().tolist(), count, filled.numpy().tolist()) == ([2, 4], 2, [2, 3])
    assert filled is out
    assert program["f"](x, out=None).numpy().tolist() == [3, 6]


def test_a_parameter_named_out_keeps_its_keyword():
    function, x = link("cpu", module(lambda out: out + 1, "f"))["f"], np.float32([1])
    assert function(out=x).tolist() == [2]
    assert function(x, out=np.float32([0])).tolist() == [2]


def test_a_bad_out_is_refused_and_left_alone():
    function = link("cpu", module(lambda x: (x * 2, x.shape[0]), "f"))["f"]
    x, frozen, wide = np.ones(2, "float32"), np.zeros(2, "float32"), np.zeros(4, "float32")
    frozen.flags.writeable = False
    for out, message in [
        (wide[:2], "one item for each result"),
        ((wide, None), "shape"),
        ((wide[::2], None), "stride"),
        ((np.zeros(2), None), "float64"),
        ((frozen, None), "cannot write into the array for result 1"),
        ((x, None), "overlap"),
        (([0, 0], None), r"out\[0\] must be an array"),
        ((None, wide), r"out\[1\] must be None"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            function(x, out=out)
    assert not wide.any()


def test_every_target_that_is_printed_is_accepted(device):
    for target in device, "cpu:x86-64-v2", "cpu:znver3", "cpu:sapphirerapids", "hip:gfx90a,gfx942":
        printed = repr(kiln.Compiler(target))
        assert repr(kiln.Compiler(printed.split()[-1].rstrip(">"))) == printed
    here = repr(link("cpu", scaling(2))).split()[2]
    assert apply(link(here, scaling(2))["f"]) == [2, 4, 6]
    assert link("cpu:sapphirerapids", scaling(2)).stats["kernels"] > 0
