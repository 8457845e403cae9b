"""A graph that an earlier compile has traced is found in the disk cache, and is never stale."""

import contextlib
import sys

import pytest

from tests.python.support.programs import run
from tests.python.support.torch_support import (  # noqa: F401
    assert_same,
    compiled,
    counting,
    torch,
    torch_device,
    with_gradients,
)

F = torch.nn.functional


@pytest.fixture(name="traces")
def cache_in_a_folder(tmp_path, monkeypatch):
    """A list that grows with each graph that is traced."""
    from kiln._torch.tracing import aot

    monkeypatch.setenv("KILN_CACHE", "1")
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "kiln"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    traced, trace = [], aot._Tracing.run
    monkeypatch.setattr(aot._Tracing, "run", lambda self: (traced.append(1), trace(self))[1])
    torch.compiler.reset()
    return traced


def anew(function, **options):
    """As in another process, but for what the disk holds."""
    torch.compiler.reset()
    return compiled(function, **options)


def normal(device, *shapes, **options):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device, **options) for shape in shapes]


def test_a_hit_keeps_what_tracing_found(device, traces):
    def step(x, w, count):
        count.data.add_(1)
        hidden = F.dropout(x @ w.t() + torch.tensor([1.0, 2.0, 3.0], device=x.device))
        loss = torch.utils.checkpoint.checkpoint(torch.sin, hidden, use_reentrant=False).sum()
        return hidden * 2, loss, loss, x[0]

    def use(function):
        x, w = normal(device, (5, 4), (3, 4), requires_grad=True)
        count = torch.zeros((), device=device)
        results = function(x, w, count)
        results[1].backward()
        assert results[1] is results[2]
        assert results[3]._base is x
        return results, x.grad, w.grad, count, count._version, torch.rand(2, device=device)

    for _ in range(2):
        assert_same(use(anew(step)), use(step))
    assert len(traces) == 1


def test_a_hit_compiles_other_forms_of_the_backward_pass(device, traces):
    def layers(x):
        hidden = x.sin()
        return hidden, (hidden * hidden).sum()

    def use(function):
        (x,) = normal(device, 4, requires_grad=True)
        hidden, loss = function(x)
        hidden.retain_grad()
        loss.backward()
        (slope,) = torch.autograd.grad(function(x)[1], x, create_graph=True)
        return hidden.grad, x.grad, torch.autograd.grad(slope.sum(), x)

    anew(layers)(*normal(device, 4, requires_grad=True))
    assert_same(use(anew(layers)), use(layers))
    assert len(traces) == 1


def test_inference_under_autocast_keeps_the_types_that_were_traced(device, traces):
    def exact(x):
        with torch.autocast(device, enabled=False):
            return (x @ x).sin()

    (x,) = normal(device, (64, 64))
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            assert_same(anew(exact)(x), exact(x), rtol=1e-4, atol=1e-4)
    assert len(traces) == 1


def test_a_hit_brings_the_guards_that_the_compile_added(device, traces):
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k) * q.shape[2]

    def use(function, *lengths):
        for length in lengths:
            q, k = normal(device, (1, 2, length, 8), (1, 2, 9, 8))
            torch._dynamo.maybe_mark_dynamic(q, 2)
            assert_same(function(q, k), attend(q, k), rtol=1e-4, atol=1e-4)

    use(anew(attend), 2, 40)
    count = len(traces)
    with counting() as grown:
        use(anew(attend), 3, 50)
    assert len(traces) == count == grown["links"]


def test_floats_that_make_dynamo_start_again_are_remembered(traces):
    def scaled(x, slope):
        return x.add(x, alpha=slope)

    (x,) = normal("cpu", 5)
    for slope in (0.5, 0.5, 0.25):
        assert_same(anew(scaled, dynamic=True)(x, slope), scaled(x, slope))
        if slope == 0.5:
            assert len(traces) == 2


@contextlib.contextmanager
def default_type(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_whatever_tracing_depends_on_is_in_the_key(traces):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from kiln._torch.cache.keys import key_of

    keys = []

    def note(function, *arguments, context=None):
        def backend(graph, examples):
            shape_env = torch._guards.detect_fake_mode(examples).shape_env
            keys.append(key_of(graph, examples, shape_env, True))
            return graph.forward

        torch.compiler.reset()
        with context or contextlib.nullcontext():
            torch.compile(function, backend=backend)(*arguments)

    def product(x, y):
        return x @ y + 0.0

    x, y, z = normal("cpu", (4, 4), (4, 4), (5, 4))
    note(product, x, y)
    note(lambda a, b: a @ b + 0.0, y, x)
    assert keys.pop() == keys[0]
    note(lambda x, y: x @ y + -0.0, x, y)
    note(lambda x, y: x @ y + 0, x, y)
    note(lambda x, y: x @ x + y, x, y)
    for other in (y.t(), z[1:], x.detach(), y.clone().requires_grad_(), torch.nn.Parameter(y)):
        note(product, x, other)
    for context in (
        *(torch.no_grad(), default_type(torch.float64)),
        *(torch.autocast("cpu", dtype) for dtype in (torch.bfloat16, torch.float16)),
        sdpa_kernel(SDPBackend.MATH),
        torch._functorch.config.patch(activation_memory_budget=0.5),
    ):
        note(product, x, y, context=context)
    assert [*map(keys.index, keys)] == [*range(len(keys))]


def test_code_that_no_key_covers_is_traced_each_time(traces):
    slope = 2.0

    @torch.library.custom_op("test_cache::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    double.register_autograd(lambda _, gradient: gradient * slope)

    @torch.compiler.allow_in_graph
    def scale(x):
        return x * slope

    for slope in (2.0, 3.0):  # noqa: B007
        for function in (lambda x: double(x), lambda x: scale(x)):
            x = normal("cpu", 3, requires_grad=True)
            assert_same(with_gradients(anew(function))(*x), with_gradients(function)(*x))
    assert len(traces) == 4


def test_a_damaged_entry_is_a_miss(traces, tmp_path):
    from kiln import _core

    (x,) = normal("cpu", 3)
    anew(lambda x: x.cos())(x)
    for damage in (
        lambda path: _core.store_in_cache(path.stem, _core.find_in_cache(path.stem)[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
    ):
        for path in (tmp_path / "kiln").iterdir():
            damage(path)
        assert_same(anew(lambda x: x.cos())(x), x.cos())
    anew(lambda x: x.cos())(x)
    assert len(traces) == 3


def test_a_saved_graph_is_refused_by_another_build(traces, tmp_path, monkeypatch):
    (x,) = normal("cpu", 3)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        saved = compiled(lambda x: x.cos()).aot_compile(((x,), {}))
    saved.save_compiled_function(tmp_path / "saved")
    monkeypatch.setattr("kiln._torch.cache.standalone.BUILDS", "0" * 64)
    with pytest.raises(RuntimeError, match="another build"), open(tmp_path / "saved", "rb") as file:
        torch.compiler.load_compiled_function(file)


# Each step runs in a fork of a process that has imported PyTorch, but not Kiln's backend.
PROCESSES = """
import logging, os, pathlib, sys, traceback
import torch, torch._dynamo, torch._dynamo.backends.common
import kiln

folder = pathlib.Path(sys.argv[1])
torch.set_num_threads(1)
logging.disable(logging.WARNING)

def model(x, w):
    with torch.autocast("cpu", enabled=False):
        exact = x @ w
    return (x @ w).float().tanh() + exact

def check(function, *, traces, compiles):
    from kiln._torch.tracing import aot
    traced, trace = [], aot._Tracing.run
    aot._Tracing.run = lambda self: (traced.append(1), trace(self))[1]
    with torch.autocast("cpu"):  # which the guards take from where they are loaded
        function, results = function(), []
    for each in (function, model):
        x, w = operands()
        with torch.autocast("cpu"):
            results.append([each(x, w)])
        results[-1] += torch.autograd.grad(results[-1][0].sum(), (x, w))
    torch.testing.assert_close(*results, rtol=0.02, atol=0.1)
    torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=0.01)
    stats = kiln.stats()
    assert traces in (None, len(traced)), traced
    assert compiles in (None, stats["links"] - stats["cache_hits"]) and stats["links"] == 2, stats
    return function

def operands():
    torch.manual_seed(0)
    return [torch.randn(32, 32, requires_grad=True) for _ in range(2)]

def compiled():
    from kiln._torch import backend
    return torch.compile(model, backend=backend, fullgraph=True)

def racing():
    check(compiled, traces=None, compiles=None)

def second():
    check(compiled, traces=0, compiles=0)
    (folder / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])

def from_artifacts():
    torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes())
    check(compiled, traces=0, compiles=0)

def saving():
    def ahead():
        return compiled().aot_compile((tuple(operands()), {}))
    torch._dynamo.config.enable_aot_compile = True
    check(ahead, traces=None, compiles=None).save_compiled_function(folder / "saved")

def loading():
    with open(folder / "saved", "rb") as file:
        check(lambda: torch.compiler.load_compiled_function(file), traces=0, compiles=0)

def precompiling():
    torch._dynamo.config.caching_precompile = True
    check(compiled, traces=None, compiles=None)
    (folder / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])

def precompiled():
    torch._dynamo.config.caching_precompile = True
    torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes())
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, traces=0, compiles=0)

def start(step, machine):
    if (child := os.fork()) == 0:
        os.environ["KILN_CACHE"] = "1"
        os.environ["KILN_CACHE_DIR"] = str(folder / machine / "kiln")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / machine / "inductor")
        try:
            step()
            os.write(1, (step.__name__ + os.linesep).encode())  # whole, though two race
        except BaseException:
            traceback.print_exc(file=sys.stdout)
            sys.stdout.flush()
        os._exit(0)
    return child

for steps in [
    [(racing, "a"), (racing, "a")], [(second, "a")], [(from_artifacts, "b")], [(saving, "a")],
    [(loading, "c")], [(precompiling, "a")], [(precompiled, "d")],
]:
    for child in [start(*step) for step in steps]:
        os.waitpid(child, 0)
"""


def test_other_processes_and_machines_neither_trace_nor_compile(tmp_path):
    (tmp_path / "steps.py").write_text(PROCESSES)
    printed = run(sys.executable, "-W", "ignore", tmp_path / "steps.py", tmp_path)
    assert printed.splitlines() == [
        *("racing", "racing", "second", "from_artifacts"),
        *("saving", "loading", "precompiling", "precompiled"),
    ], printed
