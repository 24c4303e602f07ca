"""Quantises activations to int8 with a scale for each row, or rounds them that way in place."""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run

LARGEST, FLOOR = 127, 1e-4


@T.macro
def quantise(x, codes, scale):
    """Overwrites `x`."""
    magnitudes, factor = T.alloc_shared(x.shape, "float32"), T.alloc_shared(scale.shape, "float32")
    T.copy(x, magnitudes)
    T.reduce_absmax(magnitudes, scale, dim=1)
    T.vmax(scale, FLOOR, scale)
    T.vbrc(LARGEST, factor)
    T.vdiv(factor, scale, factor)
    T.vdiv(scale, LARGEST, scale)
    T.vmul(x, factor, x)
    T.vclamp(x, x, -LARGEST, LARGEST)
    T.vcast(x, codes, round_mode="rint")


@tilelang.jit(target="npuir", out_idx=[1, 2])
def act_quant(N, rows=16):
    M = T.dynamic("M")

    @T.prim_func
    def act_quant(
        X: T.Tensor((M, N), "bfloat16"), Q: T.Tensor((M, N), "int8"), S: T.Tensor((M, 1), "float32")
    ):
        with T.Kernel(T.ceildiv(M, rows), is_npu=True) as (cid, _):
            x, codes = T.alloc_shared((rows, N), "float32"), T.alloc_shared((rows, N), "int8")
            scale = T.alloc_shared((rows, 1), "float32")
            T.copy(X[cid * rows, 0], x)
            quantise(x, codes, scale)
            T.copy(codes, Q[cid * rows, 0])
            T.copy(scale, S[cid * rows, 0])

    return act_quant


@tilelang.jit(target="npuir")
def act_quant_in_place(N, rows=16):
    M = T.dynamic("M")

    @T.prim_func
    def act_quant_in_place(X: T.Tensor((M, N), "bfloat16")):
        with T.Kernel(T.ceildiv(M, rows), is_npu=True) as (cid, _):
            x, codes = T.alloc_shared((rows, N), "float32"), T.alloc_shared((rows, N), "int8")
            scale = T.alloc_shared((rows, 1), "float32")
            T.copy(X[cid * rows, 0], x)
            quantise(x, codes, scale)
            T.vcast(codes, x)
            T.vmul(x, scale, x)
            T.copy(x, X[cid * rows, 0])

    return act_quant_in_place


def single(x):
    """The recipe rounds each step to float32, and that decides the ties."""
    return x.float().double()


def check(M, N):
    x = normal(M, N, dtype=torch.bfloat16)
    x[0] = 0
    peak = single(x.double().abs().amax(1, True).clamp(min=FLOOR))
    codes, scales = single(x.double() * single(LARGEST / peak)).round(), single(peak / LARGEST)

    q, s = act_quant(N)(x)
    compare(f"act_quant's codes at {M} x {N}", q, codes, 0)
    compare(f"act_quant's scales at {M} x {N}", s, scales, 0)
    act_quant_in_place(N)(x)
    compare(f"act_quant in place at {M} x {N}", x, single(codes * scales).bfloat16().double(), 0)


SMALL = [(check, 19, 27)]
FULL = [(check, 64, 32)]

if __name__ == "__main__":
    run(SMALL, FULL)
