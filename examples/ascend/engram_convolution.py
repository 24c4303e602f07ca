"""An engram gate and a causal convolution over tokens, in developer mode.

With `u` the gated value, `y = silu(convolution of the normalised u) + u`. A block gates the
tokens just before its own again, so it needs nothing from other blocks.
"""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run
from engram_gate import dot, inverse_rms

TAPS, EPS = 4, 1e-6


@T.macro
def load(X, batch, first, tile):
    """Loads the tokens from `first` on, with zeros for those outside the sequence."""
    skip = T.max(-first, 0)
    count = T.min(tile.shape[0], X.shape[1] - first) - skip
    T.clear(tile)
    T.copy(X[batch, first + skip, 0], tile[skip, 0], size=[count, tile.shape[1]])


@T.macro
def gate(h, k, v, wh, wv, n, a, rh, rk, ru):
    """Turns `v` into `u`, and puts its normalised form in `n`. Overwrites `h` and `k`."""
    inverse_rms(h, EPS, n, rh)
    inverse_rms(k, EPS, n, rk)
    T.vmul(h, wh, h)
    T.vmul(k, wh, k)
    dot(h, k, n, a)
    T.vmul(a, rh, a)
    T.vmul(a, rk, a)
    T.vmul(a, h.shape[1] ** -0.5, a)
    T.vsigmoid(a, a)
    T.vmul(v, a, v)
    inverse_rms(v, EPS, n, ru)
    T.vmul(v, ru, n)
    T.vmul(n, wv, n)


@T.macro
def convolve(x, taps, first, stride, scratch, out):
    """`out[i]` is the sum of `taps[p] * x[first + p * stride + i]`."""
    T.clear(out)
    for p in T.serial(TAPS):
        top = first + p * stride
        T.vmul(x[top : top + out.shape[0], :], taps[p, :], scratch)
        T.vadd(out, scratch, out)


@tilelang.jit(target="npuir", out_idx=[-6, -5, -4, -3, -2, -1])
def engram_convolution(d, dilation, rows=8):
    B, S = T.symbolic("B"), T.symbolic("S")
    halo, tiles = (TAPS - 1) * dilation, T.ceildiv(S, rows)

    @T.prim_func
    def engram_convolution(
        H: T.Tensor((B, S, d), "float16"),
        K: T.Tensor((B, S, d), "float16"),
        V: T.Tensor((B, S, d), "float16"),
        Wh: T.Tensor((d,), "float16"),
        Wv: T.Tensor((d,), "float16"),
        Taps: T.Tensor((TAPS, d), "float16"),
        Y: T.Tensor((B, S, d), "float16"),
        U: T.Tensor((B, S, d), "float16"),
        A: T.Tensor((B, S), "float32"),
        Rh: T.Tensor((B, S), "float32"),
        Rk: T.Tensor((B, S), "float32"),
        Ru: T.Tensor((B, S), "float32"),
    ):
        with T.Kernel(B * tiles, is_npu=True) as (cid, _):
            h, k, u, n = (T.alloc_shared((halo + rows, d), "float32") for _ in range(4))
            a, rh, rk, ru = (T.alloc_shared((halo + rows, 1), "float32") for _ in range(4))
            c, y = (T.alloc_shared((rows, d), "float32") for _ in range(2))
            wh, wv = (T.alloc_shared((d,), "float32") for _ in range(2))
            taps = T.alloc_shared((TAPS, d), "float32")
            batch, top = cid // tiles, cid % tiles * rows
            live = T.min(rows, S - top)

            load(H, batch, top - halo, h)
            load(K, batch, top - halo, k)
            load(V, batch, top - halo, u)
            T.copy(Wh, wh)
            T.copy(Wv, wv)
            T.copy(Taps, taps)
            gate(h, k, u, wh, wv, n, a, rh, rk, ru)
            convolve(n, taps, 0, dilation, y, c)
            T.vsigmoid(c, y)
            T.vmul(y, c, y)
            T.vadd(y, u[halo:, :], y)
            T.copy(y, Y[batch, top, 0], size=[live, d])
            T.copy(u[halo, 0], U[batch, top, 0], size=[live, d])
            T.copy(a[halo : halo + live, 0], A[batch, top : top + live])
            T.copy(rh[halo : halo + live, 0], Rh[batch, top : top + live])
            T.copy(rk[halo : halo + live, 0], Rk[batch, top : top + live])
            T.copy(ru[halo : halo + live, 0], Ru[batch, top : top + live])

    return engram_convolution


def inputs(B, S, d):
    h, k, v = (normal(B, S, d) for _ in range(3))
    wh, wv = (1 + normal(d) / 4 for _ in range(2))
    return [each.half() for each in (h, k, v, wh, wv, normal(TAPS, d) / 2)]


def reference(h, k, v, wh, wv, taps, dilation, earlier=None):
    """`y`, the five saved values, and the normalised values with the `earlier` ones before them."""
    B, S, d = h.shape
    rh, rk = ((each.square().mean(-1) + EPS).rsqrt() for each in (h, k))
    a = ((h * k * wh * wh).sum(-1) * rh * rk * d**-0.5).sigmoid()
    u = a[..., None] * v
    ru = (u.square().mean(-1) + EPS).rsqrt()
    if earlier is None:
        earlier = u.new_zeros(B, (TAPS - 1) * dilation, d)
    n = torch.cat([earlier, u * ru[..., None] * wv], 1)
    c = sum(taps[-1 - p] * n.roll(p * dilation, 1)[:, -S:] for p in range(TAPS))
    return c * c.sigmoid() + u, u, a, rh, rk, ru, n


def check(B, S, d, dilation):
    given = inputs(B, S, d)
    results = engram_convolution(d, dilation)(*given)
    *expected, _ = reference(*(each.double() for each in given), dilation)
    names = "y", "u", "a", "rh", "rk", "ru"
    for name, result, wanted in zip(names, results, expected, strict=True):
        tolerance = 2**-11 if result.dtype == torch.float16 else 2e-6
        compare(f"{name} of engram_convolution at {B} x {S} x {d}", result, wanted, tolerance)


SMALL = [(check, 2, 11, 24, 2), (check, 2, 3, 24, 2)]
FULL = [(check, 2, 16, 128, 1)]

if __name__ == "__main__":
    run(SMALL, FULL)
