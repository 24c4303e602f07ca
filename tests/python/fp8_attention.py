"""FP8 attention for one head, with a switch for each mistake that such a kernel may make."""

import math

import tilewright
import tilewright.language as T

FAULTS = ("offset before the maximum", "no offset", "early normalisation", "scaled q", "one sum")
ROWS, STEP, DIM = 64, 128, 128


def fp8_attention(queries, keys, scale, fault=None, pass_configs=None):
    """It takes the values transposed, with their keys padded to whole steps."""
    slope, steps, e4m3 = scale * math.log2(math.e), -(-keys // STEP), T.float8_e4m3fn
    factor = 1.0 if fault in ("offset before the maximum", "no offset") else 256.0

    @T.prim_func
    def attention(
        Q: T.Tensor((queries, DIM), e4m3),
        K: T.Tensor((keys, DIM), e4m3),
        V: T.Tensor((DIM, steps * STEP), e4m3),
        O: T.Tensor((queries, DIM), T.bfloat16),
    ):
        with T.Kernel(T.ceildiv(queries, ROWS)) as block:
            q = T.alloc_shared((ROWS, DIM), e4m3)
            k = T.alloc_shared((STEP, DIM), e4m3)
            v = T.alloc_shared((DIM, STEP), e4m3)
            weights = T.alloc_shared((ROWS, STEP), e4m3)
            scores = T.alloc_fragment((ROWS, STEP), T.float32)
            out = T.alloc_fragment((ROWS, DIM), T.float32)
            peak = T.alloc_fragment((ROWS,), T.float32)
            decay = T.alloc_fragment((ROWS,), T.float32)
            part = T.alloc_fragment((ROWS,), T.float32)
            total = T.alloc_fragment((ROWS,), T.float32)

            for i, d in T.Parallel(ROWS, DIM):
                q[i, d] = T.float32(Q[block * ROWS + i, d]) * (
                    slope if fault == "scaled q" else 1.0
                )
            T.clear(out)
            T.clear(total)
            T.fill(peak, -1e30)
            for step in T.serial(steps):
                T.copy(K[step * STEP, 0], k)
                T.copy(V[0, step * STEP], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(ROWS, STEP):
                    logit = scores[i, j] * (1.0 if fault == "scaled q" else slope)
                    offset = 8.0 if fault == "offset before the maximum" else 0.0
                    scores[i, j] = T.if_then_else(step * STEP + j < keys, logit + offset, -1e30)
                T.copy(peak, decay)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i, j in T.Parallel(ROWS, STEP):
                    scores[i, j] = T.exp2(scores[i, j] - peak[i]) * factor
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(ROWS):
                    kept = T.exp2(decay[i] - peak[i])
                    sum = total[i] * kept + part[i]
                    decay[i] = kept * (total[i] / sum if fault == "early normalisation" else 1.0)
                    total[i] = sum
                for i, j in T.Parallel(ROWS, STEP):
                    weights[i, j] = scores[i, j] / (
                        total[i] if fault == "early normalisation" else 1.0
                    )
                for i, d in T.Parallel(ROWS, DIM):
                    out[i, d] *= decay[i]
                if fault == "one sum":
                    T.wgmma_gemm(weights, v, out, transpose_B=True)
                    T.wait_wgmma(0)
                else:
                    T.gemm(weights, v, out, transpose_B=True)
            for i, d in T.Parallel(ROWS, DIM):
                O[block * ROWS + i, d] = out[i, d] / (
                    1.0 if fault == "early normalisation" else total[i]
                )

    return tilewright.compile(attention, out_idx=-1, pass_configs=pass_configs)
