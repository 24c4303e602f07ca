"""TileKernels' Engram kernels."""

import pytest
import torch
from tile_kernels import engram, get_num_sms
from tile_kernels.torch import engram as reference

import tilewright
from support import assert_close, assert_same_bits, cases, randint, randn, tokens
from tilewright import targets

BF16 = torch.bfloat16
HEADS, CLAMP, EPS = 4, 1e-6, 1e-20


@cases("size, layers, tables", (3, 2, 8), (4, 1, 4))
def test_hash(size, layers, tables):
    vocabularies = randint(100_000, 1_000_000, layers, size - 1, tables)
    arguments = randint(0, 100_000, tokens(77), size)
    arguments = arguments, randint(0, 2**40, layers, size, dtype=torch.int64), vocabularies
    arguments += (reference.make_offsets(vocabularies),)
    assert_same_bits(engram.engram_hash(*arguments), reference.engram_hash_ref(*arguments))


@cases("hidden", 512, 7168)
def test_fused_weight(hidden):
    a, b = randn(2, HEADS, hidden, dtype=BF16)
    assert_same_bits(engram.fused_weight(a, b), a.float() * b.float())


@cases("hidden", 512, 4096)
def test_weight_gradients(hidden):
    partial = randn(get_num_sms(), HEADS, hidden)
    weights, gradients = randn(2, HEADS, hidden, dtype=BF16), randn(2, HEADS, hidden)
    expected = gradients + partial.sum(0) * weights.flip(0).float()
    engram.grad_w_reduce(partial, *weights, *gradients)
    assert_close(gradients, expected)


def gate_inputs(hidden, rows):
    x, k = randn(2, rows, HEADS, hidden, dtype=BF16)
    return x, k, randn(rows, hidden, dtype=BF16), randn(HEADS, hidden)


def gate(x, k, v, weight):
    return reference.engram_gate_ref(x, k, v, weight, torch.ones_like(weight), CLAMP, EPS, True)


@cases("hidden, saved", (1024, True), (4096, False), (7168, True))
def test_gate(hidden, saved):
    inputs = gate_inputs(hidden, tokens(35))
    output, *others = engram.engram_gate_fwd(*inputs, EPS, CLAMP, saved)
    expected = gate(*inputs)
    # The gate takes the square root of a sum that may be near zero, which magnifies its error.
    assert_close(output, expected[0], 1e-4)
    if saved:
        assert_close(others, expected[1:], 1e-4)


def gate_gradients(hidden, rows):
    inputs = gate_inputs(hidden, rows)
    leaves = [x.float().requires_grad_() for x in inputs]
    output, *saved = gate(*leaves)
    seed = randn(*output.shape, dtype=BF16)
    expected = torch.autograd.grad(output, leaves, seed)
    *actual, partial = engram.engram_gate_bwd(seed, *inputs, *saved, CLAMP)
    assert_close([*actual, partial.sum(0)], expected, 1e-4)


@cases("hidden", 1024, 4096, 7168)
def test_gate_gradients_with_a_token_for_each_block(hidden):
    gate_gradients(hidden, get_num_sms() - 1)


@cases("hidden", 1024, 7168)
def test_gate_gradients_with_several(hidden):
    """One warp may start the next token's copy into `go_smem` while another still reads there.

    The simulator's schedule makes that happen. On a GPU the warps keep close enough together.
    """
    if not targets.is_simulated():
        return gate_gradients(hidden, 3 * get_num_sms() - 1)
    with pytest.raises(tilewright.CheckError, match=r"engram_gate_kernel.py:344: error: race"):
        gate_gradients(hidden, 3 * get_num_sms() - 1)
