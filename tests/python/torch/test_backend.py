"""How the PyTorch backend meets PyTorch: fallbacks, aliases, sizes, memory, options and errors."""

import gc
import inspect
import sys
import threading
import tomllib
import weakref
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from tests.python.support.programs import ROOT
from tests.python.support.torch_support import (
    assert_same,
    check,
    compiled,
    counting,
    torch,
    torch_device,
    with_gradients,
)

device = torch_device
F = torch.nn.functional

seen = []


@torch.library.custom_op("kiln_test::watch", mutates_args=())
def watch(x: torch.Tensor, fail: bool = False) -> torch.Tensor:
    """Notes its argument, and returns it doubled, in a layout that it does not admit to."""
    seen.append((weakref.ref(x.untyped_storage()), x.stride()))
    if fail:
        raise LookupError("from the operator")
    return torch.stack([x, x], -1).mul(2)[..., 1]


watch.register_fake(lambda x, fail=False: x.new_empty(x.shape))


@torch.library.custom_op("kiln_test::count_alive", mutates_args=())
def count_alive(x: torch.Tensor) -> torch.Tensor:
    return x.new_full((), sum(storage() is not None for storage, _ in seen))


count_alive.register_fake(lambda x: x.new_empty(()))


@torch.library.custom_op("kiln_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x += 1


@pytest.fixture(autouse=True)
def _forget():
    seen.clear()


def randoms(device, *shapes):
    return lambda: [tuple(torch.randn(shape, device=device) for shape in shapes)]


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["kiln"]
    assert EntryPoint("kiln", value, "").load() is torch._dynamo.lookup_backend("kiln")


def test_a_graph_is_one_link_with_aten_inside(device):
    def layer(x, w):
        hidden = F.gelu(torch.baddbmm(w[..., 0], x, w.mT) + 1)
        return (F.gelu(torch.baddbmm(x, hidden, w)) + x).sort(-1).indices * 2

    grown = check(layer, randoms(device, (1, 15, 8), (1, 6, 8)), falls_back=["baddbmm", "sort"])
    assert grown["fallback_ops"] == {"aten.baddbmm.default": 2, "aten.sort.default": 1}
    assert (grown["links"], grown["kernels"]) == (1, 3)


def test_random_numbers_are_eagers(device):
    def noisy(x):
        return F.dropout(x.t() * 2, 0.3) + torch.rand_like(x.t()), torch.randint(9, (4,))

    runs = []
    for function in (noisy, compiled(noisy)):
        torch.manual_seed(1)
        runs.append(function(torch.arange(40.0, device=device).view(5, 8)))
    assert_same(*runs)


def test_types_that_kiln_lacks(device):
    def spectrum(x):
        z = torch.fft.rfft(x + 1) * 2j
        return (
            z,
            z.abs() + 1,
            torch.view_as_real(z)[1:] * 2,
            x.to(torch.float8_e5m2fnuz).float() + 1,
        )

    falls_back = ["_fft_r2c", "mul", "abs", "view_as_real", "_to_copy"]
    check(spectrum, randoms(device, (3, 8)), falls_back=falls_back)
    check(lambda x: x.flatten()[1:] + 1, randoms(device, (1,) * 16 + (3,)), falls_back=["view"])


def test_custom_operators(device):
    def run(x):
        bump(x)
        return watch((x + 1).t()[1:]) + 1

    check(run, randoms(device, (3, 4)), falls_back=["watch", "auto_functionalized_v2"])
    assert [strides for _, strides in seen] == [(1, 4), (1, 4)]


def test_an_operators_exception_arrives_as_itself_and_leaks_nothing(device):
    function = compiled(lambda x: watch(watch(x + 1).sin(), True) + x)
    x = torch.ones(4, device=device)
    with pytest.raises(LookupError, match="from the operator"):
        function(x)
    argument = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert [storage() for storage, _ in seen] == [None, None]
    assert argument() is None


def test_intermediates_are_freed_after_their_last_use(device):
    def chain(x):
        for _ in range(4):
            x = watch(x.cos())
        return count_alive(x)

    assert compiled(chain)(torch.ones(4, device=device)) == 0
    assert len(seen) == 4


def test_layers_take_over_each_others_memory(device):
    def layers(x, w):
        for _ in range(6):
            x = (x @ w).tanh() + x.flip(0)
        return x.expand(64, 9, 9) * 2

    x, w = randoms(device, (9, 9), (9, 9))()[0]
    function = compiled(layers)
    first = function(x, w)
    assert_same((function(w, x), first), (layers(w, x), layers(x, w)), rtol=1e-4, atol=1e-4)


def test_a_tensor_that_a_view_outlives_is_not_taken_over(device):
    def views(x):
        kept = [(x * n).view(torch.int32) for n in (2, 3, 4)]
        return torch.stack(kept), x.expand(64, 8) + 1

    check(views, randoms(device, 8), falls_back=["view"])


def test_a_repeated_small_tensor_is_computed_once(device):
    def twice(x, mask):
        for _ in range(2):
            x = watch(torch.where(mask, 0.0, -1.0)) * x + watch(torch.where(mask, -0.0, -1.0))
        return x, x + 1, x + 1

    x, mask = torch.ones(4, device=device), torch.arange(4, device=device) > 1
    assert_same(compiled(twice)(x, mask), twice(x, mask))
    # A storage has one weak reference for as long as it lives.
    storages = [id(storage) for storage, _ in seen[:4]]
    assert [storages.index(storage) for storage in storages] == [0, 1, 0, 1]


def test_a_plain_function_skips_the_wrappers_of_aotautograd(device):
    def frames_of(function, *arguments):
        function(*arguments)
        files = set()
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename).name))
        try:
            return files, function(*arguments)
        finally:
            sys.setprofile(None)

    x = torch.ones(3, 3, device=device, requires_grad=True)
    files, y = frames_of(compiled(lambda x: x.detach() @ x.detach() + 1), x)
    assert "runtime_wrappers.py" not in files
    assert torch.is_grad_enabled()
    assert not y.requires_grad
    for needs_them in (lambda x: x[1:], lambda x: x.add_(1) * 2):
        assert "runtime_wrappers.py" in frames_of(compiled(needs_them), x.detach())[0]


def test_saved_tensors_are_freed_during_the_backward_pass(device):
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return count_alive(gradient).expand_as(gradient)

    def remember(tensor):
        if tensor.grad_fn is None and tensor.data_ptr() != w.data_ptr():
            seen.append((weakref.ref(tensor.untyped_storage()), None))
        return tensor.detach()

    x, w = (torch.randn(4, 4, device=device, requires_grad=grad) for grad in (True, False))
    function = compiled(lambda x: (((Probe.apply(x) @ w).sin() @ w).sin() @ w).sum())
    function(x)
    with torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor):
        total = function(x)
    assert count_alive(w) >= 2
    total.backward()
    assert x.grad[0, 0] == 0


def test_outputs_alias_as_eagers_do(device):
    def views(x, w):
        y, product = x + 1, torch.addmm(x, x, w)
        return x, x[1:].t(), y, y[:, ::2], y.view(-1), product.t(), product[0], y[0].expand(3, 10)

    check(views, randoms(device, (10, 10), (10, 10)), falls_back=["addmm"])
    check(lambda x: x.clone().view(torch.int32), randoms(device, 4), falls_back=["view"])


def test_writes_into_inputs(device):
    def update(x, y):
        old = x.clone()
        x[1:, ::2] = y[1:, 1::2] * 2
        y.copy_(old).mul_(3)
        return x[0], y.sum()

    check(update, randoms(device, (3, 4), (3, 4)))
    x, y = randoms(device, (3, 4), (3, 4))()[0]
    compiled(update)(x, y)
    assert x._version > 0


@pytest.mark.parametrize("training", [False, True])
def test_views_of_a_written_input_lie_where_eagers_do(device, training):
    def update(x):
        x.mul_(2)
        x[-1].sub_(3)
        return x[1:, ::2], x.chunk(2, 1)[1].t()

    def calls():
        def memory():
            return torch.randn(9, 12, device=device, requires_grad=training).clone()

        return [(memory()[3:],), (memory()[2:7, 1::2],)]

    check(update, calls, dynamic=True)


def test_an_input_that_is_written_may_interleave_with_another(device):
    def calls():
        memory = torch.arange(24.0, device=device)
        return [(memory[::2], memory.clone()[::2]), (memory[::2], memory[1::2])]

    assert check(lambda x, y: x.add_(y).sum(), calls)["links"] == 2


def test_a_cache_is_updated_in_place(device):
    def store(cache, at, new):
        cache.index_copy_(1, at, new * 2)
        return watch(cache).sum()

    cache, new = randoms(device, (2, 9, 4), (2, 1, 4))()[0]
    at, expected = torch.tensor([5], device=device), cache.clone()
    assert_same(compiled(store)(cache, at, new), store(expected, at, new))
    assert_same(cache, expected)
    assert seen[0][0]() is cache.untyped_storage()


def test_dynamic_sizes_link_once(device):
    def block(x, w):
        rows = x.shape[0]
        wide = torch.cat([x, x[1:] * rows, x[: rows // 2]]).view(-1, 2, 4).flatten(1)
        return F.layer_norm(wide @ w, (8,)) / rows**0.5, x[-2:].sum(0), 2**rows + x.numel()

    def calls():
        return [
            tuple(
                torch.randn(shape, device=device, requires_grad=True) for shape in ((n, 8), (8, 8))
            )
            for n in (5, 6, 13)
        ]

    function = compiled(block, dynamic=True)
    with counting() as grown:
        for arguments in calls():
            got, expected = (
                with_gradients(lambda *xs, f=f: f(*xs)[:2])(*arguments) for f in (function, block)
            )
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
            assert function(*arguments)[2] == block(*arguments)[2]
    assert grown["links"] == 2


def test_sizes_and_numbers_that_depend_on_data(device):
    def select(x):
        count = (x > 0).sum().item()
        torch._check(count <= 6)
        return x[x > 0] * 2, x.nonzero() + 1, torch.ones(count, device=x.device) * x.max().item()

    def calls():
        return [(torch.arange(8.0, device=device) - shift,) for shift in (3, 6, 9)]

    grown = check(
        select, calls, falls_back=["index", "nonzero", "_local_scalar_dense", "_assert_scalar"]
    )
    assert grown["links"] == 1
    with pytest.raises(RuntimeError, match="u0 <= 6"):
        compiled(select)(torch.ones(8, device=device))


@pytest.mark.parametrize("count", [-1, 9])
def test_a_size_from_data_that_does_not_fit_is_a_runtime_error(device, count):
    def head(x, counts):
        count = counts.sum().item()
        return x.narrow(0, 0, count) * 2 + torch.ones(count, device=x.device)

    with pytest.raises(RuntimeError, match="u0"):
        compiled(head)(torch.ones(8, device=device), torch.tensor([count, 0], device=device))


def test_control_flow_in_a_graph(device):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, [x + 1]) - 1

    check(
        branch,
        lambda: [(torch.full((3,), v, device=device),) for v in (2.0, -5.0)],
        falls_back=["cond"],
    )


def test_graph_breaks_and_inference_mode(device):
    def broken(x):
        y = x.relu() + 1
        return y * 2 if y.sum() > 0 else y

    with torch.inference_mode():
        assert check(broken, randoms(device, 7), fullgraph=False)["links"] == 2


def test_autocast(device):
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16), torch.nn.Linear(16, 4)
    ).to(device)
    x = torch.randn(5, 8, device=device)
    steps = []
    for runner in (compiled(model), model):
        with torch.autocast(device, torch.bfloat16):
            y = runner(x)
        steps.append((y, torch.autograd.grad(y.float().square().sum(), [*model.parameters()])))
    torch.testing.assert_close(*steps, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizers_step(device, foreach):
    results = []
    with counting() as grown:
        for wrap in (lambda step: step, lambda step: compiled(step, fullgraph=False)):
            weights = [torch.linspace(-1, 1, n, device=device).requires_grad_() for n in (12, 5)]
            step = wrap(torch.optim.AdamW(weights, lr=0.1, amsgrad=True, foreach=foreach).step)
            for _ in range(3):
                for weight in weights:
                    weight.grad = weight.detach().cos()
                step()
            results.append(weights)
    torch.testing.assert_close(*results)
    assert grown["kernels"] > 0
    assert [name for name in grown["fallback_ops"] if "foreach" in name] == []


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_saved_tensor_with_other_strides_than_were_traced(device, dynamic):
    class Watched(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(watch(x))
            return x + 1

        @staticmethod
        def backward(context, gradient):
            (saved,) = context.saved_tensors
            return (saved * gradient) @ saved.t()

    x = torch.randn(4, 4, device=device, requires_grad=True)
    function = compiled(Watched.apply, dynamic=dynamic)
    with counting() as grown:
        assert_same(with_gradients(function)(x), with_gradients(Watched.apply)(x))
    assert grown["links"] == 2


def test_writes_through_views_of_an_intermediate(device):
    def patch(x):
        y = x * 2
        y.t()[1:3].add_(1)
        y[:, 0][1:] = 5
        y.view(-1)[::3] *= 2
        y[-1, 1:].sin_()
        return y

    function = compiled(patch, dynamic=True)
    with counting() as grown:
        for rows in (5, 6):
            x = torch.randn(rows, 4, device=device, requires_grad=True)
            torch.testing.assert_close(with_gradients(function)(x), with_gradients(patch)(x))
    assert grown["links"] > 0


def test_checkpointing_replays_random_numbers(device):
    def block(x, w):
        inner = lambda x: F.dropout((x @ w).sin(), 0.2).softmax(-1)  # noqa: E731
        return torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=False)

    x, w = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))
    runs = []
    for function in (compiled(block), block):
        torch.manual_seed(1)
        runs.append(with_gradients(function)(x, w))
    torch.testing.assert_close(*runs)


def test_cpu_tensors_beside_gpu_tensors(real_gpu):
    def mix(x, rate, steps, table):
        steps += 1
        return x * (rate / 2) + steps, rate * 3, x + table.to(x.device), x.sum().cpu() + table

    def calls():
        x = torch.randn(4, device=real_gpu)
        return [(x, torch.tensor(rate), torch.tensor(2), torch.randn(4)) for rate in (0.5, 7.0)]

    check(mix, calls, falls_back=["add", "mul", "copy_", "_to_copy"])


def test_the_current_stream(real_gpu):
    function = compiled(lambda x: (x + 1) @ x - 2)
    x = torch.zeros(64, 64, device=real_gpu)
    function(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        assert (function(x) == 126).all()


def test_calls_from_several_threads(device):
    # With fullgraph, threads race on a flag of PyTorch 2.11, which then spoils later tests.
    function = compiled(lambda x: (x @ x).relu().sum(0) + 1, fullgraph=False)
    inputs = [torch.full((64, 64), float(n), device=device) for n in range(4)]
    function(inputs[0])
    right = []

    def work(n):
        right.append(all((function(inputs[n]) == 4096 * n * n + 1).all() for _ in range(50)))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 4


def test_an_index_out_of_range_is_an_error():
    function = compiled(lambda table, at: F.embedding(at, table) + 1)
    with pytest.raises(IndexError, match="out of range"):
        function(torch.ones(3, 2), torch.tensor([0, -1]))


def test_running_out_of_memory_is_pytorchs_error(device):
    function = compiled(lambda x: x.expand(2**23, 2**23) + 1)
    with pytest.raises(torch.OutOfMemoryError):
        function(torch.ones(1, device=device))


def test_a_fault_in_kiln_is_not_hidden(monkeypatch):
    from kiln._torch.rules.table import RULES, Rule

    broken = Rule(lambda to, x: to.apply("no such function", x.id), is_view=False)
    monkeypatch.setitem(RULES, torch.ops.aten.sin.default, broken)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="no such function"):
        compiled(lambda x: x.sin())(torch.ones(2))


def test_the_dump_and_the_log(device, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("KILN_LOG", "1")
    x = torch.ones(2, 2, device=device, requires_grad=True)
    function = compiled(
        lambda x: x.matrix_exp().matrix_exp().tanh().sum(), options={"dump": tmp_path}
    )
    function(x).backward()
    folders = sorted(tmp_path.iterdir())
    assert [folder.name.split("_")[0] for folder in folders] == ["backward", "forward"]
    for folder in folders:
        assert {".py", ".kir", ".ll", ".o"} <= {file.suffix for file in folder.iterdir()}
    log = capfd.readouterr().err
    for expected in (
        "tanh x1",
        "fell back to ATen: aten.linalg_matrix_exp.default x2",
        "AOTAutograd",
        "plan",
    ):
        assert expected in log


def test_every_mode_of_inductor_and_a_name_are_accepted():
    named = {"name": "block"} if "name" in inspect.signature(torch.compile).parameters else {}
    for mode in torch._inductor.list_mode_options():
        torch.compiler.reset()
        assert compiled(lambda x: x + 1, mode=mode, **named)(torch.ones(1)) == 2


def test_aotautograds_cache_is_left_to_other_backends():
    with torch._functorch.config.patch(force_autograd_cache=True, bundled_autograd_cache=True):
        check(lambda x: x.sin() + 1, lambda: [(torch.randn(3),)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"dupm": "x"}}, "unknown option 'dupm'; Kiln's are: chunk_logits, dump"),
        ({"options": {"triton.cudagraph": True}}, "Did you mean 'triton.cudagraphs'"),
        ({"options": {"max_autotune": "yes"}}, "takes True or False, not 'yes'"),
        ({"options": {"post_grad_custom_post_pass": print}}, "would never call"),
        ({"options": {"dump": 3}}, "takes a folder's path, not 3"),
        ({"mode": "fast"}, "unknown mode 'fast'; the modes are: default, "),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        compiled(lambda x: x + 1, **settings)(torch.ones(2))


def test_inductors_options_are_accepted_and_keep_their_meaning(tmp_path):
    from kiln._torch.options import read_options

    names = ("max-autotune", "epilogue_fusion", "fallback_random", "emulate_precision_casts")
    options = dict.fromkeys((*names, "shape_padding", "trace.enabled"), True)
    options["trace.debug_dir"] = tmp_path
    check(
        lambda x: x + torch.rand_like(x),
        lambda: [(torch.ones(3),)],
        options=options,
        falls_back=["rand_like"],
    )
    assert len([*tmp_path.glob("kiln/inference_*/graph.py")]) == 1
    assert [read_options(None, {"triton.cudagraphs": x}).replays for x in (False, True)] == [
        False,
        True,
    ]
