"""Tables of numbers that a module holds, and parameters that are exact."""

import gc

import numpy as np
import pytest

import kiln
from tests.python.support.programs import VECTOR, apply, link

INDICES = kiln.Spec(("n",), "int64")


def holding(line, body="return"):
    return kiln.Module.parse(f'kir 1\nfunction "f" {{\n{line}\n{body}\n}}\n')


def test_a_long_list_and_a_captured_array_are_held(device, tmp_path):
    weights = np.arange(12, dtype="float32").reshape(3, 4).T

    def look_up(i):
        return (
            kiln.asarray([n * n for n in range(33)])[i],
            weights + 0 * i[0],
            kiln.asarray(weights),
        )

    module = kiln.jit(look_up).module(INDICES)
    expected, weights[:] = weights.copy(), -1
    assert kiln.Module.parse(str(module)) == module
    link(device, module).save(tmp_path / "table.kiln")
    function = kiln.load(tmp_path / "table.kiln")["look_up"]
    assert len(function.signature.parameters) == 1
    for _ in range(2):
        squares, *copies = function(kiln.asarray(np.int64([32, 0, 5]), device=device))
        assert squares.numpy().tolist() == [1024, 0, 25]
        for copy in copies:
            np.testing.assert_array_equal(copy.numpy(), expected)


@pytest.mark.parametrize("dtype", kiln._core.ELEMENT_TYPES)
def test_text_keeps_every_bit(dtype):
    size = kiln._core.ELEMENT_TYPES[dtype][1]
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, 512 * size, "uint8")
    if dtype != "bool":
        bits[:size] = 255  # of a float, a NaN with a sign and a payload
    to = dtype if dtype == "bool" else f"uint{8 * size}"
    value = "@t[i0]" if to == dtype else f"bitcast.{to}(@t[i0])"
    plain = holding(f"parameter @t: {dtype}[512]", f"@y: {to}[512] = {value}\nreturn @y")
    module = kiln.Module.parse(str(plain._with_constants([bits.tobytes()])))
    assert link("cpu", module)["f"]().tobytes() == bits.tobytes()


def test_text_by_hand(device):
    module = holding(
        "constant @t: float16[2, 2] = [1, -0.5,\n inf, nan]\nconstant @none: int8[0] = []",
        "@y: float16[2, 2] = @t[i1, i0]\nreturn @y",
    )
    result = kiln.asarray(link(device, module)["f"]()).numpy()
    np.testing.assert_array_equal(result, np.float16([[1, np.inf], [-0.5, np.nan]]))


@pytest.mark.parametrize(
    ("line", "body", "message"),
    [
        ("constant @t: int8[2] = [1]", "return", "is given 1 elements"),
        ("constant @t: int8[1] = [128]", "return", "a value of type int8"),
        ("constant @t: float16[1] = [0x10000]", "return", "a value of type float16"),
        ("constant @t: int8[2] = [1 2]", "return", "',' or ']'"),
        ("constant @t: int8[2] = [1,", "", "a value of type int8"),
        ("constant @t: index[1] = [1]", "return", "no tensor holds"),
        ("constant @t: int8[1] strides [2] = [1]", "return", "no strides"),
        ("symbol $n: size\nparameter $n\nconstant @t: int8[$n] = []", "return", "fixed extents"),
        ("constant @t: int8[] = [1]", "return @t", "a result is a constant"),
        ("constant @t: int8[] = [1]", "write @t into @t at []\nreturn", "a constant is written"),
        ("constant @t: int8[] = [1]", 'call "g"(@t) writes (@t)\nreturn', "a constant is written"),
        ("@y: int8[] = 1:int8\nconstant @t: int8[] = [1]", "return", "constants come before"),
    ],
)
def test_bad_text_is_refused(line, body, message):
    with pytest.raises(ValueError, match=message):
        holding(line, body)


def test_a_gpu_gets_one_copy_which_goes_with_the_program(simulator):
    def settled():
        gc.collect()
        kiln.synchronize()
        return simulator.live_allocations()

    table = np.float32([1, 10, 100])
    scale = kiln.jit(lambda x: x * table)
    before = settled()
    spec = kiln.Spec((3,), "float32")
    program = link("cuda", scale.module(spec, name="a"), scale.module(spec, name="b"))
    assert [apply(program[name], "cuda") for name in "aba"] == [[1, 20, 300]] * 3
    assert settled() == before + 1
    del program
    assert settled() == before


def test_a_program_without_kernels_passes_its_table_on(device):
    compiler = kiln.Compiler(device)
    compiler.register("g", link(device, kiln.jit(lambda x: x + 1).module(VECTOR, name="g"))["g"])
    body = 'call "g"(@t) -> (@y: float32[2])\nreturn @y'
    compiler.add(holding("constant @t: float32[2] = [3, 4]", body))
    assert kiln.asarray(compiler.link()["f"]()).numpy().tolist() == [4, 5]


def test_an_exact_parameter_takes_only_its_own_layout():
    module = holding(
        "parameter @w: float32[4] exact\nparameter @x: float32[4]",
        "@y: float32[4] = @w[i0] + @x[i0]\nwrite @y into @w at [i0]\nreturn",
    )
    assert " exact\n" in str(module)
    function, w, ramp = link("cpu", module)["f"], np.ones(4, "float32"), np.arange(8, dtype="f")
    function(w, ramp[::2])
    assert w.tolist() == [1, 3, 5, 7]
    with pytest.raises(ValueError, match="'w'.*stride"):
        function(ramp[::2], w)
    with pytest.raises(ValueError, match="overlap"):
        function(w, w)
