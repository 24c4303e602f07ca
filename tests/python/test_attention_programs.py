"""Whole programs of the kinds that attention libraries write, each against torch."""

import math

import pytest
import torch

import tilewright
import tilewright.language as T

pytestmark = pytest.mark.usefixtures("target")

F16, F32 = T.float16, T.float32
ROWS, COLUMNS = T.GemmWarpPolicy.FullRow, T.GemmWarpPolicy.FullCol


def normal(*shape):
    return torch.randn(shape).half()


def assert_close(actual, expected):
    """The products pass through float16, which keeps 11 bits."""
    scale = expected.abs().max().item()
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=scale * 2**-9)


@T.macro
def softmax_step(scores, out, peak, total):
    """Turns `scores` into weights, and rescales what earlier steps have summed."""
    rows, columns = scores.shape
    before, step_total = T.alloc_fragment(rows, F32), T.alloc_fragment(rows, F32)
    T.copy(peak, before)
    T.fill(peak, -T.infinity(F32))
    T.reduce_max(scores, peak, dim=1, clear=False)
    for i in T.Parallel(rows):
        peak[i] = T.max(peak[i], before[i])
        before[i] = T.exp(before[i] - peak[i])
    for i, j in T.Parallel(rows, columns):
        scores[i, j] = T.exp(scores[i, j] - peak[i])
    T.reduce_sum(scores, step_total, dim=1)
    for i in T.Parallel(rows):
        total[i] = total[i] * before[i] + step_total[i]
    for i, j in T.Parallel(*out.shape):
        out[i, j] *= before[i]


@T.macro
def softmax_state(rows, dim):
    out = T.alloc_fragment((rows, dim), F32)
    peak, total = T.alloc_fragment(rows, F32), T.alloc_fragment(rows, F32)
    T.clear(out)
    T.fill(peak, -(2**30))
    T.clear(total)
    return out, peak, total


def test_sequences_of_different_lengths_with_grouped_heads():
    @tilewright.jit
    def attend(Q, K, V, Starts, longest: T.int32, tile=64):
        tokens, sequences = T.dynamic("tokens, sequences")
        heads, groups, dim = T.const("heads, groups, dim")
        Q: T.Tensor[[tokens, heads, dim], F16]
        K: T.Tensor[[tokens, groups, dim], F16]
        V: T.Tensor[[tokens, groups, dim], F16]
        Starts: T.Tensor[[sequences + 1], T.int32]
        O = T.empty((tokens, heads, dim), F16)
        with T.Kernel(T.ceildiv(longest, tile), heads, sequences) as (bx, h, s):
            q, k, v = (T.alloc_shared([tile, dim], F16) for _ in range(3))
            scores, weights = (
                T.alloc_fragment([tile, tile], F32),
                T.alloc_fragment([tile, tile], F16),
            )
            out, peak, total = softmax_state(tile, dim)
            start, group = Starts[s], h // (heads // groups)
            length = Starts[s + 1] - start

            T.copy(Q[start + bx * tile : start + (bx + 1) * tile, h, :], q)
            for n in T.Pipelined(T.min(bx + 1, T.ceildiv(length, tile)), num_stages=2):
                T.copy(K[start + n * tile : start + (n + 1) * tile, group, :], k)
                for i, j in T.Parallel(tile, tile):
                    visible = n * tile + j <= bx * tile + i and n * tile + j < length
                    scores[i, j] = T.if_then_else(visible, 0, -T.infinity(scores.dtype))
                T.gemm(q, k, scores, transpose_B=True, policy=ROWS)
                softmax_step(scores, out, peak, total)
                T.copy(scores, weights)
                T.copy(V[start + n * tile : start + (n + 1) * tile, group, :], v)
                T.gemm(weights, v, out, policy=ROWS)
            for i, d in T.Parallel(tile, dim):
                if bx * tile + i < length:
                    O[start + bx * tile + i, h, d] = out[i, d] / total[i]
        return O

    lengths = [70, 0, 5, 130]
    q, k, v = normal(205, 4, 64) / 8, normal(205, 2, 64), normal(205, 2, 64)
    sequence = torch.arange(4).repeat_interleave(torch.tensor(lengths))
    visible = (sequence[:, None] == sequence).tril()
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float().repeat_interleave(2, 1))
    weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, v.float().repeat_interleave(2, 1))
    assert_close(attend(q, k, v, torch.tensor([0, *lengths]).cumsum(0).int(), 130), expected)


@pytest.mark.parametrize(("heads", "threads"), [(16, 128), (64, 256)])
def test_paged_decoding_split_over_the_keys(heads, threads):
    batch, dim, page, splits = 2, 128, 64, 2

    @tilewright.jit
    def decode(
        Q: T.Tensor((batch, heads, dim), F16),
        Cache: T.Tensor((8 * page, dim), F16),
        Pages: T.Tensor((batch, 4), T.int32),
        Lengths: T.Tensor(batch, T.int32),
    ):
        Partial = T.alloc_global((batch, heads, splits, dim), F32)
        Lse = T.alloc_global((batch, heads, splits), F32)
        O = T.empty((batch, heads, dim), F16)
        with T.Kernel(batch, splits, threads=threads) as (b, split):
            q, kv = T.alloc_shared((heads, dim), F16), T.alloc_shared((page, dim), F16)
            scores, weights = (
                T.alloc_fragment((heads, page), F32),
                T.alloc_shared((heads, page), F16),
            )
            out, peak, total = softmax_state(heads, dim)
            pages = T.ceildiv(Lengths[b], page)
            share = T.floordiv(pages, splits) + T.if_then_else(split < pages % splits, 1, 0)
            first = pages // splits * split + T.min(split, pages % splits)

            T.copy(Q[b, :, :], q)
            for n in T.Pipelined(share, num_stages=2):
                row = Pages[b, first + n] * page
                T.copy(Cache[row : row + page, :], kv)
                T.clear(scores)
                T.gemm(q, kv, scores, transpose_B=True, policy=COLUMNS)
                if first + n == pages - 1:
                    for i, j in T.Parallel(heads, page):
                        if (first + n) * page + j >= Lengths[b]:
                            scores[i, j] = -T.infinity(F32)
                softmax_step(scores, out, peak, total)
                T.copy(scores, weights)
                T.gemm(weights, kv, out, policy=COLUMNS)
            for i, d in T.Parallel(heads, dim):
                out[i, d] /= T.max(total[i], 1e-20)
            for i in T.Parallel(heads):
                total[i] = T.log(total[i]) + peak[i]
            T.copy(total, Lse[b, :, split])
            T.copy(out, Partial[b, :, split, :])

        with T.Kernel(heads, batch) as (h, b):
            part, merged = T.alloc_fragment(dim, F32), T.alloc_fragment(dim, F32)
            top, mass = T.alloc_local([1], F32), T.alloc_var(F32)
            T.clear(merged)
            top[0] = -T.infinity(F32)
            for s in T.serial(splits):
                top[0] = T.max(top[0], Lse[b, h, s])
            for s in T.Pipelined(splits, num_stages=1):
                mass += T.exp(Lse[b, h, s] - top[0])
            for s in T.serial(splits):
                T.copy(Partial[b, h, s, :], part)
                for d in T.Parallel(dim):
                    merged[d] += part[d] * T.exp(Lse[b, h, s] - top[0]) / mass
            T.copy(merged, O[b, h, :])
        return O

    q, cache = normal(batch, heads, dim) / 8, normal(8 * page, dim)
    pages, lengths = torch.randperm(8).int().view(batch, 4), [150, 9]
    out = decode(q, cache, pages, torch.tensor(lengths).int())
    for b, length in enumerate(lengths):
        kv = cache.view(8, page, dim)[pages[b]].flatten(0, 1)[:length].float()
        assert_close(out[b], (q[b].float() @ kv.T).softmax(-1) @ kv)


@pytest.mark.parametrize(("keys", "queries", "threads"), [(64, 32, 128), (128, 64, 256)])
def test_the_backward_pass(keys, queries, threads):
    length, dim = 256, 64
    matrix, vector = T.Tensor((length, dim), F16), T.Tensor(length, F32)

    @tilewright.jit
    def backward(
        Q: matrix,
        K: matrix,
        V: matrix,
        dO: matrix,
        Lse: vector,
        Delta: vector,
        dQ: T.Tensor((length, dim), F32),
    ):
        dK, dV = T.empty((length, dim), F16), T.empty((length, dim), F16)
        with T.Kernel(length // keys, threads=threads) as by:
            k, v = T.alloc_shared((keys, dim), F16), T.alloc_shared((keys, dim), F16)
            q, do = T.alloc_shared((queries, dim), F16), T.alloc_shared((queries, dim), F16)
            lse, delta = T.alloc_shared(queries, F32), T.alloc_shared(queries, F32)
            p, ds = T.alloc_fragment((keys, queries), F32), T.alloc_fragment((keys, queries), F32)
            p16, ds16 = (
                T.alloc_fragment((keys, queries), F16),
                T.alloc_fragment((keys, queries), F16),
            )
            ds_shared = T.alloc_shared((keys, queries), F16)
            dk, dv = T.alloc_fragment((keys, dim), F32), T.alloc_fragment((keys, dim), F32)
            dq = T.alloc_fragment((queries, dim), F32)

            T.copy(K[by * keys, 0], k)
            T.copy(V[by * keys, 0], v)
            T.clear(dk)
            T.clear(dv)
            for n in T.Pipelined(by * keys // queries, length // queries, num_stages=2):
                T.copy(Q[n * queries, 0], q)
                T.clear(p)
                T.gemm(k, q, p, transpose_B=True, policy=ROWS)
                T.copy(Lse[n * queries], lse)
                for i, j in T.Parallel(keys, queries):
                    p[i, j] = T.exp(p[i, j] - lse[j]) if by * keys + i <= n * queries + j else 0
                T.copy(dO[n * queries, 0], do)
                T.clear(ds)
                T.gemm(v, do, ds, transpose_B=True, policy=ROWS)
                T.copy(p, p16)
                T.gemm(p16, do, dv, policy=ROWS)
                T.copy(Delta[n * queries], delta)
                for i, j in T.Parallel(keys, queries):
                    ds16[i, j] = p[i, j] * (ds[i, j] - delta[j])
                T.gemm(ds16, q, dk, policy=ROWS)
                T.copy(ds16, ds_shared)
                T.clear(dq)
                T.gemm(ds_shared, k, dq, transpose_A=True)
                for i, d in T.Parallel(queries, dim):
                    T.atomic_add(dQ[n * queries + i, d], dq[i, d])
            T.copy(dv, v)
            T.copy(v, dV[by * keys, 0])
            T.copy(dk, dK[by * keys, 0])
        return dK, dV

    inputs, do = (
        [normal(length, dim) / 8, normal(length, dim), normal(length, dim)],
        normal(length, dim),
    )
    q, k, v = (x.float().requires_grad_() for x in inputs)
    scores = (q @ k.T).masked_fill(torch.ones(length, length).triu(1).bool(), -math.inf)
    out = scores.softmax(-1) @ v
    out.backward(do.float())
    dq = torch.zeros(length, dim)
    dk, dv = backward(*inputs, do, scores.logsumexp(-1), (out * do).sum(-1), dq)
    for ours, expected in [(dq, q.grad), (dk, k.grad), (dv, v.grad)]:
        assert_close(ours, expected)


def test_linear_attention_carries_its_state_from_chunk_to_chunk():
    length, dim, chunk = 192, 64, 64
    matrix = T.Tensor((length, dim), F16)

    @tilewright.jit
    def linear_attention(Q: matrix, K: matrix, V: matrix):
        O, State = T.empty((length, dim), F32), T.empty((dim, dim), F32)
        with T.Kernel(1):
            q, k, v = (T.alloc_shared((chunk, dim), F16) for _ in range(3))
            state, state16 = T.alloc_fragment((dim, dim), F32), T.alloc_shared((dim, dim), F16)
            scores, masked = (
                T.alloc_fragment((chunk, chunk), F32),
                T.alloc_shared((chunk, chunk), F16),
            )
            out = T.alloc_fragment((chunk, dim), F32)
            T.clear(state)
            for n in T.Pipelined(0, length // chunk, num_stages=2):
                for i, d in T.Parallel(chunk, dim):
                    q[i, d] = Q[n * chunk + i, d] * 0.125
                T.copy(K[n * chunk, 0], k)
                T.copy(V[n * chunk, 0], v)
                T.gemm(q, k, scores, clear_accum=True, transpose_B=True)
                for i, j in T.Parallel(chunk, chunk):
                    masked[i, j] = T.if_then_else(i >= j, scores[i, j], 0)
                T.gemm(masked, v, out, clear_accum=True)
                T.copy(state, state16)
                T.gemm(k, v, state, transpose_A=True)
                T.gemm(q, state16, out)
                T.copy(out, O[n * chunk, 0])
            T.copy(state, State)
        return O, State

    q, k, v = normal(3, length, dim)
    out, state = linear_attention(q, k, v)
    assert_close(out, (q.float() @ k.float().T / 8).tril() @ v.float())
    assert_close(state, k.float().T @ v.float())
