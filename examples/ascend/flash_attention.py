"""Attention with one head and no mask, in developer mode and with the units scheduled by hand."""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run

SCORES_READY, WEIGHTS_READY, PRODUCT_READY = range(3)


@T.macro
def softmax_step(scores, peak, total, shrink, step, S, D):
    """Turns `scores` into weights, and leaves in `shrink` the factor for all earlier sums."""
    width = scores.shape[1]
    if S % width:
        if step == S // width:
            T.vbrc(-T.infinity("float32"), scores[:, S % width :])
    T.vmul(scores, D**-0.5, scores)
    T.copy(peak, shrink)
    T.reduce_max(scores, peak, dim=1, clear=False)
    T.vsub(scores, peak, scores)
    T.vexp(scores, scores)
    T.vsub(shrink, peak, shrink)
    T.vexp(shrink, shrink)
    T.vmul(total, shrink, total)
    T.reduce_sum(scores, total, dim=1, clear=False)


@tilelang.jit(target="npuir", out_idx=-1)
def attention(S, D, block_m=128, block_n=128, dtype="float16"):
    @T.prim_func
    def attention(
        Q: T.Tensor((S, D), dtype),
        K: T.Tensor((S, D), dtype),
        V: T.Tensor((S, D), dtype),
        O: T.Tensor((S, D), dtype),
    ):
        with T.Kernel(T.ceildiv(S, block_m), is_npu=True) as (cid, _):
            q = T.alloc_shared((block_m, D), dtype)
            k = T.alloc_shared((block_n, D), dtype)
            v = T.alloc_shared((block_n, D), dtype)
            weights = T.alloc_shared((block_m, block_n), dtype)
            scores = T.alloc_fragment((block_m, block_n), "float32")
            out = T.alloc_fragment((block_m, D), "float32")
            peak = T.alloc_fragment((block_m, 1), "float32")
            total = T.alloc_fragment((block_m, 1), "float32")
            shrink = T.alloc_fragment((block_m, 1), "float32")

            T.copy(Q[cid * block_m, 0], q)
            T.vbrc(-T.infinity("float32"), peak)
            T.clear(total)
            T.clear(out)
            for step in T.Pipelined(T.ceildiv(S, block_n), num_stages=2):
                T.copy(K[step * block_n, 0], k)
                T.copy(V[step * block_n, 0], v)
                T.gemm(q, k, scores, initC=True, b_transpose=True)
                softmax_step(scores, peak, total, shrink, step, S, D)
                T.vcast(scores, weights)
                T.vmul(out, shrink, out)
                T.gemm(weights, v, out)
            T.vdiv(out, total, out)
            T.copy(out, O[cid * block_m, 0])

    return attention


@tilelang.jit(target="npuir", out_idx=3)
def expert_attention(S, D, block_m=128, block_n=128, dtype="float16"):
    """The cube unit multiplies while each vector unit takes the softmax of half the rows.

    The second product lags one step behind the first. Each workspace has two slots, and by the
    time a unit returns to one, a flag that it has awaited shows that the slot has been read.
    """
    blocks, steps, half = T.ceildiv(S, block_m), T.ceildiv(S, block_n), block_m // 2

    @T.prim_func
    def expert_attention(
        Q: T.Tensor((S, D), dtype),
        K: T.Tensor((S, D), dtype),
        V: T.Tensor((S, D), dtype),
        O: T.Tensor((S, D), dtype),
        Scores: T.Tensor((blocks, 2, block_m, block_n), "float32"),
        Weights: T.Tensor((blocks, 2, block_m, block_n), dtype),
        Products: T.Tensor((blocks, 2, block_m, D), "float32"),
    ):
        with T.Kernel(blocks, is_npu=True) as (cid, vid):
            with T.Scope("Cube"):
                q = T.alloc_L1((block_m, D), dtype)
                k = T.alloc_L1((block_n, D), dtype)
                v = T.alloc_L1((block_n, D), dtype)
                p = T.alloc_L1((block_m, block_n), dtype)
                qk = T.alloc_L0C((block_m, block_n), "float32")
                pv = T.alloc_L0C((block_m, D), "float32")

                T.load_nd2nz(Q[cid * block_m, 0], q)
                for step in T.serial(steps + 1):
                    now, before = step % 2, (step + 1) % 2
                    if step < steps:
                        T.load_nd2nz(K[step * block_n, 0], k)
                        T.gemm(q, k, qk, initC=True, b_transpose=True)
                        with T.rs("PIPE_FIX"):
                            T.store_fixpipe(qk, Scores[cid, now, 0, 0], enable_nz2nd=True)
                            T.sync_block_set(SCORES_READY)
                    if step > 0:
                        T.load_nd2nz(V[(step - 1) * block_n, 0], v)
                        with T.rs("PIPE_MTE2"):
                            T.sync_block_wait(WEIGHTS_READY)
                            T.load_nd2nz(Weights[cid, before, 0, 0], p)
                        T.gemm(p, v, pv, initC=True)
                        with T.rs("PIPE_FIX"):
                            T.store_fixpipe(pv, Products[cid, before, 0, 0], enable_nz2nd=True)
                            T.sync_block_set(PRODUCT_READY)

            with T.Scope("Vector"):
                scores = T.alloc_ub((half, block_n), "float32")
                weights = T.alloc_ub((half, block_n), dtype)
                product = T.alloc_ub((half, D), "float32")
                out = T.alloc_ub((half, D), "float32")
                peak = T.alloc_ub((half, 1), "float32")
                total = T.alloc_ub((half, 1), "float32")
                shrink = T.alloc_ub((half, 1), "float32")
                top = vid * half

                T.vbrc(-T.infinity("float32"), peak)
                T.clear(total)
                T.clear(out)
                for step in T.serial(steps + 1):
                    now, before = step % 2, (step + 1) % 2
                    if step < steps:
                        with T.rs("PIPE_MTE2"):
                            T.sync_block_wait(SCORES_READY)
                            T.copy(Scores[cid, now, top, 0], scores)
                        softmax_step(scores, peak, total, shrink, step, S, D)
                        T.vcast(scores, weights)
                        with T.rs("PIPE_MTE3"):
                            T.copy(weights, Weights[cid, now, top, 0])
                            T.sync_block_set(WEIGHTS_READY)
                    if step > 0:
                        with T.rs("PIPE_MTE2"):
                            T.sync_block_wait(PRODUCT_READY)
                            T.copy(Products[cid, before, top, 0], product)
                        T.vadd(out, product, out)
                        if step < steps:
                            T.vmul(out, shrink, out)
                T.vdiv(out, total, out)
                T.copy(out, O[cid * block_m + top, 0])

    return expert_attention


def workspaces(S, D, block_m=128, block_n=128, dtype=torch.float16):
    """The last arguments of `expert_attention`."""
    slots = -(-S // block_m), 2, block_m
    kinds = (block_n, torch.float32), (block_n, dtype), (D, torch.float32)
    return [torch.empty(*slots, width, dtype=kind, device="npu") for width, kind in kinds]


def check(factory, S, D, *tile):
    q, k, v = (normal(S, D, dtype=torch.float16) for _ in range(3))
    spare = workspaces(S, D, *tile) if factory is expert_attention else []
    out = factory(S, D, *tile)(q, k, v, *spare)
    expected = (q.double() @ k.double().T * D**-0.5).softmax(1) @ v.double()
    compare(f"{factory.__name__} at {S} x {D}", out, expected, 1.5e-3)


SMALL = [(check, attention, 41, 16, 32, 16), (check, expert_attention, 55, 16, 32, 16)]
FULL = [(check, attention, 512, 128), (check, expert_attention, 4096, 128)]

if __name__ == "__main__":
    run(SMALL, FULL)
