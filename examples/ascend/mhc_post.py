"""mhc_post: mixes a token's residual streams, and adds a share of the layer's output to each."""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run


@tilelang.jit(target="npuir", out_idx=-1)
def mhc_post(D, block_d=1280, C=4, dtype="float16"):
    """Out[j] = Post[j] F + the sum over i of Comb[i, j] X[i]."""
    tokens = T.dynamic("tokens")

    @T.prim_func
    def mhc_post(
        F: T.Tensor((tokens, D), dtype),
        X: T.Tensor((tokens, C, D), dtype),
        Post: T.Tensor((tokens, C), "float32"),
        Comb: T.Tensor((tokens, C, C), "float32"),
        Out: T.Tensor((tokens, C, D), dtype),
    ):
        with T.Kernel(tokens, is_npu=True) as (cid, _):
            f, x = T.alloc_ub((1, block_d), "float32"), T.alloc_ub((C, block_d), "float32")
            term, out = T.alloc_ub((C, block_d), "float32"), T.alloc_ub((C, block_d), "float32")
            post, comb = T.alloc_ub((C, 1), "float32"), T.alloc_ub((C, C, 1), "float32")
            T.copy(Post[cid, 0], post, size=[1, C])
            T.reshape(Comb[cid, :, :], comb)
            for step in T.serial(T.ceildiv(D, block_d)):
                T.copy(F[cid, step * block_d], f)
                T.copy(X[cid, 0, step * block_d], x)
                T.vmul(f, post, out)
                for i in T.serial(C):
                    T.vmul(x[i, :], comb[i, :, :], term)
                    T.vadd(out, term, out)
                T.copy(out, Out[cid, 0, step * block_d])

    return mhc_post


def check(tokens, D, *tile):
    f, x = normal(tokens, D, dtype=torch.float16), normal(tokens, 4, D, dtype=torch.float16)
    inputs = f, x, normal(tokens, 4), normal(tokens, 4, 4)
    out = mhc_post(D, *tile)(*inputs)
    for top in range(0, tokens, 128):  # The whole reference would take gigabytes.
        f, x, post, comb = (each[top : top + 128].double() for each in inputs)
        expected = post[:, :, None] * f[:, None] + comb.mT @ x
        compare(
            f"mhc_post at {tokens} x {D} from token {top}", out[top : top + 128], expected, 5e-4
        )


SMALL = [(check, 3, 75, 32)]
FULL = [(check, 4096, 1280), (check, 4096, 2560), (check, 4096, 7168, 1792)]

if __name__ == "__main__":
    run(SMALL, FULL)
