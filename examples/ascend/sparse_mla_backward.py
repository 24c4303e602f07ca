"""The gradients of `sparse_mla.py`, with or without a sink, in developer mode."""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run
from sparse_mla import LOWEST, chunks, gather, inputs, reference


@tilelang.jit(target="npuir", out_idx=-1)
def sparse_mla_backward(H, D, Dv, dtype, causal, keys=16):
    """Adds to `DKV` and `DSink`."""
    B, S, N, K = (T.symbolic(name) for name in "BSNK")
    heads = min(H, 32)
    parts = T.ceildiv(H, heads)

    @T.prim_func
    def sparse_mla_backward(
        Q: T.Tensor((B, S, H, D), dtype),
        KV: T.Tensor((B, N, D), dtype),
        Indices: T.Tensor((B, S, K), "int32"),
        Sink: T.Tensor((H,), "float32"),
        O: T.Tensor((B, S, H, Dv), dtype),
        LSE: T.Tensor((B, S, H), "float32"),
        DO: T.Tensor((B, S, H, Dv), dtype),
        DKV: T.Tensor((B, N, D), "float32"),
        DSink: T.Tensor((H,), "float32"),
        DQ: T.Tensor((B, S, H, D), dtype),
    ):
        with T.Kernel(B * S * parts, is_npu=True) as (cid, _):
            q = T.alloc_shared((heads, D), dtype)
            kv = T.alloc_shared((keys, D), dtype)
            do = T.alloc_shared((heads, Dv), dtype)
            indices = T.alloc_shared((keys,), "int32")
            mask = T.alloc_shared((1, keys), "float32")
            o, wide_do = (T.alloc_shared((heads, Dv), "float32") for _ in range(2))
            lse, delta, sink, share = (T.alloc_shared((heads, 1), "float32") for _ in range(4))
            p, ds = (T.alloc_fragment((heads, keys), "float32") for _ in range(2))
            narrow = T.alloc_shared((heads, keys), dtype)
            dq = T.alloc_fragment((heads, D), "float32")
            dkv = T.alloc_fragment((keys, D), "float32")
            batch, token, top = cid // parts // S, cid // parts % S, cid % parts * heads
            live = T.min(heads, H - top)

            T.copy(Q[batch, token, top, 0], q, size=[live, D])
            T.copy(O[batch, token, top, 0], o, size=[live, Dv])
            T.copy(DO[batch, token, top, 0], do, size=[live, Dv])
            T.copy(LSE[batch, token, top], lse, size=[live])
            T.copy(Sink[top], sink, size=[live])
            T.vcast(do, wide_do)
            T.vmul(o, wide_do, o)
            T.reduce_sum(o, delta, dim=1)

            # The sink has the weight sigmoid(sink - lse), and the keys share the rest.
            T.vmax(lse, LOWEST, lse)
            T.vsub(lse, sink, share)
            T.vsigmoid(share, share)
            T.vsub(sink, lse, sink)
            T.vsigmoid(sink, sink)
            T.vmul(sink, delta, sink)
            T.vmul(sink, -1, sink)
            T.atomic_add(DSink[top], sink, size=[live])

            T.clear(dq)
            for step in T.serial(T.ceildiv(K, keys)):
                gather(KV, Indices, batch, token, step * keys, causal, indices, kv, mask)
                T.gemm(q, kv, p, initC=True, b_transpose=True)
                T.gemm(do, kv, ds, size=[heads, Dv, keys], initC=True, b_transpose=True)
                for i, j in T.Parallel(heads, keys):
                    p[i, j] = T.exp(p[i, j] * D**-0.5 + mask[0, j] - lse[i, 0]) * share[i, 0]
                    ds[i, j] = p[i, j] * (ds[i, j] - delta[i, 0]) * D**-0.5
                T.vcast(ds, narrow)
                T.gemm(narrow, kv, dq)
                T.gemm(narrow, q, dkv, size=[keys, live, D], initC=True, a_transpose=True)
                T.vcast(p, narrow)
                T.gemm(narrow, do, dkv, size=[keys, live, Dv], a_transpose=True)
                for j in T.serial(keys):
                    if mask[0, j] == 0:
                        T.atomic_add(DKV[batch, indices[j], 0], dkv[j, 0], size=[1, D])
            T.copy(dq, DQ[batch, token, top, 0], size=[live, D])

    return sparse_mla_backward


def check(B, S, N, H, D, Dv, K, dtype, causal, has_sink):
    q, kv, indices, sink = inputs(B, S, N, H, D, K, getattr(torch, dtype), has_sink)
    do = normal(B, S, H, Dv, dtype=q.dtype)
    o, lse = torch.empty_like(do), sink.new_empty(B, S, H)
    wide_kv, wide_sink = kv.double().requires_grad_(), sink.double().requires_grad_()
    expected_dq = []
    for tokens in chunks(S):
        wide_q = q[:, tokens].double().requires_grad_()
        both = reference(wide_q, wide_kv, indices[:, tokens], wide_sink, Dv, causal, tokens.start)
        both[0].backward(do[:, tokens].double())
        expected_dq.append(wide_q.grad)
        o[:, tokens], lse[:, tokens] = (each.detach() for each in both)

    dkv, dsink = torch.zeros_like(kv, dtype=torch.float32), torch.zeros_like(sink)
    dq = sparse_mla_backward(H, D, Dv, dtype, causal)(q, kv, indices, sink, o, lse, do, dkv, dsink)
    what, eps = f"sparse_mla_backward at {B} x {S} x {N}", torch.finfo(q.dtype).eps
    # Besides `p` and `ds`, the saved output is rounded, and `delta` sums its errors.
    for tokens, expected in zip(chunks(S), expected_dq, strict=True):
        compare(f"dQ of {what}, from query {tokens.start}", dq[:, tokens], expected, 6 * eps)
    compare(f"dKV of {what}", dkv, wide_kv.grad, 3 * eps)
    compare(f"dSink of {what}", dsink, wide_sink.grad, 2 * eps)


SMALL = [
    (check, 2, 9, 7, 5, 20, 16, 19, "float16", True, False),
    (check, 1, 5, 9, 35, 16, 16, 19, "bfloat16", False, True),
]
FULL = [
    (check, 1, 8, 8, 16, 36, 32, 16, "float16", True, False),
    (check, 1, 128, 160, 8, 512, 512, 64, "bfloat16", False, True),
    (check, 2, 512, 640, 64, 512, 512, 256, "bfloat16", False, True),
]

if __name__ == "__main__":
    run(SMALL, FULL)
