"""Sparse attention: each query attends to its own list of keys, gathered by index.

All heads share one row per token, which is both key and value: a key is the whole row, and a value
its first `value_dim` columns. An index of -1 is padding.
"""

import math

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=-1, pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def sparse_attention(
    heads, top_k, value_dim=512, tail_dim=64, block_h=64, block_n=64, threads=256, stages=2
):
    assert top_k % block_n == 0, "pad the indices with -1"
    queries, tokens = T.dynamic("queries, tokens")
    dim = value_dim + tail_dim
    scale = math.log2(math.e) / math.sqrt(dim)
    by_columns = T.GemmWarpPolicy.FullCol

    @T.prim_func
    def sparse_attention(
        Q: T.Tensor((queries, heads, dim), T.bfloat16),
        KV: T.Tensor((tokens, dim), T.bfloat16),
        Indices: T.Tensor((queries, top_k), T.int32),
        O: T.Tensor((queries, heads, value_dim), T.bfloat16),
    ):
        with T.Kernel(queries, T.ceildiv(heads, block_h), threads=threads) as (query, by):
            q = T.alloc_shared((block_h, value_dim), T.bfloat16)
            q_tail = T.alloc_shared((block_h, tail_dim), T.bfloat16)
            kv = T.alloc_shared((block_n, value_dim), T.bfloat16)
            k_tail = T.alloc_shared((block_n, tail_dim), T.bfloat16)
            weights = T.alloc_shared((block_h, block_n), T.bfloat16)
            scores = T.alloc_fragment((block_h, block_n), T.float32)
            out = T.alloc_fragment((block_h, value_dim), T.float32)
            peak = T.alloc_fragment((block_h,), T.float32)
            decay = T.alloc_fragment((block_h,), T.float32)
            step_total = T.alloc_fragment((block_h,), T.float32)
            total = T.alloc_fragment((block_h,), T.float32)

            T.copy(Q[query, by * block_h, 0], q)
            T.copy(Q[query, by * block_h, value_dim], q_tail)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -1e30)  # Finite, so that a step with no valid key gives no NaN.

            for step in T.Pipelined(top_k // block_n, num_stages=stages):
                for n, d in T.Parallel(block_n, value_dim):
                    kv[n, d] = KV[Indices[query, step * block_n + n], d]
                for n, d in T.Parallel(block_n, tail_dim):
                    k_tail[n, d] = KV[Indices[query, step * block_n + n], value_dim + d]

                for h, n in T.Parallel(block_h, block_n):
                    valid = Indices[query, step * block_n + n] >= 0
                    scores[h, n] = T.if_then_else(valid, 0, -T.infinity(T.float32))
                T.gemm(q, kv, scores, transpose_B=True, policy=by_columns)
                T.gemm(q_tail, k_tail, scores, transpose_B=True, policy=by_columns)

                T.copy(peak, decay)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for h in T.Parallel(block_h):
                    decay[h] = T.exp2((decay[h] - peak[h]) * scale)
                for h, n in T.Parallel(block_h, block_n):
                    scores[h, n] = T.exp2(scores[h, n] * scale - peak[h] * scale)
                T.reduce_sum(scores, step_total, dim=1)
                for h in T.Parallel(block_h):
                    total[h] = total[h] * decay[h] + step_total[h]
                T.copy(scores, weights)

                for h, d in T.Parallel(block_h, value_dim):
                    out[h, d] *= decay[h]
                T.gemm(weights, kv, out, policy=by_columns)

            for h, d in T.Parallel(block_h, value_dim):
                out[h, d] = T.if_then_else(total[h] > 0, out[h, d] / total[h], 0)
            T.copy(out, O[query, by * block_h, 0])

    return sparse_attention


def reference(q, kv, indices, value_dim=512):
    rows = kv.float()[indices.clamp(min=0).long()]
    scores = q.float() @ rows.transpose(1, 2) / math.sqrt(q.shape[-1])
    weights = scores.masked_fill(indices[:, None] < 0, -math.inf).softmax(-1).nan_to_num()
    return (weights @ rows[..., :value_dim]).bfloat16()


def make_inputs(queries, tokens, heads, top_k, dim=576, device="cuda"):
    """Query 0 has no key at all, and query 1 only three."""
    q = torch.randn(queries, heads, dim, dtype=torch.bfloat16, device=device)
    kv = torch.randn(tokens, dim, dtype=torch.bfloat16, device=device)
    indices = torch.rand(queries, tokens, device=device).topk(top_k).indices.int()
    indices[0], indices[1, :-3] = -1, -1
    return q, kv, indices


def main(queries=4, tokens=512, heads=64, top_k=192):
    inputs = make_inputs(queries, tokens, heads, top_k)
    out = sparse_attention(heads, top_k)(*inputs)
    torch.testing.assert_close(out, reference(*inputs), rtol=1e-2, atol=1e-2)
    print(f"sparse attention over {top_k} of {tokens} tokens matches the reference")


if __name__ == "__main__":
    main()
