"""The GPU's tiled template on each of its units: attention, its gradients, and products."""

import operator
import random
import re
import sys

import numpy as np
import pytest

import kiln
from tests.conftest import REAL_GPU
from tests.python.compiler import test_attention_statement as statement
from tests.python.compiler.test_tiles_on_cpu import check_random_mask, normal, operands, whole
from tests.python.support.programs import SOAK, link, run

TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
# The simulator has sm_90, sm_80, and AMD's GPUs with 64 and with 32 lanes.
HOPPER, AMPERE, WIDE, NARROW = "cuda", "cuda:2", "hip:0", "hip:1"
# The simulator compiles each case for a second or so. A real GPU runs them all.
THOROUGH = SOAK or REAL_GPU


def cases(usual, more=()):
    """Each starts with the simulated GPU that it runs on, unless there is a real one."""
    chosen = [*usual, *more] if THOROUGH else usual
    return [(HOPPER, *case[1:]) if REAL_GPU else case for case in chosen]


def on(device, module):
    function = link(device, module)["f"]

    def call(*arrays):
        results = function(*(kiln.asarray(x, device=device) for x in arrays))
        return [x.numpy() for x in (results if isinstance(results, tuple) else [results])]

    return call


def attention(sizes, dtype, score="%s", mask="true", declared="", layouts="exact_layouts"):
    """A module that gives the mean, the maximum and the total. `%s` is the scaled dot product."""
    heads, queries, keys, depth, width = sizes
    wide = "float64" if dtype == "float64" else "float32"
    how = "relaxed" if dtype == wide else "coarse"
    dot = f"(dot({wide}(@q[i0, i1, i4]), {wide}(@k[i0, i3, i4])) * 0.125:{wide})"
    symbols = sorted({size for size in sizes if isinstance(size, str)})

    def stage(name, result, last, value, part):
        attend = f"attend.{how}({score.replace('%s', dot)}, {value}, {mask})[{part}]"
        shape = f"[{heads}, {queries}, {last}] over [{keys}, {depth}]"
        return f"@{name}: {result}{shape} = {result}({attend})"

    lines = [
        *(f"symbol {symbol}: size" for symbol in symbols),
        f"parameter @q: {dtype}[{heads}, {queries}, {depth}]",
        f"parameter @k: {dtype}[{heads}, {keys}, {depth}]",
        f"parameter @v: {dtype}[{heads}, {keys}, {width}]",
        *(f"parameter {one}" for one in declared.split("; ") if one),
        stage("y", dtype, width, f"{wide}(@v[i0, i3, i2])", 0),
        stage("max", wide, 1, f"0:{wide}", 1),
        stage("total", wide, 1, f"0:{wide}", 2),
        "return @y, @max, @total",
    ]
    return kiln.Module.parse("\n".join(["kir 1", f'function "f" {layouts} {{', *lines, "}"]))


def check(function, arrays, score=lambda s, i, j: s, mask=lambda i, j: True):
    q, k, v = (x.astype("float64") for x in arrays[:3])
    i, j = np.ogrid[: q.shape[1], : k.shape[1]]
    with np.errstate(invalid="ignore"):
        scores = np.where(mask(i, j), score(q @ k.mT * 0.125, i, j), -np.inf)
        greatest = scores.max(-1, keepdims=True, initial=-np.inf)
        terms = np.exp(scores - np.where(np.isinf(greatest), 0, greatest))
        total = terms.sum(-1, keepdims=True)
        expected = terms @ v / total, greatest, total
    own = TOLERANCES[arrays[0].dtype.name]
    tolerances = own, *[min(own, 1e-4)] * 2
    for got, wanted, tolerance in zip(function(*arrays), expected, tolerances, strict=True):
        np.testing.assert_allclose(got.astype("float64"), wanted, rtol=tolerance, atol=tolerance)


def schedules(target, module, folder):
    link(target, module).dump(folder)
    return re.findall(r"tiled (by_.*)", (folder / "kernels.txt").read_text())


@pytest.mark.parametrize(
    ("device", "sizes", "dtype"),
    cases(
        [
            (HOPPER, (8, 120, 70, 32, 24), "bfloat16"),
            (HOPPER, (1, 70, 200, 80, 127), "float16"),
            (AMPERE, (100, 101, 70, 17, 32), "bfloat16"),
            (WIDE, (3, 70, 45, 12, 5), "float32"),
        ],
        [
            *(
                (unit, (2, 200, 333, d, d), "bfloat16")
                for unit in (HOPPER, AMPERE)
                for d in (64, 96, 256)
            ),
            (HOPPER, (50, 256, 256, 128, 128), "float16"),
            (AMPERE, (50, 256, 100, 64, 64), "float16"),
            (HOPPER, (1, 70, 131, 256, 300), "float32"),
            (HOPPER, (100, 120, 50, 16, 16), "float32"),
            (HOPPER, (100, 120, 70, 256, 256), "bfloat16"),
            (NARROW, (2, 45, 99, 128, 127), "float64"),
            (NARROW, (2, 45, 99, 64, 64), "bfloat16"),
            (WIDE, (1, 20, 40, 1500, 40), "float32"),
            (HOPPER, (1, 20, 40, 520, 40), "bfloat16"),
            (HOPPER, (1, 17, 2, 1, 1), "float16"),
        ],
    ),
)
def test_sizes_and_types(gpu, device, sizes, dtype):
    module = attention(sizes, dtype, mask="i3 <= i1 + 30")
    check(on(device, module), operands(sizes, dtype), mask=lambda i, j: j <= i + 30)


def test_one_program_serves_all_lengths_and_strides(gpu):
    module = attention(("$h", "$m", "$n", 32, 32), "float16", mask="i1 - i3 < 50", layouts="")
    function = link(gpu, module)["f"]
    turn = kiln.jit(lambda x: x.mT)
    for sizes in [(2, 140, 130), (1, 1, 70), (1, 33, 0), (2, 0, 9), (1, 3, 8300)]:
        for put in (
            lambda x: kiln.asarray(x, device=gpu),
            lambda x: turn(kiln.asarray(x.mT.copy(), device=gpu)),
        ):
            check(
                lambda *arrays, put=put: [x.numpy() for x in function(*map(put, arrays))],
                operands((*sizes, 32, 32), "float16"),
                mask=lambda i, j: i - j < 50,
            )


@pytest.mark.parametrize(
    ("device", "dtype", "rows", "keys"),
    cases(
        [(HOPPER, "bfloat16", 72, 152)],
        [(AMPERE, "float16", 75, 150), (WIDE, "float32", 75, 150), (HOPPER, "float32", 80, 144)],
    ),
)
def test_scores_and_masks_that_read_memory(gpu, device, dtype, rows, keys):
    sizes = 2, rows, keys, 32, 32
    declared = f"@bias: {dtype}[2, {rows}, {keys}]; @turned: {dtype}[{keys}, {rows}]; "
    declared += f"@table: float32[240]; @keep: bool[{rows}, {keys}]; @part: int64[{keys}]"
    score = "tanh(%s / 4:float32) * @table[check_index(true, @part[i3], 240)]"
    score += " + float32(@bias[i0, i1, i3]) + float32(@turned[i3, i1]) + @table[i3 - i1 + 80]"
    mask = "and(@keep[i1, i3], @part[i1] <= @part[i3])"
    function = on(device, attention(sizes, dtype, score, mask, declared))
    bias, turned = normal((2, rows, keys), dtype), normal((keys, rows), dtype)
    table, keep, part = normal((240,)), normal((rows, keys)) < 1, np.arange(keys) // 40
    keep[5] = keep[16:32] = False
    arrays = [*operands(sizes, dtype), bias, turned, table, keep, part]

    def modified(s, i, j):
        biases = bias.astype("f8") + turned.T.astype("f8")
        return np.tanh(s / 4) * table[part] + biases + table[j - i + 80]

    check(function, arrays, modified, lambda i, j: keep & (part[i] <= part[j]))
    part[-1] = 240
    with pytest.raises(IndexError, match="240"):
        function(*arrays)


def test_a_bias_with_its_heads_innermost_and_odd_rows(gpu):
    sizes = 2, 200, 197, 32, 32
    score, declared = "%s + float32(@bias[i1, i3, i0])", "@bias: bfloat16[200, 197, 2]"
    bias = normal((200, 197, 2), "bfloat16")
    check(
        on(gpu, attention(sizes, "bfloat16", score, declared=declared)),
        [*operands(sizes, "bfloat16"), bias],
        lambda s, i, j: s + bias.astype("f8").transpose(2, 0, 1),
    )


def test_a_mask_with_unaligned_rows_is_copied_and_then_fetched_ahead(gpu, tmp_path):
    declared = "@keep: bool[$m, $n]"
    module = attention((4, "$m", "$n", 8, 8), "float16", mask="@keep[i1, i3]", declared=declared)
    link(gpu, module).dump(tmp_path / "dump")
    (source,) = (tmp_path / "dump").glob("*.cu")
    assert re.search(r"  kiln_copy_part<16>\(", source.read_text())
    function = on(gpu, module)
    for rows, keys in [(70, 151), (0, 9), (20, 0)]:
        keep = normal((rows, keys)) < 0.5
        arrays = [*operands((4, rows, keys, 8, 8), "float16"), keep]
        check(function, arrays, mask=lambda i, j, keep=keep: keep)


def test_a_copy_stops_at_the_end_of_its_tensor(gpu):
    sizes = 1, 30, 67, 8, 8
    module = attention(sizes, "float16", "%s + float32(@bias[i3])", declared="@bias: float16[67]")
    bias = normal((67,), "float16")
    check(on(gpu, module), [*operands(sizes, "float16"), bias], lambda s, i, j: s + bias)


@pytest.mark.parametrize(("device", "dtype"), cases([(AMPERE, "float16")], [(NARROW, "float32")]))
def test_scores_that_are_huge_or_not_finite(gpu, device, dtype):
    sizes = 1, 20, 140, 8, 8
    module = attention(sizes, dtype, "%s + @bias[i1, i3]", declared="@bias: float32[20, 140]")
    bias = np.zeros((20, 140), "float32")
    bias[0] = bias[1, :100] = bias[2, 50:] = bias[3, 1:] = -np.inf
    bias[3, 0] = bias[4, 3] = bias[5, 139] = np.nan
    bias[6, 3] = bias[7, 100] = np.inf
    bias[8] = bias[9, :99] = np.finfo("float32").min
    bias[10, 70] = 1e30
    check(on(device, module), [*operands(sizes, dtype), bias], lambda s, i, j: s + bias)


def test_few_rows_share_out_their_keys(gpu, tmp_path):
    module = attention((2, 20, 2100, 8, 8), "float16", mask="and(700 < i3, i1 != 3)")
    assert "parts=4" in schedules(gpu, module, tmp_path / "dump")[0]
    arrays = operands((2, 20, 2100, 8, 8), "float16")
    check(on(gpu, module), arrays, mask=lambda i, j: (j > 700) & (i != 3))


def test_masked_tiles_are_not_read(gpu):
    sizes = 1, 256, 384, 16, 16
    mask = "and(i3 <= i1 + 128, @blocks[floor_div(i1, 128), floor_div(i3, 128)])"
    function = on(gpu, attention(sizes, "float16", mask=mask, declared="@blocks: bool[2, 3]"))
    q, k, v = operands(sizes, "float16")
    blocks = np.array([[True, True, True], [False, True, True]])
    for poisoned, spoilt in [(slice(0, 8), range(128)), (slice(256, 257), range(128, 256))]:
        values = v.copy()
        values[:, poisoned] = np.nan
        y = function(q, k, values, blocks)[0]
        assert np.flatnonzero(np.isnan(y).any((0, 2))).tolist() == list(spoilt)


@pytest.mark.parametrize("seed", range(200 if SOAK else 12 if REAL_GPU else 2))
def test_random_masks_lose_no_key(gpu, seed):
    check_random_mask(gpu, seed)


@pytest.mark.parametrize(
    ("device", "case"),
    cases(
        [(HOPPER, (1, 2, 99, 100, 32, 32, "bfloat16"))],
        [
            *(
                (unit, (1, 3, 70, 145, d, d, "float16"))
                for unit in (HOPPER, AMPERE)
                for d in (128, 256)
            ),
            (HOPPER, (1, 2, 1100, 40, 16, 16, "float16")),
            (NARROW, (1, 1, 2100, 30, 8, 8, "float32")),
            (AMPERE, (2, 1, 99, 99, 40, 72, "bfloat16")),
            (HOPPER, (50, 1, 256, 256, 64, 64, "float16")),
            (WIDE, (1, 2, 70, 45, 256, 256, "float32")),
        ],
    ),
)
def test_gradients(gpu, device, case):
    heads, shared, queries, keys, depth, width, dtype = case
    rows = [(heads * shared, queries), (heads, keys), (heads, keys), (heads * shared, queries)]
    sizes = zip(rows, (depth, depth, width, width), strict=True)
    arrays = [normal((*shape, size), dtype, seed) for seed, (shape, size) in enumerate(sizes)]
    results = on(device, kiln.Module.parse(statement.text_of(*case)))(*arrays)
    for got, expected in zip(results, statement.reference(*arrays), strict=True):
        error = np.abs(got.astype("float64") - expected).max()
        assert error <= TOLERANCES[dtype] * np.abs(expected).max()


PRODUCTS = cases(
    [(HOPPER, 264, 200, 328, "float16"), (WIDE, 257, 301, 220, "float32")],
    [
        (AMPERE, 264, 200, 328, "float16"),
        (HOPPER, 1300, 2500, 72, "float16"),
        (HOPPER, 257, 301, 221, "float16"),
        (HOPPER, 260, 300, 220, "float64"),
    ],
)


def check_products():
    def products(a, b, turned):
        return [a @ b, turned.T @ a.T][: 2 if THOROUGH else 1]

    for device, rows, columns, terms, dtype in PRODUCTS:
        arrays = [whole(*shape, dtype=dtype) for shape in [(rows, terms), *[(terms, columns)] * 2]]
        results = kiln.jit(products)(*(kiln.asarray(x, device=device) for x in arrays))
        for got, expected in zip(results, products(*(x.astype("f8") for x in arrays)), strict=True):
            np.testing.assert_array_equal(got.numpy(), expected)


def test_products_with_no_library(gpu):
    code = f"import os; from {__name__} import *; os.environ['KILN_CUBLASLT_LIBRARY'] = '0'; "
    run(sys.executable, "-c", code + "check_products()")


@pytest.mark.parametrize(
    ("target", "dtype", "unit"),
    [
        ("cuda:sm_90", "bfloat16", "groups"),
        ("cuda:sm_90,sm_120", "float16", "warps"),
        ("hip:gfx942", "bfloat16", "threads"),
        *[("cuda:sm_86", "bfloat16", "warps"), ("cuda:sm_75", "float16", "threads")] * SOAK,
        *[("hip:gfx1100", "float32", "threads")] * SOAK,
    ],
)
def test_the_vendors_compile_it(request, target, dtype, unit, tmp_path):
    request.getfixturevalue("real_hiprtc" if "hip" in target else "real_nvrtc")
    module = attention((2, 100, 100, 32, 32), dtype, mask="i3 <= i1")
    assert [text.split()[0] for text in schedules(target, module, tmp_path / "dump")] == [
        f"by_{unit}"
    ]


def test_a_large_product_has_tiles_unless_it_expects_a_library(gpu, tmp_path):
    module = kiln.jit(operator.matmul).module(*[kiln.Spec((256, 256), "float16")] * 2, name="f")
    assert schedules(gpu, module, tmp_path / "alone")
    relaxed = kiln.Module.parse(str(module).replace("reduce.sum", "reduce.sum.relaxed"))
    assert not schedules(gpu, relaxed, tmp_path / "library")


def test_attention_whose_scores_would_not_fit_any_gpu(real_gpu):
    length, window = 500_000, 300
    sizes = 1, length, length, 64, 64
    module = attention(sizes, "float16", mask=f"and(i3 <= i1, i1 - i3 < {window})")
    arrays = operands(sizes, "float16")
    function = on(real_gpu, module)
    results = function(*arrays)
    np.testing.assert_array_equal(function(*arrays)[0], results[0])
    # The second stretch spans two rounds of tiles.
    for start in (0, 7900, length - 600):
        stretch = slice(start, start + 600)
        whole_rows = slice(window if start else 0, None)
        offset = whole_rows.start
        check(
            lambda *_, at=stretch, rows=whole_rows: [x[:, at][:, rows] for x in results],
            [arrays[0][:, stretch][:, whole_rows], *(x[:, stretch] for x in arrays[1:])],
            mask=lambda i, j, offset=offset: (j <= i + offset) & (i + offset - j < window),
        )


@pytest.mark.parametrize("seed", range(400 if SOAK else 16 if REAL_GPU else 2))
def test_random_shapes_layouts_and_types(gpu, seed):
    """Each operand lies either way round in memory, and some are computed."""
    pick = random.Random(seed).choice
    device = HOPPER if REAL_GPU else pick([HOPPER, HOPPER, AMPERE, WIDE, NARROW])
    dtype = pick(["float16", "bfloat16", "float16", "float32"])
    heads, queries = pick([1, 3]), pick([17, 40, 64, 104])
    keys, depth, width = pick([2, 31, 64, 136, 2050]), pick([1, 8, 40, 64]), pick([1, 6, 32, 96])
    shapes = {"q": (queries, depth), "k": (keys, depth), "v": (keys, width), "b": (queries, keys)}
    axes = {"q": ("i1", "i4"), "k": ("i3", "i4"), "v": ("i3", "i2"), "b": ("i1", "i3")}
    is_symbolic = pick([False, True])
    lines = [f"symbol $n: size hint {keys}"] * is_symbolic
    length = "$n" if is_symbolic else keys
    extents = {"i1": queries, "i2": width, "i3": length, "i4": depth}
    arrays, given, read = [], [], {}
    for name, shape in shapes.items():
        arrays.append(normal((heads, *shape), dtype, len(arrays)))
        order, is_computed = pick([1, -1]), pick([False, False, True])
        own = axes[name][::order]
        lines.append(f"parameter @{name}: {dtype}[{heads}, {extents[own[0]]}, {extents[own[1]]}]")
        stored = -arrays[-1] if is_computed else arrays[-1]
        given.append(np.ascontiguousarray(stored if order == 1 else stored.mT))
        read[name] = f"float32({'neg' * is_computed}(@{name}[i0, {own[0]}, {own[1]}]))"
    mask, holds = pick(
        [
            ("true", lambda i, j: True),
            ("i3 <= i1 * 20", lambda i, j: j <= i * 20),
            ("mod(i3, 200) < i1", lambda i, j: j % 200 < i),
        ]
    )
    score = f"dot({read['q']}, {read['k']}) * 0.125:float32 + {read['b']}"
    how = "relaxed" if dtype == "float32" else "coarse"
    for part, (last, value) in enumerate([(width, read["v"]), (1, "0:float32"), (1, "0:float32")]):
        shape = f"[{heads}, {queries}, {last}] over [{length}, {depth}]"
        lines.append(f"@r{part}: float32{shape} = attend.{how}({score}, {value}, {mask})[{part}]")
    text = "\n".join(["kir 1", 'function "f" exact_layouts {', *lines, "return @r0, @r1, @r2", "}"])
    function = on(device, kiln.Module.parse(text))
    check(lambda *_: function(*given), arrays, lambda s, i, j: s + arrays[3].astype("f8"), holds)
