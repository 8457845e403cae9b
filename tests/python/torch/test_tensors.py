"""PyTorch's tensors as arguments and results, on the CPU and on a real GPU."""

import subprocess
import sys
import weakref

import numpy as np
import pytest

import kiln
from tests.python.support.calling import ramp, refused
from tests.python.support.programs import link

torch = pytest.importorskip("torch")

double = kiln.jit(lambda x: x + x)
add = kiln.jit(lambda x, y: x + y)

# Clock cycles that keep a stream busy for long enough that work out of order would show.
DELAY = 200_000_000


@kiln.jit
def increment(x):
    x += 1


@pytest.fixture
def cuda(real_gpu):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return real_gpu


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


def tensor(*shape, device="cpu"):
    return torch.tensor(ramp(*shape), device=device)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float64"]
)
def test_results_are_tensors_of_the_same_type_and_device(place, dtype):
    x = tensor(5, device=place).to(getattr(torch, dtype))
    result = double(x)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, x + x, rtol=0, atol=0)


def test_views_are_taken_as_they_are(place):
    function = link(place, double.module(kiln.Spec(("m", "n"), "float32"), name="f"))["f"]
    x = tensor(6, 12, device=place)
    for view in (x.t(), x[1:, 3:], x[::2, ::3], x[2].expand(4, 12), x[:0], x[:, :0]):
        assert torch.equal(function(view), view + view)


def test_results_have_eagers_strides_and_can_be_resized(place):
    x = tensor(2, 3, 4, 5, device=place)
    for view in (x, x.contiguous(memory_format=torch.channels_last), x[0, 0].t(), x[:, :0]):
        result = double(view)
        assert result.stride() == (view + view).stride()
        assert result.resize_(1000).shape == (1000,)
    result = weakref.ref(double(x))
    assert result() is None


def test_a_pending_negation_is_applied(place):
    x = torch.complex(tensor(4, device=place), tensor(4, device=place) + 1).conj().imag
    assert x.is_neg()
    assert torch.equal(double(x), x + x)
    with refused(ValueError, "negated view"):
        increment(x)


def test_requires_grad_is_refused_only_in_grad_mode(place):
    weight = torch.nn.Parameter(tensor(4, device=place))
    scaled = kiln.jit(lambda x: x * weight)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(double(weight), weight + weight)
            assert torch.equal(scaled(weight.detach()), weight * weight)
    for call in (lambda: double(weight), lambda: scaled(weight.detach())):
        with refused(ValueError, r'requires grad.*torch.compile\(function, backend="kiln"\)'):
            call()


def test_a_forward_mode_tangent_is_refused():
    forward, x = torch.autograd.forward_ad, tensor(3)
    with forward.dual_level():
        assert torch.equal(double(x), x + x)
        with refused(ValueError, "tangent"):
            double(forward.make_dual(x, x))


def test_a_write_bumps_the_version_counter(place):
    x = tensor(6, device=place)
    weight = torch.ones(6, device=place, requires_grad=True)
    loss = (x * weight).sum()
    double(x)
    assert x._version == 0
    increment(x[2:])
    assert x.tolist() == [-7, -6, -4, -3, -2, -1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        increment(tensor(4, device=place))


def test_tensors_without_plain_memory_are_refused():
    x = tensor(2, 2)
    for odd in (x.to_sparse(), x.to("meta"), x.to(torch.complex64), x.to(torch.float8_e5m2fnuz)):
        with pytest.raises(kiln.Error, match="argument 1"):
            double(odd)
    with pytest.raises(kiln.Error, match="argument 1"):
        torch.func.vmap(double)(x)
    with refused(ValueError, "expanded"):
        increment(x[0].expand(3, 2))


def test_large_work_with_scratch_matches_any_thread_count(place):
    centre = kiln.jit(lambda x: x - x.mean(axis=0))
    x = torch.randn(4096, 300, generator=torch.Generator().manual_seed(0)).to(place)
    result = centre(x)
    torch.testing.assert_close(result, x - x.mean(0))
    if place == "cpu":
        assert np.array_equal(result.numpy(), centre(x.numpy()))


def test_mixed_kinds_and_asarray(place):
    x = tensor(3, device=place)
    array = kiln.asarray(x)
    assert type(add(x, array)) is torch.Tensor
    assert type(add(array, x)) is type(array)
    assert torch.from_dlpack(array).data_ptr() == x.data_ptr()
    assert type(add(ramp(3), x.cpu())) is torch.Tensor
    x.data = torch.zeros_like(x)
    torch.ones_like(x)
    assert np.array_equal(array, ramp(3))


def test_a_captured_module_is_read_at_each_call():
    layer = torch.nn.LayerNorm(4).requires_grad_(False)
    affine = kiln.jit(lambda x: x * layer.weight + layer.bias)
    x = tensor(4)
    assert torch.equal(affine(x), x)
    layer.weight.mul_(2)
    layer.bias = torch.nn.Parameter(torch.ones(4), requires_grad=False)
    assert torch.equal(affine(x), 2 * x + 1)
    layer.double()
    assert affine(x).dtype == torch.float64


def test_what_pytorch_computed_from_a_captured_tensor_is_guarded():
    layer = torch.nn.Linear(2, 2).requires_grad_(False)
    function = kiln.jit(lambda x: x + layer.weight.t() + layer.bias.exp())
    changes = layer.bias.zero_, lambda: setattr(layer.weight, "data", tensor(2, 2)), lambda: None
    for change in changes:
        torch.testing.assert_close(function(tensor(2, 2)), function.__wrapped__(tensor(2, 2)))
        change()


def test_without_the_exchange_interface():
    code = """
import torch, kiln
del torch.Tensor.__dlpack_c_exchange_api__
x = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).t())
with torch.no_grad():
    assert torch.equal(kiln.jit(lambda x: x + x)(x), x + x)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_a_pytorch_that_lays_its_tensor_objects_out_otherwise():
    """Kiln checks the layout against `_cdata`. From 2.14 there is a stable way to do without."""
    code = """
import torch, kiln
from kiln._torch import backend
x, address = torch.arange(6.0).reshape(2, 3).t(), torch.Tensor._cdata
torch.Tensor._cdata = property(lambda self: address.__get__(self) + (self.shape == (0,)))
assert torch.equal(kiln.jit(lambda x: x + x)(x), x + x)
function = lambda x: (x + 1).sort(0, descending=True).indices * 2
assert torch.equal(torch.compile(function, backend=backend)(x), function(x))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    if torch.__version__ >= "2.14":
        assert done.returncode == 0, done.stderr
    else:
        assert "Kiln needs PyTorch 2.11 or later" in done.stderr


def test_work_goes_to_the_current_stream(cuda):
    x = torch.zeros(1 << 20, device=cuda)
    double(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        x.fill_(3)
        assert double(x).eq(6).all()


def test_other_libraries_wait_for_a_side_stream(cuda):
    x = torch.zeros(1 << 20, device=cuda)
    ones = kiln.asarray(np.ones(1 << 20, np.float32), device=cuda)
    add(ones, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        x.fill_(3)
        assert torch.from_dlpack(add(ones, x)).eq(4).all()


def test_a_call_can_be_captured_in_a_graph(cuda):
    centre = kiln.jit(lambda x: x - x.mean(axis=0))
    x = torch.zeros(4096, 256, device=cuda)
    centre(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = centre(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, x - x.mean(0))


def test_memory_comes_from_pytorchs_allocator(cuda):
    x = torch.zeros(1 << 20, device=cuda)
    before = torch.cuda.memory_allocated()
    result = double(x)
    assert torch.cuda.memory_allocated() == before + result.nbytes
    with refused(MemoryError, "cuda:0"):
        double(x.expand(1 << 20, -1))
    with refused(ValueError, "is on the device cpu"):
        add(x, x.cpu())


def test_the_device_follows_the_tensors(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = tensor(8, device="cuda:1")
    assert torch.equal(double(x), x + x)
    assert torch.cuda.current_device() == 0
