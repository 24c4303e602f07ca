"""The engram gate, and the engram with a convolution over sequences and in decoding."""

import pytest
import torch

import streams as exact
from harness import assert_equal, fails, sweep
from streams import assert_near, check_backward, check_forward, exact_gradients, normal
from tilewright import ArgumentError, ops

TYPES = [torch.bfloat16, torch.float16]
WEIGHTS = [torch.bfloat16, torch.float32]


def check_gate(inputs, **options):
    y = check_forward(ops.engram_gate, exact.engram_gate, inputs, 18, **options)
    dy = normal(*y.shape, dtype=y.dtype)
    return y, check_backward(ops.engram_gate_backward, exact.engram_gate, inputs, dy, 14, **options)


@pytest.mark.parametrize(
    "shape", [(7, 4, 512), pytest.param((16, 4, 4096), marks=pytest.mark.full)]
)
def test_gate_as_in_the_ascend_examples(target, shape):
    check_gate(exact.gate_inputs(*shape))


@sweep(
    quick=1,
    cases=12,
    shape=[(2, 3, 4, 77), (70, 2, 8), (5, 1, 1160), (4, 100), (3, 3, 7168), (2, 2, 8200)],
    dtype=TYPES,
    weight=WEIGHTS,
    options=[{}, {"eps": 0.1, "floor": 0.3}],
)
def test_gate(target, shape, dtype, weight, options):
    check_gate(exact.gate_inputs(*shape, dtype=dtype, weight=weight), **options)


@pytest.mark.full
def test_gate_when_blocks_take_several_trips(target):
    check_gate(exact.gate_inputs(280, 8, 1040), floor=0.01)


def test_gate_at_a_score_of_zero_under_the_floor_and_of_nan(target):
    x, k, v, *weights = exact.gate_inputs(7, 4, 512)
    x[0], k[1], k[2, :, ::2], x[2, :, 1::2] = 0, 0, 0, 0
    k[3], x[3, :, 1:], k[3, :, 0] = 1, 0, 2**-30
    k[3, :, 1], x[3, :, 0] = 0, 1
    y, (_, dk, *_) = check_gate([x, k, v, *weights])
    assert_equal(y[0], (v[0] / 2).expand(4, -1))
    assert not dk[:4].any()
    k[5, 1, 9] = torch.nan
    assert ops.engram_gate(x, k, v, *weights).isnan().all(-1).nonzero().tolist() == [[5, 1]]


def conv_parameters(width, taps=4, dtype=torch.float16):
    return *torch.randn(2, width, dtype=dtype), torch.randn(taps, width, dtype=dtype)


def conv_inputs(*shape, taps=4, dtype=torch.float16, weight=torch.float16):
    k, v = normal(*shape[:-1], 2, shape[-1], dtype=dtype).unbind(-2)
    return normal(*shape, dtype=dtype), k, v, *conv_parameters(shape[-1], taps, weight)


def check_conv(inputs, **options):
    y = check_forward(ops.engram_conv, exact.engram_conv, inputs, 18, **options)
    dy = normal(*y.shape, dtype=y.dtype)
    check_backward(ops.engram_conv_backward, exact.engram_conv, inputs, dy, 13, **options)


@pytest.mark.parametrize(
    "shape", [(2, 16, 128), (2, 8, 64), pytest.param((1, 4096, 512), marks=pytest.mark.full)]
)
def test_conv_as_in_the_ascend_examples(target, shape):
    check_conv(conv_inputs(*shape))


@sweep(
    quick=1,
    cases=12,
    shape=[(3, 2, 77), (2, 2, 9, 1160), (41, 8), (1, 5, 7168), (1, 3, 8200)],
    taps=[4, 1, 2, 8],
    dtype=TYPES,
    weight=WEIGHTS,
    options=[{"dilation": 3}, {"eps": 0.1}],
)
def test_conv(target, shape, taps, dtype, weight, options):
    check_conv(conv_inputs(*shape, taps=taps, dtype=dtype, weight=weight), **options)


def test_nothing_leaks_between_sequences(target):
    x, k, v, *parameters = conv_inputs(3, 2, 64)
    dy = normal(3, 2, 64, dtype=x.dtype)
    v[::2], dy[::2] = torch.nan, torch.nan
    alone = [x[1], k[1], v[1], *parameters]
    wanted = exact.engram_conv(*[each.double() for each in alone])
    assert_near(ops.engram_conv(x, k, v, *parameters)[1], wanted, 18)
    gradients = tuple(each[1] for each in ops.engram_conv_backward(dy, x, k, v, *parameters)[:3])
    assert_near(gradients, exact_gradients(exact.engram_conv, alone, [dy[1]])[:3], 13)


def decode_inputs(batch, depth, width, kept, taps=4, dtype=torch.float16):
    tokens = [normal(batch, *own, dtype=dtype) for own in ([width], [depth], [kept, width])]
    projections = (torch.randn(2, depth, width) / depth**0.5).to(dtype)
    return *tokens, *projections, *conv_parameters(width, taps, dtype)


def test_decode_as_in_the_ascend_example(target):
    inputs = decode_inputs(2, 32, 64, 9)
    _, state = check_forward(ops.engram_decode, exact.engram_decode, inputs, 17, dilation=2)
    assert_equal(state[:, :-1], inputs[2][:, 1:])


@sweep(quick=0, cases=4, sizes=[(5, 20, 77, 3), (40, 136, 1160, 4)], taps=[1, 4], dtype=TYPES)
def test_decode_with_transposed_projections(target, sizes, taps, dtype):
    inputs = list(decode_inputs(*sizes, taps, dtype))
    inputs[3:5] = [each.T.contiguous().T for each in inputs[3:5]]
    check_forward(ops.engram_decode, exact.engram_decode, inputs, 17)


def test_steps_from_a_state_of_zeros_give_the_whole_sequence(sim):
    _, _, state, *projections, gate_weight, value_weight, taps = decode_inputs(2, 32, 64, 6)
    parameters, state = (gate_weight, value_weight, taps), torch.zeros_like(state)
    x, embedding = (normal(2, 8, n, dtype=state.dtype) for n in (64, 32))
    k, v = (embedding.double() @ each.double() for each in projections)
    whole = exact.engram_conv(x.double(), k, v, *[p.double() for p in parameters], dilation=2)
    for t in range(8):
        y, state = ops.engram_decode(
            x[:, t], embedding[:, t], state, *projections, *parameters, dilation=2
        )
        assert_near(y, whole[:, t], 9)  # The state is rounded to 11 bits.


BOTH = pytest.mark.parametrize(
    ("operator", "reference", "make"),
    [
        (ops.engram_gate, exact.engram_gate, lambda tokens: exact.gate_inputs(tokens, 4, 64)),
        (ops.engram_conv, exact.engram_conv, lambda tokens: conv_inputs(2, tokens, 64)),
    ],
)


@BOTH
def test_autograd_also_in_one_graph(sim, operator, reference, make):
    inputs = make(5)
    leaves, dy = [x.clone().requires_grad_() for x in inputs], torch.ones_like(inputs[0])
    gradients = torch.autograd.grad(operator(*leaves).sum(), leaves)
    assert_near(gradients, exact_gradients(reference, inputs, [dy]), 13)
    exact.check_compiled(operator, make)


@BOTH
def test_no_tokens(target, operator, reference, make):
    leaves = [x.clone().requires_grad_() for x in make(0)]
    gradients = torch.autograd.grad(operator(*leaves).sum(), leaves)
    assert all(map(torch.equal, gradients, map(torch.zeros_like, leaves)))


def test_decode_after_precompile_and_in_a_graph(sim):
    inputs = decode_inputs(70, 32, 64, 3)

    def step(n):
        return ops.engram_decode(*[x[:n] for x in inputs[:3]], *inputs[3:])[1]

    assert exact.lengths_after_precompile(step, [0, 1, 9, 70]) == [0, 1, 9, 70]
    torch.compiler.reset()
    compiled = torch.compile(ops.engram_decode, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*inputs), ops.engram_decode(*inputs)))


def test_bad_arguments(sim):
    x, k, v, *weights = exact.gate_inputs(3, 4, 8)
    with fails(r"`v` must have shape \(3, 8\), to go with `x`, but has \(3, 4, 8\)", ArgumentError):
        ops.engram_gate(x, k, k, *weights)  # <-
    with fails("`k` must be bfloat16, but is float16", ArgumentError):
        ops.engram_gate(x, k.half(), v, *weights)  # <-
    with fails("`floor` must be zero or more", ArgumentError):
        ops.engram_gate_backward(x, x, k, v, *weights, floor=-1.0)  # <-

    x, k, v, *weights, taps = conv_inputs(2, 3, 8)
    with fails("`x` must be ... x tokens x width", ArgumentError):
        ops.engram_conv(x[0, 0], k[0, 0], v[0, 0], *weights, taps)  # <-
    with fails("`taps` must be a matrix of 1 to 8 rows", ArgumentError):
        ops.engram_conv(x, k, v, *weights, taps[0])  # <-
    with fails("`dilation` must be from 1 to 65536, but is 0", ArgumentError):
        ops.engram_conv(x, k, v, *weights, taps, dilation=0)  # <-

    x, embedding, *others = decode_inputs(2, 16, 8, 5)
    with fails("`state` must have 6 or more rows .* but has 5", ArgumentError):
        ops.engram_decode(x, embedding, *others, dilation=2)  # <-
    with fails(r"`k_projection` must have shape \(8, 8\)", ArgumentError):
        ops.engram_decode(x, x, *others)  # <-
