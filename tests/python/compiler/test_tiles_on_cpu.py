"""The CPU's tiled template: attention against float64, its masks, and products with no library."""

import operator
import random
import re
import sys

import ml_dtypes
import numpy as np
import pytest

import kiln
from tests.python.compiler import test_attention_statement as statement
from tests.python.compiler.test_cpu_levels import before_a_fence, link_for, skip_unless_it_runs
from tests.python.support.programs import SOAK, link, run

TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def normal(shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return before_a_fence(values.astype(getattr(ml_dtypes, dtype, dtype)))


def schedules(program, folder):
    program.dump(folder / "dump")
    return re.findall(r"tiled vector=.*", (folder / "dump/kernels.txt").read_text())


def attention(sizes, dtype="float32", score="%s", mask="true", symbols="", others=""):
    """A module that gives the mean, the maximum and the total. `%s` is the scaled dot product."""
    heads, queries, keys, depth, width = sizes
    wide = "float64" if dtype == "float64" else "float32"
    dot = f"dot({wide}(@q[i0, i1, i4]), {wide}(@k[i0, i3, i4])) * 0.125:{wide}"
    operands = score.replace("%s", f"({dot})")

    def stage(name, result, last, value, part):
        attend = f"attend.relaxed({operands}, {value}, {mask})[{part}]"
        shape = f"[{heads}, {queries}, {last}] over [{keys}, {depth}]"
        return f"@{name}: {result}{shape} = {result}({attend})"

    return kiln.Module.parse(f"""kir 1
function "f" {{
  {symbols}
  parameter @q: {dtype}[{heads}, {queries}, {depth}]
  parameter @k: {dtype}[{heads}, {keys}, {depth}]
  parameter @v: {dtype}[{heads}, {keys}, {width}]
  {others}
  {stage("y", dtype, width, f"{wide}(@v[i0, i3, i2])", 0)}
  {stage("max", wide, 1, f"0:{wide}", 1)}
  {stage("total", wide, 1, f"0:{wide}", 2)}
  return @y, @max, @total
}}""")


def operands(sizes, dtype="float32"):
    heads, queries, keys, depth, width = sizes
    shapes = (queries, depth), (keys, depth), (keys, width)
    return [normal((heads, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


def check(function, arrays, score=lambda s, i, j: s, mask=lambda i, j: True):
    q, k, v = (x.astype("float64") for x in arrays[:3])
    i, j = np.ogrid[: q.shape[1], : k.shape[1]]
    with np.errstate(invalid="ignore"):
        scores = np.where(mask(i, j), score(q @ k.mT * 0.125, i, j), -np.inf)
        greatest = scores.max(-1, keepdims=True, initial=-np.inf)
        terms = np.exp(scores - np.where(np.isinf(greatest), 0, greatest))
        total = terms.sum(-1, keepdims=True)
        expected = terms @ v / total, greatest, total
    for got, wanted in zip(function(*arrays), expected, strict=True):
        tolerance = TOLERANCES[got.dtype.name]
        np.testing.assert_allclose(got.astype("float64"), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((2, 128, 192, 64, 64), "float32"),
        ((3, 150, 77, 33, 5), "float32"),
        ((1, 70, 131, 256, 256), "bfloat16"),
        ((2, 37, 200, 80, 96), "float16"),
        ((2, 45, 99, 128, 127), "float64"),
        ((1, 20, 40, 1500, 1300), "float32"),
        ((1, 17, 2, 1, 1), "float32"),
    ],
)
def test_sizes_and_types(sizes, dtype, tmp_path):
    program = link("cpu", attention(sizes, dtype, mask="i3 <= i1 + 30"))
    assert schedules(program, tmp_path)
    check(program["f"], operands(sizes, dtype), mask=lambda i, j: j <= i + 30)


def test_one_program_serves_all_sizes_and_strides():
    symbols = "\n".join([*(f"symbol ${x}: size" for x in "hmnw"), "symbol $d: index min 1"])
    module = attention(("$h", "$m", "$n", "$d", "$w"), mask="i1 - i3 < 50", symbols=symbols)
    function = link("cpu", module)["f"]
    for sizes in [
        (2, 140, 130, 64, 64),
        (1, 1, 70, 300, 130),
        (1, 33, 0, 8, 8),
        (2, 0, 9, 8, 8),
        (1, 9, 9, 3, 0),
    ]:
        arrays = operands(sizes)
        for layout in (arrays, [np.asfortranarray(x) for x in arrays]):
            check(function, layout, mask=lambda i, j: i - j < 50)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_scores_and_masks_that_read_memory(dtype):
    sizes = 2, 75, 150, 32, 32
    others = f"""parameter @bias: {dtype}[2, 75, 150]
        parameter @turned: {dtype}[150, 75]
        parameter @table: float32[224]
        parameter @keep: bool[75, 150]
        parameter @part: int64[150]"""
    score = """tanh(%s) * @table[check_index(true, @part[i3], 224)] + float32(@bias[i0, i1, i3])
        + float32(@turned[i3, i1]) + @table[i3 - i1 + 74]""".replace("\n", "")
    mask = "and(@keep[i1, i3], @part[i1] <= @part[i3])"
    function = link("cpu", attention(sizes, score=score, mask=mask, others=others))["f"]
    bias, turned, table = normal((2, 75, 150), dtype), normal((150, 75), dtype), normal((224,))
    keep, part = before_a_fence(normal((75, 150)) < 1), np.arange(150) // 40
    keep[5] = keep[16:32] = False
    arrays = [*operands(sizes), bias, turned, table, keep, part]

    def modified(s, i, j):
        return (
            np.tanh(s) * table[part] + bias.astype("f8") + turned.T.astype("f8") + table[j - i + 74]
        )

    check(function, arrays, modified, lambda i, j: keep & (part[i] <= part[j]))
    part[-1] = 224
    with pytest.raises(IndexError):
        function(*arrays)


def test_scores_that_are_not_finite():
    sizes = 1, 20, 140, 8, 8
    module = attention(
        sizes, score="%s + @bias[i1, i3]", others="parameter @bias: float32[20, 140]"
    )
    bias = np.zeros((20, 140), "float32")
    bias[0] = bias[1, :100] = bias[2, 50:] = bias[3, 1:] = -np.inf
    bias[3, 0] = bias[4, 3] = bias[5, 139] = np.nan
    bias[6, 3] = bias[7, 100] = np.inf
    check(link("cpu", module)["f"], [*operands(sizes), bias], lambda s, i, j: s + bias)


@pytest.mark.parametrize(("side", "at"), [(64, "i1, i3"), (1, "i1, i3"), (1, "i3, i1")])
def test_masked_tiles_are_not_read(side, at):
    sizes, count = (1, 256, 256, 16, 16), 256 // side
    mask = f"and(i3 <= i1, @blocks[{', '.join(f'floor_div({x}, {side})' for x in at.split(', '))}])"
    others = f"parameter @blocks: bool[{count}, {count}]"
    function = link("cpu", attention(sizes, mask=mask, others=others))["f"]
    q, k, v = operands(sizes)
    blocks = np.ones((4, 4), bool)
    blocks[2:, 1] = False
    blocks = np.kron(blocks if at == "i1, i3" else blocks.T, np.ones((64 // side,) * 2, bool))
    expected = function(q, k, v, blocks)[0]
    v[:, 112:128] = np.nan
    spoilt = np.isnan(function(q, k, v, blocks)[0] - expected).any((0, 2))
    assert np.flatnonzero(spoilt).tolist() == list(range(112, 128))


class RandomMask:
    """Draws a mask as text and as an array, from positions, int32, int64 and small tables."""

    def __init__(self, seed, rows, keys, numbers):
        self.random = random.Random(seed)
        self.positions = dict(zip(("i0", "i2"), np.ogrid[:rows, :keys], strict=True))
        self.numbers = numbers

    def integer(self, dtype, depth):
        pick = self.random.choice
        suffix, array = ("", np.int64) if dtype == "index" else (f":{dtype}", np.dtype(dtype).type)
        if depth == 0:
            name, value = pick(list(self.positions.items()))
            if dtype == "index":
                return name, value
            if self.random.random() < 0.3:
                name, value = f"@numbers[floor_div({name}, 32)]", self.numbers[value // 32]
            return f"{dtype}({name})", value.astype(dtype)
        text, value = self.integer(dtype, depth - 1)
        kind = pick(["add", "sub", "mul", "min", "max", "floor_div", "mod", "abs", "select"])
        if kind == "abs":
            return f"abs({text} - 70{suffix})", abs(value - array(70))
        if kind in ("floor_div", "mod") or (kind != "select" and self.random.random() < 0.4):
            large = [2**30 + 5] * (dtype == "int32")
            constants = [7, 32, 50] if kind in ("floor_div", "mod") else [-3, 2, 40, *large]
            constant = pick(constants)
            other, operand = f"{constant}{suffix}", array(constant)
        else:
            other, operand = self.integer(dtype, depth - 1)
        if kind == "select":
            condition, holds = self.mask(0)
            return f"select({condition}, {text}, {other})", np.where(holds, value, operand)
        names = {"sub": "subtract", "mul": "multiply", "floor_div": "floor_divide"}
        names |= {"min": "minimum", "max": "maximum"}
        return f"{kind}({text}, {other})", getattr(np, names.get(kind, kind))(value, operand)

    def mask(self, depth):
        if depth > 0:
            kind = self.random.choice(["and", "and", "or", "xor"])
            (a, x), (b, y) = self.mask(depth - 1), self.mask(0)
            if self.random.random() < 0.3:
                a, x = f"not({a})", ~x
            return f"{kind}({a}, {b})", getattr(np, f"logical_{kind}")(x, y)
        dtype = self.random.choice(["index", "index", "int32", "int64"])
        (a, x), (b, y) = (self.integer(dtype, self.random.choice([0, 1, 1, 2])) for _ in "ab")
        signs = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne}
        sign = self.random.choice(["<", "<=", *signs])
        return f"({a} {sign} {b})", signs[sign](x, y)


def check_random_mask(device, seed):
    rows, keys = (150, 131) if seed % 2 else (128, 160)
    numbers = np.array([3, 90, -20, 2**62, 64])
    text, mask = RandomMask(seed, rows, keys, numbers).mask(seed % 3)
    module = kiln.Module.parse(f"""kir 1
function "f" exact_layouts {{
  parameter @v: float32[{keys}, 1]
  parameter @numbers: int64[5]
  @y: float32[{rows}, 1] over [{keys}, 1] = attend.linear(1:float32, @v[i2, 0], {text})[0]
  return @y
}}""")
    v = np.random.default_rng(seed).integers(1, 1000, (keys, 1)).astype("float32")
    got = link(device, module)["f"](*(kiln.asarray(x, device=device) for x in (v, numbers)))
    np.testing.assert_array_equal(got.numpy(), np.broadcast_to(mask, (rows, keys)) @ v, text)


@pytest.mark.parametrize("seed", range(600 if SOAK else 20))
def test_random_masks_lose_no_key(seed):
    check_random_mask("cpu", seed)


@pytest.mark.parametrize(
    "case", [(2, 2, 128, 150, 64, 64), (1, 3, 70, 45, 256, 256, "float16"), (1, 1, 99, 99, 40, 24)]
)
def test_gradients(case):
    statement.check("cpu", *case)


def test_only_gradients_that_share_their_dots_share_a_kernel(tmp_path):
    text = re.sub(r"i3 <= i1|i1 <= mod\(i3, 32\)", "true", statement.text_of(1, 1, 32, 32, 8, 8))
    assert len(schedules(link("cpu", kiln.Module.parse(text)), tmp_path)) == 3


def product(a, b, turned):
    return a @ b, turned.T @ a.T


def whole(*shape, dtype="float32"):
    return before_a_fence(np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype))


@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
def test_every_level_uses_the_template(level, tmp_path):
    sizes = 2, 70, 101, 40, 24
    others = "parameter @bias: float16[70, 101]"
    score = "%s + float32(@bias[i1, i3])"
    program = link_for(level, tmp_path, attention(sizes, "float32", score, "i3 < i1", "", others))
    assert schedules(program, tmp_path)
    skip_unless_it_runs(level)
    bias = normal((70, 101), "float16")
    check(program["f"], [*operands(sizes), bias], lambda s, i, j: s + bias, lambda i, j: j < i)


PRODUCTS = [
    (192, 96, 128, "float32"),
    (101, 203, 67, "float32"),
    (17, 333, 250, "float64"),
    (130, 140, 97, "float16"),
]


def check_products():
    for rows, columns, terms, dtype in PRODUCTS:
        shapes = (rows, terms), (terms, columns), (terms, columns)
        arrays = [whole(*shape, dtype=dtype) for shape in shapes]
        for got, expected in zip(kiln.jit(product)(*arrays), product(*arrays), strict=True):
            np.testing.assert_array_equal(got, expected)
    batched = kiln.jit(lambda a, b: a @ b.mT)
    a, b = whole(3, 1, 70, 50), whole(2, 90, 50)
    np.testing.assert_array_equal(batched(a, b), a @ b.mT)
    specs = kiln.Spec(("m", "k"), "float32"), kiln.Spec(("k", "n"), "float32")
    any_size = link("cpu", kiln.jit(operator.matmul).module(*specs, name="f"))["f"]
    for rows, columns, terms in [
        (70, 90, 0),
        (70, 90, 1000),
        (32, 99, 99),
        (33, 1, 1),
        (99, 33, 9),
    ]:
        a, b = whole(rows, terms), whole(terms, columns)
        np.testing.assert_array_equal(any_size(a, b), a @ b)


@pytest.mark.parametrize(
    ("rows", "columns", "terms", "dtype"), [*PRODUCTS, ("m", 99, 99, "float32")]
)
def test_products_have_tiles(rows, columns, terms, dtype, tmp_path):
    specs = kiln.Spec((rows, terms), dtype), kiln.Spec((terms, columns), dtype)
    assert schedules(link("cpu", kiln.jit(operator.matmul).module(*specs, name="f")), tmp_path)


def print_digest_of_long_attention():
    """Its scores would take 6 GiB, and its arguments take 2 MiB each."""
    import hashlib
    import resource
    import threading

    sizes = 1, 40_000, 40_000, 16, 16
    function = link("cpu", attention(sizes, mask="and(i3 <= i1, i1 - i3 < 100)"))["f"]
    arrays, results = operands(sizes), []
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    threading.stack_size(128 << 10)
    thread = threading.Thread(target=lambda: results.extend(function(*arrays)))
    thread.start()
    thread.join()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 20 << 10
    print(hashlib.sha256(results[0].tobytes()).hexdigest())


def test_products_with_no_library_and_long_attention_on_any_threads():
    def in_child(calls, threads):
        code = f"from {__name__} import *; {calls}"
        return run(sys.executable, "-c", code, KILN_BLAS_LIBRARY="0", KILN_NUM_THREADS=threads)

    digest = "print_digest_of_long_attention()"
    assert in_child(f"{digest}; check_products()", "3") == in_child(digest, "1")
