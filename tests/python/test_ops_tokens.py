"""The operators around a decoder's layers."""

import pytest
import torch

from gguf_weights import FORMATS, decoded, random_blocks
from harness import assert_equal, compiling_forbidden, fails
from tilewright import ArgumentError, ops

INF, NAN = torch.inf, torch.nan
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def assert_rounded(actual, expected, size):
    """But for a rounding of the result, and a few of terms of this size in float32."""
    error = torch.finfo(actual.dtype).eps * expected.abs() / 2 + 2**-21 * size + 2**-25
    assert actual.shape == expected.shape and ((actual - expected).abs() <= error).all()


def test_embedding(target):
    table, tokens = torch.randn(50, 1111).bfloat16()[:, 3:], torch.randint(50, (2, 3))
    assert_equal(ops.embedding(tokens, table), table[tokens])
    rows = ops.embedding(torch.tensor([-1, 49, 50, 2**32]), table, out_dtype=F32)
    assert rows.dtype == F32 and rows.isnan().all(1).tolist() == [True, False, True, True]
    assert ops.embedding(tokens[:0], table).shape == (0, 3, 1108)


@pytest.mark.parametrize(
    "name",
    [n if n in ("q4_k", "i2_s") else pytest.param(n, marks=pytest.mark.full) for n in FORMATS],
)
def test_embedding_of_blocks(target, name):
    given, tokens = random_blocks(name, 21, 512), torch.tensor([20, 0, 16, 7, 21, -1]).int()
    rows, values = (
        ops.embedding(tokens, ops.prepare_weight(given, f"gguf_{name}")),
        decoded(name, given),
    )
    assert_rounded(rows[:4], values[tokens[:4]], values.abs().max())
    assert rows[4:].isnan().all()


def turned(x, positions, frequencies, interleaved):
    pairs, angles = len(frequencies), (positions[..., None, None].float() * frequencies).double()
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    y, a, b = x.double().clone(), x[..., first].double(), x[..., second].double()
    y[..., first] = a * angles.cos() - b * angles.sin()
    y[..., second] = b * angles.cos() + a * angles.sin()
    return y


@pytest.mark.parametrize(
    ("dtype", "columns", "pairs", "interleaved"),
    [(F32, 128, 64, False), (BF16, 64, 32, True), (F16, 37, 5, False)],
)
def test_rope(target, dtype, columns, pairs, interleaved):
    x, frequencies = torch.randn(2, 3, 7, columns).to(dtype), 1e4 ** -torch.linspace(0, 1, pairs)
    positions = torch.tensor([[0, 1, 2], [131071, 10**7, -5]])
    for heads, places in [
        (x, positions),
        (x[:, :, 2:5], positions[1]),
        (x[0].transpose(0, 1)[:3], positions[0]),
    ]:
        y = ops.rope(heads, places, frequencies, interleaved=interleaved)
        assert_rounded(y, turned(heads, places, frequencies, interleaved), x.abs().max())


def test_the_gradient_of_rope():
    x, dy = torch.randn(2, 5, 3, 16).unbind()
    given = torch.arange(5), torch.rand(6)
    [ours] = torch.autograd.grad(ops.rope(x.requires_grad_(), *given), x, dy)
    assert_rounded(ours, torch.autograd.grad(turned(x, *given, False), x, dy.double())[0], 4)


@pytest.mark.parametrize("row", [(2, 24), (2500,)])
def test_write_cache(target, row):
    cache, x = torch.randn(3, 4, *row).half(), torch.randn(2, 3, 2, *row)[:, :, 1]
    expected = cache.flatten(0, 1).clone()
    expected[[11, 0, 5]] = x.flatten(0, 1)[[0, 2, 5]].half()
    ops.write_cache(cache, torch.tensor([[11, -1, 0], [12, 2**32, 5]]), x)
    assert_equal(cache.flatten(0, 1), expected)


def test_a_cache_is_written_from_itself(target):
    cache = torch.arange(8.0)[:, None].repeat(1, 2)
    ops.write_cache(cache, torch.arange(1, 8), cache[:7])
    assert cache[:, 1].tolist() == [0, 0, 1, 2, 3, 4, 5, 6]
    with pytest.raises(RuntimeError, match="has no gradient"):
        ops.write_cache(cache, torch.arange(1), torch.ones(1, 2, requires_grad=True))


def test_one_token_precompiles_for_views_of_many():
    cache = torch.zeros(9, 2, 24).half()

    def step(tokens):
        places = torch.arange(tokens)
        ops.write_cache(cache, places, torch.ones(tokens, 6, 24).half()[:, 4:])
        ops.write_cache(cache, places, torch.ones(tokens, 2, 48).half()[..., 24:])
        return ops.rope(torch.ones(2, 3, tokens, 24).transpose(1, 2), places[None], torch.zeros(12))

    ops.precompile(lambda: step(1))
    with compiling_forbidden():
        assert step(5).eq(1).all() and cache[:5].eq(1).all() and not cache[5:].any()


def test_a_lone_token_has_no_dimension():
    token = ops.sample(torch.tensor([0.0, 50, 0]), torch.tensor(0.5))
    assert torch.equal(ops.embedding(token, torch.eye(3)), torch.eye(3)[1])


def test_swiglu(target):
    gate, up = (4 * torch.randn(3, 2, 202)).bfloat16().chunk(2, -1)
    exact = torch.nn.functional.silu(gate.double().clamp(max=5)) * up.double().clamp(-5, 5)
    assert_rounded(ops.swiglu(gate, up, limit=5), exact, 16 * exact.abs())


def test_linear_with_a_weight_of_floats(target):
    x, w, bias = torch.randn(3, 72), torch.randn(40, 72).half(), torch.randn(3, 40)
    for rows in (x, x.half()):
        y = ops.linear(rows, w, bias, out_dtype=F32)
        assert_rounded(y, x.half().double() @ w.double().T + bias, 72)


def test_the_best_token(target):
    logits = torch.randn(5, 4500)
    logits[1, [4400, 17]], logits[2, :9], logits[3], logits[4, [8, 4499]] = 9, NAN, -INF, INF
    expected = [logits[0].argmax(), 17, logits[2, 9:].argmax() + 9, -1, 8]
    assert ops.sample(logits, temperature=0).tolist() == expected


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, None, 1.0), (0.7, 12, 0.8), (2.0, None, 0.3)]
)
def test_a_draw_falls_in_its_tokens_share(target, temperature, top_k, top_p):
    logits, draws = 3 * torch.randn(3, 4200), torch.tensor([0.0, 0.61, 1.0])
    logits[:, [0, -1]], logits[:, 1] = -INF, NAN
    tokens = ops.sample(logits, draws, temperature=temperature, top_k=top_k, top_p=top_p)
    ranked, order = logits.double().nan_to_num(-INF, INF, -INF).sort(descending=True)
    shares = (ranked[:, :top_k] / temperature).softmax(1)
    shares[shares.cumsum(1) - shares >= top_p] = 0
    shares = torch.zeros_like(ranked).scatter(1, order[:, :top_k], shares / shares.sum(1, True))
    own, ends = (x.gather(1, tokens.long()[:, None])[:, 0] for x in (shares, shares.cumsum(1)))
    assert ((own > 0) & (ends - own <= draws + 1e-6) & (draws <= ends + 1e-6)).all()


def test_rows_with_no_usual_choice(target):
    logits = torch.tensor([[NAN, -INF, NAN], [0, INF, INF], [-3e38, 3e38, 0], [1, 1, 1]])
    for options in ({}, {"top_k": 2, "top_p": 0.1}):
        tokens = ops.sample(logits, torch.tensor([0.5, 0.9, NAN, 0.6]), **options)
        assert tokens.tolist() == [-1, 2, 1, 1]
    assert ops.sample(logits[:, :0], temperature=0).tolist() == [-1] * 4


def test_they_compile_in_one_graph():
    table, cache, rates = torch.randn(9, 32), torch.zeros(8, 2, 16), torch.rand(8)

    def step(tokens, cache):
        x = ops.rope(ops.embedding(tokens, table).view(-1, 2, 16), tokens, rates)
        ops.write_cache(cache, tokens, x)
        return ops.sample(ops.swiglu(x[:, 0], x[:, 1]), temperature=0)

    tokens, other = torch.tensor([3, 1, 7]), cache.clone()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(tokens, cache), step(tokens, other))
    assert torch.equal(cache, other) and cache.any()


def test_wrong_arguments():
    x, numbers, rates = torch.zeros(3, 2, 8), torch.arange(3), torch.ones(4)
    with fails("floats, or prepared in a format of GGUF", ArgumentError):
        ops.embedding(numbers, ops.prepare_weight(x[0], "int8"))  # <-
    with fails(r"`positions` must have shape \(3\)", ArgumentError):
        ops.rope(x, numbers[:2], rates)  # <-
    with fails(r"`len\(frequencies\)` must be from 1 to 4", ArgumentError):
        ops.rope(x, numbers, torch.ones(5))  # <-
    with fails("tokens x heads x columns", ArgumentError):
        ops.rope(x[0], numbers, rates)  # <-
    with fails("`cache` must be contiguous", ArgumentError):
        ops.write_cache(torch.zeros(9, 2, 16)[..., :8], numbers, x)  # <-
    with fails(r"`x` must have shape \(3, 2, 4\)", ArgumentError):
        ops.write_cache(torch.zeros(9, 2, 4), numbers, x)  # <-
    with fails("`draws` are needed", ArgumentError):
        ops.sample(x)  # <-
    with fails("`top_p` must be above 0", ArgumentError):
        ops.sample(x, x[..., 0], top_p=0)  # <-
    with fails("`up` must have shape", ArgumentError):
        ops.swiglu(x, x[0])  # <-
