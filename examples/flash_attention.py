"""Flash attention, forward, on [batch, length, heads, dim] tensors, causal or not."""

import math

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=-1, pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def flash_attention(
    batch, length, heads, dim, causal=True, block_m=128, block_n=128, threads=256, stages=2
):
    shape = (batch, length, heads, dim)
    scale = math.log2(math.e) / math.sqrt(dim)  # Exponentials are taken in base 2.
    by_rows = T.GemmWarpPolicy.FullRow
    ragged = length % block_n != 0

    @T.prim_func
    def flash_attention(
        Q: T.Tensor(shape, T.bfloat16),
        K: T.Tensor(shape, T.bfloat16),
        V: T.Tensor(shape, T.bfloat16),
        O: T.Tensor(shape, T.bfloat16),
    ):
        with T.Kernel(T.ceildiv(length, block_m), heads, batch, threads=threads) as (bx, h, b):
            q = T.alloc_shared((block_m, dim), T.bfloat16)
            k = T.alloc_shared((block_n, dim), T.bfloat16)
            v = T.alloc_shared((block_n, dim), T.bfloat16)
            scores = T.alloc_fragment((block_m, block_n), T.float32)
            weights = T.alloc_fragment((block_m, block_n), T.bfloat16)
            out = T.alloc_fragment((block_m, dim), T.float32)
            peak = T.alloc_fragment((block_m,), T.float32)
            decay = T.alloc_fragment((block_m,), T.float32)
            step_total = T.alloc_fragment((block_m,), T.float32)
            total = T.alloc_fragment((block_m,), T.float32)

            first = bx * block_m
            T.copy(Q[b, first : first + block_m, h, :], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity(T.float32))

            keys = T.min(first + block_m, length) if causal else length
            for step in T.Pipelined(T.ceildiv(keys, block_n), num_stages=stages):
                T.copy(K[b, step * block_n : (step + 1) * block_n, h, :], k)
                T.gemm(q, k, scores, transpose_B=True, policy=by_rows, clear_accum=True)

                # Every query of the block sees the keys up to `seen_by_all`.
                seen_by_all = first if causal else length - 1
                if (causal or ragged) and (step + 1) * block_n - 1 > seen_by_all:
                    for i, j in T.Parallel(block_m, block_n):
                        last = first + i if causal else length - 1
                        scores[i, j] = T.if_then_else(
                            step * block_n + j <= last, scores[i, j], -T.infinity(T.float32)
                        )

                T.copy(peak, decay)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(block_m):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                for i, j in T.Parallel(block_m, block_n):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, step_total, dim=1)
                for i in T.Parallel(block_m):
                    total[i] = total[i] * decay[i] + step_total[i]
                T.copy(scores, weights)

                for i, j in T.Parallel(block_m, dim):
                    out[i, j] *= decay[i]
                T.copy(V[b, step * block_n : (step + 1) * block_n, h, :], v)
                T.gemm(weights, v, out, policy=by_rows)

            for i, j in T.Parallel(block_m, dim):
                out[i, j] /= total[i]
            T.copy(out, O[b, first : first + block_m, h, :])

    return flash_attention


def reference(q, k, v, causal):
    q, k, v = (t.float().transpose(1, 2) for t in (q, k, v))
    scores = q @ k.transpose(2, 3) / math.sqrt(q.shape[-1])
    if causal:
        scores.masked_fill_(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -math.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).bfloat16()


def main(batch=1, length=300, heads=2, dim=128):
    q, k, v = torch.randn(3, batch, length, heads, dim, dtype=torch.bfloat16, device="cuda")
    for causal in (True, False):
        out = flash_attention(batch, length, heads, dim, causal)(q, k, v)
        torch.testing.assert_close(out, reference(q, k, v, causal), rtol=1e-2, atol=1e-2)
        print(f"attention over {length} tokens, causal={causal}, matches the reference")


if __name__ == "__main__":
    main()
