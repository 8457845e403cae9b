"""The calls that a compiled graph makes to ATen without Python, and those that still need it."""

import gc
import sys
import threading
import warnings
from pathlib import Path

import pytest

from tests.python.support.programs import PACKAGE
from tests.python.support.torch_support import (
    assert_same,
    compiled,
    counting,
    python_run_by,
    torch,
    torch_device,
)

device = torch_device
F = torch.nn.functional
aten = torch.ops.aten


def _attend(x):
    heads = x.repeat(8, 1).view(1, 2, -1, 8).to(torch.bfloat16 if x.is_cuda else x.dtype)
    return F.scaled_dot_product_attention(heads, heads * 2, heads, is_causal=x.is_cuda, scale=0.3)


def _count_positive(x):
    count = (x > 0).sum().item()
    torch._check(count <= 64)
    return torch.ones(count, device=x.device) * x.max().item()


# One for each kind of argument and result that a schema has.
NATIVE = {
    "views": lambda x: torch.igamma(x.abs().repeat(4, 1)[1:9, ::2], x.abs().t()[:, 1::2]),
    "scalars": lambda x: torch.addmm(x[0], x.repeat(2, 1), x.t(), beta=0.5, alpha=2),
    "batches": lambda x: torch.baddbmm(x[:1], x.repeat(1, 2, 1), x[None], beta=0),
    "lists of sizes": lambda x: F.conv2d(x[None, None], x[None, None, :3, :3], padding=(1, 2)),
    "optional floats": _attend,
    "a dtype": lambda x: torch.hann_window(8, dtype=torch.float64, device=x.device) * x,
    "a device": lambda x: torch.randperm(5, device=x.device) + torch.rand(5).to(x.device),
    "a memory format": lambda x: torch.rand_like(x.t(), memory_format=torch.contiguous_format),
    "a string": lambda x: torch.linalg.qr(x, "r").R,
    "optional tensors": lambda x: aten.index_put(
        x[None], [None, x[0] > 0, x[0].argmax()], x[:1, 0]
    ),
    "unused results": lambda x: x.mode().indices + 1,
    "a list of results": lambda x: torch.fft.fft(x).split(3)[1].conj_physical(),
    "one tensor twice": lambda x: torch.isin(x, x, assume_unique=True),
    "sizes from data": lambda x: (x[x > 0] * 2, (x > 1).nonzero() + 1),
    "numbers from data": _count_positive,
}


@pytest.mark.parametrize("name", NATIVE)
def test_no_python_runs(name, device, capfd):
    x = torch.randn(8, 8, device=device)
    function = compiled(NATIVE[name])
    with counting() as grown:
        function(x)
    assert grown["fallback_ops"]
    torch.manual_seed(1)
    called, got = python_run_by(function, x)
    torch.manual_seed(1)
    assert_same(got, NATIVE[name](x))
    assert called == []
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
@pytest.mark.parametrize("form", ["plain", "causal", "masked"])
def test_attention_and_its_gradient_need_no_python(device, kernel, form, capfd):
    if device == "cpu" and kernel != "FLASH_ATTENTION":
        pytest.skip("the CPU has one kernel")
    if (device, kernel, form) == ("cuda", "FLASH_ATTENTION", "masked"):
        pytest.skip("flash attention takes no mask")

    def attend(x, mask):
        options = {"causal": {"is_causal": True, "scale": 0.3}, "masked": {"attn_mask": mask}}
        return F.scaled_dot_product_attention(x, x * 2, x.flip(2), **options.get(form, {}))

    def step(function):
        y = function(x, mask)
        return y, torch.autograd.grad(y, x, y)

    x = torch.randn(2, 3, 64, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    mask = torch.randn(2, 3, 64, 64, device=device, dtype=torch.bfloat16)
    function = compiled(attend)
    with (
        torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)),
        torch.autograd.set_multithreading_enabled(False),
    ):
        step(function)
        called, got = python_run_by(step, function)
        torch.testing.assert_close(got, step(attend), atol=0.1, rtol=0.02)
    assert called == []
    assert capfd.readouterr().err == ""


def test_changing_numbers_and_a_write_need_no_python(device):
    def store(cache, at, x, count):
        cache[at] = x.topk(count).indices.float().sum(-1)
        return torch.addmm(x[0], x.t(), x, alpha=count)

    function = compiled(store, dynamic=True)
    for rows, count in ((4, 2), (5, 3)):
        x, at = torch.randn(rows, 7, device=device), torch.arange(rows, device=device) + 1
        ours, theirs = (torch.zeros(9, device=device) for _ in range(2))
        function(ours, at, x, count)
        called, got = python_run_by(function, ours, at, x, count)
        torch.testing.assert_close((got, ours), (store(theirs, at, x, count), theirs))
        assert called == []


def test_what_only_python_can_call(device):
    """A Scalar, which PyTorch's C interface refuses, and a write that could not be repeated."""

    def count(totals, at):
        totals.index_put_((totals >= 0,), at[:1], accumulate=True)
        return torch.special.zeta(totals + 2.0, 1.5)

    at, function = torch.tensor([1, 1, 2], device=device), compiled(count)
    ours, theirs = (torch.zeros(4, dtype=torch.int64, device=device) for _ in range(2))
    function(ours.clone(), at)
    called, got = python_run_by(function, ours, at)
    assert_same((got, ours), (count(theirs, at), theirs))
    assert len(called) == 2


def _factor(x):
    """It fails on the host on any device, and leaves a GPU usable."""
    return torch.linalg.cholesky_ex(x, check_errors=True).L


def _live_bytes(device, work):
    """How much more PyTorch holds after `work` than before."""
    gc.collect()
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        work()
        gc.collect()
        return torch.cuda.memory_allocated() - before
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        work()
        gc.collect()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    assert events
    return sum(event.nbytes() for event in events)


@pytest.mark.parametrize("training", [False, True])
def test_a_failure_in_the_middle_is_eagers_and_leaks_nothing(device, training):
    def factor(x, sign):
        square = (x @ x.t()).abs().sqrt() + 9 * torch.eye(4, device=x.device)
        return (_factor(square * sign).cos() @ square).sum()

    x = torch.randn(4, 4, device=device, requires_grad=training)
    good, bad = (torch.tensor(sign, device=device) for sign in (1.0, -1.0))
    function = compiled(factor)
    function(x, good)
    with pytest.raises(torch.linalg.LinAlgError) as eager:
        factor(x, bad)

    def fail():
        with pytest.raises(torch.linalg.LinAlgError) as ours:
            function(x, bad)
        assert str(ours.value) == str(eager.value)

    assert _live_bytes(device, fail) == 0
    torch.testing.assert_close(function(x, good), factor(x, good))


def test_a_native_failure_has_eagers_type_and_text():
    def scatter(x, at):
        return (x + 1).index_put((x[:, 0] > 0, at), x[0, :1] * 2).sin()

    x, function = torch.ones(3, 3), compiled(scatter)
    with counting() as grown:
        function(x, torch.tensor([1]))
    assert grown["fallback_ops"] == {"aten.index_put.default": 1}
    assert python_run_by(function, x, torch.tensor([1]))[0] == []
    with pytest.raises(IndexError) as eager:
        scatter(x, torch.tensor([7]))

    def fail():
        with pytest.raises(IndexError) as ours:
            function(x, torch.tensor([7]))
        assert (type(ours.value), str(ours.value)) == (IndexError, str(eager.value))

    assert _live_bytes("cpu", fail) == 0
    assert_same(function(x, torch.tensor([2])), scatter(x, torch.tensor([2])))


def test_atens_warnings_are_pythons(capfd):
    def put(x, at):
        return aten.put(x + 1, at, x[:1]) * 2

    arguments, function = (torch.ones(3), torch.tensor([1])), compiled(put)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with pytest.warns(UserWarning, match="deterministic"):
            function(*arguments)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(UserWarning, match="deterministic"):
                function(*arguments)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic" not in capfd.readouterr().err


def test_a_dispatch_mode_sees_each_call_once(device):
    class Refusing(torch.utils._python_dispatch.TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(operation)
            if operation is second:
                raise LookupError("from the mode")
            return operation(*args, **(kwargs or {}))

    seen, x = [], torch.ones(3, device=device)
    first, second = aten.special_bessel_j0.default, aten.special_bessel_j1.default
    function = compiled(lambda x: second(first(x) + 1))
    function(x)
    with Refusing(), pytest.raises(LookupError, match="from the mode"):
        function(x)
    assert [seen.count(op) for op in (first, second)] == [1, 1]


def test_a_subclass_is_unwrapped_or_left_to_python(device):
    from torch.testing._internal.two_tensor import TwoTensor

    def layer(x):
        return (x @ x).relu() @ x

    a, b = torch.randn(2, 4, 4, device=device)
    got = compiled(layer)(TwoTensor(a.clone(), b.clone()))
    torch.testing.assert_close((got.a, got.b), (layer(a), layer(b)))


def test_other_threads_run_during_a_call():
    function = compiled(lambda x: torch.linalg.matrix_power(x.sin(), 64))
    x, done, ticks = torch.randn(384, 384) / 20, threading.Event(), []
    function(x)

    def tick():
        while not done.wait(0.0001):
            ticks.append(sys._current_frames()[main].f_code.co_filename)

    main, ticker = threading.get_ident(), threading.Thread(target=tick)
    interval = sys.getswitchinterval()
    # The ticker now runs only when the GIL is given up.
    sys.setswitchinterval(100)
    try:
        ticker.start()
        for _ in range(200):
            function(x)
            if any(Path(name).is_relative_to(PACKAGE) for name in ticks):
                break
        else:
            pytest.fail("no other thread ran")
    finally:
        done.set()
        sys.setswitchinterval(interval)
        ticker.join()


def test_threads_mix_native_calls_python_and_failures(device):
    def mixed(x, sign):
        square = x @ x.t() + torch.eye(8, device=x.device)
        return _factor(square * sign) @ x + torch.special.bessel_j0(x)

    # Under fullgraph, threads leave a flag of Dynamo 2.11 set, which spoils later tests.
    function, right = compiled(mixed, fullgraph=False), []
    inputs = [torch.randn(8, 8, device=device) for _ in range(4)]
    good, bad = (torch.tensor(sign, device=device) for sign in (1.0, -1.0))
    function(inputs[0], good)

    def work(x):
        expected = mixed(x, good)
        for _ in range(20):
            torch.testing.assert_close(function(x, good), expected, rtol=1e-4, atol=1e-4)
            with pytest.raises(torch.linalg.LinAlgError):
                function(x, bad)
        right.append(True)

    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 4


def test_native_calls_follow_a_side_stream(real_gpu):
    function = compiled(lambda x: _attend((x + 1) @ x).float().sum() + (x + 1).mode().values)
    x = torch.zeros(64, 64, device=real_gpu)
    expected = function(x + 1)
    function(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        assert torch.equal(function(x), expected)
