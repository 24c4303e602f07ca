"""The gradients of `engram_convolution.py`, in two launches in expert mode.

A token's gradient needs that of the convolution at later tokens, so the first launch stores it.
Each vector unit takes a tile of tokens. The weights' gradients are added to their tensors.
Both launches compute `u = a v` again, since the saved `u` is rounded.
"""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run
from engram_convolution import TAPS, convolve, inputs, load, reference
from engram_gate import dot


@T.macro
def add_rows(x, sums, Total, row):
    T.reduce_sum(x, sums, dim=0)
    T.atomic_add(Total[row, 0], sums)


@tilelang.jit(target="npuir", out_idx=-1)
def through_silu(d, dilation, rows=8):
    B, S = T.symbolic("B"), T.symbolic("S")
    halo, pairs = (TAPS - 1) * dilation, T.ceildiv(S, 2 * rows)

    @T.prim_func
    def through_silu(
        DY: T.Tensor((B, S, d), "float16"),
        V: T.Tensor((B, S, d), "float16"),
        A: T.Tensor((B, S, 1), "float32"),
        Ru: T.Tensor((B, S, 1), "float32"),
        Wv: T.Tensor((1, d), "float16"),
        Taps: T.Tensor((TAPS, d), "float16"),
        DTaps: T.Tensor((TAPS, d), "float32"),
        DC: T.Tensor((B, S, d), "float32"),
    ):
        with T.Kernel(B * pairs, is_npu=True) as (cid, vid), T.Scope("Vector"):
            n = T.alloc_ub((halo + rows, d), "float32")
            a, ru = (T.alloc_ub((halo + rows, 1), "float32") for _ in range(2))
            c, dc, s = (T.alloc_ub((rows, d), "float32") for _ in range(3))
            wv, sums = (T.alloc_ub((1, d), "float32") for _ in range(2))
            taps = T.alloc_ub((TAPS, d), "float32")
            batch, top = cid // pairs, (cid % pairs * 2 + vid) * rows

            load(DY, batch, top, dc)
            load(V, batch, top - halo, n)
            load(A, batch, top - halo, a)
            load(Ru, batch, top - halo, ru)
            T.copy(Wv, wv)
            T.copy(Taps, taps)
            T.vmul(n, a, n)
            T.vmul(n, ru, n)
            T.vmul(n, wv, n)
            convolve(n, taps, 0, dilation, s, c)
            T.vsigmoid(c, s)
            for i, j in T.Parallel(rows, d):
                dc[i, j] *= s[i, j] * (1 + c[i, j] * (1 - s[i, j]))
            T.copy(dc, DC[batch, top, 0], size=[T.min(rows, S - top), d])
            for p in T.serial(TAPS):
                T.vmul(dc, n[p * dilation : p * dilation + rows, :], s)
                add_rows(s, sums, DTaps, p)

    return through_silu


@tilelang.jit(target="npuir", out_idx=[-3, -2, -1])
def through_gate(d, dilation, rows=8):
    B, S = T.symbolic("B"), T.symbolic("S")
    halo, pairs = (TAPS - 1) * dilation, T.ceildiv(S, 2 * rows)

    @T.macro
    def through_norm(x, r, w, g, scratch, mean):
        """Turns `g`, the gradient of `x * r * w`, into that of `x`."""
        T.vmul(g, w, g)
        dot(x, g, scratch, mean)
        for i, j in T.Parallel(rows, d):
            g[i, j] = r[i, 0] * (g[i, j] - x[i, j] * r[i, 0] * r[i, 0] * mean[i, 0] / d)

    @T.prim_func
    def through_gate(
        DY: T.Tensor((B, S, d), "float16"),
        DC: T.Tensor((B, S, d), "float32"),
        H: T.Tensor((B, S, d), "float16"),
        K: T.Tensor((B, S, d), "float16"),
        V: T.Tensor((B, S, d), "float16"),
        Wh: T.Tensor((1, d), "float16"),
        Wv: T.Tensor((1, d), "float16"),
        Taps: T.Tensor((TAPS, d), "float16"),
        A: T.Tensor((B, S, 1), "float32"),
        Rh: T.Tensor((B, S, 1), "float32"),
        Rk: T.Tensor((B, S, 1), "float32"),
        Ru: T.Tensor((B, S, 1), "float32"),
        DWh: T.Tensor((1, d), "float32"),
        DWv: T.Tensor((1, d), "float32"),
        DH: T.Tensor((B, S, d), "float16"),
        DK: T.Tensor((B, S, d), "float16"),
        DV: T.Tensor((B, S, d), "float16"),
    ):
        with T.Kernel(B * pairs, is_npu=True) as (cid, vid), T.Scope("Vector"):
            dc = T.alloc_ub((rows + halo, d), "float32")
            h, k, v, u, g, s = (T.alloc_ub((rows, d), "float32") for _ in range(6))
            a, rh, rk, ru, e, mean = (T.alloc_ub((rows, 1), "float32") for _ in range(6))
            wh, wv, sums = (T.alloc_ub((1, d), "float32") for _ in range(3))
            taps = T.alloc_ub((TAPS, d), "float32")
            batch, top = cid // pairs, (cid % pairs * 2 + vid) * rows
            live = T.min(rows, S - top)

            for X, tile in (DC, dc), (H, h), (K, k), (V, v), (A, a), (Rh, rh), (Rk, rk), (Ru, ru):
                load(X, batch, top, tile)
            T.copy(Wh, wh)
            T.copy(Wv, wv)
            T.copy(Taps, taps)

            convolve(dc, taps, halo, -dilation, s, g)
            T.vmul(v, a, u)
            T.vmul(g, u, s)
            T.vmul(s, ru, s)
            add_rows(s, sums, DWv, 0)
            through_norm(u, ru, wv, g, s, mean)
            load(DY, batch, top, s)
            T.vadd(g, s, g)
            T.vmul(g, a, s)
            T.copy(s, DV[batch, top, 0], size=[live, d])

            dot(g, v, s, e)
            for i in T.Parallel(rows):
                e[i, 0] *= a[i, 0] * (1 - a[i, 0]) * d**-0.5
            for x, r, other, r_other, DX in (h, rh, k, rk, DH), (k, rk, h, rh, DK):
                for i, j in T.Parallel(rows, d):
                    g[i, j] = e[i, 0] * other[i, j] * r_other[i, 0] * wh[0, j]
                through_norm(x, r, wh, g, s, mean)
                T.copy(g, DX[batch, top, 0], size=[live, d])
            for i, j in T.Parallel(rows, d):
                s[i, j] = 2 * e[i, 0] * rh[i, 0] * rk[i, 0] * h[i, j] * k[i, j] * wh[0, j]
            add_rows(s, sums, DWh, 0)

    return through_gate


def check(B, S, d, dilation):
    _, _, v, wh, wv, taps = given = inputs(B, S, d)
    dy = normal(B, S, d, dtype=torch.float16)
    wide = [each.double().requires_grad_() for each in given]
    y, _, *saved, _ = reference(*wide, dilation)
    y.backward(dy.double())
    a, _, _, ru = saved = [each.detach().float() for each in saved]

    dwh, dwv, dtaps = (torch.zeros_like(each, dtype=torch.float32) for each in (wh, wv, taps))
    dc = through_silu(d, dilation)(dy, v, a, ru, wv, taps, dtaps)
    gradients = *through_gate(d, dilation)(dy, dc, *given, *saved, dwh, dwv), dwh, dwv, dtaps
    names = "dh", "dk", "dv", "dwh", "dwv", "dtaps"
    for name, result, each in zip(names, gradients, wide, strict=True):
        tolerance = 2**-11 if result.dtype == torch.float16 else 1e-5
        compare(f"{name} of engram_convolution at {B} x {S} x {d}", result, each.grad, tolerance)


SMALL = [(check, 2, 11, 24, 2)]
FULL = [(check, 2, 8, 64, 1), (check, 1, 4096, 512, 1)]

if __name__ == "__main__":
    run(SMALL, FULL)
