"""flex_attention and its gradient, against the same formulas in float64."""

import functools
import math
import random

import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import flex_attention as flex  # noqa: E402

from tests.python.support.programs import SOAK  # noqa: E402
from tests.python.support.torch_support import (  # noqa: E402
    assert_same,
    compiled,
    counting,
    significant_strides,
    torch_device,  # noqa: F401
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}

# Each works on broadcast positions too. `t` has the captured tensors.
SCORES = {
    "plain": lambda t, s, b, h, i, j: s,
    "capped": lambda t, s, b, h, i, j: 3 * torch.tanh(s / 3),
    "alibi": lambda t, s, b, h, i, j: s - t["slopes"][h] * (i - j).abs(),
    "relative": lambda t, s, b, h, i, j: s + t["table"][h, (i - j).clamp(-8, 8) + 8],
    "by_key": lambda t, s, b, h, i, j: torch.where(i > j, s * t["keys"][b, j], s),
    "bias": lambda t, s, b, h, i, j: s + t["bias"][i, j] * torch.exp2(-(h + 1.0)),
}
MASKS = {
    "none": None,
    "causal": lambda t, b, h, i, j: i >= j,
    "window": lambda t, b, h, i, j: (i >= j) & (i - j < 70),
    "documents": lambda t, b, h, i, j: t["documents"][b, i] == t["documents"][b, j + 3],
    "prefix": lambda t, b, h, i, j: (j < t["prefixes"][b]) | ((i > j) & ((i + h) % 3 != 0)),
}


@pytest.fixture(autouse=True)
def with_gradients_on_a_cpu(monkeypatch):
    """PyTorch refuses those, but traces them as it does a GPU's."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def exact(q, k, v, score, mask, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    sizes = enumerate(scores.shape)
    places = [torch.arange(n, device=q.device).view(-1, *[1] * (3 - at)) for at, n in sizes]
    scores = score(scores, *places)
    if mask is not None:
        scores = scores.masked_fill(~mask(*places), -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    log_sum_exp = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
    return scores.softmax(-1).masked_fill(is_empty, 0) @ v, log_sum_exp


def check_case(device, score, mask, dtype, sizes, **options):
    batch, heads, shared, queries, keys, depth, width = sizes
    normal = functools.partial(torch.randn, device=device)
    leaves = {
        "q": normal(batch, queries, heads * shared, depth).to(dtype).transpose(1, 2),
        "k": normal(batch, heads, keys, depth).to(dtype),
        "v": normal(batch, heads, keys, width).to(dtype),
        "slopes": normal(heads * shared).abs() / 20,
        "table": normal(heads * shared, 17),
        "keys": normal(batch, keys),
        "bias": normal(queries, keys),
    }
    fixed = {
        "documents": (normal(batch, queries + keys + 3) > 2.2).cumsum(1),
        "prefixes": torch.arange(batch, device=device) * 7,
    }
    visible = MASKS[mask] and functools.partial(MASKS[mask], fixed)
    blocks = visible and flex.create_block_mask(
        lambda b, h, i, j: visible(b, h, i, j), batch, heads * shared, queries, keys, device
    )
    seeds = normal(batch, heads * shared, queries, width), normal(batch, heads * shared, queries)

    def attend(t):
        result, more = flex.flex_attention(
            *(t["q"], t["k"], t["v"], lambda s, b, h, i, j: SCORES[score](t, s, b, h, i, j)),
            *(blocks, 0.2, True),
            return_aux=flex.AuxRequest(lse=True),
        )
        return result, more.lse

    def exactly(t):
        return exact(t["q"], t["k"], t["v"], functools.partial(SCORES[score], t), visible, 0.2)

    def run(function, convert):
        t = {name: convert(x).requires_grad_() for name, x in leaves.items()}
        results = function(t)
        given = [seed.to(dtype).to(x.dtype) for seed, x in zip(seeds, results, strict=True)]
        gradients = torch.autograd.grad(results, [*t.values()], given, materialize_grads=True)
        return dict(zip(("result", "lse", *t), (*results, *gradients), strict=True))

    torch.compiler.reset()
    with counting() as grown:
        got = run(compiled(attend, **options), torch.Tensor.detach)
    assert not [name for name in grown["fallback_ops"] if not name.startswith("aten.index_put")]
    assert significant_strides(got["result"])[-1] == 1 and got["result"].dtype == dtype
    for name, expected in run(exactly, torch.Tensor.double).items():
        size = expected.nan_to_num(0, 0, 0).abs().max().item() + 1
        # A captured tensor sums the errors of many scores.
        size *= 1 if name in ("result", "lse", "q", "k", "v") else 4
        torch.testing.assert_close(
            got[name].double(), expected, rtol=0, atol=size * TOLERANCES[dtype], msg=name
        )


@pytest.mark.parametrize("seed", range(120) if SOAK else range(1, 5))
def test_random_cases_agree_with_float64(device, seed):
    draw = random.Random(seed).choice
    longest = 300 if device == "cpu" else 1100
    lengths = [draw([3, 64, 129, 256, longest]) for _ in range(2)]
    depth = draw([32, 64] if device == "cpu" else [32, 64, 96, 128, 256])
    sizes = draw([1, 2]), draw([1, 2]), draw([1, 2]), *lengths, depth, draw([depth, depth, 48])
    score, mask = [*SCORES][seed % len(SCORES)], [*MASKS][(seed + 2) % len(MASKS)]
    check_case(device, score, mask, [*TOLERANCES][(seed + seed // 6) % 3], sizes)


def operands(device, length, batch=2, dtype=torch.float32):
    return torch.randn(3, batch, 2, length, 16, device=device, dtype=dtype).unbind()


def test_lengths_may_be_symbolic(device):
    def attend(q, k, v, lengths):
        def score(s, b, h, i, j):
            return torch.where(j < lengths[b] + q.shape[2] // 4, s, -math.inf)

        return flex.flex_attention(q, k, v, score)

    function, lengths = compiled(attend, dynamic=True), torch.tensor([-99, 5], device=device)
    with counting() as grown:
        for length in (37, 150):
            arguments = *operands(device, length), lengths
            assert_same(function(*arguments), attend(*arguments), atol=1e-5, rtol=1e-5)
    assert (grown["links"], grown["fallback_ops"]) == (1, {})


def test_it_has_eagers_types_and_only_its_mask_function(device):
    table = torch.randn(2, 40, device=device)

    def score(s, b, h, i, j):
        is_far = (i * 2**33) > 2**34 + j
        is_far |= j.int() * 2**30 < 0
        return torch.nn.functional.softplus(s + 300) + table[h][j] + table[0, 1] * is_far

    counts = torch.zeros(1, 1, 1, dtype=torch.int32, device=device)
    no_blocks = flex.BlockMask.from_kv_blocks(counts, counts[..., None], seq_lengths=(40, 40))

    def attend(q, k, v):
        return flex.flex_attention(q, k[:1], v[:1], score, blocks)

    no_blocks.kv_num_blocks = counts.expand(2, 1, 1)
    blocks, arguments = no_blocks, operands(device, 40, dtype=torch.bfloat16)
    with counting() as grown:
        assert_same(compiled(attend)(*arguments), attend(*arguments), atol=2e-2, rtol=2e-2)
    assert not grown["fallback_ops"]


def test_an_index_out_of_range_is_an_error_where_it_is_masked_too():
    table = torch.randn(40)
    blocks = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, 40, 40, "cpu")

    def attend(q, k, v):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[j - i + 1], blocks)

    torch.compiler.reset()
    with pytest.raises(IndexError):
        compiled(attend)(*operands("cpu", 40))


def test_what_stays_unfused_says_so():
    points = torch.randn(20, 3)

    def attend(q, k, v):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + points[i] @ points[j])

    torch.compiler.reset()
    arguments = operands("cpu", 20)
    with pytest.warns(RuntimeWarning, match="runs unfused .* on a whole row"):
        assert_same(compiled(attend)(*arguments), attend(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_trained", [False, True])
def test_statistics_in_float64_are_eagers(dtype, is_trained):
    def attend(q, k, v, table):
        asked = flex.AuxRequest(lse=True)
        y, aux = flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[j], return_aux=asked)
        return y if is_trained else aux.lse

    torch.compiler.reset()
    table = torch.randn(40, dtype=torch.float64, requires_grad=is_trained)
    arguments = *operands("cpu", 20, dtype=dtype), table
    run = with_gradients if is_trained else lambda function: function
    with pytest.warns(RuntimeWarning, match="runs unfused .* float64"):
        assert_same(run(compiled(attend))(*arguments), run(attend)(*arguments))


def test_gradients_repeat_in_deterministic_mode(device):
    def attend(q, k, v, table):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[h, (i - j) % 7])

    arguments = *operands(device, 150, dtype=torch.float16), torch.randn(2, 7, device=device)
    arguments = [x.requires_grad_() for x in arguments]
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (with_gradients(compiled(attend))(*arguments) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[1][3].abs().min() > 0


def test_memory_grows_linearly(real_gpu):
    def peak_at(length):
        documents = torch.arange(length, device="cuda") // 1000
        counts = torch.zeros(1, 1, 1, dtype=torch.int32, device="cuda")
        blocks = flex.BlockMask.from_kv_blocks(
            counts,
            counts[..., None],
            BLOCK_SIZE=length,
            mask_mod=lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]),
        )
        step = with_gradients(
            compiled(lambda *x: flex.flex_attention(*x, block_mask=blocks), dynamic=False)
        )
        arguments = [x.requires_grad_() for x in operands("cuda", length, dtype=torch.bfloat16)]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert all(x.isfinite().all() for x in step(*arguments)[1])
        return torch.cuda.max_memory_allocated() - before

    torch.compiler.reset()
    assert peak_at(81920) <= 11 * peak_at(8192)


def test_gradients_of_tensors_for_heads_and_keys_store_no_scores(device, tmp_path):
    def attend(q, k, v, slopes, gains):
        def score(s, b, h, i, j):
            return s * gains[j] + slopes[h] * (j - i)

        return flex.flex_attention(q, k, v, score)

    captured = torch.rand(2, device=device) / 9, torch.rand(90, device=device)
    arguments = [x.requires_grad_() for x in (*operands(device, 90), *captured)]
    with_gradients(compiled(attend, options={"dump": tmp_path}))(*arguments)
    groups = [x.read_text() for x in tmp_path.glob("*/fused.txt")]
    assert len(groups) == 2 and not any("90, 90]" in text for text in groups)
