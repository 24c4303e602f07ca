"""The engram gate `y = x + g v`: forward in developer mode, and backward in expert mode.

`g` is the sigmoid of the signed root of `z`, a weighted product of the normalised `x` and `k`.
"""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run

STREAMS, EPS, FLOOR = 4, 1e-20, 1e-6


@T.macro
def dot(a, b, scratch, out):
    T.vmul(a, b, scratch)
    T.reduce_sum(scratch, out, dim=1)


@T.macro
def inverse_rms(x, eps, scratch, out):
    dot(x, x, scratch, out)
    T.vdiv(out, x.shape[1], out)
    T.vadd(out, eps, out)
    T.vrsqrt(out, out)


@tilelang.jit(target="npuir", out_idx=[-5, -4, -3, -2, -1])
def engram_gate(d, rows):
    M = T.symbolic("M")

    @T.prim_func
    def engram_gate(
        X: T.Tensor((M, STREAMS, d), "bfloat16"),
        K: T.Tensor((M, STREAMS, d), "bfloat16"),
        V: T.Tensor((M, d), "bfloat16"),
        Wh: T.Tensor((STREAMS, d), "bfloat16"),
        We: T.Tensor((STREAMS, d), "bfloat16"),
        Y: T.Tensor((M, STREAMS, d), "bfloat16"),
        Dots: T.Tensor((M, STREAMS), "float32"),
        Gates: T.Tensor((M, STREAMS), "float32"),
        Rx: T.Tensor((M, STREAMS), "float32"),
        Rk: T.Tensor((M, STREAMS), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, rows) * STREAMS, is_npu=True) as (cid, _):
            x, k, v, scratch = (T.alloc_shared((rows, d), "float32") for _ in range(4))
            wh, we = (T.alloc_shared((1, d), "float32") for _ in range(2))
            dots, gates, rx, rk = (T.alloc_shared((rows, 1), "float32") for _ in range(4))
            top, stream = cid // STREAMS * rows, cid % STREAMS
            live = T.min(rows, M - top)

            T.copy(X[top, stream, 0], x, size=[live, 1, d])
            T.copy(K[top, stream, 0], k, size=[live, 1, d])
            T.copy(V[top, 0], v, size=[live, d])
            T.copy(Wh[stream, 0], wh)
            T.copy(We[stream, 0], we)
            inverse_rms(x, EPS, scratch, rx)
            inverse_rms(k, EPS, scratch, rk)
            T.vmul(wh, we, wh)
            T.vmul(k, wh, k)
            dot(x, k, scratch, dots)
            for i in T.Parallel(rows):
                z = dots[i, 0] * rx[i, 0] * rk[i, 0] * d**-0.5
                root = T.sqrt(T.max(T.abs(z), FLOOR))
                gates[i, 0] = T.if_then_else(z > 0, root, T.if_then_else(z < 0, -root, 0))
            T.vsigmoid(gates, gates)
            T.vmul(v, gates, v)
            T.vadd(x, v, x)
            T.copy(x, Y[top, stream, 0], size=[live, 1, d])
            T.copy(dots, Dots[top, stream], size=[live, 1])
            T.copy(gates, Gates[top, stream], size=[live, 1])
            T.copy(rx, Rx[top, stream], size=[live, 1])
            T.copy(rk, Rk[top, stream], size=[live, 1])

    return engram_gate


@tilelang.jit(target="npuir", out_idx=[-3, -2, -1])
def engram_gate_backward(d):
    """Adds to `DWh` and `DWe`. Each vector unit takes a token."""
    M = T.symbolic("M")

    @T.prim_func
    def engram_gate_backward(
        X: T.Tensor((M, STREAMS, d), "bfloat16"),
        K: T.Tensor((M, STREAMS, d), "bfloat16"),
        V: T.Tensor((M, d), "bfloat16"),
        Wh: T.Tensor((STREAMS, d), "bfloat16"),
        We: T.Tensor((STREAMS, d), "bfloat16"),
        DY: T.Tensor((M, STREAMS, d), "bfloat16"),
        Dots: T.Tensor((M, STREAMS), "float32"),
        Gates: T.Tensor((M, STREAMS), "float32"),
        Rx: T.Tensor((M, STREAMS), "float32"),
        Rk: T.Tensor((M, STREAMS), "float32"),
        DWh: T.Tensor((STREAMS, d), "float32"),
        DWe: T.Tensor((STREAMS, d), "float32"),
        DX: T.Tensor((M, STREAMS, d), "bfloat16"),
        DK: T.Tensor((M, STREAMS, d), "bfloat16"),
        DV: T.Tensor((M, d), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(M, 2), is_npu=True) as (cid, vid), T.Scope("Vector"):
            x, k, v, wh, we, dy, dv, a, b = (T.alloc_ub((1, d), "float32") for _ in range(9))
            dg = T.alloc_ub((1, 1), "float32")
            token = 2 * cid + vid
            if token < M:
                T.copy(V[token, 0], v)
                T.clear(dv)
                for stream in T.serial(STREAMS):
                    T.copy(X[token, stream, 0], x)
                    T.copy(K[token, stream, 0], k)
                    T.copy(DY[token, stream, 0], dy)
                    T.copy(Wh[stream, 0], wh)
                    T.copy(We[stream, 0], we)
                    dot(dy, v, a, dg)
                    product, g = Dots[token, stream], Gates[token, stream]
                    rx, rk = Rx[token, stream], Rk[token, stream]
                    scale = rx * rk * d**-0.5
                    size = T.abs(product * scale)
                    slope = T.if_then_else(size < FLOOR, 0, g * (1 - g) / (2 * T.sqrt(size)))
                    e = dg[0, 0] * slope * scale
                    for j in T.Parallel(d):
                        w = wh[0, j] * we[0, j]
                        a[0, j] = dy[0, j] + e * (k[0, j] * w - x[0, j] * (product * rx * rx / d))
                        b[0, j] = e * (x[0, j] * w - k[0, j] * (product * rk * rk / d))
                        dv[0, j] += g * dy[0, j]
                    T.copy(a, DX[token, stream, 0])
                    T.copy(b, DK[token, stream, 0])
                    T.vmul(x, k, x)
                    T.vmul(x, e, x)
                    T.vmul(x, we, a)
                    T.vmul(x, wh, b)
                    T.atomic_add(DWh[stream, 0], a)
                    T.atomic_add(DWe[stream, 0], b)
                T.copy(dv, DV[token, 0])

    return engram_gate_backward


def reference(x, k, v, wh, we):
    rx, rk = ((each.square().mean(-1) + EPS).rsqrt() for each in (x, k))
    dots = (x * k * wh * we).sum(-1)
    z = dots * rx * rk * x.shape[-1] ** -0.5
    gates = (z.sign() * z.abs().clamp(min=FLOOR).sqrt()).sigmoid()
    return x + gates[..., None] * v[:, None], dots, gates, rx, rk


def check(M, d, rows):
    shapes = (M, STREAMS, d), (M, STREAMS, d), (M, d), (STREAMS, d), (STREAMS, d)
    x, k, _, wh, _ = given = [normal(*shape, dtype=torch.bfloat16) for shape in shapes]
    x[0, 0, ::2] = k[0, 0, 1::2] = 0  # Makes z zero.
    wide = [each.double().requires_grad_() for each in given]
    expected = reference(*wide)
    rounding = torch.finfo(x.dtype).eps / 2

    y, *saved = engram_gate(d, rows)(*given)
    compare(f"y of engram_gate at {M} x {d}", y, expected[0], rounding)
    for name, result, wanted in zip(
        ("dots", "gates", "rx", "rk"), saved, expected[1:], strict=True
    ):
        compare(f"{name} of engram_gate at {M} x {d}", result, wanted, 1e-5)

    # The root's slope magnifies any error in a small z, so the saved values are the reference's.
    saved = [each.detach().float() for each in expected[1:]]
    dy = normal(*y.shape, dtype=y.dtype)
    dwh, dwe = (torch.zeros_like(wh, dtype=torch.float32) for _ in range(2))
    gradients = *engram_gate_backward(d)(*given, dy, *saved, dwh, dwe), dwh, dwe
    expected[0].backward(dy.double())
    for name, result, each in zip(("dx", "dk", "dv", "dwh", "dwe"), gradients, wide, strict=True):
        tolerance = rounding if result.dtype == y.dtype else 1e-5
        compare(f"{name} of engram_gate at {M} x {d}", result, each.grad, tolerance)


SMALL = [(check, 3, 40, 2)]
FULL = [(check, 7, 512, 4), (check, 16, 4096, 2)]

if __name__ == "__main__":
    run(SMALL, FULL)
