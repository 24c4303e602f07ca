"""Attention over the keys that each query lists, in developer mode.

All heads share one row per key, whose first `Dv` entries are also the value. An index outside
[0, N) is padding, and a repeated one counts each time. A sink of -inf is no sink.
"""

import math

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run

LOWEST = -1e30  # Stands for the maximum of no scores, since -inf would lead to NaN.


@T.macro
def gather(KV, Indices, batch, token, first, causal, indices, kv, mask):
    """Loads the keys from slot `first` on. `mask` is 0 for the valid ones, and else -inf."""
    keys, D = kv.shape
    limit = T.min(token + 1, KV.shape[1]) if causal else KV.shape[1]
    live = T.min(keys, Indices.shape[2] - first)
    T.copy(Indices[batch, token, first], indices, size=[live])
    T.clear(kv)
    T.fill(mask, -T.infinity("float32"))
    for j in T.serial(live):
        if indices[j] >= 0 and indices[j] < limit:
            T.copy(KV[batch, indices[j], 0], kv[j, 0], size=[1, D])
            mask[0, j] = 0


@T.macro
def weigh(scores, peak, total, rescale):
    """A step of the online softmax. What was summed so far must be multiplied by `rescale`."""
    T.copy(peak, rescale)
    T.reduce_max(scores, peak, dim=1, clear=False)
    T.vsub(rescale, peak, rescale)
    T.vexp(rescale, rescale)
    T.vsub(scores, peak, scores)
    T.vexp(scores, scores)
    T.vmul(total, rescale, total)
    T.reduce_sum(scores, total, dim=1, clear=False)


@T.macro
def normalise(out, peak, total, sink):
    """Overwrites `sink`."""
    T.vsub(sink, peak, sink)
    T.vexp(sink, sink)
    T.vadd(sink, total, sink)
    T.vmax(sink, 1, sink)  # It is less only where there is no key.
    T.vdiv(out, sink, out)


@tilelang.jit(target="npuir", out_idx=[-2, -1])
def sparse_mla(H, D, Dv, dtype, causal, keys=32):
    B, S, N, K = (T.symbolic(name) for name in "BSNK")
    heads = min(H, 32)
    parts = T.ceildiv(H, heads)

    @T.prim_func
    def sparse_mla(
        Q: T.Tensor((B, S, H, D), dtype),
        KV: T.Tensor((B, N, D), dtype),
        Indices: T.Tensor((B, S, K), "int32"),
        Sink: T.Tensor((H,), "float32"),
        O: T.Tensor((B, S, H, Dv), dtype),
        LSE: T.Tensor((B, S, H), "float32"),
    ):
        with T.Kernel(B * S * parts, is_npu=True) as (cid, _):
            q = T.alloc_shared((heads, D), dtype)
            kv = T.alloc_shared((keys, D), dtype)
            indices = T.alloc_shared((keys,), "int32")
            mask = T.alloc_shared((1, keys), "float32")
            scores = T.alloc_fragment((heads, keys), "float32")
            weights = T.alloc_shared((heads, keys), dtype)
            out = T.alloc_fragment((heads, Dv), "float32")
            peak, total, rescale, sink = (T.alloc_shared((heads, 1), "float32") for _ in range(4))
            batch, token, top = cid // parts // S, cid // parts % S, cid % parts * heads
            live = T.min(heads, H - top)

            T.copy(Q[batch, token, top, 0], q, size=[live, D])
            T.copy(Sink[top], sink, size=[live])
            T.fill(peak, LOWEST)
            T.clear(total)
            T.clear(out)
            for step in T.Pipelined(T.ceildiv(K, keys), num_stages=2):
                gather(KV, Indices, batch, token, step * keys, causal, indices, kv, mask)
                T.gemm(q, kv, scores, initC=True, b_transpose=True)
                T.vmul(scores, D**-0.5, scores)
                T.vadd(scores, mask, scores)
                weigh(scores, peak, total, rescale)
                T.vcast(scores, weights)
                T.vmul(out, rescale, out)
                T.gemm(weights, kv, out, size=[heads, keys, Dv])
            normalise(out, peak, total, sink)
            T.copy(out, O[batch, token, top, 0], size=[live, Dv])
            T.vln(total, total)
            T.vadd(total, peak, total)
            T.copy(total, LSE[batch, token, top], size=[live])

    return sparse_mla


def inputs(B, S, N, H, D, K, dtype, has_sink):
    """Indices repeat, and -1 and N pad them. Query 1 has no key, and query 2 only late ones."""
    q, kv = normal(B, S, H, D, dtype=dtype), normal(B, N, D, dtype=dtype)
    indices = torch.randint(N, (B, S, K), dtype=torch.int32, device="npu")
    chance = normal(B, S, K)
    indices[chance < -1.5], indices[chance > 1.5] = -1, N
    indices[0, 1], indices[0, 2, :-4] = -1, N
    sink = normal(H) + 2 if has_sink else torch.full((H,), -math.inf, device="npu")
    return q, kv, indices, sink


def reference(q, kv, indices, sink, Dv, causal, first):
    """The output and the LSE for the queries from position `first` on."""
    (B, S, _, D), N = q.shape, kv.shape[1]
    valid = (indices >= 0) & (indices < N)
    if causal:
        valid &= indices <= torch.arange(first, first + S, device="npu")[:, None]
    batches = torch.arange(B, device="npu")[:, None, None]
    rows = kv[batches, indices.clamp(0, N - 1).long()].double()
    scores = q.double() @ rows.mT * D**-0.5
    scores = scores.masked_fill(~valid[:, :, None], -math.inf)
    sink = sink.double().clamp(min=LOWEST)[:, None].expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores, sink], -1).softmax(-1)[..., :-1]
    return weights @ rows[..., :Dv], scores.logsumexp(-1)


def chunks(S, size=32):
    return [slice(first, min(first + size, S)) for first in range(0, S, size)]


def check(B, S, N, H, D, Dv, K, dtype, causal, has_sink):
    q, kv, indices, sink = inputs(B, S, N, H, D, K, getattr(torch, dtype), has_sink)
    o, lse = sparse_mla(H, D, Dv, dtype, causal)(q, kv, indices, sink)
    for tokens in chunks(S):
        what = f"sparse_mla at {S} x {N}, from query {tokens.start}"
        expected = reference(q[:, tokens], kv, indices[:, tokens], sink, Dv, causal, tokens.start)
        compare(f"O of {what}", o[:, tokens], expected[0], 3 * torch.finfo(o.dtype).eps)
        compare(f"LSE of {what}", lse[:, tokens], expected[1], 1e-6)


SMALL = [
    (check, 2, 7, 6, 5, 24, 16, 37, "float16", True, False),
    (check, 1, 3, 50, 35, 16, 16, 37, "bfloat16", False, True),
]
FULL = [
    (check, 1, 128, 128, 32, 576, 512, 64, "float16", True, False),
    (check, 1, 32, 32, 16, 192, 128, 16, "float16", True, False),
    (check, 1, 4096, 4096, 32, 512, 512, 128, "float16", False, False),
    (check, 1, 2777, 4096, 32, 512, 512, 128, "float16", False, False),
    (check, 1, 4096, 3973, 32, 512, 512, 128, "float16", False, False),
    (check, 1, 4096, 4096, 32, 512, 512, 128, "float16", False, True),
]

if __name__ == "__main__":
    run(SMALL, FULL)
