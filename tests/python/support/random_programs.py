"""Seeded random tensor programs, as Python source that runs under NumPy and under Kiln.

NumPy's value of each line comes with a bound on how far Kiln's may be from it. The bound is zero
for whatever must match exactly, and only such values feed comparisons, casts and indices.
"""

import itertools
import math
import random
import types
import warnings
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.python.support import philox

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = ["float32"] * 4 + ["float16", "bfloat16", "bfloat16", "float64"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
INTEGERS = ["int8", "int16", "int32", "int64", "int64", "uint8", "uint16", "uint32", "uint64"]
TYPES = FLOATS * 2 + INTEGERS + ["bool", "bool"]
SIZES = [
    1,
    1,
    1,
    2,
    2,
    3,
    4,
    5,
    7,
    8,
    12,
    16,
    17,
    24,
    32,
    33,
    64,
    65,
    100,
    128,
    130,
    256,
    768,
    1031,
]
LONG_SIZES = [2048, 4099, 8192, 20000, 40001, 65536, 140000, 270001]
MAX_ELEMENTS = 600_000


class UnsuitableError(Exception):
    """NumPy gives no answer to a line that Kiln must match."""


def require(condition):
    if not condition:
        raise UnsuitableError


def is_float(dtype):
    return dtype.kind == "f" or dtype == BFLOAT16


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def wide(x):
    return np.asarray(x).astype(np.float64)


def _in_float64(function):
    # np.where gives the memory order of an elementwise result, which a cast alone does not.
    return lambda x, **options: function(wide(np.where(True, x, x)), **options).astype(x.dtype)


def _sum(x, **options):
    return _in_float64(np.sum)(x, **options) if is_float(x.dtype) else np.sum(x, **options)


def _log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


# What the programs call `k`: Kiln itself, or these.
REFERENCE = types.SimpleNamespace(
    arange=np.arange,
    random=philox,
    sum=_sum,
    mean=_in_float64(np.mean),
    var=_in_float64(np.var),
    tanh=_in_float64(np.tanh),
    sin=_in_float64(np.sin),
    erfc=_in_float64(lambda x: np.vectorize(math.erfc, otypes=[float])(x)[()]),
    sigmoid=_in_float64(lambda x: 1 / (1 + np.exp(-x))),
    log_softmax=_in_float64(_log_softmax),
    softmax=_in_float64(lambda x, axis: np.exp(_log_softmax(x, axis))),
    astype=lambda x, name: x.astype(name),
)


@dataclass
class Line:
    kind: str  # names the function of Run that bounds its error
    target: str
    template: str  # with {0}, {1} for the operands
    operands: tuple
    axis: object = None

    def __str__(self):
        text = self.template.format(*self.operands)
        return text if self.kind == "write" else f"{self.target} = {text}"


class Run:
    """NumPy's values of a program so far, with their error bounds."""

    def __init__(self, arguments):
        self.values = {f"a{i}": a for i, a in enumerate(arguments)}
        self.errors = {name: np.zeros(a.shape) for name, a in self.values.items()}

    def step(self, line):
        operands = [self.values[name] for name in line.operands]
        errors = [self.errors[name] for name in line.operands]
        if line.kind == "write":
            # What is overwritten by exact values stays within its old bound.
            reads_target = " = " not in line.template or "{0}" in line.template.partition(" = ")[2]
            require(not any(e.any() for e in errors[0 if reads_target else 1 :]))
            require(isinstance(operands[0], np.ndarray))
            if line.axis is not None:
                require(self._size_bound(line, operands) <= MAX_ELEMENTS)
            self._execute(str(line), self.values)
            return
        require(self._size_bound(line, operands) <= 4 * MAX_ELEMENTS)
        result = self._execute(f"result = {line.template.format(*line.operands)}")
        require(result.size <= MAX_ELEMENTS and result.ndim <= 8)
        with np.errstate(all="ignore"):
            error = getattr(self, line.kind)(line, result, operands, errors)
        self.values[line.target] = result
        self.errors[line.target] = np.broadcast_to(error, result.shape)

    @staticmethod
    def _size_bound(line, operands):
        """Of a line's result, so that NumPy is not asked for a huge outer product."""
        if "np.argmax({1})" in line.template:
            return operands[0].size
        if "np.take(" in line.template or line.kind == "write":
            return operands[0].size // max(operands[0].shape[line.axis], 1) * operands[1].size
        extents = itertools.zip_longest(*(reversed(x.shape) for x in operands), fillvalue=1)
        return math.prod(map(max, extents))

    def _execute(self, source, values=None):
        scope = {"np": np, "k": REFERENCE, **(values or self.values)}
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                exec(source, scope)
        except (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError) as error:
            raise UnsuitableError from error
        return scope.get("result")

    @staticmethod
    def _rounded(result, error, ulps=1):
        require(np.isfinite(error).all() and (abs(wide(result)) + error < 6e4).all())
        tiny = float(ml_dtypes.finfo(result.dtype).smallest_normal)
        return error + ulps * epsilon(result.dtype) * (abs(wide(result)) + error + tiny)

    def exact(self, line, result, operands, errors):
        require(not any(e.any() for e in errors))
        return 0.0

    def cast(self, line, result, operands, errors):
        if errors[0].any():
            require(is_float(result.dtype))
            return self._rounded(result, errors[0])
        if is_float(operands[0].dtype) and result.dtype.kind in "iu":
            require(((wide(operands[0]) >= 0) & (wide(operands[0]) < 127)).all())
        # ml_dtypes rounds these twice.
        require(result.dtype != BFLOAT16 or (wide(operands[0]).astype("f") == operands[0]).all())
        return 0.0

    def move(self, line, result, operands, errors):
        if not any(e.any() for e in errors):
            return 0.0
        require(len({x.dtype for x in operands}) == 1)
        return abs(self._execute(f"result = {line.template.format(*line.operands)}", self.errors))

    def arithmetic(self, line, result, operands, errors):
        if not any(e.any() for e in errors):
            return 0.0
        (a, b), (ea, eb) = [abs(wide(x)) for x in operands], errors
        return self._rounded(result, a * eb + b * ea + ea * eb if "*" in line.template else ea + eb)

    def math(self, line, result, operands, errors):
        return self._rounded(result, errors[0], ulps=5 if result.itemsize > 2 else 1.5)

    def extreme(self, line, result, operands, errors):
        return errors[0].max(line.axis, initial=0).reshape(result.shape)

    def _accumulated(self, operand, error, axis):
        unit = min(epsilon(operand.dtype), epsilon(np.float32))
        return (error + 16 * unit * abs(wide(operand))).sum(axis)

    def sum(self, line, result, operands, errors):
        x = operands[0]
        if not is_float(x.dtype):
            return 0.0
        sixteenths = wide(x) * 16
        whole = not errors[0].any() and (sixteenths % 1 == 0).all()
        if whole and (abs(sixteenths).sum(line.axis) < 2**24).all():
            return 0.0
        return self._rounded(
            result, self._accumulated(x, errors[0], line.axis).reshape(result.shape)
        )

    def running_sum(self, line, result, operands, errors):
        x = operands[0]
        whole = not errors[0].any() and (wide(x) * 16 % 1 == 0).all()
        require(whole and (abs(wide(x)).sum(line.axis) < 2**20).all())
        return 0.0

    def mean(self, line, result, operands, errors):
        require(operands[0].size > 0)
        total = self._accumulated(operands[0], errors[0], line.axis).reshape(result.shape)
        return self._rounded(result, total * result.size / operands[0].size)

    def var(self, line, result, operands, errors):
        require(operands[0].size > 0)
        size = abs(wide(operands[0])).max(line.axis).reshape(result.shape)
        slack = self.extreme(line, result, operands, errors) + 4 * epsilon(np.float32) * size
        return self._rounded(result, 4 * slack * (np.sqrt(wide(result)) + slack), ulps=8)

    def softmax(self, line, result, operands, errors):
        require(operands[0].size > 0 and errors[0].max() < 0.1)
        slack = 3 * errors[0].max() + 4 * epsilon(np.float32) * (abs(wide(operands[0])).max() + 8)
        scale = 1 if "log" in line.template else wide(result)
        return self._rounded(result, slack * scale + 1e-37, ulps=2)


@dataclass
class Layout:
    """How an argument lies in its buffer, for any shape."""

    order: list
    steps: list  # 0 expands an axis, and a negative one reverses it
    padding: int
    offset: int

    def place(self, shape):
        """The buffer's length, and the strides and offset in elements."""
        strides, stride, offset = [0] * len(shape), 1, self.offset
        for axis in reversed(self.order):
            strides[axis] = stride * self.steps[axis]
            if self.steps[axis] < 0:
                offset -= strides[axis] * max(shape[axis] - 1, 0)
            if self.steps[axis] != 0:
                stride = stride * abs(self.steps[axis]) * max(shape[axis], 1) + self.padding
        return stride + self.offset, strides, offset


@dataclass
class Argument:
    dtype: str
    dimensions: list  # places in the program's list of sizes
    layout: Layout
    buffer: int  # arguments with the same one overlap


class Program:
    def __init__(self, seed, is_for_jit=False):
        self.seed = seed
        self.random = random.Random(seed)
        self.sizes = self.draw_sizes(self.random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 6]))
        self.writes = self.random.random() < 0.45
        # A Spec has no strides, so only under jit is it known whether a reshape is a view.
        self.is_for_jit = is_for_jit
        self.arguments = []
        for _ in range(self.random.randint(1, 3)):
            self.arguments.append(self._draw_argument())
        self.lines = []
        self.run = Run(self.views(self.sizes, self.buffers(self.sizes)))
        length = self.random.randint(1, 14)
        for _ in range(20 * length):
            try:
                line = self._draw_line()
                self.run.step(line)
            except UnsuitableError:
                continue
            self.lines.append(line)
            if len(self.lines) == length:
                break
        names = [line.target for line in self.lines if line.kind != "write"]
        used = {name for line in self.lines for name in line.operands}
        written = {line.operands[0] for line in self.lines if line.kind == "write"}
        chances = {name: 0.7 if name in written else 0.2 for name in used}
        self.results = [name for name in names if self.random.random() < chances.get(name, 1)]

    def __str__(self):
        parameters = ", ".join(f"a{i}" for i in range(len(self.arguments)))
        body = [*map(str, self.lines), f"return [{', '.join(self.results)}]"]
        return f"def program({parameters}):\n" + "".join(f"    {line}\n" for line in body)

    def draw_sizes(self, rank):
        while True:
            sizes = [self.random.choice(SIZES) for _ in range(rank)]
            if rank and self.random.random() < 0.25:
                sizes[self.random.randrange(rank)] = self.random.choice(LONG_SIZES)
            if rank and self.random.random() < 0.03:
                sizes[self.random.randrange(rank)] = 0
            if math.prod(max(size, 1) for size in sizes) <= MAX_ELEMENTS // 2:
                return sizes

    def buffers(self, sizes):
        """Fresh data. Quarters keep most float sums exact, whatever their order."""
        generator = np.random.default_rng(self.seed)
        lengths = {}
        for a in self.arguments:
            length = a.layout.place([sizes[d] for d in a.dimensions])[0]
            lengths[a.buffer, a.dtype] = max(length, lengths.get((a.buffer, a.dtype), 0))
        buffers = {}
        for (buffer, name), length in lengths.items():
            data = generator.integers(-12, 13, length)
            if is_float(np.dtype(name)):
                data = data / 4 if generator.random() < 0.7 else generator.normal(size=length)
                if generator.random() < 0.1:
                    data[generator.integers(0, length, 3)] = [np.nan, np.inf, -np.inf]
            buffers[buffer] = data > 0 if name == "bool" else data.astype(name)
        return buffers

    def views(self, sizes, buffers, view=None):
        def numpy_view(buffer, shape, strides, offset):
            size = buffer.itemsize
            return np.ndarray(
                shape, buffer.dtype, buffer, offset * size, [s * size for s in strides]
            )

        views = []
        for a in self.arguments:
            shape = tuple(sizes[d] for d in a.dimensions)
            _, strides, offset = a.layout.place(shape)
            views.append((view or numpy_view)(buffers[a.buffer], shape, tuple(strides), offset))
        return views

    def _draw_argument(self):
        r = self.random
        dimensions = list(range(len(self.sizes)))
        if self.arguments and r.random() < 0.4:
            dimensions = dimensions[r.randint(0, len(dimensions)) :]
        rank = len(dimensions)
        layout = Layout(list(range(rank)), [1] * rank, 0, 0)
        if r.random() < 0.3:
            r.shuffle(layout.order)
        if r.random() < 0.3:
            steps = [1, 1, 1, 2, -1] + ([] if self.writes else [0])
            layout.steps = [r.choice(steps) for _ in range(rank)]
            layout.padding, layout.offset = r.choice([0, 0, 3, 8]), r.choice([0, 0, 1, 8])
        if self.writes and self.arguments and r.random() < 0.3:
            first = self.arguments[0]
            return Argument(first.dtype, dimensions, layout, first.buffer)
        same = self.arguments and r.random() < 0.6
        dtype = self.arguments[0].dtype if same else r.choice(TYPES)
        return Argument(dtype, dimensions, layout, len(self.arguments))

    def _pick(self):
        names = list(self.run.values)
        name = self.random.choice(names[-2:] if self.random.random() < 0.6 else names)
        return name, self.run.values[name]

    def _line(self, kind, template, *operands, axis=None):
        return Line(kind, f"v{len(self.lines)}", template, operands, axis)

    def _draw_line(self):
        makers = [self._binary] * 5 + [self._view] * 4 + [self._reduction] * 4
        makers += [self._unary, self._unary, self._join, self._gather, self._row, self._sort]
        writers = [self._write] * 3 + [self._overwrite] * 3 + [self._write_row] * 2
        makers += [self._scan]
        writers += [self._scatter] * 3
        return self.random.choice(makers + writers * self.writes)(*self._pick())

    def _unary(self, name, x):
        r = self.random
        if r.random() < 0.4:
            return self._line("cast", f"k.astype({{0}}, {r.choice(TYPES)!r})", name)
        if x.dtype in (np.float16, np.float32) and r.random() < 0.15:
            stored = f"k.astype({{0}}, {r.choice(FLOAT8)!r}){r.choice(['', '.T', '[..., ::-1]'])}"
            return self._line("exact", f"k.astype({stored}, {r.choice(FLOATS)!r})", name)
        if is_float(x.dtype) and r.random() < 0.5:
            return self._line(
                "math", f"k.{r.choice(['tanh', 'sin', 'sigmoid', 'erfc'])}({{0}})", name
            )
        forms = ["-{0}", "abs({0})", "np.square({0})"] if x.dtype != bool else ["~{0}"]
        if x.dtype != BFLOAT16:
            forms += ["{0} * 2 + 1", "{0} * 0.5", "np.clip({0}, 1, 5)", "{0} > 0", "{0} // 3"]
            forms += ["{0} + k.arange({0}.shape[-1])", "{0} * {0}.shape[0]"]
            forms += [f"{{0}} + k.random.uniform({self.seed}, {{0}}.shape, 'float32')"]
        return self._line("exact", r.choice(forms), name)

    def _binary(self, name, x):
        r = self.random
        other, y = self._pick()
        require(x.dtype == y.dtype or BFLOAT16 not in (x.dtype, y.dtype))

        if r.random() < 0.65:
            return self._line("arithmetic", f"{{0}} {r.choice('+-*')} {{1}}", name, other)
        forms = ["np.maximum({0}, {1})", "np.minimum({0}, {1})", "np.where({0} < {1}, {0}, {1})"]
        forms += ["{0} == {1}", "{0} >= {1}"]
        if not is_float(x.dtype) and not is_float(y.dtype):
            forms += ["{0} // {1}", "{0} % {1}", "{0} ^ {1}", "{0} & {1}"]
        if BFLOAT16 not in (x.dtype, y.dtype):
            forms += ["{0} / np.where({1} == 0, 1, {1})"]
        return self._line("exact", r.choice(forms), name, other)

    def _sort(self, name, x):
        require(x.ndim > 0 and x.dtype != BFLOAT16)
        axis = self.random.randrange(x.ndim)
        forms = [
            f"np.sort({{0}}, {axis}, stable=True)",
            f"np.argsort({{0}}, {axis}, stable=True)",
            f"np.searchsorted(np.sort({{0}}[{'0, ' * (x.ndim - 1)}:]), {{0}})",
            "np.isin({0}, {0}[::3])",
        ]
        return self._line("exact", self.random.choice(forms), name)

    def _slices(self, x):
        forms = [":", ":", ":", "1:", ":-1", "::2", "::-1", "2:9", "-5:", "9:1:-3", ":1", "0", "-1"]
        return ", ".join(self.random.choice(forms) for _ in range(x.ndim)) or "..."

    def _view(self, name, x):
        r = self.random
        require(x.ndim > 0)
        axis = r.randrange(x.ndim)
        before, after = f"{{0}}.shape[:{axis}]", f"{{0}}.shape[{axis + 2}:]"
        factor = r.choice([2, 3, 4, 8])
        copy = "" if self.is_for_jit and r.random() < 0.7 else ".copy()"
        forms = [
            f"np.transpose({{0}}, {r.sample(range(x.ndim), x.ndim)})",
            f"np.swapaxes({{0}}, {axis}, -1)",
            f"{{0}}[{self._slices(x)}]",
            f"{{0}}[{self._slices(x)}]",
            f"np.flip({{0}}, {axis})",
            f"np.roll({{0}}, {r.randint(-9, 9)}, {axis})",
            f"np.expand_dims({{0}}, {axis})",
            f"np.broadcast_to({{0}}[..., None], (*{{0}}.shape, {factor}))",
            f"np.repeat({{0}}, {factor}, {axis})",
            f"{{0}}.reshape(-1){copy}",
            f"{{0}}.reshape(*{before}, -1, *{after}){copy}",
            f"{{0}}.reshape(*{before}, {factor}, -1, *{{0}}.shape[{axis + 1}:]){copy}",
            f"{{0}}.reshape({{0}}.shape[::-1]){copy}",
            f"np.squeeze({{0}}[{':, ' * axis}:1], {axis})",
        ]
        return self._line("move", r.choice(forms), name)

    def _join(self, name, x):
        r = self.random
        require(x.ndim > 0)
        other, y = self._pick()
        require(x.dtype == y.dtype)
        axis = r.randrange(x.ndim)
        widths = [(r.choice([0, 1, 8]), r.choice([0, 3])) for _ in range(x.ndim)]
        require(math.prod(n + sum(w) for n, w in zip(x.shape, widths, strict=True)) < MAX_ELEMENTS)
        forms = [
            f"np.concatenate([{{0}}, {{1}}], {axis})",
            f"np.concatenate([{{0}}, {{1}}, {{0}}], {axis})",
            f"np.stack([{{0}}, {{1}}], {r.choice([axis, -1])})",
            f"np.pad({{0}}, {widths}, constant_values=1)",
        ]
        return self._line("move", r.choice(forms), name, other)

    def _gather(self, name, x):
        other, index = self._pick()
        require(x.ndim > 0 and x.size > 0)
        axis = self.random.randrange(x.ndim)
        size = f"{{0}}.shape[{axis}]"
        wrapped = f"k.astype({{1}}, 'int64') % (2 * {size}) - {size}"
        forms = [f"np.take_along_axis({{0}}, np.argmax({{0}}, {axis}, keepdims=True), {axis})"]
        if not is_float(index.dtype):
            forms += [f"np.take({{0}}, {wrapped}, {axis})"]
            forms += [f"np.take_along_axis({{0}}, {wrapped}, {axis})"]
        return self._line("exact", self.random.choice(forms), name, other, axis=axis)

    def _chosen(self, x):
        """`{0}` at positions that the data of `{1}` chooses, along one axis or two."""
        r = self.random
        require(x.ndim > 0)
        key = [r.choice([":", ":", "::-1", "1:"]) for _ in range(x.ndim)]
        for axis in r.sample(range(x.ndim), min(r.choice([1, 1, 2]), x.ndim)):
            size = f"{{0}}.shape[{axis}]"
            key[axis] = f"np.argmax({{1}}) % {size}" + r.choice(["", f" - {size}"])
        return f"{{0}}[{', '.join(key)}{r.choice(['', ', ...', ', None'])}]"

    def _row(self, name, x):
        return self._line("exact", self._chosen(x), name, self._pick()[0])

    def _reduction(self, name, x):
        r = self.random
        require(x.ndim > 0)
        axis = r.choice([-1, 0, r.randrange(x.ndim)])
        if is_float(x.dtype) and r.random() < 0.25:
            function = r.choice(["softmax", "log_softmax"])
            return self._line("softmax", f"k.{function}({{0}}, axis={axis})", name)
        choices = [("sum", "k.sum")] * 3 + [("extreme", "np.max"), ("extreme", "np.min")]
        choices += [("exact", r.choice(["np.argmax", "np.argmin", "np.any", "np.all"]))]
        choices += [("mean", "k.mean"), ("var", "k.var")] if is_float(x.dtype) else []
        choices += [] if is_float(x.dtype) else [("exact", "np.prod")]
        kind, function = r.choice(choices)
        if r.random() < 0.35:
            several = tuple(r.sample(range(x.ndim), r.randint(1, x.ndim)))
            axis = None if "arg" in function or r.random() < 0.3 else several
        call = f"{function}({{0}}, axis={axis}, keepdims={r.random() < 0.7})"
        return self._line(kind, call, name, axis=axis)

    def _scan(self, name, x):
        require(x.ndim > 0 and x.dtype != BFLOAT16)
        forms = ["np.maximum.accumulate", "np.minimum.accumulate"]
        if not is_float(x.dtype):
            forms += ["np.cumsum", "np.cumsum", "np.cumprod"]
        axis = self.random.randrange(x.ndim)
        if x.itemsize > 2 and is_float(x.dtype) and self.random.random() < 0.6:
            return self._line("running_sum", f"np.cumsum({{0}}, {axis})", name, axis=axis)
        return self._line("exact", f"{self.random.choice(forms)}({{0}}, {axis})", name)

    def _scatter(self, name, x):
        """Along one axis, at positions that the data of `{1}` chooses."""
        r = self.random
        other, index = self._pick()
        require(x.ndim > 0 and x.size > 0 and index.ndim > 0 and not is_float(index.dtype))
        axis = r.randrange(x.ndim)
        require(x.dtype != BFLOAT16)
        size = f"{{0}}.shape[{axis}]"
        at = f"k.astype({{1}}, 'int64').reshape(-1) % (2 * {size}) - {size}"
        key = f"({'slice(None), ' * axis}{at},)"
        value = r.choice([f"np.flip({{0}}[{key}])", "np.max({0})"])
        forms = [f"{{0}}[{key}] = {value}", f"np.maximum.at({{0}}, {key}, {value})"]
        forms += [] if is_float(x.dtype) else [f"np.add.at({{0}}, {key}, {value})"] * 2
        return self._line("write", r.choice(forms), name, other, axis=axis)

    def _write(self, name, x):
        r = self.random
        target = r.choice([f"a{r.randrange(len(self.arguments))}", self._pick()[0]])
        require(self.run.values[target].dtype == x.dtype and x.ndim > 0)
        place = self._slices(self.run.values[target])
        forms = ["{0}[...] = {1}", "{0} += {1}", f"{{0}}[{place}] = {{1}}[{place}]"]
        forms += [f"{{0}}[{place}] = 1", "{0}[...] = np.flip({1})"]
        # NumPy itself mishandles an overlap in one dimension unless it is given a copy.
        return self._line("write", r.choice(forms).replace("{1}", "{1}.copy()"), target, name)

    def _overwrite(self, name, x):
        """All of a tensor, often a reduction's result, through a view of another rank."""
        r = self.random
        forms = ["{0}[None]", "{0}[..., None][...]", "{0}[None, ..., None].T[...]", "{0}[...]"]
        if self.is_for_jit:
            forms += ["{0}.reshape(-1)[:]", "{0}.reshape(1, -1, 1)[0]", "{0}.T.ravel()[::-1]"]
        if 1 in x.shape:
            forms += [f"np.squeeze({{0}}, {x.shape.index(1)})[...]"] * 3
        other, y = self._pick()
        value = r.choice(["1", "np.max({1})"] if x.dtype == y.dtype else ["1"])
        operands = (name, other) if "{1}" in value else (name,)
        return self._line(
            "write", f"{r.choice(forms)} {r.choice(['=', '=', '+='])} {value}", *operands
        )

    def _write_row(self, name, x):
        row = self._chosen(x)
        forms = [f"{row} = 1", f"{row} += {row}.copy()", f"{row}[..., ::2] = 0"]
        forms += [f"{row} = np.flip({row}).copy()"]
        return self._line("write", self.random.choice(forms), name, self._pick()[0])
