"""Draws small PyTorch programs, with their arguments, from a seed.

A line is drawn from a template and kept if eager can run it. Most lines give the same bits however
they are compiled. The rest, such as sums and math functions, may differ in the last places, and
what they give goes only into operations that do not magnify such a difference.
"""

import dataclasses
import math
import random
import re

from tests.python.support.torch_support import torch

FLOATS = ["float32"] * 5 + ["float64", "float16", "bfloat16"]
OTHERS = ["int64", "int64", "int32", "int16", "int8", "uint8", "bool"]
SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 17, 33]
SPECIAL_VALUES = [math.inf, -math.inf, math.nan, 3e9, -3e9, 300.5, -0.0, 1e20]
SCOPE = {"torch": torch, "F": torch.nn.functional}
MAX_ELEMENTS = 20_000
MAX_INEXACT = 200  # the largest magnitude that an inexact operation may meet

# In a template, A, B and C are tensors, of which B and C broadcast with A if they can. D and E are
# axes of A, I is a tensor of indices, and the other capitals are in `Program._word`.
VIEWS = """
    A.transpose(D, E); A.unsqueeze(D); A.squeeze(D); A.squeeze(); A.select(D, J); A[None]; A.mT
    A[J:]; A[..., :J]; A[::2]; A[..., 1::3]; A.narrow(D, 0, 1); A.flatten(); A.reshape(-1, 1)
    A.view(-1); A.reshape(A.shape[::-1]); A.movedim(D, E); A.diagonal(J); A.unfold(D, 2, N)
    A.expand(2, *A.shape); A.expand_as(B); A.chunk(2, D)[-1]; A.split(2, D)[0]; A.unbind(D)[J]
    A.contiguous(); A.detach(); A.view_as(A); A.flatten(D); A.unflatten(D, (1, -1)); A[..., J]
"""
ARRANGEMENTS = """
    A.clone(); A.flip(D); A.roll(J, D); A.roll(J); A.repeat(2, *[1] * A.dim()); A.tril(J); A.triu(J)
    torch.cat([A, B], D); torch.stack([A, B], D); F.pad(A, (J, N), value=S); A.repeat_interleave(2)
    F.pad(A, (1, 1), mode='reflect'); F.pad(A, (2, 0), mode='replicate'); A.diag_embed(); A.rot90()
    A[I]; A[..., I]; A[I, I]; A.index_select(D, I); A.take(I); F.embedding(I, A)
    A.gather(-1, I.expand(*A.shape[:-1], -1)); A.index_fill(D, I, S); A.select_scatter(B, D, J)
    A.masked_fill(M, S); torch.where(M, A, B); torch.where(M, A, S); A.to(G); A.slice_scatter(B, D)
    F.interpolate(A, scale_factor=2); F.unfold(A, 2, padding=1)
    A.index_copy(D, I[:1], A.narrow(D, 0, 1)); A.scatter(-1, I.expand(*A.shape[:-1], -1), S)
"""
SMOOTH = """
    A + B; A - B; A * B; A + S; S - A; A * S; A / 4; -A; A.square(); torch.add(A, B, alpha=2)
    A.sub(S, alpha=2)
"""
STEPS = """
    A.abs(); A.relu(); A.floor(); A.ceil(); A.round(); A.trunc(); A.sign(); A.frac(); A.to(T)
    A.to(T); A / (B + 0); A // (B + 0); A % B; A.fmod(B); A // S; A % S; A / S; S // (A + 0)
    A.div(B + 0, rounding_mode='trunc'); A.maximum(B); A.minimum(B); A.fmax(B); A.clamp(S, S)
    A.clamp(min=B); A.clamp_max(S); A < B; A == B; A >= S; A != S; A & B; A | B; A ^ S; ~A; A << N
    A >> B; A.logical_and(B); A.logical_not(); A.isnan(); A.isfinite(); A.nan_to_num(); A ** 2
    F.hardtanh(A); F.relu6(A); F.threshold(A, S, S); F.hardshrink(A); A.heaviside(B)
    A.amax(X, K); A.amin(X, K); A.max(); A.argmax(D, K); A.argmin(); A.max(D, K)[0]; A.min(D, K)[1]
    A.any(D, K); A.all(); A.count_nonzero(D); A.aminmax(dim=D, keepdim=K)[1]; M.sum(X, K)
    A.long().sum(X, K); A.long().cumsum(D); A.int().prod(D, K); A.long() ** J; A.int() ** B.int()
    A.sort(dim=D, stable=True)[1]; torch.full_like(A, S); A.new_full((2, 1), S); torch.zeros_like(A)
    A.sort(D).values; A.topk(1, D).values; A.median(D, K).values; A.nanmedian(); torch.isin(A, B)
    torch.bucketize(A, B.flatten(), right=K)
    torch.arange(A.size(D), device=A.device); A * A.size(D); A + A.numel(); F.one_hot(I, 3)
    F.max_pool1d(A, 3, N, 1); F.max_pool2d(A, 2, 1, 1, return_indices=True)[1]
    A.cummax(D)[0]; A.cummin(D)[1]; A.int().cumprod(D); A.masked_scatter(M, A.flip(D))
    A.long().index_add(D, I, A.long().index_select(D, I)); A.index_put((A[..., 0] > 0,), A[0])
    A.float().histc(5, -2, 3); A.nonzero_static(size=4)
    A.index_reduce(D, I, A.flip(D).index_select(D, I), 'amax')
"""
INEXACT = """
    A.tanh(); A.sigmoid(); A.sin(); A.cos(); A.atan(); A.erf(); F.gelu(A); F.silu(A); F.softplus(A)
    F.elu(A); F.mish(A); F.logsigmoid(A); A.tanh().exp(); (A * A + 1).log(); (A * A + 1).rsqrt()
    (A * A + 1) ** 0.5; A.logaddexp(B); A.lerp(B, 0.25); A.addcmul(B, C, value=2); F.glu(A, D)
    A.sum(X, K); A.sum(); A.mean(X, K); A.sum(D, dtype=G); A.nansum(X, K); A.logsumexp(X, K)
    A.var(X, correction=0, keepdim=K); A.cumsum(D); A.softmax(D); A.log_softmax(D); A.trace()
    A.erfc(); (A * A + 1).lgamma(); (A * A + 1).digamma(); torch.special.i0e(A); A @ B.mT[..., 0]
    F.avg_pool1d(A, 3, 2, 1); F.adaptive_avg_pool2d(A, (2, 3)); F.interpolate(A, 5, mode='linear')
    F.mse_loss(A, B); F.smooth_l1_loss(A, B); A @ B.mT; F.cross_entropy(A, I[:1].expand(len(A)))
    A.logcumsumexp(D); A.index_add(D, I, A.index_select(D, I)); A.index_put((I,), A[I], True)
"""
# These magnify differences in their operands, or have corners.
NORMS = """
    A.norm(dim=X, keepdim=K); A.norm(P, X, K); torch.linalg.vector_norm(A, P, X, K); A.norm()
    A.std(X, keepdim=K); torch.var_mean(A, X, keepdim=K)[0]; F.normalize(A, dim=D, eps=0.5)
    F.layer_norm(A, A.shape[-1:], eps=0.1); F.layer_norm(A, A.shape[-1:], B, C, 0.1); A.dist(B)
    F.rms_norm(A, A.shape[-1:], eps=0.1); F.group_norm(A, 1, eps=0.1); F.instance_norm(A, eps=0.1)
    F.batch_norm(A, None, None, A.new_ones(A.size(1), dtype=G), training=True, eps=0.1)
    A.renorm(2, D, 1.3); F.leaky_relu(A); F.hardswish(A); A.tanh().prod(D, K); A.xlogy(B.abs() + 1)
"""
WRITES = """
    A.add_(B); A.mul_(S); A.sub_(S); A.copy_(B); A.zero_(); A.fill_(S); A.neg_(); A.clamp_(min=S)
    A.masked_fill_(M, S); A[J].add_(1); A[..., J:].mul_(2); A.transpose(D, E).copy_(B); A.relu_()
    A[None].fill_(S); A.view(-1)[::2].zero_(); A.diagonal().add_(S); A.index_fill_(D, I, S)
    torch.add(B, C, out=A); A.tril_(); A[J].copy_(A[0] * 2); A.select(D, J).copy_(B)
    A.index_put_((I,), A[0] * 2); A.index_copy_(D, I[:1], A.narrow(D, 0, 1) + 1)
"""


@dataclasses.dataclass(frozen=True)
class Kind:
    templates: list
    weight: int
    takes_inexact: bool = False
    is_inexact: bool = False
    writes: bool = False


def _kind(text, weight, **traits):
    return Kind([each.strip() for each in re.split("[;\n]", text.strip())], weight, **traits)


KINDS = [
    _kind(VIEWS, 5, takes_inexact=True),
    _kind(ARRANGEMENTS, 4, takes_inexact=True),
    _kind(SMOOTH, 3, takes_inexact=True),
    _kind(STEPS, 6),
    _kind(INEXACT, 3, takes_inexact=True, is_inexact=True),
    _kind(NORMS, 2, is_inexact=True),
    _kind(WRITES, 3, writes=True),
]


@dataclasses.dataclass(frozen=True)
class Argument:
    name: str
    dtype: str
    axes: tuple  # of each, its place among the program's sizes
    layout: str = "contiguous"
    requires_grad: bool = False
    content: str = "ordinary"

    def make(self, sizes, seed, device):
        """The argument and the tensor that it is a view of."""
        shape = [sizes[axis] for axis in self.axes]
        whole, view = {
            "contiguous": (shape, lambda x: x),
            "reversed": (shape[::-1], lambda x: x.permute(*reversed(range(x.dim())))),
            "rotated": (shape[1:] + shape[:1], lambda x: x.movedim(-1, 0)),
            "strided": ([*shape, 2], lambda x: x[..., 1]),
            "offset": ([2, *shape], lambda x: x[1]),
            "padded": ([size + 1 for size in shape], lambda x: x[(slice(1, None),) * x.dim()]),
            "expanded": (shape[1:], lambda x: x.expand(shape)),
        }[self.layout]
        rng = random.Random(f"{seed} {self.name}")
        values = torch.tensor([self._element(rng) for _ in range(math.prod(whole))])
        memory = values.to(getattr(torch, self.dtype)).view(whole).to(device, copy=True)
        return view(memory).detach().requires_grad_(self.requires_grad), memory

    def _element(self, rng):
        if self.content == "indices":
            return rng.randrange(2)
        if self.content == "wild indices":
            return rng.randint(-2, 4)
        if self.content == "special" and rng.random() < 0.3:
            return rng.choice(SPECIAL_VALUES)
        if "float" in self.dtype:
            return rng.randint(-40, 40) / 10
        return rng.randrange(2) if self.dtype == "bool" else rng.randint(-5, 5)


def memory_of(tensor):
    return tensor.untyped_storage()._cdata


def _can_broadcast(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))


def _repeats_elements(x):
    places = torch.arange(x.untyped_storage().nbytes() // x.itemsize)
    return places.as_strided(x.shape, x.stride()).unique().numel() < x.numel()


class Program:
    """With `bad_indices`, some programs index out of range, which a GPU would not survive."""

    def __init__(self, seed, *, bad_indices=True):
        rng = self._rng = random.Random(seed)
        self.seed = seed
        self.dynamic = seed % 3 == 1
        self.gradients = seed % 4 == 2
        self._may_fail = rng.random() < 0.15
        self._bad_indices = bad_indices
        first = [0 if rng.random() < 0.03 else rng.choice(SIZES) for _ in range(3)]
        others = [[size + step * (size > 1) for size in first] for step in (1, 6)]
        if rng.random() < 0.15:
            others[1][rng.randrange(3)] = rng.randrange(2)
        self.calls = [[*sizes, 1] for sizes in ([first, *others] if self.dynamic else [first])]
        self.arguments = [self._argument(f"x{k}") for k in range(rng.randint(1, 3))]
        wild = self._may_fail and bad_indices and rng.random() < 0.5
        content = "wild indices" if wild else "indices"
        self.arguments.append(Argument("at", "int64", (rng.randrange(4),), content=content))
        self.lines = []
        self.inexact = set()
        self.precision = 0.0  # the epsilon of the coarsest float
        self.magnitude = 1.0  # the largest that an inexact operation meets
        self._draw_lines(rng.randint(3, 12))
        made = [f"v{k}" for k in range(len(self.lines))]
        self.results = [name for name in made[:-1] if rng.random() < 0.5] + made[-1:]

    def __str__(self):
        head = f"def program({', '.join(each.name for each in self.arguments)}, n, r):"
        return "\n    ".join([head, *self.lines, f"return [{', '.join(self.results)}]\n"])

    def function(self):
        scope = dict(SCOPE)
        exec(str(self), scope)
        return scope["program"]

    def inputs(self, sizes, device="cpu"):
        """The arguments, and the tensors that own their memory."""
        return zip(*(each.make(sizes, self.seed, device) for each in self.arguments), strict=True)

    def numbers(self, sizes):
        """The last two arguments, a Python int and a float, which change with the sizes."""
        step = self.calls.index(sizes)
        return {"n": (2, 5, -3)[step], "r": (0.3, 1.7, -0.1)[step]}

    def _argument(self, name):
        rng = self._rng
        dtype = rng.choice(FLOATS if self.gradients and name == "x0" else FLOATS + OTHERS)
        rank = rng.choice([0, 1, 1, 2, 2, 2, 3, 3])
        axes = [rng.randrange(4) if rng.random() < 0.25 else k for k in range(3 - rank, 3)]
        layouts = ["reversed", "rotated", "strided", "offset", "padded", "expanded"]
        layout = rng.choice(layouts) if rank and rng.random() < 0.5 else "contiguous"
        is_special = "float" in dtype and not self.gradients and rng.random() < 0.2
        learns = self.gradients and "float" in dtype and (name == "x0" or rng.random() < 0.6)
        content = "special" if is_special else "ordinary"
        return Argument(name, dtype, tuple(axes), layout, learns, content)

    def _run(self, sizes, lines):
        names = [each.name for each in self.arguments]
        values = dict(zip(names, next(self.inputs(sizes)), strict=True))
        for line in lines:
            exec(line, SCOPE | self.numbers(sizes), values)
        return values

    def _draw_lines(self, count):
        rng = self._rng
        runs = [self._run(sizes, []) for sizes in self.calls]
        while len(self.lines) < count:
            (kind,) = rng.choices(KINDS, [kind.weight for kind in KINDS])
            name = f"v{len(self.lines)}"
            text, operands = self._expression(kind, runs[0])
            line = f"{name} = {text}"
            inexact = kind.is_inexact or not self.inexact.isdisjoint(operands)
            try:
                if kind.writes:  # on copies, since it may be rejected
                    tried = [self._run(sizes, [*self.lines, line]) for sizes in self.calls]
                else:
                    tried = [
                        run | {name: eval(text, SCOPE | self.numbers(sizes), run)}
                        for sizes, run in zip(self.calls, runs, strict=True)
                    ]
            except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError) as error:
                if self._may_end_in(error) and not inexact and not kind.writes:
                    self.lines.append(line)
                    return
                continue
            met = [run[each] for run in tried for each in (name, *operands)]
            if all(self._suits(x, inexact) for x in met) and self._is_defined(kind, tried, name):
                runs = tried
                self._keep(line, name, met, inexact)

    def _may_end_in(self, error):
        """Of the errors that only values cause. Dynamo finds the others before any backend."""
        pattern = "ZeroDivision|without overflow|negative integer powers"
        if self._bad_indices:
            pattern += "|out of range in self|out of bounds|Class values"
        return self._may_fail and re.search(pattern, str(error)) is not None

    @staticmethod
    def _suits(x, inexact):
        if x.numel() > MAX_ELEMENTS or x.dim() > 6:
            return False
        return not inexact or bool((x.detach().double().abs() <= MAX_INEXACT).all())

    @staticmethod
    def _is_defined(kind, runs, name):
        """Eager does not always notice a write that races with itself, or that resizes."""
        return not kind.writes or not any(_repeats_elements(run[name]) for run in runs)

    def _keep(self, line, name, met, inexact):
        self.lines.append(line)
        if inexact:
            self.inexact.add(name)
        for x in met:
            if x.is_floating_point() and (inexact or self.gradients):
                self.precision = max(self.precision, torch.finfo(x.dtype).eps)
                finite = x.detach().nan_to_num(0, 0, 0).abs()
                self.magnitude = max(self.magnitude, finite.max().item() if x.numel() else 0)

    def _expression(self, kind, values):
        """A filled template, and the tensors whose values go into its result."""
        rng = self._rng
        template = rng.choice(kind.templates)
        tensors = [name for name in values if name != "at"]
        exact = [name for name in tensors if name not in self.inexact]
        usable = tensors if kind.takes_inexact else exact
        a = rng.choice(usable[-3:] if rng.random() < 0.5 else usable)
        x = values[a]
        fitting = [name for name in usable if _can_broadcast(x, values[name])]
        if kind.writes:
            fitting = [name for name in fitting if memory_of(values[name]) != memory_of(x)]
        if "out=" in template:
            fitting = [name for name in fitting if values[name].shape == x.shape]
        if not fitting:
            fitting = [f"{a}.flip(-1)"]
        mask = rng.choice([name for name in exact if _can_broadcast(x, values[name])] or ["at"])
        names = {"A": a, "B": rng.choice(fitting), "C": rng.choice(fitting), "I": "at"}
        names["M"] = f"({mask} > 0)"
        text = re.sub(
            r"\b(?!F\.)[A-Z]\b", lambda word: names.get(word[0]) or self._word(word[0], x), template
        )
        operands = [names[k] for k in "ABC" if re.search(rf"\b{k}\b", template)]
        return text, [name for name in operands if name in values]

    def _word(self, letter, x):
        rng, rank = self._rng, max(x.dim(), 1)
        if letter in "DE" or (letter == "X" and rng.random() < 0.6):
            return str(rng.randrange(-rank, rank))
        if letter == "X":
            axes = rng.sample(range(rank), rng.randint(1, rank))
            return str([axis - rank * rng.randrange(2) for axis in axes])
        if letter == "S" and rng.random() < 0.12 and not self.gradients:
            return rng.choice(["200", "-129", "70000", "(-1e9)", "2**40", "1e39", "torch.inf"])
        if letter == "S" and self.dynamic and rng.random() < 0.4:
            return rng.choice(["n", "r", "(n * n - 4)", "(n / 7 * 0.3)", "(1 - r)"])
        choices = {
            "J": ["0", "1", "-1", "2", "(-2)"],
            "N": ["1", "2", "3"],
            "K": ["True", "False"],
            "P": ["0", "1", "2", "3", "torch.inf"],
            "S": ["0", "1", "2", "(-1)", "3", "(-3)", "0.5", "(-1.25)", "0.3", "2.0", "True"],
            "G": [f"torch.{name}" for name in FLOATS],
            "T": [f"torch.{name}" for name in FLOATS[4:] + OTHERS],
        }
        return rng.choice(choices[letter])
