"""scaled_dot_product_attention, which the PyTorch backend generates."""

import pytest

torch = pytest.importorskip("torch")

from tests.python.support.torch_support import (  # noqa: E402
    assert_same,
    check,
    compiled,
    counting,
    tree_leaves,
    with_gradients,
)

aten = torch.ops.aten
attention = torch.nn.functional.scaled_dot_product_attention
HALF = {"atol": 1e-2, "rtol": 1e-2}
SINGLE = {"atol": 2e-5, "rtol": 1e-5}


@pytest.fixture(params=["cpu", "cuda"])
def where(request, monkeypatch):
    """The rule builds the same stage for any device, so the CPU can stand in for a GPU."""
    from kiln._torch.rules import attention

    torch.compiler.reset()
    torch.manual_seed(0)
    if request.param == "cuda":
        return request.getfixturevalue("real_gpu")
    monkeypatch.setitem(attention._MAX_QUERIES, "cpu", 16)
    return "cpu"


def operands(device, queries, keys, *, shared=1, size=64, dtype=torch.bfloat16):
    """The queries lie as a projection leaves them."""
    query = torch.randn(2, queries, 2 * shared, size, device=device, dtype=dtype).transpose(1, 2)
    return query, *torch.randn(2, 2, 2, keys, size, device=device, dtype=dtype)


def repeated(x, count):
    return x[:, :, None].expand(-1, -1, count, -1, -1).flatten(1, 2)


def only(kernel):
    return torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel))


def test_a_step_of_decoding(where):
    def step(query, keys, values, new, position):
        keys.index_copy_(2, position, new)
        values.index_copy_(2, position, new * 2)
        mask = (torch.arange(keys.shape[2], device=where) <= position).expand(2, 1, 1, -1)
        return attention(query * 2, repeated(keys, 4), repeated(values, 4), mask)

    def calls():
        query, keys, values = operands(where, 1, 1024, shared=4)
        state = query, keys.clone(), values.clone(), keys[:, :, :1].clone()
        return [(*state, torch.tensor([at], device=where)) for at in (0, 511, 1023)]

    check(step, calls, tolerance=HALF)


@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"])
def test_each_kernel_of_a_gpu(real_gpu, kernel):
    def forms(query, key, value, bias):
        results = [attention(query, key, value, scale=0.2)]
        results.append(attention(query, key[:, :, :5], value[:, :, :5], is_causal=True))
        if kernel != "EFFICIENT_ATTENTION":
            results.append(attention(query, key[:, :1], value[:, :1], enable_gqa=True))
        if kernel != "FLASH_ATTENTION":
            results.append(attention(query, key, value, bias))
            results.append(attention(query, key, value, bias > 0))
            results.append(attention(query, key, value, is_causal=True))
        return results

    def calls():
        bias = torch.randn(2, 1, 5, 3000, device="cuda", dtype=torch.bfloat16)
        bias[0, 0, 1] = -torch.inf
        return [(*operands("cuda", 5, 3000, size=96), bias)]

    torch.compiler.reset()
    with only(kernel):
        check(forms, calls, tolerance=HALF)


def test_the_overloads_of_a_gpu_give_only_their_first_result(where):
    """On a CPU they have no kernel, so nothing but the rule can compute them."""

    def overloads(query, key, value, bias):
        square = key[:, :, :3], value[:, :, :3]
        return [
            aten._scaled_dot_product_cudnn_attention(query, key, value, bias, False)[0],
            aten._scaled_dot_product_efficient_attention(
                query, key, value, bias.expand(2, 2, 3, 48), False, scale=0.3
            )[0],
            aten._scaled_dot_product_flash_attention(query, *square, 0.0, True)[0],
        ]

    query, key, value = operands(where, 3, 48)
    bias = torch.randn(2, 1, 3, 48, device=where, dtype=torch.bfloat16)
    with counting() as grown:
        got = compiled(overloads)(query, key, value, bias)
    assert not grown["fallback_ops"]
    expected = [
        attention(query, key, value, bias),
        attention(query, key, value, bias, scale=0.3),
        attention(query, key[:, :, :3], value[:, :, :3], is_causal=True),
    ]
    torch.testing.assert_close(got, expected, **HALF)


def test_rows_with_every_key_masked(where):
    def calls():
        bias = torch.randn(2, 1, 4, 40, device=where)
        bias[0, 0, 0], bias[0, 0, 1, :30], bias[1, 0, 0, 3:] = -torch.inf, -torch.inf, -1e9
        bias[1, 0, 1] = -1e30
        return [(*operands(where, 4, 40, size=80, dtype=torch.float32), bias)]

    check(lambda *arguments: attention(*arguments), calls, tolerance=SINGLE)


def test_a_symbolic_count_of_queries_is_guarded(where):
    def grouped(query, key, value):
        return attention(query, key, value, enable_gqa=True)

    function = compiled(grouped)
    for queries, keys, links, calls in [(3, 20, 1, 0), (16, 2500, 0, 0), (17, 20, 1, 1)]:
        dtype = torch.float32 if where == "cpu" else torch.bfloat16  # ATen's kernel is faster
        arguments = operands(where, queries, keys, shared=3, dtype=dtype)
        for tensor in arguments:
            torch._dynamo.mark_dynamic(tensor, 2)
        with counting() as grown:
            assert_same(function(*arguments), grouped(*arguments), **HALF)
        assert (grown["links"], len(grown["fallback_ops"])) == (links, calls)


def test_a_range_that_the_user_gave_is_not_narrowed(where):
    arguments = operands(where, 3, 20)
    torch._dynamo.mark_dynamic(arguments[0], 2, min=2, max=100)
    assert_same(compiled(lambda *x: attention(*x))(*arguments), attention(*arguments), **HALF)


def test_training_stays_in_aten():
    arguments = [x.clone().requires_grad_() for x in operands("cpu", 1, 9, dtype=torch.float32)]
    torch.compiler.reset()
    with counting() as grown:
        got = with_gradients(compiled(lambda *x: attention(*x)))(*arguments)
    assert_same(got, with_gradients(attention)(*arguments))
    assert "aten._scaled_dot_product_flash_attention_for_cpu.default" in grown["fallback_ops"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_written_out_and_decomposed_forms(real_gpu, dtype, tmp_path):
    def forms(query, key, value, bias):
        scores = (query @ repeated(key, 2).mT * 0.125 / 30).tanh() * 30 + bias
        capped = scores.softmax(-1, dtype=torch.float32).to(dtype) @ repeated(value, 2)
        return capped, attention(query, key, value, bias == 0, enable_gqa=True)

    def calls():
        for queries, keys in [(3, 700), (5, 300)]:
            bias = torch.zeros(2, 1, queries, keys, device="cuda", dtype=dtype)
            bias[0, ..., 200:] = bias[1, :, 0] = torch.finfo(dtype).min
            arguments = *operands("cuda", queries, keys, shared=2, dtype=dtype), bias
            for tensor in arguments:
                torch._dynamo.mark_dynamic(tensor, 2)
            torch._dynamo.mark_dynamic(bias, 3)
            yield arguments

    torch.compiler.reset()
    tolerance = SINGLE if dtype == torch.float32 else HALF
    with only("MATH"):
        check(forms, calls, tolerance=tolerance, options={"dump": tmp_path})
    (fused,) = (path.read_text() for path in tmp_path.glob("*/fused.txt"))
    assert "attend" in fused
    assert "softmax" not in fused


def test_a_score_can_outweigh_a_finite_bias(where):
    q, k = torch.ones(1, 1, 1, 64, device=where), torch.zeros(1, 1, 256, 64, device=where)
    v, bias = torch.randn(1, 1, 256, 64, device=where), torch.zeros(1, 1, 1, 256, device=where)
    k[0, 0, 200], bias[..., 128:] = 2.0**15, -1e5
    attend = torch.compile(torch.nn.functional.scaled_dot_product_attention, backend="kiln")
    torch.testing.assert_close(attend(q, k, v, bias), v[:, :, 200:201])


# ---- Many queries


@pytest.fixture(name="masks_are_generated")
def generating_every_mask(monkeypatch):
    """Also where PyTorch's kernel would be faster."""
    from kiln._torch.tracing import whole_attention

    monkeypatch.setattr(whole_attention, "_beats_kernel", lambda _q, _v, mask, _: mask is not None)


def errors_of(function, arguments, expected):
    leaves = [x.detach().requires_grad_(x.requires_grad) for x in arguments]
    got = tree_leaves(with_gradients(function)(*leaves))
    return [(x.double() - y).abs().max().item() for x, y in zip(got, expected, strict=True)]


@pytest.mark.parametrize("kind", ["bool", "padding", "bias", "learnt"])
def test_masks_in_training_err_at_most_twice_as_much_as_eager(where, masks_are_generated, kind):
    queries, keys = (40, 270) if where == "cpu" else (384, 700)
    dtype = torch.float16 if kind == "padding" else torch.bfloat16
    arguments = [x.requires_grad_() for x in operands(where, queries, keys, shared=2, dtype=dtype)]
    bias = torch.randn(queries, keys, 4, device=where, dtype=dtype).permute(2, 0, 1)[None]
    if kind == "bool":
        mask = (bias > 0) & (torch.arange(keys, device=where) > 130)
        mask[:, :, 5] = False
    elif kind == "padding":
        ends = torch.tensor([100, keys], device=where).view(2, 1, 1, 1)
        mask = (torch.arange(keys, device=where) < ends).expand(2, 1, queries, keys)
    else:
        bias[:, :, 7] = bias[..., 128:256] = torch.finfo(dtype).min
        mask = bias.requires_grad_(kind == "learnt")

    def attend(query, key, value, mask):
        return attention(query, key, value, mask, enable_gqa=True)

    arguments.append(mask)
    wide = [x.double() if x.is_floating_point() else x for x in arguments]
    with only("MATH"):
        expected = tree_leaves(with_gradients(attend)(*wide))
    with counting() as grown:
        ours = errors_of(compiled(attend), arguments, expected)
    assert not [name for name in grown["fallback_ops"] if "attention" in name or "softmax" in name]
    for own, eagers, exact in zip(
        ours, errors_of(attend, arguments, expected), expected, strict=True
    ):
        # Where eager has no kernel it rounds only once, which a fused one is not held to.
        assert own <= 2 * max(eagers, exact.abs().max().item() * torch.finfo(dtype).eps)
    assert_same(compiled(attend)(*arguments), attend(*arguments), atol=3e-2, rtol=3e-2)


def test_a_query_with_no_key_gives_what_eagers_kernel_does(real_gpu):
    mask = torch.rand(2, 1, 200, 304, device="cuda") > 0.3
    mask[0, 0, 5] = False
    arguments = *operands("cuda", 200, 304), mask
    torch.compiler.reset()
    check(lambda *x: attention(*x), lambda: [arguments], tolerance=HALF)


def test_the_kernels_behind_the_rules(masks_are_generated, where, monkeypatch):
    from kiln._torch.rules.table import RULES

    for op in (torch.ops.kiln_prims.attention, torch.ops.kiln_prims.attention_backward):
        monkeypatch.delitem(RULES, op.default)
    bias = torch.randn(20, 4, 30, device=where).permute(1, 0, 2)[None, :, :, ::2]
    bias[:, :, 3] = -torch.inf
    arguments = *operands(where, 20, 15, shared=2), bias.bfloat16()
    arguments = [x.requires_grad_() for x in arguments]

    def attend(*arguments):
        return attention(*arguments, enable_gqa=True)

    got, expected = (with_gradients(f)(*arguments) for f in (compiled(attend), attend))
    torch.testing.assert_close(got, expected, atol=5e-2, rtol=5e-2)


def test_gradients_of_a_batch_of_seeds(where, masks_are_generated):
    bias = torch.randn(20, 30, device=where, dtype=torch.bfloat16)
    arguments = [x.requires_grad_() for x in (*operands(where, 20, 30), bias)]
    seeds = torch.randn(3, 2, 2, 20, 64, device=where, dtype=torch.bfloat16)
    got, expected = (
        torch.autograd.grad(f(*arguments), arguments, seeds, is_grads_batched=True)
        for f in (compiled(lambda *x: attention(*x)), attention)
    )
    torch.testing.assert_close(got, expected, atol=6e-2, rtol=5e-2)


def test_heads_that_share_many_keys_sum_their_gradients_in_one_kernel(where, masks_are_generated):
    shapes = [(64, 4, 128, 16), (64, 2, 256, 16), (64, 2, 256, 16)]
    arguments = [torch.randn(x, device=where).half().requires_grad_() for x in shapes]
    mask = torch.rand(128, 256, device=where) > 0.5

    def attend(query, key, value, mask):
        return attention(query, key, value, mask, enable_gqa=True)

    got = with_gradients(compiled(attend))(*arguments, mask)
    expected = with_gradients(attend)(*(x.float() for x in arguments), mask)
    torch.testing.assert_close(got, expected, check_dtype=False, **HALF)


def capped(query, key, value, bias):
    scores = torch.tanh(torch.matmul(query, key.transpose(2, 3)) * 0.125 / 5) * 5
    scores += bias[:, :, :, : key.shape[2]]
    weights = torch.nn.functional.softmax(scores, dim=-1, dtype=torch.float32).to(query.dtype)
    return torch.nn.functional.dropout(weights, 0.0) @ repeated(value[:, :1], 2)


def filled(query, key, value, bias):
    scores = torch.bmm(query[0], key[0].mT).div(8).masked_fill((bias[0] > 0) == 1, -torch.inf)
    return (scores.softmax(2) @ value[0]).mul_(2)


@pytest.mark.parametrize("function", [capped, filled])
def test_written_out_in_training_saves_no_scores(where, function):
    dtype, tolerance = (torch.float32, SINGLE) if where == "cpu" else (torch.float16, HALF)
    bias = torch.randn(2, 1, 70, 130, device=where, dtype=dtype)
    bias[0, 0, 3] = 1  # hides a whole row, which is then NaN
    arguments = [x.requires_grad_() for x in (*operands(where, 70, 130, dtype=dtype), bias)]
    saved = []

    def note(tensor):
        if tensor.is_floating_point() and tensor.data_ptr() != bias.data_ptr():
            saved.append(sorted(tensor.shape[-2:]))
        return tensor

    run = with_gradients(compiled(function))
    got, expected = run(*arguments), with_gradients(function)(*arguments)
    torch.testing.assert_close(got, expected, equal_nan=True, **tolerance)
    assert got[0].stride() == expected[0].stride()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        compiled(function)(*arguments)
    assert saved and [70, 130] not in saved


@pytest.mark.parametrize("kind", ["nothing", "causal", "written", "window"])
def test_a_mask_of_constants_is_dropped_if_it_says_nothing_new(
    where, masks_are_generated, kind, tmp_path
):
    def attend(query, key, value):
        places = torch.arange(24, device=where)
        parts = (torch.diff(places, prepend=places[:1] - 1) != 1).cumsum(0)
        mask = parts[places[:, None]] == parts[places]
        if kind != "nothing":
            mask = mask & (places <= places[:, None])
        if kind == "window":
            mask = mask & (places > places[:, None] - 9)
        if kind == "written":
            mask[3].fill_(True)
        key, value = (
            x[:, :, None, :, :].expand(2, 2, 3, 24, 64).reshape(2, 6, 24, 64) for x in (key, value)
        )
        return attention(query, key, value, mask.expand(2, 1, 24, 24))

    arguments = operands(where, 24, 24, shared=3)
    with counting() as grown:
        got = compiled(attend, options={"dump": tmp_path})(*arguments)
    assert_same(got, attend(*arguments), atol=2e-2, rtol=2e-2)
    (graph,) = (path.read_text() for path in tmp_path.glob("*/graph.py"))
    assert ("[2, 2, 3, 24, 64]" in graph) == (kind in ("written", "window"))
    in_aten = [name.startswith("aten._scaled_dot_product") for name in grown["fallback_ops"]]
    assert in_aten == [True] * (kind in ("nothing", "causal"))
