"""One decoding step of `engram_convolution.py`, in expert mode.

The cube projects the embeddings to keys and values, and the vector units take the sequences in
turn. The state holds the last `L` normalised values, oldest first, and is updated in place.
"""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run
from engram_convolution import TAPS, convolve, gate, inputs, reference


@tilelang.jit(target="npuir", out_idx=-1)
def engram_decode(m, d, L, dilation, rows=16):
    B = T.symbolic("B")
    oldest = L - (TAPS - 1) * dilation
    assert oldest >= 0

    @T.prim_func
    def engram_decode(
        E: T.Tensor((B, m), "float16"),
        Projections: T.Tensor((2, m, d), "float16"),
        H: T.Tensor((B, d), "float16"),
        Wh: T.Tensor((d,), "float16"),
        Wv: T.Tensor((d,), "float16"),
        Taps: T.Tensor((TAPS, d), "float16"),
        State: T.Tensor((B, L, d), "float16"),
        Projected: T.Tensor((2, B, d), "float32"),
        Y: T.Tensor((B, d), "float16"),
    ):
        with T.Kernel(T.ceildiv(B, rows), is_npu=True) as (cid, vid):
            top = cid * rows
            live = T.min(rows, B - top)

            with T.Scope("Cube"):
                e = T.alloc_L1((rows, m), "float16")
                projection = T.alloc_L1((m, d), "float16")
                projected = T.alloc_L0C((rows, d), "float32")
                T.load_nd2nz(E[top, 0], e, size=[live, m])
                for which in T.serial(2):
                    T.load_nd2nz(Projections[which, 0, 0], projection)
                    T.gemm(e, projection, projected, size=[live, m, d], initC=True)
                    T.store_fixpipe(projected, Projected[which, top, 0], [live, d], True)
                with T.rs("PIPE_FIX"):
                    T.sync_block_set(0)

            with T.Scope("Vector"):
                h, k, u, n, c, y = (T.alloc_ub((1, d), "float32") for _ in range(6))
                a, rh, rk, ru = (T.alloc_ub((1, 1), "float32") for _ in range(4))
                wh, wv = (T.alloc_ub((d,), "float32") for _ in range(2))
                taps = T.alloc_ub((TAPS, d), "float32")
                history = T.alloc_ub((L + 1, d), "float32")
                T.copy(Wh, wh)
                T.copy(Wv, wv)
                T.copy(Taps, taps)
                with T.rs("PIPE_MTE2"):
                    T.sync_block_wait(0)
                for batch in T.serial(top + vid, top + live, 2):
                    T.copy(H[batch, 0], h)
                    T.copy(Projected[0, batch, 0], k)
                    T.copy(Projected[1, batch, 0], u)
                    T.copy(State[batch, 0, 0], history, size=[L, d])
                    gate(h, k, u, wh, wv, n, a, rh, rk, ru)
                    T.copy(n, history[L, 0])
                    convolve(history, taps, oldest, dilation, y, c)
                    T.vsigmoid(c, y)
                    T.vmul(y, c, y)
                    T.vadd(y, u, y)
                    T.copy(y, Y[batch, 0])
                    T.copy(history[1:, :], State[batch, :, :])

    return engram_decode


def check(B, m, d, L, dilation, rows=16):
    h, _, _, *weights = inputs(B, 1, d)
    e, state = normal(B, m, dtype=h.dtype), normal(B, L, d, dtype=h.dtype)
    projections = normal(2, m, d, dtype=h.dtype)
    k, v = (e.double() @ projections.double())[:, :, None]
    wide = [each.double() for each in (h, k, v, *weights)]
    expected, *_, history = reference(*wide, dilation, state.double())

    kernel = engram_decode(m, d, L, dilation, rows)
    y = kernel(e, projections, h[:, 0], *weights, state, torch.empty(2, B, d, device="npu"))
    compare(f"y of engram_decode at {B} x {d}", y, expected[:, 0], 2**-11)
    compare(f"state of engram_decode at {B} x {d}", state, history[:, 1:], 2**-11)


SMALL = [(check, 5, 20, 24, 7, 2, 4)]
FULL = [(check, 2, 32, 64, 9, 2)]

if __name__ == "__main__":
    run(SMALL, FULL)
