"""Sparse attention with a sink, in expert mode. A key's row is also its value.

Each tile of keys goes twice from the vector units to the cube and back, through the block's
workspaces. A vector unit gathers half of the keys and does the softmax for half of the heads.
"""

import tilelang
import tilelang.language as T
import torch

from checking import compare, run
from sparse_mla import LOWEST, chunks, inputs, normalise, reference, weigh

GATHERED, SCORED, WEIGHED, MULTIPLIED = range(4)


@tilelang.jit(target="npuir", out_idx=-1)
def sparse_attention(H, D, dtype, blocks, keys):
    assert H % 2 == 0 and keys % 2 == 0
    B, S, N, K = (T.symbolic(name) for name in "BSNK")
    heads, columns = H // 2, min(D, 128)

    @T.prim_func
    def sparse_attention(
        Q: T.Tensor((B, S, H, D), dtype),
        KV: T.Tensor((B, N, D), dtype),
        Indices: T.Tensor((B, S, K), "int32"),
        Sink: T.Tensor((H,), "float32"),
        Rows: T.Tensor((blocks, keys, D), dtype),
        Scores: T.Tensor((blocks, H, keys), "float32"),
        Weights: T.Tensor((blocks, H, keys), dtype),
        Products: T.Tensor((blocks, H, D), "float32"),
        O: T.Tensor((B, S, H, D), dtype),
    ):
        with T.Kernel(blocks, is_npu=True) as (cid, vid):
            turns, steps = T.ceildiv(B * S - cid, blocks), T.ceildiv(K, keys)

            with T.Scope("Cube"):
                q = T.alloc_L1((H, D), dtype)
                kv = T.alloc_L1((keys, D), dtype)
                p = T.alloc_L1((H, keys), dtype)
                qk = T.alloc_L0C((H, keys), "float32")
                pv = T.alloc_L0C((H, columns), "float32")
                for turn in T.serial(turns):
                    query = turn * blocks + cid
                    T.load_nd2nz(Q[query // S, query % S, 0, 0], q)
                    for step in T.serial(steps):
                        with T.rs("PIPE_MTE2"):
                            T.sync_block_wait(GATHERED)
                            T.load_nd2nz(Rows[cid, 0, 0], kv)
                        T.gemm(q, kv, qk, initC=True, b_transpose=True)
                        with T.rs("PIPE_FIX"):
                            T.store_fixpipe(qk, Scores[cid, 0, 0], enable_nz2nd=True)
                            T.sync_block_set(SCORED)

                        with T.rs("PIPE_MTE2"):
                            T.sync_block_wait(WEIGHED)
                            T.load_nd2nz(Weights[cid, 0, 0], p)
                        for part in T.serial(T.ceildiv(D, columns)):
                            left = part * columns
                            width = T.min(columns, D - left)
                            T.gemm(p, kv[0, left], pv, size=[H, keys, width], initC=True)
                            T.store_fixpipe(pv, Products[cid, 0, left], [H, width], True)
                        with T.rs("PIPE_FIX"):
                            T.sync_block_set(MULTIPLIED)

            with T.Scope("Vector"):
                indices = T.alloc_ub((1, keys), "int32")
                valid, below = (T.alloc_ub((1, keys), "bool") for _ in range(2))
                rows = T.alloc_ub((keys // 2, D), dtype)
                scores, masked = (T.alloc_ub((heads, keys), "float32") for _ in range(2))
                out, product = (T.alloc_ub((heads, D), "float32") for _ in range(2))
                peak, total, rescale, sink = (T.alloc_ub((heads, 1), "float32") for _ in range(4))
                top, slot = vid * heads, vid * (keys // 2)
                T.fill(masked, -T.infinity("float32"))
                for turn in T.serial(turns):
                    query = turn * blocks + cid
                    batch, token = query // S, query % S
                    T.fill(peak, LOWEST)
                    T.clear(total)
                    T.clear(out)
                    for step in T.serial(steps):
                        live = T.min(keys, K - step * keys)
                        T.fill(indices, -1)
                        T.copy(Indices[batch, token, step * keys], indices, size=[1, live])
                        T.vcmp(indices, 0, valid, "ge")
                        T.vcmp(indices, N, below, "lt")
                        T.vand(valid, below, valid)
                        T.clear(rows)
                        for j in T.serial(keys // 2):
                            if valid[0, slot + j]:
                                T.copy(KV[batch, indices[0, slot + j], 0], rows[j, 0], size=[1, D])
                        with T.rs("PIPE_MTE3"):
                            T.copy(rows, Rows[cid, slot, 0])
                            T.sync_block_set(GATHERED)

                        with T.rs("PIPE_MTE2"):
                            T.sync_block_wait(SCORED)
                            T.copy(Scores[cid, top, 0], scores)
                        T.vmul(scores, D**-0.5, scores)
                        T.vselect(valid, scores, masked, scores)
                        weigh(scores, peak, total, rescale)
                        with T.rs("PIPE_MTE3"):
                            T.copy(scores, Weights[cid, top, 0])
                            T.sync_block_set(WEIGHED)

                        T.vmul(out, rescale, out)
                        with T.rs("PIPE_MTE2"):
                            T.sync_block_wait(MULTIPLIED)
                            T.copy(Products[cid, top, 0], product)
                        T.vadd(out, product, out)
                    T.copy(Sink[top], sink, size=[heads])
                    normalise(out, peak, total, sink)
                    T.copy(out, O[batch, token, top, 0])

    return sparse_attention


def check(B, S, N, H, D, K, blocks=20, keys=64):
    q, kv, indices, sink = given = inputs(B, S, N, H, D, K, torch.bfloat16, has_sink=True)
    rows, weights = q.new_empty(blocks, keys, D), q.new_empty(blocks, H, keys)
    scores, products = sink.new_empty(blocks, H, keys), sink.new_empty(blocks, H, D)
    o = sparse_attention(H, D, "bfloat16", blocks, keys)(*given, rows, scores, weights, products)
    for tokens in chunks(S):
        what = f"sparse_attention at {S} x {N}, from query {tokens.start}"
        expected, _ = reference(q[:, tokens], kv, indices[:, tokens], sink, D, False, tokens.start)
        compare(what, o[:, tokens], expected, 3 * torch.finfo(o.dtype).eps)


SMALL = [(check, 2, 3, 11, 6, 136, 21, 4, 16)]
FULL = [(check, 1, 4096, 4096, 64, 512, 128), (check, 1, 2999, 4096, 64, 512, 128)]

if __name__ == "__main__":
    run(SMALL, FULL)
