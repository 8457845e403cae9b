"""Matrix products: what reaches a library, and that every way there gives the right values."""

import concurrent.futures
import functools
import random

import numpy as np
import pytest

import kiln
from tests.conftest import SIMULATED
from tests.python.support.calling import assert_same, on, ramp, refused
from tests.python.support.programs import link
from tests.python.support.replaying import Replays


def small(*shape, dtype="float32"):
    """Values of -1, 0 and 1 without a short period, whose sums are exact in any type."""
    return np.random.default_rng(len(shape) + shape[0]).integers(-1, 2, shape).astype(dtype)


def launched(simulator):
    """The library's launches by their descriptions, and "kernel" for each of Kiln's."""
    names = [launch.kernel for launch in simulator.take_launches()]
    return [x.removeprefix("cublasLt:") if x.startswith("cublasLt") else "kernel" for x in names]


def multiply(a, b):
    return a @ b


# The operands, and the launches: batch x rows x columns x terms, in column-major terms.
LAYOUTS = {
    "plain": (lambda: (small(29, 12), small(12, 16)), ["1x16x29x12:ld=16,12,16"]),
    "transposed": (lambda: (small(12, 29).T, small(16, 12).T), ["1x16x29x12:ld=12,29,16"]),
    "sliced": (
        lambda: (small(31, 20)[1:30, 3:15], small(12, 19)[:, 1:17]),
        ["1x16x29x12:ld=19,20,16"],
    ),
    "batched": (lambda: (small(2, 3, 29, 12), small(2, 3, 12, 16)), ["6x16x29x12:ld=16,12,16"]),
    "one right matrix": (lambda: (small(2, 3, 29, 12), small(12, 16)), ["1x16x174x12:ld=16,12,16"]),
    "one left matrix": (lambda: (small(29, 12), small(3, 12, 16)), ["3x16x29x12:ld=16,12,16"]),
    "rows with gaps": (
        lambda: (small(3, 30, 12)[:, 1:], small(12, 16)),
        ["3x16x29x12:ld=16,12,16"],
    ),
    "no unit stride": (
        lambda: (small(58, 24)[::2, ::2], small(12, 16)),
        ["kernel", "1x16x29x12:ld=16,12,16"],
    ),
    "reversed": (
        lambda: (small(29, 12)[::-1], small(12, 16)),
        ["kernel", "1x16x29x12:ld=16,12,16"],
    ),
    "a vector": (lambda: (small(40, 48), small(48)), ["kernel"]),
    "tiny": (lambda: (small(50, 4, 4), small(50, 4, 4)), ["kernel"]),
    "no terms": (lambda: (small(40, 0), small(0, 40)), ["kernel"]),
    "no rows": (lambda: (small(0, 40), small(40, 40)), []),
    "integers": (lambda: (ramp(29, 12, dtype="int32"), ramp(12, 16, dtype="int32")), ["kernel"]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, device):
    a, b = LAYOUTS[name][0]()
    assert_same(kiln.jit(multiply)(on(device, a), on(device, b)), a @ b)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_library_takes_operands_where_they_lie(name, simulator):
    make, expected = LAYOUTS[name]
    kiln.jit(multiply)(*(on("cuda", x) for x in make()))
    assert launched(simulator) == expected


# Its rows' sums reach 4096, where neither 16-bit type counts in ones, and come back to 1.
CANCELLING = np.repeat(np.float16([[16, 1, 0, -16]] * 29), [256, 1, 255, 256], axis=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_each_float_type_is_summed_in_at_least_float32(dtype, device):
    operands = [
        kiln.asarray(x, device=device, dtype=dtype) for x in (CANCELLING, np.ones((768, 8)))
    ]
    result = kiln.jit(multiply)(*operands)
    assert result.dtype == operands[0].dtype
    assert_same(kiln.jit(lambda x: x.astype("float32"))(result), np.ones((29, 8), "float32"))


def test_float32_keeps_all_its_bits(device):
    a = np.full((64, 64), 1 + 2**-20, "float32")
    assert_same(kiln.jit(multiply)(on(device, a), on(device, np.eye(64, dtype="float32"))), a)


def in_place(a, b):
    a[...] = a @ b
    b[0] = 1
    return a @ b


# A function of two 24 x 24 matrices, and its launches with "library" for each of those.
PROGRAMS = {
    "dot": (lambda a, b: np.dot(a, b), "library"),
    "tensordot": (lambda a, b: np.tensordot(a.reshape(24, 6, 4), b.reshape(6, 4, 24)), "library"),
    "crossed sums": (
        lambda a, b: np.einsum("ijk,kjl->il", a.reshape(24, 6, 4), b.reshape(4, 6, 24)),
        "kernel library",
    ),
    "transposed result": (lambda a, b: np.einsum("ij,jk->ki", a, b), "library"),
    "chain": (lambda a, b: np.einsum("ij,jk,kl->il", a, b, a), "library library"),
    "work around it": (lambda a, b: abs((a + 1) @ b) - a, "kernel library kernel"),
    "twice the same": (lambda a, b: (a @ b) * (a @ b), "library kernel"),
    "joined": (lambda a, b: np.concatenate([a, b]) @ b, "kernel library"),
    "gathered": (lambda a, b: a[np.array([3, 1, 4, 1, 5] * 2)] @ b, "kernel library"),
    "shuffled": (
        lambda a, b: a.reshape(6, 4, 24).swapaxes(0, 1).reshape(24, 24) @ b,
        "kernel library",
    ),
    "expanded": (lambda a, b: np.broadcast_to(a[0], (24, 24)) @ b, "kernel"),
    "mixed types": (lambda a, b: a.astype("float64") @ b, "kernel library"),
    "written": (in_place, "library kernel library"),  # the two writes share a launch
    "the user's own sum": (lambda a, b: (a[:, :, None] * b).sum(axis=1), "kernel"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, device):
    function, a, b = PROGRAMS[name][0], small(24, 24), ramp(24, 24)
    result = kiln.jit(function)(on(device, a.copy()), on(device, b.copy()))
    assert_same(result, function(a, b))


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_programs_launch(name, simulator):
    function, expected = PROGRAMS[name]
    kiln.jit(function)(on("cuda", small(24, 24)), on("cuda", small(24, 24)))
    assert [x if x == "kernel" else "library" for x in launched(simulator)] == expected.split()


def strided(rng, shape):
    """An array with its axes in any order, and now and then a gap, a step or a reversal."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))
    steps = [rng.choice([1] * 10 + [2, -1]) for _ in shape]
    whole = small(*((shape[d] * abs(steps[d])) + rng.choice([0, 0, 3]) for d in order))
    stepped = whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    return stepped[tuple(map(slice, shape))]


def test_one_compiled_product_serves_any_sizes_and_strides(device):
    specs = [kiln.Spec(("p", "q", *sizes), "float32") for sizes in (("m", "k"), ("k", "n"))]
    function = link(device, kiln.jit(multiply).module(*specs, name="f"))["f"]
    rng = random.Random(0)
    for _ in range(150):
        p, q = rng.choices([1, 1, 2, 3], k=2)
        m, n, k = rng.choices([0, 1, 2, 3, 5, 8, 8, 9, 16, 17], k=3)
        a = np.broadcast_to(strided(rng, (p, rng.choice([1, q]), m, k)), (p, q, m, k))
        b = np.broadcast_to(strided(rng, (rng.choice([1, p]), q, k, n)), (p, q, k, n))
        assert_same(function(on(device, a), on(device, b)), a @ b)


@pytest.mark.parametrize("seed", range(12))
def test_random_contractions(seed, device):
    rng = random.Random(seed)
    groups = [rng.sample(labels, rng.choice([1, 1, 2])) for labels in ("mo", "np", "kl")]
    rows, columns, summed, batch = *groups, rng.sample("bc", rng.randrange(3))
    sizes = {label: rng.choice([2, 3] if label in "bcopl" else [17, 20]) for label in "bcmonpkl"}
    parts = rows + summed + batch, summed + columns + batch, rows + columns + batch
    left, right, kept = ("".join(rng.sample(part, len(part))) for part in parts)
    a, b = (strided(rng, [sizes[label] for label in term]) for term in (left, right))

    def function(a, b):
        return np.einsum(f"{left},{right}->{kept}", a, b)

    compiled = kiln.jit(function, dynamic=seed % 2 == 1)
    assert_same(compiled(on(device, a), on(device, b)), function(a, b))


def test_a_batch_with_two_strides_is_a_launch_for_each_of_the_fewer(simulator):
    q = small(2, 128, 4, 64).transpose(0, 2, 1, 3)
    assert_same(kiln.jit(lambda q: q @ q.mT)(on("cuda", q)), q @ q.mT)
    assert launched(simulator) == ["4x128x128x64:ld=256,256,128"] * 2


def with_bias(accuracy="", sum_accuracy="", dtype="float32", terms=12, outputs=16):
    """A module such as the PyTorch backend makes of a linear layer."""
    return kiln.Module.parse(f"""kir 1
    function "f" {{
      parameter @x: {dtype}[29, {terms}]
      parameter @w: {dtype}[{outputs}, {terms}]
      parameter @bias: {dtype}[{outputs}]
      @y: {dtype}[29, {outputs}] over [{terms}] = {{
        %0 = mul{accuracy}(float32(@x[i0, i2]), float32(@w[i1, i2]))
        {dtype}(reduce.sum{sum_accuracy}(%0) + float32(@bias[i1]))
      }}
      return @y
    }}""")


def test_a_bias_is_added_at_any_alignment_or_stride(device):
    function = link(device, with_bias(".relaxed"))["f"]
    x, w, numbers = small(29, 12), small(16, 12), ramp(40)
    for bias in (numbers[:16], numbers[1:17], numbers[2:18], numbers[:32:2]):
        assert_same(function(*(on(device, each) for each in (x, w, bias))), x @ w.T + bias)


@pytest.mark.parametrize(("accuracy", "rounds"), [(".relaxed", False), (".coarse", True)])
def test_only_coarse_factors_are_rounded_to_tf32(accuracy, rounds, simulator):
    x = np.full((29, 12), 1 + 2**-14, "float32")
    operands = (on("cuda", each) for each in (x, np.eye(16, 12, dtype="f"), np.zeros(16, "f")))
    result = link("cuda", with_bias(accuracy))["f"](*operands)
    assert result.numpy()[0, 0] == (1 if rounds else x[0, 0])
    assert launched(simulator) == ["1x16x29x12:ld=12,12,16:bias"]


@pytest.mark.parametrize(("accuracy", "total"), [("", 1), (".coarse", 0)])
def test_only_coarse_sums_are_rounded_on_the_way(accuracy, total, simulator):
    operands = (
        on("cuda", each) for each in (CANCELLING, np.ones((24, 768), "e"), np.zeros(24, "e"))
    )
    result = link("cuda", with_bias(".relaxed", accuracy, "float16", 768, 24))["f"](*operands)
    assert result.numpy()[0, 0] == total


# The hints ask for padding, which pays only at sizes that the simulator would take long over.
ODD_PRODUCT = """kir 1
function "f" {{
  symbol $m: size hint 4099
  symbol $n: size hint 4099
  symbol $k: size hint 4099
  parameter @x: float16[$m, $k] strides {}
  parameter @w: float16[$k, $n] strides {}
  parameter @bias: float16[$n]
  @y: float16[$m, $n] over [$k] = {{
    %0 = mul.relaxed(float32(@x[i0, i2]), float32(@w[i2, i1]))
    float16(reduce.sum{}(%0) + float32(@bias[i1]))
  }}
  return @y
}}"""


@pytest.mark.parametrize(
    ("orders", "accuracy", "parts"),
    [
        ("CF", ".coarse", ["5x1027x1025", "1024x1027x1", "1024x1027x1024"]),
        ("FC", ".coarse", ["5x1027x1025", "1024x3x1025", "1024x1024x1025"]),
        ("FF", "", ["5x1027x1025", "1024x3x1025", "1024x1024x1", "1024x1024x1024"]),
    ],
)
def test_large_products_of_odd_sizes_are_padded_and_cut(orders, accuracy, parts, gpu, request):
    strides = {"C": ("[$k, 1]", "[$n, 1]"), "F": ("[1, $m]", "[1, $k]")}
    text = ODD_PRODUCT.format(strides[orders[0]][0], strides[orders[1]][1], accuracy)
    x, w, bias = small(1027, 1025), small(1025, 1029), small(1029)
    operands = [
        on(gpu, a.astype("e", order)) for a, order in zip((x, w, bias), orders + "C", strict=True)
    ]
    function = link(gpu, kiln.Module.parse(text))["f"]
    simulator = request.getfixturevalue("simulator") if SIMULATED else None
    assert_same(function(*operands), (x @ w + bias).astype("e"))
    if simulator is not None:
        calls = [name.split(":") for name in launched(simulator) if name != "kernel"]
        assert [call[0].removeprefix("1x") for call in calls] == parts
        assert all(int(row) % 4 == 0 for call in calls for row in call[1][3:].split(","))


def test_a_shape_is_planned_once_for_each_alignment_and_device(simulator):
    function, numbers = kiln.jit(multiply), small(1000)
    b = small(23, 29)

    def plans(offset=0, device="cuda"):
        before, a = simulator.product_plans(), numbers[offset : offset + 21 * 23].reshape(21, 23)
        assert_same(function(on(device, a), on(device, b)), a @ b)
        return simulator.product_plans() - before

    assert [plans(), plans(), plans(4), plans(1), plans(3)] == [1, 0, 0, 1, 0]
    assert [plans(device="cuda:2"), plans(device="cuda:2"), plans()] == [1, 0, 0]
    assert simulator.product_handles() <= 3


def test_plans_are_bounded(simulator):
    specs = kiln.Spec(("m", "k"), "float32"), kiln.Spec(("k", "n"), "float32")
    function = link("cuda", kiln.jit(multiply).module(*specs, name="f"))["f"]
    memory, b = on("cuda", small(10_000)), on("cuda", small(3, 2))
    before = simulator.product_plans()
    for leading in [*range(100, 5100), 100]:
        function(memory._view((2, 3), (leading, 1), 0), b)
    assert simulator.product_plans() - before == 5001


def test_a_shape_that_the_library_lacks_is_generated(simulator):
    function, a, b = kiln.jit(multiply), small(29, 113), small(113, 16)
    before = simulator.product_plans()
    for _ in range(2):
        assert_same(function(on("cuda", a), on("cuda", b)), a @ b)
    assert set(launched(simulator)) == {"kernel"}
    assert simulator.product_plans() == before + 1


def test_any_failure_is_an_error_and_leaks_nothing(simulator):
    """These sums are long enough to need a workspace."""
    function, messages = kiln.jit(multiply, dynamic=True), []
    function(on("cuda", small(9, 300)), on("cuda", small(300, 8)))
    for failing in range(1, 25):
        a, b = small(9, 300 + failing), small(300 + failing, 8)
        operands = on("cuda", a), on("cuda", b)
        live = simulator.live_allocations()
        simulator.fail_driver_call(failing)
        try:
            function(*operands)
        except kiln.Error as error:
            messages.append(str(error))
            assert simulator.live_allocations() == live, messages[-1]
        simulator.fail_driver_call(0)
        assert_same(function(*operands), a @ b)
    for call in ("cublasLtMatmulAlgoGetHeuristic", "cublasLtMatmul"):
        assert any(f"{call} failed with error 13" in message for message in messages)


def test_threads_share_plans(device):
    function = link(device, with_bias(".relaxed"))["f"]
    x, w = small(29, 12), small(16, 12)

    def work(number):
        bias = np.full(16, number, "float32")
        operands = [on(device, each) for each in (x, w, bias)]
        for _ in range(50):
            assert_same(function(*operands), x @ w.T + bias)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_products_are_captured_with_their_workspace(gpu):
    def layers(x, w):
        for _ in range(3):
            x = kiln.clip(x @ w.T @ w, -1, 1)
        return x

    function, w = kiln.jit(layers, replay=True), small(10, 333)
    weights, replays = on(gpu, w), Replays()
    for rows in np.split(small(54, 333), 6):
        wanted = functools.reduce(lambda x, _: np.clip(x @ w.T @ w, -1, 1), range(3), rows)
        assert_same(function(on(gpu, rows.copy()), weights), wanted)
    assert replays.count > 0


def test_hip_keeps_its_generated_kernels(simulator):
    a, b = small(29, 12), small(12, 16)
    assert_same(kiln.jit(multiply)(on("hip", a), on("hip", b)), a @ b)
    assert launched(simulator) == ["kernel"]


def test_the_callee_is_the_compilers_own():
    spec = kiln.Spec((1,), "float32")
    caller = kiln.jit(lambda x: kiln.call("kiln.product", 1, returns=int)).module(spec, name="f")
    with refused(ValueError, "reserved"):
        link("cpu", caller)
    with refused(ValueError, "reserved"):
        link("cpu", kiln.jit(lambda x: x + 1).module(spec, name="kiln.product"))
