"""Module.from_torch gives what the exported program does, with no PyTorch behind it."""

import copy
import importlib.util
import io

import pytest

import kiln
from tests.python.support.programs import ROOT, build_c, link, run
from tests.python.support.torch_support import torch

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:The given buffer is not")

Dim, F, nn = torch.export.Dim, torch.nn.functional, torch.nn


class Applying(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def export(function, *arguments, sizes=None, **buffers):
    model = Applying(function, **buffers)
    return torch.export.export(model, arguments, dynamic_shapes=sizes and (sizes,))


def state_of(exported):
    tensors = exported.state_dict | exported.constants
    specs = exported.graph_signature.input_specs
    return [tensors[spec.target].detach().clone() for spec in specs if spec.target]


def moved(value, device):
    return kiln.asarray(value, device=device, copy=True) if torch.is_tensor(value) else value


def fetched(value):
    return torch.from_numpy(value.numpy()) if hasattr(value, "numpy") else value


def check(exported, calls, device="cpu", **tolerance):
    """Compares the results and all that is written, call after call. Returns the function."""
    module = kiln.Module.from_torch(exported)
    assert kiln.Module.parse(str(module)) == module
    function, expected_state = link(device, module)["forward"], state_of(exported)
    state = [moved(x, device) for x in expected_state]
    specs = exported.graph_signature.input_specs
    names = [spec.target for spec in specs if spec.target]
    reference = copy.deepcopy(exported.module(check_guards=False))
    for arguments in calls:
        given = [moved(x, device) for x in arguments]
        got = function(*state, *given)
        with torch.no_grad():
            expected = reference(*arguments)
        got, expected = (x if isinstance(x, tuple) else (x,) for x in (got, expected))
        buffers = dict(reference.named_buffers())
        written = [
            (x, buffers[name]) for x, name in zip(state, names, strict=True) if name in buffers
        ]
        pairs = [*zip((*got, *given), (*expected, *arguments), strict=True), *written]
        for a, b in pairs:
            torch.testing.assert_close(fetched(a), b, **tolerance)
    return function


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_weights_come_first_and_sizes_are_dynamic(device):
    model = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.LayerNorm(40), nn.Linear(40, 3))
    exported = torch.export.export(
        model, (torch.randn(50, 24),), dynamic_shapes=({0: Dim("n", max=90)},)
    )
    function = check(exported, [(torch.randn(n, 24),) for n in (0, 1, 2, 90)], device)
    names = [spec.arg.name for spec in exported.graph_signature.input_specs]
    assert [parameter.name for parameter in function.signature.parameters] == names
    assert function.signature.results == (kiln.Spec(("input.shape[0]", 3), "float32"),)
    with pytest.raises(ValueError, match="91"):
        function(*(moved(x, device) for x in (*state_of(exported), torch.randn(91, 24))))


def test_an_input_takes_any_strides_and_a_weight_its_own():
    exported = torch.export.export(nn.Linear(4, 4), (torch.randn(4, 4),))
    function = link("cpu", kiln.Module.from_torch(exported, name="layer"))["layer"]
    (weight, bias), x = state_of(exported), torch.randn(4, 4).T
    torch.testing.assert_close(function(weight, bias, x), F.linear(x, weight, bias))
    with pytest.raises(ValueError, match=r"p_weight.*strides"):
        function(weight.T, bias, x)


def remember(self, x, position):
    self.cache.index_copy_(0, position, x)
    self.count += 1
    old = self.a.clone()
    self.a.copy_(self.b)
    self.b.copy_(old)
    x.mul_(2)
    return self.cache.sum(0) * self.count, old, x.T


@pytest.mark.parametrize("form", ["as exported", "functional and reloaded"])
def test_writes_into_buffers_and_inputs(device, form):
    buffers = {"cache": torch.zeros(6, 4), "count": torch.tensor(0)}
    buffers |= {"a": torch.randn(3), "b": torch.randn(3)}
    n = Dim("n", max=6)
    exported = export(
        remember, torch.randn(2, 4), torch.tensor([0, 1]), sizes=({0: n}, {0: n}), **buffers
    )
    if form != "as exported":
        torch.export.save(exported.run_decompositions(), file := io.BytesIO())
        exported = torch.export.load(file)
    calls = [(torch.randn(len(at), 4), torch.tensor(at)) for at in ([3], [5, 0, 1], [2])]
    function = check(exported, calls, device)
    assert [each.written for each in function.signature.parameters] == [True] * 5 + [False]
    cache, *rest = (moved(x, device) for x in state_of(exported))
    with pytest.raises(ValueError, match="overlap"):
        function(cache, *rest, cache, moved(torch.arange(6), device))


def test_a_size_of_one_is_right_or_refused():
    sizes = ({0: Dim.AUTO},)
    exported = export(lambda _, x: (x[-1:] * 2, x[1:].sum(0)), torch.randn(5, 3), sizes=sizes)
    check(exported, [(torch.randn(n, 3),) for n in (1, 7)])
    for changing in lambda _, x: x.squeeze() + 1, lambda _, x: x[:2] + 1:
        function = check(export(changing, torch.randn(5, 3), sizes=sizes), [(torch.randn(2, 3),)])
        with pytest.raises(ValueError, match=r"shape\[0\]"):
            function(torch.randn(1, 3))


def test_an_empty_axis_is_right_or_refused():
    sizes = ({0: Dim("batch"), 1: Dim("past")}, None)
    exported = export(
        lambda _, past, x: torch.cat([past.exp().sum(0), x]),
        *map(torch.randn, [(2, 4, 3), (1, 3)]),
        sizes=sizes,
    )
    assert "max(" not in str(kiln.Module.from_torch(exported))
    check(exported, [(torch.randn(*shape, 3), torch.randn(1, 3)) for shape in [(0, 2), (2, 0)]])
    for undefined in lambda _, x: x.amax(0), lambda _, x: x.argmax(), lambda _, x: x[-1]:
        function = check(export(undefined, torch.randn(3), sizes=({0: Dim("n")},)), [])
        with pytest.raises(kiln.Error):
            function(torch.randn(0))


def test_what_the_export_assumed_is_checked():
    def branching(_, x):
        return x + 1 if x.shape[0] % 3 == 0 else x - 1

    exported = export(branching, torch.randn(6), sizes=({0: Dim.AUTO},))
    function = check(exported, [(torch.randn(9),)])
    with pytest.raises(ValueError, match=r"shape\[0\]"):
        function(torch.randn(7))

    exported = export(lambda _, x: x.view(-1, 2).sum(1), torch.randn(6), sizes=({0: 2 * Dim("n")},))
    function = check(exported, [(torch.randn(10),)])
    with pytest.raises(ValueError, match=r"shape\[0\]"):
        function(torch.randn(7))


def test_numbers_among_the_inputs_and_results():
    def scaled(_, x, count, factor, negates, nothing):
        assert nothing is None
        return (-x if negates else x) * factor + count, None, count + x.shape[0], 2.5

    sizes = ({0: Dim.AUTO}, Dim.DYNAMIC, None, None, None)
    exported = export(scaled, torch.randn(3), 4, 0.5, True, None, sizes=sizes)
    function, x = link("cpu", kiln.Module.from_torch(exported))["forward"], torch.randn(5)
    torch.testing.assert_close(function(x, 7, 0.5, True), (-x * 0.5 + 7, 12, 2.5))
    with pytest.raises(ValueError, match=r"must be 0\.5, as it was in the export"):
        function(x, 7, 0.25, True)


def test_attention_of_any_length(device):
    def attend(_, q, k, v, mask):
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        masked = F.scaled_dot_product_attention(q[:, :2], k, v, mask, scale=0.3)
        shared = F.scaled_dot_product_attention(q, k[:, :1], v[:, :1])
        return causal.transpose(1, 2).flatten(2), masked, shared

    def arguments(n):
        operands = [torch.randn(2, heads, n, 16) for heads in (4, 2, 2)]
        return (*operands, torch.rand(n, n) > 0.3)

    n = Dim("n", max=500)
    exported = export(attend, *arguments(40), sizes=({2: n}, {2: n}, {2: n}, {0: n, 1: n}))
    check(exported, [arguments(1), arguments(37)], device)


def test_a_model_that_was_exported_on_a_gpu(real_gpu):
    layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True).eval()
    layer = layer.to(real_gpu, torch.bfloat16)

    def tokens(*shape):
        return torch.randn(*shape, 128, device=real_gpu, dtype=torch.bfloat16)

    sizes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    exported = torch.export.export(layer, (tokens(2, 96),), dynamic_shapes=sizes)
    function = link(real_gpu, kiln.Module.from_torch(exported))["forward"]
    for x in tokens(3, 200), tokens(2, 8):
        expected = layer(x).detach()
        torch.testing.assert_close(function(*state_of(exported), x), expected, atol=0.06, rtol=0.03)


def test_convolutions():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, (3, 1), padding="same", dilation=2, groups=4),
        nn.Flatten(2),
        nn.Conv1d(8, 2, 2),
    ).eval()
    sizes = ({0: Dim.AUTO},)
    exported = torch.export.export(model, (torch.randn(2, 3, 12, 12),), dynamic_shapes=sizes)
    check(exported, [(torch.randn(n, 3, 12, 12),) for n in (1, 17)])


def test_the_modes_of_the_program_count_and_not_the_callers():
    def mixed(_, a, b):
        with torch.autocast("cpu"), torch.no_grad():
            narrow = a @ b
        return narrow.float(), a @ b + torch.tensor([1.0, 2.0])

    exported = export(mixed, torch.randn(3, 4), torch.randn(4, 2))
    check(exported, [(torch.randn(3, 4), torch.randn(4, 2))])
    plain = kiln.Module.from_torch(exported)
    with torch.autocast("cpu"), torch.inference_mode():
        assert kiln.Module.from_torch(exported) == plain


def test_all_that_needs_pytorch_is_listed_in_one_error():
    def needy(_, x):
        y = torch.linalg.inv(x) + torch.linalg.inv(x + 1) + torch.rand_like(x)
        return torch.fft.fft(y).abs(), x.nonzero()

    with pytest.raises(kiln.Error) as caught:
        kiln.Module.from_torch(export(needy, torch.randn(3, 3)))
    for part in ("linalg_inv_ex.default, 2 times", "rand_like", "_fft_", "aten.nonzero"):
        assert part in str(caught.value)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"torch\.export\.export.*not Linear"):
        kiln.Module.from_torch(nn.Linear(1, 1))
    exported = export(lambda _, x: x + 1, torch.ones(2, dtype=torch.complex64))
    with pytest.raises(TypeError, match="complex64"):
        kiln.Module.from_torch(exported)
    with pytest.raises(TypeError, match="name must be a str"):
        kiln.Module.from_torch(exported, name=1)


def test_the_c_program_generates_the_models_own_text(tmp_path, device):
    transformers = pytest.importorskip("transformers")
    folder = ROOT / "examples" / "language_model"
    spec = importlib.util.spec_from_file_location("language_model", folder / "export.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.5,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    model, prompt = transformers.LlamaForCausalLM(config), [5, 17, 80, 3, 41]
    vocabulary = [b"%d " % token for token in range(config.vocab_size)]
    example.export(model, vocabulary, prompt, tmp_path, target=device, context=24)
    executable = build_c(tmp_path, folder / "main.c", tmp_path / "model.o")
    for given in [], [7]:
        printed = run(executable, tmp_path, 8, *given, KILN_NVRTC_LIBRARY="/nowhere")
        expected = example.greedy_tokens(model, given or prompt, 8)
        assert [*map(int, printed.split())] == expected
        assert len(set(expected[-8:])) > 3
    assert "out of range" in run(executable, tmp_path, 1, 96, status=1)
    for library in ("LLVM", "stdc++", "torch", "python"):
        assert library not in run("readelf", "--dynamic", executable)
